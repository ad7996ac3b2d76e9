"""Quantized models: layers between quantizers are fused, and those with a quantizer inside are reported."""

import numpy as np
import pytest

import scopefuse
from tests.plugins.differential import IsolatedRunner, LoweringCase

SHAPE = ("batch", 2, 5, 8)


def quantize(g, x):
    parameters = 0.05, np.array(128, np.uint8)
    return g.DequantizeLinear(g.QuantizeLinear(x, *parameters), *parameters)


def build_silu(g, convert):
    x = quantize(g, g.input("x", SHAPE))
    return x * convert(g.Sigmoid(x))


def build_gelu(g, convert):
    x = quantize(g, g.input("x", SHAPE))
    return x * convert(g.Erf(x / 2**0.5) + 1.0) * 0.5


def build_norm(g, convert):
    x = quantize(g, g.input("x", SHAPE))
    return x / g.Sqrt(convert(g.ReduceMean(x * x, axes=[-1])) + 1e-5)


def build_attention(g, convert):
    query, key, value = (quantize(g, g.input(name, SHAPE)) for name in ("query", "key", "value"))
    return g.Softmax(convert(query @ g.Transpose(key, perm=[0, 1, 3, 2])) * 0.35, axis=-1) @ value


@pytest.mark.parametrize(
    "build, op, layer",
    [
        (build_silu, "Silu", "Silu"),
        (build_gelu, "Gelu", "Gelu"),
        (build_norm, "RMSNorm", "norm"),
        (build_attention, "Attention", "attention"),
    ],
)
@pytest.mark.parametrize("is_inside", [False, True])
def test_only_a_quantizer_inside_prevents_a_fusion(build, op, layer, is_inside):
    case = LoweringCase("", op, lambda g: quantize(g, build(g, lambda x: quantize(g, x) if is_inside else x)))
    report = scopefuse.fuse(case.create_model()[0], target="onnxruntime").report
    reasons = [refusal.reason for refusal in report.refusals if refusal.pass_name == "quantized_layers"]
    assert [fusion.result.op for fusion in report.fusions] == [op] * (not is_inside)
    assert reasons == [f"QuantizeLinear rounds a tensor inside this {layer}, and a fused op would not"] * is_inside


def test_branch_on_a_transposed_dequantization_loads():
    def build(g):
        x = g.Transpose(quantize(g, g.input("x", ("batch", "length", 16))), perm=[0, 2, 1])
        return g.Conv(g.Concat(g.input("state", ("batch", 16, 3)), x, axis=2), g.weight("weight", (16, 1, 4)), group=16)

    case, runner = LoweringCase("", "", build), IsolatedRunner()
    model, inputs = case.create_model()
    fused, feeds = (
        scopefuse.fuse(model, target="onnxruntime").model,
        [case.create_feed(inputs, {"batch": 2, "length": 3})],
    )
    assert "If" in [node.op_type for node in fused.graph.node]
    try:
        np.testing.assert_allclose(runner.run(fused, feeds), runner.run(model, feeds), atol=1e-5)
    finally:
        runner.close()
