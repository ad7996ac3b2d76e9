"""FastrcnnPredictions: drop the background class, suppress overlapping boxes in each other one, and keep the best."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from scopefuse import (
    Array,
    Attributes,
    FusionScopesResult,
    Interpreter,
    Node,
    Op,
    Port,
    Region,
    ScopeGraph,
    ScopePass,
    Trials,
    enclose,
    find_first_verified,
    is_literal,
    require,
    trace_producers,
)
from scopefuse.loops import Loop
from scopefuse_detection import kernels, search, suppression
from scopefuse_detection.map_loops import MapLoop, find_loops
from scopefuse_detection.native import KERNELS, SUPPRESS
from scopefuse_detection.nms_inputs import NmsInputGenerator

_NAME = "FastrcnnPredictions"


def compute_predictions(
    boxes: Array,
    scores: Array,
    *,
    score_threshold: float | None,
    iou_threshold: float,
    max_size_per_class: int,
    max_total_size: int,
    class_gap: float | None,
) -> dict[str, Array]:
    """Return every output that the op can have, by name, for [N, C or C - 1, 4] boxes and [N, C] scores."""
    scores = scores[:, 1:]
    boxes = boxes[:, -scores.shape[1] :]
    labels, rows = np.nonzero((-np.inf if score_threshold is None else score_threshold) < scores.T)
    candidates, candidate_scores = boxes[rows, labels], scores[rows, labels]
    if class_gap is None:
        groups = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    else:
        groups = [np.arange(len(labels))]
        candidates = candidates + labels[:, None] * (boxes.max() + class_gap)
    kept = np.zeros(0, np.int64)
    for group in groups:
        indices = kernels.suppress_boxes(candidates[group], candidate_scores[group], max_size_per_class, iou_threshold)
        kept = np.append(kept, group[indices])
    kept = kept[np.argsort(-candidate_scores[kept], kind="stable")[:max_total_size]]
    rows, labels = rows[kept], labels[kept]
    indices = np.stack([rows, labels], 1)
    return {"boxes": boxes[rows, labels], "scores": scores[rows, labels], "classes": labels + 1, "indices": indices}


def fastrcnn_predictions(*inputs: Array, outputs: Sequence[str], is_sorted: bool, **attrs: Any) -> list[Array]:
    """The best detection comes first, which is also a valid order without `is_sorted`."""
    predictions = compute_predictions(*inputs, **attrs)
    return [predictions[name] for name in outputs]


def _predict_in_test_order(*inputs: Array, **attrs: Any) -> list[Array]:
    """The kernel that stands for an unsorted top-k returns the worst element first."""
    return [x if attrs["is_sorted"] else x[::-1] for x in fastrcnn_predictions(*inputs, **attrs)]


def _generate_inputs(region: Region, attrs: Attributes) -> Iterator[Sequence[Array | None]]:
    generator = NmsInputGenerator(region.inputs, attrs, first_class=1)
    limits = [attrs["max_size_per_class"], attrs["max_total_size"]]
    steps = Interpreter(region, KERNELS).steps
    suppression.check_thresholds(steps, _NAME, [attrs["score_threshold"]], limits, generator.row_count)
    yield from generator
    if attrs["class_gap"] is not None:
        # With exactly this distance between the classes, all boxes coincide.
        boxes, scores = map(np.asarray, generator.create_simple_inputs())
        labels = np.arange(-1, scores.shape[1] - 1).clip(0)[-boxes.shape[1] :]
        shifted = np.array([0, 0, 0.01, 0.01]) - labels[:, None] * (0.01 + attrs["class_gap"])
        yield [np.broadcast_to(shifted, boxes.shape), scores]


TRIALS = Trials(_NAME, _predict_in_test_order, _generate_inputs, KERNELS, every_piece=False)


class FastrcnnPredictions(ScopePass):
    """The final detections of a Fast R-CNN head, whose first class is the background."""

    stage = -1
    overridable = True
    ops = [Op(_NAME, fastrcnn_predictions, check=TRIALS)]

    def run(self, graph: ScopeGraph) -> Iterator[FusionScopesResult]:
        anchors: dict[Node, Loop | None] = dict.fromkeys(graph.find(SUPPRESS.name))
        anchors |= {node: loop for loop in find_loops(graph) for node in suppression.find_suppressions(loop.inside)}
        anchors_by_scores: dict[Port, list[Node]] = {}
        for anchor, loop in anchors.items():
            if scores := _find_scores(_trace_across_loop(anchor.operands[1], loop)):
                anchors_by_scores.setdefault(scores, []).append(anchor)
        for scores, (anchor, *others) in anchors_by_scores.items():
            # One suppression for each class is a MulticlassNMS.
            if not others:
                chain = _trace_across_loop(anchor.operands[0], loop := anchors[anchor])
                candidates = [(anchor, loop, [boxes, scores], graph) for boxes in _list_boxes(chain, scores)]
                with graph.attempt(loop.anchor if loop else anchor):
                    yield find_first_verified(_fuse, candidates)


def _trace_across_loop(port: Port, loop: Loop | None) -> list[Port]:
    """Return the tensors outside `loop` that `port` is selected or shifted from, nearest first."""
    chain = trace_producers(port, lambda node: node.op == "add" or search.is_selection(node))
    if loop is None:
        return chain
    return [source for scan in loop.scans if scan.item in chain for source in search.trace_sources(scan.tensor)]


def _find_scores(chain: list[Port]) -> Port | None:
    """Return the [N, C] tensor of `chain` that a tensor of C - 1 classes is taken from."""
    later_sizes: set[object] = set()
    for port in chain:
        shape = port.facts.shape or ()
        if len(shape) == 2:
            if isinstance(shape[1], int) and shape[1] - 1 in later_sizes:
                return port
            later_sizes.update(shape)
    return None


def _list_boxes(chain: list[Port], scores: Port) -> list[Port]:
    """Return the tensors of `chain` that have a box for each class: first with the background, then without."""
    class_count = scores.get_static_size(-1)
    per_class = [port for port in chain if search.is_boxes(port) and port.rank == 3]
    return [port for count in (class_count, class_count - 1) for port in per_class if port.shape[1] == count][:3]


def _fuse(anchor: Node, loop: Loop | None, inputs: list[Port], graph: ScopeGraph) -> FusionScopesResult:
    if loop:
        mapped = MapLoop(loop)
        stacked = list(mapped.stacked.values())
        sources = [source for source in map(mapped.get_source, mapped.inputs) if source and source not in inputs]
        # The row indices are computed from the shapes of the scanned tensors, which are inside the region.
        indices = (port.node for scan in loop.scans for node in scan.nodes for port in node.operands)
        head = {*mapped.members, *(node for node in indices if node.op == "range")}
        head.update(enclose(inputs, sources, graph.frames).members if sources else ())
    else:
        stacked, head = [], set(enclose(inputs, anchor.outputs[:1], graph.frames).members)
    descendants = Region({*head, *suppression.find_descendants([*inputs, *stacked])}, inputs, stacked)
    selector = _find_top_k(descendants, stacked) if loop else anchor
    constants = suppression.read_suppression(anchor, set(loop.inside) if loop else head)
    attrs: Attributes = {
        "score_threshold": constants.score_threshold,
        "iou_threshold": constants.iou_threshold,
        "max_size_per_class": constants.limit,
        "max_total_size": suppression.read_limit(selector, 1) if loop else constants.limit,
        "class_gap": None if loop else _read_class_gap(anchor, head),
    }
    is_sorted = bool(selector.attributes.get("sorted", True))
    arrays = NmsInputGenerator(inputs, attrs, first_class=1).create_simple_inputs()
    predictions = compute_predictions(*map(np.asarray, arrays), **attrs)
    expected = {name: x if is_sorted else x[::-1] for name, x in predictions.items()}
    outputs = suppression.find_outputs(descendants, arrays, expected, selector)
    require(outputs, f"differs from {_NAME} in every output", at=selector)
    tail = enclose([*inputs, *stacked], list(outputs.values()), graph.frames)
    region = Region.from_nodes({*head, *tail.members}, inputs, tail.outputs)
    outputs = suppression.select_live_outputs(region, outputs, selector, _NAME)
    region = Region(region.members, inputs, list(outputs.values()))
    return FusionScopesResult.of(region, _NAME, {**attrs, "is_sorted": is_sorted, "outputs": list(outputs)})


def _find_top_k(descendants: Region, stacked: list[Port]) -> Node:
    """Return the node that selects the best detections of all classes."""
    ports = suppression.find_dependent_ports(descendants.members, stacked)
    nodes = [port.node for port in ports if port.node.op == "top_k"]
    require(nodes, "the classes are not merged by score", at=stacked[0].node)
    return nodes[0]


def _read_class_gap(anchor: Node, members: set[Node]) -> float:
    """Return what is added to the largest coordinate, to get the distance by which the classes are moved apart."""
    sums = [node for node in members if node.op == "add" and any(port.node.op == "max" for port in node.operands)]
    gaps = [gap for node in sums if any(map(is_literal, node.operands)) for gap in suppression.get_literals(node)]
    require(len(gaps) == 1, "the classes are not moved apart by the largest coordinate plus a constant", at=anchor)
    return gaps[0]
