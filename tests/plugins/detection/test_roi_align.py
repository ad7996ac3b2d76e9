import pytest

from tests.plugins.detection.helpers import assert_fused, assert_refused, create_tf_case, generate_boxes, generate_noise
from tests.zoo.libraries import tf


def pixel_rois(size=(3, 3), ratio=2, scale=1.0, shift=0.5, border=False, pool=lambda *x: tf.nn.avg_pool(*x)):
    """Channels first, and x before y, in pixels."""

    def build(features, rois):
        rois = rois * scale
        if border:
            features, rois = tf.pad(features, [[0, 0], [0, 0], [1, 1], [1, 1]], "SYMMETRIC"), rois + 1
        x0, y0, x1, y1 = tf.split(rois, 4, axis=1)
        ends = []
        for start, end, count, axis in ((y0, y1, size[0] * ratio, 2), (x0, x1, size[1] * ratio, 3)):
            step, last = (end - start) / count, tf.cast(tf.shape(features)[axis] - 1, tf.float32)
            first = (start + step / 2 - shift) / last
            ends.append((first, first + step * (count - 1) / last))
        boxes = tf.concat([ends[0][0], ends[1][0], ends[0][1], ends[1][1]], 1)
        owners = tf.zeros([tf.shape(rois)[0]], tf.int32)
        crops = tf.image.crop_and_resize(tf.transpose(features, [0, 2, 3, 1]), boxes, owners, [n * ratio for n in size])
        return tf.transpose(pool(crops, [1, ratio, ratio, 1], [1, ratio, ratio, 1], "VALID"), [0, 3, 1, 2])

    feed = [generate_noise(1, 16, 10, 12), generate_boxes(5, extent=10 / scale)]
    return create_tf_case(build, feed, features=[1, 16, None, None], rois=[None, 4])


@pytest.mark.parametrize(
    ("variant", "expected"),
    [
        ({"size": (5, 3)}, {"pooled_size": [5, 3], "sampling_ratio": [2, 2], "alignment": "half_pixel", "order": "xy"}),
        ({"ratio": 3, "scale": 0.0625}, {"sampling_ratio": [3, 3], "spatial_scale": 0.0625, "channels_last": False}),
        ({"border": True, "scale": 0.25}, {"border": "edge", "spatial_scale": 0.25}),
        ({"shift": 0.0}, {"alignment": "asymmetric", "border": "zero"}),
    ],
)
def test_attributes_follow_the_graph(variant, expected):
    attrs = assert_fused(pixel_rois(**variant), "ROIAlign")
    assert {name: attrs[name] for name in expected} == expected


def normalised_rois(**kernel):
    def build(features, rois, owners):
        return tf.nn.avg_pool2d(tf.image.crop_and_resize(features, rois, owners, [8, 8], **kernel), 2, 2, "SAME")

    feed = [generate_noise(2, 10, 12, 5), generate_boxes(3), [1, 0, 1]]
    return create_tf_case(build, feed, features=[None, 10, 12, 5], rois=[None, 4], owners=([None], tf.int32))


def test_normalised_regions_of_several_images():
    attrs = assert_fused(normalised_rois(), "ROIAlign")
    assert (attrs["alignment"], attrs["order"], attrs["channels_last"]) == ("normalised", "yx", True)


def test_unknown_arithmetic_on_the_regions_stays_outside():
    assert assert_fused(pixel_rois(shift=0.45), "ROIAlign")["alignment"] == "normalised"


def test_mutants_are_refused():
    assert_refused(normalised_rois(extrapolation_value=1.0), "ROIAlign", "differs from ROIAlign")
    assert_refused(pixel_rois(pool=tf.nn.max_pool), "ROIAlign")
