import numpy as np
import pytest

import scopefuse
from scopefuse import ScopefuseError
from tests.converters.models import assert_close, graph_def, layer_norm, names, noise, ops, outputs, placeholder
from tests.zoo import run
from tests.zoo.libraries import tf

X = noise(3, 8)


@pytest.fixture(scope="module")
def halves():
    def build():
        first, second = tf.split(placeholder(shape=(None, 16)), 2, 1, name="split")
        scale = tf.placeholder_with_default(2.0, (), "scale")
        tf.add(tf.negative(first, "negated"), second * scale, "y")
        tf.summary.scalar("scale", tf.reduce_sum(first))

    return graph_def(build)


def test_inputs_and_outputs_are_inferred(halves):
    model, _ = scopefuse.convert(halves)
    assert names(model) == [["x:0", "scale:0"], ["y:0"]]
    assert_close(run(model, {"x:0": np.hstack([X, X])}, ["y:0"])[0], X)


def test_any_tensor_can_be_an_input_and_unlisted_defaults_are_used(halves):
    model, _ = scopefuse.convert(halves, inputs=["negated", "split:1"], outputs="y")
    assert names(model) == [["negated:0", "split:1"], ["y:0"]]
    assert_close(outputs(model, X, X * 3)[0], X * 7)


def test_one_tensor_can_go_by_several_names(halves):
    settings = {"rename_inputs": ["source"], "rename_outputs": ["same", "minus"]}
    model, _ = scopefuse.convert(halves, inputs="x", outputs=["x", "negated"], **settings)
    assert names(model) == [["source"], ["same", "minus"]]
    same, minus = outputs(model, x := np.hstack([X, X]))
    assert_close(same, x)
    assert_close(minus, -X)


@pytest.mark.parametrize("settings", [{"inputs": ["x:0[-1,8]"]}, {"input_shapes": {"x": ["batch", 8]}}])
def test_an_input_of_unknown_rank_needs_a_shape(settings):
    shapeless = graph_def(lambda: tf.identity(layer_norm(placeholder(shape=None)), "y"))
    with pytest.raises(ScopefuseError, match="needs the rank of input x:0"):
        scopefuse.convert(shapeless)
    model, _ = scopefuse.convert(shapeless, **settings)
    assert "LayerNormalization" in ops(model)
    assert [dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim] == [0, 8]


def test_a_rate_of_unknown_rank_is_a_scalar():
    model, _ = scopefuse.convert(graph_def(lambda: placeholder() * placeholder("rate", None)))
    assert model.graph.input[1].type.tensor_type.HasField("shape")
    assert_close(outputs(model, X, np.array(3, np.float32))[0], X * 3)


def test_channels_first_needs_no_transposes_around_fused_layers():
    def build():
        x = placeholder(shape=(None, 5, 6, 3))
        for _ in range(2):
            x = tf.nn.conv2d(x, noise(3, 3, 3, 3), 1, "SAME")
            mean, variance = tf.nn.moments(x, [1, 2], keep_dims=True)
            x = tf.nn.silu((x - mean) * tf.rsqrt(variance + 1e-3) * noise(3) + noise(3))
        tf.identity(x, "y")

    source, x = graph_def(build), noise(2, 5, 6, 3)
    converted = scopefuse.convert(source, outputs="y", inputs_as_nchw="x:0", outputs_as_nchw="y", rename_inputs="image")
    assert "Transpose" not in ops(converted.model) and ops(converted.model).count("InstanceNormalization") == 2
    (actual,), (expected,) = outputs(converted.model, x.transpose(0, 3, 1, 2)), run(source, {"x:0": x}, ["y:0"])
    assert_close(actual.transpose(0, 2, 3, 1), expected)
    assert [difference.acceptable for difference in converted.check()] == [True]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"outputs": "nope"}, "no tensor named 'nope'"),
        ({"outputs": "y:3"}, "no such output"),
        ({"inputs": "negated"}, "need x:0, which is not among the inputs"),
        ({"rename_inputs": ["a", "a"]}, "one new name of its own"),
        ({"rename_outputs": "x:0"}, "names both an input and an output"),
        ({"rename_outputs": "negated:0"}, "another tensor has that name"),
        ({"inputs_as_nchw": "x"}, "rank is not known to be 4"),
        ({"inputs_as_nchw": "z"}, "z cannot be made NCHW"),
        ({"opset": 99}, "opset must be from"),
        ({"signature": "s"}, "the model has none"),
        ({"tag": "serve"}, "only a SavedModel"),
    ],
)
def test_bad_settings_get_a_clear_error(halves, settings, message):
    with pytest.raises(ScopefuseError, match=message):
        scopefuse.convert(halves, **settings)
