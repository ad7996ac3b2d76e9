"""The command beside the operating system: special files, permissions, signals and character sets."""

import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import onnx
import pytest
from click.testing import CliRunner

import scopefuse
from scopefuse.cli import main
from scopefuse.testing import build, name_scope

TERMINATING_PLUGIN = """
import os, signal
from scopefuse.formats import output

output.write_chunks = lambda *_: os.kill(os.getpid(), signal.SIGTERM)
"""


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(build(name_scope("层")(lambda x: x * x.sigmoid()), x=("batch", 8)), "model.onnx")
    return "model.onnx"


def run_process(*arguments, **environment):
    command = [sys.executable, "-m", "scopefuse", *arguments]
    return subprocess.run(command, capture_output=True, env=os.environ | environment, timeout=120)


@pytest.mark.parametrize("format", ["onnx", "tensorflow"])
@pytest.mark.parametrize(
    ("shape", "expected"),
    [(["1x8"], "as in x=batch,8"), ([1, "8.0"], "the size '8.0'"), ([-2, 8], "the size -2"), ([1, 2, 8], r"x=\?,8")],
)
def test_an_unusable_input_shape_is_refused_with_its_form(shape, expected, format):
    with pytest.raises(scopefuse.ModelError, match=expected):
        scopefuse.fuse(build(lambda x: -x, format, x=("batch", 8)), input_shapes={"x": shape})


def test_a_pipe_receives_the_model_and_stays_a_pipe(model, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    fused = scopefuse.fuse(model)
    with ThreadPoolExecutor() as pool:
        received = pool.submit(pipe.read_bytes)
        fused.save(pipe)
    assert pipe.is_fifo()
    assert received.result() == fused.model.SerializeToString()


def test_a_replaced_file_keeps_its_permissions(model, tmp_path):
    (output := tmp_path / "fused.onnx").touch(0o600)
    scopefuse.fuse(model).save(output)
    assert (stat.S_IMODE(output.stat().st_mode), output.stat().st_size > 0) == (0o600, True)


def test_sigterm_leaves_no_temporary_file(model, tmp_path):
    (tmp_path / "terminate.py").write_text(TERMINATING_PLUGIN)
    assert run_process("fuse", model, "--plugin", "terminate.py").returncode == 128 + signal.SIGTERM
    assert {path.name for path in tmp_path.iterdir()} - {"__pycache__"} == {model, "terminate.py"}


def test_a_report_that_fails_says_that_the_model_was_written(model, tmp_path):
    result = CliRunner().invoke(main, ["fuse", model, "-o", "fused.onnx", "--report", "r" * 300 + ".json"])
    assert result.exit_code == 1
    assert "the model was written to fused.onnx" in result.output
    assert (tmp_path / "fused.onnx").exists()


def test_names_outside_the_character_set_of_the_terminal_are_escaped(model):
    result = run_process("tree", model, PYTHONIOENCODING="cp1252")
    assert (result.returncode, rb"\u5c42" in result.stdout) == (0, True)


def test_reading_needs_no_pread(model, monkeypatch):
    monkeypatch.delattr(os, "pread")
    assert scopefuse.fuse(model).report.counts == {"Silu": 1}
