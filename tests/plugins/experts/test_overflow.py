"""A dense export is NaN where an unselected expert is not finite, and so is what it is lowered to."""

from dataclasses import replace

import numpy as np
import pytest
from onnx import numpy_helper

import scopefuse
from tests.plugins.differential import CUDA_TARGET, create_session
from tests.plugins.experts.mixtures import Mixture

DENSE = Mixture("dense", hidden_size=128, intermediate_size=512, expert_count=5)


def scale_last_expert(model, name, factor, rows=slice(None)):
    """Scale some outputs of one matrix of the last expert, which the router then selects for no positive input."""
    for tensor in model.graph.initializer:
        array = numpy_helper.to_array(tensor).copy()
        if tensor.name == "router":
            array[:, -1] = -1
        elif tensor.name == name:
            array[-1, rows] *= factor
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def count_weights(model):
    return sum(np.prod(tensor.dims) for tensor in model.graph.initializer)


# In float32, the CPU also runs the com.microsoft.MoE of the CUDA target.
@pytest.mark.parametrize(
    "stage, target, name, factor, has_nan",
    [
        ("output", "onnx", "gate_up", 1e20, True),
        ("output", "onnx", "down", 1e38, True),
        ("output", CUDA_TARGET, "down", 1e38, True),
        ("hidden", "onnx", "gate_up", 1e20, True),
        ("hidden", "onnx", "down", 1e38, False),
        ("input", "onnx", "gate_up", 1e20, False),
        ("input", CUDA_TARGET, "down", np.nan, True),
    ],
)
def test_unselected_expert_gives_nan_where_the_original_does(stage, target, name, factor, has_nan):
    model = replace(DENSE, weighted_stage=stage, k=1 if stage == "input" else 2).create_case().model
    scale_last_expert(model, name, factor, slice(3) if name == "down" else slice(None))
    fused, report = scopefuse.fuse(model, target=target)
    (fusion,) = (fusion for fusion in report.fusions if fusion.result.op == "MoE")
    assert (fusion.result.attrs["zeroed_stage"], fusion.became, fusion.unverified) == (stage, target, "")
    assert count_weights(fused) < count_weights(model) + 100
    # The first token is too small to overflow.
    x = np.random.default_rng(0).uniform(0.5, 1, (1, 3, 128)) * np.array([1e-6, 1e3, 1e3])[:, None]
    feed = {"x": x.astype(np.float32)}
    expected, actual = (create_session(m.SerializeToString(), optimize=True).run(None, feed)[0] for m in (model, fused))
    assert np.isnan(expected).any() == has_nan
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4 * np.nanmax(np.abs(expected), initial=0))


def test_float16_experts_that_may_overflow_keep_their_nodes():
    report = scopefuse.fuse(DENSE.create_case(np.float16).model).report
    (fusion,) = (fusion for fusion in report.fusions if fusion.result.op == "MoE")
    assert (fusion.became, "float16" in fusion.note) == ("inline", True)
