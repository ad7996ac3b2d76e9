"""Feasibility of linear inequalities over indices and dynamic sizes, by Fourier-Motzkin elimination."""

from collections.abc import Iterable
from functools import lru_cache
from itertools import product

from scopefuse import Dim, Size

type Inequalities = frozenset[Size]
"""A conjunction: each of these integer polynomials is at least 0."""

_MAX_INEQUALITIES = 200


@lru_cache(maxsize=4096)
def may_hold(inequalities: Inequalities) -> bool:
    """Return False only if no values satisfy `inequalities`. Each monomial is a non-negative variable of its own."""
    remaining = set(inequalities)
    while len(remaining) <= _MAX_INEQUALITIES:
        if any(isinstance(each, int) and each < 0 for each in remaining):
            return False
        rows = [each for each in remaining if isinstance(each, Dim)]
        if not rows:
            break
        monomial = min(term for row in rows for term in row.terms if term)
        lower_bounds = [Dim({monomial: 1}), *(row for row in rows if row.terms.get(monomial, 0) > 0)]
        upper_bounds = [row for row in rows if row.terms.get(monomial, 0) < 0]
        remaining = {row for row in rows if monomial not in row.terms}
        for lower, upper in product(lower_bounds, upper_bounds):
            remaining.add(lower * -upper.terms[monomial] + upper * lower.terms[monomial])
    return True


def implies(premises: Iterable[Size], conclusion: Size) -> bool:
    return not may_hold(frozenset([*premises, negate(conclusion)]))


def negate(inequality: Size) -> Size:
    return -inequality - 1
