"""TF2 SavedModels, verified with TensorFlow's own loader."""

import shutil

import numpy as np
import pytest

import scopefuse
from scopefuse.errors import ModelError
from tests.zoo.data import noise
from tests.zoo.libraries import Lazy, keras, tf_keras

tf = Lazy("tensorflow")
X = noise("x", (3, 4, 8), 1.0)


def normalize(x, gain, axis=-1, epsilon=1e-5):
    centered = x - tf.reduce_mean(x, axis, keepdims=True)
    return centered * tf.math.rsqrt(tf.reduce_mean(tf.square(centered), axis, keepdims=True) + epsilon) * gain


def spec(*shape):
    return [tf.TensorSpec(shape, tf.float32, "x")]


def module(**methods):
    """Each method takes the module and `x`."""
    root = tf.Module()
    root.gain = tf.Variable(noise("gain", (8,), 0.3, 1.0))

    def traced(method):
        return tf.function(lambda x: method(root, x), spec(None, None, 8), autograph=False)

    for name, method in methods.items():
        setattr(root, name, traced(method))
    return root


def fuse_saved(root, directory, signatures=None, **settings):
    tf.saved_model.save(root, str(directory / "in"), signatures)
    fused = scopefuse.fuse(directory / "in", **settings)
    fused.save(directory / "out")
    return fused.report


def assert_same_values_and_gradients(directory, call, x=X):
    results = []
    for name in ("in", "out"):
        loaded, given = tf.saved_model.load(str(directory / name)), tf.constant(x)
        with tf.GradientTape() as tape:
            tape.watch(given)
            outputs = tf.nest.flatten(call(loaded, given))
            loss = sum(tf.reduce_sum(tf.sin(each)) for each in outputs)
        gradients = [each for each in tape.gradient(loss, [given, *tape.watched_variables()]) if each is not None]
        assert any(np.any(each) for each in gradients)
        results.append([*outputs, *gradients])
    for expected, actual in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4)


def serve(loaded, x):
    signature = loaded.signatures["serving_default"]
    return signature(**dict.fromkeys(signature.structured_input_signature[1], x))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    directory = tmp_path_factory.mktemp("plain")
    (directory / "words.txt").write_text("scope")
    root = module(encode=lambda self, x: normalize(x, self.gain), decode=lambda self, x: tf.nn.gelu(x))
    root.words = tf.saved_model.Asset(str(directory / "words.txt"))
    tf.saved_model.save(root, str(directory / "in"), root.encode)
    return directory / "in"


def test_methods_variables_and_assets_keep_working(plain):
    fused = scopefuse.fuse(plain)
    fused.save(out := plain.with_name("out"))
    assert fused.report.counts == {"LayerNorm": 1, "Gelu": 1}
    assert_same_values_and_gradients(plain.parent, lambda loaded, x: (serve(loaded, x), loaded.decode(x)))
    loaded = tf.saved_model.load(str(out))
    assert tf.io.read_file(loaded.words).numpy() == b"scope"
    loaded.gain.assign(np.zeros(8))
    assert not np.any(loaded.encode(X))


def test_the_fingerprint_stays_only_with_an_unchanged_model(plain, tmp_path):
    scopefuse.fuse(plain).save(tmp_path / "once")
    assert not (tmp_path / "once/fingerprint.pb").exists()
    scopefuse.fuse(plain, disable=["nn"]).save(tmp_path / "same")
    for name in ("fingerprint.pb", "saved_model.pb"):
        assert (tmp_path / "same" / name).read_bytes() == (plain / name).read_bytes()


def test_fusing_is_idempotent_after_tensorflow_saves_the_model(plain, tmp_path):
    scopefuse.fuse(plain).save(tmp_path / "once")
    tf.saved_model.save(tf.saved_model.load(str(tmp_path / "once")), str(tmp_path / "again"))
    assert not scopefuse.fuse(tmp_path / "once").report.fusions
    assert not scopefuse.fuse(tmp_path / "again").report.fusions


def test_every_input_form_gives_the_same_saved_model(plain):
    message = scopefuse.fuse(plain).model
    content = (plain / "saved_model.pb").read_bytes()
    assert message.DESCRIPTOR.full_name == "tensorflow.SavedModel"
    assert scopefuse.fuse(plain / "saved_model.pb").model == message
    assert scopefuse.fuse(type(message).FromString(content)).model == message
    assert type(message).FromString(scopefuse.fuse(content).model) == message


def test_a_text_saved_model_stays_text(plain, tmp_path):
    shutil.copytree(plain, tmp_path / "in")
    (tmp_path / "in/saved_model.pbtxt").write_text(str(scopefuse.fuse(plain, disable=["nn"]).model))
    (tmp_path / "in/saved_model.pb").unlink()
    scopefuse.fuse(tmp_path / "in").save(tmp_path / "out")
    assert "_fused_op" in (tmp_path / "out/saved_model.pbtxt").read_text()
    assert_same_values_and_gradients(tmp_path, serve)


def test_a_directory_with_other_files_is_never_replaced(plain, tmp_path):
    fused = scopefuse.fuse(plain)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ModelError, match="is not a SavedModel"):
        fused.save(tmp_path)
    with pytest.raises(ModelError, match="is a file"):
        fused.save(tmp_path / "notes.txt")
    shutil.copytree(plain, tmp_path, dirs_exist_ok=True)
    with pytest.raises(ModelError, match=r"notes\.txt in it would be lost"):
        fused.save(tmp_path)
    with pytest.raises(ModelError, match="would be lost"):
        scopefuse.fuse(fused.model).save(plain)
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("location", [".", "..", "variables", "new", "saved_model.pb"])
def test_the_input_is_never_written_to(plain, location):
    with pytest.raises(ModelError, match="the input"):
        scopefuse.fuse(plain).save(plain / location)


def test_links_into_a_blob_directory_are_copied_and_others_stay_links(plain, tmp_path):
    shutil.copytree(plain, source := tmp_path / "in")
    (tmp_path / "blobs").mkdir()
    for file in [file for file in source.rglob("*") if file.is_file()]:
        file.symlink_to(file.rename(tmp_path / "blobs" / file.name))
    (tmp_path / "private").write_text("not the model's")
    (source / "assets/elsewhere").symlink_to(tmp_path / "private")
    scopefuse.fuse(source).save(tmp_path / "out")
    assert [file.name for file in (tmp_path / "out").rglob("*") if file.is_symlink()] == ["elsewhere"]
    assert_same_values_and_gradients(tmp_path, serve)


def test_a_function_that_python_may_call_assumes_no_more_than_it_declares(tmp_path):
    root = module(narrow=lambda self, x: self.wide(x, tf.constant(1e-5)))
    signature = [*spec(None, None, 8), tf.TensorSpec((), tf.float32)]
    root.wide = tf.function(lambda x, epsilon: normalize(x, root.gain, epsilon=epsilon), signature, autograph=False)
    assert not fuse_saved(root, tmp_path, root.narrow).counts["LayerNorm"]


def test_a_private_function_infers_shapes_from_its_caller(tmp_path):
    signature = [tf.TensorSpec(None), tf.TensorSpec(None), tf.TensorSpec(None)]
    inner = tf.function(lambda x, gain, epsilon: normalize(x, gain, 2, epsilon), signature, autograph=False)

    def call(self, x):
        with tf.name_scope("block"):
            return inner(x, self.gain, tf.constant(1e-3))

    (fusion,) = fuse_saved(module(call=call), tmp_path).fusions
    assert (fusion.scope, fusion.result.op) == ("block", "LayerNorm")
    assert fusion.result.attrs["epsilon"] == pytest.approx(1e-3)
    assert_same_values_and_gradients(tmp_path, lambda loaded, x: loaded.call(x))


def control_flow(self, x):
    with tf.name_scope("layer"):
        _, x = tf.while_loop(lambda i, _: i < 2, lambda i, h: (i + 1, normalize(h + 1, self.gain)), (0, x))
        x = tf.identity(x)
    x = tf.cond(tf.size(x) > 1, lambda: tf.nn.gelu(x), lambda: -x)
    return tf.switch_case(tf.shape(x)[0] % 2, [lambda: x * 2, lambda: x * tf.sigmoid(x)])


def test_layers_in_loops_and_branches(tmp_path):
    report = fuse_saved(module(call=control_flow), tmp_path)
    scopes = {each.result.op: each.scope for each in report.fusions}
    assert scopes == {"LayerNorm": "layer/while", "Gelu": "cond/Gelu", "Silu": "switch_case/indexed_case"}
    assert_same_values_and_gradients(tmp_path, lambda loaded, x: loaded.call(x))


def test_a_wrapped_loop_keeps_the_gradients_of_its_variables(tmp_path):
    assert len(fuse_saved(module(call=control_flow), tmp_path, wrap=["layer"], disable=["nn"]).fusions) == 1
    assert_same_values_and_gradients(tmp_path, lambda loaded, x: loaded.call(x))


def stack(library):
    layers = library.layers
    x = library.Input((None, 8))
    h = layers.Dense(8, "swish")(layers.LayerNormalization(epsilon=1e-6, name="norm")(x))
    return library.Model(x, layers.LSTM(4)(layers.MultiHeadAttention(2, 4)(h, h)), name="net")


LAYERS = {"LayerNorm": 1, "Silu": 1, "Attention": 1, "LSTM": 1}


def test_keras_2_shows_each_layer_once_and_fuses_every_stored_copy(tmp_path):
    model = stack(tf_keras)
    report = fuse_saved(model, tmp_path)
    assert report.counts == LAYERS
    assert scopefuse.scope_tree(tmp_path / "in")["net/norm"].op_counts["Rsqrt"] == 1
    assert_same_values_and_gradients(tmp_path, lambda loaded, x: (serve(loaded, x), loaded(x, True, None)))
    functions = scopefuse.fuse(tmp_path / "in").model.meta_graphs[0].graph_def.library.function
    assert [f.signature.name for f in functions if any(n.op == "Rsqrt" for n in f.node_def)] == [
        "scopefuse_LayerNorm_0"
    ]


def test_keras_3_export(tmp_path):
    stack(keras).export(tmp_path / "in", verbose=False)
    fused = scopefuse.fuse(tmp_path / "in")
    fused.save(tmp_path / "out")
    assert fused.report.counts == LAYERS
    assert_same_values_and_gradients(tmp_path, lambda loaded, x: loaded.serve(x))
