"""What a self-attention kernel can take in from around the layer: the KV cache, RoPE and a packed projection."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from scopefuse import Node, OnnxBuilder, OpCategory, Port, Size, ops, require, resolve_dim, trace_producers
from scopefuse_nn.attention.definition import AttentionAttributes
from scopefuse_nn.attention.layouts import LayoutConverter, get_letters, split_axes
from scopefuse_nn.attention.operands import Operand, resolve_layout
from scopefuse_nn.rope_lowering import emit_table_lookup, get_rotary_tables
from scopefuse_nn.size_analysis import may_broadcast

_SWAP_HEADS = [0, 2, 1, 3]


class Cache(NamedTuple):
    past_key: Port
    past_value: Port
    present_key: Port
    present_value: Port


class DecoderOperands:
    """The queries, keys and values of the new tokens, as [batch, sequence, heads * head size]."""

    def __init__(self, b: OnnxBuilder, inputs: Sequence[Port], attrs: AttentionAttributes) -> None:
        self._b, self._inputs, sizes = b, inputs, attrs["sizes"]
        self._letters = "".join([*attrs["layouts"], *attrs["output_layouts"]])
        require(set(get_letters(self._letters)) <= set("bhgtsde"), "the layer has more axes than the kernel")
        require(all(letter in sizes for letter in "de"), "the kernels need a static size of heads")
        self.kv_heads, self.group, self.head_size = sizes.get("h", 1), sizes.get("g", 1), sizes["d"]
        is_supported = self.head_size == sizes["e"] and self.head_size % 8 == 0
        require(is_supported, f"GroupQueryAttention has no head size {self.head_size}")
        require(len({x.dtype for x in inputs[:3]}) == 1, "the queries, keys and values differ in dtype")
        q, k, v = map(Operand, inputs[:3], attrs["layouts"], strict=False)
        self.cache = self._match_cache(k, v)
        new_tokens = [q, self._get_new_tokens(k), self._get_new_tokens(v)]
        self.converter = LayoutConverter(b, sizes, new_tokens)
        targets = [self.resolve(layout) for layout in ("b t hgd", "b t hd", "b t he")]
        self._sources = [_skip_head_split(*pair) for pair in zip(new_tokens, targets, strict=True)]
        self._check_sizes(new_tokens)
        self.qkv = [self.converter.convert(*x, target) for x, target in zip(self._sources, targets, strict=True)]
        self.rotations: list[Node] = []
        """The RotaryEmbedding nodes that were taken off the queries and the keys."""
        self.tables: Sequence[Port] = ()
        self.packed: Port | None = None

    def resolve(self, layout: str) -> str:
        return resolve_layout(layout, self._letters)

    def _match_cache(self, k: Operand, v: Operand) -> Cache | None:
        for (x, layout), expected in ((k, "b h s d"), (v, "b h s e")):
            is_appended = x.node.op == "concat" and len(x.node.operands) == 2 and layout == self.resolve(expected)
            if not is_appended or ops.as_axes(x.node.arguments["axis"], 4) != (2,):
                return None
        return Cache(k.port.node.operands[0], v.port.node.operands[0], k.port, v.port)

    def _get_new_tokens(self, operand: Operand) -> Operand:
        words = (word.replace("s", self.resolve("t").strip("1")) or "1" for word in split_axes(operand.layout))
        return Operand(operand.port.node.operands[1] if self.cache else operand.port, " ".join(words))

    def _check_sizes(self, operands: Sequence[Operand]) -> None:
        """The kernel does not broadcast, and takes as many new keys as queries."""
        b, reason = self._b, "GroupQueryAttention needs as many new keys as queries"
        lengths = {resolve_dim(math.prod(x.shape)) for x, _ in operands[1:]}
        require({size * self.group for size in lengths} == {resolve_dim(math.prod(operands[0].port.shape))}, reason)
        for word in set("bt") & set(self._letters):
            require(all(word in operand.layout for operand in operands), reason)
            axes = [operand.find_axis(word) or (operand.port, 0) for operand in operands]
            require(not any(may_broadcast(b, axis, other) for axis in axes for other in axes), reason)

    def absorb_rotation(self) -> None:
        """Take the rotation off the queries and keys, if it is the same for both and the kernel has it."""
        nodes = [x.node for x in self.qkv[:2]]
        tables = get_rotary_tables(self._b, nodes[0])
        if not tables or tables != get_rotary_tables(self._b, nodes[1]):
            return
        pair_count, is_same = tables[0].shape[-1], len({node.arguments["interleaved"] for node in nodes}) == 1
        if is_same and isinstance(pair_count, int) and pair_count % 8 == 0 and self.head_size % 16 == 0:
            self.rotations, self.tables = nodes, tables
            self.qkv[:2] = (node.operands[0] for node in nodes)
            self._sources[:2] = (Operand(x, "") for x in self.qkv[:2])

    def absorb_packing(self) -> None:
        """Take the tensor whose last axis the queries, keys and values are consecutive parts of, if there is one."""
        parts = [_find_part(x) for x in self.qkv]
        packed, widths = parts[0][0], self._list_widths()
        starts = [sum(widths[:index]) for index in range(3)]
        if parts == [(packed, start) for start in starts] and packed.shape[-1] == sum(widths):
            self.packed = packed

    def _list_widths(self) -> list[int]:
        return [self.kv_heads * self.head_size * factor for factor in (self.group, 1, 1)]

    @property
    def unrotated(self) -> list[Port]:
        """The tensors that the kernel reads for the new tokens."""
        return [self.packed] if self.packed else self.qkv

    def emit_unpacked(self, index: int) -> Port:
        """Return the rotated queries (0) or keys (1), or the values (2). In a branch, this adds what was absorbed."""
        b, x, widths = self._b, self.qkv[index], self._list_widths()
        if self.packed:
            x = b.slice(self.packed, 2, sum(widths[:index]), sum(widths[: index + 1]))
        for node in self.rotations[index : index + 1]:
            x = b.op(node.type, x, *emit_table_lookup(b, *self.tables), domain="com.microsoft", **node.attributes)
        return x

    def declare_sources(self, sizes: dict[Size, int | Port]) -> None:
        """Declare the absorbed nodes, and let their shapes be read from `sizes` so that none of them stays alive."""
        b = self._b
        sources = [*([self.packed] if self.packed else (x for x, _ in self._sources)), *self.tables]
        sources += self.cache[:2] if self.cache else ()
        for x in self._inputs[:3]:
            if x not in sources:
                b.derive_input(x, sources)
                start = x.node.operands[1] if self.cache and x in self.cache else x
                for port in trace_producers(start, lambda node: node.output not in sources and len(node.operands) > 0):
                    if port in sources:
                        break
                    shape = [size if isinstance(size, int) else sizes.get(resolve_dim(size)) for size in port.shape]
                    replace_shape_readers(b, port, shape)


def replace_shape_readers(
    b: OnnxBuilder, x: Port, shape: Sequence[int | Port | None], required_axis: int | None = None
) -> None:
    """Let the model's own Shape nodes of x give `shape` instead, where that has the sizes which they read.

    With `required_axis`, only those that read it.
    """
    for node in x.consumers:
        if node.op == "shape" and node not in b.created and node not in b.reused and node.output.facts.known:
            axes = range(x.rank)[node.arguments["start"] : node.arguments["end"]]
            sizes = [shape[axis] for axis in axes]
            if None not in sizes and required_axis in (None, *axes):
                # The copy takes over the tensor's name, and the sizes stay shared with later layers.
                copy = b.op("Identity", b.sizes([size for size in sizes if size is not None]), shared=False)
                b.replace_tensor(node.output, copy)


def _skip_head_split(operand: Operand, merged_layout: str) -> Operand:
    """Return the tensor of `merged_layout` that `operand` is a reshape and a transpose of, or else `operand`."""
    x, axes = operand.port, operand.layout.split()
    if x.node.op == "transpose" and x.node.arguments.get("perm") == _SWAP_HEADS:
        x, axes = x.node.operands[0], [axes[axis] for axis in _SWAP_HEADS]
    if x.node.kind is not OpCategory.RESHAPE or get_letters("".join(axes)) != get_letters(merged_layout):
        return operand
    merged = x.node.operands[0]
    sizes = dict(zip(axes, x.shape, strict=True)) | {"1": 1}
    leading_sizes = tuple(sizes.get(word) for word in merged_layout.split()[:2])
    return Operand(merged, merged_layout) if (merged.facts.shape or ())[:-1] == leading_sizes else operand


def _find_part(x: Port) -> tuple[Port, int]:
    """Return the tensor along whose last axis x is a contiguous part, and the index at which that starts."""
    views = trace_producers(x, lambda node: node.kind is OpCategory.RESHAPE)
    x = next(view for view in reversed(views) if view.facts.shape == x.shape)
    node, arguments = x.node, x.node.arguments
    if node.op not in ("split", "slice") or (node.operands[0].facts.shape or ())[:-1] != x.shape[:-1]:
        return x, 0
    if node.op == "split":
        start = sum(port.shape[-1] for port in node.outputs[: x.index])
    elif arguments.get("axes") in ([2], [-1]) and arguments.get("steps", [1]) == [1]:
        (start,) = arguments["starts"]
    else:
        return x, 0
    return (node.operands[0], start) if isinstance(start, int) else (x, 0)
