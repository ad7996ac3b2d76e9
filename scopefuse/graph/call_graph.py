"""The call graph of a model, and the scope of each graph under each of its callers."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

from scopefuse.errors import ModelError
from scopefuse.graph.core import Graph, Node, ScopePath
from scopefuse.graph.traversal import depth_first
from scopefuse.limits import check_limit

MAX_DEPTH = 100
# The number of call paths can be exponential in the file size.
MAX_CALL_CONTEXTS = 100_000


class CallContext(NamedTuple):
    """A graph under the scope of one of its callers."""

    graph: Graph
    scope: ScopePath


class CallGraph:
    """`entries` are the graphs that are run from outside the model."""

    def __init__(self, entries: Sequence[Graph]) -> None:
        self.entries = entries
        self.callers: dict[Graph, list[Node]] = {}
        """For each reachable graph, its nodes that have bodies."""
        self._heights: dict[Graph, int] = {}
        for graph in reversed(entries):
            self._compute_height(graph, 0)
        self.order = list(reversed(self._heights))
        """The reachable graphs in topological order, callers first."""
        uses = Counter([*entries, *(body for nodes in self.callers.values() for node in nodes for body in node.bodies)])
        self.shared = {graph for graph, count in uses.items() if count > 1}

    def _compute_height(self, graph: Graph, depth: int) -> int:
        if graph in self.callers and graph not in self._heights:
            raise ModelError(f"function {graph.name} calls itself, and recursion is not supported")
        if depth + self._heights.get(graph, 0) > MAX_DEPTH:
            raise ModelError(f"functions and bodies nest more than {MAX_DEPTH} deep, at {graph.name}")
        if graph not in self._heights:
            nodes = self.callers[graph] = [node for node in graph if node.bodies]
            heights = [
                self._compute_height(body, depth + 1) for node in reversed(nodes) for body in reversed(node.bodies)
            ]
            self._heights[graph] = max(heights, default=-1) + 1
        return self._heights[graph]

    def list_contexts(self, roots: Iterable[Graph], hidden: Iterable[Node] = ()) -> list[CallContext]:
        """Return the call contexts reachable from `roots` without passing a `hidden` node, callers first."""
        hidden = set(hidden)
        contexts: list[CallContext] = []

        @cache
        def list_callees(graph: Graph) -> list[tuple[Graph, ScopePath]]:
            callers = (node for node in self.callers[graph] if node not in hidden)
            return [(body, _get_relative_scope(node, body)) for node in callers for body in node.bodies]

        def expand(context: CallContext) -> list[CallContext]:
            contexts.append(context)
            check_limit(len(contexts), MAX_CALL_CONTEXTS, "call contexts")
            return [CallContext(body, context.scope + path) for body, path in list_callees(context.graph)]

        depth_first([CallContext(root, ()) for root in roots], expand)
        return contexts


def _get_relative_scope(caller: Node, body: Graph) -> ScopePath:
    """Return the scope path of `body`, relative to the graph of `caller`."""
    dialect = caller.graph.dialect
    path = tuple(name for name, _ in dialect.scopes(caller))
    label = caller.path.rpartition("/")[2]
    # TensorFlow names a call after its op type, which is not a useful scope name.
    if label and not (caller.type.endswith("PartitionedCall") and label.startswith(caller.type)):
        path += (label,)
    # Most exporters give the nodes of a body their full names.
    if path and any(scopes[0][0] == path[0] for node in body if (scopes := dialect.scopes(node))):
        return ()
    return path
