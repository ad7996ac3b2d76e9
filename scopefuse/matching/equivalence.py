"""Searching once per structure: classes of equal search windows, and families of classes that differ in a number."""

import math
from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property

from scopefuse.graph.core import Node
from scopefuse.graph.families import INDIVIDUAL_MEMBER_COUNT, FamilyMember
from scopefuse.matching.binding import NEAR_MISS_ERROR, Definition, Match, Mismatch
from scopefuse.matching.candidates import Candidate, SearchWindow

type MatchResult = tuple[Candidate, Match | Mismatch]

_MAX_ERROR_CHANGE = 0.25
"""The fraction by which a mismatch's error may change when a number doubles, for it to be independent of that."""


class EquivalenceClass:
    """All search windows with one key. The first is searched, and its results are mapped to the others."""

    def __init__(self, first: SearchWindow, families: dict[Hashable, list[EquivalenceClass]]) -> None:
        """`families` has the classes of each family that are searched in full. This one may be added."""
        self._window = first
        self.results: dict[Definition, MatchResult | None] = {}
        self.siblings: dict[Definition, list[tuple[Candidate, Match]]] = {}
        """All matches at the anchor, where others share inner nodes with the one in `results`."""
        self.largest_match = 0
        self._size_bounds: dict[Definition, int] = {}
        """The size of the earlier match that each definition had to exceed."""
        member = FamilyMember.describe(first.nodes, first.anchor.outputs[:1])
        searched = families.setdefault((member.family, *first.context), [])
        self._relatives = searched if len(searched) == INDIVIDUAL_MEMBER_COUNT else []
        self._numbers = replace(member, family=None)
        if not self._relatives:
            searched.append(self)

    @cached_property
    def candidates(self) -> list[Candidate]:
        return self._window.list_candidates()

    @cached_property
    def scalar_multiplications(self) -> set[Node]:
        return self._window.find_scalar_multiplications()

    @cached_property
    def boundary_ops(self) -> list[str]:
        return self._relatives[0].boundary_ops if self._relatives else self._window.list_boundary_ops()

    def map_candidate(self, candidate: Candidate, window: SearchWindow) -> Candidate:
        if window is self._window:
            return candidate
        nodes = dict(zip(self._window.nodes, window.nodes, strict=True))
        return Candidate.from_nodes(map(nodes.__getitem__, candidate.members), nodes[candidate.output.node].output)

    def predict_results(self, definition: Definition) -> list[MatchResult | None]:
        """Return what the family implies for `definition` as a list of one, or an empty list. A match is unverified.

        That is a match with the differing number as an attribute, or a mismatch that does not depend on the number.
        """
        self._size_bounds[definition] = self.largest_match
        searched = [each for each in self._relatives if definition in each.results]
        if [each._size_bounds[definition] for each in searched] != [self.largest_match] * INDIVIDUAL_MEMBER_COUNT:
            return []
        first, last = self._relatives[0], self._relatives[-1]
        known, changed = (last._numbers.find_difference(other._numbers) for other in (first, self))
        if not (known and changed and known[0] == changed[0]):
            return []
        match first.results[definition], last.results[definition]:
            case None, None:
                return [None]
            case (_, Match()), (candidate, Match() as match):
                if names := [k for k, v in match.attrs.items() if isinstance(v, float) and v == changed[0]]:
                    attrs = match.attrs | dict.fromkeys(names, changed[1])
                    return [(last.map_candidate(candidate, self._window), replace(match, attrs=attrs))]
            case (_, Mismatch() as other), (candidate, Mismatch() as mismatch):
                if _is_independent(mismatch.error, other.error, *known):
                    return [(last.map_candidate(candidate, self._window), mismatch)]
        return []


def _is_independent(error: float, other_error: float, number: float, other_number: float) -> bool:
    if math.isinf(error) or math.isinf(other_error):
        return error == other_error
    relative_change = abs(number - other_number) / abs(number)
    return error > NEAR_MISS_ERROR and abs(error - other_error) <= _MAX_ERROR_CHANGE * error * relative_change
