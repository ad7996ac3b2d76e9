import numpy as np
import pytest

from tests.plugins.detection.helpers import (
    assert_fused,
    assert_refused,
    create_tf_case,
    fuse,
    generate_boxes,
    list_results,
)
from tests.zoo.libraries import tf
from tests.zoo.loop_forms import FORMS
from tests.zoo.onnx_builder import Graph

BOXES = generate_boxes(9, extent=30)
SIZE = ([2], tf.int32)


def clip_each(boxes, window, axes=(0, 1, 0, 1)):
    parts = zip(tf.split(boxes, 4, axis=1), axes, strict=True)
    return tf.concat([tf.maximum(tf.minimum(part, window[axis + 2]), window[axis]) for part, axis in parts], 1)


def scale_each(boxes, *factors):
    parts = zip(tf.split(boxes, 4, axis=1), factors * 2, strict=False)
    return tf.concat([part * factor for part, factor in parts], 1)


def create_case(build):
    return create_tf_case(build, [BOXES], boxes=[None, 4])


def test_a_constant_window():
    case = create_case(lambda boxes: clip_each(boxes, [0.5, -2.0, 12.0, 17.25]))
    assert assert_fused(case, "ClipBoxes") == {"window": [0.5, -2, 12, 17.25]}


def test_a_window_given_at_run_time():
    assert (
        assert_fused(create_tf_case(clip_each, [BOXES, [1, 2, 11, 13]], boxes=[None, 4], window=[4]), "ClipBoxes") == {}
    )


def create_image_clip(order, margin):
    def clip(boxes, size):
        sides = tf.reverse(size, [0]) if order == "xy" else size
        return tf.minimum(tf.maximum(boxes, 0.0), tf.cast(tf.tile(sides - margin, [2]), tf.float32))

    return create_tf_case(clip, [BOXES, [11, 17]], boxes=[None, 4], size=SIZE)


@pytest.mark.parametrize(("order", "margin"), [("xy", 0), ("yx", 1)])
def test_clipping_to_an_image(order, margin):
    assert assert_fused(create_image_clip(order, margin), "ClipBoxes") == {"order": order, "margin": margin}


def test_interleaved_clamps_in_onnx():
    g = Graph()
    boxes, height, width = g.input("boxes", ["n", 4]), g.input("height", []), g.input("width", [])
    xs, ys = (g.Clip(g.Slice(boxes, [at], [4], [1], [2]), 0.0, side) for at, side in enumerate((width, height)))
    clipped = g.Reshape(g.Concat(g.Unsqueeze(xs, [2]), g.Unsqueeze(ys, [2]), axis=2), g.Shape(boxes))
    case = g.case(clipped, feeds=[{"boxes": BOXES, "height": np.array(11, "f"), "width": np.array(17, "f")}])
    assert assert_fused(case, "ClipBoxes") == {"margin": 0}
    (call,) = fuse(case, target="function").model.graph.node
    assert call.input[:3] == ["boxes", "width", "height"]


@pytest.mark.parametrize(
    ("build", "because"),
    [
        (lambda boxes: clip_each(boxes, [0.0, 1.0, 12.0, 17.0], axes=(0, 0, 1, 1)), "differs from ClipBoxes"),
        (lambda boxes: tf.minimum(tf.maximum(boxes, 0.0), 6.0), "transformed identically"),
        (lambda boxes: tf.concat([tf.maximum(part, 1.0) for part in tf.split(boxes, 4, 1)], 1), "not bounded"),
    ],
)
def test_mutants_of_a_clip(build, because):
    assert_refused(create_case(build), "ClipBoxes", because)


@pytest.mark.parametrize("count", [0, 1 << 30])
def test_untestable_sizes_are_refused(count):
    case = create_tf_case(lambda boxes: clip_each(boxes, [0.0, 1.0, 12.0, 17.0]), boxes=[count, 4])
    assert_refused(case, "ClipBoxes", "empty, or too large")


def test_constant_factors():
    assert assert_fused(create_case(lambda boxes: scale_each(boxes, 480.0, 0.125)), "ScaleBoxes") == {
        "factors": [480, 0.125]
    }


def test_scaling_by_a_reversed_size_in_onnx():
    g = Graph()
    boxes, size = g.input("boxes", ["b", "n", 4]), g.input("size", [2], np.int64)
    sides = g.Cast(g.Gather(size, [1, 0, 1, 0]), to=1)
    case = g.case(boxes / sides, feeds=[{"boxes": BOXES[None], "size": np.array([11, 17])}])
    assert assert_fused(case, "ScaleBoxes") == {"to": "normalised", "order": "xy"}


@pytest.mark.parametrize("op", ["ScaleBoxes", "ClipBoxes"])
def test_a_scalar_that_is_computed_from_a_shape_does_not_make_boxes(op):
    g = Graph()
    x = g.input("x", [2, 3, 8])
    batch_size, y = g.Cast(g.Gather(g.Shape(x), np.int64(0)), to=1), x @ g.weight("weight", (8, 4))
    case = g.case(y * batch_size if op == "ScaleBoxes" else g.Min(g.Relu(y), batch_size), feeds=[{}])
    assert_refused(case, op, "transformed identically")


def test_a_scaling_mutant():
    assert_refused(
        create_case(lambda boxes: scale_each(boxes, 2.0, 3.0, 2.0, 4.0)), "ScaleBoxes", "differs from ScaleBoxes"
    )


def per_image(boxes, shape, to):
    height, width = tf.cast(shape[0], tf.float32), tf.cast(shape[1], tf.float32)
    return scale_each(boxes, height, width) if to == "absolute" else scale_each(boxes, 1 / height, 1 / width)


def batch(build, form="frames"):
    feed = [generate_boxes(2, 5), [[11, 17, 3], [30, 20, 3]]]
    return create_tf_case(build, feed, form=form, boxes=[None, 5, 4], shapes=([None, 3], tf.int32))


def create_mapped_scaling(to, form="frames"):
    return batch(lambda *both: tf.map_fn(lambda row: per_image(*row, to), both, tf.float32), form)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("to", ["absolute", "normalised"])
def test_a_map_over_the_batch_is_fused_with_its_loop(form, to):
    case = create_mapped_scaling(to, form)
    assert assert_fused(case, "ScaleBoxes") == {"to": to, "order": "yx", "mapped_inputs": [0, 1]}
    assert not {"LoopCond", "StatelessWhile", "While"} & {node.op for node in fuse(case).model.node}


def test_an_input_that_all_images_share_is_not_mapped():
    def build(boxes, shapes):
        first = shapes[0]
        return tf.map_fn(lambda row: per_image(row, first, "absolute"), boxes)

    assert assert_fused(batch(build), "ScaleBoxes")["mapped_inputs"] == [0]


def test_a_loop_that_carries_state_keeps_its_loop():
    def build(boxes, shapes):
        return tf.scan(lambda last, row: per_image(*row, "absolute") + last, (boxes, shapes), tf.zeros([5, 4]))

    (result,) = list_results(fuse(batch(build)))
    assert (result.op, "mapped_inputs" in result.attrs) == ("ScaleBoxes", False)


@pytest.mark.parametrize("op", ["ClipBoxes", "ScaleBoxes"])
def test_a_size_from_the_shape_of_the_image_in_onnx(op):
    g = Graph()
    boxes, shape = g.input("boxes", ["n", 4]), g.Shape(g.input("image", [1, 3, "height", "width"]))
    sides = [g.Cast(g.Gather(shape, np.int64(axis)), to=1) for axis in (3, 2, 3, 2)]
    columns = [g.Slice(boxes, [index], [index + 1], [1]) for index in range(4)]
    parts = [g.Clip(x, 0.0, side) if op == "ClipBoxes" else x * side for x, side in zip(columns, sides, strict=True)]
    case = g.case(g.Concat(*parts, axis=1), feeds=[{"boxes": BOXES, "image": np.ones((1, 3, 11, 17), "f")}])
    assert assert_fused(case, op).items() >= {"order": "xy", "height_axis": 2}.items()


def test_a_map_that_captures_the_shape_of_the_images():
    def build(boxes, images):
        shape = tf.shape(images)
        return tf.map_fn(lambda row: per_image(row, shape[1:], "absolute"), boxes)

    feed = [generate_boxes(2, 5), np.ones((2, 11, 17, 3))]
    case = create_tf_case(build, feed, boxes=[None, 5, 4], images=[None, None, None, 3])
    assert assert_fused(case, "ScaleBoxes") == {"to": "absolute", "order": "yx", "height_axis": 1, "mapped_inputs": [0]}
