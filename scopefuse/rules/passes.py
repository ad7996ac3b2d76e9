"""Rules as passes. Each has a stage of its own, before those of the plugins, so they apply in the order given."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from scopefuse.errors import Refusal
from scopefuse.fusion.fused_node import PassId
from scopefuse.fusion.passes import ScopePass
from scopefuse.fusion.result import FusionScopesResult
from scopefuse.fusion.scope_graph import ScopeGraph
from scopefuse.graph.cache import CacheTable
from scopefuse.graph.core import Graph
from scopefuse.graph.op_schema import Attributes
from scopefuse.graph.region import Region
from scopefuse.rules import matching
from scopefuse.rules.names import NameIndex
from scopefuse.rules.schema import GeneralRule, PointsRule, Rule, RuleSource, ScopeRule, load
from scopefuse.rules.selection import ScopeSelector

Entry = tuple[PassId, ScopePass]

_NAME_INDEXES = CacheTable[Graph, NameIndex]()


class _RulePassBase(ScopePass):
    is_requested = True
    uses_canonical_view = False
    mismatch: Refusal | None = None
    """The mismatch in the first graph. It is reported only if no other graph matches either."""
    matched = False


class _RulePass(_RulePassBase):
    def __init__(self, rule: Rule, matcher: Callable[[NameIndex], Region]) -> None:
        self._rule = rule
        self._matcher = matcher

    def run(self, graph: ScopeGraph) -> Iterator[FusionScopesResult]:
        indexes = graph.run_cache[_NAME_INDEXES]
        if graph.graph not in indexes:
            indexes[graph.graph] = NameIndex(graph.graph)
        try:
            region = self._matcher(indexes[graph.graph])
        except matching.NoMatch as refusal:
            self.mismatch = self.mismatch or refusal
        except Refusal as refusal:
            self.matched = True
            graph.decline("/".join(getattr(refusal.at, "scope", ())), refusal)
        else:
            self.matched = True
            yield FusionScopesResult.of(region, self._rule.op or self._rule.id, self._rule.custom_attributes)


class _WrapPass(_RulePassBase):
    def __init__(self, request: str) -> None:
        self._selector = ScopeSelector(request, "--wrap")
        self.mismatch = self._selector.mismatch

    def run(self, graph: ScopeGraph) -> Iterator[FusionScopesResult]:
        for scope, op in self._selector.select_scopes(graph.tree.root, graph.ops):
            self.matched = True
            with graph.attempt(scope):
                region = matching.create_closed_region(scope.all_nodes)
                yield FusionScopesResult.of(region, op, name=f"{scope.path}/{op}")


class RuleSet:
    """The rules of one run. A `general` entry enables and configures the pass that its id names."""

    def __init__(self, sources: Iterable[RuleSource], wrap: Sequence[str], plugin_passes: Sequence[Entry]) -> None:
        names = {key: pass_id.name for pass_id, p in plugin_passes for key in (type(p).__name__, pass_id.name)}
        self.passes: list[tuple[PassId, _RulePassBase]] = []
        self.pass_options: dict[str, Attributes] = {}
        """The options of each pass that an entry turns on."""
        for file, rule in load(sources):
            if isinstance(rule, GeneralRule) and rule.id in names:
                self.pass_options[names[rule.id]] = rule.custom_attributes
            else:
                self.passes += [(PassId(rule.id, file), _RulePass(rule, matcher)) for matcher in _create_matchers(rule)]
        self.passes += [(PassId("wrap", "--wrap"), _WrapPass(request)) for request in wrap]
        first_stage = min((scope_pass.stage for _, scope_pass in plugin_passes), default=0) - len(self.passes)
        for stage, (_, scope_pass) in enumerate(self.passes, first_stage):
            scope_pass.stage = stage

    def report_mismatches(self, main: ScopeGraph) -> None:
        for pass_id, scope_pass in self.passes:
            if scope_pass.mismatch and not scope_pass.matched:
                main.origin = pass_id
                main.decline("", scope_pass.mismatch)


def _create_matchers(rule: Rule) -> list[Callable[[NameIndex], Region]]:
    if isinstance(rule, ScopeRule):
        return [partial(matching.match_scope_rule, rule, instance) for instance in rule.instances]
    return [partial(matching.match_points_rule, rule) if isinstance(rule, PointsRule) else _reject_general_rule]


def _reject_general_rule(names: NameIndex) -> Region:
    raise matching.NoMatch("skipped: a general rule needs a pass of that name, and no plugin has one")
