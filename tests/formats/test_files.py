"""Malformed files get one clear message and no output; unusual but valid files work."""

import os
import random

import pytest
from click.testing import CliRunner
from google.protobuf import text_format

from scopefuse.cli import main
from tests.zoo import LAYERS, TRAPS, assert_same_outputs
from tests.zoo.onnx_builder import Graph, layer_norm

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"


@pytest.fixture
def cases():
    g = Graph()
    return {".onnx": g.case(layer_norm(g, g.input())), ".pb": TRAPS["tf_unsorted_nodes"]()}


def get_nodes(model):
    return model.graph.node if hasattr(model, "graph") else model.node


def first(model, op):
    return next(node for node in get_nodes(model) if op == getattr(node, "op_type", getattr(node, "op", "")))


def assert_refused(path, cause, *options, command="fuse"):
    before = sorted(path.parent.iterdir())
    result = CliRunner().invoke(main, [command, str(path), *options], catch_exceptions=False)
    assert result.exit_code == 1
    (line,) = result.output.splitlines()
    assert line.startswith("Error: ") and cause in line
    assert sorted(path.parent.iterdir()) == before


def add_dangling_input(model):
    first(model, "Sub").input[0] = "ghost"


def add_cycle(model):
    sub = first(model, "Sub")
    sub.input[0] = sub.output[0] if hasattr(sub, "output") else sub.name


def duplicate_name(model):
    get_nodes(model).append(first(model, "Sub"))


def edited(edit):
    def content(model):
        edit(model)
        return model.SerializeToString()

    return content


BAD = {
    "empty": (lambda model: b"", "empty"),
    "cut short": (lambda model: model.SerializeToString()[:501], "cut short"),
    "LFS pointer": (lambda model: LFS_POINTER, "git lfs pull"),
    "web page": (lambda model: b"<!DOCTYPE html><html><body>Not found</body></html>", "damaged"),
    "noise": (lambda model: random.Random(0).randbytes(4000), "damaged"),
    "dangling input": (edited(add_dangling_input), "'ghost', which nothing produces"),
    "cycle": (edited(add_cycle), "cycle"),
    "duplicate": (edited(duplicate_name), "ln/"),
}


@pytest.mark.parametrize("command", ["fuse", "tree"])
@pytest.mark.parametrize("suffix", [".onnx", ".pb"])
@pytest.mark.parametrize("kind", BAD)
def test_bad_file(kind, suffix, command, cases, tmp_path):
    content, cause = BAD[kind]
    (path := tmp_path / f"model{suffix}").write_bytes(content(cases[suffix].model))
    assert_refused(path, cause, command=command)


def test_a_path_that_is_not_a_model_file(tmp_path):
    assert_refused(tmp_path / "missing.onnx", "No such file")
    (directory := tmp_path / "folder").mkdir()
    assert_refused(directory, "not a SavedModel")
    os.mkfifo(pipe := tmp_path / "pipe.onnx")
    assert_refused(pipe, "not a regular file")
    (text := tmp_path / "model.pbtxt").write_text('node { name: "x" op: ')
    assert_refused(text, "not a text GraphDef")


def test_output_that_is_the_input(cases, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(content := cases[".onnx"].model.SerializeToString())
    (link := tmp_path / "link.onnx").symlink_to(path)
    for output in (path, link):
        assert_refused(path, "overwrite the input", "-o", str(output))
    assert path.read_bytes() == content


def fuse_file(path, case):
    output = path.with_name("out.onnx" if case.is_onnx else "out.pb")
    result = CliRunner().invoke(main, ["fuse", str(path), "-o", str(output)], catch_exceptions=False)
    assert result.exit_code == 0 and "LayerNorm" in result.output, result.output
    fused = type(case.model).FromString(output.read_bytes())
    assert len(get_nodes(fused)) < len(get_nodes(case.model))
    return fused


@pytest.mark.parametrize("name", ["model.pb", "model.pbtxt", "MODEL.PBTXT", "model"])
@pytest.mark.parametrize(
    "encode",
    [lambda text: text, lambda text: text.replace("\n", "\r\n"), lambda text: "\ufeff# A comment\n\n" + text],
    ids=["plain", "CRLF", "byte-order mark"],
)
def test_text_graph_def(name, encode, cases, tmp_path):
    case = cases[".pb"]
    (path := tmp_path / name).write_bytes(encode(text_format.MessageToString(case.model)).encode())
    assert_same_outputs(case, fuse_file(path, case))


@pytest.mark.parametrize("suffix", [".onnx", ".pb"])
@pytest.mark.parametrize("name", ["MODEL{upper}", "model", "model.bin", "a b.größe{lower}"])
def test_any_file_name(name, suffix, cases, tmp_path):
    case = cases[suffix]
    (path := tmp_path / name.format(upper=suffix.upper(), lower=suffix)).write_bytes(case.model.SerializeToString())
    assert_same_outputs(case, fuse_file(path, case))


def test_unsorted_and_unnamed_onnx_nodes(cases, tmp_path):
    case = cases[".onnx"]
    case.model.graph.node.reverse()
    for node in case.model.graph.node:
        node.ClearField("name")
    (path := tmp_path / "model.onnx").write_bytes(case.model.SerializeToString())
    assert_same_outputs(case, fuse_file(path, case))


def test_unknown_ops_beside_a_layer(tmp_path):
    case = LAYERS["keras2_layer_norm_small_epsilon"]()
    unknown_node = case.model.node.add(name="mystery", op="Mystery", input=[case.outputs[0]])
    unknown_node.attr["setting"].s = b"\xff"
    consumer = case.model.node.add(name="reader", op="Mystery", input=["mystery:2"])
    (path := tmp_path / "model.pb").write_bytes(case.model.SerializeToString())
    kept = {node.name: node for node in fuse_file(path, case).node}
    assert (kept["mystery"].attr, kept["reader"]) == (unknown_node.attr, consumer)
