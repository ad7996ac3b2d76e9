import re
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.plugins.nn.judge import list_fast_path
from tests.zoo import run

EXAMPLES = Path(__file__).parents[2] / "examples"
ENCODER = EXAMPLES / "encoder.onnx"


def example(name):
    return runpy.run_path(str(EXAMPLES / "converters" / f"{name}.py"))


def needs(package):
    return pytest.mark.skipif(find_spec(package) is None, reason=f"needs {package}")


@pytest.fixture
def feed_and_output():
    model = onnx.load(ENCODER)
    ids, mask = (info.name for info in model.graph.input)
    feed = {ids: np.arange(10).reshape(2, 5), mask: np.array([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]])}
    return feed, run(model, feed, [model.graph.output[0].name])[0]


@needs("torch")
def test_a_pytorch_export_is_fused_in_memory(capsys):
    example("fuse_pytorch_export")["main"]()
    assert "Agrees with PyTorch: {'RMSNorm': 1, 'Silu': 1}" in capsys.readouterr().out


@needs("openvino")
def test_openvino_reads_the_layers_with_its_telemetry_off(feed_and_output):
    feed, want = feed_and_output
    compiled, ops = example("run_in_openvino")["compile_model"](ENCODER)
    assert (ops["MVN"], ops["Gelu"], ops["ScaledDotProductAttention"]) == (5, 2, 2)
    np.testing.assert_allclose(compiled(feed)[0], want, atol=1e-4)
    assert sys.modules["openvino.tools.ovc.telemetry_utils"].tm.__name__.endswith("telemetry_stub")


def test_the_code_in_the_guide_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (code,) = re.findall(r"```python\n(.*?)```", (EXAMPLES.parent / "docs/converters.md").read_text("utf-8"), re.S)
    exec(code, {})
    assert "GRU" in {node.op_type for node in list_fast_path(onnx.load("model.onnx").graph)}
