"""Rotary position embeddings."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Literal

import numpy as np

from scopefuse import (
    Array,
    FusionScopesResult,
    Node,
    OpCategory,
    Port,
    Refusal,
    ScopeGraph,
    ScopePass,
    compute_value_key,
    find_ancestors,
    find_first_verified,
    find_nodes_between,
    formula,
    is_data_movement,
    require,
    trace_consumers,
)

_MAX_BACKWARD_DEPTH = 7
_MAX_FORWARD_DEPTH = 5


@formula("RoPE")
def rotate(
    x: Array,
    cos: Array,
    sin: Array | None = None,
    second_cos: Array | None = None,
    second_sin: Array | None = None,
    *,
    interleaved: bool,
    tables: Literal["lanes", "pairs", "columns", "matrices"],
    backwards: bool = False,
    regroups: bool = False,
    trailing: bool = False,
) -> Array:
    """Rotate pairs of channels on the last axis: neighbors if `interleaved`, or else the two halves.

    The tables have an entry per channel ("lanes") or per pair. They cover the first channels, or the `trailing` ones;
    the rest pass through. `regroups` first sorts neighbors into halves. `backwards` rotates by the opposite angle.
    A graph that recomputes a table for the second channel of each pair passes it as a further input.

    The tables can instead give a 2x2 matrix for each pair of neighbors: as its two "columns", or as one input of
    "matrices". `backwards` then transposes it.
    """
    require((sin is None) == (tables == "matrices"), "the number of tables does not match their form")
    if sin is None or tables == "columns":
        is_plain = interleaved and not (regroups or trailing) and second_cos is None and second_sin is None
        require(is_plain and cos.shape[-1] == 2, "the tables are not 2x2 matrices")
        return _multiply_pairs(x, cos if sin is None else np.stack([cos, sin], -1), is_transposed=backwards)
    require(cos.shape[-1] == sin.shape[-1], "the tables differ in width")
    width = cos.shape[-1] * (1 if tables == "lanes" else 2)
    require(width % 2 == 0 and width <= x.shape[-1], "the tables do not match the channels")
    require(not (interleaved and regroups) and not (trailing and width == x.shape[-1]), "the attributes are redundant")
    halves = (slice(width // 2), slice(width // 2, width))
    first, second = (slice(0, width, 2), slice(1, width, 2)) if interleaved else halves
    first_entries, second_entries = (first, second) if tables == "lanes" else (slice(None), slice(None))
    rotated, sign = x.copy(), -1 if backwards else 1
    second_cos, second_sin = cos if second_cos is None else second_cos, sin if second_sin is None else second_sin
    source, destination = (array[..., -width:] if trailing else array[..., :width] for array in (x, rotated))
    a, b = (source[..., ::2], source[..., 1::2]) if regroups else (source[..., first], source[..., second])
    destination[..., first] = a * cos[..., first_entries] - sign * b * sin[..., first_entries]
    destination[..., second] = b * second_cos[..., second_entries] + sign * a * second_sin[..., second_entries]
    require(max(cos.ndim, sin.ndim) <= x.ndim, "the tables have more axes than the data")
    return rotated


def _multiply_pairs(x: Array, matrices: Array, *, is_transposed: bool) -> Array:
    pair_count = x.shape[-1] // 2
    require(matrices.shape[-3:] == (pair_count, 2, 2), "the tables do not have a 2x2 matrix for each pair")
    require(matrices.ndim <= x.ndim + 2, "the tables have more axes than the data")
    products = (matrices.mT if is_transposed else matrices) * x.reshape(*x.shape[:-1], pair_count, 1, 2)
    rotated: Array = products.sum(-1).reshape(*products.shape[:-3], 2 * pair_count)
    return rotated


class RoPE(ScopePass):
    """Rotary position embedding: half or interleaved, over all channels or some."""

    name = "rope"
    ops = rotate.ops

    def run(self, graph: ScopeGraph) -> Iterator[FusionScopesResult]:
        """Every decomposition adds two products, each of a table and of channels of the same tensor."""
        fused: set[str] = set()
        for total in graph.find("add", "sub"):
            terms = [port.node for port in total.operands]
            if len(terms) == 2 and all(term.op == "mul" for term in terms) and total.name not in fused:
                with graph.attempt(total):
                    if result := _match_largest_region(graph, total, terms):
                        fused.update(result.nodes)
                        yield result
        for contraction in graph.find("einsum", "matmul", "sum"):
            if _ends_in_pairs(contraction.output):
                with graph.attempt(contraction):
                    if result := _match_matrix_product(graph, contraction):
                        yield result


def _ends_in_pairs(port: Port) -> bool:
    """Return whether the last axes are those of several pairs, as rows or as columns."""
    sizes = [size for size in port.facts.shape or () if size != 1]
    return len(sizes) > 2 and sizes[-1] == 2 and isinstance(sizes[-2], int)


def _match_matrix_product(graph: ScopeGraph, contraction: Node) -> FusionScopesResult | None:
    """Match a reshape into pairs, their product with 2x2 matrices, and a reshape back."""
    factors = (contraction.operands[0].node if contraction.op == "sum" else contraction).operands
    if len(factors) != 2 or all((port.facts.shape or ())[-2:] != (2, 2) for port in factors):
        return None
    sources = find_ancestors(factors, admits=lambda node: node.kind is OpCategory.RESHAPE, depth=_MAX_BACKWARD_DEPTH)
    outputs = trace_consumers(contraction.output, lambda node: node.kind is OpCategory.RESHAPE, _MAX_FORWARD_DEPTH)
    pairs = [(x, y) for x, y in product(sources, outputs) if _have_same_channels(x, y) and y.shape[-1] not in (1, 2)]
    regions = [(graph, find_nodes_between([x], [y]), y) for x, y in pairs]
    return find_first_verified(rotate.fit, regions) if regions else None


def _match_largest_region(graph: ScopeGraph, total: Node, terms: list[Node]) -> FusionScopesResult | None:
    trace = partial(find_ancestors, admits=_is_signed_permutation, depth=_MAX_BACKWARD_DEPTH)
    ancestors = [[trace([port]) for port in term.operands] for term in terms]
    # Two products of the same tensor do not mix channels.
    pairs = [(a, b) for a, b in product(*ancestors) if a[0] is not b[0]]
    sources = dict.fromkeys(port for a, b in pairs for port in a if port in b and not port.facts.weight)
    if not sources:
        return None
    require(total.output.rank > 0, "a scalar has no channels", at=total)
    outputs = trace_consumers(total.output, _moves_channels, _MAX_FORWARD_DEPTH)
    regions = [(find_nodes_between([x], [y]), y) for x, y in product(sources, outputs) if _have_same_channels(x, y)]

    def fit(members: list[Node], output: Port) -> FusionScopesResult:
        inputs = {p for node in members for p in node.operands if p.node not in members and not p.facts.known}
        if len(inputs) > 3 and len(set(map(compute_value_key, inputs))) > 3:
            raise Refusal("the products read more than two tables", at=total, near=False)
        try:
            return rotate.fit(graph, members, output)
        except Refusal as refusal:
            # Channels that are negated and concatenated again were meant as a rotation, however far off it is.
            if refusal.near or refusal.error is None or not {"neg", "concat"} <= {node.op for node in members}:
                raise
            reason = f"{refusal.reason}: it pairs the channels neither as halves nor as neighbors"
            raise Refusal(reason, at=next(node for node in members if node.op == "concat")) from refusal

    return find_first_verified(fit, sorted(regions, key=lambda region: -len(region[0]))) if regions else None


def _moves_channels(node: Node) -> bool:
    changes_axes = node.kind in (OpCategory.TRANSPOSE, OpCategory.REPEAT)
    return (is_data_movement(node) and not changes_axes) or node.op in ("neg", "cast")


def _is_signed_permutation(node: Node) -> bool:
    return _moves_channels(node) or (node.op == "mul" and any(operand.facts.known for operand in node.operands))


def _have_same_channels(x: Port, y: Port) -> bool:
    x_shape, y_shape = x.facts.shape or (), y.facts.shape or ()
    return x.dtype == y.dtype and len(x_shape) == len(y_shape) and x_shape[-1:] == y_shape[-1:]
