"""Tracing a range of columns backward through a cell, so that split and concatenated kernels match the same way."""

import math
from collections.abc import Hashable
from itertools import permutations
from typing import NamedTuple

import numpy as np

from scopefuse import Array, Interpreter, Node, OpCategory, Port, Refusal, Region, Shape, is_data_movement, resolve_dim
from scopefuse.loops import origin
from scopefuse_rnn.description import Block

FLOATS = ("float16", "bfloat16", "float32", "float64")
# A file can declare any size, so no larger tensor is materialized.
MAX_ELEMENTS = 1 << 27
_DYNAMIC_DIM_SIZE = 3
_MAX_CACHED_OFFSETS = 4096
_offsets: dict[Hashable, int | None] = {}


class Mismatch(Exception):
    """The nodes are not part of a cell. That is the common case, so it is not reported."""


class ColumnSlice(NamedTuple):
    """Columns `start` to `stop` of a [batch, width] tensor, or those elements of a vector."""

    port: Port
    start: int
    stop: int

    @staticmethod
    def from_port(port: Port) -> ColumnSlice:
        return ColumnSlice(port, 0, get_width(port))

    @property
    def node(self) -> Node:
        return self.port.node

    @property
    def is_whole(self) -> bool:
        return self.stop - self.start == get_width(self.port)

    @property
    def is_vector(self) -> bool:
        return len(self.port.shape) == 1

    def resolve_source(self) -> ColumnSlice:
        """Return the same values at their producer, before any copies and slices."""
        port, start, stop = self
        while len(port.shape) == 2:
            if original := _get_copy_source(port):
                port = original
            elif (offset := _get_column_offset(port)) is not None:
                port, start, stop = port.node.operands[0], start + offset, stop + offset
            else:
                break
        return ColumnSlice(port, start, stop)

    def operands(self) -> list[ColumnSlice]:
        """Return the slices that an elementwise node computes this one from, without scalars."""
        tensors = [port for port in self.node.operands if not is_scalar(port)]
        if any(get_width(port) != get_width(self.port) for port in tensors):
            raise Mismatch
        return [ColumnSlice(port, self.start, self.stop) for port in tensors]

    def as_block(self) -> Block:
        """Return this slice as a weight. It must be the same for the whole batch."""
        ones = len(self.port.shape) - 1
        if self.port.shape[:-1] != (1,) * ones:
            raise Mismatch
        return Block(self.port, (*[0] * ones, self.start), (*[1] * ones, self.stop), (self.stop - self.start,))


def get_identity(port: Port) -> ColumnSlice | Port:
    """Return a key that is equal for tensors that are copies of one another."""
    try:
        return ColumnSlice.from_port(port).resolve_source()
    except Mismatch:
        return origin(port)


def get_width(port: Port) -> int:
    shape = port.facts.shape
    if not shape or len(shape) > 2 or not isinstance(size := resolve_dim(shape[-1]), int):
        raise Mismatch
    return size


def is_scalar(port: Port) -> bool:
    return port.facts.fill is not None and port.facts.shape in ((), (1,), (1, 1))


def is_elementwise(node: Node) -> bool:
    return node.kind is OpCategory.ELEMENTWISE and node.op != "cast"


def match_products(columns: ColumnSlice, *, split_concat: bool) -> tuple[list[tuple[Port, Block]], list[ColumnSlice]]:
    """Return the (source, weight) pairs whose products sum to a slice of a matmul or gemm, and the gemm's addend.

    With `split_concat`, the two operands of a concatenation are separate sources.
    """
    node, arguments = columns.node, columns.node.arguments
    scaled = arguments.get("alpha", 1) != 1 or (arguments.get("beta", 1) != 1 and len(node.operands) > 2)
    if node.op not in ("matmul", "gemm") or scaled or arguments.get("transpose_a"):
        raise Mismatch
    data, weight, *added = node.operands
    if any(len(port.facts.shape or ()) != 2 for port in (data, weight)) or any(
        get_width(p) != get_width(columns.port) for p in added
    ):
        raise Mismatch
    joined = origin(data).node
    parts = joined.operands if joined.op == "concat" and joined.arguments["axis"] in (1, -1) else []
    sources = parts if split_concat and len(parts) == 2 else [data]
    pairs, row, transposed = [], 0, bool(arguments.get("transpose_b"))
    for source in sources:
        start, stop = (row, columns.start), (row + get_width(source), columns.stop)
        order = -1 if transposed else 1
        pairs.append(
            (
                source,
                Block(
                    weight, start[::order], stop[::order], (get_width(source), columns.stop - columns.start), transposed
                ),
            )
        )
        row = stop[0]
    return pairs, [ColumnSlice(port, columns.start, columns.stop) for port in added]


def _get_copy_source(port: Port) -> Port | None:
    node = port.node
    if node.op in ("identity", "identity_n"):
        originals = [node.operands[port.index]]
    elif node.op == "mul":
        # Outside training, Keras 2 multiplies by a dropout mask of ones.
        originals = [operand for operand, other in permutations(node.operands, 2) if other.facts.fill == 1]
    else:
        return None
    sizes = list(map(resolve_dim, port.shape))
    return next((operand for operand in originals if list(map(resolve_dim, operand.facts.shape or ())) == sizes), None)


def is_static_rearrangement(node: Node) -> bool:
    """Return whether `node` selects and rearranges the elements of one tensor, with constant arguments."""
    if not is_data_movement(node) or node.kind is OpCategory.REPEAT or node.op == "pad" or len(node.operands) != 1:
        return False
    return all(port.facts.known for port in node.inputs if port and port is not node.operands[0])


def create_index_tensor(shape: Shape) -> Array:
    """Return a tensor of flat indices, which shows where a node moves each element."""
    sizes = [size if isinstance(size, int) else _DYNAMIC_DIM_SIZE for size in map(resolve_dim, shape)]
    if math.prod(sizes) > MAX_ELEMENTS:
        raise Mismatch
    return np.arange(math.prod(sizes), dtype=np.int32).reshape(sizes)


def _get_column_offset(port: Port) -> int | None:
    """Return the first column that `port` slices from its operand, if its producer does nothing else."""
    node = port.node
    if not is_static_rearrangement(node):
        return None
    operand_shape = node.operands[0].facts.shape
    if (
        operand_shape is None
        or len(operand_shape) != 2
        or operand_shape[0] != port.shape[0]
        or not isinstance(resolve_dim(operand_shape[1]), int)
    ):
        return None
    # Unrolled steps repeat the same slice hundreds of times.
    key = (node.semantics, port.index, *(operand and operand.facts for operand in node.inputs))
    if key not in _offsets:
        if len(_offsets) > _MAX_CACHED_OFFSETS:
            _offsets.clear()
        _offsets[key] = _compute_column_offset(operand_shape, port)
    return _offsets[key]


def _compute_column_offset(shape: Shape, port: Port) -> int | None:
    try:
        indices = create_index_tensor(shape)
        (sliced,) = Interpreter(Region([port.node], port.node.operands, [port])).run([indices])
    except Mismatch, Refusal:
        return None
    offset = int(sliced.flat[0]) if sliced.size else 0
    return offset if np.array_equal(sliced, indices[:, offset : offset + sliced.shape[1]]) else None
