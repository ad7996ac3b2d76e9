"""Norms, activations, attention and rotary embeddings."""

from scopefuse import Lowering, OpMapping, ScopePass, hookimpl
from scopefuse_nn import (
    activations,
    gated_units,
    gradients,
    native,
    norms,
    onnx_lowering,
    quantization,
    rope,
    rope_lowering,
)
from scopefuse_nn.attention import kernels as attention_kernels
from scopefuse_nn.attention.search import Attention
from scopefuse_nn.linear_attention import convolution_lowering
from scopefuse_nn.linear_attention import lowering as linear_attention_kernels
from scopefuse_nn.linear_attention import passes as linear_attention


@hookimpl
def scopefuse_passes() -> list[ScopePass]:
    # Where one region is several of these at once, the earlier name is the more telling one.
    return [
        norms.instance_norm,
        norms.layer_norm,
        norms.group_norm,
        norms.rms_norm,
        norms.batch_norm,
        norms.l2_norm,
        activations.silu,
        activations.gelu,
        activations.hard_swish,
        activations.mish,
        activations.softmax,
        activations.log_sum_exp_softmax,
        rope.RoPE(),
        Attention(),
        gradients.NormGrad(),
        linear_attention.LinearAttention(),
        linear_attention.CausalConvWithState(),
        gated_units.GatedRMSNorm(),
        gated_units.SwiGLU(),
        gated_units.GeGLU(),
        quantization.QuantizedLayers(),
    ]


@hookimpl
def scopefuse_native_ops() -> dict[str, dict[str, OpMapping]]:
    return native.NATIVE_OPS


@hookimpl
def scopefuse_lowerings() -> list[Lowering]:
    modules = (onnx_lowering, attention_kernels, rope_lowering, linear_attention_kernels, convolution_lowering)
    return [each for module in modules for each in module.LOWERINGS]
