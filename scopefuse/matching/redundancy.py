"""Finding the nodes whose value another tensor already has: no-ops and duplicated subexpressions."""

from collections.abc import Hashable

from scopefuse.graph.core import Graph, Node, Port, sort_topologically
from scopefuse.graph.op_schema import OpCategory
from scopefuse.graph.traversal import breadth_first
from scopefuse.semantics.bounds import CLAMP_OPS, find_unclamped_operand
from scopefuse.semantics.interpreter import is_literal

_POSSIBLE_NO_OPS = frozenset({"identity", "cast", "cast_like", *CLAMP_OPS})
_MATRIX_PRODUCTS = ("gemm", "conv")
_MAX_RECONVERGENCE_DEPTH = 12
_MAX_REACHED_NODES = 64
_MAX_COMPARED_DUPLICATES = 4


class RedundancyAnalysis:
    """One sweep over a graph. The findings stay valid while nodes are fused, since fusion preserves ports.

    Tensors with known values are left alone: passes read those from `Port.facts`, whatever computes them.
    """

    def __init__(self, graph: Graph) -> None:
        self.no_ops: dict[Node, int] = {}
        """For each node that returns one of its inputs, the index of that input."""
        self.duplicates: dict[Node, Node] = {}
        """For each node that repeats a computation, the first node with that computation."""
        self.cast_likes: list[Node] = []
        self.body_owners: list[Node] = []
        self._graph = graph
        self._expressions: dict[Hashable, list[Node]] = {}
        self._descendants: dict[Node, set[Node]] = {}
        for node in sort_topologically([node for node in graph if node.inputs]):
            self._visit(node)
        self._expressions.clear()
        self._descendants.clear()

    def resolve(self, port: Port) -> Port:
        """Return the one tensor that stands for all those with the value of `port`."""
        while source := self.get_source(port):
            port = source
        return port

    def get_source(self, port: Port) -> Port | None:
        """Return the earlier tensor that `port` equals, if its producer is redundant."""
        node = port.node
        if node in self.no_ops:
            return node.inputs[self.no_ops[node]]
        first = self.duplicates.get(node)
        if first and first in self._graph and first.topological_index <= node.topological_index:
            return first.outputs[port.index]
        return None

    def list_redundant_nodes(self) -> list[Node]:
        """Return those that no fusion has taken out of the graph."""
        nodes = (*self.no_ops, *self.duplicates)
        return [node for node in nodes if node in self._graph and self.get_source(node.output)]

    def _visit(self, node: Node) -> None:
        if node.bodies:
            self.body_owners.append(node)
        if node.op == "cast_like" and node.output.dtype:
            self.cast_likes.append(node)
        if not node.pure or not node.outputs or node.output.facts.value is not None or node.output.facts.known:
            return
        if node.control_inputs or node.control_outputs:
            return
        if node.op in _POSSIBLE_NO_OPS and (operand := self._find_returned_operand(node)):
            self.no_ops[node] = node.inputs.index(operand)
        elif self._may_be_duplicated(node):
            self._register_expression(node)

    def _find_returned_operand(self, node: Node) -> Port | None:
        x = find_unclamped_operand(node, self.resolve) if node.op in CLAMP_OPS else node.inputs[0]
        if x is None or any(port.uses for port in node.outputs[1:]) or node.device not in ("", x.node.device):
            return None
        # After these an Identity has a function: it reads a variable, or it is part of a loop or a branch.
        if x.node.op == "variable" or (x.node.kind is OpCategory.CONTROL and x.node.op != "exit"):
            return None
        return x if node.op == "identity" or (x.dtype and x.dtype == node.output.dtype) else None

    def _may_be_duplicated(self, node: Node) -> bool:
        for port in node.inputs:
            if port and not port.facts.known:
                return len(port.uses) > 1 or port.node in self.no_ops or self._is_in_duplicate_class(port.node)
        return False

    def _is_in_duplicate_class(self, node: Node) -> bool:
        return node in self.duplicates or node in self._descendants

    def _register_expression(self, node: Node) -> None:
        if not (node.semantics and node.semantics.op.evaluate):
            return
        key = (node.type, node.semantics, node.device, *map(self._compute_operand_key, node.inputs))
        earlier = self._expressions.setdefault(key, [])
        serialize = self._graph.dialect.serialize_attributes
        for first in earlier[-_MAX_COMPARED_DUPLICATES:]:
            if serialize(first) == serialize(node) and self._do_reconverge(first, node):
                self.duplicates[node] = first
                return
        earlier.append(node)

    def _compute_operand_key(self, port: Port | None) -> Hashable:
        if port is None or (port.node.is_constant and is_literal(port)):
            return port and port.facts
        # Tensors of equal value are not interchangeable if the gradient flows through only one of them.
        while (source := self.get_source(port)) and not (port.node in self.no_ops and _blocks_gradient(port.node)):
            port = source
        return port

    def _do_reconverge(self, first: Node, second: Node) -> bool:
        """Return whether two equal nodes can be in one layer. Merging any others would only entangle their layers."""
        return not self._find_descendants(first).isdisjoint(self._find_descendants(second))

    def _find_descendants(self, start: Node) -> set[Node]:
        """Return the nearby descendants of `start`, up to the second matrix product on each path."""

        def list_successors(item: tuple[Node, int]) -> list[tuple[Node, int]]:
            node, product_count = item
            product_count += node.kind is OpCategory.CONTRACT or node.op in _MATRIX_PRODUCTS
            consumers = (consumer for port in node.outputs for consumer, _ in port.uses if consumer.outputs)
            return [(consumer, product_count) for consumer in consumers] if product_count < 2 else []

        if start not in self._descendants:
            trail = breadth_first(
                [(start, 0)], list_successors, depth=_MAX_RECONVERGENCE_DEPTH, limit=_MAX_REACHED_NODES
            )
            self._descendants[start] = {node for node, _ in trail}
        return self._descendants[start]


def _blocks_gradient(node: Node) -> bool:
    return bool(node.semantics and node.semantics.attrs.get("blocks_gradient"))
