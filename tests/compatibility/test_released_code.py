"""The code blocks and the examples of version 0.1.0 run unchanged."""

import os
import re
import runpy
import shutil
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest

import scopefuse
from scopefuse.testing import assert_fuses, build
from tests.code_blocks import CODE_BLOCK, enter_workspace, run_command, run_page
from tests.zoo.libraries import tf

RELEASE = Path(__file__).parent / "v0.1.0"
DOCS, EXAMPLES = RELEASE / "docs", RELEASE / "examples"


@pytest.fixture(autouse=True)
def workspace(tmp_path):
    with enter_workspace(tmp_path, EXAMPLES):
        yield


def list_commands(page):
    return re.findall(r"\bscopefuse (?:fuse|convert) .*", (DOCS / page).read_text("utf-8"))


@pytest.mark.parametrize("name", ["cli", "python", "tutorial", "hooks", "toolkit", "rules", "reports", "converters"])
def test_a_page_runs(name):
    run_page(DOCS / f"{name}.md")


def test_the_readme_runs():
    (command,) = list_commands("README.md")
    (_, _, expected_output) = CODE_BLOCK.findall((DOCS / "README.md").read_text("utf-8"))[1]
    # The node count after fusing depends on the lowerings, and is no part of the interface.
    run_command(command, [line for line in expected_output.splitlines() if not line.startswith("Nodes:")])
    soft_cap = run_page(DOCS / "README.md", np=np, formula=scopefuse.formula)["soft_cap"]
    assert_fuses(soft_cap, build(lambda x: np.tanh(x / 30) * 30, x=(2, 8)), count=1)


def test_the_loop_fragment_runs_in_a_pass():
    namespaces = []

    class InspectLoops(scopefuse.ScopePass):
        def run(self, graph):
            namespaces.append(run_page(DOCS / "recurrent.md", graph=graph))
            return ()

    scopefuse.fuse(RELEASE / "models/recurrent.pb", plugins=[InspectLoops()], disable=["rnn"])
    assert len(namespaces[0]["sizes"]) == len(namespaces[0]["loop"].limits) > 0


def test_the_tensorflow_commands_run():
    with tf.Graph().as_default() as graph, tf.Session() as session:
        image = tf.placeholder("float32", [None, 224, 224, 3], "image")
        x = tf.reduce_mean(image, [1, 2]) * tf.Variable([1.0, 2.0, 3.0])
        logits = tf.identity(x * tf.sigmoid(x), "logits")
        session.run(tf.global_variables_initializer())
        tf.saved_model.simple_save(session, "exported", {"image": image}, {"logits": logits})
        tf.train.Saver().save(session, "run/model.ckpt", 100)
        frozen = tf.graph_util.convert_variables_to_constants(session, graph.as_graph_def(), ["logits"])
    Path("frozen.pb").write_bytes(frozen.SerializeToString())
    Path("fused").mkdir()
    shutil.copytree("exported", "saved_model")
    commands = [*list_commands("formats.md"), *list_commands("converters.md")]
    assert len(commands) == 4
    for command in commands:
        run_command(command, ["Fused 1 layer"])
    assert Path("fused/model.index").exists() and onnx.load("model.onnx").graph.node


@pytest.mark.parametrize(
    ("script", "package", "expected_output"),
    [
        ("toy_backend.py", "onnx", "one Gelu kernel"),
        ("run_in_openvino.py", "openvino", "{'MVN': 5, 'Gelu': 2, 'ScaledDotProductAttention': 2}"),
        ("fuse_pytorch_export.py", "torch", "Agrees with PyTorch: {'RMSNorm': 1, 'Silu': 1}"),
    ],
)
def test_an_example_runs(script, package, expected_output, monkeypatch, capsys):
    if find_spec(package) is None:
        pytest.skip(f"needs {package}")
    monkeypatch.setattr(sys, "argv", [script, "examples/encoder.onnx"])
    runpy.run_path(str(EXAMPLES / "converters" / script), run_name="__main__")
    assert expected_output in capsys.readouterr().out


def test_the_example_plugin_passes_its_own_tests(tmp_path, monkeypatch):
    """The metadata stands for an installation. The tests run in this process, which has imported TensorFlow."""
    shutil.copytree(EXAMPLES / "acme_fusions", tmp_path, dirs_exist_ok=True)
    project = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]
    entry_points = "".join(f"{name} = {module}\n" for name, module in project["entry-points"]["scopefuse"].items())
    (metadata := Path("acme_fusions-1.0.0.dist-info")).mkdir()
    (metadata / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    (metadata / "entry_points.txt").write_text(f"[scopefuse]\n{entry_points}")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    assert pytest.main(["-q", "--import-mode=importlib", "tests"]) == pytest.ExitCode.OK
