"""Numerical verification of a cell, on a copy in which every tensor is a small square matrix."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from scopefuse import (
    Array,
    BoundOp,
    ConcreteShapes,
    Graph,
    Interpreter,
    Node,
    Port,
    Refusal,
    Region,
    TensorInfo,
    ops,
    verify,
)
from scopefuse_rnn.column_slices import ColumnSlice, Mismatch, is_elementwise, is_scalar, match_products
from scopefuse_rnn.description import Block, Cell
from scopefuse_rnn.equations import ACTIVATIONS, SMOOTH, advance

_SQUARE = (5, 5)
_SAMPLES = np.linspace(-7.3, 8.9, 25).reshape(_SQUARE)
# Sufficient to distinguish the activations. `verify_cell` applies the real tolerance.
_MAX_ACTIVATION_ERROR = 0.02
_MAX_NODES = 200
_ADD, _MATMUL = ops.NEUTRAL_OPS["add"](), ops.NEUTRAL_OPS["matmul"]()


class ReducedCellGraph:
    """The nodes that compute `outputs` from `inputs`. Structurally equal instances compare equal, for caching."""

    def __init__(self, inputs: Sequence[ColumnSlice | Block], outputs: Sequence[ColumnSlice]) -> None:
        no_file: Any = None
        self._graph = Graph(no_file)
        self._info = TensorInfo.intern(outputs[0].port.dtype, _SQUARE)
        self._copies = {key: self._graph.add_input("input", self._info) for key in inputs}
        self._nodes: list[Node] = []
        self.scalars: list[float] = []
        results = [self._copy(columns) for columns in outputs]
        self.region = Region(self._nodes, [self._copies[key] for key in inputs], results)

    def __hash__(self) -> int:
        return hash(self.region.fingerprint)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ReducedCellGraph) and self.region.fingerprint == other.region.fingerprint

    def _copy(self, columns: ColumnSlice) -> Port:
        columns = columns.resolve_source()
        if columns not in self._copies:
            self._copies[columns] = self._build(columns)
        return self._copies[columns]

    def _build(self, columns: ColumnSlice) -> Port:
        node = columns.node
        if columns.port.shape[:-1] in ((), (1,)) and columns.as_block() in self._copies:
            return self._copies[columns.as_block()]
        if columns.port.facts.fill is not None:
            return self._add_literal(columns.port)
        if is_elementwise(node) and node.semantics and len(self._copies) < _MAX_NODES:
            operand_columns = iter(columns.operands())
            inputs = [
                port and (self._add_literal(port) if is_scalar(port) else self._copy(next(operand_columns)))
                for port in node.inputs
            ]
            return self._add_node(node.name, node.semantics, inputs, columns.port.dtype)
        for split_concat in (False, True):
            pairs, added = match_products(columns, split_concat=split_concat)
            if all(block in self._copies for _, block in pairs):
                operands = [[self._copy(ColumnSlice.from_port(source)), self._copies[block]] for source, block in pairs]
                terms = [self._add_node(node.name, _MATMUL, pair, columns.port.dtype) for pair in operands]
                return self._add_node(node.name, _ADD, [*terms, *map(self._copy, added)], columns.port.dtype)
        raise Mismatch

    def _add_literal(self, port: Port) -> Port:
        fill = np.asarray(port.facts.fill)
        self.scalars.append(float(fill))
        return self._graph.add_input("scalar", TensorInfo.intern(port.dtype, (), fill, weight=True))

    def _add_node(self, name: str, semantics: BoundOp, inputs: Sequence[Port | None], dtype: str | None) -> Port:
        node = self._graph.add(Node(self._graph.unique_name(name), semantics.op.name, inputs, 1, semantics))
        node.topological_index, node.output.facts = len(self._nodes), TensorInfo.intern(dtype, _SQUARE)
        self._nodes.append(node)
        return node.output


def match_activation(argument: ColumnSlice, result: ColumnSlice) -> tuple[str, float]:
    """Return the activation that maps `argument` to `result`, and the offset that is added first."""
    if argument == result.resolve_source():
        return "linear", 0.0
    if activation := _identify_activation(ReducedCellGraph([argument], [result])):
        return activation
    raise Refusal(f"{result.resolve_source().node.name} is not the output of a known activation", at=result.node)


@lru_cache(maxsize=256)
def _identify_activation(reduced: ReducedCellGraph) -> tuple[str, float] | None:
    try:
        (actual,) = Interpreter(reduced.region).run([_SAMPLES])
    except Refusal:
        return None
    offsets = dict.fromkeys([0.0, *reduced.scalars, *(-scalar for scalar in reduced.scalars)])
    with np.errstate(all="ignore"):
        errors = {
            (name, offset): float(np.nan_to_num(abs(function(_SAMPLES + offset) - actual).max(), nan=np.inf))
            for offset in offsets
            for name, function in ACTIVATIONS.items()
        }
    best = min(errors, key=errors.__getitem__)
    # A wide clip has almost no effect before a tanh, but the clipped value may have other consumers.
    if best[0] in SMOOTH and any(node.semantics and node.semantics.op.branches for node in reduced.region.members):
        return None
    return best if errors[best] < _MAX_ACTIVATION_ERROR else None


def verify_cell(cell: Cell[Block], sources: Sequence[Port], results: Sequence[Port]) -> None:
    """Refuse unless the cell's equations compute `results` from `sources`: x, h and optionally c."""
    indices: dict[Block, int] = {}
    indexed_cell = cell.map(lambda block: indices.setdefault(block, len(sources) + len(indices)))
    inputs: list[ColumnSlice | Block] = [*(ColumnSlice.from_port(port).resolve_source() for port in sources), *indices]
    if reason := _get_verification_error(
        ReducedCellGraph(inputs, [ColumnSlice.from_port(port) for port in results]), indexed_cell, len(sources)
    ):
        raise Refusal(reason, at=results[0].node)


@lru_cache(maxsize=256)
def _get_verification_error(reduced: ReducedCellGraph, cell: Cell[int], sources: int) -> str:
    def reference(_: ConcreteShapes, arrays: Sequence[Any]) -> list[Array]:
        return advance(cell.map(arrays.__getitem__), *arrays[:sources])

    try:
        verify(reduced.region, reference, f"the {cell.kind} equations", shrink=False)
    except Refusal as refusal:
        return refusal.reason
    return ""
