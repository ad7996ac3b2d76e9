"""Norms and activations as standard ONNX ops, where those are exact and no slower than the primitive ops."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from scopefuse import Array, Dim, Lowering, OnnxBuilder, OpCategory, Port, lowering, require, resolve_dim
from scopefuse_nn.activations import SIGMOID_GELU_SLOPE
from scopefuse_nn.norms import get_spatial_axes
from scopefuse_nn.size_analysis import broadcast_to_axes, find_inputs_with_size, has_data_dependent_shape, read_size

_MAX_MEAN_TO_DEVIATION = 100.0
"""BatchNormalization scales x before it subtracts the mean, which costs a float32 result 1e-5 at this ratio."""
# The limits beyond which tests/benchmarks/lowerings.py finds a kernel between two transposes slower than the original.
_MIN_TRANSPOSED_ROW_SIZE = 16
_MAX_TRANSPOSED_CHANNEL_COUNT = 64
# Softmax transposes an inner axis too. That pays on a small tensor, and where the axes after it are too short for the
# original's reductions and broadcasts to be vectorized.
_MAX_SMALL_SOFTMAX_SIZE = 256
_MAX_SHORT_STRIDE = 4
_SLOW_TRANSPOSES = "with the transposes that it needs, the kernel is slower than the original nodes"


def emit_with_casts(b: OnnxBuilder, kernel: Callable[..., Port], *inputs: Port | None, widens: bool = False) -> Port:
    """Emit a kernel in the type that the original computed in. One that `widens` computes in float32 by itself."""
    precision, result = b.site.precision, b.site.outputs[0].dtype
    # PyTorch's older exporter widens a float16 norm to float64, which float16 results cannot tell from float32.
    if precision == "float64" and result == "float16" and all(port.dtype == result for port in inputs if port):
        precision = "float32"
    require(precision != "float64", "the kernels do not compute in float64")
    if widens and all(port.dtype == result for port in inputs if port):
        precision = result
    return b.cast(kernel(*(port and b.cast(port, precision) for port in inputs)), result)


def emit_with_transposes(b: OnnxBuilder, x: Port, order: Sequence[int], kernel: Callable[[Port], Port]) -> Port:
    """Emit a kernel on x with its axes in `order`, and restore their order."""
    return b.transpose(kernel(b.transpose(x, order)), np.argsort(order).tolist())


def find_static_size(axis: int, x: Port, *weights: Port | None) -> int | None:
    """Return the size that x and the weights broadcast to along a negative `axis`, if it is static."""
    for port in filter(None, (x, *weights)):
        shape = port.facts.shape or ()
        if len(shape) >= -axis and isinstance(size := resolve_dim(shape[axis]), int) and (port is x or size > 1):
            return size
    return None


def emit_size(b: OnnxBuilder, axis: int, x: Port, *weights: Port | None) -> int | Port:
    return find_static_size(axis, x, *weights) or (b.size(x, axis) if x.facts.shape is None else read_size(b, x, axis))


def emit_filled(b: OnnxBuilder, value: float, sizes: Sequence[int | Port], dtype: str | None) -> Port:
    return b.expand(b.constant(np.broadcast_to(value, [n if isinstance(n, int) else 1 for n in sizes]), dtype), sizes)


def broadcast_to_weights(b: OnnxBuilder, x: Port, axes: Sequence[int], *weights: Port | None) -> Port:
    """Primitive ops broadcast a graph input of size 1 against a weight. The kernels do not."""
    sizes = [1] * -min(axes)
    for axis in axes if x.facts.shape else ():
        if find_inputs_with_size(b, (x, axis)):
            sizes[axis] = find_static_size(axis, next(filter(None, weights), x), *weights) or 1
    return b.expand(x, sizes) if max(sizes) > 1 else x


def _check_nonempty_axes(b: OnnxBuilder, x: Port, axes: Sequence[int], *weights: Port | None) -> None:
    sizes = [find_static_size(axis, x, *weights) for axis in axes]
    may_be_empty = 0 in sizes or (None in sizes and has_data_dependent_shape(b, x))
    require(not may_be_empty, "the kernel rejects an empty normalized axis, whose size depends on the data here")


def emit_trailing_norm(
    b: OnnxBuilder, op: str, x: Port, weights: list[Port | None], axes: list[int], epsilon: float, since: int = 0
) -> Port:
    """These kernels normalize the last axes, and take weights that have exactly the shape of those axes."""
    _check_nonempty_axes(b, x, axes, *weights)
    x, is_trailing = broadcast_to_weights(b, x, axes, *weights), axes[0] == -len(axes)
    if not is_trailing:
        row_size = math.prod(find_static_size(axis, x, *weights) or 1 for axis in axes)
        is_faster = row_size >= _MIN_TRANSPOSED_ROW_SIZE and axes[-1] - axes[0] < len(axes)
        b.require_faster(is_faster, _SLOW_TRANSPOSES)

    def fit_weight(weight: Port) -> Port:
        sizes = [read_size(b, weight, axis) if weight.rank >= -axis else 1 for axis in axes]
        may_broadcast = any(not isinstance(size, int) or size == 1 for size in sizes)
        return b.expand(b.reshape(weight, sizes), [emit_size(b, a, x, *weights) for a in axes] if may_broadcast else [])

    def emit(data: Port, scale: Port | None, bias: Port | None = None) -> Port:
        ones = None if scale else emit_filled(b, 1.0, [emit_size(b, axis, x, bias) for axis in axes], data.dtype)
        operands = (scale and fit_weight(scale)) or ones, bias and fit_weight(bias)

        def normalize(rows: Port) -> Port:
            return b.op(op, rows, *operands, axis=-len(axes), epsilon=epsilon, since=since)

        if is_trailing:
            return normalize(data)
        order = [axis % x.rank for axis in (*(a for a in range(-x.rank, 0) if a not in axes), *axes)]
        return emit_with_transposes(b, data, order, normalize)

    return emit_with_casts(b, emit, x, *weights, widens=True)


def _emit_channel_norm(
    b: OnnxBuilder, kernel: Callable[..., Port], x: Port, weights: list[Port | None], axis: int
) -> Port:
    """These kernels take the channels second, a scale and a bias, and every weight as a vector."""
    order = [0, axis % x.rank, *(other for other in range(1, x.rank) if other != axis % x.rank)]
    channel_count = find_static_size(axis, x, *weights) or math.inf
    b.require_faster(_is_free_transpose(x, order) or channel_count <= _MAX_TRANSPOSED_CHANNEL_COUNT, _SLOW_TRANSPOSES)
    x = broadcast_to_weights(b, x, [axis], *weights)

    def flatten_weight(weight: Port) -> Port:
        flat = weight if weight.rank == 1 else b.reshape(weight, [-1])
        # A dynamic length may be 1 at run time.
        is_static = all(isinstance(size, int) for size in weight.shape)
        return flat if is_static else b.expand(flat, [emit_size(b, axis, x)])

    def emit(data: Port, *operands: Port | None) -> Port:
        vectors = [
            flatten_weight(weight) if weight else emit_filled(b, default, [emit_size(b, axis, x)], data.dtype)
            for weight, default in zip(operands, (1.0, 0.0, 0.0, 1.0), strict=False)
        ]
        return emit_with_transposes(b, data, order, lambda y: kernel(y, *vectors))

    return emit_with_casts(b, emit, x, *weights)


def _is_free_transpose(x: Port, order: Sequence[int]) -> bool:
    """Whether `order` is the identity, or undoes the transpose before x. Optimizers move one through a bias."""
    if list(order) == sorted(order):
        return True
    source = x.node.operands[0].node if x.node.op in ("add", "identity") else x.node
    return source.op == "transpose" and source.arguments.get("perm") == np.argsort(order).tolist()


@lowering("LayerNorm", "onnx")
def lower_layer_norm(
    b: OnnxBuilder, x: Port, scale: Port | None = None, bias: Port | None = None, *, axes: list[int], epsilon: float
) -> Port:
    return emit_trailing_norm(b, "LayerNormalization", x, [scale, bias], axes, epsilon)


@lowering("RMSNorm", "onnx")
def lower_rms_norm(b: OnnxBuilder, x: Port, scale: Port | None = None, *, axes: list[int], epsilon: float) -> Port:
    return emit_trailing_norm(b, "RMSNormalization", x, [scale], axes, epsilon)


@lowering("InstanceNorm", "onnx")
def lower_instance_norm(
    b: OnnxBuilder, x: Port, scale: Port | None = None, bias: Port | None = None, *, axis: int, epsilon: float
) -> Port:
    _check_nonempty_axes(b, x, get_spatial_axes(x.rank, axis))

    def emit(data: Port, *weights: Port) -> Port:
        # onnxruntime's kernel scales x before it subtracts the mean, which loses the digits of offset data.
        # The pooling also raises on an empty image, on which the kernel aborts.
        centered = b.op("Sub", data, b.op("GlobalAveragePool", data)) if b.has_runtime else data
        return b.op("InstanceNormalization", centered, *weights, epsilon=epsilon)

    return _emit_channel_norm(b, emit, x, [scale, bias], axis)


@lowering("GroupNorm", "onnx")
def lower_group_norm(
    b: OnnxBuilder,
    x: Port,
    scale: Port | None = None,
    bias: Port | None = None,
    *,
    axis: int,
    groups: int,
    epsilon: float,
) -> Port:
    # ONNX defines the variance as mean(x * x) - mean(x) ** 2, which loses the digits of offset data.
    has_same_variance = any(node.op == "sub" and node.operands[0].node.op == "mean" for node in b.site.members)

    def emit(data: Port, *weights: Port) -> Port:
        if not has_same_variance:
            grouped = b.op("Reshape", data, [0, groups, -1])
            data = b.op("Reshape", b.op("Sub", grouped, b.reduce("ReduceMean", grouped, [2])), b.op("Shape", data))
        return b.op("GroupNormalization", data, *weights, num_groups=groups, epsilon=epsilon, since=21)

    return _emit_channel_norm(b, emit, x, [scale, bias], axis)


@lowering("BatchNorm", "onnx")
def lower_batch_norm(
    b: OnnxBuilder,
    x: Port,
    mean: Port,
    variance: Port,
    scale: Port | None = None,
    bias: Port | None = None,
    *,
    axis: int,
    epsilon: float,
) -> Port:
    has_spatial_extent = any(x.shape[index] != 1 for index in get_spatial_axes(x.rank, axis))
    b.require_faster(has_spatial_extent, "without a spatial axis, the kernel is slower than the original nodes")
    has_small_mean = _read_flat(b, mean) ** 2 <= _MAX_MEAN_TO_DEVIATION**2 * (_read_flat(b, variance) + epsilon)
    require(has_small_mean.all(), f"the kernel loses digits if a mean exceeds {_MAX_MEAN_TO_DEVIATION:g} deviations")
    kernel = partial(b.op, "BatchNormalization", epsilon=epsilon, since=9)
    return _emit_channel_norm(b, kernel, x, [scale, bias, mean, variance], axis)


def _read_flat(b: OnnxBuilder, statistic: Port) -> Array:
    """Unlike `b.read`, this leaves verification free to try other values."""
    while statistic.node.op in ("identity", "cast") or statistic.node.kind is OpCategory.RESHAPE:
        statistic = statistic.node.operands[0]
    require(b.is_foldable(statistic), "the mean may be too large for the kernel, as it is not constant")
    return b.get_lazy_tensor(statistic).read().astype(np.float64).ravel()


def emit_activation(b: OnnxBuilder, op: str, x: Port, **attrs: str | float) -> Port:
    # The kernels' sigmoid has an absolute error of 1e-7, as that of the Sigmoid op does.
    is_accurate = any(node.op == "exp" for node in b.site.members) and op in ("Swish", "QuickGelu")
    require(not is_accurate, "the kernel would lose the small values that the original's exponential keeps")
    for before, after in zip(x.facts.shape or (), b.site.outputs[0].shape or (), strict=False):
        is_broadcast = isinstance(before, Dim) and (isinstance(after, int) or after.symbols[0].broadcast_of)
        require(before == after or not is_broadcast, "the original also broadcasts its input")
    # The standard's activations take float64, but `alpha` is a float32.
    if b.site.precision == "float64" and not b.has_runtime and "alpha" not in attrs:
        return b.cast(b.op(op, b.cast(x, "float64"), **attrs), b.site.outputs[0].dtype)
    return emit_with_casts(b, lambda data: b.op(op, data, **attrs), x)


@lowering("Gelu", "onnx")
def lower_gelu(b: OnnxBuilder, x: Port, *, approximate: str) -> Port:
    if approximate == "sigmoid":
        return emit_activation(b, "Swish", x, alpha=SIGMOID_GELU_SLOPE)
    return emit_activation(b, "Gelu", x, approximate=approximate)


@lowering("Silu", "onnx")
def lower_silu(b: OnnxBuilder, x: Port) -> Port:
    return emit_activation(b, "Swish", x)


@lowering("HardSwish", "onnx")
def lower_hard_swish(b: OnnxBuilder, x: Port) -> Port:
    return emit_activation(b, "HardSwish", x)


@lowering("Mish", "onnx")
def lower_mish(b: OnnxBuilder, x: Port) -> Port:
    if b.opset >= 29 and x.dtype == b.site.outputs[0].dtype:
        return b.op("Mish", x)  # From this opset on, it computes in float64.
    # onnxruntime expands the op into Softplus, Tanh and Mul, so it is only as fast as those, and worth no newer opset.
    b.require_faster(b.expected_opset >= 18, "Mish needs opset 18, and is no faster than the original nodes")
    has_softplus = any(node.op == "softplus" for node in b.site.members)
    b.require_faster(has_softplus, "onnxruntime expands Mish into a Softplus, which is slower than Exp and Log")
    return emit_activation(b, "Mish", x)


@lowering("Softmax", "onnx")
def lower_softmax(b: OnnxBuilder, x: Port, *, axes: list[int], overflows: bool) -> Port:
    require(not overflows, "the original overflows on large inputs, and the kernel would not")
    require(len(axes) == 1, "ONNX's Softmax runs along one axis")
    if axes != [-1]:
        sizes = [find_static_size(axis, x) or math.inf for axis in range(-x.rank, 0)]
        is_faster = math.prod(sizes) <= _MAX_SMALL_SOFTMAX_SIZE or math.prod(sizes[axes[0] + 1 :]) <= _MAX_SHORT_STRIDE
        b.require_faster(is_faster, f"along axis {axes[0]} of a large tensor, {_SLOW_TRANSPOSES}")
        b.require_faster(b.expected_opset >= 13, "before opset 13, Softmax runs along all the later axes too")
    return emit_activation(b, "Softmax", x, axis=axes[0], since=11 if axes == [-1] else 13)


def _emit_gated_unit(
    b: OnnxBuilder, op: str, x: Port, up: Port | None, *, up_first: bool, **attrs: str | float
) -> Port:
    if up is None:
        width = x.get_static_size(-1) // 2
        x, up = [b.slice(x, -1, 0, width), b.slice(x, -1, width)][:: -1 if up_first else 1]
    # The ops do not broadcast.
    templates = {axis: [(x, axis), (up, axis)] for axis in range(x.rank)}
    operands = [b.cast(broadcast_to_axes(b, port, templates), b.site.precision) for port in (x, up)]
    return b.cast(b.op(op, *operands, **attrs), b.site.outputs[0].dtype)


@lowering("SwiGLU", "onnx-standard")
def lower_swiglu(b: OnnxBuilder, x: Port, up: Port | None = None, *, alpha: float = 1.0, up_first: bool) -> Port:
    return _emit_gated_unit(b, "SwiGLU", x, up, up_first=up_first, alpha=alpha)


@lowering("GeGLU", "onnx-standard")
def lower_geglu(b: OnnxBuilder, x: Port, up: Port | None = None, *, approximate: str, up_first: bool) -> Port:
    if approximate == "sigmoid":
        return _emit_gated_unit(b, "SwiGLU", x, up, up_first=up_first, alpha=SIGMOID_GELU_SLOPE)
    return _emit_gated_unit(b, "GeGLU", x, up, up_first=up_first, approximate=approximate)


LOWERINGS = [
    lower_layer_norm,
    lower_rms_norm,
    lower_instance_norm,
    lower_group_norm,
    lower_batch_norm,
    lower_gelu,
    lower_silu,
    lower_hard_swish,
    lower_mish,
    lower_softmax,
    Lowering.unsupported("LogSumExpSoftmax", "onnx", "beside an infinity it gives 0, and the kernel NaN"),
    lower_swiglu,
    lower_geglu,
    Lowering.unsupported("SwiGLU", "onnx", "onnxruntime has no kernel for SwiGLU"),
    Lowering.unsupported("GeGLU", "onnx", "onnxruntime has no kernel for GeGLU"),
    Lowering.unsupported("GatedRMSNorm", "onnx", "ONNX has no such op"),
]
