"""The refusals that an explanation shows: the closest for each anchor, with its cause where one can be found."""

import math
import re
from collections.abc import Collection, Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from scopefuse.fusion.model import Model
from scopefuse.fusion.pipeline import Pipeline
from scopefuse.fusion.scope_graph import ScopeGraph
from scopefuse.graph.call_graph import CallContext
from scopefuse.graph.core import Graph, Node
from scopefuse.graph.op_schema import INPUT
from scopefuse.graph.traversal import breadth_first
from scopefuse.report.diagnosis import Diagnoser, Diagnosis
from scopefuse.report.grouping import group_by
from scopefuse.report.records import (
    DiagnosedRefusal,
    RefusalRecord,
    Report,
    get_graph_name,
    list_refusal_records,
    select_closest,
)
from scopefuse.report.repairs import is_opaque, is_unary_function
from scopefuse.scopes.tree import find_common_scope

_SHAPE_HINT = "--input-shape"
_NON_LETTERS = re.compile("[^a-z]")


@dataclass(frozen=True)
class Run:
    """A finished run of `fuse` or `convert`, with what is needed to explain it."""

    report: Report
    original: Model
    fused: Model
    views: Sequence[ScopeGraph]
    pipeline: Pipeline
    """The passes to diagnose with."""
    disabled_passes: list[str]
    local_plugins: Collection[str]
    """The plugins that were given as files or objects, and are not installed."""

    def list_contexts(self) -> Iterator[tuple[CallContext, ScopeGraph | None]]:
        """Yield each call context of the original, with its view unless the graph was fused along with its caller."""
        live, remaining = {view.graph.index for view in self.views}, iter(self.views)
        for context in self.original.places:
            yield context, next(remaining) if context.graph.index in live else None


class Findings(NamedTuple):
    refusals: list[RefusalRecord]
    """The near misses first."""
    undiagnosed_count: int


def collect_findings(run: Run, selected: Container[Node] | None = None) -> Findings:
    """Only the `selected` nodes of the original model are diagnosed; by default, all are."""
    diagnoser, refusals = Diagnoser(run.pipeline), list[RefusalRecord]()
    for context, view in run.list_contexts():
        if view:
            refusals += _explain_graph(context, view, diagnoser, set(context.graph) if selected is None else selected)
    return Findings(sorted(refusals, key=lambda record: not record.near), diagnoser.skipped_count)


def _explain_graph(
    context: CallContext, view: ScopeGraph, diagnoser: Diagnoser, selected: Container[Node]
) -> Iterator[RefusalRecord]:
    graph = context.graph
    records = [_explain_unknown_rank(record, graph) for record in list_refusal_records(view)]
    by_anchor = {group[0].anchor: group for group in group_by(records, lambda record: record.anchor)}
    owners = {node: result for node in graph if (result := view.owner(node.name))}
    # An opaque op is the most likely cause, and any other op that no pass has noticed is the least likely.
    unfused = [node for node in graph if node not in owners]
    searches = [
        *((diagnoser.diagnose_obstacle, node) for node in unfused if is_opaque(node)),
        *((diagnoser.diagnose_anchor, node) for node in _list_anchors(graph, records)),
        *((diagnoser.diagnose_obstacle, node) for node in unfused if is_unary_function(node)),
    ]
    explained: set[str] = set()
    for diagnose, start in searches:
        if start in selected and start.name not in explained and (diagnosis := diagnose(start, owners)):
            names = [node.name for node in (*diagnosis.members, diagnosis.node)]
            if explained.isdisjoint(names):
                yield _create_record(diagnosis, [each for name in names for each in by_anchor.get(name, ())], context)
            explained.update(names)
    yield from select_closest(_promote_expected(record) for record in records if record.anchor not in explained)


def _list_anchors(graph: Graph, records: list[RefusalRecord]) -> list[Node]:
    """Return the anchors to diagnose, the closest first. A near miss with a hint needs no diagnosis."""
    ranked = sorted(records, key=lambda record: (not record.near, record.error or math.inf))
    resolved = {record.anchor for record in records if record.near and record.hint}
    names = dict.fromkeys(record.anchor for record in ranked)
    return [graph[name] for name in names if name in graph.nodes and name not in resolved]


def _create_record(diagnosis: Diagnosis, records: list[RefusalRecord], context: CallContext) -> RefusalRecord:
    """If the pass came near, its own reason stays and the diagnosis is the cause. Otherwise that is the reason."""
    origin, members = diagnosis.origin, diagnosis.members
    scope = "/".join(context.scope + find_common_scope(members)[len(context.graph.scope) :])
    if own := next((record for record in records if record.near and record.pass_name == origin.name), None):
        fields: dict[str, Any] = dict(own) | {"scope": scope, "hint": diagnosis.hint}
        return DiagnosedRefusal(**fields, cause=diagnosis.reason, cause_node=diagnosis.node.name)
    return RefusalRecord(
        pass_name=origin.name,
        plugin=origin.plugin,
        graph=get_graph_name(context.graph),
        scope=scope,
        reason=diagnosis.reason,
        node=diagnosis.node.name,
        hint=diagnosis.hint,
    )


def _explain_unknown_rank(record: RefusalRecord, graph: Graph) -> RefusalRecord:
    """If `record` is about an unknown rank, name the node at which shape inference lost it."""
    if _SHAPE_HINT not in record.hint or record.node not in graph.nodes:
        return record
    outputs = graph[record.node].outputs
    trail = breadth_first(outputs, lambda port: port.node.operands, enter=lambda port: port.facts.shape is None)
    sources = (port.node for port in trail if all(each.facts.shape is not None for each in port.node.operands))
    if (source := next(sources, None)) is None:
        return record
    reason = f"the rank of the layer's input is unknown, from {source.type} {source.name} on"
    hint = "declare the shapes of the model's inputs with --input-shape"
    if source.semantics is None:
        hint = f"a plugin can give {source.type} a shape rule with scopefuse_native_ops"
    elif source.semantics is INPUT and not graph.index:
        reason = f"the rank of the input {source.name} is unknown"
        hint = f"declare its shape with --input-shape {source.name}=D0,D1,..."
    return record.model_copy(update={"reason": reason, "hint": hint})


def _promote_expected(record: RefusalRecord) -> RefusalRecord:
    """A name is no evidence for a fusion, but a scope that is named like the pass is where a user expects one."""
    names = record.scope.rpartition("/")[2], record.pass_name
    scope_name, pass_name = (_NON_LETTERS.sub("", name.lower()) for name in names)
    is_expected = record.anchor and pass_name and pass_name in scope_name
    return record.model_copy(update={"near": True}) if is_expected else record
