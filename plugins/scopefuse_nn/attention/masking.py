"""An attention layer's steps as the single additive bias that kernels take."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import permutations

import numpy as np

from scopefuse import OnnxBuilder, Port, require
from scopefuse_nn.attention.definition import KEYS, MASKED_STEPS, AttentionAttributes, StepName
from scopefuse_nn.attention.intervals import Interval, infer_interval
from scopefuse_nn.attention.layouts import drop_letters

SELECTS = ("keep", "drop")
# Adding this absorbs a float32 score, so the sum equals a replacement.
ABSORBING_FILL = -1e30
# A higher fill leaves ordinary scores some weight.
VANISHING_FILL = -1e4
# exp(-x) underflows in float32 beyond this.
_UNDERFLOW_MARGIN = 110


@dataclass(frozen=True)
class Step:
    name: StepName
    value: float
    mask: Port | None = None
    layout: str = ""
    fills: Port | None = None
    """A select's fill for each key, in place of `value`."""


def compute_score_limit(fill: float) -> float:
    """Return the magnitude below which scores leave no weight to a score that `fill` replaces or is added to."""
    return (-fill - _UNDERFLOW_MARGIN) / 2


def create_steps(inputs: Sequence[Port], attrs: AttentionAttributes) -> list[Step]:
    """Return the steps of a fused Attention, each with its mask."""
    masks = zip(inputs[3:], attrs["layouts"][3:], strict=True)
    written = zip(attrs["steps"], attrs["values"], strict=True)
    return [Step(name, value, *(next(masks) if name in MASKED_STEPS else ())) for name, value in written]


def split_steps(b: OnnxBuilder, steps: Sequence[Step]) -> tuple[list[Step], bool]:
    """Return the steps on the scores, and whether a select on the probabilities zeroes their fully masked rows."""
    index = [step.name for step in steps].index("softmax")
    score_steps, probability_steps = list(steps[:index]), steps[index + 1 :]
    for step in score_steps:
        require(step.name in ("add", "floor", *SELECTS), "the scores are scaled by a tensor")
        require(step.name != "floor" or step.value <= ABSORBING_FILL, f"the scores are clamped to {step.value:g}")
    masking = [step for step in probability_steps if step.name != "zero_nan"]
    if len(masking) == 1 and (bias := match_row_guard(masking[0])):
        return score_steps, _absorb_row_guard(b, masking[0], bias, score_steps)
    if masking:
        # Masking the probabilities with the scores' mask only turns a fully masked row into zeros.
        is_repeated = score_steps and masking == [replace(score_steps[-1], value=0.0)] and masking[0].name in SELECTS
        require(is_repeated and is_fill_separate(b, score_steps), "the probabilities are masked")
    return score_steps, bool(masking)


def match_row_guard(step: Step) -> Port | None:
    """Return `bias` if `step` is `where(max(bias) == -inf, 0, probabilities)`, as in ONNX's definition of Attention."""
    if step.name != "drop" or step.value != 0 or not step.mask or step.mask.node.op != "equal":
        return None
    for maximum, limit in permutations(step.mask.node.operands):
        if maximum.node.op == "max" and limit.facts.number == -math.inf:
            return maximum.node.operands[0]
    return None


def _absorb_row_guard(b: OnnxBuilder, guard: Step, bias: Port, score_steps: Sequence[Step]) -> bool:
    """Return whether `guard` can zero a row. It must then zero exactly the rows that the scores' only mask covers."""
    assert guard.mask
    if infer_interval(b, bias).low > -math.inf:
        b.constrain_input(guard.mask, np.zeros_like)
        return False
    is_only_mask = [(step.name, step.value, step.mask) for step in score_steps] == [("add", 1.0, bias)]
    is_row_guard = is_only_mask and guard.layout == drop_letters(score_steps[0].layout, KEYS)
    require(is_row_guard, f"{guard.mask} zeroes probabilities other than the fully masked rows")
    b.derive_input(guard.mask, [bias])
    return True


def is_fill_separate(b: OnnxBuilder, steps: Sequence[Step]) -> bool:
    """Return whether all selects have one fill, far below every unmasked score, so that a lower one is equivalent."""
    first = next(index for index, step in enumerate(steps) if step.name in SELECTS)
    fill = steps[first].value
    if fill > VANISHING_FILL or any(step.name not in SELECTS or step.value != fill for step in steps[first:]):
        return False
    return infer_bias_interval(b, steps[:first]).magnitude <= min(-fill / 10, -ABSORBING_FILL)


def infer_bias_interval(b: OnnxBuilder, steps: Sequence[Step]) -> Interval:
    interval = Interval(0, 0)
    for step in steps:
        if step.name == "add" and step.mask:
            interval = interval.add(infer_interval(b, step.mask).multiply(Interval(step.value, step.value)))
        elif step.name == "floor":
            interval = Interval(max(interval.low, step.value), interval.high)
        else:
            interval = Interval.from_values(*interval, step.value)
    return interval


def emit_bias(b: OnnxBuilder, steps: Sequence[Step]) -> Port | None:
    """Return the float32 result of `steps` on scores of zero. Their masks must broadcast against each other."""
    bias: Port | None = None
    for step in steps:
        if step.name == "add" and step.mask:
            term = b.cast(step.mask, "float32")
            term = term if step.value == 1 else b.op("Mul", term, step.value)
            bias = b.op("Add", bias, term) if bias else term
        elif step.name == "floor":
            bias = bias and b.op("Max", bias, step.value)
        else:
            bias = emit_select(b, step, bias or 0.0, step.value)
    return bias


def emit_select(b: OnnxBuilder, select: Step, kept: Port | float, fill: Port | float) -> Port:
    return b.op("Where", select.mask, *((kept, fill) if select.name == "keep" else (fill, kept)))


def select_by_row(b: OnnxBuilder, bias: Port, threshold: float, above: float, otherwise: float) -> Port:
    """Return a column that is `above` in the rows where some element of `bias` exceeds `threshold`."""
    return b.op("Where", b.op("Greater", b.reduce("ReduceMax", bias, [3]), threshold), above, otherwise)


def emit_nan_rows(b: OnnxBuilder, bias: Port) -> Port:
    """Return a column that is NaN in the rows where `bias` has NaN or +inf, and otherwise zero."""
    # Scaled down, no sum of finite elements overflows.
    totals = b.reduce("ReduceSum", b.op("Mul", bias, 1e-20), [3])
    return b.op("Where", b.op("Less", totals, math.inf), 0.0, math.nan)
