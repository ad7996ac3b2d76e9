"""Preparing loops and function bodies for tf2onnx."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from scopefuse.backend.builder import InsertionPoint
from scopefuse.converters.frozen_graph import FrozenGraph, FrozenGraphModel, all_nodes, node_name
from scopefuse.converters.functionalization import functionalize_loops
from scopefuse.errors import ModelError
from scopefuse.formats import tensors
from scopefuse.formats.tensorflow import protos
from scopefuse.formats.tensorflow.builder import TensorFlowBuilder
from scopefuse.formats.tensorflow.protos import DTypeAttribute
from scopefuse.graph.core import Node, Port
from scopefuse.graph.frames import Frames
from scopefuse.graph.loop_parts import origin
from scopefuse.graph.loops import LOOP_ANCHORS, Loop

if TYPE_CHECKING:
    from scopefuse.formats.tensorflow.protos import GraphDef, NodeDef, OpDef

_STACK_OPS = ("TensorArrayGatherV3", "TensorListStack")
_INT = DTypeAttribute("int32")
_RESIZE_OPS = ("TensorListResize", "TensorListPushBack", "TensorListPopBack")


def prepare_loops(network: FrozenGraph) -> FrozenGraph:
    """tf2onnx stacks only the iterations that ran. Make explicit the zero rows that TensorFlow adds for the rest."""
    network = functionalize_loops(network)
    nodes = all_nodes(network.graph_def)
    if not any(node.op in (*_STACK_OPS, "TensorArrayWriteV3") for node in nodes):
        return network
    model = FrozenGraphModel(network, {})
    writes = (node for node in nodes if "resize_if_index_out_of_bounds" in node.attr)
    has_resizable_lists = any(n.op in _RESIZE_OPS for n in nodes) or any(
        n.attr["resize_if_index_out_of_bounds"].b for n in writes
    )
    for graph in list(model.live_graphs()):
        builder, frames = model.builder(graph), Frames(graph)
        _require_writes_in_order([Loop(node) for node in graph if node.op in LOOP_ANCHORS])
        for stack in [node for node in graph if node.type in _STACK_OPS and node.output.dtype in tensors.NUMERIC]:
            size = (
                _find_array_size(stack)
                if stack.type == _STACK_OPS[0]
                else None
                if has_resizable_lists
                else _find_list_size(stack)
            )
            if size:
                with builder.attempt(
                    InsertionPoint(stack.name, (), None, stack, size if frames.get_context(stack) else None)
                ):
                    _pad_stack(builder, stack, size)
    model.finish()
    return replace(network, graph_def=model.message)


def _require_writes_in_order(loops: Sequence[Loop]) -> None:
    """tf2onnx ignores the index of a write."""
    writes = [(loop, node) for loop in loops for node in loop.inside if node.op in ("list_write", "array_write")]
    ordered_writes = {node for loop, node in writes if loop.is_counter(node.operands[1])}
    single_rows = (stack.variable for loop in loops for stack in loop.stacks if stack.length == 1)
    ordered_writes |= {origin(variable.next).node for variable in single_rows if variable}
    for _, node in writes:
        if node not in ordered_writes:
            raise ModelError(f"cannot convert {node.type} {node.name}: ONNX's loops fill their rows in order")


def _find_array_size(gather: Node) -> Port | None:
    """Return the row count if a loop fills a fixed-size array and `gather` reads it from index 0."""
    array, indices, flow = (origin(port).node for port in filter(None, gather.inputs))
    if (array.type, indices.type, flow.type) != ("TensorArrayV3", "Range", "Exit") or array.attributes["dynamic_size"]:
        return None
    start, limit, step = filter(None, indices.inputs)
    if (start.facts.number, step.facts.number) != (0, 1):
        return None
    return array.inputs[0] if limit.node.type == "TensorArraySizeV3" else limit


def _find_list_size(stack: Node) -> Port | None:
    result = origin(next(filter(None, stack.inputs)))
    if result.node.type not in ("While", "StatelessWhile"):
        return None
    producer = origin([*filter(None, result.node.inputs)][result.index]).node
    return producer.inputs[1] if producer.type == "TensorListReserve" else None


def _pad_stack(b: TensorFlowBuilder, stack: Node, size: Port) -> None:
    """Append `size` zero rows and slice to `size`. The row count is not usable: TensorFlow would fold it to `size`."""
    (copy,) = b.create_node(stack.type, [*filter(None, stack.inputs)]).outputs
    copy.node.native.attr.MergeFrom(stack.native.attr)
    copy.facts = stack.output.facts
    if size.facts.number == 1:
        # Keras keeps the last step by writing every step to a list of one. Only ONNX reads this index from the end.
        rows = b.op("GatherV2", copy, [-1], 0, T=None, Tparams=DTypeAttribute(b.dtype(copy)), Tindices=_INT, Taxis=_INT)
    else:
        later_axes = b.op("Mul", [[0, 1], [0, 0]], b.op("Sub", b.op("Size", b.op("Shape", copy)), 1))
        padded = b.op("Pad", copy, b.op("Pad", b.op("Mul", [[0, 1]], size), later_axes))
        rows = b.op("StridedSlice", padded, [0], b.op("Reshape", size, [1]), [1], Index=_INT)
    result = b.op("EnsureShape", rows)
    protos.write_shape(result.node.native.attr["shape"].shape, copy.facts.shape)
    b.replace_outputs([stack.output], [result], [])
    stack.graph.remove([stack])


def make_names_unique(graph_def: GraphDef) -> None:
    """Names are local to a TensorFlow function, but those in an ONNX subgraph must differ from all outer names."""
    used_names = {node.name for node in graph_def.node}
    for function in sorted(graph_def.library.function, key=lambda function: function.signature.name):
        definitions: list[OpDef.ArgDef | NodeDef] = [*function.signature.input_arg, *function.node_def]
        new_names = {
            item.name: f"{function.signature.name}_{item.name}".lstrip("_")
            for item in definitions
            if item.name in used_names
        }

        def rename_reference(reference: str, new_names: Mapping[str, str] = new_names) -> str:
            return reference.replace(name := node_name(reference), new_names.get(name, name), 1)

        for item in definitions:
            used_names.add(name := rename_reference(item.name))
            item.name = name
        for node in function.node_def:
            node.input[:] = [rename_reference(reference) for reference in node.input]
        for results in (function.ret, function.control_ret):
            results.update({key: rename_reference(reference) for key, reference in results.items()})
