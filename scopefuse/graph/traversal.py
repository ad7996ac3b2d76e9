"""Iterative traversals, over nodes or any other hashable items (ports, graphs, names)."""

import re
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Iterator, Mapping
from itertools import islice
from typing import cast

from scopefuse.graph.core import Graph, Node, Port, is_back_edge, sort_topologically

type Step[T = Node] = Callable[[T], Iterable[T]]
"""Return the successors of an item."""
type Predicate[T = Node] = Callable[[T], object]


def producers(node: Node) -> list[Node]:
    return node.producers


def consumers(node: Node) -> list[Node]:
    return [consumer for consumer in node.consumers if consumer is not node.graph.sink]


def data_producers(node: Node) -> list[Node]:
    return [port.node for port in node.inputs if port]


def data_consumers(node: Node) -> list[Node]:
    return [consumer for port in node.outputs for consumer, _ in port.uses if consumer is not node.graph.sink]


def depth_first[T: Hashable](
    starts: Iterable[T],
    step: Step[T],
    *,
    enter: Predicate[T] | None = None,
    advance: Predicate[T] | None = None,
    pre_order: Callable[[T], object] | None = None,
    post_order: Callable[[T], object] | None = None,
    on_back_edge: Callable[[T, T], object] | None = None,
) -> list[T]:
    """Return the reachable items in post-order, which along `producers` is a topological order.

    An item that fails `enter` is skipped. One that fails `advance` is visited but not expanded. An edge to an item on
    the current path is passed to `on_back_edge(current, ancestor)` and is not followed.
    """
    is_on_path: dict[T, bool] = {}
    finished: list[T] = []
    path: list[T] = []
    stack: list[Iterator[T]] = [iter(starts)]
    while stack:
        if (item := next(stack[-1], None)) is None:
            stack.pop()
            if path:
                is_on_path[path[-1]] = False
                finished.append(path.pop())
                if post_order:
                    post_order(finished[-1])
        elif item in is_on_path:
            if is_on_path[item] and on_back_edge:
                on_back_edge(path[-1], item)
        else:
            is_on_path[item] = enter is None or bool(enter(item))
            if is_on_path[item]:
                if pre_order:
                    pre_order(item)
                path.append(item)
                stack.append(iter(dict.fromkeys(step(item)) if advance is None or advance(item) else ()))
    return finished


def breadth_first[T: Hashable](
    starts: Iterable[T],
    step: Step[T] | None = None,
    *,
    enter: Predicate[T] | None = None,
    advance: Predicate[T] | None = None,
    depth: int | None = None,
    limit: int | None = None,
) -> dict[T, T | None]:
    """Map each item within `depth` steps of `starts` to its predecessor, in the order visited.

    `step` defaults to `consumers`. `enter` and `advance` are as in `depth_first`. At most `limit` items are returned.
    """
    step = step or cast("Step[T]", consumers)
    trail: dict[T, T | None] = dict.fromkeys(islice(starts if enter is None else filter(enter, starts), limit))
    level, level_index = list(trail), 0
    while level and level_index != depth:
        next_level = []
        for item in level if advance is None else filter(advance, level):
            for other in step(item):
                if other not in trail and (enter is None or enter(other)):
                    if len(trail) == limit:
                        return trail
                    trail[other] = item
                    next_level.append(other)
        level, level_index = next_level, level_index + 1
    return trail


def trace_chain[T](start: T, step: Callable[[T], T | None]) -> list[T]:
    """Return `start`, `step(start)`, `step(step(start))` and so on, until `step` returns None."""
    chain = [start]
    while (item := step(chain[-1])) is not None:
        chain.append(item)
    return chain


def select_dependents(
    nodes: Iterable[Node], sources: Container[Port], get_inputs: Callable[[Node], Iterable[Port | None]]
) -> list[Node]:
    """Return those of `nodes` that a path within `nodes` reaches from one of `sources`, in topological order."""
    dependents: dict[Node, None] = {}
    for node in sort_topologically(nodes):
        if any(port and (port in sources or port.node in dependents) for port in get_inputs(node)):
            dependents[node] = None
    return list(dependents)


def path_to[T](node: T, trail: Mapping[T, T | None]) -> list[T]:
    """Return a shortest path from one of the starts of a `breadth_first` traversal to `node`."""
    return trace_chain(node, trail.__getitem__)[::-1]


def format_path(path: Iterable[Node]) -> str:
    return " -> ".join(node.name for node in path)


def roots(graph: Graph) -> list[Node]:
    """Return the nodes without data or control inputs."""
    return [node for node in graph if not node.producers]


def neighbourhood(node: Node, depth: int, step: Step | None = None) -> list[Node]:
    """Return the nodes within `depth` steps, nearest first. By default, edges are undirected."""
    return list(breadth_first([node], step or _get_neighbors, depth=depth))


def nearest_producers(node: Node, ops: Collection[str], *, give_up_at: Collection[str] = ()) -> list[Node]:
    """Return the first node on each backward path from `node` whose native or neutral op is in `ops`."""

    def is_traversable(other: Node) -> bool:
        return other is node or not (_has_op(other, ops) or _has_op(other, give_up_at))

    trail = breadth_first([node], data_producers, advance=is_traversable)
    return [other for other in trail if other is not node and _has_op(other, ops)]


def nodes_matching(graph: Graph, pattern: str | re.Pattern[str]) -> list[Node]:
    """Return the nodes whose names start with a match of the regular expression `pattern`."""
    match = re.compile(pattern).match
    return [node for node in graph if match(node.name)]


def is_connected(nodes: Iterable[Node]) -> bool:
    """Return whether the subgraph induced by `nodes` is weakly connected."""
    inside = dict.fromkeys(nodes)
    return len(breadth_first(list(inside)[:1], _get_neighbors, enter=inside.__contains__)) == len(inside)


def forward_consumers(node: Node) -> list[Node]:
    """Return the consumers of `node`, including the sink and excluding the target of a loop's back edge."""
    return [consumer for consumer in node.consumers if not is_back_edge(node, consumer)]


def restore_topological_order(start: Node) -> None:
    """Raise each topological index downstream of `start` that is lower than that of a producer."""
    worklist = [start]
    while worklist:
        node = worklist.pop()
        for consumer in forward_consumers(node):
            if consumer.topological_index < node.topological_index:
                consumer.topological_index = node.topological_index
                worklist.append(consumer)


def _get_neighbors(node: Node) -> list[Node]:
    return node.producers + consumers(node)


def _has_op(node: Node, ops: Collection[str]) -> bool:
    ops = [ops] if isinstance(ops, str) else ops
    return node.type in ops or node.op in ops
