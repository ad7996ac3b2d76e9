"""The embedding layer of an encoder."""

from collections.abc import Container, Sequence

import numpy as np

from scopefuse import (
    Array,
    Attributes,
    BlockPass,
    BoundOp,
    FusionScopesResult,
    NativeOp,
    Node,
    Op,
    Port,
    Region,
    ScopeGraph,
    ScopePattern,
    at_least,
    find_ancestors,
    find_value_consumers,
    require,
)
from scopefuse_blocks.shrinking import Inputs, Shapes, create_shrinking_op
from scopefuse_nn.norms import layer_norm

_SHRUNK_WIDTH = 6
_SHRUNK_ROW_COUNTS = (17, 13, 11)


def embed_layer_norm(*inputs: Array | None, epsilon: float) -> Array:
    """The inputs are two or three pairs of indices and a table, the largest table first, then the scale and bias."""
    *lookups, scale, bias = (*inputs, *[None] * 4)[:8]
    normalized: Array = layer_norm(_sum_rows(lookups), scale, bias, axes=(-1,), epsilon=epsilon)
    return normalized


def _sum_rows(lookups: Sequence[Array | None]) -> Array:
    pairs = zip(lookups[::2], lookups[1::2], strict=True)
    return np.asarray(sum(table[indices] for indices, table in pairs if table is not None))


def _list_shrunk_shapes(inputs: Sequence[Port | None], attrs: Attributes) -> Shapes:
    shapes: Shapes = []
    for index, port in enumerate(inputs):
        if port is None or index > 5:
            shapes.append((_SHRUNK_WIDTH,) if port else None)
        elif index % 2:
            shapes.append((_SHRUNK_ROW_COUNTS[index // 2], _SHRUNK_WIDTH))
        else:
            shapes.append(tuple(1 if size == 1 else 14 + axis - port.rank for axis, size in enumerate(port.shape)))
    return shapes


def _constrain_indices(inputs: Inputs) -> None:
    """Let the indices reach every row, from both ends."""
    for indices, table in zip(inputs[:6:2], inputs[1:6:2], strict=True):
        if indices is not None and table is not None:
            indices.flat = np.arange(-2, len(table))


def _evaluate_kernel(words: Array, segments: Array | None, *inputs: Array | None, epsilon: float) -> list[Array]:
    """com.microsoft.EmbedLayerNormalization, which rejects a negative index. It also returns lengths and the sum."""
    word_table, position_table, segment_table, scale, bias, mask, positions = (*inputs, None, None)[:7]
    positions = np.arange(words.shape[1]) if positions is None else positions
    if any(indices is not None and (indices < 0).any() for indices in (words, segments, positions)):
        raise ValueError("an index is negative")
    total = _sum_rows([words, word_table, positions, position_table, segments, segment_table])
    lengths = np.zeros(len(words), np.int32) if mask is None else (mask == 1).sum(1, dtype=np.int32)
    return [layer_norm(total, scale, bias, axes=(-1,), epsilon=epsilon), lengths, total]


_KERNEL = Op(
    "embed_layer_normalization",
    _evaluate_kernel,
    shape=lambda words, segments, table, *_, **__: [(*words, table[1]), words[:1], (*words, table[1])],
    dtype=lambda words, segments, table, *_, **__: [table, "int32", table],
)


def map_kernel(native: NativeOp) -> BoundOp:
    return _KERNEL(epsilon=native.get("epsilon", 1e-12))


EMBED_LAYER_NORM = create_shrinking_op("EmbedLayerNorm", embed_layer_norm, _list_shrunk_shapes, _constrain_indices)


class EmbedLayerNorm(BlockPass):
    """Word, position and segment embeddings, summed and normalized."""

    enabled, overridable = False, True
    ops = (EMBED_LAYER_NORM,)
    around = ("LayerNorm",)
    pattern = ScopePattern(ops={"LayerNorm": 1, "gather": at_least(2)})

    def find_anchors(self, graph: ScopeGraph) -> list[Node]:
        return [norm for norm in super().find_anchors(graph) if len(_find_lookups(norm)) > 1]

    def match(self, anchor: Node, nodes: Container[Node], graph: ScopeGraph) -> FusionScopesResult:
        lookups = sorted(_find_lookups(anchor), key=_count_rows, reverse=True)
        require(len(lookups) in (2, 3), f"it sums {len(lookups)} embeddings, not two or three", at=anchor)
        assert anchor.semantics
        inputs: list[Port | None] = [port for node in lookups for port in reversed(node.operands)]
        inputs += [*[None] * (6 - len(inputs)), *anchor.semantics.operands(anchor.inputs)[1:]]
        terms = [port.node for port in _find_terms(anchor) if _is_sum(port.node)]
        is_shared = any(len(find_value_consumers(node.output)) > 1 for node in (*lookups, *terms))
        require(not is_shared, "the embeddings are also read without the norm", at=anchor, near=False)
        region = Region([*lookups, *terms, anchor], inputs, [anchor.output])
        return FusionScopesResult.of(region, "EmbedLayerNorm", {"epsilon": anchor.arguments["epsilon"]})


def _is_sum(node: Node) -> bool:
    return node.op == "add"


def _find_terms(norm: Node) -> list[Port]:
    return find_ancestors(norm.operands[:1], _is_sum, depth=6)


def _find_lookups(norm: Node) -> list[Node]:
    """Return the terms of the normalized sum, if all are rows of tables."""
    terms = [port.node for port in _find_terms(norm) if not _is_sum(port.node)]
    return terms if all(map(_count_rows, terms)) else []


def _count_rows(node: Node) -> int:
    """Return the length of the table that `node` looks up rows of, or 0 if it does not."""
    if node.op == "gather" and node.arguments.get("axis", 0) == 0 and node.operands[0].facts.weight:
        match node.operands[0].facts.shape:
            case (int(row_count), _):
                return row_count
    return 0
