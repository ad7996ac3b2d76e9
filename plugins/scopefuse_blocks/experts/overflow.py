"""A dense export runs every expert and multiplies the unselected ones by 0, which gives NaN if one is not finite.

The lowerings skip those experts only while the input is too small for any of them to overflow.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from scopefuse import Array, OnnxBuilder, Port, Refusal, require
from scopefuse_blocks.experts.definition import FIRST_WEIGHT_INDEX, Experts, Projection, Stage
from scopefuse_blocks.experts.probe import Probe

_STAGES: tuple[Stage | None, ...] = (None, "output", "hidden", "input")
_MAX_ACTIVATION = 1e38
"""Below the largest float32 and bfloat16, with a margin for rounding."""
_MIN_MATRIX_SIZE = 1 << 16
"""Below this many elements per matrix, the test of the bound costs a single token more time than skipping saves."""


def find_zeroed_stage(probe: Probe, experts: Experts) -> Stage | None:
    """Return the `zeroed_stage` under which `experts` has NaN for the same faults of an expert as the original."""
    if experts.dispatch != "dense" or experts.routing.k >= experts.routing.expert_count:
        return None
    cases = list(_generate_faults(probe, experts))
    outcomes = [bool(np.isnan(probe.run(inputs)).any()) for inputs in cases]
    with np.errstate(all="ignore"):
        for stage in _STAGES:
            if outcomes == [np.isnan(replace(experts, zeroed_stage=stage).evaluate(inputs)).any() for inputs in cases]:
                return stage
    raise Refusal("NaN in an unselected expert reaches the result in an unknown way", at=probe.region.outputs[0].node)


def _generate_faults(probe: Probe, experts: Experts) -> Iterator[list[Array]]:
    """Yield inputs on which an unselected expert overflows in its first or its last layer, or has NaN weights."""
    huge, first_layer = np.finfo(np.float64).max, [each for each in (experts.gate, experts.up) if each]
    faults: list[tuple[list[Projection], float]] = [(first_layer, huge), ([experts.down], huge), (first_layer, np.nan)]
    for projections, magnitude in faults:
        inputs = [np.array(array) for array in probe.create_inputs()]
        inputs[0] *= 1e3
        inputs[1] = np.resize(np.arange(experts.routing.k), inputs[1].shape).astype(inputs[1].dtype)
        for projection in projections:
            matrices = inputs[projection.matrices[-1]]
            last = matrices[-1] if len(projection.matrices) == 1 else matrices
            last[...] = np.copysign(magnitude, last)
        yield inputs


def emit_is_bounded(b: OnnxBuilder, inputs: Sequence[Port], experts: Experts) -> Port:
    """Return a scalar that is true only if no expert can have a non-finite value for any token."""
    x, weights = inputs[0], inputs[FIRST_WEIGHT_INDEX:]
    is_large = experts.hidden_size * experts.intermediate_size >= _MIN_MATRIX_SIZE
    b.require_faster(is_large, "the experts are too small to gain from skipping them after a test for overflow")
    # An expert whose input is zeroed needs only a finite x and finite weights.
    has_range = x.dtype != "float16" or experts.zeroed_stage == "input"
    require(has_range, "the original is NaN if an unselected expert overflows, which no bound excludes in float16")
    magnitudes = [b.fold(np.max, b.fold(np.abs, weight)) for weight in weights]
    # With m >= 1 for every weight and n >= 1 for the L1 norm of x, the first layer is at most a = 2 * n * m, the
    # activation at most a * a * (1 + |beta|), and the last layer at most (intermediate_size + 1) * m times that.
    gain = 4 * (1 + abs(experts.activation.beta)) * (experts.intermediate_size + 1)
    max_norm = b.fold(_compute_max_norm, magnitudes, gain=gain)
    norm = b.op("ReduceSum", b.op("Abs", b.cast(x, "float32")), keepdims=0)
    return b.op("Less", norm, b.cast(max_norm, "float32"))


def _compute_max_norm(magnitudes: Sequence[Array], *, gain: float) -> Array:
    """Return the largest L1 norm of x that keeps every activation finite, or 0 if even a norm of 1 does not."""
    magnitude = np.maximum(np.max(np.array(magnitudes, np.float64)), 1)
    max_norm = math.sqrt(_MAX_ACTIVATION / gain) / magnitude**1.5
    return np.array(max_norm if max_norm >= 1 else 0, np.float32)
