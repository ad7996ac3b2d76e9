"""Rule files, in the format of Model Optimizer's `transformations_config`."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, NonNegativeInt, TypeAdapter, ValidationError

from scopefuse.errors import ScopefuseError
from scopefuse.fusion.result import Name
from scopefuse.graph.op_schema import Attributes
from scopefuse.limits import MAX_RULE_FILE_BYTES


def _validate_regex(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}") from error
    return pattern


Regex = Annotated[Name, AfterValidator(_validate_regex)]


class _Entry(BaseModel):
    # Real files have comments and other unknown keys.
    model_config = ConfigDict(extra="allow")


class PortPattern(_Entry):
    node: Regex
    port: NonNegativeInt


class Points(_Entry):
    start_points: Annotated[list[Name], Field(min_length=1)]
    end_points: Annotated[list[Name], Field(min_length=1)]


class _Rule(_Entry):
    version: Literal[1] = 1
    """Each entry has its own, since the file must stay an array."""
    id: Name
    op: Name | None = None
    custom_attributes: Attributes = {}


class ScopeRule(_Rule):
    match_kind: Literal["scope"]
    instances: Annotated[list[Regex], Field(min_length=1)]
    inputs: list[Annotated[list[PortPattern], Field(min_length=1)]] = []
    outputs: list[PortPattern] = []


class PointsRule(_Rule):
    match_kind: Literal["points"]
    instances: Points
    include_inputs_to_sub_graph: bool = True
    include_outputs_to_sub_graph: bool = True


class GeneralRule(_Rule):
    match_kind: Literal["general"]


type Rule = ScopeRule | PointsRule | GeneralRule
type RuleSource = str | PathLike[str] | Mapping[str, object]
"""A file, or one entry."""

_RULE: TypeAdapter[Rule] = TypeAdapter(Annotated[Rule, Field(discriminator="match_kind")])


def load(sources: Iterable[RuleSource]) -> list[tuple[str, Rule]]:
    """Return each entry of `sources`, with the name of its file."""
    rules: list[tuple[str, Rule]] = []
    for source in sources:
        if isinstance(source, Mapping):
            rules.append(("rules", _validate_entry(source, f"rule {len(rules) + 1}")))
        else:
            for number, entry in enumerate(_read_entries(Path(source)), 1):
                rules.append((Path(source).name, _validate_entry(entry, f"{source}, entry {number}")))
    return rules


def dump(rules: Sequence[Rule]) -> str:
    return json.dumps([{"version": rule.version, **rule.model_dump(exclude_unset=True)} for rule in rules], indent=2)


def _read_entries(path: Path) -> list[object]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_RULE_FILE_BYTES + 1)
        if len(content) > MAX_RULE_FILE_BYTES:
            raise ScopefuseError(f"{path} is larger than {MAX_RULE_FILE_BYTES >> 20} MiB, the limit for a rule file")
        entries = json.loads(content, object_pairs_hook=_reject_duplicate_keys)
    except OSError as error:
        raise ScopefuseError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise ScopefuseError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(entries, list):
        raise ScopefuseError(f"{path} must contain an array of rules: put [ ] around a single one")
    return entries


def _reject_duplicate_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    entry: dict[str, object] = {}
    for key, value in pairs:
        if entry.setdefault(key, value) != value:
            raise ValueError(f"the key {key!r} has two values")
    return entry


def _validate_entry(entry: object, location: str) -> Rule:
    try:
        return _RULE.validate_python(entry)
    except ValidationError as error:
        first = error.errors()[0]
        id_suffix = f" ({entry['id']})" if isinstance(entry, Mapping) and entry.get("id") else ""
        # The first step of the location is the kind that was chosen.
        field = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"][1:])
        problem = first["msg"].removeprefix("Value error, ")
        if first["type"].startswith("union_tag"):
            field, problem = "match_kind", "it must be scope, points or general"
        raise ScopefuseError(": ".join(filter(None, [location + id_suffix, field.lstrip("."), problem]))) from error
