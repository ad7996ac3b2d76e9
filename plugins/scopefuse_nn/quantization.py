"""Reporting the layers that cannot be fused because a tensor inside them is quantized."""

from collections.abc import Iterator
from dataclasses import dataclass

from scopefuse import (
    FusionScopesResult,
    Node,
    OpCategory,
    Port,
    Refusal,
    ScopeGraph,
    ScopePass,
    breadth_first,
    path_to,
    trace_producers,
)
from scopefuse.toolkit import Step, data_consumers, data_producers
from scopefuse_nn.gated_units import GATED_STAGE

_QUANTIZERS = ("quantize", "dynamic_quantize")
_CONVERSIONS = (*_QUANTIZERS, "dequantize")
_MATRIX_PRODUCTS = ("matmul", "einsum", "integer_matmul", "quantized_matmul", "opaque_matmul", "dequantized_matmul")
_TRANSPARENT_KINDS = (OpCategory.ELEMENTWISE, OpCategory.RESHAPE, OpCategory.TRANSPOSE)
_MAX_PATH_LENGTH = 12


@dataclass(frozen=True)
class _LayerOutline:
    """The ops that a layer has before and after its anchor, nearest first. `a|b` is either op."""

    name: str
    anchors: tuple[str, ...]
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()


_PRODUCT, _MUL, _ADD = "|".join(_MATRIX_PRODUCTS), "mul|QLinearMul", "add|QLinearAdd"
_OUTLINES = (
    _LayerOutline("attention", ("softmax", "Softmax", "QLinearSoftmax"), (_PRODUCT,), (_PRODUCT,)),
    _LayerOutline("Silu", ("sigmoid", "QLinearSigmoid"), after=(_MUL,)),
    _LayerOutline("Gelu", ("erf", "tanh"), after=(_ADD, _MUL)),
    _LayerOutline("norm", ("sqrt",), ("mean",), (f"div|{_MUL}",)),
    _LayerOutline("RoPE", ("neg",), after=("concat", _MUL, _ADD)),
)


def _find_path(anchor: Node, step: Step, ops: tuple[str, ...]) -> list[Node] | None:
    """Return the nodes from `anchor` through each of `ops`, with only conversions and elementwise ops between."""
    path = [anchor]

    def is_transparent(node: Node) -> bool:
        return node is path[-1] or node.op in (*_CONVERSIONS, "quantized_binary") or node.kind in _TRANSPARENT_KINDS

    for alternatives in (set(each.split("|")) for each in ops):
        trail = breadth_first(path[-1:], step, advance=is_transparent, depth=_MAX_PATH_LENGTH)
        if (end := next((node for node in list(trail)[1:] if {node.op, node.type} & alternatives), None)) is None:
            return None
        path += path_to(end, trail)[1:]
    return path


def _skip_conversions(port: Port) -> Port:
    return trace_producers(port, lambda node: node.op in _CONVERSIONS)[-1]


def _find_quantizer(anchor: Node, outline: _LayerOutline) -> Node | None:
    """If `anchor` is part of such a layer: return a node that rounds one of the layer's inner tensors."""
    before = _find_path(anchor, data_producers, outline.before)
    after = _find_path(anchor, data_consumers, outline.after)
    if before is None or after is None:
        return None
    factors = map(_skip_conversions, after[-1].operands)
    if outline.name == "Silu" and _skip_conversions(anchor.operands[0]) not in factors:
        return None
    inner = [*after[:-1], *before]
    return next((node for node in inner if node.op in _QUANTIZERS or node.type.startswith("QLinear")), None)


class QuantizedLayers(ScopePass):
    """Nothing: it reports each layer that stays unfused because a tensor inside it is quantized."""

    stage = GATED_STAGE
    overridable = True

    def run(self, graph: ScopeGraph) -> Iterator[FusionScopesResult]:
        for outline in _OUTLINES if graph.find(*_CONVERSIONS) else ():
            for anchor in graph.find(*outline.anchors):
                if node := _find_quantizer(anchor, outline):
                    reason = f"{node.type} rounds a tensor inside this {outline.name}, and a fused op would not"
                    hint = "fuse the model before quantizing it, or quantize only the products with weights"
                    graph.decline(anchor, Refusal(reason, at=node, hint=hint))
        yield from ()
