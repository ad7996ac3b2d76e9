"""The only verifier. A caller supplies a reference and may add test inputs; the guards always apply."""

import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count

import numpy as np

from scopefuse.errors import Refusal, require
from scopefuse.graph.core import Node
from scopefuse.graph.op_schema import Attributes, InputMutator, Op
from scopefuse.graph.region import Region
from scopefuse.graph.tensor_info import Array
from scopefuse.semantics.concrete_shapes import ConcreteShapes, instantiate_ranks
from scopefuse.semantics.interpreter import Inputs, Interceptor, Interpreter, as_outputs
from scopefuse.semantics.shape_inference import INFERENCE_ERRORS
from scopefuse.verification import guards, input_generation
from scopefuse.verification.comparison import (
    compute_relative_error,
    compute_scaled_error,
    concatenate_outputs,
    estimate_rounding_error,
    get_tolerance,
)
from scopefuse.verification.input_generation import InputGenerator, InputPlan
from scopefuse.verification.mutations import Evaluator, MutationTest, Rerun

type Reference = Callable[[ConcreteShapes, Inputs], Array | Sequence[Array]]
"""Computes a region's outputs from its inputs, at some concrete shapes."""

_MIN_SAMPLE_ELEMENTS = 24
"""Enough to have both signs and a typical magnitude."""
_MAX_PERTURBED_RUNS = 24


class NumericalMismatch(Refusal):
    """Both sides were evaluated, and their values differ."""

    def __init__(self, name: str, error: float, description: str = "", *, at: Node | None = None) -> None:
        amount = f"by {error:.2g}" if math.isfinite(error) else "in shape or finiteness"
        super().__init__(f"differs from {name} {amount} {description}".strip(), at=at)
        self.error = error if math.isfinite(error) else None


@dataclass(frozen=True)
class Sample:
    """One set of inputs, with the outputs of the region and of the reference."""

    inputs: Inputs
    actual: list[Array]
    expected: list[Array]


class Verifier:
    """Compares a region with a reference, one test case at a time, and then checks what the cases covered."""

    def __init__(self, interpreters: Sequence[Interpreter], name: str) -> None:
        self._interpreters = interpreters
        self._name = name
        self._output_node = interpreters[0].region.outputs[0].node
        self.tolerance = get_region_tolerance(interpreters[0])
        self._mutation_test = MutationTest(
            interpreters[0].steps, lambda *case: self._measure_error(*case) > self.tolerance
        )

    def evaluate(
        self, interpreter: Interpreter, inputs: Inputs, reference: Callable[[Inputs], Array | Sequence[Array]]
    ) -> Sample:
        actual = interpreter.run(inputs)
        try:
            with np.errstate(all="ignore"):
                expected = as_outputs(reference(inputs))
        except INFERENCE_ERRORS as error:
            raise Refusal(f"{self._name} does not accept these inputs or attributes: {error}") from error
        require(len(expected) == len(actual), f"{self._name} has {len(expected)} outputs here, not {len(actual)}")
        return Sample(inputs, actual, expected)

    def compare(
        self, interpreter: Interpreter, samples: Sequence[Sample], description: str = "", *, test_members: bool = True
    ) -> None:
        """Refuse unless the samples of one test case match within tolerance."""
        actual = concatenate_outputs([sample.actual for sample in samples])
        error, rerun = math.inf, partial(_rerun, interpreter, samples)
        if all(list(map(np.shape, sample.actual)) == list(map(np.shape, sample.expected)) for sample in samples):
            expected = concatenate_outputs([sample.expected for sample in samples])
            error = self._measure_error(rerun, actual, expected)
        if error > self.tolerance:
            raise NumericalMismatch(self._name, error, description, at=self._output_node)
        if test_members:
            self._mutation_test.observe(rerun, actual, expected)

    def finish(
        self, *, check_branches: bool = True, allow_step_functions: bool = False, exempt: Container[Node] = ()
    ) -> None:
        """Refuse unless the test cases accounted for every branch, member and constant."""
        if check_branches:
            guards.check_branch_coverage(self._interpreters, allow_step_functions=allow_step_functions, exempt=exempt)
        self._mutation_test.check()

    def _measure_error(self, rerun: Rerun, actual: list[Array], expected: list[Array]) -> float:
        """Return the relative error beyond cancellation, which is measured by adding rounding errors to the region.

        No cancellation explains an error that is large beside the mean magnitude.
        """
        if not 0 < (error := max(map(compute_scaled_error, actual, expected, strict=True))) <= self.tolerance:
            return error
        slacks: list[Array | float] = [estimate_rounding_error(x) if x.dtype.kind == "f" else 0.0 for x in actual]
        perturb = partial(_perturb, self.tolerance, count())
        for _ in range(_MAX_PERTURBED_RUNS):
            pairs = zip(actual, expected, slacks, strict=True)
            if (error := max(compute_relative_error(x, y, slack=slack) for x, y, slack in pairs)) <= self.tolerance:
                break
            for index, perturbed in enumerate(rerun(perturb) or ()):
                if perturbed.dtype.kind == "f":
                    with np.errstate(all="ignore"):
                        slacks[index] = np.fmax(slacks[index], 2 * np.abs(perturbed - actual[index]))
        return error


def get_region_tolerance(interpreter: Interpreter) -> float:
    literals = (port for node in interpreter.steps for port in node.operands if port.facts.known)
    return get_tolerance([interpreter.region.precision, *(port.dtype for port in literals)])


def _rerun(interpreter: Interpreter, samples: Sequence[Sample], interceptor: Interceptor) -> list[Array] | None:
    """Return the concatenated outputs under `interceptor`, or None if it makes the run fail or changes a shape."""
    with suppress(Refusal):
        runs = [interpreter.run(sample.inputs, interceptor=interceptor) for sample in samples]
        if all(list(map(np.shape, r)) == list(map(np.shape, s.actual)) for r, s in zip(runs, samples, strict=True)):
            return concatenate_outputs(runs)
    return None


def _perturb(
    amplitude: float,
    seeds: Iterator[int],
    node: Node,
    arrays: list[Array],
    evaluate: Evaluator,
) -> list[Array]:
    """An interceptor that gives each computed float operand a random relative error."""
    for index, array in enumerate(arrays):
        if array is not None and array.dtype.kind == "f" and not node.output.facts.known:
            noise = input_generation.to_uniform(input_generation.generate_random_values(array.shape, next(seeds)))
            arrays[index] = np.asarray(array * (1 + amplitude * noise))
    return evaluate(arrays)


def verify_op(region: Region, op: Op, attrs: Attributes) -> None:
    """Refuse unless `region` computes the fused type `op` with these attributes."""
    guards.check_no_precision_loss(region)
    if op.check_attributes:
        op.check_attributes(region, attrs)
    if op.check:
        op.check(region, attrs)
    else:
        edge_cases = list(op.edge_cases(attrs)) if op.edge_cases else []
        reference = create_reference(op, attrs, len(region.outputs))
        verify(region, reference, op.name, shrink=bool(op.scale_attributes), special=edge_cases)


def create_reference(op: Op, attrs: Attributes, output_count: int, *, prefer_pinned: bool = False) -> Reference:
    def evaluate(shapes: ConcreteShapes, inputs: Inputs) -> list[Array]:
        assert op.evaluate
        scale_count = partial(shapes.scale_count, prefer_pinned=prefer_pinned)
        scaled = op.scale_attributes(attrs, scale_count) if op.scale_attributes else attrs
        return as_outputs(op.evaluate(*inputs, **scaled))[:output_count]

    return evaluate


def verify(
    region: Region, reference: Reference, name: str, *, shrink: bool = True, special: Sequence[InputMutator] = ()
) -> None:
    """Refuse unless the region matches `reference` on random inputs, at two sets of sizes.

    Without `shrink`, static sizes shrink only if the tensors would be too large otherwise. Each of `special` edits
    random inputs into a case that sampling would not produce, such as a masked row.
    """
    guards.check_no_narrowing_cast(region)
    for ranked in instantiate_ranks(region):
        variants = [guards.create_test_shapes(ranked, variant, shrink=shrink) for variant in (0, 1)]
        interpreters = [Interpreter(ranked, shapes=shapes) for shapes in variants]
        verifier = Verifier(interpreters, name)
        generators = [InputGenerator(shapes) for shapes in variants]
        for index, plan in enumerate(plan_inputs(variants[0], interpreters[0].steps, special)):
            shapes, interpreter, generator = variants[index % 2], interpreters[index % 2], generators[index % 2]
            evaluate = partial(verifier.evaluate, interpreter, reference=partial(reference, shapes))
            if samples := draw_samples(generator, plan, evaluate, is_valid=partial(_can_run, interpreter)):
                verifier.compare(interpreter, samples, plan.description)
            if index < 2:
                is_finite = all(np.isfinite(x).any() for x in concatenate_outputs([each.actual for each in samples]))
                require(is_finite, "no result is finite on values near 1", at=ranked.outputs[0].node)
        verifier.finish()


def plan_inputs(shapes: ConcreteShapes, steps: Sequence[Node], edge_cases: Iterable[InputMutator]) -> list[InputPlan]:
    inputs, constants = shapes.region.inputs, input_generation.collect_scalar_constants(steps)
    plans = [*input_generation.plan_scales(inputs, constants)]
    plans += (InputPlan("in an edge case", mutator=mutator) for mutator in edge_cases)
    plans += input_generation.plan_quantization_ties(inputs, steps)
    if sum(bool(node.semantics and node.semantics.op.branches) for node in steps) > 1:
        plans += input_generation.plan_thresholds(constants)
    if any(node.op in ("is_finite", "is_inf") for node in steps):
        # No scale covers the branch that guards against a row of infinities, as in a log-sum-exp.
        plans.append(InputPlan("on a tensor of -inf", mutator=lambda arrays: arrays[0].fill(-np.inf)))
    return [*plans, *input_generation.plan_special_values(inputs), *input_generation.plan_integer_ranges(shapes, steps)]


def draw_samples(
    generator: InputGenerator, plan: InputPlan, evaluate: Callable[[Inputs], Sample], is_valid: Callable[[Inputs], bool]
) -> list[Sample]:
    """Return the samples of one test case: none if no integers of its range are valid inputs."""
    samples: list[Sample] = []
    while sum(max(np.size(sample.actual[0]), 1) for sample in samples) < _MIN_SAMPLE_ELEMENTS:
        inputs = generator.draw(plan)
        if plan.integer_range is None or is_valid(inputs):
            samples.append(evaluate(inputs))
        elif narrower := input_generation.narrow_integer_range(plan):
            plan = narrower
        else:
            break
    return samples


def _can_run(interpreter: Interpreter, inputs: Inputs) -> bool:
    with suppress(Refusal):
        return bool(interpreter.run(inputs))
    return False
