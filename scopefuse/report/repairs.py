"""Single edits of a graph that may turn a near miss into a layer. They are only ever applied to a copy."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np

from scopefuse.graph.core import Node, Port
from scopefuse.graph.op_schema import INPUT, OpCategory
from scopefuse.graph.symbolic_dims import product
from scopefuse.graph.tensor_info import MANTISSA_BITS, TensorInfo
from scopefuse.graph.traversal import data_consumers
from scopefuse.matching.predicates import is_no_op
from scopefuse.semantics.ops.reduction import reduced_axes

_OTHER_FUNCTION_HINT = "correct the model if this is a mistake, or define this variant with @formula in a plugin"
_TYPICAL_EPSILON = 1e-5


class Repair(Protocol):
    """Refers to a node by its `index` in a list, so it is valid for every list with the same fingerprint."""

    @property
    def index(self) -> int: ...

    @property
    def hint(self) -> str: ...

    def apply(self, nodes: Sequence[Node]) -> None: ...

    def describe(self, nodes: Sequence[Node]) -> str:
        """Return the edit as a condition, which completes "would be LayerNorm ..."."""


@dataclass(frozen=True)
class RemoveNode:
    index: int
    operand_index: int
    hint: str = _OTHER_FUNCTION_HINT

    def apply(self, nodes: Sequence[Node]) -> None:
        node = nodes[self.index]
        _bypass_node(node, node.operands[self.operand_index])

    def describe(self, nodes: Sequence[Node]) -> str:
        node = nodes[self.index]
        constants = [f"{port.facts.number:.6g}" for port in node.operands if port.facts.number is not None]
        preposition = "by" if node.op in ("mul", "div") else "with"
        operands = f" {preposition} {' and '.join(constants)}" if constants else ""
        consumer = next(iter(data_consumers(node)), None)
        position = f"before {consumer.type}" if consumer else "at the end"
        return f"without the {node.type}{operands} {position}"


@dataclass(frozen=True)
class RemoveRounding:
    """Bypasses the cast at `index` and the one before it, which rounds to a narrower type."""

    index: int
    hint: ClassVar[str] = "export the layer in one dtype, or with casts only at its ends"

    def apply(self, nodes: Sequence[Node]) -> None:
        node = nodes[self.index]
        _bypass_node(node, node.operands[0].node.operands[0])

    def describe(self, nodes: Sequence[Node]) -> str:
        narrowed = nodes[self.index].operands[0]
        return f"without the {narrowed.node.type} to {narrowed.dtype} and back"


@dataclass(frozen=True)
class SetConstant:
    index: int
    operand_index: int
    value: float
    hint: str = _OTHER_FUNCTION_HINT

    def apply(self, nodes: Sequence[Node]) -> None:
        node = nodes[self.index]
        port = node.operands[self.operand_index]
        info = TensorInfo.intern(port.dtype, port.facts.shape, fill=np.asarray(self.value), weight=True)
        node.graph.set_input(node, node.inputs.index(port), node.graph.add_input("constant", info))

    def describe(self, nodes: Sequence[Node]) -> str:
        node = nodes[self.index]
        port = node.operands[self.operand_index]
        if port.facts.number is None:
            return f"if the scalar {port.node.name} that {node.type} reads were a constant"
        return f"if the constant of {node.type} were {self.value:.7g}, not {port.facts.number:.7g}"


@dataclass(frozen=True)
class SetAxes:
    index: int
    axes: tuple[int, ...]
    hint: ClassVar[str] = _OTHER_FUNCTION_HINT

    def apply(self, nodes: Sequence[Node]) -> None:
        _set_reduction_arguments(nodes[self.index], axes=list(self.axes))

    def describe(self, nodes: Sequence[Node]) -> str:
        node = nodes[self.index]
        return f"if the axes of {node.type} were {list(self.axes)}, not {list(_get_negative_axes(node))}"


@dataclass(frozen=True)
class KeepDimensions:
    """Edits every reduction, since a layer that drops the axis of one statistic usually drops that of all."""

    index: int
    hint: ClassVar[str] = _OTHER_FUNCTION_HINT

    def apply(self, nodes: Sequence[Node]) -> None:
        for node in filter(_drops_dimensions, nodes):
            _set_reduction_arguments(node, keepdims=True)

    def describe(self, nodes: Sequence[Node]) -> str:
        return f"if {nodes[self.index].type} had keepdims=1; its result is broadcast along other axes"


@dataclass(frozen=True)
class SwapOperands:
    index: int
    hint: ClassVar[str] = _OTHER_FUNCTION_HINT

    def apply(self, nodes: Sequence[Node]) -> None:
        node = nodes[self.index]
        node.graph.set_inputs(node, [node.inputs[1], node.inputs[0], *node.inputs[2:]])

    def describe(self, nodes: Sequence[Node]) -> str:
        return f"if the operands of {nodes[self.index].type} were swapped"


def is_opaque(node: Node) -> bool:
    """Return whether `node` has no reference implementation, and may map one float activation to another."""
    if node.bodies or node.kind is OpCategory.CONTROL or (node.semantics and node.semantics.op.evaluate):
        return False
    activations = [port for port in node.operands if not (port.facts.weight or port.facts.known)]
    if not node.outputs or not node.output.uses or activations != node.operands[:1] or not activations:
        return False
    source, result = activations[0].facts, node.output.facts
    return (
        source.dtype in MANTISSA_BITS and result.dtype in (None, source.dtype) and result.shape in (None, source.shape)
    )


def is_unary_function(node: Node) -> bool:
    """Return whether `node` is an elementwise function of one activation, such as Abs."""
    is_elementwise = node.kind is OpCategory.ELEMENTWISE and len(node.operands) == 1
    return is_elementwise and not node.output.facts.weight and _is_bypassable(node, node.operands[0])


def create_removal(index: int, node: Node) -> RemoveNode:
    """Return the edit that bypasses an opaque node or a unary function."""
    if not is_opaque(node):
        return RemoveNode(index, 0)
    hint = f"{node.type} has no reference implementation; a plugin can provide one with scopefuse_native_ops"
    return RemoveNode(index, 0, hint)


def list_repairs(nodes: Sequence[Node], indices: Sequence[int]) -> Iterator[Repair]:
    """Yield the edits of the nodes at `indices` that need no fitted value, the most likely kind first."""
    editable = [(index, nodes[index]) for index in indices]
    yield from (create_removal(index, node) for index, node in editable if is_opaque(node))
    members = set(nodes)
    for index, node in editable:
        if _undoes_cast(node) and node.operands[0].node in members and not is_no_op(node):
            yield RemoveRounding(index)
    for index, node in editable:
        for operand_index, port in enumerate(node.operands if node.kind is OpCategory.ELEMENTWISE else ()):
            if _is_scalar_input(port):
                hint = "an input or a variable can change at run time; store the value as a constant"
                yield SetConstant(index, operand_index, _TYPICAL_EPSILON, hint)
            elif _is_bypassable(node, port):
                yield RemoveNode(index, operand_index)
    reductions = [(index, node) for index, node in editable if _is_reduction(node)]
    yield from [KeepDimensions(index) for index, node in reductions if _drops_dimensions(node)][:1]
    for axes in dict.fromkeys([(-1,), *(_get_negative_axes(node) for _, node in reductions)]):
        yield from (SetAxes(index, axes) for index, node in reductions if _get_negative_axes(node) != axes)
    for index, node in editable:
        if node.op in ("sub", "div", "concat") and len(node.operands) == 2 and node.operands == node.inputs[:2]:
            yield SwapOperands(index)


def list_constants(nodes: Sequence[Node], indices: Sequence[int]) -> Iterator[SetConstant]:
    """Yield an edit that changes nothing for each nonzero float scalar, as the start of a search for its value."""
    for index in indices:
        if nodes[index].kind is OpCategory.ELEMENTWISE and nodes[index].op != "pow":
            for operand_index, port in enumerate(nodes[index].operands):
                if port.dtype in MANTISSA_BITS and (value := port.facts.number) and np.isfinite(value):
                    yield SetConstant(index, operand_index, value)


def _bypass_node(node: Node, source: Port) -> None:
    """The node stays in the graph as an unused input, so that indices and names remain valid."""
    graph, producers = node.graph, node.producers
    for consumer, position in list(node.output.uses):
        graph.set_input(consumer, position, source)
    graph.set_inputs(node, [])
    node.semantics, node.op = INPUT, INPUT.op.name
    graph.prune(producers)


def _undoes_cast(node: Node) -> bool:
    producer = node.operands[0].node if node.op == "cast" else None
    return producer is not None and producer.op == "cast" and producer.operands[0].dtype == node.output.dtype


def _is_scalar_input(port: Port) -> bool:
    is_source = port.node.semantics is INPUT or port.node.op == "read_variable"
    is_scalar = port.facts.shape is not None and product(port.facts.shape) == 1
    return is_source and is_scalar and port.dtype in MANTISSA_BITS and not port.facts.known


def _is_bypassable(node: Node, operand: Port) -> bool:
    """Return whether `node` is a function of `operand` alone. The verifier already names the casts that it refuses."""
    is_unary = [port for port in node.operands if not port.facts.known] == [operand]
    keeps_dtype = operand.dtype in MANTISSA_BITS and operand.dtype == node.output.dtype
    return is_unary and keeps_dtype and not is_no_op(node)


def _is_reduction(node: Node) -> bool:
    if node.kind is not OpCategory.REDUCE and node.op != "softmax":
        return False
    axes = np.ravel(node.arguments.get("axes", []))
    return node.output.dtype in MANTISSA_BITS and bool(node.operands[0].facts.shape) and axes.dtype.kind == "i"


def _drops_dimensions(node: Node) -> bool:
    return _is_reduction(node) and not node.arguments.get("keepdims", True)


def _get_negative_axes(node: Node) -> tuple[int, ...]:
    return tuple(axis - node.operands[0].rank for axis in reduced_axes(node))


def _set_reduction_arguments(node: Node, **arguments: object) -> None:
    assert node.semantics
    semantics = node.semantics.op(**node.arguments | arguments)
    node.graph.set_inputs(node, node.operands)
    node.semantics = semantics
