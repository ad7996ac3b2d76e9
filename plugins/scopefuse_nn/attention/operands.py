"""The operands of a fused Attention, in the layouts and with the broadcasting that kernels accept."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import product
from typing import NamedTuple

from scopefuse import OnnxBuilder, Port, Refusal, Size, broadcast_parts, divide_sizes, ops
from scopefuse_nn.attention.definition import BATCH, DEPTH, GROUP, HEADS, KEYS, QUERIES, WIDTH, AttentionAttributes
from scopefuse_nn.attention.hazards import is_unprojected_input
from scopefuse_nn.attention.layouts import LayoutConverter, Sizes, filter_letters, get_letters, is_reordered, split_axes
from scopefuse_nn.size_analysis import ROTATIONS, Axis, broadcast_to_axes, may_broadcast

_MAX_RECOMPUTED_PRODUCTS = 1 << 15
_ROLES = dict(zip("bhgtsde", (BATCH, HEADS, GROUP, QUERIES, KEYS, DEPTH, WIDTH), strict=True))


class Operand(NamedTuple):
    port: Port
    layout: str

    def find_axis(self, word: str) -> Axis | None:
        return (self.port, split_axes(self.layout).index(word)) if word in split_axes(self.layout) else None


@cache
def resolve_layout(layout: str, letters: str) -> str:
    """Turn a layout with one letter per role into one with a layer's own `letters`."""
    resolved = ("".join(filter_letters(_ROLES[role], letters) for role in word) for word in split_axes(layout))
    return " ".join(word or "1" for word in resolved)


def get_score_sizes(inputs: Sequence[Port], attrs: AttentionAttributes) -> dict[str, Size]:
    """Return the size of each letter of the scores, taken from the queries and the keys."""
    static = attrs["sizes"]
    sizes: dict[str, Size] = {letter: size for letter, size in static.items() if letter not in DEPTH + WIDTH}
    for x, layout in zip(inputs[:2], attrs["layouts"], strict=False):
        for word, size in zip(split_axes(layout), x.shape, strict=True):
            dynamic = [letter for letter in word if letter not in static and letter not in DEPTH]
            quotient = divide_sizes(size, math.prod(static.get(letter, 1) for letter in word))
            if len(dynamic) == 1 and quotient is not None:
                sizes.setdefault(dynamic[0], quotient)
    return sizes


def _skip_head_split(operand: Operand) -> Operand:
    """A lowered RoPE rotates merged heads and then splits them. The kernels take them merged as well."""
    x, axes = operand.port, operand.layout.split()
    if x.node.op == "transpose" and x.node.arguments.get("perm") == [0, 2, 1, 3]:
        x, axes = x.node.operands[0], [axes[0], axes[2], axes[1], axes[3]]
    if x.node.op != "reshape" or x.rank != 4 or x.node.operands[0].node.op not in ROTATIONS:
        return operand
    merged = x.node.operands[0]
    if merged.rank != 3 or merged.shape[:2] != x.shape[:2]:
        return operand
    return Operand(merged, f"{axes[0]} {axes[1]} {get_letters(axes[2] + axes[3]) or '1'}")


def _skip_cache(axis: Axis) -> Axis:
    """A concatenation along another axis requires the cache to have the batch size of the new tokens."""
    x, index = axis
    is_appended = x.node.op == "concat" and ops.as_axes(x.node.arguments["axis"], x.rank) != (index,)
    return (x.node.operands[-1], index) if is_appended else axis


class AttentionOperands:
    """A kernel layout has one letter per role; `resolve` turns it into this layer's letters."""

    def __init__(self, b: OnnxBuilder, inputs: Sequence[Port], attrs: AttentionAttributes) -> None:
        self._b, self._sizes = b, attrs["sizes"]
        self.output_layout = attrs["output_layouts"][0]
        self._letters = "".join([*attrs["layouts"], self.output_layout])
        self.is_grouped = bool(filter_letters(GROUP, self._letters))
        q, k, v = inputs[:3]
        reads_cache = is_unprojected_input(v) and v.node.op != "transpose" and not is_unprojected_input(q)
        self.is_decoding = reads_cache or not filter_letters(QUERIES, self._letters)
        """Whether few queries attend to stored keys, so that a pass over the keys costs as much as the kernel."""
        sizes = get_score_sizes(inputs, attrs)
        product_size = math.prod(sizes.values()) * math.prod(self._sizes.get(letter, 1) for letter in DEPTH)
        self.is_cheap_to_recompute = isinstance(product_size, int) and product_size <= _MAX_RECOMPUTED_PRODUCTS
        """Whether the layer's primitive ops take less time than the nodes that would avoid them."""
        has_given_keys = is_unprojected_input(k) and sizes.get(QUERIES[0]) != sizes.get(KEYS[0])
        self.may_have_few_queries = self.is_decoding or k.node.op == "concat" or has_given_keys
        operands = list(map(Operand, inputs, attrs["layouts"], strict=True))
        self.sources, self.masks = list(map(_skip_head_split, operands[:3])), operands[3:]
        axes = (axis for x, layout in operands for axis in zip(split_axes(layout), x.shape, strict=True))
        self._static_sizes = {w: size for w, size in axes if isinstance(size, int) and not filter_letters(DEPTH, w)}
        self.qkv = [Operand(self._expand(x, self._static_sizes), x.layout) for x in self.sources]
        self.unbroadcast_axes: list[Axis] = []
        """Batch axes that share a name and were not expanded, although one of them may be 1 at run time."""
        self.qkv = [self._broadcast(operand, is_query=index == 0) for index, operand in enumerate(self.qkv)]
        self.unguarded_qkv = tuple(self.qkv)
        self.converter = LayoutConverter(b, self._sizes, tuple(self.qkv))

    def _expand(self, operand: Operand, sizes: Sizes) -> Port:
        """A dynamic axis that is broadcast against a static one may be 1 at run time, which no reshape allows for."""
        return self._b.expand(operand.port, [sizes.get(word, 1) for word in split_axes(operand.layout)])

    def expand_mask(self, mask: Port, layout: str) -> Port:
        return self._expand(Operand(mask, layout), {**self._sizes, **self._static_sizes})

    def _broadcast(self, operand: Operand, *, is_query: bool) -> Operand:
        """Primitive ops broadcast a size that turns out to be 1, as one memory for many beams is. Kernels do not."""
        b = self._b
        output_sizes = dict(zip(split_axes(self.output_layout), b.site.outputs[0].shape or (), strict=False))
        templates: dict[int, list[Axis]] = {}
        for index, word in enumerate(split_axes(operand.layout)):
            if word in set(BATCH + QUERIES):
                parts = broadcast_parts(operand.port.shape[index])
                axes = [axis for other in self.qkv if (axis := other.find_axis(word))]
                # onnxruntime itself takes sizes with one name as equal in an elementwise op.
                mask_axes = (axis for mask in self.masks if (axis := mask.find_axis(word)))
                axes += (a for a in mask_axes if may_broadcast(b, (operand.port, index), a, trust_names=True))
                # If the output is reshaped to this operand's size, no size with another name can be larger.
                is_pinned = word in output_sizes and broadcast_parts(output_sizes[word]) <= parts
                templates[index] = [(x, i) for x, i in axes if not is_pinned or broadcast_parts(x.shape[i]) <= parts]
        # Expand always copies. Beside a projection that costs little, but for a graph input as much as the kernel.
        trust_names = self.is_decoding or is_unprojected_input(operand.port)
        port = broadcast_to_axes(b, operand.port, templates, trust_names=trust_names)
        copies_cache = self.is_decoding and not is_query and port is not operand.port
        b.require_faster(not copies_cache, "expanding the cache is slower than MatMul")
        if trust_names:
            self._record_unbroadcast_axes(Operand(port, operand.layout))
        return Operand(port, operand.layout)

    def _record_unbroadcast_axes(self, operand: Operand) -> None:
        b = self._b
        for word, other in product(BATCH, self.qkv):
            if (axis := operand.find_axis(word)) and (other_axis := other.find_axis(word)):
                is_same_name = not may_broadcast(b, axis, other_axis, trust_names=True)
                if is_same_name and may_broadcast(b, _skip_cache(axis), _skip_cache(other_axis)):
                    self.unbroadcast_axes += (each for each in (axis, other_axis) if each not in self.unbroadcast_axes)

    def resolve(self, layout: str) -> str:
        return resolve_layout(layout, self._letters)

    def get_size(self, roles: str) -> int | Port:
        return self.converter.get_size(get_letters(self.resolve(roles)))

    def get_static_size(self, roles: str) -> int:
        if not isinstance(size := self.get_size(roles), int):
            raise Refusal("the kernels need a static number and size of heads")
        return size

    def count_transposes(self, layouts: Sequence[str]) -> int:
        own = [*(operand.layout for operand in self.qkv), self.output_layout]
        return sum(is_reordered(source, self.resolve(target)) for source, target in zip(own, layouts, strict=True))

    def saves_no_transpose(self) -> bool:
        """Return whether the queries already have split heads, and so has the output unless they are a graph input.

        A projection pays for a lone head.
        """
        if not filter_letters(HEADS + GROUP, self._letters) or not filter_letters(QUERIES, self._letters):
            return is_unprojected_input(self.sources[0].port)
        layouts = [self.qkv[0].layout]
        if not is_unprojected_input(self.sources[0].port):
            layouts.append(self.output_layout)
        orders = (filter_letters(layout, HEADS + GROUP + QUERIES) for layout in layouts)
        return all(order[:1] not in QUERIES and order[-1] in QUERIES for order in orders)

    def convert(self, operand: Operand, layout: str, *, broadcasts: bool = False) -> Port:
        return self.converter.convert(*operand, self.resolve(layout), broadcasts=broadcasts)

    def convert_qkv(self, layouts: Sequence[str], dtype: str) -> list[Port]:
        for (_, source), target in zip(self.qkv[1:], map(self.resolve, layouts[1:3]), strict=True):
            is_copied = is_reordered(source, target) or len(get_letters(source)) < len(get_letters(target))
            is_matmul_ready = set(get_letters(source)[-2:]) <= set(KEYS + DEPTH + WIDTH)
            copies_cache = self.is_decoding and is_copied and is_matmul_ready
            self._b.require_faster(not copies_cache, "copying the cache is slower than MatMul")
        return [self._b.cast(self.convert(x, layout), dtype) for x, layout in zip(self.qkv, layouts, strict=False)]
