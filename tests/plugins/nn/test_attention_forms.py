"""Attention that is not written as MatMul, Softmax, MatMul, or whose inner tensors are read outside."""

import numpy as np
import pytest

import scopefuse
from scopefuse import ScopefuseError
from tests.plugins.nn.judge import TARGETS, fuse_everywhere, types
from tests.plugins.nn.test_attention import DEPTH, HEADS, add_keep, attend, create_feeds, merge_heads, split_heads
from tests.zoo.onnx_builder import Graph
from tests.zoo.runtimes import assert_same_outputs


def list_reasons(report):
    return [refusal.reason for refusal in report.refusals if refusal.pass_name == "attention"]


def compute_scores(g):
    return split_heads(g, "q", "t") @ split_heads(g, "k", "s", perm=(0, 2, 3, 1)) * 0.35


def sum_scores(g):
    terms = g.Unsqueeze(split_heads(g, "q", "t"), [3]) * g.Unsqueeze(split_heads(g, "k", "s"), [2])
    return g.ReduceSum(terms * 0.35, [4], keepdims=0)


def sum_values(g, probabilities):
    return g.ReduceSum(g.Unsqueeze(split_heads(g, "v", "s"), [2]) * g.Unsqueeze(probabilities, [4]), [3], keepdims=0)


def multiply_values(g, probabilities):
    return probabilities @ split_heads(g, "v", "s")


@pytest.mark.parametrize(
    "score, weight", [(sum_scores, multiply_values), (compute_scores, sum_values), (sum_scores, sum_values)]
)
def test_multiply_and_sum(score, weight):
    g = Graph()
    y = merge_heads(g, weight(g, g.Softmax(score(g), axis=-1)))
    model, report = fuse_everywhere(g.case(y, feeds=create_feeds(g)), "Attention")
    assert report.results[0].attrs["layouts"] == ["b t hd", "b s hd", "b s he"]
    assert types(model).count("Attention") == 1


def test_multiply_and_sum_shrinks_large_static_sizes():
    g = Graph()
    q, k, v = g.input("q", [8, 4096, 1, 512]), g.input("k", [8, 1, 8192, 512]), g.input("v", [8, 1, 8192, 512])
    y = g.ReduceSum(g.Softmax(g.ReduceSum(q * k, [3]), axis=2) * v, [2])
    (result,) = scopefuse.fuse(g.case(y, feeds=[{}]).model, target="function").report.results
    assert result.attrs["sizes"] == {"b": 8, "t": 4096, "s": 8192, "d": 512, "e": 512}


@pytest.mark.parametrize("kind", ["pooling", "expectation"])
def test_other_weighted_sums_are_not_attention(kind):
    g = Graph()
    x = g.input("x", ["b", "s", 8])
    if kind == "pooling":
        y = g.ReduceSum(g.Softmax(g.ReduceSum(g.Tanh(x) * g.weight("u", (1, 1, 8)), [2]), axis=1) * x, [1])
    else:
        y = g.ReduceSum(g.Softmax(x @ g.Transpose(x, perm=[0, 2, 1])) * g.input("labels", ["b", "s", "s"]), [2])
    report = scopefuse.fuse(g.case(y, feeds=[{}]).model).report
    assert not report.fusions
    assert not list_reasons(report)


@pytest.mark.parametrize("activation", ["Sigmoid", "Relu"])
def test_another_activation_is_refused(activation):
    g = Graph()
    y = multiply_values(g, g.op(activation, compute_scores(g)) / 5.0)
    report = scopefuse.fuse(g.case(y, feeds=[{}]).model).report
    (reason,) = list_reasons(report)
    assert f"from {activation} /{activation}, not from a softmax" in reason


def exponentiate(g, *, is_stable=True):
    scores = compute_scores(g)
    return g.Exp(scores - g.ReduceMax(scores, axes=[-1]) if is_stable else scores)


@pytest.mark.parametrize(
    "normalize",
    [
        lambda g, y, total: merge_heads(g, y / total),
        lambda g, y, total: merge_heads(g, g.Reciprocal(total) * y),
        lambda g, y, total: g.Transpose(y, perm=[0, 2, 1, 3]) / g.Transpose(total, perm=[0, 2, 1, 3]),
    ],
)
def test_division_after_the_product(normalize):
    g = Graph()
    weights = exponentiate(g)
    y = normalize(g, multiply_values(g, weights), g.ReduceSum(weights, [-1]))
    model, _ = fuse_everywhere(g.case(y, feeds=create_feeds(g)), "Attention")
    assert types(model).count("Attention") == 1


def test_division_after_the_product_without_the_maximum_can_overflow():
    g = Graph()
    weights = exponentiate(g, is_stable=False)
    y = multiply_values(g, weights) / g.ReduceSum(weights, [-1])
    _, report = fuse_everywhere(g.case(y, feeds=create_feeds(g)), "Attention", native=())
    assert report.results[0].attrs["steps"] == ["naive_softmax"]


@pytest.mark.parametrize(
    "compute_divisor, reason",
    [
        (lambda g, weights: g.ReduceSum(weights, [-1]) + 1e-6, "is not exactly its sum"),
        (lambda g, weights: g.ReduceSum(weights, [-2, -1]), "does not run over the keys"),
    ],
)
def test_other_divisors_are_refused(compute_divisor, reason):
    g = Graph()
    weights = exponentiate(g)
    y = multiply_values(g, weights) / compute_divisor(g, weights)
    report = scopefuse.fuse(g.case(y, feeds=[{}]).model).report
    assert not report.fusions
    assert reason in list_reasons(report)[0]


@pytest.mark.parametrize("fill", [-np.inf, -1e4])
def test_guard_that_zeroes_masked_rows(fill):
    g = Graph()
    bias = g.Where(add_keep(g), 0.0, fill)
    is_masked = g.Equal(g.ReduceMax(bias, axes=[-1]), -np.inf)
    y = attend(g, lambda s: s + bias, lambda p: g.Where(is_masked, 0.0, p))
    fuse_everywhere(g.case(y, feeds=create_feeds(g)), "Attention")


def test_guard_of_another_bias_is_not_lowered():
    g = Graph()
    is_masked = g.Equal(g.ReduceMax(g.Where(add_keep(g), -np.inf, 0.0), axes=[-1]), -np.inf)
    y = attend(g, lambda s: s + g.Where(add_keep(g), 0.0, -np.inf), lambda p: g.Where(is_masked, 0.0, p))
    fuse_everywhere(g.case(y, feeds=create_feeds(g)), "Attention", native=())


def test_scores_that_are_read_outside_are_computed_once():
    g = Graph()
    scores = compute_scores(g)
    y = merge_heads(g, multiply_values(g, g.Softmax(scores, axis=-1)))
    case = g.case({"y": y, "scores": scores}, feeds=create_feeds(g))
    model, report = fuse_everywhere(case, "Attention", native=())
    assert "computed twice" in report.fusions[0].note
    assert model.opset_import[0].version == 17
    assert "MatMul" not in types(scopefuse.fuse(case.model, target="function").model)


@pytest.mark.parametrize("target", TARGETS)
def test_a_mask_from_the_dynamic_shape_of_the_scores_does_not_keep_them(target):
    g = Graph()
    scores = compute_scores(g)
    bias = g.Trilu(g.Expand(-1e4, g.Shape(scores)), np.int64(3))
    case = g.case(merge_heads(g, multiply_values(g, g.Softmax(scores + bias, axis=-1))), feeds=create_feeds(g))
    model, report = scopefuse.fuse(case.model, target=target)
    assert [fusion.result.op for fusion in report.fusions] == ["Attention"]
    assert types(model).count("MatMul") == (2 if report.fusions[0].became == "inline" else 0)
    assert target != "function" or report.fusions[0].became == "function"
    assert_same_outputs(case, model)


def test_a_layer_that_stays_inline_keeps_the_nodes_that_read_the_shape_of_its_scores():
    g = Graph(dtype=np.float64)
    scores = compute_scores(g)
    bias = g.Trilu(g.Expand(-1e4, g.Shape(scores)), np.int64(3))
    original = g.case(merge_heads(g, multiply_values(g, g.Softmax(scores + bias, axis=-1))), feeds=[{}]).model
    model, report = scopefuse.fuse(original)
    assert [(fusion.result.op, fusion.became) for fusion in report.fusions] == [("Attention", "inline")]
    assert sorted(map(str, model.graph.node)) == sorted(map(str, original.graph.node))


@pytest.mark.parametrize("is_relative_first", [True, False])
def test_relative_positions_are_a_bias_and_read_the_probabilities(is_relative_first):
    g = Graph()
    q, k, v = split_heads(g, "q", 5), split_heads(g, "k", 5, perm=(0, 2, 3, 1)), split_heads(g, "v", 5)
    key_table, value_table = (g.weight(name, (5, 5, DEPTH)) for name in ("key_table", "value_table"))

    def add(content, relative):
        return relative + content if is_relative_first else content + relative

    probabilities = g.Softmax(add(q @ k, g.Einsum(q, key_table, equation="bhtd,tsd->bhts")), axis=-1)
    relative_values = g.Einsum(probabilities, value_table, equation="bhts,tsd->bhtd")
    case = g.case(add(probabilities @ v, relative_values), feeds=create_feeds(g))
    _, report = fuse_everywhere(case, "Attention", native=())
    attrs = report.results[0].attrs
    assert attrs["layouts"] == ["b h t d", "b s hd", "b s he", "b h t s"]
    assert attrs["output_layouts"] == ["b h t e", "b h t s"]


def test_probabilities_before_a_mask_are_not_the_second_output():
    g = Graph()
    probabilities = g.Softmax(compute_scores(g), axis=-1)
    y = multiply_values(g, g.Where(add_keep(g), probabilities, 0.0))
    case = g.case({"y": y, "probabilities": probabilities}, feeds=create_feeds(g))
    _, report = fuse_everywhere(case, "Attention", native=())
    assert len(report.results[0].attrs["output_layouts"]) == 1


@pytest.mark.parametrize(
    "edit", [{"t": 4}, {"b": 2}, {"g": 2}, {"h": HEADS * 2}, {"h": HEADS * 2, "d": DEPTH // 2, "e": DEPTH // 2}]
)
def test_apply_refuses_false_sizes(edit):
    g = Graph()
    q, k, v = split_heads(g, "q", 3), split_heads(g, "k", "s", perm=(0, 2, 3, 1)), split_heads(g, "v", "s")
    model = g.case(merge_heads(g, g.Softmax(q @ k, axis=-1) @ v), feeds=[{}]).model
    (result,) = scopefuse.fuse(model, target="function").report.results
    assert scopefuse.apply(model, [result], target="function").report.fusions
    result.attrs["sizes"] |= edit
    with pytest.raises(ScopefuseError, match=r"`sizes` gives|differs from Attention"):
        scopefuse.apply(model, [result], target="function")
