"""The proposal stage of tensorpack's Faster R-CNN, and the variant with a score filter that GraphEngine fuses."""

from dataclasses import dataclass

import numpy as np
import pytest
from pytest import approx

from scopefuse_detection.proposals import rpn_proposals
from tests.plugins.detection.helpers import (
    assert_fused,
    assert_refused,
    create_tf_case,
    fuse,
    generate_boxes,
    generate_noise,
)
from tests.zoo import run
from tests.zoo.libraries import tf

SIZE = [60, 90]


@dataclass
class Proposals:
    top_k: int = 40
    limit: int = 12
    iou: float = 0.7
    min_size: float | None = 0.0
    score: float | None = None
    static_size: bool = False
    is_large: object = staticmethod(lambda sides, size: tf.reduce_all(sides > size, 1))
    select: object = staticmethod(lambda rows: rows)

    def __call__(self, boxes, scores, size):
        if self.score is not None:
            rows = tf.reshape(tf.where(scores > self.score), [-1])
            boxes, scores = tf.gather(boxes, rows), tf.gather(scores, rows)
        scores, rows = tf.nn.top_k(scores, tf.minimum(self.top_k, tf.size(scores)), sorted=False)
        upper = tf.tile(tf.reverse(SIZE if self.static_size else size, [0]), [2])
        boxes = tf.minimum(tf.maximum(tf.gather(boxes, rows), 0.0), tf.cast(upper, tf.float32))
        corners, scores = tf.reshape(self.select(boxes), [-1, 2, 2]), self.select(scores)
        if self.min_size is not None:
            start, end = tf.split(corners, 2, axis=1)
            mask = self.is_large(tf.squeeze(end - start, 1), self.min_size)
            corners, scores = tf.boolean_mask(corners, mask), tf.boolean_mask(scores, mask)
        swapped = tf.reshape(tf.reverse(corners, [2]), [-1, 4])
        kept = tf.image.non_max_suppression(swapped, scores, self.limit, self.iou)
        return [tf.stop_gradient(tf.gather(x, kept)) for x in (tf.reshape(corners, [-1, 4]), scores)]


def create_case(build, row_count=None):
    feed = [generate_boxes(100, extent=80), generate_noise(100), SIZE]
    return create_tf_case(build, feed, boxes=[row_count, 4], scores=[row_count], size=([2], tf.int32))


@pytest.mark.parametrize(
    ("proposals", "row_count"),
    [
        (Proposals(6000, 1000), None),
        (Proposals(min_size=8.0, score=0.0), None),
        (Proposals(min_size=None, iou=0.4), 100),
        (Proposals(min_size=2.5, static_size=True), None),
    ],
)
def test_the_formula_with_the_reported_attributes_is_what_tensorflow_computes(proposals, row_count):
    case = create_case(proposals, row_count)
    attrs = assert_fused(case, "RpnProposals")
    assert (attrs["pre_nms_top_k"], attrs["post_nms_top_k"]) == (proposals.top_k, proposals.limit)
    assert (attrs["min_size"], attrs["score_threshold"]) == (proposals.min_size, proposals.score)
    assert attrs["iou_threshold"] == approx(proposals.iou)
    (feed,) = case.feeds
    for actual, expected in zip(
        rpn_proposals(*feed.values(), **attrs), run(case.model, feed, case.outputs), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_the_custom_target_leaves_one_node_with_the_ports_in_order():
    model = fuse(create_case(Proposals(score=0.0)), target="custom").model
    (node,) = (node for node in model.node if node.op == "RpnProposals")
    assert list(node.input) == ["boxes", "scores", "size"]
    assert {node.op for node in model.node} == {"Placeholder", "RpnProposals", "StopGradient", "Identity"}


def test_boxes_alone_in_onnx():
    import tf2onnx

    case = create_case(lambda *inputs: Proposals()(*inputs)[0])
    case.model, _ = tf2onnx.convert.from_graph_def(case.model, None, list(case.feeds[0]), case.outputs, opset=17)
    assert assert_fused(case, "RpnProposals")["outputs"] == ["boxes"]


@pytest.mark.parametrize(
    ("proposals", "because"),
    [
        (Proposals(min_size=4.0, is_large=lambda sides, size: tf.reduce_all(sides >= size, 1)), "differs from Rpn"),
        (Proposals(min_size=4.0, is_large=lambda sides, size: tf.reduce_any(sides > size, 1)), "differs from Rpn"),
        (Proposals(min_size=4.0, is_large=lambda sides, size: tf.reduce_prod(sides, 1) > size), "differs from Rpn"),
        (Proposals(is_large=lambda sides, size: tf.reduce_all((sides > size) & (sides < 1e7), 1)), "limit of 1e+07"),
        (Proposals(select=lambda rows: rows[:39]), "differs from Rpn"),
    ],
)
def test_mutants_are_refused(proposals, because):
    assert_refused(create_case(proposals), "RpnProposals", because)
