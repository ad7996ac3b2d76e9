"""A GraphDef's function library: reads the reachable functions and links them to their call sites."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from scopefuse.formats.tensorflow import protos
from scopefuse.formats.tensorflow.reader import TensorFlowDialect
from scopefuse.graph.core import Graph, Node
from scopefuse.graph.traversal import breadth_first
from scopefuse.semantics.ops import control_flow

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_BODIES = {
    **dict.fromkeys(CALLS, (control_flow.CALL, ["f"])),
    **dict.fromkeys(("If", "StatelessIf"), (control_flow.IF, ["then_branch", "else_branch"])),
    **dict.fromkeys(("Case", "StatelessCase"), (control_flow.CASE, ["branches"])),
    **dict.fromkeys(("While", "StatelessWhile"), (control_flow.WHILE, ["cond", "body"])),
}


class Library:
    def __init__(self, dialect: TensorFlowDialect) -> None:
        self._dialect = dialect
        self._functions = dialect.signatures.functions
        self.graphs: dict[str, Graph] = {}
        """The functions that were read. The bodies of fused calls are not read."""

    def open(self, main: Graph, exported: Iterable[str]) -> list[Graph]:
        """Read the functions reachable from `main` and `exported`. Return those that may have unknown callers."""
        if not self._functions:
            return []
        entries = [name for name in exported if name in self._functions]
        breadth_first([main, *map(self._read_function, entries)], self._read_callees)
        unread = [function for name, function in self._functions.items() if name not in self.graphs]
        entries += [name for function in unread for node in function.node_def for name in self.list_callees(node)]
        # Grappler may redirect a call to any function that implements the same API.
        apis = {name: api for name, graph in self.graphs.items() if (api := _get_api_name(graph.native))}
        counts = Counter(apis.values())
        entries += [name for name, api in apis.items() if counts[api] > 1]
        return [self.graphs[name] for name in dict.fromkeys(entries) if name in self.graphs]

    def _read_function(self, name: str) -> Graph:
        if name not in self.graphs:
            self.graphs[name] = self._dialect.read_function(self._functions[name])
        return self.graphs[name]

    def _read_callees(self, graph: Graph) -> Iterator[Graph]:
        for node in graph:
            if (names := self.list_callees(node.native)) and "_fused_op" not in node.native.attr:
                yield from map(self._read_function, names)
                self._link_call(node, names)

    def list_callees(self, native: protos.NodeDef | None) -> list[str]:
        """Return the library functions that `native` refers to, by its op or in its attributes."""
        if native is None:
            return []
        names = [native.op]
        if (signature := self._dialect.signatures.get(native.op)) is None or signature.takes_functions:
            names += _list_function_names(native.attr)
        return [name for name in names if name in self._functions]

    def _link_call(self, node: Node, names: list[str]) -> None:
        """Set the bodies of `node`, and its op semantics if it is a well-formed call, branch or loop."""
        op, keys = _BODIES.get(node.type, (None, []))
        attr = node.native.attr
        ordered = [function.name for key in keys if key in attr for function in attr[key].list.func or [attr[key].func]]
        if node.type in self._functions:
            op, ordered = control_flow.CALL, [node.type]
        is_complete = sorted(ordered) == sorted(names) and (op is control_flow.CASE or len(names) == max(len(keys), 1))
        # One argument of a generic function can represent a list of tensors.
        if op and is_complete and not any(self._functions[name].signature.attr for name in names):
            names = ordered
            replaceable = op is control_flow.CALL and _get_api_name(self._functions[names[0]])
            node.semantics, node.op = op(replaceable=True) if replaceable else op(), op.name
        node.bodies = tuple(self.graphs[name] for name in names)


def _get_api_name(function: protos.FunctionDef) -> bytes:
    return bytes(function.attr["api_implements"].s) if "api_implements" in function.attr else b""


def _list_function_names(attrs: Mapping[str, protos.AttrValue]) -> Iterator[str]:
    for key in sorted(attrs):
        for function in [attrs[key].func] if attrs[key].HasField("func") else attrs[key].list.func:
            yield function.name
            yield from _list_function_names(function.attr)
