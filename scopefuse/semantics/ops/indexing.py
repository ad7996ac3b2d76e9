"""Ops that slice or pad a tensor."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from scopefuse.graph.core import Node
from scopefuse.graph.op_schema import Op, OpCategory
from scopefuse.graph.symbolic_dims import (
    UNKNOWN,
    Dim,
    Shape,
    Size,
    Unknown,
    create_clamped_dim,
    create_truncated_dim,
    is_nonnegative,
)
from scopefuse.graph.tensor_info import Array
from scopefuse.semantics.ops.layout import (
    PartialShape,
    PartialSize,
    as_axes,
    assume_rank,
    define_data_movement_op,
    label_aligned_axes,
)

# Exporters write "to the end" as the largest value of some integer type.
_UNBOUNDED = 2**31 - 1
# tf2onnx writes it as this value, which a dimension could exceed.
_TF2ONNX_UNBOUNDED = 10**9

type Index = list[slice | Size | None]
"""A NumPy index with one entry per axis: a slice, an element's index, or None for a new axis."""


def _infer_sliced_size(size: Size, part: slice) -> Size | None:
    start, stop, step = part.start, part.stop, 1 if part.step is None else part.step
    if isinstance(size, int) and all(bound is None or isinstance(bound, int) for bound in (start, stop, step)):
        return len(range(size)[part])
    if step == -1 and start in (None, -1) and (stop is None or (isinstance(stop, int) and stop <= -_UNBOUNDED)):
        return size
    if step != 1 or start is UNKNOWN or stop is UNKNOWN:
        return None
    if start in (None, 0) and stop == _TF2ONNX_UNBOUNDED and isinstance(size, Dim):
        return create_clamped_dim(size, _TF2ONNX_UNBOUNDED)
    if start in (None, 0) and isinstance(stop, Dim) and is_nonnegative(stop) and isinstance(size, int) and size:
        return create_truncated_dim(stop, size)
    first = _resolve_bound(0 if start is None else start, size)
    last = _resolve_bound(size if stop is None else stop, size)
    if first is None or last is None:
        return None
    return last - first if first == 0 or is_nonnegative(last - first) else None


def _resolve_bound(bound: Size, size: Size) -> Size | None:
    """Return a slice bound as an offset in [0, size], if that holds for all values of the dynamic dimensions."""
    if bound in (0, size):
        return bound
    if not is_nonnegative(bound):
        return size + bound if is_nonnegative(-bound - 1) and is_nonnegative(size + bound) else None
    if (isinstance(bound, int) and bound >= _UNBOUNDED) or is_nonnegative(bound - size):
        return size
    return bound if is_nonnegative(size - bound) else None


def _infer_indexed_shape(x: Shape, index: Index) -> PartialShape:
    sizes = iter(x)
    shape: list[PartialSize] = []
    for part in index:
        if part is None:
            shape.append(1)
        elif isinstance(part, slice):
            shape.append(_infer_sliced_size(next(sizes), part))
        else:
            next(sizes)
    return (*shape, *sizes)


def _define_indexing_op(name: str, create_index: Callable[..., Index]) -> Op:
    return define_data_movement_op(
        name,
        lambda x, **arguments: x[*create_index(x.shape, **arguments), ...],
        lambda x, **arguments: _infer_indexed_shape(x, create_index(x, **arguments)),
    )


def _create_slice_index(
    x: Shape, *, starts: Shape, ends: Shape, axes: Sequence[int] | None = None, steps: Shape | None = None
) -> Index:
    index: Index = [slice(None)] * len(x)
    axes = as_axes(range(len(starts)) if axes is None else axes, len(x))
    for axis, start, end, step in zip(axes, starts, ends, [1] * len(starts) if steps is None else steps, strict=True):
        index[axis] = slice(start, UNKNOWN if _is_runtime_dependent(x[axis], start, end, step) else end, step)
    return index


def _is_runtime_dependent(size: Size, start: Size, end: Size, step: Size) -> bool:
    """With a negative step, ONNX clamps a start below -size to 0, and onnxruntime reads an unbounded end as -inf."""
    if not isinstance(step, int) or step > 0:
        return False
    is_start_clamped = isinstance(start, int) and isinstance(size, int) and start < -size
    return is_start_clamped or (isinstance(end, int) and end >= _UNBOUNDED)


def _evaluate_window(x: Array, *, begin: Sequence[int], size: Sequence[int]) -> Array:
    bounds = zip(begin, size, strict=True)
    return x[tuple(slice(start, None if length == -1 else start + length) for start, length in bounds)]


def _infer_window_shape(x: Shape, *, begin: Shape | Unknown, size: Shape) -> Shape:
    starts = assume_rank(None if isinstance(begin, Unknown) else begin, len(x))
    return tuple(
        total - start if length == -1 else length for total, start, length in zip(x, starts, size, strict=True)
    )


def _create_strided_index(x: Shape, *, begin: Shape, end: Shape, strides: Shape, masks: Sequence[int]) -> Index:
    index: Index = []
    ellipsis_index = len(begin)
    for bit, (start, stop, step) in enumerate(zip(begin, end, strides, strict=True)):
        from_start, to_end, ellipsis, new_axis, shrink = (mask >> bit & 1 for mask in masks)
        if ellipsis:
            ellipsis_index = bit
        elif new_axis or shrink:
            index.append(None if new_axis else start)
        else:
            index.append(slice(None if from_start else start, None if to_end else stop, step))
    index[ellipsis_index:ellipsis_index] = [slice(None)] * (len(x) - sum(part is not None for part in index))
    return index


def _list_pad_widths[T: (int, Size)](
    rank: int, pads: Sequence[T | list[T]], axes: Sequence[int] | None
) -> list[Sequence[T | int]]:
    """Return (begin, end) for every axis. TensorFlow lists such pairs; ONNX lists all begins, then all ends."""
    pairs: list[Sequence[T]] = [pair for pair in pads if isinstance(pair, list)]
    if flat := [width for width in pads if not isinstance(width, list)]:
        pairs = list(zip(flat[: len(flat) // 2], flat[len(flat) // 2 :], strict=True))
    widths = dict(zip(as_axes(range(rank) if axes is None else axes, rank), pairs, strict=True))
    return [widths.get(axis, (0, 0)) for axis in range(rank)]


def _infer_pad_shape(
    x: Shape,
    *_: Shape | None,
    pads: Sequence[Size | list[Size]] | Unknown,
    axes: Sequence[int] | Unknown | None = None,
    **__: object,
) -> PartialShape:
    if isinstance(pads, Unknown) or isinstance(axes, Unknown):
        return (None,) * len(x)
    widths = _list_pad_widths(len(x), pads, axes)
    return tuple(size + begin + end for size, (begin, end) in zip(x, widths, strict=True))


def _evaluate_pad(
    x: Array,
    fill: Array | None = None,
    *,
    pads: Sequence[int | list[int]],
    axes: Sequence[int] | None = None,
    mode: Literal["constant", "edge", "reflect", "symmetric", "wrap"] = "constant",
    value: float = 0.0,
) -> Array:
    """A negative width crops the input first. The operand `fill` replaces the attribute `value`."""
    crop, widths = [], []
    for size, (begin, end) in zip(x.shape, _list_pad_widths(x.ndim, pads, axes), strict=True):
        start, stop = -min(begin, 0), size + min(end, 0)
        if start > stop or (mode == "reflect" and max(begin, end) >= max(stop - start, 1)):
            raise ValueError(f"runtimes differ on pads ({begin}, {end}) in mode {mode} for a dimension of {size}")
        crop.append(slice(start, stop))
        widths.append((max(begin, 0), max(end, 0)))
    if mode != "constant":
        return np.pad(x[*crop], widths, mode)
    return np.pad(x[*crop], widths, constant_values=value if fill is None else fill.item())


SLICE = replace(_define_indexing_op("slice", _create_slice_index), axis_labels=label_aligned_axes)
STRIDED_SLICE = _define_indexing_op("strided_slice", _create_strided_index)
WINDOW = define_data_movement_op("window", _evaluate_window, _infer_window_shape)
PAD = Op("pad", _evaluate_pad, _infer_pad_shape, OpCategory.INDEX, axis_labels=label_aligned_axes)


def inserts_axes(node: Node) -> bool:
    """Return whether `node` is a slice that keeps every size and adds axes of size 1, as `x[:, None]` does."""
    if node.op != "strided_slice":
        return False
    source, result = node.operands[0].facts.shape, node.output.facts.shape
    if source is None or result is None or len(result) <= len(source):
        return False
    return [size for size in source if size != 1] == [size for size in result if size != 1]
