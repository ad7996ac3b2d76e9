"""Batched NMS as FaceBoxes-tensorflow and keras-retinanet compute it."""

from dataclasses import dataclass

import numpy as np
import pytest
from pytest import approx

from scopefuse_detection.nms_search import MulticlassNms
from tests.plugins.detection.helpers import assert_fused, assert_refused, create_tf_case, generate_boxes, generate_noise
from tests.zoo import run
from tests.zoo.libraries import tf
from tests.zoo.loop_forms import FORMS

BOXES, CLASSES, LIMIT = 20, 3, 16
SCORE, IOU = 0.25, 0.3


@dataclass
class FaceBoxes:
    """One class, an inclusive threshold, zero padding and a count."""

    gathers: bool = True
    count_offset: int = 0
    row_limit: int | None = None
    score_shape = ()
    dtypes = (tf.float32, tf.float32, tf.int32)

    def __call__(self, boxes, scores, _):
        rows = tf.squeeze(tf.where((scores[: self.row_limit] if self.row_limit else scores) >= SCORE), 1)
        boxes, scores = tf.gather(boxes, rows), tf.gather(scores, rows)
        kept = tf.image.non_max_suppression(boxes, scores, LIMIT, IOU)
        boxes, scores = tf.gather(boxes, kept), tf.gather(scores, kept) if self.gathers else scores[: tf.size(kept)]
        count = tf.shape(boxes)[0]
        boxes, scores = tf.pad(boxes, [[0, LIMIT - count], [0, 0]]), tf.pad(scores, [[0, LIMIT - count]])
        boxes.set_shape([LIMIT, 4])
        scores.set_shape([LIMIT])
        return boxes, scores, count + self.count_offset if self.count_offset else count


@dataclass
class RetinaNet:
    """Rows and labels are collected for all classes, and the outputs are padded with -1."""

    per_class: bool = True
    label_padding: int = -1
    pick_class: object = staticmethod(tf.argmax)
    score_shape = (CLASSES,)
    dtypes = (tf.float32, tf.float32, tf.int32, tf.float32)

    def suppress(self, boxes, scores, labels):
        rows = tf.where(scores > SCORE)
        kept = tf.image.non_max_suppression(tf.gather_nd(boxes, rows), tf.gather(scores, rows)[:, 0], LIMIT, IOU)
        rows = tf.gather(rows, kept)
        return tf.stack([rows[:, 0], tf.gather_nd(labels, rows)], 1)

    def __call__(self, boxes, scores, field):
        if self.per_class:
            columns = [scores[:, label] for label in range(CLASSES)]
            labels = [label * tf.ones([tf.shape(column)[0]], tf.int64) for label, column in enumerate(columns)]
            indices = tf.concat([self.suppress(boxes, *pair) for pair in zip(columns, labels, strict=True)], 0)
        else:
            indices = self.suppress(boxes, tf.reduce_max(scores, 1), self.pick_class(scores, 1))
        scores = tf.gather_nd(scores, indices)
        scores, best = tf.nn.top_k(scores, tf.minimum(LIMIT, tf.shape(scores)[0]))
        rows, padding = tf.gather(indices[:, 0], best), tf.maximum(0, LIMIT - tf.shape(scores)[0])

        def pad(x, value=-1):
            x = tf.pad(x, [[0, padding], *[[0, 0]] * (x.shape.rank - 1)], constant_values=value)
            x.set_shape([LIMIT, *x.shape[1:]])
            return x

        labels = tf.cast(pad(tf.gather(indices[:, 1], best), self.label_padding), tf.int32)
        return pad(tf.gather(boxes, rows)), pad(scores), labels, pad(tf.gather(field, rows))


def create_case(nms, form="frames"):
    scores = np.random.default_rng(2).random((2, BOXES, *nms.score_shape)) ** 3
    scores[:, 0] = SCORE
    feed = [generate_boxes(2, BOXES), scores, generate_noise(2, BOXES, 5)]
    shapes = {"boxes": [None, None, 4], "scores": [None, None, *nms.score_shape], "field": [None, None, 5]}

    def build(*inputs):
        return tf.map_fn(lambda row: nms(*row), inputs, nms.dtypes)

    return create_tf_case(build, feed, form=form, **shapes)


def assert_formula_matches(case, attrs, *names):
    (feed,) = case.feeds
    actual = MulticlassNms.ops[0].evaluate(*(name and feed[f"{name}:0"] for name in names), **attrs)
    for array, expected in zip(actual, run(case.model, feed, case.outputs), strict=True):
        np.testing.assert_allclose(array, expected, atol=1e-6)
    assert (attrs["score_threshold"], attrs["iou_threshold"], attrs["max_total_size"]) == approx((SCORE, IOU, LIMIT))


@pytest.mark.parametrize("form", FORMS)
def test_faceboxes(form):
    case = create_case(FaceBoxes(), form)
    attrs = assert_fused(case, "MulticlassNMS")
    assert (attrs["inclusive_threshold"], attrs["outputs"]) == (True, ["boxes", "scores", "count"])
    assert_formula_matches(case, attrs, "boxes", "scores")


@pytest.mark.parametrize(("per_class", "form"), [(True, "frames"), (True, "while"), (False, "frames")])
def test_retinanet(per_class, form):
    case = create_case(RetinaNet(per_class), form)
    attrs = assert_fused(case, "MulticlassNMS")
    assert (attrs["pad_value"], attrs.get("best_class_only", False)) == (-1, not per_class)
    assert_formula_matches(case, attrs, "boxes", "scores", None, None, "field")


def test_retinanet_on_one_image():
    def build(boxes, scores):
        return RetinaNet()(boxes, scores, boxes)[:3]

    feed = [generate_boxes(BOXES), generate_noise(BOXES, CLASSES)]
    case = create_tf_case(build, feed, boxes=[None, 4], scores=[None, CLASSES])
    assert assert_fused(case, "MulticlassNMS")["pad_value"] == -1


@pytest.mark.parametrize(
    ("nms", "because"),
    [
        (FaceBoxes(gathers=False), "differs from MulticlassNMS"),
        (FaceBoxes(count_offset=1), "differs from MulticlassNMS"),
        (FaceBoxes(row_limit=5000), "applies a limit of 5000"),
        (RetinaNet(label_padding=0), "differs from MulticlassNMS"),
        (RetinaNet(per_class=False, pick_class=lambda scores, axis: tf.argmax(-scores, axis)), "differs from Multi"),
    ],
)
def test_mutants_are_refused(nms, because):
    assert_refused(create_case(nms), "MulticlassNMS", because)
