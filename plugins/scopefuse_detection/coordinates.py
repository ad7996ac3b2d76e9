"""ClipBoxes and ScaleBoxes, which transform each coordinate independently, given a window or an image size."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Literal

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
    Trials,
    enclose,
    enumerate_cuts,
    find_first_verified,
    find_nodes_between,
    is_data_movement,
    is_literal,
    require,
)
from scopefuse.loops import Loop
from scopefuse_detection import search
from scopefuse_detection.map_loops import BatchMappedPass, define_batched_op

Order = Literal["yx", "xy"]
_SIZE_ARITHMETIC = frozenset({"cast", "div", "reciprocal", "sub", "add"})
_LARGE_COORDINATE = 1e30
_HEIGHT_AXES = (1, 2)
"""With the channels last, and first."""


def _flatten(tensors: Sequence[Array]) -> Array:
    return np.concatenate([np.ravel(tensor) for tensor in tensors]).astype(np.float64)


def _get_image_size(tensors: Sequence[Array], order: Order, height_axis: int) -> Array:
    """Return the height, at index `height_axis` of `tensors`, and the width that follows it, in the boxes' `order`."""
    height, width = _flatten(tensors)[height_axis : height_axis + 2]
    return np.array([height, width] if order == "yx" else [width, height])


def clip_boxes(
    boxes: Array,
    *limits: Array,
    window: Sequence[float] = (),
    order: Order = "yx",
    margin: int = 0,
    height_axis: int = 0,
) -> Array:
    """Clamp boxes to a window: the attribute, four numbers in `limits`, or from zero to a size less `margin`."""
    bounds = _flatten(limits) if limits else np.array(window)
    if len(bounds) < 4 or height_axis:
        bounds = np.array([0, 0, *(_get_image_size(limits, order, height_axis) - margin)])
    return boxes.clip(np.tile(bounds[:2], 2), np.tile(bounds[2:], 2))


def scale_boxes(
    boxes: Array,
    *size: Array,
    factors: Sequence[float] = (),
    to: Literal["absolute", "normalised"] = "absolute",
    order: Order = "yx",
    height_axis: int = 0,
) -> Array:
    """Multiply boxes by constant `factors`, or multiply or divide them by an image's size."""
    multipliers = np.tile(_get_image_size(size, order, height_axis) if size else factors, 2)
    scaled: Array = boxes * multipliers if to == "absolute" else boxes / multipliers
    return scaled


def _generate_inputs(region: Region, attrs: Attributes) -> Iterator[list[Array]]:
    """Yield boxes that cross the window's edges, lie outside it, and have very different magnitudes."""
    boxes, *limits = (port for port in region.inputs if port)
    window = attrs.get("window", (0, 1))
    for trial_index, (spread, center) in enumerate([(1.5, 0.5), (0.5, 0.5), (0, -1e6), (0, 1e6), (1e-5, 0), (1e5, 0)]):
        rng = np.random.default_rng(trial_index)
        numbers = iter(np.array([7, 11, 23, 37]) * (1 + trial_index % 2 * 40) + rng.random(4))
        limit_values = [fill_tensor(port, numbers) for port in limits]
        low, high = (0, _flatten(limit_values).max()) if limit_values else (min(window), max(window))
        fractions = center + spread * rng.uniform(-1, 1, search.choose_box_shapes([boxes], trial_index)[0])
        yield [low + (high - low) * fractions, *limit_values]


def fill_tensor(port: Port, numbers: Iterator[float]) -> Array:
    array = np.fromiter(numbers, float, count_elements([port])).reshape(_list_sizes(port))
    return array if search.is_float(port) else array.astype(np.int64)


def enumerate_size_inputs(numbers: list[Port], members: set[Node]) -> list[list[Port]]:
    """Return the cuts behind the small tensors `numbers`, largest first. A producer with other uses stays outside."""

    def admits(node: Node, nodes: Collection[Node]) -> bool:
        is_exclusive = all(consumer in members or consumer in nodes for consumer in node.consumers)
        is_arithmetic = node.op in _SIZE_ARITHMETIC or is_data_movement(node)
        return is_exclusive and is_arithmetic and all(map(search.is_small_tensor, node.operands))

    cuts = enumerate_cuts(numbers, admits, lambda port: not is_literal(port))
    largest_first = [numbers, *(cut.inputs for cut in cuts)][::-1]
    # The shape of a batch comes last: an op that takes just the height and the width is simpler.
    return sorted(largest_first, key=_is_batch_shape)


def _is_batch_shape(ports: Sequence[Port]) -> bool:
    """Return whether `ports` is one tensor with the four sizes of a batch of images."""
    return len(ports) == 1 and ports[0].facts.shape == (4,) and ports[0].facts.value is not None


def count_elements(ports: Sequence[Port | None]) -> int:
    return sum(math.prod(_list_sizes(port)) for port in ports if port)


def _list_sizes(port: Port) -> list[int]:
    return list(map(port.get_static_size, range(port.rank)))


def _evaluate_uniform_box(region: Region, coordinate: float) -> list[float]:
    """Return the region's result for a box whose coordinates all equal `coordinate`."""
    (shape,) = search.choose_box_shapes([port for port in region.inputs if port], 0)
    (boxes,) = Interpreter(region).run([np.full(shape, coordinate)])
    require(boxes.shape == shape, "the result does not have the shape of the boxes", at=region.outputs[0].node)
    return [search.round_to_dtype(value, region.outputs[0]) for value in boxes.reshape(-1, 4)[0]]


class _CoordinatePass(BatchMappedPass):
    trials: Trials
    arithmetic: frozenset[str]
    element_counts: tuple[int, ...]
    """The valid total element counts of the inputs other than the boxes."""

    def solve_attributes(self, region: Region) -> Attributes:
        """Return the attributes of a region whose only input is the boxes."""
        raise NotImplementedError

    def enumerate_forms(self, count: int) -> Iterator[Attributes]:
        """Yield the possible attributes of a region whose other inputs have `count` elements."""
        raise NotImplementedError

    def can_match_body(self, loop: Loop) -> bool:
        one_to_one = [search.is_boxes(stack.item) for stack in loop.stacks] == [True]
        is_arithmetic = (node.op in self.arithmetic for node in loop.inside if any(map(search.is_float, node.outputs)))
        return one_to_one and any(search.is_boxes(scan.item) for scan in loop.scans) and any(is_arithmetic)

    def find_unmapped(self, graph: ScopeGraph, fused_names: set[str]) -> Iterator[FusionScopesResult]:
        for node in reversed(graph.find("concat", "stack", "transpose", "reshape", *self.arithmetic)):
            if search.is_boxes(node.output) and node.name not in fused_names and not node.output.facts.weight:
                candidates = [
                    (boxes[0], limits, node.output, graph)
                    for boxes, numbers in search.enumerate_box_regions(node.output, self.arithmetic)
                    if len(boxes) == 1 and count_elements(numbers) <= 8
                    for limits in enumerate_size_inputs(numbers, set(find_nodes_between(boxes, [node.output])))
                ]
                if candidates:
                    with graph.attempt(node):
                        yield find_first_verified(self._fuse, candidates)

    def _fuse(self, boxes: Port, limits: list[Port], output: Port, graph: ScopeGraph) -> FusionScopesResult:
        region = enclose([boxes, *limits], [output], graph.frames)
        # Any tensor with four channels can be clamped or scaled. Only boxes have their axes treated separately.
        computing = [node for node in region.members if node.outputs and not node.output.facts.known]
        has_concat = any(node.op in ("concat", "stack") for node in computing)
        constants = [p for node in computing for p in node.operands if p is not boxes and p.node not in computing]
        if not has_concat and not limits and all(port.facts.fill is not None for port in constants):
            raise Refusal("all four coordinates are transformed identically", at=output.node, near=False)
        if len(computing) < 2:
            raise Refusal("the region is a single op", at=output.node, near=False)
        return self.create_result(region)

    def match_region(self, region: Region) -> tuple[Region, Attributes]:
        inputs = [port for port in region.inputs if port]
        boxes, limits = list(filter(search.is_boxes, inputs)), list(filter(search.is_small_tensor, inputs))
        has_valid_limits = count_elements(limits) in self.element_counts or _is_batch_shape(limits)
        if not (len(boxes) == 1 == len(inputs) - len(limits) and has_valid_limits):
            raise Refusal(f"the inputs are not those of {self.trials.name}", at=region.outputs[0].node, near=False)
        forms = self._list_forms(limits) if limits else [self.solve_attributes(region)]
        regions = (Region(region.members, [*boxes, *order], region.outputs) for order in itertools.permutations(limits))
        return find_first_verified(self._verify, itertools.product(regions, forms))

    def _list_forms(self, limits: Sequence[Port]) -> list[Attributes]:
        if _is_batch_shape(limits):
            return [form | {"height_axis": axis} for axis in _HEIGHT_AXES for form in self.enumerate_forms(2)]
        forms = list(self.enumerate_forms(count_elements(limits)))
        if len(limits) == 1:
            return forms
        # Separate scalars are passed in the order of the boxes' axes.
        return [{k: v for k, v in form.items() if k != "order"} for form in forms if form.get("order") != "xy"]

    def _verify(self, region: Region, attrs: Attributes) -> tuple[Region, Attributes]:
        self.trials(region, attrs)
        return region, attrs


class ClipBoxes(_CoordinatePass):
    """Clamp boxes to a window or to an image."""

    trials = Trials("ClipBoxes", clip_boxes, _generate_inputs)
    arithmetic = frozenset({"minimum", "maximum", "clip", "relu"})
    element_counts = (0, 2, 3, 4)
    ops = [define_batched_op(trials.op)]

    def solve_attributes(self, region: Region) -> Attributes:
        low, high = (_evaluate_uniform_box(region, sign * _LARGE_COORDINATE) for sign in (-1, 1))
        window = [*low[:2], *high[2:]]
        if max(map(abs, window)) > _LARGE_COORDINATE / 2:
            raise Refusal("the boxes are not bounded on every side", at=region.outputs[0].node, near=False)
        return {"window": window}

    def enumerate_forms(self, count: int) -> Iterator[Attributes]:
        return iter([{}]) if count == 4 else search.enumerate_attributes(order=["yx", "xy"], margin=[0, 1])


class ScaleBoxes(_CoordinatePass):
    """Convert boxes between normalised and absolute coordinates."""

    trials = Trials("ScaleBoxes", scale_boxes, _generate_inputs)
    arithmetic = frozenset({"mul", "div"})
    element_counts = (0, 2, 3)
    ops = [define_batched_op(trials.op)]

    def solve_attributes(self, region: Region) -> Attributes:
        if (factors := _evaluate_uniform_box(region, 1.0)[:2]) == [1, 1]:
            raise Refusal("the boxes are not scaled", at=region.outputs[0].node, near=False)
        return {"factors": factors}

    def enumerate_forms(self, count: int) -> Iterator[Attributes]:
        return search.enumerate_attributes(to=["absolute", "normalised"], order=["yx", "xy"])
