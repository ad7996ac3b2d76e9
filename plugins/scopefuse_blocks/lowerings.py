"""Blocks as ONNX ops, with their weights packed or folded when the model is written."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from scopefuse import Array, Attributes, OnnxBuilder, Port, Refusal, find_ancestors, lowering, require, resolve_dim

_FUSED_ACTIVATIONS: dict[str, tuple[str, dict[str, object]]] = {
    "silu": ("Silu", {}),
    "gelu": ("Gelu", {"approximate": "none"}),
    "gelu_tanh": ("Gelu", {"approximate": "tanh"}),
    "gelu_sigmoid": ("Gelu", {"approximate": "sigmoid"}),
    "hard_swish": ("HardSwish", {}),
    "mish": ("Mish", {}),
}


@lowering("QKVProjection", "onnx")
def lower_qkv_projection(
    b: OnnxBuilder, x: Port, *parameters: Port | None, bits: int = 0, block_size: int = 0, **layout: Any
) -> list[Port]:
    """One product with the packed weights, and a split."""
    groups = [(*parameters, *[None] * 9)[start : start + 3] for start in range(0, 12, 3)]
    weights, biases, scales, zero_points = (list(filter(None, group)) for group in groups)
    _require_exclusive(b, weights)
    if bits:
        require(len(zero_points) in (0, 3), "only some of the projections have zero points")
        widths = [weight.get_static_size(0) for weight in weights]
        packed = [b.fold(np.concatenate, group, axis=0) if group else None for group in (weights, scales, zero_points)]
        attrs = {"K": x.get_static_size(-1), "N": sum(widths), "bits": bits, "block_size": block_size}
        y = b.op("MatMulNBits", x, *packed, domain="com.microsoft", **attrs)
    else:
        require(layout["axes"] == 1, "the projections contract two axes")
        matrices = [_fold_matrix(b, weight, transposed=layout["transposed"]) for weight in weights]
        widths = [matrix.get_static_size(1) for matrix in matrices]
        y = b.op("MatMul", x, b.fold(np.concatenate, matrices, axis=1))
    parts = _emit_split(b, _add_packed_bias(b, y, groups[1], widths) if biases else y, widths)
    if bits or weights[0].rank == 2:
        return parts
    batch_sizes = [0] * (x.rank - 1)
    pairs = zip(parts, weights, strict=True)
    return [
        b.reshape(part, [*batch_sizes, *map(weight.get_static_size, range(1, weight.rank))]) for part, weight in pairs
    ]


@lowering("GatedMLP", "onnxruntime")
def lower_gated_mlp(
    b: OnnxBuilder,
    x: Port,
    gate: Port,
    down: Port,
    up: Port | None = None,
    gate_bias: Port | None = None,
    down_bias: Port | None = None,
    up_bias: Port | None = None,
    *,
    activation: str,
    transposed: bool,
    up_first: bool,
) -> Port:
    """One product for the gate and the values."""
    if up is None:
        raise Refusal("its matrices are packed already")
    _require_exclusive(b, [gate, up])
    matrices = [_fold_matrix(b, weight, transposed=transposed) for weight in (gate, up)]
    y = b.op("MatMul", x, b.fold(np.concatenate, matrices, axis=1))
    widths = [matrix.get_static_size(1) for matrix in matrices]
    if gate_bias or up_bias:
        y = _add_packed_bias(b, y, [gate_bias, up_bias], widths)
    gates, values = _emit_split(b, y, widths)
    hidden = b.op("Mul", _emit_activation(b, gates, activation), values)
    y = b.op("MatMul", hidden, _fold_matrix(b, down, transposed=transposed))
    return b.op("Add", y, down_bias) if down_bias else y


@lowering("EmbedLayerNorm", "onnxruntime")
def lower_embed_layer_norm(b: OnnxBuilder, *inputs: Port | None, epsilon: float) -> Port:
    words, word_table, positions, position_table, segments, segment_table, scale, bias = (*inputs, *[None] * 4)[:8]
    if not (words and word_table and positions and position_table and scale and bias):
        raise Refusal("EmbedLayerNormalization needs a scale and a bias")
    lookups = [(words, word_table), (positions, position_table)]
    lookups += [(segments, segment_table)] if segments and segment_table else []
    require(max(indices.rank for indices, _ in lookups) == 2, "the indices are not [batch, sequence]")
    # The kernel takes int32 indices of one shape, none negative. A lookup converts and wraps them in one node.
    rows = [b.op("Gather", np.arange(table.get_static_size(0), dtype=np.int32), ids) for ids, table in lookups]
    # Positions that are counted out along the words need no broadcast: the kernel takes them as one row.
    row_shape = [1, *map(resolve_dim, words.shape[1:])]
    is_counted = list(map(resolve_dim, positions.shape)) == row_shape and not _depends_on_input(positions)
    varying = [index for index in range(1, len(rows)) if index > 1 or not is_counted]
    word_rows = reduce(lambda expanded, index: b.op("Expand", expanded, b.op("Shape", rows[index])), varying, rows[0])
    for index in varying:
        rows[index] = b.op("Expand", rows[index], b.op("Shape", word_rows))
    position_rows, *segment_rows = rows[1:]
    tables = word_table, position_table, segment_table
    operands = word_rows, next(iter(segment_rows), None), *tables, scale, bias, None, position_rows
    # onnxruntime's quantizer drops the positions of a node with two outputs, and leaves one with three alone.
    node = b.node("EmbedLayerNormalization", *operands, domain="com.microsoft", outputs=3, epsilon=epsilon)
    node.outputs[2].name = ""
    return node.output


@lowering("ConvBatchNorm", "onnx")
def lower_conv_batch_norm(
    b: OnnxBuilder,
    x: Port,
    kernel: Port,
    conv_bias: Port | None,
    mean: Port,
    variance: Port,
    scale: Port | None = None,
    bias: Port | None = None,
    *,
    epsilon: float,
    activation: str,
    layout: str,
    **window: Any,
) -> Port:
    """One convolution with the norm folded into its weights."""
    require(x.dtype in ("float32", "float64"), f"folded weights could leave the range of {x.dtype}")
    _require_exclusive(b, [kernel])
    folded_kernel = b.fold(_fold_kernel, kernel, variance, scale, epsilon=epsilon, layout=layout)
    folded_bias = b.fold(_fold_bias, conv_bias, mean, variance, scale, bias, epsilon=epsilon)
    spatial_axes, is_channels_last = range(1, x.rank - 1), window.get("channels_last")
    x = b.transpose(x, [0, x.rank - 1, *spatial_axes]) if is_channels_last else x
    attrs = {name: window[name] for name in ("strides", "dilations", "pads") if window.get(name)}
    if window.get("same"):
        attrs["auto_pad"] = "SAME_LOWER" if window.get("lower") else "SAME_UPPER"
    require(isinstance(channels := x.shape[1], int), "the channel count is dynamic")
    y = b.op("Conv", x, folded_kernel, folded_bias, group=channels // folded_kernel.get_static_size(1), **attrs)
    y = b.transpose(y, [0, *(axis + 1 for axis in spatial_axes), 1]) if is_channels_last else y
    return _emit_activation(b, y, activation) if activation else y


def _depends_on_input(port: Port) -> bool:
    """Two inputs may differ in a size that they give one name."""
    return any(ancestor.node.op == "input" for ancestor in find_ancestors([port], lambda node: True))


def _compute_gain(variance: Array, scale: Array | None, epsilon: float) -> Array:
    return np.asarray(np.ravel(1 if scale is None else scale) / np.sqrt(variance.ravel().astype(float) + epsilon))


def _fold_kernel(kernel: Array, variance: Array, scale: Array | None, *, epsilon: float, layout: str) -> Array:
    if layout == "depthwise":
        kernel = kernel.reshape(*kernel.shape[:-2], 1, -1)
    if layout != "out_first":
        kernel = np.moveaxis(kernel, (-1, -2), (0, 1))
    return np.asarray(kernel.T * _compute_gain(variance, scale, epsilon), kernel.dtype).T


def _fold_bias(
    conv_bias: Array | None, mean: Array, variance: Array, scale: Array | None, bias: Array | None, *, epsilon: float
) -> Array:
    offset = (0 if conv_bias is None else conv_bias) - mean.ravel().astype(float)
    shift = offset * _compute_gain(variance, scale, epsilon)
    return np.asarray(shift if bias is None else shift + bias.ravel(), mean.dtype)


def _emit_activation(b: OnnxBuilder, x: Port, activation: str) -> Port:
    if activation == "relu6":
        return b.op("Clip", x, b.constant(0, x.dtype), b.constant(6, x.dtype), since=11)
    if activation.startswith("relu"):
        y = b.op("Relu", x)
        return b.op("Mul", y, y) if activation == "relu_squared" else y
    fused_type, attrs = _FUSED_ACTIVATIONS[activation]
    return b.lower(fused_type, x, **attrs)[0]


def _emit_split(b: OnnxBuilder, x: Port, widths: list[int]) -> list[Port]:
    if len(set(widths)) == 1:
        count: Attributes = {"num_outputs": len(widths)} if b.opset >= 18 else {}
        return b.node("Split", x, axis=x.rank - 1, outputs=len(widths), **count).outputs
    return b.node("Split", x, widths, axis=-1, outputs=len(widths), since=13).outputs


def _fold_matrix(b: OnnxBuilder, weight: Port, *, transposed: bool) -> Port:
    """Return a weight as [inputs, outputs]."""
    if weight.rank > 2:
        return b.fold(_flatten_outputs, weight)
    return b.fold(np.transpose, weight) if transposed else weight


def _flatten_outputs(weight: Array) -> Array:
    return weight.reshape(len(weight), -1)


def _add_packed_bias(b: OnnxBuilder, y: Port, biases: Sequence[Port | None], widths: Sequence[int]) -> Port:
    pairs = zip(biases, widths, strict=True)
    parts = [bias or b.constant(np.zeros(width), y.dtype) for bias, width in pairs]
    return b.op("Add", y, b.fold(np.concatenate, parts, axis=None))


def _require_exclusive(b: OnnxBuilder, weights: Sequence[Port]) -> None:
    for weight in weights:
        require(b.is_foldable(weight), "its weights are not constants", at=weight.node)
        is_shared = len(weight.skip_identities().consumers) > 1
        require(not is_shared, "a copy of a weight that layers share would enlarge the model", at=weight.node)


LOWERINGS = [lower_qkv_projection, lower_gated_mlp, lower_embed_layer_norm, lower_conv_batch_norm]
