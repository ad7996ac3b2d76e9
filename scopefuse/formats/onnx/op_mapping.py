"""The mapping from ONNX's ops to neutral ops. Ops of other domains are keyed `domain.Op`."""

from dataclasses import replace
from typing import get_args

import numpy as np

from scopefuse.formats.onnx.protos import DTYPES, is_external, tensor_facts
from scopefuse.formats.op_mapping import select_reference
from scopefuse.graph.core import Node
from scopefuse.graph.op_schema import Attributes, BoundOp, NativeOp, Op, OpMapping
from scopefuse.graph.tensor_info import TensorInfo
from scopefuse.semantics.ops import (
    control_flow,
    convolution,
    elementwise,
    image,
    indexing,
    layout,
    opaque,
    quantization,
    reduction,
    selection,
    sequence,
)

# Ops that equal a neutral op and have no attributes.
PLAIN: dict[str, Op] = {
    "Abs": elementwise.ABS, "Add": elementwise.ADD, "And": elementwise.AND, "Ceil": elementwise.CEIL,
    "Cos": elementwise.COS, "Div": elementwise.DIV, "Equal": elementwise.EQUAL, "Erf": elementwise.ERF,
    "Exp": elementwise.EXP, "Floor": elementwise.FLOOR, "Greater": elementwise.GREATER,
    "GreaterOrEqual": elementwise.GREATER_EQUAL, "Identity": elementwise.IDENTITY, "IsNaN": elementwise.IS_NAN,
    "Less": elementwise.LESS, "LessOrEqual": elementwise.LESS_EQUAL, "Log": elementwise.LOG, "MatMul": reduction.MATMUL,
    "Max": elementwise.MAXIMUM, "Min": elementwise.MINIMUM, "Mul": elementwise.MUL, "Neg": elementwise.NEG,
    "Not": elementwise.NOT, "Or": elementwise.OR, "Pow": elementwise.POW, "Range": layout.RANGE,
    "Reciprocal": elementwise.RECIPROCAL, "Relu": elementwise.RELU, "Round": elementwise.ROUND,
    "Sigmoid": elementwise.SIGMOID, "Sign": elementwise.SIGN, "Sin": elementwise.SIN, "Softplus": elementwise.SOFTPLUS,
    "Softsign": elementwise.SOFTSIGN, "Sqrt": elementwise.SQRT, "Sub": elementwise.SUB, "Tanh": elementwise.TANH,
    "Where": elementwise.WHERE,
}  # fmt: skip

REDUCTIONS: dict[str, Op] = {
    "ReduceL1": reduction.OPAQUE_REDUCTION, "ReduceL2": reduction.NORM, "ReduceLogSum": reduction.OPAQUE_REDUCTION,
    "ReduceLogSumExp": reduction.OPAQUE_REDUCTION, "ReduceMax": reduction.MAX, "ReduceMean": reduction.MEAN,
    "ReduceMin": reduction.MIN, "ReduceProd": reduction.PROD, "ReduceSum": reduction.SUM,
    "ReduceSumSquare": reduction.SUM_SQUARE,
}  # fmt: skip

_OPAQUE_ELEMENTWISE = (
    "Acos Acosh Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Celu Cosh Mean PRelu "
    "Selu Shrink Sinh Tan ThresholdedRelu Xor"
)
_SAME_SHAPE = (
    "CumProd Hardmax LRN LpNormalization MeanVarianceNormalization TensorScatter com.microsoft.QLinearLeakyRelu "
    "com.microsoft.QLinearSigmoid com.microsoft.QLinearSoftmax"
)


def _map_reduction(op: Op) -> OpMapping:
    return lambda n: op(
        None,
        "axes",
        axes=n.get("axes"),
        keepdims=n.get("keepdims", 1),
        empty_means_all=not n.get("noop_with_empty_axes"),
    )


def _map_arg_reduction(n: NativeOp) -> BoundOp:
    return reduction.ARG_REDUCTION(axes=n.get("axis", 0), keepdims=n.get("keepdims", 1), to="int64")


def _map_softmax(op: Op) -> OpMapping:
    return lambda n: op(axes=n.get("axis", -1)) if n.version >= 13 else op(first=n.get("axis", 1))


def _read_window(n: NativeOp) -> Attributes:
    auto_pad = n.get("auto_pad", "")
    window = {name: n.get(name) for name in ("strides", "dilations", "pads")}
    return window | {"same": auto_pad.startswith("SAME"), "lower": auto_pad == "SAME_LOWER"}


def _map_conv(op: Op) -> OpMapping:
    return lambda n: op(layout="out_first", **_read_window(n))


def _map_conv_transpose(n: NativeOp) -> BoundOp:
    window = _read_window(n)
    sized = window.pop("same") or "output_shape" in n.attrs
    return convolution.CONV_TRANSPOSE(groups=n.get("group", 1), extra=n.get("output_padding"), sized=sized, **window)


def _map_pool(n: NativeOp, pool_reduction: str | None = None) -> BoundOp | None:
    window = _read_window(n)
    if window["same"] and max(n.get("dilations", [1])) > 1:
        return None  # onnxruntime pads as if there were no dilation.
    op = select_reference(convolution.POOL, is_exact=pool_reduction and n.outputs == 1)
    return op(kernel=n["kernel_shape"], reduction=pool_reduction, ceil=n.get("ceil_mode", 0), **window)


def _map_resize(n: NativeOp) -> BoundOp:
    alignment = n.get("coordinate_transformation_mode", "half_pixel")
    exact = alignment != "tf_crop_and_resize" and n.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    is_linear = n.get("mode") == "linear" and not n.get("antialias") and alignment in get_args(image.Alignment)
    op = select_reference(image.RESIZE, is_exact=exact and is_linear and n.inputs == 4)
    if n.version < 11:
        return op(None, "scales", scales=n.get("scales"))
    return op(None, None, "scales", "sizes", axes=n.get("axes"), exact=exact, alignment=alignment)


def _map_pad(n: NativeOp) -> BoundOp:
    attrs = {name: n[name] for name in ("pads", "mode", "value") if name in n.attrs}
    return indexing.PAD(None, "pads", None, "axes", **attrs)


def _map_top_k(n: NativeOp) -> BoundOp:
    op = select_reference(selection.TOP_K, is_exact=n.get("sorted", 1))
    return op(None, "k", k=n.get("k"), axis=n.get("axis", -1), largest=n.get("largest", 1), to="int64")


def _map_scatter_elements(n: NativeOp) -> BoundOp:
    return selection.SCATTER_ELEMENTS(axis=n.get("axis", 0), reduction=n.get("reduction", "none"))


def _map_triangle(n: NativeOp) -> BoundOp:
    return selection.TRIANGLE(None, "diagonal", upper=n.get("upper", 1))


def _read_cast_dtypes(node: Node) -> Attributes:
    return {"source": node.operands[0].dtype, "to": node.operands[-1].dtype}


def _map_constant_of_shape(n: NativeOp) -> BoundOp:
    if (value := n.get("value")) is None:
        return layout.FILL("shape", value=TensorInfo.constant(np.zeros(1, "float32")))
    return layout.FILL(
        "shape", value=TensorInfo.intern(DTYPES[value.data_type]) if is_external(value) else tensor_facts(value)
    )


def _map_dropout(n: NativeOp) -> BoundOp:
    """Without a `training_mode` input it is the identity."""
    if n.inputs < 3 and n.outputs == 1:
        return elementwise.IDENTITY(None, "ratio")
    return opaque.DROPOUT(mask="bool" if n.version >= 10 else None)


def _map_recurrent(n: NativeOp) -> BoundOp:
    directions = 2 if n.get("direction") == "bidirectional" else 1
    return opaque.RECURRENT(hidden=n.get("hidden_size"), directions=directions, batch_first=n.get("layout", 0))


def _map_random(n: NativeOp) -> BoundOp:
    return opaque.RANDOM(shape=n["shape"], to=DTYPES[n.get("dtype", 1)])


def _map_random_like(n: NativeOp) -> BoundOp:
    return opaque.RANDOM_LIKE(to=DTYPES.get(n.get("dtype")))


def _map_quantization(op: Op) -> OpMapping:
    return lambda n: select_reference(op, is_exact=not n.get("precision"))(
        to=DTYPES.get(n.get("output_dtype")), axis=n.get("axis", 1), block_size=n.get("block_size", 0)
    )


def _map_matmul_nbits(n: NativeOp) -> BoundOp:
    """An `accuracy_level` above 1 lets the kernel round or quantize the activations."""
    if n.get("accuracy_level", 0) > 1 or n.get("weight_prepacked") or n.get("bits", 4) not in (2, 4, 8):
        return opaque.PROJECTION(width=n["N"])
    return quantization.MATMUL_NBITS(width=n["N"], bits=n.get("bits", 4), block_size=n["block_size"])


def _map_pack(n: NativeOp) -> BoundOp | None:
    group_size = n.get("group_size", 1)
    if group_size > 63:
        return None  # radix ** group_size must fit in an int64.
    group_bits = n.get("bits") or (n["radix"] ** group_size - 1).bit_length()
    to = DTYPES[n.get("output_type", 2)]
    return opaque.PACK_BITS(axis=n.get("axis", -1), to=to, group_size=group_size, group_bits=group_bits)


def _map_dft(n: NativeOp) -> BoundOp:
    axis = n.get("axis", 1 if n.version < 20 else -2)
    return opaque.DFT(None, "length", "axis", axis=axis, inverse=n.get("inverse", 0), one_sided=n.get("onesided", 0))


def _read_transposes(n: NativeOp) -> Attributes:
    return {"transpose_a": n.get("transA", 0), "transpose_b": n.get("transB", 0)}


def _map_fused_matmul(n: NativeOp) -> BoundOp | None:
    if n.get("transBatchA") or n.get("transBatchB"):
        return None
    return reduction.SCALED_MATMUL(alpha=n.get("alpha", 1.0), **_read_transposes(n))


def _map_is_inf(n: NativeOp) -> BoundOp:
    detects_both_signs = n.get("detect_negative", 1) and n.get("detect_positive", 1)
    return elementwise.IS_INF() if detects_both_signs else opaque.SAME_SHAPE(to="bool")


def _map_slice(n: NativeOp) -> BoundOp:
    bounds = {name: n[name] for name in ("starts", "ends", "axes") if name in n.attrs}
    return indexing.SLICE(None, "starts", "ends", "axes", "steps", **bounds)


ONNX_OPS: dict[str, OpMapping] = {
    **{name: op() for name, op in PLAIN.items()},
    **{name: _map_reduction(op) for name, op in REDUCTIONS.items()},
    **dict.fromkeys(_OPAQUE_ELEMENTWISE.split(), elementwise.OPAQUE_ELEMENTWISE()),
    **dict.fromkeys(_SAME_SHAPE.split(), opaque.SAME_SHAPE()),
    **dict.fromkeys(("ArgMax", "ArgMin"), _map_arg_reduction),
    **dict.fromkeys(("Bernoulli", "RandomNormalLike", "RandomUniformLike"), _map_random_like),
    **dict.fromkeys(("GRU", "LSTM", "RNN", "com.microsoft.DynamicQuantizeLSTM"), _map_recurrent),
    **dict.fromkeys(("RandomNormal", "RandomUniform"), _map_random),
    **dict.fromkeys(("Resize", "Upsample"), _map_resize),
    **dict.fromkeys(("Scatter", "ScatterElements"), _map_scatter_elements),
    **dict.fromkeys(
        ("DeformConv", "com.microsoft.FusedConv"), _map_conv(select_reference(convolution.CONV, is_exact=False))
    ),
    **dict.fromkeys(("DequantizeLinear", "com.microsoft.DequantizeLinear"), _map_quantization(quantization.DEQUANTIZE)),
    **dict.fromkeys(("GridSample", "com.microsoft.GridSample"), image.GRID_SAMPLE()),
    **dict.fromkeys(("QuantizeLinear", "com.microsoft.QuantizeLinear"), _map_quantization(quantization.QUANTIZE)),
    **dict.fromkeys(("Trilu", "com.microsoft.Trilu"), _map_triangle),
    "AffineGrid": image.AFFINE_GRID(None, "size"),
    "AveragePool": lambda n: _map_pool(n, "padded_mean" if n.get("count_include_pad") else "mean"),
    "BitCast": lambda n: opaque.SAME_SHAPE(to=DTYPES[n["to"]]),
    "Cast": lambda n: elementwise.CAST(to=DTYPES[n["to"]]),
    "CastLike": replace(elementwise.CAST_LIKE(), derive_attrs=_read_cast_dtypes),
    "Clip": lambda n: elementwise.CLIP(low=n.get("min"), high=n.get("max")),
    "Col2Im": convolution.COL_TO_IMAGE(None, "size", "block"),
    "Compress": lambda n: selection.COMPRESS(axis=n.get("axis")),
    "Concat": lambda n: layout.CONCAT(axis=n["axis"]),
    "ConcatFromSequence": lambda n: layout.CONCAT_FROM_SEQUENCE(axis=n["axis"], new_axis=n.get("new_axis", 0)),
    "ConstantOfShape": _map_constant_of_shape,
    "Conv": _map_conv(convolution.CONV),
    "ConvInteger": _map_conv(quantization.INTEGER_CONV),
    "ConvTranspose": _map_conv_transpose,
    "CumSum": lambda n: reduction.CUMSUM(None, "axis", exclusive=n.get("exclusive", 0), reverse=n.get("reverse", 0)),
    "DFT": _map_dft,
    "DepthToSpace": lambda n: image.DEPTH_TO_SPACE(block=n["blocksize"]),
    "Dropout": _map_dropout,
    "DynamicQuantizeLinear": quantization.DYNAMIC_QUANTIZE(),
    "Einsum": lambda n: reduction.EINSUM(equation=n["equation"]),
    "Elu": lambda n: elementwise.ELU(alpha=n.get("alpha", 1.0)),
    "Expand": layout.EXPAND(None, "shape"),
    "Expm1": elementwise.EXPM1(),
    "EyeLike": lambda n: opaque.SAME_SHAPE(to=DTYPES.get(n.get("dtype"))),
    "Flatten": lambda n: layout.FLATTEN(axis=n.get("axis", 1)),
    "Gather": lambda n: selection.GATHER(axis=n.get("axis", 0)),
    "GatherElements": lambda n: selection.GATHER_ELEMENTS(axis=n.get("axis", 0)),
    "GatherND": lambda n: selection.GATHER_ND(batch_dims=n.get("batch_dims", 0)),
    "Gemm": lambda n: reduction.GEMM(alpha=n.get("alpha", 1.0), beta=n.get("beta", 1.0), **_read_transposes(n)),
    "GlobalAveragePool": reduction.MEAN(first=2, keepdims=True),
    "GlobalLpPool": convolution.GLOBAL_POOL(),
    "GlobalMaxPool": reduction.MAX(first=2, keepdims=True),
    "GroupedMatMul": lambda n: opaque.GROUPED_MATMUL(transpose_b=n.get("transB", 0)),
    "HardSigmoid": lambda n: elementwise.HARD_SIGMOID(alpha=n.get("alpha", 0.2), beta=n.get("beta", 0.5)),
    "If": control_flow.IF(),
    "IsInf": _map_is_inf,
    "LeakyRelu": lambda n: elementwise.LEAKY_RELU(alpha=n.get("alpha", 0.01)),
    "Log1p": elementwise.LOG1P(),
    "LogSoftmax": _map_softmax(reduction.LOG_SOFTMAX),
    "LpPool": _map_pool,
    "MatMulInteger": quantization.INTEGER_MATMUL(),
    "MaxPool": lambda n: _map_pool(n, "max"),
    "MaxRoiPool": lambda n: image.ROI_POOL(size=n["pooled_shape"]),
    "Mod": lambda n: elementwise.OPAQUE_ELEMENTWISE() if n.get("fmod") else elementwise.MOD(),
    "NonMaxSuppression": selection.SELECTED_BOXES(),
    "NonZero": selection.NON_ZERO(by_row=False),
    "OneHot": lambda n: selection.ONE_HOT(None, "depth", axis=n.get("axis", -1), wraps=True),
    "Pack": _map_pack,
    "Pad": _map_pad,
    "QLinearConv": _map_conv(quantization.QUANTIZED_CONV),
    "QLinearMatMul": quantization.QUANTIZED_MATMUL(),
    "Reshape": lambda n: layout.RESHAPE(None, "shape", copy_zeros=not n.get("allowzero")),
    "ReverseSequence": lambda n: selection.REVERSE_SEQUENCE(
        batch_axis=n.get("batch_axis", 1), time_axis=n.get("time_axis", 0)
    ),
    "RoiAlign": lambda n: image.ROI_POOL(size=(n.get("output_height", 1), n.get("output_width", 1))),
    "STFT": lambda n: convolution.STFT(None, "step", None, "length", one_sided=n.get("onesided", 1)),
    "ScatterND": lambda n: selection.SCATTER_ND(reduction=n.get("reduction", "none")),
    "SequenceAt": layout.SEQUENCE_AT(None, "position"),
    "SequenceEmpty": sequence.SEQUENCE_EMPTY(),
    "SequenceInsert": sequence.SEQUENCE_INSERT(),
    "SequenceLength": sequence.SEQUENCE_LENGTH(),
    "Shape": lambda n: layout.SHAPE(dtype="int64", start=n.get("start", 0), end=n.get("end")),
    "Size": layout.SIZE(dtype="int64"),
    "Slice": _map_slice,
    "Softmax": _map_softmax(reduction.SOFTMAX),
    "SpaceToDepth": lambda n: image.SPACE_TO_DEPTH(block=n["blocksize"]),
    "Split": lambda n: layout.SPLIT(None, "sizes", sizes=n.get("split"), axis=n.get("axis", 0), count=n.outputs),
    "SplitToSequence": lambda n: layout.SPLIT_TO_SEQUENCE(
        None, "sizes", axis=n.get("axis", 0), keepdims=n.get("keepdims", 1)
    ),
    "Squeeze": lambda n: layout.SQUEEZE(None, "axes", axes=n.get("axes")),
    "Sum": elementwise.ADD(),
    "Tile": layout.TILE(None, "repeats"),
    "TopK": _map_top_k,
    "Transpose": lambda n: layout.TRANSPOSE(perm=n.get("perm")),
    "Unique": lambda n: selection.UNIQUE_WITH_COUNTS(axis=n.get("axis")),
    "Unpack": lambda n: opaque.UNPACK_BITS(None, "count", axis=n.get("axis", -1)),
    "Unsqueeze": lambda n: layout.UNSQUEEZE(None, "axes", axes=n.get("axes")),
    "com.microsoft.DynamicQuantizeMatMul": opaque.OPAQUE_MATMUL(),
    "com.microsoft.EmbedLayerNormalization": opaque.EMBEDDING(),
    "com.microsoft.FusedMatMul": _map_fused_matmul,
    "com.microsoft.MatMulIntegerToFloat": quantization.DEQUANTIZED_MATMUL(),
    "com.microsoft.MatMulNBits": _map_matmul_nbits,
    "com.microsoft.QLinearAdd": quantization.QUANTIZED_BINARY(),
    "com.microsoft.QLinearMul": quantization.QUANTIZED_BINARY(),
}
