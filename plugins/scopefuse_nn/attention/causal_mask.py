"""A causal mask at run time: the lengths, the padding and the bias, which all layers with that mask share."""

import math
from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

import numpy as np

from scopefuse import Array, CacheTable, OnnxBuilder, Port, resolve_dim
from scopefuse_nn.attention.mask_analysis import KeyPadding, MaskTerms
from scopefuse_nn.conditions import Condition, all_of, any_of, compare_sizes, is_all_false
from scopefuse_nn.size_analysis import is_graph_input, read_size

_SIZE_SOURCES = CacheTable[Hashable, tuple[Port, int]]()


class BiasTerms(NamedTuple):
    """Vectors that broadcast to the scores, so that only a branch that needs the bias builds it."""

    keys: Port
    starts: Port | None
    """The last key before each query's window."""
    ends: Port
    """The first key after each query's own."""
    keeps: Port | None
    fills: Port

    def emit_visibility(self, b: OnnxBuilder) -> Port:
        visible = b.op("Less", self.keys, self.ends)
        if self.starts:
            visible = b.op("And", visible, b.op("Greater", self.keys, self.starts))
        return b.op("And", visible, self.keeps) if self.keeps else visible


class CausalMask:
    """A size is a number or a tensor of one element. The builder makes each node once for all layers."""

    def __init__(self, b: OnnxBuilder, terms: MaskTerms, x: Port, past: Port | None, *, allows_buffer: bool) -> None:
        """x is [batch, new tokens, ...]. With `allows_buffer`, `past` may also be a buffer that has spare rows."""
        self._b, self.terms, padding = b, terms, terms.padding
        self.batch_size, self.query_count = self._read_size(x, 0), self._read_size(x, 1)
        self.past_length: int | Port = 0
        self.is_buffer: Condition = False
        """Whether past and present have spare rows, so that the caller can bind them to one buffer."""
        self.spare_row_count: Port | None = None
        if past:
            self.past_length = self._read_size(past, 2)
            if allows_buffer and padding and isinstance(self.past_length, Port) and is_graph_input(padding.source):
                self._detect_buffer(self.past_length, padding)
        self.key_count = self._add(self.past_length, self.query_count)
        self.is_prompt = compare_sizes(b, "Equal", self.past_length, 0)
        self.kept_keys = self._emit_kept_keys(padding) if padding else None
        """Boolean, [batch, keys]. Either axis has size 1 if the graph broadcasts it."""

    def _read_size(self, x: Port, axis: int) -> int | Port:
        """Layers with one padding mask have the same sizes, so all read them from the first layer's graph inputs."""
        b, padding = self._b, self.terms.padding
        key = padding and padding.source, axis, resolve_dim(x.shape[axis])
        size = b.size(*b.cache[_SIZE_SOURCES].get(key, (x, axis)))
        if padding and isinstance(size, Port):
            shape, index = size.node.operands
            if is_graph_input(source := shape.node.operands[0]):
                b.cache[_SIZE_SOURCES].setdefault(key, (source, int(index.facts.number or 0)))
        return size

    def _add(self, lhs: int | Port, rhs: int | Port) -> int | Port:
        if isinstance(lhs, int) and (isinstance(rhs, int) or lhs == 0):
            return lhs + rhs if isinstance(rhs, int) else rhs
        return self._b.op("Add", self._b.sizes([lhs]), self._b.sizes([rhs]))

    def _detect_buffer(self, capacity: Port, padding: KeyPadding) -> None:
        """A past that is at least as long as the padding mask is a buffer. The original rejects such inputs."""
        b = self._b
        mask_length = b.op("Gather", b.op("Shape", padding.source), [padding.key_axis])
        is_buffer = b.op("Not", b.op("Greater", mask_length, capacity))
        if padding.broadcasts:
            is_buffer = b.op("And", is_buffer, b.op("Greater", mask_length, [1]))
        self.past_length = b.op("Where", is_buffer, b.op("Sub", mask_length, b.sizes([self.query_count])), capacity)
        self.spare_row_count = b.op("Where", is_buffer, b.op("Sub", capacity, mask_length), [0])
        # The nodes for a buffer are also exact with no spare rows.
        self.is_buffer = b.op("Identity", is_buffer)
        b.declare_heuristic(self.is_buffer)

    def _emit_kept_keys(self, padding: KeyPadding) -> Port:
        b, source = self._b, padding.source
        if source.rank != 2 or padding.key_axis != 1:
            source = b.reshape(source, [-1, b.size(source, padding.key_axis)])
        source = b.slice(source, 1, 0, self.key_count)
        if not padding.broadcasts:
            source = b.slice(source, 0, 0, self.batch_size)
        # The threshold is a small integer, with which a value compares alike in float32.
        values = source if source.dtype == "float64" else b.cast(source, "float32")
        flags = b.op(padding.comparison, values, b.constant(padding.threshold, values.dtype), since=11)
        return flags if padding.is_kept_if else b.op("Not", flags)

    def fits_kernel(self) -> Condition:
        """Return whether GroupQueryAttention accepts the sizes. It aborts on an empty batch."""
        b, compare = self._b, partial(compare_sizes, self._b)
        is_step = compare("Equal", self.query_count, 1)
        conditions = [compare("Greater", size, 0) for size in (self.batch_size, self.query_count)]
        conditions.append(any_of(b, self.is_prompt, is_step, compare("Equal", self.batch_size, 1)))
        if self.kept_keys and self.terms.padding and self.terms.padding.broadcasts:
            mask_batch_size, mask_length = (b.op("Gather", b.op("Shape", self.kept_keys), [axis]) for axis in (0, 1))
            conditions.append(compare("Equal", mask_length, self.key_count))
            conditions.append(any_of(b, *(compare("Equal", mask_batch_size, size) for size in (1, self.batch_size))))
        return all_of(b, *conditions)

    def has_many_scores(self, count: int) -> Condition:
        """Return whether several queries have at least `count` scores per head."""
        b, sizes = self._b, (self.query_count, self.key_count)
        is_several = compare_sizes(b, "Greater", self.query_count, 1)
        if isinstance(sizes[0], int) and isinstance(sizes[1], int):
            return is_several and sizes[0] * sizes[1] >= count
        product = b.op("Mul", *(b.sizes([size]) for size in sizes))
        return all_of(b, is_several, compare_sizes(b, "Greater", product, count - 1))

    def emit_length_before_several(self) -> Port | None:
        """Return the length of the past where there are several queries, and otherwise 0. None is always 0."""
        b, is_several = self._b, compare_sizes(self._b, "Greater", self.query_count, 1)
        if is_several is False or self.past_length == 0:
            return None
        return b.op("Where", is_several, b.sizes([self.past_length]), [0])

    def is_unpadded(self) -> Condition:
        return is_all_false(self._b, self._b.op("Not", self.kept_keys)) if self.terms.is_padded else True

    def emit_lengths(self, *, counts_padding: bool = True) -> tuple[Port, Port]:
        """Return seqlens_k and total_sequence_length."""
        b = self._b
        total = lengths = b.cast(b.sizes([self.key_count]), "int32")
        if not counts_padding and self.kept_keys:
            lengths = b.reduce("ReduceSum", b.cast(self.kept_keys, "int32"), [1], keepdims=False)
        last_keys = b.op("Expand", b.op("Sub", lengths, b.constant([1], "int32")), b.sizes([self.batch_size]))
        return last_keys, b.squeeze(total, [0])

    def emit_bias_terms(self, *, covers_buffer: bool, rank: int = 5) -> BiasTerms:
        """With `covers_buffer`, the keys include a buffer's spare rows, which no fill could give any weight."""
        b, padding, keeps, key_count = self._b, self.terms.padding, self.kept_keys, self.key_count
        if padding and padding.sizes_band:
            key_count = b.op("Gather", b.op("Shape", keeps), [1])
        spare_row_count = self.spare_row_count if covers_buffer else None
        keys = self._emit_range(0, self._add(key_count, spare_row_count) if spare_row_count else key_count)
        fills = b.constant(self.terms.fill, "float32")
        if spare_row_count and keeps:
            spare_rows = b.op("Expand", False, b.sizes([read_size(b, keeps, 0), spare_row_count]))
            keeps = b.op("Concat", keeps, spare_rows, axis=1)
            fills = b.op("Where", b.op("Less", keys, b.sizes([self.key_count])), fills, -math.inf)
        ends = b.unsqueeze(b.op("Add", self._emit_query_positions(), 1), [*range(rank - 2), rank - 1])
        starts = b.op("Sub", ends, self.terms.window + 1) if self.terms.window else None
        return BiasTerms(keys, starts, ends, keeps and b.unsqueeze(keeps, range(1, rank - 1)), fills)

    def _emit_query_positions(self) -> Port:
        b, padding = self._b, self.terms.padding
        if not (padding and padding.offsets_band):
            return self._emit_range(self.past_length, self.key_count)
        mask_length = b.op("Gather", b.op("Shape", self.kept_keys), [1])
        return self._emit_range(b.op("Sub", mask_length, b.sizes([self.query_count])), mask_length)

    def _emit_range(self, start: int | Port, limit: int | Port) -> Port:
        bounds = (bound if isinstance(bound, int) else self._b.squeeze(bound, [0]) for bound in (start, limit))
        return self._b.op("Range", *bounds, 1)


def create_padding(padding: KeyPadding, padded_key: int | None, array: Array) -> Array:
    """Return a test input for `padding.source` that keeps every key but `padded_key` of the first sample."""
    compare = {"Equal": np.equal, "Greater": np.greater, "Less": np.less}[padding.comparison]
    candidates = [1, 0, padding.threshold, padding.threshold + 1, padding.threshold - 1]
    values = {bool(compare(value, padding.threshold)) == padding.is_kept_if: value for value in reversed(candidates)}
    mask = np.full(array.shape, values[True])
    if padded_key is not None:
        np.moveaxis(mask, padding.key_axis, 0)[padded_key, ...].flat[0] = values[False]
    return mask.astype(array.dtype)
