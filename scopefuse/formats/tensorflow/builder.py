"""Adding TensorFlow nodes."""

import re
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from scopefuse.backend.builder import Builder, ReferenceFunction, TensorAxis, format_attributes, identifier
from scopefuse.errors import Refusal, require
from scopefuse.formats import tensors
from scopefuse.formats.tensorflow import gradients, protos
from scopefuse.formats.tensorflow.op_mapping import PLAIN, REDUCTIONS
from scopefuse.formats.tensorflow.program import Program
from scopefuse.formats.tensorflow.protos import DTypeAttribute
from scopefuse.formats.wire import LARGE, ComputedBytes
from scopefuse.fusion.result import FusionScopesResult, InnerNode
from scopefuse.graph.core import Graph, Node, Port
from scopefuse.graph.lazy_tensor import LazyTensor
from scopefuse.graph.op_schema import CONSTANT
from scopefuse.graph.tensor_info import MANTISSA_BITS, TensorInfo
from scopefuse.semantics.ops.control_flow import HANDLES

_NATIVE_NAMES = {op.name: name for name, op in (PLAIN | REDUCTIONS).items()}


class TensorFlowBuilder(Builder):
    def __init__(self, graph: Graph, program: Program) -> None:
        super().__init__(graph)
        self._program = program
        self._dialect = program.dialect
        self._without_gradients: set[Node] = set()
        """New calls whose gradient must raise."""

    def op(self, type: str, *inputs: Port | ArrayLike, **options: Any) -> Port:
        """Add a node with one output."""
        return self.node(type, *inputs, **options).output

    def node(
        self,
        type: str,
        *inputs: Port | ArrayLike,
        outputs: int = 1,
        output_names: Sequence[str] = (),
        reference: ReferenceFunction | None = None,
        **attrs: object,
    ) -> Node:
        """Attribute `T` defaults to the dtype of the first input. An input that is no port is an int32 constant.

        `output_names` are the output arguments of a vendor's op, by which a function's body refers to its tensors.
        """
        ports = [port if isinstance(port, Port) else self.constant(port, "int32") for port in inputs]
        defaults = {"T": DTypeAttribute(self.dtype(ports[0]))} if ports else {}
        node = self.create_node(type, ports, outputs, **defaults | attrs)
        if reference and not (node.semantics and node.semantics.op.evaluate):
            node.semantics, node.op = self.bind_reference(type, reference, attrs), type
            self._shape_inference.visit(node)
        for port, name in zip(node.outputs, output_names, strict=False):
            port.name = f"{name}:0"
        return node

    def create_node(self, type: str, inputs: Sequence[Port], outputs: int = 1, /, **attrs: object) -> Node:
        native = protos.NodeDef(op=type, device=self.site.template_node.device if self.site.template_node else "")
        protos.set_attributes(native, attrs)
        semantics = CONSTANT if type == "Const" else self._dialect.semantics(native, len(inputs), outputs)
        name = re.sub(r"[^A-Za-z0-9_./>-]|^[^A-Za-z0-9.]", ".", self.site.name)
        node = Node(name if name.endswith(type) else f"{name}/{type}", type, inputs, outputs, semantics, native)
        node.device = native.device
        for port in node.outputs if self._dialect.signatures.get(type) is None else ():
            port.name = f"output:{port.index}"
        return self.add(node)

    def dtype(self, port: Port) -> str:
        if not (dtype := port.dtype or protos.DTYPES.get(self._dialect.type_code(port))):
            raise Refusal(f"the type of {port} is unknown", at=port.node)
        return dtype

    def constant(self, value: Any, dtype: str | None = None) -> Port:
        array = np.asarray(value)
        dtype = dtype or tensors.default_dtype(array)
        return self._add_constant(protos.make_tensor(array, dtype), dtype)

    def add_lazy_constant(self, tensor: LazyTensor) -> Port:
        message = protos.make_tensor(np.zeros(0), tensor.dtype)
        message.ClearField("tensor_shape")
        protos.write_shape(message.tensor_shape, tensor.shape)
        content = ComputedBytes(tensor)
        message.tensor_content = self._program.payloads.token(content) if len(content) >= LARGE else content.read()
        return self._add_constant(message, tensor.dtype)

    def _add_constant(self, tensor: protos.TensorProto, dtype: str) -> Port:
        node = self.create_node("Const", [], dtype=DTypeAttribute(dtype), value=tensor)
        node.output.facts = protos.read_tensor_info(tensor, self._program.payloads)
        # Only a control edge puts a node without inputs in its loop frame or branch.
        if self.site.frame_input:
            self.graph.add_control(self.op("Identity", self.site.frame_input).node, node)
        return node.output

    def neutral(self, op: str, *operands: Port | None, **attrs: Any) -> list[Port]:
        inputs = [port for port in operands if port]
        require(inputs, f"TensorFlow has no plain {op} without inputs")
        x = inputs[0]
        match op, attrs:
            case "transpose", {"perm": perm}:
                return [self.op("Transpose", x, perm)]
            case "reshape", {"shape": shape} if not attrs.get("copy_zeros"):
                return [self.op("Reshape", x, shape)]
            case "concat", {"axis": axis}:
                return [self.op("ConcatV2", *inputs, axis, N=len(inputs))]
            case "cast", {"to": dtype}:
                return [self.op("Cast", x, T=None, SrcT=DTypeAttribute(self.dtype(x)), DstT=DTypeAttribute(dtype))]
            case "matmul", _:
                return [
                    self.op("BatchMatMulV2", *inputs, adj_x=attrs.get("transpose_a"), adj_y=attrs.get("transpose_b"))
                ]
            case _, {"axes": axes, "keepdims": keepdims} if _NATIVE_NAMES.get(op) in REDUCTIONS:
                return [self.op(_NATIVE_NAMES[op], x, axes, keep_dims=bool(keepdims))]
        require(_NATIVE_NAMES.get(op) in PLAIN and not attrs, f"TensorFlow has no plain {op}")
        return [self.op(_NATIVE_NAMES[op], *inputs)]

    def _emit_sizes(self, sizes: Sequence[int | list[TensorAxis]], dtype: str) -> Port:
        def read_size(source: TensorAxis) -> Port:
            shape = self.op("Shape", source[0], out_type=DTypeAttribute(dtype))
            return self.op("Slice", shape, [source[1]], [1], Index=DTypeAttribute("int32"))

        def broadcast(lhs: Port, rhs: Port) -> Port:
            is_one = self.op("Equal", lhs, self.constant([1], dtype))
            return self.op("Select", is_one, rhs, lhs, T=DTypeAttribute(dtype))

        def emit_size(size: int | list[TensorAxis]) -> Port:
            if isinstance(size, int):
                return self.constant([size], dtype)
            return reduce(broadcast, map(read_size, size))

        if all(isinstance(size, int) for size in sizes):
            return self.constant(sizes, dtype)
        parts = list(map(emit_size, sizes))
        return self.neutral("concat", *parts, axis=0)[0] if parts[1:] else parts[0]

    def emit_custom_op(
        self, source: FusionScopesResult | InnerNode, inputs: Sequence[Port | None], outputs: int
    ) -> Node:
        given = {role: port for role, port in enumerate(inputs) if port}
        attrs = {**source.attrs, **format_attributes(source), "_fused_op": source.op, "_fused_inputs": list(given)}
        node = self.create_node(identifier(source.op), list(given.values()), outputs)
        protos.set_attributes(node.native, attrs)
        node.semantics, node.op = None, ""
        for port in node.outputs:
            port.facts = TensorInfo.intern(node.operands[0].dtype if given else None)
        return node

    def call(self, result: FusionScopesResult, body: Graph, inputs: Sequence[Port], roles: Sequence[int]) -> Node:
        for node in body:
            signature = self._dialect.signatures.get(node.type)
            codes = signature.input_types(node.native) if signature and node.native else []
            for port, code in zip(node.inputs, codes, strict=False):
                outside = port and port.node in body.inputs
                require(
                    not (outside and code > protos.REF_OFFSET), f"{node.name} needs a variable by reference", at=node
                )
            forwarded = node.native is not None and any(value.placeholder for value in node.native.attr.values())
            require(not forwarded, f"{node.name} takes an attribute from its function's caller", at=node)
            named = signature or not any(port.uses and not port.name for port in node.outputs) or node in body.inputs
            require(named, f"{node.type} has no known signature, which a function's body needs", at=node)
        for port in body.outputs:
            require(self._dialect.type_code(port) < protos.REF_OFFSET, f"{port} is a reference", at=port.node)
        input_dtypes, given = [self.dtype(port) for port in inputs], [self.dtype(port) for port in body.outputs]
        function = self._program.define(result.op, body, input_dtypes, given)
        kind = "StatefulPartitionedCall" if function.signature.is_stateful else "PartitionedCall"
        node = self.create_node(kind, inputs, len(given), Tin=DTypeAttribute(input_dtypes), Tout=DTypeAttribute(given))
        node.native.attr["f"].func.name = function.signature.name
        attrs = {f"_{name}": value for name, value in {**result.attrs, **format_attributes(result)}.items()}
        protos.set_attributes(node.native, {**attrs, "_fused_op": result.op, "_fused_inputs": list(roles)})
        if not self._program.has_python_gradients and gradients.has_incorrect_gradient(body):
            self._without_gradients.add(node)
        # A call has no shape function, so without this the imported graph would lose its static shapes.
        for port in body.outputs:
            shape = () if port.dtype in HANDLES else port.facts.shape
            protos.write_shape(node.native.attr["_output_shapes"].list.shape.add(), shape)
        return node

    def _without_gradient(self, port: Port, like: Port) -> Port:
        """The guard stands outside the call: TensorFlow drops one inside before it differentiates the function."""
        port.facts = like.facts
        if self.dtype(port) not in MANTISSA_BITS:
            return port
        return self.op("PreventGradient", port, message="differentiate the model before it is fused")

    def replace_outputs(self, ports: Sequence[Port], successors: Sequence[Port], members: Sequence[Node]) -> None:
        """Tensors are named after their nodes, so each replaced node's name goes to one with the same outputs."""
        fused = self.created[-1]
        if fused in self._without_gradients:
            self._without_gradients.remove(fused)
            successors = list(map(self._without_gradient, successors, ports, strict=False))
        successor_of = dict(zip(ports, successors, strict=True))
        for port, successor in successor_of.items():
            if successor.node in self.created:
                successor.facts = port.facts
        for node in self.created:
            if node in self.graph and self._dialect.signatures.get(node.type) is None:
                _declare_outputs(node)
        self._program.replacements[self.graph] |= dict.fromkeys((node.name for node in members), fused)
        _inherit_placement(fused, members)
        for old in dict.fromkeys(port.node for port in ports):
            outputs = [port for port in old.outputs if port in successor_of]
            new = [successor_of[port] for port in outputs]
            whole = len(outputs) == len(old.outputs)
            if whole and (new != new[0].node.outputs or new[0].node not in self.created):
                types = [self.dtype(port) for port in outputs]
                kind, typed = (
                    ("IdentityN", DTypeAttribute(types)) if types[1:] else ("Identity", DTypeAttribute(types[0]))
                )
                new = self.create_node(kind, new, len(new), T=typed).outputs
            replacement, name = new[0].node, old.name
            for port, successor in zip(outputs, list(new), strict=True):
                self.graph.reassign_producer(port, successor)
                port.name, successor.name = successor.name, port.name
            if whole:
                self.graph.rename(old, self.graph.unique_name(name))
                self.graph.rename(replacement, name)


def _declare_outputs(node: Node) -> None:
    """TensorFlow has no signature for the op of `node`, so the file states what was inferred."""
    shapes = node.native.attr["_output_shapes"].list.shape
    del shapes[:]
    for port in node.outputs:
        protos.write_shape(shapes.add(), port.facts.shape)
    if all(port.dtype in protos.DTYPE_CODES for port in node.outputs):
        protos.set_attributes(node.native, {"_output_types": DTypeAttribute([str(p.dtype) for p in node.outputs])})


def _inherit_placement(fused: Node, members: Sequence[Node]) -> None:
    fused.device = fused.native.device = next((node.device for node in members if node.device), "")
    groups = [group for node in members if "_class" in node.native.attr for group in node.native.attr["_class"].list.s]
    if groups:
        fused.native.attr["_class"].list.s.extend(groups)
