"""The mapping from TensorFlow's ops to neutral ops."""

from dataclasses import replace
from functools import partial

from scopefuse.errors import require
from scopefuse.formats.op_mapping import select_reference
from scopefuse.formats.tensorflow.loop_mapping import LOOP_OPS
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
    reduction,
    selection,
)

# Ops that equal a neutral op, and whose only attribute is their dtype.
PLAIN: dict[str, Op] = {
    "Abs": elementwise.ABS, "AddV2": elementwise.ADD, "Ceil": elementwise.CEIL, "Cos": elementwise.COS,
    "DivNoNan": elementwise.DIV_NO_NAN, "Erf": elementwise.ERF, "Erfc": elementwise.ERFC, "Exp": elementwise.EXP,
    "Floor": elementwise.FLOOR, "FloorDiv": elementwise.FLOOR_DIV, "FloorMod": elementwise.MOD,
    "Greater": elementwise.GREATER, "GreaterEqual": elementwise.GREATER_EQUAL, "Identity": elementwise.IDENTITY,
    "IsNan": elementwise.IS_NAN, "Less": elementwise.LESS, "LessEqual": elementwise.LESS_EQUAL, "Log": elementwise.LOG,
    "Log1p": elementwise.LOG1P, "Maximum": elementwise.MAXIMUM, "Minimum": elementwise.MINIMUM, "Mul": elementwise.MUL,
    "Neg": elementwise.NEG, "Pow": elementwise.POW, "RealDiv": elementwise.DIV, "Reciprocal": elementwise.RECIPROCAL,
    "Relu": elementwise.RELU, "Round": elementwise.ROUND, "Rsqrt": elementwise.RSQRT, "Sigmoid": elementwise.SIGMOID,
    "Sign": elementwise.SIGN, "Sin": elementwise.SIN, "Softplus": elementwise.SOFTPLUS,
    "Softsign": elementwise.SOFTSIGN, "Sqrt": elementwise.SQRT, "Square": elementwise.SQUARE,
    "SquaredDifference": elementwise.SQUARED_DIFFERENCE, "Sub": elementwise.SUB, "Tanh": elementwise.TANH,
    "IsFinite": elementwise.IS_FINITE, "IsInf": elementwise.IS_INF,
}  # fmt: skip

REDUCTIONS: dict[str, Op] = {
    "All": reduction.ALL, "Any": reduction.ANY, "EuclideanNorm": reduction.NORM, "Max": reduction.MAX,
    "Mean": reduction.MEAN, "Min": reduction.MIN, "Prod": reduction.PROD, "Sum": reduction.SUM,
}  # fmt: skip

_OPAQUE_ELEMENTWISE = (
    "Acos Acosh Asin Asinh Atan Atan2 Atanh BitwiseAnd BitwiseOr BitwiseXor Cosh Invert LeftShift Lgamma Mod MulNoNan "
    "RightShift Selu Sinh Tan TruncateDiv TruncateMod Xdivy Xlogy"
)
_SAME_SHAPE = (
    "CheckNumerics Cumprod EnsureShape FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars InvertPermutation LRN Roll "
    "FakeQuantWithMinMaxVarsPerChannel QuantizeAndDequantizeV2 QuantizeAndDequantizeV3 QuantizeAndDequantizeV4 "
    "XlaDynamicUpdateSlice XlaReducePrecision XlaSharding XlaSort"
)
_RANDOM = "RandomStandardNormal RandomUniform StatelessRandomNormalV2 StatelessRandomUniformV2 TruncatedNormal"
_SCATTER_REDUCTIONS = {"Add": "add", "Max": "max", "Min": "min", "Sub": "sub", "Update": "none"}
_CHANNELS_LAST = {
    "NHWC": True,
    "NDHWC": True,
    "CHANNELS_LAST": True,
    "NCHW": False,
    "NCDHW": False,
    "CHANNELS_FIRST": False,
}
_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


def _map_reduction(op: Op) -> OpMapping:
    return lambda n: op(None, "axes", keepdims=n["keep_dims"])


def _map_arg_reduction(n: NativeOp) -> BoundOp:
    return reduction.ARG_REDUCTION(None, "axes", keepdims=False, to=n["output_type"])


def _map_batch_matmul(n: NativeOp) -> BoundOp | None:
    real = not any(str(dtype).startswith("complex") for dtype in (n.get("T"), n.get("Ta"), n.get("Tb")))
    same = n.get("Ta") == n.get("Tb") == n.get("Tout")
    return reduction.MATMUL(transpose_a=n["adj_x"], transpose_b=n["adj_y"]) if real and same else None


def _is_channels_last(n: NativeOp) -> bool:
    """Raises for a format that splits the channels over two axes."""
    return _CHANNELS_LAST[n["data_format"]]


def _select_spatial(n: NativeOp, values: list[int]) -> list[int]:
    return values[1:-1] if _is_channels_last(n) else values[2:]


def _read_window(n: NativeOp) -> Attributes:
    pads = n.get("explicit_paddings") or []
    return {
        "channels_last": _is_channels_last(n),
        "same": n["padding"] == "SAME",
        "pads": _select_spatial(n, pads[::2]) + _select_spatial(n, pads[1::2]),
        "strides": _select_spatial(n, n.get("strides") or []),
        "dilations": _select_spatial(n, n.get("dilations") or []),
    }


def _map_conv(n: NativeOp, kernel_layout: convolution.KernelLayout = "out_last") -> BoundOp | None:
    op = select_reference(convolution.CONV, is_exact="fused_ops" not in n.attrs)
    return op(layout=kernel_layout, **_read_window(n)) if n.get("batch_dims", 1) == 1 else None


def _is_spatial_window(n: NativeOp, size: list[int]) -> bool:
    """MaxPool can also pool over the channels."""
    return size[-1 if _is_channels_last(n) else 1] == 1


def _map_pool(n: NativeOp, pool_reduction: str) -> BoundOp | None:
    if not _is_spatial_window(n, n["ksize"]):
        return None
    return convolution.POOL(kernel=_select_spatial(n, n["ksize"]), reduction=pool_reduction, **_read_window(n))


def _map_max_pool_v2(n: NativeOp) -> BoundOp:
    def read_window_inputs(node: Node) -> Attributes:
        size, strides = node.constant(1), node.constant(2)
        require(all(port and port.facts.shape == (4,) for port in node.inputs[1:]), "ksize or strides is malformed")
        require(_is_spatial_window(n, size), "ksize includes the channels")
        return {"kernel": _select_spatial(n, size), "strides": _select_spatial(n, strides)}

    pool = convolution.POOL(reduction="max", **_read_window(n))
    return replace(pool, operand_indices=[0], derive_attrs=read_window_inputs)


def _map_conv_input(n: NativeOp) -> BoundOp:
    return convolution.CONV_INPUT("sizes", **_read_window(n))


def _map_resize_bilinear(n: NativeOp) -> BoundOp:
    alignment = "half_pixel" if n["half_pixel_centers"] else "asymmetric"
    return image.RESIZE_IMAGE(
        None, "size", to="float32", alignment="align_corners" if n["align_corners"] else alignment
    )


def _map_other_resize(to: str | None) -> BoundOp:
    return select_reference(image.RESIZE_IMAGE, is_exact=False)(None, "size", to=to)


def _map_top_k(n: NativeOp) -> BoundOp:
    return select_reference(selection.TOP_K, is_exact=n["sorted"])(None, "k", axis=-1, to=n["index_type"])


def _map_blocks(op: Op) -> OpMapping:
    return lambda n: op(block=n["block_size"], channels_last=_is_channels_last(n))


def _map_gather(n: NativeOp) -> BoundOp:
    if n["batch_dims"]:
        return selection.BATCHED_GATHER(None, None, "axis", batch_dims=n["batch_dims"])
    return selection.GATHER(None, None, "axis")


def _map_random(n: NativeOp) -> BoundOp:
    return opaque.RANDOM("shape", to=n["dtype"])


def _map_variable(dtype: str, n: NativeOp) -> BoundOp:
    static = n["shape"] is not None and all(isinstance(size, int) for size in n["shape"])
    return control_flow.VARIABLE(facts=TensorInfo.intern(dtype, n["shape"] if static else None, weight=True))


def _map_comparison(op: Op) -> OpMapping:
    return lambda n: op() if n["incompatible_shape_error"] else None


TENSORFLOW_OPS: dict[str, OpMapping] = {
    **LOOP_OPS,
    **{name: op() for name, op in PLAIN.items()},
    **{name: _map_reduction(op) for name, op in REDUCTIONS.items()},
    **dict.fromkeys(_OPAQUE_ELEMENTWISE.split(), elementwise.OPAQUE_ELEMENTWISE()),
    **dict.fromkeys(_SAME_SHAPE.split(), opaque.SAME_SHAPE()),
    **dict.fromkeys(("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"), _map_batch_matmul),
    **dict.fromkeys(_RANDOM.split(), _map_random),
    **{f"TensorScatter{suffix}": selection.SCATTER_ND(reduction=name) for suffix, name in _SCATTER_REDUCTIONS.items()},
    **dict.fromkeys(("AvgPool", "AvgPool3D"), partial(_map_pool, pool_reduction="mean")),
    **dict.fromkeys(("MaxPool", "MaxPool3D"), partial(_map_pool, pool_reduction="max")),
    **dict.fromkeys(("Conv", "Conv2D", "Conv3D", "_FusedConv2D"), _map_conv),
    **dict.fromkeys(("Einsum", "XlaEinsum"), lambda n: reduction.EINSUM(equation=n["equation"])),
    **dict.fromkeys(("Pad", "PadV2"), indexing.PAD(None, "pads")),
    **dict.fromkeys(("PreventGradient", "StopGradient"), elementwise.IDENTITY(blocks_gradient=True)),
    "Snapshot": elementwise.IDENTITY(),
    **dict.fromkeys(("ResizeArea", "ResizeBicubic", "ScaleAndTranslate"), _map_other_resize("float32")),
    **dict.fromkeys(("Conv2DBackpropInput", "Conv3DBackpropInputV2"), _map_conv_input),
    **dict.fromkeys(("MatrixDiagV2", "MatrixDiagV3"), opaque.DIAGONAL(None, "offset", "rows", "columns")),
    **dict.fromkeys(("UnsortedSegmentMax", "UnsortedSegmentSum"), selection.SEGMENTS(None, None, "count")),
    "Add": elementwise.ADD(),
    "AddN": elementwise.ADD(),
    "ArgMax": _map_arg_reduction,
    "ArgMin": _map_arg_reduction,
    "Assert": control_flow.ASSERT(),
    "Assign": opaque.ASSIGN(),
    "BatchToSpaceND": image.BATCH_TO_SPACE(None, "block", "crops"),
    "BiasAdd": lambda n: elementwise.ADD() if n["data_format"] == "NHWC" else elementwise.ADD_CHANNELS(),
    "BroadcastTo": layout.EXPAND(None, "shape"),
    "Cast": lambda n: opaque.SAME_SHAPE(to=n["DstT"]) if n["Truncate"] else elementwise.CAST(to=n["DstT"]),
    "ClipByValue": elementwise.CLIP(),
    "Concat": layout.CONCAT("axis"),
    "ConcatV2": lambda n: layout.CONCAT(*[None] * (n.inputs - 1), "axis"),
    "CropAndResize": image.CROP_AND_RESIZE(None, None, None, "size"),
    "Cumsum": lambda n: reduction.CUMSUM(None, "axis", exclusive=n["exclusive"], reverse=n["reverse"]),
    "DepthToSpace": _map_blocks(image.DEPTH_TO_SPACE),
    "DepthwiseConv2dNative": partial(_map_conv, kernel_layout="depthwise"),
    "Div": elementwise.DIV(),
    "Elu": elementwise.ELU(alpha=1.0),
    "Enter": lambda n: control_flow.ENTER(frame=n["frame_name"], constant=n["is_constant"]),
    "Equal": _map_comparison(elementwise.EQUAL),
    "Exit": control_flow.EXIT(),
    "ExpandDims": layout.UNSQUEEZE(None, "axes"),
    "Expm1": elementwise.EXPM1(),
    "Fill": layout.FILL("shape"),
    "Gather": selection.GATHER(),
    "GatherNd": selection.GATHER_ND(),
    "GatherV2": _map_gather,
    "IdentityN": control_flow.IDENTITY_N(),
    "Inv": elementwise.RECIPROCAL(),
    "LeakyRelu": lambda n: elementwise.LEAKY_RELU(alpha=n["alpha"]),
    "LogSoftmax": reduction.LOG_SOFTMAX(axes=-1),
    "LogicalAnd": elementwise.AND(),
    "LogicalNot": elementwise.NOT(),
    "LogicalOr": elementwise.OR(),
    "LoopCond": control_flow.LOOP_COND(),
    "MatMul": lambda n: reduction.MATMUL(transpose_a=n["transpose_a"], transpose_b=n["transpose_b"]),
    "MatrixBandPart": selection.BAND(None, "lower", "upper"),
    "MaxPoolV2": _map_max_pool_v2,
    "Merge": control_flow.MERGE(),
    "MirrorPad": lambda n: indexing.PAD(None, "pads", mode=n["mode"].lower()),
    "NextIteration": control_flow.NEXT_ITERATION(),
    "NoOp": control_flow.NO_OP(),
    "NotEqual": _map_comparison(elementwise.NOT_EQUAL),
    "OneHot": lambda n: selection.ONE_HOT(None, "depth", axis=n["axis"], wraps=False),
    "OnesLike": layout.FULL_LIKE(value=1),
    "Pack": lambda n: layout.STACK(axis=n["axis"]),
    "Range": layout.RANGE(),
    "Rank": layout.RANK(dtype="int32"),
    "ReadVariableOp": lambda n: control_flow.READ_VARIABLE(dtype=n["dtype"]),
    "RefEnter": lambda n: control_flow.ENTER(frame=n["frame_name"], constant=n["is_constant"]),
    "RefExit": control_flow.EXIT(),
    "RefMerge": control_flow.MERGE(),
    "RefNextIteration": control_flow.NEXT_ITERATION(),
    "RefSwitch": control_flow.SWITCH(),
    "Relu6": elementwise.CLIP(low=0.0, high=6.0),
    "Reshape": layout.RESHAPE(None, "shape"),
    "ResizeBilinear": _map_resize_bilinear,
    "ResizeNearestNeighbor": _map_other_resize(None),
    "ResourceGather": lambda n: None if n["batch_dims"] else control_flow.GATHER_VARIABLE(dtype=n["dtype"]),
    "ReverseSequence": lambda n: selection.REVERSE_SEQUENCE(batch_axis=n["batch_dim"], time_axis=n["seq_dim"]),
    "ReverseV2": layout.REVERSE(None, "axes"),
    "Rint": elementwise.ROUND(),
    "ScatterNd": selection.SCATTER_INTO_ZEROS(None, None, "shape"),
    "Select": elementwise.SELECT_ROWS(),
    "SelectV2": elementwise.WHERE(),
    "Shape": lambda n: layout.SHAPE(dtype=n["out_type"]),
    "ShapeN": lambda n: layout.SHAPE(dtype=n["out_type"]),
    "Size": lambda n: layout.SIZE(dtype=n["out_type"]),
    "Slice": indexing.WINDOW(None, "begin", "size"),
    "Softmax": reduction.SOFTMAX(axes=-1),
    "SpaceToBatchND": image.SPACE_TO_BATCH(None, "block", "pads"),
    "SpaceToDepth": _map_blocks(image.SPACE_TO_DEPTH),
    "Split": lambda n: layout.SPLIT("axis", count=n.outputs),
    "SplitV": lambda n: layout.SPLIT(None, "sizes", "axis", count=n.outputs),
    "Squeeze": lambda n: layout.SQUEEZE(axes=n["squeeze_dims"] or None),
    "StridedSlice": lambda n: indexing.STRIDED_SLICE(None, "begin", "end", "strides", masks=[n[m] for m in _MASKS]),
    "Switch": control_flow.SWITCH(),
    "Tile": layout.TILE(None, "repeats"),
    "TopKV2": _map_top_k,
    "Transpose": layout.TRANSPOSE(None, "perm"),
    "Unique": lambda n: selection.UNIQUE(to=n["out_idx"]),
    "Unpack": lambda n: layout.UNSTACK(axis=n["axis"], count=n.outputs),
    "VarHandleOp": lambda n: _map_variable("resource", n),
    "VariableV2": lambda n: _map_variable(n["dtype"], n),
    "Where": selection.NON_ZERO(by_row=True),
    "XlaDynamicSlice": lambda n: opaque.SHAPED(None, None, "shape", to=n["T"]),
    "ZerosLike": layout.FULL_LIKE(value=0),
    "_FusedMatMul": lambda n: opaque.OPAQUE_MATMUL(transpose_a=n["transpose_a"], transpose_b=n["transpose_b"]),
}
