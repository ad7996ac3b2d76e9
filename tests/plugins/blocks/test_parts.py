"""The blocks that a layer is made of, and their lowerings."""

import numpy as np
import onnx
import pytest

import scopefuse
from scopefuse.testing import assert_fuses, assert_refuses, assert_refuses_lookalikes, build
from scopefuse_blocks.convolution import ConvBatchNorm
from scopefuse_blocks.embedding import EmbedLayerNorm
from scopefuse_blocks.feed_forward import gated_mlp, mlp
from scopefuse_blocks.projections import QKVProjection
from tests.plugins.blocks.layers import HIDDEN, SHAPE, WIDTH, Layers
from tests.zoo.data import noise
from tests.zoo.onnx_builder import Graph
from tests.zoo.runtimes import assert_same_outputs

ACTIVATIONS = {
    "relu": lambda y: y.relu(),
    "relu_squared": lambda y: y.relu() ** 2,
    "silu": lambda y: y * y.sigmoid(),
    "gelu": lambda y: y * ((y / 2**0.5).erf() + 1) * 0.5,
}
ACTIVATION_PASSES = ["silu", "gelu"]
ATTENTION_PASSES = ["softmax", "attention"]


def assert_lowered(model, op, target, kernel, count=1):
    """Assert that `op` becomes verified nodes with `count` of type `kernel`, which compute the same in onnxruntime."""
    fused = scopefuse.fuse(getattr(model, "model", model), enable=["blocks"], target=target)
    [fusion] = [fusion for fusion in fused.report.fusions if fusion.result.op == op]
    assert (fusion.became, fusion.note, fusion.unverified) == (target, "", "")
    assert [node.op_type for node in fused.model.graph.node].count(kernel) == count
    if hasattr(model, "model"):
        assert_same_outputs(model, fused.model)
    else:
        assert all(difference.acceptable for difference in fused.check())
    return fusion.result


@pytest.mark.parametrize("format", ["onnx", "tensorflow"])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_feed_forward_networks_bind_their_activation(activation, gated, format):
    model = build(lambda x: Layers().feed_forward(x, gated=gated, activate=ACTIVATIONS[activation]), format, x=SHAPE)
    settings = {"after": ACTIVATION_PASSES, "target": "function", "run": format == "onnx"}
    [result] = assert_fuses(gated_mlp if gated else mlp, model, count=1, **settings)
    assert (result.attrs["activation"], result.scopes[0]) == (activation, "mlp")


@pytest.mark.parametrize("up_first", [False, True])
def test_a_packed_gate_is_found_in_either_half(up_first):
    def apply_mlp(x):
        layers = Layers()
        packed = layers.project(x, 2 * HIDDEN, "packed")
        halves = [
            packed.native("Slice", *(np.array([n]) for n in (start, start + HIDDEN, -1))) for start in (0, HIDDEN)
        ]
        return layers.project(halves[up_first].relu() * halves[not up_first], WIDTH, "down")

    [result] = assert_fuses(gated_mlp, build(apply_mlp, x=SHAPE), count=1, target="function")
    assert result.attrs["up_first"] == up_first


def test_feed_forward_lookalikes_are_refused():
    model = build(lambda x: Layers().feed_forward(x, gated=True, activate=ACTIVATIONS["relu"]), x=SHAPE)
    assert_refuses_lookalikes(gated_mlp, model)
    clipped = build(lambda x: Layers().feed_forward(x, activate=lambda y: np.minimum(y.relu(), 100)), x=SHAPE)
    assert_refuses(mlp, clipped, because="differs from MLP")


def test_wide_weights_are_verified_at_a_small_size():
    def apply_mlp(x):
        return (x @ noise("up", (1024, 4096))).relu() @ noise("down", (4096, 1024))

    assert_fuses(mlp, build(apply_mlp, x=("batch", 512, 1024)), count=1, run=False, target="function")


def test_the_gate_and_the_values_are_packed():
    assert_lowered(
        build(lambda x: Layers().feed_forward(x, gated=True), x=SHAPE), "GatedMLP", "onnxruntime", "MatMul", 2
    )


@pytest.mark.parametrize("opset", [13, 18])
def test_the_projections_are_packed(opset):
    assert_lowered(build(Layers().attend, opset=opset, x=SHAPE), "QKVProjection", "onnxruntime", "MatMul", 2)


def test_cross_attention_has_no_common_projection():
    model = build(Layers().attend, x=SHAPE, memory=SHAPE)
    assert_refuses(QKVProjection, model, after=ATTENTION_PASSES, because="different tensors")


@pytest.mark.parametrize(("has_zero_points", "is_flat"), [(False, False), (True, False), (True, True)])
def test_quantized_projections_are_packed_without_requantizing(has_zero_points, is_flat):
    class QuantizedLayers(Layers):
        def project(self, x, width, name, *, bias=True):
            def create_bytes(*shape):
                return (noise(name, shape, 1e4) % 256).astype(np.uint8)

            parameters = [abs(noise(name, (width, 1), 0.05)), *[create_bytes(width, 1)] * has_zero_points]
            parameters = [array.ravel() if is_flat else array for array in parameters]
            attrs = {"K": WIDTH, "N": width, "bits": 4, "block_size": 16}
            return x.native(
                "com.microsoft.MatMulNBits", create_bytes(width, 1, 8), *parameters, **attrs
            ) + self.create_weight(width)

    result = assert_lowered(build(QuantizedLayers().attend, x=SHAPE), "QKVProjection", "onnxruntime", "MatMulNBits", 2)
    assert result.attrs == {"bits": 4, "block_size": 16}


def create_embedding(*, has_segments, is_residual=False):
    g = Graph()
    tables = {"words": ("batch", "length"), "positions": (1, "length"), "segments": (1, "length")}
    total = None
    for rows, (name, shape) in zip((50, 40, 33)[: 2 + has_segments], tables.items(), strict=False):
        term = g.Gather(g.weight(f"{name}_table", (rows, WIDTH)), g.Sub(g.input(name, shape, np.int64), [8]))
        total = term if total is None else total + term
    y = g.LayerNormalization(total, g.weight("scale", (WIDTH,)), g.weight("bias", (WIDTH,)), epsilon=1e-5)
    return g.case(y + total if is_residual else y)


@pytest.mark.parametrize("has_segments", [False, True])
def test_embeddings_become_one_kernel_that_takes_negative_and_broadcast_indices(has_segments):
    assert_lowered(
        create_embedding(has_segments=has_segments), "EmbedLayerNorm", "onnxruntime", "EmbedLayerNormalization"
    )


def test_the_quantizer_keeps_the_positions_of_the_embedding_kernel(tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    case = create_embedding(has_segments=True)
    scopefuse.fuse(case.model, enable=["blocks"], target="onnxruntime").save(tmp_path / "fused.onnx")
    quantize_dynamic(tmp_path / "fused.onnx", tmp_path / "quantized.onnx")
    assert_same_outputs(case, onnx.load(tmp_path / "quantized.onnx"))


def test_the_first_norm_of_a_pre_norm_stack_is_not_the_embedding_norm():
    assert_refuses(EmbedLayerNorm, create_embedding(has_segments=False, is_residual=True).model, because="also read")


def apply_conv_batch_norm(x, *, group=1, bias=False, **window):
    y = x.native("Conv", noise("kernel", (8, 4 // group, 3, 3)), *[noise("conv", (8,))] * bias, group=group, **window)
    statistics = noise("scale", (8,)), noise("bias", (8,)), noise("mean", (8,), mean=3), abs(noise("variance", (8,)))
    return y, y.native("BatchNormalization", *statistics, epsilon=1e-3)


@pytest.mark.parametrize(
    ("settings", "activation"),
    [
        ({}, ""),
        ({"bias": True, "strides": [2, 1], "pads": [1, 0, 2, 1]}, "relu"),
        ({"group": 2, "dilations": [2, 2]}, "relu6"),
        ({"group": 4, "auto_pad": "SAME_LOWER", "strides": [2, 2]}, "silu"),
    ],
)
def test_a_batch_norm_is_folded_into_its_convolution(settings, activation):
    activate = {"": lambda y: y, "relu6": lambda y: y.native("Clip", 0.0, 6.0), **ACTIVATIONS}[activation]
    model = build(lambda x: activate(apply_conv_batch_norm(x, **settings)[1]), x=("batch", 4, 10, 12))
    assert (
        assert_lowered(model, "ConvBatchNorm", "onnxruntime", "BatchNormalization", 0).attrs["activation"] == activation
    )


def test_a_convolution_with_other_consumers_stays():
    assert_refuses(ConvBatchNorm, build(apply_conv_batch_norm, x=(1, 4, 10, 12)), because="other consumers")
