"""The last stage of tensorpack's Faster R-CNN, in the three forms that it has had."""

from dataclasses import dataclass

import numpy as np
import pytest
from pytest import approx

from scopefuse_detection.predictions import fastrcnn_predictions
from tests.plugins.detection.helpers import assert_fused, assert_refused, create_tf_case, fuse, generate_boxes
from tests.zoo import run
from tests.zoo.libraries import tf
from tests.zoo.loop_forms import FORMS

BOXES, CLASSES = 30, 5


@dataclass
class Predictions:
    score: float = 0.05
    iou: float = 0.5
    per_class: int = 6
    total: int = 10
    first_label: int = 1
    above: object = staticmethod(lambda scores, threshold: scores > threshold)
    distance: object = staticmethod(lambda boxes: tf.reduce_max(boxes) + 1)

    def create_mask(self, row):
        scores, boxes = row
        rows = tf.reshape(tf.where(self.above(scores, self.score)), [-1])
        kept = tf.image.non_max_suppression(tf.gather(boxes, rows), tf.gather(scores, rows), self.per_class, self.iou)
        rows = tf.sort(tf.gather(rows, kept))
        mask = tf.sparse.SparseTensor(rows[:, None], tf.ones_like(rows, tf.bool), tf.shape(scores, out_type=tf.int64))
        return tf.sparse.to_dense(mask, False)

    def select(self, boxes, scores):
        """Return the best scores with their classes and rows, for inputs whose first axis is the class."""
        masks = tf.map_fn(self.create_mask, (scores, boxes), tf.bool)
        scores = tf.boolean_mask(scores, masks)
        scores, best = tf.nn.top_k(scores, tf.minimum(self.total, tf.size(scores)), sorted=False)
        return scores, tf.gather(tf.where(masks), best)

    def map_to_indices(self, boxes, scores):
        scores, indices = self.select(tf.transpose(boxes, [1, 0, 2]), tf.transpose(scores[:, 1:]))
        return scores, tf.reverse(indices, [1])

    def map_to_boxes(self, boxes, scores):
        boxes = tf.transpose(boxes, [1, 0, 2])[1:]
        scores, indices = self.select(boxes, tf.transpose(scores[:, 1:]))
        labels, rows = tf.unstack(indices, axis=1)
        return tf.gather_nd(boxes, tf.stack([labels, rows], 1)), scores, labels + self.first_label

    def shift_classes(self, boxes, scores):
        boxes, scores = tf.transpose(boxes, [1, 0, 2])[1:], tf.transpose(scores[:, 1:])
        indices = tf.where(self.above(scores, self.score))
        labels = tf.slice(indices, [0, 0], [-1, 1])
        offsets = tf.cast(labels, tf.float32) * self.distance(boxes)
        boxes, scores = tf.gather_nd(boxes, indices), tf.gather_nd(scores, indices)
        kept = tf.image.non_max_suppression(boxes + offsets, scores, self.total, self.iou)
        return tf.gather(boxes, kept), tf.gather(scores, kept), tf.gather(labels[:, 0], kept) + self.first_label


def create_case(build, form="frames", row_count=None):
    box_count = CLASSES - (build.__name__ == "map_to_indices")
    feed = [generate_boxes(BOXES, box_count), np.random.default_rng(2).random((BOXES, CLASSES)) ** 3]
    return create_tf_case(build, feed, form=form, boxes=[row_count, box_count, 4], scores=[row_count, CLASSES])


@pytest.mark.parametrize(
    ("build", "options", "outputs"),
    [
        *((Predictions().map_to_boxes, {"form": form}, ["boxes", "scores", "classes"]) for form in FORMS),
        (Predictions(0.3, 0.2, 100, 100).map_to_indices, {"row_count": BOXES}, ["scores", "indices"]),
        (Predictions(per_class=10).shift_classes, {}, ["boxes", "scores", "classes"]),
    ],
)
def test_the_formula_with_the_reported_attributes_is_what_tensorflow_computes(build, options, outputs):
    case, predictions = create_case(build, **options), build.__self__
    attrs = assert_fused(case, "FastrcnnPredictions")
    assert (attrs["score_threshold"], attrs["iou_threshold"]) == approx((predictions.score, predictions.iou))
    assert (attrs["max_size_per_class"], attrs["max_total_size"]) == (predictions.per_class, predictions.total)
    is_shifted = build.__name__ == "shift_classes"
    assert (attrs["outputs"], attrs["is_sorted"], attrs["class_gap"]) == (
        outputs,
        is_shifted,
        1 if is_shifted else None,
    )
    (feed,) = case.feeds
    results = run(case.model, feed, case.outputs)
    order = np.argsort(-results[outputs.index("scores")])
    for actual, expected in zip(fastrcnn_predictions(*feed.values(), **attrs), results, strict=True):
        np.testing.assert_allclose(actual, expected[order], atol=1e-6)


def test_a_map_whose_row_indices_are_too_many_to_be_inferred():
    feed = [generate_boxes(BOXES, 81), np.random.default_rng(2).random((BOXES, 81))]
    case = create_tf_case(Predictions().map_to_boxes, feed, boxes=[None, 81, 4], scores=[None, 81])
    assert_fused(case, "FastrcnnPredictions")


def test_the_custom_target_leaves_one_node_with_the_ports_in_order():
    model = fuse(create_case(Predictions().map_to_boxes), target="custom").model
    (node,) = (node for node in model.node if node.op == "FastrcnnPredictions")
    assert list(node.input) == ["boxes", "scores"]
    assert {node.op for node in model.node} == {"Placeholder", "FastrcnnPredictions", "Identity"}


@pytest.mark.parametrize(
    ("build", "because"),
    [
        (Predictions(first_label=2).map_to_boxes, "is no output of FastrcnnPredictions"),
        (Predictions(above=lambda scores, threshold: scores >= threshold).map_to_boxes, "differs from Fastrcnn"),
        (Predictions(above=lambda scores, low: (scores > low) & (scores < 50)).map_to_boxes, "limit of 50"),
        (Predictions(distance=lambda boxes: 4096.0).shift_classes, "not moved apart by the largest coordinate"),
        (Predictions(distance=lambda boxes: (tf.reduce_max(boxes) + 1) * 2).shift_classes, "differs from Fastrcnn"),
    ],
)
def test_mutants_are_refused(build, because):
    assert_refused(create_case(build), "FastrcnnPredictions", because)
