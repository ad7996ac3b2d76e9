"""Loops whose inner tensors the gradients read."""

import numpy as np

import scopefuse
from tests.zoo import assert_same_outputs
from tests.zoo.data import noise
from tests.zoo.libraries import Lazy, keras, tf
from tests.zoo.recurrent import case, lstm

tf2 = Lazy("tensorflow")


def test_a_while_is_fused_with_its_accumulators_as_further_outputs(tmp_path):
    layer, module = keras.layers.LSTM(4, return_sequences=True), tf2.Module()
    layer.build((None, None, 3))
    module.weights = [weight.value for weight in layer.weights]

    @tf2.function(input_signature=[tf2.TensorSpec((None, None, 3))], autograph=False)
    def compute_gradients(x):
        with tf2.GradientTape() as tape:
            tape.watch(x)
            y = layer(x)
            loss = tf2.reduce_sum(y * y)
        return [y, *tape.gradient(loss, [x, *module.weights])]

    module.compute_gradients = compute_gradients
    tf2.saved_model.save(module, tmp_path / "original")
    fused = scopefuse.fuse(tmp_path / "original")
    assert [(fusion.result.op, fusion.became) for fusion in fused.report.fusions] == [("LSTM", "function")]
    fused.save(tmp_path / "fused")
    x, loaded = noise("x", [2, 5, 3], 1.0, 0.0, np.float32), tf2.saved_model.load(tmp_path / "fused")
    for actual, expected in zip(loaded.compute_gradients(x), compute_gradients(x), strict=True):
        assert np.any(expected)
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-7)


def test_a_frame_that_pushes_onto_stacks_keeps_its_loop_and_says_why():
    def build(x):
        cell = lstm()
        y, _ = tf.nn.dynamic_rnn(cell, x, dtype=tf.float32)
        return [y, *tf.gradients(tf.reduce_sum(y * y), [x, *cell.trainable_weights])]

    training = case("frames", build, {"LSTMCell": 1})
    model, report = scopefuse.fuse(training.model, outputs=training.outputs)
    assert report.counts == training.layers
    assert any("stacks for the gradients" in refusal.reason for refusal in report.refusals)
    assert_same_outputs(training, model)
