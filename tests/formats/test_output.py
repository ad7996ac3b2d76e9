"""Whatever interrupts a write, or runs beside it, a model is never left with another model's weights."""

import errno
import itertools
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser

import scopefuse
from scopefuse.errors import ModelError
from scopefuse.formats import output
from scopefuse.formats.schemas import message_class

STEPS = [(output, "_write"), (output, "_exchange"), (Path, "replace")]


def create_external_model(directory, size):
    model = parser.parse_model('<ir_version: 8, opset_import: ["": 17]> g (float x) => (float[N] y) { y = Add(x, w) }')
    model.graph.initializer.append(numpy_helper.from_array(np.full(size, size, np.float32), "w"))
    onnx.save(model, directory / "in.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    return directory / "in.onnx"


def read_external_version(path):
    weights = numpy_helper.to_array(onnx.load(path, format="protobuf").graph.initializer[0])
    assert (weights == weights.size).all()
    return weights.size


def create_saved_model(directory, size):
    message = message_class("tensorflow.SavedModel")(saved_model_schema_version=1)
    message.meta_graphs.add().graph_def.node.add(name=f"version{size}", op="NoOp")
    (directory / "variables").mkdir()
    (directory / "variables/variables.index").write_text(str(size))
    (directory / "saved_model.pb").write_bytes(message.SerializeToString())
    return directory


def read_saved_model_version(path):
    version = (path / "variables/variables.index").read_text()
    assert f"version{version}".encode() in (path / "saved_model.pb").read_bytes()
    return int(version)


def create_meta_graph(directory, size):
    """The shard count differs between versions, so that the earlier output has files which the new one lacks."""
    message = message_class("tensorflow.MetaGraphDef")()
    message.graph_def.node.add(name=f"version{size}", op="NoOp")
    (directory / "in.meta").write_bytes(message.SerializeToString())
    for suffix in ("index", *(f"data-{shard:05}-of-{size // 2:05}" for shard in range(size // 2))):
        (directory / f"in.{suffix}").write_text(str(size))
    return directory / "in.meta"


def read_meta_graph_version(path):
    """Return None if there is no MetaGraph."""
    if not path.exists():
        return None
    size = int(path.with_suffix(".index").read_text())
    assert f"version{size}".encode() in path.read_bytes()
    assert [shard.read_text() for shard in path.parent.glob("model.data-*")] == [str(size)] * (size // 2)
    return size


FORMATS = {
    "external data": (create_external_model, read_external_version, "model.onnx"),
    "SavedModel": (create_saved_model, read_saved_model_version, "model"),
    "MetaGraph": (create_meta_graph, read_meta_graph_version, "model.meta"),
}


@pytest.fixture(params=FORMATS)
def versions(request, tmp_path):
    """Two fused versions of a model, their output path, and the function that reads which one is there."""
    create_model, read_version, name = FORMATS[request.param]
    for directory in ("old", "new", "out"):
        (tmp_path / directory).mkdir()
    old, new = scopefuse.fuse(create_model(tmp_path / "old", 3)), scopefuse.fuse(create_model(tmp_path / "new", 5))
    return old, new, tmp_path / "out" / name, read_version


def patch_steps(monkeypatch, before, after=lambda: None):
    for owner, name in STEPS:

        def run_step(*arguments, original=getattr(owner, name)):  # noqa: B008
            before()
            result = original(*arguments)
            after()
            return result

        monkeypatch.setattr(owner, name, run_step)


@pytest.mark.skipif(os.name != "posix", reason="only there can two directories be swapped at once")
def test_kill_at_any_step_would_leave_a_consistent_model(versions, monkeypatch):
    old, new, path, read_version = versions
    old.save(path)
    observed = []
    patch_steps(monkeypatch, lambda: observed.append(read_version(path)))
    new.save(path)
    assert observed[0] == 3
    assert None not in observed or path.suffix == ".meta"
    assert read_version(path) == 5
    assert not list(path.parent.glob(".*"))


def test_earlier_model_whose_data_is_missing_never_gets_the_new_data(tmp_path, monkeypatch):
    path = tmp_path / "model.onnx"
    scopefuse.fuse(create_external_model(tmp_path, 3)).save(path)
    for name in ("weights", "model.onnx.data"):
        (tmp_path / name).unlink()
    new, observed = scopefuse.fuse(create_external_model(tmp_path, 5)), set()
    patch_steps(
        monkeypatch, lambda: (tmp_path / "model.onnx.data").exists() and observed.add(read_external_version(path))
    )
    new.save(path)
    assert observed == {5}


@pytest.mark.parametrize("can_swap", [True, False])
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()], ids=repr)
def test_failure_at_any_step_leaves_a_whole_model(versions, monkeypatch, can_swap, error):
    """An OSError comes in place of a step, and an interrupt just after one."""
    old, new, path, read_version = versions
    if not can_swap:
        monkeypatch.setattr(output, "_exchange", lambda a, b: False)
    for failing_step in itertools.count():
        shutil.rmtree(path.parent)
        path.parent.mkdir()
        old.save(path)

        def fail(steps=itertools.count(), failing_step=failing_step):  # noqa: B008
            if next(steps) == failing_step:
                raise error

        with monkeypatch.context() as patch:
            patch_steps(patch, *([fail] if isinstance(error, OSError) else [lambda: None, fail]))
            try:
                new.save(path)
                break
            except (ModelError, KeyboardInterrupt) as raised:
                assert raised is error or "No space left" in str(raised)
        version = read_version(path)
        assert version in (3, 5)
        assert version == 5 or not list(path.parent.glob(".*"))
    assert failing_step > 2
    assert read_version(path) == 5


# Saves once per line of stdin. The random delays before renames make the writers interleave.
WRITER = """
import pathlib, random, sys, time
import scopefuse

replace = pathlib.Path.replace
pathlib.Path.replace = lambda *paths: time.sleep(random.uniform(0, 0.004)) or replace(*paths)
for line in sys.stdin:
    source, output = line.rstrip().split("\\t")
    fused = scopefuse.fuse(source)
    print("ready", flush=True)
    for _ in range(int(input())):
        input()
        fused.save(output)
        print("saved", flush=True)
"""


@pytest.mark.skipif(os.name != "posix", reason="the lock needs flock")
def test_concurrent_processes_leave_a_consistent_model(tmp_path):
    command, round_count = [sys.executable, "-c", WRITER], 12
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        writers = {size: stack.enter_context(subprocess.Popen(command, **pipes)) for size in (3, 5, 7)}
        for name, (create_model, read_version, file_name) in FORMATS.items():
            path = tmp_path / name / file_name
            for size, writer in writers.items():
                (directory := path.parent / str(size)).mkdir(parents=True)
                print(f"{create_model(directory, size)}\t{path}\n{round_count}", file=writer.stdin, flush=True)
            assert [writer.stdout.readline() for writer in writers.values()] == ["ready\n"] * 3
            for _ in range(round_count):
                for writer in writers.values():
                    print(file=writer.stdin, flush=True)
                assert [writer.stdout.readline() for writer in writers.values()] == ["saved\n"] * 3
                assert read_version(path) in writers
                assert not list(path.parent.glob(".*"))


def test_meta_graph_without_a_checkpoint_is_not_paired_with_an_earlier_one(tmp_path):
    source, path = create_meta_graph(tmp_path, 3), tmp_path / "model.meta"
    scopefuse.fuse(source).save(path)
    with pytest.raises(ModelError, match="has no checkpoint"):
        scopefuse.fuse(shutil.copy(source, tmp_path / "bare.meta")).save(path)
    assert read_meta_graph_version(path) == 3


def test_directory_that_cannot_be_written_is_a_clear_error(versions):
    _, new, path, _ = versions
    with pytest.raises(ModelError, match="cannot write"):
        new.save(path / "missing/model")


@pytest.mark.parametrize("name", ["in.onnx", "weights", "link", "other"])
def test_neither_the_input_nor_its_weights_are_overwritten(tmp_path, name):
    fused = scopefuse.fuse(create_external_model(tmp_path, 3))
    (tmp_path / "link").symlink_to("in.onnx")
    (tmp_path / "other.data").symlink_to(tmp_path / "weights")
    with pytest.raises(ModelError, match="overwrite the input"):
        fused.save(tmp_path / name)
    assert read_external_version(tmp_path / "in.onnx") == 3
