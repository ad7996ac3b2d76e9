"""Layers that no shipped pass knows, written as a new user writes them."""

import numpy as np
import pytest

from scopefuse import Axes, Weight, formula, fuse, ops
from scopefuse.testing import assert_fuses, assert_refuses, build

X = {"x": ("batch", 5, 16)}
W = np.linspace(0.5, 2, 16)


def star_relu(x, *, scale: float, bias: float):
    return scale * np.maximum(x, 0) ** 2 + bias


@pytest.mark.parametrize("format", ["onnx", "tensorflow"])
@pytest.mark.parametrize("layer", [lambda x: 0.8 * x.relu() ** 2 - 0.4, lambda x: np.maximum(x, 0) ** 2 / 1.25 + -0.4])
def test_numbers_bind_negated_and_inverted_and_anchors_in_other_spellings(format, layer):
    (result,) = assert_fuses(formula("StarRelu", around="relu")(star_relu), build(layer, format, **X))
    assert result.attrs == pytest.approx({"scale": 0.8, "bias": -0.4})


def test_a_root_may_be_a_power():
    @formula("PixelNorm", around={"sqrt"})
    def pixel_norm(x, *, axes: Axes, epsilon: float):
        return x / np.sqrt((x * x).mean(axes, keepdims=True) + epsilon)

    assert_fuses(pixel_norm, build(lambda x: x * ((x * x).mean(-1, keepdims=True) + 1e-5) ** -0.5, **X))


def test_mistakes_in_a_formula_are_explained():
    def surplus(x, alpha: Weight, gain: Weight):
        return gain * np.tanh(alpha * x)

    def faulty(x, gain: Weight, *, alpha: float):
        return gain * np.tanh(alpha * x).sum(7)

    model = build(lambda x: W * np.tanh(0.5 * x), **X)
    assert_refuses(formula("DyT", around="tan_h")(surplus), model, because="names no known op")
    plain = build(lambda x: W * np.tanh(x), **X)
    assert_refuses(formula("DyT", around="tanh")(surplus), plain, because="the inputs of DyT(x, alpha, gain)")
    assert_refuses(formula("DyT", around="tanh")(faulty), model, because="axis 7 is out of bounds")


RANDOM = np.random.default_rng(0)
GATE, UP, VALUE = RANDOM.normal(size=(3, 16, 24)) / 4
DOWN = RANDOM.normal(size=(24, 16)) / 4
in_both_formats = pytest.mark.parametrize("format", ["onnx", "tensorflow"])


def gated_mlp(x, gate: Weight, up: Weight, down: Weight):
    return (x @ gate * ops.sigmoid(x @ gate) * (x @ up)) @ down


@in_both_formats
@pytest.mark.parametrize("around", [(), "sigmoid", "matmul"])
def test_matrix_products_are_inferred(format, around):
    def compute_block(x):
        return x + ((hidden := x @ GATE) * hidden.sigmoid() * (x @ UP)) @ DOWN

    model = build(lambda x: compute_block(compute_block(x)), format, **X)
    results = assert_fuses(formula("Mlp", around=around)(gated_mlp), model, count=2)
    assert [len(result.nodes) for result in results] == [6, 6]
    assert_refuses(formula("Mlp", around=around, through=())(gated_mlp), model)


def slice_last_axis(x, start, stop):
    if isinstance(x, np.ndarray):
        return x[..., start:stop]
    if x._editor.format == "onnx":
        return x.native("Slice", *(np.array([value]) for value in (start, stop, -1)))
    return x.native("Slice", np.array([0, 0, start]), np.array([-1, -1, stop - start]))


def gate_halves(x):
    half = x.shape[-1] // 2
    return slice_last_axis(x, 0, half) * np.tanh(slice_last_axis(x, half, 2 * half))


def concatenate_relus(x):
    return np.concatenate([np.maximum(x, 0), np.maximum(-x, 0)], -1)


def mix_tokens(x, weight: Weight = W[:5, None] * W[:5]):
    return np.tanh(x.transpose(0, 2, 1) @ weight).transpose(0, 2, 1)


def center(x):
    return x - x.mean(-1, keepdims=True)


def cube(x):
    return x * x * x + x


def multiply_by_erf(x):
    return x * (ops.erf(x) if isinstance(x, np.ndarray) else x.erf())


@in_both_formats
@pytest.mark.parametrize(
    ("function", "node_count"),
    [(gate_halves, 4), (concatenate_relus, 4), (mix_tokens, 4), (center, 2), (cube, 3), (multiply_by_erf, 2)],
)
def test_anchors_and_traversed_ops_are_inferred(format, function, node_count):
    model = build(lambda x: function(x * W), format, **X)
    (result,) = assert_fuses(formula("Layer")(function), model, count=1)
    assert len(result.nodes) == node_count


def add_and_normalize(x, skip):
    total = x + skip
    return total / np.sqrt((total * total).mean(-1, keepdims=True) + 0.25), total


@in_both_formats
@pytest.mark.parametrize("order", [1, -1])
def test_an_output_may_be_an_inner_tensor(format, order):
    def layer(x, skip):
        return add_and_normalize(x, skip)[::order]

    model = build(lambda x, skip: [np.tanh(y) for y in add_and_normalize(x, skip)], format, **X, skip=X["x"])
    (result,) = assert_fuses(formula("AddNorm")(layer), model, count=1)
    assert (result.outputs["div"], result.outputs["add"])[::order] == ([0], [1])


@in_both_formats
def test_outputs_may_be_siblings_with_their_own_weights(format):
    @formula("Projections")
    def project(x, query: Weight, key: Weight, value: Weight):
        return [x @ query, np.tanh(x @ key), x @ value * 3]

    def compute_outputs(x, scale=3):
        return [x @ VALUE * scale + 1, np.exp(x), np.tanh(x @ UP) - x @ GATE]

    (result,) = assert_fuses(project, build(compute_outputs, format, **X), count=1)
    assert len(result.nodes) == 5
    assert len(result.outputs) == 3
    assert_refuses(project, build(lambda x: compute_outputs(x, scale=4), format, **X))


@in_both_formats
def test_every_output_must_be_in_the_graph(format):
    @formula("SinCos", around="sin")
    def sin_cos(x, *, frequency: float):
        return np.sin(x * frequency), np.cos(x * frequency)

    (result,) = assert_fuses(sin_cos, build(lambda x: [np.cos(x * 3), np.sin(x * 3)], format, **X), count=1)
    assert (result.attrs, result.outputs) == ({"frequency": 3}, {"sin": [0], "cos": [1]})
    assert_refuses(sin_cos, build(lambda x: [np.cos(x * 2), np.sin(x * 3)], format, **X), because="of output 1")


def raise_name_error(x):
    return undefined(x)  # noqa: F821


def take_string(x, *, mode: str):
    return np.tanh(x)


def take_any_tensors(*tensors):
    return np.tanh(tensors[0])


def scale_tanh(x, *, scale: float):
    return x * np.tanh(scale * x)


@pytest.mark.parametrize(
    ("function", "keywords", "reason"),
    [
        (raise_name_error, {}, "raises for every sample input: NameError"),
        (raise_name_error, {"around": "exp"}, "raises for every sample input: NameError"),
        (take_string, {}, "attribute mode has type str"),
        (take_any_tensors, {"around": "tanh"}, "parameter tensors is variadic"),
        (scale_tanh, {}, "no value for the attribute scale"),
        (scale_tanh, {"around": "random"}, "no op with a reference implementation"),
        (scale_tanh, {"needs": "tahn"}, "`needs` names no known op"),
    ],
)
def test_a_formula_that_cannot_match_reports_why(function, keywords, reason):
    assert_refuses(formula("Layer", **keywords)(function), build(lambda x: x * np.tanh(x), **X), because=reason)


def test_an_anchor_without_a_reference_is_reported():
    model = build(lambda x: x * x.native("RandomUniformLike"), **X)
    assert_refuses(formula("Layer", around="RandomUniformLike")(cube), model, because="no reference implementation")


def test_shipped_formulas_are_not_traced(monkeypatch):
    monkeypatch.setattr("scopefuse.matching.tracing.trace_formula", None)
    assert fuse(build(lambda x: x * x.sigmoid(), **X), target="onnxruntime").report.counts == {"Silu": 1}
