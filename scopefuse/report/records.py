"""The report's records, which serialize to JSON."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ValidationError
from pydantic_core import to_jsonable_python

from scopefuse.errors import ScopefuseError
from scopefuse.fusion.fused_node import FusedNode
from scopefuse.fusion.result import FusionScopesResult, Record
from scopefuse.fusion.scope_graph import ScopeGraph
from scopefuse.graph.core import Graph, Node
from scopefuse.report.grouping import group_by, strip_names

_FUSION_FIELDS = ("result", "scope", "checked", "became", "note", "unverified", "stage")
_SIMILAR_ERROR_RATIO = 2
_MAX_VALUE_LENGTH = 64


class Diagnostic(Record):
    pass_name: str
    plugin: str
    graph: str
    """The function or body that it is in; empty for the main graph."""
    scope: str


class FusionRecord(Diagnostic):
    result: FusionScopesResult
    checked: bool
    """Whether the members were compared with the fused op's definition, rather than only wrapped."""
    became: str
    """The target whose ops it became, or "function", "custom" or "inline" (its original nodes)."""
    note: str = ""
    """Why it did not become the target's own op."""
    unverified: str = ""
    """Why the nodes that its lowering emitted could not be compared with the definition."""
    parent: str = ""
    """The name of the result that has this one among its members."""
    graph_index: int | None = None
    """The position of `graph` among the model's graphs, whose names need not be unique."""
    stage: int | None = None
    """Results of one stage name the nodes of the same graph, which has the fused nodes of earlier stages."""
    requested: bool = False
    """Whether the user named it in a rule, in `--wrap` or in `--outline`."""

    @property
    def kind(self) -> tuple[str, str]:
        """Equal for fusions with the same type and outcome."""
        return self.result.op, strip_names(self.format_outcome())

    def format_attributes(self) -> str:
        """Long values are left out, such as the gates of a recurrent layer."""
        entries = []
        for name, value in self.result.attrs.items():
            text = f"{value:.6g}" if isinstance(value, float) else str(value)
            entries.append(f"{name}={'...' if len(text) > _MAX_VALUE_LENGTH else text}")
        return ", ".join(entries)

    def format_outcome(self) -> str:
        return f"as {self.became}{'' if self.checked else ', unchecked'}{self.note and f': {self.note}'}"


class RefusalRecord(Diagnostic):
    reason: str
    node: str = ""
    hint: str = ""
    near: bool = True
    """Whether the candidate was close enough to be listed in the summary."""
    anchor: str = ""
    """The node at which the pass started its search."""
    error: float | None = None
    """The numerical difference, if that is the reason."""

    @property
    def kind(self) -> tuple[str, str]:
        """Equal for refusals that differ only in their location, or in the size of a numerical difference."""
        reason = self.reason if self.error is None else self.reason.replace(f" by {self.error:.2g}", "", 1)
        return self.pass_name, strip_names(reason).replace(self.node, "")


class DiagnosedRefusal(RefusalRecord):
    """A near miss with its cause. Only explanations have these; a `Report` does not."""

    cause: str
    cause_node: str
    """The node that would have to change."""

    @property
    def kind(self) -> tuple[str, str]:
        pass_name, reason = super().kind
        return pass_name, f"{reason}; {strip_names(self.cause)}"


class TuningRecord(Record):
    """What `--tune` measured for one class of layer."""

    op: str
    results: list[str]
    """The names of the results in the class."""
    default: str
    """The lowering that is used without tuning."""
    chosen: str
    """The lowering that was used, or "original"."""
    speedups: dict[str, float] = {}
    """The speed of the whole model with each alternative, relative to that with the default."""
    rejected: dict[str, str] = {}
    """Why each other alternative was not timed."""


class Settings(Record):
    """The options that affect the output once the results are given, so that `apply` can repeat the run.

    Each field is a keyword of `fuse`, and of `convert` if that has it. Options that only select or configure passes do
    not belong here, and neither do plugins: a report is data, and must not name code to load.
    """

    opset: int | None = None
    outputs: list[str] = []
    input_shapes: dict[str, list[int | str]] = {}
    assume: dict[str, str] = {}
    simplify: bool | None = None
    scope_delimiter: str = "/"
    lowerings: dict[str, str] = {}
    disable: list[str] = []
    outline: list[str] = []
    # The rest is for `convert` alone.
    inputs: list[str] = []
    signature: str | None = None
    tag: list[str] = []
    rename_inputs: list[str] = []
    rename_outputs: list[str] = []
    inputs_as_nchw: list[str] = []
    outputs_as_nchw: list[str] = []

    @classmethod
    def from_arguments(cls, **arguments: object) -> Self:
        """Return the record for keyword arguments, which are normalized to JSON values. None is a field's default."""
        values = to_jsonable_python(arguments, fallback=lambda value: value.tolist())
        return cls.model_construct(None, **{k: v for k, v in values.items() if v is not None})


class Report(Record):
    version: Literal[1] = 1
    format: str
    target: str
    nodes_before: int
    nodes_after: int
    opset_before: int | None = None
    opset_after: int | None = None
    requires: list[str] = []
    """The oldest release of each of the target's runtimes that runs the output."""
    settings: Settings = Settings.model_construct()
    fusions: list[FusionRecord] = []
    hidden_fusions: list[FusionRecord] = []
    """Those in functions that the main graph does not call, such as a SavedModel's copies of its layers."""
    refusals: list[RefusalRecord] = []
    tuning: list[TuningRecord] = []

    @property
    def results(self) -> list[FusionScopesResult]:
        return [fusion.result for fusion in self.fusions]

    @property
    def counts(self) -> Counter[str]:
        return Counter(result.op for result in self.results)

    @property
    def near_misses(self) -> list[RefusalRecord]:
        """The closest near miss for each anchor."""
        return select_closest(refusal for refusal in self.refusals if refusal.near)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Report:
        """Read a report that was saved as JSON."""
        return validate_record(cls, read_json(Path(path)), f"{path} is not a report that this version reads")

    @classmethod
    def from_graphs(cls, views: Sequence[ScopeGraph], all_views: Iterable[ScopeGraph] = (), **fields: Any) -> Report:
        """`views` are the graphs that the model's author sees, and `all_views` every graph that was fused."""
        visible = {view.graph for view in views}
        fusions = [record for view in views for record in _list_fusion_records(view)]
        hidden = [record for view in all_views if view.graph not in visible for record in _list_fusion_records(view)]
        refusals = [record for view in views for record in list_refusal_records(view)]
        # These records are valid, so pydantic's validator need not be built.
        return cls.model_construct(None, **fields, fusions=fusions, hidden_fusions=hidden, refusals=refusals)


def get_graph_name(graph: Graph) -> str:
    return graph.name if graph.index else ""


def list_refusal_records(view: ScopeGraph) -> Iterator[RefusalRecord]:
    # Where a result was found and then refused, it does not matter which other layers its nodes are not.
    proposed = {name for rejected in view.declined if rejected.result for name in rejected.result.nodes}
    for rejected in view.declined:
        refusal, about = rejected.refusal, rejected.about
        if not about or about.name not in proposed:
            yield RefusalRecord.model_construct(
                pass_name=rejected.origin.name,
                plugin=rejected.origin.plugin,
                graph=get_graph_name(view.graph),
                scope=rejected.scope,
                reason=refusal.reason,
                node=refusal.at.name if refusal.at else "",
                hint=refusal.hint,
                near=bool(refusal.near),
                anchor=_get_original_name(about) if about else "",
                error=refusal.error,
            )


def _get_original_name(node: Node) -> str:
    """A fused node is not in the file, so its last member stands for it."""
    return node.fusion.result.nodes[-1] if isinstance(node, FusedNode) and node.fusion.result.nodes else node.name


def select_closest(refusals: Iterable[RefusalRecord]) -> list[RefusalRecord]:
    """Of the refusals that one plugin's passes give for one anchor, keep the closest."""
    selected = []
    for group in group_by(refusals, lambda refusal: (refusal.plugin, refusal.graph, refusal.scope, refusal.anchor)):
        selected += [_find_closest(group)] if group[0].anchor else group
    return selected


def _find_closest(refusals: list[RefusalRecord]) -> RefusalRecord:
    def get_distance(refusal: RefusalRecord) -> float:
        # A near miss without a difference has the right values, and failed a guard.
        return refusal.error or (0.0 if refusal.near else math.inf)

    candidates = [refusal for refusal in refusals if refusal.near] or refusals
    # Passes are ordered from the most specific type on, and a part of a layer is often about as close as the whole.
    limit = _SIMILAR_ERROR_RATIO * min(map(get_distance, candidates))
    return next(refusal for refusal in candidates if get_distance(refusal) <= limit)


def _list_fusion_records(view: ScopeGraph) -> Iterator[FusionRecord]:
    # Under a second caller the fusions are copies, which have the same regions.
    parents = {child.region: fusion.result.name for fusion in view.fusions for child in fusion.children}
    for fusion in view.fusions:
        yield FusionRecord.model_construct(
            pass_name=fusion.origin.name,
            plugin=fusion.origin.plugin,
            graph=get_graph_name(view.graph),
            graph_index=view.graph.index,
            parent=parents.get(fusion.region, ""),
            requested=fusion.is_requested,
            **{key: getattr(fusion, key) for key in _FUSION_FIELDS},
        )


def read_json(path: Path) -> object:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise ScopefuseError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise ScopefuseError(f"{path} is not valid JSON: {error}") from error


def validate_record[T: Record](record_type: type[T], content: object, subject: str) -> T:
    """Return the record for parsed JSON. The error starts with `subject`, and names the first invalid field."""
    try:
        return record_type.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        location = ".".join(map(str, first["loc"]))
        raise ScopefuseError(": ".join(filter(None, [subject, location, first["msg"]]))) from error
