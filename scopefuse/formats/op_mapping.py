"""Looking nodes up in a format's op table."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from scopefuse.errors import PluginError
from scopefuse.graph.op_schema import BoundOp, NativeOp, Op, OpMapping
from scopefuse.semantics.shape_inference import INFERENCE_ERRORS

OpTable = Mapping[str, OpMapping]


def select_reference(op: Op, *, is_exact: object) -> Op:
    """Return `op`, or its shape and dtype rules alone for a node that its NumPy reference does not model exactly."""
    return op if is_exact else replace(op, evaluate=None)


def wrap_mapping_errors(table: OpTable, plugin: str, get_distribution: Callable[[str], str]) -> OpTable:
    """Return `table` with functions that raise `PluginError`, where `translate` would take the node as malformed."""

    def call_mapping(op_type: str, mapping: Callable[[NativeOp], BoundOp | None], native: NativeOp) -> BoundOp | None:
        try:
            return mapping(native)
        except Exception as error:
            if get_distribution(plugin).startswith("scopefuse "):
                raise  # The shipped tables are tested against the runtimes, so the node is at fault.
            raise PluginError(
                f"the mapping of {op_type} in plugin {plugin} raised {type(error).__name__}: {error}, for a node with "
                f"the attributes {sorted(native.attrs)}; it must return None for a node that it does not support"
            ) from error

    return {name: partial(call_mapping, name, entry) if callable(entry) else entry for name, entry in table.items()}


def translate(entry: OpMapping | None, native: NativeOp) -> BoundOp | None:
    """Return a new `BoundOp` for each distinct native op, so that identical semantics imply equal nodes."""
    try:
        semantics = entry if entry is None or isinstance(entry, BoundOp) else entry(native)
    except INFERENCE_ERRORS:
        return None  # A required attribute is missing or has the wrong type.
    return semantics and replace(semantics)
