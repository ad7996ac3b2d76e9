"""Replacing regions by calls. Weights are arguments, so that layers which differ only in them share a function."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

from scopefuse.backend.builder import Builder
from scopefuse.backend.replacement import replace_region
from scopefuse.fusion.fused_node import FusedNode, Fusion
from scopefuse.fusion.legality import find_frame_constants
from scopefuse.fusion.result import FusionScopesResult
from scopefuse.graph.core import Graph, Node, Port
from scopefuse.graph.lifting import copy_nodes
from scopefuse.graph.region import Region, find_live_ins
from scopefuse.graph.structure import compute_structure_key, describe_value, sort_canonically
from scopefuse.graph.tensor_info import MANTISSA_BITS
from scopefuse.graph.traversal import breadth_first, data_producers, depth_first


class Use(NamedTuple):
    """An input of a member that reads a tensor from outside."""

    node: Node
    input_index: int
    port: Port

    @property
    def is_weight(self) -> bool:
        """Whether it is a float tensor, or a constant too large to be known, and not the op's axes or scales."""
        info, semantics = self.port.facts, self.node.semantics
        if not info.known:
            return info.dtype != "string"
        is_argument = semantics is not None and self.input_index in semantics.keywords
        return info.dtype in MANTISSA_BITS and bool(info.shape) and not is_argument


class Parameter(NamedTuple):
    port: Port
    role: int = -1
    """Which input of the fused type it is, if any."""
    uses: Sequence[Use] = ()
    """The uses that read it, if `port` is passed for several parameters."""


def outline_region(
    builder: Builder, fusion: Fusion, region: Region, outputs: Sequence[Port], varying: Collection[Port] = ()
) -> None:
    """Replace the members by a call. The constants in `varying` are arguments, however small."""
    parameters = {port: Parameter(port, role) for role, port in enumerate(region.inputs) if port}
    declared = [Parameter(port, role) for role, port in enumerate(region.inputs) if port]
    frame_constants = find_frame_constants(region)
    for use in _list_uses(sort_canonically(region.members, outputs)):
        port = use.port
        if port not in parameters and port.node not in frame_constants:
            # The known constants of a verified region are part of its definition.
            is_weight = use.is_weight and not (fusion.checked and port.facts.known)
            if is_weight or port in varying or not _can_inline(builder, port):
                declared.append(parameters.setdefault(port, Parameter(port)))
    replace_by_call(builder, fusion.result, region, outputs, declared)


def replace_by_call(
    builder: Builder,
    result: FusionScopesResult,
    region: Region,
    outputs: Sequence[Port],
    parameters: Sequence[Parameter],
) -> None:
    """Every tensor that the members read from outside must be a constant, or be among `parameters`."""
    body = Graph(builder.graph.dialect, result.op)
    inputs = [body.add_input(f"input_{index}", each.port.facts) for index, each in enumerate(parameters)]
    ports = {each.port: port for each, port in zip(parameters, inputs, strict=True) if not each.uses}
    rebound = {use: port for each, port in zip(parameters, inputs, strict=True) for use in each.uses}
    inlined = [use.port for use in _list_uses(region.members) if use.port not in ports and use not in rebound]
    inlined += [node.output for node in find_frame_constants(region) if node.output not in ports]
    for use, port in rebound.items():
        if use.port not in inlined:
            ports.setdefault(use.port, port)
    copies = copy_nodes([*dict.fromkeys(port.node for port in inlined), *region.members], body, ports)
    for use, port in rebound.items():
        body.set_input(copies[use.node], use.input_index, port)
    body.set_inputs(body.sink, [ports[port] for port in outputs])
    call = builder.call(result, body, [each.port for each in parameters], [each.role for each in parameters])
    replace_region(builder, region, outputs, call.outputs)


def assign_parameters(builder: Builder, regions: Sequence[Region]) -> dict[Region, list[Parameter]]:
    """Return parameters under which structurally equal regions have one function: first activations, then weights.

    A constant stays inside if it is no weight and has one value in the whole class. Two uses share a parameter if
    they read one tensor in every region of the class.
    """
    classes: dict[Hashable, dict[Region, list[Use]]] = defaultdict(dict)
    for region in regions:
        nodes, frame_constants = sort_canonically(region.members, region.outputs), find_frame_constants(region)
        uses = [use for use in _list_uses(nodes) if use.port.node not in frame_constants]
        classes[compute_structure_key(nodes, region.outputs, lambda _: None), len(uses)][region] = uses
    parameters: dict[Region, list[Parameter]] = {}
    for instances in classes.values():
        columns: dict[tuple[Port, ...], list[tuple[Use, ...]]] = defaultdict(list)
        for column in zip(*instances.values(), strict=True):
            is_literal = all(_can_inline(builder, use.port) and not use.is_weight for use in column)
            if not (is_literal and len({describe_value(use.port.facts) for use in column}) == 1):
                columns[tuple(use.port for use in column)].append(column)
        ordered = sorted(columns, key=lambda ports: ports[0].facts.weight)
        for index, region in enumerate(instances):
            parameters[region] = [
                Parameter(ports[index], uses=[column[index] for column in columns[ports]]) for ports in ordered
            ]
    return parameters


def find_varying_constants(nodes: Iterable[FusedNode]) -> set[Port]:
    """Return the constants, such as quantization scales, whose values differ between otherwise equal bodies."""
    classes: dict[Hashable, list[list[Use]]] = defaultdict(list)
    for node in nodes:
        uses = [use for use in _list_uses(node.body) if use.port.node.is_constant]
        classes[node.type, *((use.node.type, use.input_index, use.port.facts.shape) for use in uses)].append(uses)
    varying: set[Port] = set()
    for column in (column for instances in classes.values() for column in zip(*instances, strict=True)):
        first = column[0]
        is_argument = first.node.semantics is not None and first.input_index in first.node.semantics.keywords
        if not is_argument and len({describe_value(use.port.facts) for use in column}) > 1:
            varying.update(use.port for use in column)
    return varying


def computes_sizes(node: Node) -> bool:
    return bool(node.outputs) and all(port.facts.value is not None for port in node.outputs)


def copy_size_computation(
    builder: Builder, members: Collection[Node], sizes: Iterable[Port], is_source: Callable[[Port], bool]
) -> list[Node]:
    """Let `members` read copies of those `sizes` that are computed from sources alone. Returns the new nodes.

    An exporter merges a layer's size computation with an equal earlier one, such as the mask's. With its own copy, the
    first layer has the structure of the others.
    """

    def is_size_node(node: Node) -> bool:
        return node.pure and computes_sizes(node) and not (node.is_constant or node.control_inputs or node in members)

    def has_valid_sources(port: Port) -> bool:
        ancestors = dict.fromkeys(breadth_first([port.node], data_producers, enter=is_size_node))
        sources = [source for source in find_live_ins(ancestors) if not source.node.is_constant]
        return bool(sources) and all(map(is_source, sources))

    graph, sizes = builder.graph, list(filter(has_valid_sources, sizes))
    nodes = dict.fromkeys(depth_first([port.node for port in sizes], data_producers, enter=is_size_node))
    ports = {source: source for source in find_live_ins(nodes)}
    copies = list(copy_nodes(nodes, graph, ports).values())
    for copy in copies:
        builder.assign_names(copy)
    for port in sizes:
        for node, index in [use for use in port.uses if use[0] in members]:
            graph.set_input(node, index, ports[port])
    graph.prune(nodes)
    return copies


def add_private_sizes(builder: Builder, fusion: Fusion, region: Region) -> Region:
    """Return the region of a block with the sizes that it reads of its own inputs, and no other block of its type."""

    def is_private(port: Port) -> bool:
        return not any(isinstance(node, FusedNode) and node.type == fusion.result.op for node in port.consumers)

    sizes = [port for port in region.live_ins if port not in region.inputs and is_private(port)]
    copies = copy_size_computation(builder, region.members, sizes, region.inputs.__contains__)
    return Region([*copies, *region.members], region.inputs, region.outputs)


def _list_uses(nodes: Collection[Node]) -> list[Use]:
    inside = set(nodes)
    return [
        Use(node, index, port)
        for node in nodes
        for index, port in enumerate(node.inputs)
        if port and port.node not in inside
    ]


def _can_inline(builder: Builder, port: Port) -> bool:
    return port.node.is_constant and builder.can_inline_constant(port.node)
