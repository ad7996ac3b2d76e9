"""A residual sum and the norm that follows it, as one of onnxruntime's kernels."""

from collections.abc import Iterator, Sequence
from functools import partial

from scopefuse import (
    FusionScopesResult,
    Lowering,
    Node,
    OnnxBuilder,
    Port,
    Region,
    ScopeGraph,
    ScopePass,
    require,
)
from scopefuse_nn import norms
from scopefuse_nn.onnx_lowering import emit_filled
from scopefuse_nn.size_analysis import has_data_dependent_shape
from scopefuse_runtimes.onnxruntime import DOMAIN, TARGET

_MAX_RANK = 3


class _SkipNorm(ScopePass):
    """The CUDA target enables these. On a CPU, the kernels are slower than an Add and a norm."""

    stage = 2
    enabled = False
    targets = (TARGET,)

    def run(self, graph: ScopeGraph) -> Iterator[FusionScopesResult]:
        fused_type = self.ops[0].name
        for norm in graph.find(fused_type.removeprefix("Skip")):
            assert norm.semantics
            total, *weights = norm.semantics.operands(norm.inputs)
            if total and total.node.op == "add" and _is_kernel_supported(norm, total, list(filter(None, weights))):
                outputs = [norm.output, total] if total.consumers != [norm] else [norm.output]
                region = Region([total.node, norm], [*total.node.operands, *weights], outputs)
                yield FusionScopesResult.of(region, fused_type, {"epsilon": norm.arguments["epsilon"]})


class SkipRMSNorm(_SkipNorm):
    """A residual sum and the RMSNorm that follows it."""

    ops = norms.skip_rms_norm.ops


class SkipLayerNorm(_SkipNorm):
    """A residual sum and the LayerNorm that follows it."""

    ops = norms.skip_layer_norm.ops


def _is_kernel_supported(norm: Node, total: Port, weights: Sequence[Port]) -> bool:
    shape, terms = total.facts.shape or (), total.node.operands
    return (
        len(shape) >= 2
        and isinstance(shape[-1], int)
        and norm.arguments.get("axes") == [-1]
        and norm.arguments["epsilon"] >= 0
        and not any(port.uses for port in norm.outputs[1:])
        and [term.facts.shape for term in terms] == [shape, shape]
        and all(weight.facts.shape == shape[-1:] for weight in weights)
        and {port.dtype for port in (total, norm.output, *weights)} in ({"float32"}, {"float16"}, {"bfloat16"})
    )


def split_bias(b: OnnxBuilder, x: Port) -> tuple[Port, Port | None]:
    """Return x without the bias of the projection that computes it, and that bias. Without one, return x and None."""
    node = x.node

    def is_bias(port: Port | None) -> bool:
        return port is not None and port.facts.weight and port.facts.shape == x.shape[-1:]

    if node.op == "add":
        for data, bias in (node.operands, node.operands[::-1]):
            if is_bias(bias) and data.facts.shape == x.shape:
                return data, bias
    product = node.operands[0] if node.type == "Reshape" else x
    gemm = product.node
    # A Gemm is emitted again, so nothing else may need the first one.
    if gemm.type == "Gemm" and gemm.arguments["beta"] == 1 and len(product.consumers) == len(x.consumers) == 1:
        lhs, rhs, addend = (*gemm.inputs, None)[:3]
        if is_bias(addend) and (product.facts.shape or ())[-1:] == x.shape[-1:] and b.opset >= 11:
            data = b.op("Gemm", lhs, rhs, **gemm.attributes)
            return (data if product is x else b.op("Reshape", data, node.inputs[1], **node.attributes)), addend
    return x, None


def _absorb_bias(b: OnnxBuilder, x: Port, skip: Port) -> tuple[Port, Port, Port | None]:
    """Return the terms and the bias of the sum. A biased tensor that another node reads is computed anyway."""
    for term, other in ((x, skip), (skip, x)):
        data, bias = split_bias(b, term) if len(term.consumers) == 1 else (term, None)
        if bias:
            return data, other, bias
    return x, skip, None


def _emit_skip_norm(
    op: str, b: OnnxBuilder, x: Port, skip: Port, scale: Port | None = None, bias: Port | None = None, *, epsilon: float
) -> list[Port]:
    scale = scale or emit_filled(b, 1.0, [x.get_static_size(-1)], x.dtype)
    x, skip, input_bias = _absorb_bias(b, x, skip)
    terms = x, skip
    if x.rank > _MAX_RANK:
        require(not has_data_dependent_shape(b, x), "an empty tensor could not be reshaped to its rank again")
        terms = b.op("Flatten", x, axis=x.rank - 1), b.op("Flatten", skip, axis=x.rank - 1)
    weights = (scale, input_bias) if "Simplified" in op else (scale, bias, input_bias)
    node = b.node(op, *terms, *weights, domain=DOMAIN, outputs=4 if b.site.outputs[1:] else 1, epsilon=epsilon)
    for statistic in node.outputs[1:3]:
        statistic.name = ""
    return [b.op("Reshape", y, b.op("Shape", x)) if x.rank > _MAX_RANK else y for y in node.outputs[::3]]


LOWERINGS = [
    Lowering("SkipLayerNorm", TARGET, partial(_emit_skip_norm, "SkipLayerNormalization")),
    Lowering("SkipRMSNorm", TARGET, partial(_emit_skip_norm, "SkipSimplifiedLayerNormalization")),
]
