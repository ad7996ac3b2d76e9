"""The canonical view: redundant nodes, shared statistics and function boundaries hide no layer."""

import json
from collections import Counter

import numpy as np
import onnx
import pytest

import scopefuse
from scopefuse import ScopePass
from scopefuse.testing import build
from tests.fusion.redundancy import KINDS, insert_redundancy, list_edges
from tests.plugins.nn import attention_lowering_cases, lowering_cases
from tests.zoo.data import noise
from tests.zoo.libraries import tf
from tests.zoo.runtimes import run

ALL_CASES = (*lowering_cases.CASES, *attention_lowering_cases.CASES)
CASES = {
    op: next(case for case in ALL_CASES if case.op == op)
    for op in ("LayerNorm", "GroupNorm", "BatchNorm", "Gelu", "Silu", "Softmax", "RoPE", "Attention")
}
FEED = {"x": noise("x", (2, 5, 16), 1.0)}


def fuse_and_compare(model, feed=FEED, target="function"):
    """Return the report, after checking the outputs and that applying the report gives the same model."""
    fused, report = scopefuse.fuse(model, target=target)
    onnx.checker.check_model(fused, full_check=True)
    names = [value.name for value in model.graph.output]
    for actual, expected in zip(run(fused, feed, names), run(model, feed, names), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
    assert scopefuse.apply(model, json.loads(report.model_dump_json())).model == fused
    return fused, report


@pytest.mark.parametrize("op", CASES)
def test_redundant_nodes_on_every_edge_hide_no_layer(op):
    model, inputs = CASES[op].create_model()
    feed, edges = next(CASES[op].generate_feeds(inputs))[1], list_edges(model)
    expected = [(result.op, result.attrs) for result in scopefuse.fuse(model, target="function").report.results]
    for index, kind in enumerate(KINDS):
        mutant = insert_redundancy(model, kind, edges if kind == "duplicate" else edges[index % 2 :: 1 + index % 3])
        _, report = fuse_and_compare(mutant, feed)
        assert {(result.op, str(result.attrs)) for result in report.results} == {(a, str(b)) for a, b in expected}, kind


def test_unfused_nodes_are_written_as_they_were_read():
    model = build(lambda x: (x.identity() + 1).astype("float32").relu().relu() * (x + 1), x=(2, 8))
    assert scopefuse.fuse(model).model.graph.node == model.graph.node


def test_a_result_lists_the_no_ops_inside_it():
    [result] = scopefuse.fuse(build(lambda x: x * x.identity().sigmoid().identity(), x=(2, 8))).report.results
    assert sorted(result.nodes) == ["identity", "identity_1", "mul", "sigmoid"]
    assert result.inputs == {"identity": [0], "mul": [0, None]}


def test_a_third_party_pass_sees_the_view_unless_it_opts_out():
    class CountOps(ScopePass):
        def run(self, graph):
            self.counts = Counter(node.op for node in graph.graph)
            return []

    class CountFileOps(CountOps):
        uses_canonical_view = False

    canonical, original = CountOps(), CountFileOps()
    scopefuse.fuse(build(lambda x: x.identity().tanh() + x.tanh(), x=(2, 8)), plugins=[canonical, original])
    assert (canonical.counts["identity"], canonical.counts["tanh"]) == (0, 1)
    assert (original.counts["identity"], original.counts["tanh"]) == (1, 2)


@pytest.mark.parametrize(("bound", "count"), [(0.0, 1), (1e-6, 1), (1e-4, 0)])
def test_only_a_clamp_that_never_acts_is_skipped(bound, count):
    def apply_norm(x):
        return x / np.sqrt(np.maximum((x * x).mean(-1, keepdims=True) + 1e-5, bound))

    assert fuse_and_compare(build(apply_norm, x=(2, 5, 16)))[1].counts["RMSNorm"] == count


@pytest.mark.parametrize(("second_scale", "count"), [(0.05, 1), (0.06, 0)])
def test_only_equal_dequantizations_are_one_input(second_scale, count):
    def apply_silu(x):
        codes = x.native("QuantizeLinear", 0.05, np.array(128, np.uint8))
        first, second = (codes.native("DequantizeLinear", x.constant(scale)) for scale in (0.05, second_scale))
        return first * second.sigmoid()

    assert fuse_and_compare(build(apply_silu, x=(2, 5, 16)))[1].counts["Silu"] == count


def test_a_stopped_gradient_stays_on_its_branch():
    model = build(lambda x: x.tanh() * x.native("StopGradient").tanh().sigmoid(), "tensorflow", x=(2, 8))
    assert not scopefuse.fuse(model).report.fusions


def test_expm1_is_an_anchor_where_exp_is():
    model = build(lambda x: x / (2 + (-x).native("Expm1")), "tensorflow", x=(2, 8))
    assert scopefuse.fuse(model).report.counts == {"Silu": 1}


def share_inverse_deviation(x):
    mean = x.mean(-1, keepdims=True)
    inverse = 1 / np.sqrt(np.square(x - mean).mean(-1, keepdims=True) + 1e-5)
    gains = [inverse * noise(name, (16,), 0.3, 1.0) for name in "abc"]
    return [x * gain + (noise("bias", (16,)) - mean * gain) for gain in gains]


def share_variance(x):
    centered = x - x.mean(-1, keepdims=True)
    variance = np.square(centered).mean(-1, keepdims=True)
    return [centered / np.sqrt(variance + epsilon) for epsilon in (1e-5, 1e-3, 0.1)]


@pytest.mark.parametrize("target", ["onnx", "function"])
@pytest.mark.parametrize("apply_norms", [share_inverse_deviation, share_variance])
def test_norms_that_share_statistics_are_all_fused(apply_norms, target):
    fused, report = fuse_and_compare(build(apply_norms, x=(2, 5, 16)), target=target)
    assert report.counts == {"LayerNorm": 3}
    assert "ReduceMean" not in {node.op_type for node in fused.graph.node}


def test_tensorflow_norms_that_share_statistics_are_all_fused():
    fused, report = scopefuse.fuse(model := build(share_inverse_deviation, "tensorflow", x=(2, 5, 16)))
    assert report.counts == {"LayerNorm": 3}
    actual, expected = (run(each, {"x:0": FEED["x"]}, ["y:0", "y_1:0", "y_2:0"]) for each in (fused, model))
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def test_norms_that_stay_inline_go_on_sharing_statistics():
    model = build(share_variance, dtype="float64", x=(2, 5, 16))
    fused, _ = fuse_and_compare(model, {"x": FEED["x"].astype(np.float64)}, "onnx")
    assert Counter(node.op_type for node in fused.graph.node) == Counter(node.op_type for node in model.graph.node)


SPLIT_NORM = """
<ir_version: 8, opset_import: ["": 17, "local": 1]>
main (float[batch, 5, 16] x) => (float[batch, 5, 16] y) {{
    mean, variance = local.Moments(x)
    epsilon = Constant<value = float {{1e-5}}>()
    padded = Add(variance, epsilon)
    deviation = Sqrt(padded)
    y = local.Divide(x, mean, deviation)
}}
<domain: "local", opset_import: ["": 17, "local": 1]>
Moments (x) => (mean, variance) {{
    mean = local.Mean(x)
    centered = Sub(x, mean)
    square = Mul(centered, centered)
    variance = local.Mean(square)
}}
<domain: "local", opset_import: ["": 17]>
Mean (x) => (y) {{ y = ReduceMean<axes = [-1]>(x) }}
<domain: "local", opset_import: ["": 17]>
Divide (x, mean, deviation) => (y) {{
    centered = Sub(x, mean)
    quotient = Div(centered, deviation)
    y = {}(quotient)
}}
"""


@pytest.mark.parametrize("target", ["onnx", "function"])
def test_a_norm_that_is_split_across_onnx_functions(target):
    fused, report = fuse_and_compare(onnx.parser.parse_model(SPLIT_NORM.format("Identity")), target=target)
    assert [(fusion.result.op, fusion.became) for fusion in report.fusions] == [("LayerNorm", target)]
    assert len([node for node in fused.graph.node if node.op_type != "Constant"]) == 1


def test_a_call_that_computes_more_than_the_layer_stays():
    assert not fuse_and_compare(onnx.parser.parse_model(SPLIT_NORM.format("Tanh")))[1].fusions


def test_a_norm_whose_moments_are_a_tensorflow_function():
    with tf.Graph().as_default() as graph:
        x = tf.placeholder(tf.float32, [None, 5, 16], "x")
        mean, variance = tf.function(lambda x: tf.nn.moments(x, [-1], keepdims=True), autograph=False)(x)
        tf.identity((x - mean) * tf.rsqrt(variance + 1e-5), "y")
    fused, report = scopefuse.fuse(model := graph.as_graph_def())
    assert report.counts == {"LayerNorm": 1}
    np.testing.assert_allclose(*(run(each, {"x:0": FEED["x"]}, ["y:0"])[0] for each in (fused, model)))
