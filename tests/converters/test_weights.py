import numpy as np
import onnx
import pytest

import scopefuse
from scopefuse.converters import onnx_model
from scopefuse.converters.weights import WeightSpillFile
from tests.converters.models import assert_close, graph_def, layer_norm, names, noise, ops, outputs, placeholder
from tests.zoo import run
from tests.zoo.libraries import tf

X = noise(2, 4, 4, 64)


@pytest.fixture(scope="module")
def network():
    def build():
        x = tf.nn.conv2d(placeholder(shape=(None, 4, 4, 64)), noise(3, 3, 64, 64) / 24, 1, "SAME")
        tf.matmul(layer_norm(tf.reshape(x, [-1, 1024])), tf.transpose(noise(40, 1024) / 32) * 0.5, name="y")

    given = graph_def(build)
    return given, run(given, {"x:0": X}, ["y:0"])[0]


def test_large_weights_go_around_tf2onnx_and_come_back_folded(network, monkeypatch):
    from scopefuse.converters import adapter

    seen, process = [], adapter.tfonnx.process_tf_graph

    def watched(graph, **settings):
        seen.append(graph.as_graph_def().ByteSize())
        return process(graph, **settings)

    monkeypatch.setattr(adapter.tfonnx, "process_tf_graph", watched)
    given, want = network
    model, _ = scopefuse.convert(given)
    assert max(seen) < 10_000 < 300_000 < model.ByteSize()
    assert names(model) == [["x:0"], ["y:0"]]
    constants = {tensor.name for tensor in model.graph.initializer}
    assert not [node for node in model.graph.node if node.input and constants.issuperset(node.input)]
    assert_close(outputs(model, X)[0], want)


def test_weights_past_the_limit_become_external_data(network, monkeypatch, tmp_path):
    given, want = network
    converted = scopefuse.convert(given)
    converted.save(tmp_path / "small.onnx")
    monkeypatch.setattr(onnx_model, "MAX_MESSAGE_BYTES", 200_000)
    converted.save(tmp_path / "large.onnx")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["large.onnx", "large.onnx.data", "small.onnx"]
    assert (tmp_path / "large.onnx").stat().st_size < 10_000
    assert_close(outputs(onnx.load(tmp_path / "large.onnx"), X)[0], want)


def test_the_argument_is_left_alone_and_the_output_is_the_same_every_time(network):
    given = network[0].SerializeToString()
    assert scopefuse.convert(network[0]).model.SerializeToString() == scopefuse.convert(given).model
    assert network[0].SerializeToString() == given


def test_a_weight_is_not_folded_into_a_larger_one():
    table = noise(256, 256)
    build = lambda: tf.add(placeholder(shape=(8, 256, 256)), tf.tile(tf.constant(table)[None], [8, 1, 1]))  # noqa: E731
    model, _ = scopefuse.convert(graph_def(build))
    assert "Tile" in ops(model)
    assert_close(outputs(model, np.zeros((8, 256, 256), np.float32))[0][7], table)


def test_spilled_weights_can_be_read_between_writes():
    spill_file = WeightSpillFile()
    first, second = spill_file.add(b"first"), spill_file.add(b"second")
    assert first.read() == b"first"
    third = spill_file.add(b"third")
    assert [weight.read() for weight in (first, second, third)] == [b"first", b"second", b"third"]
