"""Cells and layers as ONNX's LSTM, GRU and RNN."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from scopefuse import Array, OnnxBuilder, Port, require, resolve_dim
from scopefuse_rnn.description import Cell, Direction, Gate, Layer, Output, State, Values, Weight
from scopefuse_rnn.onnx_infinite_state import needs_state_guard
from scopefuse_rnn.onnx_kernel import ACTIVATIONS, Kernel, create_attributes
from scopefuse_rnn.onnx_masks import MaskLowering, make_time_major
from scopefuse_rnn.onnx_weights import find_runtime_weight, get_hidden_size, needs_bias_unit

_PORTABLE_ACTIVATIONS = {"sigmoid", "tanh"}
_MAX_SMALL_STATE_SIZE = 256
"""Up to this batch size times hidden size, the overhead of each primitive op outweighs its arithmetic."""
_MIN_GUARDED_STEP_COUNT = 6
_MIN_REPACKING_STEP_COUNT = 64
_MIN_ABSORBING_BIAS = 2.0**-6


def lower_layer(b: OnnxBuilder, layer: Layer, *, is_portable: bool) -> list[Port]:
    """With `is_portable`, the result must also run in OpenVINO."""
    require(layer.dtype in ("float32", "float16"), f"the recurrent kernels do not compute in {layer.dtype}")
    cells = [cell for direction in layer.directions for cell in direction.cells]
    for cell in cells:
        _check_kernel_support(cell)
    x = make_time_major(b, layer.x)
    require(0 not in (x.facts.shape or ()), "the input is empty")
    for direction in layer.directions:
        x = _broadcast_batch(b, x, direction.initial[0])
    _check_speed(b, layer, x)
    for cell in cells if is_portable else ():
        _check_portability(cell)
    groups = [layer.directions] if _can_share_kernel(x, layer.directions) else [(each,) for each in layer.directions]
    is_loop = layer.x.time_axis is not None
    if is_loop and any(each.cells[1:] and (each.mask or each.lengths) for each in layer.directions):
        # A single NaN may fall on an invalid step, and never reach the guarded branch of a later cell.
        b.add_test_variant({}, {layer.x.inputs[0]: partial(_fill_alternate_samples, layer.x.time_axis == 0)})
    # onnxruntime's `quantize_dynamic` does not reach an LSTM inside an If.
    emit = partial(_emit_directions, b, x, may_branch=is_loop and (is_portable or layer.kind != "LSTM"))
    directions = [each for group in groups for each in emit(group, layer.dtype)]
    return [directions[output.direction].emit_output(output) for output in layer.outputs]


def _fill_alternate_samples(is_time_major: bool, x: Array) -> Array:
    is_even = np.arange(x.shape[is_time_major]) % 2 == 0
    return np.where(is_even[:, None] if is_time_major else is_even[:, None, None], np.nan, x)


def _check_kernel_support(cell: Cell[Weight]) -> None:
    require(cell.projection is None, "ONNX's LSTM has no projection")
    for name in cell.activations:
        require(name in ACTIVATIONS, f"ONNX's {cell.kind} has no exact {name} activation")
    require(cell.update_keeps or cell.activations[0] == "sigmoid", "ONNX's update gate multiplies the old state")
    if cell.kind == "RNN" and cell.activations == ("tanh",):
        reason = "ONNX's RNN rounds tanh to multiples of 1e-7, and the layer has no bias whose sum rounds as coarsely"
        require(_has_absorbing_bias(cell.gates[0]), reason)
    if needs_bias_unit(cell):
        is_saturating = cell.activations in (("sigmoid", "tanh"), ("sigmoid", "sigmoid"))
        require(is_saturating, f"ONNX's GRU with reset_after, biases and {' and '.join(cell.activations)} loses NaN")


def _has_absorbing_bias(gate: Gate[Weight]) -> bool:
    """A bias whose elements differ counts as one, since its values are not read."""
    values = [float(abs(w.array).max()) if isinstance(w, Values) else w.input.facts.number for w in gate.biases]
    return any(value is None or abs(value) >= _MIN_ABSORBING_BIAS for value in [*values, gate.offset])


def _check_portability(cell: Cell[Weight]) -> None:
    features = sorted({*cell.activations} - _PORTABLE_ACTIVATIONS) + ["peepholes"] * any(g.peephole for g in cell.gates)
    reason = f"ONNX's {cell.kind} with {' and '.join(features)} is exact only under --target onnxruntime"
    require(not features, reason)


def _check_speed(b: OnnxBuilder, layer: Layer, x: Port) -> None:
    """onnxruntime vectorizes neither RNN nor other activations, and few steps do not amortize a GRU's extra nodes."""
    direction, step_count = layer.directions[0], len(layer.x.inputs)
    cell = direction.cells[0]
    if not (x.facts.shape and isinstance(length := x.shape[0], int) and length >= _MIN_REPACKING_STEP_COUNT):
        weight = find_runtime_weight(b, [cell for each in layer.directions for cell in each.cells])
        b.require_faster(not weight, f"{weight} is not a constant, and rearranging it in each run is slower")
    if layer.x.time_axis is not None and cell.kind != "RNN":
        return
    is_guarded = needs_state_guard(cell, direction.initial[0])
    reason = "guarded against an infinite state, one GRU step is slower as a kernel"
    b.require_faster(step_count > 1 or not is_guarded, reason)
    if step_count == 1:
        has_overhead = cell.kind == "GRU" or not {*cell.activations} <= _PORTABLE_ACTIVATIONS
    else:
        has_overhead = is_guarded and step_count < _MIN_GUARDED_STEP_COUNT
    if cell.kind == "RNN" or has_overhead:
        batch_size = x.facts.shape and x.shape[1]
        is_small = isinstance(batch_size, int) and batch_size * get_hidden_size(cell) <= _MAX_SMALL_STATE_SIZE
        reason = f"on a large batch, ONNX's {cell.kind} is slower than the original nodes"
        b.require_faster(is_small, f"{reason}; --input-shape can declare a small one")


def _broadcast_batch(b: OnnxBuilder, x: Port, state: State) -> Port:
    """Primitive ops broadcast a batch of size 1 against the batch of the states. The kernels do not."""
    for port in filter(None, (state.h, state.c)):
        if not _has_same_batch(x, port):
            x = b.expand(x, [1, b.size(port, 0), 1])
    return x


def _has_same_batch(x: Port, state: Port) -> bool:
    return bool(x.facts.shape and state.facts.shape) and x.shape[1] == state.shape[0]


def _can_share_kernel(x: Port, directions: Sequence[Direction]) -> bool:
    def get_signature(direction: Direction) -> object:
        absent_states = [(state.h is None, state.c is None) for state in direction.initial]
        cells = [(create_attributes(cell, 1), needs_bias_unit(cell)) for cell in direction.cells]
        peepholes = [bool(gate.peephole) for cell in direction.cells for gate in cell.gates]
        return absent_states, cells, peepholes, direction.lengths, direction.mask

    forward, *others = directions
    if (mask := forward.mask) and mask.time_axis is not None:
        # The two directions read a mask that is longer than x from opposite ends.
        shape = mask.inputs[0].facts.shape
        if not (shape and x.facts.shape and resolve_dim(shape[mask.time_axis]) == resolve_dim(x.shape[0])):
            return False
    return len(forward.cells) == 1 and list(map(get_signature, others)) == [get_signature(forward)]


def _emit_directions(
    b: OnnxBuilder, x: Port, directions: Sequence[Direction], dtype: str, *, may_branch: bool
) -> list[_DirectionOutputs]:
    """Emit a kernel for each cell of one direction, or one kernel for the only cells of two directions."""
    first, zero = directions[0], b.constant(0.0, dtype)
    mask = MaskLowering(b, x, first) if first.mask or first.lengths else None
    data = mask.compact_steps(first.cells[0].gates[0].kernel.shape[0]) if mask else x
    results: list[list[Port]] = []

    def select_final_state(state: Port, initial: Port | None) -> Port:
        """For a sample without a valid step, the kernels return zeros."""
        return b.op("Where", b.unsqueeze(mask.has_valid_step, [1]), state, initial) if mask and initial else state

    for level in range(len(first.cells)):
        data = b.squeeze(results[-1][0], [1]) if results else data
        states = [(each.initial[level].h, each.initial[level].c) for each in directions]
        initial = [_stack_states(b, x, ports) for ports in zip(*states, strict=True)]
        is_guarded = any(needs_state_guard(each.cells[level], each.initial[level]) for each in directions)
        reversals = [each.reverse for each in directions]
        kernel = Kernel(b, x, data, initial, mask.lengths if mask else None, reversals, is_guarded, dtype)
        sequence, *finals = kernel.emit([each.cells[level] for each in directions], may_branch=may_branch)
        results.append([sequence, *map(select_final_state, finals, initial, strict=False)])
    return [
        _DirectionOutputs(b, each, results, index if directions[1:] else None, mask, zero)
        for index, each in enumerate(directions)
    ]


def _stack_states(b: OnnxBuilder, x: Port, states: Sequence[Port | None]) -> Port | None:
    full = (port if _has_same_batch(x, port) else b.expand(port, [b.size(x, 1), 1]) for port in filter(None, states))
    rows = [b.unsqueeze(port, [0]) for port in full]
    return b.op("Concat", *rows, axis=0) if rows[1:] else next(iter(rows), None)


@dataclass(frozen=True)
class _DirectionOutputs:
    """The part of the kernels' results that belongs to one direction."""

    b: OnnxBuilder
    direction: Direction
    results: Sequence[Sequence[Port]]
    """For each cell, the sequence and the final states."""
    direction_index: int | None
    """None unless the kernel is bidirectional."""
    mask: MaskLowering | None
    zero: Port

    def emit_output(self, output: Output) -> Port:
        b, axis = self.b, output.time_axis
        if output.what == "sequence":
            return b.transpose(self._emit_sequence(output), [1, 0, 2] if axis else [])
        if output.what in ("h", "c"):
            return self._select_direction(self.results[output.cell][1 + (output.what == "c")], 0)
        if output.step == -1 and self._ends_in_final_state(output):
            row = self._select_direction(self.results[output.cell][1], 0)
        else:
            row = b.op("Gather", self._emit_sequence(output), output.step, since=11 if output.step < 0 else 0)
        return row if axis is None else b.unsqueeze(row, [axis])

    def _ends_in_final_state(self, output: Output) -> bool:
        starts_at_zero = self.direction.initial[output.cell].h is None
        return self.mask is None or output.fill == "state" or (output.fill == "previous" and starts_at_zero)

    def _select_direction(self, result: Port, axis: int) -> Port:
        if self.direction_index is None:
            return self.b.squeeze(result, [axis])
        return self.b.op("Gather", result, self.direction_index, axis=axis)

    def _emit_sequence(self, output: Output) -> Port:
        b, direction, mask = self.b, self.direction, self.mask
        y = self._select_direction(self.results[output.cell][0], 1)
        if mask:
            fill = (direction.initial[output.cell].h if output.fill == "state" else None) or self.zero
            width = get_hidden_size(direction.cells[output.cell])
            y = mask.scatter_steps(
                y, width, reverse=direction.reverse, repeats_previous=output.fill != "zero", fill=fill
            )
        if not direction.reverse or output.in_input_order:
            return y
        if mask and direction.lengths:
            return b.op("ReverseSequence", y, b.cast(mask.lengths, "int64"), time_axis=0, batch_axis=1)
        return b.slice(y, 0, -1, -(2**63) + 1, -1)
