"""What LinearAttention and CausalConvWithState match, and what they refuse. test_lowerings.py tests their kernels."""

from functools import partial

import numpy as np
import pytest

import scopefuse
from scopefuse.testing import assert_refuses
from scopefuse_nn.linear_attention.passes import CausalConvWithState, LinearAttention
from tests.plugins.differential import LoweringCase, create_session
from tests.plugins.nn import linear_attention_lowering_cases as cases
from tests.zoo.onnx_builder import Value


def create_model(build):
    return LoweringCase("", "", build).create_model()[0]


def find_results(build, op):
    report = scopefuse.fuse(create_model(build), target="function").report
    return [fusion.result for fusion in report.fusions if fusion.result.op == op]


def assert_same_outputs(build, **sizes):
    case = LoweringCase("", "", build, adjust_feed=cases.keep_stable)
    model, inputs = case.create_model()
    fused, feed = scopefuse.fuse(model, target="onnxruntime").model, case.create_feed(inputs, {"batch": 2, **sizes})
    assert "LinearAttention" in [node.op_type for node in fused.graph.node]
    expected, actual = (create_session(m.SerializeToString(), optimize=True).run(None, feed) for m in (model, fused))
    for x, y in zip(actual, expected, strict=True):
        np.testing.assert_allclose(x, y, atol=1e-5)


def test_step_takes_the_scale_of_its_query():
    (result,) = find_results(partial(cases.build_step, "gated_delta"), "LinearAttention")
    assert (result.attrs["scale"], result.attrs["layout"], result.attrs["chunk_size"]) == (0.25, "bhd", 0)


@pytest.mark.parametrize("invert", [cases.invert_by_substitution, cases.invert_by_squaring])
def test_chunks_are_matched_whatever_inverts_them(invert):
    (result,) = find_results(partial(cases.build_chunks, "gated_delta", invert=invert), "LinearAttention")
    assert (result.attrs["chunk_size"], result.attrs["truncates"]) == (4, False)


def test_wide_heads_are_verified_on_narrow_ones():
    build = partial(cases.build_chunks, "delta", head_count=64, key_size=1024, value_size=2048)
    assert find_results(build, "LinearAttention")


def test_tokens_beyond_the_unrolled_chunks_stay_zero():
    assert_same_outputs(partial(cases.build_chunks, "gated_delta", length="length"), length=11)


@pytest.mark.parametrize("length", [7, 16])
def test_chunks_beyond_the_unrolled_ones_move_into_the_batch(length):
    build = partial(cases.build_chunks, "gated_delta", length="length", folds_into_batch=True)
    assert_same_outputs(build, length=length)


@pytest.mark.parametrize("length", [7, 8])
def test_decay_of_minus_infinity_spares_its_chunk_only_at_the_end(length):
    build = partial(cases.build_chunks, "gated_delta", length="length")
    case = LoweringCase("", "", build, adjust_feed=cases.keep_stable)
    model, inputs = case.create_model()
    fused = scopefuse.fuse(model, target="onnxruntime").model
    assert "LinearAttention" in [node.op_type for node in fused.graph.node]
    sessions = [create_session(each.SerializeToString(), optimize=True) for each in (model, fused)]
    for token in range(length):
        feed = case.create_feed(inputs, {"batch": 2, "length": length})
        feed["decay"][0, 1, token] = -np.inf
        expected, actual = (session.run(None, feed) for session in sessions)
        assert np.isnan(expected[0][0, 1, token // 4 * 4]).all() == (token % 4 != 3)
        for x, y in zip(actual, expected, strict=True):
            np.testing.assert_allclose(x, y, atol=1e-5)


def test_nan_spreads_to_earlier_tokens_of_its_chunk():
    case = LoweringCase("", "", partial(cases.build_chunks, "gated_delta"), adjust_feed=cases.keep_stable)
    model, inputs = case.create_model()
    models = model, scopefuse.fuse(model, target="onnxruntime").model
    sessions = [create_session(each.SerializeToString(), optimize=True) for each in models]
    for name in ("query", "key", "value", "decay", "beta"):
        feed = case.create_feed(inputs, {"batch": 2})
        feed[name][0, 1, 6] = np.nan
        expected, actual = (session.run(None, feed) for session in sessions)
        assert np.isnan(expected[0][0, 1, 4]).all() == (name != "query")
        for x, y in zip(actual, expected, strict=True):
            np.testing.assert_allclose(x, y, atol=1e-5)


def test_heads_share_repeated_queries_and_keys():
    def build(g):
        query, key = (g.input(name, ("batch", 2, 8)) for name in ("query", "key"))
        query, key = (g.Reshape(g.Expand(g.Unsqueeze(x, [2]), [1, 1, 3, 1]), [0, 6, 8]) for x in (query, key))
        value = g.Unsqueeze(g.input("value", ("batch", 6, 4)), [2])
        state = g.input("state", ("batch", 6, 8, 4)) + g.Unsqueeze(key, [3]) @ value
        return {"y": g.Squeeze(g.Unsqueeze(query, [2]) @ state, [2]), "present": state}

    (result,) = find_results(build, "LinearAttention")
    assert sum("Expand" in name for name in result.nodes) == 2
    assert_same_outputs(build)


@pytest.mark.parametrize(
    "build",
    [
        partial(cases.build_step, "gated_delta", reads_old_state=True),
        partial(cases.build_chunks, "gated_delta", window=3),
        partial(cases.build_chunks, "gated_delta", invert=lambda g, lower, size: lower + np.eye(size, dtype=g.dtype)),
    ],
    ids=["old state", "window", "approximate inverse"],
)
def test_refuses_other_recurrences(build):
    assert_refuses(LinearAttention, create_model(build))


def guard_scan(g, *, skipped_length=0, keeps_state=True):
    """Return the outputs of an If around a Scan, as in the function body of ONNX's op."""
    shapes = [("batch", 4, 8, 6), ("length", "batch", 4, 6)]
    names = ("query", "key", "value", "decay", "beta", "state")
    cases.build_loop(g)
    scan = next(node for node in g.nodes if node.op_type == "Scan")
    del g.nodes[list(g.nodes).index(scan) :]
    query, *_, state = (Value(g, name) for name in names)
    batch_size, length = (g.Slice(g.Shape(query), [axis], [axis + 1]) for axis in (0, 1))

    def run_scan():
        g.nodes.append(scan)
        return [(Value(g, name), (shape, g.dtype)) for name, shape in zip(scan.output, shapes, strict=True)]

    def skip_scan():
        empty = g.ConstantOfShape(g.Concat(length, batch_size, [4, 6], axis=0))
        results = g.Identity(state) if keeps_state else g.Neg(state), empty
        return [(value, (shape, g.dtype)) for value, shape in zip(results, shapes, strict=True)]

    branches = {"then_branch": g.subgraph("then", skip_scan), "else_branch": g.subgraph("else", run_scan)}
    present, y = cases.add_node(g, "If", 2, g.Equal(g.Squeeze(length), np.int64(skipped_length)), **branches)
    return {"y": y, "present": present}


@pytest.mark.parametrize(
    "options, is_fused", [({}, True), ({"skipped_length": 1}, False), ({"keeps_state": False}, False)]
)
def test_guard_of_an_empty_sequence_is_fused_with_its_loop(options, is_fused):
    results = find_results(partial(guard_scan, **options), "LinearAttention")
    assert ["/If" in result.nodes for result in results] == [is_fused]


@pytest.mark.parametrize(
    "options", [{"op": "Loop", "length": 5, "trip_count": 4}, {"step": lambda g, x: g.Clip(x, -50.0, 50.0)}]
)
def test_refuses_other_loops(options):
    results = find_results(partial(cases.build_loop, **options), "LinearAttention")
    assert all(result.attrs["layout"] == "bhd" for result in results)


def test_scan_and_its_transposes_become_one_standard_op():
    model = scopefuse.fuse(create_model(cases.build_loop), target="onnx-standard").model
    assert [node.op_type for node in model.graph.node if node.op_type not in ("Constant", "Reshape")] == [
        "LinearAttention"
    ]


def test_refuses_a_slice_that_narrow_heads_would_hide():
    def build(g):
        query, key, value, _, _, state = cases.add_inputs(g, "linear", ("batch", 2), 64, 32)
        state = state + g.Unsqueeze(key, [3]) * g.Unsqueeze(value, [2])
        rows, column = (g.Slice(x, [0], [48], [2]) for x in (state, g.Unsqueeze(query, [3])))
        return g.ReduceSum(rows * column, [2], keepdims=0)

    assert_refuses(LinearAttention, create_model(build))


def test_rolled_window_is_a_convolution():
    def build(g):
        window = g.Concat(
            g.Slice(g.input("state", ("batch", 16, 4)), [1], [4], [2]), g.input("x", ("batch", 16, 1)), axis=2
        )
        y = g.ReduceSum(window * g.weight("weight", (16, 4)), [2], keepdims=0) + g.weight("bias", (16,))
        return {"y": y * g.Sigmoid(y), "present": window}

    (result,) = find_results(build, "CausalConvWithState")
    assert result.attrs == {"dilation": 1, "activation": "silu", "squeezes": True}
    assert len(result.outputs) == 2


@pytest.mark.parametrize("pads, start, end", [([3, 3], 1, -2), ([3, 0], 0, 100)], ids=["lookahead", "length limit"])
def test_refuses_other_convolutions(pads, start, end):
    def build(g):
        x = g.input("x", ("batch", 16, "length"))
        return g.Slice(g.Conv(x, g.weight("weight", (16, 1, 4)), group=16, pads=pads), [start], [end], [2])

    assert_refuses(CausalConvWithState, create_model(build))
