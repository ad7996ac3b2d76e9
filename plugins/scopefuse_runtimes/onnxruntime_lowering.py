"""Norms and activations as onnxruntime's own ops."""

from collections.abc import Iterator
from functools import partial

from scopefuse import FusionScopesResult, OnnxBuilder, Port, ScopeGraph, ScopePass, lowering, require
from scopefuse_nn import activations
from scopefuse_nn.onnx_lowering import (
    broadcast_to_weights,
    emit_activation,
    emit_trailing_norm,
    emit_with_casts,
)
from scopefuse_runtimes.onnxruntime import DOMAIN, TARGET

_HARD_SWISH_OPSET = 14


@lowering("LayerNorm", TARGET)
def lower_layer_norm(
    b: OnnxBuilder, x: Port, scale: Port | None = None, bias: Port | None = None, *, axes: list[int], epsilon: float
) -> Port:
    return emit_trailing_norm(b, "LayerNormalization", x, [scale, bias], axes, epsilon, since=1)


@lowering("RMSNorm", TARGET)
def lower_rms_norm(b: OnnxBuilder, x: Port, scale: Port | None = None, *, axes: list[int], epsilon: float) -> Port:
    return emit_trailing_norm(b, "SimplifiedLayerNormalization", x, [scale], axes, epsilon)


@lowering("Gelu", TARGET)
def lower_gelu(b: OnnxBuilder, x: Port, *, approximate: str) -> Port:
    if approximate == "sigmoid":
        return emit_activation(b, "QuickGelu", x, domain=DOMAIN, alpha=activations.SIGMOID_GELU_SLOPE)
    require(approximate == "none" or x.facts.shape != (), "FastGelu takes no scalar")
    return emit_activation(b, "Gelu" if approximate == "none" else "FastGelu", x, domain=DOMAIN)


@lowering("Silu", TARGET)
def lower_silu(b: OnnxBuilder, x: Port) -> Port:
    return emit_activation(b, "QuickGelu", x, domain=DOMAIN, alpha=1.0)


@lowering("HardSwish", TARGET)
def lower_hard_swish(b: OnnxBuilder, x: Port) -> Port:
    """Below opset 14, the nodes that onnxruntime expands HardSwish into, and which it then fuses with a convolution."""
    if b.opset >= _HARD_SWISH_OPSET:
        return emit_activation(b, "HardSwish", x)
    is_expanded = any(node.op == "hard_sigmoid" for node in b.site.members)
    require(not is_expanded, "it is x * HardSigmoid(x) already, which onnxruntime runs as fast as HardSwish")
    return b.op("Mul", x, emit_activation(b, "HardSigmoid", x, alpha=1 / 6, beta=0.5))


@lowering("BiasGelu", TARGET)
def lower_bias_gelu(b: OnnxBuilder, x: Port, bias: Port, *, approximate: str) -> Port:
    op, x = "BiasGelu" if approximate == "none" else "FastGelu", broadcast_to_weights(b, x, [-1], bias)
    return emit_with_casts(b, partial(b.op, op, domain=DOMAIN), x, bias)


class BiasGelu(ScopePass):
    """Add a bias along the last axis, then apply Gelu."""

    stage = 2
    targets = (TARGET,)
    ops = activations.bias_gelu.ops

    def run(self, graph: ScopeGraph) -> Iterator[FusionScopesResult]:
        for result in activations.bias_gelu.run(graph):
            # A convolution adds its own bias, and its channels-first result would need two transposes.
            producers = (port.node for name in result.nodes for port in graph.graph[name].operands)
            if not any(node.op.startswith("conv") for node in producers):
                yield result


LOWERINGS = [lower_layer_norm, lower_rms_norm, lower_gelu, lower_silu, lower_hard_swish, lower_bias_gelu]
