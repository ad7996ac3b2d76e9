"""Matching one step of a cell, from its output. The structure proposes the roles and verification confirms them."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, permutations, product, takewhile
from typing import NamedTuple

from scopefuse import Node, Port, Refusal, find_ancestors, resolve_dim
from scopefuse_rnn.cell_verification import match_activation, verify_cell
from scopefuse_rnn.column_slices import FLOATS, ColumnSlice, Mismatch, get_identity, get_width, match_products
from scopefuse_rnn.description import Block, Cell, Gate
from scopefuse_rnn.gates import (
    ActivatedSum,
    GateCache,
    KernelInput,
    LinearSum,
    enumerate_operand_pairs,
    find_activation_input,
    get_full_operands,
    match_peephole,
)

_LSTM_GATES = ("input", "forget", "candidate", "output")
_BLEND_DEPTH = 3


@dataclass(frozen=True)
class Step:
    cell: Cell[Block]
    x: Port
    states: tuple[Port, ...]
    """h, and for an LSTM c."""
    results: tuple[Port, ...]
    """The next value of each state."""

    @property
    def nodes(self) -> list[Node]:
        """The nodes between the results and the sources and weights."""
        weights: list[Port] = []
        self.cell.map(lambda block: weights.append(block.input))
        sources = {get_identity(port) for port in (self.x, *self.states)}

        def is_computed(port: Port) -> bool:
            return not (port in weights or port.facts.known or get_identity(port) in sources)

        ports = find_ancestors(filter(is_computed, self.results), lambda _: True, is_computed)
        return list(dict.fromkeys(port.node for port in ports))


StepFactory = Callable[[], Step]
"""An assignment of roles that the structure allows. Calling it completes the step, or raises."""


def match_steps(port: Port, gates: GateCache) -> list[Step]:
    """Return each step with `port` as its next h. If x and h are equally wide, either could be the state.

    Refuses if the structure is a cell's but the numerical result is not.
    """
    if port.dtype not in FLOATS or len(port.facts.shape or ()) != 2 or port.facts.known:
        return []
    steps: dict[ColumnSlice | Port, Step] = {}
    refusals: list[Refusal] = []
    with suppress(Mismatch):
        columns = ColumnSlice.from_port(port).resolve_source()
        for create_step in (
            chain(_match_lstms(columns, gates), _match_grus(columns, gates), _match_rnns(columns, gates))
            if columns.is_whole
            else ()
        ):
            try:
                step = create_step()
                if (state := get_identity(step.states[0])) not in steps and _has_consistent_shapes(step):
                    verify_cell(step.cell, [step.x, *step.states], step.results)
                    steps[state] = step
            except Mismatch:
                pass
            except Refusal as refusal:
                refusals.append(refusal)
    if refusals and not steps:
        raise refusals[0]
    return list(steps.values())


def _has_consistent_shapes(step: Step) -> bool:
    """A state keeps its shape, and no source is broadcast along the batch."""
    batches = {resolve_dim(port.shape[0]) == 1 for port in (step.x, *step.states)}
    return len(batches) == 1 and list(map(get_width, step.states)) == list(map(get_width, step.results))


def _enumerate_sources(*gates: ActivatedSum) -> Iterator[tuple[KernelInput, ...]]:
    """Yield both orders of x and h, if all `gates` read the same two sources."""
    sources = gates[0].sum.kernels.keys()
    if len(sources) == 2 and all(gate.sum.kernels.keys() == sources for gate in gates):
        yield from permutations(sources)


def _match_lstms(result: ColumnSlice, gates: GateCache) -> Iterator[StepFactory]:
    hidden, projection = result, None
    if result.node.op in ("matmul", "gemm"):
        ((source, projection),), _ = match_products(result, split_concat=False)
        hidden = ColumnSlice.from_port(source)
    for output, activated_state in enumerate_operand_pairs(hidden, "mul"):
        memory = find_activation_input(activated_state)
        for kept, added in enumerate_operand_pairs(memory, "add"):
            for (forget, c), (input_gate, candidate) in product(
                enumerate_operand_pairs(kept, "mul"), enumerate_operand_pairs(added, "mul")
            ):
                gate_sums = list(
                    filter(None, takewhile(bool, map(gates.match, (input_gate, forget, candidate, output))))
                )
                if len(gate_sums) == 4 and c.is_whole and memory.is_whole:
                    parts = _LstmParts(
                        dict(zip(_LSTM_GATES, gate_sums, strict=True)), c, memory, activated_state, projection
                    )
                    yield from (partial(parts.step, x, h, result.port) for x, h in _enumerate_sources(*gate_sums))


class _LstmParts(NamedTuple):
    gates: dict[str, ActivatedSum]
    c: ColumnSlice
    memory: ColumnSlice
    activated_state: ColumnSlice
    projection: Block | None

    def step(self, x: KernelInput, h: KernelInput, result: Port) -> Step:
        gate_activation, *others = (self.gates[name].activation for name in ("forget", "input", "output"))
        if others != [gate_activation] * 2:
            raise Mismatch
        try:
            state_activation, _ = match_activation(self.memory, self.activated_state)
        except Refusal as refusal:
            reason = "the cell state is clipped or altered on its way to the output"
            raise Refusal(reason, at=self.activated_state.node) from refusal
        peephole_states = {"input": self.c.resolve_source(), "forget": self.c.resolve_source(), "output": self.memory}
        gates = tuple(
            _match_peephole_gate(gate, name, x, h, peephole_states.get(name)) for name, gate in self.gates.items()
        )
        activations = (gate_activation, self.gates["candidate"].activation, state_activation)
        cell = Cell("LSTM", gates, activations, projection=self.projection)
        sources = self.gates["forget"].sum.sources
        return Step(cell, sources[x], (sources[h], self.c.port), (result, self.memory.port))


def _match_peephole_gate(
    gate: ActivatedSum, name: str, x: KernelInput, h: KernelInput, state: ColumnSlice | None
) -> Gate[Block]:
    match [match_peephole(term) for term in gate.sum.scaled]:
        case []:
            return gate.gate(name, x, gate.sum.kernels[h])
        case [(weight, operand)] if operand == state:
            return replace(gate.gate(name, x, gate.sum.kernels[h]), peephole=weight)
    raise Mismatch


def _match_grus(result: ColumnSlice, gates: GateCache) -> Iterator[StepFactory]:
    """The result interpolates between h and a candidate by an update gate. Verification determines the direction."""
    if result.node.op not in ("add", "sub") or all(
        columns.resolve_source().node.op != "mul" for columns in get_full_operands(result)
    ):
        return
    parts, level = [], [result]
    for _ in range(_BLEND_DEPTH):
        level = [
            operand.resolve_source()
            for columns in level
            if columns.node.op in ("add", "sub", "mul")
            for operand in get_full_operands(columns)
        ]
        parts += level
    for update, candidate in permutations(filter(None, map(gates.match, dict.fromkeys(reversed(parts)))), 2):
        for x, h in _enumerate_sources(update) if not update.sum.scaled else ():
            for reset, recurrent in _match_reset_gates(candidate.sum, x, h, gates):
                for keeps in (True, False):
                    yield partial(_create_gru_step, update, reset, candidate, recurrent, x, h, keeps, result.port)


def _match_reset_gates(
    candidate: LinearSum, x: KernelInput, h: KernelInput, gates: GateCache
) -> Iterator[tuple[ActivatedSum, LinearSum | Block]]:
    """Yield the reset gate, with the sum that it scales or the kernel that it precedes."""
    others = [source for source in candidate.kernels if source != x]
    if x not in candidate.kernels or len(others) + len(candidate.scaled) != 1:
        return
    for gate, scaled in enumerate_operand_pairs(others[0].columns if others else candidate.scaled[0], "mul"):
        if (reset := gates.match(gate)) and not reset.sum.scaled and reset.sum.kernels.keys() == {x, h}:
            if others and scaled.resolve_source() == h.columns:
                yield reset, candidate.kernels[others[0]]
            elif not others and (inner := gates.match(scaled)) and [*inner.sum.kernels] == [KernelInput(h.columns)]:
                yield reset, inner.sum


def _create_gru_step(
    update: ActivatedSum,
    reset: ActivatedSum,
    candidate: ActivatedSum,
    recurrent: LinearSum | Block,
    x: KernelInput,
    h: KernelInput,
    keeps: bool,
    result: Port,
) -> Step:
    if isinstance(recurrent, LinearSum):
        last = replace(
            candidate.gate("candidate", x, recurrent.kernels[KernelInput(h.columns)]),
            recurrent_biases=tuple(recurrent.biases),
        )
    else:
        last = candidate.gate("candidate", x, recurrent)
    gates = (update.gate("update", x, update.sum.kernels[h]), reset.gate("reset", x, reset.sum.kernels[h]), last)
    cell = Cell("GRU", gates, (update.activation, candidate.activation), isinstance(recurrent, LinearSum), keeps)
    if any(term.resolve_source() == h.columns for term in get_full_operands(ColumnSlice.from_port(result))):
        cell = replace(cell, subtracts_state=True)
    return Step(cell, update.sum.sources[x], (update.sum.sources[h],), (result,))


def _match_rnns(result: ColumnSlice, gates: GateCache) -> Iterator[StepFactory]:
    def step(gate: ActivatedSum, x: KernelInput, h: KernelInput) -> Step:
        cell = Cell("RNN", (gate.gate("candidate", x, gate.sum.kernels[h]),), (gate.activation,))
        return Step(cell, gate.sum.sources[x], (gate.sum.sources[h],), (result.port,))

    # A tensor that only scales another is a gate of a larger cell.
    is_gate = all(consumer.op in ("mul", "sub") for consumer in result.port.consumers)
    if not is_gate and (gate := gates.match(result)) and not gate.sum.scaled:
        yield from (partial(step, gate, *sources) for sources in _enumerate_sources(gate))
