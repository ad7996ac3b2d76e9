"""The layers that have a form of their own on CUDA, for the differential tests."""

from functools import partial

from tests.plugins.differential import CUDA_TARGET, LoweringCase
from tests.plugins.nn.lowering_cases import NARROW, apply_weights, divide_by_rms, standardize
from tests.zoo.onnx_builder import gelu


def build_biased_skip_norm(normalize, weights, shape, g):
    x = g.input("x", shape)
    total = (x @ g.weight("matrix", (16, 16)) + g.weight("projection_bias", (16,))) + x @ g.weight("other", (16, 16))
    return {"y": apply_weights(g, normalize(g, total, [-1]), (16,), weights), "total": total}


def build_group_norm(g, *, channel_count=8, group_count=2, has_silu=True, size=("h", "w")):
    image = g.Conv(g.input("x", ["b", 3, *size]), g.weight("kernel", (channel_count, 3, 1, 1)))
    y = g.Reshape(standardize(g, g.Reshape(image, [0, group_count, -1]), [2]), g.Shape(image))
    y = apply_weights(g, y, (channel_count, 1, 1))
    return y * g.Sigmoid(y) if has_silu else y


def build_skip_norm_after_gemm(g):
    x = g.input("x", ["b", "t", 16])
    product = g.Gemm(g.Reshape(x, [-1, 16]), g.weight("matrix", (16, 16)), g.weight("projection_bias", (16,)))
    total = x @ g.weight("other", (16, 16)) + g.Reshape(product, g.Shape(x))
    return apply_weights(g, standardize(g, total, [-1]), (16,))


def build_geglu(g, width=1280):
    projected = g.input("x", ["b", "t", 16]) @ g.weight("matrix", (16, 2 * width)) + g.weight("bias", (2 * width,))
    return g.Slice(projected, [0], [width], [2]) * gelu(g, g.Slice(projected, [width], [2 * width], [2]))


def create_case(name, op, build, **details):
    return LoweringCase(name, op, build, targets=(CUDA_TARGET,), dtypes=NARROW, may_raise_if_empty=True, **details)


CASES = [
    *(
        create_case(f"biased_{op}_rank_{len(shape)}", op, partial(build_biased_skip_norm, normalize, weights, shape))
        for op, normalize, weights in (
            ("SkipLayerNorm", standardize, "scale bias"),
            ("SkipRMSNorm", divide_by_rms, "scale"),
        )
        for shape in (["b", "t", 16], ["b", "h", "w", 16])
    ),
    create_case("skip_layer_norm_after_gemm", "SkipLayerNorm", build_skip_norm_after_gemm),
    create_case("cuda_geglu", "GeGLU", build_geglu),
    create_case("cuda_group_norm", "GroupNorm", partial(build_group_norm, has_silu=False)),
    create_case("cuda_group_norm_with_silu", "Silu", build_group_norm),
]
