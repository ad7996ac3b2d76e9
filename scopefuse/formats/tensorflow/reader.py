"""Reads TensorFlow's messages into graphs, and implements `Dialect` for them."""

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence

from scopefuse import limits
from scopefuse.errors import ModelError, Refusal
from scopefuse.formats import tensors
from scopefuse.formats.op_mapping import OpTable, translate
from scopefuse.formats.tensorflow import protos
from scopefuse.formats.tensorflow.op_mapping import TENSORFLOW_OPS
from scopefuse.formats.tensorflow.signatures import Signatures
from scopefuse.formats.wire import LazyTensorStore
from scopefuse.graph.core import Graph, Node, Port
from scopefuse.graph.dialect import split_scopes
from scopefuse.graph.op_schema import CONSTANT, INPUT, BoundOp, NativeOp
from scopefuse.graph.tensor_info import Array, TensorInfo
from scopefuse.semantics.ops.control_flow import HANDLES

PLACEHOLDERS = ("Placeholder", "PlaceholderV2", "PlaceholderWithDefault")
# Before this producer version, a placeholder's empty shape meant an unknown one.
_SCALAR_PLACEHOLDERS = 22
# TensorFlow's inliner puts `Func/` before the scope of the nodes that pass arguments and results.
_INLINED = re.compile(r"(?:Func/)++(.*/_\d+)")
_IGNORED_ATTRIBUTES = ("_class", "_output_shapes")


class TensorFlowDialect:
    scope_delimiter = "/"

    def __init__(self, graph_def: protos.GraphDef, payloads: LazyTensorStore, table: OpTable) -> None:
        self.signatures = Signatures(graph_def.library.function)
        self._producer = graph_def.versions.producer
        self._payloads = payloads
        self._limit_counter = limits.NodeLimitCounter()
        self._table = {**TENSORFLOW_OPS, **table}
        self._semantics_cache: dict[Hashable, BoundOp | None] = {}
        self._constants: dict[bytes, TensorInfo] = {}

    def attributes(self, node: Node) -> Mapping[str, object]:
        if node.native is None:
            return {}
        values = self._merge_defaults(node.native).items()
        return {name: protos.read_attribute(value) for name, value in values if not value.HasField("placeholder")}

    def array(self, node: Node) -> Array:
        if node.output.dtype not in tensors.NUMERIC:
            raise Refusal(f"{node.name} is not numeric", at=node)
        return protos.decode_tensor(node.native.attr["value"].tensor, self._payloads)

    def serialize_attributes(self, node: Node) -> Hashable | None:
        if node.native is None:
            return None
        has_inline_bodies = node.bodies and node.op in ("if", "case", "while")
        return frozenset(
            (name, value.SerializeToString(deterministic=True))
            for name, value in node.native.attr.items()
            if name not in ("_class", "_output_shapes")
            and not (has_inline_bodies and (value.HasField("func") or value.list.func))
        )

    def declared(self, port: Port) -> TensorInfo:
        attr, shape = port.node.native.attr, None
        if port.node.type in PLACEHOLDERS and "shape" in attr:
            shape = protos.read_shape(attr["shape"].shape)
            shape = None if shape == () and self._producer < _SCALAR_PLACEHOLDERS else shape
        elif "_output_shapes" in attr and port.index < len(shapes := attr["_output_shapes"].list.shape):
            shape = protos.read_shape(shapes[port.index])
        dtype = protos.DTYPES.get(self.type_code(port))
        return TensorInfo.intern(dtype, None if dtype in HANDLES else shape)

    def type_code(self, port: Port) -> int:
        """Return the dtype code, which distinguishes reference types, or 0 if it is unknown."""
        signature = self.signatures.get(port.node.type)
        codes = signature.output_types(port.node.native) if signature else []
        return codes[port.index] if port.index < len(codes) else protos.DTYPE_CODES.get(port.dtype or "", 0)

    def scopes(self, node: Node) -> Sequence[tuple[str, str]]:
        name = node.name
        if name.startswith("Func/") and (inlined := _INLINED.fullmatch(name)):
            name = inlined[1]
        return split_scopes(name, self.scope_delimiter)

    def semantics(self, native: protos.NodeDef, inputs: int, outputs: int) -> BoundOp | None:
        entry = self._table.get(op := native.op)
        if entry is None or op in self.signatures.functions:
            return None
        attr = native.attr
        key = (
            op,
            inputs,
            *[(name, attr[name].SerializeToString()) for name in sorted(attr) if name not in _IGNORED_ATTRIBUTES],
        )
        if key not in self._semantics_cache:
            values = self._merge_defaults(native)
            signature = self.signatures.get(op)
            if any(value.HasField("placeholder") for value in values.values()) or not (
                signature is None or signature.matches(native, inputs)
            ):
                return None
            attrs = {name: protos.read_attribute(value) for name, value in values.items()}
            self._semantics_cache[key] = translate(entry, NativeOp(attrs, inputs, outputs))
        return self._semantics_cache[key]

    def _merge_defaults(self, native: protos.NodeDef) -> dict[str, protos.AttrValue]:
        signature = self.signatures.get(native.op)
        return {**(signature.defaults if signature else {}), **native.attr}

    def read_graph(self, graph_def: protos.GraphDef) -> Graph:
        graph = Graph(self, "", graph_def)
        self._read_nodes(graph, graph_def.node)
        graph.inputs = [node for node in graph if node.semantics is INPUT]
        return graph

    def read_function(self, function: protos.FunctionDef) -> Graph:
        graph = Graph(self, function.signature.name, function)
        shapes = function.attr["_input_shapes"].list.shape if "_input_shapes" in function.attr else ()
        for index, arg in enumerate(function.signature.input_arg):
            dtype = protos.DTYPES.get(arg.type)
            shape = protos.read_shape(shapes[index]) if index < len(shapes) else None
            if dtype in HANDLES:
                shape = protos.read_shape(arg.handle_data[0].shape) if arg.handle_data and dtype == "resource" else None
            elif shape is None and index in function.arg_attr and "_output_shapes" in function.arg_attr[index].attr:
                shape = next(map(protos.read_shape, function.arg_attr[index].attr["_output_shapes"].list.shape), None)
            graph.add_input(arg.name, TensorInfo.intern(dtype, shape, weight=dtype == "resource")).name = arg.name
        self._read_nodes(graph, function.node_def)
        for arg in function.signature.output_arg:
            graph.append_input(graph.sink, self.port(graph, function.ret.get(arg.name, ""), graph.sink))
        for name in sorted(function.control_ret):
            graph.add_control(self._get_node(graph, function.control_ret[name], graph.sink), graph.sink)
        return graph

    def _read_nodes(self, graph: Graph, natives: Iterable[protos.NodeDef]) -> None:
        for node in [self._read_node(graph, native) for native in natives]:
            for reference in node.native.input:
                if reference.startswith("^"):
                    graph.add_control(self._get_node(graph, reference[1:], node), node)
                else:
                    graph.append_input(node, self.port(graph, reference, node))

    def _read_node(self, graph: Graph, native: protos.NodeDef) -> Node:
        op, signature = native.op, self.signatures.get(native.op)
        if not native.name or not op:
            raise ModelError("the file is damaged, or is not a GraphDef: a node has no name or no op")
        names = signature.output_names(native) if signature else [""]
        self._limit_counter.count(native.name, op, len(names))
        semantics: BoundOp | None
        if op == "Const" and "value" in native.attr and native.attr["value"].HasField("tensor"):
            semantics = CONSTANT
        elif op in PLACEHOLDERS:
            semantics = INPUT
        else:
            semantics = self.semantics(native, sum(name[:1] != "^" for name in native.input), len(names))
        node = graph.add(Node(native.name, op, (), len(names), semantics, native))
        node.device = native.device
        if semantics is CONSTANT:
            node.output.facts = self._get_constant_info(native.attr["value"].tensor)
        elif semantics is INPUT:
            node.output.facts = self.declared(node.output)
        return node

    def _get_constant_info(self, tensor: protos.TensorProto) -> TensorInfo:
        if (key := tensor.SerializeToString()) not in self._constants:
            self._constants[key] = protos.read_tensor_info(tensor, self._payloads)
        return self._constants[key]

    def _get_node(self, graph: Graph, name: str, consumer: Node) -> Node:
        if name not in graph.nodes:
            raise ModelError(f"{consumer.name} reads {name!r}, which nothing produces")
        return graph.nodes[name]

    def port(self, graph: Graph, reference: str, consumer: Node) -> Port:
        """Look up `node`, `node:1` or, in a function, `node:argument:0`."""
        name, _, output = reference.partition(":")
        node = self._get_node(graph, name, consumer)
        if not output and node.outputs:
            return node.outputs[0]
        signature = self.signatures.get(node.type)
        if signature is None:
            old_count = len(node.outputs)
            port = _get_or_create_port(node, output)
            self._limit_counter.count_tensors(len(node.outputs) - old_count)
            return port
        names = [] if _is_index(output) else signature.output_names(node.native)
        index = int(output) if _is_index(output) else names.index(output) if output in names else len(node.outputs)
        if index >= len(node.outputs):
            raise ModelError(f"{consumer.name} reads {reference!r}, but {node.type} has no such output")
        return node.outputs[index]


def _is_index(output: str) -> bool:
    return output.isdecimal() and len(output) < 10


def _get_or_create_port(node: Node, output: str) -> Port:
    """Return the port for `output`, creating it: without a signature, a node has the outputs that are consumed."""
    if _is_index(output):
        limits.check_limit(int(output) + 1, limits.MAX_OUTPUTS, "outputs of one node")
        node.outputs += [Port(node, index) for index in range(len(node.outputs), int(output) + 1)]
        return node.outputs[int(output)]
    if (port := next((port for port in node.outputs if port.name in (output, "")), None)) is None:
        node.outputs.append(port := Port(node, len(node.outputs)))
    port.name = output
    return port
