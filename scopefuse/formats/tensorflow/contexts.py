"""The collections that list the tensors of each v1 loop and branch. A dangling name in one fails the import."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from google.protobuf.message import DecodeError

from scopefuse.errors import ModelError
from scopefuse.formats.schemas import message_class
from scopefuse.formats.tensorflow import protos
from scopefuse.graph.core import Graph, Node

if TYPE_CHECKING:
    from tensorflow.core.protobuf.control_flow_pb2 import CondContextDef, WhileContextDef

KINDS = {"while_context": "tensorflow.WhileContextDef", "cond_context": "tensorflow.CondContextDef"}
_PIVOTS = ("pred_name", "pivot_name", "pivot_for_pred_name", "pivot_for_body_name", "maximum_iterations_name")


def update_collections(meta: protos.MetaGraphDef, graph: Graph, replacements: Mapping[str, Node]) -> None:
    """Update the context collections of `meta`. `replacements` maps each removed name to its fused node."""
    collections = meta.collection_def
    for key, kind in KINDS.items():
        if key in collections:
            entries = collections[key].bytes_list.value
            try:
                contexts = [message_class(kind).FromString(entry) for entry in entries]
            except DecodeError as error:
                raise ModelError(f"the collection {key} is malformed") from error
            remaining = [context for context in contexts if _update_context(context, graph, replacements)]
            entries[:] = [context.SerializeToString(deterministic=True) for context in remaining]
            if not entries:
                del collections[key]


def _update_context(context: WhileContextDef | CondContextDef, graph: Graph, replacements: Mapping[str, Node]) -> bool:
    """Update `context` in place. Return False if the whole loop or branch was fused."""

    def exists(name: str) -> bool:
        return _get_node_name(name) in graph.nodes

    if not all(exists(name) for field in _PIVOTS if (name := getattr(context, field, ""))):
        return False
    values = context.values_def
    fused = dict.fromkeys(replacements[name] for name in map(_get_node_name, values.values) if name in replacements)
    added = [repr(port) for node in fused if node in graph for port in node.outputs]
    values.values[:] = dict.fromkeys([*filter(exists, values.values), *added])
    for outer, inner in list(values.external_values.items()):
        if not (exists(outer) and exists(inner)):
            del values.external_values[outer]
    for field in ("loop_enter_names", "loop_exit_names"):
        if names := getattr(context, field, None):
            names[:] = list(filter(exists, names))
    for index, nested in reversed(list(enumerate(context.nested_contexts))):
        kind = nested.WhichOneof("ctxt")
        if kind and not _update_context(getattr(nested, kind), graph, replacements):
            del context.nested_contexts[index]
    return True


def _get_node_name(tensor: str) -> str:
    return tensor.partition(":")[0]
