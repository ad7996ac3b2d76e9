"""Why a layer was not fused: search for one edit after which the passes fuse a copy of the nodes around it.

The passes are black boxes, so this works for any plugin's, and each diagnosis has passed the verifier.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from scopefuse.errors import ScopefuseError
from scopefuse.fusion.fused_node import Fusion, PassId
from scopefuse.fusion.pipeline import Pipeline
from scopefuse.fusion.result import FusionScopesResult
from scopefuse.graph.cache import Cache
from scopefuse.graph.core import Graph, Node
from scopefuse.graph.lifting import copy_nodes
from scopefuse.graph.op_schema import OpCategory
from scopefuse.graph.region import find_live_ins, find_live_outs, fingerprint
from scopefuse.graph.traversal import breadth_first, data_consumers, data_producers
from scopefuse.report.repairs import Repair, SetConstant, create_removal, list_constants, list_repairs
from scopefuse.semantics.shape_inference import ShapeInference

MAX_TRIALS = 1000
"""How often one explanation may run the passes."""
_MAX_COPIED_NODES = 40
_MAX_EDITED_NODES = 20
_MAX_NEWTON_STEPS = 6
_RELATIVE_STEP = 1e-6
_MAX_DIGITS = 7

type Owners = Mapping[Node, FusionScopesResult]
"""The result of each node that is in a layer already."""
type _Search = Callable[[Sequence[Node]], tuple[Repair, Layer] | None]


@dataclass(frozen=True)
class Layer:
    """A fusion in a copy. Its members are indices into the copied nodes."""

    origin: PassId
    op: str
    member_indices: frozenset[int]


@dataclass(frozen=True)
class Diagnosis:
    origin: PassId
    reason: str
    hint: str
    node: Node
    """The node that would have to change."""
    members: list[Node]


@dataclass(frozen=True)
class _Outcome:
    layers: list[Layer]
    """The fusions that contain the anchor, largest first."""
    fused_ops: set[str]
    """The types of all fusions."""
    error: float
    """The smallest numerical difference for which a pass refused the anchor."""

    def find_new_layer(self, baseline: _Outcome) -> Layer | None:
        """A layer that merely grows, as a norm does by a later scale, is not new."""
        return next((layer for layer in self.layers if layer.op not in baseline.fused_ops), None)


class Diagnoser:
    """Searches once per structure, within a budget of `MAX_TRIALS` that all calls share."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._run_cache = Cache()
        self._results: dict[Hashable, tuple[Repair, Layer] | None] = {}
        self._trial_count = 0
        self.skipped_count = 0
        """How many anchors were not examined because the budget was spent."""

    def diagnose_anchor(self, anchor: Node, owners: Owners) -> Diagnosis | None:
        """Return an edit after which `anchor` is in a new layer."""
        return self._diagnose(anchor, owners, self._search_anchor)

    def diagnose_obstacle(self, node: Node, owners: Owners) -> Diagnosis | None:
        """Return the removal of `node` if its consumer is then in a new layer, which no pass need have noticed."""
        return self._diagnose(node, owners, self._search_obstacle)

    def _diagnose(self, start: Node, owners: Owners, search: _Search) -> Diagnosis | None:
        if not (nodes := _collect_neighborhood(start, owners, is_obstacle=search == self._search_obstacle)):
            return None
        key = search, fingerprint(nodes, find_live_outs(dict.fromkeys(nodes)))
        if key not in self._results:
            if self._trial_count >= MAX_TRIALS:
                self.skipped_count += search == self._search_anchor
                return None
            self._results[key] = search(nodes)
        if (result := self._results[key]) is None:
            return None
        repair, layer = result
        reason = f"would be {layer.op} {repair.describe(nodes)}"
        members = [nodes[index] for index in layer.member_indices]
        return Diagnosis(layer.origin, reason, repair.hint, nodes[repair.index], members)

    def _search_anchor(self, nodes: Sequence[Node]) -> tuple[Repair, Layer] | None:
        baseline = self._run_trial(nodes, None)
        for repair in self._list_repairs(nodes, baseline):
            if layer := self._run_trial(nodes, repair).find_new_layer(baseline):
                return repair, layer
        return None

    def _search_obstacle(self, nodes: Sequence[Node]) -> tuple[Repair, Layer] | None:
        repair, consumers = create_removal(0, nodes[0]), data_consumers(nodes[0])
        if not consumers or consumers[0] not in nodes:
            return None
        index = nodes.index(consumers[0])
        outcome = self._run_trial(nodes, repair, index)
        layer = outcome.layers and outcome.find_new_layer(self._run_trial(nodes, None))
        return (repair, layer) if layer else None

    def _list_repairs(self, nodes: Sequence[Node], baseline: _Outcome) -> Iterator[Repair]:
        indices = range(min(len(nodes), _MAX_EDITED_NODES))
        yield from list_repairs(nodes, indices)
        for constant in list_constants(nodes, indices) if math.isfinite(baseline.error) else ():
            yield from self._fit_constant(nodes, constant, baseline.error)

    def _fit_constant(self, nodes: Sequence[Node], constant: SetConstant, error: float) -> Iterator[SetConstant]:
        """Find a root of the error by Newton's method, and yield its roundings, shortest first."""
        for _ in range(_MAX_NEWTON_STEPS):
            step = constant.value * _RELATIVE_STEP
            change = self._run_trial(nodes, replace(constant, value=constant.value + step)).error - error
            if not change or not math.isfinite(change):
                return
            constant = replace(constant, value=constant.value - error * step / change)
            outcome = self._run_trial(nodes, constant)
            if outcome.layers:
                values = (float(f"{constant.value:.{digits}g}") for digits in range(1, _MAX_DIGITS + 1))
                yield from (replace(constant, value=value) for value in dict.fromkeys(values))
            if outcome.layers or not outcome.error < error / 2:
                return
            error = outcome.error

    def _run_trial(self, nodes: Sequence[Node], repair: Repair | None, anchor_index: int = 0) -> _Outcome:
        self._trial_count += 1
        copies = _copy_to_new_graph(nodes)
        anchor = copies[anchor_index]
        try:
            if repair:
                repair.apply(copies)
                ShapeInference().run(anchor.graph)
            view = self._pipeline.fuse_graph(anchor.graph, self._run_cache, [])
        except ScopefuseError:
            # An edited graph may be invalid, and a pass need not expect that.
            return _Outcome([], set(), math.inf)
        indices = {node.name: index for index, node in enumerate(copies)}
        layers = []
        for fusion in view.fusions:
            names = set(_list_member_names(fusion))
            if anchor.name in names:
                members = frozenset(indices[name] for name in names if name in indices)
                layers.append(Layer(fusion.origin, fusion.result.op, members))
        errors = (each.refusal.error for each in view.declined if each.about and each.about.name == anchor.name)
        layers.sort(key=lambda layer: -len(layer.member_indices))
        return _Outcome(layers, {result.op for result in view.results}, min(filter(None, errors), default=math.inf))


def _list_member_names(fusion: Fusion) -> Iterator[str]:
    yield from (node.name for node in fusion.region.members)
    for child in fusion.children:
        yield from _list_member_names(child)


def _collect_neighborhood(anchor: Node, owners: Owners, *, is_obstacle: bool) -> list[Node]:
    """Return `anchor` and the nearest nodes that compute on data and are in no other layer, in order of distance."""
    # A layer may contain the fused layer of `anchor` or of its operand, as attention contains a softmax.
    parts = [owners.get(node) for node in (data_producers(anchor) if is_obstacle else [anchor])]

    def is_copyable(node: Node) -> bool:
        is_computation = node.inputs and node.outputs and not node.bodies and node.kind is not OpCategory.CONTROL
        return (
            bool(is_computation)
            and not node.output.facts.known
            and (node not in owners or any(owners[node] is part for part in parts))
        )

    def get_neighbors(node: Node) -> list[Node]:
        return [*data_producers(node), *data_consumers(node)]

    return list(breadth_first([anchor], get_neighbors, enter=is_copyable, limit=_MAX_COPIED_NODES))


def _copy_to_new_graph(nodes: Sequence[Node]) -> list[Node]:
    """Return copies of `nodes` in a graph of their own. What they read becomes its inputs, and constants are copied."""
    members = dict.fromkeys(nodes)
    graph, live_ins = Graph(nodes[0].graph.dialect), find_live_ins(members)
    constants = [port.node for port in live_ins if port.node.is_constant]
    ports = {port: graph.add_input(repr(port), port.facts) for port in live_ins if not port.node.is_constant}
    copies = copy_nodes([*constants, *nodes], graph, ports)
    for port in find_live_outs(members):
        graph.append_input(graph.sink, ports[port])
    graph.sorted()
    return [copies[node] for node in nodes]
