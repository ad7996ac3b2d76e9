"""Ops that slide a window over the spatial axes: convolution and pooling."""

import itertools
import math
from collections.abc import Iterator, Sequence
from types import EllipsisType
from typing import Literal, NamedTuple, TypedDict, Unpack

import numpy as np

from scopefuse.graph.core import Node
from scopefuse.graph.op_schema import Op
from scopefuse.graph.symbolic_dims import Shape, Size, Unknown
from scopefuse.graph.tensor_info import Array
from scopefuse.limits import MAX_CONTRACTION_STEPS, MAX_WINDOW_TAPS
from scopefuse.semantics.ops.layout import (
    PartialShape,
    PartialSize,
    assume_rank,
    label_aligned_axes,
    pin_all_axes,
    require_static_shape,
)

type KernelLayout = Literal["out_first", "out_last", "depthwise"]
"""[out, in, *spatial], [*spatial, in, out] or [*spatial, in, multiplier]."""


type _SpatialIndex = tuple[EllipsisType | int | slice, ...]


class Window(TypedDict, total=False):
    """How a window slides. The sequences cover the spatial axes only; `pads` lists all begins, then all ends."""

    strides: Sequence[int] | None
    dilations: Sequence[int] | None
    pads: Sequence[int] | None
    same: bool
    """Pad so that the output size is ceil(size / stride). An odd element goes to the end, unless `lower`."""
    lower: bool
    ceil: bool
    channels_last: bool


class _AxisWindow(NamedTuple):
    span: Size
    stride: int
    dilation: int
    pad_begin: int
    pad_end: int


class _Tap(NamedTuple):
    """One kernel element: the input elements that it reads, and the output elements that those contribute to."""

    kernel_index: _SpatialIndex
    input_slices: _SpatialIndex
    output_slices: _SpatialIndex


def split_image_shape(x: Shape, channels_last: bool) -> tuple[Size, Shape, Size]:
    """Return the batch size, the spatial dimensions and the channel count."""
    return (x[0], x[1:-1], x[-1]) if channels_last else (x[0], x[2:], x[1])


def join_image_shape(
    batch: PartialSize, spatial: Sequence[PartialSize], channels: PartialSize, channels_last: bool
) -> PartialShape:
    return (batch, *spatial, channels) if channels_last else (batch, channels, *spatial)


def _list_axis_windows(kernel: Sequence[Size], window: Window) -> list[_AxisWindow]:
    rank = len(kernel)
    strides, dilations = window.get("strides") or [1] * rank, window.get("dilations") or [1] * rank
    pads = window.get("pads") or [0] * (2 * rank)
    return [
        _AxisWindow((size - 1) * dilation + 1, stride, dilation, begin, end)
        for size, stride, dilation, begin, end in zip(kernel, strides, dilations, pads[:rank], pads[rank:], strict=True)
    ]


def _count_windows(size: Size, axis: _AxisWindow, window: Window) -> Size | None:
    """None where runtimes differ: a last window that overhangs, or an input smaller than one window."""
    extent = size - 1 if window.get("same") else size + axis.pad_begin + axis.pad_end - axis.span
    if axis.stride == 1:
        return extent + 1
    if not isinstance(extent, int) or extent < 0 or (window.get("ceil") and extent % axis.stride):
        return None
    return extent // axis.stride + 1


def _infer_window_shape(x: Shape | None, kernel: Sequence[Size], channels: Size | None, window: Window) -> PartialShape:
    channels_last = window.get("channels_last", False)
    batch, spatial, input_channels = split_image_shape(assume_rank(x, len(kernel) + 2), channels_last)
    axes = _list_axis_windows(kernel, window)
    sizes = [_count_windows(size, axis, window) for size, axis in zip(spatial, axes, strict=True)]
    return join_image_shape(batch, sizes, input_channels if channels is None else channels, channels_last)


def _compute_output_sizes(sizes: Sequence[int], kernel: Sequence[int], window: Window) -> tuple[int, ...]:
    axes = _list_axis_windows(kernel, window)
    return require_static_shape([_count_windows(size, axis, window) for size, axis in zip(sizes, axes, strict=True)])


def _iterate_taps(
    input_sizes: Sequence[int], output_sizes: Sequence[int], kernel: Sequence[int], window: Window
) -> Iterator[_Tap]:
    """Yield the taps that read more than padding. Padding is never allocated, so its size costs nothing."""
    if (tap_count := math.prod(kernel)) > MAX_WINDOW_TAPS:
        raise ValueError(f"the window has {tap_count} elements; the limit MAX_WINDOW_TAPS is {MAX_WINDOW_TAPS}")
    taps_by_axis = []
    for size, count, length, axis in zip(
        input_sizes, output_sizes, kernel, _list_axis_windows(kernel, window), strict=True
    ):
        stride, pad_begin = axis.stride, axis.pad_begin
        if window.get("same"):
            padding = (count - 1) * stride + (length - 1) * axis.dilation + 1 - size
            if padding < -1:
                raise ValueError(f"onnxruntime crops by a SAME padding of {padding}, and other runtimes clamp it to 0")
            pad_begin = max(padding + window.get("lower", False), 0) // 2
        taps = []
        for index in range(length):
            offset = index * axis.dilation - pad_begin
            start, stop = max(-(offset // stride), 0), min((size - 1 - offset) // stride + 1, count)
            if start < stop:
                source = slice(start * stride + offset, (stop - 1) * stride + offset + 1, stride)
                taps.append((index, source, slice(start, stop)))
        taps_by_axis.append(taps)
    return (_Tap(*zip([...] * 3, *taps, strict=True)) for taps in itertools.product(*taps_by_axis))


def _are_all_taps_used(x: Array, kernel: Sequence[int], window: Window) -> list[Array]:
    """A tap that reads only padding at the test's sizes is an uncovered branch."""
    sizes = _move_channels_first(x, window).shape[2:]
    taps = _iterate_taps(sizes, _compute_output_sizes(sizes, kernel, window), kernel, window)
    return [np.array(sum(1 for _ in taps) == math.prod(kernel))]


def _move_channels_first(x: Array, window: Window) -> Array:
    return np.moveaxis(x, -1, 1) if window.get("channels_last") else x


def _restore_channels(y: Array, window: Window) -> Array:
    return np.moveaxis(y, 1, -1) if window.get("channels_last") else y


def _to_out_first(kernel: Array, layout: KernelLayout) -> Array:
    if layout == "depthwise":
        kernel = kernel.reshape(*kernel.shape[:-2], 1, -1)
    return kernel if layout == "out_first" else np.moveaxis(kernel, (-1, -2), (0, 1))


def _accumulate_taps(
    x: Array, kernel: Array, bias: Array | None, sizes: Sequence[int], taps: Iterator[_Tap], window: Window
) -> Array:
    """`x` is channels-first, and `kernel` is [groups, out, in, *spatial] with the channel counts of one group."""
    groups, output_channels, input_channels = kernel.shape[:3]
    if (step_count := len(x) * math.prod(sizes) * kernel.size) > MAX_CONTRACTION_STEPS:
        raise ValueError(f"the convolution takes {step_count} steps; the limit is {MAX_CONTRACTION_STEPS}")
    x = x.reshape(len(x), groups, input_channels, *x.shape[2:])
    y = np.zeros((len(x), groups, output_channels, *sizes), x.dtype)
    for tap in taps:
        weights = kernel[tap.kernel_index]
        y[tap.output_slices] += np.einsum("ngi...,goi->ngo...", x[tap.input_slices], weights)
    y = y.reshape(len(x), groups * output_channels, *sizes)
    return _restore_channels(y if bias is None else y + bias.reshape(-1, *[1] * len(sizes)), window)


def infer_conv_shape(
    x: Shape, kernel: Shape | None, *_: Shape | None, layout: KernelLayout, **window: Unpack[Window]
) -> PartialShape:
    kernel = kernel or assume_rank(None, len(x))
    if layout == "out_first":
        return _infer_window_shape(x, kernel[2:], kernel[0], window)
    return _infer_window_shape(x, kernel[:-2], kernel[-1] * (kernel[-2] if layout == "depthwise" else 1), window)


def _evaluate_conv(
    x: Array, kernel: Array, bias: Array | None = None, *, layout: KernelLayout, **window: Unpack[Window]
) -> Array:
    """The group count follows from the channel counts, so it also holds for shrunk tensors."""
    x, kernel = _move_channels_first(x, window), _to_out_first(kernel, layout)
    sizes = _compute_output_sizes(x.shape[2:], kernel.shape[2:], window)
    taps = _iterate_taps(x.shape[2:], sizes, kernel.shape[2:], window)
    grouped = kernel.reshape(x.shape[1] // kernel.shape[1], -1, *kernel.shape[1:])
    return _accumulate_taps(x, grouped, bias, sizes, taps, window)


def _list_conv_branches(
    x: Array, kernel: Array, *_: Array | None, layout: KernelLayout, **window: Unpack[Window]
) -> list[Array]:
    return _are_all_taps_used(x, _to_out_first(kernel, layout).shape[2:], window)


def _label_conv_axes(node: Node) -> list[str]:
    """The channels shrink in a dense convolution, and in a depthwise one with multiplier 1."""
    x, kernel = (port.shape for port in node.operands[:2])
    layout, channels_last = node.arguments["layout"], node.arguments.get("channels_last", False)
    channel_axis, spatial = -1 if channels_last else 1, "_" * (len(x) - 2)
    channels, group_channels = x[channel_axis], kernel[1 if layout == "out_first" else -2]
    source = result = kernel_in = kernel_out = "_"
    if layout != "depthwise" and channels == group_channels:
        source, result, kernel_in, kernel_out = "ioio"
    elif channels == node.output.shape[channel_axis] and (layout == "depthwise" or group_channels == 1):
        source = result = kernel_in = kernel_out = "c"
    x_labels, y_labels = (f"n{spatial}{c}" if channels_last else f"n{c}{spatial}" for c in (source, result))
    kernel_labels = kernel_out + kernel_in + spatial if layout == "out_first" else spatial + kernel_in + kernel_out
    return [x_labels, kernel_labels, *[result] * len(node.operands[2:]), y_labels]


def _infer_conv_transpose_shape(
    x: Shape | None,
    kernel: Shape,
    *_: Shape | None,
    groups: int,
    extra: Sequence[int] | None,
    sized: bool,
    **window: Unpack[Window],
) -> PartialShape:
    """`extra` is the output padding. `sized` means that an output size sets the padding; runtimes differ there."""
    x = assume_rank(x, len(kernel))
    axes = zip(x[2:], _list_axis_windows(kernel[2:], window), extra or [0] * (len(x) - 2), strict=True)
    sizes = [
        None if sized else (size - 1) * axis.stride + axis.span - axis.pad_begin - axis.pad_end + output_padding
        for size, axis, output_padding in axes
    ]
    return (x[0], kernel[1] * groups, *sizes)


def _convolve_transposed(
    x: Array, kernel: Array, bias: Array | None, groups: int, sizes: Sequence[int], window: Window
) -> Array:
    """The adjoint of a convolution: every tap runs from its output elements to its input elements."""
    taps = _iterate_taps(sizes, x.shape[2:], kernel.shape[2:], window)
    adjoint_taps = (_Tap(tap.kernel_index, tap.output_slices, tap.input_slices) for tap in taps)
    grouped = kernel.reshape(groups, -1, *kernel.shape[1:]).swapaxes(1, 2)
    return _accumulate_taps(x, grouped, bias, sizes, adjoint_taps, window)


def _evaluate_conv_transpose(
    x: Array,
    kernel: Array,
    bias: Array | None = None,
    *,
    groups: int,
    extra: Sequence[int] | None,
    sized: bool,
    **window: Unpack[Window],
) -> Array:
    shape = _infer_conv_transpose_shape(x.shape, kernel.shape, groups=groups, extra=extra, sized=sized, **window)
    return _convolve_transposed(x, kernel, bias, groups, require_static_shape(shape)[2:], window)


def _infer_conv_input_shape(
    kernel: Shape, gradient: Shape, *, sizes: Sequence[PartialSize] | Unknown, **window: Unpack[Window]
) -> PartialShape:
    """`sizes` is the whole shape, or only its spatial part."""
    if isinstance(sizes, Unknown):
        sizes = [None] * (len(gradient) - 2)
    if len(sizes) == len(gradient):
        return tuple(sizes)
    return join_image_shape(gradient[0], sizes, None, window["channels_last"])


def _evaluate_conv_input(kernel: Array, gradient: Array, *, sizes: Sequence[int], **window: Unpack[Window]) -> Array:
    shape = require_static_shape(_infer_conv_input_shape(kernel.shape, gradient.shape, sizes=sizes, **window))
    spatial, channels = (shape[1:-1], shape[-1]) if window["channels_last"] else (shape[2:], shape[1])
    gradient, kernel = _move_channels_first(gradient, window), _to_out_first(kernel, "out_last")
    return _convolve_transposed(gradient, kernel, None, channels // kernel.shape[1], spatial, window)


def _infer_pool_shapes(
    x: Shape | None, *, kernel: Sequence[int], reduction: str = "", **window: Unpack[Window]
) -> list[PartialShape]:
    """The values, then the indices of the maxima."""
    return [_infer_window_shape(x, kernel, None, window)] * 2


def _evaluate_pool(
    x: Array, *, kernel: Sequence[int], reduction: Literal["max", "mean", "padded_mean"], **window: Unpack[Window]
) -> Array:
    """`padded_mean` counts the padding as zeros; the other reductions ignore it."""
    x = _move_channels_first(x, window)
    sizes = _compute_output_sizes(x.shape[2:], kernel, window)
    combine, initial = (np.maximum, -np.inf) if reduction == "max" else (np.add, 0.0)
    y, counts = np.full((*x.shape[:2], *sizes), initial), np.zeros(sizes)
    for tap in _iterate_taps(x.shape[2:], sizes, kernel, window):
        y[tap.output_slices] = combine(y[tap.output_slices], x[tap.input_slices])
        counts[tap.output_slices] += 1
    if not counts.all():
        raise ValueError("runtimes differ on a window that contains only padding")
    if reduction != "max":
        y /= counts if reduction == "mean" else math.prod(kernel)
    return _restore_channels(y.astype(x.dtype), window)


def _list_pool_branches(x: Array, *, kernel: Sequence[int], reduction: str, **window: Unpack[Window]) -> list[Array]:
    return _are_all_taps_used(x, kernel, window)


def _label_pool_axes(node: Node) -> list[str]:
    axes = range(node.operands[0].rank)
    return label_aligned_axes(node, pinned=axes[1:-1] if node.arguments.get("channels_last") else axes[2:])


def _infer_stft_shape(
    x: Shape | None, window: Shape | None = None, *, step: PartialSize, length: Size | None = None, one_sided: bool
) -> PartialShape:
    x = assume_rank(x, 3)
    length = assume_rank(window, 1)[0] if length is None else length
    frames = _count_windows(x[1], _AxisWindow(length, step, 1, 0, 0), {}) if isinstance(step, int) else None
    return (x[0], frames, length // 2 + 1 if one_sided else length, 2)


CONV = Op("conv", _evaluate_conv, infer_conv_shape, branches=_list_conv_branches, axis_labels=_label_conv_axes)
CONV_TRANSPOSE = Op("conv_transpose", _evaluate_conv_transpose, _infer_conv_transpose_shape, axis_labels=pin_all_axes)
CONV_INPUT = Op("conv_input", _evaluate_conv_input, _infer_conv_input_shape, axis_labels=pin_all_axes)
POOL = Op(
    "pool",
    _evaluate_pool,
    _infer_pool_shapes,
    dtype=lambda x, *_, **__: [x, "int64"],
    branches=_list_pool_branches,
    axis_labels=_label_pool_axes,
)
GLOBAL_POOL = Op("global_pool", shape=lambda x: (*x[:2], *[1] * (len(x) - 2)))
COL_TO_IMAGE = Op("col_to_image", shape=lambda x, size, block: (x[0], x[1] // math.prod(block), *size))
STFT = Op("stft", shape=_infer_stft_shape)
