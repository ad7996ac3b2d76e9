"""Stored results as passes, which take the place of the plugins'. The pipeline verifies them like any others."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from scopefuse.errors import Refusal
from scopefuse.fusion.fused_node import PassId
from scopefuse.fusion.passes import ScopePass
from scopefuse.fusion.resolution import resolve
from scopefuse.fusion.result import FusionScopesResult
from scopefuse.fusion.scope_graph import ScopeGraph
from scopefuse.graph.op_schema import Op
from scopefuse.report.records import FusionRecord, get_graph_name
from scopefuse.rules.outlining import OUTLINE_ORIGIN
from scopefuse.rules.passes import Entry

_EXTERNAL_ORIGIN = PassId("apply", "apply")


@dataclass(eq=False)
class _Entry:
    result: FusionScopesResult
    label: str
    record: FusionRecord | None
    """What a report says about the result. A bare result may be in any graph."""
    is_proposed: bool = False
    refusal: Refusal | None = None
    """Why it does not resolve, in the first graph that has one of its members or else in the first of all."""

    @property
    def origin(self) -> PassId:
        return PassId(self.record.pass_name, self.record.plugin) if self.record else _EXTERNAL_ORIGIN

    @property
    def key(self) -> Hashable:
        """Equal for the records of one result in a function, of which a report has one per caller."""
        if not (self.record and self.record.graph):
            return self
        content = self.result.model_dump_json(exclude={"name", "scopes"})
        return self.record.graph, self.record.graph_index, content


class _ReplayPass(ScopePass):
    """Proposes entries of one stage and origin. `is_loaded` says whether that origin is among the run's passes."""

    uses_canonical_view = False

    def __init__(self, stage: int, entries: Sequence[_Entry], definitions: Sequence[Op], is_loaded: bool) -> None:
        record = entries[0].record
        self.stage, self._is_loaded = stage, is_loaded
        self.is_requested = bool(record and record.requested)
        # An unchecked result may have the name of an overridable type, without meaning that type.
        self.ops = definitions if record is None or record.checked else ()
        self._entries: dict[str | None, list[_Entry]] = defaultdict(list)
        for entry in entries:
            self._entries[entry.record.graph if entry.record else None].append(entry)

    def run(self, graph: ScopeGraph) -> Iterator[FusionScopesResult]:
        keys: set[Hashable] = set()
        for entry in (*self._entries.get(get_graph_name(graph.graph), ()), *self._entries.get(None, ())):
            index = entry.record.graph_index if entry.record else None
            if entry.is_proposed or index not in (None, graph.graph.index):
                continue
            try:
                region = resolve(entry.result, graph)
                self._require_definition(entry, graph)
            except Refusal as refusal:
                if not entry.refusal or any(name in graph.graph.nodes for name in entry.result.nodes):
                    entry.refusal = refusal
                continue
            # Without an index, a second record for the same members belongs to another graph of this name.
            if (key := (entry.key, region.outputs[0])) not in keys:
                keys.add(key)
                entry.is_proposed = True
                yield entry.result

    def _require_definition(self, entry: _Entry, graph: ScopeGraph) -> None:
        """A result that was verified must not pass as unchecked because its plugin is missing."""
        result, record = entry.result, entry.record
        is_defined = result.inner_nodes or result.op in graph.ops or any(op.name == result.op for op in self.ops)
        if record and record.checked and not (is_defined or self._is_loaded):
            raise Refusal(f"no plugin defines {result.op}", hint=f"load {record.plugin} with --plugin")


class StoredResults:
    """`plugin_passes` provide the definitions, and do not run."""

    def __init__(self, records: Iterable[FusionRecord | FusionScopesResult], plugin_passes: Sequence[Entry]) -> None:
        entries = (_create_entry(record, index) for index, record in enumerate(records))
        # Outlining follows lowering, and is repeated from the report's settings.
        self._entries = [entry for entry in entries if entry.origin != OUTLINE_ORIGIN]
        groups: dict[tuple[int, PassId, Hashable], list[_Entry]] = defaultdict(list)
        for entry, stage in _assign_stages(self._entries).items():
            groups[stage, entry.origin, entry.record and (entry.record.requested, entry.record.checked)].append(entry)
        definitions = [op for _, scope_pass in plugin_passes for op in scope_pass.ops]
        self.passes: list[Entry] = [
            (origin, _ReplayPass(stage, group, definitions, origin in dict(plugin_passes)))
            for (stage, origin, _), group in sorted(groups.items(), key=lambda item: item[0][0])
        ]

    def report_refusals(self, views: Collection[ScopeGraph]) -> None:
        """Replace the refusals in `views` by one for each record that was not applied, which names it."""
        applied = {id(fusion.result) for view in views for fusion in view.fusions}
        applied_keys = {entry.key for entry in self._entries if id(entry.result) in applied}
        refusals = {id(declined.result): declined.refusal for view in views for declined in view.declined}
        for view in views:
            view.declined = []
        main_view = next(iter(views))
        for entry in self._entries:
            if entry.key in applied_keys:
                continue
            if entry.is_proposed:
                cause = refusals.get(id(entry.result)) or Refusal("its members belong to another result")
            else:
                name = entry.record.graph if entry.record else ""
                cause = entry.refusal or Refusal(f"the model has no graph {name!r}, or another result contains it")
            main_view.origin = entry.origin
            refusal = Refusal(f"{entry.label}: {cause.reason}", at=cause.at, hint=cause.hint)
            main_view.decline(entry.record.scope if entry.record else "", refusal)


def _create_entry(item: FusionRecord | FusionScopesResult, index: int) -> _Entry:
    record, result = (item, item.result) if isinstance(item, FusionRecord) else (None, item)
    label = f"{result.op} {result.name!r}" if result.name else f"{result.op} at index {index}"
    return _Entry(result.model_copy(deep=True), label, record)


def _assign_stages(entries: Sequence[_Entry]) -> dict[_Entry, int]:
    """Entries without a recorded stage follow the others, each in a later stage than the earlier ones it contains."""
    stages = {entry: entry.record.stage for entry in entries if entry.record and entry.record.stage is not None}
    stage = max(stages.values(), default=-1) + 1
    names: set[str] = set()
    paths: list[str | None] = []
    for entry in [entry for entry in entries if entry not in stages]:
        result = entry.result
        # Where a result that lists its nodes lies is not known without the graph.
        prefixes = () if result.nodes else tuple(f"{path}/" for path in result.scopes)
        if not names.isdisjoint(result.nodes) or (prefixes and any(p is None or p.startswith(prefixes) for p in paths)):
            stage, names, paths = stage + 1, set(), []
        stages[entry] = stage
        names.add(result.name)
        paths += [None] if result.nodes else result.scopes
    return stages
