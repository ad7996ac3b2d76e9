"""Norms and activations as primitive ops, for the differential test and the benchmark of the lowerings."""

import math
from functools import partial

import numpy as np
from onnx import TensorProto, helper

from tests.plugins.differential import ONNX_TARGETS, STANDARD_TARGET, LoweringCase

ORT = ("onnxruntime",)
WITH_STANDARD = (*ONNX_TARGETS, STANDARD_TARGET)
NARROW = ("float32", "float16")
"""onnxruntime has no float64 kernel for some of the original ops."""


def divide_by_rms(g, x, axes, epsilon=1e-5):
    return x / g.Sqrt(g.ReduceMean(x * x, axes=axes) + epsilon)


def standardize(g, x, axes, epsilon=1e-5):
    return divide_by_rms(g, x - g.ReduceMean(x, axes=axes), axes, epsilon)


def apply_weights(g, y, weight_shape, weights="scale bias"):
    y = y * g.weight("scale", weight_shape, 1.0) if "scale" in weights else y
    return y + g.weight("bias", weight_shape) if "bias" in weights else y


def build_norm(normalize, shape, axes, weight_shape, weights, g):
    return apply_weights(g, normalize(g, g.input("x", shape), axes), weight_shape, weights)


def build_widened_norm(normalize, shape, weights, g):
    """The statistics are computed in float32, and the weights are applied in the type of the model."""
    narrow_type, x = g.dtype, g.Cast(g.input("x", shape), to=TensorProto.FLOAT)
    g.dtype = np.float32
    y = normalize(g, x, [-1])
    g.dtype = narrow_type
    return apply_weights(g, g.Cast(y, to=helper.np_dtype_to_tensor_dtype(np.dtype(narrow_type))), shape[-1:], weights)


def build_skip_norm(normalize, shape, weights, g):
    total = g.input("x", shape) + g.input("skip", shape)
    return {"y": apply_weights(g, normalize(g, total, [-1]), shape[-1:], weights), "total": total}


def build_group_norm(shape, group_count, g):
    x = g.input("x", shape)
    y = g.Reshape(standardize(g, g.Reshape(x, [0, group_count, -1]), [2]), g.Shape(x))
    return apply_weights(g, y, (shape[1], 1, 1))


def build_batch_norm(shape, weight_shape, g, *, mean=0.0, is_folded=False):
    deviation = g.Sqrt(g.weight("variance", weight_shape, 1.0, 0.1) + 1e-3)
    mean = g.Cast(g.weight("mean", weight_shape, mean), to=helper.np_dtype_to_tensor_dtype(np.dtype(g.dtype)))
    factor = g.weight("scale", weight_shape, 1.0) / deviation
    if is_folded:
        return g.input("x", shape) * factor + (g.weight("bias", weight_shape) - mean * factor)
    return (g.input("x", shape) - mean) * factor + g.weight("bias", weight_shape)


def build_softmax(shape, axis, g):
    x = g.input("x", shape)
    powers = g.Exp(x - g.ReduceMax(x, axes=[axis]))
    return powers / g.ReduceSum(powers, [axis])


def build_activation(name, shape, g, *, has_bias=False):
    x = g.input("x", shape)
    return ACTIVATIONS[name](g, x + g.weight("bias", (8 if shape[-1] == "d" else shape[-1],)) if has_bias else x)


ACTIVATIONS = {
    "gelu": lambda g, x: x * (g.Erf(x / math.sqrt(2)) + 1.0) * 0.5,
    "tanh_gelu": lambda g, x: x * 0.5 * (g.Tanh((x + x**3.0 * 0.044715) * math.sqrt(2 / math.pi)) + 1.0),
    "sigmoid_gelu": lambda g, x: x * g.Sigmoid(x * 1.702),
    "silu": lambda g, x: x * g.Sigmoid(x),
    "hard_swish": lambda g, x: x * (g.Clip(x + 3.0, 0.0, 6.0) / 6.0),
    "mish": lambda g, x: x * g.Tanh(g.Softplus(x)),
}
SEQUENCE, IMAGE, CHANNELS_LAST = ["b", "t", 8], ["b", 6, "h", "w"], ["b", "h", "w", 6]
SLOWER = dict.fromkeys(ONNX_TARGETS, "slower")


def create_norm_case(name, op, shape, axes, weight_shape=None, weights="scale bias", **details):
    normalize, weights = (divide_by_rms, "scale") if op == "RMSNorm" else (standardize, weights)
    build = partial(build_norm, normalize, shape, axes, weight_shape, weights if weight_shape else "")
    return LoweringCase(name, op, build, **details)


def create_activation_case(name, op, shape=SEQUENCE, **details):
    build = partial(build_activation, name, shape, has_bias=op == "BiasGelu")
    return LoweringCase(f"{op}_{name}_rank_{len(shape)}", op, build, dtypes=NARROW, **details)


def create_skip_case(name, op, normalize, shape, weights):
    options = {"enable": ["skip_layer_norm", "skip_rms_norm"]}
    return LoweringCase(name, op, partial(build_skip_norm, normalize, shape, weights), targets=ORT, options=options)


def create_batch_norm_case(name, shape, weight_shape, refusals=(), **options):
    return LoweringCase(name, "BatchNorm", partial(build_batch_norm, shape, weight_shape, **options), dict(refusals))


def create_widened_case(name, op, normalize, weights):
    return LoweringCase(name, op, partial(build_widened_norm, normalize, SEQUENCE, weights), dtypes=NARROW)


def build_norm_of_selected_rows(g):
    """The size of the normalized axis depends on the data, and is 0 for an input of zeros."""
    x = g.input("x", [4, 6])
    return standardize(g, g.Compress(x, g.Greater(g.Gather(x, np.int64(0)), 0.0), axis=1), [1])


WIDE_IMAGE = ["b", 16, "h", "w"]
CASES = [
    create_norm_case("layer_norm", "LayerNorm", SEQUENCE, [-1], (8,)),
    create_norm_case("layer_norm_without_weights", "LayerNorm", ["b", "t", "d"], [-1], may_raise_if_empty=True),
    create_norm_case("layer_norm_with_bias_only", "LayerNorm", SEQUENCE, [-1], (8,), "bias"),
    create_norm_case("layer_norm_broadcast_input", "LayerNorm", ["b", "d"], [-1], (8,), sizes={"d": 8}),
    create_norm_case("layer_norm_over_two_axes", "LayerNorm", SEQUENCE, [-2, -1], (8,), may_raise_if_empty=True),
    create_norm_case("layer_norm_over_channels", "LayerNorm", WIDE_IMAGE, [1], (16, 1, 1)),
    create_norm_case("layer_norm_over_few_channels", "LayerNorm", IMAGE, [1], (6, 1, 1), refusals=SLOWER),
    LoweringCase(
        "layer_norm_of_selection", "LayerNorm", build_norm_of_selected_rows, dict.fromkeys(ONNX_TARGETS, "empty")
    ),
    create_widened_case("widened_layer_norm", "LayerNorm", standardize, "scale bias"),
    create_norm_case("rms_norm", "RMSNorm", SEQUENCE, [-1], (8,)),
    create_norm_case("rms_norm_without_weights", "RMSNorm", ["b", "t", "d"], [-1], may_raise_if_empty=True),
    create_norm_case("rms_norm_over_channels", "RMSNorm", WIDE_IMAGE, [1], (16, 1, 1)),
    create_widened_case("widened_rms_norm", "RMSNorm", divide_by_rms, "scale"),
    create_norm_case("instance_norm", "InstanceNorm", IMAGE, [2, 3], (6, 1, 1), may_raise_if_empty=True),
    create_norm_case("instance_norm_static", "InstanceNorm", ["b", 6, 4, 4], [2, 3], (6, 1, 1)),
    create_norm_case(
        "instance_norm_broadcast_input", "InstanceNorm", ["b", "c", 4, 4], [2, 3], (6, 1, 1), sizes={"c": 6}
    ),
    create_norm_case("instance_norm_no_weights", "InstanceNorm", ["b", "c", "h", "w"], [2, 3], may_raise_if_empty=True),
    create_norm_case(
        "instance_norm_channels_last", "InstanceNorm", CHANNELS_LAST, [1, 2], (6,), may_raise_if_empty=True
    ),
    create_norm_case("instance_norm_many_channels_last", "InstanceNorm", ["b", 2, 2, 96], [1, 2], refusals=SLOWER),
    LoweringCase("group_norm", "GroupNorm", partial(build_group_norm, IMAGE, 2), SLOWER),
    LoweringCase(
        "standard_group_norm",
        "GroupNorm",
        partial(build_group_norm, IMAGE, 2),
        targets=(STANDARD_TARGET,),
        dtypes=("float32",),
        may_raise_if_empty=True,
    ),
    create_batch_norm_case("batch_norm", IMAGE, (6, 1, 1)),
    create_batch_norm_case("batch_norm_channels_last", CHANNELS_LAST, (6,), is_folded=True),
    create_batch_norm_case("batch_norm_of_vectors", ["b", 6], (6,), SLOWER),
    create_batch_norm_case(
        "batch_norm_large_mean", IMAGE, (6, 1, 1), dict.fromkeys(ONNX_TARGETS, "digits"), mean=300.0
    ),
    create_skip_case("skip_rms_norm", "SkipRMSNorm", divide_by_rms, SEQUENCE, "scale"),
    create_skip_case("skip_rms_norm_without_scale", "SkipRMSNorm", divide_by_rms, ["b", 8], ""),
    create_skip_case("skip_layer_norm", "SkipLayerNorm", standardize, SEQUENCE, "scale bias"),
    LoweringCase("softmax", "Softmax", partial(build_softmax, ["b", "t", "d"], -1)),
    LoweringCase("softmax_over_channels", "Softmax", partial(build_softmax, IMAGE, 1), SLOWER, WITH_STANDARD),
    LoweringCase("softmax_over_small_columns", "Softmax", partial(build_softmax, [2, 6, 8], 1)),
    LoweringCase("softmax_over_pairs", "Softmax", partial(build_softmax, ["b", "t", 2], 1)),
    *(create_activation_case(name, "Gelu", shape) for name in ("gelu", "tanh_gelu") for shape in (SEQUENCE, ["b"])),
    *(create_activation_case(name, "BiasGelu", targets=ORT) for name in ("gelu", "tanh_gelu")),
    create_activation_case("gelu", "BiasGelu", ["b", "d"], targets=ORT, sizes={"d": 8}),
    create_activation_case("sigmoid_gelu", "Gelu", refusals={"onnx": "no kernel"}),
    create_activation_case("silu", "Silu", refusals={"onnx": "no kernel"}, targets=WITH_STANDARD),
    create_activation_case("hard_swish", "HardSwish"),
    create_activation_case("hard_swish", "HardSwish", IMAGE, opset=13),
    create_activation_case("mish", "Mish", refusals=dict.fromkeys(ONNX_TARGETS, "opset 18"), targets=WITH_STANDARD),
    create_activation_case("mish", "Mish", ["b", 8], opset=18),
]
