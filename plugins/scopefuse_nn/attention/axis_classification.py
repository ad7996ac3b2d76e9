"""Classifying the axes of an attention layer as batch, heads, queries and keys, by their factors and not by size."""

import math
from collections.abc import Iterable

from scopefuse import Attributes, AxisFactor, AxisFactorization, Node, Port, Region, ops, require
from scopefuse_nn.attention.contractions import OperandSlot
from scopefuse_nn.attention.definition import BATCH, DEPTH, GROUP, HEADS, KEYS, QUERIES, WIDTH
from scopefuse_nn.attention.matching import AttentionRegion

Axes = list[list[AxisFactor]]


def _flatten(axes: Iterable[list[AxisFactor]]) -> list[AxisFactor]:
    return [factor for axis in axes for factor in axis]


def _is_static(factor: AxisFactor) -> bool:
    return isinstance(factor.size, int)


def _get_length(axis: list[AxisFactor]) -> float:
    return math.prod(factor.size if isinstance(factor.size, int) else math.inf for factor in axis)


def classify_axes(candidate: AttentionRegion, region: Region, outputs: list[Port]) -> tuple[bool, Attributes]:
    """Return whether the first contraction takes the keys first, and the layouts and sizes of the fused op."""
    match = candidate.match
    product, reduction = match.first.product, match.reduction
    nodes, softmax_input, masks = list(region.members), reduction.operands[0], match.masks
    if match.sink_nodes:
        stand_in, softmax_input = _create_sink_stand_in(match.sink_nodes)
        nodes = [
            stand_in if node is match.sink_nodes[0] else node for node in nodes if node not in match.sink_nodes[1:]
        ]
        masks = [(stand_in, index) if node is match.sink_nodes[0] else (node, index) for node, index in masks]
    factors = AxisFactorization(nodes, apart=True)
    scores = factors.of(match.first.output)
    keys = _flatten(factors.of(softmax_input)[axis] for axis in ops.reduced_axes(reduction))
    result = _flatten(factors.of(match.second.output))
    require(
        set(keys).isdisjoint(result),
        f"the softmax does not run over the keys: {match.second.nodes[-1].name} does not sum over its axis",
        at=reduction,
        hint="normalize the axis that the product with the values sums over",
    )

    def get_axes(slot: OperandSlot) -> Axes:
        return factors.of_operand(*slot)

    # With a single key, either operand order is valid.
    swapped = not set(keys) <= set(_flatten(get_axes((product, 1))))
    q, k, v = (get_axes(candidate.entries[index]) for index in ((1, 0, 2) if swapped else (0, 1, 2)))
    require(
        set(keys).isdisjoint(_flatten(q)),
        f"both operands of {product.name} can vary along the keys, so neither holds queries",
        at=product,
        hint="broadcast the queries rather than repeat them, or make the sizes static with --input-shape",
    )
    if match.first.is_matrix_product:
        # Heads that are repeated within the layer are a group, not queries.
        candidates, kv = scores[-2:], [*get_axes((product, int(not swapped))), *get_axes(match.values_slot)]
    else:
        candidates, kv = sorted(scores, key=_get_length), [*k, *v]
    queries = next((axis for axis in reversed(candidates) if axis and set(_flatten(kv)).isdisjoint(axis)), [])
    names = _assign_letters(scores, queries, keys, result, q, k, v)
    for factor in _flatten([*q, *k, *v, *(axis for slot in masks for axis in get_axes(slot))]):
        reason = f"an axis of size {factor.size} is summed that is neither the keys nor the depth of {product.name}"
        require(factor in names, reason, at=product, hint="sum over it outside the layer")
    dynamic_factors = ([factor for factor in axis if not _is_static(factor)] for axis in (*q, *k, *v))
    readable = {axis[0] for axis in dynamic_factors if len(axis) == 1}
    for factor in names:
        reason = f"the dynamic size {factor.size} shares every axis of {product.name}'s operands with another"
        require(_is_static(factor) or factor in readable, reason, at=product, hint="fix one with --input-shape")

    def format_layout(axes: Axes) -> str:
        return " ".join("".join(names[factor] for factor in axis) or "1" for axis in axes)

    return swapped, {
        "layouts": [format_layout(axes) for axes in (q, k, v, *map(get_axes, masks))],
        "output_layouts": [format_layout(factors.of(port)) for port in outputs],
        "sizes": {letter: factor.size for factor, letter in names.items() if _is_static(factor)},
    }


def _create_sink_stand_in(sink_nodes: list[Node]) -> tuple[Node, Port]:
    """Return a detached sum of the scores and the sink, and its output: its axes relate as those of the nodes do."""
    concat, output = sink_nodes[0], next(node.output for node in sink_nodes if node.op == "slice")
    stand_in = Node(concat.name, "Add", concat.operands, semantics=ops.NEUTRAL_OPS["add"]())
    stand_in.outputs = [output]
    return stand_in, output


def _assign_letters(
    scores: Axes,
    queries: list[AxisFactor],
    keys: list[AxisFactor],
    result: list[AxisFactor],
    q: Axes,
    k: Axes,
    v: Axes,
) -> dict[AxisFactor, str]:
    """Any assignment that preserves the contractions is exact. This one gives common layouts their usual letters."""
    in_scores, shared = _flatten(scores), set(_flatten([*k, *v]))
    depth = [factor for factor in _flatten(q) if factor not in in_scores and factor in _flatten(k)]
    outer = [factor for factor in in_scores if factor not in keys and factor not in queries]
    group = [factor for factor in outer if _is_static(factor) and factor not in shared]
    heads = [factor for factor in outer if factor not in group][-1:]
    split_from_depth = any(set(heads) < set(axis) and not set(axis).isdisjoint(depth) for axis in (*q, *k))
    if not all(map(_is_static, heads)) or (heads == scores[0] and not split_from_depth):
        heads = []
    roles = {
        BATCH: [factor for factor in outer if factor not in group and factor not in heads],
        HEADS: heads,
        GROUP: group,
        QUERIES: queries,
        KEYS: keys,
        DEPTH: depth,
        WIDTH: [factor for factor in result if factor not in in_scores],
    }
    for role, members in roles.items():
        sizes = ", ".join(str(factor.size) for factor in members)
        reason = f"the axes of sizes {sizes} have one role, which can have at most {len(role)}"
        require(len(members) <= len(role), reason, hint="merge some of them before the layer")
    return {factor: letter for role, members in roles.items() for factor, letter in zip(members, role, strict=False)}
