"""MetaGraphs and TF1 SavedModels, verified with TensorFlow's own importer."""

from contextlib import contextmanager

import numpy as np
import pytest

import scopefuse
from scopefuse.errors import ModelError
from tests.zoo.data import noise
from tests.zoo.libraries import tf
from tests.zoo.tf_builder import gelu, layer_norm

FEED = {"x:0": noise("x", (3, 8), 1.0)}


@contextmanager
def session(*, v1_control_flow=True):
    was_v2 = tf.control_flow_v2_enabled()
    (tf.disable_control_flow_v2 if v1_control_flow else tf.enable_control_flow_v2)()
    try:
        with tf.Graph().as_default(), tf.Session() as opened:
            yield opened
    finally:
        (tf.enable_control_flow_v2 if was_v2 else tf.disable_control_flow_v2)()


def placeholder():
    return tf.placeholder(tf.float32, [None, 8], "x")


def variables(resource=False):
    return [tf.Variable(noise(name, (8,), 0.3, 1.0), name=name, use_resource=resource) for name in ("gain", "bias")]


def repeat(step, x):
    return tf.while_loop(lambda i, _: i < 2, lambda i, h: (i + 1, step(h)), (0, x))[1]


def checkpoint(directory, build):
    """Save `y = build(x)` as `model`, and return y."""
    with session() as running:
        tf.identity(build(placeholder()), "y")
        running.run(tf.global_variables_initializer())
        tf.train.Saver().save(running, str(directory / "model"))
        return running.run("y:0", FEED)


@contextmanager
def restore_session(directory, **settings):
    fused = scopefuse.fuse(directory / "model.meta", **settings)
    (directory / "out").mkdir()
    fused.save(directory / "out/fused.meta")
    with session() as running:
        tf.train.import_meta_graph(str(directory / "out/fused.meta")).restore(running, str(directory / "out/fused"))
        yield running, fused.report


@pytest.mark.parametrize("resource", [False, True])
def test_variables_stay_trainable(tmp_path, resource):
    def build(x):
        y = layer_norm(x, weights=variables(resource))
        tf.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_sum(tf.sin(y)))
        return y

    before = checkpoint(tmp_path, build)
    with session() as running:
        tf.train.import_meta_graph(str(tmp_path / "model.meta")).restore(running, str(tmp_path / "model"))
        running.run(tf.get_collection("train_op"), FEED)
        after = running.run("y:0", FEED)
    with restore_session(tmp_path, outputs=["y"]) as (running, report):
        assert report.counts["LayerNorm"] == 1
        np.testing.assert_allclose(running.run("y:0", FEED), before, atol=1e-5)
        assert [running.run(each.value()).shape for each in tf.trainable_variables()] == [(8,), (8,)]
        running.run(tf.get_collection("train_op"), FEED)
        np.testing.assert_allclose(running.run("y:0", FEED), after, atol=1e-5)


def test_a_collection_keeps_a_tensor_from_inside_a_layer(tmp_path):
    def noted(variance):
        tf.add_to_collection("watched", variance)
        return variance

    checkpoint(tmp_path, lambda x: layer_norm(x, weights=variables(), on_variance=noted))
    with restore_session(tmp_path, outputs=["y"]) as (running, report):
        assert report.counts == {"LayerNorm": 1}
        (variance,) = running.run(tf.get_collection("watched"), FEED)
        np.testing.assert_allclose(variance, FEED["x:0"].var(-1, keepdims=True), rtol=1e-4)


def nested(x):
    weights = variables()

    def step(h):
        with tf.name_scope("inner"):
            h = tf.identity(repeat(gelu, h))
        return tf.cond(tf.size(h) > 1, lambda: layer_norm(h, weights=weights), lambda: h)

    return repeat(step, x)


@pytest.mark.parametrize(("wrap", "contexts"), [([], 2), (["while/inner"], 1)])
def test_context_collections_list_the_remaining_nodes(tmp_path, wrap, contexts):
    expected = checkpoint(tmp_path, nested)
    with restore_session(tmp_path, wrap=wrap) as (running, report):
        assert len(report.fusions) == 2
        np.testing.assert_allclose(running.run("y:0", FEED), expected, atol=1e-5)
        (loop,) = tf.get_collection("while_context")
        assert 1 + sum(each.HasField("while_ctxt") for each in loop.to_proto().nested_contexts) == contexts
        calls = [op for op in running.graph.get_operations() if op.type.endswith("PartitionedCall")]
        assert calls and all(op._get_control_flow_context() for op in calls)


def test_the_checkpoint_of_the_input_is_never_overwritten(tmp_path):
    checkpoint(tmp_path, lambda x: layer_norm(x, weights=variables()))
    fused = scopefuse.fuse(tmp_path / "model.meta")
    for name in ("model.meta", "model", "model.index"):
        with pytest.raises(ModelError, match="overwrite the input"):
            fused.save(tmp_path / name)


def test_a_meta_graph_is_detected_by_its_content(tmp_path):
    checkpoint(tmp_path, lambda x: layer_norm(x, weights=variables()))
    content = (tmp_path / "model.meta").read_bytes()
    message = scopefuse.fuse(tf.MetaGraphDef.FromString(content)).model
    assert tf.MetaGraphDef.FromString(scopefuse.fuse(content).model) == message
    assert scopefuse.fuse(str(tf.MetaGraphDef.FromString(content)).encode()).report.counts == {"LayerNorm": 1}
    assert "PartitionedCall" in {op.name for op in message.meta_info_def.stripped_op_list.op}


def save_v1(directory, build, tags=("serve",)):
    """`build` maps x to a signature's inputs and its output."""
    with session() as running:
        builder = tf.saved_model.Builder(str(directory))
        inputs, y = build(placeholder())
        running.run(tf.global_variables_initializer())
        signatures = {"serving_default": tf.saved_model.predict_signature_def(inputs, {"y": y})}
        builder.add_meta_graph_and_variables(running, tags[:1], signatures)
        for tag in tags[1:]:
            builder.add_meta_graph([tag], signatures)
        builder.save()


def serve_v1(directory, feed, tag="serve"):
    with session() as running:
        signature = tf.saved_model.load(running, [tag], str(directory)).signature_def["serving_default"]
        return running.run(signature.outputs["y"].name, {signature.inputs[key].name: feed[key] for key in feed})


def test_every_meta_graph_of_a_saved_model_is_fused_and_one_is_reported(tmp_path):
    save_v1(tmp_path / "in", lambda x: ({"x": x}, layer_norm(x, weights=variables())), ["train", "serve"])
    fused, feed = scopefuse.fuse(tmp_path / "in"), {"x": FEED["x:0"]}
    fused.save(tmp_path / "out")
    assert fused.report.counts == {"LayerNorm": 1}
    assert [len(meta.graph_def.library.function) for meta in fused.model.meta_graphs] == [1, 1]
    for tag in ("train", "serve"):
        np.testing.assert_allclose(serve_v1(tmp_path / "out", feed, tag), serve_v1(tmp_path / "in", feed, tag), 1e-4)


def test_a_constant_that_a_signature_feeds_is_an_input(tmp_path):
    def build(x):
        epsilon = tf.constant(1e-5)
        return {"x": x, "epsilon": epsilon}, layer_norm(x, weights=variables(), epsilon=epsilon)

    save_v1(tmp_path / "in", build)
    scopefuse.fuse(tmp_path / "in").save(tmp_path / "out")
    feed = {"x": FEED["x:0"], "epsilon": 3.0}
    np.testing.assert_allclose(serve_v1(tmp_path / "out", feed), serve_v1(tmp_path / "in", feed), 1e-4)


def test_an_input_shape_accepts_the_signature_key(tmp_path):
    save_v1(tmp_path / "in", lambda x: ({"tokens": x}, layer_norm(x, weights=variables())))
    (meta,) = scopefuse.fuse(tmp_path / "in", input_shapes={"tokens": [3, 8]}).model.meta_graphs
    assert [dim.size for dim in meta.signature_def["serving_default"].inputs["tokens"].tensor_shape.dim] == [3, 8]


def gradient(graph_def):
    with session() as running:
        x, y = tf.import_graph_def(graph_def, return_elements=["x:0", "y:0"], name="")
        return running.run(tf.gradients(tf.sin(y), x)[0], FEED)


def wrapped(layer, *, v1_control_flow=True):
    with session(v1_control_flow=v1_control_flow) as running:
        x = placeholder()
        with tf.name_scope("layer"):
            y = layer(x) * 2
        tf.identity(y, "y")
        original = running.graph.as_graph_def()
    fused, report = scopefuse.fuse(original, wrap=["layer"])
    assert len(report.fusions) == 1
    return original, fused


def test_a_gradient_through_primitive_ops_is_correct():
    original, fused = wrapped(lambda x: tf.tanh(x) * tf.stop_gradient(x))
    np.testing.assert_allclose(gradient(fused), gradient(original), atol=1e-5)


@pytest.mark.parametrize(
    ("layer", "v1_control_flow"),
    [
        (lambda x: repeat(tf.tanh, x), True),
        (lambda x: repeat(tf.tanh, x), False),
        (lambda x: x - tf.reduce_max(x, 1, keepdims=True), True),
        (lambda x: tf.custom_gradient(lambda x: (x * x, lambda upstream: upstream))(x), True),
    ],
)
def test_a_gradient_that_would_be_wrong_raises(layer, v1_control_flow):
    with pytest.raises(LookupError, match="before it is fused"):
        gradient(wrapped(layer, v1_control_flow=v1_control_flow)[1])
