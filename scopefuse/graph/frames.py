"""Under which conditions each tensor exists, in a graph whose loops and branches are made of Switch and Merge."""

from collections import defaultdict
from collections.abc import Hashable, Iterable

from scopefuse.graph.core import Graph, Node, Port, is_back_edge

Context = frozenset[Hashable]
"""The names of the loop frames around a tensor, and a (predicate, side) pair for each branch that it is in."""

OUTERMOST: Context = frozenset()


class Frames:
    def __init__(self, graph: Graph) -> None:
        self._contexts: dict[Port | Node, Context] = {}
        self._parent_contexts: dict[Hashable, Context] = {}
        self._depths: dict[Hashable, int] = {}
        self.loops: dict[Hashable, list[Node]] = defaultdict(list)
        """The nodes of each frame, from its Enters to its Exits, inner frames included."""
        if any(node.op in ("enter", "switch") for node in graph):
            for node in graph.sorted():
                self._assign_context(node)

    def __bool__(self) -> bool:
        return bool(self._contexts)

    def get_context(self, *items: Port | Node) -> Context:
        """Return the context in which all of `items` exist."""
        return OUTERMOST.union(*(self._contexts.get(item, OUTERMOST) for item in items))

    def adopt(self, nodes: Iterable[Node], context: Context) -> None:
        """Assign `context` to new `nodes`, which neither enter nor leave a loop or a branch."""
        if context:
            for node in nodes:
                self._contexts[node] = context
                self._contexts.update(dict.fromkeys(node.outputs, context))

    def innermost(self, context: Iterable[Hashable]) -> Hashable | None:
        return max((part for part in context if part in self._depths), key=self._depths.__getitem__, default=None)

    def _assign_context(self, node: Node) -> None:
        inputs = [port for port in node.inputs if port and not is_back_edge(port.node, node)]
        context = self.get_context(*inputs, *node.control_inputs)
        if node.op == "merge" and inputs:
            context = frozenset.intersection(*(self.get_context(port) for port in inputs))
        elif node.op == "enter":
            frame = node.arguments["frame"]
            self._parent_contexts[frame] = self._parent_contexts.get(frame, OUTERMOST) | context
            self._depths[frame] = sum(part in self._depths for part in context)
            context |= {frame}
        for part in context:
            if part in self._depths:
                self.loops[part].append(node)
        if node.op == "exit":
            context = self._parent_contexts.get(self.innermost(context), context)
        self._contexts[node] = context
        for port in node.outputs:
            self._contexts[port] = context | {(_get_predicate(node), port.index)} if node.op == "switch" else context


def _get_predicate(switch: Node) -> Port | None:
    return (port := switch.inputs[-1]) and port.skip_identities()
