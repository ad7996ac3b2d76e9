"""Weights in files beside the model."""

import resource
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx import numpy_helper

import scopefuse
from scopefuse.cli import main
from tests.zoo import assert_same_outputs
from tests.zoo.onnx_builder import Graph, layer_norm


@pytest.fixture
def case():
    g = Graph()
    x = layer_norm(g, g.input()) @ g.weight("kernel", (16, 2048))
    return g.case(x + g.ConstantOfShape([1], value=numpy_helper.from_array(np.float32([2]))))


def save(model, folder, **options):
    """Every tensor goes outside, even those of attributes."""
    folder.mkdir(parents=True)
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    options = {"location": "weights.bin", "size_threshold": 0, "convert_attribute": True} | options
    onnx.save(copy, folder / "model.onnx", save_as_external_data=True, **options)
    return folder / "model.onnx"


def rewrite(path, key, value):
    """Change one entry of the kernel's external data; None removes it."""
    model = onnx.load(path, load_external_data=False)
    entries = next(tensor for tensor in model.graph.initializer if tensor.name == "kernel").external_data
    index = next(index for index, entry in enumerate(entries) if entry.key == key)
    del entries[index]
    if value is not None:
        entries.add(key=key, value=value)
    path.write_bytes(model.SerializeToString())


def assert_fuses(case, path, output):
    fused = scopefuse.fuse(path)
    assert fused.report.counts == {"LayerNorm": 1}
    fused.save(output)
    assert_same_outputs(case, onnx.load(output))
    assert_same_outputs(case, fused.model)


def assert_refused(path, cause):
    before = sorted(path.parent.iterdir())
    result = CliRunner().invoke(main, ["fuse", str(path)], catch_exceptions=False)
    assert result.exit_code == 1 and cause in result.output and len(result.output.splitlines()) == 1
    assert sorted(path.parent.iterdir()) == before


def test_output_gets_a_data_file_of_its_own(case, tmp_path):
    assert_fuses(case, save(case.model, tmp_path / "in"), tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx").stat().st_size < 4096 < (tmp_path / "out.onnx.data").stat().st_size


def test_length_follows_from_the_shape(case, tmp_path):
    rewrite(path := save(case.model, tmp_path / "in"), "length", None)
    assert_fuses(case, path, tmp_path / "out.onnx")


def test_hugging_face_cache(case, tmp_path):
    blobs, snapshot = save(case.model, tmp_path / "blobs").parent, tmp_path / "snapshots/main/onnx"
    snapshot.mkdir(parents=True)
    for name, digest in (("model.onnx", "1a2b"), ("weights.bin", "3c4d")):
        (blobs / name).rename(blobs / digest)
        (snapshot / name).symlink_to(Path("../../../blobs") / digest)
    assert_fuses(case, snapshot / "model.onnx", snapshot / "fused.onnx")


@pytest.mark.parametrize(
    "location", ["../outside.bin", "{outside}", "link.bin", "up/outside.bin", "sub/../../outside.bin"]
)
def test_data_outside_the_directory_is_refused(location, case, tmp_path):
    path = save(case.model, tmp_path / "in")
    (outside := tmp_path / "outside.bin").write_bytes((path.parent / "weights.bin").read_bytes())
    (path.parent / "link.bin").symlink_to(outside)
    (path.parent / "up").symlink_to(tmp_path)
    rewrite(path, "location", location.format(outside=outside))
    assert_refused(path, "outside the model's directory")


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("location", "gone.bin", "'gone.bin' is missing"),
        ("location", None, "not a regular file"),
        ("location", "a\0b", "not a file name"),
        ("location", "x" * 5000, "cannot read"),
        ("offset", "99999999", "cut short"),
        ("offset", "-1", "cut short"),
        ("offset", "one", "bad offset"),
        ("length", "8", "needs 131072 bytes"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_reference(key, value, cause, case, tmp_path):
    rewrite(path := save(case.model, tmp_path / "in"), key, value)
    assert_refused(path, cause)


def test_bytes_cannot_reach_files(case, tmp_path):
    with pytest.raises(scopefuse.ModelError, match="pass its path"):
        scopefuse.fuse(save(case.model, tmp_path / "in").read_bytes())


def test_output_that_is_the_data_is_refused(case, tmp_path):
    path = save(case.model, tmp_path / "in", location="out.onnx.data")
    for name in ("out.onnx", "out.onnx.data"):
        with pytest.raises(scopefuse.ModelError, match="overwrite the input"):
            scopefuse.fuse(path).save(path.parent / name)


def test_weights_that_change_before_saving_are_noticed(case, tmp_path):
    fused = scopefuse.fuse(path := save(case.model, tmp_path / "in"))
    with (path.parent / "weights.bin").open("ab") as file:
        file.write(b"more")
    with pytest.raises(scopefuse.ModelError, match="changed while it was in use"):
        fused.save(tmp_path / "out.onnx")
    assert [each.name for each in tmp_path.iterdir()] == ["in"]


def test_more_data_files_than_descriptors(tmp_path):
    g = Graph()
    weights = [g.weight(f"w{index}", (16,), scale=0.01) for index in range(2000)]
    case = g.case(g.Sum(layer_norm(g, g.input()), *weights))
    path = save(case.model, tmp_path / "in", all_tensors_to_one_file=False, convert_attribute=False)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        assert_fuses(case, path, tmp_path / "out.onnx")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
