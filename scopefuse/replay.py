"""`apply`: fusing a model by stored results in place of the passes."""

import json
from collections.abc import Callable, Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from scopefuse.api import FusedModel, fuse
from scopefuse.errors import ScopefuseError
from scopefuse.fusion.result import FusionScopesResult
from scopefuse.report.records import FusionRecord, Report, read_json, validate_record
from scopefuse.rules.outlining import OUTLINE_ORIGIN

type StoredResult = FusionRecord | FusionScopesResult | Mapping[str, Any]
type ResultSource = str | PathLike[str] | Report | StoredResult | Iterable[StoredResult]
"""A report or a list of results: as a JSON file, as parsed JSON, or as records."""

_MAX_LISTED_REFUSALS = 10


def apply(model: Any, results: ResultSource, *, skip_refused: bool = False, **options: Any) -> FusedModel:
    """Apply stored results to `model`, and verify each again. No pass runs.

    A report is repeated with its target and settings, and by `convert` if that wrote it. `options` are keywords of
    that function or of `fuse`, and override the settings. A result that does not fit the model is an error that names
    it; with `skip_refused` it is a refusal in the new report.
    """
    stored = _load_results(results)
    transform: Callable[..., FusedModel] = fuse
    records: list[FusionRecord | FusionScopesResult]
    if isinstance(stored, Report):
        settings = stored.settings.model_dump(exclude_defaults=True)
        if options.setdefault("target", stored.target) != stored.target:
            settings.pop("lowerings", None)  # They were chosen among those of the report's target.
        options = settings | options
        records = [*stored.fusions, *stored.hidden_fusions]
        if stored.format == "tensorflow" and stored.opset_after is not None:
            from scopefuse.converters.conversion import convert

            transform = convert
    else:
        records = stored
    if unknown := sorted(options.keys() - set(transform.__kwdefaults__ or ())):
        raise ScopefuseError(f"{transform.__name__} has no setting {unknown[0]}")
    fused = transform(model, results=records, **options)
    refusals = [refusal for refusal in fused.report.refusals if refusal.plugin != OUTLINE_ORIGIN.plugin]
    if refusals and not skip_refused:
        reasons = [each.reason + (f", {each.hint}" if each.hint else "") for each in refusals[:_MAX_LISTED_REFUSALS]]
        if len(refusals) > len(reasons):
            reasons.append(f"and {len(refusals) - len(reasons)} more")
        subject = f"{len(refusals)} results do" if refusals[1:] else "1 result does"
        raise ScopefuseError(f"{subject} not fit the model: {'; '.join(reasons)}")
    return fused


def _load_results(source: ResultSource) -> Report | list[FusionRecord | FusionScopesResult]:
    content: object = source
    location = "the given results"
    if isinstance(source, str | PathLike):
        content, location = read_json(Path(source)), str(source)
    if isinstance(content, Report) or (
        isinstance(content, Mapping) and "op" not in content and "result" not in content
    ):
        return validate_record(Report, _dump_record(content), f"{location} is not a report that this version reads")
    if isinstance(content, Mapping | FusionRecord | FusionScopesResult):
        content = [content]
    if not isinstance(content, Iterable) or isinstance(content, str):
        raise ScopefuseError(f"{location} must be a report or an array of results, not {type(content).__name__}")
    records: list[FusionRecord | FusionScopesResult] = []
    for index, item in enumerate(map(_dump_record, content)):
        name = item.get("name") if isinstance(item, Mapping) else None
        subject = f"{location}, result {name!r}" if name else f"{location}, result at index {index}"
        if isinstance(item, Mapping) and "result" in item:
            records.append(validate_record(FusionRecord, item, subject))
        else:
            records.append(validate_record(FusionScopesResult, item, subject))
    return records


def _dump_record(record: object) -> object:
    """Records are mutable and are not validated on assignment, so they take the same way as JSON."""
    is_record = isinstance(record, Report | FusionRecord | FusionScopesResult)
    return json.loads(record.model_dump_json(warnings=False)) if is_record else record  # type: ignore[attr-defined]
