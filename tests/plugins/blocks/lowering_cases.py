"""Blocks as primitive ops, for the differential test."""

from functools import partial

import numpy as np

from tests.plugins.differential import LoweringCase

ORT = ("onnxruntime",)
NARROW = ("float32", "float16")
WIDTH = 16

create_case = partial(LoweringCase, options={"enable": ["blocks"]})


def build_projections(g):
    x = g.input("x", ["batch", "length", WIDTH])

    def project(name):
        y = x @ g.weight(name, (WIDTH, WIDTH), scale=0.05) + g.weight(f"{name}_bias", (WIDTH,))
        return g.Transpose(g.Reshape(y, [0, 0, 2, WIDTH // 2]), perm=[0, 2, 1, 3])

    q, k, v = map(project, "qkv")
    probabilities = g.Softmax(q @ g.Transpose(k, perm=[0, 1, 3, 2]), axis=-1)
    # With its probabilities as an output, the attention keeps its nodes, and only the projections are lowered.
    return {"y": probabilities @ v, "probabilities": probabilities}


def build_gated_mlp(g):
    x = g.input("x", ["batch", "length", WIDTH])
    gates = x @ g.weight("gate", (WIDTH, 24), scale=0.05) + g.weight("gate_bias", (24,))
    hidden = gates * g.Sigmoid(gates) * (x @ g.weight("up", (WIDTH, 24), scale=0.05))
    return hidden @ g.weight("down", (24, WIDTH), scale=0.05)


def build_embedding(g):
    shapes = {"words": ["batch", "length"], "positions": [1, "length"], "segments": ["batch", "length"]}
    words, positions, segments = (
        g.Gather(g.weight(f"{name}_table", (row_count, WIDTH)), g.input(name, shape, np.int64))
        for row_count, (name, shape) in zip((30, 20, 2), shapes.items(), strict=True)
    )
    return g.LayerNormalization(words + positions + segments, g.weight("scale", (WIDTH,)), g.weight("bias", (WIDTH,)))


def build_conv_batch_norm(g):
    y = g.Conv(g.input("x", ["batch", 4, 6, 7]), g.weight("kernel", (6, 2, 3, 3)), group=2, pads=[1, 1, 1, 1])
    statistics = g.weight("mean", (6,), 2.0), g.weight("variance", (6,), 1.0, 0.1)
    return g.Relu(g.BatchNormalization(y, g.weight("scale", (6,)), g.weight("bias", (6,)), *statistics))


CASES = [
    create_case("qkv_projection", "QKVProjection", build_projections),
    create_case("gated_mlp", "GatedMLP", build_gated_mlp, targets=ORT, dtypes=NARROW),
    create_case(
        "embed_layer_norm", "EmbedLayerNorm", build_embedding, targets=ORT, dtypes=NARROW, may_raise_if_empty=True
    ),
    create_case("conv_batch_norm", "ConvBatchNorm", build_conv_batch_norm, dtypes=NARROW),
]
