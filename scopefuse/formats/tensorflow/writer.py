"""Writes edited graphs back to TensorFlow's messages. Unedited nodes stay as they were read."""

from collections.abc import Mapping, MutableSequence

from scopefuse.formats.tensorflow import protos
from scopefuse.formats.tensorflow.reader import TensorFlowDialect
from scopefuse.graph.core import Graph, Node, Port
from scopefuse.scopes.tree import is_virtual

COLOCATION_PREFIX = b"loc:@"


class Writer:
    """`replacements` maps each removed node's name to the node that replaced it."""

    def __init__(self, graph: Graph, dialect: TensorFlowDialect, replacements: Mapping[str, Node]) -> None:
        self._graph = graph
        self._dialect = dialect
        self._replacements = replacements
        self._in_function = hasattr(graph.native, "node_def")

    def write_back(self) -> None:
        graph, native = self._graph, self._graph.native
        nodes = [self._update_node_def(node) for node in graph if not is_virtual(node)]
        field = native.node_def if self._in_function else native.node
        del field[:]
        field.extend(nodes)
        if self._in_function:
            # Outputs beyond the results are tensors that only have to keep their names.
            for arg, port in zip(native.signature.output_arg, graph.outputs, strict=False):
                native.ret[arg.name] = self._format_reference(port)
            self._update_control_results(native)

    def _update_control_results(self, function: protos.FunctionDef) -> None:
        """Update the control results. Several may now be one fused node, which can be listed only once."""
        keys = {self._resolve_name(name) or name: key for key, name in sorted(function.control_ret.items())}
        function.control_ret.clear()
        function.control_ret.update({key: name for name, key in keys.items()})
        control_outputs = function.signature.control_output
        control_outputs[:] = [key for key in control_outputs if key in function.control_ret]

    def _resolve_name(self, name: str) -> str | None:
        """Return the name of the node that is or replaces `name`, or None if it was deleted."""
        while name not in self._graph.nodes and name in self._replacements and self._replacements[name].name != name:
            name = self._replacements[name].name
        return name if name in self._graph.nodes else None

    def _format_reference(self, port: Port) -> str:
        node = port.node
        if not self._in_function or is_virtual(node):
            return f"{node.name}:{port.index}" if port.index else node.name
        signature = self._dialect.signatures.get(node.type)
        return f"{node.name}:{signature.output_names(node.native)[port.index] if signature else port.name}"

    def _update_node_def(self, node: Node) -> protos.NodeDef:
        native: protos.NodeDef = node.native
        native.name = node.name
        inputs = [self._format_reference(port) for port in node.inputs if port]
        inputs += [f"^{predecessor.name}" for predecessor in node.control_inputs]
        if native.input != inputs and (self._in_function or [n.removesuffix(":0") for n in native.input] != inputs):
            native.input[:] = inputs
        if "_class" in native.attr and self._replacements:
            self._update_colocation(node, native.attr["_class"].list.s)
        if node.control_outputs and "_fused_op" in native.attr and "f" in native.attr:
            self._add_control_results(native.attr["f"].func.name)
        return native

    def _add_control_results(self, name: str) -> None:
        """Make the results of function `name` control results: after inlining, control edges depend only on those."""
        if (function := self._dialect.signatures.functions.get(name)) is not None:
            results = {reference.partition(":")[0] for reference in function.ret.values() if ":" in reference}
            for result in sorted(results - set(function.control_ret.values())):
                function.signature.control_output.append(key := f"result_{len(function.control_ret)}")
                function.control_ret[key] = result

    def _update_colocation(self, node: Node, groups: MutableSequence[bytes]) -> None:
        """Update the colocation groups of `node`: a dangling name fails the import."""
        kept = []
        for group in groups:
            if not group.startswith(COLOCATION_PREFIX):
                kept.append(group)
            elif name := self._resolve_name(group[len(COLOCATION_PREFIX) :].decode(errors="replace")):
                kept.append(COLOCATION_PREFIX + name.encode())
        groups[:] = dict.fromkeys(kept)
        if not groups:
            del node.native.attr["_class"]
