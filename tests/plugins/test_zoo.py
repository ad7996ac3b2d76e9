"""Every model of the zoo through every target that runs, judged by the real runtimes."""

import functools
import json
import os
import subprocess
import sys
from collections import Counter

import onnx
import pytest

import scopefuse
from tests.zoo import LAYERS, TRAPS, assert_same_outputs

CASES = LAYERS | TRAPS


def targets(name):
    """TensorFlow's default is `function`."""
    return ("onnx", "onnxruntime", "function") if name.startswith(("onnx", "torch")) else ("function",)


@functools.lru_cache(maxsize=1)
def build(name):
    return CASES[name]()


@pytest.mark.parametrize(("name", "target"), [(name, target) for name in CASES for target in targets(name)])
def test_fuses_its_layers_and_keeps_its_outputs(name, target):
    case = build(name)
    given = case.model.SerializeToString()
    fused = scopefuse.fuse(given, target=target)
    counts = Counter(fusion.result.op for fusion in fused.report.fusions)
    assert {op: counts[op] for op in case.layers} == case.layers, fused.report.refusals
    assert not [op for op in case.never if counts[op]]

    model = type(case.model).FromString(fused.model)
    # Some of onnxruntime's own ops are in ONNX's domain, where the checker rejects them.
    if case.is_onnx and target != "onnxruntime":
        onnx.checker.check_model(model, full_check=True)
    assert_same_outputs(case, model)

    assert scopefuse.apply(given, json.loads(fused.report.model_dump_json())).model == fused.model

    again = scopefuse.fuse(fused.model, target=target)
    assert all(fusion.became == "inline" for fusion in again.report.fusions)
    assert again.model == fused.model


@pytest.mark.parametrize("name", ["torch_decoder_cache_script", "tf1_bert"])
def test_every_process_writes_the_same_bytes(name, tmp_path):
    (path := tmp_path / "model").write_bytes(build(name).model.SerializeToString())
    command = [sys.executable, "-m", "scopefuse", "fuse", path]
    subprocess.run(command, env=os.environ | {"PYTHONHASHSEED": "1"}, check=True, capture_output=True)
    assert (tmp_path / "model.fused").read_bytes() == scopefuse.fuse(path.read_bytes()).model
