"""Finding nodes by a regular expression over their names, without scanning the graph for each rule."""

import re
from bisect import bisect_left, insort
from collections.abc import Callable, Iterable
from itertools import takewhile

from scopefuse.errors import Refusal
from scopefuse.graph.core import Graph, Node
from scopefuse.scopes.tree import is_virtual

_LITERAL_PREFIX = re.compile(r"\^?((?:(?:[^\\.^$*+?{}\[\]()|]|\\\W)(?![*?{]))*)")


class NameIndex:
    """The nodes of a graph, sorted by name and by qualified name. It follows the fusions in that graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._nodes = list(graph)
        self._indexed = set(graph)
        self._entries = sorted((name, index) for index, node in enumerate(graph) for name in _list_names(node))

    def find(self, pattern: str) -> list[Node]:
        """Return the nodes with a name whose start matches `pattern`, in the order of the graph."""
        self._add_new_nodes()
        match, prefix, indices = _compile_pattern(pattern), _find_literal_prefix(pattern), set()
        for position in range(bisect_left(self._entries, (prefix,)), len(self._entries)):
            name, index = self._entries[position]
            if not name.startswith(prefix):
                break
            if match(name):
                indices.add(index)
        return [self._nodes[index] for index in sorted(indices) if self._nodes[index] in self.graph]

    def _add_new_nodes(self) -> None:
        added = list(takewhile(lambda node: node not in self._indexed, reversed(self.graph.nodes.values())))
        for node in reversed(added):
            for name in _list_names(node):
                insort(self._entries, (name, len(self._nodes)))
            self._nodes.append(node)
            self._indexed.add(node)


def get_qualified_name(node: Node) -> str:
    """Return the node's name prefixed with its scopes, which names in dynamo exports and functions omit."""
    return "/".join([*node.scope, node.path.rpartition("/")[2]])


def filter_nodes_by_name(nodes: Iterable[Node], pattern: str) -> list[Node]:
    match = _compile_pattern(pattern)
    return [node for node in nodes if any(map(match, _list_names(node)))]


def _list_names(node: Node) -> set[str]:
    return set() if is_virtual(node) else {node.name, get_qualified_name(node)}


def _compile_pattern(pattern: str) -> Callable[[str], object]:
    try:
        return re.compile(pattern).match
    except re.error as error:
        raise Refusal(f"{pattern!r} is not a regular expression: {error}") from error


def _find_literal_prefix(pattern: str) -> str:
    """Return text that every match of `pattern` starts with."""
    prefix = None if "|" in pattern or "(?#" in pattern else _LITERAL_PREFIX.match(pattern)
    return re.sub(r"\\(\W)", r"\1", prefix[1]) if prefix else ""
