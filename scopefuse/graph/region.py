"""A set of nodes seen as one function from some ports to others."""

from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property

from scopefuse.graph.core import Graph, Node, Port, sort_topologically
from scopefuse.graph.fingerprint import canonicalize_tensor_infos
from scopefuse.graph.tensor_info import MANTISSA_BITS
from scopefuse.graph.traversal import breadth_first, data_consumers, data_producers, depth_first


class Region:
    def __init__(self, members: Iterable[Node], inputs: Sequence[Port | None], outputs: Sequence[Port]) -> None:
        self.members = dict.fromkeys(sort_topologically(members))
        self.inputs = list(inputs)
        """The function's arguments; None for an optional one that is left out."""
        self.outputs = list(outputs)

    @staticmethod
    def from_nodes(members: Iterable[Node], inputs: Sequence[Port | None], outputs: Sequence[Port]) -> Region:
        """The region of `members` and of the shape arithmetic that runs from one of them to another."""
        return Region(add_shape_computation(members), inputs, outputs)

    @property
    def graph(self) -> Graph:
        return next(iter(self.members)).graph

    @property
    def live_ins(self) -> list[Port]:
        """Every outside tensor that a member reads: the inputs, and also constants and sizes."""
        return find_live_ins(self.members)

    @property
    def extra_live_outs(self) -> list[Port]:
        """The inner tensors that are read outside, though they are not outputs."""
        return [port for port in find_live_outs(self.members) if port not in self.outputs]

    @property
    def shape_used_tensors(self) -> list[Port]:
        """The inner tensors whose sizes are needed outside, which would keep their producers alive."""
        needed: set[Node] = set()
        for node in reversed(self.members):
            is_size = any(port.facts.value is not None for port in node.outputs)
            if is_size and any(consumer not in self.members or consumer in needed for consumer in node.consumers):
                needed.add(node)
        inner = (p for node in self.members for p in node.outputs if p.facts.value is None and p not in self.outputs)
        return [
            p for p in inner if any(n.op == "shape" and (n in needed or n not in self.members) for n in p.consumers)
        ]

    @property
    def precision(self) -> str | None:
        """The widest float type that the region computes in."""
        floats = (port.dtype for node in self.members for port in node.outputs if not port.facts.known)
        return max((t for t in floats if t in MANTISSA_BITS), key=MANTISSA_BITS.__getitem__, default=None)

    @cached_property
    def fingerprint(self) -> Hashable:
        """Equal for regions that compute the same function of their inputs."""
        return fingerprint(self.members, [*self.inputs, *self.outputs])


def find_live_ins(members: dict[Node, None]) -> list[Port]:
    return list({port: None for node in members for port in node.inputs if port and port.node not in members})


def find_live_outs(members: dict[Node, None]) -> list[Port]:
    used = [port for node in members for port in node.outputs for user, _ in port.uses if user not in members]
    return list(dict.fromkeys(used))


def fingerprint(nodes: Iterable[Node], marked: Iterable[Port | None] = ()) -> Hashable:
    """Ops, arguments, wiring, types, shapes and known values, but no names."""
    numbers: dict[Port | None, int] = {None: 0}
    parts: list[Hashable] = []
    for node in nodes:
        parts.append(node.semantics or node)
        for port in (*node.inputs, None, *node.outputs):
            parts.append(numbers.setdefault(port, len(numbers)))
    parts += [numbers.setdefault(port, len(numbers)) for port in marked]
    return (*parts, canonicalize_tensor_infos(tuple([port.facts for port in numbers if port])))


def find_nodes_between(sources: Iterable[Port], exits: Iterable[Port]) -> list[Node]:
    """The nodes that data flows through from a source to an exit. Reading a source's shape does not count."""
    starts = set(sources)
    floor = min((port.node.topological_index for port in starts), default=0)

    def find_producers(ports: Iterable[Port]) -> list[Node]:
        return [p.node for p in ports if p not in starts and p.node.topological_index >= floor and not p.facts.known]

    found: dict[Node, None] = {}
    # Emitted nodes may have equal topological indices. The sort is stable, so the post-order breaks those ties.
    for node in sort_topologically(depth_first(find_producers(exits), lambda node: find_producers(node.operands))):
        if any(port in starts or port.node in found for port in node.operands):
            found[node] = None
    return list(found)


def add_reentrant_paths(members: Iterable[Node]) -> list[Node]:
    """Add every node on a path from one member to another, such as a mask built from an inner tensor's shape."""
    inside = dict.fromkeys(members)
    floor = min(node.topological_index for node in inside)
    ancestors = breadth_first(inside, data_producers, enter=lambda node: node.topological_index >= floor)
    return sort_topologically(breadth_first(inside, data_consumers, enter=ancestors.__contains__))


def add_shape_computation(members: Iterable[Node]) -> list[Node]:
    """Add the nodes that read a member's shape and work out a size for another member."""
    inside = dict.fromkeys(members)
    floor = min(node.topological_index for node in inside)
    helpers: set[Node] = set()
    worklist = find_live_ins(inside)
    while worklist:
        port = worklist.pop()
        node = port.node
        derived = port.facts.known or port.facts.value is not None
        if derived and node.topological_index > floor and node.pure and node not in helpers and node not in inside:
            helpers.add(node)
            worklist += filter(None, node.inputs)
    for node in sort_topologically(helpers):
        if any(port.node in inside for port in node.inputs if port):
            inside[node] = None
    return sort_topologically(inside)
