"""The canonical fused node: one op for every format and target, with the original nodes as its body."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from scopefuse.fusion.result import FusionScopesResult
from scopefuse.graph.core import Node, Port
from scopefuse.graph.op_schema import BoundOp, Op
from scopefuse.graph.region import Region
from scopefuse.graph.traversal import restore_topological_order


@dataclass(frozen=True)
class PassId:
    name: str
    plugin: str


@dataclass(eq=False)
class Fusion:
    """A result whose names are resolved, and what has become of it."""

    origin: PassId
    result: FusionScopesResult
    region: Region
    scope: str
    is_requested: bool = False
    """Whether the user named it in a rule or in `--wrap`."""
    declared_definition: Op | None = None
    """The definition of its type among the `ops` of its pass."""
    definition: Op | None = None
    """The op that the region was verified against."""
    semantics: BoundOp | None = None
    """The definition with this result's attributes. Equal fusions share it, so regions that contain them are equal."""
    precision: str | None = None
    children: list[Fusion] = field(default_factory=list)
    """The fusions of earlier stages among its members."""
    became: str = ""
    lowering: str = ""
    """The name of the lowering that was used."""
    alternatives: Sequence[str] = ()
    """The names of the lowerings that were not tried."""
    note: str = ""
    """Why no lowering was used."""
    unverified: str = ""
    """Why the lowering that was used could not be verified."""
    stage: int = 0
    inner_definitions: Mapping[str, Op] = field(default_factory=dict)
    """The definitions of the ops of the result's inner nodes."""
    is_supported: bool = True
    """Whether the target accepts its type, dtypes and shapes."""
    emitted: list[Node] = field(default_factory=list)
    """The new nodes that lowering put in its place."""

    @property
    def checked(self) -> bool:
        return self.definition is not None


class FusedNode(Node):
    """Stands for its `body`, which is out of the graph until `expand` puts it back.

    The inputs are the fused type's, then every other tensor that the body reads. The outputs are the fused type's, then
    the inner tensors that are read outside.
    """

    __slots__ = ("_inner_inputs", "_inner_outputs", "_predecessors", "_successors", "body", "fusion", "originals")

    def __init__(self, fusion: Fusion, region: Region, body: Sequence[Node], outputs: Sequence[Port]) -> None:
        """Take the place of `body`, which is in topological order and has no consumers outside but of `outputs`."""
        graph, inside, last = region.graph, set(body), outputs[0].node
        extra_inputs = (port for node in body for port in node.inputs if port and port.node not in inside)
        inputs = [*region.inputs, *(port for port in dict.fromkeys(extra_inputs) if port not in region.inputs)]
        name = graph.unique_name(fusion.result.name)
        # It shares the native node of its first output for that node's scope, and is never written.
        super().__init__(name, fusion.result.op, inputs, len(outputs), fusion.semantics, last.native)
        self.fusion, self.body = fusion, list(body)
        self.originals: dict[Port, Port] = {}
        """For each port of a member that was copied because it is also needed outside: the original port."""
        self.device = next((node.device for node in body if node.device), "")
        graph.add(self)
        self._inner_inputs, self._inner_outputs = inputs, list(self.outputs)
        for port, inner in zip(outputs, self._inner_outputs, strict=True):
            graph.reassign_producer(port, inner)
        self._predecessors = [(other, node) for node in body for other in node.control_inputs if other not in inside]
        self._successors = [(other, node) for node in body for other in node.control_outputs if other not in inside]
        for predecessor, node in self._predecessors:
            graph.remove_control(predecessor, node)
            graph.add_control(predecessor, self)
        for successor, node in self._successors:
            graph.remove_control(node, successor)
            graph.add_control(self, successor)
        graph.suspend(body)
        self.topological_index = max(node.topological_index for node in (self, *body))
        restore_topological_order(self)

    @property
    def attributes(self) -> Mapping[str, object]:
        return self.fusion.result.attrs

    @property
    def signature(self) -> tuple[list[Port | None], list[Port]]:
        """The inputs and the outputs of the fused type."""
        region = self.fusion.region
        return self.inputs[: len(region.inputs)], self.outputs[: len(region.outputs)]

    def get_inner_output(self, port: Port) -> Port:
        """Return the member's output that one of this node's outputs stands for."""
        return self._inner_outputs[port.index]

    def expand(self) -> Region:
        """Replace this node by its body, and return the region of that."""
        graph, (inputs, outputs) = self.graph, self.signature
        if self.inputs != self._inner_inputs:
            # This node was rewired while its body was out of the graph.
            current = dict(zip(self._inner_inputs, self.inputs, strict=True))
            for node in self.body:
                node.inputs = [current.get(port, port) for port in node.inputs]
        graph.resume(self.body)
        for port, inner in zip(list(self.outputs), self._inner_outputs, strict=True):
            graph.reassign_producer(port, inner)
        for predecessor, node in _match_control_edges(self.control_inputs, self._predecessors):
            graph.add_control(predecessor, node)
        for successor, node in _match_control_edges(self.control_outputs, self._successors):
            graph.remove_control(self, successor)
            graph.add_control(node, successor)
        assign_topological_indices(self.body, self)
        graph.remove([self])
        return Region((node for node in self.body if not node.is_constant), inputs, outputs)


def assign_topological_indices(nodes: Sequence[Node], replaced: Node) -> None:
    """Number `nodes` in their order, between the producers of the node that they replace and its consumers."""
    last_index = replaced.topological_index
    first_index = max((node.topological_index for node in replaced.producers), default=last_index - 1)
    for offset, node in enumerate(reversed(nodes)):
        node.topological_index = last_index - offset * (last_index - first_index) / len(nodes)


def _match_control_edges(neighbors: Iterable[Node], saved: Sequence[tuple[Node, Node]]) -> list[tuple[Node, Node]]:
    """Pair each current neighbor with members. One that has replaced saved neighbors takes over all of their edges."""
    current, known = dict.fromkeys(neighbors), {neighbor for neighbor, _ in saved}
    orphans = [node for neighbor, node in saved if neighbor not in current] or [node for _, node in saved]
    kept = [edge for edge in saved if edge[0] in current]
    return kept + [(neighbor, node) for neighbor in current if neighbor not in known for node in orphans]
