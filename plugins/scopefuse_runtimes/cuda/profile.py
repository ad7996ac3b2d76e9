"""What the CUDA provider of onnxruntime 1.32 can run. It runs any other node on the CPU, with copies both ways."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from scopefuse import KernelLimit, Node, OpCategory, Port, breadth_first, is_data_movement
from scopefuse_nn.size_analysis import is_graph_input
from scopefuse_runtimes import onnxruntime
from scopefuse_runtimes.onnxruntime import DOMAIN, list_missing, tabulate_dtypes

TARGET = "onnxruntime-cuda"

_FLOATS = "float16 float32 float64"
_WIDE_INTEGERS = "int32 int64 uint32 uint64"

_STANDARD_DTYPES = {
    "float16 bfloat16 float32": "Attention LpNormalization RotaryEmbedding",
    _FLOATS: (
        "ArgMax ArgMin BatchNormalization Ceil ConvTranspose Einsum Floor GlobalAveragePool GlobalMaxPool GRU "
        "InstanceNormalization LeakyRelu Log LogSoftmax LSTM Reciprocal ReduceSumSquare RNN Round"
    ),
    f"{_FLOATS} bool": "Pad",
    f"{_FLOATS} int32": "ReduceL1 ReduceL2 ReduceProd",
    f"{_FLOATS} int8 int64 uint8 uint64": "Clip",
    f"{_FLOATS} int8 int32 int64 uint8": "ReduceMax ReduceMin",
    f"{_FLOATS} {_WIDE_INTEGERS}": "CumSum Greater GreaterOrEqual Less LessOrEqual",
    f"{_FLOATS} bfloat16": "Conv Gemm MatMul Relu Sum",
    f"{_FLOATS} bfloat16 bool int64": "GatherND",
    f"{_FLOATS} bfloat16 int32 int64": "Pow ReduceSum Tile",
    f"{_FLOATS} bfloat16 int32 int64 uint8": "Where",
    f"{_FLOATS} bfloat16 {_WIDE_INTEGERS}": "Max Min Mod",
}
_CONTRIB_DTYPES = {
    "float16 bfloat16": "GroupQueryAttention QMoE",
    "float16 float32": "BiasAdd BiasSplitGelu EmbedLayerNormalization GroupNorm NhwcConv SkipGroupNorm",
    "float16 bfloat16 float32": (
        "Attention CausalConvWithState GatedRMSNorm LinearAttention MatMulNBits MoE MultiHeadAttention "
        "RotaryEmbedding SkipLayerNormalization SkipSimplifiedLayerNormalization"
    ),
}
_SHARED_MEMORY_BYTES = 99 * 1024
"""What a block can use on every GPU from SM 8.0 on."""
_CANCELLATION = "computes this variance in one pass, which loses the digits of an input with a large mean"
_CUDNN_ACTIVATIONS = {"GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"], "RNN": ["tanh"]}


def _is_outside_cudnn(node: Node) -> bool:
    attrs = node.attributes
    activations = [name.lower() for name in attrs.get("activations", ())]
    return bool(
        activations != (_CUDNN_ACTIVATIONS[node.type] * 2)[: len(activations)]
        or attrs.keys() & {"activation_alpha", "activation_beta", "clip"}
        or attrs.get("input_forget")
        or (node.type == "GRU" and not attrs.get("linear_before_reset"))
        or node.inputs[7:]
    )


def _has_unaligned_experts(node: Node) -> bool:
    sizes = [size for weights in node.inputs[4:5] if weights for size in weights.shape[1:]]
    return any(isinstance(size, int) and (size < 16 or size % 8 != 0) for size in sizes)


def _is_unmixed_input(x: Port) -> bool:
    """Whether a graph input reaches x through elementwise ops and data movement, so that its rows can be constant."""

    def get_sources(port: Port) -> list[Port]:
        is_transparent = port.node.kind is OpCategory.ELEMENTWISE or is_data_movement(port.node)
        return [source for source in port.node.operands if source.dtype == port.dtype] if is_transparent else []

    return any(map(is_graph_input, breadth_first([x], get_sources)))


def _may_cancel(term_count: int, node: Node) -> bool:
    """These kernels compute a variance as mean(x²) - mean(x)² in float32, which is negative for some constant rows.

    A term that weights have mixed keeps a row from being constant. In float32, any large mean costs digits too.
    """
    terms = [_is_unmixed_input(term) for term in node.operands[:term_count]]
    return any(terms) if node.output.dtype == "float32" else all(terms)


def _exceeds_shared_memory(node: Node) -> bool:
    """The state of a head must fit in shared memory, except at the key sizes for which it is split by columns."""
    key_width, value_width = (node.operands[index].shape[-1] for index in (0, 2))
    if not isinstance(key_width, int) or not isinstance(value_width, int):
        return False
    key_size, value_size = key_width // node.attributes["q_num_heads"], value_width // node.attributes["kv_num_heads"]
    byte_count = 4 * (key_size * value_size + key_size + max(key_size, value_size))
    return byte_count > _SHARED_MEMORY_BYTES and not (key_size in (64, 128) and value_size % 32 == 0)


_CONTRIB_LIMITS: list[tuple[str, str, Callable[[Node], bool]]] = [
    ("GroupNorm", _CANCELLATION, partial(_may_cancel, 1)),
    ("SkipLayerNormalization", _CANCELLATION, partial(_may_cancel, 2)),
    ("GroupQueryAttention", "ignores position_ids in flash decoding", lambda node: any(node.inputs[9:10])),
    (
        "GroupQueryAttention",
        "rejects attention_bias with head_sink",
        lambda node: sum(map(bool, node.inputs[10:12])) == 2,
    ),
    ("LinearAttention", "has too little shared memory for this state", _exceeds_shared_memory),
    ("MoE", "needs expert sizes that are multiples of 8 from 16 on", _has_unaligned_experts),
    (
        "MoE",
        "computes the gelu of MoE exactly or approximately, depending on the GEMM that it selects",
        lambda node: node.attributes.get("activation_type") == "gelu",
    ),
]

PROFILE = replace(
    onnxruntime.CUDA_OPSETS,
    provider="CUDA",
    max_opset=onnxruntime.CPU.max_opset,
    limits=[
        *onnxruntime.SHARED_LIMITS,
        *onnxruntime.CUDA_OPSETS.limits,
        *list_missing(1, "Hardmax Mish"),
        *(KernelLimit(f"{DOMAIN}.{op}", 1, reason, applies_to=test) for op, reason, test in _CONTRIB_LIMITS),
        *(
            KernelLimit(op, 1, f"runs this form of {op} on the CPU", applies_to=_is_outside_cudnn)
            for op in _CUDNN_ACTIVATIONS
        ),
    ],
    # Earlier releases lack kernels for ordinary ops at many opsets, and for some of the forms that are emitted.
    find_min_version=lambda opset, nodes: "1.32",
    kernel_dtypes=tabulate_dtypes(_STANDARD_DTYPES) | tabulate_dtypes(_CONTRIB_DTYPES, DOMAIN),
)
