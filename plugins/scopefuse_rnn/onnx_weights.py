"""A cell's weights in the layout of ONNX's recurrent ops, with the biases inside the matrices.

onnxruntime's LSTM and GRU turn NaN into a number when they add their input B, so a guarded kernel has none. The biases
are the last column of W instead, and multiply a column of ones that is appended to x. The bias that a GRU's reset gate
scales is the last column of R, and multiplies an additional hidden unit that is always 1: the bias unit.
"""

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np
from numpy.typing import ArrayLike

from scopefuse import Array, OnnxBuilder, Port, breadth_first
from scopefuse_rnn.description import Block, Cell, Gate, Values, Weight
from scopefuse_rnn.onnx_reference import GATE_ORDER

_SATURATING_BIAS = 40.0
_NEGLIGIBLE_WEIGHTS = {"float16": 2.0**-14, "float32": 2.0**-60}

type PackedGate = tuple[Port, Port, Port | None]
"""A gate's rows of W and R, and its part of P."""


def get_hidden_size(cell: Cell[Weight]) -> int:
    return cell.gates[0].kernel.shape[1]


def needs_bias_unit(cell: Cell[Weight]) -> bool:
    return cell.reset_after and bool(cell.gates[-1].recurrent_biases)


def _list_weight_inputs(cells: Sequence[Cell[Weight]]) -> list[Port]:
    weights: list[Weight] = []
    for cell in cells:
        cell.map(weights.append)
    return list(dict.fromkeys(weight.input for weight in weights if isinstance(weight, Block)))


def find_runtime_weight(b: OnnxBuilder, cells: Sequence[Cell[Weight]]) -> Port | None:
    """Return a weight that the runtime cannot rearrange once, by constant folding."""

    def list_sources(port: Port) -> list[Port]:
        node = port.node
        return [node.native] if node in node.graph.captures else list(filter(None, node.inputs))

    for port in _list_weight_inputs(cells):
        sources = breadth_first([port], list_sources, enter=lambda p: not (b.is_foldable(p) or p.facts.known))
        if any(source.node in source.node.graph.inputs for source in sources):
            return port
    return None


class WeightPacker:
    """Constant weights are rearranged when the model is written. Other weights get nodes that do the same."""

    def __init__(self, builder: OnnxBuilder, dtype: str) -> None:
        self._b = builder
        self._dtype = dtype

    def pack(self, cells: Sequence[Cell[Weight]]) -> list[Port | None]:
        """Return W, R and P for one cell per direction."""
        has_peepholes = any(gate.peephole for cell in cells for gate in cell.gates)
        gates = [gate for cell in cells for gate in self._pack_gates(cell)]
        kernels, recurrent_kernels, peepholes = zip(*gates, strict=True)
        height = len(gates) // len(cells) * (get_hidden_size(cells[0]) + needs_bias_unit(cells[0]))
        matrices = [self._concatenate(parts, 0) for parts in (kernels, recurrent_kernels)]
        packed = [self._reshape(matrix, [len(cells), height, -1]) for matrix in matrices]
        diagonals = list(filter(None, peepholes))
        return [*packed, self._reshape(self._concatenate(diagonals, 0), [len(cells), -1]) if has_peepholes else None]

    def is_foldable(self, cells: Sequence[Cell[Weight]]) -> bool:
        return all(map(self._b.is_foldable, _list_weight_inputs(cells)))

    def pack_with_biases(self, cells: Sequence[Cell[Weight]]) -> list[Port]:
        """Return W, R and B for one cell per direction, which is the kernels' own form."""
        rows: list[list[Port]] = [[], [], []]
        for cell in cells:
            gates = {gate.name: gate for gate in cell.gates}
            parts = [self._load_gate(cell, gates[name]) for name in GATE_ORDER[cell.kind]]
            kernels, recurrent_kernels, biases, recurrent_biases = zip(*parts, strict=True)
            for row, new in zip(rows, (kernels, recurrent_kernels, biases + recurrent_biases), strict=True):
                row += new
        height = len(cells[0].gates) * get_hidden_size(cells[0])
        shapes = ([len(cells), height, -1], [len(cells), height, -1], [len(cells), -1])
        return [self._reshape(self._concatenate(row, 0), shape) for row, shape in zip(rows, shapes, strict=True)]

    def unpack(self, cells: Sequence[Cell[Weight]], *packed: Port) -> list[Cell[Weight]]:
        """Return `cells` in terms of the results of `pack_with_biases`, which nodes then rearrange at load time."""
        b, size, order = self._b, get_hidden_size(cells[0]), GATE_ORDER[cells[0].kind]
        kernels, recurrent_kernels = (b.op("Flatten", port, axis=2) for port in packed[:2])
        biases = b.op("Flatten", packed[2], axis=2)

        def cut_rows(matrix: Port, index: int) -> Block:
            width = matrix.get_static_size(1)
            shape = (size,) if matrix is biases else (width, size)
            return Block(matrix, (index * size, 0), ((index + 1) * size, width), shape, transposed=True)

        def unpack_gate(cell: Cell[Weight], direction: int, name: str) -> Gate[Weight]:
            index, offset = direction * len(order) + order.index(name), direction * len(order)
            scaled = [cut_rows(biases, offset + index + len(order))] * (name == "candidate" and needs_bias_unit(cell))
            matrices = cut_rows(kernels, index), cut_rows(recurrent_kernels, index)
            return Gate(name, *matrices, (cut_rows(biases, offset + index),), tuple(scaled))

        return [
            replace(cell, gates=tuple(unpack_gate(cell, index, gate.name) for gate in cell.gates), update_keeps=True)
            for index, cell in enumerate(cells)
        ]

    def emit_matrix(self, weight: Weight) -> Port:
        """Return a matrix as [inputs, outputs]."""
        return self._transpose(self._load(weight))

    def emit_diagonal(self, weight: Weight, *, negate: bool = False) -> Port:
        b, flat, step = self._b, self._reshape(self._load(weight), [-1]), weight.shape[0] + 1
        is_foldable = b.is_foldable(flat)
        diagonal = (
            b.fold(operator.getitem, flat, slice(0, None, step)) if is_foldable else b.slice(flat, 0, 0, step=step)
        )
        return self._apply(np.negative, "Neg", diagonal) if negate else diagonal

    def _pack_gates(self, cell: Cell[Weight]) -> list[PackedGate]:
        gates = {gate.name: gate for gate in cell.gates}
        packed = [self._pack_gate(cell, gates[name]) for name in GATE_ORDER[cell.kind]]
        return self._append_bias_unit(cell, *packed) if needs_bias_unit(cell) else packed

    def _append_bias_unit(self, cell: Cell[Weight], *gates: PackedGate) -> list[PackedGate]:
        """Its update gate and its candidate are saturated at 1. Zero weights would turn an infinite input into NaN.

        It has the signs of the first unit's update and reset weights instead, so it is NaN only if that unit is.
        Its candidate has the opposite signs of its update gate, so an infinity leaves one of the two at 1.
        """
        (update, reset, _), weight = gates, _NEGLIGIBLE_WEIGHTS[self._dtype]
        saturation = self._constant([*[0] * cell.gates[0].kernel.shape[0], _SATURATING_BIAS])

        def copy_first_row(matrix: Port, factor: float | None) -> Port:
            b = self._b
            row = b.fold(operator.getitem, matrix, slice(1)) if b.is_foldable(matrix) else b.slice(matrix, 0, 0, 1)
            if factor is None:
                return row
            return self._apply(np.multiply, "Mul", self._apply(np.sign, "Sign", row), self._constant(factor))

        extended: list[PackedGate] = []
        for gate, source, factor in zip(gates, (update, reset, update), (weight, None, -weight), strict=True):
            row, recurrent_row = (copy_first_row(matrix, factor) for matrix in source[:2])
            row = self._apply(np.add, "Add", row, saturation) if factor else row
            extended.append(
                (self._concatenate([gate[0], row], 0), self._concatenate([gate[1], recurrent_row], 0), None)
            )
        return extended

    def _pack_gate(self, cell: Cell[Weight], gate: Gate[Weight]) -> PackedGate:
        kernel, recurrent_kernel, bias, recurrent_bias = self._load_gate(cell, gate)
        if needs_bias_unit(cell):
            recurrent_kernel = self._concatenate([recurrent_kernel, recurrent_bias], 1)
        peephole = self._load(gate.peephole) if gate.peephole else self._constant([[0]] * get_hidden_size(cell))
        return self._concatenate([kernel, bias], 1), recurrent_kernel, None if gate.name == "candidate" else peephole

    def _load_gate(self, cell: Cell[Weight], gate: Gate[Weight]) -> list[Port]:
        """Return the two matrices, the sum of the biases, and the sum of those that a reset gate scales."""
        hidden_size, loaded = get_hidden_size(cell), gate.map(self._load)
        is_scaled = cell.reset_after and gate.name == "candidate"
        scaled, unscaled = (loaded.recurrent_biases, ()) if is_scaled else ((), loaded.recurrent_biases)
        bias = self._sum_biases([*loaded.biases, *unscaled], np.full(hidden_size, gate.offset))
        parts = [loaded.kernel, loaded.recurrent_kernel, bias, self._sum_biases(scaled, np.zeros(hidden_size))]
        if gate.name == "update" and not cell.update_keeps:
            # ONNX's update gate multiplies the old state, and 1 - f(x) is f(-x).
            return [self._apply(np.negative, "Neg", part) for part in parts]
        return parts

    def _sum_biases(self, biases: Sequence[Port], offset: Array) -> Port:
        return reduce(partial(self._apply, np.add, "Add"), biases, self._constant(offset[:, None]))

    def _load(self, weight: Weight) -> Port:
        """Return a matrix as [outputs, inputs], or a vector as a column."""
        b, shape = self._b, [*weight.shape[::-1], 1][:2]
        if isinstance(weight, Values):
            return self._constant(weight.array.T.reshape(shape))
        if b.is_foldable(weight.input):
            box = b.fold(operator.getitem, weight.input, tuple(map(slice, weight.start, weight.stop, strict=True)))
        else:
            box = b.op("Slice", weight.input, list(weight.start), list(weight.stop), since=10)
        box = self._reshape(box, shape if weight.transposed else shape[::-1])
        if not weight.transposed:
            box = self._transpose(box)
        if box.dtype in (None, self._dtype):
            return box
        return b.fold(np.astype, box, self._dtype) if b.is_foldable(box) else b.cast(box, self._dtype)

    def _constant(self, values: ArrayLike) -> Port:
        return self._b.constant(values, self._dtype)

    def _apply(self, function: np.ufunc, op: str, *operands: Port) -> Port:
        b = self._b
        return b.fold(function, *operands) if all(map(b.is_foldable, operands)) else b.op(op, *operands)

    def _concatenate(self, parts: Sequence[Port], axis: int) -> Port:
        if all(map(self._b.is_foldable, parts)):
            return self._b.fold(np.concatenate, list(parts), axis=axis)
        return self._b.op("Concat", *parts, axis=axis)

    def _transpose(self, matrix: Port) -> Port:
        return self._b.fold(np.transpose, matrix) if self._b.is_foldable(matrix) else self._b.transpose(matrix, [1, 0])

    def _reshape(self, x: Port, shape: list[int]) -> Port:
        if x.facts.shape == tuple(shape):
            return x
        return self._b.fold(np.reshape, x, shape) if self._b.is_foldable(x) else self._b.op("Reshape", x, shape)
