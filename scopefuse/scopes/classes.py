"""Classes of structurally equal scopes, so that work on one serves for all."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from scopefuse.graph.core import Node, sort_topologically
from scopefuse.graph.region import find_live_outs, fingerprint
from scopefuse.scopes.tree import Scope


@dataclass(frozen=True)
class ScopeClass:
    """Scopes with equal ops, wiring, types, shapes and small constants. Their names and weights may differ."""

    nodes: dict[Scope, list[Node]]
    """The nodes of each scope, constants aside, in topological order. Nodes at one index correspond."""

    @property
    def representative(self) -> Scope:
        return next(iter(self.nodes))

    def map_nodes(self, scope: Scope) -> dict[Node, Node]:
        """Return the node of `scope` that corresponds to each node of the representative."""
        return dict(zip(self.nodes[self.representative], self.nodes[scope], strict=True))


def classify_scopes(scopes: Iterable[Scope]) -> list[ScopeClass]:
    classes: dict[Hashable, dict[Scope, list[Node]]] = defaultdict(dict)
    for scope in scopes:
        nodes = sort_topologically(node for node in scope.all_nodes if not node.is_constant)
        classes[fingerprint(nodes, find_live_outs(dict.fromkeys(nodes)))][scope] = nodes
    return [ScopeClass(nodes) for nodes in classes.values()]
