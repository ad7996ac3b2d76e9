"""RpnProposals: take the best boxes, clip them, drop the small ones and suppress those that overlap."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from scopefuse import (
    Array,
    Attributes,
    FusionScopesResult,
    Interpreter,
    Node,
    Port,
    Refusal,
    Region,
    ScopeGraph,
    ScopePass,
    Trials,
    enclose,
    find_first_verified,
    find_nodes_between,
    is_literal,
    is_no_op,
    require,
    trace_producers,
)
from scopefuse_detection import coordinates, kernels, nms_inputs, search, suppression
from scopefuse_detection.native import KERNELS, SUPPRESS

_CLIP_ATTRIBUTES = ("window", "order", "margin")
_CLIP_OPS = ("minimum", "maximum", "clip")
_ALL_OF_SPACE = np.array([-1e30, -1e30, 1e30, 1e30])


def compute_proposals(
    boxes: Array,
    scores: Array,
    *limits: Array,
    score_threshold: float | None,
    pre_nms_top_k: int,
    min_size: float | None,
    iou_threshold: float,
    post_nms_top_k: int,
    **clipping: Any,
) -> dict[str, Array]:
    """Return every output that the op can have, by name, for [N, 4] boxes and [N] scores."""
    rows = np.argsort(-scores, kind="stable")[:pre_nms_top_k]
    boxes, scores = coordinates.clip_boxes(boxes[rows], *limits, **clipping), scores[rows]
    if min_size is not None:
        is_large = (boxes[:, 2:] - boxes[:, :2] > min_size).all(1)
        boxes, scores = boxes[is_large], scores[is_large]
    min_score = -np.inf if score_threshold is None else score_threshold
    kept = kernels.suppress_boxes(boxes, scores, post_nms_top_k, iou_threshold, min_score)
    return {"boxes": boxes[kept], "scores": scores[kept]}


def rpn_proposals(*inputs: Array, outputs: Sequence[str], **attrs: Any) -> list[Array]:
    proposals = compute_proposals(*inputs, **attrs)
    return [proposals[name] for name in outputs]


@dataclass
class _InputGenerator:
    """Boxes and scores on which each attribute changes the result."""

    ports: Sequence[Port | None]
    attrs: Attributes

    def __post_init__(self) -> None:
        boxes, scores, *limits = filter(None, self.ports)
        static_counts = {port.shape[0] for port in (boxes, scores) if isinstance(port.shape[0], int)}
        require(len(static_counts) <= 1, "the boxes and scores do not have one row for each box", at=scores.node)
        count = next(iter(static_counts), max(self.attrs["pre_nms_top_k"] + 3, 32))
        self.row_count = Trials.check_input_size((count, 4), boxes)[0]
        self._rng = np.random.default_rng(0)
        sizes = iter(np.array([7.1, 11.2, 23.3, 37.4]) * 200 * (1 + abs(self.attrs["min_size"] or 0)))
        self._limits = [coordinates.fill_tensor(port, sizes) for port in limits]
        clipping = {name: self.attrs[name] for name in _CLIP_ATTRIBUTES if name in self.attrs}
        self._window = coordinates.clip_boxes(_ALL_OF_SPACE, *self._limits, **clipping)

    def __iter__(self) -> Iterator[list[Array]]:
        top_k, limit = self.attrs["pre_nms_top_k"], self.attrs["post_nms_top_k"]
        yield self.create_edge_cases()
        yield self._create_inputs(self._scale(nms_inputs.create_nested_boxes(self.attrs["iou_threshold"])))
        yield self._create_inputs(self._scale(search.generate_boxes(self._rng, (24, 4))))
        yield self._create_inputs(self._create_narrow_boxes())
        yield self._create_inputs(self._scale(nms_inputs.create_grid(min(limit + 3, self.row_count))))
        # All boxes are copies of the best, except the last one within the limit and the first one beyond it.
        grid = self._scale(nms_inputs.create_grid(3))
        yield self._create_inputs(grid[[0] * (min(top_k, self.row_count) - 1) + [1, 2]])
        if self.attrs["score_threshold"] is not None:
            yield self._create_inputs(grid, passing_count=2)
            yield self._create_inputs(grid, passing_count=0)

    def create_edge_cases(self) -> list[Array]:
        """Return boxes on which each way of clipping gives a different result."""
        inverted = (0.7, 0.6, 0.55, 0.4)
        return self._create_inputs(self._scale(np.array([(0.3, 0.3, 0.4, 0.45), *nms_inputs.EDGE_CASES, inverted])))

    def _create_narrow_boxes(self) -> Array:
        """Return boxes with one side of exactly the minimum size, and with one of slightly more."""
        boxes = self._scale(np.array([(0, 0.1, 0, 0.4), (0, 0.6, 0, 0.9), (0.1, 0, 0.4, 0), (0.6, 0, 0.9, 0)]))
        size = self.attrs["min_size"] or 0.0
        boxes[:2, 2] += (sides := np.array([size, size + 1e-9 * (1 + abs(size))]))
        boxes[2:, 3] += sides
        return boxes

    def _scale(self, boxes: Array) -> Array:
        low, high = self._window[:2], self._window[2:]
        return np.asarray(boxes * np.tile(high - low, 2) + np.tile(low, 2))

    def _create_inputs(self, boxes: Array, passing_count: int | None = None) -> list[Array]:
        """Scores descend along `boxes`, and then along copies of the first box. The rows are shuffled."""
        all_boxes = np.tile(boxes[0], (self.row_count, 1))
        all_boxes[: len(boxes)] = boxes[: self.row_count]
        scores = np.linspace(8, -8, self.row_count)
        if (threshold := self.attrs["score_threshold"]) is not None:
            scores += threshold + 9
        if passing_count is not None:
            scores = threshold + 1e-9 * (1 + abs(threshold)) * np.maximum(passing_count - np.arange(self.row_count), 0)
        rows = self._rng.permutation(self.row_count)
        return [all_boxes[rows], scores[rows], *self._limits]


def _generate_inputs(region: Region, attrs: Attributes) -> _InputGenerator:
    generator = _InputGenerator(region.inputs, attrs)
    thresholds = [attrs["score_threshold"], attrs["min_size"], *attrs.get("window", ())]
    limits = [attrs["pre_nms_top_k"], attrs["post_nms_top_k"], generator.row_count]
    suppression.check_thresholds(region.members, "RpnProposals", thresholds, limits, generator.row_count)
    return generator


TRIALS = Trials("RpnProposals", rpn_proposals, _generate_inputs, KERNELS, every_piece=False)


class RpnProposals(ScopePass):
    """The proposals of a region proposal network: top-k, clipping, a size filter and suppression."""

    # The clipping is a part of it, not a layer of its own.
    stage = -1
    overridable = True
    ops = [TRIALS.op]

    def run(self, graph: ScopeGraph) -> Iterator[FusionScopesResult]:
        for anchor in graph.find(SUPPRESS.name):
            if candidates := list(_enumerate_inputs(anchor)):
                with graph.attempt(anchor):
                    yield find_first_verified(_fuse, ((anchor, *candidate, graph) for candidate in candidates))


def _enumerate_inputs(anchor: Node) -> Iterator[tuple[Node, list[Port], Attributes]]:
    """Yield the top-k node with each candidate for the op's inputs and clipping, the largest region first."""
    score_chain = search.trace_sources(anchor.operands[1])
    top_k = next((port.node for port in score_chain if port.node.op == "top_k"), None)
    if top_k is None:
        return
    box_chain = search.trace_sources(anchor.operands[0])
    # A score filter before the top-k selects rows of both tensors once more.
    sources = zip(*(_list_selected_tensors(chain, top_k) for chain in (box_chain, score_chain)), strict=False)
    for boxes, scores in reversed(list(sources)[:2]):
        members = set(find_nodes_between([boxes, scores], anchor.operands[:1]))
        clips = [node for node in members if node.op in _CLIP_OPS and search.is_float(node.output)]
        if not (clips and search.is_boxes(boxes) and boxes.rank == 2 and len(scores.facts.shape or ()) == 1):
            continue
        clips.sort(key=lambda node: node.topological_index)
        bounds = (port for node in clips for port in node.operands if port.node not in members and port is not boxes)
        numbers = [port for port in dict.fromkeys(bounds) if search.is_small_tensor(port) and not is_literal(port)]
        for limits in coordinates.enumerate_size_inputs(numbers, members):
            count = coordinates.count_elements(limits)
            if count in coordinates.ClipBoxes.element_counts:
                forms = coordinates.ClipBoxes().enumerate_forms(count) if count else [{}]
                yield from ((top_k, [boxes, scores, *limits], form) for form in forms)


def _list_selected_tensors(chain: list[Port], top_k: Node) -> list[Port]:
    """Return the tensors of `chain` whose rows `top_k` selects, and those that an earlier gather selects from."""
    indices = top_k.outputs[1]
    selected: list[Port] = []
    for node in (port.node for port in chain):
        is_gather = node.op in ("gather", "gather_nd") and not is_literal(node.operands[1])
        if node is top_k or (is_gather and (selected or indices in _trace_copies(node.operands[1]))):
            selected.append(trace_producers(node.operands[0], lambda n: n.op == "reshape" and is_no_op(n))[-1])
    return selected


def _trace_copies(port: Port) -> list[Port]:
    return trace_producers(port, lambda node: node.op in ("identity", "cast", "reshape"))


def _fuse(anchor: Node, top_k: Node, inputs: list[Port], clipping: Attributes, graph: ScopeGraph) -> FusionScopesResult:
    head = enclose(inputs, anchor.outputs[:1], graph.frames)
    constants = suppression.read_suppression(anchor, head.members)
    _, size_filters = suppression.find_filters(anchor, head.members)
    attrs: Attributes = {
        "score_threshold": constants.score_threshold,
        "pre_nms_top_k": suppression.read_limit(top_k, 1),
        "min_size": max((size for node in size_filters for size in suppression.get_thresholds(node)), default=None),
        "iou_threshold": constants.iou_threshold,
        "post_nms_top_k": constants.limit,
    }
    attrs |= clipping if inputs[2:] else {"window": _solve_window(head, anchor, attrs)}
    arrays = _InputGenerator(inputs, attrs).create_edge_cases()
    descendants = Region({*head.members, *suppression.find_descendants(inputs[:2])}, inputs, head.outputs)
    outputs = suppression.find_outputs(descendants, arrays, compute_proposals(*arrays, **attrs), anchor)
    require("boxes" in outputs, "differs from RpnProposals for all attribute values", at=anchor)
    region = enclose(inputs, list(outputs.values()), graph.frames)
    outputs = suppression.select_live_outputs(region, outputs, anchor, TRIALS.name)
    region = Region(region.members, inputs, list(outputs.values()))
    return FusionScopesResult.of(region, TRIALS.name, {**attrs, "outputs": list(outputs)})


def _solve_window(head: Region, anchor: Node, attrs: Attributes) -> list[float]:
    """Return what the constant clipping in `head` leaves of a box that covers everything."""
    boxes, scores = _InputGenerator(head.inputs, {**attrs, "window": [0, 0, 1, 1]}).create_edge_cases()
    values = Interpreter(head, KERNELS).trace([np.broadcast_to(_ALL_OF_SPACE, boxes.shape), scores])
    # The first clipped tensor has the input's coordinate order. The suppression may read another.
    for port in reversed(search.trace_sources(anchor.operands[0])):
        if port in values and search.is_boxes(port) and values[port].size and np.abs(values[port]).max() < 1e29:
            return [search.round_to_dtype(value, port) for value in values[port].reshape(-1, 4)[0]]
    raise Refusal("the boxes are not bounded on every side", at=anchor, near=False)
