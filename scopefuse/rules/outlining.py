"""`--outline`: after fusion and lowering, each selected scope becomes a call of its class's function."""

from collections import Counter, defaultdict
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache

from scopefuse.backend.builder import Builder, InsertionPoint
from scopefuse.backend.functions import (
    Parameter,
    assign_parameters,
    computes_sizes,
    copy_size_computation,
    replace_by_call,
)
from scopefuse.backend.replacement import reroute_shape
from scopefuse.errors import Refusal, require
from scopefuse.fusion.fused_node import FusedNode, Fusion, PassId
from scopefuse.fusion.legality import check_legality
from scopefuse.fusion.model import Model
from scopefuse.fusion.result import FusionScopesResult
from scopefuse.fusion.scope_graph import ScopeGraph
from scopefuse.graph.core import Graph, Node, Port, ScopePath, sort_topologically
from scopefuse.graph.frames import Frames
from scopefuse.graph.region import Region, find_live_ins, find_live_outs
from scopefuse.graph.structure import sort_canonically
from scopefuse.graph.traversal import (
    breadth_first,
    data_consumers,
    data_producers,
    producers,
    select_dependents,
)
from scopefuse.matching.predicates import is_data_movement
from scopefuse.rules.matching import filter_compute_nodes
from scopefuse.rules.selection import ScopeSelector
from scopefuse.scopes.tree import ScopeTree

OUTLINE_ORIGIN = PassId("outline", "--outline")

type _Chain = tuple[ScopePath, ...]
"""The selected scopes around a node, outermost first."""
type _Members = dict[Node, None]


class Outliner:
    """Call `select_scopes` before fusion, `check_fusion` for each result, and `run` once the graphs are final."""

    def __init__(self, requests: Sequence[str]) -> None:
        self._selectors = [ScopeSelector(request, OUTLINE_ORIGIN.plugin) for request in requests]
        self._mismatches: list[Refusal] = []
        self._ops: dict[ScopePath, str] = {}
        self._find_chain = cache(self._compute_chain)
        self._fusion_chains: dict[Fusion, _Chain] = {}
        self._node_chains: dict[Node, _Chain] = {}
        self._visited: set[ScopePath] = set()
        self._children: dict[ScopePath, list[Fusion]] = defaultdict(list)

    def select_scopes(self, model: Model, defined_ops: Container[str]) -> None:
        root = ScopeTree(*model.all_places).root
        for selector in self._selectors:
            if not (selected := list(selector.select_scopes(root, defined_ops))):
                self._mismatches.append(selector.mismatch)
            for scope, op in selected:
                self._ops.setdefault(tuple(scope.path.split("/")), op)

    def check_fusion(self, fusion: Fusion) -> None:
        """Refuse a result that computes in several scopes, like a residual Add with the next layer's norm.

        What it does to its other inputs, such as a mask that layers share, may lie anywhere.
        """
        region = fusion.region
        first_input = [port for port in region.inputs[:1] if port]
        dependents = select_dependents(region.members, first_input, lambda node: node.operands)
        nodes = [node for node in dependents if not _is_auxiliary(node)] or [region.outputs[0].node]
        chains = {self._get_chain(node) for node in nodes}
        require(len(chains) == 1 or fusion.is_requested, "it crosses the boundary of an outlined scope")
        self._fusion_chains[fusion] = tuple(path for path in min(chains) if all(path in chain for chain in chains))

    def run(self, model: Model, graphs: Iterable[Graph], views: Mapping[Graph, ScopeGraph]) -> None:
        """Outline in `graphs`, which are listed callers first. A graph without a view reports to the first one."""
        main_view = next(iter(views.values()))
        for view in views.values():
            nested = {child for fusion in view.fusions for child in fusion.children}
            for fusion in reversed(view.fusions):
                self._node_chains |= dict.fromkeys(fusion.emitted, chain := self._fusion_chains[fusion])
                if chain and fusion not in nested:
                    self._children[chain[-1]].append(fusion)
        enclosing: dict[Graph, _Chain] = {}
        for graph in list(graphs):
            if graph not in views:
                graph.scope = ()  # It is a converted graph, whose nodes have kept their full names.
            # The scopes around the owner of a body are outlined with that owner.
            outer = enclosing.get(graph, ())
            chains = {node: tuple(p for p in self._get_chain(node) if p not in outer) for node in graph}
            enclosing |= {body: outer + chains[node] for node in graph for body in node.bodies}
            for depth in range(max(map(len, chains.values()), default=0), 0, -1):
                self._outline_level(model.builder(graph), chains, depth, views.get(graph, main_view))
        main_view.origin = OUTLINE_ORIGIN
        for path in [path for path in self._ops if path not in self._visited]:
            main_view.decline("/".join(path), Refusal("its nodes were fused or optimized away"))
        for mismatch in self._mismatches:
            main_view.decline("", mismatch)

    def _compute_chain(self, scope: ScopePath) -> _Chain:
        return tuple(scope[:end] for end in range(1, len(scope) + 1) if scope[:end] in self._ops)

    def _get_chain(self, node: Node) -> _Chain:
        if isinstance(node, FusedNode):
            return self._fusion_chains[node.fusion]
        return self._node_chains[node] if node in self._node_chains else self._find_chain(node.scope)

    def _outline_level(self, builder: Builder, chains: dict[Node, _Chain], depth: int, view: ScopeGraph) -> None:
        """Outline the scopes that lie in `depth - 1` others. The nodes of deeper ones are calls by now."""
        graph, groups = builder.graph, defaultdict[_Chain, list[Node]](list)
        for node in graph.sorted():
            if len(chains.get(node, ())) >= depth:
                groups[chains[node][:depth]].append(node)
        scopes = {chain: members for chain, nodes in groups.items() if (members := filter_compute_nodes(nodes))}
        if frames := Frames(graph):
            scopes = {chain: _exclude_loop_invariants(members, frames) for chain, members in scopes.items()}
        owners = {node: chain for chain, members in scopes.items() for node in members}
        for members in scopes.values():
            members |= dict.fromkeys(_find_gap_nodes(members, owners))
        for members in scopes.values():
            members |= dict.fromkeys(_copy_private_sizes(builder, members, owners))
        scopes = {chain: dict.fromkeys(filter(graph.__contains__, members)) for chain, members in scopes.items()}
        _hoist_shared_nodes(builder, scopes)
        regions = {chain: _create_region(members) for chain, members in scopes.items() if members}
        parameters, frames = assign_parameters(builder, list(regions.values())), Frames(graph)
        view.origin = OUTLINE_ORIGIN
        for chain, region in regions.items():
            self._visited.add(chain[-1])
            path = "/".join(chain[-1])
            try:
                fusion = _outline_scope(builder, path, self._ops[chain[-1]], region, parameters[region], frames)
            except Refusal as refusal:
                view.decline(path, refusal)
                continue
            chains |= dict.fromkeys(builder.created, chain[:-1])
            fusion.children = self._children[chain[-1]]
            if depth > 1:
                self._children[chain[-2]].append(fusion)
            view.fusions.append(fusion)


def _outline_scope(
    builder: Builder, path: str, op: str, region: Region, parameters: Sequence[Parameter], frames: Frames
) -> Fusion:
    require(region.outputs, "none of its outputs has a consumer", hint="name its results with --outputs")
    check_legality(region, frames)
    region.inputs = [parameter.port for parameter in parameters]
    result = FusionScopesResult.of(region, op, name=f"{path}/{op}", scopes=[path])
    context, infos = frames.get_context(region.outputs[0]), [port.facts for port in region.outputs]
    with builder.attempt(InsertionPoint(result.name, infos, region.precision, region.outputs[0].node)):
        replace_by_call(builder, result, region, region.outputs, parameters)
    frames.adopt(builder.created, context)
    return Fusion(OUTLINE_ORIGIN, result, region, path, is_requested=True, became="function")


def _is_auxiliary(node: Node) -> bool:
    """Return whether `node` only rearranges, casts or computes sizes. Exporters are careless about its scope."""
    return is_data_movement(node) or node.op in ("cast", "shape") or any(p.facts.known for p in node.outputs)


def _exclude_loop_invariants(members: _Members, frames: Frames) -> _Members:
    """Return `members` without what brings tensors into a loop that the scope lies in, such as its weights' Enters."""
    context = frames.get_context(next(reversed(members)))
    exits = {frames.innermost(frames.get_context(node)) for node in members if node.op == "exit"}
    enclosing = {frame for frame in context - exits if frame in frames.loops}
    return {
        node: None
        for node in members
        if enclosing <= frames.get_context(node) and not (node.op == "enter" and node.arguments["frame"] in enclosing)
    }


def _find_gap_nodes(members: _Members, owned: Container[Node]) -> list[Node]:
    """Return the auxiliary and unscoped nodes on paths between `members`, which would make their call cyclic."""

    def is_gap(node: Node) -> bool:
        return node not in owned and low <= node.topological_index <= high and (_is_auxiliary(node) or not node.scope)

    indices = [node.topological_index for node in members]
    low, high = min(indices, default=0), max(indices, default=0)
    downstream = breadth_first((each for node in members for each in data_consumers(node)), enter=is_gap)
    starts = (each for node in members for each in data_producers(node))
    return list(breadth_first(starts, data_producers, enter=downstream.__contains__))


def _hoist_shared_nodes(builder: Builder, scopes: Mapping[_Chain, _Members]) -> None:
    """Remove what a scope computes once for its siblings too, such as a mask: it is in whichever needed it first.

    A tensor is shared if a sibling reads it with the same op as the scope does, and lacks the nodes that compute it.
    """
    owners = {node: chain for chain, members in scopes.items() for node in members}
    type_counts = {chain: _count_tensor_ops(members) for chain, members in scopes.items()}
    for chain, members in scopes.items():
        for port in find_live_outs(members):
            own_uses = {(node.type, index) for node, index in port.uses if node in members}
            siblings = {owners.get(node, chain) for node, index in port.uses if (node.type, index) in own_uses}
            surpluses = [type_counts[chain] - type_counts[sibling] for sibling in siblings - {chain}]
            shared = _find_shared_nodes(builder, port, members, surpluses)
            if surpluses and not shared and computes_sizes(port.node) and len(port.facts.shape or ()) == 1:
                # The Shape that it comes from may have sizes that no input has, such as batch * heads.
                _read_sizes_from_inputs(builder, port.node, members)
            for node in shared:
                del members[node]
        for node in [node for node in members if node not in builder.graph]:
            del members[node]


def _find_shared_nodes(
    builder: Builder, port: Port, members: _Members, surpluses: Sequence[Counter[str]]
) -> Collection[Node]:
    """Return the members that compute `port`, if one of `surpluses` covers them. Sizes can be read from elsewhere."""
    for advance in (None, lambda node: node.op != "shape") if surpluses else ():
        nodes = breadth_first([port.node], producers, enter=members.__contains__, advance=advance)
        is_surplus = any(_count_tensor_ops(nodes) <= surplus for surplus in surpluses)
        if is_surplus and all(_reroute_shape(builder, node, members, nodes) for node in nodes):
            return nodes
    return ()


def _count_tensor_ops(nodes: Iterable[Node]) -> Counter[str]:
    return Counter(node.type for node in nodes if not computes_sizes(node))


def _reroute_shape(builder: Builder, node: Node, members: _Members, hoisted: Container[Node]) -> bool:
    """Return whether `node` can leave the scope. A Shape of an inner tensor must then read the scope's inputs."""
    source = node.operands[0].node if node.op == "shape" and node in builder.graph else None
    if source not in members or source in hoisted:
        return True
    return _read_sizes_from_inputs(builder, node, members)


def _read_sizes_from_inputs(builder: Builder, node: Node, members: _Members) -> bool:
    """Replace `node`, a vector of sizes, by nodes outside the scope. Returns whether the scope's inputs have them."""
    ancestors = dict.fromkeys(breadth_first([node], data_producers, enter=members.__contains__))
    with suppress(Refusal), builder.attempt(InsertionPoint(node.name, (), None, node)):
        return reroute_shape(builder, node, find_live_ins(ancestors))
    return False


def _copy_private_sizes(builder: Builder, members: _Members, owned: Container[Node]) -> list[Node]:
    """Let a scope compute the sizes that no sibling reads, unless they come from a sibling's inner tensors."""
    live_ins = find_live_ins(dict.fromkeys(filter(builder.graph.__contains__, members)))
    sizes = [port for port in live_ins if all(node in members or node not in owned for node in port.consumers)]
    return copy_size_computation(builder, members, sizes, lambda port: port in live_ins or port.node not in owned)


def _create_region(members: _Members) -> Region:
    """The first output is the one at the end of the longest path, which is a layer's main result."""
    depths: dict[Node, int] = {}
    for node in sort_topologically(members):
        depths[node] = 1 + max((depths.get(producer, 0) for producer in node.producers), default=0)
    outputs: list[Port] = sorted(find_live_outs(members), key=lambda port: -depths[port.node])
    positions = {node: position for position, node in enumerate(sort_canonically(members, outputs))}
    return Region(members, [], [*outputs[:1], *sorted(outputs[1:], key=lambda port: positions[port.node])])
