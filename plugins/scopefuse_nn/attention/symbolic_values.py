"""Piecewise symbolic scalars, and the elementwise ops on them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal, NamedTuple

import numpy as np

from scopefuse import Dim, Node, Port, Size
from scopefuse_nn.attention.inequalities import Inequalities, negate

type Index = tuple[Size, ...]
type Number = int | float
type Value = Number | Dim | Element
type Comparison = Literal["Equal", "Greater", "Less"]

# The types that hold every index exactly, and keep distinct small integers distinct.
_INDEX_DTYPES = ("int32", "int64", "float32", "float64")
# Each comparison as a strict one, and whether that is negated.
_COMPARISONS: dict[str, tuple[Comparison, bool]] = {
    "equal": ("Equal", False),
    "not_equal": ("Equal", True),
    "greater": ("Greater", False),
    "less_equal": ("Greater", True),
    "less": ("Less", False),
    "greater_equal": ("Less", True),
}


class Irreducible(Exception):
    """A tensor has no symbolic form."""


@dataclass(frozen=True)
class Element:
    """`sign * source[index] + offset`, where the contents of `source` are known only at run time."""

    source: Port
    index: Index
    sign: int = 1
    offset: Number = 0


class Predicate(NamedTuple):
    """`comparison(source[index], threshold)`."""

    source: Port
    indices: Index
    comparison: Comparison
    threshold: Number


type Literals = frozenset[tuple[Predicate, bool]]


class Case(NamedTuple):
    """The value of a piecewise scalar where the inequalities hold and each predicate has its truth value."""

    value: Value
    inequalities: Inequalities = frozenset()
    literals: Literals = frozenset()

    def restrict(self, other: Case) -> Case:
        return Case(self.value, self.inequalities | other.inequalities, self.literals | other.literals)

    def has_consistent_literals(self) -> bool:
        for (predicate, is_true), (other, is_other_true) in product(self.literals, repeat=2):
            if is_true and not is_other_true and predicate[:3] == other[:3]:
                is_implied = predicate.comparison == "Greater" and predicate.threshold > other.threshold
                if is_implied or predicate == other:
                    return False
        return True

    def substitute(self, value: Value) -> Value:
        """Return `value` as a number if this case fixes its element."""
        if isinstance(value, Element):
            for predicate, is_true in self.literals:
                if is_true and predicate[:3] == (value.source, value.index, "Equal"):
                    return value.sign * predicate.threshold + value.offset
        return value


def split_on_inequality(inequality: Size, if_true: Value, if_false: Value) -> list[Case]:
    return [Case(if_true, frozenset([inequality])), Case(if_false, frozenset([negate(inequality)]))]


def split_on_predicate(predicate: Predicate, if_true: Value, if_false: Value) -> list[Case]:
    return [
        Case(value, literals=frozenset([(predicate, is_true)]))
        for value, is_true in ((if_true, True), (if_false, False))
    ]


def apply_elementwise(node: Node, operands: Sequence[Value]) -> list[Case]:
    """Return the cases of an elementwise op's result. Some of them may be infeasible."""
    if all(isinstance(operand, int | float) for operand in operands):
        return [Case(_evaluate_numbers(node, operands))]
    x, dtype = operands[0], node.output.dtype
    match node.op, operands:
        case "identity", _:
            return [Case(x)]
        case "where", [int(condition), if_true, if_false]:
            return [Case(if_true if condition else if_false)]
        case "cast", _ if dtype == "bool":
            return list(_compare("not_equal", x, 0))
        case "cast", _ if _is_cast_exact(x, dtype):
            return [Case(x)]
        case op, [lhs, rhs] if op in _COMPARISONS:
            return list(_compare(op, lhs, rhs))
        case "neg", _:
            return [Case(_multiply(x, -1))]
        case "add" | "sub", [lhs, rhs] if not str(dtype).startswith("uint"):
            return [Case(_add(lhs, rhs if node.op == "add" else _multiply(rhs, -1)))]
        case "mul", [lhs, rhs]:
            return [Case(_multiply(lhs, rhs))]
        case "abs", [Dim() as index]:
            return split_on_inequality(index, index, -index)
        case "maximum" | "minimum", [Element() as element, int(bound)] | [int(bound), Element() as element]:
            cases = _compare("less" if node.op == "minimum" else "greater", element, bound)
            return [case._replace(value=element if case.value else bound) for case in cases]
        case "maximum" | "minimum", [lhs, rhs]:
            larger, smaller = (lhs, rhs) if node.op == "maximum" else (rhs, lhs)
            return split_on_inequality(as_size(lhs) - as_size(rhs), larger, smaller)
    raise Irreducible


def as_size(value: object) -> Size:
    if isinstance(value, Dim):
        return value
    if isinstance(value, int | float) and math.isfinite(value) and value == int(value):
        return int(value)
    raise Irreducible


def _evaluate_numbers(node: Node, operands: Sequence[Value]) -> Number:
    evaluate = node.semantics.op.evaluate if node.semantics else None
    dtypes = [port.dtype for port in (*node.operands, node.output)]
    if evaluate is None or None in dtypes or not all(node.inputs):
        raise Irreducible
    *operand_dtypes, dtype = ("float32" if each == "bfloat16" else each for each in dtypes)
    with np.errstate(all="ignore"):
        arrays = (np.asarray(x).astype(each) for x, each in zip(operands, operand_dtypes, strict=True))
        result: Number = np.asarray(evaluate(*arrays, **node.arguments)).astype(dtype).item()
    return result


def _is_cast_exact(x: Value, dtype: str | None) -> bool:
    """An integer that rounds in a float type still compares with small thresholds as before."""
    if not isinstance(x, Element):
        return dtype in _INDEX_DTYPES
    source_dtype = str(x.source.dtype)
    if "int" in source_dtype:
        return dtype in (source_dtype, "int64") or "float" in str(dtype)
    return dtype in (source_dtype, "float64") or (dtype == "float32" and source_dtype != "float64")


def _add(lhs: Value, rhs: Value) -> Value:
    for element, number in ((lhs, rhs), (rhs, lhs)):
        if isinstance(element, Element) and isinstance(number, int | float) and math.isfinite(number):
            return replace(element, offset=element.offset + number)
    return as_size(lhs) + as_size(rhs)


def _multiply(lhs: Value, rhs: Value) -> Value:
    for x, factor in ((lhs, rhs), (rhs, lhs)):
        if isinstance(x, Element) and factor in (1, -1):
            sign = 1 if factor == 1 else -1
            return replace(x, sign=x.sign * sign, offset=x.offset * sign)
        if isinstance(x, float) and factor == -1:
            return -x
    return as_size(lhs) * as_size(rhs)


def _compare(op: str, lhs: Value, rhs: Value) -> Iterator[Case]:
    comparison, is_negated = _COMPARISONS[op]
    difference = _add(lhs, _multiply(rhs, -1))
    if isinstance(difference, Element):
        if is_negated and comparison != "Equal" and "float" in str(difference.source.dtype):
            raise Irreducible  # NaN is neither less than a number nor at least that number.
        if difference.sign < 0 and comparison != "Equal":
            comparison = "Less" if comparison == "Greater" else "Greater"
        threshold = -difference.offset * difference.sign
        if comparison == "Less" and "int" in str(difference.source.dtype):
            comparison, threshold, is_negated = "Greater", math.ceil(threshold) - 1, not is_negated
        predicate = Predicate(difference.source, difference.index, comparison, threshold)
        yield from split_on_predicate(predicate, not is_negated, is_negated)
        return
    size = as_size(difference)
    if comparison == "Equal":
        yield Case(not is_negated, frozenset([size, -size]))
        yield from (Case(is_negated, frozenset([side - 1])) for side in (size, -size))
    else:
        yield from split_on_inequality((size if comparison == "Greater" else -size) - 1, not is_negated, is_negated)
