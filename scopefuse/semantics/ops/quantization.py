"""Conversions between floats and quantized integers, and ops on quantized tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from scopefuse.graph.core import Node
from scopefuse.graph.op_schema import Op
from scopefuse.graph.symbolic_dims import broadcast_shapes
from scopefuse.graph.tensor_info import INTEGERS, Array
from scopefuse.semantics.ops.convolution import infer_conv_shape
from scopefuse.semantics.ops.layout import as_axes, label_aligned_axes
from scopefuse.semantics.ops.opaque import infer_matmul_shape


def _broadcast_parameter(parameter: Array, shape: Sequence[int], axis: int, block_size: int) -> Array:
    """Align a scale or a zero point with a tensor of `shape`: per tensor, per axis or per block."""
    if parameter.size == 1:
        return parameter.reshape(())
    (axis,) = as_axes(axis, len(shape))
    if block_size:
        return parameter.take(np.arange(shape[axis]) // block_size, axis)
    return parameter.reshape(shape[axis], *[1] * (len(shape) - 1 - axis))


def _evaluate_quantize(
    x: Array, scale: Array, zero_point: Array | None = None, *, to: str | None, axis: int = 1, block_size: int = 0
) -> Array:
    dtype = to or ("uint8" if zero_point is None else zero_point.dtype.name)
    if dtype not in INTEGERS:
        raise ValueError(f"quantization to {dtype} is not modeled")
    if np.isnan(steps := np.rint(x / _broadcast_parameter(scale, x.shape, axis, block_size))).any():
        raise ValueError("runtimes differ on the quantization of NaN")
    if zero_point is not None:
        steps = steps + _broadcast_parameter(zero_point, x.shape, axis, block_size)
    return np.asarray(np.clip(steps.astype(np.float64), np.iinfo(dtype).min, np.iinfo(dtype).max), dtype)


def _list_quantize_branches(*operands: Array, **attrs: Any) -> list[Array]:
    """Unlike a rounding, a quantization has a finite range. Inputs that reach both ends have covered it."""
    codes = _evaluate_quantize(*operands, **attrs)
    limits = np.iinfo(codes.dtype)
    is_inside = (codes > limits.min) & (codes < limits.max)
    return [codes == limits.min, codes == limits.max, is_inside & (codes != codes.flat[0])]


def _evaluate_dequantize(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    to: str | None = None,
    axis: int = 1,
    block_size: int = 0,
) -> Array:
    steps = x.astype(np.float64)
    if zero_point is not None:
        steps = steps - _broadcast_parameter(zero_point.astype(np.float64), x.shape, axis, block_size)
    return np.asarray(steps * _broadcast_parameter(scale, x.shape, axis, block_size))


def _evaluate_dynamic_quantize(x: Array) -> list[Array]:
    """Return the codes, the scale and the zero point that map the range of `x`, extended to 0, onto uint8."""
    low, high = x.min(initial=0), x.max(initial=0)
    scale = np.asarray((high - low) / 255 if high != low else 1.0)
    zero_point = _evaluate_quantize(np.asarray(-low), scale, to="uint8")
    return [_evaluate_quantize(x, scale, zero_point, to=None), scale, zero_point]


def _evaluate_integer_matmul(
    a: Array, b: Array, a_zero_point: Array | None = None, b_zero_point: Array | None = None
) -> Array:
    """A zero point that is a vector has one element per row of `a`, or per column of `b`."""
    rows, columns = a.astype(np.int32), b.astype(np.int32)
    if a_zero_point is not None:
        rows = rows - (a_zero_point[:, None] if a_zero_point.ndim == 1 < a.ndim else a_zero_point)
    return np.asarray(rows @ (columns if b_zero_point is None else columns - b_zero_point), np.int32)


def _label_quantization_axes(node: Node) -> list[str]:
    axis = node.arguments.get("axis", 1)
    if node.arguments.get("block_size"):
        return label_aligned_axes(node, pinned=as_axes(axis, node.operands[0].rank))
    is_per_tensor = node.operands[1].shape in ((), (1,))
    # A sum over fewer channels would never reach the ends of the range that it is quantized to.
    is_summed = not node.output.facts.weight and any(other.op in ("matmul", "gemm") for other in node.consumers)
    pinned = (node.output.rank - 1,) if is_summed else ()
    return label_aligned_axes(node, pinned, vector_axis=None if is_per_tensor else axis)


def _unpack_bits(packed: Array, row_count: int, bits: int) -> Array:
    """Split each byte into codes of `bits` bits, the least significant first."""
    codes = packed.astype(np.uint8)[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
    return np.reshape(codes, (row_count, -1))


def _evaluate_matmul_nbits(
    x: Array,
    packed: Array,
    scales: Array,
    zero_points: Array | None = None,
    group_indices: Array | None = None,
    bias: Array | None = None,
    *,
    width: int,
    bits: int,
    block_size: int,
) -> Array:
    """`packed` is [width, blocks, bytes]. Zero points are packed in the same way, unless they are floats."""
    if group_indices is not None or not packed.size:
        raise ValueError("group indices and empty weights are not modeled")
    scales = scales.reshape(len(packed), -1)
    if zero_points is None:
        zero_points = np.full(scales.shape, 1 << bits - 1)
    elif zero_points.dtype.kind == "f":
        zero_points = zero_points.reshape(scales.shape)
    else:
        zero_points = _unpack_bits(zero_points, len(packed), bits)[:, : scales.shape[1]]
    codes = _unpack_bits(packed, len(packed), bits)[:, : x.shape[-1]]
    y = x @ _evaluate_dequantize(codes, scales, zero_points, block_size=block_size).T
    return np.asarray(y if bias is None else y + bias)


def _label_matmul_nbits_axes(node: Node) -> list[str]:
    """The width shrinks unless a parameter is flattened. The packing fixes the contracted axis."""
    x, *parameters = (port.shape for port in node.operands)
    batch, column = "".join(map(str, range(len(x) - 1))), "n"
    if any(shape[:1] != node.output.shape[-1:] for shape in parameters):
        column = "_"
    return [batch + "_", *(column + "_" * (len(shape) - 1) for shape in parameters), batch + column]


QUANTIZE = Op(
    "quantize",
    _evaluate_quantize,
    lambda x, *_, **__: x,
    dtype=lambda x, scale, zero_point="uint8", *, to, **_: to or zero_point,
    branches=_list_quantize_branches,
    axis_labels=_label_quantization_axes,
)
DEQUANTIZE = Op(
    "dequantize",
    _evaluate_dequantize,
    lambda x, *_, **__: x,
    dtype=lambda x, scale, *_, to, **__: to or scale,
    axis_labels=_label_quantization_axes,
)
MATMUL_NBITS = Op(
    "matmul_nbits",
    _evaluate_matmul_nbits,
    lambda x, *_, width, **__: (*x[:-1], width),
    axis_labels=_label_matmul_nbits_axes,
)
DYNAMIC_QUANTIZE = Op(
    "dynamic_quantize", _evaluate_dynamic_quantize, lambda x: [x, (), ()], dtype=lambda _: ["uint8", "float32", "uint8"]
)
INTEGER_MATMUL = Op("integer_matmul", _evaluate_integer_matmul, infer_matmul_shape, dtype="int32")
DEQUANTIZED_MATMUL = Op("dequantized_matmul", shape=infer_matmul_shape, dtype=lambda a, b, scale, *_: scale)
INTEGER_CONV = Op("integer_conv", shape=infer_conv_shape, dtype="int32")
# In these, each tensor is followed by its scale and its zero point, and the result's zero point is input 7.
QUANTIZED_CONV = Op(
    "quantized_conv",
    shape=lambda *shapes, **window: infer_conv_shape(shapes[0], shapes[3], **window),
    dtype=lambda *dtypes, **_: dtypes[7],
)
QUANTIZED_MATMUL = Op(
    "quantized_matmul", shape=lambda *shapes: infer_matmul_shape(shapes[0], shapes[3]), dtype=lambda *dtypes: dtypes[7]
)
QUANTIZED_BINARY = Op("quantized_binary", shape=lambda *shapes: broadcast_shapes(shapes[0], shapes[3]))
