"""Adding ONNX nodes."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from itertools import starmap
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from scopefuse.backend.builder import (
    Builder,
    InsertionPoint,
    ReferenceFunction,
    TensorAxis,
    format_attributes,
    identifier,
)
from scopefuse.errors import Refusal, require
from scopefuse.formats import tensors
from scopefuse.formats.onnx import branches, protos, signatures
from scopefuse.formats.onnx.op_mapping import PLAIN, REDUCTIONS
from scopefuse.formats.onnx.opset_policy import OpsetPolicy
from scopefuse.formats.onnx.reader import INITIALIZER, OnnxDialect
from scopefuse.formats.onnx.writer import inherit_annotations, unique_value_name
from scopefuse.formats.wire import open_tensor
from scopefuse.fusion.result import FusionScopesResult, InnerNode
from scopefuse.graph.core import Graph, Node, Port
from scopefuse.graph.lazy_tensor import LazyTensor
from scopefuse.graph.op_schema import CONSTANT, OpCategory
from scopefuse.graph.symbolic_dims import Size
from scopefuse.graph.tensor_info import MANTISSA_BITS
from scopefuse.limits import MAX_EXPANDED_ELEMENTS

if TYPE_CHECKING:
    from onnx import TensorProto

DOMAIN = "scopefuse"
END = 2**63 - 1
_NATIVE_NAMES = {op.name: name for name, op in (PLAIN | REDUCTIONS).items()}


class BuilderModel(Protocol):
    """What a builder needs from the model that it edits."""

    source_opset: int
    dialect: OnnxDialect
    opset_policy: OpsetPolicy

    def define(self, op: str, body: Graph, attributes: Sequence[str]) -> str: ...

    def declare_custom_type(self, op: str) -> None: ...

    def add_weight(self, tensor: LazyTensor) -> TensorProto: ...


class OnnxBuilder(Builder):
    """Writes ops in the form of the model's own opset; they are upgraded with the rest if the opset rises.

    Equal nodes are made once per graph, so what every layer does to a shared mask is done once.
    """

    def __init__(self, graph: Graph, model: BuilderModel) -> None:
        super().__init__(graph)
        self._model = model
        self.opset = model.source_opset
        self._shared_nodes: dict[Hashable, Node] = {}
        self._branch_depth = 0
        self._sources: dict[Size, Port] = {}
        self._origins: dict[tuple[Port, Size], Port | None] = {}

    def op(self, type: str, *inputs: Any, **options: Any) -> Port:
        """Add a node with one output. Inputs may be ports, None, or values to make constants of."""
        return self.node(type, *inputs, **options).output

    def node(
        self,
        type: str,
        *inputs: Any,
        domain: str = "",
        since: int = 0,
        outputs: int = 1,
        shared: bool = True,
        reference: ReferenceFunction | None = None,
        **attrs: Any,
    ) -> Node:
        """`since` is the first opset whose version of the op is suitable. Refuses if the model cannot be raised to it.

        `reference` is a NumPy function of a vendor op's inputs and attributes, with which the lowering is verified.
        """
        ports = [port if port is None or isinstance(port, Port) else self.constant(port) for port in inputs]
        while ports and ports[-1] is None:
            ports.pop()
        key = (type, domain, outputs, repr(attrs), *ports)
        if shared and (duplicate := self._shared_nodes.get(key)) and self._is_reusable(duplicate):
            self.reused.append(duplicate)
            return duplicate
        oldest = max(self.opset, since or signatures.first_version(type))
        if (version := self.opset if domain else signatures.find_version(type, oldest, ports)) is None:
            raise Refusal(f"ONNX's {type} does not accept {', '.join(str(port.dtype) for port in ports if port)}")
        native = protos.NodeProto(op_type=type, input=[""] * len(ports), output=[""] * outputs)
        if domain:
            native.domain = domain
        protos.set_attributes(native, attrs)
        semantics = CONSTANT if type == "Constant" else self._model.dialect.semantics(native, version)
        if reference and not (semantics and semantics.op.evaluate):
            semantics = self.bind_reference(type, reference, attrs)
        name = self.site.name if self.site.name.endswith(type) else f"{self.site.name}/{type}"
        node = self.add(Node(name, type, ports, outputs, semantics, native))
        node.version = version
        self._model.opset_policy.check_node(node)
        self.assign_names(node)
        if shared:
            self._shared_nodes[key] = node
        return node

    def _is_reusable(self, node: Node) -> bool:
        """A branch would keep an earlier transaction's node alive, and so have it run on every path."""
        return node in self.graph and (not self._branch_depth or node in self.created or node in self.reused)

    def emit_if(
        self, condition: Port, then_branch: branches.Branch, else_branch: branches.Branch, key: Hashable = None
    ) -> list[Port]:
        """Add an If. Each branch is a function that emits nodes with this builder and returns its results.

        Calls with the same `condition` and the same `key`, if one is given, share one node.
        """
        if key is not None and (node := self._shared_nodes.get((condition, key))) and node in self.graph:
            self.reused.append(node)
            return node.outputs
        self._branch_depth += 1
        try:
            node = self._shared_nodes[condition, key] = branches.emit_if(self, condition, then_branch, else_branch)
        finally:
            self._branch_depth -= 1
        return node.outputs

    def emit_fallback(self, is_exact: Port, emit_result: Callable[[], Port], recompute: Callable[[], Port]) -> Port:
        """Add an If that recomputes a result unless it `is_exact`. Both have one shape, which `--simplify` can use."""
        (result,) = self.emit_if(is_exact, lambda: [emit_result()], lambda: [recompute()])
        result.node.semantics = branches.FALLBACK
        return result

    def has_kernel(self, op: str, dtype: str | None) -> bool:
        """Return whether the target's runtimes run `op`, given as `Op` or `domain.Op`, on data of type `dtype`."""
        return self._model.opset_policy.has_kernel(op, dtype)

    @property
    def has_runtime(self) -> bool:
        """Whether the target has a runtime profile. Without one, no form is known to be faster than another."""
        return self._model.opset_policy.has_runtime

    @property
    def expected_opset(self) -> int:
        """The opset that the output has anyway, for an op that is no reason to raise it."""
        return self._model.opset_policy.expected_opset

    def require_faster(self, condition: object, reason: str) -> None:
        """Refuse unless `condition`, which affects only speed. It is ignored for a target without runtime profiles."""
        require(condition or not self.has_runtime, reason)

    def assign_names(self, node: Node) -> None:
        node.native.name = node.name
        for port in node.outputs:
            port.name = unique_value_name(self._model.dialect, f"{node.name}_output_{port.index}")

    def roll_back(self, kept_count: int = 0) -> None:
        self._model.dialect.names -= {port.name for node in self.created[kept_count:] for port in node.outputs}
        super().roll_back(kept_count)

    def set_insertion_point(self, node: Node) -> None:
        self.begin(InsertionPoint(node.name, (), None, node))

    def _open_constant(self, node: Node) -> LazyTensor:
        tensor = self._model.dialect.tensor(node)
        return open_tensor(self._model.dialect.locate_content(tensor), str(node.output.dtype), tuple(tensor.dims))

    def add_lazy_constant(self, tensor: LazyTensor) -> Port:
        message = self._model.add_weight(tensor)
        if self._model.dialect.ir_version < 4:  # An initializer would have to be listed as an input.
            node = self.node("Constant", shared=False)
            protos.set_attributes(node.native, {"value": message})
        else:
            node = self.add(Node(f"{self.site.name}/weight", INITIALIZER, semantics=CONSTANT, native=message))
            self.assign_names(node)
        node.output.facts = self._model.dialect.describe_tensor(message)
        return node.output

    def replace_outputs(self, ports: Sequence[Port], replacements: Sequence[Port], members: Sequence[Node]) -> None:
        super().replace_outputs(ports, replacements, members)
        new_nodes = [node for node in self.created if node in self.graph and not node.is_constant]
        inherit_annotations(new_nodes, [*members, *filter(None, [self.site.template_node])])
        for node in new_nodes:
            # No tool can infer the outputs of these, so the file declares them.
            if not signatures.is_standard(node.native) or signatures.signature(node.type, node.version) is None:
                self._model.dialect.undeclared.update(node.outputs)

    def constant(self, value: Any, dtype: str | None = None) -> Port:
        array = np.asarray(value)
        require(
            array.size <= MAX_EXPANDED_ELEMENTS or all(array.strides),
            f"a constant of shape {array.shape} exceeds {MAX_EXPANDED_ELEMENTS} elements",
        )
        dtype = dtype or tensors.default_dtype(array)
        key = (dtype, array.dtype, array.shape, array.tobytes())
        if (node := self._shared_nodes.get(key)) is None or node not in self.graph:
            node = self._shared_nodes[key] = self.node(
                "Constant", since=1 if dtype in MANTISSA_BITS else 9, shared=False
            )
            protos.set_attributes(node.native, {"value": (tensor := protos.make_tensor(array, dtype))})
            node.output.facts = protos.tensor_facts(tensor)
        self.reused.append(node)
        return node.output

    def cast(self, x: Port, dtype: str | None) -> Port:
        if dtype is None:
            raise Refusal("the type of the result is unknown", at=x.node)
        return x if x.dtype == dtype else self.op("Cast", x, to=protos.DTYPE_CODES[dtype])

    def transpose(self, x: Port, perm: Sequence[int]) -> Port:
        return x if list(perm) == list(range(len(perm))) else self.op("Transpose", x, perm=list(perm))

    def unsqueeze(self, x: Port, axes: Sequence[int]) -> Port:
        return self._with_axes("Unsqueeze", x, axes, 13) if axes else x

    def squeeze(self, x: Port, axes: Sequence[int]) -> Port:
        return self._with_axes("Squeeze", x, axes, 13) if axes else x

    def reduce(self, type: str, x: Port, axes: Sequence[int], *, keepdims: bool = True) -> Port:
        return self._with_axes(type, x, axes, 13 if type == "ReduceSum" else 18, keepdims=keepdims)

    def _with_axes(self, type: str, x: Port, axes: Sequence[int], as_input_from: int, **attrs: Any) -> Port:
        if self.opset >= as_input_from:
            return self.op(type, x, list(axes), **attrs)
        return self.op(type, x, axes=list(axes), since=11 if min(axes) < 0 else 0, **attrs)

    def slice(self, x: Port, axis: int, start: int | Port, end: int | Port = END, step: int = 1) -> Port:
        bounds = [bound if isinstance(bound, Port) else [bound] for bound in (start, end)]
        return self.op("Slice", x, *bounds, [axis], [step], since=11)

    def size(self, x: Port, axis: int) -> int | Port:
        """One size of a tensor: a number if it is static, or else a tensor of one element."""
        if x.facts.shape is None:
            return self.op("Gather", self.op("Shape", x), [axis], since=11)
        if isinstance(size := x.shape[axis], int):
            return size
        if origin := self._find_input_with_size(x, size):
            return self.op("Gather", self.op("Shape", origin), [origin.shape.index(size)])
        # Each size is read once, and from an input if possible, so that layers share what they make of it.
        inputs = (node.output for node in self.graph.inputs if size in (node.output.facts.shape or ()))
        source = self._sources.get(size) or next(inputs, x)
        # A tensor that is not clearly earlier than x might depend on the layer at hand.
        if source.node not in self.graph or (
            source.node.inputs and source.node.topological_index >= x.node.topological_index
        ):
            source = x
        self._sources[size] = source
        return self.op("Gather", self.op("Shape", source), [source.shape.index(size)])

    def _find_input_with_size(self, x: Port, size: Size) -> Port | None:
        """Return the input that x inherits a size from. Exporters give one name to sizes that differ."""
        path: list[Port] = []
        port: Port | None = x
        while port and port.node.inputs and (port, size) not in self._origins:
            path.append(port)
            carriers = [each for each in port.node.operands if size in (each.facts.shape or ())]
            if port.node.kind is OpCategory.ELEMENTWISE:
                carriers = sorted(carriers, key=lambda each: each.node.topological_index)
            port = carriers[0] if carriers and port.node.pure and carriers[0].shape.count(size) == 1 else None
        origin = port and self._origins.get((port, size), port if port.node in self.graph.inputs else None)
        self._origins |= {(each, size): origin for each in path}
        return origin

    def sizes(self, sizes: Sequence[int | Port]) -> Port:
        """A shape, from numbers and the results of `size`."""
        if all(isinstance(size, int) for size in sizes):
            return self.constant(sizes, "int64")
        parts = [size if isinstance(size, Port) else [size] for size in sizes]
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=0)  # type: ignore[return-value]

    def reshape(self, x: Port, sizes: Sequence[int | Port]) -> Port:
        """As ONNX reads it: 0 keeps a size, and -1 takes what is left."""
        same_rank = x.facts.shape is not None and len(sizes) == x.rank
        if same_rank and all(size in (0, own) for size, own in zip(sizes, x.shape, strict=True)):
            return x
        return self.op("Reshape", x, self.sizes(sizes))

    def expand(self, x: Port, sizes: Sequence[int | Port]) -> Port:
        static = x.facts.shape is not None and len(sizes) <= x.rank
        if static and all(size in (1, own) for size, own in zip(sizes[::-1], x.shape[::-1], strict=False)):
            return x
        return self.op("Expand", x, self.sizes(sizes))

    def neutral(self, op: str, *inputs: Port | None, **attrs: Any) -> list[Port]:
        x: Any = next(iter(inputs), None)
        match op, attrs:
            case "transpose", {"perm": perm}:
                return [self.op("Transpose", x, perm=perm)]
            case "reshape", {"shape": shape} if attrs.get("copy_zeros") or 0 not in shape:
                return [self.op("Reshape", x, shape)]
            case "concat", {"axis": axis}:
                return [self.op("Concat", *inputs, axis=axis)]
            case "gather", _:
                return [self.op("Gather", *inputs, **attrs)]
            case "cast", {"to": dtype}:
                return [self.op("Cast", x, to=protos.DTYPE_CODES[dtype])]
            case "softmax", {"axes": int(axis)}:
                return [self.op("Softmax", x, axis=axis, since=13)]
            case "squeeze" | "unsqueeze", {"axes": axes}:
                return [self._with_axes(op.title(), x, axes, 13)]
            case "slice", {"starts": starts, "ends": ends}:
                return [self.op("Slice", x, starts, ends, attrs.get("axes"), attrs.get("steps"), since=11)]
            case _, {"axes": [_, *_] as axes, "keepdims": keepdims} if _NATIVE_NAMES.get(op) in REDUCTIONS:
                return [self.reduce(_NATIVE_NAMES[op], x, axes, keepdims=keepdims)]
        require(_NATIVE_NAMES.get(op) in PLAIN and not attrs, f"ONNX has no plain {op}")
        return [self.op(_NATIVE_NAMES[op], *inputs, shared=op != "identity")]

    def emit_custom_op(
        self, source: FusionScopesResult | InnerNode, inputs: Sequence[Port | None], outputs: int
    ) -> Node:
        self._model.declare_custom_type(op := identifier(source.op))
        node = self.node(op, *inputs, domain=DOMAIN, outputs=outputs, shared=False)
        protos.set_attributes(node.native, {**source.attrs, **format_attributes(source)})
        return node

    def call(self, result: FusionScopesResult, body: Graph, inputs: Sequence[Port], roles: Sequence[int]) -> Node:
        name = self._model.define(identifier(result.op), body, [k for k, v in result.attrs.items() if v is not None])
        node = self.node(name, *inputs, domain=DOMAIN, outputs=len(body.outputs), shared=False)
        protos.set_attributes(node.native, result.attrs)
        return node

    def can_inline_constant(self, constant: Node) -> bool:
        tensor = self._model.dialect.tensor(constant)
        return not protos.is_external(tensor) and math.prod(tensor.dims) <= tensors.MAX_INSPECTED

    def _emit_sizes(self, sizes: Sequence[int | list[TensorAxis]], dtype: str) -> Port:
        def broadcast(lhs: int | Port, rhs: int | Port) -> Port:
            return self.op("Where", self.op("Equal", lhs, [1]), rhs, lhs)

        return self.sizes([x if isinstance(x, int) else reduce(broadcast, starmap(self.size, x)) for x in sizes])
