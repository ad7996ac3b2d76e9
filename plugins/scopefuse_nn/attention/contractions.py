"""The two products of an attention layer: a matrix product, or a broadcasting multiplication and a sum."""

from dataclasses import dataclass

from scopefuse import Node, OpCategory, Port, ops, trace_consumers, trace_producers

type OperandSlot = tuple[Node, int]
"""A member and the index of one of its operands."""

LAYOUT_CATEGORIES = (OpCategory.RESHAPE, OpCategory.TRANSPOSE)


def get_operand(slot: OperandSlot) -> Port:
    return slot[0].operands[slot[1]]


@dataclass(frozen=True)
class Contraction:
    nodes: list[Node]
    """From the node that reads both operands to the one that sums. A matrix product is both."""
    scale: float

    @staticmethod
    def from_result(port: Port) -> Contraction | None:
        """Return the contraction that computes `port`, if any."""
        node = port.node
        if _is_matrix_product(node):
            return Contraction([node], node.arguments.get("alpha", 1.0))
        if node.op != "sum":
            return None
        nodes, scale = [node], 1.0
        port = node.operands[0]
        while (scaling := match_scaling(port.node)) or rearranges(port.node):
            index, factor = scaling or (0, 1.0)
            nodes.append(port.node)
            port, scale = port.node.operands[index], scale * factor
        is_product = port.node.op == "mul" and all(operand.facts.number is None for operand in port.node.operands)
        return Contraction([port.node, *reversed(nodes)], scale) if is_product else None

    @staticmethod
    def from_probabilities(slot: OperandSlot) -> Contraction | None:
        """Return the contraction that reads the probabilities at `slot`, if any."""
        node = slot[0]
        if _is_matrix_product(node):
            return Contraction([node], node.arguments.get("alpha", 1.0))
        if node.op != "mul":
            return None
        # A factor that adds no axis is a mask or a label, not the values.
        probabilities = get_operand(slot)
        if node.output.facts.shape == probabilities.facts.shape and probabilities.node.kind is not OpCategory.REPEAT:
            return None
        terms = trace_consumers(node.output, rearranges)[-1]
        total = trace_consumers(terms, lambda consumer: consumer.op == "sum", limit=1)[-1]
        return Contraction.from_result(total) if total is not terms else None

    @property
    def product(self) -> Node:
        return self.nodes[0]

    @property
    def output(self) -> Port:
        return self.nodes[-1].output

    @property
    def is_matrix_product(self) -> bool:
        return len(self.nodes) == 1

    @property
    def sort_key(self) -> tuple[bool, bool, int]:
        """Is lower for a product of activations than for one with a table of relative positions."""
        infos = [port.facts for port in self.product.operands]
        axis_count = min(sum(size != 1 for size in info.shape or ()) for info in infos)
        return not self.is_matrix_product, any(info.weight for info in infos), -axis_count

    @property
    def is_dense(self) -> bool:
        return self.is_dense_kernel(0) or self.is_dense_kernel(1)

    def is_dense_kernel(self, index: int) -> bool:
        """Return whether operand `index` is a weight matrix or vector, rather than learned queries, keys or values."""
        info = self.product.operands[index].facts
        axes = [size for size in info.shape or () if size != 1 or self.is_matrix_product]
        return info.weight and len(axes) <= 2


def _is_matrix_product(node: Node) -> bool:
    return (node.kind is OpCategory.CONTRACT or node.op == "gemm") and len(node.operands) == 2


def rearranges(node: Node) -> bool:
    """Return whether `node` changes at most the layout or the dtype of its operand."""
    return node.op in ("identity", "cast") or node.kind in LAYOUT_CATEGORIES or ops.inserts_axes(node)


def trace_rearrangements(port: Port) -> list[Node]:
    """Return the producer of `port` and, while they only rearrange, the producers behind it."""
    return [each.node for each in trace_producers(port, rearranges)]


def match_scaling(node: Node) -> tuple[int, float] | None:
    """Return the index of the operand that `node` multiplies by a constant, and that constant."""
    for index in {"mul": (0, 1), "div": (0,)}.get(node.op, ()):
        same_shape = node.operands[index].facts.shape == node.output.facts.shape
        if same_shape and (number := node.operands[1 - index].facts.number):
            return index, number if node.op == "mul" else 1 / number
    return None
