"""An ONNX model from reading to writing."""

import copy
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from scopefuse.backend.runtime_profile import RuntimeProfile
from scopefuse.backend.targets import Target
from scopefuse.errors import ModelError, require
from scopefuse.formats import early_copy
from scopefuse.formats.early_copy import EarlyCopy, PartlyCopied
from scopefuse.formats.input_shapes import check_input_shape
from scopefuse.formats.onnx import opsets, protos
from scopefuse.formats.onnx.assumptions import enforce_assumptions
from scopefuse.formats.onnx.builder import DOMAIN, OnnxBuilder
from scopefuse.formats.onnx.external import ExternalData, external_tensors
from scopefuse.formats.onnx.functions import (
    get_callee_key,
    get_function_key,
    inline_common_attributes,
    state_default_attributes,
)
from scopefuse.formats.onnx.opset_policy import OpsetPolicy
from scopefuse.formats.onnx.reader import OnnxDialect, default_opset, iterate_nodes
from scopefuse.formats.onnx.writer import unique_value_name, write_back
from scopefuse.formats.op_mapping import OpTable
from scopefuse.formats.output import Content, write_files, write_with_data
from scopefuse.formats.schemas import message_class
from scopefuse.formats.tensors import NUMERIC
from scopefuse.formats.wire import LARGE, ByteSource, Chunk, ComputedBytes, LazyTensorStore, join_chunks
from scopefuse.fusion.model import Model, with_bodies
from scopefuse.graph.assumptions import ASSUMPTIONS
from scopefuse.graph.core import Graph, Node
from scopefuse.graph.lazy_tensor import LazyTensor
from scopefuse.graph.op_schema import INPUT
from scopefuse.graph.structure import compute_graph_key
from scopefuse.graph.tensor_info import TensorInfo
from scopefuse.scopes.tree import is_virtual
from scopefuse.semantics.ops import control_flow

if TYPE_CHECKING:
    from onnx import ModelProto, TensorProto

_FUNCTIONS_IR_VERSION = 8
_FUNCTION_VALUE_INFO_IR_VERSION = 10


class OnnxModel(Model):
    format = "onnx"
    default_target = "onnx"
    suffix = ".onnx"

    def __init__(self, source: ByteSource, table: OpTable, outputs: Sequence[str] = ()) -> None:
        self._path = source.path
        self.payloads = LazyTensorStore()
        self.message = self.payloads.parse(source, protos.ModelProto)
        if not self.message.HasField("graph") or (self.message.ir_version >= 3 and not self.message.opset_import):
            raise ModelError("the file is truncated, or is not an ONNX model: it lacks a graph or an opset")
        self._has_large_weights = self.payloads.byte_count >= early_copy.MIN_BYTES
        self._early_copy: EarlyCopy | None = None
        self.source_opset = default_opset(self.message)
        self._external = ExternalData(source.path)
        self.dialect = OnnxDialect(self.message, self.payloads, self._external, table)
        self.main = self.dialect.read_graph(self.message.graph, self.source_opset)
        self._specialized = inline_common_attributes(self.message, DOMAIN)
        natives = [copy.copy(self._specialized.get(get_function_key(each))) or each for each in self.message.functions]
        self.functions = [self.dialect.read_function(native, self.source_opset) for native in natives]
        self._entry_functions: list[Graph] = []
        self._link([body for body in self.functions if body.native.domain != DOMAIN])
        self._used_names = {each.name for each in natives if each.domain == DOMAIN}
        self._numbers: dict[str, Iterable[int]] = defaultdict(count)
        self._defined: dict[Hashable, str] = {}
        self._profiles: Sequence[RuntimeProfile] = ()
        self.opset_policy = OpsetPolicy(self.source_opset)
        self._protect_training_tensors()
        self._protect(outputs)

    def _link(self, functions: Sequence[Graph]) -> None:
        """Give each call its function for a body. Those that hold fused layers stay closed."""
        named = {get_function_key(each.native): each for each in functions}
        for node in self._nodes() if named else ():
            function = named.get(get_callee_key(node.native))
            if function and not node.bodies:
                node.semantics, node.op, node.bodies = control_flow.CALL(), "call", (function,)
            elif function:
                self._entry_functions.append(function)
        closed = [each for each in self.functions if each.native.domain == DOMAIN]
        self._entry_functions += [
            body for graph in with_bodies(closed) for n in graph if n.op == "call" for body in n.bodies
        ]

    @property
    def entries(self) -> Sequence[Graph]:
        return [self.main, *dict.fromkeys(self._entry_functions)]

    def _protect(self, outputs: Sequence[str]) -> None:
        ports = {port.name: port for node in self.main for port in node.outputs} if outputs else {}
        for name in outputs:
            if name not in ports:
                raise ModelError(f"there is no tensor named {name!r}")
            self.main.append_input(self.main.sink, ports[name])

    def _protect_training_tensors(self) -> None:
        """The training graphs may read any tensor of the main graph, and they update its initializers."""
        infos = self.message.training_info
        names = {name for info in infos for node in iterate_nodes(info.algorithm.node) for name in node.input}
        names.update(output.name for info in infos for output in info.algorithm.output)
        trained = {entry.key for info in infos for entry in (*info.update_binding, *info.initialization_binding)}
        for port in [port for node in self.main for port in node.outputs] if infos else ():
            if port.name in trained:
                port.node.semantics, port.node.op = INPUT, INPUT.op.name
                port.facts = TensorInfo.intern(port.dtype, port.facts.shape, weight=True)
            if port.name and (port.name in names or port.name in trained):
                self.main.append_input(self.main.sink, port)

    def add_weight(self, tensor: LazyTensor) -> TensorProto:
        """Return a message for a tensor that is computed on writing. It is external if the model's weights are."""
        message: TensorProto = protos.TensorProto(dims=tensor.shape, data_type=protos.DTYPE_CODES[tensor.dtype])
        content = ComputedBytes(tensor)
        if self.dialect.has_external_data and len(content) >= LARGE:
            self._external.attach(message, content)
        else:
            message.raw_data = self.payloads.token(content) if len(content) >= LARGE else content.read()
        return message

    @property
    def opset(self) -> int:
        return default_opset(self.message)

    def set_input_shapes(self, shapes: Mapping[str, Sequence[int | str]]) -> None:
        declared = {info.name: info for info in self.message.graph.input}
        ports = {node.output.name: node.output for node in self.main.inputs}
        for name, shape in shapes.items():
            if name not in ports:
                raise ModelError(f"there is no input named {name!r}; the inputs are {', '.join(ports)}")
            check_input_shape(name, shape, ports[name].facts)
            tensor = declared[name].type.tensor_type
            tensor.ClearField("shape")
            tensor.shape.SetInParent()
            for size in shape:
                tensor.shape.dim.add(**{"dim_value" if isinstance(size, int) else "dim_param": size})
            ports[name].facts = protos.type_facts(declared[name].type, self.dialect.symbols)

    def assume(self, assumptions: Mapping[str, str]) -> None:
        ports = {node.output.name: node.output for node in self.main.inputs}
        for name, assumption in assumptions.items():
            if name not in ports:
                raise ModelError(f"there is no input named {name!r}; the inputs are {', '.join(ports)}")
            if assumption not in ASSUMPTIONS:
                raise ModelError(f"the assumption about {name!r} is {assumption!r}, expected ones or right-padded")
            if ports[name].dtype not in NUMERIC or ports[name].facts.shape == ():
                raise ModelError(f"input {name!r} is {ports[name].facts}, but an assumption needs a numeric mask")
            self.main.assumptions[ports[name]] = assumption

    def prepare(self, target: Target, opset: int | None) -> None:
        self._profiles = target.profiles or ()
        self.opset_policy = OpsetPolicy(self.source_opset, self._profiles)
        if opset is not None or target.raises_opset:
            self.opset_policy.allow_raising(self._nodes(), opsets.get_node_max_opset, opset)
        if self.message.training_info:
            self.opset_policy.forbid_raising("the graphs in its training_info are not upgraded")

    @property
    def has_open_opset(self) -> bool:
        return self.opset_policy.is_open

    def choose_opset(self, candidates: Iterable[tuple[list[Node], int]]) -> None:
        self.opset_policy.choose(candidates)

    def describe_requirements(self) -> list[str]:
        return [
            f"{profile.name} {profile.find_min_version(self.opset, self._nodes())} or later"
            for profile in self._profiles
            if profile.find_min_version
        ]

    def _nodes(self) -> Iterator[Node]:
        graphs = with_bodies([self.main, *self.functions])
        return (node for graph in graphs for node in graph if not is_virtual(node))

    def builder(self, graph: Graph) -> OnnxBuilder:
        return OnnxBuilder(graph, self)

    def declare_custom_type(self, op: str) -> None:
        """Reserve a name in the domain that custom nodes share with functions."""
        is_free = op in self.dialect.custom_types or op not in self._used_names
        require(is_free, f"a custom node would be a call of the function {op}")
        self.dialect.custom_types.add(op)
        self._used_names.add(op)

    def define(self, op: str, body: Graph, attributes: Sequence[str]) -> str:
        """The name of a function with this body, which is added unless an equal one exists."""
        key = (op, compute_graph_key(body), *attributes)
        if key not in self._defined:
            for node in (node for graph in with_bodies([body]) for node in graph if not is_virtual(node)):
                forwarded = any(attribute.ref_attr_name for attribute in node.native.attribute)
                require(not forwarded, f"{node.name} takes an attribute from its function's caller", at=node)
            name = next(
                name for name in (f"{op}_{n}" if n else op for n in self._numbers[op]) if name not in self._used_names
            )
            self._used_names.add(name)
            for node in body.inputs:
                node.output.name = unique_value_name(self.dialect, node.name)
            for port in body.outputs:
                port.name = port.name or unique_value_name(self.dialect, "unused")
            body.native = message_class("onnx.FunctionProto")(name=name, domain=DOMAIN, attribute=attributes)
            body.native.input.extend(node.output.name for node in body.inputs)
            body.native.output.extend(port.name for port in body.outputs)
            self.functions.append(body)
            self._defined[key] = name
        return self._defined[key]

    def finish(self) -> None:
        if self.main.assumptions:
            enforce_assumptions(self.builder(self.main), self.message)
        # Only beside a new function must these nodes differ from what was read.
        for node, size in () if self._defined else self.dialect.unbind_sizes.items():
            if node in node.graph and size.node in node.graph and len(node.inputs) == 1:
                node.graph.append_input(node, size)
        message, nodes = self.message, list(self._nodes())
        opset = max(self.opset_policy.min_opset, *(node.version for node in nodes), 0)
        for root in (self.main, *self.functions):
            owner = message if root is self.main else root.native
            graphs, imported = list(with_bodies([root])), default_opset(owner)
            # A function may import an older opset than the model, and so than the nodes that it has gained.
            if opset > self.source_opset or any(node.version > imported for graph in graphs for node in graph):
                for graph in graphs:
                    opsets.upgrade(self.builder(graph), opset)
                for entry in owner.opset_import:
                    if entry.domain in ("", "ai.onnx"):
                        entry.version = opset
        if opset > self.source_opset:
            self._raise_ir_version(opsets.lowest_ir_version(opset))
        versions = {"": opset} | {_domain(entry.domain): entry.version for entry in message.opset_import}
        _import(message, nodes, versions)
        for function in self.functions:
            _import(function.native, [node for graph in with_bodies([function]) for node in graph], versions)
        for graph in (self.main, *self.functions):
            write_back(graph)
        for function in self.functions:
            state_default_attributes(function.native)
        if self.functions:
            # A function in which nothing changed goes on taking its attributes from its callers.
            originals = {get_function_key(each): each for each in message.functions}
            natives = [(get_function_key(function.native), function.native) for function in self.functions]
            functions = [originals[key] if self._specialized.get(key) == native else native for key, native in natives]
            del message.functions[:]
            message.functions.extend(functions)
        if self._defined:
            self._raise_ir_version(_FUNCTIONS_IR_VERSION)
        if self.dialect.custom_types and any(function.value_info for function in message.functions):
            self._raise_ir_version(_FUNCTION_VALUE_INFO_IR_VERSION)

    def _raise_ir_version(self, version: int) -> None:
        if self.message.ir_version < 4 <= version:
            # Listed as inputs, the weights would turn from constants into defaults.
            for graph in with_bodies([self.main]):
                weights = {tensor.name for tensor in graph.native.initializer}
                inputs = [info for info in graph.native.input if info.name not in weights]
                del graph.native.input[:]
                graph.native.input.extend(inputs)
            write_back(self.main)
        self.message.ir_version = max(self.message.ir_version, version)

    def start_copying_weights(self, path: Path) -> None:
        if self._has_external_tensors():
            self._early_copy = EarlyCopy.start(path.parent, self._external.gather(copy.copy(self.message), ""))
        elif self._has_large_weights:
            self._early_copy = EarlyCopy.start(path.parent, self._serialize(self.message))

    def save(self, path: Path) -> None:
        def reuse_early_copy(chunks: list[Chunk]) -> Content:
            return PartlyCopied(chunks, self._early_copy) if self._early_copy else chunks

        def create_contents(location: str) -> tuple[Content, Content]:
            weights = self._external.gather(message := copy.copy(self.message), location)
            return self._serialize(message), reuse_early_copy(weights)

        if self._has_external_tensors():
            write_with_data(
                path, path.parent / f"{path.name}.data", create_contents, [self._path, *self._external.files]
            )
        else:
            write_files({path: reuse_early_copy(self._serialize(self.message))}, [self._path, *self._external.files])

    def save_fragment(self, message: ModelProto, path: Path) -> None:
        """Write another model whose tensors were copied from this one's. External ones go to a file beside it."""
        data_path = path.with_suffix(".data")
        weights = self._external.gather(message, data_path.name)
        write_files({path: self.payloads.serialize(message), data_path: weights}, [])

    def _has_external_tensors(self) -> bool:
        # Locating the tensors also lists their files.
        return self.dialect.has_external_data and bool(list(map(self._external.span, external_tensors(self.message))))

    def _serialize(self, message: ModelProto) -> list[Chunk]:
        return self.payloads.serialize(message, nodes_last=self._has_large_weights)

    def to_bytes(self) -> bytes:
        message = self.message
        if self.dialect.has_external_data:
            self._external.embed(message := copy.copy(message), self.payloads.token)
        return join_chunks(self._serialize(message))

    def to_message(self) -> Any:
        import onnx

        return onnx.ModelProto.FromString(self.to_bytes())


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _import(owner: Any, nodes: Sequence[Node], versions: Mapping[str, int]) -> None:
    used = {_domain(node.native.domain) for node in nodes if not is_virtual(node)}
    for domain in sorted(used - {_domain(entry.domain) for entry in owner.opset_import}):
        owner.opset_import.add(domain=domain, version=versions.get(domain, 1))
