"""Every entry of TensorFlow's op tables, against TensorFlow."""

import numpy as np
import pytest

from scopefuse.formats.tensorflow.loop_mapping import LOOP_OPS
from scopefuse.formats.tensorflow.op_mapping import TENSORFLOW_OPS
from scopefuse.graph.frames import Frames
from tests.zoo import LAYERS, run
from tests.zoo.claims import (
    PLUGIN_OPS,
    SIZES,
    assert_inference_is_sound,
    assert_node_matches_runtime,
    infer_main_graph,
    list_op_tables,
)
from tests.zoo.libraries import tf
from tests.zoo.tf_builder import graph_case
from tests.zoo.tf_ops import OPS


@graph_case()
def frames(x):
    """A loop whose variable grows, then a branch."""
    tf.disable_control_flow_v2()
    try:
        shapes = [tf.TensorShape([]), tf.TensorShape([None, None, None])]
        _, grown = tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, tf.concat([y, x], -1)), [0, x], shapes)
        return tf.cond(tf.shape(x)[0] > 2, lambda: grown[..., :5], lambda: x)
    finally:
        tf.enable_control_flow_v2()


@graph_case()
def references(x):
    """A loop that passes on a reference to an old-style variable."""
    raw = tf.raw_ops
    variable = raw.VariableV2(shape=[3], dtype=tf.float32)
    entered = raw.RefEnter(data=raw.Assign(ref=variable, value=[1.0, 2.0, 3.0]), frame_name="loop")
    merged = raw.RefMerge(inputs=[entered, entered]).output
    done, again = raw.RefSwitch(
        data=merged, pred=raw.LoopCond(input=raw.Enter(data=False, frame_name="loop", is_constant=True))
    )
    merged.op._update_input(1, raw.RefNextIteration(data=again))
    return tf.identity(raw.RefExit(data=done)) + x[..., :3]


@graph_case()
def resources(x):
    handle = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[4, 16])
    written = tf.raw_ops.AssignVariableOp(resource=handle, value=tf.ones([4, 16]))
    with tf.control_dependencies([tf.group(written, tf.raw_ops.Assert(condition=True, data=[x]))]):
        rows = tf.raw_ops.ResourceGather(resource=handle, indices=[[1, 2]], dtype=tf.float32)
        return tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32), rows


# Control flow and state make no sense in a graph of one node.
WHOLE_GRAPHS = {"frames": frames, "references": references, "resources": resources}
MODELS = WHOLE_GRAPHS | {name: build for name, build in LAYERS.items() if name.startswith("tf1")}


def test_every_entry_has_a_case():
    tested = {case.name for case in OPS} | {node.op for build in WHOLE_GRAPHS.values() for node in build().model.node}
    assert {*TENSORFLOW_OPS, *PLUGIN_OPS["tensorflow"]} - set(LOOP_OPS) - tested == set()


def get_tensor_name(port):
    return f"{port.node.name}:{port.index}"


@pytest.mark.parametrize(
    ("case", "tables"),
    [
        pytest.param(case, tables, id=case.name)
        for case in OPS
        for tables in list_op_tables(case.name, "tensorflow", TENSORFLOW_OPS)
    ],
)
def test_entry_matches_tensorflow(case, tables):
    for sizes, static in ((SIZES[0], True), *((sizes, False) for sizes in SIZES[1:])):
        model, fed = case.model(sizes if static else None)
        node = infer_main_graph(model, tables)["node"]
        ports = [*node.inputs, *node.outputs]
        results = run(
            model, {name: each.generate(name, sizes) for name, each in fed.items()}, map(get_tensor_name, ports)
        )
        assert_node_matches_runtime(
            node, dict(zip(ports, results, strict=True)), static=static, partial=case.partial, modeled=case.modeled
        )


@pytest.mark.parametrize("name", MODELS)
def test_inference_is_sound_for_every_tensor_of_a_model(name):
    case = MODELS[name]()
    graph = infer_main_graph(case.model)
    within = Frames(graph).get_context
    outer = [port for node in graph.sorted() if node.op != "variable" for port in node.outputs if not within(port)]
    assert all(graph[output.removesuffix(":0")].output.facts.shape for output in case.outputs)
    for feed in case.feeds:
        assert_inference_is_sound(
            dict(zip(outer, map(np.asarray, run(case.model, feed, map(get_tensor_name, outer))), strict=True))
        )
