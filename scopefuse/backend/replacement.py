"""The edits that replace a region's members: by emitted nodes or by a custom node."""

from collections.abc import Mapping, Sequence

from scopefuse.backend.builder import Builder
from scopefuse.errors import Refusal, require
from scopefuse.fusion.fused_node import Fusion
from scopefuse.fusion.legality import find_frame_constants
from scopefuse.graph.core import Graph, Node, Port
from scopefuse.graph.region import Region
from scopefuse.graph.tensor_info import MANTISSA_BITS
from scopefuse.graph.traversal import depth_first, restore_topological_order


def replace_region(builder: Builder, region: Region, ports: Sequence[Port], replacements: Sequence[Port]) -> None:
    """Let the builder's new nodes produce `ports`. Members stay only for other tensors that are read outside."""
    graph, members = builder.graph, region.members
    effect = next((node for node in members if not node.pure), None)
    if effect:
        is_closed = all(port in ports for port in (*region.outputs, *region.extra_live_outs))
        require(is_closed, "its side effects would happen twice", at=effect)
    suppliers = [port.node for port in (*region.live_ins, *ports)]
    inside = members | find_frame_constants(region)
    ordered = (*inside, *(node for node in suppliers if node.is_constant))
    predecessors = [other for node in ordered for other in node.control_inputs if other not in inside]
    successors = [(node, other) for node in members for other in node.control_outputs if other not in inside]
    builder.materialize_folds()
    new_nodes = [node for node in builder.created if node.inputs or node in {port.node for port in replacements}]
    builder.replace_outputs(ports, replacements, list(members))
    for node in new_nodes:
        for predecessor in predecessors:
            graph.add_control(predecessor, node)
    for node, successor in successors:
        graph.remove_control(node, successor)
        graph.add_control((new_nodes or builder.created)[-1], successor)
    for node in builder.created:
        restore_topological_order(node)
    if effect:
        graph.remove(inside)
    graph.prune([*suppliers, *members, *builder.created])


def require_acyclic(replacements: Mapping[Port, Port]) -> None:
    """Refuse if replacing each tensor would make one depend on itself."""
    floor = min((port.node.topological_index for port in replacements), default=0)

    def get_sources(port: Port) -> list[Port]:
        if port in replacements:
            return [replacements[port]]
        return [source for source in port.node.inputs if source and source.node.topological_index >= floor]

    def refuse(_: Port, port: Port) -> None:
        raise Refusal(f"the replacement of {port} would depend on itself", at=port.node)

    depth_first(replacements, get_sources, on_back_edge=refuse)


def reroute_shape_consumers(builder: Builder, region: Region, tensors: Sequence[Port]) -> None:
    """Let the Shape nodes of inner `tensors` read the region's inputs, so that they do not keep its members alive."""
    inputs = [port for port in region.inputs if port]
    # The Shape node may itself be a member, with sizes that are read outside.
    for reader in dict.fromkeys(node for port in tensors for node in port.consumers if node.op == "shape"):
        if reader in builder.graph:
            reroute_shape(builder, reader, inputs)


def reroute_shape(builder: Builder, reader: Node, inputs: Sequence[Port]) -> bool:
    """Replace a Shape node by one that reads the same sizes from `inputs`. Returns whether that is possible."""
    if (replacement := builder.emit_shape(reader, inputs)) is None:
        return False
    builder.replace_outputs([reader.output], [replacement], [])
    restore_topological_order(replacement.node)
    builder.graph.prune([reader])
    return True


def lower_to_custom_op(builder: Builder, fusion: Fusion, region: Region, outputs: Sequence[Port]) -> None:
    """A back end knows the signature of a defined type. A type that only names a region gets all that it needs."""
    definition, attrs = fusion.definition, fusion.result.attrs
    is_self_contained = definition is None or definition.is_self_contained(attrs)
    require(is_self_contained, "the inputs and attributes of a custom node would not determine its result")
    outputs = region.outputs if definition else outputs
    node = builder.emit_custom_op(fusion.result, list_kernel_inputs(fusion, region), len(outputs))
    if definition:
        builder.attach_definition(node, definition, region.inputs, attrs)
    replace_region(builder, region, outputs, node.outputs)


def list_kernel_inputs(fusion: Fusion, region: Region) -> list[Port | None]:
    """Return the inputs of `region`, then the weights that no definition accounts for."""
    # The message of an Assert is no weight. A defined type's attributes account for the constants in its loop frame.
    accounted = find_frame_constants(region) if fusion.checked else {}
    constants = [port for port in region.live_ins if port.node.is_constant and port not in region.inputs]
    constants = [port for port in constants if port.dtype != "string" and port.node not in accounted]
    weights = [port for port in constants if not port.facts.known]
    if not fusion.checked:
        weights += [port for port in constants if port.facts.known and port.dtype in MANTISSA_BITS and port.rank]
    return [*region.inputs, *weights]


def merge_copies(builder: Builder, originals: dict[Port, Port], copies: Sequence[Node]) -> None:
    """Let the consumers of members that were copied at fusion read the originals again, where those still exist."""
    graph = builder.graph
    for port, original in originals.items():
        for consumer, index in list(port.uses) if original.node in graph else ():
            graph.set_input(consumer, index, original)
    graph.prune(copies)
    for node in copies:
        if node in graph:
            builder.assign_names(node)


def merge_shared_members(graph: Graph, originals: Mapping[Port, Port]) -> None:
    """After all lowerings: merge the copies whose originals were in another fused node, if both stayed inline."""
    for port, original in originals.items():
        if port.node in graph and original.node in graph and port.node.type == original.node.type:
            for consumer, index in list(port.uses):
                graph.set_input(consumer, index, original)
            graph.prune([port.node])
