"""Weights that are read or computed only when they are written, and then in chunks of bounded size."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

import numpy as np

from scopefuse.graph.tensor_info import Array, numpy_dtype

type Box = tuple[range, ...]
"""The indices to read along each axis, ascending."""
type Argument = LazyTensor | Sequence[Argument] | object

CHUNK_ELEMENTS = 1 << 20
_READ_AHEAD_CHUNKS = 4


@dataclass(frozen=True, eq=False)
class LazyTensor:
    dtype: str
    shape: tuple[int, ...]
    read_box: Callable[[Box], Array]
    is_streamable: bool = True
    """Whether reading a box takes memory in proportion to the box. If not, the tensor is evaluated once, whole."""

    @staticmethod
    def from_function(dtype: str, shape: tuple[int, ...], compute: Callable[[], Array]) -> LazyTensor:
        return LazyTensor(dtype, shape, lambda box: np.asarray(compute())[_to_index(box)], is_streamable=False)

    @staticmethod
    def from_rows(dtype: str, shape: tuple[int, ...], read_elements: Callable[[int, int], Array]) -> LazyTensor:
        """A tensor in row-major storage. `read_elements` takes the index of the first element and the count."""

        def read_box(box: Box, offset: int = 0) -> Array:
            if not box or not all(box):
                return read_elements(offset, 0 if box else 1).reshape(tuple(map(len, box)))
            row_shape = shape[len(shape) - len(box) + 1 :]
            if (row_size := math.prod(row_shape)) > CHUNK_ELEMENTS:
                return np.stack([read_box(box[1:], offset + row * row_size) for row in box[0]])
            result = np.empty(tuple(map(len, box)), numpy_dtype(dtype))
            batch = max(1, CHUNK_ELEMENTS // (row_size * box[0].step))
            for start in range(0, len(box[0]), batch):
                rows = box[0][start : start + batch]
                block = read_elements(offset + rows[0] * row_size, (rows[-1] - rows[0] + 1) * row_size)
                result[start : start + batch] = block.reshape(-1, *row_shape)[:: rows.step, *_to_index(box[1:])]
            return result

        return LazyTensor(dtype, shape, read_box)

    def read(self) -> Array:
        return self.read_box(tuple(map(range, self.shape)))

    def iterate_chunks(self, box: Box | None = None, axis: int = 0) -> Iterator[Array]:
        """Yield arrays whose elements, in order, are those of the tensor."""
        box = tuple(map(range, self.shape)) if box is None else box
        row_size = math.prod(self.shape[axis + 1 :])
        if not self.is_streamable or math.prod(self.shape[axis:]) <= CHUNK_ELEMENTS:
            yield self.read_box(box)
            return
        batch = max(1, CHUNK_ELEMENTS // row_size)
        for start in range(0, self.shape[axis], batch):
            part = (*box[:axis], box[axis][start : start + batch], *box[axis + 1 :])
            yield from self.iterate_chunks(part, axis + 1) if row_size > CHUNK_ELEMENTS else [self.read_box(part)]


def defer_call(function: Callable[..., Array], args: Sequence[Argument], kwargs: Mapping[str, object]) -> LazyTensor:
    """Return `function(*args, **kwargs)` as a lazy tensor. `args` may contain lazy tensors, also in lists.

    Joining, transposing, reshaping, indexing, casts, ufuncs and `np.max` are streamed; others are evaluated whole.
    """
    rule = _map_elements if isinstance(function, np.ufunc) or function is np.astype else _RULES.get(function)
    if rule and (result := rule(function, *args, **kwargs)):
        return result

    def call(read: Callable[[LazyTensor], Array]) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(function(*map_arguments(LazyTensor, read, args), **kwargs))

    example = call(_create_zeros)
    return LazyTensor.from_function(_name_dtype(example, args), example.shape, lambda: call(LazyTensor.read))


def map_arguments[T](cls: type[T], convert: Callable[[T], object], args: Sequence[object]) -> list[object]:
    """Return `args` with each instance of `cls` converted, in nested lists and tuples too."""

    def visit(value: object) -> object:
        if isinstance(value, list | tuple):
            return type(value)(map(visit, value))
        return convert(value) if isinstance(value, cls) else value

    return list(map(visit, args))


def _concatenate(_: object, parts: Sequence[LazyTensor], axis: int | None = 0) -> LazyTensor | None:
    if axis is None or not all(isinstance(part, LazyTensor) and part.dtype == parts[0].dtype for part in parts):
        return None
    axis, starts = range(len(parts[0].shape))[axis], [0, *accumulate(part.shape[axis] for part in parts)]
    if len({part.shape[:axis] + part.shape[axis + 1 :] for part in parts}) > 1:
        raise ValueError(f"shapes {[part.shape for part in parts]} cannot be concatenated along axis {axis}")

    def read_box(box: Box) -> Array:
        indices, pieces = box[axis], []
        for part, start, stop in zip(parts, starts, starts[1:], strict=False):
            own = indices[
                len(range(indices.start, start, indices.step)) : len(range(indices.start, stop, indices.step))
            ]
            pieces.append(
                part.read_box((*box[:axis], range(own.start - start, own.stop - start, own.step), *box[axis + 1 :]))
            )
        return np.concatenate(pieces, axis)

    shape = (*parts[0].shape[:axis], starts[-1], *parts[0].shape[axis + 1 :])
    return LazyTensor(parts[0].dtype, shape, read_box, all(part.is_streamable for part in parts))


def _stack(_: object, parts: Sequence[LazyTensor], axis: int = 0) -> LazyTensor | None:
    if not all(isinstance(part, LazyTensor) for part in parts) or len({(x.dtype, x.shape) for x in parts}) != 1:
        return None
    first = parts[0]
    axis = range(len(first.shape) + 1)[axis]

    def read_box(box: Box) -> Array:
        if not box[axis]:
            return np.empty(tuple(map(len, box)), numpy_dtype(first.dtype))
        return np.stack([parts[index].read_box((*box[:axis], *box[axis + 1 :])) for index in box[axis]], axis)

    shape = (*first.shape[:axis], len(parts), *first.shape[axis:])
    return LazyTensor(first.dtype, shape, read_box, all(part.is_streamable for part in parts))


def _reshape(_: object, x: LazyTensor, shape: Sequence[int]) -> LazyTensor | None:
    """Only a reshape that merges adjacent axes is streamed."""
    shape = np.reshape(_create_zeros(x), shape).shape
    sizes, groups = list(x.shape), []
    for size in shape:
        groups.append(group := [sizes.pop(0)] if sizes else [])
        while sizes and (math.prod(group) < size or len(groups) == len(shape)):
            group.append(sizes.pop(0))
        if not size or not group or math.prod(group) != size:
            return None

    def read_box(box: Box) -> Array:
        if not all(box):
            return np.empty(tuple(map(len, box)), numpy_dtype(x.dtype))
        source_box, merged_sizes, index = list[range](), [], []
        for indices, (_, *minor_sizes) in zip(box, groups, strict=True):
            stride = math.prod(minor_sizes)
            major = range(indices[0] // stride, indices[-1] // stride + 1)
            source_box += [major, *map(range, minor_sizes)]
            merged_sizes.append(len(major) * stride)
            index.append(slice(indices[0] % stride, indices[-1] - major.start * stride + 1, indices.step))
        return x.read_box(tuple(source_box)).reshape(merged_sizes)[*index]

    return LazyTensor(x.dtype, shape, read_box, x.is_streamable) if shape else None


def _transpose(_: object, x: LazyTensor, axes: Sequence[int] | None = None) -> LazyTensor:
    shape = np.transpose(_create_zeros(x), axes).shape
    order = [axis % len(shape) for axis in (reversed(range(len(shape))) if axes is None else axes)]

    def read_box(box: Box) -> Array:
        return _read_columns(x, tuple(box[order.index(axis)] for axis in range(len(box)))).transpose(order)

    return LazyTensor(x.dtype, shape, read_box, x.is_streamable)


def _read_columns(x: LazyTensor, box: Box) -> Array:
    """Reading a few columns takes a pass over all rows, so the following ones are read with them, and cached."""
    if not box or not all(box) or len(columns := box[-1]) == x.shape[-1]:
        return x.read_box(box)
    width = _READ_AHEAD_CHUNKS * CHUNK_ELEMENTS // math.prod(map(len, box[:-1])) or 1
    start = columns[0] // width * width
    if columns[-1] >= start + width:
        return x.read_box(box)
    block = _read_cached(x, (*box[:-1], range(x.shape[-1])[start : start + width]))
    return block[..., columns[0] - start : columns[-1] - start + 1 : columns.step]


@lru_cache(maxsize=2)
def _read_cached(x: LazyTensor, box: Box) -> Array:
    """Two entries serve a tensor that interleaves two others."""
    return x.read_box(box)


def _slice(_: object, x: LazyTensor, index: object) -> LazyTensor | None:
    if isinstance(index, int) and x.shape:
        row = range(x.shape[0])[index]
        return LazyTensor(x.dtype, x.shape[1:], lambda box: x.read_box((range(row, row + 1), *box))[0], x.is_streamable)
    parts = index if isinstance(index, tuple) else (index,)
    if len(parts) > len(x.shape) or not all(isinstance(part, slice) and (part.step or 1) > 0 for part in parts):
        return None
    kept = [range(size)[part] for size, part in zip(x.shape, [*parts, *[slice(None)] * len(x.shape)], strict=False)]

    def read_box(box: Box) -> Array:
        return x.read_box(tuple(indices[part] for indices, part in zip(kept, _to_index(box), strict=True)))

    return LazyTensor(x.dtype, tuple(map(len, kept)), read_box, x.is_streamable)


def _find_maximum(_: object, x: LazyTensor, *args: object, **kwargs: object) -> LazyTensor | None:
    """Only the maximum of all elements is streamed."""
    if args or kwargs or 0 in x.shape:
        return None
    return LazyTensor.from_function(x.dtype, (), lambda: np.max([np.max(chunk) for chunk in x.iterate_chunks()]))


def _map_elements(function: Callable[..., Array], *args: Argument, **kwargs: object) -> LazyTensor | None:
    tensors = [arg for arg in args if isinstance(arg, LazyTensor)]
    if getattr(function, "signature", None) or any(isinstance(arg, np.ndarray | list) and np.ndim(arg) for arg in args):
        return None
    shape = np.broadcast_shapes(*(tensor.shape for tensor in tensors))

    def read_box(box: Box) -> Array:
        def read(x: LazyTensor) -> Array:
            own = zip(x.shape, box[len(box) - len(x.shape) :], strict=True)
            return x.read_box(tuple(indices[:1] and range(1) if size == 1 else indices for size, indices in own))

        with np.errstate(all="ignore"):
            return np.asarray(function(*map_arguments(LazyTensor, read, args), **kwargs))

    with np.errstate(all="ignore"):
        example = function(*map_arguments(LazyTensor, lambda x: np.zeros(1, numpy_dtype(x.dtype)), args), **kwargs)
    return LazyTensor(_name_dtype(example, args), shape, read_box, all(tensor.is_streamable for tensor in tensors))


def _create_zeros(x: LazyTensor) -> Array:
    return np.broadcast_to(np.zeros((), numpy_dtype(x.dtype)), x.shape)


def _name_dtype(example: Array, args: Sequence[Argument]) -> str:
    """bfloat16 is computed in float32, and the result is bfloat16 again."""
    dtypes: set[str] = set()
    map_arguments(LazyTensor, lambda tensor: dtypes.add(tensor.dtype), args)
    return "bfloat16" if dtypes == {"bfloat16"} and example.dtype == np.float32 else example.dtype.name


def _to_index(box: Box) -> tuple[slice, ...]:
    return tuple(slice(indices.start, indices.stop, indices.step) if indices else slice(0) for indices in box)


_RULES: dict[object, Callable[..., LazyTensor | None]] = {
    np.concatenate: _concatenate,
    np.max: _find_maximum,
    np.reshape: _reshape,
    np.stack: _stack,
    np.transpose: _transpose,
    operator.getitem: _slice,
}
