"""Blocks: projections, feed-forward networks, embeddings, convolutions with their norms, and transformer layers."""

from scopefuse import Lowering, OpMapping, ScopePass, hookimpl
from scopefuse_blocks import convolution, embedding, feed_forward, lowerings, projections, transformer

_NO_KERNEL = {
    "Linear": "its matrix product is one kernel already",
    "MLP": "the target has no kernel for a whole MLP",
    "TransformerBlock": "the target has no kernel for a whole block",
    "EmbedLayerNorm": "ONNX has no such op",
}


@hookimpl
def scopefuse_passes() -> list[ScopePass]:
    return [
        feed_forward.mlp,
        feed_forward.gated_mlp,
        projections.QKVProjection(),
        projections.linear,
        embedding.EmbedLayerNorm(),
        convolution.ConvBatchNorm(),
        transformer.TransformerBlock(),
    ]


@hookimpl
def scopefuse_native_ops() -> dict[str, dict[str, OpMapping]]:
    return {"onnx": {"com.microsoft.EmbedLayerNormalization": embedding.map_kernel}}


@hookimpl
def scopefuse_lowerings() -> list[Lowering]:
    return [*lowerings.LOWERINGS, *(Lowering.unsupported(op, "onnx", reason) for op, reason in _NO_KERNEL.items())]
