"""Unrolled layers and single cells."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice, pairwise
from typing import NamedTuple

from scopefuse import Node, Port, RegionBuilder, find_nodes_between
from scopefuse_rnn.cells import Step
from scopefuse_rnn.column_slices import get_identity
from scopefuse_rnn.description import Direction, Fill, Layer, Output, State, Steps
from scopefuse_rnn.layout_absorption import LayerMatch, NodeFilter, absorb_layout_ops, get_initial_state, list_inputs
from scopefuse_rnn.masking import Selection, match_selection
from scopefuse_rnn.weights import fingerprint_weight


def match_single_cell(step: Step) -> LayerMatch:
    outputs = (Output("h"), Output("c"))[: len(step.results)]
    direction = Direction((step.cell,), (State(*step.states),))
    layer = Layer(Steps((step.x,)), (direction,), outputs, str(step.results[0].dtype))
    return LayerMatch(layer, step.nodes, list(step.results))


class UnrolledStep(NamedTuple):
    """A step and its next states: its results or, where `mask` is not set, its input states."""

    step: Step
    next_states: tuple[Port | None, ...]
    """None for a state that the graph drops, as it may after the last step."""
    mask: Port | None = None

    @property
    def ports(self) -> list[Port]:
        return list(filter(None, self.next_states))


def _enumerate_variants(step: Step) -> Iterator[UnrolledStep]:
    """Yield `step` as a masked step if it can be one, and then as an unmasked step."""
    for _, first in islice(_find_selections(step.results[0]), 1):
        yield UnrolledStep(
            step,
            tuple(map(partial(_find_masked_state, first.flags), step.states, step.results, strict=False)),
            first.flags,
        )
    yield UnrolledStep(step, step.results)


def _find_masked_state(mask: Port, state: Port, result: Port) -> Port | None:
    selections = ((port, old) for port, (flags, _, old) in _find_selections(result) if flags is mask)
    matches = (port for port, old in selections if get_identity(old) == get_identity(state))
    return next(matches, None)


def _find_selections(result: Port) -> Iterator[tuple[Port, Selection]]:
    for consumer in result.consumers:
        if consumer.outputs and (selected := match_selection(consumer.output)) and selected.when_set is result:
            yield consumer.output, selected


def find_step_chains(steps: Iterable[Step]) -> Iterator[list[UnrolledStep]]:
    """Yield chains of two or more of the sorted `steps` that share weights, each reading the previous one's states."""
    chains: list[list[UnrolledStep]] = []
    open_chains: dict[Hashable, list[UnrolledStep]] = {}
    for step in steps:
        cell, variants = step.cell.map(fingerprint_weight), list(_enumerate_variants(step))
        keys = {item: (cell, item.mask is None, *map(get_identity, step.states)) for item in variants}
        if item := next((item for item in variants if keys[item] in open_chains), None):
            chain = open_chains.pop(keys[item])
        else:
            item = next(item for item in variants if all(item.next_states))
            chains.append(chain := [])
        chain.append(item)
        open_chains[cell, item.mask is None, *(port and get_identity(port) for port in item.next_states)] = chain
    for chain in chains:
        while len(chain) > 1:
            length = _count_independent_steps(chain)
            if length > 1:
                yield chain[:length]
            chain = chain[length:]


def _count_independent_steps(chain: Sequence[UnrolledStep]) -> int:
    """Return the number of steps before a result is fed back as an input, or c has an external use."""
    inputs = [port for item in chain for port in (item.step.x, item.mask) if port]
    dependents = {*find_nodes_between(chain[0].step.results, inputs), *(port.node for port in chain[0].step.results)}
    members = set(_collect_nodes(chain))
    for count, (item, following) in enumerate(pairwise(chain), 1):
        has_live_out = any(consumer not in members for c in item.ports[1:] for consumer in c.consumers)
        if has_live_out or any(port.node in dependents for port in (following.step.x, following.mask) if port):
            return count
    return len(chain)


def _collect_nodes(chain: Sequence[UnrolledStep]) -> list[Node]:
    nodes = [node for item in chain for node in (*item.step.nodes, *(port.node for port in item.ports))]
    for item, following in pairwise(chain):
        nodes += find_nodes_between(item.ports, following.step.states)
    return nodes


def match_unrolled_layer(chain: Sequence[UnrolledStep], is_available: NodeFilter) -> LayerMatch:
    first, masks = chain[0].step, tuple(item.mask for item in chain if item.mask)
    x = Steps(tuple(item.step.x for item in chain))
    direction = Direction(
        (first.cell,), (State(*map(get_initial_state, first.states)),), mask=Steps(masks) if masks else None
    )
    sequences = _find_output_sequences(chain)
    selects = (port.node for rows in sequences.values() for port in rows)
    members = RegionBuilder([*_collect_nodes(chain), *selects], list_inputs(x, direction), is_available)
    descriptions = {
        get_identity(port): Output("step", step=index, fill=fill)
        for fill, rows in sequences.items()
        for index, port in enumerate(rows)
    }
    finals = zip(chain[-1].next_states, (Output("h"), Output("c")), strict=False)
    descriptions |= {get_identity(port): output for port, output in finals if port}
    ports = (port for node in members.nodes for port in node.outputs if members.is_live_out(port))
    outputs = {port: descriptions[key] for port in ports if (key := get_identity(port)) in descriptions}
    for fill, rows in sequences.items():
        for stack in rows[0].consumers:
            if _is_along_time(stack, "stack") and stack.operands == rows and is_available(stack):
                members.nodes[stack] = None
                outputs[stack.output] = Output("sequence", time_axis=stack.arguments["axis"], fill=fill)
    source = first.x.node
    if _is_along_time(source, "unstack") and tuple(source.outputs) == x.inputs and members.absorb_producer(x.inputs):
        x = Steps((source.operands[0],), source.arguments["axis"])
    return absorb_layout_ops(members, x, direction, outputs)


def _is_along_time(node: Node, op: str) -> bool:
    return node.op == op and node.arguments["axis"] in (0, 1)


def _find_output_sequences(chain: Sequence[UnrolledStep]) -> dict[Fill, list[Port]]:
    """Return each step's output tensor, for each fill of the masked steps that the graph has."""
    next_states = [port for item in chain if (port := item.next_states[0])]
    if chain[0].mask is None:
        return {"zero": next_states}
    sequences: dict[Fill, list[Port]] = {"state": next_states, "zero": [], "previous": []}
    for index, item in enumerate(chain):
        for port, selected in _find_selections(item.step.results[0]):
            if selected.flags is item.mask and port is not item.next_states[0]:
                is_zero = get_initial_state(selected.otherwise) is None
                if is_zero and len(sequences["zero"]) == index:
                    sequences["zero"].append(port)
                repeats = [selected.otherwise] == sequences["previous"][-1:] if index else is_zero
                if repeats and len(sequences["previous"]) == index:
                    sequences["previous"].append(port)
    return {fill: rows for fill, rows in sequences.items() if len(rows) == len(chain)}
