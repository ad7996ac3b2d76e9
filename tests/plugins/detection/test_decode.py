import numpy as np
import pytest
from pytest import approx

from tests.plugins.detection.helpers import (
    assert_fused,
    assert_refused,
    create_tf_case,
    fuse,
    generate_boxes,
    generate_noise,
)
from tests.zoo.libraries import tf
from tests.zoo.onnx_builder import Graph

FEED = (generate_noise(7, 4) * 3, generate_boxes(7, extent=50))


def create_decoder(scales=(10, 10, 5, 5), order=(0, 1, 2, 3), offsets=(0, 0), growth=lambda t: t, half=0.5):
    """The Object Detection API's decomposition: one vector per coordinate."""

    def decode(codes, anchors):
        y0, x0, y1, x1 = tf.unstack(tf.transpose(anchors))
        h, w = y1 - y0 + offsets[0], x1 - x0 + offsets[0]
        parts = tf.unstack(tf.transpose(codes))
        ty, tx, th, tw = (parts[place] / scale for place, scale in zip(order, scales, strict=True))
        cy, cx = ty * h + y0 + h / 2, tx * w + x0 + w / 2
        h, w = tf.exp(growth(th)) * h * half, tf.exp(growth(tw)) * w * half
        return tf.transpose(tf.stack([cy - h, cx - w, cy + h - offsets[1], cx + w - offsets[1]]))

    return create_tf_case(decode, FEED, codes=[None, 4], anchors=[None, 4])


@pytest.mark.parametrize(
    ("variant", "expected"),
    [
        ({"scales": (8, 7, 3, 2.5)}, {"scales": [8, 7, 3, 2.5], "swap_codes": False, "anchor_form": "corners"}),
        ({"scales": (9, 6, 4, 2), "order": (1, 0, 3, 2)}, {"scales": [9, 6, 4, 2], "swap_codes": True}),
        ({"offsets": (1, 1)}, {"size_offset": 1, "corner_offset": 1}),
        ({"offsets": (1, 0)}, {"size_offset": 1, "corner_offset": 0}),
        ({"growth": lambda t: tf.minimum(t, 60.0)}, {"size_clip": 60}),
        ({"growth": lambda t: tf.clip_by_value(t, -2.5, 3.25)}, {"size_clip": 3.25, "size_floor": -2.5}),
    ],
)
def test_attributes_follow_the_graph(variant, expected):
    attrs = assert_fused(create_decoder(**variant), "DecodeBoxes")
    assert {name: attrs[name] for name in expected} == expected
    assert ("size_clip" in attrs) == ("growth" in variant)


def create_paired_decoder():
    """tensorpack's decomposition: pairs of coordinates."""

    def decode(codes, anchors):
        shift, growth = tf.split(tf.reshape(codes / [10.0, 10.0, 4.0, 4.0], [-1, 2, 2]), 2, axis=1)
        low, high = tf.split(tf.reshape(anchors, [-1, 2, 2]), 2, axis=1)
        size = tf.exp(tf.minimum(growth, np.log(1333 / 16).astype("float32"))) * (high - low)
        center = shift * (high - low) + (high + low) * 0.5
        return tf.reshape(tf.concat([center - size * 0.5, center + size * 0.5], 1), tf.shape(anchors))

    feed = (generate_noise(2, 5, 4), generate_boxes(2, 5))
    return create_tf_case(decode, feed, codes=[None, 5, 4], anchors=[None, 5, 4])


def test_pairs_of_coordinates_with_the_scales_applied_first():
    attrs = assert_fused(create_paired_decoder(), "DecodeBoxes")
    assert (attrs["scales"], attrs["size_clip"]) == ([10, 10, 4, 4], approx(np.log(1333 / 16)))


def create_ssd_head(folded):
    g, priors = Graph(), np.abs(generate_boxes(1, 30)) + 0.1
    codes = g.input("codes", ["batch", 30, 4])

    def halves(x):
        return g.Slice(x, [0], [2], [2]), g.Slice(x, [2], [4], [2])

    center, size = (priors[..., :2], priors[..., 2:]) if folded else halves(g.constant(priors))
    shift, growth = halves(codes)
    center, size = shift * 0.125 * size + center, g.Exp(growth * 0.25) * size
    return g.case(g.Concat(center - size / 2.0, center + size / 2.0, axis=2))


@pytest.mark.parametrize(("folded", "form"), [(False, "centres"), (True, "folded")])
def test_constant_priors_in_onnx(folded, form):
    attrs = assert_fused(create_ssd_head(folded), "DecodeBoxes")
    assert (attrs["scales"], attrs["anchor_form"]) == ([8, 8, 4, 4], form)


def test_folded_anchors_prevent_a_custom_op():
    (fusion,) = fuse(create_ssd_head(folded=True), target="custom").report.fusions
    assert fusion.became != "custom"
    assert "would not determine its result" in fusion.note


@pytest.mark.parametrize(
    ("variant", "because"),
    [
        ({"half": 0.501}, "differs from DecodeBoxes"),
        ({"order": (0, 1, 3, 2)}, "differs from DecodeBoxes"),
        ({"growth": lambda t: t + t * t * 1e-3}, "DecodeBoxes"),
        ({"growth": lambda t: tf.minimum(t, 500.0)}, "no test input covers every branch"),
    ],
)
def test_mutants_are_refused(variant, because):
    assert_refused(create_decoder(**variant), "DecodeBoxes", because)
