"""Completing a region with its shape computations, branches and Asserts, so that it can be replaced as a whole."""

from collections.abc import Collection, Iterable, Sequence

from scopefuse.errors import Refusal
from scopefuse.graph.core import Node, Port, sort_topologically
from scopefuse.graph.frames import Frames
from scopefuse.graph.region import Region
from scopefuse.graph.traversal import Predicate, breadth_first, select_dependents
from scopefuse.semantics.interpreter import is_literal


def enclose(inputs: Sequence[Port | None], outputs: Sequence[Port], frames: Frames, limit: int = 500) -> Region:
    """Return the region that computes `outputs` from `inputs` and weights.

    Raises `Refusal` if it depends on any other tensor, or has more than `limit` nodes.
    """
    sources = {port for port in inputs if port}
    members: set[Node] = set()

    def is_computed(port: Port) -> bool:
        return port not in sources and (port in outputs or not (is_literal(port) or port.facts.weight))

    def add_producer(port: Port) -> Iterable[Port]:
        node = port.node
        if node not in members and (not node.inputs or node.semantics is None or len(members) == limit):
            raise Refusal(f"the result also depends on {port}", at=node, near=False)
        members.add(node)
        return filter(None, node.inputs)

    def is_available(port: Port | None) -> bool:
        if port is None or port in sources or port.node in members or is_literal(port):
            return True
        return port.node.op == "shape" and len(port.uses) == 1 and is_available(port.node.operands[0])

    def is_foldable(node: Node) -> bool:
        is_known = any(port.facts.known for port in node.outputs)
        return is_known and sources.isdisjoint(node.outputs) and all(map(is_available, node.inputs))

    breadth_first(outputs, add_producer, enter=is_computed)
    members |= _find_weight_arithmetic(members, sources)
    members |= _find_reentrant_paths(members, sources, next(filter(None, inputs)))
    members |= _find_unused_identities(members)
    if frames:
        members |= _find_branch_nodes(members, outputs[0], frames)
    return Region(add_exclusive_producers(members, is_foldable), inputs, outputs)


def _find_predecessors(starts: Iterable[Node], sources: Collection[Port], min_index: float) -> list[Node]:
    """Return `starts` and their ancestors above `min_index`, along data and control edges, stopping at `sources`."""

    def get_producers(node: Node) -> list[Node]:
        return [*(port.node for port in node.inputs if port and port not in sources), *node.control_inputs]

    return sort_topologically(breadth_first(starts, get_producers, enter=lambda n: n.topological_index > min_index))


def _find_weight_arithmetic(members: set[Node], sources: set[Port]) -> set[Node]:
    """Return the nodes that compute weights of `members` from those `sources` that are weights themselves."""
    if not any(port.facts.weight for port in sources):
        return set()
    ancestors = _find_predecessors(members, sources, min(port.node.topological_index for port in sources))
    dependents = select_dependents(ancestors, sources, lambda node: () if node.op == "shape" else node.inputs)
    return {node for node in dependents if node.pure and all(port.facts.weight for port in node.outputs)}


def _find_reentrant_paths(members: set[Node], sources: set[Port], first_input: Port) -> set[Node]:
    """Return `members` and the paths between them that pass through a static shape or a control edge."""
    min_index = first_input.node.topological_index
    nodes, excluded = set(members), set(_find_predecessors((port.node for port in sources), (), min_index))
    for node in _find_predecessors(members, sources, min_index):
        if node not in excluded and any(p in nodes and p.topological_index > min_index for p in node.producers):
            nodes.add(node)
    return {node for node in nodes if not node.is_constant}


def _find_unused_identities(members: set[Node]) -> set[Node]:
    """Return the unused identities with control dependencies on `members`, which optimizers leave behind."""
    successors = {successor for node in members for successor in node.control_outputs if successor.op == "identity"}
    return {node for node in successors if not node.consumers and members.issuperset(node.producers)}


def _find_branch_nodes(members: set[Node], output: Port, frames: Frames) -> set[Node]:
    """Return all nodes, unused ones included, of the conditional branches that `members` are in and `output` is not."""
    outer_context = frames.get_context(output)

    def get_neighbors(node: Node) -> Iterable[Node]:
        context = frames.get_context(node, *node.outputs)
        neighbors = (*node.consumers, *node.producers)
        return (other for other in neighbors if context & frames.get_context(other, *other.outputs) > outer_context)

    return {node for node in breadth_first(members, get_neighbors) if not node.is_constant}


def add_exclusive_producers(members: Iterable[Node], admits: Predicate) -> set[Node]:
    """Return `members` and, transitively, the pure producers that satisfy `admits` and have no other consumer."""
    nodes = set(members)
    worklist = [producer for node in nodes for producer in node.producers]
    while worklist:
        node = worklist.pop()
        if node not in nodes and node.pure and node.inputs and admits(node) and nodes.issuperset(node.consumers):
            nodes.add(node)
            worklist += node.producers
    return nodes


class RegionBuilder:
    """Grows a region from a known set of nodes, where `enclose` does not apply because they contain a loop.

    Only nodes that satisfy `is_available` are added, and never a producer of one of `inputs`.
    """

    def __init__(self, nodes: Iterable[Node], inputs: Iterable[Port], is_available: Predicate) -> None:
        self.nodes = dict.fromkeys(nodes)
        self.inputs = list(inputs)
        self.is_available = is_available

    def copy(self) -> RegionBuilder:
        return RegionBuilder(self.nodes, self.inputs, self.is_available)

    def is_live_out(self, port: Port) -> bool:
        return any(consumer not in self.nodes for consumer, _ in port.uses)

    def absorb_producer(self, ports: Collection[Port]) -> bool:
        """Add the producer of the inputs `ports` unless it has an external use. Its operand becomes an input."""
        node = next(iter(ports)).node
        inputs = list(self.inputs)
        for port in ports:
            inputs.remove(port)
        extended = RegionBuilder([*self.nodes, node], [*inputs, node.operands[0]], self.is_available)
        if any(port.node is node for port in inputs) or not self.is_available(node) or extended._absorb_uses(node):
            return False
        self.nodes, self.inputs = extended.nodes, extended.inputs
        return True

    def close(self, outputs: Collection[Port]) -> list[Node]:
        """Return the members, with the nodes that only they use. Raises `Refusal` for a live-out not in `outputs`."""
        for node in list(self.nodes):
            # In a GraphDef the sink consumes every otherwise unused node, such as the Exit of a counter.
            if consumer := self._absorb_uses(node, outputs, ignored=node.graph.sink):
                raise Refusal(f"{consumer.name} reads {node.name}, which is inside the layer", at=consumer)
        members = add_exclusive_producers(self.nodes, self._can_add)
        return sort_topologically(node for node in members if not node.is_constant)

    def _can_add(self, node: Node) -> bool:
        return bool(self.is_available(node)) and all(port.node is not node for port in self.inputs)

    def _absorb_uses(self, node: Node, outputs: Collection[Port] = (), ignored: Node | None = None) -> Node | None:
        """Add the data and control successors of `node` where possible. Return a consumer that cannot be added."""
        self.nodes |= self._find_reentrant_successors(node)
        for consumer in (consumer for port in node.outputs if port not in outputs for consumer in port.consumers):
            if (absorbed := self._find_absorbable_consumers(consumer)) is not None:
                self.nodes |= absorbed
            elif consumer is not ignored:
                return consumer
        return None

    def _find_absorbable_consumers(self, start: Node) -> dict[Node, None] | None:
        """Return `start` and its descendants, or None unless each of their paths is dead or re-enters the region."""
        is_absorbable = True

        def get_consumers(node: Node) -> list[Node]:
            nonlocal is_absorbable
            is_absorbable &= (node.pure or node.op in ("no_op", "assert")) and (node.is_constant or self._can_add(node))
            return [consumer for port in node.outputs for consumer, _ in port.uses] if is_absorbable else []

        nodes = dict.fromkeys(breadth_first([start], get_consumers, enter=lambda node: node not in self.nodes))
        for node in list(nodes) if is_absorbable else ():
            nodes |= (successors := self._find_reentrant_successors(node))
            # An Assert belongs to the region only if the region has a control dependency on it.
            if node.op == "assert" and not successors and not self._has_member_consumer([node]):
                return None
        return nodes if is_absorbable else None

    def _find_reentrant_successors(self, node: Node) -> dict[Node, None]:
        """Return the absorbable control successors of `node` that the region in turn depends on."""
        groups = (self._find_absorbable_consumers(successor) or {} for successor in node.control_outputs)
        return {successor: None for group in groups if self._has_member_consumer(group) for successor in group}

    def _has_member_consumer(self, nodes: Iterable[Node]) -> bool:
        return any(consumer in self.nodes for node in nodes for consumer in node.consumers)
