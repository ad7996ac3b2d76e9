"""Making an ONNX model raise an error when its inputs violate an assumption."""

import json
from functools import partial, reduce
from typing import TYPE_CHECKING

from scopefuse.backend.builder import InsertionPoint
from scopefuse.errors import ModelError, Refusal
from scopefuse.formats.onnx.builder import OnnxBuilder
from scopefuse.graph.assumptions import Assumption
from scopefuse.graph.core import Port
from scopefuse.graph.tensor_info import MANTISSA_BITS

if TYPE_CHECKING:
    from onnx import ModelProto

METADATA_KEY = "scopefuse.assume"


def _read_assumptions(message: ModelProto) -> dict[str, Assumption]:
    """Return the assumptions that an earlier run recorded, whose checks the model still contains."""
    for entry in message.metadata_props:
        if entry.key == METADATA_KEY:
            try:
                return dict(json.loads(entry.value))
            except (TypeError, ValueError) as error:
                raise ModelError(f"the metadata entry {METADATA_KEY} is not a JSON object: {error}") from error
    return {}


def enforce_assumptions(b: OnnxBuilder, message: ModelProto) -> None:
    """Record the assumptions of `b.graph` in the metadata, and add the nodes that check them."""
    recorded = _read_assumptions(message) | {port.name: value for port, value in b.graph.assumptions.items()}
    entry = next((each for each in message.metadata_props if each.key == METADATA_KEY), None)
    (entry or message.metadata_props.add(key=METADATA_KEY)).value = json.dumps(recorded)
    # Runtimes skip nodes that no output depends on, so the checks precede the consumers of one input.
    gated = _select_gated_input(b)
    uses = [(node, index) for node, index in gated.uses if node is not b.graph.sink]
    checked = gated
    for port, assumption in b.graph.assumptions.items():
        b.begin(InsertionPoint(f"input {port.name} violates the assumption {assumption}", (), None))
        try:
            zero = b.cast(_emit_check(b, port, assumption), gated.dtype)
            checked = b.op("Or" if gated.dtype == "bool" else "Sub", checked, zero)
        except Refusal as refusal:
            raise ModelError(f"the assumption about {port.name!r} cannot be checked: {refusal.reason}") from refusal
    for node, index in uses:
        b.graph.set_input(node, index, checked)


def _select_gated_input(b: OnnxBuilder) -> Port:
    """Return the input of the lowest rank whose values are used, since the gate copies it."""
    dtypes = ("bool", "int32", "int64", *MANTISSA_BITS)
    ports = [node.output for node in b.graph.inputs if node.output.dtype in dtypes and not node.output.facts.weight]
    used = [port for port in ports if any(node.op != "shape" and node is not b.graph.sink for node in port.consumers)]
    if not used:
        raise ModelError("no numeric input is used, so the model cannot check its assumptions")
    return min(used, key=lambda port: len(port.facts.shape or ()))


def _emit_check(b: OnnxBuilder, port: Port, assumption: Assumption) -> Port:
    """Return a scalar 0, whose computation fails unless `port` satisfies `assumption`."""
    x = b.cast(port, "float32")
    residuals = [b.op("Sub", x, 1.0)]
    if assumption == "right-padded":
        rises = b.op("Relu", b.op("Sub", b.slice(x, -1, 1), b.slice(x, -1, 0, -1)))
        residuals = [b.op("Mul", x, residuals[0]), b.slice(residuals[0], -1, 0, 1), rises]
    total = reduce(partial(b.op, "Add"), (b.op("ReduceL1", each, keepdims=0) for each in residuals))
    count = b.op("Where", b.op("Less", total, 1e-30), [1], [2])
    return b.op("Reshape", b.op("Expand", [0.0], count), b.constant([], "int64"))
