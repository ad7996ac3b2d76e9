"""Errors, loops and branches in the adapter. test_op_sweep.py covers the individual ops."""

from importlib import import_module

import numpy as np
import pytest

import scopefuse
from scopefuse import ScopefuseError
from tests.converters.models import assert_close, graph_def, layer_norm, noise, ops, outputs, placeholder, tf2
from tests.zoo import run
from tests.zoo.libraries import freezing, keras, tf
from tests.zoo.recurrent import cells


def build_scoped_graph(op):
    def build():
        x = placeholder()
        with tf.name_scope("encoder/odd"):
            tf.identity(op(x))

    return graph_def(build)


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (tf.lgamma, "Lgamma encoder/odd/Lgamma in scope encoder/odd: it has no exact ONNX translation"),
        (lambda x: tf.py_func(np.sin, [x], tf.float32), "PyFunc encoder/odd/PyFunc in scope encoder/odd: it runs"),
        (lambda x: tf.cond(x[0, 0] > 0, lambda: tf.digamma(x), lambda: x), "cannot convert Digamma"),
        (lambda x: tf.erf(tf.cast(x, tf.float64)), "the converted model is not valid: .*Erf"),
    ],
)
def test_no_success_is_reported_for_a_bad_model(op, message):
    with pytest.raises(ScopefuseError, match=message):
        scopefuse.convert(build_scoped_graph(op))


@pytest.mark.parametrize("steps", [None, 5])
@pytest.mark.parametrize(
    ("cell", "reason"),
    [({"cell_clip": 0.1}, "clip"), ({"num_proj": 3}, "ONNX's LSTM has no projection")],
)
def test_a_v1_loop_with_no_exact_op_stays_a_loop(cell, reason, steps):
    with tf.Graph().as_default() as graph, tf.Session() as session:
        x, lengths = placeholder(shape=(None, steps, 8)), tf.placeholder(tf.int32, [None], "lengths")
        y, _ = tf.nn.dynamic_rnn(cells.LSTMCell(4, **cell), x, lengths, dtype=tf.float32)
        session.run(tf.global_variables_initializer())
        source = tf.graph_util.convert_variables_to_constants(session, graph.as_graph_def(), [y.op.name])
    model, report = scopefuse.convert(source, outputs=y.name)
    assert "Loop" in ops(model)
    reasons = [*(refusal.reason for refusal in report.refusals), *(fusion.note for fusion in report.fusions)]
    assert any(reason in text for text in reasons), reasons
    feed = {"x:0": noise(2, 5, 8), "lengths:0": np.array([3, 1], np.int32)}
    assert_close(*(run(item, feed, [y.name])[0] for item in (model, source)))


@pytest.mark.parametrize("grows", [False, True])
def test_a_loop_that_ends_early_gives_as_many_rows_as_tensorflow(grows):
    @tf2.function(autograph=False)
    def doubling(x):
        rows = tf2.TensorArray(tf.float32, 1 + 5 * (not grows), dynamic_size=grows, element_shape=[2])
        step = lambda i, x, rows: (i + 1, x * 2, rows.write(i, x))  # noqa: E731
        return tf2.while_loop(lambda i, x, _: x[0] < 5, step, (0, x, rows))[2].stack()

    x = np.array([1, 3], np.float32)
    model, _ = scopefuse.convert(doubling, input_signature=tf2.TensorSpec([2]))
    np.testing.assert_array_equal(outputs(model, x)[0], doubling(x), strict=True)


@pytest.mark.parametrize("frames", [False, True])
def test_a_loop_that_fills_its_rows_backwards_is_refused(frames, monkeypatch):
    monkeypatch.setattr(import_module("tensorflow.python.ops.control_flow_util"), "ENABLE_CONTROL_FLOW_V2", not frames)

    def build():
        x, rows = placeholder(shape=[2]), tf.TensorArray(tf.float32, 3, element_shape=[2])
        tf.while_loop(lambda i, *_: i < 3, lambda i, x, r: (i + 1, x * 2, r.write(2 - i, x)), (0, x, rows))[2].stack()

    with pytest.raises(ScopefuseError, match="fill their rows in order"):
        scopefuse.convert(graph_def(build))


def test_layers_in_branches_and_bodies_whose_names_clash():
    @tf2.function(autograph=False)
    def model(x):
        def step(i, x):
            with tf2.name_scope(""):
                return i + 1, tf2.cond(i > 0, lambda: layer_norm(x), lambda: x * tf2.sigmoid(x)) + x

        return tf2.while_loop(lambda i, _: i < 3, step, (0, x + 1))[1]

    converted = scopefuse.convert(model, input_signature=tf2.TensorSpec([None, 8]))
    assert converted.report.counts == {"LayerNorm": 1, "Silu": 1}
    assert_close(outputs(converted.model, noise(2, 8))[0], model(noise(2, 8)))


def test_a_reshape_is_not_merged_with_one_whose_sizes_it_keeps():
    def build():
        x = placeholder(shape=(None, None, 2, 4))
        merged = tf.reshape(x, tf.unstack(placeholder("sizes", [3], tf.int32)))
        sizes = tf.shape(merged)
        tf.reshape(merged, [sizes[0] * sizes[1], sizes[2]], "y")

    x = noise(2, 3, 2, 4)
    (y,) = outputs(scopefuse.convert(graph_def(build), outputs="y").model, x, np.array([2, 3, 8], np.int32))
    assert_close(y, x.reshape(6, 8))


def test_a_float64_mean_does_not_become_pooling():
    source = graph_def(lambda: tf.reduce_mean(placeholder(shape=(2, 3, 4), dtype="float64"), [2], keepdims=True))
    x = noise(2, 3, 4).astype(np.float64)
    assert_close(outputs(scopefuse.convert(source).model, x)[0], x.mean(2, keepdims=True))


def scan_twice(x):
    def run_inner_loop(state, row):
        columns = tf2.map_fn(lambda item: tf2.cond(item[0] > 0, lambda: item * 2, lambda: item - 1), row)
        return tf2.tanh(state + columns)

    return tf2.scan(run_inner_loop, x, tf2.zeros_like(x[0]))


def stop_early(x):
    def write_row(index, rows):
        return index + 1, rows.write(index, x[index] * 2)

    rows = tf2.TensorArray(tf2.float32, tf2.shape(x)[0], element_shape=[5, 8])
    return tf2.while_loop(lambda index, _: index < 2, write_row, [0, rows])[1].stack()


LOWERED_LOOPS = {
    "softplus": lambda: keras.layers.SimpleRNN(3, activation="softplus"),
    "relu": lambda: keras.layers.LSTM(3, activation="relu", return_sequences=True),
    "bidirectional": lambda: keras.layers.Bidirectional(keras.layers.GRU(3, recurrent_activation="hard_sigmoid")),
    "nested": lambda: scan_twice,
    "stops early": lambda: stop_early,
}


@pytest.mark.parametrize("name", LOWERED_LOOPS)
def test_a_lowered_loop_with_tensor_lists_converts(name):
    layer, x = LOWERED_LOOPS[name](), noise(3, 5, 8)
    traced = tf2.function(lambda x: layer(x)).get_concrete_function(tf2.TensorSpec([None, 5, 8]))
    source = freezing.convert_variables_to_constants_v2(traced).graph.as_graph_def()
    assert "LoopCond" in {node.op for node in source.node}
    (y,) = outputs(scopefuse.convert(source, outputs="Identity").model, x)
    assert_close(y, traced(tf2.constant(x)).numpy())


@pytest.mark.parametrize("target", ["onnx", "function"])
def test_a_refused_layer_does_not_affect_the_adjacent_layer(target):
    x = keras.Input((None, 8))
    source = keras.Model(x, keras.layers.GRU(3)(keras.layers.GRU(4, activation="softplus", return_sequences=True)(x)))
    model, report = scopefuse.convert(source, target=target, input_signature=tf2.TensorSpec([None, None, 8]))
    assert [fusion.became for fusion in report.fusions] == ["inline" if target == "onnx" else target, target]
    assert_close(outputs(model, noise(2, 5, 8))[0], source(noise(2, 5, 8)))


def test_an_unfused_gelu_uses_erf():
    model, _ = scopefuse.convert(graph_def(lambda: tf2.nn.gelu(placeholder()) @ noise(8, 8)), opset=13)
    assert "Erf" in ops(model)
    assert "Exp" not in ops(model)


@pytest.mark.parametrize(("kernel_shape", "expected"), [((3, 3, 8, 8), "Gelu"), ((8, 8), "BiasGelu")])
def test_a_convolution_keeps_its_bias_before_a_gelu(kernel_shape, expected):
    def build():
        x, kernel = placeholder(shape=(1, 6, 6, 8)), noise(*kernel_shape)
        x = tf.nn.bias_add(tf.nn.conv2d(x, kernel, 1, "SAME") if kernel.ndim == 4 else x @ kernel, noise(8))
        tf.nn.conv2d(0.5 * x * (1 + tf.erf(x / 2**0.5)), noise(3, 3, 8, 8), 1, "SAME", name="y")

    types = [node.op_type for node in scopefuse.convert(graph_def(build), target="onnxruntime").model.graph.node]
    assert expected in types
    assert types.count("Transpose") == 2
