"""Spellings that particular exporters and code bases use, each by its kind."""

import numpy as np
import onnx
import pytest

import scopefuse
from scopefuse import Weight, formula
from scopefuse.testing import assert_fuses, build
from tests.plugins.nn.judge import fuse_everywhere, types
from tests.plugins.nn.test_attention import (
    add_causal_mask,
    add_keep,
    add_position_bias,
    attend,
    create_feeds,
    merge_heads,
    split_heads,
)
from tests.plugins.nn.test_norms import create_case
from tests.plugins.nn.test_rope import HEADS_FIRST, slice_channels
from tests.plugins.nn.test_rope import create_feeds as rope_feeds
from tests.zoo.libraries import tf
from tests.zoo.onnx_builder import Graph, gelu


def select(g, x, flag, fill):
    """As tf2onnx writes it."""
    return g.Cast(flag, to=1) * x + g.Cast(g.Not(flag), to=1) * fill


def blend(x, ones, fill):
    """As GPT writes it."""
    return x * ones - (1.0 - ones) * -fill


def masked_twice(g, bias=lambda s: s):
    flag = add_keep(g)
    return attend(g, lambda s: select(g, bias(s), flag, -1e9), lambda p: select(g, p, flag, 0.0))


def triangle(g, top=1.0):
    return g.constant(np.tril(np.full((3, 5), top, np.float32), 2))


@pytest.mark.parametrize(
    "layer, has_kernel",
    [
        (lambda g: attend(g, lambda s: select(g, s, add_keep(g), -1e9)), True),
        (lambda g: attend(g, lambda s: blend(s, g.Cast(add_keep(g), to=1), -1e10)), True),
        # For three queries, proving that no score reaches the fill would cost more than the kernel saves.
        (lambda g: attend(g, lambda s: blend(s, triangle(g), -1e10)), False),
        (lambda g: attend(g, lambda s: blend(s, triangle(g), -1e31)), True),
        (masked_twice, True),
        (lambda g: masked_twice(g, lambda s: s + add_position_bias(g)), False),
        (lambda g: attend(g, lambda s: s / g.Sqrt(g.Cast(g.Gather(g.Shape(s), np.int64(3)), to=1))), True),
        (lambda g: attend(g, lambda s: blend(s, triangle(g, 0.999), -1e4)), False),
        (lambda g: attend(g, lambda s: blend(s, triangle(g), -3.0)), False),
        (
            lambda g: attend(
                g, lambda s: s * g.Cast(add_keep(g), to=1) + g.Cast(g.Not(add_causal_mask(g)), to=1) * -1e9
            ),
            True,
        ),
    ],
)
@pytest.mark.usefixtures("ignore_attention_costs")
def test_masks_and_scales_written_as_arithmetic(layer, has_kernel):
    g = Graph()
    case = g.case(layer(g), feeds=create_feeds(g))
    fuse_everywhere(case, "Attention", **({} if has_kernel else {"native": ()}))


@pytest.mark.usefixtures("ignore_attention_costs")
def test_layers_may_share_the_cast_of_a_mask():
    g = Graph(opset=23)
    ones, k, v = g.Cast(add_keep(g), to=1), split_heads(g, "k", "s", perm=(0, 2, 3, 1)), split_heads(g, "v", "s")
    x = split_heads(g, "q", "t")
    for _ in range(2):
        x = g.Softmax(blend(x @ k, ones, -1e10), axis=-1) @ v
    fuse_everywhere(g.case(x, feeds=create_feeds(g)), "Attention", count=2)


def test_attention_whose_softmax_overflows_still_does():
    g = Graph()
    powers = g.Exp(split_heads(g, "q", "t") @ split_heads(g, "k", "s", perm=(0, 2, 3, 1)))
    y = merge_heads(g, powers / g.ReduceSum(powers, [-1]) @ split_heads(g, "v", "s"))
    fuse_everywhere(g.case(y, feeds=create_feeds(g)), "Attention", native=())


def test_attention_after_the_optimiser_of_onnxruntime():
    g = Graph()
    scores = g.FusedMatMul(split_heads(g, "q", "t"), split_heads(g, "k", "s"), transB=1, alpha=0.25)
    model = g.case(merge_heads(g, g.Softmax(scores, axis=-1) @ split_heads(g, "v", "s")), feeds=[{}]).model
    next(node for node in model.graph.node if node.op_type == "FusedMatMul").domain = "com.microsoft"
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    assert checked(model) == ["Attention"]


def flat_dense(g, x, width):
    """A dense layer that flattens its input, and reads the sizes to restore."""
    rows = g.Reshape(x, [-1, width]) @ g.weight("dense", (width, 4))
    return g.Reshape(rows, g.Concat(g.Slice(g.Shape(x), [0], [2]), [4], axis=0))


def test_a_layer_is_not_kept_alive_to_give_its_sizes():
    g = Graph()
    rows = g.Reshape(x := g.input("x", ["b", "n", 8]), [-1, 8]) @ g.weight("widen", (8, 8))
    y = flat_dense(g, gelu(g, g.Reshape(rows, g.Shape(x))), 8)
    model, _ = fuse_everywhere(create_case(g, y), "Gelu")
    assert "Erf" not in types(model)


def test_attention_ends_where_its_sizes_are_read():
    g = Graph()
    y = flat_dense(g, attend(g, lambda s: s), 32)
    _, report = fuse_everywhere(g.case(y, feeds=create_feeds(g)), "Attention")
    assert report.results[0].attrs["output_layouts"] == ["b t he"]


@pytest.mark.parametrize("skipped", [0, 4])
@pytest.mark.parametrize("sign", [1, -1])
def test_rope_that_reads_neighbours_and_writes_halves(skipped, sign):
    g = Graph()
    x, angles = g.input("x", HEADS_FIRST), g.input("angles", [1, 1, "t", (8 - skipped) // 2])
    a, b, cos, sin = (
        slice_channels(g, x, skipped, step=2),
        slice_channels(g, x, skipped + 1, step=2),
        g.Cos(angles),
        g.Sin(angles),
    )
    turned = (a * cos - b * sin, b * cos + a * sin) if sign > 0 else (a * cos + b * sin, b * cos - a * sin)
    y = g.Concat(*[slice_channels(g, x, 0, skipped) for _ in range(skipped > 0)], *turned, axis=-1)
    _, report = fuse_everywhere(g.case(y, feeds=rope_feeds(g)), "RoPE")
    attrs = report.results[0].attrs
    assert (attrs["regroups"], attrs["trailing"], attrs["backwards"]) == (True, skipped > 0, sign < 0)


@pytest.mark.parametrize("has_equal_angles", [True, False])
def test_rope_whose_tables_are_computed_for_each_product(has_equal_angles):
    g = Graph()
    x, angles = g.input("x", HEADS_FIRST), g.input("angles", ["t", 4])
    a, b, others = slice_channels(g, x, 0, 4), slice_channels(g, x, 4), angles if has_equal_angles else angles * 2.0
    y = g.Concat(a * g.Cos(angles) - b * g.Sin(angles), b * g.Cos(others) + a * g.Sin(others), axis=-1)
    fuse_everywhere(g.case(y, feeds=rope_feeds(g)), "RoPE", count=int(has_equal_angles))


def test_slices_to_the_end_as_tf2onnx_writes_them():
    g = Graph()
    x, angles = g.input("x", HEADS_FIRST), g.Slice(g.input("angles", [1, 1, "t", 4]), [0], [10**9], [2])
    first, second = (g.Slice(x, [0, start], [10**9, end], [0, 3]) for start, end in ((0, 4), (4, 10**9)))
    doubled = g.Concat(angles, angles, axis=-1)
    y = x * g.Cos(doubled) + g.Concat(g.Neg(second), first, axis=-1) * g.Sin(doubled)
    fuse_everywhere(g.case(y, feeds=rope_feeds(g)), "RoPE")


def checked(model):
    fused = scopefuse.fuse(model)
    assert all(difference.acceptable for difference in fused.check())
    return [result.op for result in fused.report.results]


def traced(function, *shapes):
    with tf.Graph().as_default() as graph:
        tf.identity(function(*(tf.placeholder(tf.float32, shape) for shape in shapes)))
    return graph.as_graph_def()


def by_log_sum_exp(q, k, v):
    """Keras attends over several axes so."""
    scores = tf.einsum("bijd,bkld->bijkl", q, k)
    return tf.einsum("bijkl,bkld->bijd", tf.exp(scores - tf.reduce_logsumexp(scores, [3, 4], keepdims=True)), v)


def filled_like_the_scores(q, k, v, mask):
    scores = tf.matmul(q, k, transpose_b=True)
    return tf.matmul(tf.nn.softmax(tf.where(mask > 0, scores, tf.ones_like(scores) * -1e9)), v)


def scalar_gain(x):
    mean, variance = tf.nn.moments(x, [-1], keepdims=True)
    return tf.nn.batch_normalization(x, mean, variance, 0.2, 1.3, 1e-5)


@pytest.mark.parametrize(
    "function, shapes, fused",
    [
        (by_log_sum_exp, [[None, 3, 5, 8]] * 3, ["LogSumExpSoftmax", "Attention"]),
        (filled_like_the_scores, [*[[None, None, 8]] * 3, [None] * 3], ["Attention"]),
        (scalar_gain, [[None, 6]], ["LayerNorm"]),
        (lambda x: x / (tf.norm(x, axis=-1, keepdims=True) + 1e-8), [[None, 6]], ["L2Norm"]),
    ],
)
def test_spellings_of_tensorflow(function, shapes, fused):
    assert checked(traced(function, *shapes)) == fused


def test_a_half_norm_that_was_widened_to_float64():
    g = Graph(dtype=np.float16)
    x = g.input("x", ["b", 16])
    centred = g.Cast(x - g.ReduceMean(x, axes=[-1]), to=11)
    y = centred / g.Sqrt(g.ReduceMean(centred * centred, axes=[-1]) + g.constant(np.array(1e-12)))
    fused = scopefuse.fuse(create_case(g, g.Cast(y, to=10)).model)
    assert "LayerNormalization" in types(fused.model)
    assert all(difference.acceptable for difference in fused.check())


def test_a_weight_may_have_one_element():
    @formula("DyT", around="tanh")
    def dynamic_tanh(x, alpha: Weight, gain: Weight):
        return gain * np.tanh(alpha * x)

    model = build(lambda x: np.linspace(0.5, 2, 16) * np.tanh(np.array([0.7]) * x), x=("batch", 16))
    assert_fuses(dynamic_tanh, model, count=1)


def test_a_gain_of_zeros_does_not_make_anything_a_norm():
    def response_norm(x):
        size = np.sqrt((x * x).sum((1, 2), keepdims=True))
        return np.zeros(16) * (x * (size / (size.mean(-1, keepdims=True) + 1e-6))) + np.zeros(16)

    assert not scopefuse.fuse(build(response_norm, x=("batch", 1, 1, 16))).report.fusions


@pytest.mark.parametrize("format", ["onnx", "tensorflow"])
@pytest.mark.parametrize("no_op", [lambda x: x.identity(), lambda x: x.astype("float32")])
def test_a_no_op_may_lie_on_one_branch_of_the_input(no_op, format):
    def apply_layers(x):
        centered = x - no_op(x).mean(-1, keepdims=True)
        y = centered / np.sqrt((centered * centered).mean(-1, keepdims=True) + 1e-5)
        return y * no_op(y).sigmoid()

    assert scopefuse.fuse(build(apply_layers, format, x=(2, 8))).report.counts == {"LayerNorm": 1, "Silu": 1}


def test_an_activation_leaves_an_untrained_scale_and_bias_to_their_norm():
    def apply_layers(x):
        y = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * np.ones(8)
        return y * y.sigmoid()

    assert scopefuse.fuse(build(apply_layers, x=(2, 8))).report.counts == {"RMSNorm": 1, "Silu": 1}
