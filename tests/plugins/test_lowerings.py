"""Every lowering of every target against the original nodes, on onnxruntime's kernels or ONNX's references."""

import importlib
import sys
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import numpy as np
import onnx
import pytest

from scopefuse.registry import Registry
from tests.plugins.differential import (
    CUDA_TARGET,
    STANDARD_TARGET,
    IsolatedRunner,
    describe_difference,
    fuse_once,
    run_reference,
)
from tests.zoo.onnx_builder import Graph

CASES = [
    case
    for path in sorted(Path(__file__).parent.glob("*/*lowering_cases.py"))
    for case in importlib.import_module(f"tests.plugins.{path.parent.name}.{path.stem}").CASES
]


@pytest.fixture(scope="module")
def runner():
    runner = IsolatedRunner()
    yield runner
    runner.close()


@pytest.fixture(scope="module")
def openvino_core():
    sys.modules["openvino_telemetry"] = None
    return pytest.importorskip("openvino").Core()


def fuse_case(case, model, target, dtype):
    """Return the fused model, or None if no lowering applied."""
    fused, report = fuse_once(model, target, case.options)
    fusions = [fusion for fusion in report.fusions if fusion.result.op == case.op]
    if dtype == "float32":
        assert fusions, report.refusals
        for fusion in fusions:
            assert (fusion.became != target) == (target in case.refusals), (target, fusion.note)
            assert case.refusals.get(target, "") in fusion.note
    for fusion in report.fusions:
        assert not fusion.unverified
        assert "is not exact" not in fusion.note
    if target in ("onnx", STANDARD_TARGET):
        onnx.checker.check_model(fused, full_check=True)
    return fused if any(fusion.became == target for fusion in report.fusions) else None


def find_differences(case, feeds, expected_runs, actual_runs):
    for (description, feed, condition), expected, actual in zip(feeds, expected_runs, actual_runs, strict=True):
        if isinstance(actual, BrokenProcessPool):
            yield f"{description}: the process aborted"
        elif isinstance(actual, Exception):
            may_raise = case.may_raise_if_empty and any(array.size == 0 for array in feed.values())
            if not may_raise and not isinstance(expected, Exception):
                yield f"{description}: {actual}"
        elif not isinstance(expected, Exception):
            differences = (describe_difference(x, y, condition) for x, y in zip(actual, expected, strict=True))
            yield from (f"{description}: {difference}" for difference in differences if difference)


@pytest.mark.parametrize(
    "case, dtype", [pytest.param(case, dtype, id=f"{case.name}-{dtype}") for case in CASES for dtype in case.dtypes]
)
@pytest.mark.usefixtures("ignore_attention_costs")
def test_lowering_matches_original_nodes(case, dtype, runner):
    model, inputs = case.create_model(dtype)
    feeds = list(case.generate_feeds(inputs))
    arrays = [feed for _, feed, _ in feeds]
    expected = runner.run(model, arrays)
    assert not isinstance(expected[0], Exception), expected[0]
    differences = []
    # runtimes/test_cuda.py runs the CUDA target.
    for target in (target for target in case.targets if target != CUDA_TARGET):
        if fused := fuse_case(case, model, target, dtype):
            actual = (run_reference if target == STANDARD_TARGET else runner.run)(fused, arrays)
            differences += (f"{target}, {line}" for line in find_differences(case, feeds, expected, actual))
    assert not differences, "\n".join(differences)


@pytest.mark.parametrize(
    "case", [case for case in CASES if "onnx" in {*case.targets} - {*case.refusals}], ids=lambda case: case.name
)
@pytest.mark.usefixtures("ignore_attention_costs")
def test_default_target_runs_in_openvino(case, runner, openvino_core):
    model, inputs = case.create_model()
    _, feed, _ = next(case.generate_feeds(inputs))
    fused = openvino_core.read_model(fuse_once(model, "onnx", case.options).model.SerializeToString())
    actual = openvino_core.compile_model(fused, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(feed)
    for output, expected in zip(model.graph.output, runner.run(model, [feed])[0], strict=True):
        np.testing.assert_allclose(actual[output.name], expected, atol=1e-4)


def test_every_lowering_has_a_case():
    registered = {(lowering.op, lowering.target) for lowering in Registry().lowerings if not lowering.always_refuses}
    assert registered <= {(case.op, target) for case in CASES for target in case.targets}


def test_runner_survives_an_abort(runner):
    g = Graph()
    y = g.GRU(g.input("x", ["t", "b", 2]), g.weight("w", (1, 3, 2)), g.weight("r", (1, 3, 1)), hidden_size=1)
    feeds = [{"x": np.ones((2, batch_size, 2), np.float32)} for batch_size in (0, 1)]
    aborted, (sequence,) = runner.run(g.case(y, feeds=feeds).model, feeds)
    assert isinstance(aborted, BrokenProcessPool)
    assert sequence.shape == (2, 1, 1, 1)
