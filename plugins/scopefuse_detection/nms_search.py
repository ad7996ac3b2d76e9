"""Finding a MulticlassNMS: as a map over the batch, or for one image, such as in an unrolled static batch."""

from collections.abc import Iterator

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
    enclose,
    find_first_verified,
    is_data_movement,
    is_literal,
    is_within_tolerance,
    require,
)
from scopefuse.loops import Loop
from scopefuse_detection import nms, search, suppression
from scopefuse_detection.map_loops import BatchMappedPass, define_batched_op
from scopefuse_detection.native import KERNELS, SUPPRESS
from scopefuse_detection.nms_inputs import NmsInputGenerator
from scopefuse_detection.suppression import MAX_NODES

_OUTPUT_NAMES = ("boxes", "scores", "classes")


class MulticlassNms(BatchMappedPass):
    """Non-maximum suppression for each class and image, merged into the best detections."""

    # Its clipping would otherwise be searched once for every class.
    stage = -1
    ops = [define_batched_op(nms.TRIALS.op)]

    def can_match_body(self, loop: Loop) -> bool:
        return bool(suppression.find_suppressions(loop.inside))

    def match_region(self, region: Region) -> tuple[Region, Attributes]:
        return nms.match_region(region)

    def find_unmapped(self, graph: ScopeGraph, fused_names: set[str]) -> Iterator[FusionScopesResult]:
        anchors = [node for node in graph.find(SUPPRESS.name) if node.name not in fused_names]
        anchors_by_scores: dict[Port, list[Node]] = {}
        for anchor in anchors:
            for port in search.trace_sources(anchor.operands[1]):
                anchors_by_scores.setdefault(port, []).append(anchor)
        for scores, group in anchors_by_scores.items():
            shape = scores.facts.shape or ()
            # With one class there is nothing to merge, and the native op is sufficient.
            if shape[1:] == (len(group),) and len(group) > 1 and group[0].name not in fused_names:
                fused_names.update(node.name for node in group)
                with graph.attempt(group[0]):
                    yield self._fuse(_find_common_boxes(group), scores, graph)

    def _fuse(self, boxes: Port, scores: Port, graph: ScopeGraph) -> FusionScopesResult:
        descendants = dict.fromkeys(suppression.find_descendants([boxes, scores]))
        side_inputs = (p for n in descendants for p in n.operands if p.node not in descendants and not is_literal(p))
        window = next(
            (
                p
                for side_input in side_inputs
                for p in search.trace_sources(side_input)
                if p.facts.shape == (4,) and search.is_float(p)
            ),
            None,
        )
        inputs = [boxes, scores, window] if window else [boxes, scores]
        descendants = dict.fromkeys(suppression.find_descendants(inputs))
        outputs, counts = _find_outputs(
            Region(descendants, inputs, [port for node in descendants for port in node.outputs])
        )
        region = enclose(inputs, outputs, graph.frames, MAX_NODES)
        is_complete = len(outputs) == len(_OUTPUT_NAMES) or all(
            port.facts.shape == () for port in region.extra_live_outs
        )
        require(is_complete, "the labels or the boxes are not merged as MulticlassNMS merges them", at=outputs[0].node)
        live_counts = [port for port in counts if any(_is_external_copy(node, region) for node in port.consumers)]
        regions = [*(enclose(inputs, [*outputs, port], graph.frames, MAX_NODES) for port in live_counts[-1:]), region]
        return find_first_verified(self.create_result, zip(regions))


def _find_common_boxes(anchors: list[Node]) -> Port:
    """Return the tensor that the boxes of all classes come from."""
    first, *others = (search.trace_sources(anchor.operands[0]) for anchor in anchors)
    shared = set(first).intersection(*others)
    common = [port for port in first if port in shared and search.is_boxes(port) and port.shape[0] != 1]
    require(common, "the classes do not take their boxes from one tensor", at=anchors[0])
    return common[0]


def _is_external_copy(node: Node, region: Region) -> bool:
    return node not in region.members and (node.semantics is None or node.op == "cast" or is_data_movement(node))


def _find_outputs(region: Region) -> tuple[list[Port], list[Port]]:
    """Return the last tensors that equal the boxes, scores and classes, and all that equal the count."""
    anchors = suppression.find_suppressions(region.members)
    require(anchors, "the suppression reads more than boxes, scores and a window")
    anchor = anchors[0]
    limits = {**nms.read_limits(region, anchor), **next(nms.enumerate_windows(region)), "padded": False}
    inputs = NmsInputGenerator(region.inputs, limits).create_simple_inputs()
    values = Interpreter(region, KERNELS).trace(inputs, partial=True)
    ports = [port for port in region.outputs if port in values and port.node.op not in ("identity", "switch", "cast")]
    has_window = "window" in limits or len(inputs) > 2
    forms = [nms.compute_detections(*inputs, **limits, change_coordinate_frame=flag) for flag in {False, has_window}]

    pad_value = nms.read_padding(region).get("pad_value", 0)

    def has_value(port: Port, expected: Array) -> bool:
        value = values[port]
        count = len(expected)
        is_padded = value.ndim > 0 and bool((value[count:] == pad_value).all())
        return is_padded and is_within_tolerance(value[:count], expected, port)

    candidates = (
        [port for port in ports if any(has_value(port, form[name]) for form in forms)] for name in _OUTPUT_NAMES
    )
    outputs = [matches[-1] for matches in candidates if matches]
    if len(outputs) < 2:
        raise Refusal("the classes are not merged by score", at=anchor)
    return outputs, [port for port in ports if np.array_equal(values[port], forms[0]["count"])]
