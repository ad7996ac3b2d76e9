"""Dynamic dimensions, as polynomials over symbols.

A shape states only what is proven. Dimensions that are broadcast or reshaped together are also unified, that is,
*expected* to be equal. `resolve_dim` applies the unifications, so that test inputs get compatible shapes.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from enum import Enum, auto
from functools import lru_cache
from itertools import count
from typing import Any, cast

from scopefuse.limits import MAX_DIM_DEGREE, MAX_DIM_TERMS, MAX_SIZE


class Unknown:
    """An unknown integer of either sign. It absorbs arithmetic and has no truth value."""

    def _absorb(self, other: object = None) -> Unknown:
        return self

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __floordiv__ = __rfloordiv__ = __neg__ = _absorb

    def __bool__(self) -> bool:
        raise TypeError("the value is not known")

    def __repr__(self) -> str:
        return "?"


UNKNOWN = Unknown()
_serial = count()


class SymbolRole(Enum):
    """What shape inference created a symbol for. A symbol's name is only for display."""

    LOOP_VARYING = auto()
    """A dimension of a loop variable that changes between iterations."""
    LIST_ELEMENT = auto()
    """A dimension of a list's elements that the first write determines."""


class Symbol:
    __slots__ = ("broadcast_of", "expected", "name", "role", "serial", "truncation_of")

    def __init__(self, name: str, role: SymbolRole | None = None) -> None:
        self.serial = next(_serial)
        self.name = name
        self.role = role
        self.expected: Size | None = None
        self.broadcast_of: frozenset[Size] = frozenset()
        self.truncation_of: Size | None = None

    def __lt__(self, other: Symbol) -> bool:
        return self.serial < other.serial


type Monomial = tuple[Symbol, ...]


class Dim:
    """A dimension known only at run time. Arithmetic that cancels every symbol returns an int."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    @staticmethod
    def fresh(name: str = "?", role: SymbolRole | None = None) -> Dim:
        return Dim({(Symbol(name, role),): 1})

    @property
    def symbols(self) -> list[Symbol]:
        return sorted({symbol for monomial in self.terms for symbol in monomial})

    def substitute(self, size_of: Callable[[Symbol], Size]) -> Size:
        match list(self.terms.items()):
            case [((symbol,), 1)]:
                return size_of(symbol)
        return sum(product(map(size_of, monomial)) * factor for monomial, factor in self.terms.items())

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Dim) and self.terms == other.terms)

    def __add__(self, other: Size) -> Size:
        if isinstance(other, Unknown):
            return NotImplemented
        return _sum_terms([*self.terms.items(), *_get_terms(other).items()])

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, Unknown):
            return NotImplemented
        other_terms = _get_terms(other).items()
        return _sum_terms((tuple(sorted(a + b)), m * n) for a, m in self.terms.items() for b, n in other_terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Any:
        return UNKNOWN if isinstance(other, Unknown) else _floor_divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size | Unknown:
        return _floor_divide(other, self)

    def __bool__(self) -> bool:
        raise TypeError("a dynamic dimension has no truth value")

    def __repr__(self) -> str:
        return "+".join(
            "*".join([str(factor)] * (factor != 1 or not monomial) + [symbol.name for symbol in monomial])
            for monomial, factor in self.terms.items()
        )


type Size = int | Dim
type Shape = tuple[Size, ...]


def _get_terms(size: Size) -> dict[Monomial, int]:
    if isinstance(size, Dim):
        return size.terms
    if size != int(size):
        raise TypeError(f"a dimension must be an integer, not {size}")
    return {(): int(size)}


def _sum_terms(terms: Iterable[tuple[Monomial, int]]) -> Size:
    total: dict[Monomial, int] = {}
    for monomial, factor in terms:
        total[monomial] = total.get(monomial, 0) + factor
    total = {monomial: factor for monomial, factor in total.items() if factor}
    if len(total) > MAX_DIM_TERMS or any(len(m) > MAX_DIM_DEGREE or abs(f) > MAX_SIZE for m, f in total.items()):
        raise OverflowError("the dimension exceeds MAX_DIM_TERMS, MAX_DIM_DEGREE or MAX_SIZE")
    return Dim(total) if any(total) else total.get((), 0)


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(cast("Iterable[int]", sizes))  # The stubs of `prod` accept only numbers.


def has_role(size: Size, role: SymbolRole) -> bool:
    """Whether `size` is a single symbol that was created for `role`."""
    return isinstance(size, Dim) and any(s.role is role and size.terms == {(s,): 1} for s in size.symbols)


def is_nonnegative(size: Size) -> bool:
    return min(_get_terms(size).values()) >= 0


def divide(dividend: Size, divisor: Size) -> Size | None:
    """Return the exact quotient of two polynomials, or None if there is a remainder."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor if divisor and not dividend % divisor else None
    if dividend == divisor or divisor == 1:
        return dividend if divisor == 1 else 1
    quotient: Size = 0
    divisor_monomial, divisor_factor = _get_leading_term(divisor)
    while dividend != 0:
        monomial, factor = _get_leading_term(dividend)
        if not divisor_factor or factor % divisor_factor or Counter(divisor_monomial) - Counter(monomial):
            return None
        symbols = Counter(monomial) - Counter(divisor_monomial)
        step = _sum_terms([(tuple(symbols.elements()), factor // divisor_factor)])
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient


def _get_leading_term(size: Size) -> tuple[Monomial, int]:
    return max(_get_terms(size).items(), key=lambda term: (len(term[0]), term[0][::-1]))


@lru_cache(maxsize=4096)
def _floor_divide(dividend: Size, divisor: Size) -> Size | Unknown:
    if (exact := divide(dividend, divisor)) is not None:
        return exact
    return Dim.fresh() if is_nonnegative(dividend) and is_nonnegative(divisor) else UNKNOWN


def resolve_dim(size: Size) -> Size:
    """Return `size` with each unified symbol replaced by its expected value."""
    while isinstance(size, Dim) and any(s.expected is not None for monomial in size.terms for s in monomial):
        size = size.substitute(lambda s: Dim({(s,): 1}) if s.expected is None else s.expected)
    return size


@lru_cache(maxsize=4096)
def create_clamped_dim(size: Size, limit: int) -> Dim:
    """Return a new symbol for min(size, limit), expected to equal `size`."""
    clamped = Dim.fresh(repr(size))
    clamped.symbols[0].expected = size
    return clamped


@lru_cache(maxsize=4096)
def create_truncated_dim(size: Dim, limit: int) -> Dim:
    """Return a new symbol for min(size, limit), with a positive `limit`. It broadcasts with `size` to `size`."""
    truncated = Dim.fresh(f"min({size}, {limit})")
    truncated.symbols[0].truncation_of = size
    return truncated


def _is_truncation(size: Dim, full_size: Dim) -> bool:
    symbol = size.symbols[0]
    return symbol.truncation_of == full_size and size.terms == {(symbol,): 1}


def are_shapes_unified(a: Shape, b: Shape) -> bool:
    return a == b or (
        len(a) == len(b) and all(x == y or resolve_dim(x) == resolve_dim(y) for x, y in zip(a, b, strict=True))
    )


def unify_dims(a: Size, b: Size) -> None:
    """Record that `a` is expected to equal `b`, by solving for the newest symbol that allows it."""
    difference = 0 if a == b else resolve_dim(a) - resolve_dim(b)
    if not isinstance(difference, Dim):
        return
    for symbol in reversed(difference.symbols):
        symbol_terms = {monomial: factor for monomial, factor in difference.terms.items() if symbol in monomial}
        slope = divide(Dim(symbol_terms), Dim({(symbol,): 1}))
        solution = None if slope is None else divide(Dim(symbol_terms) - difference, slope)
        if solution is not None and solution != 0 and is_nonnegative(solution):
            symbol.expected = solution
            return


def broadcast_size(a: Size, b: Size) -> Size:
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if isinstance(a, int) and isinstance(b, int):
        raise ValueError(f"sizes {a} and {b} do not broadcast")
    unify_dims(a, b)
    if isinstance(a, int) or isinstance(b, int):
        return a if isinstance(a, int) else b
    if _is_truncation(a, b) or _is_truncation(b, a):
        return b if _is_truncation(a, b) else a
    return _create_broadcast_dim(broadcast_parts(a) | broadcast_parts(b))


def broadcast_parts(size: Size) -> frozenset[Size]:
    """Return the dimensions whose broadcast is `size`."""
    if isinstance(size, int):
        return frozenset([size])
    symbol = size.symbols[0]
    return symbol.broadcast_of if symbol.broadcast_of and size.terms == {(symbol,): 1} else frozenset([size])


@lru_cache(maxsize=4096)
def _create_broadcast_dim(sizes: frozenset[Size]) -> Dim:
    """Return a new symbol for the broadcast of `sizes`, any of which may be 1 at run time."""
    oldest = min(sizes, key=lambda size: sorted(_get_terms(size).items()))
    dim = Dim.fresh(repr(oldest))
    dim.symbols[0].broadcast_of, dim.symbols[0].expected = sizes, oldest
    return dim


def broadcast_shapes(*shapes: Shape) -> Shape:
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis in range(-len(shape), 0):
            result[axis] = broadcast_size(result[axis], shape[axis])
    return tuple(result)
