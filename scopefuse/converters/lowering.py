"""Lowering the placeholders in tf2onnx's model, as the fused nodes that they stand for."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache
from itertools import count
from typing import TYPE_CHECKING

import numpy as np

from scopefuse.backend.builder import Builder
from scopefuse.backend.driver import LoweringDriver
from scopefuse.backend.targets import Lowering, Target
from scopefuse.converters.activation_tails import require_exact_tail
from scopefuse.converters.frozen_graph import FrozenGraph
from scopefuse.converters.onnx_model import ConvertedModel
from scopefuse.converters.placeholders import PLACEHOLDER_OP, PlaceholderInfo
from scopefuse.errors import ModelError
from scopefuse.formats.onnx import protos
from scopefuse.formats.onnx.builder import DOMAIN, OnnxBuilder
from scopefuse.formats.onnx.reader import subgraphs
from scopefuse.formats.op_mapping import OpTable
from scopefuse.fusion.fused_node import FusedNode, Fusion, assign_topological_indices
from scopefuse.fusion.model import with_bodies
from scopefuse.graph.core import Node, Port
from scopefuse.graph.lifting import copy_nodes
from scopefuse.graph.op_schema import Op
from scopefuse.graph.region import Region
from scopefuse.graph.tensor_info import TensorInfo
from scopefuse.semantics.shape_inference import ShapeInference

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto


def create_placeholder_table(placeholders: Mapping[bytes, PlaceholderInfo]) -> OpTable:
    """Return the op mapping that gives placeholders the outputs which their layers had in TensorFlow."""

    def infer(node: Node) -> list[TensorInfo]:
        perm = node.attributes.get("perm", [])
        return [_undo_transpose(info, perm) for info in placeholders[node.attributes["token"].encode()].outputs]

    return {f"{DOMAIN}.{PLACEHOLDER_OP}": Op(PLACEHOLDER_OP, infer=infer)()}


def _undo_transpose(info: TensorInfo, perm: Sequence[int]) -> TensorInfo:
    shape = tuple(info.shape[axis] for axis in np.argsort(perm)) if info.shape and perm else info.shape
    return TensorInfo.intern(info.dtype, shape)


class ConvertedGraphDriver(LoweringDriver):
    """The original nodes of a fused node are TensorFlow's here, so they are converted only if they are needed."""

    def __init__(
        self,
        model: ConvertedModel,
        target: Target,
        lowerings: Iterable[Lowering],
        placeholders: Mapping[bytes, PlaceholderInfo],
        convert_body: Callable[[FrozenGraph], ModelProto],
    ) -> None:
        super().__init__(model, target, lowerings)
        self._converted_model = model
        self._placeholders = placeholders
        self._bodies = {id(info.body): info.body for info in placeholders.values()}
        self._convert_body = cache(lambda key: convert_body(self._bodies[key]).SerializeToString())
        self._instance_numbers = count()
        self._observed: Collection[Fusion] = ()

    def lower_placeholders(self, observed: Collection[Fusion]) -> None:
        """`observed` has the fusions whose results near 0 must keep their digits."""
        self._observed = observed
        graphs = list(with_bodies([self._converted_model.main]))
        for graph in graphs:
            builder = self._converted_model.builder(graph)
            for node in [node for node in graph.sorted() if node.op == PLACEHOLDER_OP]:
                self._create_fused_node(builder, node)
        self.run(graphs)

    def _get_lowerings(self, fusion: Fusion) -> Mapping[str, Lowering]:
        lowerings = super()._get_lowerings(fusion)
        if fusion in self._observed and self._target.profiles:
            return {name: require_exact_tail(fusion.result, lowering) for name, lowering in lowerings.items()}
        return lowerings

    def _create_fused_node(self, builder: OnnxBuilder, node: Node) -> list[Node]:
        """Return the nodes that take the place of a placeholder: a fused node, perhaps with casts and transposes."""
        graph, info = node.graph, self._placeholders[node.attributes["token"].encode()]
        input_infos, perm = list(info.inputs), node.attributes.get("perm", [])
        builder.set_insertion_point(node)
        if perm and info.is_elementwise:
            input_infos[0] = _undo_transpose(input_infos[0], perm)
        elif perm:
            graph.set_input(node, 0, builder.transpose(node.operands[0], perm))
            result, node.output.facts = node.output, _undo_transpose(info.outputs[0], perm)
            restored = builder.op("Transpose", node.operands[0], perm=np.argsort(perm).tolist(), shared=False)
            graph.reassign_producer(result, restored)
            graph.set_input(result.node, 0, node.output)
            result.node.topological_index, node.output.facts = node.topological_index, info.outputs[0]
        else:
            for port, output_info in zip(node.outputs, info.outputs, strict=True):
                port.facts = output_info
        for index, (port, input_info) in enumerate(zip(node.operands, input_infos, strict=True)):
            graph.set_input(node, index, _restore_tensor_info(builder, port, input_info))
        ports = dict(zip(info.roles, node.operands, strict=True))
        original = info.fusion.region
        region = Region(
            [node], list(map(ports.get, range(len(original.inputs)))), node.outputs[: len(original.outputs)]
        )
        return [*builder.created, FusedNode(info.fusion, region, [node], list(node.outputs))]

    def _lower_members(self, builder: Builder, region: Region, outputs: Sequence[Port]) -> Region:
        assert isinstance(builder, OnnxBuilder)
        match [node for node in region.members if node in builder.graph]:
            case [placeholder] if placeholder.op == PLACEHOLDER_OP:
                region = Region(self._inline_body(builder, placeholder), region.inputs, region.outputs)
        return super()._lower_members(builder, region, outputs)

    def _inline_body(self, builder: OnnxBuilder, placeholder: Node) -> list[Node]:
        """Replace a placeholder by its converted body, and return the nodes of that."""
        graph, info = builder.graph, self._placeholders[placeholder.attributes["token"].encode()]
        try:
            message = protos.ModelProto.FromString(self._convert_body(id(info.body))).graph
        except ModelError as error:
            if not info.fusion.note:
                raise
            raise ModelError(f"{error} (the layer is not lowered: {info.fusion.note})") from error
        _prefix_names(message, f"{info.fusion.result.name}_{next(self._instance_numbers)}/")
        body = self._converted_model.dialect.read_graph(message, builder.opset)
        ports = {node.output: port for node, port in zip(body.inputs, placeholder.operands, strict=True)}
        builder.set_insertion_point(placeholder)
        builder.created += copy_nodes(
            [node for node in body.sorted() if node not in body.inputs], graph, ports
        ).values()
        inference = ShapeInference()
        for node in builder.created:
            if not node.is_constant:
                inference.visit(node)
        assign_topological_indices(builder.created, placeholder)
        builder.replace_outputs(list(placeholder.outputs), [ports[port] for port in body.outputs], [])
        nodes = list(builder.created)
        graph.prune([placeholder, *nodes])
        nodes = [node for node in nodes if node in graph and not node.is_constant]
        expand = (self._create_fused_node(builder, n) if n.op == PLACEHOLDER_OP else [n] for n in nodes)
        return [node for group in expand for node in group]


def _restore_tensor_info(builder: OnnxBuilder, port: Port, info: TensorInfo) -> Port:
    """tf2onnx loses shapes, and widens some integers."""
    if port.dtype and info.dtype and port.dtype != info.dtype:
        port = builder.cast(port, info.dtype)
    if info.shape is not None and not port.node.is_constant:
        value = port.facts.value if info.value is None else info.value
        port.facts = TensorInfo.intern(info.dtype, info.shape, value, info.fill, port.facts.weight or info.weight)
    return port


def _prefix_names(graph: GraphProto, prefix: str) -> None:
    for info in (*graph.input, *graph.output, *graph.value_info):
        info.name = prefix + info.name
    for tensor in graph.initializer:
        tensor.name = prefix + tensor.name
    for node in graph.node:
        node.name = prefix + node.name
        for names in (node.input, node.output):
            names[:] = [name and prefix + name for name in names]
        for subgraph in subgraphs(node):
            _prefix_names(subgraph, prefix)
