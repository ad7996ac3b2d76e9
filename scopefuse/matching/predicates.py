"""Classifications of nodes and tensors that region searches share."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from scopefuse.graph.core import Node, Port
from scopefuse.graph.loop_parts import origin
from scopefuse.graph.op_schema import OpCategory

_SHAPE_READERS = frozenset({"shape", "size", "rank", "full_like"})
_DATA_MOVEMENT = frozenset({OpCategory.RESHAPE, OpCategory.TRANSPOSE, OpCategory.REPEAT, OpCategory.INDEX})


def is_shape_reader(node: Node) -> bool:
    """Return whether `node` reads only the shape of its operand."""
    return node.op in _SHAPE_READERS


def find_value_consumers(port: Port) -> list[Node]:
    """Return the consumers that read the elements of `port`, once per use."""
    return [node for node, _ in port.uses if node.op not in _SHAPE_READERS]


def is_data_movement(node: Node) -> bool:
    """Return whether `node` only selects, repeats or rearranges elements."""
    return node.kind in _DATA_MOVEMENT or node.op == "identity"


def is_no_op(node: Node) -> bool:
    """Return whether `node` is an identity, or a cast or reshape that changes neither dtype nor shape."""
    if node.op != "cast" and node.kind is not OpCategory.RESHAPE:
        return node.op == "identity"
    operand, result = node.operands[0].facts, node.output.facts
    return operand.dtype == result.dtype and operand.shape == result.shape


def compute_value_key(port: Port, depth: int = 8) -> Hashable:
    """Return a key that is equal for tensors that are the same computation, comparing `depth` levels of producers."""
    port = origin(port)
    node = port.node
    if port.facts.known:
        return port.facts
    if node.is_constant:
        return _ConstantKey(node)
    if not depth or not node.inputs or not (node.pure or node.op == "read_variable"):
        return port
    inputs = tuple(operand and compute_value_key(operand, depth - 1) for operand in node.inputs)
    # Two reads of a variable are equal unless their control dependencies differ.
    return node.semantics, port.index, inputs, frozenset(node.control_inputs)


@dataclass(frozen=True, eq=False)
class _ConstantKey:
    """Compares constants by value. Their data is loaded only if the rest of two keys is equal."""

    node: Node

    def __hash__(self) -> int:
        return hash(self.node.output.facts.shape)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _ConstantKey) or self.node.output.facts is not other.node.output.facts:
            return False
        read = self.node.graph.dialect.array
        return self.node is other.node or np.array_equal(read(self.node), read(other.node))
