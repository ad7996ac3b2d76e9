"""Replacing fused nodes by placeholders, which tf2onnx carries over without looking inside."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from scopefuse.backend.builder import Builder, InsertionPoint, TensorAxis
from scopefuse.backend.driver import LoweringDriver
from scopefuse.backend.functions import outline_region
from scopefuse.backend.replacement import reroute_shape_consumers
from scopefuse.converters.frozen_graph import FrozenGraph, FrozenGraphModel, pruned
from scopefuse.converters.hazards import is_unguarded
from scopefuse.converters.weights import make_placeholder
from scopefuse.errors import Refusal
from scopefuse.formats.op_mapping import OpTable
from scopefuse.formats.tensorflow import protos
from scopefuse.formats.tensorflow.builder import TensorFlowBuilder
from scopefuse.formats.tensorflow.protos import DTypeAttribute
from scopefuse.formats.tensorflow.writer import Writer
from scopefuse.fusion.fused_node import Fusion
from scopefuse.fusion.result import FusionScopesResult
from scopefuse.graph.core import Graph, Node, Port
from scopefuse.graph.fingerprint import canonicalize_tensor_infos
from scopefuse.graph.op_schema import OpCategory
from scopefuse.graph.region import Region
from scopefuse.graph.structure import compute_graph_key
from scopefuse.graph.symbolic_dims import resolve_dim
from scopefuse.graph.tensor_info import MANTISSA_BITS, TensorInfo

# TensorFlow's one op that takes and returns any tensors, and that no optimizer evaluates, merges or inlines.
PLACEHOLDER_OP = "PyFunc"


@dataclass(eq=False)
class PlaceholderInfo:
    """What a placeholder stands for, with all that was inferred about its tensors in TensorFlow."""

    fusion: Fusion
    inputs: Sequence[TensorInfo]
    roles: Sequence[int]
    """Which of the fused type's inputs each input is; -1 if only the body needs it."""
    outputs: list[TensorInfo]
    body: FrozenGraph
    """The original nodes."""
    is_elementwise: bool
    """Whether the body computes the same in any layout."""
    has_lowering: bool = False

    @property
    def keeps_layout(self) -> bool:
        """Whether it maps one tensor to another of the same shape, given weights alone."""
        if not self.has_lowering or not self.inputs or not all(info.weight for info in self.inputs[1:]):
            return False
        return self.inputs[0].shape is not None and [self.inputs[0].shape] == [info.shape for info in self.outputs]


class PlaceholderDriver(LoweringDriver):
    """Decides nothing that a lowering could decide: only a type that is never lowered is inlined before conversion."""

    def _may_be_replaced(self, builder: Builder, fusion: Fusion, region: Region, site: InsertionPoint) -> bool:
        """The lowerings emit ONNX nodes, so they cannot be tried on this graph."""
        lowerings = self._get_lowerings(fusion).values()
        return self._get_fallback(fusion) != "inline" or not all(each.always_refuses for each in lowerings)

    def _replace(
        self, builder: Builder, fusion: Fusion, region: Region, outputs: list[Port], site: InsertionPoint
    ) -> list[Node]:
        assert isinstance(builder, _PlaceholderBuilder)
        lowerings, fallback = self._get_lowerings(fusion), self._get_fallback(fusion)
        if fallback == "inline" and all(lowering.always_refuses for lowering in lowerings.values()):
            return super()._replace(builder, fusion, region, outputs, site)
        if lowerings or fallback == "custom":
            with builder.attempt(site):
                region = _exclude_shape_computation(builder, region)
        region = self._lower_members(builder, region, outputs)
        extra = [port for port in outputs[len(region.outputs) :] if port in region.extra_live_outs]
        try:
            with builder.attempt(replace(site, template_node=region.outputs[0].node)):
                builder.fusion, builder.has_lowering = fusion, bool(lowerings)
                outline_region(builder, fusion, region, [*region.outputs, *extra])
        except Refusal as refusal:
            fusion.became, fusion.note = "inline", refusal.reason
        return [*builder.created, *region.members]


def _exclude_shape_computation(builder: Builder, region: Region) -> Region:
    """Read the sizes that are needed outside from the inputs, or they would keep the body alive beside its lowering."""
    if not (tensors := region.shape_used_tensors):
        return region
    reroute_shape_consumers(builder, region, tensors)
    members: dict[Node, None] = {}
    for node in region.members:
        is_size = node.outputs and node.output.facts.value is not None and node.output not in region.outputs
        if node in builder.graph and not (is_size and members.keys().isdisjoint(node.producers)):
            members[node] = None
    return Region(members, region.inputs, region.outputs)


class PlaceholderModel(FrozenGraphModel):
    def __init__(self, network: FrozenGraph, table: OpTable) -> None:
        super().__init__(network, table)
        self.placeholders: dict[bytes, PlaceholderInfo] = {}
        """By token."""
        self._bodies: dict[Hashable, FrozenGraph] = {}

    def builder(self, graph: Graph) -> TensorFlowBuilder:
        return _PlaceholderBuilder(graph, self)

    def fused(self) -> FrozenGraph:
        self.finish()
        ends = [*self._network.inputs.values(), *self._network.outputs.values()]
        return replace(self._network, graph_def=pruned(self.message, ends))

    def freeze_body(self, body: Graph) -> FrozenGraph:
        """Structurally equal bodies share one."""
        argument_infos = canonicalize_tensor_infos(tuple(node.output.facts for node in body.inputs))
        if (key := (compute_graph_key(body), argument_infos, *map(is_unguarded, body))) not in self._bodies:
            body.native = graph_def = protos.GraphDef(library=self.message.library, versions=self.message.versions)
            Writer(body, self.programs[0].dialect, {}).write_back()
            inputs = {name: name for name in (_add_argument(graph_def, node) for node in body.inputs)}
            outputs = {f"output_{index}": repr(port) for index, port in enumerate(body.outputs)}
            graph_def = pruned(graph_def, [*inputs.values(), *outputs.values()])
            self._bodies[key] = FrozenGraph(graph_def, self.payloads, inputs, outputs)
        return self._bodies[key]


def _add_argument(graph_def: Any, node: Node) -> str:
    """tf2onnx needs constants for axes and sizes, so an argument whose value is known goes unread."""
    name, dtype, facts = node.name, node.output.dtype or "", node.output.facts
    if facts.value is not None and facts.value.dtype != object:
        value = {"dtype": DTypeAttribute(dtype), "value": protos.make_tensor(facts.value, dtype)}
        protos.set_attributes(graph_def.node.add(name=name, op="Const"), value)
        name = node.graph.unique_name(name)
    make_placeholder(graph_def.node.add(name=name), dtype, facts.shape)
    return f"{name}:0"


class _PlaceholderBuilder(TensorFlowBuilder):
    fusion: Fusion
    has_lowering: bool

    def __init__(self, graph: Graph, model: PlaceholderModel) -> None:
        super().__init__(graph, model.programs[0])
        self._model = model
        self._infos: dict[Node, PlaceholderInfo] = {}

    def call(self, result: FusionScopesResult, body: Graph, inputs: Sequence[Port], roles: Sequence[int]) -> Node:
        input_types, output_types = (DTypeAttribute(list(map(self.dtype, ports))) for ports in (inputs, body.outputs))
        token = f"scopefuse_{len(self._model.placeholders)}"
        node = self.create_node(
            PLACEHOLDER_OP, inputs, len(body.outputs), token=token, Tin=input_types, Tout=output_types
        )
        for port, inner in zip(node.outputs, body.outputs, strict=True):
            port.facts = inner.facts
        is_elementwise = len(inputs) == 1 and all(
            inner.output.facts.shape == () if inner.is_constant else inner.kind is OpCategory.ELEMENTWISE
            for inner in body
            if inner not in body.inputs
        )
        input_infos, output_infos = ([port.facts for port in ports] for ports in (inputs, node.outputs))
        frozen = self._model.freeze_body(body)
        info = PlaceholderInfo(self.fusion, input_infos, roles, output_infos, frozen, is_elementwise, self.has_lowering)
        self._model.placeholders[token.encode()] = self._infos[node] = info
        return node

    def can_inline_constant(self, constant: Node) -> bool:
        """A float tensor is an input, as a custom node needs it."""
        info = constant.output.facts
        return info.known and (info.shape == () or info.dtype not in MANTISSA_BITS)

    def replace_outputs(self, ports: Sequence[Port], successors: Sequence[Port], members: Sequence[Node]) -> None:
        super().replace_outputs(ports, list(map(self._with_shape, successors, ports, strict=False)), members)

    def _with_shape(self, port: Port, like: Port) -> Port:
        """TensorFlow and tf2onnx can infer no shape through a placeholder, nor the axes and sizes that it produces."""
        if port.node not in self._infos or like.facts.shape is None:
            return port
        if like.facts.value is not None and like.facts.value.dtype != object:
            return self.constant(like.facts.value, like.dtype)
        port.facts = self._infos[port.node].outputs[port.index] = like.facts
        shaped = self.op("EnsureShape", port)
        protos.write_shape(shaped.node.native.attr["shape"].shape, like.facts.shape)
        return shaped

    def _find_size_sources(self, size: object, tensors: Sequence[Port]) -> list[TensorAxis]:
        """What a Reshape's -1 stands for is known only as the size that it is expected to be."""
        axes = ((port, axis) for port in tensors for axis in range(len(port.facts.shape or ())))
        expected = [(port, axis) for port, axis in axes if resolve_dim(port.shape[axis]) == size]
        return super()._find_size_sources(size, tensors) or expected[:1]
