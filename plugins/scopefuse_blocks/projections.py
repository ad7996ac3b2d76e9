"""Projections by weights: a single one, and the three that feed a self-attention."""

from collections.abc import Container, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np

from scopefuse import (
    Array,
    Attributes,
    BlockPass,
    FusionScopesResult,
    Node,
    Port,
    Refusal,
    Region,
    ScopeGraph,
    ScopePattern,
    Weight,
    at_least,
    find_ancestors,
    formula,
    ops,
    require,
    trace_consumers,
    verify,
)
from scopefuse_blocks.shrinking import Shapes, create_shrinking_op

MATMUL = "matmul|gemm|einsum"
THROUGH = {*MATMUL.split("|"), "transpose"}
_OPAQUE_PRODUCTS = ("projection", "opaque_matmul", "quantized_matmul", "dequantized_matmul", "integer_conv")
_PRODUCTS = {*MATMUL.split("|"), "matmul_nbits", "integer_matmul", "conv", "Linear", "QKVProjection", *_OPAQUE_PRODUCTS}
_MAX_DEPTH = 12
_SHRUNK_WIDTHS = (6, 4, 2)
_SHRUNK_BLOCK_COUNT = 2

block_formula = partial(formula, enabled=False, overridable=True)


@block_formula("Linear", around=MATMUL.split("|"), through=THROUGH, pattern=ScopePattern(ops={MATMUL: 1}))
def linear(
    x: Array, weight: Weight, bias: Weight | None = None, *, transposed: bool = False, axes: Literal[1, 2] = 1
) -> Array:
    """Contract the last `axes` axes of x with the first of a weight, or of its transpose, and add a bias."""
    require(weight.ndim == 2 if transposed else weight.ndim > axes, "the weight has the wrong rank")
    y = np.tensordot(x, weight.T if transposed else weight, axes)
    require(bias is None or bias.shape == y.shape[x.ndim - axes :], "the bias does not match the outputs")
    return y if bias is None else y + bias


def project_qkv(x: Array, *weights: Array | None, bits: int = 0, block_size: int = 0, **layout: object) -> list[Array]:
    """The weights of q, k and v, then their biases. With `bits`, scales and zero points follow, as in MatMulNBits."""
    outputs = []
    for index in range(3):
        weight, bias, scales, zero_points = (*weights, *[None] * 9)[index:12:3]
        if bits:
            evaluate = ops.NEUTRAL_OPS["matmul_nbits"].evaluate
            assert evaluate
            outputs.append(
                evaluate(x, weight, scales, zero_points, None, bias, width=0, bits=bits, block_size=block_size)
            )
        else:
            outputs.append(linear(x, weight, bias, **layout))
    return outputs


def _list_shrunk_shapes(inputs: Sequence[Port | None], attrs: Attributes) -> Shapes:
    """Return small shapes for the inputs. Flattened scales and zero points stay flat."""
    bits, block_size = attrs.get("bits", 0), attrs.get("block_size", 0)
    contracted = (_SHRUNK_BLOCK_COUNT * block_size,) if bits else (5, 7)[: attrs["axes"]]
    shapes: Shapes = [(*[3] * (port.rank - len(contracted)), *contracted) for port in inputs[:1] if port]
    for index, port in enumerate(inputs[1:]):
        role, width = index // 3, _SHRUNK_WIDTHS[index % 3]
        if port is None:
            shapes.append(None)
        elif role == 1:
            shapes.append((width,) * port.rank)
        elif not bits:
            shape = (*contracted, *[width] * (port.rank - len(contracted)))
            shapes.append(shape[::-1] if attrs["transposed"] else shape)
        elif role == 0:
            shapes.append((width, _SHRUNK_BLOCK_COUNT, block_size * bits // 8))
        else:
            shapes.append(compute_parameter_shape(port, width, _SHRUNK_BLOCK_COUNT, bits))
    return shapes


def compute_parameter_shape(parameter: Port, width: int, block_count: int, bits: int) -> tuple[int, ...]:
    """Return the shape of the scales or zero points of a quantized matrix, packed and flattened as `parameter` is."""
    count = -(-block_count * bits // 8) if parameter.dtype == "uint8" else block_count
    return (width, count) if parameter.rank > 1 else (width * count,)


_QUANTIZED = create_shrinking_op("QKVProjection", project_qkv, _list_shrunk_shapes)


def _check(region: Region, attrs: Attributes) -> None:
    """Float projections may be wrapped in reshapes, whose sizes only the general verifier can shrink."""
    if attrs.get("bits") and _QUANTIZED.check:
        _QUANTIZED.check(region, attrs)
    else:
        verify(region, lambda _, inputs: project_qkv(np.asarray(inputs[0]), *inputs[1:], **attrs), _QUANTIZED.name)


QKV_PROJECTION = replace(_QUANTIZED, check=_check)


class QKVProjection(BlockPass):
    """The query, key and value projections of one tensor."""

    enabled, overridable = False, True
    ops = (QKV_PROJECTION,)
    around = ("Attention",)
    pattern = ScopePattern(ops={"Attention": 1, f"{MATMUL}|matmul_nbits": at_least(3)})

    def match(self, anchor: Node, nodes: Container[Node], graph: ScopeGraph) -> FusionScopesResult:
        products = [find_projection(port, nodes) for port in anchor.operands[:3]]
        require(len(set(products)) == 3, "the projections are packed already", at=anchor, near=False)
        regions, attrs = zip(*(_match_projection(node, nodes, graph) for node in products), strict=True)
        sources = {region.inputs[0].skip_identities() for region in regions}
        require(len(sources) == 1, "the queries and the keys come from different tensors", at=anchor, near=False)
        require(attrs.count(attrs[0]) == 3, "the projections differ in layout or quantization", at=anchor)
        weights = [
            port for group in zip(*(_pad(region.inputs[1:]) for region in regions), strict=True) for port in group
        ]
        while weights[-1] is None:
            weights.pop()
        members = [node for region in regions for node in region.members]
        region = Region(members, [regions[0].inputs[0], *weights], [region.outputs[0] for region in regions])
        return FusionScopesResult.of(region, QKV_PROJECTION.name, attrs[0])


def _pad(weights: list[Port | None]) -> list[Port | None]:
    return [*weights, None, None, None][:4]


def is_projection(node: Node) -> bool:
    return node.op in _PRODUCTS and any(port.facts.weight for port in node.operands)


def find_projection(port: Port, nodes: Container[Node]) -> Node:
    """Return the projection that `port` is computed from, through layout changes, norms, rotations and a cache."""
    ancestors = find_ancestors([port], lambda node: node in nodes and not is_projection(node), depth=_MAX_DEPTH)
    node = next((port.node for port in ancestors if port.node in nodes and is_projection(port.node)), None)
    if node is None:
        raise Refusal(f"{port} does not come from a projection", at=port.node, near=False)
    return node


def _match_projection(node: Node, nodes: Container[Node], graph: ScopeGraph) -> tuple[Region, Attributes]:
    """The region's inputs are the data, the weight and the bias, then any scales and zero points."""
    if node.op != "matmul_nbits":
        require(node.op in THROUGH, f"the projections are {node.type} nodes, which cannot be packed", at=node)
        return linear.match_region(node, nodes, graph)
    x, weight, scales, zero_points, _, bias = (*node.inputs, None, None, None)[:6]
    chain = trace_consumers(node.output, lambda add: add.op == "add" and add.operands[1].facts.weight, bias is None)
    bias = chain[1].node.operands[1] if chain[1:] else bias
    attrs = {name: node.arguments[name] for name in ("bits", "block_size")}
    return Region([port.node for port in chain], [x, weight, bias, scales, zero_points], chain[-1:]), attrs
