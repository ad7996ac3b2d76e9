"""The target `numpy`. Each kernel is also its op's reference, so scopefuse verifies every node that is emitted."""

import numpy as np

from numpy_backend.kernels import ACTIVATIONS, DOMAIN, KERNELS
from scopefuse import SupportedOp, Target, hookimpl, lowering, require
from scopefuse_blocks.steps import get_parameters

NUMPY = Target(
    "numpy",
    formats=["onnx"],
    inherits=["onnx"],
    enables=["blocks"],
    fallback="inline",
    supports=[SupportedOp(op, dtypes=["float32"]) for op in ("TransformerBlock", "GatedMLP", "QKVProjection")],
    profiles=[],
)
ENCODER_STEPS = ["QKVProjection", "Attention", "Linear", "add", "LayerNorm", "MLP", "add", "LayerNorm"]


def emit_kernel(b, name, *inputs, outputs=1, **attrs):
    return b.node(name, *inputs, domain=DOMAIN, reference=KERNELS[name], outputs=outputs, **attrs).outputs


@lowering("QKVProjection", "numpy")
def lower_projections(b, x, q, k, v, *others, transposed=False, **_):
    require(not others and not transposed and q.rank == 2, "the kernel takes three plain matrices")
    widths = [weight.shape[1] for weight in (q, k, v)]
    return emit_kernel(b, "PackedProjection", x, b.fold(np.concatenate, [q, k, v], axis=1), outputs=3, widths=widths)


@lowering("GatedMLP", "numpy")
def lower_gated_mlp(b, x, gate, down, up=None, *biases, activation, transposed, up_first):
    require(up and not biases and not transposed, "the kernel takes three plain matrices")
    require(activation in ACTIVATIONS, f"the kernel has no {activation}")
    return emit_kernel(b, "GatedMlp", x, b.fold(np.concatenate, [gate, up], axis=1), down, activation=activation)


@lowering("TransformerBlock", "numpy")
def lower_encoder_layer(b, x, *others, steps, **_):
    """If this refuses, the blocks inside the layer get their own kernels."""
    require([step["op"] for step in steps] == ENCODER_STEPS, "the kernel is a plain post-norm encoder layer")
    qkv, masks, output, _, first_norm, mlp, _, second_norm = (get_parameters(step, [x, *others]) for step in steps)
    _, attention, _, _, first_attrs, mlp_attrs, _, second_attrs = (step["attrs"] for step in steps)
    require(not masks, "the kernel takes no mask")
    require(list(map(len, (qkv, output, first_norm, mlp, second_norm))) == [6, 2, 2, 4, 2], "a bias is missing")
    require(mlp_attrs["activation"] in ACTIVATIONS, f"the kernel has no {mlp_attrs['activation']}")
    up, down, up_bias, down_bias = mlp
    weights = [b.fold(pack_columns, qkv[:3]), b.fold(np.concatenate, qkv[3:], axis=None)]
    weights += [b.fold(flatten_rows, output[0]), output[1], *first_norm, up, up_bias, down, down_bias, *second_norm]
    attrs = {"heads": attention["sizes"]["h"], "scale": attention["scale"], "activation": mlp_attrs["activation"]}
    return emit_kernel(
        b, "EncoderLayer", x, *weights, epsilons=[first_attrs["epsilon"], second_attrs["epsilon"]], **attrs
    )


def pack_columns(matrices):
    """Keras keeps the heads of a projection on an axis of their own."""
    return np.hstack([matrix.reshape(len(matrix), -1) for matrix in matrices])


def flatten_rows(matrix):
    return matrix.reshape(-1, matrix.shape[-1])


@hookimpl
def scopefuse_targets():
    return [NUMPY]


@hookimpl
def scopefuse_lowerings():
    return [lower_projections, lower_gated_mlp, lower_encoder_layer]
