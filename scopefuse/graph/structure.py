"""Whether two sets of nodes can be one function: the same native ops, attributes, constants and wiring."""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence

from scopefuse.graph.core import Graph, Node, Port
from scopefuse.graph.tensor_info import TensorInfo
from scopefuse.graph.traversal import depth_first, producers


def sort_canonically(nodes: Collection[Node], outputs: Iterable[Port]) -> list[Node]:
    """Return `nodes` in a topological order that depends on their wiring, not on the order of their creation."""
    return depth_first([*(port.node for port in outputs), *nodes], producers, enter=nodes.__contains__)


def compute_structure_key(
    nodes: Sequence[Node], outputs: Iterable[Port], describe_live_in: Callable[[Port], Hashable]
) -> Hashable:
    """Return a key for canonically sorted `nodes`. Names and dynamic sizes are not part of it; static sizes are."""
    positions = {node: position for position, node in enumerate(nodes)}

    def describe_input(port: Port | None, is_argument: bool = False) -> Hashable:
        if port is None:
            return None
        source = (positions[port.node], port.index) if port.node in positions else describe_live_in(port)
        # An opset upgrade may rewrite a node according to its axes and sizes.
        return source, _describe_type(port.facts), is_argument and describe_value(port.facts)

    def describe_node(node: Node) -> Hashable:
        keywords = node.semantics.keywords if node.semantics else ()
        inputs = tuple(describe_input(port, index in keywords) for index, port in enumerate(node.inputs))
        predecessors = tuple(map(positions.get, node.control_inputs))
        bodies = () if node.op == "call" else tuple(map(compute_graph_key, node.bodies))
        return _describe_op(node), inputs, predecessors, len(node.outputs), bodies

    return tuple(map(describe_node, nodes)), tuple(map(describe_input, outputs))


def compute_graph_key(graph: Graph) -> Hashable:
    """Return a key that is equal for graphs which can share one function."""
    sources: dict[Node, Hashable] = {node: f"input {index}" for index, node in enumerate(graph.inputs)}
    sources |= {node: f"capture {index}" for node, index in graph.captures.items()}
    for node in graph:
        # Exporters merge equal constants, and which ones are equal differs from layer to layer.
        if node.is_constant and not (node.control_inputs or node.control_outputs):
            sources[node] = _describe_op(node)
    nodes = sort_canonically(dict.fromkeys(node for node in graph if node not in sources), graph.outputs)
    side_effects = tuple(nodes.index(node) for node in graph.sink.control_inputs if node not in sources)
    return compute_structure_key(nodes, graph.outputs, lambda port: sources[port.node]), len(graph.inputs), side_effects


def describe_value(info: TensorInfo) -> Hashable:
    """Return a key for the contents of a tensor, or None unless they are known and independent of dynamic sizes."""
    array = info.fill if info.value is None else info.value
    return None if array is None or array.dtype == object else (_describe_type(info), array.tobytes())


def _describe_type(info: TensorInfo) -> Hashable:
    sizes = tuple(size if isinstance(size, int) else None for size in info.shape or ())
    return info.dtype, info.shape is None, sizes


def _describe_op(node: Node) -> Hashable:
    if node.is_constant and (value := describe_value(node.output.facts)):
        return value
    # A subclass borrows the native node of another.
    attributes = node.graph.dialect.serialize_attributes(node) if type(node) is Node else None
    return node if attributes is None else (node.type, node.version, node.device, attributes)
