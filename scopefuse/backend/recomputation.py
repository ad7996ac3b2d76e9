"""Keeping a layer from running twice: once in what replaces it, and once for outside consumers of its inner tensors."""

from contextlib import suppress

from scopefuse.backend.builder import Builder, InsertionPoint
from scopefuse.backend.replacement import merge_copies, reroute_shape_consumers
from scopefuse.errors import Refusal
from scopefuse.fusion.fused_node import FusedNode
from scopefuse.fusion.rewriter import require_available_together
from scopefuse.graph.core import Node
from scopefuse.graph.frames import Frames
from scopefuse.graph.op_schema import OpCategory
from scopefuse.graph.region import Region
from scopefuse.matching.predicates import find_value_consumers


def explain_shared_tensors(fused: FusedNode) -> str:
    """Return why a lowering of `fused` would run beside its members, or "" if it would not or may."""
    if _allows_recomputation(fused):
        return ""
    for port in fused.outputs[len(fused.signature[1]) :]:
        if not port.facts.known and port.facts.value is None and (consumers := find_value_consumers(port)):
            producer = fused.get_inner_output(port).node
            return f"{consumers[0].name} reads the result of {producer.name}, which would be computed twice"
    return ""


def release_retained_members(builder: Builder, fused: FusedNode, site: InsertionPoint) -> Node | None:
    """Remove the members that were copied at fusion and stay only for their shapes, which a mask may be built from.

    Returns a contraction that stays all the same, if any.
    """
    if _allows_recomputation(fused) or not fused.originals:
        return None
    retained = Region(_list_retained_members(fused), [], [])
    retained.inputs = [port for port in retained.live_ins if port.facts.value is None]
    builder.begin(site)
    with suppress(Refusal):
        reroute_shape_consumers(builder, retained, list(fused.originals.values()))
    contractions = (node for node in retained.members if node.kind in (OpCategory.CONTRACT, OpCategory.REDUCE))
    return next((node for node in contractions if node in builder.graph), None)


def rejoin_retained_members(builder: Builder, fused: FusedNode, region: Region) -> Region:
    """Return the expanded `region` with the retained members in place of their copies."""
    merge_copies(builder, fused.originals, list(dict.fromkeys(port.node for port in fused.originals)))
    members = [node for node in (*_list_retained_members(fused), *region.members) if node in builder.graph]
    return Region(members, region.inputs, region.outputs)


def can_expose_inner_tensors(region: Region, frames: Frames) -> bool:
    """Return whether one call can produce the outputs of `region` and every inner tensor that is read outside."""
    successors = [other for node in region.members for other in node.control_outputs if other not in region.members]
    with suppress(Refusal):
        require_available_together(region, [*region.outputs, *region.extra_live_outs], successors, frames)
        return True
    return False


def _list_retained_members(fused: FusedNode) -> list[Node]:
    return [port.node for port in fused.originals.values() if not port.node.is_constant]


def _allows_recomputation(fused: FusedNode) -> bool:
    definition = fused.fusion.definition
    return definition is None or definition.allows_recomputation
