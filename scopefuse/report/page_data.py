"""The data of the HTML report, as tables that refer to each other by index. `page/data.js` reads them."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from scopefuse.fusion.scope_graph import ScopeGraph
from scopefuse.graph.call_graph import CallContext
from scopefuse.graph.core import Node, Port, ScopePath
from scopefuse.graph.op_schema import INPUT
from scopefuse.graph.tensor_info import TensorInfo
from scopefuse.matching.predicates import is_shape_reader
from scopefuse.report.findings import Run, collect_findings
from scopefuse.report.grouping import format_class_name, group_children, strip_names
from scopefuse.report.records import DiagnosedRefusal, FusionRecord, RefusalRecord
from scopefuse.scopes.tree import Scope, ScopeTree

_NO_INDEX = -1
_MAX_OUTPUTS_SHOWN = 4
_HEADER_FIELDS = {"format", "target", "requires", "nodes_before", "nodes_after", "opset_before", "opset_after"}


class _NodeRow(NamedTuple):
    name: str
    type_index: int
    scope_index: int
    source_indices: list[int]
    finding_index: int
    tensor_info_index: int
    is_auxiliary: int
    """1 if it computes only sizes or weights."""


class _FindingRow(NamedTuple):
    kind_index: int
    scope_index: int
    node_name: str
    """For a refusal, the node that it is about."""


def collect_page_data(run: Run) -> dict[str, object]:
    tables, findings = _Tables(ScopeTree(*run.original.places)), collect_findings(run)
    records: list[FusionRecord | RefusalRecord] = [*run.report.fusions, *findings.refusals]
    for record in records:
        tables.add_finding(record)
    first_index, nesting = 0, list[tuple[int, int]]()
    # Under a second caller, `owner` still returns the results of the first.
    ordinals = {id(fusion.result): ordinal for view in run.views for ordinal, fusion in enumerate(view.fusions)}
    is_converted, converted_indices = run.views[0].graph is not run.fused.main, dict[str, int]()
    for context, view in run.list_contexts():
        results = {node.name: view.owner(node.name) for node in context.graph} if view else {}
        owners = {name: first_index + ordinals[id(result)] for name, result in results.items() if result}
        tables.add_nodes(tables.before, context, owners)
        if view:
            indices = {name: index for name, index in owners.items() if run.report.fusions[index].became == "inline"}
            indices.update(_list_replacements(view, first_index))
            if is_converted:
                converted_indices |= indices
            else:
                tables.add_nodes(tables.after, CallContext(view.graph, context.scope), indices)
            nesting += _list_nesting(view, first_index)
            first_index += len(view.fusions)
    # The graphs of a converted model are not those of the original, but their nodes keep their full names.
    for graph in run.fused.graphs() if is_converted else ():
        tables.add_nodes(tables.after, CallContext(graph, ()), converted_indices)
    return {
        **run.report.model_dump(include=_HEADER_FIELDS),
        "scopes": tables.list_scope_rows(),
        "before": tables.before,
        "after": tables.after,
        "findings": tables.findings,
        "nesting": nesting,
        "kinds": tables.kinds,
        "strings": list(tables.string_indices),
        "undiagnosed_count": findings.undiagnosed_count,
    }


class _Tables:
    def __init__(self, tree: ScopeTree) -> None:
        self.before: list[_NodeRow] = []
        self.after: list[_NodeRow] = []
        self.findings: list[_FindingRow] = []
        self.kinds: list[dict[str, object]] = []
        """What is shown for all the findings that differ only in their location."""
        self.string_indices: dict[str, int] = {}
        self._root = tree.root
        self._scope_indices = {scope: index for index, scope in enumerate(tree)}
        self._path_indices: dict[ScopePath, int] = {}
        self._kind_indices: dict[Hashable, int] = {}
        self._info_indices: dict[tuple[TensorInfo, ...], int] = {}

    def add_finding(self, record: FusionRecord | RefusalRecord) -> None:
        key: Hashable
        if isinstance(record, FusionRecord):
            key, node_name = (record.kind, record.format_attributes(), strip_names(record.unverified)), ""
        else:
            key = record.kind, record.near
            node_name = record.cause_node if isinstance(record, DiagnosedRefusal) else record.node
        if key not in self._kind_indices:
            self._kind_indices[key] = len(self.kinds)
            self.kinds.append(
                _describe_fusion(record) if isinstance(record, FusionRecord) else _describe_refusal(record)
            )
        scope_index = self._find_scope(tuple(record.scope.split("/")))
        self.findings.append(_FindingRow(self._kind_indices[key], scope_index, node_name))

    def add_nodes(self, rows: list[_NodeRow], context: CallContext, finding_indices: Mapping[str, int]) -> None:
        graph = context.graph
        nodes = [node for node in graph.sorted() if not _is_constant_or_weight(node)]
        row_indices = {node: index for index, node in enumerate(nodes, len(rows))}
        for node in nodes:
            is_input = node.semantics is INPUT
            scope_index = _NO_INDEX if is_input else self._find_scope(context.scope + node.scope[len(graph.scope) :])
            sources = [row_indices[source] for source in node.producers if source in row_indices]
            finding_index, infos = finding_indices.get(node.name, _NO_INDEX), self._intern_infos(node.outputs)
            is_auxiliary = not is_input and _is_auxiliary(node, is_member=finding_index != _NO_INDEX)
            type_index = self._intern(node.type)
            rows.append(_NodeRow(node.name, type_index, scope_index, sources, finding_index, infos, int(is_auxiliary)))
        for port in () if graph.index else graph.outputs:
            if port.node in row_indices:
                name, sources = port.name or port.node.name, [row_indices[port.node]]
                type_index, infos = self._intern(graph.sink.type), self._intern_infos([port])
                rows.append(_NodeRow(name, type_index, _NO_INDEX, sources, _NO_INDEX, infos, 0))

    def list_scope_rows(self) -> list[tuple[str, int, str, int, str]]:
        """Return the name, parent, module class, representative and class name of each scope, parents first."""
        indices, outcomes = self._scope_indices, self._classify_outcomes()
        representatives, class_names = {self._root: self._root}, dict[Scope, str]()
        for parent in indices:
            for group in group_children(parent, outcomes.__getitem__):
                representatives |= dict.fromkeys(group, group[0])
                class_names[group[0]] = format_class_name(group) if len(group) > 1 else ""
        return [
            (
                scope.name,
                indices[scope.parent] if scope.parent else _NO_INDEX,
                scope.class_name.rpartition(".")[2],
                indices[representatives[scope]],
                class_names.get(scope, ""),
            )
            for scope in indices
        ]

    def _classify_outcomes(self) -> dict[Scope, int]:
        """Return numbers that are equal for scopes with the same kinds of findings at the same positions."""
        kinds: dict[int, Counter[tuple[str, int]]] = defaultdict(Counter)
        for finding in self.findings:
            kinds[finding.scope_index]["finding", finding.kind_index] += 1
        for row in self.before:
            if row.finding_index != _NO_INDEX:
                kinds[row.scope_index]["member", self.findings[row.finding_index].kind_index] += 1
        numbers: dict[Hashable, int] = {}
        outcomes: dict[Scope, int] = {}
        for scope, index in reversed(self._scope_indices.items()):
            key = (frozenset(kinds[index].items()), *map(outcomes.__getitem__, scope.children.values()))
            outcomes[scope] = numbers.setdefault(key, len(numbers))
        return outcomes

    def _find_scope(self, path: ScopePath) -> int:
        """Return the index of the scope at `path`, or of its nearest ancestor that exists in the original."""
        if path not in self._path_indices:
            scope = self._root
            for name in path:
                if name not in scope.children:
                    break
                scope = scope.children[name]
            self._path_indices[path] = self._scope_indices[scope]
        return self._path_indices[path]

    def _intern(self, text: str) -> int:
        return self.string_indices.setdefault(text, len(self.string_indices))

    def _intern_infos(self, ports: Sequence[Port]) -> int:
        infos = tuple(port.facts for port in ports[:_MAX_OUTPUTS_SHOWN])
        if infos not in self._info_indices:
            self._info_indices[infos] = self._intern(", ".join(map(repr, infos)))
        return self._info_indices[infos]


def _describe_fusion(record: FusionRecord) -> dict[str, object]:
    outcome = "inline" if record.became == "inline" else "fused"
    unverified = record.unverified and f"unverified lowering: {record.unverified}"
    return {
        "outcome": outcome if record.checked and not unverified else "unchecked",
        "op": record.result.op,
        "is_call": record.became in ("function", "custom"),
        "summary": "; ".join(filter(None, [record.format_outcome(), unverified])),
        "detail": record.format_attributes(),
    }


def _describe_refusal(record: RefusalRecord) -> dict[str, object]:
    return {
        "outcome": "missed" if record.near else "",
        "pass_name": record.pass_name,
        "summary": f"{record.reason}; it {record.cause}" if isinstance(record, DiagnosedRefusal) else record.reason,
        "detail": record.hint and f"To fix: {record.hint}",
    }


def _list_nesting(view: ScopeGraph, first_index: int) -> Iterator[tuple[int, int]]:
    """Yield the index of each fusion that is a member of another, with the index of that one."""
    indices = {fusion.region: index for index, fusion in enumerate(view.fusions, first_index)}
    for fusion in view.fusions:
        yield from ((indices[child.region], indices[fusion.region]) for child in fusion.children)


def _list_replacements(view: ScopeGraph, first_index: int) -> Iterator[tuple[str, int]]:
    """Yield the name of each node that a lowering emitted, with the index of its fusion."""
    for index, fusion in enumerate(view.fusions, first_index):
        outputs = [port for port in fusion.region.outputs if port.node in view.graph]
        if fusion.became in ("function", "custom"):
            yield from ((_get_fused_node(port).name, index) for port in outputs)
        elif fusion.became != "inline":
            nodes = (*fusion.emitted, *(port.node for port in outputs))
            yield from ((node.name, index) for node in nodes if node in node.graph)


def _get_fused_node(output: Port) -> Node:
    """Return the fused node that computes `output`, skipping an Identity that only preserves a name."""
    return output.node.operands[0].node if output.node.op == "identity" else output.node


def _is_constant_or_weight(node: Node) -> bool:
    return node.is_constant or (node.semantics is INPUT and node.output.facts.weight)


def _is_auxiliary(node: Node, *, is_member: bool) -> bool:
    infos = [port.facts for port in node.outputs]
    if is_shape_reader(node) or (infos and all(info.value is not None for info in infos)):
        return True
    return not is_member and bool(infos) and all(info.weight for info in infos)
