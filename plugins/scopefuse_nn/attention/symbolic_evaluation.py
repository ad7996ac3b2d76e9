"""Evaluating one element of a tensor, at a symbolic index, through the nodes that compute it."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise, product

import numpy as np

from scopefuse import Array, Dim, Node, OnnxBuilder, OpCategory, Port, Refusal, Size, divide_sizes, ops, resolve_dim
from scopefuse_nn.attention.inequalities import Inequalities, implies, may_hold
from scopefuse_nn.attention.symbolic_values import (
    Case,
    Element,
    Index,
    Irreducible,
    Predicate,
    Value,
    apply_elementwise,
    as_size,
    split_on_predicate,
)
from scopefuse_nn.size_analysis import read_small_constant

_MAX_DEPTH = 64
_MAX_CASES = 32
_MAX_DIAGONAL_RUNS = 3


class SymbolicEvaluator:
    """A tensor that it cannot evaluate becomes an `Element`. A dynamic size is taken not to be broadcast."""

    def __init__(self, b: OnnxBuilder, extents: dict[Dim, Size], key: Size) -> None:
        """`extents` has the size of each index variable. `key` is the one that runs over the keys."""
        self._b, self._variables, self._key = b, list(extents), key
        self.domain: Inequalities = frozenset(resolve_dim(size) - index - 1 for index, size in extents.items())
        self._cases: dict[tuple[Port, Index], list[Case]] = {}
        self._depth = 0

    def evaluate(self, port: Port, index: Index) -> list[Case]:
        """Return feasible cases that cover the domain."""
        if (port, index) not in self._cases:
            self._depth += 1
            try:
                cases = self._select_feasible(self._evaluate_node(port, index))
            except Irreducible, Refusal, OverflowError:
                cases = self._evaluate_leaf(port, index)
            self._depth -= 1
            self._cases[port, index] = cases
        return self._cases[port, index]

    def list_evaluated_indices(self, port: Port) -> list[Index]:
        return [index for other, index in self._cases if other is port]

    def is_feasible(self, case: Case) -> bool:
        return case.has_consistent_literals() and (not case.inequalities or may_hold(self.domain | case.inequalities))

    def _select_feasible(self, cases: Iterable[Case]) -> list[Case]:
        feasible = [case._replace(value=case.substitute(case.value)) for case in cases if self.is_feasible(case)]
        if not 0 < len(feasible) <= _MAX_CASES:
            raise Irreducible
        return [Case(feasible[0].value)] if len({case.value for case in feasible}) == 1 else feasible

    def _evaluate_leaf(self, port: Port, index: Index) -> list[Case]:
        if port.dtype == "bool" or port in self._b.graph.assumptions:
            return split_on_predicate(Predicate(port, index, "Equal", 0), 0, 1)
        return [Case(Element(port, index))]

    def _bind(self, operands: Sequence[list[Case]], apply: Callable[[list[Value]], Iterable[Case]]) -> Iterator[Case]:
        """Apply a function to each feasible combination of the operands' cases."""
        for combination in product(*operands):
            context = Case(0)
            for case in combination:
                context = context.restrict(case)
            if self.is_feasible(context):
                values = [context.substitute(case.value) for case in combination]
                yield from (case.restrict(context) for case in apply(values))

    def _evaluate_broadcast(self, port: Port, index: Index) -> list[Case]:
        aligned = zip(index[len(index) - port.rank :], port.shape, strict=True)
        return self.evaluate(port, tuple(0 if size == 1 else each for each, size in aligned))

    def _evaluate_node(self, port: Port, index: Index) -> Iterable[Case]:
        node, facts = port.node, port.facts
        if facts.fill is not None:
            return [Case(facts.fill.item())]
        if facts.value is not None and facts.value.dtype == object and facts.value.size == 1:
            return [Case(resolve_dim(as_size(facts.value.item())))]
        if facts.value is not None and facts.value.dtype != object:
            return _evaluate_constant(facts.value, index)
        if node.is_constant and (array := read_small_constant(self._b, port)) is not None:
            return _evaluate_constant(array, index)
        if self._depth > _MAX_DEPTH or not node.operands:
            raise Irreducible
        if node.kind is OpCategory.ELEMENTWISE or node.op == "cast_like":
            sources = node.operands[:1] if node.op == "cast_like" else node.operands
            operands = [self._evaluate_broadcast(source, index) for source in sources]
            return self._bind(operands, lambda values: self._apply(node, values))
        return self._evaluate_indexing(node, index)

    def _apply(self, node: Node, values: list[Value]) -> list[Case]:
        if node.op == "cast_like":
            # Every numeric type has 0 and 1.
            if values[0] not in (0, 1) and node.operands[0].dtype != node.output.dtype:
                raise Irreducible
            return [Case(values[0])]
        return apply_elementwise(node, values)

    def _evaluate_indexing(self, node: Node, index: Index) -> Iterable[Case]:
        x, arguments = node.operands[0], node.arguments
        if node.kind is OpCategory.RESHAPE:
            return self.evaluate(x, self._reshape_index(index, _resolve_shape(node.output), _resolve_shape(x)))
        match node.op:
            case "expand":
                return self._evaluate_broadcast(x, index)
            case "tile" if all(size in (1, own) for size, own in zip(x.shape, node.output.shape, strict=True)):
                return self._evaluate_broadcast(x, index)
            case "transpose":
                order = ops.permutation(x.rank, arguments.get("perm"))
                return self.evaluate(x, tuple(index[order.index(axis)] for axis in range(x.rank)))
            case "range":
                start, _, step = (self.evaluate(bound, (0,) * bound.rank) for bound in node.operands)
                return self._bind([start, step], lambda pair: [Case(as_size(pair[0]) + as_size(pair[1]) * index[0])])
            case "cumsum" if not arguments["reverse"]:
                (axis,) = ops.as_axes(arguments["axis"], x.rank)
                return [Case(as_size(x.facts.number) * (index[axis] + (not arguments["exclusive"])))]
            case "slice":
                return self.evaluate(x, _offset_index(node, index))
            case "concat":
                return self._evaluate_concat(node, index)
            case "triangle":
                return self._evaluate_triangle(node, index)
            case "gather" | "gather_nd" if not arguments.get("batch_dims"):
                return self._evaluate_gather(node, index)
            case "scatter_nd" if arguments["reduction"] == "none" and self._overwrites_all(node, index):
                return self.evaluate(node.operands[2], index)
        raise Irreducible

    def _reshape_index(self, index: Index, shape: Index, source_shape: Index) -> Index:
        if [size for size in shape if size != 1] == [size for size in source_shape if size != 1]:
            remaining = (each for each, size in zip(index, shape, strict=True) if size != 1)
            return tuple(0 if size == 1 else next(remaining) for size in source_shape)
        offset = sum(each * stride for each, stride in zip(index, _list_strides(shape), strict=True))
        axes = [(axis, stride) for axis, stride in enumerate(_list_strides(source_shape)) if source_shape[axis] != 1]
        result: list[Size] = [0] * len(source_shape)
        for variable in self._variables:
            term = offset - _set_to_zero(offset, variable)
            quotients = ((axis, divide_sizes(term, stride)) for axis, stride in axes)
            axis, quotient = next(((axis, each) for axis, each in quotients if each is not None), (0, None))
            result[axis], offset = result[axis] + as_size(quotient), offset - term
        # A flattened padding mask that is shorter than the keys makes the last sample's index exceed the tensor.
        minor_axes = [axis for axis, _ in axes[1:] if result[axis] != self._key]
        if offset != 0 or not all(implies(self.domain, source_shape[axis] - result[axis] - 1) for axis in minor_axes):
            raise Irreducible
        return tuple(result)

    def _evaluate_concat(self, node: Node, index: Index) -> Iterator[Case]:
        (axis,) = ops.as_axes(node.arguments["axis"], len(index))
        offset = index[axis]
        for part in node.operands:
            size = resolve_dim(part.shape[axis])
            if self.is_feasible(context := Case(0, frozenset([offset, size - offset - 1]))):
                cases = self.evaluate(part, (*index[:axis], offset, *index[axis + 1 :]))
                yield from (case.restrict(context) for case in cases)
            offset -= size

    def _evaluate_triangle(self, node: Node, index: Index) -> Iterator[Case]:
        (diagonal,) = np.ravel(np.array(node.arguments.get("diagonal", 0), object))
        excess = index[-1] - index[-2] - resolve_dim(as_size(diagonal))
        is_kept = excess if node.arguments["upper"] else -excess
        yield from (case.restrict(Case(0, frozenset([is_kept]))) for case in self.evaluate(node.operands[0], index))
        yield Case(0, frozenset([-is_kept - 1]))

    def _evaluate_gather(self, node: Node, index: Index) -> Iterator[Case]:
        x, indices = node.operands
        if node.op == "gather":
            (start,) = ops.as_axes(node.arguments.get("axis", 0), x.rank)
            stop = start + indices.rank
            coordinates = [self.evaluate(indices, index[start:stop])]
        else:
            start, stop = 0, indices.rank - 1
            coordinates = [self.evaluate(indices, (*index[:stop], each)) for each in range(_get_last_size(indices))]

        def look_up(values: list[Value]) -> list[Case]:
            if not all(implies(self.domain, as_size(value)) for value in values):
                raise Irreducible
            return self.evaluate(x, (*index[:start], *map(as_size, values), *index[stop:]))

        return self._bind(coordinates, look_up)

    def _overwrites_all(self, node: Node, index: Index) -> bool:
        """Return whether a ScatterND writes each update to its own index, as `x[...] = updates` does."""
        x, indices, updates = node.operands
        if _resolve_shape(x) != _resolve_shape(updates) or _get_last_size(indices) != x.rank:
            return False
        return all(self.evaluate(indices, (*index, axis)) == [Case(each)] for axis, each in enumerate(index))


def _resolve_shape(port: Port) -> Index:
    return tuple(map(resolve_dim, port.shape))


def _get_last_size(port: Port) -> int:
    if not isinstance(size := port.shape[-1], int):
        raise Irreducible
    return size


def _list_strides(shape: Index) -> list[Size]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _set_to_zero(size: Size, variable: Dim) -> Size:
    if isinstance(size, int):
        return size
    return size.substitute(lambda symbol: 0 if symbol in variable.symbols else Dim({(symbol,): 1}))


def _offset_index(node: Node, index: Index) -> Index:
    """Return the index into the operand of a Slice."""
    arguments, shape, result = node.arguments, _resolve_shape(node.operands[0]), list(index)
    starts = arguments["starts"]
    if not isinstance(starts, list) or arguments.get("steps", [1] * len(starts)) != [1] * len(starts):
        raise Irreducible
    for axis, bound in zip(ops.as_axes(arguments.get("axes", range(len(starts))), len(shape)), starts, strict=True):
        start = resolve_dim(as_size(bound))
        if not implies([], start):
            start += shape[axis]
            # The start counts from the end. A sliced axis is not empty, so its size is at least 1.
            if not implies([shape[axis] - 1], start) or not implies([], shape[axis] - start):
                raise Irreducible
        result[axis] += start
    return tuple(result)


def _evaluate_constant(array: Array, index: Index) -> list[Case]:
    """Recognize a constant that is uniform, an arithmetic progression or a band matrix. Every element is compared."""
    if not array.size or not all(
        0 <= each < n for each, n in zip(index, array.shape, strict=True) if isinstance(each, int)
    ):
        raise Irreducible
    array = np.asarray(array[tuple(each if isinstance(each, int) else slice(None) for each in index)])
    varying = [each for each in index if not isinstance(each, int)]
    for axis in reversed(range(array.ndim)):
        if (array == (first := array.take([0], axis))).all():
            array = first.squeeze(axis)
            del varying[axis]
    if array.ndim == 0:
        return [Case(array.item())]
    if array.ndim == 1 and array.dtype.kind in "if" and (np.diff(array) == array[1] - array[0]).all():
        return [Case(as_size(array[0].item()) + as_size((array[1] - array[0]).item()) * varying[0])]
    if array.ndim != 2 or not np.array_equal(array[1:, 1:], array[:-1, :-1]):
        raise Irreducible
    diagonals = np.concatenate([array[:0:-1, 0], array[0]])
    bounds = [0, *(np.flatnonzero(diagonals[1:] != diagonals[:-1]) + 1).tolist(), len(diagonals)]
    if len(bounds) > _MAX_DIAGONAL_RUNS + 1:
        raise Irreducible
    diagonal = varying[1] - varying[0] + len(array) - 1
    cases = []
    for start, stop in pairwise(bounds):
        inequalities = [diagonal - start] * (start > 0) + [stop - diagonal - 1] * (stop < len(diagonals))
        cases.append(Case(diagonals[start].item(), frozenset(inequalities)))
    return cases
