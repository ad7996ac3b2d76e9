"""Assertions about one pass. It runs alone, but installed plugins still provide op mappings and lowerings."""

import copy
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from scopefuse.api import FusedModel, fuse, open_model
from scopefuse.formats.detection import ModelSource
from scopefuse.fusion.model import Model
from scopefuse.fusion.passes import ScopePass
from scopefuse.fusion.result import FusionScopesResult
from scopefuse.graph.tensor_info import Array
from scopefuse.registry import Registry
from scopefuse.report.records import Report
from scopefuse.runtime.comparison import Difference, compare
from scopefuse.testing.mutation import Mutant, mutants

Tested = ScopePass | type[ScopePass]


def assert_fuses(
    tested: Tested,
    model: ModelSource,
    *,
    count: int | None = None,
    feeds: Mapping[str, Array] | None = None,
    run: bool = True,
    **settings: Any,
) -> list[FusionScopesResult]:
    """Assert that a pass fuses `count` layers (by default at least one), and return its results.

    The outputs must stay the same on `feeds` or on random inputs, the report must round-trip through JSON, and a second
    run must change nothing. `settings` go to `fuse`; `after` names passes that run as well.
    """
    __tracebackhide__ = True
    harness = _PassHarness(tested, **settings)
    fused = harness.fuse(model)
    results = harness.results(fused)
    if len(results) != count if count is not None else not results:
        expected = "some" if count is None else count
        raise AssertionError(f"{harness.name} fused {len(results)} layers, not {expected}\n{fused.explain()}")
    # The driver discards a lowering that fails verification, so the outputs alone would not show it.
    if notes := [fusion.note for fusion in fused.report.fusions if fusion.note.startswith("the lowering of ")]:
        raise AssertionError(notes[0])
    if run and (difference := _describe_mismatches(fused.check(feeds))):
        raise AssertionError(f"fusing changed the model: {difference}")
    saved = fused.report.model_dump_json()
    if Report.model_validate_json(saved).model_dump_json() != saved:
        raise AssertionError("the report does not round-trip through JSON")
    # A layer that keeps its original nodes is found by every run.
    for fusion in harness.fuse(fused.model).report.fusions:
        if fusion.pass_name == harness.name and fusion.became != "inline":
            raise AssertionError(f"a second run fused {fusion.result.name} again")
    return results


def assert_refuses(tested: Tested, model: ModelSource, *, because: str = "", **settings: Any) -> None:
    """Assert that a pass fuses nothing, and that one of its reasons contains `because`."""
    __tracebackhide__ = True
    harness = _PassHarness(tested, **settings)
    fused = harness.fuse(model)
    if results := harness.results(fused):
        raise AssertionError(f"{harness.name} fused {results[0].name}")
    reasons = [refusal.reason for refusal in fused.report.refusals if refusal.pass_name == harness.name]
    if because and not any(because in reason for reason in reasons):
        raise AssertionError(f"{harness.name} fused nothing, but not because it {because!r}\n{fused.explain()}")


def assert_refuses_lookalikes(
    tested: Tested, model: ModelSource, *, feeds: Mapping[str, Array] | None = None, **settings: Any
) -> list[Mutant]:
    """Mutate each op and scalar of the first fused layer, assert that the pass detects it, and return the mutants.

    The pass may reject a mutant, or return other attributes such as another epsilon. It must not return the original's
    result for a mutant that computes something else.
    """
    __tracebackhide__ = True
    harness = _PassHarness(tested, **settings)
    original = next(iter(harness.results(fused := harness.fuse(model))), None)
    if original is None:
        raise AssertionError(f"{harness.name} does not fuse the original\n{fused.explain()}")
    members = {node.name for node in harness.open(model).main if fused.graphs[0].owner(node.name) == original}
    if not (all_mutants := list(mutants(model, members))):
        raise AssertionError(f"the main graph has no mutable member of {original.name}")
    for mutant in all_mutants:
        if _get_signature(harness.fuse(mutant.model), mutant.node) != _get_signature(fused, mutant.node):
            continue
        if mismatch := _describe_mismatches(compare(harness.open(model), harness.open(mutant.model), feeds)):
            raise AssertionError(f"{harness.name} takes {mutant.description} for the same {original.op}: {mismatch}")
    return all_mutants


def _get_signature(fused: FusedModel, member: str) -> object:
    """Return the op, attributes, inputs and size of the fusion that contains the node `member`, or None."""
    graph = fused.graphs[0]
    for fusion in graph.fusions:
        if (result := fusion.result) is graph.owner(member):
            inputs = list(map(repr, fusion.region.inputs))
            return result.op, result.attrs, result.inner_nodes, inputs, len(fusion.region.members)
    return None


class _PassHarness:
    def __init__(
        self, tested: Tested, after: Collection[str] = (), plugins: Iterable[object] = (), **settings: Any
    ) -> None:
        tested_pass = copy.copy(tested() if isinstance(tested, type) else tested)
        object.__setattr__(tested_pass, "overrides", True)
        self.name = tested_pass.name
        self._registry = Registry(plugins := list(plugins))
        others = [entry for entry in self._registry.passes if entry[0].name != tested_pass.name or entry[1].overrides]
        defined = {op.name: op for op in tested_pass.ops}
        # A type has one definition and a pass name one overrider, so plugins that conflict are disabled.
        conflicts = {
            pass_id.plugin
            for pass_id, scope_pass in others
            if pass_id.name == tested_pass.name or any(defined.get(op.name, op) is not op for op in scope_pass.ops)
        }
        disabled = [other.name for other, _ in others if other.plugin not in conflicts and other.name not in after]
        self._settings: dict[str, Any] = {
            "plugins": [tested_pass, *plugins],
            "enable": [tested_pass.name, *after],
            "disable": [*conflicts, *disabled],
        }
        self._settings |= settings

    def fuse(self, model: ModelSource) -> FusedModel:
        return fuse(model, **self._settings)

    def results(self, fused: FusedModel) -> list[FusionScopesResult]:
        return [fusion.result for fusion in fused.report.fusions if fusion.pass_name == self.name]

    def open(self, model: ModelSource) -> Model:
        return open_model(model, self._registry, self._settings.get("outputs", ()), self._settings.get("input_shapes"))


def _describe_mismatches(differences: list[Difference]) -> str:
    return ", ".join(f"{d.output} differs by {d.largest:.2g}" for d in differences if not d.acceptable)
