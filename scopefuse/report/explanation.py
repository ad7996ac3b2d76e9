"""The fusions and refusals in one scope, with hints."""

from collections import Counter
from collections.abc import Collection, Container, Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches

from scopefuse.errors import GraphError
from scopefuse.graph.core import Graph, Node
from scopefuse.report.findings import Run, collect_findings
from scopefuse.report.grouping import group_by, strip_names
from scopefuse.report.records import DiagnosedRefusal, FusionRecord, RefusalRecord, get_graph_name
from scopefuse.report.terminal import escape_text, format_count, format_locations
from scopefuse.scopes.tree import Scope, ScopeTree

_MAX_LOCATIONS = 3
_MAX_OP_TYPES = 8
_MAX_KINDS = 25


@dataclass(frozen=True)
class Explanation:
    """`str()` formats it for a terminal."""

    scope: str
    fusions: list[FusionRecord]
    refusals: list[RefusalRecord]
    """The closest for each anchor, the near misses first."""
    unknown_ops: dict[str, int]
    """Counts of the ops without an evaluator, which no verified fusion can contain."""
    unshaped: str
    """The first node in the scope whose rank is unknown, if any."""
    disabled_passes: list[str]
    """The passes that did not run."""
    native_layers: dict[str, int]
    """Counts of the ops that are whole layers in the file already."""
    omitted_count: int
    """How many candidates are not in `refusals` because they were far from any layer, or of too many kinds."""
    undiagnosed_count: int
    """For how many candidates no cause was searched, because the budget was spent."""

    @classmethod
    def from_run(cls, run: Run, location: str, *, verbose: bool) -> Explanation:
        """Explain the scope or node `location`."""
        scope = _find_scope(ScopeTree(*run.original.places), list(run.original.graphs()), location)
        nodes, prefix = scope.all_nodes, f"{scope.path}/".lstrip("/")
        names = {(get_graph_name(node.graph), node.name) for node in nodes}

        def is_in_scope(diagnostic: FusionRecord | RefusalRecord, members: list[str]) -> bool:
            own_prefix = f"{diagnostic.scope}/".lstrip("/")
            # The nodes of a function have the same names under each of its callers.
            may_overlap = not diagnostic.graph or prefix.startswith(own_prefix)
            overlaps = may_overlap and any((diagnostic.graph, name) in names for name in members)
            return overlaps or own_prefix.startswith(prefix)

        findings = collect_findings(run, set(nodes))
        fusions = [fusion for fusion in run.report.fusions if is_in_scope(fusion, fusion.result.nodes)]
        refusals = [refusal for refusal in findings.refusals if is_in_scope(refusal, [refusal.node])]
        members = {(fusion.graph, name) for fusion in fusions for name in fusion.result.nodes}
        unfused = [node for node in nodes if (get_graph_name(node.graph), node.name) not in members]
        native_layers = Counter(node.type for node in unfused if _is_layer(node, run.pipeline.ops))
        shown = refusals if verbose else _select_relevant(refusals, bool(fusions or native_layers), run.local_plugins)
        unshaped = (node.name for node in nodes if any(p.uses and p.facts.shape is None for p in node.outputs))
        return cls(
            scope.path,
            fusions,
            shown,
            dict(Counter(node.type for node in nodes if node.semantics is None).most_common()),
            next(unshaped, ""),
            run.disabled_passes,
            dict(native_layers.most_common()),
            len(refusals) - len(shown),
            findings.undiagnosed_count,
        )

    def __str__(self) -> str:
        return "\n".join(map(escape_text, self._format_lines()))

    def _format_lines(self) -> Iterator[str]:
        location = self.scope or "the model"
        yield f"Fused in {location}:" if self.fusions else f"Nothing was fused in {location}."
        yield from _format_fusions(self.fusions)
        if self.native_layers:
            yield from ("", f"Already single ops: {_format_op_counts(self.native_layers)}")
        for near, title in ((True, "Near misses:"), (False, "Also tried:")):
            if refusals := [refusal for refusal in self.refusals if refusal.near is near]:
                yield from ("", title, *_format_refusals(refusals))
        if not (self.fusions or self.refusals or self.native_layers):
            yield "No pass came near: none found its anchor ops."
        if hints := list(self._format_hints()):
            yield from ("", "What may help:", *hints)
        if self.omitted_count:
            plural = "s" * (self.omitted_count > 1)
            yield from ("", f"--verbose lists {self.omitted_count} more candidate{plural}.")

    def _format_hints(self) -> Iterator[str]:
        if self.undiagnosed_count:
            plural = "s" * (self.undiagnosed_count > 1)
            yield f"  No cause was searched for {self.undiagnosed_count} candidate{plural}; explain a smaller scope."
        # General advice is for a scope about which nothing specific is known.
        if self.fusions or any(refusal.near for refusal in self.refusals):
            return
        if self.unknown_ops:
            ops = _format_op_counts(self.unknown_ops)
            yield f"  A checked fusion cannot contain {ops}; a plugin can define such ops with scopefuse_native_ops."
        if self.unshaped:
            yield f"  The shape of {self.unshaped} is unknown; --input-shape declares those of the inputs."
        if self.disabled_passes:
            yield f"  These passes did not run (see --enable and --target): {', '.join(self.disabled_passes)}."
        if self.scope:
            yield f"  --wrap '{self.scope}' makes the scope one op without checking it."


def _is_layer(node: Node, definitions: Container[str]) -> bool:
    """Return whether `node` has the semantics of a fused type, or else its name. Only those names are capitalized."""
    name = node.op if node.semantics and node.semantics.op.evaluate else node.type
    return name[:1].isupper() and name in definitions


def _select_relevant(
    refusals: list[RefusalRecord], has_layers: bool, local_plugins: Collection[str]
) -> list[RefusalRecord]:
    """Candidates that were far off matter only if there is nothing else, or to the author of their pass."""
    if not has_layers and not any(refusal.near for refusal in refusals):
        relevant = refusals
    else:
        relevant = [refusal for refusal in refusals if refusal.near or refusal.plugin in local_plugins]
    return [refusal for group in group_by(relevant, lambda refusal: refusal.kind)[:_MAX_KINDS] for refusal in group]


def _find_scope(tree: ScopeTree, graphs: Sequence[Graph], location: str) -> Scope:
    """Return the scope with the path `location`, or the scope of the node with that name."""
    try:
        return tree[location]
    except GraphError as error:
        if node := next((graph.nodes[location] for graph in graphs if location in graph.nodes), None):
            return tree.scope_of(node)
        paths = [scope.path for scope in tree]
        suggestions = [path for path in paths if path.endswith(f"/{location}")] or get_close_matches(location, paths, 1)
        raise GraphError(f"{error}; did you mean {suggestions[0]!r}?" if suggestions else str(error)) from error


def _format_fusions(fusions: list[FusionRecord]) -> Iterator[str]:
    def format_call(fusion: FusionRecord) -> str:
        return f"{fusion.result.op}({fusion.format_attributes()}) by {fusion.pass_name}"

    for group in group_by(fusions, lambda fusion: (format_call(fusion), fusion.kind, strip_names(fusion.unverified))):
        first = group[0]
        yield f"  {format_count(len(group))}{format_call(first)}, {first.format_outcome()}"
        yield f"    in {format_locations([fusion.scope for fusion in group], _MAX_LOCATIONS)}"
        if first.unverified:
            yield f"    unverified lowering: {first.unverified}"


def _format_refusals(refusals: list[RefusalRecord]) -> Iterator[str]:
    for group in group_by(refusals, lambda refusal: refusal.kind):
        first = group[0]
        yield f"  {format_count(len(group))}{first.pass_name}: {first.reason}"
        if first.node:
            yield f"    at {format_locations([refusal.node for refusal in group], _MAX_LOCATIONS)}"
        if any(refusal.scope for refusal in group):
            yield f"    in {format_locations([refusal.scope for refusal in group], _MAX_LOCATIONS)}"
        if isinstance(first, DiagnosedRefusal):
            yield f"    cause: it {first.cause}; see {first.cause_node}"
        if first.hint:
            yield f"    to fix: {first.hint}"


def _format_op_counts(counts: dict[str, int]) -> str:
    entries = [f"{op} ({count})" for op, count in counts.items()]
    return ", ".join(entries[:_MAX_OP_TYPES]) + ", ..." * (len(entries) > _MAX_OP_TYPES)
