"""One LSTM, GRU or RNN node for a cell of each direction, with the guards that make it exact."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from scopefuse import Array, Attributes, OnnxBuilder, Port
from scopefuse_rnn.description import Cell, Weight
from scopefuse_rnn.onnx_infinite_state import StateGuard
from scopefuse_rnn.onnx_padding import KernelPadding
from scopefuse_rnn.onnx_weights import WeightPacker, get_hidden_size, needs_bias_unit

# The name, and the alpha and beta if it takes them.
# The kernels' Softplus overflows, and their Relu and HardSigmoid turn NaN into 0.
ACTIVATIONS: dict[str, tuple[str, list[float], list[float]]] = {
    "sigmoid": ("Sigmoid", [], []),
    "tanh": ("Tanh", [], []),
    "relu": ("Elu", [0.0], []),
    "softsign": ("Softsign", [], []),
    "linear": ("Affine", [1.0], [0.0]),
    "leaky_relu": ("LeakyRelu", [0.2], []),
    "elu": ("Elu", [1.0], []),
}
_MAX_SUM_OF_SQUARES = 1e30
"""If the inputs and the weights each stay below this, no sum inside a kernel overflows."""


def create_attributes(cell: Cell[Weight], direction_count: int) -> Attributes:
    names, alphas, betas = zip(*(ACTIVATIONS[name] for name in cell.activations * direction_count), strict=True)
    is_saturating = {*cell.activations[:2]} <= {"sigmoid", "tanh"}
    return {
        "hidden_size": get_hidden_size(cell),
        "activations": names,
        "activation_alpha": [alpha for each in alphas for alpha in each] or None,
        "activation_beta": [beta for each in betas for beta in each] or None,
        # By default, LSTM and GRU clip an infinity to the largest float.
        "clip": None if is_saturating or cell.kind == "RNN" else math.inf,
        "linear_before_reset": 1 if cell.reset_after else None,
    }


@dataclass(frozen=True)
class Kernel:
    b: OnnxBuilder
    x: Port
    """The layer's time-major input, which has the numbers of steps and samples."""
    data: Port
    initial: Sequence[Port | None]
    """h and c, with the directions on their first axis."""
    lengths: Port | None
    reversals: Sequence[bool]
    has_state_guard: bool
    dtype: str

    def emit(self, cells: Sequence[Cell[Weight]], *, may_branch: bool) -> list[Port]:
        """Return the sequence and the final states.

        The guards take 10% to 40% of the time. With `may_branch`, an If skips them where the inputs are ordinary.
        """
        b, cell, packer = self.b, cells[0], WeightPacker(self.b, self.dtype)
        is_bounded = cell.kind != "RNN" and {*cell.activations} <= {"sigmoid", "tanh"}
        if not (may_branch and is_bounded and packer.is_foldable(cells)) or any(gate.peephole for gate in cell.gates):
            return self._emit_guarded(cells)
        weights = packer.pack_with_biases(cells)
        return b.emit_if(
            self._emit_condition(weights),
            lambda: self._emit_node(cells, self.data, *weights, self.lengths, *self.initial),
            # This branch reads the other's weights, so that the file stores them once.
            lambda: self._emit_guarded(packer.unpack(cells, *weights)),
        )

    def _emit_condition(self, weights: Sequence[Port]) -> Port:
        """Return whether the input has elements, and no step can compute NaN or an infinity."""
        b = self.b
        inputs = (b.cast(port, "float32") for port in (self.data, *self.initial) if port)
        total = reduce(partial(b.op, "Add"), (b.op("ReduceSumSquare", port, keepdims=0) for port in inputs))
        condition = b.op("Less", total, b.fold(_compute_input_limit, *weights))
        if all(isinstance(size, int) for size in self.x.facts.shape or [None]):
            return condition
        return b.op("And", condition, b.cast(b.op("Size", self.data), "bool"))

    def _emit_node(self, cells: Sequence[Cell[Weight]], *operands: Port | None, extra_units: int = 0) -> list[Port]:
        kind, attrs = cells[0].kind, create_attributes(cells[0], len(cells))
        attrs["hidden_size"] += extra_units
        attrs["direction"] = "bidirectional" if cells[1:] else "reverse" if self.reversals[0] else "forward"
        return self.b.node(kind, *operands, outputs=2 + (kind == "LSTM"), since=7, **attrs).outputs

    def _emit_guarded(self, cells: Sequence[Cell[Weight]]) -> list[Port]:
        b, (h, c) = self.b, self.initial
        padding, zero = KernelPadding(b, self.x, self.dtype), b.constant(0.0, self.dtype)
        kernel, recurrent_kernel, peepholes = WeightPacker(b, self.dtype).pack(cells)
        extra_units = int(needs_bias_unit(cells[0]))
        cropped_size = get_hidden_size(cells[0]) if extra_units else None
        if cropped_size:
            h = h or b.expand(zero, [len(cells), padding.batch_size, cropped_size])
        data = padding.pad_input(self.data)
        lengths = self.lengths and padding.pad(self.lengths, [padding.batch_padding])
        h, c = (state and padding.pad(state, [0, padding.batch_padding, extra_units]) for state in (h, c))
        operands = (data, kernel, recurrent_kernel, None, lengths, h, c, peepholes)
        sequence, *finals = self._emit_node(cells, *operands, extra_units=extra_units)
        sequence = padding.crop_sequence(sequence, cropped_size)
        finals = [padding.crop_state(state, cropped_size) for state in finals]
        if self.has_state_guard and self.initial[0]:
            step_count = b.sizes([padding.step_count])
            counts = b.unsqueeze(b.cast(self.lengths, "int64"), [1]) if self.lengths else step_count
            guard = StateGuard(b, cells, self.initial[0], counts, self.dtype)
            sequence = guard.apply_to_sequence(sequence, step_count, self.reversals)
            finals = [guard.apply_to_state(finals[0])]
        if not self.lengths and not isinstance(padding.step_count, int):
            # Without a step, the final states are those of the padding step.
            is_empty = b.op("Equal", padding.step_count, 0)
            finals = [b.op("Where", is_empty, old or zero, new) for old, new in zip(self.initial, finals, strict=False)]
        return [sequence, *finals]


def _compute_input_limit(*weights: Array) -> Array:
    """Return the bound on the inputs' sum of squares. It is 0 if `weights` themselves can cause NaN."""
    total = sum(np.square(weight, dtype=np.float64).sum() for weight in weights)
    return np.asarray(_MAX_SUM_OF_SQUARES if total < _MAX_SUM_OF_SQUARES else 0, np.float32)
