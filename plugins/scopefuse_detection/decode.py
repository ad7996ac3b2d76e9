"""DecodeBoxes: from a detector's regression codes and its anchors to box corners."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from scopefuse import (
    Array,
    Attributes,
    FusionScopesResult,
    Interpreter,
    Node,
    Op,
    Port,
    Refusal,
    Region,
    ScopeGraph,
    ScopePass,
    Trials,
    downstream,
    enclose,
    find_first_verified,
    find_nodes_between,
    is_data_movement,
    require,
)
from scopefuse_detection import search

_ARITHMETIC = frozenset({"add", "sub", "mul", "div", "neg", "exp", "minimum", "maximum", "clip"})
_SMALL_CODE = 0.01
# Below the first, a box's size is lost to rounding; the second is just short of overflow.
_MIN_LOG_SCALE, _MAX_LOG_SCALE = -16.0, 200.0


def decode_boxes(
    codes: Array,
    anchors: Array,
    *,
    scales: Sequence[float],
    anchor_form: Literal["corners", "centres", "folded"] = "corners",
    swap_codes: bool = False,
    size_clip: float | None = None,
    size_floor: float | None = None,
    size_offset: int = 0,
    corner_offset: int = 0,
) -> Array:
    """Shift each anchor's center by a fraction of its size, and multiply that size by an exponential."""
    first, second = anchors[..., :2], anchors[..., 2:]
    size = second if anchor_form == "centres" else second - first + size_offset
    center = first if anchor_form == "centres" else first + size / 2
    deltas = (codes[..., [1, 0, 3, 2]] if swap_codes else codes) / np.array(scales)
    growth = np.clip(deltas[..., 2:], -np.inf if size_floor is None else size_floor, size_clip)
    center, size = center + deltas[..., :2] * size, size * np.exp(growth)
    return np.concatenate([center - size / 2, center + size / 2 - corner_offset], -1)


def _sample_inputs(region: Region, trial_index: int) -> list[Array]:
    rng = np.random.default_rng(trial_index)
    codes, *anchors = search.choose_box_shapes([port for port in region.inputs if port], trial_index)
    extent = (20.0, 1.0, 1e4, 1e-3)[trial_index % 4]
    return [rng.uniform(-1, 1, codes), *(search.generate_boxes(rng, shape, extent) for shape in anchors)]


def _generate_inputs(region: Region, attrs: Attributes) -> Iterator[list[Array]]:
    scales = np.array(attrs["scales"])
    outside_limits = [(attrs.get(name) or 0) + side for name, side in (("size_clip", 1), ("size_floor", -1))]
    for trial_index, (spread, mean) in enumerate([(1, 0), (6, 0), (1e-3, 0), *((0.5, at) for at in outside_limits)]):
        codes, *anchors = _sample_inputs(region, trial_index)
        yield [(codes * spread + mean) * scales, *anchors]


def _add_folded_anchors(region: Region, inputs: Sequence[Array | None]) -> list[Array]:
    """Return the codes and the anchors. Anchors that are folded into constants are the decoding of zero codes."""
    codes, *anchors = map(np.asarray, inputs)
    return [codes, *(anchors or Interpreter(region).run([np.zeros_like(codes)]))]


def _verify(region: Region, attrs: Attributes) -> None:
    require((len(region.inputs) == 1) == (attrs["anchor_form"] == "folded"), "wrong input count for anchor_form")
    _TRIALS.compare(region, attrs, lambda inputs: decode_boxes(*_add_folded_anchors(region, inputs), **attrs))


_TRIALS = Trials("DecodeBoxes", decode_boxes, _generate_inputs)
DECODE_BOXES = Op(
    "DecodeBoxes", decode_boxes, check=_verify, is_self_contained=lambda attrs: attrs["anchor_form"] != "folded"
)


def _solve_attributes(region: Region, corner_offset: int) -> Attributes:
    """Solve for the scales and the size limits, from how uniform codes shift and scale the boxes."""
    (codes, *anchors), interpreter, output = _sample_inputs(region, 0), Interpreter(region), region.outputs[0]

    def decode(code: Array | float) -> tuple[Array, Array]:
        (boxes,) = interpreter.run([np.zeros_like(codes) + code, *anchors])
        require(boxes.shape[-1:] == (4,), "the result is not boxes", at=output.node)
        low, high = boxes.reshape(-1, 4)[:, :2], boxes.reshape(-1, 4)[:, 2:] + corner_offset
        return (low + high) / 2, high - low

    center, size = decode(0.0)
    largest = size.prod(-1).argmax()

    def measure_deltas(code: Array | float) -> Array:
        new_center, new_size = decode(code)
        return np.concatenate([((new_center - center) / size)[largest], np.log(new_size / size)[largest]])

    with np.errstate(all="ignore"):
        scales = _SMALL_CODE / measure_deltas(_SMALL_CODE)
        if not (np.isfinite(scales) & (scales > 0)).all():
            raise Refusal("the codes do not shift and scale the boxes as DecodeBoxes does", at=output.node)
        attrs: Attributes = {"scales": [search.round_to_dtype(scale, output) for scale in scales]}
        for name, extreme in (("size_clip", _MAX_LOG_SCALE), ("size_floor", _MIN_LOG_SCALE)):
            if (
                abs(bound := measure_deltas(np.array([0, 0, extreme, extreme]) * scales[2:].max())[2])
                < abs(extreme) - 1
            ):
                attrs[name] = search.round_to_dtype(bound, output)
    return attrs


def _enumerate_attributes(region: Region) -> Iterator[Attributes]:
    folded = len(region.inputs) == 1
    for corner_offset in (0, 1):
        solved = _solve_attributes(region, corner_offset)
        for form in search.enumerate_attributes(
            anchor_form=["folded"] if folded else ["corners", "centres"],
            size_offset=[corner_offset] if folded else [0, 1],
            swap_codes=[False, True],
        ):
            yield {**solved, **form, "corner_offset": corner_offset}


class DecodeBoxes(ScopePass):
    """Apply regression codes to anchors, giving box corners."""

    ops = [DECODE_BOXES]

    def run(self, graph: ScopeGraph) -> Iterator[FusionScopesResult]:
        visited: set[Node] = set()
        for growth in graph.find("exp"):
            if growth not in visited and not growth.output.facts.weight:
                nodes = downstream(growth.outputs, lambda node, _: node.op in _ARITHMETIC or is_data_movement(node), 60)
                outputs = [node.output for node in nodes if search.is_boxes(node.output) and is_data_movement(node)]
                candidates = [
                    (inputs, output, graph)
                    for output in outputs[:3]
                    for boxes, numbers in search.enumerate_box_regions(output, _ARITHMETIC)
                    for inputs in itertools.permutations(boxes)
                    if not numbers and growth in find_nodes_between(inputs[:1], [output])
                ]
                if candidates:
                    with graph.attempt(growth):
                        yield (result := find_first_verified(self._fuse, candidates))
                        visited.update(graph.graph[name] for name in result.nodes)

    def _fuse(self, inputs: Sequence[Port], output: Port, graph: ScopeGraph) -> FusionScopesResult:
        region = enclose(inputs, [output], graph.frames)
        trials = Trials(
            "DecodeBoxes", lambda *x, **attrs: decode_boxes(*_add_folded_anchors(region, x), **attrs), _generate_inputs
        )
        attrs = search.select_attributes(trials, region, _enumerate_attributes(region))
        _verify(region, attrs)
        return FusionScopesResult.of(region, DECODE_BOXES.name, attrs)
