"""Layers that differ in one constant share their search and their guards, and each value is still evaluated."""

import numpy as np
import pytest

import scopefuse
from scopefuse import Lowering, formula, hookimpl
from scopefuse.backend import driver
from scopefuse.fusion import checks
from scopefuse.fusion.formula import Formula
from scopefuse.graph.families import INDIVIDUAL_MEMBER_COUNT
from scopefuse.testing import build

CAPS = [4.25 + 0.25 * index for index in range(12)]


@formula("SoftCap", around={"tanh"})
def soft_cap(x, *, cap: float):
    return cap * np.tanh(x / cap)


def build_soft_caps(caps, factors=None):
    def add_layers(x, w):
        for cap, factor in zip(caps, factors or caps, strict=True):
            x = (np.tanh(x / cap) * factor) @ w
        return x

    return build(add_layers, "onnx", x=(3, 8), w=(8, 8))


def list_caps(fused):
    return [result.attrs["cap"] for result in fused.graphs[0].results]


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or original(*args))
    return calls


def test_each_norm_keeps_its_epsilon_and_few_are_searched_or_verified_in_full(monkeypatch):
    epsilons = [float(np.float32(1e-5 * (1 + index / 40))) for index in range(20)]

    def add_layers(x, w):
        for epsilon in epsilons:
            centered = x - x.mean(-1, keepdims=True)
            x = (centered / np.sqrt((centered * centered).mean(-1, keepdims=True) + epsilon)) @ w
        return x

    searches = count_calls(monkeypatch, Formula, "_search")
    verifications = [count_calls(monkeypatch, checks, "verify_op"), count_calls(monkeypatch, driver, "verify_lowering")]
    fused = scopefuse.fuse(build(add_layers, "onnx", x=(2, 3, 8), w=(8, 8)))
    norms = [node for node in fused.model.graph.node if node.op_type == "LayerNormalization"]
    assert [next(a.f for a in node.attribute if a.name == "epsilon") for node in norms] == epsilons
    # The first and the last layer have other search windows.
    assert sum(search[0].name == "layer_norm" for search in searches) <= INDIVIDUAL_MEMBER_COUNT + 2
    assert [len(calls) for calls in verifications] == [INDIVIDUAL_MEMBER_COUNT] * 2


def test_a_formula_that_differs_for_some_values_matches_only_the_others():
    @formula("SoftCap", around={"tanh"})
    def piecewise(x, *, cap: float):
        return cap * np.tanh(x / cap) * (1.001 if 6 <= abs(cap) < 6.5 else 1)

    fused = scopefuse.fuse(build_soft_caps(CAPS), plugins=[piecewise])
    assert list_caps(fused) == [cap for cap in CAPS if not 6 <= cap < 6.5]


def test_a_constant_that_is_no_attribute_must_keep_its_value():
    @formula("SoftCap", around={"tanh"}, needs={"mul"})
    def scaled(x, *, cap: float):
        return 3.0 * np.tanh(x / cap)

    caps = [*CAPS[:8], CAPS[3], CAPS[4]]
    fused = scopefuse.fuse(build_soft_caps(caps, [3.0] * 8 + [3.5] * 2), plugins=[scaled])
    assert list_caps(fused) == CAPS[:8]


def test_a_match_is_found_after_mismatches_that_depend_on_the_constant():
    @formula("SoftCap", around={"tanh"}, needs={"mul"})
    def fixed(x, *, cap: float):
        return 3.75 * np.tanh(x / cap)

    factors = [2.0 + index / 64 for index in range(8)] + [3.75, 2.5]
    assert list_caps(scopefuse.fuse(build_soft_caps([5.0] * 10, factors), plugins=[fixed])) == [5.0]


@pytest.mark.parametrize("wrong_cap", [6.0, 6.75])
def test_a_lowering_that_is_wrong_for_one_value_is_refused_there(wrong_cap):
    def lower(b, x, *, cap):
        limit = b.constant(7.5 if cap == wrong_cap else cap)
        return [b.op("Mul", b.op("Tanh", b.op("Div", x, limit)), limit)]

    class Plugin:
        @hookimpl
        def scopefuse_lowerings(self):
            return [Lowering("SoftCap", "onnx", lower)]

    fused = scopefuse.fuse(build_soft_caps(CAPS), plugins=[soft_cap, Plugin()])
    assert [f.result.attrs["cap"] for f in fused.graphs[0].fusions if "not exact" in f.note] == [wrong_cap]
