import numpy as np
import pytest

from tests.plugins.detection.helpers import assert_fused, assert_refused, create_tf_case, generate_noise
from tests.zoo.libraries import tf
from tests.zoo.loop_forms import FORMS
from tests.zoo.onnx_builder import Graph

IMAGES = [[generate_noise(9, 13, 3)], [generate_noise(40, 7, 3)]]


def resize_by_orientation(image, low=12, high=20, pad=None, portrait=None):
    """As the Object Detection API has done since 2019."""

    def fit(*box):
        return lambda: tf.image.resize(image, box, preserve_aspect_ratio=True)

    resized = tf.cond(tf.shape(image)[0] < tf.shape(image)[1], fit(low, high), fit(*(portrait or (high, low))))
    shape = tf.shape(resized)
    if pad:
        amounts = [[0, high - shape[0]], [0, high - shape[1]]]
        channels = zip(tf.unstack(resized, axis=2), pad, strict=True)
        resized = tf.stack([tf.pad(channel, amounts, constant_values=value) for channel, value in channels], 2)
    return resized, shape


def resize_by_two_sizes(image, low=10, high=25, rounded=lambda x: tf.round(x), **kernel):
    """As it did before: the larger of two sizes, unless that is too large."""
    sides = tf.cast(tf.shape(image)[:2], tf.float32)
    large, small = (
        tf.cast(rounded(sides * scale), tf.int32) for scale in (low / tf.reduce_min(sides), high / tf.reduce_max(sides))
    )
    size = tf.cond(tf.reduce_max(large) > high, lambda: small, lambda: large)
    return tf.image.resize_bilinear(image[None], size, **kernel)[0]


def create_case(build, form="frames"):
    return create_tf_case(build, *IMAGES, form=form, image=[None, None, 3])


@pytest.mark.parametrize("form", FORMS)
def test_limits_and_padding_follow_the_graph(form):
    attrs = assert_fused(
        create_case(lambda image: resize_by_orientation(image, 14, 22, pad=(1.0, 2.0, 3.5)), form), "ResizeToRange"
    )
    assert (attrs["min_dimension"], attrs["max_dimension"]) == (14, 22)
    assert (attrs["pad_values"], attrs["outputs"]) == ([1, 2, 3.5], ["image", "shape"])


@pytest.mark.parametrize(
    ("variant", "alignment", "rounding"),
    [
        ({"align_corners": True}, "align_corners", "half_even"),
        ({"half_pixel_centers": True, "rounded": lambda x: tf.floor(x + 0.5)}, "half_pixel", "half_up"),
    ],
)
def test_alignment_and_rounding_follow_the_graph(variant, alignment, rounding):
    attrs = assert_fused(create_case(lambda image: resize_by_two_sizes(image, **variant)), "ResizeToRange")
    assert (attrs["alignment"], attrs["rounding"], "pad_values" in attrs) == (alignment, rounding, False)


def create_mapped_resize(form):
    def build(images):
        return tf.map_fn(lambda image: resize_by_orientation(image, pad=(0.0,) * 3), images, (tf.float32, tf.int32))

    return create_tf_case(build, [generate_noise(2, 9, 13, 3)], form=form, images=[None, None, None, 3])


@pytest.mark.parametrize("form", FORMS)
def test_a_map_over_the_batch(form):
    attrs = assert_fused(create_mapped_resize(form), "ResizeToRange")
    assert (attrs["mapped_inputs"], attrs["outputs"]) == ([0], ["image", "shape"])


def test_channels_first_in_onnx():
    g = Graph()
    image = g.input("image", [1, 3, "h", "w"])
    sides = g.Cast(g.Slice(g.Shape(image), [2], [4]), to=1)
    scale = g.Min(g.Div(16.0, g.ReduceMin(sides)), g.Div(24.0, g.ReduceMax(sides)))
    size = g.Concat([1, 3], g.Cast(g.Round(sides * scale), to=7), axis=0)
    nothing = np.zeros(0, "float32")
    case = g.case(
        g.Resize(image, nothing, nothing, size, mode="linear"), feeds=[{"image": generate_noise(1, 3, 9, 13)}]
    )
    attrs = assert_fused(case, "ResizeToRange")
    assert (attrs["min_dimension"], attrs["max_dimension"], attrs["channels_last"]) == (16, 24, False)
    assert attrs["alignment"] == "half_pixel"


@pytest.mark.parametrize("rounded", [lambda x: tf.floor(x + 0.001), lambda x: tf.ceil(x - 0.001)])
def test_other_roundings_are_refused(rounded):
    assert_refused(
        create_case(lambda image: resize_by_two_sizes(image, rounded=rounded)), "ResizeToRange", "differs from"
    )


@pytest.mark.parametrize("portrait", [(12, 20), (21, 12)])
def test_portraits_with_other_limits_are_refused(portrait):
    case = create_case(lambda image: resize_by_orientation(image, portrait=portrait))
    assert_refused(case, "ResizeToRange", "differs from ResizeToRange")
