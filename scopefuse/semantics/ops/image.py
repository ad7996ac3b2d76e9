"""Ops that resample images, or rearrange their blocks."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from scopefuse.graph.core import Node
from scopefuse.graph.op_schema import Op
from scopefuse.graph.symbolic_dims import Shape, Size, Unknown, divide, product
from scopefuse.graph.tensor_info import Array
from scopefuse.semantics.ops.convolution import join_image_shape, split_image_shape
from scopefuse.semantics.ops.layout import (
    PartialShape,
    PartialSize,
    as_axes,
    assume_rank,
    get_stated_dtype,
    label_aligned_axes,
    pin_all_axes,
)

Alignment = Literal["asymmetric", "half_pixel", "align_corners"]
"""How an output index maps to an input coordinate."""


def interpolate(x: Array, coordinates: Array, axis: int) -> Array:
    """Interpolate linearly along `axis`. Coordinates out of range are clamped."""
    coordinates = np.clip(coordinates, 0, x.shape[axis] - 1)
    lower = np.floor(coordinates).astype(np.int64)
    fraction = (coordinates - lower).reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
    start, end = x.take(lower, axis), x.take(np.minimum(lower + 1, x.shape[axis] - 1), axis)
    return np.asarray(start + (end - start) * fraction)


def resize_linear(x: Array, sizes: Mapping[int, int], alignment: Alignment) -> Array:
    """Resize each axis in `sizes` by linear interpolation, in float64."""
    x = x.astype(np.float64)
    # The axes that shrink go first, so that no intermediate is larger than both the input and the output.
    for axis, size in sorted(sizes.items(), key=lambda item: item[1] > x.shape[item[0]]):
        input_size, indices = x.shape[axis], np.arange(size)
        if alignment == "align_corners":
            x = interpolate(x, indices * (input_size - 1) / max(size - 1, 1), axis)
        else:
            shift = 0.5 if alignment == "half_pixel" else 0.0
            x = interpolate(x, (indices + shift) * input_size / size - shift, axis)
    return x


def _scale_size(size: Size, scale: float | Unknown) -> Size | None:
    if not isinstance(scale, float):
        return None
    if isinstance(size, int):
        # Runtimes multiply in float32 and the specification exactly, which can round to different sizes.
        exact = math.floor(size * scale)
        return exact if exact == math.floor(np.float32(size) * np.float32(scale)) else None
    return size * int(scale) if scale.is_integer() else None


def _infer_resize_shape(
    x: Shape | None,
    *_: Shape | None,
    scales: Sequence[float] | Unknown | None = None,
    sizes: Sequence[PartialSize] | Unknown | None = None,
    axes: Sequence[int] | None = None,
    exact: bool = True,
    **__: object,
) -> PartialShape:
    """`exact` is false if the output size also depends on a crop or on the aspect ratio."""
    per_axis = sizes if isinstance(sizes, Sequence) and sizes else scales
    x = x or assume_rank(None, len(per_axis) if isinstance(per_axis, Sequence) and not axes else 0)
    axes = as_axes(range(len(x)) if axes is None else axes, len(x))
    if not x:
        raise ValueError("the rank of the input is unknown")
    if isinstance(sizes, Unknown) or isinstance(scales, Unknown) or not exact:
        sizes = [None] * len(axes)
    elif not sizes:
        sizes = [_scale_size(x[axis], scale) for axis, scale in zip(axes, scales or (), strict=True)]
    resized = dict(zip(axes, sizes, strict=True))
    return tuple(resized.get(axis, size) for axis, size in enumerate(x))


def _evaluate_resize(
    x: Array,
    *_: Array | None,
    alignment: Alignment,
    sizes: Sequence[int] | None = None,
    axes: Sequence[int] | None = None,
    **__: object,
) -> Array:
    if not sizes or x.dtype.kind != "f":
        raise ValueError("only a resize of floats to given sizes is modeled")
    resized = zip(as_axes(range(x.ndim) if axes is None else axes, x.ndim), sizes, strict=True)
    return resize_linear(x, {axis: size for axis, size in resized if size != x.shape[axis]}, alignment)


def _label_resized_image_axes(node: Node) -> list[str]:
    return label_aligned_axes(node, pinned=(1, 2))


def _divide_size(size: Size | Unknown, divisor: Size | Unknown) -> Size | None:
    return None if isinstance(size, Unknown) or isinstance(divisor, Unknown) else divide(size, divisor)


def _infer_depth_to_space_shape(x: Shape, *, block: int, channels_last: bool = False) -> PartialShape:
    batch, spatial, channels = split_image_shape(x, channels_last)
    return join_image_shape(batch, [size * block for size in spatial], divide(channels, block * block), channels_last)


def _infer_space_to_depth_shape(x: Shape, *, block: int, channels_last: bool = False) -> PartialShape:
    batch, spatial, channels = split_image_shape(x, channels_last)
    return join_image_shape(batch, [divide(size, block) for size in spatial], channels * block * block, channels_last)


def _sum_margins(block: Shape, margins: Sequence[Shape] | Unknown) -> Sequence[Size]:
    return assume_rank(None, len(block)) if isinstance(margins, Unknown) else [begin + end for begin, end in margins]


def _infer_space_to_batch_shape(x: Shape, *, block: Shape, pads: Sequence[Shape] | Unknown) -> PartialShape:
    axes = zip(x[1:], block, _sum_margins(block, pads), strict=False)
    spatial = [_divide_size(size + padding, step) for size, step, padding in axes]
    return (x[0] * product(block), *spatial, *x[len(block) + 1 :])


def _infer_batch_to_space_shape(x: Shape, *, block: Shape, crops: Sequence[Shape] | Unknown) -> PartialShape:
    axes = zip(x[1:], block, _sum_margins(block, crops), strict=False)
    spatial = [size * step - crop for size, step, crop in axes]
    return (_divide_size(x[0], product(block)), *spatial, *x[len(block) + 1 :])


RESIZE = Op("resize", _evaluate_resize, _infer_resize_shape, axis_labels=pin_all_axes)
RESIZE_IMAGE = Op(
    "resize_image",
    lambda x, size, to, alignment: resize_linear(x, {1: size[0], 2: size[1]}, alignment),
    lambda x, *_, size, **__: (assume_rank(x, 4)[0], *size, assume_rank(x, 4)[3]),
    dtype=get_stated_dtype,
    axis_labels=_label_resized_image_axes,
)
AFFINE_GRID = Op("affine_grid", shape=lambda theta, size: (size[0], *size[2:], len(size) - 2))
GRID_SAMPLE = Op("grid_sample", shape=lambda x, grid: (*x[:2], *grid[1:-1]))
ROI_POOL = Op("roi_pool", shape=lambda x, rois, *_, size: (rois[0], x[1], *size))
CROP_AND_RESIZE = Op("crop_and_resize", shape=lambda x, boxes, _, size: (boxes[0], *size, x[3]), dtype="float32")
DEPTH_TO_SPACE = Op("depth_to_space", shape=_infer_depth_to_space_shape)
SPACE_TO_DEPTH = Op("space_to_depth", shape=_infer_space_to_depth_shape)
SPACE_TO_BATCH = Op("space_to_batch", shape=_infer_space_to_batch_shape)
BATCH_TO_SPACE = Op("batch_to_space", shape=_infer_batch_to_space_shape)
