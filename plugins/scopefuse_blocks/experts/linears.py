"""The matrix products of an expert block, and the weights behind them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from scopefuse import (
    Node,
    OpCategory,
    Port,
    Refusal,
    breadth_first,
    find_value_consumers,
    is_data_movement,
    trace_consumers,
)
from scopefuse_blocks.experts.routing import (
    count_elements,
    is_float,
    list_value_consumers,
)


@dataclass(frozen=True)
class Linear:
    """A contraction of activations with weights."""

    node: Node
    x: Port
    matrices: list[Port]
    biases: list[Port]
    weight_nodes: list[Node]
    """The nodes that select and rearrange `matrices` and `biases`."""


def is_contraction(node: Node) -> bool:
    return node.kind is OpCategory.CONTRACT or node.op in ("gemm", "projection") or "matmul" in node.op


def _find_weights(port: Port) -> tuple[list[Port], list[Node]]:
    """Return the weights that `port` selects its elements from, if it is nothing else, and the nodes that do so."""

    def get_sources(port: Port) -> list[Port]:
        node = port.node
        if node.kind is OpCategory.RESHAPE and port.facts.weight:
            sizes = ([size for size in each.facts.shape or () if size != 1] for each in (port, node.operands[0]))
            if next(sizes) != next(sizes):
                return []
        return list(filter(is_float, node.operands)) if is_data_movement(node) or node.op == "cast" else []

    ancestors = breadth_first([port], get_sources)
    weights = [each for each in ancestors if not get_sources(each)]
    if not all(each.facts.weight and each.facts.shape and count_elements(each) != 1 for each in weights):
        return [], []
    return weights, [each.node for each in ancestors if get_sources(each)]


def match_linear(node: Node) -> Linear | None:
    """Return the contraction `node` with its weights and biases, if one of its operands consists of weights."""
    if not all(map(is_float, node.operands)):
        raise Refusal(f"{node.name} is quantized, and the experts' weights must be floats", at=node)
    for x, operand in (node.operands[:2], node.operands[1::-1]) if len(node.operands) > 1 else ():
        matrices, nodes = _find_weights(operand)
        if matrices:
            moved = trace_consumers(node.output, lambda other: is_data_movement(other) or other.op == "cast")[-1]
            sums = [other for other in find_value_consumers(moved) if other.op == "add"]
            terms = node.operands[2:] or [term for other in sums for term in other.operands if term is not moved]
            biases, bias_nodes = _find_weights(terms[0]) if terms else ([], [])
            return Linear(node, x, matrices, biases, [*nodes, *bias_nodes])
    return None


def group_by_role(ups: Sequence[Linear]) -> list[list[Linear]]:
    """Separate gate from up projections by the ops that follow them. Those that share a matrix stay together."""
    groups: dict[tuple[str, ...], list[Linear]] = defaultdict(list)
    keys: dict[Port, tuple[str, ...]] = {}
    for linear in ups:
        if linear.matrices[0] not in keys:
            successors = breadth_first(
                find_value_consumers(linear.node.output),
                list_value_consumers,
                enter=lambda node: not is_contraction(node),
                limit=16,
            )
            keys[linear.matrices[0]] = tuple(sorted(node.op for node in successors))
        groups[keys[linear.matrices[0]]].append(linear)
    return list(groups.values())
