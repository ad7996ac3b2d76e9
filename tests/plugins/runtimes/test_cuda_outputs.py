"""The models of onnxruntime-cuda against the original nodes on the CPU.

With onnxruntime-gpu, every case runs on the GPU. Otherwise the target's own cases run on the CPU's kernels.
"""

import numpy as np
import onnx
import pytest
from onnx import helper

from scopefuse_runtimes.onnxruntime import CPU
from tests.plugins.differential import CPU_PROVIDER, CUDA_PROVIDER, CUDA_TARGET, IsolatedRunner
from tests.plugins.runtimes import contracts
from tests.plugins.test_lowerings import CASES, find_differences
from tests.zoo import run
from tests.zoo.libraries import ort

HAS_GPU = CUDA_PROVIDER in ort.get_available_providers()


@pytest.fixture(scope="module")
def runners():
    reference, device = IsolatedRunner(), IsolatedRunner(CUDA_PROVIDER if HAS_GPU else CPU_PROVIDER)
    yield reference, device
    reference.close()
    device.close()


@pytest.mark.parametrize(
    "case, dtype",
    [
        pytest.param(case, dtype, id=f"{case.name}-{dtype}")
        for case in CASES
        for dtype in case.dtypes
        if dtype != "float64" and (HAS_GPU or CUDA_TARGET in case.targets)
    ],
)
def test_cuda_lowering_matches_original_nodes(case, dtype, runners):
    reference, device = runners
    model, inputs = case.create_model(dtype)
    fused, report = contracts.fuse_and_check(model, **case.options)
    if CUDA_TARGET in case.targets:
        assert {fusion.became for fusion in report.fusions if fusion.result.op == case.op} == {CUDA_TARGET}
    if all(fusion.became != CUDA_TARGET for fusion in report.fusions):
        pytest.skip("no lowering applies")
    if not HAS_GPU and not all(CPU.has_kernel(f"{node.domain}.{node.op_type}", dtype) for node in fused.graph.node):
        pytest.skip("needs onnxruntime-gpu")
    feeds = list(case.generate_feeds(inputs))
    arrays = [feed for _, feed, _ in feeds]
    expected, actual = reference.run(model, arrays), device.run(fused, arrays)
    assert not isinstance(expected[0], Exception), expected[0]
    if HAS_GPU and any(isinstance(result, Exception) for result in actual):
        device.close()  # A failed kernel can leave the CUDA context unusable.
    differences = list(find_differences(case, feeds, expected, actual))
    assert not differences, "\n".join(differences)


def discard_kernel_nan(graph):
    """Replace each NaN that an attention kernel returns by 0. A GPU's kernels skip masked keys; the CPU's do not."""
    for index, node in reversed(list(enumerate(graph.node))):
        for attribute in node.attribute:
            discard_kernel_nan(attribute.g)
        if node.op_type.endswith("Attention"):
            y, node.output[0] = node.output[0], f"{node.output[0]}_raw"
            zero = onnx.numpy_helper.from_array(np.float16(0))
            graph.node.insert(index + 1, helper.make_node("Constant", [], [f"{y}_zero"], value=zero))
            graph.node.insert(index + 2, helper.make_node("IsNaN", node.output[:1], [f"{y}_is_nan"]))
            graph.node.insert(index + 3, helper.make_node("Where", [f"{y}_is_nan", f"{y}_zero", node.output[0]], [y]))


@pytest.mark.parametrize("case", [case for case in CASES if case.name.endswith("late_nan")], ids=lambda x: x.name)
def test_nan_of_a_masked_key_is_restored_beside_the_kernel(case):
    model, inputs = case.create_model("float16")
    fused = onnx.ModelProto.FromString(contracts.fuse_and_check(model)[0].SerializeToString())
    discard_kernel_nan(fused.graph)
    _, feed, _ = next(case.generate_feeds(inputs))
    feed["x"][0, -1, 0] = np.inf
    for each in (model, fused):
        (y,) = run(each, feed, ["y"])
        assert np.isnan(y[0]).all() and np.isfinite(y[1]).all()
