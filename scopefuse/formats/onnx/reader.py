"""From ONNX messages to graphs, and the answers that graphs ask for later."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from scopefuse import limits
from scopefuse.errors import ModelError, Refusal
from scopefuse.formats import tensors
from scopefuse.formats.onnx import protos, signatures
from scopefuse.formats.onnx.external import ExternalData
from scopefuse.formats.onnx.op_mapping import ONNX_OPS
from scopefuse.formats.op_mapping import OpTable, translate
from scopefuse.formats.wire import Chunk, LazyTensorStore, join_chunks
from scopefuse.graph.core import Graph, Node, Port
from scopefuse.graph.dialect import split_scopes
from scopefuse.graph.op_schema import CONSTANT, INPUT, BoundOp, NativeOp
from scopefuse.graph.symbolic_dims import Dim
from scopefuse.graph.tensor_info import UNKNOWN_TENSOR_INFO, Array, TensorInfo
from scopefuse.semantics.ops import control_flow, elementwise

if TYPE_CHECKING:
    import onnx

INITIALIZER = "(initializer)"
EMITTED_BRANCH_PREFIX = "scopefuse."
"""Starts the name of each body that a lowering wrote."""
# Before this, ops broadcast by rules of their own.
OLDEST_KNOWN_OPSET = 7
_INFERENCE_DROPOUT = elementwise.IDENTITY(None, "ratio", "training_mode")
_GRAPHS = (protos.Attribute.GRAPH, protos.Attribute.GRAPHS)


def _scan(n: NativeOp) -> BoundOp | None:
    axes = {f"{side}_axes": list(n.get(f"scan_{side}_axes") or ()) for side in ("input", "output")}
    # The first version scans a batch of sequences.
    return control_flow.SCAN(scanned=int(n["num_scan_inputs"]), **axes) if n.version > 8 else None


_LOOPS: OpTable = {"Loop": control_flow.LOOP(), "Scan": _scan}


def default_opset(owner: onnx.ModelProto | onnx.FunctionProto) -> int:
    return max((entry.version for entry in owner.opset_import if entry.domain in ("", "ai.onnx")), default=0)


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    """A node's graphs, `then_branch` before `else_branch`."""
    holders = sorted((a for a in node.attribute if a.type in _GRAPHS), key=lambda a: a.name, reverse=True)
    return [graph for attribute in holders for graph in (attribute.graphs or [attribute.g])]


def iterate_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Yield node messages, each followed by those in its subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from iterate_nodes(graph.node)


class OnnxDialect:
    scope_delimiter = "/"

    def __init__(
        self, model: onnx.ModelProto, payloads: LazyTensorStore, external: ExternalData, table: OpTable
    ) -> None:
        self.names: set[str] = set()
        """Every value's name, in any graph."""
        self.symbols: dict[str, Dim] = {}
        self.has_external_data = False
        self.undeclared: set[Port] = set()
        """Outputs of new nodes whose types have to be written to value_info."""
        self.custom_types: set[str] = set()
        """The types of the new custom nodes."""
        self.unbind_sizes: dict[Node, Port] = {}
        """The inputs that `_detach_unbind_size` has removed."""
        self._census = limits.NodeLimitCounter()
        self.ir_version = model.ir_version
        self._payloads = payloads
        self._external = external
        self._table = {**ONNX_OPS, **_LOOPS, **table}
        self._local = {(function.domain, function.name) for function in model.functions}
        self._meanings: dict[Hashable, BoundOp | None] = {}
        self._constants: dict[bytes, TensorInfo | None] = {}
        self._declarations: dict[Graph, dict[str, onnx.TypeProto]] = {}
        self._namespaces: dict[str, Sequence[tuple[str, str]]] = {}

    def attributes(self, node: Node) -> Mapping[str, Any]:
        return protos.read_attributes(node.native) if isinstance(node.native, protos.NodeProto) else {}

    def serialize_attributes(self, node: Node) -> Hashable | None:
        if not isinstance(native := node.native, protos.NodeProto):
            return None
        attributes = (each.name if each.type in _GRAPHS else each.SerializeToString() for each in native.attribute)
        return native.domain, native.overload, frozenset(attributes)

    def tensor(self, node: Node) -> Any:
        return node.native if node.type == INITIALIZER else protos.constant_tensor(node.native)

    def array(self, node: Node) -> Array:
        tensor = self.tensor(node)
        if (dtype := protos.DTYPES.get(tensor.data_type)) not in tensors.NUMERIC:
            raise Refusal(f"{node.name} is not numeric", at=node)
        return tensors.from_bytes(self._content(tensor), dtype, tensor.dims)

    def declared(self, port: Port) -> TensorInfo:
        graph = port.node.graph
        if graph not in self._declarations:
            listed = [*getattr(graph.native, "value_info", ()), *getattr(graph.native, "output", ())]
            self._declarations[graph] = {info.name: info.type for info in listed if not isinstance(info, str)}
        declared = self._declarations[graph].get(port.name)
        return UNKNOWN_TENSOR_INFO if declared is None else protos.type_facts(declared, self.symbols)

    def scopes(self, node: Node) -> Sequence[tuple[str, str]]:
        if not isinstance(node.native, protos.NodeProto):
            return ()
        if (modules := self._read_modules(node)) is not None:
            return modules
        if "/" in node.native.name or self.scope_delimiter in node.native.name:
            return split_scopes(node.native.name, self.scope_delimiter)
        # PyTorch's optimizer records no module for the nodes that it creates. They belong where their neighbors meet.
        if node.inputs and (source := node.inputs[0]) and (modules := self._read_modules(source.node)):
            neighbors = (self._read_modules(consumer) or () for consumer in node.consumers)
            return [
                pairs[0]
                for pairs in takewhile(lambda pairs: len({*pairs}) == 1, zip(modules, *neighbors, strict=False))
            ]
        return ()

    def _read_modules(self, node: Node) -> Sequence[tuple[str, str]] | None:
        for entry in node.native.metadata_props if isinstance(node.native, protos.NodeProto) else ():
            if entry.key == "namespace" and isinstance(entry.value, str):
                modules = entry.value.rpartition("/")[0]  # The last pair is the op itself.
                if modules not in self._namespaces:
                    self._namespaces[modules] = _module_scopes(modules)
                return self._namespaces[modules]
        return None

    def semantics(self, native: onnx.NodeProto, version: int) -> BoundOp | None:
        domain, op = native.domain, native.op_type
        entry = self._table.get(op if domain in ("", "ai.onnx") else f"{domain}.{op}")
        if entry is None or version < OLDEST_KNOWN_OPSET or (self._local and (domain, op) in self._local):
            return None
        ports = len(native.input), len(native.output)
        if op in ("If", *_LOOPS):
            plain = {a.name: a.ints or a.i for a in native.attribute if a.type not in _GRAPHS}
            fits = signatures.fits(native, version) and len(subgraphs(native)) == (2 if op == "If" else 1)
            return translate(entry, NativeOp(plain, *ports, version)) if fits else None
        key = (domain, op, version, ports, *[attribute.SerializeToString() for attribute in native.attribute])
        if key not in self._meanings:
            described = NativeOp(protos.read_attributes(native), *ports, version)
            self._meanings[key] = translate(entry, described) if signatures.fits(native, version) else None
        return self._meanings[key]

    def read_graph(
        self, native: onnx.GraphProto, version: int, outer: Callable[[str], Port | None] | None = None
    ) -> Graph:
        graph = Graph(self, native.name, native)
        graph.is_lowered = str(native.name).startswith(EMITTED_BRANCH_PREFIX)
        ports: dict[str, Port] = {}
        weights = {tensor.name for tensor in native.initializer}
        for info in native.input:
            # Up to IR 3 every initializer is listed as an input; after that, one so listed is only a default.
            if self.ir_version >= 4 or info.name not in weights:
                facts = protos.type_facts(info.type, self.symbols)
                facts = TensorInfo.intern(facts.dtype, facts.shape, weight=info.name in weights)
                ports[info.name] = graph.add_input(info.name, facts)
        for tensor in native.initializer:
            facts = self.describe_tensor(tensor)
            if (name := tensor.name) not in ports:
                node = graph.add(Node(graph.unique_name(name), INITIALIZER, semantics=CONSTANT, native=tensor))
                node.output.facts, ports[name] = facts, node.output
        for sparse in native.sparse_initializer:
            self.has_external_data |= protos.is_external(sparse.values) or protos.is_external(sparse.indices)
            node = graph.add(Node(graph.unique_name(sparse.values.name), "(sparse initializer)", semantics=INPUT))
            ports.setdefault(sparse.values.name, node.output)
        self.names.update(info.name for info in native.value_info)
        return self._read_nodes(graph, ports, [info.name for info in native.output], version, outer)

    def read_function(self, native: onnx.FunctionProto, version: int) -> Graph:
        graph = Graph(self, native.name, native)
        ports = {name: graph.add_input(name, UNKNOWN_TENSOR_INFO) for name in native.input}
        return self._read_nodes(graph, ports, native.output, default_opset(native) or version, None)

    def _read_nodes(
        self,
        graph: Graph,
        ports: dict[str, Port],
        outputs: Iterable[str],
        version: int,
        outer: Callable[[str], Port | None] | None,
    ) -> Graph:
        for name, port in ports.items():
            port.name = name
        nodes = [self._read_node(graph, native, ports, version) for native in graph.native.node]
        nodes = [node for node in nodes if node in graph]
        self.names.update(ports)
        captured: list[Port] = []

        def find(name: str) -> Port | None:
            if name not in ports and outer and (port := outer(name)):
                node = graph.add(Node(graph.unique_name(name), "(capture)", semantics=INPUT, native=port))
                node.output.name, ports[name] = name, node.output
                graph.captures[node] = len(captured)
                captured.append(port)
            return ports.get(name)

        def connect(node: Node, names: Iterable[str]) -> None:
            for name in names:
                port = ports.get(name) or (find(name) if name else None)
                if name and port is None:
                    raise ModelError(f"{node.name} reads {name!r}, which nothing produces")
                graph.append_input(node, port)

        for node in nodes:
            connect(node, node.native.input)
            if not node.is_constant and (node.semantics is None or node.type in ("If", *_LOOPS)):
                node.bodies = tuple(self.read_graph(body, version, find) for body in subgraphs(node.native))
                self.has_external_data |= any(protos.is_external(a.t) or a.tensors for a in node.native.attribute)
            for body in node.bodies:
                for capture in body.captures:
                    body.captures[capture] = len(node.inputs)
                    graph.append_input(node, capture.native)
        connect(graph.sink, outputs)
        for node in nodes:
            if node.op == "dropout":
                _resolve_dropout(node)
            elif node.op == "split_to_sequence" and (size := _detach_unbind_size(node)):
                self.unbind_sizes[node] = size
        return graph

    def _read_node(self, graph: Graph, native: onnx.NodeProto, ports: dict[str, Port], version: int) -> Node:
        op, outputs = native.op_type, native.output
        facts = self._constant_facts(native) if op == "Constant" and len(outputs) == 1 else None
        semantics = CONSTANT if facts else self.semantics(native, version) if outputs else None
        if semantics and "" in native.input and not signatures.has_required(native, version, native.input):
            semantics = None
        name = native.name or (outputs[0] if outputs else op)
        self._census.count(name, op, len(outputs))
        node = graph.add(Node(graph.unique_name(name), op, (), len(outputs), semantics, native))
        node.version = version
        if self.ir_version >= 10 and not facts:
            node.device = protos.describe_placement(native)
        for port, name in zip(node.outputs, outputs, strict=True):
            port.name = name
            if name and ports.setdefault(name, port) is not port:
                if not (facts and ports[name].node.is_constant):
                    raise ModelError(f"two nodes produce {name!r}")
                # Some exporters write a constant twice, and the runtimes use the later one.
                graph.remove([ports[name].node])
                ports[name] = port
        if facts:
            node.output.facts = facts
        return node

    def _constant_facts(self, native: onnx.NodeProto) -> TensorInfo | None:
        key = native.attribute[0].SerializeToString() if len(native.attribute) == 1 and not native.domain else b""
        if key not in self._constants:
            tensor = protos.constant_tensor(native) if key else None
            self._constants[key] = None if tensor is None else self.describe_tensor(tensor)
        return self._constants[key]

    def describe_tensor(self, tensor: onnx.TensorProto) -> TensorInfo:
        if protos.is_external(tensor):
            self.has_external_data = True
            self._external.span(tensor)
        return protos.tensor_facts(tensor, self._content)

    def _content(self, tensor: onnx.TensorProto) -> bytes:
        return join_chunks(self.locate_content(tensor))

    def locate_content(self, tensor: onnx.TensorProto) -> list[Chunk]:
        if protos.is_external(tensor):
            return [self._external.span(tensor)]
        if content := tensor.raw_data:
            return self._payloads.restore(content)
        return self._payloads.restore_list(protos.get_value_list(tensor), protos.DTYPES[tensor.data_type])


def _detach_unbind_size(node: Node) -> Port | None:
    """PyTorch passes a size of 1 with keepdims=0. onnxruntime drops the axis then, but ONNX's shape inference keeps it.

    Without the size the two agree, which a function around the consumers needs in order to load.
    """
    size = node.inputs[1] if node.inputs[1:] else None
    if size and size.facts.shape == () and size.facts.number == 1 and not node.arguments["keepdims"]:
        node.graph.set_inputs(node, node.inputs[:1])
        return size
    return None


def _resolve_dropout(node: Node) -> None:
    """A Dropout whose mask is unused is the identity if its `training_mode` is absent or false, or its `ratio` is 0."""
    _, ratio, training_mode = [*node.inputs, None, None][:3]
    is_inactive = training_mode is None or any(port and port.facts.number == 0 for port in (ratio, training_mode))
    if is_inactive and not any(port.uses for port in node.outputs[1:]):
        node.semantics, node.op = _INFERENCE_DROPOUT, _INFERENCE_DROPOUT.op.name


def _module_scopes(namespace: str) -> list[tuple[str, str]]:
    """PyTorch writes `path: class` for each module around a node, with every path in full."""
    scopes, parent = [], ""
    for pair in namespace.split("/"):
        path, _, class_name = pair.partition(": ")
        if path and path != parent:
            scopes.append((path.removeprefix(parent + "."), class_name))
            parent = path
    limits.check_limit(len(scopes), limits.MAX_SCOPE_DEPTH, "scopes around a node")
    return scopes
