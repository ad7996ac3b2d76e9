"""MulticlassNMS: suppress overlapping boxes class by class, then keep the best of all classes.

This module defines the op and matches a region with it. `nms_search` finds the regions.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Literal

import numpy as np

from scopefuse import (
    Array,
    Attributes,
    Interpreter,
    Node,
    Port,
    Refusal,
    Region,
    Trials,
    find_ancestors,
    is_literal,
    is_within_tolerance,
    require,
)
from scopefuse_detection import kernels, search, suppression
from scopefuse_detection.coordinates import clip_boxes
from scopefuse_detection.native import KERNELS
from scopefuse_detection.nms_inputs import NmsInputGenerator
from scopefuse_detection.suppression import find_suppressions, get_thresholds


def compute_detections(
    boxes: Array | None,
    scores: Array | None,
    clip_window: Array | None = None,
    valid: Array | None = None,
    *fields: Array | None,
    score_threshold: float | None,
    iou_threshold: float,
    max_size_per_class: int,
    max_total_size: int | None,
    padded: bool = True,
    clip: Literal["before", "after"] | None = None,
    window: Sequence[float] = (),
    change_coordinate_frame: bool = False,
    inclusive_threshold: bool = False,
    best_class_only: bool = False,
    pad_value: float = 0.0,
) -> dict[str, Array]:
    """Return every output that the op can have, by name, for [N, 1 or C, 4] boxes and [N, C] or [N] scores."""
    boxes, scores = np.asarray(boxes), np.asarray(scores)
    frame = np.array(window) if clip_window is None else clip_window
    scores = scores.reshape(len(scores), -1)[:valid]
    boxes = boxes.reshape(len(boxes), -1, 4)[:valid]
    clipped = clip_boxes(boxes, frame) if clip else boxes
    shape = (len(scores), scores.shape[1], 4)
    boxes, clipped = np.broadcast_to(boxes, shape), np.broadcast_to(clipped, shape)
    passes = np.greater_equal if inclusive_threshold else np.greater
    is_candidate = passes(scores, -np.inf if score_threshold is None else score_threshold)
    if clip == "before":
        is_candidate &= kernels.compute_area(clipped) > 0
    all_rows = np.arange(len(scores))
    selected: list[tuple[int, int]] = []
    for group in [scores.argmax(1)] if best_class_only else np.indices(scores.shape)[1].T:
        (rows,) = np.nonzero(is_candidate[all_rows, group])
        candidates = (clipped if clip == "before" else boxes)[rows, group[rows]]
        kept = rows[kernels.suppress_boxes(candidates, scores[rows, group[rows]], max_size_per_class, iou_threshold)]
        selected += zip(kept, group[kept], strict=True)
    if clip == "after":
        selected = [index for index in selected if kernels.compute_area(clipped[index]) > 0 and scores[index] >= 0]
    rows, labels = np.array(sorted(selected, key=lambda index: -scores[index])[:max_total_size], int).reshape(-1, 2).T
    selected_boxes = clipped[rows, labels]
    if change_coordinate_frame:
        selected_boxes = (selected_boxes - np.tile(frame[:2], 2)) / np.tile(frame[2:] - frame[:2], 2)
    named = {"boxes": selected_boxes, "scores": scores[rows, labels], "classes": labels}
    for index, field in enumerate(map(np.asarray, fields)):
        named[f"field_{index}"] = field[rows]
        if field.ndim > 1 and field.shape[1] in (1, scores.shape[1]):
            named[f"class_field_{index}"] = field[rows, labels % field.shape[1]]
    padding = (0, max_total_size - len(rows) if padded and max_total_size else 0)
    named = {n: np.pad(x, [padding, *[(0, 0)] * (x.ndim - 1)], constant_values=pad_value) for n, x in named.items()}
    return {**named, "count": np.array(len(rows))}


def multiclass_nms(*inputs: Array | None, outputs: Sequence[str], **attrs: Any) -> list[Array]:
    detections = compute_detections(*inputs, **attrs)
    return [detections[name] for name in outputs]


def _generate_inputs(region: Region, attrs: Attributes) -> NmsInputGenerator:
    _check_equal_class_blocks(region)
    generator = NmsInputGenerator(region.inputs, attrs)
    thresholds = [attrs["score_threshold"], *attrs.get("window", ())]
    limits = [attrs["max_size_per_class"], attrs["max_total_size"], *(p.shape[0] for p in region.inputs[:2] if p)]
    suppression.check_thresholds(region.members, "MulticlassNMS", thresholds, limits, generator.row_count)
    return generator


TRIALS = Trials("MulticlassNMS", multiclass_nms, _generate_inputs, KERNELS, every_piece=False)


def _check_equal_class_blocks(region: Region) -> None:
    """The test inputs exercise the thresholds on two classes, so all per-class blocks must be structurally equal.

    Blocks are compared as expression trees, since some classes may share a subexpression that others duplicate.
    """
    anchors = find_suppressions(region.members)
    blocks: dict[Node, set[int]] = {anchor: set() for anchor in anchors}
    tree_ids: dict[Hashable, int] = {}
    trees: dict[Node, int] = {}
    upstream_anchors: dict[Node, set[Node]] = {}
    for node in region.members:
        if all(port.facts.known for port in node.outputs):
            continue
        producers = [port.node for port in node.inputs if port]
        tree = (node.op, *get_thresholds(node)), tuple(map(trees.get, producers))
        trees[node] = tree_ids.setdefault(tree, len(tree_ids))
        inherited = (upstream_anchors.get(producer, ()) for producer in producers)
        upstream_anchors[node] = {node} if node in blocks else set().union(*inherited)
        if len(upstream_anchors[node]) == 1:
            blocks[next(iter(upstream_anchors[node]))].add(trees[node])
    for anchor, block in blocks.items():
        require(block == blocks[anchors[0]], "the classes are not all processed identically", at=anchor)


def _order_inputs(region: Region, anchor: Node) -> list[Port | None]:
    """Return the inputs in the op's order, identified by their shapes and by which the suppression reads."""
    remaining = [port for port in region.inputs if port]
    box_sources, score_sources = (
        set(find_ancestors([anchor.operands[0]], region.members.__contains__)),
        search.trace_sources(anchor.operands[1]),
    )

    def pop_first(predicate: Callable[[Port], bool]) -> Port | None:
        if port := next(filter(predicate, remaining), None):
            remaining.remove(port)
        return port

    def is_scores(port: Port) -> bool:
        return port in score_sources and (port.rank == 1 or (port.rank == 2 and isinstance(port.shape[1], int)))

    scores = pop_first(is_scores)
    inputs = [
        pop_first(lambda port: port in box_sources and search.is_boxes(port) and port.rank <= 3),
        scores,
        pop_first(lambda port: port.shape == (4,) and search.is_float(port)),
        pop_first(lambda port: port.shape == () and not search.is_float(port)),
    ]
    require(inputs[0] and inputs[1], "the boxes and scores are not shaped [N, 1 or C, 4] and [N, C]", at=anchor)
    for port in remaining:
        require(port.rank, f"{port} is a threshold or a limit that is only known at run time", at=anchor)
    inputs += remaining
    while inputs[-1] is None:
        inputs.pop()
    return inputs


def read_limits(region: Region, anchor: Node) -> Attributes:
    constants = suppression.read_suppression(anchor, region.members)
    # The total limit is the last one applied after the classes are merged.
    merged_index = find_suppressions(region.members)[-1].topological_index
    minimums = [node for node in region.members if node.op == "minimum" and not search.is_float(node.output)]
    totals = [n for node in minimums if node.topological_index > merged_index for n in get_thresholds(node)]
    limits: Attributes = {
        "score_threshold": constants.score_threshold,
        "iou_threshold": constants.iou_threshold,
        "max_size_per_class": constants.limit,
        "max_total_size": int(totals[-1]) if totals else None,
    }
    if constants.is_inclusive:
        limits["inclusive_threshold"] = True
    if any(port.node.op == "max" and port.node in region.members for port in search.trace_sources(anchor.operands[1])):
        limits["best_class_only"] = True
    return limits


def read_padding(region: Region) -> Attributes:
    """Return the attribute for a constant other than zero that the region pads with."""
    fills = (port.facts.fill for node in region.members if node.op == "pad" for port in node.operands[1:])
    return next(({"pad_value": float(fill)} for fill in fills if fill), {})


def enumerate_windows(region: Region) -> Iterator[Attributes]:
    if len(region.inputs) > 2 and region.inputs[2]:
        return iter([{}])
    constants = (port.facts.value for port in region.live_ins if is_literal(port) and search.is_float(port))
    windows = dict.fromkeys(tuple(value.tolist()) for value in constants if value is not None and value.shape == (4,))
    return iter([{"window": list(window)} for window in windows] or [{}])


def match_region(region: Region) -> tuple[Region, Attributes]:
    anchors = find_suppressions(region.members)
    require(anchors, "the suppression depends on more than one image", at=region.outputs[0].node)
    region = Region(region.members, _order_inputs(region, anchors[0]), region.outputs)
    limits, padding = read_limits(region, anchors[0]), read_padding(region)
    for window in enumerate_windows(region):
        inputs = NmsInputGenerator(region.inputs, {**limits, **window}).create_edge_cases()
        actual = Interpreter(region, KERNELS).run(inputs)
        has_window = bool(window) or (len(inputs) > 2 and inputs[2] is not None)
        length = max(len(np.atleast_1d(x)) for x in actual)
        fixed = any(port.facts.shape and isinstance(port.shape[0], int) for port in region.outputs)
        for form in search.enumerate_attributes(
            clip=["before", "after"] if has_window else [None],
            change_coordinate_frame=[False, True] if has_window else [False],
            padded=[True] if fixed else [False, True],
        ):
            attrs = {**limits, **window, **form, **({"max_total_size": length, **padding} if form["padded"] else {})}
            detections = compute_detections(*inputs, **attrs)
            names = [
                next((name for name, value in detections.items() if is_within_tolerance(x, value, port)), None)
                for x, port in zip(actual, region.outputs, strict=True)
            ]
            if all(names):
                named = sorted(
                    zip(names, region.outputs, strict=True), key=lambda pair: list(detections).index(pair[0] or "")
                )
                ordered = Region(region.members, region.inputs, [port for _, port in named])
                return ordered, {**attrs, "outputs": [name for name, _ in named]}
    raise Refusal("differs from MulticlassNMS for all attribute values", at=anchors[0])
