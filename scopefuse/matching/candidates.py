"""The candidate regions for a formula around one anchor node."""

from collections.abc import Collection, Container, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, islice

from scopefuse.graph.core import Node, Port, sort_topologically
from scopefuse.graph.op_schema import OpCategory
from scopefuse.graph.region import Region, fingerprint
from scopefuse.graph.symbolic_dims import are_shapes_unified, product
from scopefuse.graph.tensor_info import INTEGERS
from scopefuse.matching.predicates import is_no_op, is_shape_reader
from scopefuse.matching.region_search import downstream, enumerate_cuts

DEFAULT_CATEGORIES = frozenset(
    {OpCategory.ELEMENTWISE, OpCategory.REDUCE, OpCategory.ALONG_AXIS, OpCategory.RESHAPE, OpCategory.REPEAT}
)
_NEUTRAL_ELEMENTS = {"add": 0, "mul": 1}
_MAX_ANCESTORS = 16
_MAX_DESCENDANTS = 16
_MAX_BRANCH_DEPTH = 8
_MAX_DATA_PRODUCERS = 3
_MAX_ACTIVATIONS = 3
_MAX_SIBLINGS = 24
_MAX_WEIGHT_CHOICES = 32


@dataclass(frozen=True)
class Candidate:
    members: dict[Node, None]
    output: Port
    tensors: list[Port]
    """Inputs whose values are unknown. Each must be bound to a parameter."""
    optional: list[Port]
    """Known inputs with several elements, nearest to the output first. Each may be a parameter or a literal."""
    has_several_outputs: bool = False
    """Whether any other member may produce an output too."""

    @staticmethod
    def from_nodes(nodes: Iterable[Node], output: Port, *, has_several_outputs: bool = False) -> Candidate:
        members = dict.fromkeys(sort_topologically(nodes))
        compute_nodes = [node for node in reversed(members) if node.output.facts.value is None]
        inputs = dict.fromkeys(port for node in compute_nodes for port in node.operands if port.node not in members)
        tensors = [port for port in inputs if not port.facts.known]
        optional = list(filter(_is_possible_weight, inputs))
        return Candidate(members, output, tensors, optional, has_several_outputs)

    @cached_property
    def scalars(self) -> list[Port]:
        """Known inputs with one element, nearest to the output first. Nearly all are literals."""
        arithmetic = (node for node in reversed(self.members) if node.op != "pow" and not node.output.facts.known)
        inputs = dict.fromkeys(port for node in arithmetic for port in node.operands if port.node not in self.members)
        return [port for port in inputs if port.facts.known and port.facts.weight and not _is_possible_weight(port)]

    @property
    def ports(self) -> list[Port]:
        """Every input that can be bound to a parameter."""
        return self.tensors + self.optional + self.scalars

    def get_indices(self, ports: list[Port]) -> tuple[int, ...]:
        """Return the index of each of `ports` in `self.ports`."""
        non_scalars = self.tensors + self.optional
        return tuple(non_scalars.index(port) if port in non_scalars else self.ports.index(port) for port in ports)

    @cached_property
    def fingerprint(self) -> Hashable:
        return fingerprint(self.members, self.outputs)

    @property
    def outputs(self) -> list[Port]:
        """The tensors that a formula's outputs may be bound to, `output` first."""
        others = (port for node in self.members for port in node.outputs) if self.has_several_outputs else ()
        return [self.output, *(port for port in others if port is not self.output and not port.facts.known)]

    @cached_property
    def ops(self) -> set[str]:
        return {node.op for node in self.members}

    @cached_property
    def keeps_shape(self) -> bool:
        """Whether the output may have the shape of one of the inputs."""
        output_shape = self.output.facts.shape
        shapes = (port.facts.shape for port in self.tensors)
        return output_shape is None or any(shape is None or are_shapes_unified(shape, output_shape) for shape in shapes)

    @cached_property
    def extra_live_out_count(self) -> int:
        live_outs = {node for node in self.members if node is not self.output.node and _is_live_out(node, self.members)}
        region = Region.from_nodes(self.members, [], [self.output])
        return len(live_outs.union(port.node for port in region.shape_used_tensors))


class SearchWindow:
    """The nodes around `anchor` that a formula may cover. Windows with equal keys have equal candidates."""

    def __init__(self, anchor: Node, through: frozenset[str]) -> None:
        self.anchor = anchor
        self._through = through
        self._ancestors = self._expand_backward()
        self._members = dict.fromkeys(self._ancestors)
        self._sources = {port for node in self._ancestors for port in _get_unknown_operands(node)}
        self._descendants = self._expand_forward()
        self.nodes = sort_topologically(self._members)
        external_uses = tuple(frozenset(_classify_external_uses(node, self._members)) for node in self.nodes)
        self.context: tuple[Hashable, ...] = (external_uses, through)
        """What the candidates depend on besides the nodes."""

    def compute_key(self) -> Hashable:
        return fingerprint(self.nodes, self.anchor.outputs[:1]), *self.context

    def list_candidates(self, min_size: int = 2) -> list[Candidate]:
        """Return each region of at least `min_size` nodes from a cut to a descendant of the anchor, largest first."""
        ancestors: dict[Node, set[Node]] = {}
        for node in self.nodes:
            ancestors[node] = {node}.union(*(ancestors.get(port.node, ()) for port in node.operands))
        slices: dict[frozenset[Node], Port] = {}
        for depth in range(1, len(self._ancestors) + 1):
            cut = self._ancestors[:depth]
            if _has_dependent_inputs(
                [port for node in cut for port in _get_unknown_operands(node) if port.node not in cut], ancestors
            ):
                continue
            derived = self._find_dependents(cut)
            for last in (self.anchor, *self._descendants):
                for members in self._enumerate_data_extensions(derived & ancestors[last]):
                    slices.setdefault(frozenset(members), last.output)
        candidates = (self._create_candidate(m, port, ancestors) for m, port in slices.items() if len(m) >= min_size)
        return sorted(filter(None, candidates), key=lambda candidate: -len(candidate.members))

    def list_boundary_ops(self) -> list[str]:
        """Return the ops beside the window that the search does not pass through."""
        neighbors = (other for node in self.nodes for other in (*node.producers, *node.consumers) if other.op)
        computing = (node for node in neighbors if node.inputs and node.outputs and node.output.facts.value is None)
        return sorted({node.op for node in computing if node not in self._members and not self._is_traversable(node)})

    def find_scalar_multiplications(self) -> set[Node]:
        """Return the multiplications by a scalar, possibly a learned one, that are not upstream of the anchor."""
        products = (node for node in self.nodes if node.op == "mul" and node not in self._ancestors)
        return {node for node in products if any(port.facts.number not in (None, 1) for port in node.operands)}

    def add_siblings(self, candidate: Candidate, max_input_count: int) -> Iterator[Candidate]:
        """Yield `candidate` extended by what else is computed from its tensors, for each choice of further weights."""

        def find_siblings(weights: Container[Port] | None) -> list[Node]:
            def is_available(port: Port, reached: set[Port]) -> bool:
                if port in reached or not (port.facts.weight or port.facts.known):
                    return port in reached and port is not candidate.output
                return weights is None or port in weights or (port.facts.known and not _is_possible_weight(port))

            def admits(node: Node, reached: set[Port]) -> bool:
                is_computable = all(is_available(port, reached) for port in node.operands)
                return node in candidate.members or (is_computable and self._is_traversable(node))

            data = [port for port in candidate.tensors if not port.facts.weight]
            return [*candidate.members, *downstream(data, admits, len(candidate.members) + _MAX_SIBLINGS)]

        largest = Candidate.from_nodes(find_siblings(None), candidate.output)
        inputs = candidate.tensors + candidate.optional
        weights = [port for port in reversed(largest.tensors + largest.optional) if port not in inputs]
        for count in range(min(len(weights), max_input_count - len(candidate.tensors)), -1, -1):
            for chosen in islice(combinations(weights, count), _MAX_WEIGHT_CHOICES):
                yield Candidate.from_nodes(
                    find_siblings({*inputs, *chosen}), candidate.output, has_several_outputs=True
                )

    def _is_traversable(self, node: Node) -> bool:
        if node.semantics is None or node.semantics.op.evaluate is None:
            return False
        is_default = node.semantics.op.kind in DEFAULT_CATEGORIES or node.op == "select_rows"
        is_admitted = node.op in self._through or (is_default and not _is_same_anchor_op(node, self.anchor))
        return is_admitted and not node.output.facts.known and node.output.facts.dtype not in INTEGERS

    def _expand_backward(self) -> list[Node]:
        """Return the anchor and its ancestors, ordered so that each prefix is a cut."""
        nodes, single_input_size = [self.anchor], 1

        def admits(node: Node, _: object) -> bool:
            return node is self.anchor or self._is_traversable(node)

        for nodes, inputs in enumerate_cuts([self.anchor.output], admits, limit=_MAX_ANCESTORS):
            producers = [port.node for port in inputs if not port.facts.weight]
            boundary = [node for node in producers if not self._is_traversable(node)]
            if len(producers) == 1:
                single_input_size = len(nodes)
            if single_input_size > 1 and any(_is_same_anchor_op(node, self.anchor) for node in boundary):
                # The search has reached the previous layer, so this one starts near the last cut with a single input.
                return nodes[: single_input_size + _MAX_DATA_PRODUCERS]
            if len(boundary) >= _MAX_ACTIVATIONS:
                break
        return nodes

    def _expand_forward(self) -> list[Node]:
        """Return the descendants of the anchor, up to the first op with another full-size input, such as a residual."""
        descendants: list[Node] = []
        worklist = [self.anchor]
        for current in worklist:
            for node, _ in [use for port in current.outputs for use in port.uses]:
                if node not in descendants and len(descendants) < _MAX_DESCENDANTS and self._is_traversable(node):
                    descendants.append(node)
                    self._members[node] = None
                    external = [
                        port for port in _get_unknown_operands(node) if not self._add_branch(port, _MAX_BRANCH_DEPTH)
                    ]
                    joined = [p for p in external if not p.facts.weight and p.facts.shape == node.output.facts.shape]
                    if current.output.facts.weight:
                        self._members |= dict.fromkeys(
                            producer for port in joined for producer in self._find_data_producers(port)
                        )
                    if not joined or current.output.facts.weight:
                        worklist.append(node)
        return descendants

    def _add_branch(self, port: Port, budget: int) -> bool:
        """Add the nodes that compute `port` from the window, and return whether there are any."""
        if port in self._sources or port.node in self._members:
            return True
        if not budget or not self._is_traversable(port.node):
            return False
        if derived := sum(self._add_branch(operand, budget - 1) for operand in _get_unknown_operands(port.node)):
            self._members[port.node] = None
        return bool(derived)

    def _find_data_producers(self, port: Port) -> Iterator[Node]:
        """Yield the unary ops behind `port`, through which the data joins an anchor that reads only weights."""
        for _ in range(_MAX_DATA_PRODUCERS):
            data = [operand for operand in _get_unknown_operands(port.node) if not operand.facts.weight]
            if not self._is_traversable(port.node) or len(data) != 1:
                return
            yield port.node
            port = data[0]

    def _enumerate_data_extensions(self, members: set[Node]) -> Iterator[set[Node]]:
        yield members
        if self.anchor.output.facts.weight:
            operands = (port for node in members for port in _get_unknown_operands(node))
            data = {port for port in operands if not port.facts.weight and port.node not in members}
            for producer in self._find_data_producers(data.pop()) if len(data) == 1 else ():
                if producer in self._members:
                    members = members | {producer}
                    yield members

    def _find_dependents(self, cut: list[Node]) -> set[Node]:
        derived = set(cut)
        entries = {port for node in cut for port in _get_unknown_operands(node) if port.node not in derived}
        excluded = {port.node for port in entries}.union(self._ancestors)
        for node in self.nodes:
            if node not in excluded and any(port in entries or port.node in derived for port in node.operands):
                derived.add(node)
        return derived

    def _create_candidate(
        self, nodes: frozenset[Node], output: Port, ancestors: dict[Node, set[Node]]
    ) -> Candidate | None:
        if is_no_op(output.node):
            return None
        candidate = Candidate.from_nodes(nodes, output)
        is_redundant = starts_with_no_op(candidate) or _has_dependent_inputs(candidate.tensors, ancestors)
        return None if is_redundant else candidate


def starts_with_no_op(candidate: Candidate) -> bool:
    """Return whether the first member changes nothing, so that a smaller candidate computes the same.

    It is needed if it is on one branch of an input that other members read directly.
    """
    first = next(iter(candidate.members))
    data = _get_unknown_operands(first)
    if len(data) != 1 or any(node is not first and node in candidate.members for node in data[0].consumers):
        return False
    neutral = _NEUTRAL_ELEMENTS.get(first.op)
    is_neutral = neutral is not None and any(port.facts.number == neutral for port in first.operands)
    return is_no_op(first) or (is_neutral and data[0].facts.shape == first.output.facts.shape)


def _has_dependent_inputs(inputs: list[Port], ancestors: dict[Node, set[Node]]) -> bool:
    """Return whether one input is computed from another, so that the cut splits the layer. Weights may be shared."""
    return any(
        port.facts.weight == other.facts.weight and not ancestors[other.node].isdisjoint(node for node, _ in port.uses)
        for other in inputs
        if other.node in ancestors
        for port in inputs
    )


def _is_same_anchor_op(node: Node, anchor: Node) -> bool:
    """A second anchor belongs to another layer. Powers with different exponents count as different ops."""
    return node.op == anchor.op and (node.op != "pow" or node.operands[1].facts is anchor.operands[1].facts)


def _get_unknown_operands(node: Node) -> list[Port]:
    return [port for port in node.operands if not port.facts.known]


def _is_possible_weight(port: Port) -> bool:
    facts = port.facts
    return facts.known and facts.weight and facts.shape is not None and product(facts.shape) not in (0, 1)


def _is_live_out(node: Node, nodes: Collection[Node]) -> bool:
    return "data" in _classify_external_uses(node, nodes)


def _classify_external_uses(node: Node, nodes: Collection[Node]) -> Iterator[str]:
    users = (user for port in node.outputs for user, _ in port.uses if user not in nodes)
    return ("size" if is_shape_reader(user) else "data" for user in users)
