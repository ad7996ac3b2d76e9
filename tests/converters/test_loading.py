"""Every kind of model, with its variables frozen and its tensors named as tf2onnx names them."""

from itertools import product
from pathlib import Path

import numpy as np
import pytest

import scopefuse
from scopefuse import ScopefuseError
from tests.converters.models import assert_close, graph_def, layer_norm, names, noise, ops, outputs, placeholder, tf2
from tests.plugins.nn.judge import types
from tests.zoo.libraries import keras, tf, tf_keras

X = noise(3, 8)


def dense(x, resource=True):
    return tf.identity(layer_norm(x @ tf.Variable(noise(8, 8), name="w", use_resource=resource)), "y")


@pytest.mark.parametrize("resource", [False, True])
def test_a_meta_graph_takes_its_checkpoint_and_leaves_its_training_behind(tmp_path, resource):
    with tf.Graph().as_default(), tf.Session() as session:
        y = dense(placeholder(), resource)
        tf.train.AdamOptimizer().minimize(tf.reduce_sum(y * y))
        session.run(tf.global_variables_initializer())
        expected = session.run(y, {"x:0": X})
        tf.train.Saver().save(session, str(tmp_path / "model"))
    model, report = scopefuse.convert(tmp_path / "model.meta", outputs="y")
    assert names(model) == [["x:0"], ["y:0"]]
    assert report.counts == {"LayerNorm": 1}
    assert_close(outputs(model, X)[0], expected)

    (tmp_path / "model.index").unlink()
    with pytest.raises(ScopefuseError, match=r"model\.index.* is missing"):
        scopefuse.convert(tmp_path / "model.meta", outputs="y")


def test_a_graph_def_has_no_values_for_its_variables():
    with pytest.raises(ScopefuseError, match=r"w is a variable .* convert the MetaGraph"):
        scopefuse.convert(graph_def(lambda: dense(placeholder())))


def test_a_saved_model_goes_by_its_tags_and_signatures(tmp_path):
    builder = tf.saved_model.Builder(str(tmp_path / "saved"))
    with tf.Graph().as_default(), tf.Session() as session:
        y = dense(x := placeholder())
        describe = tf.saved_model.predict_signature_def
        signatures = {"plain": describe({"features": x}, {"scores": y}), "negated": describe({"a": x}, {"b": -y})}
        session.run(tf.global_variables_initializer())
        expected = session.run(y, {x: X})
        builder.add_meta_graph_and_variables(session, ["train"])
        builder.add_meta_graph(["serve", "gpu"], signatures)
    builder.save()
    with pytest.raises(ScopefuseError, match="--tag one of: train; gpu,serve"):
        scopefuse.convert(tmp_path / "saved")
    with pytest.raises(ScopefuseError, match="--signature one of: negated, plain"):
        scopefuse.convert(tmp_path / "saved", tag=["serve", "gpu"])
    model, _ = scopefuse.convert(tmp_path / "saved", tag=["serve", "gpu"], signature="negated")
    assert names(model) == [["a"], ["b"]]
    assert_close(outputs(model, X)[0], -expected)


def test_a_saved_model_keeps_its_lookup_table(tmp_path):
    module = tf2.Module()
    module.table = tf2.lookup.StaticHashTable(
        tf2.lookup.KeyValueTensorInitializer(["a", "b"], np.array([4, 7], np.int64)), -1
    )
    find = tf2.function(lambda words: {"ids": module.table.lookup(words)}, autograph=False)
    tf2.saved_model.save(module, str(tmp_path), find.get_concrete_function(tf2.TensorSpec([None], tf.string)))
    model, _ = scopefuse.convert(tmp_path)
    assert outputs(model, np.array(["b", "z", "a"], object))[0].tolist() == [7, -1, 4]


@pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras3", "keras2"])
def test_a_keras_model_keeps_its_names_and_its_grouped_convolution(k):
    image, shift = k.Input((6, 6, 4), name="image"), k.Input((4,), name="shift")
    features = k.layers.Conv2D(4, 3, groups=2, activation="gelu", name="features")(image)
    total = k.layers.Add(name="total")([k.layers.GlobalAveragePooling2D()(features), k.layers.Dropout(0.5)(shift)])
    source, arrays = k.Model([image, shift], [total, features]), [noise(2, 6, 6, 4), noise(2, 4)]
    model, report = scopefuse.convert(source)
    assert names(model) == [["image", "shift"], ["total", "features"]]
    assert report.counts == {"Gelu": 1}
    for actual, expected in zip(outputs(model, *arrays), source(arrays), strict=True):
        assert_close(actual, expected)


def test_keras_inputs_and_outputs_may_be_dicts():
    inputs = {name: keras.Input((8,), name=name) for name in "ba"}
    source = keras.Model(inputs, {"z": inputs["a"] - inputs["b"], "c": inputs["a"] * 2})
    model, _ = scopefuse.convert(source)
    assert names(model) == [["a", "b"], ["c", "z"]]
    assert_close(outputs(model, X, X * 3), [X * 2, X * -2])


def test_a_masked_recurrent_saved_model_becomes_one_op_per_layer(tmp_path):
    ids = keras.Input((None,), dtype="int32")
    hidden = keras.layers.LSTM(4, return_sequences=True)(keras.layers.Embedding(9, 4, mask_zero=True)(ids))
    source, holes = keras.Model(ids, keras.layers.GRU(3)(hidden)), np.array([[0, 3, 0, 5], [0, 0, 0, 0]], np.int32)
    source.export(tmp_path, verbose=False)
    converted = scopefuse.convert(tmp_path)
    assert [op for op in types(converted.model) if op in ("LSTM", "GRU", "Loop")] == ["LSTM", "GRU"]
    assert_close(outputs(converted.model, holes)[0], source(holes))
    assert all(difference.acceptable for difference in converted.check())


def test_a_function_takes_what_it_captures():
    weights, offset = tf2.Variable(noise(8, 8)), tf2.constant(noise(200, 8))
    function = tf2.function(lambda x: layer_norm(x @ weights) + offset[:3], autograph=False)
    model, _ = scopefuse.convert(function, input_signature=[tf2.TensorSpec([3, 8], name="x")])
    assert names(model) == [["x"], ["Identity:0"]]
    assert_close(outputs(model, X)[0], function(X))
    with pytest.raises(ScopefuseError, match="give `input_signature`"):
        scopefuse.convert(function)


def test_a_model_that_was_fused_before_converts_the_same():
    fused, _ = scopefuse.fuse(graph_def(lambda: tf.identity(layer_norm(placeholder()), "y")))
    assert "LayerNormalization" in ops(scopefuse.convert(fused).model)


@pytest.mark.parametrize("read", [False, True])
def test_only_a_write_that_no_output_reads_may_be_dropped(read):
    calls = tf2.Variable(0.0)

    def counted(x):
        calls.assign_add(1.0, read_value=False)
        return x + calls if read else x * 2

    convert = lambda: scopefuse.convert(counted, input_signature=tf2.TensorSpec([3, 8]))  # noqa: E731
    if read:
        with pytest.raises(ScopefuseError, match=r"AssignAddVariableOp .* ONNX keeps no state"):
            convert()
    else:
        assert_close(outputs(convert().model, X)[0], X * 2)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:40])


def overwrite_file(path):
    path.write_bytes(b"\x7f" * path.stat().st_size)


@pytest.mark.parametrize("saved_model", [False, True])
def test_a_malformed_checkpoint_is_named_in_one_line(tmp_path, saved_model):
    with tf.Graph().as_default(), tf.Session() as session:
        y = dense(x := placeholder())
        session.run(tf.global_variables_initializer())
        tf.saved_model.simple_save(session, str(tmp_path / "saved"), {"x": x}, {"y": y})
        tf.train.Saver().save(session, str(tmp_path / "model"))
    path, prefix = ("saved", "saved/variables/variables") if saved_model else ("model.meta", "model")
    for suffix, damage in product(("index", "data-00000-of-00001"), (truncate_file, overwrite_file, Path.unlink)):
        content = (file := tmp_path / f"{prefix}.{suffix}").read_bytes()
        damage(file)
        with pytest.raises(
            ScopefuseError, match=rf"^the checkpoint {tmp_path / prefix}\b.*(malformed|missing)"
        ) as error:
            scopefuse.convert(tmp_path / path, outputs="y")
        assert "\n" not in str(error.value)
        file.write_bytes(content)


@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_a_keras_file_is_loaded_without_running_its_code(tmp_path, suffix):
    path, x = tmp_path / f"model.{suffix}", keras.Input((8,))
    source = keras.Model(x, keras.layers.LayerNormalization()(keras.layers.Dense(4)(x)))
    source.save(path)
    model, report = scopefuse.convert(path)
    assert report.counts == {"LayerNorm": 1}
    assert_close(outputs(model, X)[0], source(X))

    keras.Model(x, keras.layers.Lambda(lambda x: x * 2)(x)).save(path)
    with pytest.raises(ScopefuseError, match=r"Keras cannot load it as a model in safe mode .*Lambda.*; if it has"):
        scopefuse.convert(path)

    truncate_file(path)
    with pytest.raises(ScopefuseError, match="truncated" if suffix == "keras" else "Unable to .*open file"):
        scopefuse.convert(path)
