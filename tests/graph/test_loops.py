"""Loops in each of TensorFlow's three forms: what `Loop` reads from them, their shapes, and wrapping them whole."""

import numpy as np
import pytest

import scopefuse
from scopefuse import FusionScopesResult, Refusal, Region, ScopePass
from scopefuse.loops import LOOP_ANCHORS, Loop, size_in
from tests.zoo import run
from tests.zoo.loop_forms import FORMS, in_form, tf

FEED = {"x:0": np.linspace(-1, 1, 24, dtype=np.float32).reshape(4, 2, 3)}


def running_sum(form, step=1, stop=None):
    def build(x):
        count = tf.shape(x)[0]
        rows, gain = tf.TensorArray(tf.float32, count).unstack(x), tf.reduce_max(x)

        def body(time, total, totals):
            total = total * 0.5 + rows.read(time) * gain
            return time + step, total, totals.write(time, total)

        def condition(time, total, _):
            return time < count if stop is None else (time < count) & (tf.reduce_sum(total) < stop)

        start = (0, tf.zeros_like(x[0]), tf.TensorArray(tf.float32, count, element_shape=[None, 3]))
        _, total, totals = tf.while_loop(condition, body, start)
        return totals.stack(), total

    return in_form(form, build, x=[None, None, 3])


class Look(ScopePass):
    def run(self, graph):
        for anchor in graph.find(*LOOP_ANCHORS):
            self.loop = Loop(anchor)
        return []


class Wrap(ScopePass):
    def run(self, graph):
        for loop in map(Loop, graph.find(*LOOP_ANCHORS)):
            (scan,), (stack,) = loop.scans, loop.stacks
            others = [port for port in Region(loop.members, [], []).live_ins if not port.facts.known]
            region = Region(loop.members, list(dict.fromkeys([scan.tensor, *others])), [stack.tensor])
            yield FusionScopesResult.of(region, "RunningSum")


def find_loop(model):
    scopefuse.fuse(model, plugins=[look := Look()], outputs=["y0", "y1"])
    return look.loop


@pytest.mark.parametrize("form", FORMS)
def test_finds_variables_scans_and_stacks(form):
    loop = find_loop(running_sum(form))
    (scan,), (stack,) = loop.scans, loop.stacks
    steps, batch, _ = scan.tensor.shape
    assert [size_in(limit) for limit in loop.limits] == [steps]
    assert scan.item.shape == (batch, 3)
    assert stack.length == stack.tensor.shape[0] == steps
    assert stack.tensor.shape[2] == 3
    assert not stack.last_only
    assert not loop.effects
    body = loop.body([], [stack.item])
    assert sorted(node.op for node in body.members if node.op != "identity") == ["add", "mul", "mul"]
    assert sum(loop.variable(port) is not None for port in body.live_ins) == 1
    assert [loop.outside(port).shape for port in body.live_ins if loop.outside(port)] == [()]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("oddity", [{"step": 2}, {"stop": 1.0}], ids=["stride", "early_exit"])
def test_only_a_plain_count_has_limits(form, oddity):
    with pytest.raises(Refusal, match="does not count up"):
        _ = find_loop(running_sum(form, **oddity)).limits


@pytest.mark.parametrize("form", FORMS)
def test_a_whole_loop_runs_inside_a_function(form):
    model = running_sum(form)
    fused, _ = scopefuse.fuse(model, plugins=[Wrap()], outputs=["y0", "y1"])
    assert [node.attr["_fused_op"].s for node in fused.node if "_fused_op" in node.attr] == [b"RunningSum"]
    assert not {"Enter", "While", "StatelessWhile"} & {node.op for node in fused.node}
    for actual, expected in zip(*(run(each, FEED, ["y0:0", "y1:0"]) for each in (fused, model)), strict=True):
        np.testing.assert_array_equal(actual, expected)
