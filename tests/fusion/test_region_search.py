"""The search primitives that plugins share."""

import numpy as np
import pytest

from scopefuse import (
    Refusal,
    compute_value_key,
    enumerate_cuts,
    find_ancestors,
    find_first_verified,
    toolkit,
    trace_consumers,
    trace_producers,
)
from scopefuse.testing import build


def build_graph(function):
    return toolkit.Editor.open(build(function, x=("batch", 16))).graph


def get_names(ports):
    return [port.node.name for port in ports]


@pytest.fixture(scope="module")
def diamond():
    def compute(x):
        shared = np.exp(x)
        x.native("Shape")
        shared.native("Shape")
        return np.tanh(np.sin(shared) + np.cos(shared))

    return build_graph(compute)


def test_backward_expansion_obeys_the_predicate_and_the_depth(diamond):
    anchors = diamond["tanh"].outputs
    assert get_names(find_ancestors(anchors, lambda node: node.op != "exp")) == ["tanh", "add", "sin", "cos", "exp"]
    assert get_names(find_ancestors(anchors, lambda _: True, depth=1)) == ["tanh", "add"]
    assert get_names(trace_producers(anchors[0], lambda node: node.op != "exp")) == ["tanh", "add", "sin", "exp"]


def test_a_chain_of_consumers_ignores_shape_readers_and_ends_at_a_fork(diamond):
    assert get_names(trace_consumers(diamond["x"].output, lambda _: True)) == ["x", "exp"]
    assert get_names(trace_consumers(diamond["sin"].output, lambda _: True, limit=1)) == ["sin", "add"]


def test_cuts_grow_by_the_latest_admitted_producer(diamond):
    def list_inputs(admits):
        return [get_names(cut.inputs) for cut in enumerate_cuts(diamond["add"].outputs, admits)]

    assert list_inputs(lambda node, _: node.pure) == [["sin", "cos"], ["sin", "exp"], ["exp"], ["x"]]
    assert list_inputs(lambda node, _: node.op in ("add", "sin")) == [["sin", "cos"], ["cos", "exp"]]


def test_the_first_near_miss_is_raised_if_no_candidate_verifies():
    def verify(name, is_near):
        if is_near is not None:
            raise Refusal(name, near=is_near)
        return name

    candidates = [("far", False), ("first", True), ("second", True)]
    assert find_first_verified(verify, [*candidates, ("match", None), ("later", None)]) == "match"
    with pytest.raises(Refusal, match="first"):
        find_first_verified(verify, candidates)


def test_value_keys_compare_computations_and_constants():
    weight = np.linspace(1, 2, 16 * 300).reshape(16, 300)
    graph = build_graph(lambda x: [np.exp(x @ w) for w in (weight, weight.copy(), weight + 1)] + [np.sin(x @ weight)])
    first, *others = map(compute_value_key, graph.outputs)
    assert [key == first for key in others] == [True, False, False]
