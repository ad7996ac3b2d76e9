"""Replacing a verified region by a canonical fused node. The target plays no part in it."""

from collections.abc import Container

from scopefuse.errors import Refusal, require
from scopefuse.fusion.fused_node import FusedNode, Fusion
from scopefuse.fusion.legality import find_frame_constants, require_no_cycle
from scopefuse.graph.core import Node, Port, sort_topologically
from scopefuse.graph.frames import Frames
from scopefuse.graph.lifting import copy_nodes
from scopefuse.graph.region import Region, find_nodes_between
from scopefuse.graph.traversal import breadth_first, producers


def insert_fused_node(fusion: Fusion, region: Region, frames: Frames, shared: Container[Node] = ()) -> FusedNode:
    """The `shared` members stay in the graph, and the body gets copies. A refusal leaves the graph as it was."""
    # Earlier fusions of this stage may have joined nodes that were independent.
    require_no_cycle(region, region.outputs)
    constants = [node for node in find_frame_constants(region) if node.output not in region.inputs]
    inside = dict.fromkeys(sort_topologically([*region.members, *constants]))
    successors = list({other: None for node in inside for other in node.control_outputs if other not in inside})
    outputs, takes_successors = _find_exposable_outputs(region, successors, frames, shared)
    needed = [port.node for port in region.extra_live_outs if port not in outputs]
    needed += [node for node in inside if not takes_successors and any(n in successors for n in node.control_outputs)]
    retained = breadth_first(needed, producers, enter=inside.__contains__) if needed else {}
    for node in retained:
        require(node.pure, "its side effects would happen twice", at=node)
        if isinstance(node, FusedNode):
            reason = f"an input of the layer depends on {node.name} or its shape, so it would be computed twice"
            raise Refusal(reason, at=node, hint="make the sizes static with --input-shape")
        require(not any(port in outputs for port in node.outputs), "an inner tensor cannot be an output", at=node)
    context = frames.get_context(region.outputs[0])
    copies = _copy_members([node for node in inside if node in retained], inside)
    fused = FusedNode(fusion, region, [copies.get(node, node) for node in inside], outputs)
    fused.originals = {
        new: old for node, copy in copies.items() for old, new in zip(node.outputs, copy.outputs, strict=True)
    }
    frames.adopt([fused], context)
    return fused


def _copy_members(retained: list[Node], inside: dict[Node, None]) -> dict[Node, Node]:
    """Let the other members read copies of the `retained` ones, which stay in the graph for their outside consumers."""
    if not retained:
        return {}
    graph = retained[0].graph
    own = {port for node in retained for port in node.outputs}
    ports = {port: port for node in retained for port in node.inputs if port and port not in own}
    copies = copy_nodes(retained, graph, ports)
    for node in inside:
        for predecessor in node.control_inputs:
            if node in copies and predecessor not in copies:
                graph.add_control(predecessor, copies[node])
            elif node not in copies and predecessor in copies:
                graph.remove_control(predecessor, node)
                graph.add_control(copies[predecessor], node)
        for index, port in enumerate(node.inputs):
            if node not in copies and port and port in own:
                graph.set_input(node, index, ports[port])
    return copies


def _find_exposable_outputs(
    region: Region, successors: list[Node], frames: Frames, shared: Container[Node]
) -> tuple[list[Port], bool]:
    """Return the outputs with the inner tensors that are read outside, and whether the control successors can move.

    Where that would create a cycle or cross a branch, the original nodes keep producing them instead.
    """
    members = region.members
    is_pure = all(node.pure for node in members)
    named = [node for node in members if any(node.graph.sink in port.consumers for port in node.outputs)]
    extra = [*region.extra_live_outs, *(port for node in named for port in node.outputs)]
    extra = [port for port in extra if port.node not in shared]
    if extra and is_pure:
        # What does not depend on the first input must not wait for it: a gradient op shares forward tensors.
        reachable = set(find_nodes_between(filter(None, region.inputs[:1]), extra))
        reachable.update(port.node for port in region.outputs)
        extra = [port for port in extra if port.node in reachable]
    for outputs in (list(dict.fromkeys([*region.outputs, *extra])), region.outputs):
        try:
            require_available_together(region, outputs, successors, frames)
        except Refusal:
            if not is_pure:
                raise
        else:
            return outputs, True
    return region.outputs, False


def require_available_together(region: Region, outputs: list[Port], successors: list[Node], frames: Frames) -> None:
    """Refuse unless one node can produce `outputs` and precede the control `successors`."""
    if successors or outputs != region.outputs:
        require_no_cycle(region, outputs, successors)
    predecessors = [node for node in region.members if any(other in successors for other in node.control_outputs)]
    contexts = {*map(frames.get_context, outputs), *map(frames.get_context, predecessors)}
    require(len(contexts) == 1, "its tensors exist in different branches")
