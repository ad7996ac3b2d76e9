"""Time common ops at each opset in a default onnxruntime session, to find the limits of the runtime profile.

    python -m tests.benchmarks.opsets [NAME_SUBSTRING ...]

Prints each opset's best CPU time on one thread over that of the first opset. Chains of ops show lost graph fusions.
"""

import sys
from functools import partial

import numpy as np
from onnx import TensorProto

from tests.benchmarks.lowerings import measure_best_times
from tests.benchmarks.measure import header, row
from tests.plugins.differential import LoweringCase, create_session

OPSETS = range(13, 25)
SLOW_RATIO = 1.25
SHAPES = {1: [1, 64, 2048], 2: [1, 64, 48, 48], 3: [1, 16, 16, 24, 24]}
"""By the number of spatial axes."""
SEQUENCE = [1, 256, 256]


def pool(op, rank, g, **attributes):
    return g.op(op, g.input("x", SHAPES[rank]), kernel_shape=[3] * rank, strides=[2] * rank, **attributes)


def convolve(op, rank, g, x=None, *, is_depthwise=False, name="kernel"):
    channels = SHAPES[rank][1]
    kernel = g.weight(name, (channels, 1 if is_depthwise else channels, *[3] * rank))
    return g.op(op, x or g.input("x", SHAPES[rank]), kernel, group=channels if is_depthwise else 1, pads=[1] * 2 * rank)


def between_convolutions(apply, g):
    return convolve("Conv", 2, g, apply(g, convolve("Conv", 2, g)), name="second_kernel")


def reduce(op, axes, g):
    x = g.input("x", SHAPES[2])
    return g.op(op, x, axes) if g.opset >= 18 or op == "ReduceSum" else g.op(op, x, axes=axes)


def resize(mode, g, x):
    return g.Resize(x, np.zeros(0, np.float32), np.array([1, 1, 2, 2], np.float32), mode=mode)


def quantize(g, x, dtype):
    zero = np.zeros((), dtype)
    return g.DequantizeLinear(g.QuantizeLinear(x, 0.1, zero), 0.1, zero)


def apply_quantized(op, input_shape, weight_shape, g):
    weight = g.DequantizeLinear(np.ones(weight_shape, np.int8), 0.1, np.int8(0))
    return quantize(g, g.op(op, quantize(g, g.input("x", input_shape), np.uint8), weight), np.uint8)


def recur(op, gate_count, g):
    weights = (g.weight(name, (1, gate_count * 64, 64), 0.0, 0.1) for name in "wr")
    return g.op(op, g.input("x", [64, 4, 64]), *weights, hidden_size=64)


def normalize_batch(g, x):
    return g.BatchNormalization(x, *(g.weight(name, (64,), 1.0, 0.1) for name in ("scale", "bias", "mean", "variance")))


IMAGE_OPS = {
    **{op: lambda g, x, op=op: g.op(op, x) for op in ("Relu", "LeakyRelu", "Sigmoid", "HardSigmoid", "Tanh", "Elu")},
    **{op: lambda g, x, op=op: g.op(op, x) for op in ("Softplus", "Sin", "Softmax", "LogSoftmax", "GlobalAveragePool")},
    **{op: lambda g, x, op=op: g.op(op, x, kernel_shape=[2, 2], strides=[2, 2]) for op in ("MaxPool", "AveragePool")},
    **{f"Resize, {mode}": partial(resize, mode) for mode in ("nearest", "linear", "cubic")},
    **{
        f"Pad, {mode}": lambda g, x, mode=mode: g.Pad(x, [0, 0, 1, 1] * 2, mode=mode)
        for mode in ("constant", "reflect")
    },
    **{f"Quantize, {np.dtype(dtype)}": partial(quantize, dtype=dtype) for dtype in (np.int8, np.uint8)},
    "BatchNormalization": normalize_batch,
    "InstanceNormalization": lambda g, x: g.InstanceNormalization(x, g.weight("scale", (64,)), g.weight("bias", (64,))),
    "Add": lambda g, x: x + g.weight("bias", (64, 1, 1)),
    "Clip": lambda g, x: g.Clip(x, 0.0, 6.0),
    "Cast": lambda g, x: g.Cast(g.Cast(x, to=TensorProto.INT32), to=TensorProto.FLOAT),
    "Transpose": lambda g, x: g.Transpose(x, perm=[0, 1, 3, 2]),
    "Where": lambda g, x: g.Where(g.Equal(x, 0.0), 1.0, x),
    "CumSum": lambda g, x: g.CumSum(x, np.int64(-1)),
}
IN_CONVOLUTIONS = ("Relu", "HardSigmoid", "Clip", "MaxPool", "AveragePool", "BatchNormalization", "Add")
IN_CONVOLUTIONS += ("Pad, constant", "Resize, nearest", "Resize, linear", "GlobalAveragePool")
BUILDERS = {
    **{f"{op}, {n}-D": partial(pool, op, n) for op in ("AveragePool", "MaxPool", "LpPool") for n in SHAPES},
    # onnxruntime converts only multiples of its vector width to its blocked layout, which has kernels of its own.
    **{
        f"{op}, 2-D, 7 channels, pads {pad}": lambda g, op=op, pad=pad: g.op(
            op, g.input("x", [1, 7, 128, 128]), kernel_shape=[3, 3], strides=[2, 2], pads=[pad] * 4
        )
        for op in ("AveragePool", "MaxPool")
        for pad in (0, 1)
    },
    "AveragePool, 2-D, ceil_mode": partial(pool, "AveragePool", 2, ceil_mode=1, count_include_pad=1),
    **{f"{op}, {n}-D": partial(convolve, op, n) for op in ("Conv", "ConvTranspose") for n in SHAPES},
    "Conv, depthwise": partial(convolve, "Conv", 2, is_depthwise=True),
    **{
        f"Reduce{op}, axes {axes}": partial(reduce, f"Reduce{op}", axes)
        for op in ("Mean", "Sum", "Max", "L2")
        for axes in ([1], [2, 3])
    },
    **{name: lambda g, apply=apply: apply(g, g.input("x", SHAPES[2])) for name, apply in IMAGE_OPS.items()},
    **{f"Conv + {name} + Conv": partial(between_convolutions, IMAGE_OPS[name]) for name in IN_CONVOLUTIONS},
    "MatMul + Add": lambda g: g.input("x", SEQUENCE) @ g.weight("kernel", (256, 256)) + g.weight("bias", (256,)),
    "MatMul, QDQ": partial(apply_quantized, "MatMul", SEQUENCE, (256, 256)),
    "Conv, QDQ": partial(apply_quantized, "Conv", SHAPES[2], (64, 64, 3, 3)),
    "LSTM": partial(recur, "LSTM", 4),
    "GRU": partial(recur, "GRU", 3),
}


def main(substrings):
    header("op", f"opset {OPSETS[0]} (µs)", *OPSETS[1:])
    for name, build in BUILDERS.items():
        if any(part in name for part in substrings or [""]):
            cases = [LoweringCase(name, "", build, opset=opset) for opset in OPSETS]
            models, inputs = zip(*(case.create_model() for case in cases), strict=True)
            sessions = [create_session(model.SerializeToString(), optimize=True) for model in models]
            first, *others = measure_best_times(sessions, cases[0].create_feed(inputs[0], {}))
            ratios = (seconds / first for seconds in others)
            row(name, f"{first * 1e6:.0f}", *(f"**{r:.2f}**" if r > SLOW_RATIO else f"{r:.2f}" for r in ratios))


if __name__ == "__main__":
    main(sys.argv[1:])
