"""Reports, trees and pass lists as lines of text."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import click

from scopefuse.report.grouping import format_class_name, group_by, group_children, strip_names, summarize_paths

if TYPE_CHECKING:
    from scopefuse.report.records import FusionRecord, RefusalRecord, Report, TuningRecord
    from scopefuse.scopes.tree import Scope

_MAX_NEAR_MISSES = 8


def escape_text(text: str) -> str:
    """Escape control characters, so that text from a model cannot control the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def format_table(rows: Sequence[Sequence[object]]) -> Iterator[str]:
    cells = [[escape_text(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def format_summary(report: Report) -> Iterator[str]:
    count = len(report.fusions)
    yield click.style(f"Fused {count} layer{'s' * (count > 1)}" if count else "Fused nothing", bold=True)
    children: dict[tuple[str, str], list[FusionRecord]] = defaultdict(list)
    for fusion in report.fusions:
        children[fusion.graph if fusion.parent else "", fusion.parent].append(fusion)
    yield from ("  " + line for line in format_table(list(_list_nested_rows(children["", ""], children))))
    yield f"Nodes: {report.nodes_before} -> {report.nodes_after}"
    if report.opset_before != report.opset_after:
        yield "Opset: " + " -> ".join(str(opset) for opset in (report.opset_before, report.opset_after) if opset)
    if report.requires:
        yield f"Requires: {', '.join(report.requires)}"
    unverified = (f"{fusion.result.op}: {fusion.unverified}" for fusion in report.fusions if fusion.unverified)
    for reasons in group_by(unverified, strip_names):
        yield escape_text(f"Unverified lowering of {len(reasons)} {reasons[0]}")
    yield from _format_tuning(report.tuning)
    yield from _format_near_misses(report.near_misses)


def _list_nested_rows(
    fusions: Iterable[FusionRecord], children: Mapping[tuple[str, str], list[FusionRecord]], depth: int = 0
) -> Iterator[tuple[int, str, str]]:
    """Yield a row for each type and outcome, the most frequent first, followed by the rows of what they contain."""
    for group in sorted(group_by(fusions, lambda fusion: fusion.kind), key=len, reverse=True):
        yield len(group), "  " * depth + group[0].result.op, group[0].format_outcome()
        members = [child for fusion in group for child in children.get((fusion.graph, fusion.result.name), ())]
        yield from _list_nested_rows(members, children, depth + 1)


def _format_tuning(records: Sequence[TuningRecord]) -> Iterator[str]:
    if records:
        yield click.style("Tuned", bold=True)
    rows = []
    for record in records:
        speedups = {record.default: 1.0, **record.speedups}
        timings = ", ".join(f"{name} {speedup:.2f}x" for name, speedup in speedups.items())
        rows.append((len(record.results), record.op, f"chose {record.chosen}", f"({timings})"))
    yield from ("  " + line for line in format_table(rows))


def format_locations(paths: Sequence[str], limit: int) -> str:
    """Return at most `limit` patterns for `paths`, and the number of those that are left out."""
    patterns = summarize_paths(path or "(root)" for path in paths)
    return ", ".join(patterns[:limit]) + (f" and {len(patterns) - limit} more" if len(patterns) > limit else "")


def format_count(count: int) -> str:
    """Return the prefix of a line that stands for `count` items."""
    return f"{count} x " if count > 1 else ""


def _format_near_misses(refusals: Iterable[RefusalRecord]) -> Iterator[str]:
    if groups := group_by(refusals, lambda refusal: refusal.kind):
        yield click.style("Near misses", fg="yellow", bold=True) + " (`scopefuse explain` searches for their causes)"
    for group in groups[:_MAX_NEAR_MISSES]:
        first, location = group[0], format_locations([refusal.scope or refusal.node for refusal in group], 1)
        hint = first.hint and f"; {first.hint}"
        yield escape_text(f"  {format_count(len(group))}{first.pass_name} at {location}: {first.reason}{hint}")
    if len(groups) > _MAX_NEAR_MISSES:
        yield f"  and {len(groups) - _MAX_NEAR_MISSES} other kinds"


def format_tree(root: Scope, max_depth: int | None) -> Iterator[str]:
    """Yield a line for each scope. Equal siblings share one, which is followed by the children of the first."""
    counts: dict[Scope, Counter[str]] = {}
    for scope in reversed(list(root.walk())):
        counts[scope] = Counter(node.type for node in scope.nodes)
        for child in scope.children.values():
            counts[scope].update(counts[child])
    worklist = [([root], 0)]
    while worklist:
        scopes, depth = worklist.pop()
        scope = scopes[0]
        name = format_class_name(scopes) if depth else scope.path or "(root)"
        kind = f" [{scope.class_name.rpartition('.')[2]}]" if scope.class_name else ""
        ops = ", ".join(f"{count} {op}" for op, count in counts[scope].most_common(4))
        total = counts[scope].total()
        detail = (
            f"{format_count(len(scopes))}{total} node{'s' * (total != 1)}: {ops}{', ...' * (len(counts[scope]) > 4)}"
        )
        yield "  " * depth + escape_text(name + kind) + "  " + click.style(escape_text(detail), dim=True)
        if depth != max_depth:
            worklist += ((group, depth + 1) for group in reversed(group_children(scope)))
