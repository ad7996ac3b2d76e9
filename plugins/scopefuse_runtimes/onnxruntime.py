"""What onnxruntime 1.32 can run."""

from collections.abc import Collection, Iterable, Mapping

from scopefuse import KernelLimit, Node, RuntimeProfile

TARGET = "onnxruntime"
DOMAIN = "com.microsoft"

# The first release that loads each opset, and that has each kernel in the form that is emitted.
_OPSET_RELEASES = {13: 6, 14: 8, 15: 9, 16: 11, 17: 12, 18: 14, 19: 15, 20: 17, 21: 18, 22: 21, 23: 23, 24: 24}
_KERNEL_RELEASES = {
    "QuickGelu": 14,
    "RotaryEmbedding": 17,
    "SkipSimplifiedLayerNormalization": 17,
    "MultiHeadAttention": 20,
    "GroupQueryAttention": 22,
    "MoE": 23,
    # These appeared in 1.25.1.
    "CausalConvWithState": 26,
    "LinearAttention": 26,
}
_NEWEST_RELEASE = 32


def _find_min_version(opset: int, nodes: Iterable[Node]) -> str:
    versions = {(_OPSET_RELEASES.get(max(opset, 13), _NEWEST_RELEASE), 0)}
    for node in nodes:
        if node.type in _KERNEL_RELEASES:
            versions.add((29, 1) if "causal" in node.attributes else (_KERNEL_RELEASES[node.type], 0))
    minor, patch = max(versions)
    return f"1.{minor}.{patch}" if patch else f"1.{minor}"


def list_missing(since: int, ops: str, *, is_fatal: bool = True) -> list[KernelLimit]:
    return [KernelLimit(op, since, f"has no kernel for {op}", is_fatal) for op in ops.split()]


def tabulate_dtypes(ops_by_dtypes: Mapping[str, str], domain: str = "") -> dict[str, Collection[str]]:
    """Return the `kernel_dtypes` of a profile, from a table whose keys and values are space-separated names."""
    prefix = domain and f"{domain}."
    return {prefix + op: dtypes.split() for dtypes, ops in ops_by_dtypes.items() for op in ops.split()}


def _is_int8(node: Node) -> bool:
    return any(port.dtype == "int8" for port in (*node.operands[:1], node.output))


def _is_unblocked(node: Node) -> bool:
    """Whether a pooling misses the blocked layout, whose kernels take float32 images in blocks of up to 16 channels."""
    match node.operands[0].facts.shape:
        case (_, int(channel_count), _, _):
            return channel_count % 16 != 0 or node.output.dtype != "float32"
    return True


SHARED_LIMITS = [
    # These load by expansion, and then take 1.2 to 1.4 times as long as the original nodes, at any size.
    KernelLimit("GroupNormalization", 1, "expands GroupNormalization into slower nodes"),
    *list_missing(1, "Swish"),
    *list_missing(25, "Attention Swish"),
    *list_missing(28, "DequantizeLinear QuantizeLinear Optional OptionalGetElement OptionalHasElement"),
    *list_missing(28, "ReduceLogSum ReduceLogSumExp"),
    *(
        KernelLimit(op, 21, f"can fail to load a model with int8 {op}", applies_to=_is_int8)
        for op in ("DequantizeLinear", "QuantizeLinear")
    ),
]

# The session casts the operands of a float16 node that has only a float32 kernel.
_CONTRIB_DTYPES = {
    "": "BiasAdd BiasSplitGelu GroupNorm NhwcConv SkipGroupNorm",
    "float16 float32": (
        "Attention BiasGelu CausalConvWithState EmbedLayerNormalization FastGelu GatedRMSNorm Gelu "
        "GroupQueryAttention LinearAttention MatMulNBits MoE MultiHeadAttention QMoE QuickGelu RotaryEmbedding"
    ),
}

CPU = RuntimeProfile(
    "onnxruntime",
    max_opset=28,
    limits=[
        *SHARED_LIMITS,
        *list_missing(22, "Bernoulli GlobalLpPool MaxRoiPool Multinomial RoiAlign"),
        *list_missing(22, "RandomNormal RandomNormalLike RandomUniform RandomUniformLike"),
        KernelLimit("AveragePool", 19, "runs this AveragePool slower", is_fatal=False, applies_to=_is_unblocked),
    ],
    find_min_version=_find_min_version,
    kernel_dtypes=tabulate_dtypes(_CONTRIB_DTYPES, DOMAIN),
)

# The opsets from which the CUDA provider runs an op on the CPU, with copies both ways.
CUDA_OPSETS = RuntimeProfile(
    "onnxruntime on CUDA",
    limits=[
        *list_missing(22, "Elu EyeLike InstanceNormalization MaxPool Selu ThresholdedRelu", is_fatal=False),
        # The session's optimizer removes a Dropout that is the identity.
        KernelLimit("Dropout", 22, "has no kernel for Dropout", False, lambda node: node.op != "identity"),
        *list_missing(28, "Compress DepthToSpace Einsum OneHot ReverseSequence SpaceToDepth", is_fatal=False),
    ],
)
