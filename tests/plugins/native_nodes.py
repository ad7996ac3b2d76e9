"""Single-node ONNX models, to test an op mapping against onnxruntime's kernel."""

import numpy as np
from onnx import helper

import scopefuse
from scopefuse import Interpreter, Region
from tests.zoo.runtimes import run


def assert_matches_kernel(native_type, arrays, attributes, output_count=1, opset=24):
    """Compare the node's reference and inferred shapes with onnxruntime's outputs. Returns the node."""
    domain, _, op_type = native_type.rpartition(".")
    inputs = ["" if array is None else f"input_{index}" for index, array in enumerate(arrays)]
    outputs = [f"output_{index}" for index in range(output_count)]
    feed = {name: array for name, array in zip(inputs, arrays, strict=True) if name}
    graph = helper.make_graph(
        [helper.make_node(op_type, inputs, outputs, domain=domain, **attributes)],
        "main",
        [helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape) for k, v in feed.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    (node,) = (node for node in scopefuse.fuse(model).graphs[0].graph if node.type == op_type)
    widened = [x.astype(np.float64) if x is not None and x.dtype.kind == "f" else x for x in arrays]
    actual = Interpreter(Region([node], node.inputs, node.outputs)).run(widened)
    for port, array, expected in zip(node.outputs, actual, run(model, feed, outputs), strict=True):
        assert port.shape == expected.shape
        assert port.dtype in (None, expected.dtype.name)
        np.testing.assert_allclose(array, expected, atol=64 * np.finfo(expected.dtype).eps)
    return node
