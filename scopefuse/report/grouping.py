"""Grouping what a model repeats: messages, paths and sibling scopes."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import groupby
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from scopefuse.scopes.tree import Scope

_NAME = re.compile(r"\S*(?:/\S|_\d|[A-Za-z]\.\d|:\d)\S*")
_INDEX = re.compile(r"(?<![0-9])(0|[1-9][0-9]{0,8})(?![0-9])")
_INDEX_SUFFIX = re.compile(r"_?[0-9]+")
_MAX_RANGES = 6


def group_by[T](items: Iterable[T], get_key: Callable[[T], Hashable]) -> list[list[T]]:
    """Return the lists of items with equal keys, in order of first appearance."""
    groups = defaultdict(list)
    for item in items:
        groups[get_key(item)].append(item)
    return list(groups.values())


def strip_names(message: str) -> str:
    """Return `message` without the words that look like names of nodes or tensors."""
    return _NAME.sub("", message)


def summarize_paths(paths: Iterable[str]) -> list[str]:
    """Merge paths that differ in one index, in the shell's brace notation: `layers.{0..3,5}/mlp`."""
    summaries: list[str] = []
    # The parts at odd positions are the indices.
    for group in group_by(map(_INDEX.split, dict.fromkeys(paths)), lambda parts: tuple(parts[::2])):
        summaries += _merge_paths(group) if len(group) > 1 else ["".join(group[0])]
    return summaries


def _merge_paths(group: list[list[str]]) -> Iterator[str]:
    position = max(range(1, len(group[0]), 2), key=lambda index: len({parts[index] for parts in group}))
    for members in group_by(group, lambda parts: (*parts[:position], *parts[position + 1 :])):
        runs = list(_format_ranges(sorted(int(parts[position]) for parts in members)))
        ranges = ",".join(runs if len(runs) <= _MAX_RANGES else [*runs[:2], "...", runs[-1]])
        first = members[0]
        yield "".join([*first[:position], f"{{{ranges}}}" if len(members) > 1 else ranges, *first[position + 1 :]])


def _format_ranges(indices: list[int]) -> Iterator[str]:
    for _, pairs in groupby(enumerate(indices), key=lambda pair: pair[1] - pair[0]):
        run = [index for _, index in pairs]
        yield f"{run[0]}..{run[-1]}" if len(run) > 2 else ",".join(map(str, run))


def group_children(parent: Scope, get_outcome: Callable[[Scope], Hashable] = lambda scope: None) -> list[list[Scope]]:
    """Partition the children of `parent` by structure, by outcome, and by name apart from indices."""
    from scopefuse.scopes.classes import classify_scopes

    def get_key(scope: Scope) -> Hashable:
        return _INDEX_SUFFIX.sub("", scope.name), scope.op_counts.total(), get_outcome(scope)

    classes: dict[Scope, list[Scope]] = {}
    for candidates in group_by(parent.children.values(), get_key):
        groups = [list(each.nodes) for each in classify_scopes(candidates)] if len(candidates) > 1 else [candidates]
        classes |= {group[0]: group for group in groups}
    return [classes[child] for child in parent.children.values() if child in classes]


def format_class_name(scopes: list[Scope]) -> str:
    return ", ".join(summarize_paths(scope.name for scope in scopes))
