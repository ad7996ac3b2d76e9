"""The TensorFlow ops that `convert` accepts, and the handlers that replace tf2onnx's inexact ones.

tests/converters/test_op_sweep.py compares each with TensorFlow on edge values. Any other op is refused.
"""

from collections.abc import Callable, Mapping
from functools import partial

import tf2onnx.tfonnx  # noqa: F401 - registers the handlers
from tf2onnx.graph import Graph, Node
from tf2onnx.handler import tf_op

from scopefuse.converters.handlers import elementwise, images, integers, tensors
from scopefuse.converters.handlers.emitter import Emitter, Handler, Tensor
from scopefuse.errors import truncate_message

type Entry = tuple[Callable[..., None], dict[str, object]]
"""A value of tf2onnx's handler table: a function of the graph and the node, and its keyword arguments."""

EXACT_IN_TF2ONNX = """
    Abs Acos Acosh Add AddV2 AdjustContrastv2 AdjustHue All Any Asin Asinh Atan Atanh BatchToSpaceND
    BiasAddV1 Bincount BitwiseAnd BitwiseOr BitwiseXor BroadcastTo CTCGreedyDecoder Cast Ceil CheckNumerics ComplexAbs
    Concat ConcatV2 Const Cos Cosh Cumprod Cumsum DepthToSpace
    Div DynamicPartition Elu EnsureShape Erf EuclideanNorm Exp ExpandDims Fill Floor Gather GatherNd HashTableV2
    Identity IdentityN If Invert IsNan LRN LSTMBlockCell LeakyRelu Log1p LogSoftmax LogicalAnd LogicalNot LogicalOr
    LookupTableFindV2 LookupTableSizeV2 Loop MatrixDeterminant Mul Neg NoOp NonMaxSuppressionV2 NonMaxSuppressionV3
    NonMaxSuppressionV4 NonMaxSuppressionV5 OnesLike Pack ParallelDynamicStitch Placeholder PlaceholderV2
    PlaceholderWithDefault RFFT RFFT2D RaggedGather RaggedRange RaggedTensorToSparse RaggedTensorToTensor
    RandomShuffle RealDiv Reciprocal Relu Relu6 ReverseV2 Rint Roll Rsqrt Selu Shape Sin Sinh Size Softmax
    Softplus Softsign SpaceToBatchND SpaceToDepth SparseReshape SparseToDense Split Sqrt Square
    SquaredDifference Squeeze StatelessIf StatelessWhile StopGradient StringToNumber Sub Tan Tanh TensorListFromTensor
    TensorListGetItem TensorListReserve TensorListSetItem TensorListStack TensorScatterAdd
    TensorScatterSub TensorScatterUpdate Tile Unpack Where While ZerosLike
""".split()  # noqa: SIM905
HANDLERS = {
    op: handler
    for module in (elementwise, integers, tensors, images)
    for ops, handler in module.HANDLERS.items()
    for op in ops.split()
}
ACCEPTED_OPS = frozenset({*EXACT_IN_TF2ONNX, *HANDLERS})


class TranslationError(Exception):
    """Its arguments are the op, the node's name and the reason."""


def get_first_opset(op: str) -> int:
    """Return the first opset for which tf2onnx has a handler of `op`."""
    return next(opset for opset, table in enumerate(tf_op.get_opsets()[""]) if op in table)


def create_mapping(defaults: Mapping[str, Entry], extra_handlers: Mapping[str, Handler]) -> dict[str, Entry]:
    """Return the table that replaces `defaults`, tf2onnx's own for one opset."""
    handlers = {**dict.fromkeys(EXACT_IN_TF2ONNX, lambda *_: None), **HANDLERS, **extra_handlers}
    return {op: (partial(_translate, handler, defaults), {}) for op, handler in handlers.items()}


def _translate(handler: Handler, defaults: Mapping[str, Entry], graph: Graph, node: Node, **context: object) -> None:
    def apply_default() -> None:
        b.require_opset(get_first_opset(b.op), "it")
        function, keywords = defaults[b.op]
        node.type = keywords.get("onnx_op", b.op)
        function(graph, node, **{**keywords, "tf_op": b.op}, **context)

    b = Emitter(graph, node, apply_default)
    try:
        results = handler(b, *(Tensor(b, name) for name in node.input))
        if results is None:
            apply_default()
        elif results:
            b.replace_node([results] if isinstance(results, Tensor) else results)
    except Exception as error:
        raise TranslationError(b.op, node.name, truncate_message(error)) from error
