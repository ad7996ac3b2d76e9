"""Rotary embeddings as ONNX's and onnxruntime's ops. Both take one table entry per pair of channels."""

import math
from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np

from scopefuse import Array, CacheTable, Lowering, Node, OnnxBuilder, OpCategory, Port, Size, ops, require
from scopefuse_nn.onnx_lowering import emit_with_casts
from scopefuse_nn.rope_matrices import extract_rotation
from scopefuse_nn.size_analysis import Axis, broadcast_to_axes, has_data_dependent_shape, read_size, read_small_constant

type Kernel = Callable[..., Port]
"""Takes the builder, x, the two tables as [batch, sequence, pairs] and the op's attributes."""

_SWAP_HEADS = [0, 2, 1, 3]
_IS_DOUBLED = CacheTable[tuple[Port, bool], bool]()
_ROTARY_TABLES = CacheTable[Node, tuple[Port, Port]]()
_MAX_DEPTH = 32


def is_doubled(b: OnnxBuilder, port: Port, axis: int, interleaved: bool, max_depth: int = _MAX_DEPTH) -> bool:
    """Return whether the graph proves that both channels of each pair along the negative `axis` are equal."""
    port = port.skip_identities()
    port = port.skip_identities()
    node, shape = port.node, port.facts.shape
    if shape is None or not max_depth:
        return False
    if len(shape) < -axis or shape[axis] == 1 or port.facts.number is not None:
        return True
    if (array := _read_table(b, port)) is not None:
        table = np.moveaxis(array, axis, -1)
        return np.array_equal(table, _double_table(table, interleaved=interleaved))
    if any(operand.facts.shape is None for operand in node.operands):
        return False
    if _is_duplication(node, axis):
        return not interleaved or shape[axis] == 2
    sources = _find_source_axes(node, axis, interleaved)
    return bool(sources) and all(is_doubled(b, *source, interleaved, max_depth - 1) for source in sources)


def _read_table(b: OnnxBuilder, port: Port) -> Array | None:
    """Return a constant, or the part that a Split or a Slice takes of one."""
    node = port.node
    if node.op == "sequence_at" and (split := node.operands[0].node).op == "split_to_sequence":
        return _read_sequence_element(b, split, node.arguments["position"])
    if (
        node.op not in ("split", "slice")
        or not port.facts.weight
        or not (node.semantics and node.semantics.op.evaluate)
    ):
        return read_small_constant(b, port)
    if (array := _read_table(b, node.operands[0])) is None or not all(isinstance(size, int) for size in port.shape):
        return None
    parts = node.semantics.op.evaluate(array, **node.arguments)
    return np.asarray(parts[port.index] if node.op == "split" else parts)


def _read_sequence_element(b: OnnxBuilder, split: Node, position: object) -> Array | None:
    """TorchScript writes `tensor_split` as a sequence."""
    sizes, array = split.arguments.get("sizes"), _read_table(b, split.operands[0])
    if array is None or not isinstance(position, int) or not isinstance(sizes, list):
        return None
    if not all(isinstance(size, int) for size in sizes) or not -len(sizes) <= position < len(sizes):
        return None
    return np.split(array, np.cumsum(sizes[:-1]), split.arguments["axis"])[position]


def _is_even(size: Size) -> bool:
    return isinstance(size, int) and size % 2 == 0


def _double_table(table: Array, *, interleaved: bool) -> Array:
    """Copy the first channel of each pair on the last axis to the second."""
    return np.repeat(table[..., ::2], 2, -1) if interleaved else np.tile(table[..., : table.shape[-1] // 2], 2)


def _is_duplication(node: Node, axis: int) -> bool:
    if node.op == "concat":
        is_along_axis = ops.as_axes(node.arguments["axis"], node.output.rank) == (axis % node.output.rank,)
        return is_along_axis and len(node.operands) == 2 and _are_equal(*node.operands)
    x = node.operands[0] if node.kind is OpCategory.REPEAT else None
    return x is not None and node.output.shape[axis] == 2 * (x.shape[axis] if x.rank >= -axis else 1)


def _are_equal(lhs: Port, rhs: Port) -> bool:
    lhs, rhs = lhs.skip_identities(), rhs.skip_identities()
    lhs, rhs = lhs.skip_identities(), rhs.skip_identities()
    are_reshapes = lhs.node.kind is rhs.node.kind is OpCategory.RESHAPE and lhs.facts.shape == rhs.facts.shape
    return lhs is rhs or (are_reshapes and lhs.node.operands == rhs.node.operands)


def _find_source_axes(node: Node, axis: int, interleaved: bool) -> list[Axis]:
    """Return the operand axes that, if they are all doubled, make `axis` of the output doubled."""
    if node.kind is OpCategory.ELEMENTWISE:
        return [(operand, axis) for operand in node.operands]
    if node.kind not in (OpCategory.TRANSPOSE, OpCategory.RESHAPE, OpCategory.REPEAT, OpCategory.INDEX):
        return []
    x, shape = node.operands[0], node.output.shape
    if node.op == "concat" and interleaved and all(_is_even(operand.shape[axis]) for operand in node.operands):
        return [(operand, axis) for operand in node.operands]
    if node.kind is OpCategory.TRANSPOSE:
        return [(x, ops.permutation(x.rank, node.arguments.get("perm"))[axis] - x.rank)]
    if node.op == "gather" and node.arguments.get("axis", 0) % x.rank >= x.rank + axis:
        return [(node.operands[1], axis)] if axis == -1 and node.operands[1].rank else []
    if x.shape[axis:] == shape[axis:] and node.op in ("gather", "slice", "window", "concat", "expand", "tile"):
        return [(operand, axis) for operand in (node.operands if node.op == "concat" else [x])]
    if node.kind is not OpCategory.RESHAPE:
        return []
    stride = math.prod(shape[axis:][1:])
    for index in range(-1, -x.rank - 1, -1):
        if math.prod(x.shape[index:][1:]) == stride:
            if x.shape[index] == shape[axis]:
                return [(x, index)]
            # Two axes were merged, and the one of size 2 distinguishes the channels of a pair.
            pair_axis = index if interleaved else index - 1
            if x.rank > -index and x.shape[index - 1] * x.shape[index] == shape[axis] and x.shape[pair_axis] == 2:
                return [(x, pair_axis)]
    return []


def _halve_table(b: OnnxBuilder, table: Port, width: int, *, interleaved: bool) -> Port:
    if (key := (table, interleaved)) not in b.cache[_IS_DOUBLED]:
        b.cache[_IS_DOUBLED][key] = is_doubled(b, table, -1, interleaved)
    require(b.cache[_IS_DOUBLED][key], "nothing proves that both lanes of a pair have the same angle", at=table.node)
    b.constrain_input(table, partial(_double_table, interleaved=interleaved))
    return b.slice(table, -1, 0, step=2) if interleaved else b.slice(table, -1, 0, width // 2)


def _emit_rotation(b: OnnxBuilder, kernel: Kernel, x: Port, tables: list[Port], width: int, interleaved: bool) -> Port:
    """Call `kernel` with x as [batch, heads, sequence, channels] or [batch, sequence, heads * channels]."""
    require(x.rank in (3, 4), f"the kernels take rank 3 or 4, not {x.rank}")
    channel_count = x.get_static_size(-1)
    shared_axes = [axis for axis in (-3, -2) if all(t.rank < -axis or t.shape[axis] == 1 for t in tables)]
    head_axis = next((axis for axis in shared_axes if isinstance(x.shape[axis], int) and x.rank == 4), None)
    require(head_axis or x.rank == 3, "the tables differ from head to head")
    axes = [axis for axis in range(-x.rank, -1) if axis != head_axis]
    # Rotating before the heads are moved to the front lets the attention that follows absorb that transpose.
    is_hoisted = head_axis == -3 and x.node.op == "transpose" and x.node.arguments["perm"] == _SWAP_HEADS
    batch_axes, sequence_axes = ([(table, axis) for table in tables if table.rank >= -axis] for axis in axes)
    templates = {axes[0]: batch_axes, -3 if is_hoisted else axes[1]: sequence_axes}

    def expand_table(table: Port) -> Port:
        table = b.squeeze(b.unsqueeze(table, range(x.rank - table.rank)), [head_axis + 4] if head_axis else [])
        table = b.expand(table, [*(b.size(x, axis) for axis in axes), 1])
        # OpenVINO needs a static width, and cannot infer it through every way of building a table.
        return b.op("Reshape", table, [0, 0, width // 2])

    def rotate(data: Port, cos: Port, sin: Port) -> Port:
        partial_width = width if width < channel_count else None
        emit = partial(kernel, b, interleaved=interleaved, rotary_embedding_dim=partial_width)
        if not head_axis:
            return emit(data, cos, sin, num_heads=1)
        head_count = x.get_static_size(head_axis)
        if head_axis == -3 and not is_hoisted and head_count == 1:
            return b.unsqueeze(emit(b.squeeze(data, [1]), cos, sin, num_heads=1), [1])
        if head_axis == -3 and not is_hoisted:
            return emit(data, cos, sin, num_heads=head_count)
        merged = emit(b.reshape(data, [0, 0, head_count * channel_count]), cos, sin, num_heads=head_count)
        split = b.reshape(merged, [0, 0, head_count, channel_count])
        return b.transpose(split, _SWAP_HEADS) if is_hoisted else split

    data = broadcast_to_axes(b, x.node.operands[0] if is_hoisted else x, templates, trust_names=True)
    return emit_with_casts(b, rotate, data, *map(expand_table, tables))


def _lower_rope(
    kernel: Kernel,
    b: OnnxBuilder,
    x: Port,
    cos: Port,
    sin: Port | None = None,
    *repeated_tables: Port | None,
    interleaved: bool,
    tables: Literal["lanes", "pairs", "columns", "matrices"],
    backwards: bool = False,
    regroups: bool = False,
    trailing: bool = False,
) -> Port:
    """Reduce the forms that the kernels do not have to the basic one."""
    require(not any(repeated_tables), "the kernels take one table for both lanes of a pair")
    if sin is None or tables == "columns":
        cos, sin = extract_rotation(b, cos, sin)
    channel_count, width = x.get_static_size(-1), cos.get_static_size(-1) * (1 if tables == "lanes" else 2)
    if tables == "lanes":
        cos, sin = (_halve_table(b, table, width, interleaved=interleaved) for table in (cos, sin))
    rotated = b.slice(x, -1, channel_count - width) if trailing else x
    if regroups:
        order = [*range(0, width, 2), *range(1, width, 2), *range(width, width if trailing else channel_count)]
        rotated = b.op("Gather", rotated, b.constant(order, "int64"), axis=x.rank - 1)
    y = _emit_rotation(b, kernel, rotated, [cos, b.op("Neg", sin) if backwards else sin], width, interleaved)
    if trailing:
        return b.op("Concat", b.cast(b.slice(x, -1, 0, channel_count - width), y.dtype), y, axis=x.rank - 1)
    return y


def _emit_standard_kernel(b: OnnxBuilder, x: Port, cos: Port, sin: Port, **attrs: int | None) -> Port:
    return b.op("RotaryEmbedding", x, cos, sin, **attrs)


def _emit_contrib_kernel(b: OnnxBuilder, x: Port, cos: Port, sin: Port, **attrs: int | None) -> Port:
    require(not has_data_dependent_shape(b, x), "the batch can be empty, which the kernel rejects")
    y = b.op("RotaryEmbedding", x, *emit_table_lookup(b, cos, sin), domain="com.microsoft", **attrs)
    b.cache[_ROTARY_TABLES][y.node] = cos, sin
    return y


def emit_table_lookup(b: OnnxBuilder, cos: Port, sin: Port) -> list[Port]:
    """Return position_ids, cos_cache and sin_cache, in which each sample and token has a row of its own."""
    rows = [b.op("Flatten", table, axis=2) for table in (cos, sin)]
    # Unlike a Range to a constant limit, this shrinks with the tables when the lowering is verified.
    ones = b.op("Expand", b.constant(1, "int64"), b.sizes([read_size(b, rows[0], 0)]))
    positions = b.reshape(b.op("CumSum", ones, 0, exclusive=1), [read_size(b, cos, 0), read_size(b, cos, 1)])
    return [positions, *rows]


def get_rotary_tables(b: OnnxBuilder, node: Node) -> tuple[Port, Port] | None:
    """Return the [batch, sequence, pairs] tables of a RotaryEmbedding that has a row for each sample and token."""
    return b.cache[_ROTARY_TABLES].get(node)


LOWERINGS = [
    Lowering("RoPE", "onnx", partial(_lower_rope, _emit_standard_kernel)),
    Lowering("RoPE", "onnxruntime", partial(_lower_rope, _emit_contrib_kernel)),
]
