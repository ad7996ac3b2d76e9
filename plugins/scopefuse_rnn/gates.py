"""Matching a gate: an activation of a sum of products and biases."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from scopefuse import Port
from scopefuse_rnn.cell_verification import match_activation
from scopefuse_rnn.column_slices import ColumnSlice, Mismatch, is_elementwise, is_scalar, match_products
from scopefuse_rnn.description import Block, Gate

_MAX_ACTIVATION_NODES = 10
_MAX_TERMS = 16


class KernelInput(NamedTuple):
    """A resolved slice that is multiplied by a kernel. One tensor may be both x and h, so repeats are counted."""

    columns: ColumnSlice
    repeat: int = 0


@dataclass
class LinearSum:
    """The terms that a slice is the sum of."""

    kernels: dict[KernelInput, Block] = field(default_factory=dict)
    sources: dict[KernelInput, Port] = field(default_factory=dict)
    """The port that the cell reads for each source."""
    biases: list[Block] = field(default_factory=list)
    offset: float = 0.0
    scaled: list[ColumnSlice] = field(default_factory=list)
    """Elementwise products: a peephole, or a term scaled by a reset gate."""

    @classmethod
    def from_columns(cls, columns: ColumnSlice) -> LinearSum:
        total, terms, contractions = cls(), [columns], []
        for term in terms:
            term = term.resolve_source()
            if len(terms) > _MAX_TERMS:
                raise Mismatch
            if term.node.op == "add" and not term.is_vector:
                terms += term.operands()
                total.offset += sum(float(port.facts.fill or 0) for port in term.node.operands if is_scalar(port))
            elif term.node.op in ("matmul", "gemm"):
                contractions.append(term)
                terms += match_products(term, split_concat=False)[1]
            elif term.node.op == "mul" and not term.is_vector:
                total.scaled.append(term)
            else:
                total.biases.append(term.as_block())
        # A single product reads x and h concatenated, unless the other product is under a reset gate.
        split_concat = len(contractions) == 1 and all(map(match_peephole, total.scaled))
        for source, block in (
            pair for term in contractions for pair in match_products(term, split_concat=split_concat)[0]
        ):
            columns = ColumnSlice.from_port(source).resolve_source()
            key = KernelInput(columns, sum(other.columns == columns for other in total.kernels))
            total.kernels[key], total.sources[key] = block, source
        if not total.kernels:
            raise Mismatch
        return total


class ActivatedSum:
    """A slice that is an elementwise function of one `LinearSum`."""

    def __init__(self, columns: ColumnSlice) -> None:
        self.columns = columns
        self._argument = find_activation_input(columns)
        self.sum = LinearSum.from_columns(self._argument)

    @cached_property
    def _function(self) -> tuple[str, float]:
        return match_activation(self._argument, self.columns)

    @property
    def activation(self) -> str:
        return self._function[0]

    def gate(self, name: str, x: KernelInput, recurrent_kernel: Block) -> Gate[Block]:
        offset = self.sum.offset + self._function[1]
        return Gate(name, self.sum.kernels[x], recurrent_kernel, tuple(self.sum.biases), offset=offset)


class GateCache:
    """Matches each slice as a gate once, since a search tries the same slice in many roles."""

    def __init__(self) -> None:
        self._sums: dict[ColumnSlice, ActivatedSum | None] = {}

    def match(self, columns: ColumnSlice) -> ActivatedSum | None:
        if columns not in self._sums:
            try:
                self._sums[columns] = ActivatedSum(columns)
            except Mismatch:
                self._sums[columns] = None
        return self._sums[columns]


def find_activation_input(columns: ColumnSlice) -> ColumnSlice:
    """Return the earliest slice that `columns` is a unary elementwise function of."""
    argument = columns.resolve_source()
    frontier = {argument}
    for _ in range(_MAX_ACTIVATION_NODES):
        latest = max(frontier, key=lambda operand: operand.node.topological_index)
        if len(frontier) > 2 or not is_elementwise(latest.node) or latest.is_vector:
            break
        operands = {operand.resolve_source() for operand in get_full_operands(latest)}
        frontier = frontier - {latest} | operands
        if not operands:
            break
        if len(frontier) == 1:
            (argument,) = frontier
    return argument


def get_full_operands(columns: ColumnSlice) -> list[ColumnSlice]:
    """Return the operands of an elementwise node, or none if one is broadcast along the columns."""
    try:
        return columns.operands()
    except Mismatch:
        return []


def enumerate_operand_pairs(columns: ColumnSlice, op: str) -> Iterator[tuple[ColumnSlice, ColumnSlice]]:
    """Yield both orders of the two operands, if `columns` is the result of the commutative `op`."""
    columns = columns.resolve_source()
    if columns.node.op == op and len(operands := get_full_operands(columns)) == len(columns.node.operands) == 2:
        yield operands[0], operands[1]
        yield operands[1], operands[0]


def match_peephole(term: ColumnSlice) -> tuple[Block, ColumnSlice] | None:
    """Return the weight and the state, if `term` is a vector times a state."""
    for weight, state in enumerate_operand_pairs(term, "mul"):
        is_weight = weight.is_vector or (weight.port.shape[0] == 1 and weight.port.facts.weight)
        if is_weight and not state.is_vector:
            return weight.resolve_source().as_block(), state.resolve_source()
    return None
