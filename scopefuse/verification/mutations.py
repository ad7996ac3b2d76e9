"""The guard that every member and constant is tested: changing it must make the comparison fail."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from scopefuse.errors import require
from scopefuse.graph.core import Node
from scopefuse.graph.op_schema import OpCategory
from scopefuse.graph.symbolic_dims import are_shapes_unified
from scopefuse.graph.tensor_info import MANTISSA_BITS, Array
from scopefuse.semantics.interpreter import Interceptor
from scopefuse.verification.comparison import compute_relative_error, compute_scaled_error

type Evaluator = Callable[[list[Array]], list[Array]]
type Rerun = Callable[[Interceptor], list[Array] | None]
"""Runs a test case under an interceptor. Returns its outputs, or None if the run fails or changes a shape."""

_MIN_EFFECT = 1e-9
"""Smaller relative changes are the rounding of float64."""
_LARGE_LOCAL_EFFECT = 0.1
_MIN_ERROR_RATIO = 100
_FLOAT64_ERROR = 1e-13


@dataclass(eq=False)
class _Mutation:
    node: Node
    input_index: int
    is_bypass: bool
    """Whether the input replaces the member's result. Otherwise the input, a constant, is doubled."""
    has_effect: bool = False

    def __call__(self, node: Node, arrays: list[Array], evaluate: Evaluator) -> list[Array]:
        if node is not self.node:
            return evaluate(arrays)
        index = self.input_index
        if self.is_bypass:
            return [arrays[index]]
        return evaluate([*arrays[:index], arrays[index] * 2, *arrays[index + 1 :]])


class MutationTest:
    """Finds the members that alter the result, but on no test input by more than the tolerance.

    Such a member, an epsilon or a wide clip, nearly is the identity, so those that plainly are not need no full run.
    """

    def __init__(self, steps: Sequence[Node], is_different: Callable[[Rerun, list[Array], list[Array]], bool]) -> None:
        self._is_different = is_different
        self._undetected: dict[Node, list[_Mutation]] = defaultdict(list)
        self._is_first_case = True
        self._has_quantization = any(node.op == "quantize" for node in steps)
        for mutation in _list_mutations(steps):
            self._undetected[mutation.node].append(mutation)

    def observe(self, rerun: Rerun, actual: list[Array], expected: list[Array]) -> None:
        """Discard the mutations that one test case detects."""
        local_effects: dict[_Mutation, float] = defaultdict(float)

        def measure_local_effects(node: Node, arrays: list[Array], evaluate: Evaluator) -> list[Array]:
            results = evaluate(arrays)
            for mutation in self._undetected.get(node, ()):
                effect = compute_scaled_error(np.asarray(results[0]), mutation(node, arrays, evaluate)[0])
                local_effects[mutation] = max(local_effects[mutation], effect)
            return results

        if any(self._undetected.values()):
            rerun(measure_local_effects)
        for mutation, effect in local_effects.items():
            is_obvious = self._is_first_case and effect > _LARGE_LOCAL_EFFECT
            if is_obvious or (effect and self._is_detected(mutation, rerun, actual, expected)):
                self._undetected[mutation.node].remove(mutation)
        self._is_first_case = False

    def check(self) -> None:
        for node, mutations in self._undetected.items():
            for mutation in mutations:
                change = "removing" if mutation.is_bypass else "doubling the constant of"
                reason = f"{change} {node.name} alters the result by less than the tolerance, so it is untested"
                require(not mutation.has_effect, reason, at=node)

    def _is_detected(self, mutation: _Mutation, rerun: Rerun, actual: list[Array], expected: list[Array]) -> bool:
        if (mutated := rerun(mutation)) is None or self._is_different(rerun, actual, mutated):
            return True
        # The reference has the member too if the region matches it far more closely with the member than without.
        errors = [max(map(compute_scaled_error, side, expected, strict=True)) for side in (actual, mutated)]
        if errors[1] > _MIN_ERROR_RATIO * (errors[0] + _FLOAT64_ERROR):
            return True
        pairs = list(zip(actual, mutated, strict=True))
        if self._has_quantization:
            # A quantization hides a small change on all but the few inputs that are close to a step.
            pairs += zip(_trace_quantized(rerun, None), _trace_quantized(rerun, mutation), strict=False)
        mutation.has_effect |= any(compute_relative_error(*pair, slack=0.0) > _MIN_EFFECT for pair in pairs)
        return False


def _trace_quantized(rerun: Rerun, mutation: _Mutation | None) -> list[Array]:
    """Return the arrays that are quantized in a run with `mutation`."""
    traced: list[Array] = []

    def record(node: Node, arrays: list[Array], evaluate: Evaluator) -> list[Array]:
        if node.op == "quantize":
            traced.append(arrays[0])
        return mutation(node, arrays, evaluate) if mutation else evaluate(arrays)

    rerun(record)
    return traced


def _list_mutations(steps: Iterable[Node]) -> Iterator[_Mutation]:
    """Yield the mutations of each elementwise member that computes floats. Repeated blocks are mutated once."""
    visited: set[Hashable] = set()
    for node in steps:
        is_arithmetic = node.kind is OpCategory.ELEMENTWISE and node.op not in ("identity", "cast")
        if not is_arithmetic or node.output.dtype not in MANTISSA_BITS or node.output.facts.known:
            continue
        operands = tuple((port.node.op, port.facts if port.facts.known else None) for port in node.operands)
        if (key := (node.semantics, operands, *(consumer.op for consumer in node.consumers))) in visited:
            continue
        visited.add(key)
        for index, port in enumerate(node.inputs):
            if port and port.dtype == node.output.dtype:
                if port.facts.known:
                    yield _Mutation(node, index, is_bypass=False)
                elif are_shapes_unified(port.facts.shape or (), node.output.facts.shape or ()):
                    yield _Mutation(node, index, is_bypass=True)
