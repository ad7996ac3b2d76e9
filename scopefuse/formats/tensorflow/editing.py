"""The TensorFlow half of the editor."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Self

import numpy as np

from scopefuse.backend.builder import Builder, InsertionPoint
from scopefuse.errors import GraphError
from scopefuse.formats.editing import NativeEdits
from scopefuse.formats.tensorflow import protos
from scopefuse.formats.tensorflow.builder import TensorFlowBuilder
from scopefuse.formats.tensorflow.model import GraphDefModel
from scopefuse.formats.tensorflow.protos import DTypeAttribute
from scopefuse.formats.tensorflow.writer import COLOCATION_PREFIX
from scopefuse.formats.wire import ByteSource
from scopefuse.graph.core import Graph, Node, Port
from scopefuse.graph.op_schema import CONSTANT, INPUT, Attributes, OpMapping
from scopefuse.graph.tensor_info import TensorInfo
from scopefuse.graph.traversal import breadth_first
from scopefuse.scopes.tree import is_virtual

_NAME = re.compile(r"[A-Za-z0-9.][A-Za-z0-9_./>-]*")


class TensorFlowEdits(NativeEdits):
    has_control_edges = True
    model: GraphDefModel

    def __init__(self, model: GraphDefModel) -> None:
        self.model, self.payloads = model, model.payloads
        self._program = model.programs[0]
        # Colocation and control results refer to nodes by name, outside `input`.
        graphs = (model.main, *self._program.library.graphs.values())
        self._nodes_by_saved_name = {graph: dict(graph.nodes) for graph in graphs}

    @classmethod
    def new(cls, native_ops: Mapping[str, OpMapping] | None = None) -> Self:
        # The reader rejects a file without nodes as malformed.
        seed = protos.GraphDef(node=[protos.NodeDef(name="seed", op="NoOp")])
        seed.versions.producer = 27
        edits = cls(GraphDefModel(ByteSource(seed.SerializeToString()), native_ops or {}))
        edits.forget_outputs()
        edits.model.main.remove(list(edits.model.main))
        return edits

    def create_empty(self) -> Self:
        empty = self.new()
        empty._program.graph_def.versions.CopyFrom(self._program.graph_def.versions)
        return empty

    def forget_outputs(self) -> None:
        graph = self.model.main
        graph.set_inputs(graph.sink, [])
        for node in graph.sink.control_inputs:
            graph.remove_control(node, graph.sink)

    def check_name(self, name: str) -> None:
        if not _NAME.fullmatch(name):
            raise GraphError(f"TensorFlow does not allow the name {name!r}")

    def has_named_outputs(self, graph: Graph) -> bool:
        return graph is self.model.main

    def create_node(
        self, builder: Builder, type: str, inputs: Sequence[Port | None], outputs: int | None, attrs: Attributes
    ) -> Node:
        assert isinstance(builder, TensorFlowBuilder)
        ports = [port for port in inputs if port]
        if len(ports) != len(inputs):
            raise GraphError("a TensorFlow node cannot skip an input")
        native, count = self._create_node_def(type, ports, attrs)
        count = count if outputs is None else outputs
        node = builder.create_node(type, ports, count, **self._complete_attributes(type, ports, attrs))
        node.native.CopyFrom(native)
        self.refresh_semantics(node)
        return node

    def _create_node_def(
        self, type: str, inputs: Sequence[Port], attrs: Attributes, base: Mapping[str, protos.AttrValue] | None = None
    ) -> tuple[protos.NodeDef, int]:
        """Return a validated NodeDef and its output count. `base` has the attribute messages to start from."""
        native, signature = protos.NodeDef(op=type, attr=base), self._program.dialect.signatures.get(type)
        protos.set_attributes(native, self._complete_attributes(type, inputs, attrs))
        if signature is None:
            return native, 1
        for attr in signature.op_def.attr:
            if attr.name not in native.attr and attr.name not in signature.defaults:
                raise GraphError(f"{type} needs the attribute {attr.name}")
            if attr.type == "shape" and attr.name in attrs:
                protos.write_shape(native.attr[attr.name].shape, attrs[attr.name])
        if (expected_count := len(signature.input_types(native))) != len(inputs):
            raise GraphError(f"{type} takes {expected_count} inputs, not {len(inputs)}")
        return native, len(signature.output_names(native))

    def _complete_attributes(self, type: str, inputs: Sequence[Port], attrs: Attributes) -> Attributes:
        """Convert `attrs` to the types in the op's definition, and add the dtypes and counts that `inputs` imply."""
        if (signature := self._program.dialect.signatures.get(type)) is None:
            return dict(attrs)
        arguments, implied, index = signature.op_def.input_arg, dict[str, object](), 0
        for argument in arguments:
            variadic = argument.number_attr or argument.type_list_attr
            count = max(0, attrs.get(argument.number_attr, len(inputs) - len(arguments) + 1)) if variadic else 1
            dtypes = [port.dtype for port in inputs[index : index + count]]
            index += count
            implied[argument.number_attr], implied[argument.type_list_attr] = count, dtypes if all(dtypes) else None
            implied[argument.type_attr] = implied.get(argument.type_attr) or next(iter(dtypes), None)
        typed: Attributes = {name: value for name, value in {**implied, **attrs}.items() if name and value is not None}
        for attr in signature.op_def.attr:
            if attr.name in typed and attr.type in ("type", "list(type)"):
                if unknown := set(np.ravel(typed[attr.name]).tolist()) - protos.DTYPE_CODES.keys():
                    raise GraphError(f"TensorFlow has no type {unknown.pop()!r}")
                typed[attr.name] = DTypeAttribute(typed[attr.name])
            elif attr.name in typed and attr.type == "float":
                typed[attr.name] = float(typed[attr.name])
        return typed

    def create_input(self, name: str, info: TensorInfo, template: Node | None = None) -> Port:
        graph = self.model.main
        if info.dtype not in protos.DTYPE_CODES:
            raise GraphError(f"the type of {name} is unknown")
        native = protos.NodeDef(op="Placeholder", device=template.device if template else "")
        protos.set_attributes(native, {"dtype": DTypeAttribute(info.dtype)})
        protos.write_shape(native.attr["shape"].shape, info.shape)
        defaults = []
        if template and template.type == "PlaceholderWithDefault" and template.operands[0].node.is_constant:
            builder = self.model.builder(graph)
            builder.site, native.op = InsertionPoint(f"{name}/default", (), None), template.type
            defaults = [builder.constant(template.constant(0), info.dtype)]
        if template and template.native is not None:
            for key in {"_handle_dtypes", "_handle_shapes"}.intersection(template.native.attr):
                native.attr[key].CopyFrom(template.native.attr[key])
        node = graph.add(Node(graph.unique_name(name), native.op, defaults, 1, INPUT, native))
        node.device, node.output.facts = native.device, TensorInfo.intern(info.dtype, info.shape)
        graph.inputs.append(node)
        return node.output

    def create_output(self, port: Port, name: str) -> None:
        graph = self.model.main
        if name and name != port.node.name:
            self.check_new_name(graph, name)
            port = self.create_node(self.model.builder(graph), "Identity", [port], 1, {}).output
            graph.rename(port.node, name)
        graph.append_input(graph.sink, port)

    def update(self, node: Node, type: str, device: str, attrs: Attributes) -> None:
        kept = {name: value for name, value in node.native.attr.items() if type == node.type or name == "_class"}
        native, count = self._create_node_def(type, [port for port in node.inputs if port], attrs, kept)
        if self._program.dialect.signatures.get(type):
            if used_port := next((port for port in node.outputs[count:] if port.uses), None):
                raise GraphError(f"{used_port} has consumers, and {type} has no such output")
            node.outputs[count:] = [Port(node, index) for index in range(len(node.outputs), count)]
        node.type, node.device, node.native, native.device = type, device, native, device
        node.semantics = None
        self.refresh_semantics(node)

    def refresh_semantics(self, node: Node) -> None:
        if node.semantics not in (INPUT, CONSTANT):
            node.semantics = self._program.dialect.semantics(node.native, len(node.inputs), len(node.outputs))
            node.op = node.semantics.op.name if node.semantics else ""

    def sync_name(self, node: Node) -> None:
        """Nothing to do until `finish`, which updates all references at once."""

    def check_importable(self, nodes: Sequence[Node], source: Self) -> None:
        functions = self._program.dialect.signatures.functions
        for function in source._find_callees(node.native for node in nodes) if source is not self else ():
            name = function.signature.name
            if name in functions and self.materialize(functions[name]) != source.materialize(function):
                raise GraphError(f"the models have different functions named {name}")

    def import_nodes(self, copies: Sequence[Node], source: Self) -> None:
        signatures = self._program.dialect.signatures
        for node in copies:
            node.native = node.native if source is self else source.materialize(node.native)
            for name in [name for name in node.native.attr if name.startswith(("_class", "_tpu_replicate"))]:
                del node.native.attr[name]
        for function in source._find_callees(node.native for node in copies):
            if (name := function.signature.name) not in signatures.functions:
                signatures.functions[name] = self._program.graph_def.library.function.add()
                signatures.functions[name].CopyFrom(source.materialize(function))

    def _find_callees(self, natives: Iterable[protos.NodeDef]) -> list[protos.FunctionDef]:
        """Return the functions that `natives` refer to, transitively."""
        functions = self._program.dialect.signatures.functions

        def list_callees(nodes: Iterable[protos.NodeDef]) -> list[str]:
            return [name for node in nodes for name in self._program.library.list_callees(node)]

        names = breadth_first(list_callees(natives), lambda name: list_callees(functions[name].node_def))
        return [functions[name] for name in names]

    def finish(self, stale: Collection[Node]) -> None:
        for node in stale:
            if not is_virtual(node):
                node.native.attr.pop("_output_shapes", None)
        for graph, saved_nodes in self._nodes_by_saved_name.items():
            kept = {name: node for name, node in saved_nodes.items() if node in graph}
            _update_name_references(graph, {name: node.name for name, node in kept.items()})
            self._program.replacements[graph] = {name: node for name, node in kept.items() if name != node.name}
            self._nodes_by_saved_name[graph] = dict(graph.nodes)
        self.model.finish()


def _update_name_references(graph: Graph, new_names: Mapping[str, str]) -> None:
    """Update colocation groups and control results for renamed nodes. Drop deleted nodes, which fail the import."""
    for node in graph:
        if not is_virtual(node) and "_class" in node.native.attr:
            groups = node.native.attr["_class"].list.s
            names = [group.removeprefix(COLOCATION_PREFIX).decode(errors="replace") for group in groups]
            kept = (new_names.get(name, name) for name in names if name in new_names or name in graph.nodes)
            groups[:] = [COLOCATION_PREFIX + name.encode() for name in kept]
            if not groups:
                del node.native.attr["_class"]
    for key, name in list(getattr(graph.native, "control_ret", {}).items()):
        graph.native.control_ret[key] = new_names.get(name, name)
