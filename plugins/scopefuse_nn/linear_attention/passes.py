"""The passes. Each looks for its anchors, and imports its matcher only if it finds one."""

from collections.abc import Iterator

from scopefuse import Attributes, FusionScopesResult, Node, Port, Region, ScopeGraph, ScopePass, trace_producers
from scopefuse_nn.linear_attention.convolution import CAUSAL_CONV
from scopefuse_nn.linear_attention.definition import LINEAR_ATTENTION, LOOP_OPS, count_heads

_STAGE = 2
"""Softmax attention and experts, which also contract activations, are fused nodes by then."""
_STATE_RANK = 4


def _has_rank(port: Port, min_rank: int) -> bool:
    return port.facts.shape is None or port.rank >= min_rank


def is_contraction(node: Node) -> bool:
    """Return whether `node` is a matrix product of per-head tensors, or a sum over a product of such."""
    product = node.operands[0].node if node.op == "sum" else node
    if product.op not in (("mul",) if node.op == "sum" else ("matmul", "einsum")):
        return False
    # An exporter folds a state of zeros into a constant, which has more axes than any projection's weight.
    return all(_has_rank(port, _STATE_RANK if port.facts.weight else _STATE_RANK - 1) for port in product.operands)


def is_outer_product(node: Node) -> bool:
    """Return whether `node` multiplies a column by a row."""
    if node.op not in ("mul", "matmul", "einsum") or len(node.operands) != 2:
        return False
    first, second = (port.facts.shape or () for port in node.operands)
    if node.op == "einsum":
        return len(node.output.facts.shape or ()) > max(len(first), len(second))
    return {(size == 1, other == 1) for size, other in zip(first[-2:], second[-2:], strict=False)} == {
        (True, False),
        (False, True),
    }


def _may_carry_state(node: Node) -> bool:
    """Return whether `node` is or guards a loop, and reads a state and three sequences of per-head vectors."""
    is_loop = node.op != "if" or any(inner.op in ("scan", "loop") for body in node.bodies for inner in body)
    return is_loop and sum(len(port.facts.shape or ()) == _STATE_RANK for port in node.inputs if port) >= 4


def _create_result(region: Region, attrs: Attributes) -> FusionScopesResult:
    return FusionScopesResult.of(region, LINEAR_ATTENTION.name, attrs | count_heads(region, attrs["layout"]))


class LinearAttention(ScopePass):
    """Linear, gated, delta and gated delta attention: single steps, unrolled steps, loops or chunks."""

    stage = _STAGE
    overridable = True
    ops = (LINEAR_ATTENTION,)

    def run(self, graph: ScopeGraph) -> Iterator[FusionScopesResult]:
        for anchor in filter(_may_carry_state, graph.find(*LOOP_OPS)):
            from scopefuse_nn.linear_attention.loop_matching import match_loop

            with graph.attempt(anchor):
                yield _create_result(*match_loop(anchor))
        anchors = list(filter(is_contraction, graph.find("matmul", "einsum", "sum")))
        if not anchors:
            return
        from scopefuse_nn.linear_attention.dataflow import DataAnalysis, LayerExtent
        from scopefuse_nn.linear_attention.matching import match_layer

        analysis, visited = DataAnalysis(), set[Node]()
        for anchor in anchors:
            if anchor not in visited and analysis.is_admitted(anchor):
                extent = LayerExtent(anchor, analysis)
                visited.update(extent.contractions)
                with graph.attempt(anchor):
                    yield _create_result(*match_layer(extent, graph))


def _is_convolution_anchor(node: Node) -> bool:
    """Return whether `node` is a depthwise 1-D convolution that may be causal, or a weighted sum over a window."""
    if node.op == "sum":
        factors = node.operands[0].node.operands if node.operands[0].node.op == "mul" else []
        return any(port.facts.weight for port in factors) and any(port.node.op == "concat" for port in factors)
    match node.operands[1].facts.shape:
        case (int(channel_count), 1, int(tap_count)) if (node.operands[0].facts.shape or ())[1:2] == (channel_count,):
            before, _ = node.arguments.get("pads") or (0, 0)
            source = trace_producers(node.operands[0], lambda other: other.op in ("cast", "slice"))[-1]
            return before >= tap_count - 1 > 0 or source.node.op in ("pad", "concat")
    return False


class CausalConvWithState(ScopePass):
    """A causal depthwise convolution, with its state and its activation."""

    stage = _STAGE
    overridable = True
    ops = (CAUSAL_CONV,)

    def run(self, graph: ScopeGraph) -> Iterator[FusionScopesResult]:
        for anchor in filter(_is_convolution_anchor, graph.find("conv", "sum")):
            from scopefuse_nn.linear_attention.convolution_matching import match_convolution

            with graph.attempt(anchor):
                region, attrs = match_convolution(anchor)
                yield FusionScopesResult.of(region, CAUSAL_CONV.name, attrs)
