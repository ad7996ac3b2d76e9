"""Finding cells and layers among the nodes of a whole graph, or among the members of a result."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial

from scopefuse import Attributes, Node, Refusal, Region, breadth_first, is_shape_reader, require
from scopefuse.loops import LOOP_ANCHORS
from scopefuse_rnn.cells import Step, match_steps
from scopefuse_rnn.column_slices import is_elementwise
from scopefuse_rnn.gates import GateCache
from scopefuse_rnn.layout_absorption import LayerMatch, NodeFilter
from scopefuse_rnn.looped import match_loop_layer
from scopefuse_rnn.unrolled import find_step_chains, match_single_cell, match_unrolled_layer

Attempt = Callable[[Node], AbstractContextManager[object]]


def find_steps(nodes: Iterable[Node], attempt: Attempt) -> list[Step]:
    matches: list[Step] = []
    gates = GateCache()
    for node in filter(_could_end_a_cell, nodes):
        with attempt(node):
            matches += [step for step in match_steps(node.output, gates) if step.results[0] is node.output]
    return matches


def _could_end_a_cell(node: Node) -> bool:
    if node.op == "identity":
        return False
    if node.op == "add":
        # A cell with neither gates nor activation ends in a sum, but so does every gate's argument.
        return any(port.node.op in ("mul", "sub") for port in node.operands)
    return node.op in ("matmul", "gemm") or is_elementwise(node)


def find_layers(
    anchors: Iterable[Node], steps: Sequence[Step], is_available: NodeFilter, attempt: Attempt
) -> list[LayerMatch]:
    """A node that two layers could absorb goes to the first."""
    used_nodes: set[Node] = set()
    matches: list[LayerMatch] = []

    def is_free(node: Node) -> bool:
        return node not in used_nodes and is_available(node)

    matchers: list[tuple[Node, Callable[[NodeFilter], LayerMatch | None]]]
    matchers = [(anchor, partial(match_loop_layer, anchor)) for anchor in anchors]
    matchers += [(run[0].step.results[0].node, partial(match_unrolled_layer, run)) for run in find_step_chains(steps)]
    for start, match_layer in matchers:
        with attempt(start):
            if layer := match_layer(is_free):
                matches.append(layer)
                used_nodes.update(layer.members)
    return _pair_directions(matches)


def _pair_directions(matches: list[LayerMatch]) -> list[LayerMatch]:
    """A forward and a backward layer over the same sequence become one."""
    for backward in [match for match in matches if match.layer.directions[0].reverse]:
        if forward := next((match for match in matches if _can_pair(match, backward)), None):
            outputs = (*forward.layer.outputs, *(replace(match, direction=1) for match in backward.layer.outputs))
            directions = forward.layer.directions + backward.layer.directions
            layer = replace(forward.layer, directions=directions, outputs=outputs)
            both = LayerMatch(layer, forward.members + backward.members, forward.outputs + backward.outputs)
            matches = [both if match is forward else match for match in matches if match is not backward]
    return matches


def _can_pair(forward: LayerMatch, backward: LayerMatch) -> bool:
    has_same_input = (forward.layer.x, forward.layer.kind) == (backward.layer.x, backward.layer.kind)
    if not has_same_input or [match.reverse for match in forward.layer.directions] != [False]:
        return False
    devices = {node.device for node in (*forward.members, *backward.members)} - {""}
    return len(devices) < 2 and not _has_path(forward, backward) and not _has_path(backward, forward)


def _has_path(first: LayerMatch, second: LayerMatch) -> bool:
    """Return whether `second` depends on `first`, other than by a direct control edge."""
    members, targets = set(first.members), set(second.members)
    max_index = max(node.topological_index for node in targets)
    starts = [successor for node in members for successor in node.control_outputs if successor not in targets]
    starts += (consumer for port in first.outputs for consumer in port.consumers)
    descendants = breadth_first(starts, enter=lambda node: node not in members and node.topological_index <= max_index)
    return not targets.isdisjoint(descendants)


def find_cells(steps: Iterable[Step]) -> list[LayerMatch]:
    """Return the first match of each gated step, which has no projection unless it needs one."""
    steps_by_output: dict[Node, Step] = {}
    for step in steps:
        if step.cell.kind != "RNN":
            steps_by_output.setdefault(step.results[-1].node, step)
    return [match_single_cell(step) for step in steps_by_output.values()]


def filter_live_cells(cells: Sequence[LayerMatch]) -> list[LayerMatch]:
    """Drop the cells whose values are unused. Keras runs a cell before its loop only to infer the result's shape."""
    live: set[Node] = set()

    def is_needed(node: Node) -> bool:
        return not node.pure or node in live

    def get_successors(node: Node) -> list[Node]:
        return [] if is_needed(node) or is_shape_reader(node) else node.consumers

    for cell in reversed(cells):
        consumers = (consumer for port in cell.outputs for consumer in port.consumers)
        if any(map(is_needed, breadth_first(consumers, get_successors))):
            live.update(cell.members)
    return [cell for cell in cells if cell.outputs[0].node in live]


def verify_layer(op: str, region: Region, attrs: Attributes) -> None:
    """Refuse unless matching `region` again gives exactly this op, whichever pass proposed it."""

    def suppress_refusals(_: Node) -> AbstractContextManager[object]:
        return suppress(Refusal)

    steps = find_steps(region.members, suppress_refusals)
    anchors = [node for node in region.members if node.op in LOOP_ANCHORS]
    is_cell = op.endswith("Cell")
    matches = (
        find_cells(steps) if is_cell else find_layers(anchors, steps, region.members.__contains__, suppress_refusals)
    )
    same_region = (
        match for match in matches if {*match.members} == {*region.members} and match.outputs == region.outputs
    )
    layer = next((match.layer for match in same_region), None)
    is_equal = layer and layer.kind == op.removesuffix("Cell") and layer.encode() == (region.inputs, attrs)
    require(is_equal, f"the members are not the {op} that its attributes describe")
