"""Masks as exporters and Keras write them, reduced to their terms; and assumptions about them."""

from functools import partial

import numpy as np
import pytest

import scopefuse
from scopefuse import Dim, Lowering, Refusal, hookimpl
from scopefuse_nn.attention.inequalities import implies, may_hold
from scopefuse_nn.attention.mask_analysis import analyze_mask
from scopefuse_nn.attention.masking import create_steps
from scopefuse_nn.attention.operands import get_score_sizes
from tests.plugins.differential import create_session
from tests.plugins.nn import decoders
from tests.plugins.nn.decoders import BOOL, cast_to_float, create_range, read_size
from tests.plugins.nn.test_attention_guards import LOWEST, attend_to_self, project
from tests.zoo.onnx_builder import Graph

ZERO = np.int64(0)


def describe_mask(model, **options):
    """Return the bounds, the window and the padding's source of the first mask, or None if it does not reduce."""
    found = []

    def record(b, *inputs, **attrs):
        step = next(step for step in create_steps(inputs, attrs) if step.mask)
        found.append(analyze_mask(b, step, get_score_sizes(inputs, attrs)))
        raise Refusal("recorded")

    class Recorder:
        @hookimpl
        def scopefuse_lowerings(self):
            return [Lowering("Attention", "function", record)]

    scopefuse.fuse(model, target="function", plugins=[Recorder()], **options)
    terms = found[0]
    return terms and (terms.is_causal, terms.window, terms.padding and terms.padding.source.name)


def build_layer(build_bias, length="s"):
    g = Graph()
    x = g.input("x", ["b", length, 16])
    bias = build_bias(g, g.input("mask", ["b", length], np.int64), read_size(g, x, 1))
    return g.case(attend_to_self(g, x, lambda scores: scores + bias), feeds=[{}]).model


def fill_square(g, size, value):
    return g.Expand(value, g.Concat(*[g.Unsqueeze(size, [0])] * 2, axis=0))


def build_offsets(g, size):
    keys = create_range(g, ZERO, size)
    return keys - g.Unsqueeze(keys, [1])


def build_inverted_padding(g, mask, size):
    inverted = 1.0 - cast_to_float(g, g.Unsqueeze(mask, [1, 2]))
    return g.Where(g.Cast(inverted, to=BOOL), LOWEST, inverted)


def build_arithmetic_padding(g, mask, size):
    return (1.0 - cast_to_float(g, g.Unsqueeze(mask, [1, 2]))) * -1e4


def build_keras_mask(g, mask, size):
    ones = fill_square(g, size, np.int64(1))
    visible = g.GreaterOrEqual(g.CumSum(ones, ZERO), g.CumSum(ones, np.int64(1)))
    return (1.0 - cast_to_float(g, g.And(visible, g.Unsqueeze(g.Not(g.Equal(mask, ZERO)), [1, 2])))) * -1e9


def build_keras_hub_mask(g, mask, size):
    causal = g.Cast(g.LessOrEqual(build_offsets(g, size), ZERO), to=decoders.INT64)
    return g.Where(g.Greater(g.Min(g.Unsqueeze(mask, [1, 2]), causal), ZERO), 0.0, LOWEST)


def build_stored_triangle(matrix, g, mask, size):
    ends = g.Concat(*[g.Unsqueeze(size, [0])] * 2, axis=0)
    return g.Where(g.Slice(matrix, [0, 0], ends, [0, 1]), 0.0, LOWEST)


def build_triangle(diagonal, g, mask, size):
    return g.Trilu(fill_square(g, size, LOWEST), np.int64(diagonal))


def build_band(width, g, mask, size):
    return g.Where(g.Less(g.Abs(build_offsets(g, size)), np.int64(width)), 0.0, -np.inf)


def build_causal_with_sink_tokens(g, mask, size):
    offsets = build_offsets(g, size)
    is_near = g.Or(g.Greater(offsets, np.int64(-5000)), g.Less(create_range(g, ZERO, size), np.int64(4)))
    return g.Where(g.And(g.LessOrEqual(offsets, ZERO), is_near), 0.0, LOWEST)


def build_query_padding(g, mask, size):
    kept = g.Cast(mask, to=BOOL)
    return g.Where(g.And(g.Unsqueeze(kept, [1, 2]), g.Unsqueeze(kept, [1, 3])), 0.0, LOWEST)


TRIANGLE = np.tri(40, dtype=bool)
TRIANGLE_WITH_HOLE = TRIANGLE & (np.arange(1600).reshape(40, 40) != 1570)
MASKS = {
    "inverted padding": (build_inverted_padding, (False, None, "mask")),
    "keras": (build_keras_mask, (True, None, "mask")),
    "keras hub": (build_keras_hub_mask, (True, None, "mask")),
    "triangle": (partial(build_triangle, 1), (True, None, None)),
    "one key ahead": (partial(build_triangle, 2), (False, None, None)),
    "stored triangle": (partial(build_stored_triangle, TRIANGLE), (True, None, None)),
    "stored window": (partial(build_stored_triangle, TRIANGLE & ~np.tri(40, k=-30, dtype=bool)), (True, 30, None)),
    "band": (partial(build_band, 3), (False, None, None)),
    # These differ from a known mask only beyond the sizes or the values that a sample would have.
    "stored triangle with a hole": (partial(build_stored_triangle, TRIANGLE_WITH_HOLE), None),
    "window with sink tokens": (build_causal_with_sink_tokens, None),
    "arithmetic padding": (build_arithmetic_padding, None),
    "query padding": (build_query_padding, None),
}


@pytest.mark.parametrize("name", MASKS)
def test_terms_of_a_mask(name):
    build_bias, expected = MASKS[name]
    assert describe_mask(build_layer(build_bias)) == expected


@pytest.mark.parametrize("window", [None, 4096])
@pytest.mark.parametrize("build_mask", [decoders.build_gathered_mask, decoders.build_sliced_mask])
def test_terms_of_a_mask_over_a_cache(build_mask, window):
    g = Graph()
    model = g.case(decoders.build_decoder(g, build_mask=build_mask, window=window), feeds=[{}]).model
    assert describe_mask(model) == (True, window, "attention_mask")


def test_an_assumption_makes_arithmetic_padding_reducible():
    assert describe_mask(build_layer(build_arithmetic_padding), assume={"mask": "right-padded"}) == (
        False,
        None,
        "mask",
    )


@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
def test_a_mask_of_ones_is_dropped_and_still_checked(target):
    model = build_layer(build_arithmetic_padding)
    fused = scopefuse.fuse(model, target=target, assume={"mask": "ones"}).model
    assert [len(node.input) for node in fused.graph.node if node.op_type.endswith("Attention")] == [3]
    feed = {"x": np.random.default_rng(0).normal(size=(2, 3, 16)).astype(np.float32), "mask": np.ones((2, 3), np.int64)}
    original, session = (create_session(each.SerializeToString(), optimize=True) for each in (model, fused))
    np.testing.assert_allclose(session.run(None, feed), original.run(None, feed), atol=1e-5)
    with pytest.raises(Exception, match="mask violates the assumption ones"):
        session.run(None, feed | {"mask": feed["mask"] * 2})


@pytest.mark.parametrize(
    "assume, message", [({"other": "ones"}, "no input named 'other'"), ({"mask": "zeros"}, "ones or right-padded")]
)
def test_an_invalid_assumption_is_an_error(assume, message):
    with pytest.raises(scopefuse.ModelError, match=message):
        scopefuse.fuse(build_layer(build_arithmetic_padding), assume=assume)


def test_inequalities():
    key, query, past = (Dim.fresh() for _ in range(3))
    assert implies([past - key - 1], past + query - key)
    assert not implies([past + query - key], past - key)
    assert not may_hold(frozenset([key - query - 1, query - key]))


def test_a_mask_of_ones_is_dropped_from_the_probabilities_too():
    g = Graph()
    x, keep = g.input("x", ["b", "s", 16]), g.Unsqueeze(g.input("mask", ["b", "s"], bool), [1, 2])
    q, k, v = (project(g, x, name) for name in "qkv")
    probabilities = g.Softmax(g.Where(keep, q @ g.Transpose(k, perm=[0, 1, 3, 2]), -1e9), axis=-1)
    model = g.case(g.Where(keep, probabilities, 0.0) @ v, feeds=[{}]).model
    fused = scopefuse.fuse(model, assume={"mask": "ones"}).model
    assert [len(node.input) for node in fused.graph.node if node.op_type == "Attention"] == [3]
