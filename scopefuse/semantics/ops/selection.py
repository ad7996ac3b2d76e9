"""Ops that read or write the elements which an index tensor, a mask or a sort selects."""

from collections.abc import Callable, Sequence

import numpy as np

from scopefuse.graph.core import Node
from scopefuse.graph.op_schema import Op, OpCategory
from scopefuse.graph.symbolic_dims import Dim, Shape, Size
from scopefuse.graph.tensor_info import Array
from scopefuse.semantics.ops.layout import (
    PartialShape,
    as_axes,
    define_data_movement_op,
    label_aligned_axes,
    pin_all_axes,
    replace_axis,
)

_SCATTER_REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


def _get_scalar[T](value: T | list[T]) -> T:
    """ONNX passes some scalar arguments as vectors of one element."""
    (scalar,) = value if isinstance(value, list) else [value]
    return scalar


def _label_axes_except_axis(node: Node) -> list[str]:
    return label_aligned_axes(node, pinned=as_axes(node.arguments.get("axis", 0), node.operands[0].rank))


def _evaluate_gather(x: Array, indices: Array, *, axis: int = 0) -> Array:
    return np.asarray(np.take(x, indices.astype(np.int64), axis), x.dtype)


def _evaluate_batched_gather(x: Array, indices: Array, *, axis: int, batch_dims: int) -> Array:
    (axis,), batch, rest = as_axes(axis, x.ndim), indices.shape[:batch_dims], indices.shape[batch_dims:]
    leading = np.indices(x.shape[:axis] + (1,) * len(rest), sparse=True)[:axis]
    return np.asarray(x[*leading, indices.reshape(batch + (1,) * (axis - len(batch)) + rest)])


def _create_element_index(indices: Array, axis: int) -> tuple[Array, ...]:
    """Return the NumPy index that takes `indices` along `axis`, and each element's own position along the others."""
    index: list[Array] = list(np.indices(indices.shape, sparse=True))
    index[axis] = indices
    return tuple(index)


def _create_nd_index(indices: Array, batch_dims: int = 0) -> tuple[Array, ...]:
    """Return the NumPy index for the coordinate tuples along the last axis of `indices`."""
    if not indices.shape[-1]:
        raise ValueError("empty coordinate tuples are not modeled")
    return (*np.indices(indices.shape[:-1], sparse=True)[:batch_dims], *np.moveaxis(indices, -1, 0))


def _infer_gather_nd_shape(x: Shape, indices: Shape, *, batch_dims: int = 0) -> Shape:
    if isinstance(depth := indices[-1], Dim):
        raise ValueError("the last dimension of the indices is dynamic")
    return (*indices[:-1], *x[batch_dims + depth :])


def _scatter(x: Array, index: tuple[Array, ...], updates: Array, reduction: str) -> Array:
    """Without a reduction, the last of several updates to one element remains, as on the CPU."""
    y = np.array(x)
    if reduction == "none":
        y[index] = updates
    else:
        _SCATTER_REDUCTIONS[reduction].at(y, index, updates)
    return y


def _infer_one_hot_shape(
    indices: Shape, *_: Shape, depth: Size | float | list[Size | float], axis: int, **__: object
) -> Shape:
    (axis,) = as_axes(axis, len(indices) + 1)
    (size,) = depth if isinstance(depth, list) else [depth]
    return (*indices[:axis], int(size) if isinstance(size, float) else size, *indices[axis:])


def _create_one_hot_mask(indices: Array, *_: Array, depth: float | list[float], axis: int, wraps: bool) -> Array:
    """`wraps` means that a negative index counts from the end. An index out of range selects no class."""
    class_count, indices = int(_get_scalar(depth)), indices.astype(np.int64)
    if wraps:
        indices = np.where(indices < 0, indices + class_count, indices)
    return np.moveaxis(np.asarray(indices[..., None] == np.arange(class_count)), -1, axis)


def _evaluate_one_hot(indices: Array, *values: Array, depth: float | list[float], axis: int, wraps: bool) -> Array:
    """`values` is the scalars on and off, or the one vector [off, on]."""
    on, off = values if len(values) == 2 else values[0][::-1]
    return np.where(_create_one_hot_mask(indices, depth=depth, axis=axis, wraps=wraps), on, off)


def _evaluate_top_k(x: Array, *, k: int | list[int], axis: int, to: str, largest: bool = True) -> list[Array]:
    """Equal elements keep their order."""
    if not 0 <= (count := _get_scalar(k)) <= x.shape[axis]:
        raise ValueError(f"k is {count}, but the axis has {x.shape[axis]} elements")
    if largest:
        # Negation would wrap unsigned integers, so this reverses the ascending order of the reversed axis.
        order = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, stable=True), axis)
    else:
        order = np.argsort(x, axis, stable=True)
    indices = order.take(np.arange(count), axis)
    return [np.take_along_axis(x, indices, axis), indices.astype(to)]


def _evaluate_reverse_sequence(x: Array, lengths: Array, *, batch_axis: int, time_axis: int) -> Array:
    sequences = np.moveaxis(x, (batch_axis, time_axis), (0, 1))
    batch, steps = np.ogrid[: len(sequences), : sequences.shape[1]]
    if lengths.shape != (len(batch),) or ((lengths < 0) | (lengths > steps.size)).any():
        raise ValueError(f"lengths must be {len(batch)} integers in [0, {steps.size}]")
    sources = np.where(steps < lengths[:, None], lengths[:, None] - 1 - steps, steps)
    return np.moveaxis(np.asarray(sequences[batch, sources]), (0, 1), (batch_axis, time_axis))


def _list_branches_of(create_mask: Callable[..., Array]) -> Callable[..., Sequence[Array]]:
    return lambda *arrays, **arguments: [mask := create_mask(*arrays, **arguments), ~mask]


def _define_diagonal_mask_op(name: str, is_kept: Callable[..., Array]) -> Op:
    """Define an op that zeroes the elements of matrices for which `is_kept(column - row, **arguments)` is false."""

    def create_mask(x: Array, **arguments: object) -> Array:
        rows, columns = np.ogrid[: x.shape[-2], : x.shape[-1]]
        return is_kept(columns - rows, **arguments)

    def evaluate(x: Array, **arguments: object) -> Array:
        return np.where(create_mask(x, **arguments), x, np.zeros((), x.dtype))

    return Op(name, evaluate, lambda x, **_: x, branches=_list_branches_of(create_mask))


def _is_in_triangle(offsets: Array, *, upper: bool, diagonal: int | list[int] = 0) -> Array:
    return offsets >= _get_scalar(diagonal) if upper else offsets <= _get_scalar(diagonal)


def _is_in_band(offsets: Array, *, lower: int, upper: int) -> Array:
    """A negative bound keeps the whole triangle."""
    return np.logical_and((lower < 0) | (offsets >= -lower), (upper < 0) | (offsets <= upper))


def _infer_unique_shapes(x: Shape, *, axis: int | None) -> list[PartialShape]:
    """The values, their first indices, the inverse indices and the counts."""
    return [
        (None,) if axis is None else replace_axis(x, axis, None),
        (None,),
        (None if axis is None else x[axis],),
        (None,),
    ]


GATHER = define_data_movement_op("gather", _evaluate_gather, lambda x, indices, axis=0: replace_axis(x, axis, *indices))
BATCHED_GATHER = Op(
    "batched_gather",
    _evaluate_batched_gather,
    lambda x, indices, axis, batch_dims: replace_axis(x, axis, *indices[batch_dims:]),
    OpCategory.INDEX,
)
GATHER_ELEMENTS = Op(
    "gather_elements",
    lambda x, indices, axis: x[_create_element_index(indices, axis)],
    lambda x, indices, **_: indices,
    OpCategory.INDEX,
    axis_labels=_label_axes_except_axis,
)
GATHER_ND = Op(
    "gather_nd",
    lambda x, indices, batch_dims=0: x[_create_nd_index(indices, batch_dims)],
    _infer_gather_nd_shape,
    OpCategory.INDEX,
)
SCATTER_ELEMENTS = Op(
    "scatter_elements",
    lambda x, indices, updates, axis, reduction: _scatter(x, _create_element_index(indices, axis), updates, reduction),
    lambda x, *_, **__: x,
    axis_labels=_label_axes_except_axis,
)
SCATTER_ND = Op(
    "scatter_nd",
    lambda x, indices, updates, reduction: _scatter(x, _create_nd_index(indices), updates, reduction),
    lambda x, *_, **__: x,
    axis_labels=pin_all_axes,
)
SCATTER_INTO_ZEROS = Op(
    "scatter_into_zeros",
    lambda indices, updates, shape: _scatter(np.zeros(shape, updates.dtype), _create_nd_index(indices), updates, "add"),
    lambda *_, shape: tuple(shape),
    dtype=lambda indices, updates, **_: updates,
    axis_labels=pin_all_axes,
)
ONE_HOT = Op(
    "one_hot",
    _evaluate_one_hot,
    _infer_one_hot_shape,
    dtype=lambda *dtypes, **_: dtypes[-1],
    branches=_list_branches_of(_create_one_hot_mask),
)
TOP_K = Op(
    "top_k",
    _evaluate_top_k,
    lambda x, k, axis, **_: [replace_axis(x, axis, _get_scalar(k))] * 2,
    dtype=lambda x, to, **_: [x, to],
    axis_labels=_label_axes_except_axis,
)
REVERSE_SEQUENCE = Op(
    "reverse_sequence",
    _evaluate_reverse_sequence,
    lambda x, *_, **__: x,
    axis_labels=lambda node: label_aligned_axes(
        node, as_axes(node.arguments["time_axis"], node.output.rank), node.arguments["batch_axis"]
    ),
)
TRIANGLE = _define_diagonal_mask_op("triangle", _is_in_triangle)
BAND = _define_diagonal_mask_op("band", _is_in_band)
NON_ZERO = Op(
    "non_zero",
    lambda x, by_row: np.argwhere(x) if by_row else np.argwhere(x).T,
    lambda x, by_row: (None, len(x)) if by_row else (len(x) or None, None),
    dtype="int64",
)
COMPRESS = Op("compress", shape=lambda x, _, axis: (None,) if axis is None else replace_axis(x, axis, None))
UNIQUE = Op("unique", shape=lambda x, to: [(None,), x], dtype=lambda x, to: [x, to])
UNIQUE_WITH_COUNTS = Op("unique_with_counts", shape=_infer_unique_shapes, dtype=lambda x, **_: [x, *["int64"] * 3])
SEGMENTS = Op("segments", shape=lambda x, ids, count: (count, *x[len(ids) :]))
SELECTED_BOXES = Op("selected_boxes", shape=lambda *_: (None, 3), dtype="int64")
