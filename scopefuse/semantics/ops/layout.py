"""Ops that move elements without changing them, and ops that create tensors from dimensions."""

import math
import string
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from scopefuse.errors import Refusal
from scopefuse.graph.core import Node, Port
from scopefuse.graph.loops import Loop
from scopefuse.graph.op_schema import Op, OpCategory
from scopefuse.graph.symbolic_dims import (
    UNKNOWN,
    Dim,
    Shape,
    Size,
    Unknown,
    broadcast_shapes,
    create_clamped_dim,
    divide,
    is_nonnegative,
    product,
    resolve_dim,
    unify_dims,
)
from scopefuse.graph.tensor_info import Array, TensorInfo, is_small, numpy_dtype
from scopefuse.limits import MAX_RANK, MAX_SIZE

type PartialSize = Size | Unknown | None
"""None and UNKNOWN are a dimension that a shape rule cannot infer."""
type PartialShape = tuple[PartialSize, ...]


class AxisError(Refusal, ValueError):
    """A refusal in a pass, and an inference error in a shape rule."""


def as_axes(axes: int | Sequence[int], rank: int) -> tuple[int, ...]:
    """Return non-negative axes. Raises for one that is unknown or out of range."""
    try:
        return tuple(range(rank)[axis] for axis in (axes if isinstance(axes, Sequence) else [axes]))
    except (IndexError, TypeError) as error:
        raise AxisError(f"{axes} are not known axes of a tensor of rank {rank}", near=False) from error


def replace_axis[S, T](shape: Sequence[S], axis: int, *sizes: T) -> tuple[S | T, ...]:
    (axis,) = as_axes(axis, len(shape))
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def _clamp_to_zero(size: Size) -> Size:
    """Return max(size, 0). If `size` can be negative, that is a new symbol which is expected to equal `size`."""
    if isinstance(size, int):
        return max(size, 0)
    return size if is_nonnegative(size) else create_clamped_dim(size, 0)


def assume_rank(x: Shape | None, rank: int) -> Shape:
    """Return the shape of an operand that must have this rank. Ranks thus recover after an unknown op."""
    return x if x is not None else (UNKNOWN,) * rank  # type: ignore[return-value]


def require_static_shape(shape: Sequence[PartialSize]) -> tuple[int, ...]:
    """For a reference that takes its output shape from a shape rule. Raises ValueError where the rule gives none."""
    sizes = tuple(size for size in shape if isinstance(size, int) and size >= 0)
    if len(sizes) < len(shape):
        raise ValueError(f"the output dimensions {list(shape)} depend on the runtime")
    return sizes


def get_stated_dtype(*dtypes: str | None, to: str | None = None, **_: object) -> str | None:
    """Return `to` if the node has that argument, and otherwise the dtype of the first operand."""
    return to or dtypes[0]


def label_aligned_axes(node: Node, pinned: Collection[int] = (), vector_axis: int | None = None) -> list[str]:
    """`Op.axis_labels` for tensors whose axes correspond by position. An axis on which their sizes differ is pinned.

    A vector beside tensors of higher rank runs along `vector_axis`.
    """
    rank = node.operands[0].rank
    shapes = [port.facts.shape or () for port in (*node.operands, *node.outputs)]
    aligned = zip(*(map(resolve_dim, shape) for shape in shapes if len(shape) == rank), strict=True)
    labels = "".join(
        "_" if axis in pinned or len(set(sizes)) > 1 else string.ascii_letters[axis]
        for axis, sizes in enumerate(aligned)
    )
    by_rank = {} if vector_axis is None else {1: labels[as_axes(vector_axis, rank)[0]]}
    return [(by_rank | {rank: labels}).get(len(shape), "_" * len(shape)) for shape in shapes]


def pin_all_axes(node: Node) -> list[str]:
    """`Op.axis_labels` for an op whose arguments state sizes, so that none of its tensors can shrink."""
    return ["_" * len(port.facts.shape or ()) for port in (*node.operands, *node.outputs)]


def define_data_movement_op(
    name: str, evaluate: Callable[..., object], shape: Callable[..., object], kind: OpCategory = OpCategory.INDEX
) -> Op:
    """Define an op that only moves elements, so that its reference also evaluates dynamic dimensions."""
    return Op(name, evaluate, shape, kind, symbolic=lambda *arrays, dtype, **arguments: evaluate(*arrays, **arguments))


def _define_reshape_op(name: str, rule: Callable[..., PartialShape]) -> Op:
    return define_data_movement_op(
        name, lambda x, **arguments: x.reshape(rule(x.shape, **arguments)), rule, OpCategory.RESHAPE
    )


def _infer_reshape_shape(
    x: Shape | None, *, shape: int | Sequence[Size | Unknown], copy_zeros: bool = False
) -> PartialShape:
    sizes: list[Size | Unknown] = [shape] if isinstance(shape, int) else list(shape)
    if copy_zeros:
        sizes = [(UNKNOWN if x is None else x[axis]) if size == 0 else size for axis, size in enumerate(sizes)]
    inferred_axes = [axis for axis, size in enumerate(sizes) if size is UNKNOWN or size == -1]
    rest = product(size for size in sizes if not isinstance(size, Unknown) and size != -1)
    missing = None
    if x is not None and not inferred_axes:
        unify_dims(product(x), rest)
    elif x is not None and len(inferred_axes) == 1:
        missing = divide(product(x), rest)
        if missing is None:
            missing = divide(resolve_dim(product(x)), resolve_dim(rest))
        if missing is None:
            missing = Dim.fresh()
            unify_dims(product(x), rest * missing)
    return tuple(missing if axis in inferred_axes else size for axis, size in enumerate(sizes))


def _infer_squeeze_shape(x: Shape, *, axes: int | list[int] | None = None) -> Shape:
    if axes == []:
        raise ValueError("onnxruntime then squeezes every axis, and ONNX's shape inference none")
    if axes is None:
        if not all(isinstance(size, int) for size in x):
            raise ValueError("a dynamic dimension may be 1")
        return tuple(size for size in x if size != 1)
    dropped = as_axes(axes, len(x))
    for axis in dropped:
        unify_dims(x[axis], 1)
    return tuple(size for axis, size in enumerate(x) if axis not in dropped)


def _infer_unsqueeze_shape(x: Shape, *, axes: int | list[int]) -> Shape:
    rank = len(x) + np.size(axes)
    sizes, added = list(x), set(as_axes(axes, rank))
    return tuple(1 if axis in added else sizes.pop(0) for axis in range(rank))


def permutation(rank: int, perm: Sequence[int] | None) -> tuple[int, ...]:
    order = tuple(reversed(range(rank))) if perm is None else as_axes(perm, rank)
    if not len(order) == len(set(order)) == rank:
        raise AxisError(f"{perm} is not a permutation of {rank} axes", near=False)
    return order


def _infer_transpose_shape(x: Shape, *, perm: Sequence[int] | None = None) -> PartialShape:
    x = x if perm is None else assume_rank(x, len(perm))
    if perm is not None and any(isinstance(axis, Unknown) for axis in perm):
        return (None,) * len(x)
    return tuple(x[axis] for axis in permutation(len(x), perm))


def _infer_expand_shape(x: Shape, *, shape: Sequence[PartialSize]) -> Shape:
    return broadcast_shapes(x, tuple(map(_as_size, shape)))


def _unify_shapes(shapes: Sequence[Shape], skip: int | None = None) -> list[Size]:
    """Return the dimensions that several shapes must share, preferring static ones."""
    common = list(shapes[0])
    for shape in shapes[1:]:
        for axis, (lhs, rhs) in enumerate(zip(common, shape, strict=True)):
            if axis != skip:
                unify_dims(lhs, rhs)
                common[axis] = rhs if isinstance(rhs, int) else lhs
    return common


def _infer_concat_shape(*parts: Shape | None, axis: int) -> PartialShape:
    known = [part for part in parts if part is not None]
    (axis,) = as_axes(axis, len(known[0]))
    total = None
    # A sum of too many dynamic dimensions is a new one.
    with suppress(OverflowError):
        total = sum(part[axis] for part in known) if all(parts) else None
    return replace_axis(_unify_shapes(known, axis), axis, total)


def _infer_stack_shape(*parts: Shape | None, axis: int) -> Shape:
    common = _unify_shapes([part for part in parts if part is not None])
    return replace_axis(_infer_unsqueeze_shape(tuple(common), axes=axis), axis, len(parts))


def _list_split_sizes(total: Size, count: int, sizes: Sequence[Size] | Unknown | None) -> Sequence[PartialSize]:
    if isinstance(sizes, Unknown):
        return [None] * count
    if sizes:
        return [total - sum(sizes) - 1 if size == -1 else size for size in sizes]
    if isinstance(total, Dim):
        return [divide(total, count)] * count
    chunk = -(-total // count)
    return [chunk] * (count - 1) + [total - chunk * (count - 1)]


def _evaluate_split(x: Array, *, axis: int, count: int, sizes: Sequence[int] | None = None) -> list[Array]:
    return np.split(x, np.cumsum(require_static_shape(_list_split_sizes(x.shape[axis], count, sizes)))[:-1], axis)


def _infer_split_shapes(x: Shape, *, axis: int, count: int, sizes: Sequence[Size] | None = None) -> list[PartialShape]:
    return [replace_axis(x, axis, size) for size in _list_split_sizes(x[axis], count, sizes)]


def _infer_sequence_element(node: Node) -> list[TensorInfo]:
    """An element of a sequence is known where the sequence is a split tensor."""
    split = node.operands[0].node
    while split in split.graph.captures:
        split = split.native.node
    if split.op != "split_to_sequence":
        return []
    x, arguments, position = split.operands[0].facts, split.arguments, node.arguments["position"]
    if x.shape is None:
        return [TensorInfo.intern(x.dtype)]
    axis, sizes = arguments["axis"], arguments.get("sizes")
    if sizes is None:
        return [TensorInfo.intern(x.dtype, replace_axis(x.shape, axis, *[1] * bool(arguments["keepdims"])))]
    size = None
    if isinstance(sizes, list):
        size = sizes[position] if isinstance(position, int) else None
    elif sizes is not UNKNOWN and divide(x.shape[axis], sizes) is not None:
        size = sizes
    return [TensorInfo.intern(x.dtype, replace_axis(x.shape, axis, _as_size(size)))]


def _infer_loop_stack(anchor: Node, tensor: Port) -> list[TensorInfo]:
    with suppress(Refusal):
        for stack in Loop(anchor).stacks:
            if stack.tensor is tensor:
                sizes = list(stack.item.shape)
                sizes.insert(stack.axis, _as_size(stack.length))
                return [TensorInfo.intern(stack.item.dtype, tuple(sizes))]
    return []


def _infer_sequence_concat(node: Node) -> list[TensorInfo]:
    """Where the sequence is a split tensor, the result has that tensor's dimensions, apart from the two axes."""
    split = node.operands[0].node
    if split.op == "loop":
        return _infer_loop_stack(split, node.output)
    if split.op != "split_to_sequence":
        return []
    x, axis = split.operands[0].facts, split.arguments["axis"]
    is_squeezed = "sizes" not in split.arguments and not split.arguments["keepdims"]
    if x.shape is None or is_squeezed != bool(node.arguments["new_axis"]):
        return [TensorInfo.intern(x.dtype)]
    source, destination = as_axes([axis, node.arguments["axis"]], len(x.shape))
    sizes = list(x.shape)
    if is_squeezed:
        sizes.insert(destination, sizes.pop(source))
    elif source != destination:
        sizes[source], sizes[destination] = Dim.fresh(), Dim.fresh()
    return [TensorInfo.intern(x.dtype, tuple(sizes))]


def _infer_shape_values(node: Node, dtype: str, read: Callable[[Shape], Shape | Size]) -> list[TensorInfo]:
    infos = []
    for port in node.operands:
        if port.facts.shape is None:
            infos.append(TensorInfo.intern(dtype, (Dim.fresh(),) if node.op == "shape" else ()))
        else:
            value = np.array(read(port.facts.shape), dtype=object)
            static = all(isinstance(size, int) for size in value.flat)
            infos.append(TensorInfo.intern(dtype, value.shape, value.astype(dtype) if static else value, weight=static))
    return infos


def _define_shape_op(name: str, read: Callable[..., Shape | Size]) -> Op:
    def evaluate(*arrays: Array, dtype: str, **arguments: object) -> list[Array]:
        return [np.array(read(array.shape, **arguments), dtype) for array in arrays]

    def infer(node: Node) -> list[TensorInfo]:
        arguments = node.arguments
        return _infer_shape_values(node, arguments.pop("dtype"), lambda shape: read(shape, **arguments))

    return Op(name, evaluate, infer=infer)


def _create_filled_info(like: TensorInfo, fill: Array | None, dtype: str | None) -> list[TensorInfo]:
    value = None
    if fill is not None and like.shape is not None and is_small(dtype, like.shape):
        value = np.full(like.shape, fill)  # type: ignore[type-var]
    return [TensorInfo.intern(dtype, like.shape, value, fill, weight=value is not None)]


def _infer_fill(node: Node) -> list[TensorInfo]:
    arguments = node.arguments
    value = node.operands[0].facts if node.operands else arguments["value"]
    sizes = arguments["shape"]
    shape = tuple(map(_as_size, sizes)) if isinstance(sizes, list) and len(sizes) <= MAX_RANK else None
    return _create_filled_info(TensorInfo.intern(shape=shape), value.fill, value.dtype)


def _as_size(value: object) -> Size:
    return value if isinstance(value, Dim) or (isinstance(value, int) and 0 <= value <= MAX_SIZE) else Dim.fresh()


def _evaluate_fill(operand: Array | None = None, *, shape: Sequence[int], value: TensorInfo | None = None) -> Array:
    return np.full(shape, value.fill if value else operand)


def _infer_full_like(node: Node) -> list[TensorInfo]:
    like = node.operands[0].facts
    numeric = is_small(like.dtype, ()) and like.dtype != "bfloat16"
    return _create_filled_info(like, np.array(node.arguments["value"], like.dtype) if numeric else None, like.dtype)


def _infer_range(node: Node) -> list[TensorInfo]:
    dtype = node.operands[0].dtype
    bounds: list[Any] = [UNKNOWN if p.facts.value is None else p.facts.value.item() for p in node.operands]
    start, limit, step = bounds
    if all(isinstance(bound, int | float) for bound in (start, limit, step)) and step:
        length = _as_size(_compute_range_length(start, limit, step))
        short = isinstance(length, int) and is_small(dtype, (length,))
        value = np.array([start + step * index for index in range(length)], numpy_dtype(dtype)) if short else None  # type: ignore[arg-type]
        return [TensorInfo.intern(dtype, (length,), value, weight=True)]
    countable = step in (1, -1) and all(isinstance(bound, Dim) or _is_integral(bound) for bound in (start, limit))
    return [TensorInfo.intern(dtype, (_clamp_to_zero((limit - start) * step) if countable else Dim.fresh(),))]


def _is_integral(value: object) -> bool:
    return isinstance(value, int | float) and value % 1 == 0


def _compute_range_length(start: float, limit: float, step: float) -> int | None:
    steps = -((start - limit) // step) if isinstance(step, int) else (limit - start) / step
    # Close to an integer, the length depends on the precision in which a runtime divides.
    if not math.isfinite(steps) or 0 < abs(steps - round(steps)) < 1e-6 * abs(steps):
        return None
    return max(0, math.ceil(steps))


RESHAPE = _define_reshape_op("reshape", _infer_reshape_shape)
SQUEEZE = _define_reshape_op("squeeze", _infer_squeeze_shape)
UNSQUEEZE = _define_reshape_op("unsqueeze", _infer_unsqueeze_shape)
FLATTEN = _define_reshape_op(
    "flatten", lambda x, axis: (None, None) if x is None else (product(x[:axis]), product(x[axis:]))
)
TRANSPOSE = define_data_movement_op(
    "transpose", lambda x, perm=None: x.transpose(perm), _infer_transpose_shape, OpCategory.TRANSPOSE
)
EXPAND = define_data_movement_op(
    "expand",
    lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape))),
    _infer_expand_shape,
    OpCategory.REPEAT,
)
TILE = define_data_movement_op(
    "tile",
    lambda x, repeats: np.tile(x, repeats),
    lambda x, repeats: tuple(size * times for size, times in zip(assume_rank(x, len(repeats)), repeats, strict=True)),
    OpCategory.REPEAT,
)
CONCAT = define_data_movement_op("concat", lambda *parts, axis: np.concatenate(parts, axis), _infer_concat_shape)
STACK = define_data_movement_op("stack", lambda *parts, axis: np.stack(parts, axis), _infer_stack_shape)
SPLIT = define_data_movement_op("split", _evaluate_split, _infer_split_shapes)
UNSTACK = define_data_movement_op(
    "unstack",
    lambda x, axis, count: list(np.moveaxis(x, axis, 0)),
    lambda x, axis, count: [replace_axis(x, axis)] * count,
)
SPLIT_TO_SEQUENCE = Op("split_to_sequence", infer=lambda node: [])
CONCAT_FROM_SEQUENCE = Op("concat_from_sequence", infer=_infer_sequence_concat)
SEQUENCE_AT = Op("sequence_at", infer=_infer_sequence_element)
REVERSE = define_data_movement_op("reverse", lambda x, axes: np.flip(x, tuple(axes)), lambda x, axes: x)

SHAPE = _define_shape_op("shape", lambda shape, start=0, end=None: shape[start:end])
SIZE = _define_shape_op("size", product)
RANK = _define_shape_op("rank", len)
FILL = Op("fill", _evaluate_fill, infer=_infer_fill)
FULL_LIKE = Op("full_like", lambda x, value: np.full_like(x, value), infer=_infer_full_like)
RANGE = Op("range", lambda start, limit, step: np.arange(start, limit, step, dtype=start.dtype), infer=_infer_range)
