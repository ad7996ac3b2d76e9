"""Attention as primitive ops, for the inputs on which a kernel would differ from the original nodes."""

from collections.abc import Sequence

from scopefuse import OnnxBuilder, Port
from scopefuse_nn.attention.definition import SPLIT_LAYOUTS
from scopefuse_nn.attention.masking import SELECTS, Step, emit_select

# The layouts of queries, keys, values, the output and the scores. MatMul broadcasts the keys over a group's heads.
GROUPED_LAYOUTS = "b h g t d", "b h 1 s d", "b h 1 s e", "b h g t e", "b h g t s"
UNGROUPED_LAYOUTS = *SPLIT_LAYOUTS, "b h t s"


def get_compute_dtype(b: OnnxBuilder) -> str:
    return "float64" if b.site.precision == "float64" else "float32"


def scale_queries(b: OnnxBuilder, q: Port, scale: float, softcap: float) -> Port:
    """Call this before the heads are split. Next to a MatMul, onnxruntime would fuse it and use a slower kernel."""
    dtype = get_compute_dtype(b)
    return b.op("Mul", b.cast(q, dtype), b.constant(scale / (softcap or 1), dtype))


def emit_primitive_attention(
    b: OnnxBuilder,
    q: Port,
    k: Port,
    v: Port,
    steps: Sequence[Step],
    softcap: float,
    *,
    scale: float | None = None,
    is_nan_rare: bool = True,
) -> Port:
    """Return a result of the compute type. The operands and masks have the layouts above.

    Without a `scale`, q is from `scale_queries`.
    """
    q, k, v = (b.cast(x, get_compute_dtype(b)) for x in (q, k, v))
    key_axis = k.rank - 1
    scores = b.op("MatMul", q, b.transpose(k, [*range(key_axis - 1), key_axis, key_axis - 1]))
    if scale is not None:
        scores = b.op("Mul", scores, b.constant(scale / (softcap or 1), scores.dtype))
    if softcap:
        scores = b.op("Mul", b.op("Tanh", scores), softcap)
    has_sink = False
    for step in steps:
        if step.name in SELECTS:
            scores = emit_select(b, step, scores, step.fills or step.value)
        elif step.name == "sink" and step.mask:
            column = b.op("Expand", b.cast(step.mask, "float32"), b.op("Shape", b.slice(scores, key_axis, 0, 1)))
            scores, has_sink = b.op("Concat", scores, column, axis=key_axis), True
        elif step.mask:
            operand = b.cast(step.mask, "float32")
            operand = b.op("Mul", operand, step.value) if step.name == "add" and step.value != 1 else operand
            scores = b.op(step.name.title(), scores, operand)
        elif step.name == "floor":
            scores = b.op("Max", scores, step.value)
        elif step.name == "softmax":
            scores = b.op("Softmax", scores, axis=key_axis)
            scores = b.slice(scores, key_axis, 0, -1) if has_sink else scores
        else:
            assert step.name == "zero_nan"
            if is_nan_rare and step is steps[-1]:
                return _contract_without_nan(b, scores, v)
            scores = _zero_nan(b, scores)
    return b.op("MatMul", scores, v)


def _zero_nan(b: OnnxBuilder, probabilities: Port) -> Port:
    return b.op("Where", b.op("IsNaN", probabilities), 0.0, probabilities)


def _contract_without_nan(b: OnnxBuilder, probabilities: Port, v: Port) -> Port:
    """A NaN among the probabilities shows in the product, which is much smaller to scan."""
    y = b.op("MatMul", probabilities, v)
    has_nan = b.op("IsNaN", b.op("ReduceSum", y, keepdims=0))
    return b.emit_if(has_nan, lambda: [b.op("MatMul", _zero_nan(b, probabilities), v)], lambda: [y])[0]


def emit_score_bound(b: OnnxBuilder, q: Port, k: Port, depth: int | Port, scale: float) -> Port:
    """Return a bound on the squares of the scores. The last axis of q and k consists of heads of size `depth`."""
    bound = b.constant(scale * scale, "float32")
    for x in (q, k):
        heads = b.op("Reshape", b.cast(x, "float32"), b.sizes([-1, depth]))
        squared_norms = b.reduce("ReduceSum", b.op("Mul", heads, heads), [1])
        bound = b.op("Mul", bound, b.op("ReduceMax", squared_norms, keepdims=0))
    return bound
