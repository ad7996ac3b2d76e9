"""Scope patterns: cheap filters that propose candidates to a pass. A match proves nothing."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from scopefuse.graph.core import Node
from scopefuse.scopes.tree import Scope, ScopeTree, count_ops


@dataclass(frozen=True)
class Quantity:
    predicate: Callable[[int], bool]
    description: str


def exactly(count: int) -> Quantity:
    return Quantity(lambda actual: actual == count, str(count))


def at_least(count: int) -> Quantity:
    return Quantity(lambda actual: actual >= count, f"at least {count}")


def multiple_of(step: int, remainder: int = 0) -> Quantity:
    """Match a positive count that equals `remainder` modulo `step`."""
    description = f"a multiple of {step}" + (f" plus {remainder}" if remainder else "")
    return Quantity(lambda actual: actual > 0 and actual % step == remainder, description)


ABSENT = exactly(0)


@dataclass(frozen=True, kw_only=True)
class ScopePattern:
    """A conjunction of features."""

    ops: Mapping[str, int | Quantity] = field(default_factory=dict)
    """Nodes at any depth, by native op, neutral op or fused type. The key `"matmul|gemm"` counts both together."""
    attrs: Mapping[str, Mapping[str, object]] = field(default_factory=dict)
    """For each op, native attributes that some node of that op has."""
    sub_types: Mapping[str, int | Quantity] = field(default_factory=dict)
    """For each tag from an earlier batch, the number of descendant scopes that have it."""
    name: str = ""
    """A glob for the scope's `last_name`."""
    path: str = ""
    """A glob for the scope's whole path."""
    class_name: str = ""
    """A glob for the class of the scope's module, with or without its package, where the exporter records it."""
    holds: str = ""
    """A glob for the `last_name` of some descendant scope."""
    tag: str = ""
    """The `sub_type` that a matching scope receives."""

    def mismatches(self, scope: Scope) -> Iterator[str]:
        """Yield a description of each feature that `scope` does not have, cheapest test first."""
        yield from _compare_counts(self.ops, scope.op_counts, "nodes")
        if self.name and not fnmatchcase(scope.last_name, self.name):
            yield f"is not named {self.name}"
        if self.path and not fnmatchcase(scope.path, self.path.strip("/")):
            yield f"is not at {self.path}"
        class_names = (scope.class_name, scope.class_name.rpartition(".")[2])
        if self.class_name and not any(name and fnmatchcase(name, self.class_name) for name in class_names):
            yield f"is not of class {self.class_name}"
        if self.holds and not any(fnmatchcase(descendant.last_name, self.holds) for descendant in scope.descendants):
            yield f"contains no scope named {self.holds}"
        if self.sub_types:
            tag_counts = Counter(descendant.sub_type for descendant in scope.descendants)
            yield from _compare_counts(self.sub_types, tag_counts, "scopes")
        for op, expected in self.attrs.items():
            if not any(_has_attributes(node.attributes, expected) for node in scope.find(op)):
                yield f"has no {op} with {dict(expected)}"

    @property
    def required_ops(self) -> list[str]:
        """The keys of `ops` that a scope cannot do without."""
        return [key for key, amount in self.ops.items() if any(_compare_counts({key: amount}, Counter(), ""))]

    def accepts_ops(self, nodes: Iterable[Node]) -> bool:
        """Return whether `nodes` have the numbers of ops that a matching scope must have."""
        return next(_compare_counts(self.ops, count_ops(nodes), "nodes"), None) is None

    def matches(self, scope: Scope) -> bool:
        return next(self.mismatches(scope), None) is None


Batch = ScopePattern | Sequence[ScopePattern]
"""One pattern, or alternatives of which the first that matches gives the tag."""


def alternatives(batch: Batch) -> Sequence[ScopePattern]:
    return [batch] if isinstance(batch, ScopePattern) else batch


def match(tree: ScopeTree, *batches: Batch) -> list[Scope]:
    """Run the batches in order, each tagging its matches for the next, and return the matches of the last.

    The innermost match wins, so a wrapper is never mistaken for the layer that it contains.
    """
    matches: list[Scope] = []
    for batch in batches:
        tags: dict[Scope, str] = {}
        match_ancestors: set[Scope | None] = set()
        for scope in reversed(list(tree)):
            if scope not in match_ancestors:
                if (pattern := next((p for p in alternatives(batch) if p.matches(scope)), None)) is None:
                    continue
                tags[scope] = pattern.tag
            match_ancestors.add(scope.parent)
        for scope, tag in tags.items():
            scope.sub_type = tag or scope.sub_type
        if not (matches := list(reversed(tags))):
            break
    return matches


def _compare_counts(expected: Mapping[str, int | Quantity], counts: Counter[str], noun: str) -> Iterator[str]:
    for name, amount in expected.items():
        quantity = exactly(amount) if isinstance(amount, int) else amount
        if not quantity.predicate(count := count_alternatives(counts, name)):
            yield f"has {count} {name} {noun}, not {quantity.description}"


def count_alternatives(counts: Counter[str], key: str) -> int:
    return sum(counts[name] for name in key.split("|"))


def _has_attributes(attributes: Mapping[str, object], expected: Mapping[str, object]) -> bool:
    def is_equal(actual: object, value: object) -> bool:
        if isinstance(actual, float) and isinstance(value, float):
            return math.isclose(actual, value, rel_tol=2**-23)  # Float attributes are stored as float32.
        return bool(actual == value)

    return all(name in attributes and is_equal(attributes[name], value) for name, value in expected.items())
