"""onnxruntime's dynamic quantizer accepts fused models."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import scopefuse
from tests.zoo.libraries import ort

ENCODER = Path(__file__).parents[2] / "examples/encoder.onnx"
RECIPES = {"onnxruntime": {}, "onnx": {"op_types_to_quantize": ["MatMul", "Gather"]}}


def quantize_and_run(source, destination, **options):
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(source, destination, **options)
    session = ort.InferenceSession(destination)
    feed = {}
    for info in session.get_inputs():
        shape = [size if isinstance(size, int) else 3 for size in info.shape]
        values = np.linspace(-1, 1, np.prod(shape), dtype=np.float32).reshape(shape)
        feed[info.name] = values if "float" in info.type else np.ones(shape, info.type[7:-1])
    return sum(node.op_type == "MatMulInteger" for node in onnx.load(destination).graph.node), session.run(None, feed)[
        0
    ]


@pytest.mark.parametrize("target", RECIPES)
def test_every_projection_is_quantized(target, tmp_path):
    fused = scopefuse.fuse(ENCODER, target=target)
    assert {fusion.became for fusion in fused.report.fusions} == {target}
    fused.save(tmp_path / "fused.onnx")
    expected_count, expected = quantize_and_run(ENCODER, tmp_path / "expected.onnx")
    count, actual = quantize_and_run(tmp_path / "fused.onnx", tmp_path / "actual.onnx", **RECIPES[target])
    assert count == expected_count > 0
    np.testing.assert_allclose(actual, expected, atol=0.05)
