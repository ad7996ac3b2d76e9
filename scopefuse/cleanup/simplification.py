"""`--simplify`: one sweep over each graph in topological order, so that every node sees simplified inputs."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cache

import numpy as np

from scopefuse.cleanup.certain_shapes import CertainShapeInference
from scopefuse.cleanup.constant_folding import fold_node, is_within_budget
from scopefuse.cleanup.no_ops import find_constant_target, find_unchanged_operand
from scopefuse.cleanup.transpose_elimination import compose_permutations
from scopefuse.errors import ScopefuseError
from scopefuse.formats.onnx import protos
from scopefuse.formats.onnx.model import OnnxModel
from scopefuse.formats.onnx.reader import INITIALIZER
from scopefuse.fusion.model import Model, with_bodies
from scopefuse.graph.core import Graph, Node, Port
from scopefuse.graph.lazy_tensor import LazyTensor
from scopefuse.graph.op_schema import INPUT
from scopefuse.graph.tensor_info import INTEGERS
from scopefuse.semantics.interpreter import is_literal

_QUANTIZATION_OPS = ("QuantizeLinear", "DequantizeLinear")
"""Runtimes find quantized kernels by these nodes, and need them for each consumer."""


def simplify_model(model: Model) -> None:
    """Simplify the main graph and the branches and loop bodies in it. Functions stay as they are."""
    if not isinstance(model, OnnxModel):
        raise ScopefuseError(f"simplify applies to ONNX output, not to {model.format}")
    inference = CertainShapeInference()
    with np.errstate(all="ignore"):
        _GraphSimplifier(model, model.main, inference).run()
    inference.restore()


class _GraphSimplifier:
    def __init__(self, model: OnnxModel, graph: Graph, inference: CertainShapeInference) -> None:
        self._model = model
        self._graph = graph
        self._inference = inference
        self._builder = model.builder(graph)
        self._values: dict[Hashable, Port] = {}
        """The first tensor with each known value, which may contain dynamic dimensions."""
        self._expressions: dict[Hashable, list[Node]] = defaultdict(list)
        self._list_inner_names = cache(_list_inner_names)
        annotations = getattr(graph.native, "quantization_annotation", ())
        self._annotated_names = {each.tensor_name for each in annotations}
        self._annotated_names.update(entry.value for each in annotations for entry in each.quant_parameter_tensor_names)

    def run(self) -> None:
        """Nodes that fall out of use are removed at the end, since a later one may be replaced by them."""
        graph = self._graph
        self._remove_dead_nodes()
        for node in graph.sorted():
            if node.semantics is INPUT and node not in graph.captures:
                self._inference.visit_input(node.output, is_checked=graph is self._model.main)
            elif node.is_constant:
                self._merge_constant(node)
            elif node.semantics is not INPUT:
                self._inference.visit(node, has_visited_bodies=self._simplify_bodies(node))
                if node.pure and not self._is_annotated(node) and node.type not in _QUANTIZATION_OPS:
                    self._simplify_node(node)
        self._remove_dead_nodes()

    def _remove_dead_nodes(self) -> None:
        annotated = [port for node in self._graph for port in node.outputs if port.name in self._annotated_names]
        # The graph removes no node that has a consumer.
        holder = self._graph.add(Node(self._graph.unique_name("(annotations)"), "(annotations)", annotated, 0))
        self._graph.prune(list(self._graph))
        self._graph.remove([holder])

    def _is_annotated(self, node: Node) -> bool:
        """Device placements and quantization annotations refer to tensors by name."""
        return bool(node.device) or any(port.name in self._annotated_names for port in node.outputs)

    def _simplify_bodies(self, node: Node) -> bool:
        """Return whether `node` has bodies that the exporter wrote. Those that a lowering emits need no clean-up."""
        if not node.bodies or node.op == "call" or node.bodies[0] not in self._model.calls.callers:
            return False
        for body in node.bodies:
            self._inference.visit_captures(node, body)
            _GraphSimplifier(self._model, body, self._inference).run()
        return True

    def _merge_constant(self, node: Node) -> None:
        """A float initializer is a weight, which tools look up by name."""
        if (node.type != INITIALIZER or node.output.dtype == "int64") and not self._is_annotated(node):
            self._merge_value(node.output)

    def _simplify_node(self, node: Node) -> None:
        if node.op == "transpose":
            self._merge_transposes(node)
        if operand := find_unchanged_operand(node):
            self._replace(node.output, operand)
        elif len(node.outputs) == 1 and self._merge_value(node.output):
            return
        elif not (is_within_budget(self._builder, node) and fold_node(self._builder, node)):
            if node.op == "reshape":
                self._make_target_constant(node)
            self._merge_expression(node)

    def _merge_value(self, port: Port) -> bool:
        """Replace `port` by an earlier tensor of the same value, if there is one."""
        info = port.facts
        if info.value is None or not info.known or not (is_literal(port) or info.dtype in INTEGERS):
            return False
        contents = tuple(info.value.flat) if info.value.dtype.hasobject else info.value.tobytes()
        first = self._values.setdefault((info.dtype, info.shape, contents), port)
        if first is not port:
            self._replace(port, first)
        return first is not port

    def _merge_expression(self, node: Node) -> None:
        candidates = self._expressions[node.type, node.semantics, *node.inputs]
        for other in candidates:
            if _describe_node(other) == _describe_node(node):
                for port, earlier in zip(node.outputs, other.outputs, strict=True):
                    self._replace(port, earlier)
                return
        candidates.append(node)

    def _replace(self, port: Port, replacement: Port) -> None:
        """An output keeps its name, and so its producer. In a body, the new name might mean another tensor."""
        for consumer, index in list(port.uses):
            is_shadowed = consumer.bodies and replacement.name in self._list_inner_names(consumer)
            if consumer is not self._graph.sink and not consumer.device and not is_shadowed:
                self._graph.set_input(consumer, index, replacement)

    def _merge_transposes(self, node: Node) -> None:
        first = node.operands[0].node
        perm = compose_permutations(first, node)
        # If the first must stay, the second is no faster for reading its operand.
        if perm and not first.device and (perm == sorted(perm) or first.consumers == [node]):
            self._graph.set_input(node, 0, first.operands[0])
            self._set_attributes(node, perm=perm)

    def _make_target_constant(self, reshape: Node) -> None:
        if (port := reshape.inputs[1]) and not is_literal(port) and (sizes := find_constant_target(reshape)):
            target = np.array(sizes, np.int64)
            self._builder.set_insertion_point(reshape)
            key = ("int64", target.shape, target.tobytes())
            if key not in self._values:
                self._values[key] = self._builder.add_lazy_constant(
                    LazyTensor.from_function("int64", target.shape, target.copy)
                )
            self._graph.set_input(reshape, 1, self._values[key])
            self._set_attributes(reshape, allowzero=None)

    def _set_attributes(self, node: Node, **attrs: Sequence[int] | None) -> None:
        protos.set_attributes(node.native, attrs)
        node.semantics = self._model.dialect.semantics(node.native, node.version)


def _describe_node(node: Node) -> object:
    """Nodes with the same semantics can still differ in attributes that those leave out."""
    return node.native.domain, list(node.native.attribute), [bool(port.name) for port in node.outputs]


def _list_inner_names(owner: Node) -> set[str]:
    nodes = (node for body in with_bodies(owner.bodies) for node in body if node not in body.captures)
    return {port.name for node in nodes for port in node.outputs}
