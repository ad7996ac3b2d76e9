"""Every entry of ONNX's op tables, against onnxruntime."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from scopefuse.formats.onnx.op_mapping import ONNX_OPS
from tests.zoo import LAYERS, TRAPS, run
from tests.zoo.claims import (
    PLUGIN_OPS,
    SIZES,
    assert_inference_is_sound,
    assert_node_matches_runtime,
    infer_main_graph,
    list_op_tables,
)
from tests.zoo.onnx_builder import Graph
from tests.zoo.onnx_ops import OPS

MODELS = {name: build for name, build in (LAYERS | TRAPS).items() if name.startswith(("onnx", "torch"))}
LATEST_ONNXRUNTIME_OPSET = 26
# These have bodies, so whole models test them.
CONTROL_FLOW = {"If": "onnx_if_duplicate_names", "Loop": "onnx_loop_captures_inner"}
# No CPU session runs these. The tests of the CUDA target compare their references with the original nodes.
CUDA_ONLY = {"com.microsoft.BiasSplitGelu", "com.microsoft.GroupNorm"}


def run_node(model, feed):
    """Run in onnxruntime, or in ONNX's reference implementation if the opset is newer than onnxruntime's."""
    if model.opset_import[0].version > LATEST_ONNXRUNTIME_OPSET:
        return ReferenceEvaluator(model).run(None, feed)
    return run(model, feed, model.graph.node[0].output)


def test_every_entry_has_a_case():
    tested = {case.name for case in OPS} | {*CONTROL_FLOW, "SplitToSequence", "SequenceAt", "ConcatFromSequence"}
    tested |= {"SequenceEmpty", "SequenceInsert", "SequenceLength"}  # By the loops of plugins/rnn/test_onnx_loops.py.
    assert {*ONNX_OPS, *PLUGIN_OPS["onnx"]} - tested == CUDA_ONLY
    for op, name in CONTROL_FLOW.items():
        assert op in {node.op_type for node in MODELS[name]().model.graph.node}


@pytest.mark.parametrize(
    ("case", "tables"),
    [
        pytest.param(case, tables, id=case.name)
        for case in OPS
        for tables in list_op_tables(case.name, "onnx", ONNX_OPS)
    ],
)
def test_entry_matches_onnxruntime(case, tables):
    for sizes, static in ((SIZES[0], True), *((sizes, False) for sizes in SIZES)):
        model, feed = case.model(sizes if static else None), case.feed(sizes)
        node = infer_main_graph(model, tables)["node"]
        values = feed | {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        arrays = {port: values[port.name] for port in node.inputs if port}
        arrays |= zip(node.outputs, run_node(model, feed), strict=True)
        assert_node_matches_runtime(node, arrays, static=static, partial=case.partial, modeled=case.modeled)


@pytest.mark.parametrize(
    ("sizes", "keepdims", "stated"),
    [([[2, 4]], 1, True), ([3], 1, True), ([4], 1, False), ([], 1, True), ([], 0, True)],
)
def test_element_of_a_split_sequence_keeps_its_shape(sizes, keepdims, stated):
    g = Graph()
    parts = g.SplitToSequence(g.input("x", [5, 6]), *map(np.array, sizes), axis=-1, keepdims=keepdims)
    case = g.case(g.op("SequenceAt", parts, np.int64(-1), name="node"), feeds=[{"x": np.ones((5, 6), np.float32)}])
    port = infer_main_graph(case.model, {})["node"].output
    (actual,) = run(case.model, case.feeds[0], case.outputs)
    assert port.dtype == "float32"
    assert port.shape == actual.shape if stated else not isinstance(port.shape[-1], int)


@pytest.mark.parametrize(("axis", "keepdims"), [(0, 0), (-1, 0), (1, 1), (0, 1)])
def test_concatenation_of_a_split_sequence_has_a_shape(axis, keepdims):
    g = Graph()
    parts = g.SplitToSequence(g.input("x", [5, 6, 2]), axis=1, keepdims=keepdims)
    joined = g.op("ConcatFromSequence", parts, axis=axis, new_axis=1 - keepdims, name="node")
    case = g.case(joined, feeds=[{"x": np.ones((5, 6, 2), np.float32)}])
    port = infer_main_graph(case.model, {})["node"].output
    assert_inference_is_sound({port: run(case.model, case.feeds[0], case.outputs)[0]})
    assert port.dtype == "float32" and port.rank == 3


RECOVERING = {"AveragePool", "Conv", "ConvTranspose", "Flatten", "Gemm", "LSTM", "STFT", "Tile"}


@pytest.mark.parametrize("case", [case for case in OPS if "in0" in case.fed], ids=lambda case: case.name)
def test_inference_is_sound_when_a_rank_is_unknown(case):
    model, feed = case.model(), case.feed(SIZES[0])
    model.graph.input[0].type.tensor_type.ClearField("shape")
    node = infer_main_graph(model)["node"]
    assert_inference_is_sound(dict(zip(node.outputs, run_node(model, feed), strict=True)))
    assert case.name not in RECOVERING or node.output.facts.shape is not None


@pytest.mark.parametrize("name", MODELS)
def test_inference_is_sound_for_every_tensor_of_a_model(name):
    case = MODELS[name]()
    graph = infer_main_graph(case.model)
    inner = [port for node in graph.sorted() if node.inputs for port in node.outputs if port.name]
    case.model.graph.output.extend(onnx.ValueInfoProto(name=p.name) for p in inner if p.name not in case.outputs)
    for feed in case.feeds:
        arrays = {node.output: feed[node.output.name] for node in graph.inputs if node.output.name in feed}
        results = run(case.model, feed, [port.name for port in inner])
        assert_inference_is_sound(arrays | dict(zip(inner, map(np.asarray, results), strict=True)))
