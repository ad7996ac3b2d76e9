"""Causal self-attention as GroupQueryAttention, in the forms that the CUDA provider runs as flash attention.

The branches depend on sizes and on the mask. They test a layer's values only where analysis finds a hazard.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

from scopefuse import Array, Port, is_data_movement, resolve_dim, trace_producers
from scopefuse_nn.attention.causal_mask import create_padding
from scopefuse_nn.attention.decoder_lowering import Branch, DecoderLowering
from scopefuse_nn.conditions import (
    Condition,
    all_of,
    compare_sizes,
    emit_sum_of_squares,
    is_below,
    negate_condition,
    select_branch,
)
from scopefuse_runtimes.cuda.hazards import (
    are_dense_projections,
    are_scores_bounded,
    constrain_to_bounded,
    constrain_to_dense,
    constrain_to_finite,
    emit_nan_term,
)

_NO_ROTATION = None, None, None
_MAX_ENERGY = 1e14


class CudaDecoderLowering(DecoderLowering):
    def _can_absorb_rotation(self) -> bool:
        return are_scores_bounded(self.operands.qkv, self._terms.fill)

    def emit(self) -> Port:
        b, mask = self._b, self.mask
        # Verification has no empty inputs, so it takes this as a free choice in order to reach the primitive ops.
        is_nonempty = all_of(b, *(compare_sizes(b, "Greater", n, 0) for n in (mask.batch_size, mask.query_count)))
        if isinstance(is_nonempty, Port):
            b.declare_heuristic(is_nonempty := b.op("Identity", is_nonempty))
        y, *present = self._select(self._list_kernels(all_of(b, is_nonempty, mask.fits_kernel())))
        self._declare(present, is_nonempty)
        self._add_test_variants(is_nonempty)
        return self._convert_output(y)

    def _add_test_variants(self, is_nonempty: Condition) -> None:
        """A single sample reaches the kernel with RoPE, and a sample without keys the guard of the primitive ops."""
        b, padding = self._b, self._terms.padding

        def constrain(*, is_kept: bool) -> dict[Port, Callable[[Array], Array]]:
            constraints: dict[Port, Callable[[Array], Array]] = {}
            if isinstance(is_nonempty, Port):
                constraints[is_nonempty] = partial(np.full_like, fill_value=is_kept)
            if padding:
                polarity = replace(padding, is_kept_if=padding.is_kept_if == is_kept)
                constraints[padding.source] = partial(create_padding, polarity, None)
            return constraints

        batch_size, query_count = map(resolve_dim, self.operands.unrotated[0].shape[:2])
        b.add_test_variant({batch_size: 1}, constrain(is_kept=True))
        if cache := self.operands.cache:
            sizes = {cache.past_key.shape[2]: 0} if self._terms.window else {query_count: 1}
            b.add_test_variant({batch_size: 1, **sizes}, constrain(is_kept=True))
        if self._terms.is_padded:
            b.add_test_variant({}, constrain(is_kept=False))

    def _select(self, kernels: Sequence[tuple[Condition, Branch]]) -> Sequence[Port]:
        if kernels:
            return select_branch(self._b, *kernels[0], partial(self._select, kernels[1:]))
        present, self._bias_terms = self._emit_present(), self.mask.emit_bias_terms(covers_buffer=True)
        return [self._attend(present), *(present if self.operands.cache else ())]

    def _list_kernels(self, fits: Condition) -> list[tuple[Condition, Branch]]:
        """Return each form with the condition under which it is exact, the fastest first."""
        b, mask, operands, window = self._b, self.mask, self.operands, self._terms.window
        is_dense = are_dense_projections(b, operands.qkv, operands.tables)
        # seqlens_k cannot stand for right padding, because cuDNN does not compute the padded queries.
        lengths, is_safe = mask.emit_lengths(), self._can_skip_new_keys(is_dense=is_dense)

        def emit_unpacked() -> list[Port]:
            return [operands.emit_unpacked(index) for index in range(3)]

        def emit_unbiased(*, rotates: bool, skips_keys: bool) -> list[Port]:
            qkv = emit_unpacked() if operands.rotations and not rotates else operands.unrotated
            tables = self._emit_tables() if rotates else _NO_ROTATION
            y, *present = self._emit_kernel([*qkv, None, None][:3], lengths, tables, None, local_window_size=window)
            y = self._zero_nan_scores(y, present)
            return [self._add_nan_term(y) if skips_keys else y, *present]

        # A window would hide the NaN of a cached key outside it.
        is_plain = all_of(b, fits, mask.is_unpadded(), mask.is_prompt if window else True)
        forms = [(is_plain, False)]
        if operands.rotations:
            forms = [(all_of(b, compare_sizes(b, "Equal", mask.batch_size, 1), is_plain), True), *forms]
        kernels: list[tuple[Condition, Branch]] = [
            (all_of(b, condition, is_safe), partial(emit_unbiased, rotates=rotates, skips_keys=is_dense))
            for condition, rotates in forms
        ]
        if is_dense and operands.cache and not window:
            is_step = all_of(b, compare_sizes(b, "Equal", mask.query_count, 1), kernels[0][0])
            kernels.insert(0, (is_step, partial(emit_unbiased, rotates=forms[0][1], skips_keys=False)))
        if self._sink or not (self._terms.is_padded or (window and operands.cache)):
            return kernels
        # A bias would keep the NaN of a cached key that a select discards.
        is_added = not self._mask_step or self._mask_step.name == "add"
        # Unlike is_safe, this is the same for all layers, which can then share the bias.
        needs_bias = all_of(b, fits, negate_condition(b, is_plain), is_added or mask.is_prompt)
        is_biased, bias, is_live = self._emit_shared_bias(needs_bias)

        def emit_biased() -> list[Port]:
            qkv = emit_unpacked()
            y, *present = self._emit_kernel(qkv, lengths, _NO_ROTATION, bias)
            y = self._fill_masked_rows(self._zero_nan_scores(y, present), is_live, qkv[2])
            return [self._add_nan_term(y) if is_dense else y, *present]

        return [*kernels, (all_of(b, is_biased, is_safe), emit_biased)]

    def _can_skip_new_keys(self, *, is_dense: bool) -> Condition:
        """Return whether a masked new key has no weight, and no NaN other than that of `_add_nan_term`."""
        b, operands = self._b, self.operands
        constrain_to_bounded(b, operands.cache[:2] if operands.cache else ())
        is_bounded: Condition = are_scores_bounded(operands.qkv, self._terms.fill)
        # The layer's own inputs lie behind the nodes that have converted their layout.
        *others, values = (trace_producers(x, is_data_movement) for x in (*operands.tables, *operands.unrotated))
        if is_bounded:
            constrain_to_bounded(b, chain(*others, values))
        else:
            is_bounded = self._are_scores_bounded()
        if not is_dense:
            energy = emit_sum_of_squares(b, [*operands.unrotated, *operands.tables])
            return is_below(b, energy, _MAX_ENERGY, is_bounded)
        constrain_to_finite(b, chain(*others))
        for port in values:
            constrain_to_dense(b, port)
        return is_bounded

    def _add_nan_term(self, y: Port) -> Port:
        return self._b.op("Add", y, emit_nan_term(self._b, self.operands.emit_unpacked(2)))

    def _zero_nan_scores(self, y: Port, present: Sequence[Port]) -> Port:
        """Where a cached key makes a row of probabilities NaN and the original zeroes it, return `0 @ values`."""
        b, operands = self._b, self.operands
        if not present or all(step.name != "zero_nan" for step in self._steps):
            return y
        row_count = b.op("Add", b.sizes([self.mask.key_count]), self.mask.spare_row_count or [0])
        zeros = b.op("Expand", b.constant(0, self._dtype), b.sizes([operands.group, row_count]))
        products = b.op("Reshape", b.op("MatMul", zeros, present[1]), [0, 1, -1])
        return b.op("Where", b.op("IsNaN", y), products, y)

    def _emit_tables(self) -> Sequence[Port | None]:
        """Return one sample's tables, with each row at its token's index: flash decoding ignores position_ids."""
        b, past_length = self._b, self.mask.past_length
        tables = [b.op("Flatten", table, axis=2) for table in self.operands.tables]
        if past_length != 0:
            past_rows = b.op("Expand", b.constant(0, self._dtype), b.sizes([past_length, b.size(tables[0], 1)]))
            tables = [b.op("Concat", past_rows, table, axis=0) for table in tables]
        return *tables, None
