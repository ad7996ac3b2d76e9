"""`convert` guards an op where its kernel's difference can be observed, and nowhere else."""

import numpy as np
import onnx
import pytest

import scopefuse
from tests.converters.models import graph_def, noise, ops, outputs, placeholder, tf2
from tests.zoo import run
from tests.zoo.libraries import keras, ort, tf
from tests.zoo.loop_forms import in_form

TAIL = np.linspace(-12, 3, 64, dtype=np.float32).reshape(8, 8)
ACTIVATIONS = {
    "sigmoid": lambda x: tf.sigmoid(x),
    "gelu": lambda x: tf2.nn.gelu(x),
    "silu": lambda x: x * tf.sigmoid(x),
}
OBSERVERS = {
    "output": lambda y: y,
    "sum": lambda y: tf.reduce_sum(tf.reshape(y * 3, [-1, 2]), 1),
    "reciprocal_of_product": lambda y: 1 / (y @ np.eye(8, dtype=np.float32)) + 1,
}


def convert(function, shape=(None, 8), dtype="float32", **options):
    source = graph_def(lambda: tf.identity(function(placeholder(shape=shape, dtype=dtype)), "y"))
    return source, scopefuse.convert(source, **options).model


@pytest.mark.parametrize("target", ["onnx", "onnxruntime", "function"])
@pytest.mark.parametrize(("activation", "observer"), list(zip(ACTIVATIONS, OBSERVERS, strict=True)))
def test_observed_tail_keeps_its_digits_beside_an_equal_layer(activation, observer, target):
    activate, observe = ACTIVATIONS[activation], OBSERVERS[observer]

    def build(x):
        return tf.concat([tf.reshape(activate(-x) + 100, [-1]), tf.reshape(observe(activate(x)), [-1])], 0)

    source, model = convert(build, target=target)
    np.testing.assert_allclose(outputs(model, TAIL)[0], run(source, {"x:0": TAIL}, ["y:0"])[0], rtol=2e-5)


def test_tail_is_observed_inside_a_wrapped_scope():
    def build(x):
        with tf.name_scope("head"):
            return tf.log(tf.sigmoid(x)) @ np.eye(8, dtype=np.float32) + 1

    source, model = convert(build, wrap=["head"])
    np.testing.assert_allclose(outputs(model, TAIL)[0], run(source, {"x:0": TAIL}, ["y:0"])[0], rtol=2e-5)


def test_closed_gate_of_a_recurrent_layer_keeps_its_digits_before_a_logarithm():
    layer = keras.layers.LSTM(4, return_sequences=True)
    layer.build((None, None, 8))
    # The output gate is sigmoid(-20), and the cell state is positive.
    layer.set_weights([noise(8, 16) / 100, noise(4, 16), np.repeat(np.float32([0, 0, 2, -20]), 4)])
    source = in_form("while", lambda x: tf.log(layer(x)), x=[None, None, 8])
    converted = scopefuse.convert(source, outputs=["y0:0"])
    assert "loses the digits" in converted.report.fusions[0].note
    expected = run(source, {"x:0": TAIL[None]}, ["y0:0"])[0]
    assert (expected < -20).all()
    np.testing.assert_allclose(outputs(converted.model, TAIL[None])[0], expected, rtol=2e-5)


def test_observed_gelu_is_still_one_op():
    assert "Gelu" in ops(convert(ACTIVATIONS["gelu"])[1])


@pytest.mark.parametrize(("activation", "op"), [("sigmoid", "Sigmoid"), ("gelu", "Gelu"), ("silu", "QuickGelu")])
def test_absorbed_tail_has_no_guard(activation, op):
    _, model = convert(lambda x: ACTIVATIONS[activation](x) @ noise(8, 8), target="onnxruntime")
    assert ops(model) == [op, "MatMul"]


def test_onnxruntime_fuses_a_silu_that_stays_inline(tmp_path):
    _, model = convert(lambda x: ACTIVATIONS["silu"](x) @ noise(8, 8))
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "optimised.onnx"), 4
    ort.InferenceSession(model.SerializeToString(), options)
    assert "QuickGelu" in ops(onnx.load(tmp_path / "optimised.onnx"))


def pool(x):
    return tf.nn.max_pool(x, 2, 2, "VALID")


@pytest.mark.parametrize(
    ("function", "shape", "is_guarded"),
    [
        (lambda x: pool(tf.nn.relu(tf.nn.conv2d(x, noise(1, 1, 2, 2), 1, "SAME"))), (None, 4, 4, 2), False),
        (lambda x: pool(tf.log(tf.nn.conv2d(x, noise(1, 1, 2, 2), 1, "SAME"))), (None, 4, 4, 2), True),
        (lambda x: tf.argmax(x @ noise(8, 8) + noise(8), 1), (None, 8), False),
        (lambda x: tf.argmax(x @ noise(8, 8), 0), (None, 8), True),
    ],
)
def test_extremum_is_guarded_only_beside_isolated_nan(function, shape, is_guarded):
    assert ("Where" in ops(convert(function, shape)[1])) == is_guarded


def test_count_has_no_guard():
    _, model = convert(lambda x: tf.reduce_sum(tf.cast(x > 0, tf.int32), 1))
    assert ops(model) == ["Greater", "Cast", "ReduceSum"]


@pytest.mark.parametrize("is_data_dependent", [False, True])
def test_old_reshape_is_guarded_only_if_the_data_can_empty_it(is_data_dependent):
    def build(x):
        x = tf.boolean_mask(x, x[:, 0] > 100) if is_data_dependent else x
        return tf.reshape(x, [2, 4, tf.shape(x)[0]])

    _, model = convert(build, opset=13)
    assert ("Tile" in ops(model)) == is_data_dependent
    assert outputs(model, TAIL)[0].shape == (2, 4, 0 if is_data_dependent else 8)
