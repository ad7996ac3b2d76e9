"""The ONNX half of the editor."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Self

from google.protobuf.message import Message

from scopefuse.backend.builder import Builder, InsertionPoint
from scopefuse.errors import GraphError
from scopefuse.formats.editing import NativeEdits
from scopefuse.formats.onnx import opsets, protos
from scopefuse.formats.onnx.builder import OnnxBuilder
from scopefuse.formats.onnx.model import OnnxModel
from scopefuse.formats.onnx.reader import INITIALIZER, subgraphs
from scopefuse.formats.onnx.writer import unique_value_name
from scopefuse.formats.wire import ByteSource
from scopefuse.graph.core import Graph, Node, Port
from scopefuse.graph.op_schema import CONSTANT, Attributes, OpMapping
from scopefuse.graph.tensor_info import TensorInfo
from scopefuse.scopes.tree import is_virtual

if TYPE_CHECKING:
    from onnx import FunctionProto, ValueInfoProto

type _FunctionKey = tuple[str, str, str]
"""A function's domain, name and overload."""

_FUNCTIONS_IR_VERSION = 8


class OnnxEdits(NativeEdits):
    has_control_edges = False
    model: OnnxModel

    def __init__(self, model: OnnxModel) -> None:
        self.model, self.payloads = model, model.payloads
        self._callees: dict[_FunctionKey, FunctionProto] = {}

    @classmethod
    def new(cls, opset: int, native_ops: Mapping[str, OpMapping] | None = None) -> Self:
        version = max(opsets.lowest_ir_version(opset), 4)
        message = protos.ModelProto(ir_version=version, opset_import=[{"version": opset}], graph={"name": "main"})
        return cls(OnnxModel(ByteSource(message.SerializeToString()), native_ops or {}))

    def create_empty(self) -> Self:
        return self.new(self.model.source_opset)

    def check_name(self, name: str) -> None:
        if not name:
            raise GraphError("a name cannot be empty")

    def has_named_outputs(self, graph: Graph) -> bool:
        return False

    def create_node(
        self, builder: Builder, type: str, inputs: Sequence[Port | None], outputs: int | None, attrs: Attributes
    ) -> Node:
        assert isinstance(builder, OnnxBuilder)
        domain, _, type = type.rpartition(".")
        return builder.node(type, *inputs, domain=domain, outputs=outputs or 1, shared=False, **attrs)

    def create_input(self, name: str, info: TensorInfo, template: Node | None = None) -> Port:
        if info.dtype not in protos.DTYPE_CODES:
            raise GraphError(f"the type of {name} is unknown")
        port = self.model.main.add_input(name, TensorInfo.intern(info.dtype, info.shape))
        port.name = unique_value_name(self.model.dialect, name)
        _write_value_info(self.model.main.native.input.add(name=port.name), info)
        return port

    def create_output(self, port: Port, name: str) -> None:
        graph, name = self.model.main, name or port.name
        if name != port.name and name in self.model.dialect.names:
            raise GraphError(f"there is already a tensor named {name!r}")
        if port.dtype is None:
            raise GraphError(f"the type of {port} is unknown")
        self.model.dialect.names.add(name)
        declared = len(graph.native.output)
        graph.set_inputs(graph.sink, [*graph.outputs[:declared], port, *graph.outputs[declared:]])
        _write_value_info(graph.native.output.add(name=name), port.facts)

    def update(self, node: Node, type: str, device: str, attrs: Attributes) -> None:
        if device:
            raise GraphError("ONNX nodes have no device")
        domain, _, op = type.rpartition(".")
        if (domain or node.native.domain, op) != (node.native.domain, node.type):
            del node.native.attribute[:]
            node.native.domain = domain
        node.type = node.native.op_type = op
        protos.set_attributes(node.native, dict(attrs))
        self.refresh_semantics(node)

    def refresh_semantics(self, node: Node) -> None:
        if node.semantics is not CONSTANT and not node.bodies:
            node.native.input[:] = [port.name if port else "" for port in node.inputs]
            node.semantics = self.model.dialect.semantics(node.native, node.version)
            node.op = node.semantics.op.name if node.semantics else ""

    def sync_name(self, node: Node) -> None:
        node.native.name = node.name

    def check_importable(self, nodes: Sequence[Node], source: Self) -> None:
        if owner := next((node for node in nodes if node.bodies and node.op != "call"), None):
            raise GraphError(f"{owner.name} has subgraphs, which cannot be copied")
        if source is self:
            return
        if (source_opset := source.model.source_opset) != (opset := self.model.source_opset):
            raise GraphError(f"the nodes are of opset {source_opset}, and this model of opset {opset}")
        functions = self._get_functions()
        for key, function in source._find_callees(nodes):
            if key in functions and self.materialize(functions[key]) != source.materialize(function):
                raise GraphError(f"the models have different functions named {function.name}")

    def import_nodes(self, copies: Sequence[Node], source: Self) -> None:
        if source is not self:
            functions = self._get_functions()
            self._callees |= {
                key: source.materialize(f) for key, f in source._find_callees(copies) if key not in functions
            }
            imported = {"ai.onnx", *(entry.domain for entry in self.model.message.opset_import)}
            self.model.message.opset_import.extend(
                entry for entry in source.model.message.opset_import if entry.domain not in imported
            )
        for node in copies:
            if source is not self:
                node.native = source._copy_message(node)
            for port in node.outputs:
                port.name = port.name and unique_value_name(self.model.dialect, port.name)
            node.native.name = node.output.name if node.type == INITIALIZER else node.name
            if node.type == INITIALIZER and hasattr(node.graph.native, "initializer"):
                node.graph.native.initializer.append(node.native)
                if self.model.message.ir_version < 4:
                    _write_value_info(node.graph.native.input.add(name=node.output.name), node.output.facts)

    def _copy_message(self, node: Node) -> Message:
        dialect = self.model.dialect
        message: Message = node.native
        if node.type == INITIALIZER and protos.is_external(node.native):
            message = protos.make_tensor(dialect.array(node), protos.DTYPES[node.native.data_type])
        return self.materialize(message)

    def _get_functions(self) -> dict[_FunctionKey, FunctionProto]:
        return {(f.domain, f.name, f.overload): f for f in self.model.message.functions} | self._callees

    def _find_callees(self, nodes: Iterable[Node]) -> Iterator[tuple[_FunctionKey, FunctionProto]]:
        functions, worklist = self._get_functions(), [node.native for node in nodes if not is_virtual(node)]
        while worklist:
            native = worklist.pop()
            worklist += (inner for body in subgraphs(native) for inner in body.node)
            if function := functions.pop(key := (native.domain, native.op_type, native.overload), None):
                worklist += function.node
                yield key, function

    def finish(self, stale: Collection[Node]) -> None:
        model = self.model
        for graph in model.calls.order:
            changed = {port.name for node in stale if node.graph is graph for port in node.outputs}
            for index in reversed([i for i, info in enumerate(graph.native.value_info) if info.name in changed]):
                del graph.native.value_info[index]
            self._keep_output_names(graph)
        if stale:
            model.propagate()
            for info, port in zip(model.main.native.output, model.main.outputs, strict=False):
                if port.node in stale and port.dtype:
                    _write_value_info(info, port.facts)
        model.finish()
        present = {(f.domain, f.name, f.overload) for f in model.message.functions}
        model.message.functions.extend(function for key, function in self._callees.items() if key not in present)
        if self._callees:
            model.message.ir_version = max(model.message.ir_version, _FUNCTIONS_IR_VERSION)

    def _keep_output_names(self, graph: Graph) -> None:
        """Give each output's name to its current producer, through an Identity if that name is fixed."""
        names = [getattr(info, "name", info) for info in graph.native.output]
        ports_by_name = {port.name: port for node in graph for port in node.outputs}
        for index, (name, port) in enumerate(zip(names, graph.outputs, strict=False)):
            if port.name != name:
                if named_port := ports_by_name.get(name):
                    if is_virtual(named_port.node):
                        raise GraphError(f"the output {name} is also an input or a weight, so it cannot be replaced")
                    named_port.name = unique_value_name(self.model.dialect, name)
                if is_virtual(port.node) or port.name in names:
                    builder = self.model.builder(graph)
                    builder.site = InsertionPoint(name, (), None)
                    graph.set_input(graph.sink, index, port := builder.op("Identity", port, shared=False))
                port.name = name


def _write_value_info(value_info: ValueInfoProto, info: TensorInfo) -> None:
    tensor = value_info.type.tensor_type
    tensor.elem_type = protos.DTYPE_CODES[info.dtype or ""]
    if info.shape is not None:
        tensor.ClearField("shape")
        tensor.shape.SetInParent()
        for size in info.shape:
            dim = tensor.shape.dim.add()
            if isinstance(size, int):
                dim.dim_value = size
            elif repr(size).isidentifier():
                dim.dim_param = repr(size)
