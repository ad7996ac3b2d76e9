"""The scope tree, derived from node names."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

from scopefuse.errors import GraphError, Refusal, require
from scopefuse.graph.call_graph import CallContext
from scopefuse.graph.core import Graph, Node, Port, ScopePath
from scopefuse.graph.region import find_live_ins, find_live_outs

_INDEX = re.compile(r"(?<=.)_[0-9]+$")


class Scope:
    """The nodes whose names share a prefix. Node `a/b` is in scope `a`, even if there is also a scope `a/b`."""

    require = staticmethod(require)

    def __init__(self, name: str = "", parent: Scope | None = None, class_name: str = "") -> None:
        self.name = name
        self.parent = parent
        self.class_name = class_name
        """The module's class, where the exporter records it."""
        self.children: dict[str, Scope] = {}
        self.nodes: list[Node] = []
        """The direct members."""
        self.sub_type = ""
        """The tag of the pattern that matched this scope, while that pattern's pass runs."""
        self.op_counts: Counter[str] = Counter()
        """Nodes at any depth, under both their native and their neutral names."""

    @property
    def path(self) -> str:
        names, scope = [], self
        while scope.parent:
            names.append(scope.name)
            scope = scope.parent
        return "/".join(reversed(names))

    @property
    def last_name(self) -> str:
        """The name without the `_N` suffix that distinguishes repeated layers."""
        return _INDEX.sub("", self.name)

    def walk(self) -> Iterator[Scope]:
        """Yield this scope and its descendants in pre-order."""
        worklist = [self]
        while worklist:
            yield (scope := worklist.pop())
            worklist += reversed(scope.children.values())

    @property
    def descendants(self) -> list[Scope]:
        return list(self.walk())[1:]

    @property
    def all_nodes(self) -> list[Node]:
        return [node for scope in self.walk() for node in scope.nodes]

    @property
    def inputs(self) -> list[Port]:
        """The live-in tensors."""
        return find_live_ins(dict.fromkeys(self.all_nodes))

    @property
    def outputs(self) -> list[Port]:
        """The live-out tensors, graph outputs included."""
        return find_live_outs(dict.fromkeys(self.all_nodes))

    def find(self, op: str) -> list[Node]:
        """Return the nodes, at any depth, with this native or neutral op."""
        return [node for node in self.all_nodes if op in (node.type, node.op)]

    def only(self, op: str) -> Node:
        """Return the only node with this op. Raises `Refusal` if there are none or several."""
        nodes = self.find(op)
        if len(nodes) != 1:
            raise Refusal(f"the scope has {len(nodes)} {op} nodes, not one")
        return nodes[0]

    def __repr__(self) -> str:
        return f"<Scope {self.path or '(root)'}>"


class ScopeTree:
    def __init__(self, *graphs: Graph | CallContext) -> None:
        self.root = Scope()
        self._scopes: dict[Node, Scope] = {}
        for context in graphs:
            graph, path = context if isinstance(context, CallContext) else (context, context.scope)
            graph_scope = _get_or_create_scope(self.root, ((name, "") for name in path))
            for node in graph:
                if not is_virtual(node):
                    scope = _get_or_create_scope(graph_scope, graph.dialect.scopes(node))
                    self._scopes.setdefault(node, scope)
                    scope.nodes.append(node)
        for scope in reversed(list(self)):
            scope.op_counts.update(count_ops(scope.nodes))
            if scope.parent:
                scope.parent.op_counts.update(scope.op_counts)

    def __iter__(self) -> Iterator[Scope]:
        return self.root.walk()

    def __getitem__(self, path: str) -> Scope:
        scope = self.root
        for name in filter(None, path.split("/")):
            if name not in scope.children:
                raise GraphError(f"there is no scope {path!r}")
            scope = scope.children[name]
        return scope

    def scope_of(self, node: Node) -> Scope:
        return self._scopes.get(node, self.root)


def _get_or_create_scope(scope: Scope, path: Iterable[tuple[str, str]]) -> Scope:
    for name, class_name in path:
        if name not in scope.children:
            scope.children[name] = Scope(name, scope, class_name)
        scope = scope.children[name]
    return scope


def count_ops(nodes: Iterable[Node]) -> Counter[str]:
    return Counter(name for node in nodes for name in {node.type, node.op} if name)


def is_virtual(node: Node) -> bool:
    """Return whether `node` is an input or initializer that the file does not list as a node."""
    return node.type.startswith("(")


def find_common_scope(nodes: Iterable[Node]) -> ScopePath:
    """Return the path of the deepest scope that contains all `nodes`."""
    paths = [node.scope for node in nodes if not is_virtual(node)] or [()]
    first, last = min(paths), max(paths)
    return first[: next((depth for depth, name in enumerate(first) if name != last[depth]), len(first))]


def is_in_scope(path: ScopePath, glob: str) -> bool:
    """Return whether `path` or one of its ancestors matches `glob`, such as `*/layer.0` or `encoder`."""
    return any(fnmatchcase("/".join(path[: depth + 1]), glob.strip("/")) for depth in range(len(path)))
