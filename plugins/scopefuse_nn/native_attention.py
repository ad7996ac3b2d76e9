"""Op mappings for the native attention and rotary embedding ops.

A form that equals the canonical Attention or RoPE maps to it. The others map to kernel ops, whose references compute
what onnxruntime's CPU kernels do. A reference raises ValueError for an optional input that it does not model.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np

from scopefuse import Array, Attributes, BoundOp, NativeOp, Node, Op, OpMapping, Shape, Size, ops, require
from scopefuse_nn.attention.definition import ATTENTION, LOWEST, MERGED_LAYOUTS, SPLIT_LAYOUTS, softmax_with_sink
from scopefuse_nn.rope import rotate

type KernelShapes = list[tuple[Size | None, ...]]


def _split_heads(x: Array, head_count: int) -> Array:
    """Return x as [batch, heads, sequence, head size]."""
    return x if x.ndim == 4 else x.reshape(*x.shape[:2], head_count, x.shape[2] // head_count).swapaxes(1, 2)


def _merge_heads(y: Array, rank: int) -> Array:
    return y if rank == 4 else y.swapaxes(1, 2).reshape(y.shape[0], y.shape[2], y.shape[1] * y.shape[3])


def _compute_scores(q: Array, k: Array, scale: float, softcap: float) -> Array:
    scores = q @ k.swapaxes(2, 3) * (scale or q.shape[3] ** -0.5)
    return np.asarray(softcap * np.tanh(scores / softcap) if softcap else scores)


def _attend(
    q: Array, k: Array, v: Array, bias: Array | float, scale: float, softcap: float, *, zeroes_masked_rows: bool = False
) -> Array:
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    probabilities = ops.softmax(_compute_scores(q, k, scale, softcap) + bias, -1)
    if zeroes_masked_rows:
        probabilities = np.where(np.all(np.atleast_1d(bias) <= LOWEST, -1, keepdims=True), 0.0, probabilities)
    return np.asarray(probabilities @ v)


def _reject_inputs(*inputs: Array | None) -> None:
    if any(x is not None for x in inputs):
        raise ValueError("the reference does not model one of the optional inputs")


def standard_attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    key_counts: Array | None = None,
    *,
    heads: int,
    kv_heads: int,
    scale: float,
    softcap: float,
    causal: bool,
) -> list[Array]:
    """Attention 23 and 24. A row whose bias is LOWEST or -inf throughout gets zero weights."""
    _reject_inputs(key_counts)
    k, v = _split_heads(k, kv_heads), _split_heads(v, kv_heads)
    query, past_length = _split_heads(q, heads), 0
    if past_key is not None and past_value is not None:
        k, v, past_length = np.concatenate([past_key, k], 2), np.concatenate([past_value, v], 2), past_key.shape[2]
    bias = 0.0 if mask is None else np.where(mask, 0.0, LOWEST) if mask.dtype == bool else mask
    if causal:
        bias = np.where(np.tri(query.shape[2], k.shape[2], past_length, bool), bias, LOWEST)
    return [_merge_heads(_attend(query, k, v, bias, scale, softcap, zeroes_masked_rows=True), q.ndim), k, v]


def multi_head_attention(
    q: Array, k: Array, v: Array, *optional: Array | None, heads: int, kv_heads: int, scale: float, softcap: float
) -> list[Array]:
    """com.microsoft.MultiHeadAttention, with attention_bias as its only optional input."""
    projection_bias, padding_mask, bias, *cache = *optional, None, None, None
    _reject_inputs(projection_bias, padding_mask, *cache)
    k, v = _split_heads(k, kv_heads), _split_heads(v, kv_heads)
    return [_merge_heads(_attend(_split_heads(q, heads), k, v, 0.0 if bias is None else bias, scale, softcap), 3), k, v]


def group_query_attention(
    q: Array,
    k: Array | None,
    v: Array | None,
    *optional: Array | None,
    heads: int,
    kv_heads: int,
    scale: float,
    softcap: float,
    causal: bool,
    window: int,
    rotary: Literal["", "halves", "interleaved"],
    is_float32: bool = True,
    **_: object,
) -> list[Array]:
    """com.microsoft.GroupQueryAttention, without a quantized cache or query and key norms."""
    padded: list[Array | None] = [*optional, *[None] * 9]
    past_key, past_value, last_keys, total, cos, sin, positions, bias, sink, *others = padded
    _reject_inputs(*others)
    if k is None or v is None:
        width = q.shape[2] // (heads + 2 * kv_heads)
        q, k, v = np.split(q, [heads * width, (heads + kv_heads) * width], 2)
    q, k, v = _split_heads(q, heads), _split_heads(k, kv_heads), _split_heads(v, kv_heads)
    count, total_length = q.shape[2], int(np.asarray(total).item())
    is_prompt, lengths = count == total_length, np.reshape(np.asarray(last_keys), -1) + 1
    if k.shape[2] != count or not (is_prompt or count == 1 or len(q) == 1):
        raise ValueError("the kernel takes as many keys as queries, and several on a cache only for a batch of 1")
    query_positions = (lengths[:, None] - count) * (not is_prompt) + np.arange(count)
    if rotary and cos is not None and sin is not None:
        if positions is not None:
            positions = positions.flat[:1] if is_prompt else positions
        rows = query_positions if positions is None else positions
        apply_rotation = partial(rotary_embedding, heads=0, interleaved=rotary == "interleaved", width=2 * cos.shape[1])
        q, k = (apply_rotation(x, cos, sin, rows) for x in (q, k))
    present = [_append_to_cache(*pair, query_positions, total_length) for pair in ((past_key, k), (past_value, v))]
    keys = np.arange(total_length)
    ends = np.minimum(query_positions + 1 if causal else total_length, lengths[:, None])[:, None, :, None]
    is_visible = (keys < ends) & (keys >= ends - window if window >= 0 else True)
    k, v = (np.repeat(x[:, :, :total_length], heads // kv_heads, 1) for x in present)
    scores = _compute_scores(q, k, scale, softcap) + (0.0 if bias is None else bias)
    scores = np.where(is_visible, scores, -np.inf)
    probabilities = ops.softmax(scores, -1) if sink is None else softmax_with_sink(scores, sink[:, None, None], [-1])
    v = np.where(keys[:, None] < lengths[:, None, None, None], v, 0.0)
    if not (causal and is_float32 and not softcap and sink is None and total_length > 1):
        return [_merge_heads(probabilities @ v, 3), *present]
    # The tiled kernel gives no weights to a row whose maximum is the lowest float. Depending on where a NaN falls in
    # its vector registers, it can displace the true maximum in favor of a masked score. This is the worst case.
    is_live = (scores > LOWEST).any(-1, keepdims=True) & ~(np.isnan(scores).any(-1, keepdims=True) & (count > 1))
    y = np.where(is_live, probabilities, 0.0) @ v
    return [_merge_heads(np.where(is_live, y, 0.0) if count == 1 else y, 3), *present]


def _append_to_cache(past: Array | None, new: Array, positions: Array, total_length: int) -> Array:
    """`positions` is [batch, new tokens]. Later rows are zero, as they are unless past and present share a buffer."""
    capacity = max(total_length, 0 if past is None else past.shape[2])
    present = np.zeros((*new.shape[:2], capacity, new.shape[3]))
    for sample, start in enumerate(positions[:, 0]):
        if past is not None:
            present[sample, :, :start] = past[sample, :, :start]
        present[sample, :, start : start + new.shape[2]] = new[sample]
    return present


def _split_shape(shape: Shape, head_count: int) -> Shape:
    return shape if len(shape) == 4 else (shape[0], head_count, shape[1], shape[2] // head_count)


def _infer_attention_shapes(
    q: Shape, k: Shape, v: Shape, *optional: Shape | None, past_index: int, heads: int, kv_heads: int, **_: object
) -> KernelShapes:
    """The output, the present keys and values, and the scores. `past_index` is that of past_key in `optional`."""
    query, k, v = _split_shape(q, heads), _split_shape(k, kv_heads), _split_shape(v, kv_heads)
    # None is also a past of unknown shape, and later inputs can make the past a preallocated buffer.
    past = optional[past_index] if len(optional) == past_index + 2 else None
    length = k[2] if len(optional) <= past_index else past[2] + k[2] if past else None
    output = (*q[:-1], v[3] if len(q) == 4 else v[3] * heads)
    return [output, (*k[:2], length, k[3]), (*v[:2], length, v[3]), (*query[:3], length)]


def _infer_group_query_shapes(
    q: Shape,
    k: Shape | None,
    *_: Shape | None,
    heads: int,
    kv_heads: int,
    packed: bool,
    length: int | None,
    **__: object,
) -> KernelShapes:
    head_size = q[2] // (heads + 2 * kv_heads if packed else heads)
    return [(*q[:2], heads * head_size), *[(q[0], kv_heads, length, head_size)] * 2]


def _derive_group_query_attrs(node: Node) -> Attributes:
    """The cache's length is the larger of total_sequence_length and that of the past."""
    inputs = dict(enumerate(node.inputs))
    key, past_key, total_length = map(inputs.get, (1, 3, 6))
    length = total_length.facts.number if total_length and not past_key else None
    return {"packed": key is None, "length": length and int(length), "is_float32": node.operands[0].dtype == "float32"}


def _label_attention_axes(node: Node) -> list[str]:
    """Head counts are attributes, so the axes that contain heads keep their size."""
    assert node.semantics
    inputs = node.semantics.operands(node.inputs)
    q, k, v, y = (
        f"b_{sequence}_" if port and port.rank == 4 else f"b{sequence}_"
        for port, sequence in zip([*inputs[:3], node.output], "tsst", strict=True)
    )
    bias_index = {"standard_attention": 3, "multi_head_attention": 5, "group_query_attention": 10}[node.op or ""]
    labels = {0: q, 1: k, 2: v, bias_index: "b_ts"} | ({5: "b", 6: ""} if bias_index == 10 else {})
    if any(port and index not in labels for index, port in enumerate(inputs)):
        return ["_" * len(port.facts.shape or ()) for port in (*node.operands, *node.outputs)]
    present = [labels[index][max(len(labels[index]) - port.rank, 0) :] for index, port in enumerate(inputs) if port]
    return [*present, y, "b_s_", "b_s_", "b_ts"]


def _define_attention(evaluate: Callable[..., list[Array]], shape: Callable[..., KernelShapes]) -> Op:
    return Op(evaluate.__name__, evaluate, shape, axis_labels=_label_attention_axes)


STANDARD_ATTENTION = _define_attention(standard_attention, partial(_infer_attention_shapes, past_index=1))
MULTI_HEAD_ATTENTION = _define_attention(multi_head_attention, partial(_infer_attention_shapes, past_index=3))
GROUP_QUERY_ATTENTION = _define_attention(group_query_attention, _infer_group_query_shapes)


def _bind_kernel(op: Op, n: NativeOp, heads: int, kv_heads: int, *, is_modeled: bool, **attrs: object) -> BoundOp:
    op = op if is_modeled else replace(op, evaluate=None)
    return op(heads=heads, kv_heads=kv_heads, scale=n.get("scale", 0.0), softcap=n.get("softcap", 0.0), **attrs)


def _derive_canonical_attrs(kernel: BoundOp, node: Node) -> Attributes:
    attrs, ranks = kernel.attrs, [port.rank for port in node.operands]
    require(len(ranks) == 3 and set(ranks) <= {3, 4}, "queries, keys and values must have rank 3 or 4", at=node)
    counts = attrs["heads"], attrs["kv_heads"], attrs["kv_heads"]
    q, k, v = (_split_shape(port.shape, count) for port, count in zip(node.operands, counts, strict=True))
    require(all(isinstance(size, int) and size for size in (q[1], k[1], q[3])), "the heads are dynamic", at=node)
    sizes = dict(zip("bhgtsde", (q[0], k[1], q[1] // k[1], q[2], k[2], q[3], v[3]), strict=True))
    layouts = [(SPLIT_LAYOUTS if rank == 4 else MERGED_LAYOUTS)[index] for index, rank in enumerate([*ranks, ranks[0]])]
    return {
        "layouts": layouts[:3],
        "output_layouts": layouts[3:],
        "sizes": {letter: size for letter, size in sizes.items() if isinstance(size, int)},
        "scale": attrs["scale"] or float(np.asarray(q[3]) ** -0.5),
        "softcap": attrs["softcap"],
        "steps": ["softmax"],
        "values": [0.0],
    }


def _canonicalize(kernel: BoundOp, n: NativeOp) -> BoundOp:
    """Without a mask, a cache or causality, a kernel computes the canonical op."""
    if (n.inputs, n.outputs) != (3, 1) or kernel.op.evaluate is None or kernel.attrs.get("causal"):
        return kernel
    infer_shapes = kernel.op.shape
    assert infer_shapes
    op = replace(ATTENTION, shape=lambda *shapes, **_: infer_shapes(*shapes, **kernel.attrs)[0])
    return BoundOp(op, derive_attrs=partial(_derive_canonical_attrs, kernel))


def _has_only(n: NativeOp, names: str) -> bool:
    return n.attrs.keys() <= {"scale", "softcap", *names.split()}


def _map_standard_attention(n: NativeOp) -> BoundOp:
    is_modeled = _has_only(n, "q_num_heads kv_num_heads is_causal qk_matmul_output_mode softmax_precision")
    heads, is_causal = (n.get("q_num_heads", 1), n.get("kv_num_heads", 1)), bool(n.get("is_causal"))
    return _canonicalize(_bind_kernel(STANDARD_ATTENTION, n, *heads, is_modeled=is_modeled, causal=is_causal), n)


def _map_multi_head_attention(n: NativeOp) -> BoundOp:
    is_modeled = _has_only(n, "num_heads mask_filter_value unidirectional") and not n.get("unidirectional")
    return _canonicalize(_bind_kernel(MULTI_HEAD_ATTENTION, n, *[n["num_heads"]] * 2, is_modeled=is_modeled), n)


def _map_group_query_attention(n: NativeOp) -> BoundOp:
    is_modeled = _has_only(n, "num_heads kv_num_heads causal local_window_size do_rotary rotary_interleaved")
    kernel = _bind_kernel(
        GROUP_QUERY_ATTENTION,
        n,
        n["num_heads"],
        n["kv_num_heads"],
        is_modeled=is_modeled,
        causal=bool(n.get("causal", 1)),
        window=n.get("local_window_size", -1),
        rotary=("interleaved" if n.get("rotary_interleaved") else "halves") if n.get("do_rotary") else "",
    )
    return replace(kernel, derive_attrs=_derive_group_query_attrs)


def rotary_embedding(
    x: Array, cos: Array, sin: Array, positions: Array | None = None, *, heads: int, interleaved: bool, width: int
) -> Array:
    """RotaryEmbedding of either domain. The tables are [batch, sequence, pairs], or have a row per position."""
    if x.ndim == 3 and not heads:
        heads = x.shape[2] // (2 * cos.shape[-1])
    data = _split_heads(x, heads)
    if positions is not None:
        # A single number is the position of the first token.
        rows = positions if positions.ndim == 2 else (positions + np.arange(data.shape[2]))[None]
        cos, sin = cos[rows], sin[rows]
    cos, sin = (table[:, None, :, : (width or data.shape[3]) // 2] for table in (cos, sin))
    return _merge_heads(rotate(data, cos, sin, interleaved=interleaved, tables="pairs"), x.ndim)


def _label_rotary_axes(node: Node) -> Sequence[str]:
    x, _, _, *positions = node.operands
    data = "b_t_" if x.rank == 4 else "bt_"
    tables = ["p_", "p_", "bt" if positions[0].rank == 2 else "_"] if positions else ["bt_", "bt_"]
    return [data, *tables, data]


ROTARY_EMBEDDING = Op("rotary_embedding", rotary_embedding, lambda x, *_, **__: x, axis_labels=_label_rotary_axes)
_CANONICAL_ROPE = replace(rotate.ops[0], shape=ROTARY_EMBEDDING.shape)


def _bind_rotary(n: NativeOp) -> BoundOp:
    width, interleaved = n.get("rotary_embedding_dim", 0), bool(n.get("interleaved"))
    op = replace(ROTARY_EMBEDDING, evaluate=None) if n.get("is_packed_batching") else ROTARY_EMBEDDING
    return op(heads=n.get("num_heads", 0), interleaved=interleaved, width=width)


def _map_standard_rotary(n: NativeOp) -> BoundOp:
    """The canonical op broadcasts its tables and the kernel inserts a head axis, so they agree only without one."""

    def derive_attrs(node: Node) -> Attributes:
        require(node.operands[0].rank == 3, "num_heads is 1, but the input has a head axis", at=node)
        return {"interleaved": bool(n.get("interleaved")), "tables": "pairs"}

    is_canonical = n.inputs == 3 and n.get("num_heads") == 1
    return BoundOp(_CANONICAL_ROPE, derive_attrs=derive_attrs) if is_canonical else _bind_rotary(n)


ATTENTION_OPS: dict[str, OpMapping] = {
    "Attention": _map_standard_attention,
    "RotaryEmbedding": _map_standard_rotary,
    "com.microsoft.GroupQueryAttention": _map_group_query_attention,
    "com.microsoft.MultiHeadAttention": _map_multi_head_attention,
    "com.microsoft.RotaryEmbedding": lambda n: replace(_bind_rotary(n), operand_indices=(0, 2, 3, 1)),
}
