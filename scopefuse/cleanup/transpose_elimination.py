"""Removing pairs of transposes that undo each other."""

from scopefuse.graph.core import Graph, Node


def cancel_transposes(graph: Graph) -> None:
    """A kernel that takes its channels first often follows a convolution whose own were just moved back."""
    for node in graph.sorted():
        if node.op == "transpose" and are_inverse_transposes(first := node.operands[0].node, node):
            for consumer, index in list(node.output.uses):
                if consumer is not graph.sink:
                    graph.set_input(consumer, index, first.operands[0])
            graph.prune([node])


def are_inverse_transposes(first: Node, second: Node) -> bool:
    perm = compose_permutations(first, second)
    return perm is not None and perm == sorted(perm)


def compose_permutations(first: Node, second: Node) -> list[int] | None:
    """Return the permutation of both nodes together, if they are transposes."""
    inner, outer = (node.arguments.get("perm") if node.op == "transpose" else None for node in (first, second))
    if not (inner and outer and sorted(inner) == sorted(outer) == list(range(len(inner)))):
        return None
    return [inner[axis] for axis in outer]
