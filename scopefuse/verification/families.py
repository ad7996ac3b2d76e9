"""Verifying one more value of a constant, in a structure whose guards have passed for values near it."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import suppress

import numpy as np

from scopefuse.errors import Refusal
from scopefuse.graph.families import INDIVIDUAL_MEMBER_COUNT, FamilyMember, list_ports
from scopefuse.graph.op_schema import Attributes, Op
from scopefuse.graph.region import Region
from scopefuse.graph.tensor_info import Array
from scopefuse.semantics.interpreter import Inputs, Interpreter, as_outputs
from scopefuse.semantics.shape_inference import INFERENCE_ERRORS
from scopefuse.verification.comparison import compute_scaled_error
from scopefuse.verification.guards import create_test_shapes
from scopefuse.verification.input_generation import InputGenerator, InputPlan
from scopefuse.verification.verifier import create_reference

_MAX_ERROR = 1e-13
"""The rounding of float64. A member that needs the tolerance of its dtype is verified in full."""
_MIN_EFFECT = 100 * _MAX_ERROR


class VerifiedFamilies:
    """The regions that have passed as one op in a run. It can only accept; the verifier decides all other cases."""

    def __init__(self, op: Op) -> None:
        self._op = op
        self._member_counts = Counter[Hashable]()
        self._baselines: dict[Hashable, _Baseline] = {}

    def accepts(self, region: Region, attrs: Attributes) -> bool:
        if self._baselines and (baseline := self._baselines.get((member := _describe(region, attrs)).family)):
            with suppress(Refusal, *INFERENCE_ERRORS), np.errstate(all="ignore"):
                return baseline.accepts(member, region, attrs)
        return False

    def add(self, region: Region, attrs: Attributes) -> None:
        """Record that `region` has passed a full verification."""
        if self._op.check or not any(isinstance(value, float) for value in attrs.values()):
            return
        member = _describe(region, attrs)
        self._member_counts[member.family] += 1
        if self._member_counts[member.family] == INDIVIDUAL_MEMBER_COUNT:
            with suppress(Refusal, *INFERENCE_ERRORS), np.errstate(all="ignore"):
                self._baselines[member.family] = _Baseline(member, region, self._op, attrs)


class _Baseline:
    """A verified member."""

    def __init__(self, member: FamilyMember, region: Region, op: Op, attrs: Attributes) -> None:
        self._member, self._op = member, op
        self._reference = create_reference(op, attrs, len(region.outputs))
        self._ports = list_ports(region.members, region.inputs)
        self._shapes = create_test_shapes(region, shrink=bool(op.scale_attributes))
        self._generator = InputGenerator(self._shapes)
        # This also assigns a shape to every tensor that a run reads.
        Interpreter(region, shapes=self._shapes).run(self._generator.draw())
        scales = [1.0, *(scale for number in member.numbers for scale in (math.sqrt(abs(number)), abs(number)))]
        self._cases = [self._create_case(scale) for scale in scales]

    def accepts(self, member: FamilyMember, region: Region, attrs: Attributes) -> bool:
        """Return whether `region` equals its reference on inputs for which the changed number alters the result."""
        if not self._member.find_difference(member):
            return False
        ports = dict(zip(self._ports, list_ports(region.members, region.inputs), strict=True))
        interpreter = Interpreter(region, shapes=(shapes := self._shapes.transfer(region, ports)))
        reference = create_reference(self._op, attrs, len(region.outputs))
        for inputs, baseline in self._cases:
            actual = interpreter.run(inputs)
            if _measure_error(actual, as_outputs(reference(shapes, inputs))) > _MAX_ERROR:
                return False
            if _measure_error(actual, baseline) > _MIN_EFFECT:
                return True
        return False

    def _create_case(self, scale: float) -> tuple[Inputs, list[Array]]:
        inputs = self._generator.draw(InputPlan("", [scale]))
        return inputs, as_outputs(self._reference(self._shapes, inputs))


def _describe(region: Region, attrs: Attributes) -> FamilyMember:
    return FamilyMember.describe(region.members, [*region.inputs, *region.outputs], attrs)


def _measure_error(actual: Sequence[Array], expected: Sequence[Array]) -> float:
    return max(map(compute_scaled_error, actual, expected, strict=True))
