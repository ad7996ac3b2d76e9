"""Whether a region can be one node: one device, whole loop frames and no cycle."""

from collections.abc import Iterable

from scopefuse.errors import Refusal, require
from scopefuse.graph.core import Node, Port, is_back_edge
from scopefuse.graph.frames import Frames
from scopefuse.graph.op_schema import OpCategory
from scopefuse.graph.region import Region

_CHEAP_CATEGORIES = (OpCategory.ELEMENTWISE, OpCategory.REDUCE, OpCategory.RESHAPE, OpCategory.REPEAT)


def check_legality(region: Region, frames: Frames) -> None:
    _require_one_device(region)
    if frames:
        _require_whole_frames(region, frames)
    require_no_cycle(region, region.outputs)


def can_share_members(first: Region, second: Region) -> bool:
    """Return whether two regions overlap only in cheap inner nodes, such as statistics, that each can compute."""
    producers = {port.node for port in (*first.outputs, *second.outputs, *first.inputs, *second.inputs) if port}
    for node in (node for node in first.members if node in second.members):
        is_cheap = node.kind in _CHEAP_CATEGORIES or node.op == "cast_like" or all(p.facts.known for p in node.outputs)
        if not (node.pure and is_cheap) or node in producers or node.control_inputs or node.control_outputs:
            return False
    return True


def _require_one_device(region: Region) -> None:
    placed = {node.device: node for node in region.members if node.device}
    if len(placed) > 1:
        raise Refusal(f"the members lie on several devices: {', '.join(placed)}", at=list(placed.values())[-1])


def find_frame_constants(region: Region) -> dict[Node, None]:
    """The constants that a control edge places beside members, as in a loop's frame, and that they alone read."""
    placed = (after for node in region.members for after in node.control_outputs if after.is_constant)
    return {node: None for node in placed if all(consumer in region.members for consumer in node.consumers)}


def _require_whole_frames(region: Region, frames: Frames) -> None:
    """A fused op runs when all its inputs exist and then makes all its outputs, so both sides must exist together."""
    members = region.members
    constants = find_frame_constants(region)
    before = [
        other for node in members for other in node.control_inputs if other not in members and other not in constants
    ]
    context = frames.get_context(*(port for port in region.live_ins if port.node not in constants), *before)
    for port in [*region.outputs, *(port for port in region.extra_live_outs if port.node.kind is OpCategory.CONTROL)]:
        require(frames.get_context(port) == context, "the region cuts through a loop or a branch", at=port.node)
    for frame in {part for node in members for part in frames.get_context(node) - context if part in frames.loops}:
        if missing := next(
            (node for node in frames.loops[frame] if node not in members and not node.is_constant), None
        ):
            raise Refusal(f"the region holds only part of loop {frame}", at=missing)
    for node in members:
        if node.op in ("enter", "loop_cond", "next_iteration") or any(
            is_back_edge(port.node, node) for port in node.operands
        ):
            require(
                frames.innermost(frames.get_context(node)) not in context, "the region cuts through a loop", at=node
            )


def require_no_cycle(region: Region, outputs: Iterable[Port], waiting: Iterable[Node] = ()) -> None:
    """Refuse if a member depends on a consumer of `outputs`, or on one of the `waiting` nodes."""
    members = region.members
    max_index = max(node.topological_index for node in members)
    worklist = [*(node for port in outputs for node, _ in port.uses), *waiting]
    worklist = [node for node in worklist if node not in members and node.topological_index <= max_index]
    visited = set(worklist)
    while worklist:
        node = worklist.pop()
        for consumer in node.consumers:
            if not is_back_edge(node, consumer):
                require(consumer not in members, f"{node.name} leads out of the region and back in", at=node)
                if consumer.topological_index <= max_index and consumer not in visited:
                    visited.add(consumer)
                    worklist.append(consumer)
