"""Transformer layers whose feed-forward network is no MLP: quantized, convolutional, or with a norm inside."""

import numpy as np
import pytest

from scopefuse import Target, hookimpl, lowering
from scopefuse_blocks.transformer import transformer_block
from tests.plugins.blocks.test_transformer import assert_unchanged, fuse_blocks
from tests.plugins.differential import create_session
from tests.zoo.data import noise
from tests.zoo.onnx_builder import Graph, Value, attention, gelu, layer_norm

WIDTH = 16


def create_bytes(name, *shape):
    return (noise(name, shape, 1e4) % 256).astype(np.uint8)


def project_float(g, x, name):
    return x @ g.weight(name, (WIDTH, WIDTH))


def project_int4(g, x, name, **attrs):
    parameters = create_bytes(name, WIDTH, 1, 8), abs(noise(name, (WIDTH,), 0.05))
    return g.MatMulNBits(x, *parameters, K=WIDTH, N=WIDTH, bits=4, block_size=16, domain="com.microsoft", **attrs)


def project_dynamic_int8(g, x, name):
    codes, scale, zero_point = g.DynamicQuantizeLinear(x), Value(g, f"{name}_scale"), Value(g, f"{name}_zero_point")
    g.nodes[-1].output.extend([scale.name, zero_point.name])
    product = g.MatMulInteger(codes, create_bytes(name, WIDTH, WIDTH), zero_point, np.array(128, np.uint8))
    return g.Cast(product, to=1) * (scale * 0.004)


def project_qdq(g, x, name):
    parameters = 0.05, np.array(128, np.uint8)
    weight = g.DequantizeLinear(create_bytes(name, WIDTH, WIDTH), 0.004, parameters[1])
    return g.DequantizeLinear(g.QuantizeLinear(x, *parameters), *parameters) @ weight


def transpose_channels(g, x):
    return g.Transpose(x, perm=[0, 2, 1])


def convolve(g, x, name):
    return g.Conv(x, g.weight(name, (WIDTH, WIDTH, 3)), pads=[1, 1])


def project_convolution(g, x, name):
    return transpose_channels(g, convolve(g, transpose_channels(g, x), name))


def project_normalized(g, x, name):
    return project_float(g, layer_norm(g, x, f"{name}_norm"), name)


def build_layer(apply_network):
    g = Graph()
    x = (x := g.input()) + attention(g, x)[0]
    return g.case(x + apply_network(g, x)).model


@pytest.mark.parametrize(
    ("project", "expected_op"),
    [
        (project_int4, "matmul_nbits"),
        (project_dynamic_int8, "integer_matmul"),
        (project_qdq, "quantize"),
        (project_convolution, "conv"),
        (project_normalized, "LayerNorm"),
    ],
)
def test_the_steps_describe_any_projections(project, expected_op):
    model = build_layer(lambda g, x: project(g, gelu(g, project(g, x, "up")), "down"))
    fused, [block] = fuse_blocks(model, target="custom")
    assert block.result.attrs["sublayers"] == ["self_attention", "feed_forward"]
    assert [step["op"] for step in block.result.attrs["steps"]].count(expected_op) == 2
    feed = {"x": noise("x", (2, 5, WIDTH), 1)}
    [expected] = create_session(model.SerializeToString(), optimize=False).run(None, feed)
    [actual] = fused.run(feed).values()
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_a_channels_first_stream_ends_after_the_transpose_of_its_norm():
    def normalize(x, name):
        return transpose_channels(g, layer_norm(g, transpose_channels(g, x), name))

    g = Graph()
    x = g.Relu(transpose_channels(g, g.input()))
    x = normalize(x + transpose_channels(g, attention(g, transpose_channels(g, x))[0]), "norm_1")
    y = normalize(x + convolve(g, g.Relu(convolve(g, x, "up")), "down"), "norm_2")
    fused, [block] = fuse_blocks(g.case(y).model, target="custom")
    assert block.result.attrs["post_norm"]
    assert [step["op"] for step in block.result.attrs["steps"][-3:]] == ["transpose", "LayerNorm", "transpose"]
    assert_unchanged(fused)


def apply_conformer_convolution(g, x):
    gated = project_float(g, x, "values") * g.Sigmoid(project_float(g, x, "gate"))
    return project_float(g, g.Relu(project_convolution(g, gated, "depthwise")), "output")


def apply_rounding_int4(g, x):
    return project_int4(g, g.Relu(project_int4(g, x, "up", accuracy_level=4)), "down", accuracy_level=4)


@pytest.mark.parametrize(
    ("apply_network", "reason"),
    [
        (apply_conformer_convolution, "no feed-forward network follows"),
        (lambda g, x: g.Relu(project_convolution(g, x, "up")), "no feed-forward network follows"),
        (apply_rounding_int4, "MatMulNBits has no reference"),
    ],
)
def test_other_branches_are_refused(apply_network, reason):
    fused, blocks = fuse_blocks(build_layer(apply_network))
    assert not blocks
    assert any(reason in refusal.reason for refusal in fused.report.refusals)


def test_the_gate_of_an_attention_is_no_parallel_network():
    g = Graph()
    x = g.input()
    gated = attention(g, x)[0] * g.Relu(project_float(g, x, "gate"))
    assert not fuse_blocks(g.case(x + project_float(g, gated, "output")).model)[1]


@pytest.mark.parametrize("has_zero_points", [False, True])
def test_the_lowering_of_a_wide_int4_block_is_verified_on_a_narrow_one(has_zero_points):
    width, head_size, block_count = 256, 64, 8

    def project(x, name):
        parameters = [create_bytes(name, width, block_count, 16), abs(noise(name, (width * block_count,), 0.01))]
        parameters += [create_bytes(name, width, block_count // 2)] * has_zero_points
        return g.MatMulNBits(x, *parameters, K=width, N=width, bits=4, block_size=32, domain="com.microsoft")

    def split_heads(name, perm):
        return g.Transpose(g.Reshape(project(x, name), [0, 0, width // head_size, head_size]), perm=perm)

    @lowering("TransformerBlock", "npu")
    def lower_block(b, *inputs, **attrs):
        lowered_widths.append(inputs[0].shape[-1])
        return b.op("Block", *inputs, domain="npu", reference=lambda *arrays: transformer_block(*arrays, **attrs)[0])

    class Npu:
        @hookimpl
        def scopefuse_targets(self):
            return [Target("npu", fallback="inline")]

        @hookimpl
        def scopefuse_lowerings(self):
            return [lower_block]

    g, lowered_widths = Graph(), []
    x = g.input("x", ["batch", "length", width])
    probabilities = g.Softmax(split_heads("q", [0, 2, 1, 3]) @ split_heads("k", [0, 2, 3, 1]) * 0.125, axis=-1)
    context = g.Transpose(probabilities @ split_heads("v", [0, 2, 1, 3]), perm=[0, 2, 1, 3])
    y = x + project(g.Reshape(context, [0, 0, width]), "output")
    model = g.case(y + project(g.Relu(project(y, "up")), "down"), feeds=[{}]).model
    _, [block] = fuse_blocks(model, target="npu", plugins=[Npu()])
    assert (block.became, block.unverified) == ("npu", "")
    assert min(lowered_widths) == 32
