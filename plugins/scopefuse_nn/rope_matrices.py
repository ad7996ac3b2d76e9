"""Tables of 2x2 matrices. The kernels take only rotations, [[cos, -sin], [sin, cos]], so the graph must prove those."""

from functools import partial

import numpy as np

from scopefuse import Array, OnnxBuilder, OpCategory, Port, Refusal, compute_value_key, ops, require, trace_producers
from scopefuse_nn.size_analysis import read_small_constant

_MAX_DEPTH = 32
_NOT_A_ROTATION = "nothing proves that the 2x2 matrices are rotations"


def extract_rotation(b: OnnxBuilder, first: Port, second: Port | None) -> tuple[Port, Port]:
    """Return cos and sin for each pair, from a table of matrices or from its `first` and `second` column."""
    column = first
    if second and b.is_foldable(first) and b.is_foldable(second):
        _require_stored_rotation(b, first, second)
    else:
        matrices = _find_matrices(first, second) if second else first
        for port in (first, second) if second else ():
            b.derive_input(port, [matrices])
        require(_is_rotation(b, matrices, _MAX_DEPTH), _NOT_A_ROTATION, at=matrices.node)
        b.constrain_input(matrices, _make_rotation)
        column = b.op("Gather", matrices, 0, axis=matrices.rank - 1)
    cos, sin = (b.op("Gather", column, row, axis=column.rank - 1) for row in (0, 1))
    return cos, sin


def _require_stored_rotation(b: OnnxBuilder, *columns: Port) -> None:
    def create_test_column(index: int, like: Array) -> Array:
        """A constraint sees one input, so both columns are drawn from their shape alone."""
        return _make_rotation(np.random.default_rng(0).normal(size=(*like.shape, 2)))[..., index]

    first, second = (read_small_constant(b, port) for port in columns)
    if first is None or second is None or not np.array_equal(first[..., ::-1] * [-1, 1], second):
        raise Refusal(_NOT_A_ROTATION, at=columns[0].node)
    for index, port in enumerate(columns):
        b.constrain_input(port, partial(create_test_column, index))


def _find_matrices(*columns: Port) -> Port:
    """Return the tensor whose last axis has `columns`."""
    for index, node in enumerate(port.node for port in columns):
        is_column = (
            node.op == "gather" and node.operands[1].facts.shape == () and node.operands[1].facts.number == index
        )
        is_column = is_column and node.arguments["axis"] in (-1, node.output.rank) and node.operands[0].shape[-1] == 2
        require(is_column and node.operands[0] is columns[0].node.operands[0], _NOT_A_ROTATION, at=node)
    return columns[0].node.operands[0]


def _make_rotation(matrices: Array) -> Array:
    cos, sin = matrices[..., 0, 0], matrices[..., 1, 0]
    return np.stack([cos, -sin, sin, cos], -1).reshape(matrices.shape)


def _count_matrix_axes(port: Port) -> int:
    """Return how many trailing axes hold the four entries of a matrix, or 0 if none do."""
    shape = port.facts.shape or ()
    return 2 if shape[-2:] == (2, 2) else int(shape[-1:] == (4,))


def _is_rotation(b: OnnxBuilder, port: Port, max_depth: int) -> bool:
    node, axis_count = port.node, _count_matrix_axes(port)
    if not axis_count or not max_depth:
        return False
    if (array := read_small_constant(b, port)) is not None:
        matrices = array.reshape(-1, 2, 2)
        return np.array_equal(matrices, _make_rotation(matrices))
    first_axis = port.rank - axis_count
    if node.op == "concat" and node.arguments["axis"] % port.rank >= first_axis:
        return _has_rotation_entries(port)
    is_copy = node.op == "identity" or (node.op == "cast" and str(port.dtype).startswith(("float", "bfloat")))
    if is_copy or node.kind is OpCategory.RESHAPE:
        return _is_rotation(b, node.operands[0], max_depth - 1)
    sources = node.operands if node.op == "concat" else node.operands[:1]
    if any((source.facts.shape or ())[-axis_count:] != port.shape[first_axis:] for source in sources):
        return False
    return _keeps_last_axes(port, axis_count) and all(_is_rotation(b, source, max_depth - 1) for source in sources)


def _keeps_last_axes(port: Port, axis_count: int) -> bool:
    """Return whether the producer of `port` only selects, repeats or reorders along the earlier axes."""
    node, arguments = port.node, port.node.arguments
    match node.op:
        case "gather":
            rank = node.operands[0].rank
            return bool(arguments["axis"] % rank < rank - axis_count)
        case "slice":
            return all(step == 1 for step in arguments.get("steps", ()))
        case "transpose":
            return ops.permutation(port.rank, arguments.get("perm"))[-axis_count:] == (*range(port.rank),)[-axis_count:]
    return node.op in ("concat", "expand", "tile")


def _has_rotation_entries(matrices: Port) -> bool:
    """Match four stacked entries, or two stacked rows or columns of two."""
    concat = matrices.node
    entries = list(map(_skip_reshapes, concat.operands))
    if len(entries) == 2:
        halves = [port.node for port in entries if port.node.op == "concat" and len(port.node.operands) == 2]
        if len(halves) != 2 or any(
            half.arguments["axis"] % half.output.rank != half.output.rank - 1 for half in halves
        ):
            return False
        if any(port.shape[-1] != 1 for half in halves for port in half.operands):
            return False
        entries = [_skip_reshapes(port) for half in halves for port in half.operands]
        if matrices.shape[-1] == 2 and concat.arguments["axis"] % matrices.rank == matrices.rank - 1:
            entries = [entries[0], entries[2], entries[1], entries[3]]
    if len(entries) != 4 or len({port.facts.shape for port in concat.operands}) != 1:
        return False
    cos, negated_sin, sin, second_cos = entries
    is_negated = any(
        port.node.op == "neg" and compute_value_key(port.node.operands[0]) == compute_value_key(other)
        for port, other in ((negated_sin, sin), (sin, negated_sin))
    )
    return is_negated and compute_value_key(cos) == compute_value_key(second_cos)


def _skip_reshapes(port: Port) -> Port:
    return trace_producers(port, lambda node: node.kind is OpCategory.RESHAPE)[-1]
