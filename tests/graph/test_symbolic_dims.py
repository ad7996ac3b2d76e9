"""Symbolic arithmetic is sound for every value of the symbols."""

import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from scopefuse.graph.symbolic_dims import (
    UNKNOWN,
    Dim,
    broadcast_size,
    create_truncated_dim,
    divide,
    is_nonnegative,
    resolve_dim,
    unify_dims,
)

seeded = settings(max_examples=150, derandomize=True, database=None, deadline=None)
OPERATORS = st.sampled_from([operator.add, operator.sub, operator.mul])
EXPRESSIONS = st.recursive(
    st.sampled_from("abc") | st.integers(-3, 6), lambda inner: st.tuples(OPERATORS, inner, inner), max_leaves=5
)
VALUES = st.fixed_dictionaries({name: st.integers(0, 7) for name in "abc"})


def compute(expression, values):
    if isinstance(expression, tuple):
        combine, *operands = expression
        return combine(*(compute(operand, values) for operand in operands))
    return values.get(expression, expression)


def symbolic(*expressions):
    symbols = {name: Dim.fresh(name) for name in "abc"}
    return [compute(expression, symbols) for expression in expressions]


def evaluate_dim(size, values):
    return size.substitute(lambda symbol: values[symbol.name]) if isinstance(size, Dim) else size


@seeded
@given(EXPRESSIONS, EXPRESSIONS, VALUES)
def test_arithmetic_signs_and_equality(first, second, values):
    a, b = symbolic(first, second)
    assert evaluate_dim(a, values) == compute(first, values)
    assert not is_nonnegative(a) or evaluate_dim(a, values) >= 0
    assert (a == b) == (a - b == 0)
    assert a + b == b + a and hash(a * b) == hash(b * a)


@seeded
@given(EXPRESSIONS, EXPRESSIONS, VALUES)
def test_quotients_are_exact(first, second, values):
    a, b = symbolic(first, second)
    assert b == 0 or divide(a * b, b) == a
    if (quotient := divide(a, b)) is not None:
        assert quotient * b == a
    if isinstance(a, Dim) and evaluate_dim(b, values) and quotient is None:
        # A rounded quotient is a new symbol, and symbols are never negative.
        assert a // b is UNKNOWN or evaluate_dim(a, values) // evaluate_dim(b, values) >= 0


@seeded
@given(st.lists(st.tuples(EXPRESSIONS, EXPRESSIONS), max_size=4))
def test_unification_terminates_and_never_changes_a_dim(pairs):
    sizes = symbolic(*(expression for pair in pairs for expression in pair))
    before = list(map(repr, sizes))
    for a, b in zip(sizes[::2], sizes[1::2], strict=True):
        known = list(map(resolve_dim, sizes))
        unify_dims(a, b)
        assert resolve_dim(a) == resolve_dim(b) or list(map(resolve_dim, sizes)) == known
    assert list(map(repr, sizes)) == before


def test_a_broadcast_is_a_new_symbol():
    a, b, c = symbolic(*"abc")
    both = broadcast_size(a, b)
    assert both not in (a, b) and resolve_dim(both) == resolve_dim(a) == resolve_dim(b)
    assert both == broadcast_size(b, a) == broadcast_size(both, a)
    assert broadcast_size(both, c) == broadcast_size(a, broadcast_size(b, c))


def test_a_truncated_size_broadcasts_to_the_full_size():
    length, other = Dim.fresh("length"), Dim.fresh("other")
    truncated = create_truncated_dim(length, 512)
    assert truncated != length
    assert broadcast_size(truncated, length) == broadcast_size(length, truncated) == length
    assert broadcast_size(truncated, other) not in (truncated, other)
