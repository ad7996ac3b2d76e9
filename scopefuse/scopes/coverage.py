"""Which scopes a set of nodes covers whole."""

from collections import Counter
from collections.abc import Iterable

from scopefuse.graph.core import Graph, Node, ScopePath
from scopefuse.matching.predicates import is_no_op
from scopefuse.scopes.tree import is_virtual


class ScopeCoverage:
    """Counts only the nodes that compute on data: not no-ops, nor the arithmetic on weights and sizes."""

    def __init__(self, graph: Graph) -> None:
        self._paths = {node: node.scope[len(graph.scope) :] for node in graph if _computes_on_data(node)}
        self._totals = self._count_by_scope(self._paths)
        self._prefix = graph.scope

    def find_covered(self, members: Iterable[Node], original_nodes: Iterable[Node]) -> list[str]:
        """Return the scopes around `members` that had no nodes but `original_nodes` when this object was created.

        `original_nodes` are the members, with the bodies of fused ones in their place.
        """
        counts = self._count_by_scope(original_nodes)
        covered = [self._prefix + path for path, count in counts.items() if count == self._totals[path]]
        scopes = {node.scope for node in members} if covered else ()
        return ["/".join(path) for path in covered if any(scope[: len(path)] == path for scope in scopes)]

    def _count_by_scope(self, nodes: Iterable[Node]) -> dict[ScopePath, int]:
        totals: dict[ScopePath, int] = {}
        for path, count in Counter(filter(None, map(self._paths.get, nodes))).items():
            for depth in range(1, len(path) + 1):
                totals[path[:depth]] = totals.get(path[:depth], 0) + count
        return totals


def _computes_on_data(node: Node) -> bool:
    if not node.inputs or is_virtual(node):
        return False
    return any(not port.facts.weight and port.facts.value is None for port in node.outputs) and not is_no_op(node)
