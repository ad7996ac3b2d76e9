"""An MoE as onnxruntime's com.microsoft.MoE.

The kernel has its own router: a softmax, then the top k. It differs from TopK on ties and gives zeros for NaN. So the
model's router stays, and the kernel gets logits that are the logarithms of its scores, and -inf for unselected experts.
The softmax restores the scores up to their sum, by which the result is then multiplied.
"""

import numpy as np

from scopefuse import Array, OnnxBuilder, Port, ops, require
from scopefuse_blocks.experts.definition import Activation, Experts, Projection
from scopefuse_blocks.experts.operands import Operands

_MIN_SCORE = 1e-36
"""The kernel skips an expert whose score is 0, where the original multiplies 0 by what may be NaN."""
_ACTIVATION_TYPES = {"swish": "silu", "gelu_tanh": "gelu"}


def lower_to_kernel(b: OnnxBuilder, *inputs: Port, **attrs: object) -> Port:
    experts, dtype = Experts.decode(attrs), inputs[0].dtype
    kernel_attrs = _get_activation_attributes(experts.activation, is_gated=experts.gate is not None)
    require(dtype != "float64", "com.microsoft.MoE has no float64 kernel")
    require(experts.zeroed_stage != "hidden", "com.microsoft.MoE cannot scale the activations inside an expert")
    operands = Operands(b, inputs, experts)
    (rows, indices, factors), total = operands.emit_tokens(), None
    if experts.scales_input:
        require(experts.routing.k == 1, "com.microsoft.MoE cannot scale the inputs of several experts")
        rows = b.op("Mul", rows, b.cast(factors, dtype))
        scores = b.op("Expand", b.constant(1.0, "float32"), b.op("Shape", factors))
    else:
        is_bounded = experts.routing.is_bounded or experts.weighting in ("softmax", "sigmoid")
        require(is_bounded, "com.microsoft.MoE takes logits, and the scores may be negative or infinite")
        factors, floor = b.cast(factors, "float32"), b.constant(_MIN_SCORE, "float32")
        # The sum carries NaN past the kernel.
        total = b.reduce("ReduceSum", factors, [1])
        scores = b.op("Where", b.op("Greater", factors, floor), factors, floor)
        if dtype != "float32":
            # The logarithms of the scores that matter are then near 0, where a half type resolves them.
            scores = b.op("Div", scores, b.reduce("ReduceMax", scores, [1]))
    zero_row = b.constant(np.zeros((1, experts.routing.expert_count)), "float32")
    zeros = b.op("Expand", zero_row, b.op("Shape", total or scores))
    options = {} if experts.routing.is_distinct else {"reduction": "add", "since": 16}
    logits = b.op("Log", b.op("ScatterElements", zeros, indices, scores, axis=1, **options))
    first_layer = _fold_interleaved(b, operands, experts.gate, experts.up) if experts.gate else None
    weights = [*(first_layer or operands.fold_stack(experts.up)), *operands.fold_stack(experts.down)]
    kernel_attrs |= {"k": experts.routing.k, "domain": "com.microsoft", "reference": run_kernel}
    y = b.op("MoE", rows, b.cast(logits, dtype), *weights, **kernel_attrs)
    y.facts = rows.facts
    return operands.restore_shape(b.op("Mul", y, b.cast(total, dtype)) if total else y)


def _get_activation_attributes(activation: Activation, *, is_gated: bool) -> dict[str, object]:
    if is_gated:
        require(activation.function == "swish", f"com.microsoft.MoE has no gated {activation.function}")
        attrs = {"activation_alpha": activation.alpha, "activation_beta": activation.beta, "swiglu_fusion": 1}
        limit = {} if activation.limit is None else {"swiglu_limit": activation.limit}
        return {"activation_type": "swiglu", **attrs, **limit}
    require(activation.function != "relu", "the ReLU of com.microsoft.MoE turns NaN into 0")
    is_supported = activation.function in _ACTIVATION_TYPES and activation.alpha == 1
    require(is_supported, f"com.microsoft.MoE lacks this {activation.function} activation")
    return {"activation_type": _ACTIVATION_TYPES[activation.function]}


def _fold_interleaved(b: OnnxBuilder, operands: Operands, gate: Projection, up: Projection) -> tuple[Port, Port | None]:
    """Return the matrices and biases with the gate's outputs in the even rows, the only layout of the CPU kernel."""
    if gate.part == "even":
        return operands.fold_stack(gate, is_whole=True)

    def interleave(even: Port, odd: Port) -> Port:
        shape = (even.get_static_size(0), -1, *even.shape[2:])
        return b.fold(np.reshape, b.fold(np.stack, [even, odd], axis=2), shape)

    (gate_matrices, gate_biases), (up_matrices, up_biases) = operands.fold_stack(gate), operands.fold_stack(up)
    biases = None
    if present := gate_biases or up_biases:
        biases = interleave(gate_biases or b.fold(np.zeros_like, present), up_biases or b.fold(np.zeros_like, present))
    return interleave(gate_matrices, up_matrices), biases


def run_kernel(
    x: Array,
    logits: Array,
    first_matrices: Array,
    first_biases: Array | None,
    second_matrices: Array,
    second_biases: Array | None = None,
    *,
    k: int,
    activation_type: str,
    swiglu_fusion: int = 1,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_limit: float | None = None,
) -> Array:
    """The CPU kernel: the higher index wins a tie, and an expert runs only if its probability is above 0."""
    function = "gelu_tanh" if activation_type == "gelu" else "swish"
    activation = Activation(function, activation_alpha, activation_beta, swiglu_limit)
    probabilities = ops.softmax(logits, -1)
    is_selected = np.zeros(logits.shape, bool)
    np.put_along_axis(is_selected, np.argsort(probabilities, stable=True)[:, -k:], True, 1)
    y = np.zeros(x.shape)
    for expert, tokens in enumerate((is_selected & (probabilities > 0)).T):
        hidden = x[tokens] @ first_matrices[expert].T + (0 if first_biases is None else first_biases[expert])
        gate, up = (hidden[:, ::2], hidden[:, 1::2]) if activation_type == "swiglu" else (None, hidden)
        result = activation.apply(gate, up) @ second_matrices[expert].T
        result += 0 if second_biases is None else second_biases[expert]
        y[tokens] += probabilities[tokens, expert, None] * result
    return y
