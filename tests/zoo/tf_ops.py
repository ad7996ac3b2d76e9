"""One-node TensorFlow graphs: at least one for each entry of the op tables, and one for each of its forms."""

import functools
from dataclasses import dataclass

import numpy as np

from .claims import InputSpec, booleans, f32, floats, integers, positives
from .libraries import tf
from .tf_builder import unknown


class InputList(tuple):
    """The tensors of an input that takes a list."""


@dataclass(frozen=True)
class TensorFlowOp:
    name: str
    inputs: tuple  # each is InputSpec, a constant, or InputList
    attrs: dict
    partial: bool  # some size depends on the data
    modeled: bool | None  # see `assert_node_matches_runtime`

    def model(self, sizes=None):
        """The GraphDef, without the attributes that have their default, and what each placeholder is fed."""
        from tensorflow.python.framework import meta_graph, op_def_library, op_def_registry

        fed = {}

        def tensor(spec):
            if isinstance(spec, InputList):
                return [tensor(item) for item in spec]
            if not isinstance(spec, InputSpec):
                return tf.constant(spec)
            placeholder = tf.placeholder(spec.dtype, unknown(spec.get_shape(sizes or {})))
            fed[placeholder.name] = spec
            return placeholder

        with tf.Graph().as_default() as graph:
            schema = op_def_registry.get(self.name)
            names = [argument.name for argument in schema.input_arg]
            inferred = {name for a in schema.input_arg for name in (a.type_attr, a.number_attr)}
            defaults = {a.name: None for a in schema.attr if a.HasField("default_value") and a.name not in inferred}
            inputs = dict(zip(names, map(tensor, self.inputs), strict=True))
            with tf.xla.experimental.jit_scope(compile_ops=self.name.startswith("Xla")):
                op_def_library.apply_op(self.name, name="node", **inputs, **defaults | self.attrs)
        stripped = tf.MetaGraphDef(graph_def=graph.as_graph_def())
        meta_graph.strip_graph_default_valued_attrs(stripped)
        return stripped.graph_def, fed


OPS = []


def op(names, *inputs, partial=False, modeled=None, **attrs):
    OPS.extend(TensorFlowOp(name, inputs, attrs, partial, modeled) for name in names.split())


exact, inexact = functools.partial(op, modeled=True), functools.partial(op, modeled=False)


def create_list(*inputs):
    return InputList(inputs)


X, IMAGE, VOLUME, CHANNELS = floats("n", "h", 6), floats("n", "h", "w", 4), floats("n", "h", "w", 5, 4), positives(4)

# Elementwise
op("Abs Ceil Cos Elu Erf Erfc Exp Expm1 Floor Identity Inv IsFinite IsInf IsNan LeakyRelu Neg Reciprocal Relu", X)
op("Asinh Atan Cosh PreventGradient Rint Round Selu Sigmoid Sign Sin Sinh Snapshot Softplus Softsign Square", X)
op("OnesLike StopGradient Tan Tanh ZerosLike", X)
op("Acos Acosh Asin Atanh Lgamma Log Log1p Rsqrt Sqrt", positives("n", 6))
op("Rint Round", f32([-1.5, -0.5, 0.5, 1.5, 2.5]))
op("Relu6", InputSpec(("n", 30), low=-3, high=9))
op("LeakyRelu", X, alpha=1.7)
op("Add AddV2 Atan2 Div DivNoNan Maximum Minimum Mod Mul MulNoNan RealDiv Sub", floats("n", 1, 6), floats("h", 1))
op("FloorDiv FloorMod SquaredDifference Xdivy Xlogy", floats("n", 1, 6), positives("h", 1))
op("Equal Greater GreaterEqual Less LessEqual NotEqual", integers("n", 1, 6), integers("h", 1))
op("Div FloorDiv FloorMod TruncateDiv TruncateMod", integers("n", 4), [2, -2, 3, -3])
op("Div FloorDiv FloorMod", [7, -7, 7, -7], [2, 2, -2, -2])
op("DivNoNan", floats("n", 2), f32([0, 2]))
op("BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift", integers("n", 4), 2)
op("Invert", integers("n", 4))
op("Pow", positives("n", 6), floats(6))
op("AddN IdentityN ShapeN", create_list(X, X, X))
op("LogicalAnd LogicalOr", booleans("n", 1), booleans(6))
op("LogicalNot", booleans("n", 6))
op("Select", booleans("n"), X, X)
op("Select", booleans(), X, X)
op("SelectV2", booleans("h", 1), floats("n", 1, 1), floats(6))
op("ClipByValue", X, -1.0, 2.0)
op("BiasAdd", X, floats(6))
op("BiasAdd", floats("n", 4, 4), floats(4), data_format="NCHW")
op("BiasAdd", floats("n", 4, "h", 4), floats(4), data_format="NCHW")
for to in ("float16", "float64", "int32", "bool"):
    op("Cast", X, DstT=to)
    op("Cast", f32([-1.7, 0, 0.4, 2.9]), DstT=to)
op("Cast", X, DstT="float16", Truncate=True)
op("CheckNumerics", X, message="")
op("EnsureShape", X, shape=[None, None, 6])
op("FakeQuantWithMinMaxArgs XlaSharding XlaSort", X)
op("XlaReducePrecision", X, exponent_bits=5, mantissa_bits=10)
op("QuantizeAndDequantizeV2 QuantizeAndDequantizeV4", X, -1.0, 1.0)
op("QuantizeAndDequantizeV3", X, -1.0, 1.0, 8)
op("FakeQuantWithMinMaxVars", X, -1.0, 1.0)
op("FakeQuantWithMinMaxVarsPerChannel", IMAGE, f32([-1] * 4), CHANNELS)

# Reductions and contractions
op("EuclideanNorm Max Mean Min Prod Sum", positives("n", "h", 6), [0, -1])
op("EuclideanNorm Max Mean Min Prod Sum", positives("n", "h", 6), 1, keep_dims=True)
op("Max Mean Min Prod Sum", X, np.int32([]))
op("Mean", [[-7, 2], [7, -2]], 1)
op("All Any", booleans("n", 2, 2), [1])
op("ArgMax ArgMin", X, -1)
op("ArgMax ArgMin", X, 0, output_type="int32")
op("LogSoftmax Softmax", X)
op("Cumprod", X, 1)
for exclusive, reverse in ((False, False), (False, True), (True, False), (True, True)):
    exact("Cumsum", X, -2, exclusive=exclusive, reverse=reverse)
op("MatMul", floats("n", 6), floats(6, 3))
op("MatMul", floats(6, "n"), floats(3, 6), transpose_a=True, transpose_b=True)
op("BatchMatMul BatchMatMulV2", X, floats("n", "w", 6), adj_y=True)
op("BatchMatMulV2", floats("n", 1, 6, "h"), floats(3, 6, "w"), adj_x=True)
op("BatchMatMulV3", X, floats(6, 3), Tout="float32")
op("Einsum", create_list(X, floats(6, 3)), equation="...k,kj->...j")
exact("XlaEinsum", X, floats(6, 3), equation="abk,kj->abj")
inexact("_FusedMatMul", floats("n", 6), floats(3, 6), create_list(floats(3)), transpose_b=True, fused_ops=["BiasAdd"])
exact("TopKV2", X, 2)
exact("TopKV2", integers("n", 40, low=-2, high=2), 7)
inexact("TopKV2", X, 2, sorted=False)
op("UnsortedSegmentMax UnsortedSegmentSum", X, integers("n", "h", low=0, high=3), 4)

# Layout
op("Reshape", X, [-1, 2, 3])
op("Reshape", floats(0, 3), [3, 0])
op("Squeeze", floats(1, "n", 1), squeeze_dims=[-1])
op("Squeeze", floats(1, 3, 1))
op("ExpandDims", X, -1)
op("ExpandDims", X, [1])
op("Transpose", X, [1, 2, 0])
op("BroadcastTo", floats(1, 6), [2, 3, 6])
op("Tile", X, [2, 1, 3])
op("Concat", 1, create_list(X, floats("n", "w", 6)))
op("ConcatV2", create_list(X, floats("n", "w", 6), X), -2)
op("Pack", create_list(X, X))
op("Pack", create_list(X, X), axis=-1)
op("Unpack", X, num=6, axis=-1)
op("Unpack", floats(2, "n"), num=2)
op("Split", 1, X, num_split=2)
op("SplitV", X, [1, -1, 2], 1, num_split=3)
op("ReverseV2", X, [0, -1])
op("Rank Shape Size", X)
op("Shape Size", X, out_type="int64")
op("Fill", [2, 3], 1.5)
op("Fill", [20, 30], floats())
op("Range", 7, -2, -2)
op("Range", 0.5, 2.0, 0.25)
op("Range", 0.0, 0.3, 0.1, partial=True)
op("DepthToSpace SpaceToDepth", IMAGE, block_size=2)
op("SpaceToBatchND", IMAGE, [2, 4], [[1, 1], [0, 4]])
op("BatchToSpaceND", floats(8, "h", "w", 3), [2, 2], [[1, 0], [0, 2]])

# Indexing
op("Slice", X, [0, 1, 2], [-1, -1, 3])
op("StridedSlice", X, [0, 1], [9, -1], [1, 2])
op("StridedSlice", X, [0, 0, 4], [0, 0, -99], [1, 1, -2], ellipsis_mask=1, new_axis_mask=2)
op("StridedSlice", X, [-1, 0], [0, 0], [1, -1], shrink_axis_mask=1, begin_mask=2, end_mask=2)
op("StridedSlice", X, [0, -99], [0, -999], [1, -1], ellipsis_mask=1)
op("StridedSlice", X, [0], [0], [1], new_axis_mask=1, shrink_axis_mask=1)
op("Gather", floats(6, "n"), integers("h", 2, low=0, high=5))
exact("GatherV2", X, integers("w", low=0, high=5), -1)
exact("GatherV2", X, integers("n", "w", low=0, high=5), 2, batch_dims=1)
exact("GatherV2", X, integers("n", "w", low=0, high=3), 1, batch_dims=-1)
exact("GatherNd", X, integers("w", 2, low=0, high=1))
exact("Pad", X, [[0, 1], [2, 0], [1, 1]])
exact("Pad", X, integers(3, 2, low=0, high=3), partial=True)
exact("PadV2", X, [[0, 1], [2, 0], [1, 1]], 1.5)
exact("MirrorPad", X, [[0, 0], [2, 0], [1, 1]], mode="REFLECT")
exact("MirrorPad", X, [[1, 0], [2, 0], [1, 6]], mode="SYMMETRIC")
exact("OneHot", integers("n", 3), 5, 1.0, 0.0)
exact("OneHot", integers("n", 3), 5, 1, 0, axis=0)
exact("ScatterNd", [[1], [0], [1]], floats(3, 6), [4, 6])
for reduction in ("Add", "Max", "Min", "Sub", "Update"):
    exact(f"TensorScatter{reduction}", X, [[0, 1], [0, 3], [0, 1]], floats(3, 6))
op("XlaDynamicSlice", X, [0, 1, 2], [1, 2, 3])
op("XlaDynamicUpdateSlice", X, floats(1, 2, 3), [0, 1, 2])
op("InvertPermutation", [2, 0, 1])
exact("MatrixBandPart", X, -1, 0)
exact("MatrixBandPart", X, 1, 2)
exact("MatrixBandPart", X, 2, -1)
op("MatrixDiagV2 MatrixDiagV3", X, 0, -1, -1, 0.0)
exact("ReverseSequence", X, integers("n", low=0, high=4), seq_dim=1)
exact("ReverseSequence", X, integers(6, low=0, high=4), seq_dim=1, batch_dim=2)
op("Roll", X, 1, 1)
op("Where", booleans("n", 6), partial=True)
op("Unique", integers("h"), partial=True)

# Images
exact("Conv2D DepthwiseConv2dNative", IMAGE, floats(3, 2, 4, 3), strides=[1, 2, 2, 1], padding="VALID")
exact("Conv2D DepthwiseConv2dNative", IMAGE, floats(3, 2, 4, 3), strides=[1, 3, 3, 1], padding="SAME")
exact("Conv2D", IMAGE, floats(2, 2, 4, 3), strides=[1] * 4, padding="VALID", dilations=[1, 2, 3, 1])
exact(
    "Conv2D", IMAGE, floats(3, 2, 4, 3), strides=[1] * 4, padding="EXPLICIT", explicit_paddings=[0, 0, 1, 2, 0, 1, 0, 0]
)
exact("Conv3D", VOLUME, floats(3, 2, 2, 4, 3), strides=[1, 2, 1, 2, 1], padding="VALID")
exact("Conv2D", IMAGE, floats(3, 2, 2, 6), strides=[1] * 4, padding="SAME", dilations=[1, 2, 3, 1])
exact("Conv", IMAGE, floats(3, 2, 4, 3), strides=[1, 2, 2, 1], padding="SAME")
FUSED = {"padding": "SAME", "fused_ops": ["BiasAdd", "Relu"]}
inexact(
    "_FusedConv2D",
    IMAGE,
    floats(3, 2, 4, 3),
    create_list(floats(3)),
    create_list(),
    num_args=1,
    strides=[1] * 4,
    **FUSED,
)
UPSAMPLED = floats(3, 3, 5, 4), floats(2, 4, 3, 4)
exact("Conv2DBackpropInput", [2, 8, 6, 5], *UPSAMPLED, strides=[1, 2, 2, 1], padding="SAME")
inexact("Conv2DBackpropInput", [8, 6], *UPSAMPLED, strides=[1, 2, 2, 1], padding="SAME", partial=True)
exact(
    "Conv3DBackpropInputV2",
    [2, 3, 3, 3, 5],
    floats(1, 1, 1, 5, 4),
    floats(2, 3, 3, 3, 4),
    strides=[1] * 5,
    padding="SAME",
)
exact("AvgPool MaxPool", IMAGE, ksize=[1, 3, 2, 1], strides=[1, 2, 1, 1], padding="VALID")
exact("AvgPool MaxPool", IMAGE, ksize=[1, 3, 2, 1], strides=[1, 3, 2, 1], padding="SAME")
exact("AvgPool3D MaxPool3D", VOLUME, ksize=[1, 3, 2, 2, 1], strides=[1, 2, 1, 2, 1], padding="VALID")
exact(
    "MaxPool",
    IMAGE,
    ksize=[1, 3, 2, 1],
    strides=[1] * 4,
    padding="EXPLICIT",
    explicit_paddings=[0, 0, 1, 2, 0, 1, 0, 0],
)
exact("MaxPoolV2", IMAGE, [1, 3, 2, 1], [1, 2, 1, 1], padding="SAME")
op("LRN", IMAGE)
exact("ResizeBilinear", IMAGE, [5, 7], align_corners=True)
exact("ResizeBilinear", IMAGE, [5, 7], half_pixel_centers=True)
inexact("ScaleAndTranslate", IMAGE, [5, 7], f32([2, 2]), f32([0, 0]))
op("ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor", integers("n", "h", "w", 3), [5, 7])
op("CropAndResize", IMAGE, positives(3, 4), [0, 0, 0], [5, 7])
BOXES = positives("w", 4), positives("w"), 3
op("NonMaxSuppression", *BOXES, partial=True)
op("NonMaxSuppressionV2", *BOXES, 0.2, partial=True)
op("NonMaxSuppressionV3 NonMaxSuppressionV4", *BOXES, 0.2, 0.4, partial=True)
op("NonMaxSuppressionV4", *BOXES, 0.0, 0.7, pad_to_max_output_size=True, partial=True)
op("NonMaxSuppressionV5", *BOXES, 0.2, 0.4, 0.0, partial=True)
op("SparseToDense", [[0, 1], [2, 0]], [3, 2], floats(2), floats())
op("SparseToDense", [1, 4], [6], True, False)

# Gradients
op("RsqrtGrad SqrtGrad", positives("n", 6), floats("n", 6))
op("BroadcastGradientArgs", [2, 1, 6], [3, 6], partial=True)
op("DynamicStitch", create_list([0, 1, 2], [1]), create_list([4, 5, 6], [1]), partial=True)

# Random numbers and whole layers
op("RandomStandardNormal RandomUniform TruncatedNormal", [2, 3], dtype="float64")
op("StatelessRandomNormalV2 StatelessRandomUniformV2", [2, 3], np.uint64([1]), np.uint64([1, 2]), 1)
op("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3", IMAGE, *[CHANNELS] * 4, is_training=False)
op("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3", IMAGE, CHANNELS, CHANNELS, f32([]), f32([]), epsilon=0.1)
op("FusedBatchNormV3", floats("n", 4, "h", "w"), *[CHANNELS] * 4, data_format="NCHW")
op("FusedBatchNormV3", InputSpec(IMAGE.shape, "float16"), *[CHANNELS] * 4, is_training=False)
op("FusedBatchNormV3", IMAGE, *[CHANNELS] * 4, is_training=False, epsilon=1e-9)
