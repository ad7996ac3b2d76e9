import json
import os
import subprocess
import sys

import onnx
import pytest
from click.testing import CliRunner

from scopefuse.cli import main
from tests.converters.models import graph_def, layer_norm, names, placeholder
from tests.zoo.libraries import tf


def write(path, op):
    path.write_bytes(graph_def(lambda: tf.identity(op(placeholder()), "y")).SerializeToString())
    return path


def convert(*arguments):
    return CliRunner().invoke(main, ["convert", *map(str, arguments)], catch_exceptions=False)


def python(code, *arguments):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, env=environment)


def test_it_converts_checks_and_reports_with_nothing_else_on_the_terminal(tmp_path):
    model, out, report = write(tmp_path / "model.pb", layer_norm), tmp_path / "out.onnx", tmp_path / "report.json"
    flags = ["--inputs", "x:0[-1,8]", "--outputs", "y:0", "--rename-inputs", "a", "--rename-outputs", "b", "--check"]
    done = python("from scopefuse.cli import main; main()", "convert", model, "-o", out, "--report", report, *flags)
    assert (done.returncode, done.stderr) == (0, "")
    assert "1  LayerNorm  as onnx" in done.stdout
    assert names(onnx.load(out)) == [["a"], ["b"]]
    assert [fusion["became"] for fusion in json.loads(report.read_text())["fusions"]] == ["onnx"]


def test_a_failure_writes_nothing(tmp_path):
    result = convert(write(tmp_path / "model.pb", tf.lgamma), "-o", tmp_path / "out.onnx")
    assert result.exit_code == 1
    assert "cannot convert Lgamma" in result.output
    assert [path.name for path in tmp_path.iterdir()] == ["model.pb"]


def test_it_never_writes_over_its_input(tmp_path):
    model = write(tmp_path / "model.pb", tf.tanh)
    assert "would overwrite the input" in convert(model, "-o", model).output


@pytest.mark.parametrize("package", ["tensorflow", "tf2onnx"])
def test_without_the_extra_it_says_what_to_install(tmp_path, monkeypatch, package):
    model = write(tmp_path / "model.pb", tf.tanh)
    monkeypatch.setitem(sys.modules, package, None)
    result = convert(model, "-o", tmp_path / "out.onnx")
    assert f"this needs {package}: install scopefuse with its [convert] extra" in result.output


def test_the_libraries_are_not_imported_before_a_conversion():
    code = "import sys, scopefuse.cli; scopefuse.convert; print({'tensorflow', 'tf2onnx'} & sys.modules.keys())"
    assert python(code).stdout == "set()\n"
