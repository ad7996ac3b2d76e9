"""Sizes, values and orders of execution that a probe would not meet by chance."""

import numpy as np
import pytest
import tensorflow as tf
from onnx import TensorProto, helper

import scopefuse
from scopefuse.api import open_model
from scopefuse.registry import Registry
from scopefuse.testing import build
from scopefuse.verification.guards import create_test_shapes
from scopefuse.verification.input_generation import InputGenerator
from tests.plugins.nn.judge import fuse_everywhere
from tests.zoo.data import noise
from tests.zoo.onnx_builder import Graph, attention


def feed(**shapes):
    return {name: noise(name, shape, 1.0, 0.0, np.float32) for name, shape in shapes.items()}


def standardised(g, x, axes):
    centred = x - g.ReduceMean(x, axes=axes)
    return centred / g.Sqrt(g.ReduceMean(centred * centred, axes=axes) + 1e-3)


def cross_attention(g, x, memory, mask):
    return g.Softmax(x @ g.Transpose(memory, perm=[0, 2, 1]) + mask, axis=-1) @ memory


def test_a_narrow_window_between_thresholds_is_seen():
    g = Graph()
    x = g.input("x", ["b", 16])
    outside = g.Cast(g.Or(g.Less(x, 5.0), g.Greater(x, 5.01)), to=TensorProto.FLOAT)
    case = g.case(x * g.Sigmoid(x) * outside, feeds=[{"x": np.full((1, 16), 5.005, np.float32)}])
    fuse_everywhere(case, "Silu", native=("onnxruntime",))


def test_an_activation_that_broadcasts_keeps_doing_so():
    g = Graph()
    x = g.input("x", ["b", "n"])
    fuse_everywhere(g.case(x * np.ones(16, np.float32) * g.Sigmoid(x), feeds=[feed(x=(2, 1))]), "Silu", native=())


def test_a_count_that_is_right_at_small_sizes_alone():
    g = Graph()
    x = g.input("x", ["b", "n"])
    n = g.Gather(g.Shape(x), [1])
    count = g.Cast(n + (n - [2]) * (n - [3]) * (n - [4]) * (n - [5]), to=TensorProto.FLOAT)
    y = x / g.Sqrt(g.ReduceSum(x * x, [1]) / count + 1e-3)
    fuse_everywhere(g.case(y, feeds=[feed(x=(2, 9))]), "RMSNorm", count=0)


def test_gelu_of_a_scalar():
    g = Graph()
    x = g.input("x", [])
    y = x * 0.5 * (g.Tanh((x + x * x * x * 0.044715) * 0.7978845608) + 1.0)
    fuse_everywhere(g.case(y, feeds=[{"x": np.array(0.7, np.float32)}]), "Gelu", native=("onnx",))


def test_a_dynamic_scale_may_hold_one_value_for_all_channels():
    g = Graph()
    y = standardised(g, g.input("x", ["b", 4, 5, 3]), [2, 3]) * g.input("scale", ["c", 1, 1])
    fuse_everywhere(g.case(y, feeds=[feed(x=(2, 4, 5, 3), scale=(c, 1, 1)) for c in (1, 4)]), "InstanceNorm")


def test_a_norm_without_weights_over_a_dynamic_axis():
    g = Graph()
    y = standardised(g, g.input("x", ["b", "n"]), [1])
    fuse_everywhere(g.case(y, feeds=[feed(x=(2, n)) for n in (1, 9)]), "LayerNorm")


def test_a_batch_norm_far_from_zero_keeps_its_digits():
    g = Graph()
    mean, variance = g.weight("mean", (16,), 1e5), g.weight("variance", (16,), 2.0)
    y = (g.input("x", ["b", 16]) - mean) / g.Sqrt(variance + 1e-3)
    fuse_everywhere(g.case(y, feeds=[{"x": feed(x=(3, 16))["x"] + np.float32(1e5)}]), "BatchNorm", native=())


@pytest.mark.parametrize("queries, memories", [(3, 1), (1, 3)])
@pytest.mark.usefixtures("ignore_attention_costs")
def test_attention_broadcasts_a_batch_of_one(queries, memories):
    g = Graph()
    y = cross_attention(g, g.input("x", ["b", "t", 8]), g.input("memory", ["c", "s", 8]), g.input("mask", ["s"]))
    fuse_everywhere(g.case(y, feeds=[feed(x=(queries, 2, 8), memory=(memories, 5, 8), mask=(5,))]), "Attention")


def test_a_mask_with_more_axes_than_the_scores():
    g = Graph()
    scores = g.input("q", ["t", 8]) @ g.input("k", [8, "s"]) + g.input("bias", ["b", "t", "s"])
    y = g.Softmax(scores, axis=-1) @ g.input("v", ["b", "s", 4])
    case = g.case(y, feeds=[feed(q=(3, 8), k=(8, 5), bias=(2, 3, 5), v=(2, 5, 4))])
    fuse_everywhere(case, "Attention", native=())


@pytest.mark.usefixtures("ignore_attention_costs")
def test_a_dynamic_batch_of_one_meets_a_static_batch():
    g = Graph()
    y = cross_attention(g, g.input("x", ["b", "t", 8]), g.input("memory", [3, "s", 8]), g.input("mask", ["s"]))
    fuse_everywhere(g.case(y, feeds=[feed(x=(1, 2, 8), memory=(3, 5, 8), mask=(5,))]), "Attention")


@pytest.mark.usefixtures("ignore_attention_costs")
def test_a_temperature_on_queries_with_two_dynamic_batch_axes():
    g = Graph()
    scores = g.input("q", ["w", 3, 8]) @ g.input("k", ["b", 1, 8, 5]) * g.input("temperature", [1])
    y = g.Softmax(scores, axis=-1) @ g.input("v", ["b", 1, 5, 4])
    case = g.case(y, feeds=[feed(q=(6, 3, 8), k=(2, 1, 8, 5), v=(2, 1, 5, 4), temperature=(1,))])
    fuse_everywhere(case, "Attention")


@pytest.mark.usefixtures("ignore_attention_costs")
def test_two_lengths_that_share_a_name():
    g = Graph()
    memory, mask, x = g.input("memory", ["b", "n", 8]), g.input("mask", ["b", 1, "n"]), g.input("x", ["b", "n", 8])
    y = cross_attention(g, x * 0.5, memory, mask)
    fuse_everywhere(g.case(y, feeds=[feed(x=(2, 3, 8), memory=(2, 5, 8), mask=(2, 1, 5))]), "Attention")


def test_declarations_from_before_the_inputs_were_made_dynamic():
    g = Graph()
    active = g.Relu(g.input("x", ["b", "n", 16]))
    kept = g.Compress(active, g.input("keep", ["n"], bool), axis=1)
    y, _ = attention(g, kept, lambda scores: scores + g.input("bias", [1]))
    case = g.case(y, feeds=[{**feed(x=(3, 7, 16), bias=(1,)), "keep": np.arange(7) > 0}])
    for value, shape in ((active, [2, 5, 16]), (kept, [2, 4, 16])):
        case.model.graph.value_info.append(helper.make_tensor_value_info(value.name, TensorProto.FLOAT, shape))
    fuse_everywhere(case, "Attention", native=("onnxruntime",))


def test_an_output_without_a_reference_is_refused():
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder("float32", [1, 6, 8, 1], "x")
        tf.compat.v1.nn.fused_batch_norm(x, tf.ones(6), tf.zeros(6), data_format="NCHW", name="norm")
    main = open_model(graph.as_graph_def(add_shapes=True), Registry([], []), ["norm:0"]).main
    norm = main["norm"]
    shapes = create_test_shapes(region := scopefuse.Region([norm], norm.operands, norm.outputs[:3]))
    with pytest.raises(scopefuse.Refusal, match="output 1 of norm has no reference"):
        scopefuse.Interpreter(region, shapes=shapes).run(InputGenerator(shapes).draw())


def test_a_write_still_waits_for_the_layer_when_grappler_inlines_it():
    v1, data = tf.compat.v1, feed(x=(2, 8))["x"]
    with tf.Graph().as_default() as graph:
        x, scale = v1.placeholder("float32", [None, 8], "x"), tf.Variable(np.ones(8, np.float32))
        with tf.control_dependencies([scale.assign(tf.reduce_sum(x, 0))]):
            y = x * tf.math.rsqrt(tf.reduce_mean(x * x, -1, True) + 1e-3) * scale
        with tf.control_dependencies([y]):
            outputs = [y.name, scale.assign_add(np.ones(8, np.float32)).read_value().name]
    model, report = scopefuse.fuse(graph.as_graph_def(), outputs=outputs)
    assert [result.op for result in report.results] == ["RMSNorm"]
    (function,) = model.library.function
    assert [*function.control_ret.values()] == [function.ret["output_0"].partition(":")[0]]
    with tf.Graph().as_default(), v1.Session() as session:
        tf.import_graph_def(model, name="")
        found, _ = session.run(outputs, {"x:0": data})
    np.testing.assert_allclose(found, data / np.sqrt((data**2).mean(-1, keepdims=True) + 1e-3) * data.sum(0), 1e-5)


def test_a_silu_of_an_exponential_keeps_its_tail():
    x = np.float32([-12, -20, -40, -80])
    fused = scopefuse.fuse(build(lambda x: x / (1 + np.exp(-x)), x=(4,)), target="onnxruntime")
    assert fused.report.counts == {"Silu": 1}
    np.testing.assert_allclose(fused.run({"x": x})["y"], x * np.exp(x.astype(float)), rtol=1e-4)
