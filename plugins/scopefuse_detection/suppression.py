"""Shared by the passes around a suppression: reading its constants, and finding the region that it belongs to."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from scopefuse import (
    Array,
    Interpreter,
    Node,
    OpCategory,
    Port,
    Refusal,
    Region,
    downstream,
    find_ancestors,
    is_data_movement,
    is_literal,
    is_within_tolerance,
    require,
    trace_producers,
)
from scopefuse_detection import search
from scopefuse_detection.native import KERNELS, SUPPRESS

MAX_NODES = 50_000
_SLICE_OPS = ("slice", "strided_slice", "window")
_END_OF_AXIS = 2**31 - 1


class Suppression(NamedTuple):
    """The constants of a suppression node, with the score filter before it."""

    limit: int
    iou_threshold: float
    score_threshold: float | None
    is_inclusive: bool
    """Whether a score that equals the threshold passes."""


def find_suppressions(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if node.op == SUPPRESS.name]


def get_thresholds(node: Node) -> list[float]:
    """Return the constants at which the behavior of `node` changes."""
    if not node.semantics or not (node.semantics.op.branches or node.op == SUPPRESS.name):
        return []
    return get_literals(node)


def get_literals(node: Node) -> list[float]:
    constants = [port.facts for port in node.inputs if port and is_literal(port) and port.dtype != "bool"]
    arrays = [facts.value if facts.fill is None else facts.fill for facts in constants]
    return [float(x) for array in arrays if array is not None for x in array.flat]


def read_limit(node: Node, input_index: int) -> int:
    """Return the positive constant at an input of `node`, or the one that the input is a minimum with."""

    def is_copy(producer: Node) -> bool:
        return not is_literal(producer.output) and (producer.op == "cast" or is_data_movement(producer))

    limit = trace_producers(next(filter(None, node.inputs[input_index : input_index + 1]), node.output), is_copy)[-1]
    bounds = [limit, *(limit.node.operands if limit.node.op == "minimum" else ())]
    value = next((int(port.facts.fill) for port in bounds if is_literal(port) and port.facts.fill is not None), 0)
    require(value > 0, f"the limit of {node.name} is only known at run time", at=node)
    return value


def find_filters(anchor: Node, members: Collection[Node]) -> tuple[list[Node], list[Node]]:
    """Return the comparisons with a constant that select the candidates of `anchor`: of scores, and of other values."""
    score_sources = set(search.trace_sources(anchor.operands[1]))
    on_scores: list[Node] = []
    on_others: list[Node] = []
    for port in find_ancestors(anchor.operands[1:2], members.__contains__):
        node = port.node
        is_filter = node.op in ("greater", "greater_equal") and search.is_float(node.operands[0])
        if is_filter and node in members and get_thresholds(node):
            is_on_scores = not score_sources.isdisjoint(search.trace_sources(node.operands[0]))
            (on_scores if is_on_scores else on_others).append(node)
    return on_scores, on_others


def read_suppression(anchor: Node, members: Collection[Node]) -> Suppression:
    arguments = anchor.arguments
    iou, score = (np.ravel(arguments.get(name, -np.inf)).tolist()[0] for name in ("iou_threshold", "score_threshold"))
    require(isinstance(iou, float) and isinstance(score, float), "the thresholds are only known at run time", at=anchor)
    require(arguments.get("sigma", 0) == 0, "soft suppression is not supported", at=anchor)
    filters, _ = find_filters(anchor, members)
    bounds = [(threshold, node.op == "greater") for node in filters for threshold in get_thresholds(node)]
    score, is_strict = max([(score, True), *bounds])
    return Suppression(read_limit(anchor, 2), iou, score if np.isfinite(score) else None, not is_strict)


def check_thresholds(
    nodes: Iterable[Node], op: str, thresholds: Collection[object], limits: Collection[object], row_count: int
) -> None:
    """Refuse a constant that is no attribute of `op`, and that test inputs of `row_count` rows may not cross."""
    for node in nodes:
        if node.op == SUPPRESS.name or not node.outputs or is_literal(node.output):
            continue
        if node.op in _SLICE_OPS:
            tested = max([row_count, *(size for size in node.operands[0].facts.shape or () if isinstance(size, int))])
            unknown = [x for x in get_literals(node) if tested < abs(x) < _END_OF_AXIS and x not in limits]
        elif any(map(search.is_float, node.operands)):
            unknown = [x for x in get_thresholds(node) if x not in (0, -1, *thresholds)]
        else:
            unknown = [x for x in get_thresholds(node) if node.op == "minimum" and x not in limits]
        if unknown:
            raise Refusal(f"{node.name} applies a limit of {min(unknown):g} that is not in {op}", at=node)


def find_descendants(sources: Sequence[Port]) -> list[Node]:
    """Return the nodes that can be evaluated from `sources`, constants and small tensors such as a window."""
    return downstream(sources, _is_traversable, MAX_NODES)


def _is_traversable(node: Node, reached: set[Port]) -> bool:
    assert node.semantics
    is_evaluable = node.semantics.op.evaluate or node.type in KERNELS or node.op in ("switch", "merge", "if")
    is_available = [port in reached or is_literal(port) or search.is_small_tensor(port) for port in node.inputs if port]
    has_inputs = any(is_available) if node.op == "merge" else all(is_available)
    return bool(is_evaluable) and node.kind is not OpCategory.CONTRACT and has_inputs


def find_outputs(
    region: Region, inputs: Sequence[Array | None], expected: Mapping[str, Array], selector: Node
) -> dict[str, Port]:
    """Return, by name, the first tensor from `selector` on that has each of the `expected` values on `inputs`."""
    ports = find_dependent_ports(region.members, selector.outputs)
    values = Interpreter(Region(region.members, region.inputs, ports), KERNELS).trace(inputs, partial=True)
    outputs = {}
    for name, value in expected.items():
        matches = (port for port in ports if port in values and is_within_tolerance(values[port], value, port))
        if port := next(matches, None):
            outputs[name] = port
    return outputs


def find_dependent_ports(members: Collection[Node], sources: Sequence[Port]) -> list[Port]:
    """Return `sources` and the outputs of the `members` that depend on them, in topological order."""
    dependents = downstream(sources, lambda node, _: node in members, MAX_NODES)
    return [*sources, *(port for node in dependents for port in node.outputs)]


def select_live_outputs(region: Region, outputs: Mapping[str, Port], selector: Node, op: str) -> dict[str, Port]:
    """Return the `outputs` that have external uses. Refuses if any other result of `selector` has one."""
    results = find_dependent_ports(region.members, selector.outputs)
    for port in region.extra_live_outs:
        require(port not in results, f"{port} is used outside, but is no output of {op}", at=port.node)
    return {name: port for name, port in outputs.items() if not region.members.keys() >= set(port.consumers)}
