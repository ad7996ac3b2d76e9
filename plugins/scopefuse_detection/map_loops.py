"""Layers under `map_fn`. The loop's body is verified numerically, and its connections structurally."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from scopefuse import (
    Array,
    Attributes,
    CacheTable,
    FusionScopesResult,
    Node,
    Op,
    OpCategory,
    Port,
    Refusal,
    Region,
    ScopeGraph,
    ScopePass,
    is_literal,
    require,
)
from scopefuse.loops import LOOP_ANCHORS, Loop

_FRAME_OPS = ("enter", "exit", "next_iteration", "loop_cond")

_LOOPS = CacheTable[ScopeGraph, list[Loop]]()


class MapLoop:
    """A loop with one iteration per row of the tensors that it scans, which stacks the results."""

    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        # An empty tensor has no values to verify. It remains a live-out of the fused op.
        stacks = [stack for stack in loop.stacks if 0 not in (stack.item.facts.shape or ())]
        require(stacks and loop.is_map, "the loop does not map rows to rows", at=loop.anchor)
        for node in loop.effects:
            require(_is_free_of_side_effects(node), f"{node.name} has an effect outside the loop", at=node)
        self.stacked = {stack.item: stack.tensor for stack in stacks}
        self._rows = {scan.item: scan.tensor for scan in loop.scans}
        live_ins = loop.body([], self.stacked).live_ins
        self.inputs = [port for port in live_ins if not is_literal(port) and not port.node.is_constant]
        for port in self.inputs:
            require(self.get_source(port), "an iteration depends on earlier iterations", at=port.node)

    def get_source(self, port: Port) -> Port | None:
        """Return the tensor outside the loop that the body input `port` is a row or a copy of."""
        return self._rows.get(port) or self.loop.outside(port)

    def create_body(self, inputs: Sequence[Port | None], outputs: Sequence[Port]) -> Region:
        """Return what one iteration computes from `inputs`, including the pivots of its branches."""
        available: set[Port | None] = {None, *inputs}
        members = []
        for node in self.loop.inside:
            is_body_node = node.graph is outputs[0].node.graph and not node.is_constant and node.op not in _FRAME_OPS
            if is_body_node and all(
                port in available or (port and (port.node.is_constant or is_literal(port))) for port in node.inputs
            ):
                members.append(node)
                available.update(node.outputs)
        return Region(members, inputs, outputs)

    @property
    def members(self) -> set[Node]:
        members = set(self.loop.members)
        # The row indices to stack may be computed from the size of the list.
        counters = {
            port.node for stack in self.loop.stacks for port in stack.tensor.node.operands if port.node.op == "range"
        }
        return members | {node for node in counters if not members.isdisjoint(node.producers)}

    def create_result(self, body: Region, op: str, attrs: Attributes) -> FusionScopesResult:
        inputs = [port and self.get_source(port) for port in body.inputs]
        region = Region.from_nodes(self.members, inputs, [self.stacked[port] for port in body.outputs])
        mapped = [index for index, port in enumerate(body.inputs) if port in self._rows]
        return FusionScopesResult.of(region, op, {**attrs, "mapped_inputs": mapped})

    def extract_body(self, region: Region, mapped: Sequence[int]) -> Region:
        """The inverse of `create_result`."""
        items = {tensor: item for item, tensor in self.stacked.items()}
        require(items.keys() >= set(region.outputs), "the outputs are not what the loop stacks")
        inside = {(self.get_source(port), port in self._rows): port for port in self.inputs}
        inputs = [port and inside.get((port, index in mapped)) for index, port in enumerate(region.inputs)]
        require(inputs.count(None) == region.inputs.count(None), "the inputs are not what the loop reads")
        return self.create_body(inputs, [items[tensor] for tensor in region.outputs])


def _is_free_of_side_effects(node: Node) -> bool:
    if node.op in ("if", "call"):
        return all(
            _is_free_of_side_effects(inner) for body in node.bodies for inner in body if inner not in body.inputs
        )
    return node.pure or node.kind is OpCategory.CONTROL or node.op in ("assert", "no_op", "array_write")


def define_batched_op(op: Op) -> Op:
    """Extend an op on one image to a batch: the inputs in `mapped_inputs` and all outputs gain a first axis."""
    evaluate_one, verify_one = op.evaluate, op.check
    assert evaluate_one and verify_one

    def evaluate(*arrays: Array, mapped_inputs: Sequence[int] = (), **attrs: object) -> object:
        if not mapped_inputs:
            return evaluate_one(*arrays, **attrs)
        rows = [
            evaluate_one(*(x[row] if index in mapped_inputs else x for index, x in enumerate(arrays)), **attrs)
            for row in range(len(arrays[mapped_inputs[0]]))
        ]
        return list(map(np.stack, zip(*rows, strict=True))) if isinstance(rows[0], list) else np.stack(rows)

    def check(region: Region, attrs: Attributes) -> None:
        body_attrs = dict(attrs)
        if mapped := body_attrs.pop("mapped_inputs", None):
            anchors = [node for node in region.members if node.op in LOOP_ANCHORS]
            require(len(anchors) == 1, f"the region contains {len(anchors)} loops, not one")
            region = MapLoop(Loop(anchors[0])).extract_body(region, mapped)
        verify_one(region, body_attrs)

    return replace(op, evaluate=evaluate, check=check)


class BatchMappedPass(ScopePass):
    """A layer that is matched on its own, or as the whole body of a map over the batch."""

    def find_unmapped(self, graph: ScopeGraph, fused_names: set[str]) -> Iterator[FusionScopesResult]:
        """Yield the layers outside mapped loops. `fused_names` grows by the members of each result."""
        raise NotImplementedError

    def can_match_body(self, loop: Loop) -> bool:
        """Return, cheaply, whether the body of `loop` could be this layer."""
        raise NotImplementedError

    def match_region(self, region: Region) -> tuple[Region, Attributes]:
        """Return `region` with its ports in the op's order, and its attributes. Refuses another layer."""
        raise NotImplementedError

    def run(self, graph: ScopeGraph) -> Iterator[FusionScopesResult]:
        fused_names: set[str] = set()
        for result in itertools.chain(self._find_mapped(graph), self.find_unmapped(graph, fused_names)):
            fused_names.update(result.nodes)
            yield result

    def _find_mapped(self, graph: ScopeGraph) -> Iterator[FusionScopesResult]:
        for loop in find_loops(graph):
            if self.can_match_body(loop):
                with graph.attempt(loop.anchor):
                    mapped = MapLoop(loop)
                    body, attrs = self.match_region(mapped.create_body(mapped.inputs, list(mapped.stacked)))
                    yield mapped.create_result(body, self.ops[0].name, attrs)

    def create_result(self, region: Region) -> FusionScopesResult:
        ordered, attrs = self.match_region(region)
        return FusionScopesResult.of(ordered, self.ops[0].name, attrs)


def find_loops(graph: ScopeGraph) -> list[Loop]:
    cached = graph.stage_cache[_LOOPS]
    if graph not in cached:
        cached[graph] = []
        # The interpreter, which verifies the regions around a map, runs only TensorFlow's.
        for anchor in graph.find("loop_cond", "while"):
            with suppress(Refusal):
                cached[graph].append(Loop(anchor))
    return cached[graph]
