"""The region search: expand from an anchor through the nodes that a predicate admits, within a budget.

A pass expands backward and forward to collect candidate inputs and outputs, completes each candidate with
`closure.enclose`, and takes the first that `find_first_verified` accepts.
"""

import heapq
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from scopefuse.errors import Refusal
from scopefuse.graph.core import Node, Port
from scopefuse.graph.traversal import Predicate, breadth_first
from scopefuse.matching.predicates import find_value_consumers


def is_unknown(port: Port) -> bool:
    return not port.facts.known


def downstream(sources: Sequence[Port], admits: Callable[[Node, set[Port]], bool], limit: int = 300) -> list[Node]:
    """Expand forward from `sources`, and return at most `limit` nodes in topological order.

    `admits` receives a consumer and the ports reached so far.
    """
    reached = set(sources)
    nodes: dict[Node, None] = {}
    queue = sorted({(node.topological_index, node.name, node) for port in sources for node in port.consumers})
    while queue and len(nodes) < limit:
        *_, node = heapq.heappop(queue)
        if node.semantics and node not in nodes and admits(node, reached):
            nodes[node] = None
            reached.update(node.outputs)
            for consumer in {consumer for port in node.outputs for consumer, _ in port.uses}:
                heapq.heappush(queue, (consumer.topological_index, consumer.name, consumer))
    return list(nodes)


def find_ancestors(
    anchors: Iterable[Port], admits: Predicate, follows: Predicate[Port] = is_unknown, *, depth: int | None = None
) -> list[Port]:
    """Expand backward, and return `anchors` and the tensors that they are computed from, nearest first.

    The search passes through the nodes that satisfy `admits` to the operands that satisfy `follows`, `depth` times.
    """

    def get_operands(port: Port) -> Iterable[Port]:
        return filter(follows, port.node.operands) if admits(port.node) else ()

    return list(breadth_first(anchors, get_operands, depth=depth))


def trace_producers(anchor: Port, admits: Predicate) -> list[Port]:
    """Return `anchor` and the chain of first operands behind it, while their consumers satisfy `admits`."""
    chain = [anchor]
    while admits(node := chain[-1].node):
        chain.append(node.operands[0])
    return chain


def trace_consumers(anchor: Port, admits: Predicate, limit: int = 300) -> list[Port]:
    """Return `anchor` and the outputs of a chain of at most `limit` sole consumers that satisfy `admits`."""
    chain = [anchor]
    while len(chain) <= limit and len(consumers := {*find_value_consumers(chain[-1])}) == 1:
        if not admits(node := consumers.pop()):
            break
        chain.append(node.output)
    return chain


class Cut(NamedTuple):
    """The `nodes` that compute the anchors from `inputs`, in the order that they were added."""

    nodes: list[Node]
    inputs: list[Port]


def enumerate_cuts(
    anchors: Iterable[Port],
    admits: Callable[[Node, Collection[Node]], object],
    follows: Predicate[Port] = is_unknown,
    limit: int = 300,
) -> Iterator[Cut]:
    """Yield ever larger cuts behind `anchors`, of at most `limit` nodes. Each adds the latest producer of an input.

    `admits` receives that producer and the nodes added so far. Operands that fail `follows` are not inputs.
    Producers of weights come last.
    """
    nodes: list[Node] = []
    inputs, rejected = list(anchors), set[Node]()
    while len(nodes) < limit and (frontier := [port for port in inputs if port.node not in rejected]):
        node = max(frontier, key=lambda port: (not port.facts.weight, port.node.topological_index)).node
        if admits(node, nodes):
            nodes = [*nodes, node]
            inputs = [p for p in dict.fromkeys([*inputs, *filter(follows, node.operands)]) if p.node is not node]
            yield Cut(nodes, inputs)
        else:
            rejected.add(node)


def find_first_verified[*Ts, R](verify: Callable[[*Ts], R], candidates: Iterable[tuple[*Ts]]) -> R:
    """Return the first `verify(*candidate)` that does not raise `Refusal`.

    If all do, raise the first near miss, or else the first refusal.
    """
    refusals = []
    for candidate in candidates:
        try:
            return verify(*candidate)
        except Refusal as refusal:
            refusals.append(refusal)
    raise max(refusals, key=lambda refusal: refusal.near, default=Refusal("there is no candidate region", near=False))
