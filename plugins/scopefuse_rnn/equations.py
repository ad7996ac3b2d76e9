"""The definitions of a cell and of a layer, in NumPy."""

from collections.abc import Callable, Sequence

import numpy as np

from scopefuse import Array, Attributes, Node, ops
from scopefuse_rnn.description import Cell, Direction, Gate, Layer, Output, Steps, Values, Weight

type Activation = Callable[[Array], Array]

ACTIVATIONS: dict[str, Activation] = {
    "sigmoid": ops.sigmoid,
    "tanh": np.tanh,
    "linear": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "leaky_relu": lambda x: np.maximum(x, x / 5),
    "elu": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
    "hard_sigmoid_5": lambda x: np.clip(x / 5 + 0.5, 0, 1),
    "hard_sigmoid_6": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "softsign": lambda x: x / (1 + abs(x)),
    "softplus": ops.softplus,
    "silu": lambda x: x * ops.sigmoid(x),
    "gelu": lambda x: x * ops.erfc(x / -np.sqrt(2)) / 2,
}
SMOOTH = ("sigmoid", "tanh", "linear", "softplus", "silu", "gelu")


def advance(cell: Cell[Array], x: Array, *state: Array, activations: Sequence[Activation] = ()) -> list[Array]:
    """Return the next `state`: h, and for an LSTM also c. `activations` replace those that the cell names."""
    functions = activations or [ACTIVATIONS[name] for name in cell.activations]
    if cell.kind == "LSTM":
        return _advance_lstm(cell, x, state[0], state[1], *functions)
    if cell.kind == "GRU":
        return [_advance_gru(cell, x, state[0], *functions)]
    return [functions[0](_sum_gate(cell.gates[0], x, state[0]))]


def _sum_gate(gate: Gate[Array], x: Array, h: Array, c: Array | float = 0.0, reset: Array | float = 1.0) -> Array:
    recurrent = reset * (h @ gate.recurrent_kernel + sum(gate.recurrent_biases))
    peephole = 0 if gate.peephole is None else gate.peephole * c
    total: Array = x @ gate.kernel + recurrent + sum(gate.biases) + gate.offset + peephole
    return total


def _advance_lstm(cell: Cell[Array], x: Array, h: Array, c: Array, *activations: Activation) -> list[Array]:
    activate_gate, activate_candidate, activate_state = activations
    input_gate, forget_gate = (activate_gate(_sum_gate(gate, x, h, c)) for gate in cell.gates[:2])
    c = forget_gate * c + input_gate * activate_candidate(_sum_gate(cell.gates[2], x, h))
    h = activate_gate(_sum_gate(cell.gates[3], x, h, c)) * activate_state(c)
    return [h if cell.projection is None else h @ cell.projection, c]


def _advance_gru(cell: Cell[Array], x: Array, h: Array, *activations: Activation) -> Array:
    activate_gate, activate_candidate = activations
    z, r = (activate_gate(_sum_gate(gate, x, h)) for gate in cell.gates[:2])
    total = _sum_gate(cell.gates[2], x, h, reset=r) if cell.reset_after else _sum_gate(cell.gates[2], x, r * h)
    candidate = activate_candidate(total)
    keep, update = (z, 1 - z) if cell.update_keeps else (1 - z, z)
    blended: Array = h + update * (candidate - h) if cell.subtracts_state else keep * h + update * candidate
    return blended


def run_cell(
    cell: Cell[Array],
    x: Array,
    initial: Sequence[Array | None],
    is_valid: Array,
    *,
    reverse: bool,
    activations: Sequence[Activation] = (),
) -> tuple[Array, list[Array]]:
    """Return h after each step of a time-major `x`, in input order, and the final state.

    A step leaves the state of a sample unchanged unless `is_valid`, which is [time, batch, 1].
    """
    widths = cell.gates[0].recurrent_kernel.shape[: 1 + (cell.kind == "LSTM")]
    state = [np.zeros(width) if given is None else given for given, width in zip(initial, widths, strict=False)]
    batch_shape = np.broadcast_shapes(x.shape[1:2], *(part.shape[:-1] for part in state))
    state = [np.broadcast_to(part, (*batch_shape, part.shape[-1])) for part in state]
    sequence = np.zeros((len(x), *state[0].shape))
    for step in range(len(x))[:: -1 if reverse else 1]:
        updated = advance(cell, x[step], *state, activations=activations)
        state = [np.where(is_valid[step], new, old) for new, old in zip(updated, state, strict=True)]
        sequence[step] = state[0]
    return sequence, state


def evaluate_layer(arrays: Sequence[Array], attrs: Attributes) -> list[Array]:
    """Return the outputs of a fused recurrent op."""
    ports = Node("inputs", "", outputs=len(arrays)).outputs
    layer = Layer.decode(ports, attrs)
    x = _stack_steps(layer.x, arrays)
    directions = [_DirectionEvaluation(direction, x, arrays) for direction in layer.directions]
    return [directions[output.direction].get_output(output) for output in layer.outputs]


def _stack_steps(steps: Steps, arrays: Sequence[Array]) -> Array:
    parts = [arrays[port.index] for port in steps.inputs]
    return np.stack(parts) if steps.time_axis is None else np.moveaxis(parts[0], steps.time_axis, 0)


class _DirectionEvaluation:
    def __init__(self, direction: Direction, x: Array, arrays: Sequence[Array]) -> None:
        def read_weight(weight: Weight) -> Array:
            return weight.array if isinstance(weight, Values) else weight.cut(arrays[weight.input.index])

        self._direction = direction
        self._is_valid = np.ones((len(x), 1, 1), bool)
        if direction.mask:
            mask = _stack_steps(direction.mask, arrays)
            mask = mask[len(mask) - len(x) :] if direction.reverse else mask[: len(x)]
            self._is_valid = mask.reshape(*mask.shape[:2], 1).astype(bool)
        elif direction.lengths:
            self._is_valid = np.arange(len(x))[:, None, None] < arrays[direction.lengths.index].reshape(-1, 1)
        self._results = []
        for cell, given in zip(direction.cells, direction.initial, strict=True):
            initial = [None if port is None else arrays[port.index] for port in (given.h, given.c)]
            x, state = run_cell(cell.map(read_weight), x, initial, self._is_valid, reverse=direction.reverse)
            self._results.append((x, state))

    def get_output(self, output: Output) -> Array:
        sequence, state = self._results[output.cell]
        if output.what in ("h", "c"):
            return state[output.what == "c"]
        order = slice(None, None, -1 if self._direction.reverse else 1)
        if output.fill == "zero":
            sequence = np.where(self._is_valid, sequence, 0.0)
        elif output.fill == "previous":
            sequence = np.where(np.logical_or.accumulate(self._is_valid[order])[order], sequence, 0.0)
        if self._direction.reverse and not output.in_input_order:
            steps, lengths = np.arange(len(sequence))[:, None, None], self._is_valid.sum(0)
            # With lengths, the invalid steps stay at the end.
            source = np.where(steps < lengths, lengths - 1 - steps, steps) if self._direction.lengths else steps[::-1]
            sequence = np.take_along_axis(sequence, source, 0)
        if output.what == "sequence":
            return np.moveaxis(sequence, 0, output.time_axis or 0)
        row: Array = sequence[output.step]
        return row if output.time_axis is None else np.expand_dims(row, output.time_axis)
