"""The canonical view of a graph, which passes search, and the mappings of regions between it and the graph.

In the view there are no no-ops, a duplicated subexpression occurs once, and a CastLike is a Cast. It is an overlay that
is reverted before any edit, so results name the nodes of the file, and whatever is not fused is written as it was read.
"""

from collections.abc import Iterable, Sequence
from functools import cache

from scopefuse.errors import require
from scopefuse.graph.cache import Cache, CacheTable
from scopefuse.graph.core import Graph, Node, Port
from scopefuse.graph.op_schema import BoundOp
from scopefuse.graph.overlay import Overlay
from scopefuse.graph.region import Region, find_live_ins
from scopefuse.graph.traversal import breadth_first, data_producers, depth_first, trace_chain
from scopefuse.matching.predicates import is_shape_reader
from scopefuse.matching.redundancy import RedundancyAnalysis
from scopefuse.semantics.ops.elementwise import CAST

_VIEWS = CacheTable[Graph, "CanonicalView"]()


def get_canonical_view(graph: Graph, run_cache: Cache) -> CanonicalView:
    views = run_cache[_VIEWS]
    if graph not in views:
        views[graph] = CanonicalView(graph, run_cache)
    return views[graph]


class CanonicalView:
    def __init__(self, graph: Graph, run_cache: Cache) -> None:
        self._graph = graph
        self._analysis = analysis = RedundancyAnalysis(graph)
        self.calls = [node for node in analysis.body_owners if node.op == "call"]
        bodies = (body for owner in analysis.body_owners if owner.op != "call" for body in owner.bodies)
        self._body_views = list(filter(None, (get_canonical_view(body, run_cache) for body in bodies)))
        """A pass that fuses a whole loop or branch searches its bodies."""
        self._overlay: Overlay | None = None
        self._sink_index = 0.0
        self._duplicates_by_first: dict[Node, list[Node]] = {}
        for duplicate, first in analysis.duplicates.items():
            self._duplicates_by_first.setdefault(first, []).append(duplicate)

    def __bool__(self) -> bool:
        """Whether the view differs from the graph."""
        analysis = self._analysis
        return bool(analysis.no_ops or analysis.duplicates or analysis.cast_likes or self._body_views)

    def activate(self) -> None:
        """Make the graph appear in its canonical form. It must not be edited before `deactivate`."""
        if self._overlay:
            return
        self._overlay, self._sink_index = Overlay(), self._graph.sink.topological_index
        redundant = dict.fromkeys(self._analysis.list_redundant_nodes())
        consumers = [consumer for node in redundant for port in node.outputs for consumer, _ in port.uses]
        cast_likes = [node for node in self._analysis.cast_likes if node in self._graph]
        self._rewire(self._overlay, (node for node in (*consumers, *cast_likes) if node not in redundant))
        self._overlay.remove(self._graph, redundant)
        for view in self._body_views:
            view.activate()

    def deactivate(self) -> None:
        if not self._overlay:
            return
        self._overlay.revert()
        self._overlay = None
        if self._graph.sink.topological_index != self._sink_index:
            self._graph.sorted()  # A pass has renumbered the nodes, without the redundant ones.
        for view in self._body_views:
            view.deactivate()

    def are_equal(self, first: Port, second: Port) -> bool:
        return self._analysis.resolve(first) is self._analysis.resolve(second)

    def find_input_duplicates(self, region: Region) -> dict[Port, Port]:
        """Map each tensor that members read in place of an equal input of `region` to that input."""
        resolve = self._analysis.resolve
        inputs = {resolve(port): port for port in region.inputs if port}
        others = (port for port in region.live_ins if port not in region.inputs)
        return {port: inputs[resolve(port)] for port in others if resolve(port) in inputs}

    def project(self, region: Region) -> Region:
        """Map a region of the graph to the active view."""
        resolve = self._analysis.resolve
        inputs, outputs = [port and resolve(port) for port in region.inputs], list(map(resolve, region.outputs))
        computing = (node for node in region.members if node not in self._analysis.no_ops)
        members = dict.fromkeys(resolve(node.output).node if node.outputs else node for node in computing)
        require(all(port.node in members for port in outputs), "an output is a copy of an input")
        return Region(members, inputs, outputs)

    def lift_all(self, regions: Sequence[Region]) -> list[list[Region]]:
        """Map each region of the inactive view to the graph: to several regions if the whole of it is duplicated."""
        return list(map(self._lift, regions))

    def _lift(self, region: Region) -> list[Region]:
        regions = [self._lift_to(region, region.outputs) if self._differs_in(region) else region]
        if len(region.outputs) == 1 and (port := region.outputs[0]).node in self._duplicates_by_first:
            outputs = (node.outputs[port.index] for node in self._duplicates_by_first[port.node] if node in self._graph)
            regions += [self._lift_to(region, [output]) for output in outputs if self.are_equal(output, port)]
        return regions

    def unify_inputs(self, region: Region) -> None:
        """Edit the graph so that a verified `region` depends on its inputs alone, and not on duplicates of them."""
        if not self._differs_in(region):
            return
        graph, duplicates = self._graph, self.find_input_duplicates(region)
        for port, equal_input in duplicates.items():
            for node, index in [use for use in port.uses if use[0] in region.members]:
                graph.set_input(node, index, equal_input)
        # A CastLike that takes its dtype from an inner tensor would keep that tensor alive.
        for port in region.extra_live_outs:
            for node, index in [use for use in port.uses if use[0] not in region.members and _is_dtype_operand(*use)]:
                others = filter(None, (node.inputs[0], *region.inputs))
                earlier = (other for other in others if other.node.topological_index < node.topological_index)
                if substitute := next((other for other in earlier if other.dtype == port.dtype), None):
                    graph.set_input(node, index, substitute)
        unused = [port.node for port in duplicates]
        while unused:
            node = unused.pop()
            if node in graph and not node.consumers and self._is_redundant(node):
                unused += node.producers
                graph.remove([node])

    def _is_redundant(self, node: Node) -> bool:
        return bool(node.outputs and self._analysis.get_source(node.output))

    def _differs_in(self, region: Region) -> bool:
        """Return whether the view changes a member of `region`, or a neighbor of one."""
        analysis = self._analysis

        def is_changed(node: Node) -> bool:
            return node in analysis.no_ops or node in analysis.duplicates or node.op == "cast_like"

        return bool(self) and any(
            is_changed(node) or any(map(is_changed, (*node.producers, *node.consumers))) for node in region.members
        )

    def _rewire(self, overlay: Overlay, nodes: Iterable[Node]) -> None:
        for node in dict.fromkeys(nodes):
            inputs = [port and self._analysis.resolve(port) for port in node.inputs]
            if node.op == "cast_like" and node.output.dtype:
                overlay.set_semantics(node, _bind_cast(node.output.dtype))
                inputs.pop()
            if inputs != node.inputs:
                overlay.set_inputs(node, inputs)

    def _lift_to(self, region: Region, outputs: Sequence[Port]) -> Region:
        """Return the nodes that compute `outputs` in the graph, as `region` computes its outputs in the view."""
        analysis = self._analysis

        def is_inside(node: Node) -> bool:
            return node in region.members or (
                bool(node.outputs) and analysis.resolve(node.output).node in region.members
            )

        def list_producers(node: Node) -> list[Node]:
            return data_producers(node)[: 1 if node.op == "cast_like" else None]

        # Members that no output depends on, such as assertions, stay. An unused one of two duplicates does not.
        roots = [port.node for port in outputs]
        if outputs == region.outputs:
            roots += (node for node in region.members if node not in self._duplicates_by_first)
        members = dict.fromkeys(breadth_first(roots, list_producers, enter=is_inside))
        members |= self._find_size_only_no_ops(members, outputs)
        live_ins: dict[Port, list[Port]] = {}
        for port in find_live_ins(members):
            live_ins.setdefault(analysis.resolve(port), []).append(port)
        inputs: dict[Port | None, Port] = {}
        for port in filter(None, region.inputs):
            no_ops, sources = self._find_common_sources(live_ins.get(port, [port]))
            members |= dict.fromkeys(no_ops)
            inputs[port] = min(sources, key=lambda source: source.node.topological_index)
        return Region(members, list(map(inputs.get, region.inputs)), outputs)

    def _find_size_only_no_ops(self, members: dict[Node, None], outputs: Sequence[Port]) -> dict[Node, None]:
        """Return the no-ops of inner tensors whose elements nothing reads. Outside, they would count as data uses."""

        def list_no_ops(port: Port) -> list[Port]:
            return [node.output for node, index in port.uses if self._analysis.no_ops.get(node) == index]

        inner = [port for node in members for port in node.outputs if port not in outputs]
        unread: dict[Node, None] = {}
        for port in depth_first(inner, list_no_ops):
            if port.node not in members and all(node in unread or is_shape_reader(node) for node in port.consumers):
                unread[port.node] = None
        absorbed: dict[Node, None] = {}
        for node in reversed(unread):
            if any(producer in members or producer in absorbed for producer in node.producers):
                absorbed[node] = None
        return absorbed

    def _find_common_sources(self, ports: Sequence[Port]) -> tuple[list[Node], list[Port]]:
        """Return the no-ops from the last common source of equal `ports` to them, and that source.

        There are several sources if the ports derive from duplicates.
        """

        def get_operand(port: Port) -> Port | None:
            return self._analysis.get_source(port) if port.node in self._analysis.no_ops else None

        chains = [trace_chain(port, get_operand) for port in ports]
        common = next((port for port in chains[0] if all(port in chain for chain in chains)), None)
        chains = [chain[: chain.index(common) + 1] if common else chain for chain in chains]
        no_ops = [port.node for chain in chains for port in chain[:-1]]
        return no_ops, list(dict.fromkeys(chain[-1] for chain in chains))


def _is_dtype_operand(node: Node, index: int) -> bool:
    return node.op == "cast_like" and index == 1


@cache
def _bind_cast(dtype: str) -> BoundOp:
    return CAST(to=dtype)
