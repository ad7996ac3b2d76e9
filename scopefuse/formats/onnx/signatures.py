"""What each version of a standard op accepts. A node that does not fit is kept as it is, as an unknown op."""

import json
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from scopefuse.formats.onnx.protos import DTYPE_CODES
from scopefuse.formats.schemas import SCHEMA_DIRECTORY
from scopefuse.graph.core import Port

if TYPE_CHECKING:
    import onnx

NEWEST_KNOWN_OPSET = 29
"""The newest that a model can be raised to."""


class Signature(NamedTuple):
    since: int
    required: int
    """How many leading inputs cannot be left out; -1 if none can."""
    inputs: list[int]
    """The fewest and the most."""
    outputs: list[int]
    attributes: dict[str, int]
    """The type of each."""
    input_types: list[list[int]]
    """For each input: the index of its type variable, and a bit mask of the dtype codes that it allows."""


@cache
def _history() -> dict[str, list[list[Any]]]:
    return json.loads((SCHEMA_DIRECTORY / "onnx_signatures.json").read_bytes())  # type: ignore[no-any-return]


@cache
def signature(op: str, version: int) -> Signature | None:
    """None if that opset has no such op."""
    return next((Signature(*row) for row in reversed(_history().get(op, ())) if row[0] <= version), None)


def first_version(op: str) -> int:
    return Signature(*_history()[op][0]).since if op in _history() else 1


def find_version(op: str, version: int, inputs: Sequence[Port | None]) -> int | None:
    """Return the first opset from `version` on whose `op` accepts the dtypes of `inputs`, if any does."""
    for candidate in (version, *(row[0] for row in _history().get(op, ()) if row[0] > version)):
        if (found := signature(op, candidate)) is None:
            return candidate
        bound: dict[int, str] = {}
        # The last input may be variadic.
        typed = zip(inputs, [*found.input_types, *found.input_types[-1:] * len(inputs)], strict=False)
        if all(
            mask >> DTYPE_CODES[port.dtype] & 1 and bound.setdefault(variable, port.dtype) == port.dtype
            for port, (variable, mask) in typed
            if port and port.dtype in DTYPE_CODES and variable >= 0
        ):
            return candidate
    return None


def is_standard(native: onnx.NodeProto) -> bool:
    return native.domain in ("", "ai.onnx")


def fits(native: onnx.NodeProto, version: int) -> bool:
    """Whether a node has a valid number of ports, and attributes of the right types that are not the caller's."""
    if any(attribute.ref_attr_name for attribute in native.attribute):
        return False
    if not is_standard(native) or (schema := signature(native.op_type, version)) is None:
        return bool(native.input and native.output)
    return (
        schema.inputs[0] <= len(native.input) <= schema.inputs[1]
        and schema.outputs[0] <= len(native.output) <= schema.outputs[1]
        and all(schema.attributes.get(a.name) == a.type or a.name.startswith("__") for a in native.attribute)
    )


def has_required(native: onnx.NodeProto, version: int, inputs: Sequence[object]) -> bool:
    """Whether the inputs that are left out are all optional."""
    schema = signature(native.op_type, version) if is_standard(native) else None
    required = schema.required if schema else 1
    return all(inputs if required < 0 else inputs[:required])
