"""Causal self-attention as GroupQueryAttention, with the KV cache, RoPE and a packed projection inside the kernel.

The kernel is exact only for some inputs, and faster only for long prompts and for caches that it updates in place. So
the graph chooses on each run between the kernel without a bias, the kernel with one, and a few primitive ops.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from scopefuse import Array, OnnxBuilder, Port, Refusal, Size, require, resolve_dim, trace_producers
from scopefuse_nn.attention import primitives
from scopefuse_nn.attention.causal_mask import CausalMask, create_padding
from scopefuse_nn.attention.decoder_operands import DecoderOperands, replace_shape_readers
from scopefuse_nn.attention.definition import AttentionAttributes
from scopefuse_nn.attention.mask_analysis import MaskTerms, analyze_mask, declare_mask_terms
from scopefuse_nn.attention.masking import ABSORBING_FILL, Step, compute_score_limit, create_steps
from scopefuse_nn.attention.operands import get_score_sizes
from scopefuse_nn.conditions import (
    Condition,
    all_of,
    any_of,
    compare_sizes,
    emit_sum_of_squares,
    is_all_false,
    is_below,
    negate_condition,
    select_branch,
)
from scopefuse_nn.rope_lowering import emit_table_lookup
from scopefuse_nn.size_analysis import is_graph_input

type Branch = Callable[[], Sequence[Port]]

# The tiled kernel skips a tile whose scores are all the lowest float, and would lose a NaN in it.
_LOWEST_KERNEL_FILL = -1e38
# Bounds on sums of squares, under which an absorbing fill absorbs every score.
_MAX_OPERAND_ENERGY, _MAX_TABLE_ENERGY = 1e14, 1e8
# With fewer scores per head, MatMul and Softmax are faster than the tiled kernel, which also clears each new cache.
_MIN_KERNEL_SCORES = 256 * 256
# Static sizes do not shrink when the lowering is verified.
_MAX_STATIC_ELEMENTS = 1 << 20


class DecoderLowering:
    def __init__(self, b: OnnxBuilder, inputs: Sequence[Port], attrs: AttentionAttributes) -> None:
        self._b, self._attrs = b, attrs
        self._steps, self._mask_step, self._terms = _reduce_steps(b, inputs, attrs)
        self.operands = operands = DecoderOperands(b, inputs, attrs)
        self._dtype = inputs[0].dtype
        require(b.has_kernel("com.microsoft.GroupQueryAttention", self._dtype), f"there is no {self._dtype} kernel")
        require(operands.cache or self._mask_step, "the layer has neither a cache nor a causal mask")
        self._is_absorbing = self._terms.fill <= ABSORBING_FILL
        self._sink = self._emit_sink()
        if self._can_absorb_rotation():
            operands.absorb_rotation()
        operands.absorb_packing()
        past = operands.cache.past_key if operands.cache else None
        self.mask = CausalMask(b, self._terms, operands.unrotated[0], past, allows_buffer=self._is_cache_private())

    def _can_absorb_rotation(self) -> bool:
        """A bound on the scores is computed from the rotated queries and keys."""
        return self._is_absorbing

    def _is_cache_private(self) -> bool:
        """Return whether only this layer reads the cache, so that nothing else would see a buffer's spare rows."""
        cache, graph = self.operands.cache, self._b.graph
        if not cache or not all(map(is_graph_input, cache[:2])):
            return False
        readers = [[node for node in x.consumers if node.op != "shape" and node is not graph.sink] for x in cache]
        # A floor would raise the scores of the spare rows.
        return all(len(nodes) == 1 for nodes in readers) and "floor" not in self._attrs["steps"]

    def _emit_sink(self) -> Port | None:
        """Return the sink logit of each head."""
        b, step = self._b, next((step for step in self._steps if step.name == "sink"), None)
        if not step or not step.mask:
            return None
        source = trace_producers(step.mask, lambda node: node.op == "expand")[-1]
        words = step.layout.split()[step.mask.rank - source.rank :]
        varying = [word for word, size in zip(words, source.shape, strict=True) if size != 1]
        require(varying == self.operands.resolve("hg").replace("1", "").split(), "the sinks are not one per head")
        if source is not step.mask:
            b.derive_input(step.mask, [source])
        return b.cast(b.op("Reshape", source, [-1]), self._dtype)

    def emit(self) -> Port:
        b, operands, mask = self._b, self.operands, self.mask
        self._bias_terms = mask.emit_bias_terms(covers_buffer=True, rank=4 if operands.group == 1 else 5)
        is_faster = any_of(b, mask.is_buffer, mask.has_many_scores(_MIN_KERNEL_SCORES))
        require(is_faster is not False, "GroupQueryAttention is slower for so few scores")
        if isinstance(is_faster, Port):
            b.declare_heuristic(is_faster := b.op("Identity", is_faster))
        is_plain, is_biased, emit_plain, emit_biased = self._prepare_kernels(is_faster)

        scanned_count = mask.emit_length_before_several()

        def emit_kernel() -> list[Port]:
            y, *present = select_branch(b, is_biased is False or is_plain, emit_plain, emit_biased)
            energy = emit_sum_of_squares(b, [*operands.unrotated, *self._list_cache_witnesses(y, scanned_count)])
            is_exact = is_below(b, energy, _MAX_OPERAND_ENERGY, self._are_scores_bounded())
            return [is_exact if isinstance(is_exact, Port) else b.constant(is_exact), y, *present]

        def skip_kernel() -> list[Port]:
            present = self._emit_present() if operands.cache else ()
            return [b.constant(False), b.constant([[[0]]], self._dtype), *present]

        is_exact, y, *present = select_branch(b, any_of(b, is_plain, is_biased), emit_kernel, skip_kernel)
        result = b.emit_fallback(is_exact, lambda: y, lambda: self._attend(present or self._emit_present()))
        self._declare(present, is_faster)
        return self._convert_output(result)

    def _list_cache_witnesses(self, y: Port, scanned_count: Port | None) -> list[Port]:
        """The kernel can hide a non-finite key, except from a single query. So decoding needs no scan of the cache."""
        cache = self.operands.cache
        if not cache:
            return []
        return [y, self._b.slice(cache.past_key, 2, 0, scanned_count)] if scanned_count else [y]

    def _convert_output(self, y: Port) -> Port:
        y = self.operands.converter.convert(y, self.operands.resolve("b t hge"), self._attrs["output_layouts"][0])
        return self._b.cast(y, self._b.site.outputs[0].dtype)

    def _are_scores_bounded(self) -> Condition:
        """The kernel gives later keys no weight, and so does a finite fill while the new scores stay small."""
        if self._is_absorbing or (self.mask.query_count == 1 and not self._terms.is_padded and not self._terms.window):
            return True
        b, limit, (q, k) = self._b, compute_score_limit(self._terms.fill), map(self.operands.emit_unpacked, (0, 1))
        if 0 < self._attrs["softcap"] < limit:
            return True
        return b.op(
            "Less", primitives.emit_score_bound(b, q, k, self.operands.head_size, self._attrs["scale"]), limit**2
        )

    def _prepare_kernels(self, is_faster: Condition = True) -> tuple[Condition, Condition, Branch, Branch]:
        """Emit what the layers share. Return when each kernel applies, and the functions that emit them."""
        b, mask, terms, operands = self._b, self.mask, self._terms, self.operands
        fits = all_of(b, is_faster, mask.fits_kernel())
        if operands.tables:
            fits = all_of(b, fits, is_below(b, emit_sum_of_squares(b, operands.tables), _MAX_TABLE_ENERGY))
        has_lengths = bool(terms.padding and terms.padding.assumption == "right-padded" and not terms.window)
        # A window would hide the NaN of a cached key outside it.
        is_plain = all_of(
            b,
            fits,
            any_of(b, has_lengths and mask.is_prompt, mask.is_unpadded()),
            mask.is_prompt if terms.window else True,
            self._are_tables_shared(),
        )
        rotary_inputs = self._emit_rotary_inputs()
        lengths = mask.emit_lengths()
        plain_lengths = mask.emit_lengths(counts_padding=False) if has_lengths else lengths

        def emit_plain() -> list[Port]:
            qkv = [*operands.unrotated, None, None][:3]
            return self._emit_kernel(qkv, plain_lengths, rotary_inputs, None, local_window_size=terms.window)

        has_own_tables = bool(operands.tables) and mask.batch_size != 1
        is_length_enough = has_lengths and not operands.cache and not has_own_tables
        if not ((terms.is_padded and not is_length_enough) or (terms.window and operands.cache)):
            return is_plain, False, emit_plain, emit_plain
        is_needed = all_of(b, fits, negate_condition(b, is_plain))
        is_biased, bias, is_live = self._emit_shared_bias(is_needed)

        def emit_biased() -> list[Port]:
            qkv = list(map(operands.emit_unpacked, range(3)))
            y, *present = self._emit_kernel(qkv, lengths, (None, None, None), bias)
            return [self._fill_masked_rows(y, is_live, qkv[2]), *present]

        return is_plain, is_biased, emit_plain, emit_biased

    def _are_tables_shared(self) -> Condition:
        """On a prompt, the kernel rotates every sample by the first one's tables."""
        b, mask = self._b, self.mask
        if not self.operands.tables or mask.batch_size == 1:
            return True
        differences = [b.op("Sub", table, b.slice(table, 0, 0, 1)) for table in self.operands.tables]
        are_equal = is_all_false(b, b.op("Or", *(b.cast(difference, "bool") for difference in differences)))
        return any_of(b, negate_condition(b, mask.is_prompt), are_equal)

    def _emit_rotary_inputs(self) -> Sequence[Port | None]:
        """Return cos_cache, sin_cache and position_ids. The caches need a row for each key, though none is read."""
        b, operands = self._b, self.operands
        if not operands.rotations:
            return None, None, None
        positions, *tables = emit_table_lookup(b, *operands.tables)
        spare_rows = b.op("Expand", b.constant(0, self._dtype), b.sizes([self.mask.key_count, b.size(tables[0], 1)]))
        return *(b.op("Concat", table, spare_rows, axis=0) for table in tables), positions

    def _emit_shared_bias(self, is_needed: Condition) -> tuple[Condition, Port, Port]:
        """Return whether the biased kernel is exact, its bias, and which queries see any key."""
        b, mask, fill = self._b, self.mask, self._terms.fill
        is_added = not self._mask_step or self._mask_step.name == "add"
        kernel_fill = fill if self._dtype == "float16" else max(fill, _LOWEST_KERNEL_FILL)

        def emit_bias() -> list[Port]:
            visible = mask.emit_bias_terms(covers_buffer=False, rank=4).emit_visibility(b)
            is_live = b.cast(b.squeeze(b.reduce("ReduceMax", b.cast(visible, "float32"), [3]), [1]), "bool")
            is_exact: Condition = is_all_false(b, b.op("Not", is_live))
            if self._is_absorbing:
                is_exact = any_of(b, is_exact, mask.is_prompt)
            else:
                # The scores of cached keys are unbounded, so none may be compared with a masked new key.
                is_step = is_added and compare_sizes(b, "Equal", mask.query_count, 1)
                is_exact = all_of(b, is_exact, any_of(b, mask.is_prompt, is_step))
            bias = b.op("Where", visible, 0.0, kernel_fill)
            return [b.op("Reshape", is_exact, [1]), b.cast(bias, self._dtype), is_live]

        def emit_placeholders() -> list[Port]:
            return [b.constant([False]), b.constant([[[[0]]]], self._dtype), b.constant([[[False]]])]

        if isinstance(is_needed, bool):
            is_exact, bias, is_live = emit_bias()
        else:
            key = self._terms, self._dtype, is_added
            is_exact, bias, is_live = b.emit_if(b.op("Not", is_needed), emit_placeholders, emit_bias, key)
        return is_exact, bias, is_live

    def _emit_kernel(
        self,
        qkv: Sequence[Port | None],
        lengths: Sequence[Port],
        rotary_inputs: Sequence[Port | None],
        bias: Port | None,
        **attrs: int | None,
    ) -> list[Port]:
        operands = self.operands
        past = operands.cache[:2] if operands.cache else (None, None)
        if rotary_inputs[0]:
            attrs |= {"do_rotary": 1, "rotary_interleaved": int(operands.rotations[0].arguments["interleaved"])}
        y = self._b.op(
            "GroupQueryAttention",
            *(*qkv, *past, *lengths, *rotary_inputs, bias, self._sink),
            domain="com.microsoft",
            outputs=3,
            num_heads=operands.kv_heads * operands.group,
            kv_num_heads=operands.kv_heads,
            scale=self._attrs["scale"],
            softcap=self._attrs["softcap"] or None,
            **attrs,
        )
        return y.node.outputs[: 3 if operands.cache else 1]

    def _fill_masked_rows(self, y: Port, is_live: Port, v: Port) -> Port:
        """A query of a prompt that sees no key averages all values, later ones included, unless its fill is -inf."""
        b, operands, names = self._b, self.operands, [step.name for step in self._steps]
        if not self._is_absorbing or not self._terms.is_padded:
            return y
        if self._sink or (self._terms.fill == -math.inf and "floor" not in names):
            return b.op("Where", is_live, y, b.constant(0 if self._sink or "zero_nan" in names else np.nan, y.dtype))
        means = b.op("Reshape", b.reduce("ReduceMean", v, [1]), [0, 1, operands.kv_heads, operands.head_size])
        repeated = b.op("Tile", means, [1, 1, 1, operands.group])
        return b.op("Where", is_live, y, b.op("Reshape", repeated, [0, 1, -1]))

    def _split_heads(self, x: Port) -> Port:
        operands = self.operands
        heads = self._b.op("Reshape", x, [0, 0, operands.kv_heads, operands.head_size])
        return self._b.transpose(heads, [0, 2, 1, 3])

    def _emit_present(self) -> Sequence[Port]:
        """Return the keys and the values of all tokens. A buffer keeps its length."""
        b, mask, operands, cache = self._b, self.mask, self.operands, self.operands.cache
        new = [self._split_heads(self.operands.emit_unpacked(index)) for index in (1, 2)]
        if not cache:
            return new

        def append(pasts: Iterable[Port], *spare_rows: Port) -> list[Port]:
            return [b.op("Concat", *parts, *spare_rows, axis=2) for parts in zip(pasts, new, strict=True)]

        def write_buffer() -> list[Port]:
            sizes = [mask.batch_size, operands.kv_heads, mask.spare_row_count or 0, operands.head_size]
            zeros = b.op("Expand", b.constant(0, self._dtype), b.sizes(sizes))
            return append((b.slice(past, 2, 0, mask.past_length) for past in cache[:2]), zeros)

        return select_branch(b, mask.is_buffer, write_buffer, lambda: append(cache[:2]))

    def _attend(self, present: Sequence[Port]) -> Port:
        """Emit the layer as primitive ops, which are exact for every input."""
        b, operands, terms = self._b, self.operands, self._bias_terms
        # Without groups, the tensors keep rank 4, for which onnxruntime has faster transposes.
        rank = terms.ends.rank
        heads = [operands.kv_heads, operands.group][: rank - 3]
        q = primitives.scale_queries(b, operands.emit_unpacked(0), self._attrs["scale"], self._attrs["softcap"])
        q = b.op("Reshape", q, [0, 0, *heads, operands.head_size])
        q = b.transpose(q, [0, *range(2, rank - 1), 1, rank - 1])
        k, v = (b.unsqueeze(x, range(2, rank - 2)) for x in present)
        steps = []
        for step in self._steps:
            if step is self._mask_step:
                visible = terms.emit_visibility(b)
                bias = b.op("Where", visible, 0.0, terms.fills) if step.name == "add" else None
                step = Step("add", 1.0, bias) if bias else Step("keep", step.value, visible, fills=terms.fills)
            elif step.name == "sink":
                step = replace(step, mask=b.op("Reshape", self._sink, [*heads, 1, 1]))
            steps.append(step)
        y = primitives.emit_primitive_attention(b, q, k, v, steps, self._attrs["softcap"])
        y = b.transpose(y, [0, rank - 2, *range(1, rank - 2), rank - 1])
        y = b.op("Reshape", y, [0, 0, math.prod(heads) * operands.head_size])
        return b.cast(y, self._dtype)

    def _declare(self, present: Sequence[Port], is_faster: Condition = True) -> None:
        """Hand the cache's consumers to the new nodes, and name the test inputs that reach each branch."""
        b, operands, mask, padding = self._b, self.operands, self.mask, self._terms.padding
        batch_size, query_count = map(resolve_dim, operands.unrotated[0].shape[:2])
        operands.declare_sources({batch_size: mask.batch_size, query_count: mask.query_count})
        prompt: dict[Size, int] = {}
        if cache := operands.cache:
            prompt = {cache.past_key.shape[2]: 0}
            for x, replacement in zip(cache[2:], present, strict=True):
                b.replace_tensor(x, replacement)
            for x, length in zip(cache, [mask.past_length] * 2 + [mask.key_count] * 2, strict=True):
                shape = [mask.batch_size, operands.kv_heads, length, operands.head_size]
                if x in cache[2:]:
                    replace_shape_readers(b, x, shape)
                elif mask.spare_row_count:
                    replace_shape_readers(b, x, shape, required_axis=2)

        def pad(key: int | None) -> dict[Port, Callable[[Array], Array]]:
            key = key if self._terms.is_padded else None
            constraints: dict[Port, Callable[[Array], Array]] = (
                {} if isinstance(is_faster, bool) else {is_faster: np.ones_like}
            )
            return constraints | ({padding.source: partial(create_padding, padding, key)} if padding else {})

        is_right_padded = padding and padding.assumption
        shared_tables = dict.fromkeys(operands.tables, lambda table: np.broadcast_to(table[:1], table.shape).copy())
        b.add_test_variant(prompt, {**pad(None), **shared_tables})
        if self._terms.is_padded:
            b.add_test_variant(prompt, pad(0 if self._is_absorbing and not is_right_padded else -1))
        if cache:
            b.add_test_variant({batch_size: 1}, pad(None))
            b.add_test_variant({query_count: 1}, pad(-1 if is_right_padded else 0))


def _reduce_steps(
    b: OnnxBuilder, inputs: Sequence[Port], attrs: AttentionAttributes
) -> tuple[list[Step], Step | None, MaskTerms]:
    """Return the steps without the masks that keep every score, the one causal mask among them, and its terms."""
    sizes = get_score_sizes(inputs, attrs)
    steps: list[Step] = []
    mask_step, mask_terms = None, MaskTerms(None, None, None, -math.inf, is_causal="t" not in sizes)
    for step in create_steps(inputs, attrs):
        if step.mask and step.name != "sink":
            terms = analyze_mask(b, step, sizes)
            if not terms or any(each.name == "softmax" for each in steps):
                raise Refusal("a mask does not reduce to causal, window and padding terms")
            declare_mask_terms(b, step.mask, terms)
            if not terms.is_causal or mask_step:
                require(terms.keeps_all, "the masks are not one causal mask")
                continue
            mask_step, mask_terms = step, terms
        require(step.name != "floor" or step.value <= ABSORBING_FILL, f"the scores are clamped to {step.value:g}")
        steps.append(step)
    require(mask_terms.is_causal and (mask_terms.lower is None or mask_terms.window), "the mask is not causal")
    static_count = math.prod(size for size in sizes.values() if isinstance(size, int))
    key_count = math.prod(size for size in inputs[1].shape if isinstance(size, int))
    require(max(static_count, key_count) <= _MAX_STATIC_ELEMENTS, "its static sizes are too large to verify")
    return steps, mask_step, mask_terms
