"""The canonical view of a graph with its calls of small functions inlined, for layers that are split across functions.

Nothing is inlined in the model: a result has the calls as its members, and so must cover each of them whole.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from scopefuse.fusion.fused_node import assign_topological_indices
from scopefuse.graph.cache import Cache, CacheTable
from scopefuse.graph.core import Graph, Node, Port
from scopefuse.graph.op_schema import INPUT
from scopefuse.graph.overlay import Overlay
from scopefuse.graph.region import Region
from scopefuse.graph.traversal import depth_first
from scopefuse.matching.canonical_view import CanonicalView
from scopefuse.semantics.shape_inference import ShapeInference

MAX_INLINED_NODES = 32
"""A larger function holds whole layers rather than a part of one. Constants do not count."""

_NODE_COUNTS = CacheTable[Graph, float]()


@dataclass(frozen=True)
class _InlinedCall:
    nodes: list[Node]
    """Copies of the function's nodes, which are in the graph only while the view is active."""
    outputs: list[Port]


class InlinedView:
    """Valid for one stage. It has the interface of `CanonicalView`."""

    def __init__(self, graph: Graph, calls: Sequence[Node], run_cache: Cache) -> None:
        self._graph = graph
        self._inference = ShapeInference()
        self._ports: dict[Port, Port] = {}
        """For each output of an inlined call, the tensor that replaces it."""
        self._calls: dict[Node, _InlinedCall] = {}
        for call in calls:
            if _count_call_nodes(call, run_cache) <= MAX_INLINED_NODES:
                self._copy_call(call)
        self._callers = {node: call for call, inlined in self._calls.items() for node in inlined.nodes}
        self._overlay = Overlay()
        self._sink_index = 0.0
        if self._calls:
            self._inline()
            self._canonical = CanonicalView(graph, run_cache)
            self._revert()

    def __bool__(self) -> bool:
        return bool(self._calls)

    def activate(self) -> None:
        self._inline()
        self._canonical.activate()

    def deactivate(self) -> None:
        self._canonical.deactivate()
        self._revert()

    def project(self, region: Region) -> Region:
        """Map a region of the graph to the active view."""
        members = [node for member in region.members for node in self._expand(member) if not node.is_constant]
        inputs = [port and self._ports.get(port, port) for port in region.inputs]
        outputs = [self._ports.get(port, port) for port in region.outputs]
        return self._canonical.project(Region(members, inputs, outputs))

    def lift_all(self, regions: Sequence[Region]) -> list[list[Region]]:
        """Map each region of the inactive view to those of the graph. Only regions that span a call have any."""
        self._inline()
        lifted = self._canonical.lift_all(regions)
        self._revert()
        return [list(filter(None, map(self._collapse, group))) for group in lifted]

    def _expand(self, node: Node) -> Sequence[Node]:
        return self._calls[node].nodes if node in self._calls else [node]

    def _collapse(self, region: Region) -> Region | None:
        """Return `region` with calls in place of their nodes. One within a single call is found in the function."""
        members = dict.fromkeys(self._callers.get(node, node) for node in region.members)
        calls = [node for node in members if node in self._calls]
        if not calls or len(members) == 1:
            return None
        for node in (node for call in calls for node in self._calls[call].nodes if node not in region.members):
            if node.op != "identity" and not node.output.facts.known:
                return None
        ports = [port and self._find_graph_port(port) for port in (*region.inputs, *region.outputs)]
        inputs, outputs = ports[: len(region.inputs)], list(filter(None, ports[len(region.inputs) :]))
        if any(port and port.node in self._callers for port in ports):
            return None  # An input or an output is an inner tensor of a function.
        return None if any(port and port.node in members for port in inputs) else Region(members, inputs, outputs)

    def _find_graph_port(self, port: Port) -> Port:
        """Return the output of a call that `port` replaces, or else `port`."""
        call = self._callers.get(port.node)
        outputs = self._calls[call].outputs if call else []
        return call.outputs[outputs.index(port)] if call and port in outputs else port

    def _inline(self) -> None:
        graph, overlay = self._graph, self._overlay
        self._sink_index = graph.sink.topological_index
        for node in dict.fromkeys(consumer for port in self._ports for consumer, _ in port.uses):
            if node not in self._calls:
                overlay.set_inputs(node, [port and self._ports.get(port, port) for port in node.inputs])
        overlay.remove(graph, self._calls)
        overlay.add(graph, self._callers)
        for call, inlined in self._calls.items():
            assign_topological_indices(inlined.nodes, call)

    def _revert(self) -> None:
        self._overlay.revert()
        if self._graph.sink.topological_index != self._sink_index:
            self._graph.sorted()

    def _copy_call(self, call: Node) -> None:
        nodes: list[Node] = []
        arguments = [port and self._ports.get(port, port) for port in call.inputs]
        outputs = self._copy_body(call.bodies[0], arguments, f"{call.name}/", nodes)
        is_computed = all(port and port.node in nodes for port in outputs)
        if is_computed and not any(node.name in self._graph.nodes for node in nodes):
            self._calls[call] = inlined = _InlinedCall(nodes, list(filter(None, outputs)))
            self._ports.update(zip(call.outputs, inlined.outputs, strict=False))

    def _copy_body(
        self, body: Graph, arguments: Sequence[Port | None], prefix: str, copies: list[Node]
    ) -> list[Port | None]:
        """Append copies of the nodes that the results of `body` need, but for identities. Return those results."""
        parameters = (node.output for node in body.inputs)
        ports: dict[Port | None, Port | None] = dict(zip(parameters, arguments, strict=False))
        for node in _list_required_nodes(body):
            inputs = list(map(ports.get, node.inputs))
            if node.op == "call":
                outputs = self._copy_body(node.bodies[0], inputs, f"{prefix}{node.name}/", copies)
            elif node.op == "identity":
                outputs = inputs[:1]
            else:
                copies.append(copy := self._copy_node(node, prefix + node.name, inputs))
                outputs = list(copy.outputs)
            ports.update(zip(node.outputs, outputs, strict=False))
        return list(map(ports.get, body.outputs))

    def _copy_node(self, node: Node, name: str, inputs: Sequence[Port | None]) -> Node:
        """The copy has the shapes of this call site, where the function has those common to all."""
        copy = Node(name, node.type, inputs, len(node.outputs), node.semantics, node.native)
        copy.graph, copy.version = self._graph, node.version
        if node.is_constant:
            copy.output.facts = node.output.facts
        else:
            self._inference.visit(copy)
        return copy


def _list_required_nodes(body: Graph) -> list[Node]:
    required = depth_first((port.node for port in body.outputs), lambda node: node.producers)
    return [node for node in required if node.semantics is not INPUT]


def _count_call_nodes(call: Node, run_cache: Cache) -> float:
    """Return the number of nodes that `call` runs, or infinity unless it is a plain call of a pure function."""
    body = call.bodies[0]
    has_signature = len(call.inputs) == len(body.inputs) and all(call.inputs) and len(call.outputs) == len(body.outputs)
    if not has_signature or call.control_inputs or call.control_outputs or (call.semantics and call.semantics.attrs):
        return math.inf
    counts = run_cache[_NODE_COUNTS]
    if body not in counts:
        counts[body] = math.inf if body.sink.control_inputs else sum(_count_nodes(body, run_cache))
    return counts[body]


def _count_nodes(body: Graph, run_cache: Cache) -> Iterator[float]:
    for node in body:
        if node.op == "call":
            yield _count_call_nodes(node, run_cache)
        elif node.semantics is not INPUT:
            is_plain = node.pure and not (node.device or node.control_inputs)
            yield int(not node.is_constant) if is_plain else math.inf
