"""One-node ONNX models: at least one for each entry of the op tables, and one for each of its forms."""

import functools
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from .claims import InputSpec, booleans, f32, floats, integers, positives


@dataclass(frozen=True)
class OnnxOp:
    name: str
    inputs: tuple  # each is InputSpec, a constant, or None if it is absent
    attrs: dict
    outputs: int
    opset: int
    partial: bool  # some size depends on the data or on the runtime
    modeled: bool | None = None  # see `assert_node_matches_runtime`

    @property
    def fed(self):
        return {f"in{index}": spec for index, spec in enumerate(self.inputs) if isinstance(spec, InputSpec)}

    def feed(self, sizes):
        return {name: spec.generate(name, sizes) for name, spec in self.fed.items()}

    def model(self, sizes=None):
        """With `sizes`, the dynamic sizes are declared as static ones. The outputs declare nothing."""
        domain, _, op = self.name.rpartition(".")
        names = ["" if spec is None else f"in{index}" for index, spec in enumerate(self.inputs)]
        outputs = [f"out{index}" for index in range(self.outputs)]
        graph = helper.make_graph(
            [helper.make_node(op, names, outputs, "node", domain=domain, **self.attrs)],
            "main",
            [
                helper.make_tensor_value_info(name, _get_dtype_code(spec.dtype), spec.get_shape(sizes or {}))
                for name, spec in self.fed.items()
            ],
            [helper.make_empty_tensor_value_info(name) for name in outputs],
            [
                numpy_helper.from_array(np.asarray(spec), name)
                for name, spec in zip(names, self.inputs, strict=True)
                if name and name not in self.fed
            ],
        )
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def _get_dtype_code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


OPS = []


def op(names, *inputs, outputs=1, opset=21, partial=False, modeled=None, **attrs):
    OPS.extend(OnnxOp(name, inputs, attrs, outputs, opset, partial, modeled) for name in names.split())


exact, inexact = functools.partial(op, modeled=True), functools.partial(op, modeled=False)


def microsoft(names, *inputs, **options):
    op(" ".join(f"com.microsoft.{name}" for name in names.split()), *inputs, **options)


X, IMAGE, CHANNELS = floats("n", "h", 6), floats("n", 4, "h", "w"), positives(4)
BYTES, BYTE_IMAGE = (integers(*spec.shape, dtype="uint8", low=0) for spec in (X, IMAGE))
QUANTIZATION = f32(0.1), np.uint8(3)
NO_AXES, END = np.zeros(0, np.int64), 2**63 - 1

# Elementwise
op("Abs Ceil Cos Erf Exp Floor Identity IsInf IsNaN Neg Reciprocal Relu Round Sigmoid Sign Sin Softplus Softsign", X)
op("Asinh Atan Celu Cosh Elu HardSigmoid LeakyRelu Selu Shrink Sinh Tan Tanh ThresholdedRelu", X)
op("Acos Acosh Asin Atanh Log Sqrt", positives("n", 6))
exact("Expm1 Log1p", positives("n", 6), opset=29)
op("Round", f32([-1.5, -0.5, 0.5, 1.5, 2.5]))
op("IsNaN", f32([0, np.nan, np.inf]))
op("Elu LeakyRelu", X, alpha=1.7)
op("HardSigmoid", X, alpha=0.4, beta=0.3)
op("Add Div Max Mean Min Mul Sub Sum", floats("n", 1, 6), floats("h", 1))
op("Equal Greater GreaterOrEqual Less LessOrEqual", integers("n", 1, 6), integers("h", 1))
op("Max Min Sum", X, floats(6), floats("h", 1))
op("Max Min Sum", X)
op("Div Mod", integers("n", 4), np.int32([2, -2, 3, -3]))
op("Div Mod", [7, -7, 7, -7], [2, 2, -2, -2])
op("Mod", X, f32(1.5), fmod=1)
op("Pow", positives("n", 6), floats(6))
op("Pow", X, 3)
op("Pow", integers("n", 6), f32(2))
op("PRelu", X, floats(6))
op("And Or Xor", booleans("n", 1), booleans(6))
op("Not", booleans("n", 6))
op("BitwiseAnd BitwiseOr BitwiseXor", BYTES, np.uint8(5))
op("BitwiseNot", BYTES)
op("BitShift", BYTES, np.uint8(1), direction="LEFT")
op("Where", booleans("n", 1, 1), floats("h", 1), floats(6))
op("Clip", X, f32(-1), f32(2))
op("Clip", X, None, f32(2))
op("Clip", X, f32(1), f32(-1))
op("Clip", X, min=-1.0, opset=7)
op("Clip", InputSpec(X.shape, "float16"), max=1e30, opset=7)
op("Clip", X, min=-1.0, max=2.0, opset=10)
for to in (TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.INT32, TensorProto.BOOL):
    op("Cast", X, to=to)
    op("Cast", f32([-1.7, 0, 0.4, 2.9]), to=to)
op("Cast", [300, -1], to=TensorProto.UINT8)
exact("CastLike", X, integers(2))
inexact("CastLike", np.float64(0.1), X)
exact("CastLike", f32(2.5), integers(2))
exact("CastLike", InputSpec(X.shape, "float16"), X)
op("Dropout", X, ratio=0.3, opset=7)
op("Dropout", X, outputs=2, opset=10)
op("Dropout", InputSpec(X.shape, "float16"), opset=10)
op("Dropout", X, f32(0.5))
op("Dropout", X, f32(0.5), False, outputs=2)

# Reductions and contractions
REDUCTIONS = "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum"
for op_type in (*REDUCTIONS.split(), "ReduceSumSquare"):
    op(op_type, positives("n", "h", 6), axes=[0, 2], keepdims=0, opset=7)
    op(op_type, positives("n", "h", 6), opset=11)
    op(op_type, positives("n", "h", 6), [-1])
    op(op_type, positives("n", 6), NO_AXES)
    op(op_type, floats("n", 6), NO_AXES, noop_with_empty_axes=1)
op("ReduceMean", [[-7, 2], [7, -2]], [1])
op("ArgMax ArgMin", X)
op("ArgMax ArgMin", X, axis=-1, keepdims=0)
op("GlobalAveragePool GlobalLpPool GlobalMaxPool", IMAGE, opset=17)
op("Hardmax LogSoftmax Softmax", X)
op("Hardmax LogSoftmax Softmax", X, axis=1)
op("Hardmax LogSoftmax Softmax", X, opset=7)
op("Hardmax LogSoftmax Softmax", X, axis=0, opset=11)
op("Hardmax LogSoftmax Softmax", X, axis=-2, opset=12)
op("Hardmax LogSoftmax Softmax", X, axis=2, opset=12)
op("MatMul", floats("n", 1, "h", 6), floats(3, 6, "w"))
op("MatMul", X, floats(6))
op("MatMul", floats("h"), X)
op("Gemm", floats("n", 6), floats(6, 3))
op("Gemm", floats(6, "n"), floats(3, 6), floats(3), alpha=0.5, beta=2.0, transA=1, transB=1)
op("Einsum", X, floats(6, 3), equation="...k, kj -> ...j")
op("Einsum", floats("n", 6), floats(6, 3), equation="zk,ka")
op("Einsum", floats("n", 3, 3), equation="...ii->...i")
exact("LogSoftmax", f32([[0, -np.inf, 1], [2, 2, -50], [np.nan, 0, 1]]))
for exclusive, reverse in np.ndindex(2, 2):
    exact("CumSum", X, [-2], exclusive=exclusive, reverse=reverse)
    exact("CumSum", f32([1, np.inf, 2, np.nan, 3]), 0, exclusive=exclusive, reverse=reverse)
exact("CumSum", integers("n", "h"), 1)
op("CumProd", X, 1, opset=26)
exact("TopK", X, k=2, outputs=2, opset=9)
exact("TopK", X, [3], axis=1, outputs=2)
for largest in (0, 1):
    exact("TopK", integers(40, "n", dtype="int64", low=0, high=2), [40], axis=0, largest=largest, outputs=2)
    exact("TopK", integers("n", 40, low=-2, high=2), [3], largest=largest, outputs=2)
inexact("TopK", X, [3], sorted=0, outputs=2)

# Layout
op("Reshape", X, [0, -1, 2, 3])
op("Reshape", X, [-1])
op("Reshape", floats(0, 3), [3, 0], allowzero=1)
op("Flatten", X)
op("Flatten", X, axis=0)
op("Flatten", X, axis=-1)
op("Squeeze", floats(1, "n", 1), [-1])
op("Squeeze", floats(1, "n", 1), axes=[0], opset=7)
op("Squeeze", floats(1, 3, 1))
op("Squeeze", floats(1, 3, 1), opset=11)
op("Unsqueeze", X, [-1, 1])
op("Unsqueeze", X, axes=[4, 0], opset=7)
op("Transpose", X)
op("Transpose", X, perm=[1, 2, 0])
op("Expand", floats("n", 1, 6), [2, 1, 3, 1])
op("Tile", X, [2, 1, 3])
op("Concat", X, floats("n", "w", 6), axis=-2)
op("Split", X, [1, 5], axis=-1, outputs=2)
op("Split", X, axis=1, outputs=2, opset=7)
op("Split", X, axis=2, split=[4, 2], outputs=2, opset=11)
op("Split", X, axis=2, outputs=3, opset=13)
op("Split", floats(7, "n"), num_outputs=3, outputs=3)
op("Shape Size", X)
op("Shape", X, start=-2, end=9)
op("ConstantOfShape", [2, 3])
op("ConstantOfShape", [20, 30], value=numpy_helper.from_array(np.int32([7])))
op("Range", 7, -2, -2)
op("Range", 5, 2, 1)
op("Range", f32(0.5), f32(2), f32(0.25))
op("Range", f32(0), f32(0.3), f32(0.1), partial=True)
op("EyeLike", floats("n", 6), dtype=TensorProto.INT32)
op("DepthToSpace SpaceToDepth", IMAGE, blocksize=2, opset=7)

# Indexing
op("Slice", X, [1], [END])
op("Slice", X, [-4, 0], [-1, END], [2, 1], [2, 1])
op("Slice", X, [-1], [-END], [1], [-1])
op("Slice", X, [99], [1], [2], [-2])
op("Slice", X, [-99], [-END], [2], [-1], partial=True)
op("Slice", X, [3], [END], [2], [-1], partial=True)
op("Slice", X, starts=[0, 1], ends=[9, -1], opset=7)
op("Slice", X, starts=[2], ends=[5], axes=[2], opset=9)
op("Gather", X, -1)
op("Gather", X, integers("w", 2, low=-5, high=5), axis=2)
exact("GatherElements", X, integers("n", "h", 2, low=-6, high=5), axis=2)
exact("GatherElements", X, integers(1, 9, 4, low=-4, high=3), axis=-2)
exact("GatherND", X, integers("w", 2, dtype="int64", low=0, high=1))
exact("GatherND", X, integers("n", 3, 1, dtype="int64", low=0, high=3), batch_dims=1)
exact("Pad", X, [0, 1, 2, 3, 0, -1])
exact("Pad", X, [1, 2], f32(1), [-2])
exact("Pad", X, pads=[0, 1, 2, 3, 0, 1], value=1.5, opset=7)
exact("Pad", X, pads=[0, 1, 2, 0, 0, 1], mode="reflect", opset=10)
for mode in ("edge", "reflect", "wrap"):
    exact("Pad", X, [0, 3, 2, 0, 1, 0], mode=mode)
    exact("Pad", X, [-2, 3], None, [2], mode=mode)
exact("Pad", booleans("n", 2), [0, 1, 0, 1], True)
exact("OneHot", f32([0.7, -1, 2.2, 9]), f32([3.9]), f32([-1, 2]), axis=0)
exact("OneHot", integers("n", 3, dtype="int64"), 5, f32([0, 1]), axis=1)
exact("OneHot", integers("n", dtype="int64"), 5, [0, 1])
exact("Scatter", floats("n", 6), [[1, 2]], floats(1, 2), axis=1, opset=9)
exact("ScatterElements", floats("n", 6), [[1, 2]], floats(1, 2), axis=1)
exact("ScatterND", X, [[0, 1]], floats(1, 6))
for reduction in ("none", "add", "mul", "max", "min"):
    exact("ScatterElements", X, integers(1, 9, 4, low=-4, high=3), floats(1, 9, 4), axis=-2, reduction=reduction)
    exact(
        "ScatterND",
        X,
        [[0, 1], [0, -2], [-1, 3]][: 2 + (reduction != "none")],
        floats(2 + (reduction != "none"), 6),
        reduction=reduction,
    )
op("TensorScatter", X, floats("n", 1, 6), opset=24)
exact("Trilu", X)
exact("Trilu", X, -1)
exact("Trilu", booleans("h", "w"), 2, upper=0)
exact("Trilu", f32([[np.nan, np.inf], [np.inf, np.nan]]), upper=0)
exact("ReverseSequence", floats("h", 3, 6), [1, 4, 0])
exact("ReverseSequence", floats(2, "h"), [3, 2], batch_axis=0, time_axis=1)
op("Unique", integers("n", "h", dtype="int64"), outputs=4, partial=True)
op("Unique", integers("n", "h", dtype="int64"), axis=1, outputs=4, partial=True)
op("NonZero", X, partial=True)
op("Compress", X, booleans(6), axis=2, partial=True)
op("Compress", X, booleans(6), partial=True)
op("NonMaxSuppression", positives("n", "h", 4), positives("n", 2, "h"), [3], partial=True)

# Images
exact("Conv", IMAGE, floats(3, 4, 3, 2), floats(3))
exact("Conv", IMAGE, floats(6, 2, 3, 2), group=2, strides=[2, 3], dilations=[1, 2], pads=[1, 0, 2, 1])
exact("Conv", IMAGE, floats(3, 4, 3, 2), auto_pad="SAME_LOWER", strides=[3, 1])
exact("ConvTranspose", IMAGE, floats(4, 3, 3, 2), group=2, strides=[2, 3], pads=[1, 0, 2, 1], output_padding=[1, 2])
exact("ConvTranspose", IMAGE, floats(4, 3, 3, 2), dilations=[2, 1])
inexact("ConvTranspose", IMAGE, floats(4, 3, 3, 2), auto_pad="SAME_UPPER", strides=[2, 2], partial=True)
exact("Conv", floats("n", 4, "h"), floats(4, 1, 4), floats(4), group=4, pads=[3, 0])
exact("Conv", floats("n", 2, "h", "w", 3), floats(3, 2, 2, 1, 3), auto_pad="VALID")
exact("ConvTranspose", floats("n", 4, "h"), floats(4, 1, 3), floats(4), group=4, strides=[4])
for auto_pad in ("SAME_LOWER", "SAME_UPPER"):
    exact("Conv", IMAGE, floats(3, 4, 2, 1), auto_pad=auto_pad, strides=[1, 2])
    inexact("Conv", IMAGE, floats(3, 4, 2, 1), auto_pad=auto_pad, strides=[1, 4])
    exact("AveragePool MaxPool", IMAGE, kernel_shape=[2, 3], auto_pad=auto_pad, strides=[1, 2])
    exact("AveragePool", IMAGE, kernel_shape=[2, 3], auto_pad=auto_pad, count_include_pad=1)
exact("AveragePool", IMAGE, kernel_shape=[3, 2], pads=[2, 0, 1, 1], count_include_pad=1)
exact("AveragePool MaxPool", IMAGE, kernel_shape=[2, 2], dilations=[2, 3], pads=[1, 0, 1, 1])
exact("MaxPool", BYTE_IMAGE, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1)
inexact("DeformConv", floats(1, 4, 3, 3), floats(2, 4, 2, 2), floats(1, 8, 2, 2), opset=22)
op("CausalConvWithState", floats("n", 4, "h"), floats(4, 1, 3), dilation=2, outputs=2, opset=29)
op("Col2Im", floats("n", 8, 6), [3, 4], [2, 2])
op("AffineGrid", floats(2, 2, 3), [2, 3, 5, 7])
op("AveragePool LpPool MaxPool", IMAGE, kernel_shape=[3, 2], strides=[2, 1], pads=[1, 0, 1, 1], opset=7)
op("AveragePool LpPool MaxPool", IMAGE, kernel_shape=[3, 2], strides=[3, 1], auto_pad="SAME_UPPER")
inexact("AveragePool LpPool MaxPool", IMAGE, kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1, partial=True)
for padded in (0, 1):
    overhang = {
        "kernel_shape": [3, 2],
        "strides": [3, 2],
        "pads": [1] * 4,
        "ceil_mode": 1,
        "opset": 10,
        "partial": True,
    }
    op("AveragePool", IMAGE, count_include_pad=padded, **overhang)
op("MaxPool", IMAGE, **overhang)
inexact("MaxPool", IMAGE, kernel_shape=[2, 2], dilations=[2, 1], outputs=2)
op("LRN", IMAGE, size=3)
op("LpNormalization", IMAGE, opset=7)
op("MeanVarianceNormalization", IMAGE, axes=[0, 2, 3], opset=9)
for mode in ("nearest", "linear"):
    op("Upsample", IMAGE, scales=[1.0, 1.0, 2.0, 1.5], mode=mode, opset=7)
    op("Upsample", IMAGE, f32([1, 1, 3, 1.25]), mode=mode, opset=9)
    op("Resize", IMAGE, f32([1, 1, 2, 1.75]), mode=mode, opset=10)
    op("Resize", IMAGE, f32([1, 1, 0.75, 0.5]), mode=mode, opset=10)
op("Resize", IMAGE, f32([]), f32([1, 1, 2, 0.5]), opset=11)
op("Resize", floats(2, 4, "h", "w"), f32([]), f32([]), [2, 4, 5, 7], opset=11)
op("Resize", IMAGE, None, None, [5, 7], axes=[3, 2])
op("Resize", IMAGE, None, None, [5, 7], axes=[2, 3], keep_aspect_ratio_policy="not_larger", partial=True)
for alignment in ("asymmetric", "half_pixel", "align_corners"):
    exact("Resize", IMAGE, None, None, [5, 7], axes=[3, 2], mode="linear", coordinate_transformation_mode=alignment)
inexact("Resize", IMAGE, None, None, [3, 2], axes=[2, 3], mode="linear", antialias=1)
inexact("Resize", BYTE_IMAGE, None, None, [5, 7], axes=[2, 3], mode="linear")
inexact("Resize", IMAGE, None, f32([1, 1, 2, 2]), None, mode="linear")
op("Resize", floats(1, 1, 10, 10), None, f32([1, 1, 0.7, 1.3]), partial=True)
op("GridSample", IMAGE, floats("n", 3, 5, 2), opset=16)
op("GridSample", IMAGE, floats("n", 3, 5, 2), mode="bicubic", opset=16)
op("GridSample", IMAGE, floats("n", 3, 5, 2), mode="nearest", opset=16)
op("RoiAlign", IMAGE, f32([[0, 0, 2, 3], [1, 1, 3, 3]]), [0, 0], output_height=3, opset=10)
op("MaxRoiPool", IMAGE, f32([[0, 0, 0, 2, 3]]), pooled_shape=[2, 3], opset=17)

# Recurrent layers and random numbers
for op_type, gates, outputs in (("RNN", 1, 2), ("GRU", 3, 2), ("LSTM", 4, 3)):
    op(op_type, X, floats(1, gates * 5, 6), floats(1, gates * 5, 5), hidden_size=5, outputs=outputs, opset=7)
    op(op_type, X, floats(2, gates * 5, 6), floats(2, gates * 5, 5), hidden_size=5, direction="bidirectional")
op("STFT", floats("n", 32, 1), 4, floats(8), opset=17)
op("STFT", floats("n", 32, 1), 3, None, 8, onesided=0, opset=17)
op("DFT", floats("n", "h", 2))
op("DFT", floats("n", "h", 6, 1), 8, 1, onesided=1)
op("DFT", floats("n", 5, 2), inverse=1, onesided=1)
op("DFT", floats("n", "h", 6, 1), onesided=1, opset=17)
for heads, value_heads in ((4, 0), (2, 4)):
    op(
        "LinearAttention",
        *(floats("n", "h", width) for width in (heads * 3, 6, 20)),
        q_num_heads=heads,
        kv_num_heads=2,
        v_num_heads=value_heads,
        update_rule="linear",
        outputs=3,
        opset=29,
    )
op("RandomNormal RandomUniform", shape=[2, 3], seed=1.0, opset=17)
op("RandomNormalLike RandomUniformLike", X, dtype=TensorProto.DOUBLE, seed=1.0, opset=17)
op("Bernoulli", positives("n", 3), seed=1.0, opset=17)

# Quantization
exact("QuantizeLinear", X, f32(0.1), opset=10)
exact("QuantizeLinear", X, f32(0.1), np.int8(1))
exact("QuantizeLinear", X, f32(0.1), output_dtype=TensorProto.INT16)
exact("DequantizeLinear", BYTES, *QUANTIZATION, opset=10)
exact("DequantizeLinear", BYTES, np.float16(0.1))
exact("QuantizeLinear", f32([-np.inf, -1.5, -0.5, 0.5, 2.5, 200, np.inf]), f32(1), np.int8(1))
exact("QuantizeLinear", IMAGE, f32([0.01, 0.1, 0.2, 0.3]), np.uint8([0, 9, 128, 255]))
exact("QuantizeLinear", floats(2, 5), positives(2, 3), np.int8([[1, 2, 3], [-4, 5, 6]]), block_size=2)
inexact("QuantizeLinear", f32([np.nan]), f32(1))
exact("DequantizeLinear", BYTES, positives(6), integers(6, dtype="uint8", low=0), axis=-1)
exact(
    "DequantizeLinear",
    integers(5, 2, dtype="int8"),
    positives(2, 2),
    np.int8([[1, 127], [-128, 4]]),
    axis=0,
    block_size=3,
)
exact("DequantizeLinear", integers("n", 3), f32([0.5]))
op("BitCast", X, to=TensorProto.INT32, opset=26)
op("Pack", integers("n", 7, dtype="uint8", low=0, high=7), bits=3, opset=29)
op(
    "Pack",
    integers(22, "n", dtype="uint8", low=0, high=2),
    radix=3,
    group_size=5,
    axis=0,
    output_type=TensorProto.UINT32,
    opset=29,
)
op("Unpack", integers("n", 3, dtype="uint8", low=0), 6, bits=4, opset=29)
exact("DynamicQuantizeLinear", X, outputs=3, opset=11)
exact("DynamicQuantizeLinear", positives(2, 5), outputs=3)
exact("DynamicQuantizeLinear", f32([0, 0]), outputs=3)
exact("MatMulInteger", BYTES, np.ones((6, 3), np.uint8), opset=10)
exact("MatMulInteger", BYTES, np.arange(-9, 9, dtype=np.int8).reshape(6, 3), np.uint8(200), np.int8([-128, 0, 7]))
op("QLinearMatMul", BYTES, *QUANTIZATION, np.ones((6, 3), np.uint8), *QUANTIZATION, *QUANTIZATION, opset=10)
op("ConvInteger", BYTE_IMAGE, np.ones((3, 4, 3, 2), np.uint8), strides=[2, 1], opset=10)
op("QLinearConv", BYTE_IMAGE, *QUANTIZATION, np.ones((3, 4, 3, 2), np.uint8), *QUANTIZATION, *QUANTIZATION, opset=10)

# Whole layers
op("BatchNormalization", IMAGE, *[CHANNELS] * 4, opset=7, spatial=1)
op("BatchNormalization", IMAGE, *[CHANNELS] * 4, epsilon=0.1)
op("BatchNormalization", IMAGE, *[CHANNELS] * 4, training_mode=1, outputs=3)
op("InstanceNormalization", IMAGE, CHANNELS, CHANNELS, epsilon=0.1)
op("GroupNormalization", IMAGE, CHANNELS, CHANNELS, num_groups=2)
op("LayerNormalization", X, floats(6), opset=17)
op("LayerNormalization", X, floats("h", 6), floats("h", 6), axis=1, epsilon=0.1, outputs=3)
op("RMSNormalization", X, floats(6), epsilon=0.1, opset=23)
op("SimplifiedLayerNormalization", X, floats(6), epsilon=0.1)
op("Gelu HardSwish Mish", X)
op("Gelu", X, approximate="tanh")
op("Swish", X, alpha=1.5, opset=24)
op("GeGLU SwiGLU", X, X, opset=29)
op("GroupedMatMul", floats("n", 6), floats(3, 5, 6), integers("n", 2, dtype="int64", low=0, high=3), transB=1, opset=29)

HEADS, TABLE = floats("n", 2, "h", 16), floats(12, 8)
op("Attention", HEADS, floats("n", 2, "w", 16), floats("n", 2, "w", 3), opset=23)
op("Attention", X, X, floats("n", "h", 4), q_num_heads=2, kv_num_heads=2, opset=23)
op("RotaryEmbedding", HEADS, TABLE, TABLE, integers("n", "h", dtype="int64", low=0), opset=23)

# onnxruntime's own
microsoft("MultiHeadAttention", X, floats("n", "w", 6), floats("n", "w", 4), num_heads=2)
microsoft("MultiHeadAttention", X, floats("n", 2, "w", 3), floats("n", 2, "w", 3), num_heads=2)
microsoft("RotaryEmbedding", HEADS, integers("n", "h", dtype="int64", low=0), TABLE, TABLE)
QKV = floats(1, 3, 32), floats(1, 3, 16), floats(1, 3, 16)
microsoft("GroupQueryAttention", *QKV, None, None, np.int32([2]), np.int32(3), num_heads=2, kv_num_heads=1, outputs=3)
microsoft("FastGelu Gelu QuickGelu Trilu", X)
microsoft("QuickGelu", X, alpha=1.0)
microsoft("Attention", X, floats(6, 18), floats(18), num_heads=2, scale=0.05)
microsoft("Attention", X, floats(6, 18), floats(18), num_heads=2, unidirectional=1)
microsoft("BiasGelu FastGelu", X, floats(6))
microsoft("SkipLayerNormalization SkipSimplifiedLayerNormalization", X, X, floats(6))
microsoft(
    "EmbedLayerNormalization", integers("n", 3, low=0), None, *[floats(9, 6)] * 2, None, *[floats(6)] * 2, outputs=2
)
microsoft("FusedConv", IMAGE, floats(3, 4, 3, 2), activation="Relu", modeled=False)
microsoft("FusedMatMul", X, floats(3, 6), transB=1)
microsoft("GridSample", IMAGE, floats("n", 3, 5, 2))
microsoft("QuantizeLinear", X, *QUANTIZATION)
microsoft("DequantizeLinear", BYTES, *QUANTIZATION)
microsoft("QLinearLeakyRelu QLinearSigmoid", BYTES, *QUANTIZATION, *QUANTIZATION)
OPS.append(OnnxOp("com.microsoft.QLinearSoftmax", (BYTES, *QUANTIZATION, *QUANTIZATION), {"opset": 13}, 1, 21, False))
microsoft(
    "QLinearAdd QLinearMul", integers(6, dtype="uint8", low=0), *QUANTIZATION, BYTES, *QUANTIZATION, *QUANTIZATION
)
microsoft("DynamicQuantizeMatMul", X, np.ones((6, 3), np.uint8), *QUANTIZATION)
microsoft("MatMulIntegerToFloat", BYTES, np.ones((6, 3), np.uint8), f32(0.1), f32(0.1))
for bits in (2, 4, 8):
    # K is no multiple of the block size, and the block count is odd, so both kinds of padding occur.
    packed = (
        floats("n", 2, 72),
        integers(5, 3, 4 * bits, dtype="uint8", low=0, high=255),
        InputSpec((5, 3), low=-0.01, high=0.01),
    )
    options = {"K": 72, "N": 5, "bits": bits, "block_size": 32}
    microsoft("MatMulNBits", *packed, modeled=True, **options)
    zero_points = integers(5, -(-3 * bits // 8), dtype="uint8", low=0, high=255)
    microsoft("MatMulNBits", *packed, zero_points, None, floats(5), modeled=True, **options)
    if bits == 4:
        microsoft("MatMulNBits", *packed, floats(5, 3), modeled=True, **options)
        microsoft("MatMulNBits", *packed, accuracy_level=4, modeled=False, **options)
microsoft(
    "DynamicQuantizeLSTM",
    X,
    *(np.ones((1, size, 20), np.uint8) for size in (6, 5)),
    *[None] * 5,
    *[f32([0.1]), np.uint8([0])] * 2,
    hidden_size=5,
    outputs=3,
)
