"""An attention kernel's operands, bias and guards. A guard goes wherever a kernel differs from the primitive ops."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial, reduce
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from scopefuse import Array, OnnxBuilder, Port, require
from scopefuse_nn.attention import masking
from scopefuse_nn.attention.cost_model import require_no_slower
from scopefuse_nn.attention.definition import (
    DEPTH,
    KEYS,
    LOWEST,
    QUERIES,
    SPLIT_LAYOUTS,
    WIDTH,
    AttentionAttributes,
)
from scopefuse_nn.attention.hazards import Hazard, find_hazard, find_projection_input, is_shared
from scopefuse_nn.attention.intervals import Interval, infer_interval
from scopefuse_nn.attention.layouts import drop_letters, filter_letters, get_letters, split_axes
from scopefuse_nn.attention.masking import SELECTS, Step
from scopefuse_nn.attention.operands import AttentionOperands, Operand, get_score_sizes
from scopefuse_nn.attention.primitives import get_compute_dtype
from scopefuse_nn.attention.runtime_checks import (
    RuntimeChecks,
    check_operands,
    emit_checked,
    emit_primitive_layer,
    select_faster_form,
)
from scopefuse_nn.attention.selects import convert_to_selects
from scopefuse_nn.conditions import Condition, all_of
from scopefuse_nn.size_analysis import may_broadcast, read_size

if TYPE_CHECKING:
    from scopefuse_nn.attention.mask_analysis import MaskTerms

type Kernel = Callable[[Port, Port, Port, Port | None, float], Port]
"""Emits the node for queries, keys, values, a bias and a scale."""

_REPLACEMENT_FILL = -1e38


class KernelBias(NamedTuple):
    bias: Port | None = None
    checked: Port | None = None
    """The bias before its masked rows are corrected, if it can have NaN or +inf."""
    row_factor: Port | None = None
    nan_rows: Port | None = None
    """NaN in the rows of the output in which `checked` has such a value, and otherwise zero."""


class AttentionLowering:
    """Analyzes one fused op. `emit` then writes the kernel with its bias and guards."""

    def __init__(self, b: OnnxBuilder, inputs: Sequence[Port], attrs: AttentionAttributes) -> None:
        check_attributes(b, attrs)
        require("sink" not in attrs["steps"], "only GroupQueryAttention has sinks, and only under a causal mask")
        self._b, self._inputs, self._attrs = b, inputs, attrs
        self._shares_masks = all(map(is_shared, inputs[3:]))
        self.operands = operands = AttentionOperands(b, inputs, attrs)
        checks_output = operands.may_have_few_queries or operands.is_cheap_to_recompute
        self.checks = RuntimeChecks(operands.unbroadcast_axes, checks_output=checks_output)
        self._written_steps, self._mask_terms = _drop_trivial_masks(b, inputs, attrs)
        steps = convert_to_selects(b, self._written_steps)
        steps = [replace(step, mask=step.mask and operands.expand_mask(step.mask, step.layout)) for step in steps]
        steps, self._output_scale = _split_output_scale(self._absorb_temperature(steps))
        self._steps, is_remasked = masking.split_steps(b, steps)
        self._zeroes_masked_rows = is_remasked or "zero_nan" in attrs["steps"]
        self.checks.rejects_nan = "zero_nan" in attrs["steps"] and self._may_have_nan_scores()
        self._nan_guarded_indices: set[int] = set()
        if selects := [step for step in self._steps if step.name in SELECTS]:
            self._lower_selects(selects, is_remasked=is_remasked)
        self.dtype = self._choose_dtype()
        """That of the kernel."""
        self.uses_cpu_costs = b.has_runtime
        """Whether to use primitive ops where onnxruntime runs them faster on the CPU."""

    def _choose_dtype(self) -> str:
        """A bias keeps its meaning in half precision only if it is known to hold nothing but zeros and one fill."""
        dtypes = {operand.port.dtype for operand in self.operands.qkv}
        is_plain_bias = [step.name for step in self._steps] == ["add"] and all(self._mask_terms)
        is_half = dtypes in ({"float16"}, {"bfloat16"}) and (is_plain_bias or not self._steps)
        return str(dtypes.pop()) if is_half else get_compute_dtype(self._b)

    def _constrain_inputs(self) -> None:
        """Declare what the analyses have found: bounded biases, and scores that are finite and above the fills."""
        b, checks = self._b, self.checks
        has_select = any(step.name in ("floor", *SELECTS) for step in self._steps) and not checks.score_limit
        sources = [operand.port for operand in self.operands.sources]
        for index, x in (*enumerate(self._inputs[:2]), *enumerate(sources[:2])):
            if has_select or ("zero_nan" in self._attrs["steps"] and not checks.rejects_nan):
                b.constrain_input(x, lambda array: np.where(np.isinf(array), np.nan, array.clip(-1e5, 1e5)))
                if index not in self._nan_guarded_indices and not checks.rejects_nan:
                    b.constrain_input(x, np.nan_to_num)
        for step in self._written_steps:
            if step.name == "add" and step.mask:
                b.constrain_input(step.mask, infer_interval(b, step.mask).clip)

    def _absorb_temperature(self, steps: list[Step]) -> list[Step]:
        """A factor or divisor that is the same for all keys is applied to the queries instead."""
        step, operands, layout = steps[0], self.operands, SPLIT_LAYOUTS[0]
        is_temperature = step.name in ("mul", "div") and not filter_letters(KEYS, step.layout)
        if not is_temperature or not step.mask or self._attrs["softcap"]:
            return steps
        self._b.constrain_input(self._inputs[3], Interval(0.5, 2).clip)
        q = operands.convert(operands.qkv[0], layout)
        factor = operands.convert(Operand(step.mask, step.layout), layout, broadcasts=True)
        scaled = self._b.op(step.name.title(), *(self._b.cast(x, "float32") for x in (q, factor)))
        operands.qkv[0] = Operand(scaled, operands.resolve(layout))
        return steps[1:]

    def _find_hazard(self, index: int) -> Hazard | None:
        return find_hazard(self._b, self._inputs[index], self._inputs[2])

    def _may_have_nan_bias(self) -> bool:
        return masking.infer_bias_interval(self._b, self._steps).high > -LOWEST

    def _may_have_nan_scores(self) -> bool:
        """Whether NaN can reach the probabilities otherwise than through a fully masked row, and not the values."""
        sources = set(map(find_projection_input, self._inputs[:3]))
        is_self_attention = len(sources) == 1 and None not in sources
        return not is_self_attention or self._may_have_nan_bias() or any(map(self._find_hazard, (0, 1)))

    def _lower_selects(self, selects: list[Step], *, is_remasked: bool) -> None:
        """A select replaces a score, and a bias only adds to it. Make the sum equal to the replacement."""
        b, operands, fill = self._b, self.operands, max(step.value for step in selects)
        is_key_mask = all(set(get_letters(step.layout)) <= set(operands.qkv[1].layout) for step in selects)
        can_zero_keys = is_key_mask and not operands.is_decoding
        is_separate = masking.is_fill_separate(b, self._steps)
        zeroes_keys = can_zero_keys and not is_remasked and fill > masking.ABSORBING_FILL
        if not zeroes_keys and (is_separate or fill > masking.ABSORBING_FILL):
            require(is_separate, f"masked scores become {fill:g}, which can leave them some weight")
            limit = masking.compute_score_limit(fill)
            if fill > masking.ABSORBING_FILL and not 0 < self._attrs["softcap"] < limit:
                self.checks.score_limit = limit
            fill = -math.inf if is_remasked or fill == -math.inf else _REPLACEMENT_FILL
            self._steps = [replace(step, value=fill) if step in selects else step for step in self._steps]
        # A product with zero keeps a NaN score, as the bias does. Only a real select discards it.
        written_selects = [name for name in self._attrs["steps"] if name in SELECTS]
        key_hazard = self._find_hazard(1) if written_selects else None
        can_discard = can_zero_keys and "mul" not in self._attrs["steps"]
        require(can_discard or key_hazard is not Hazard.SINGULARITY, "masked keys can be NaN, which a bias would keep")
        if zeroes_keys or (key_hazard and can_discard):
            self._zero_operand(1, selects, discards_nan=bool(key_hazard and can_discard))
        elif written_selects and find_projection_input(self._inputs[1]) is None:
            self.checks.rejects_nan = True
        if written_selects and self._find_hazard(0) is Hazard.SINGULARITY:
            require("mul" not in self._attrs["steps"], "masked queries can be NaN, which a bias would keep")
            self._zero_operand(0, selects, discards_nan=True)

    def _zero_operand(self, index: int, selects: list[Step], *, discards_nan: bool) -> None:
        """Zero the queries (index 0) or keys (index 1) all of whose scores are masked."""
        b, operands = self._b, self.operands
        x, layout = operands.qkv[index]
        mask_layout = operands.resolve("b hg t s" if index == 0 else "b h s")
        factors = [masking.emit_select(b, step, 1.0, 0.0) for step in self._convert_masks(selects, mask_layout)]
        factor, mask_layout = reduce(partial(b.op, "Mul"), factors), _get_mask_layout(selects, mask_layout)
        if index == 0:
            factor, mask_layout = b.reduce("ReduceMax", factor, [3]), drop_letters(mask_layout, KEYS)
        factor = operands.converter.convert(factor, mask_layout, layout, broadcasts=True)
        x = b.cast(x, "float32")
        zeroed = b.op("Where", b.cast(factor, "bool"), x, 0.0) if discards_nan else b.op("Mul", x, factor)
        operands.qkv[index] = Operand(zeroed, layout)
        if discards_nan:
            self._nan_guarded_indices.add(index)

    def _convert_masks(self, steps: Sequence[Step], layout: str) -> list[Step]:
        convert = partial(self.operands.converter.convert, target=layout, broadcasts=True)
        return [replace(step, mask=step.mask and convert(step.mask, step.layout)) for step in steps]

    def emit(
        self,
        kernel: Kernel,
        layouts: Sequence[str],
        bias_layout: str,
        *,
        is_standard: bool = False,
        hides_nan: bool = False,
    ) -> Port:
        """`hides_nan` means that some runtime's kernel returns zero in place of NaN if it has a bias or a soft cap."""
        b, operands, checks = self._b, self.operands, self.checks
        bias_layout, output_layout = operands.resolve(bias_layout), operands.resolve(layouts[3])
        has_nan_term = hides_nan and bool(self._steps or self._attrs["softcap"]) and self._prepare_nan_term()
        # An attribute has the precision of float32.
        scales_queries = (operands.is_decoding and b.has_runtime) or self.dtype == "float64"
        scale = self._scale_queries() if scales_queries else self._attrs["scale"]
        self._constrain_inputs()
        emit_primitives = partial(emit_primitive_layer, b, operands, self._written_steps, self._attrs)

        @cache
        def emit_bias() -> KernelBias:
            return self._emit_bias(bias_layout, output_layout, is_standard=is_standard, has_nan_term=has_nan_term)

        def emit_guarded_kernel(precondition: Condition = True) -> Port:
            q, k, v = operands.convert_qkv(layouts, self.dtype)
            bias, checked_bias, row_factor, nan_rows = emit_bias()
            expanded_bias = bias and self._expand_bias(bias, bias_layout, q, k)

            def emit_epilogue(y: Port) -> Port:
                factor, term = row_factor, self._emit_nan_term(q, v, nan_rows) if has_nan_term else None
                if term and factor and not self._zeroes_masked_rows:
                    # The factor is 1 or NaN, so one pass over the output applies both.
                    factor, term = None, b.op("Mul", term, factor)
                y = b.op("Mul", y, factor) if factor else y
                y = b.op("Add", y, term) if term else y
                y = b.op("Mul", y, b.constant(self._output_scale, self.dtype)) if self._output_scale != 1 else y
                y = operands.converter.convert(y, output_layout, operands.output_layout)
                return b.cast(y, b.site.outputs[0].dtype)

            are_valid = all_of(b, precondition, check_operands(b, checks, (q, k, v), checked_bias, operands, scale))
            emit_kernel = partial(kernel, q, k, v, expanded_bias, scale)
            return emit_checked(b, checks, are_valid, emit_kernel, emit_epilogue, emit_primitives)

        if self.uses_cpu_costs and operands.saves_no_transpose():
            require_no_slower(b, y := emit_guarded_kernel())
            return y
        # Grouped heads save more than the checks cost, since the original repeats the keys and the values.
        if not (checks.needs_branch and operands.is_decoding and self.uses_cpu_costs) or operands.is_grouped:
            return emit_guarded_kernel()
        if any(filter_letters(QUERIES, step.layout) for step in self._steps):
            # Outside the branches, the layers share the passes over a large mask.
            emit_bias()
        return select_faster_form(b, operands, emit_primitives, emit_guarded_kernel)

    def _emit_bias(self, layout: str, output_layout: str, *, is_standard: bool, has_nan_term: bool) -> KernelBias:
        b, row_layout = self._b, _get_mask_layout(self._steps, drop_letters(layout, KEYS))

        def convert_rows(rows: Port) -> Port:
            converted = self.operands.converter.convert(rows, row_layout, output_layout, broadcasts=True)
            return b.cast(converted, self.dtype)

        if not (original := masking.emit_bias(b, self._convert_masks(self._steps, layout))):
            return KernelBias()
        checked = original if self._may_have_nan_bias() else None
        bias, row_factor = self._correct_masked_rows(original, is_standard=is_standard)
        nan_rows = convert_rows(masking.emit_nan_rows(b, checked)) if has_nan_term and checked else None
        return KernelBias(b.cast(bias, self.dtype), checked, row_factor and convert_rows(row_factor), nan_rows)

    def _scale_queries(self) -> float:
        """Return the scale that is left, 1. onnxruntime uses its matrix-vector kernel only for an unscaled product."""
        b, (q, layout), scale = self._b, self.operands.qkv[0], self._attrs["scale"]
        if scale != 1:
            scaled = b.op("Mul", b.cast(q, self.dtype), b.constant(scale, self.dtype))
            self.operands.qkv[0] = Operand(scaled, layout)
        return 1.0

    def _prepare_nan_term(self) -> bool:
        """Return whether a term can restore the NaN that a kernel hides. Otherwise a check has to find it.

        If keys and values are projections of one tensor, a non-finite token makes every output of its sample NaN.
        """
        b, (q_source, k_source, v_source) = self._b, map(find_projection_input, self._inputs[:3])
        discards_nan = any(name in ("zero_nan", *SELECTS) for name in self._attrs["steps"])
        is_dense = q_source and k_source and k_source is v_source and (q_source is k_source or not discards_nan)
        has_other_nan = self.checks.rejects_nan or (discards_nan and self._may_have_nan_bias())
        if not is_dense or has_other_nan or Hazard.SINGULARITY in map(self._find_hazard, (0, 1)):
            self.checks.rejects_zero = True
            return False
        sources, first_finite = [x for x, _ in self.operands.sources], int(q_source is not k_source)
        for operand in (*self._inputs[:3], *sources):
            b.constrain_input(operand, _spread_nan)
        for operand in (*self._inputs[first_finite:2], *sources[first_finite:2]):
            b.constrain_input(operand, np.nan_to_num)
        return True

    def _emit_nan_term(self, q: Port, v: Port, nan_rows: Port | None) -> Port:
        """Return a term that is NaN where the output is, and otherwise zero."""
        b = self._b

        def emit_zeros(x: Port) -> Port:
            return b.op("Mul", b.slice(x, -1, 0, 1), b.constant(0, self.dtype))

        term = b.reduce("ReduceSum", emit_zeros(v), [v.rank - 2])
        if find_projection_input(self._inputs[0]) is not find_projection_input(self._inputs[1]):
            term = b.op("Add", term, emit_zeros(q))
        return b.op("Add", term, nan_rows) if nan_rows else term

    def _correct_masked_rows(self, bias: Port, *, is_standard: bool) -> tuple[Port, Port | None]:
        """Return the bias to pass, and a factor for each row of the output if that needs one too.

        The standard kernel zeroes a row whose bias is at most the lowest float. The others, like a softmax, average
        the values at that float and return NaN at -inf.
        """
        b, checks, low = self._b, self.checks, masking.infer_bias_interval(self._b, self._steps).low
        if self.dtype != "float32" and low > -math.inf:
            # A fill that absorbs no score cancels in a fully masked row, and would only round the scores.
            scaling = 1 / 16 if low <= masking.ABSORBING_FILL else 0.0
            return b.op("Mul", bias, masking.select_by_row(b, bias, low, 1.0, scaling)), None
        rejects_zero_rows = checks.checks_output and checks.rejects_zero
        has_only_infinite_fills = all(terms and terms.fill == -math.inf for terms in self._mask_terms)
        has_nan_rows = has_only_infinite_fills and not self._zeroes_masked_rows
        if rejects_zero_rows and (has_nan_rows or self.operands.is_cheap_to_recompute):
            # The primitive ops take a fully masked row too. If it is NaN, it is as rare as any other NaN.
            return bias, None
        if is_standard and low <= LOWEST:
            bias = b.op("Mul", bias, masking.select_by_row(b, bias, LOWEST, 1.0, 1 / 16))
        is_kernel_exact = is_standard == self._zeroes_masked_rows and not rejects_zero_rows
        if low >= LOWEST or is_kernel_exact:
            return bias, None
        floor = masking.select_by_row(b, bias, -math.inf, -math.inf, 0.0)
        factor = masking.select_by_row(b, bias, -math.inf, 1.0, 0.0 if self._zeroes_masked_rows else math.nan)
        return b.op("Max", bias, floor), factor

    def _expand_bias(self, bias: Port, layout: str, q: Port, k: Port) -> Port:
        """The kernels broadcast a bias over the batch and the heads, but not over queries or keys."""
        b, masks = self._b, [step.layout for step in self._steps if step.mask]
        is_full_size = set(get_letters(layout)) <= set(
            get_letters(_get_mask_layout(self._steps, layout)) + split_axes(layout)[3]
        )
        is_expanded = len(masks) > 1 and not any(set(get_letters(layout)) <= set(mask) for mask in masks)
        if is_full_size and is_expanded and not self._shares_masks:
            is_only_layer = sum(node.op.lower().endswith("attention") or node.op == "softmax" for node in b.graph) <= 1
            reason = "each layer would expand its own bias to the size of the scores, which is slower"
            b.require_faster(is_only_layer, reason)
        sizes: list[int | Port] = [1, 1]
        for axis, x, word in ((2, q, split_axes(layout)[2]), (3, k, split_axes(layout)[3])):
            if not may_broadcast(b, (bias, axis), (x, -2)):
                sizes.append(1)
            else:
                # A layer's own bias depends on its queries, so that the runtime does not compute all biases up front.
                sizes.append(self.operands.converter.get_size(word) if self._shares_masks else read_size(b, x, -2))
        return b.expand(bias, sizes)


def _drop_trivial_masks(
    b: OnnxBuilder, inputs: Sequence[Port], attrs: AttentionAttributes
) -> tuple[list[Step], list[MaskTerms | None]]:
    """Return the steps without the masks that provably keep every score, and the terms of the other masks."""
    steps, remaining_terms = [], []
    for step in masking.create_steps(inputs, attrs):
        if step.mask:
            from scopefuse_nn.attention.mask_analysis import analyze_mask

            # Which scores a select keeps does not depend on its fill, which is 0 on the probabilities.
            analyzed = replace(step, value=-math.inf) if step.name in SELECTS else step
            terms = analyze_mask(b, analyzed, get_score_sizes(inputs, attrs))
            if terms and terms.keeps_all:
                b.constrain_input(step.mask, np.ones_like if step.name == "keep" else np.zeros_like)
                continue
            if terms and step.name == "add" and step.mask.dtype != "float32":
                b.constrain_input(step.mask, partial(_round_to_fill, terms.fill / step.value))
            remaining_terms.append(terms)
        steps.append(step)
    return steps, remaining_terms


def _split_output_scale(steps: list[Step]) -> tuple[list[Step], float]:
    """A constant factor of the probabilities is applied to the output instead."""
    factor = steps[-1].mask.facts.number if steps[-1].name == "mul" and steps[-1].mask else None
    return (steps[:-1], factor) if factor is not None and math.isfinite(factor) else (steps, 1.0)


def _round_to_fill(fill: float, array: Array) -> Array:
    return np.where(array < 0, fill, 0.0)


def _spread_nan(array: Array) -> Array:
    return array if np.isfinite(array).all() else np.full_like(array, np.nan)


def check_attributes(b: OnnxBuilder, attrs: AttentionAttributes) -> None:
    require(len(attrs["output_layouts"]) == 1, "the probabilities are used outside, and no kernel returns them")
    if b.site.precision == "float64":
        require(not b.has_runtime, "the kernels do not compute in float64")
        require(
            list(attrs["steps"]) == ["softmax"] and not attrs["softcap"], "masks and soft caps are lowered in float32"
        )
    require("softmax" in attrs["steps"], "the softmax overflows on large scores, and the kernels would not")
    require(attrs["scale"] > 0 and attrs["softcap"] >= 0, "the kernels need a positive scale")
    mask_letters = "".join(attrs["layouts"][3:])
    require(not filter_letters(DEPTH + WIDTH, mask_letters), "a mask has an axis that the scores do not have")


def _get_mask_layout(steps: Sequence[Step], layout: str) -> str:
    """Return `layout` with size 1 on the axes that none of the masks has."""
    present = "".join(step.layout for step in steps)
    return " ".join(word if filter_letters(word, present) else "1" for word in split_axes(layout))
