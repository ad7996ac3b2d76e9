"""The passes. Most models have no cell, so the code that reads one is loaded only when a graph might."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Final

from scopefuse import (
    Array,
    Attributes,
    CacheTable,
    FusionScopesResult,
    InputFactory,
    Op,
    Port,
    Region,
    ScopeGraph,
    ScopePass,
)
from scopefuse.loops import LOOP_ANCHORS, origin

if TYPE_CHECKING:
    from scopefuse_rnn.cells import Step

LAYERS: Final = ("LSTM", "GRU", "RNN")
CELLS = ("LSTMCell", "GRUCell")
_STEPS: CacheTable[ScopeGraph, list[Step]] = CacheTable()


def _check(op: str, region: Region, attrs: Attributes) -> None:
    from scopefuse_rnn.search import verify_layer

    verify_layer(op, region, attrs)


def _evaluate(*arrays: Array, **attrs: object) -> list[Array]:
    from scopefuse_rnn.equations import evaluate_layer

    return evaluate_layer(arrays, attrs)


def _shrink(
    inputs: Sequence[Port | None], attrs: Attributes, create_input: InputFactory
) -> tuple[list[Port], Attributes]:
    from scopefuse_rnn.shrinking import shrink_layer

    return shrink_layer(inputs, attrs, create_input)


class RecurrentLayer(ScopePass):
    """A whole LSTM, GRU or RNN layer, as a loop or unrolled."""

    ops = [Op(name, _evaluate, check=partial(_check, name), shrink=_shrink) for name in LAYERS]

    def run(self, graph: ScopeGraph) -> Iterator[FusionScopesResult]:
        anchors, steps = graph.find(*LOOP_ANCHORS), _find_steps(graph)
        if anchors or steps:
            from scopefuse_rnn.search import find_layers

            for found in find_layers(anchors, steps, lambda _: True, graph.attempt):
                yield found.result(found.layer.kind)


class RecurrentCell(ScopePass):
    """One step of an LSTM or a GRU that is not part of a fused layer."""

    ops = [Op(name, _evaluate, check=partial(_check, name), shrink=_shrink) for name in CELLS]

    def run(self, graph: ScopeGraph) -> Iterator[FusionScopesResult]:
        if steps := _find_steps(graph):
            from scopefuse_rnn.search import filter_live_cells, find_cells

            for found in filter_live_cells(find_cells(steps)):
                yield found.result(f"{found.layer.kind}Cell")


def _find_steps(graph: ScopeGraph) -> list[Step]:
    cached = graph.stage_cache[_STEPS]
    if graph not in cached:
        cached[graph] = []
        # A cell multiplies two [batch, width] tensors, apart or joined.
        products = [node for node in graph.find("matmul", "gemm") if len(node.output.facts.shape or ()) == 2]
        if products[1:] or any(origin(node.operands[0]).node.op == "concat" for node in products):
            from scopefuse_rnn.search import find_steps

            cached[graph] = find_steps(sorted(graph.graph, key=lambda node: node.topological_index), graph.attempt)
    return cached[graph]
