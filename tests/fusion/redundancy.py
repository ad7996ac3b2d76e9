"""Inserting redundant nodes on the edges of an ONNX model."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

KINDS = ("identity", "cast", "cast_like", "dropout", "clamp", "duplicate")
FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16)


def list_edges(model):
    """Return (consumer index, input index, element type) for each edge of a float tensor."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {info.name: info.type.tensor_type.elem_type for info in (*graph.input, *graph.value_info, *graph.output)}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    return [
        (node_index, input_index, types[name])
        for node_index, node in enumerate(graph.node)
        for input_index, name in enumerate(node.input)
        if types.get(name) in FLOATS
    ]


def insert_redundancy(model, kind, edges):
    """Return a copy of `model` with redundant nodes of `kind` on each of `edges`."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    nodes = []
    for node_index, node in enumerate(model.graph.node):
        for _, input_index, element_type in (edge for edge in edges if edge[0] == node_index):
            name = f"{node.name}_{kind}_{node_index}_{input_index}"
            if inserted := _create_nodes(kind, node.input[input_index], name, element_type, nodes):
                nodes += inserted
                node.input[input_index] = name
        nodes.append(node)
    used = {value.name for value in model.graph.output}
    live = []
    for node in reversed(nodes):
        if not used.isdisjoint(node.output):
            live.append(onnx.NodeProto.FromString(node.SerializeToString()))
            used.update(node.input)
    del model.graph.node[:]
    model.graph.node.extend(reversed(live))
    return model


def _create_nodes(kind, source, name, element_type, earlier_nodes):
    match kind:
        case "identity":
            return [helper.make_node("Identity", [source], [name], name)]
        case "cast":
            return [helper.make_node("Cast", [source], [name], name, to=element_type)]
        case "cast_like":
            return [helper.make_node("CastLike", [source, source], [name], name)]
        case "dropout":
            return [helper.make_node("Dropout", [source], [name, f"{name}_mask"], name)]
        case "clamp":
            bound = numpy_helper.from_array(np.array(-np.inf, helper.tensor_dtype_to_np_dtype(element_type)))
            constant = helper.make_node("Constant", [], [f"{name}_bound"], f"{name}_bound", value=bound)
            return [constant, helper.make_node("Max", [source, f"{name}_bound"], [name], name)]
    producers = [node for node in earlier_nodes if node.output == [source]]
    duplicates = [helper.make_node(node.op_type, node.input, [name], name, domain=node.domain) for node in producers]
    for duplicate, node in zip(duplicates, producers, strict=True):
        duplicate.attribute.extend(node.attribute)
    return duplicates
