"""Binding a formula's parameters and outputs to the tensors and constants of a candidate region."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from scopefuse.errors import Refusal, require
from scopefuse.fusion.checks import verify_once
from scopefuse.fusion.scope_graph import ScopeGraph
from scopefuse.graph.cache import CacheTable
from scopefuse.graph.core import Port
from scopefuse.graph.op_schema import Attributes, Op, OpCategory
from scopefuse.graph.region import Region
from scopefuse.graph.tensor_info import INTEGERS, MANTISSA_BITS, Array
from scopefuse.matching.candidates import Candidate
from scopefuse.matching.region_search import find_ancestors
from scopefuse.matching.signature import Parameter, Signature, list_attribute_values
from scopefuse.semantics.concrete_shapes import instantiate_ranks
from scopefuse.semantics.interpreter import Interpreter, as_outputs
from scopefuse.verification.comparison import compute_scaled_error
from scopefuse.verification.guards import create_test_shapes
from scopefuse.verification.input_generation import InputGenerator, collect_scalar_constants
from scopefuse.verification.verifier import NumericalMismatch, get_region_tolerance

type FormulaFunction = Callable[..., Array | Sequence[Array]]

NEAR_MISS_ERROR = 0.1
"""A candidate with at most this error on the sample inputs is reported as a near miss."""
_MAX_VERIFIED = 6
_MAX_SCALARS = 4
_MAX_COMBINATIONS = 4096
_ROUNDING_ERROR = 1e-13


@dataclass(frozen=True)
class Match:
    """Refers to a candidate's `ports` and `outputs` by index, so it is valid for all with the same fingerprint."""

    input_indices: list[int | None]
    output_indices: list[int]
    attrs: Attributes

    def create_region(self, candidate: Candidate) -> Region:
        ports, members = candidate.ports, list(candidate.members)
        outputs = [candidate.outputs[index] for index in self.output_indices]
        if candidate.has_several_outputs:
            used = {port.node for port in find_ancestors(outputs, candidate.members.__contains__)}
            members = [node for node in members if node in used]
        return Region.from_nodes(members, [None if i is None else ports[i] for i in self.input_indices], outputs)


@dataclass(frozen=True, order=True)
class Mismatch:
    error: float
    refusal: Refusal = field(compare=False)
    member_index: int | None = field(compare=False)

    @staticmethod
    def from_refusal(error: float, refusal: Refusal, candidate: Candidate) -> Mismatch:
        index = next((index for index, node in enumerate(candidate.members) if node is refusal.at), None)
        return Mismatch(error, refusal, index)

    def create_refusal(self, candidate: Candidate) -> Refusal:
        """Return the refusal in terms of the nodes of `candidate`."""
        reason, node = self.refusal.reason, candidate.output.node
        if self.refusal.at and self.member_index is not None:
            node = list(candidate.members)[self.member_index]
            reason = reason.replace(self.refusal.at.name, node.name)
        refusal = Refusal(reason, at=node, hint=self.refusal.hint, near=self.error <= NEAR_MISS_ERROR)
        refusal.error = self.refusal.error
        return refusal


class MissingOutput(Refusal):
    """A candidate computes one output of a formula, but not all."""


class SampleEvaluation:
    """One run of a candidate on random inputs, which all formulas are compared with before any is verified."""

    def __init__(self, candidate: Candidate, ports: list[Port]) -> None:
        region = next(instantiate_ranks(Region(candidate.members, ports, candidate.outputs)))
        self.shapes = create_test_shapes(region)
        self.interpreter, generator = Interpreter(region, shapes=self.shapes), InputGenerator(self.shapes)
        self.inputs = generator.draw()
        self.outputs = list(map(np.asarray, self.interpreter.run(self.inputs)))
        self.tolerance = get_region_tolerance(self.interpreter)
        self._attribute_values: dict[Hashable, Sequence[object]] = {}
        # A scale of zeros hides whatever it multiplies.
        factors = (port for node in self.shapes.steps if node.op == "mul" for port in node.operands)
        if any(port.facts.number == 0 and port in self.shapes.literals for port in factors):
            triples = zip(ports, self.inputs, generator.draw(), strict=True)
            output = self.interpreter.run([old if port.facts.weight else new for port, old, new in triples])[0]
            is_constant = output.size > 1 and np.array_equal(self.outputs[0], output)
            require(not is_constant, "the result does not depend on the data", at=candidate.output.node)

    def list_values(self, parameter: Parameter, data_index: int) -> list[object]:
        """Return the values to try for an attribute. Raises `Refusal` if there are none."""
        if (key := (parameter.hint, parameter.is_required, data_index)) not in self._attribute_values:
            self._attribute_values[key] = list_attribute_values(parameter, self.interpreter, self.inputs, data_index)
        values = [*self._attribute_values[key], *[parameter.default] * (not parameter.is_required)]
        require(values, f"the region has no value for the attribute {parameter.name}")
        return list(dict.fromkeys(values))

    def select_literals(self, parameter: Parameter, values: list[object]) -> list[object]:
        """Narrow the `values` of a number to its default and the constants of its own type, as they are written."""
        if parameter.hint not in (int, float):
            return values
        dtypes = INTEGERS if parameter.hint is int else frozenset(MANTISSA_BITS)
        literals = [*collect_scalar_constants(self.interpreter.steps, dtypes), parameter.default]
        return [value for value in values if value in literals]

    def match_outputs(self, expected: list[Array]) -> tuple[float, list[int]]:
        """Return the largest error, and the index of the closest output for each of `expected`. One must be 0."""
        error, primary = min((compute_scaled_error(self.outputs[0], array), i) for i, array in enumerate(expected))
        indices = [0] * len(expected)
        for index, array in enumerate(expected if error <= self.tolerance else ()):
            if index != primary:
                errors = ((compute_scaled_error(x, array), i) for i, x in enumerate(self.outputs) if i not in indices)
                output_error, indices[index] = min(errors, default=(math.inf, 0))
                if output_error > self.tolerance:
                    raise MissingOutput(f"output {primary} matches, but no tensor has the value of output {index}")
        return error, indices


_BINDINGS = CacheTable[Hashable, Match | Mismatch | None]()
_SAMPLES = CacheTable[Hashable, SampleEvaluation | None]()


def _select_closest(bindings: Iterable[tuple[float, Match]]) -> list[tuple[float, Match]]:
    """Rounding does not rank bindings: exact ones keep their order, and enough of them end the enumeration."""
    exact: list[tuple[float, Match]] = []
    inexact: list[tuple[float, Match]] = []
    for binding in bindings:
        (exact if binding[0] <= _ROUNDING_ERROR else inexact).append(binding)
        if len(exact) == _MAX_VERIFIED:
            break
    return [*exact, *sorted(inexact, key=lambda binding: binding[0])][:_MAX_VERIFIED]


class Definition:
    """A fused type defined by a NumPy function."""

    def __init__(self, name: str, function: FormulaFunction) -> None:
        self.function = function
        self.optional_outputs: Callable[..., list[Array]] | None = None
        """From the function's arguments to the outputs that the op has only where the graph uses them."""
        self.op = Op(name, self._evaluate_all, scale_attributes=self._scale_attributes, min_outputs=1)

    @cached_property
    def signature(self) -> Signature:
        return Signature(self.function)

    def evaluate(self, *arrays: object, **attrs: object) -> Array | Sequence[Array]:
        return self.function(*arrays, **{k: tuple(v) if isinstance(v, list) else v for k, v in attrs.items()})

    def bind(self, candidate: Candidate, graph: ScopeGraph, *, scalars: bool = False) -> Match | Mismatch | None:
        """Return None if the inputs do not match the signature. With `scalars`, some scalar must be an input."""
        choices = [candidate.tensors + candidate.optional[:count] for count in range(len(candidate.optional), -1, -1)]
        if scalars:
            nearest = candidate.scalars[:_MAX_SCALARS]
            subsets = (s for count in range(len(nearest)) for s in itertools.combinations(nearest, count + 1))
            choices = [[*choices[0], *subset] for subset in subsets]
        if not (choices := list(filter(self.signature.accepts, choices))):
            return None
        cache, key = graph.run_cache[_BINDINGS], (self, candidate.fingerprint, scalars)
        if key not in cache:
            mismatches = []
            for outcome in (outcome for ports in choices for outcome in self._bind_inputs(candidate, ports, graph)):
                if isinstance(outcome, Match):
                    return cache.setdefault(key, outcome)
                mismatches.append(outcome)
            cache[key] = min(mismatches, default=None)
        return cache[key]

    def _bind_inputs(self, candidate: Candidate, ports: list[Port], graph: ScopeGraph) -> Iterator[Match | Mismatch]:
        cache, key = graph.stage_cache[_SAMPLES], (candidate.fingerprint, candidate.get_indices(ports))
        if key not in cache:
            try:
                cache[key] = SampleEvaluation(candidate, ports)
            except Refusal as refusal:
                # It would be the same for every formula, so only the first reports it.
                cache[key] = None
                has_hint = refusal.hint and any(node.kind is OpCategory.REDUCE for node in candidate.members)
                yield Mismatch.from_refusal(NEAR_MISS_ERROR if has_hint else math.inf, refusal, candidate)
        if sample := cache[key]:
            # Each flag doubles the number of bindings, and most layers leave all flags at their defaults.
            for default_flags in (True, False) if self.signature.has_flags else (False,):
                yield from self._verify_bindings(candidate, ports, sample, graph, default_flags)

    def _verify_bindings(
        self, candidate: Candidate, ports: list[Port], sample: SampleEvaluation, graph: ScopeGraph, default_flags: bool
    ) -> Iterator[Match | Mismatch]:
        """Verify the bindings that are closest to the sample."""
        exceptions: list[Exception] = []
        with np.errstate(all="ignore"):
            bindings = self._enumerate_bindings(candidate, ports, sample, exceptions, default_flags)
            closest = _select_closest(bindings)
        if missing := next((exception for exception in exceptions if isinstance(exception, MissingOutput)), None):
            yield Mismatch.from_refusal(NEAR_MISS_ERROR, missing, candidate)
        elif exceptions and not closest:
            refusal = Refusal(f"the formula of {self.op.name} rejects it: {exceptions[0]}")
            yield Mismatch.from_refusal(math.inf, refusal, candidate)
        for error, match in closest:
            if error > sample.tolerance:
                yield Mismatch.from_refusal(error, NumericalMismatch(self.op.name, error), candidate)
                return
            try:
                verify_once(graph, match.create_region(candidate), self.op, match.attrs)
            except Refusal as refusal:
                yield Mismatch.from_refusal(0, refusal, candidate)
            else:
                yield match

    def _enumerate_bindings(
        self,
        candidate: Candidate,
        ports: list[Port],
        sample: SampleEvaluation,
        exceptions: list[Exception],
        default_flags: bool,
    ) -> Iterator[tuple[float, Match]]:
        """Yield each binding that the formula accepts, with its error. Collect the `exceptions` of the others."""
        attributes, port_indices = self.signature.attributes, candidate.get_indices(ports)
        # Most assignments of many weights fail for their shapes alone, and many have equal shapes.
        invalid: set[Hashable] = set()
        for indices in self.signature.enumerate_assignments(ports):
            arrays = [None if index is None else sample.inputs[index] for index in indices]
            inputs = [None if index is None else port_indices[index] for index in indices]
            while inputs[-1] is None:
                inputs.pop()
            try:
                options = [
                    [p.default] if default_flags and p.is_flag else sample.list_values(p, indices[0] or 0)
                    for p in attributes
                ]
            except Refusal as refusal:
                exceptions.append(refusal)
                continue
            if math.prod(map(len, options)) > _MAX_COMBINATIONS:
                options = [sample.select_literals(*pair) for pair in zip(attributes, options, strict=True)]
            shapes = tuple(None if array is None else array.shape for array in arrays)
            for values in (values for values in itertools.product(*options) if (shapes, values) not in invalid):
                attrs = {parameter.name: value for parameter, value in zip(attributes, values, strict=True)}
                try:
                    expected = as_outputs(self._call(arrays, self._scale_attributes(attrs, sample.shapes.scale_count)))
                    error, outputs = sample.match_outputs(expected)
                except (Refusal, ValueError, LookupError, ArithmeticError) as exception:
                    exceptions.append(exception)
                    if not isinstance(exception, MissingOutput):
                        invalid.add((shapes, values))
                    continue
                if math.isfinite(error):
                    serialized = {k: list(v) if isinstance(v, tuple) else v for k, v in attrs.items()}
                    yield error, Match(inputs, outputs, serialized)

    def _call(self, arrays: Sequence[Array | None], attrs: Attributes) -> Array | Sequence[Array]:
        """An absent input takes its parameter's default."""
        require(len(arrays) <= len(self.signature.tensors), f"too many inputs for {self.op.name}")
        named = {p.name: array for p, array in zip(self.signature.tensors, arrays, strict=False) if array is not None}
        return self.evaluate(**named, **attrs)

    def _evaluate_all(self, *arrays: Array | None, **attrs: object) -> Array | Sequence[Array]:
        outputs = self._call(arrays, attrs)
        return [*as_outputs(outputs), *self.optional_outputs(*arrays, **attrs)] if self.optional_outputs else outputs

    def _scale_attributes(self, attrs: Attributes, scale: Callable[[int], int]) -> Attributes:
        counts = (parameter.name for parameter in self.signature.attributes if parameter.marker == "count")
        return attrs | {name: scale(attrs[name]) for name in counts if name in attrs}

    def add_optional_outputs(self, region: Region, attrs: Attributes, graph: ScopeGraph) -> Region:
        """Return `region` with its other live-outs as outputs, if those are the op's optional outputs."""
        if self.optional_outputs and region.extra_live_outs:
            extended = Region(region.members, region.inputs, [*region.outputs, *region.extra_live_outs])
            with suppress(Refusal):
                verify_once(graph, extended, self.op, attrs)
                return extended
        return region
