"""The object graph of a TF2 SavedModel: its functions' captures and its public methods."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from scopefuse.formats.tensorflow import protos
from scopefuse.formats.tensorflow.program import Program
from scopefuse.graph.tensor_info import TensorInfo
from scopefuse.scopes.tree import is_virtual

if TYPE_CHECKING:
    from tensorflow.core.protobuf.saved_object_graph_pb2 import SavedObject, SavedObjectGraph

# Name prefixes of the additional traces of `__call__` that Keras stores.
_DUPLICATE_TRACE_PREFIXES = ("_", "call_and_return_")


def describe_captures(objects: SavedObjectGraph, program: Program) -> None:
    """Give each function's bound inputs the tensor information of the variables and constants bound to them."""
    for name, function in objects.concrete_functions.items():
        if graph := program.library.graphs.get(name):
            for node, index in zip(reversed(graph.inputs), reversed(function.bound_inputs), strict=False):
                if 0 <= index < len(objects.nodes) and (info := _get_tensor_info(objects.nodes[index], program)):
                    node.output.facts = info if info.dtype == node.output.dtype else node.output.facts


def protect_captured(objects: SavedObjectGraph, program: Program) -> None:
    """Keep the names of the tensors that custom gradients capture: the loader looks them up by name."""
    for captured in (saved.captured_tensor for saved in objects.nodes if saved.HasField("captured_tensor")):
        graph, (name, _, index) = program.library.graphs.get(captured.concrete_function), captured.name.partition(":")
        if graph and (node := graph.nodes.get(name)) and not is_virtual(node):
            for port in node.outputs:
                if str(port.index) == index:
                    graph.append_input(graph.sink, port)


def _get_tensor_info(saved: SavedObject, program: Program) -> TensorInfo | None:
    if saved.HasField("variable"):
        shape = protos.read_shape(saved.variable.shape)
        static = shape is not None and all(isinstance(size, int) for size in shape)
        return TensorInfo.intern("resource", shape if static else None, weight=True)
    node = program.find(saved.constant.operation)
    return node.output.facts if node and node.is_constant else None


def public_functions(objects: SavedObjectGraph, *, has_signatures: bool) -> list[str]:
    """Return one trace of each public method of the outermost objects that have any."""
    level, visited = [0] if objects.nodes else [], {0}
    while level:
        children = [child for index in level for child in objects.nodes[index].children]
        children = [child for child in children if 0 < child.node_id < len(objects.nodes)]
        methods = [child for child in children if _is_public(child.local_name, has_signatures)]
        names = [name for child in methods for name in _get_first_trace(objects.nodes[child.node_id])]
        if names or has_signatures:
            return names
        level = list(dict.fromkeys(child.node_id for child in children if child.node_id not in visited))
        visited.update(level)
    return []


def _is_public(method: str, has_signatures: bool) -> bool:
    return not has_signatures if method == "__call__" else not method.startswith(_DUPLICATE_TRACE_PREFIXES)


def _get_first_trace(saved: SavedObject) -> Iterator[str]:
    yield from saved.function.concrete_functions[:1]
    if saved.HasField("bare_concrete_function"):
        yield saved.bare_concrete_function.concrete_function_name
