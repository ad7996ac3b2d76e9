import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from numpy_backend import kernels, plugin
from numpy_backend.runtime import create_session

import scopefuse

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "TF_ENABLE_ONEDNN_OPTS": "0"}

LLAMA = Path(__file__).parents[2] / "decoder.onnx"
SETTINGS = {"target": "numpy", "plugins": [plugin]}


def count_kernels(fused):
    assert not any(fusion.unverified for fusion in fused.report.fusions)
    return Counter(node.op_type for node in fused.model.graph.node if node.domain == kernels.DOMAIN)


def test_a_llama_runs_on_the_block_kernels():
    import onnxruntime

    fused = scopefuse.fuse(LLAMA, **SETTINGS)
    assert count_kernels(fused) == {"PackedProjection": 1, "GatedMlp": 1}
    original, rng = onnxruntime.InferenceSession(LLAMA), np.random.default_rng(0)
    inputs = {
        "input_ids": rng.integers(0, 30, (2, 3)),
        "attention_mask": np.array([[0, 0, 1, 1, 1, 1, 1], [1] * 7]),
        "position_ids": np.array([[2, 3, 4], [4, 5, 6]]),
        **{name: rng.normal(size=(2, 2, 4, 8)).astype(np.float32) for name in ("past_key", "past_value")},
    }
    for actual, expected in zip(create_session(fused.model).run(None, inputs), original.run(None, inputs), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.fixture(scope="module")
def keras_encoder(tmp_path_factory):
    import keras

    keras.utils.set_random_seed(0)
    y = x = keras.Input((None, 128), name="x")
    for _ in range(2):
        y = keras.layers.LayerNormalization()(y + keras.layers.MultiHeadAttention(4, 32)(y, y))
        y = keras.layers.LayerNormalization()(y + keras.layers.Dense(128)(keras.layers.Dense(256, "gelu")(y)))
    model = keras.Model(x, y)
    model.set_weights([weight + np.random.normal(0, 0.1, weight.shape) for weight in model.get_weights()])
    model.export(path := tmp_path_factory.mktemp("encoder"), verbose=False)
    return model, path


def test_a_keras_encoder_becomes_one_kernel_per_layer(keras_encoder):
    model, path = keras_encoder
    converted = scopefuse.convert(path, **SETTINGS)
    assert count_kernels(converted) == {"EncoderLayer": 2}
    x = np.random.default_rng(0).normal(size=(2, 5, 128)).astype(np.float32)
    np.testing.assert_allclose(create_session(converted.model).run(None, {"x": x})[0], model(x), atol=1e-4)


def test_a_wrong_kernel_is_never_emitted(keras_encoder, monkeypatch):
    monkeypatch.setitem(kernels.ACTIVATIONS, "gelu", kernels.ACTIVATIONS["silu"])
    converted = scopefuse.convert(keras_encoder[1], **SETTINGS)
    assert not count_kernels(converted)
    assert any("TransformerBlock for target 'numpy' is not exact" in fusion.note for fusion in converted.report.fusions)
