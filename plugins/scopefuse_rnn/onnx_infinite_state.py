"""The NaN that an infinite initial state causes in a GRU.

Such a state closes gates completely, and 0 times an infinity is NaN. The gates of onnxruntime's kernel stop just above
0, so the NaN is computed beside it.
"""

from collections.abc import Sequence

from scopefuse import OnnxBuilder, OpCategory, Port, breadth_first
from scopefuse_rnn.description import Cell, State, Weight
from scopefuse_rnn.onnx_weights import WeightPacker

_BOUNDED_OPS = ("sigmoid", "tanh", "softmax")
_MOVING_CATEGORIES = (OpCategory.RESHAPE, OpCategory.TRANSPOSE, OpCategory.REPEAT, OpCategory.INDEX)


def needs_state_guard(cell: Cell[Weight], state: State) -> bool:
    """Return whether `cell` is a GRU whose initial `state` can be infinite."""

    def list_sources(port: Port) -> Sequence[Port]:
        return port.node.operands if port.node.kind in _MOVING_CATEGORIES or port.node.op == "identity" else ()

    def is_finite(port: Port) -> bool:
        return port.facts.weight or port.node.op in _BOUNDED_OPS or port.facts.number == 0

    if cell.kind != "GRU" or state.h is None:
        return False
    return not all(is_finite(port) or list_sources(port) for port in breadth_first([state.h], list_sources))


class StateGuard:
    """Adds 0 or NaN to the results of a kernel. From the second step on, one NaN has spread to all units."""

    def __init__(self, b: OnnxBuilder, cells: Sequence[Cell[Weight]], h: Port, lengths: Port, dtype: str) -> None:
        """`cells` and the first axis of `h` have the directions. `lengths` is [batch, 1], or the number of steps."""
        self._b = b
        self._packer, self._zero = WeightPacker(b, dtype), b.constant(0.0, dtype)
        self._lengths = lengths
        states = [b.slice(h, 0, index, index + 1) for index in range(len(cells))] if cells[1:] else [h]
        parts = list(map(self._emit_first_step, cells, states, strict=True))
        self._first_step = b.op("Concat", *parts, axis=0) if parts[1:] else parts[0]
        self._later_steps = b.reduce("ReduceSum", self._first_step, [2])

    def _emit_first_step(self, cell: Cell[Weight], h: Port) -> Port:
        b, packer, (update, reset, _) = self._b, self._packer, cell.gates
        # Each of these is -inf where the result is NaN. If a unit is infinite, its weight in its own gate decides
        # the sign of that gate's sum, or else the sum is NaN in the kernel too.
        if cell.subtracts_state:
            blend = b.op("Neg", b.op("Abs", h))
        else:
            blend = b.op("Mul", h, packer.emit_diagonal(update.recurrent_kernel, negate=not cell.update_keeps))
        if cell.reset_after:
            candidate = b.op("MatMul", h, packer.emit_matrix(reset.recurrent_kernel))
        else:
            candidate = b.reduce("ReduceMin", b.op("Mul", h, packer.emit_diagonal(reset.recurrent_kernel)), [2])
        return b.op("Mul", b.op("Min", blend, candidate, self._zero), self._zero)

    def apply_to_state(self, state: Port) -> Port:
        b = self._b
        return b.op("Add", state, b.op("Where", b.op("Equal", self._lengths, 1), self._first_step, self._later_steps))

    def apply_to_sequence(self, sequence: Port, step_count: Port, reversals: Sequence[bool]) -> Port:
        """`sequence` is [time, direction, batch, unit], and stays 0 beyond a sample's length."""
        b = self._b
        indices = b.unsqueeze(b.op("Range", 0, b.squeeze(step_count, [0]), 1), [1, 2, 3])
        first_indices = b.op("Mul", b.op("Sub", self._lengths, 1), [[[int(each)]] for each in reversals])
        addend = b.op("Where", b.op("Equal", indices, first_indices), self._first_step, self._later_steps)
        if self._lengths is not step_count:
            addend = b.op("Where", b.op("Less", indices, self._lengths), addend, self._zero)
        return b.op("Add", sequence, addend)
