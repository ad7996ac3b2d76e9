"""Interval analysis: bounds on the values of masks and divisors."""

import math
import re
from functools import reduce
from typing import NamedTuple

import numpy as np

from scopefuse import Array, CacheTable, OnnxBuilder, OpCategory, Port
from scopefuse_nn.attention.definition import LOWEST
from scopefuse_nn.size_analysis import analyze_upstream, read_small_constant

DATA_MOVEMENT = (OpCategory.RESHAPE, OpCategory.TRANSPOSE, OpCategory.REPEAT, OpCategory.INDEX)
_MAX_SCORE = 100.0
"""The bound that stands for a product of activations, which is a score and not a mask."""
_OVERFLOW = 1e300
"""A bound that exceeds its tensor's dtype. Unlike infinity, it is reached only by rounding."""

# The ops that have a transfer function, and the operands that it takes.
_SOURCE_OPERANDS = {
    **dict.fromkeys(("identity", "cast", "cast_like", "mean", "max", "min", "triangle", "neg", "sqrt"), slice(1)),
    **dict.fromkeys(("concat", "stack", "add", "sub", "mul", "div", "maximum"), slice(None)),
    **dict.fromkeys(("scatter_nd", "scatter_elements"), slice(0, None, 2)),
    "where": slice(1, None),
    "pad": slice(0),
}


class Interval(NamedTuple):
    """Bounds on a tensor's values. It can contain NaN only if `high` is infinite."""

    low: float = -math.inf
    high: float = math.inf

    @staticmethod
    def from_values(*values: float) -> Interval:
        return Interval() if not values or any(map(math.isnan, values)) else Interval(min(values), max(values))

    def add(self, other: Interval) -> Interval:
        return Interval.from_values(self.low + other.low, self.high + other.high)

    def multiply(self, other: Interval) -> Interval:
        return Interval.from_values(*(lhs * rhs for lhs in self for rhs in other))

    def clip(self, array: Array) -> Array:
        """Return a test input within these bounds. A bound beyond float32 stands for an infinity."""
        low, high = (bound if abs(bound) <= -LOWEST else math.copysign(math.inf, bound) for bound in self)
        return np.asarray(np.clip(array if high == math.inf else np.where(np.isnan(array), 0, array), low, high))

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)


_INTERVALS = CacheTable[Port, Interval]()


def infer_interval(b: OnnxBuilder, port: Port) -> Interval:
    def transfer(port: Port, sources: list[Interval]) -> Interval:
        return _fit_to_dtype(_apply_op(port, sources) if sources else _infer_leaf(b, port), port.dtype)

    return analyze_upstream(port, b.cache[_INTERVALS], _get_sources, transfer)


def _get_sources(port: Port) -> list[Port]:
    node = port.node
    if port.dtype == "bool" or port.facts.number is not None or node.arguments.get("reduction", "none") != "none":
        return []
    return node.operands[_SOURCE_OPERANDS.get(node.op, slice(node.kind in DATA_MOVEMENT))]


def _apply_op(port: Port, sources: list[Interval]) -> Interval:
    x, negation = sources[0], Interval(-1, -1)
    match port.node.op:
        case "add":
            return reduce(Interval.add, sources)
        case "sub":
            return x.add(sources[1].multiply(negation))
        case "neg":
            return x.multiply(negation)
        case "mul":
            return Interval(0) if len(set(port.node.operands)) == 1 else x.multiply(sources[1])
        case "div":
            return x.multiply(Interval(1 / sources[1].high, 1 / sources[1].low)) if sources[1].low > 0 else Interval()
        case "maximum":
            return Interval(max(source.low for source in sources), max(source.high for source in sources))
        case "sqrt":
            return Interval(math.sqrt(x.low), math.sqrt(x.high)) if x.low >= 0 else Interval()
        case "triangle":
            return Interval.from_values(*x, 0)
    return Interval.from_values(*(bound for source in sources for bound in source))


def _infer_leaf(b: OnnxBuilder, port: Port) -> Interval:
    node = port.node
    if (number := port.facts.number) is not None:
        return Interval.from_values(number)
    if port.dtype == "bool":
        return Interval(0, 1)
    if (array := read_small_constant(b, port)) is not None:
        return Interval.from_values(float(array.min()), float(array.max()))
    if node.kind is OpCategory.CONTRACT:
        return Interval(-_MAX_SCORE, _MAX_SCORE)
    if node.op in ("abs", "square", "norm", "sum_square") or (node.op == "pow" and node.operands[1].facts.number == 2):
        return Interval(0)
    if node.op == "clip":
        lower = node.inputs[1] if len(node.inputs) > 1 else None
        low = lower.facts.number if lower else node.arguments.get("low")
        return Interval() if low is None else Interval(low)
    return Interval(0, 1) if node.op in ("sigmoid", "softmax") else Interval()


def _fit_to_dtype(interval: Interval, dtype: str | None) -> Interval:
    if dtype and re.fullmatch(r"u?int(8|16|32|64)", dtype):
        limits = np.iinfo(dtype)
        if limits.min <= interval.low and interval.high <= limits.max:
            return Interval(math.floor(interval.low), math.ceil(interval.high))
        return Interval(limits.min, limits.max)
    limit = float(np.finfo("float16" if dtype == "float16" else "float32").max)
    return Interval(*(math.copysign(_OVERFLOW, x) if limit < abs(x) < math.inf else x for x in interval))
