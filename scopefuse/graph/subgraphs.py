"""The subgraph between two sets of nodes."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from scopefuse.errors import GraphError
from scopefuse.graph import traversal
from scopefuse.graph.core import Node
from scopefuse.graph.op_schema import INPUT
from scopefuse.graph.traversal import Predicate


class SubGraph(NamedTuple):
    nodes: list[Node]
    """In order of discovery."""
    extra_starts: list[Node]
    """The nodes at which `is_extra_start` ended the search."""


def sub_graph_between(
    starts: Iterable[Node],
    ends: Iterable[Node],
    *,
    is_extra_start: Predicate | None = None,
    enter: Predicate | None = None,
    control: bool = True,
    allow_unreachable_ends: bool = False,
) -> SubGraph:
    """Return the nodes connected to `starts`, without traversing upstream of them or downstream of `ends`.

    Side inputs and dead ends are included. Raises `GraphError` if that includes an input of the graph.
    """
    first, last = dict.fromkeys(starts), dict.fromkeys(ends)
    get_producers, get_consumers = (
        (traversal.producers, traversal.consumers) if control else (traversal.data_producers, traversal.data_consumers)
    )
    extra: list[Node] = []

    def step(node: Node) -> list[Node]:
        successors = [] if node in last else get_consumers(node)
        if node in first:
            return successors
        if is_extra_start and is_extra_start(node):
            extra.append(node)
            return successors
        return successors + get_producers(node)

    if not allow_unreachable_ends:
        reached = traversal.breadth_first(first, get_consumers)
        if unreachable := next((node for node in last if node not in reached), None):
            raise GraphError(f"no path leads from {', '.join(node.name for node in first)} to {unreachable.name}")
    return SubGraph(_check_no_inputs(traversal.breadth_first(first, step, enter=enter)), extra)


def inverted_sub_graph_between(
    starts: Iterable[Node], ends: Iterable[Node], *, is_extra_start: Predicate | None = None, control: bool = True
) -> SubGraph:
    """Return the ancestors of `starts`, up to and including `ends`."""
    first, last = dict.fromkeys(starts), set(ends)
    extra: list[Node] = []

    def advance(node: Node) -> bool:
        if node not in first and is_extra_start and is_extra_start(node):
            extra.append(node)
            return False
        return node not in last

    trail = traversal.breadth_first(
        first, traversal.producers if control else traversal.data_producers, advance=advance
    )
    return SubGraph(_check_no_inputs(trail), extra)


def _check_no_inputs(trail: Mapping[Node, Node | None]) -> list[Node]:
    for node in trail:
        if node.semantics is INPUT:
            path = traversal.format_path(traversal.path_to(node, trail))
            raise GraphError(f"the sub-graph takes in the input {node.name}, by way of {path}")
    return list(trail)
