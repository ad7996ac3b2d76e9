"""Weights that are copied while the graph is fused give the same file as those that are copied afterwards."""

import sys

import numpy as np
import onnx
import pytest

import scopefuse
from scopefuse.formats import early_copy, wire

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has unnamed files")

GRAPH = """<ir_version: 8, opset_import: ["": 17]> g (float[2, 96] x) => (float[2, 96] y) {} {{ {}
    hidden = MatMul(x, first) \n scaled = Mul(hidden, slope) \n gate = Sigmoid(scaled) \n active = Mul(hidden, gate)
    y = MatMul(active, second) }}"""
FORMS = {
    "same offsets": GRAPH.format("", "slope = Constant<value = float {1.702}>()"),
    "shifted offsets": GRAPH.format("<float slope = {1.702}>", ""),
}


@pytest.fixture(autouse=True)
def copy_small_weights_early(monkeypatch):
    monkeypatch.setattr(early_copy, "MIN_BYTES", 1)


def save_model(form, directory, **options):
    model = onnx.parser.parse_model(FORMS[form])
    for seed, name in enumerate(("first", "second")):
        weight = np.float32(np.random.default_rng(seed).normal(size=(96, 96)))
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    onnx.save(model, directory / "in.onnx", **options)
    (directory / "late").mkdir(), (directory / "early").mkdir()
    return directory / "in.onnx"


def fuse_with_early_copy(source):
    fused = scopefuse.fuse(source, target="onnxruntime", destination=source.parent / "early/out.onnx")
    fused._model._early_copy._thread.join()
    return fused


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("is_external", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_the_output_is_the_same(form, is_external, tmp_path, monkeypatch):
    source = save_model(form, tmp_path, save_as_external_data=is_external)
    scopefuse.fuse(source, target="onnxruntime").save(tmp_path / "late/out.onnx")
    fused, late_copies, copy = fuse_with_early_copy(source), [], wire.ByteSource.copy
    monkeypatch.setattr(wire.ByteSource, "copy", lambda *arguments: late_copies.append(copy(*arguments)))
    assert read_files(tmp_path / "early") == {}
    fused.save(tmp_path / "early/out.onnx")
    assert len(late_copies) == (2 if form == "shifted offsets" and not is_external else 0)
    assert read_files(tmp_path / "early") == read_files(tmp_path / "late")
    fused.save(tmp_path / "early/out.onnx")
    assert read_files(tmp_path / "early") == read_files(tmp_path / "late")
    assert all(difference.acceptable for difference in fused.check())


def test_an_input_that_changes_after_the_copy_is_noticed(tmp_path):
    fused = fuse_with_early_copy(source := save_model("same offsets", tmp_path))
    with source.open("ab") as file:
        file.write(b"more")
    with pytest.raises(scopefuse.ModelError, match="changed while it was in use"):
        fused.save(tmp_path / "early/out.onnx")
    assert read_files(tmp_path / "early") == {}
