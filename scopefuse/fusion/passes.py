"""The pass protocol."""

import re
from collections.abc import Collection, Iterable, Sequence

from scopefuse.errors import Refusal
from scopefuse.fusion.result import FusionScopesResult
from scopefuse.fusion.scope_graph import ScopeGraph
from scopefuse.graph.op_schema import Op
from scopefuse.scopes.patterns import Batch, alternatives, count_alternatives, match
from scopefuse.scopes.tree import Scope


class ScopePass:
    """Reads a graph and proposes results; it never edits.

    Give it a `pattern` and a `fuse` method, or override `run` to select across scopes and loose nodes. Make it a
    dataclass, and its fields become options.
    """

    stage: int = 0
    """Passes of one stage see the same graph. A later stage sees their fused ops."""
    enabled: bool = True
    """Whether it runs without `--enable`."""
    overrides: bool = False
    """Whether it is meant to take the place of another plugin's pass of the same name."""
    overridable: bool = False
    """Whether it gives way to another plugin that uses its name, or the name of one of its types."""
    targets: Collection[str] | None = None
    """The targets that it is of use for, if not all."""
    is_requested: bool = False
    """Whether the user names its results, which then become functions where a target would leave them inline."""

    pattern: Batch = ()
    parts: Sequence[Batch] = ()
    """Batches that run before `pattern`, inside-out, to tag the sub-scopes that it counts."""
    ops: Sequence[Op] = ()
    """The definitions of the fused types that it emits. A result of any other type is unchecked."""

    @property
    def name(self) -> str:
        return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", type(self).__name__).lower()

    @property
    def uses_canonical_view(self) -> bool:
        """Whether it sees the graph without no-ops and duplicates. A `fuse` method names nodes, so it sees them all."""
        return type(self).fuse is ScopePass.fuse

    @property
    def summary(self) -> str:
        return (self.__doc__ or "").strip().partition("\n")[0]

    def run(self, graph: ScopeGraph) -> Iterable[FusionScopesResult]:
        for scope in self.select(graph):
            with graph.attempt(scope):
                result = self.fuse(scope)
                if not result.scopes and not result.nodes:
                    result.scopes = [scope.path]
                yield result

    def select(self, graph: ScopeGraph) -> list[Scope]:
        """The scopes that match. Those that miss by a single feature are noted for `explain`."""
        for scope in graph.tree:
            scope.sub_type = ""
        found = match(graph.tree, *self.parts, self.pattern)
        related: set[Scope | None] = {below for scope in found for below in scope.walk()}
        for scope in reversed(list(graph.tree)):
            if scope in related or self._nearly_matches(scope, graph):
                related.add(scope.parent)
        return found

    def fuse(self, scope: Scope) -> FusionScopesResult:
        """The result for a selected scope. Raise `Refusal`, or call `scope.require`, to decline it."""
        raise NotImplementedError(f"{type(self).__name__} must define fuse or run")

    def _nearly_matches(self, scope: Scope, graph: ScopeGraph) -> bool:
        for pattern in alternatives(self.pattern):
            if sum(bool(count_alternatives(scope.op_counts, op)) for op in pattern.ops) * 2 > len(pattern.ops):
                match list(pattern.mismatches(scope)):
                    case [feature]:
                        graph.decline(scope, Refusal(f"the scope {feature}", near=False))
                        return True
        return False
