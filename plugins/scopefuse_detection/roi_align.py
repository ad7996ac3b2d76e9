"""ROIAlign in TensorFlow graphs: crop and resize each region, then average blocks of the crop."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Literal

import numpy as np

from scopefuse import (
    Array,
    Attributes,
    FusionScopesResult,
    Node,
    OpCategory,
    Port,
    Region,
    ScopeGraph,
    ScopePass,
    Trials,
    downstream,
    enclose,
    find_ancestors,
    find_first_verified,
    is_data_movement,
    require,
)
from scopefuse_detection import kernels, search

_MAX_SOURCES = 5


def roi_align(
    features: Array,
    rois: Array,
    owners: Array | None = None,
    *,
    pooled_size: Sequence[int],
    sampling_ratio: Sequence[int],
    spatial_scale: float = 1.0,
    alignment: Literal["half_pixel", "asymmetric", "normalised"] = "half_pixel",
    order: Literal["yx", "xy"] = "xy",
    border: Literal["zero", "edge"] = "zero",
    channels_last: bool = False,
) -> Array:
    """Average bilinear samples in each cell of a grid over each region. `owners` has each region's image index."""
    images = features if channels_last else features.transpose(0, 2, 3, 1)

    def compute_coordinates(box: Array, axis: int) -> Array:
        start, end, count = box[axis], box[axis + 2], pooled_size[axis] * sampling_ratio[axis]
        if alignment == "normalised":
            return kernels.space_coordinates(start, end, count, images.shape[axis + 1])
        centers: Array = start + (np.arange(count) + 0.5) * (end - start) / count
        return centers - 0.5 if alignment == "half_pixel" else centers

    boxes = (rois if order == "yx" else rois[:, [1, 0, 3, 2]]) * spatial_scale
    crops = [
        kernels.sample_grid(
            images[owner], compute_coordinates(box, 0), compute_coordinates(box, 1), reach=int(border == "edge")
        )
        for box, owner in zip(boxes, [0] * len(boxes) if owners is None else owners, strict=True)
    ]
    pooled = kernels.average_blocks(np.array(crops), (1, *sampling_ratio, 1))
    return pooled if channels_last else pooled.transpose(0, 3, 1, 2)


def _generate_inputs(region: Region, attrs: Attributes) -> Iterator[list[Array]]:
    """Yield regions inside the image and across each border, first at several scales and then at the image's."""
    features, rois, *owners = (port for port in region.inputs if port)
    channels = -1 if attrs["channels_last"] else 1
    for trial_index, dynamic in enumerate([(2, 5, 7, 3), (3, 4, 9, 6), (2, 8, 5, 7)]):
        rng = np.random.default_rng(trial_index)
        shape = [size if isinstance(size, int) else other for size, other in zip(features.shape, dynamic, strict=True)]
        if shape.count(shape[channels]) == 1:
            shape[channels] = min(shape[channels], 3)
        side = 1 if attrs["alignment"] == "normalised" else max(shape[1:3] if channels == -1 else shape[2:])
        boxes = search.generate_boxes(rng, search.choose_box_shapes([rois], trial_index)[0])
        if trial_index:
            boxes[0] = (-0.3, -0.2, 1.3, 1.2) if trial_index == 1 else (-0.01, -0.02, 1.02, 1.01)
            boxes *= side / attrs["spatial_scale"]
        else:
            boxes *= rng.choice([1, 1, 10, 100], (len(boxes), 1))
        yield [
            rng.normal(size=Trials.check_input_size(shape, features)),
            boxes,
            *(rng.integers(shape[0], size=len(boxes)) for _ in owners),
        ]


_TRIALS = Trials("ROIAlign", roi_align, _generate_inputs)


def _find_sources(port: Port, admits: Callable[[Node], bool], is_source: Callable[[Port], bool]) -> list[Port]:
    """Return the nearest ancestors of `port` that satisfy `is_source`, earliest first."""
    ancestors = find_ancestors([port], admits)
    return sorted(filter(is_source, ancestors), key=lambda source: -source.node.topological_index)[:_MAX_SOURCES][::-1]


def _is_transpose_or_identity(node: Node) -> bool:
    return node.kind is OpCategory.TRANSPOSE or node.op == "identity"


class RoiAlign(ScopePass):
    """Pool a fixed grid of bilinear samples from each region of a feature map."""

    # The arithmetic on its regions would otherwise be taken for a ScaleBoxes.
    stage = -1
    ops = [_TRIALS.op]

    def run(self, graph: ScopeGraph) -> Iterator[FusionScopesResult]:
        for crop in graph.find("crop_and_resize"):
            descendants = downstream(
                crop.outputs, lambda node, _: node.op == "pool" or _is_transpose_or_identity(node), 4
            )
            if pool := next((node for node in descendants if node.type == "AvgPool"), None):
                outputs = [node.output for node in descendants[descendants.index(pool) :] if node.op != "identity"]
                with graph.attempt(crop):
                    yield self._search(crop, pool, outputs, graph)

    def _search(self, crop: Node, pool: Node, outputs: list[Port], graph: ScopeGraph) -> FusionScopesResult:
        images, boxes, owners = crop.operands
        size, ratio = crop.constant(3), pool.arguments["kernel"]
        grid = {"pooled_size": [n // r for n, r in zip(size, ratio, strict=True)], "sampling_ratio": ratio}
        feature_maps = _find_sources(
            images, lambda node: _is_transpose_or_identity(node) or node.op == "pad", search.is_float
        )
        rois = _find_sources(
            boxes, lambda node: node.kind is OpCategory.ELEMENTWISE or is_data_movement(node), search.is_boxes
        )
        require(feature_maps and rois, f"the shape of {boxes} is unknown", at=crop, hint="give it with --input-shape")
        candidates = product(feature_maps, rois, outputs, ([], [owners]), (False, True))
        return find_first_verified(partial(self._fuse, grid, graph), candidates)

    def _fuse(
        self,
        grid: Attributes,
        graph: ScopeGraph,
        features: Port,
        rois: Port,
        output: Port,
        owners: list[Port],
        channels_last: bool,
    ) -> FusionScopesResult:
        region = enclose([features, rois, *owners], [output], graph.frames)
        numbers = [float(port.facts.fill) for port in region.live_ins if search.is_float(port) and port.facts.fill]
        scales = dict.fromkeys([1.0, *numbers, *(search.round_to_dtype(1 / number, output) for number in numbers)])
        forms = search.enumerate_attributes(
            spatial_scale=[scale for scale in scales if scale > 0],
            alignment=["half_pixel", "asymmetric", "normalised"],
            order=["xy", "yx"],
            border=["edge" if any(node.op == "pad" for node in region.members) else "zero"],
        )
        attrs = search.select_attributes(
            _TRIALS, region, ({**grid, **f, "channels_last": channels_last} for f in forms)
        )
        _TRIALS(region, attrs)
        return FusionScopesResult.of(region, _TRIALS.name, attrs)
