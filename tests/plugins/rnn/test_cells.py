"""Cells and unrolled layers in ONNX models, as exporters write them."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import scopefuse
from scopefuse import ScopePass
from scopefuse_rnn.passes import RecurrentCell
from tests.zoo import run
from tests.zoo.data import noise

UNITS, WIDTH = 4, 3


class Graph:
    """Nodes without names or scopes: only what they compute can tell."""

    def __init__(self):
        self.nodes, self.weights = [], {}

    def __call__(self, op, *inputs, outputs=1, **attrs):
        names = [f"t{len(self.nodes)}_{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(op, inputs, names, **attrs))
        return names[0] if outputs == 1 else names

    def constant(self, name, value):
        self.weights[name] = numpy_helper.from_array(np.asarray(value, np.float32), name)
        return name

    def linear(self, name, x, width, gates):
        kernel = self.constant(f"{name}.w", noise(name, [gates * UNITS, width], 0.7, 0.0, np.float32))
        bias = self.constant(f"{name}.b", noise(name + "b", [gates * UNITS], 0.7, 0.0, np.float32))
        return self("Gemm", x, kernel, bias, transB=1)

    def model(self, *outputs, batch="batch"):
        shapes = {"x": ["rows", WIDTH], "h": [batch, UNITS], "c": [batch, UNITS]}
        inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items()]
        results = [helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, UNITS]) for name in outputs]
        graph = helper.make_graph(self.nodes, "cell", inputs, results, self.weights.values())
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)


def lstm(g, x, h, c, name="", **options):
    return gated(g, g("Add", g.linear(name + "ih", x, WIDTH, 4), g.linear(name + "hh", h, UNITS, 4)), c, **options)


def gated(g, total, c, order="ifgo", gate_activation="Sigmoid", activate_state=lambda g, c: g("Tanh", c)):
    gates = dict(zip(order, g("Split", total, axis=1, outputs=4), strict=True))
    i, f, o = (g(gate_activation, gates[each]) for each in "ifo")
    c = g("Add", g("Mul", g("Tanh", gates["g"]), i), g("Mul", c, f))
    return g("Mul", o, activate_state(g, c)), c


def gru(g, x, h, blend=lambda g, z, n, h: g("Add", n, g("Mul", z, g("Sub", h, n)))):
    xr, xz, xn = g("Split", g.linear("ih", x, WIDTH, 3), axis=1, outputs=3)
    hr, hz, hn = g("Split", g.linear("hh", h, UNITS, 3), axis=1, outputs=3)
    r, z = g("Sigmoid", g("Add", xr, hr)), g("Sigmoid", g("Add", hz, xz))
    return blend(g, z, g("Tanh", g("Add", xn, g("Mul", hn, r))), h)


def fuse_and_list_ops(model):
    """Also checks the values, with x broadcast along the batch too."""
    fused = scopefuse.fuse(model, target="onnxruntime").model
    onnx.checker.check_model(fused)
    outputs = [each.name for each in model.graph.output]
    for rows in (5, 1):
        shapes = {"x": [rows, WIDTH], "h": [5, UNITS], "c": [5, UNITS]}
        feed = {name: noise(name, shape, 2.0, 0.0, np.float32) for name, shape in shapes.items()}
        for actual, expected in zip(run(fused, feed, outputs), run(model, feed, outputs), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)
    return [node.op_type for node in fused.graph.node if node.op_type in ("LSTM", "GRU", "Gemm")]


@pytest.mark.parametrize("order", ["ifgo", "igfo", "ofig", "gofi"])
@pytest.mark.parametrize("gate_activation", ["Sigmoid", "Softsign"])
def test_an_lstm_cell_becomes_one_step_in_any_gate_order(order, gate_activation):
    g = Graph()
    assert fuse_and_list_ops(
        g.model(*lstm(g, "x", "h", "c", order=order, gate_activation=gate_activation), batch=5)
    ) == ["LSTM"]


BLENDS = {
    "from_candidate": lambda g, z, n, h: g("Add", n, g("Mul", z, g("Sub", h, n))),
    "from_state": lambda g, z, n, h: g("Sub", h, g("Mul", g("Sub", h, n), z)),
    "weighted": lambda g, z, n, h: g("Add", g("Mul", g("Sub", g.constant("one", 1), z), h), g("Mul", n, z)),
}


@pytest.mark.parametrize("blend", BLENDS)
def test_gru_cell_with_a_finite_state_becomes_one_step_however_it_blends(blend):
    g = Graph()
    assert fuse_and_list_ops(g.model(gru(g, "x", g("Tanh", "h"), BLENDS[blend]), batch=5)) == ["GRU"]


@pytest.mark.parametrize("blend", BLENDS)
def test_gru_steps_keep_the_nan_of_an_infinite_state(blend):
    g = Graph()
    first = gru(g, "x", "h", BLENDS[blend])
    model = g.model(first, gru(g, "x", first, BLENDS[blend]), batch=5)
    fused, report = scopefuse.fuse(model, target="onnxruntime")
    assert [(fusion.result.op, fusion.became) for fusion in report.fusions] == [("GRU", "onnxruntime")]
    feed = {
        name: noise(name, [5, size], 1.0, 0.0, np.float32)
        for name, size in zip("xhc", (WIDTH, UNITS, UNITS), strict=True)
    }
    feed["h"][range(5), [0, 0, 1, 2, 3]] = [np.inf, -np.inf, np.inf, -np.inf, np.inf]
    outputs = [each.name for each in model.graph.output]
    np.testing.assert_allclose(run(fused, feed, outputs), run(model, feed, outputs), atol=1e-5)


def test_a_state_may_come_from_any_arithmetic():
    g = Graph()
    scaled = g("Mul", "h", g("ReduceMean", "c", axes=[1]))
    assert scopefuse.fuse(g.model(gru(g, "x", scaled, BLENDS["weighted"]), batch=5)).report.counts == {"GRUCell": 1}


def test_one_tensor_may_be_both_x_and_h():
    g = Graph()
    total = g("Add", g.linear("ih", "h", UNITS, 4), g.linear("hh", "h", UNITS, 4))
    assert fuse_and_list_ops(g.model(*gated(g, total, "c"))) == ["LSTM"]


@pytest.mark.parametrize(("names", "count"), [("aaaa", 1), ("aabb", 2), ("abab", 4)])
def test_steps_are_one_layer_only_if_they_share_their_weights(names, count):
    g, state = Graph(), ("h", "c")
    for name in names:
        state = lstm(g, "x", *state, name=name)
    assert fuse_and_list_ops(g.model(*state)) == ["LSTM"] * count


def test_a_layer_ends_where_its_cell_state_is_live_out():
    g, states = Graph(), [("h", "c")]
    for op in ("Neg", "Abs", "Sin", "Cos"):
        states.append(lstm(g, g(op, "x"), *states[-1]))
    assert fuse_and_list_ops(g.model(states[2][1], *states[4])) == ["LSTM"] * 2


def clipped(g, c):
    return g("Tanh", g("Clip", c, g.constant("low", -1e3), g.constant("high", 1e3)))


def almost_blend(g, z, n, h):
    return g("Add", g("Mul", g("Sub", g.constant("one", 1.0001), z), n), g("Mul", h, z))


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda g: lstm(g, "x", "h", "c", activate_state=clipped), "clipped"),
        (lambda g: lstm(g, "x", "h", "c", gate_activation="Erf"), "a known activation"),
        (lambda g: [gru(g, "x", "h", almost_blend)], "differs from the GRU equations"),
    ],
)
def test_a_mutant_is_refused_with_a_reason(build, reason):
    g = Graph()
    (graph,) = scopefuse.fuse(g.model(*build(g))).graphs
    assert not graph.results
    assert any(reason in each.refusal.reason for each in graph.declined)


def test_attributes_that_misdescribe_the_members_are_refused():
    class Careless(ScopePass):
        def run(self, graph):
            for result in RecurrentCell().run(graph):
                result.attrs["directions"][0]["cells"][0]["gates"][1]["offset"] = 1.0
                yield result

    g = Graph()
    (graph,) = scopefuse.fuse(g.model(*lstm(g, "x", "h", "c")), plugins=[Careless()], disable=["recurrent_cell"]).graphs
    assert not graph.results
    assert any("not the LSTMCell that its attributes describe" in each.refusal.reason for each in graph.declined)
