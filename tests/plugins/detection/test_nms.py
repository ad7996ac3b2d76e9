from dataclasses import dataclass

import numpy as np
import pytest
from pytest import approx

from scopefuse_detection.nms_search import MulticlassNms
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
from tests.zoo.loop_forms import FORMS

BOXES, CLASSES = 20, 4  # with four classes the scores are shaped like boxes


@dataclass
class Nms:
    """Multi-class NMS for one image. Until 2018 the Object Detection API clipped first, and since then last."""

    score: float = 0.25
    iou: float = 0.45
    per_class: int = 4
    total: int = 9
    clip: str | None = "before"
    change_frame: bool = False
    pad: str | None = "slice"
    odd_iou: float | None = None
    min_area: float = 0.0
    first_label: int = 0
    above: object = staticmethod(lambda a, b: a > b)

    def clipped(self, rows, window):
        y0, x0, y1, x1 = (
            tf.maximum(tf.minimum(part, window[2 + axis % 2]), window[axis % 2])
            for axis, part in enumerate(tf.unstack(rows[0], axis=1))
        )
        boxes = tf.stack([y0, x0, y1, x1], 1)
        if self.change_frame:
            boxes = (boxes - tf.tile(window[:2], [2])) / tf.tile(window[2:] - window[:2], [2])
        return pick([boxes, *rows[1:]], tf.where((y1 - y0) * (x1 - x0) > self.min_area)[:, 0])

    def one_class(self, label, boxes, scores, window, fields):
        rows = [boxes, scores, *fields]
        iou = self.odd_iou if label == 1 and self.odd_iou else self.iou
        if self.clip == "after":
            kept = tf.image.non_max_suppression(boxes, scores, self.per_class, iou, self.score)
        else:
            rows = pick(rows, tf.where(self.above(scores, self.score))[:, 0])
            rows = self.clipped(rows, window) if self.clip else rows
            limit = tf.minimum(self.per_class, tf.shape(rows[0])[0])
            kept = tf.raw_ops.NonMaxSuppressionV2(
                boxes=rows[0], scores=rows[1], max_output_size=limit, iou_threshold=iou
            )
        boxes, scores, *fields = pick(rows, kept)
        return boxes, scores, tf.zeros_like(scores) + (label + self.first_label), *fields

    def padded(self, x):
        missing = self.total - tf.shape(x)[0]
        if self.pad == "cond":
            zeros = tf.zeros(tf.concat([[missing], tf.shape(x)[1:]], 0))
            return tf.cond(missing < 0, lambda: tf.gather(x, tf.range(self.total)), lambda: tf.concat([x, zeros], 0))
        return tf.pad(x, [[0, missing], *[[0, 0]] * (x.shape.rank - 1)]) if self.pad else x

    def __call__(self, boxes, scores, window, valid=None, *fields):
        if valid is not None:
            boxes, scores = boxes[:valid], scores[:valid]
        own = tf.unstack(boxes, axis=1)
        blocks = [self.one_class(c, own[c % len(own)], scores[:, c], window, fields) for c in range(CLASSES)]
        rows = [tf.concat(parts, 0) for parts in zip(*blocks, strict=True)]
        with tf.control_dependencies([tf.Assert(tf.equal(tf.shape(rows[0])[0], tf.size(rows[1])), ["sizes"])]):
            rows = pick(rows, tf.nn.top_k(rows[1], tf.size(rows[1])).indices)
        rows = self.clipped(rows, window) if self.clip == "after" else rows
        count = tf.minimum(self.total, tf.size(rows[1]))
        return *map(self.padded, pick(rows, tf.range(count))), count


def pick(tensors, rows):
    return [tf.gather(tensor, rows) for tensor in tensors]


def batched(nms, form="frames", per_class_boxes=1, fields=0, window=None):
    def build(*inputs):
        def one(row):
            return nms(*row[:2], row[2] if window is None else tf.constant(window), *row[3:])

        return tf.map_fn(one, inputs, (*[tf.float32] * (3 + fields), tf.int32))

    scores = np.random.default_rng(2).random((2, BOXES, CLASSES))
    feed = [generate_boxes(2, BOXES, per_class_boxes), scores, [[0, 0, 1, 1], [0.1, 0.2, 0.7, 0.9]], [BOXES, 11]]
    shapes = {"boxes": [None, BOXES, per_class_boxes, 4], "scores": [None, BOXES, CLASSES], "window": [None, 4]}
    shapes |= {"valid": ([None], tf.int32), **{f"field{n}": [None, BOXES, 5] for n in range(fields)}}
    return create_tf_case(build, feed + [generate_noise(2, BOXES, 5)] * fields, form=form, **shapes)


def assert_attributes(attrs, nms):
    assert (attrs["score_threshold"], attrs["iou_threshold"]) == approx((nms.score, nms.iou))
    assert (attrs["max_size_per_class"], attrs["max_total_size"]) == (nms.per_class, nms.total)
    assert (attrs["clip"], attrs["change_coordinate_frame"]) == (nms.clip, nms.change_frame)


@pytest.mark.parametrize(
    ("nms", "options"),
    [
        *((Nms(pad="cond"), {"form": form}) for form in FORMS),
        (Nms(0.05, 0.7, 6, 5, "after", change_frame=True), {"form": "while", "fields": 1}),
        (Nms(1e-8, 0.3, 2, 30, change_frame=True), {"per_class_boxes": CLASSES}),
        (Nms(0.5, 0.6, 100, 12, clip=None), {}),
    ],
)
def test_the_formula_with_the_reported_attributes_is_what_tensorflow_computes(nms, options):
    case = batched(nms, **options)
    attrs = assert_fused(case, "MulticlassNMS")
    assert_attributes(attrs, nms)
    (feed,) = case.feeds
    inputs = [feed["boxes:0"], feed["scores:0"], feed["window:0"] if nms.clip else None, feed["valid:0"]]
    inputs += [value for name, value in feed.items() if name.startswith("field")]
    computed = MulticlassNms.ops[0].evaluate(*inputs, **attrs)
    for ours, theirs in zip(computed, run(case.model, feed, case.outputs), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_only_some_classes_share_the_edges_of_the_window():
    class PartlySharedNms(Nms):
        def one_class(self, label, boxes, scores, window, fields):
            if label != 1:
                self.edges = [window[index] for index in range(4)]
            return super().one_class(label, boxes, scores, self.edges, fields)

    assert_attributes(assert_fused(batched(PartlySharedNms()), "MulticlassNMS"), Nms())


def test_a_constant_window_is_an_attribute():
    attrs = assert_fused(batched(Nms(), window=[0.0, 0.25, 1.0, 0.75]), "MulticlassNMS")
    assert (attrs["window"], attrs["mapped_inputs"]) == ([0, 0.25, 1, 0.75], [0, 1, 3])


@pytest.mark.parametrize("nms", [Nms(pad=None), Nms(0.1, 0.6, 3, 7, "after", change_frame=True), Nms(pad="cond")])
def test_a_static_batch_that_was_unrolled(nms):
    def build(*inputs):
        return [nms(*row) for row in zip(*map(tf.unstack, inputs), strict=True)]

    feed = [
        generate_boxes(2, BOXES, 1),
        np.abs(generate_noise(2, BOXES, CLASSES)),
        [[0, 0, 1, 1], [0.1, 0.2, 0.7, 0.9]],
    ]
    case = create_tf_case(build, feed, boxes=[2, BOXES, 1, 4], scores=[2, BOXES, CLASSES], window=[2, 4])
    attrs = assert_fused(case, "MulticlassNMS", count=2)
    assert_attributes(attrs, nms)
    assert (attrs["padded"], attrs["outputs"]) == (bool(nms.pad), ["boxes", "scores", "classes", "count"])


def test_one_image_in_onnx():
    import tf2onnx

    nms, shapes = Nms(0.125, 0.55, 3, 8, "after"), {"boxes": [BOXES, 1, 4], "scores": [BOXES, CLASSES], "window": [4]}
    case = create_tf_case(nms, [generate_boxes(BOXES, 1), generate_noise(BOXES, CLASSES), [0, 0, 1, 1]], **shapes)
    case.model, _ = tf2onnx.convert.from_graph_def(case.model, None, list(case.feeds[0]), case.outputs, opset=17)
    assert_attributes(assert_fused(case, "MulticlassNMS"), nms)


def test_the_custom_target_leaves_one_node_with_the_ports_in_order():
    model = fuse(batched(Nms()), target="custom").model
    (node,) = (node for node in model.node if node.op == "MulticlassNMS")
    assert list(node.input) == ["boxes", "scores", "window", "valid"]
    assert {node.op for node in model.node} == {"Placeholder", "MulticlassNMS", "Identity"}


@pytest.mark.parametrize(
    ("nms", "because"),
    [
        (Nms(odd_iou=0.4501), "not all processed identically"),
        (Nms(min_area=1e-12), "applies a limit of 1e-12"),
        (Nms(first_label=1), "differs from MulticlassNMS"),
        (Nms(above=lambda a, b: ~(a <= b)), "MulticlassNMS"),
    ],
)
def test_mutants_are_refused(nms, because):
    assert_refused(batched(nms), "MulticlassNMS", because)
