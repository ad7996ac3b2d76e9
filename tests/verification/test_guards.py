"""Every guard applies to every kind of result.

Each model computes Silu with one flaw. Each kind of pass claims that the whole model is Silu, and must be refused.
"""

from itertools import pairwise

import numpy as np
import onnx
import pytest

import scopefuse
from scopefuse import FusionScopesResult, Op, Region, ScopePass, Trials, formula, ops
from scopefuse.testing import build
from tests.zoo.libraries import tf

SILU = "gate = Sigmoid(x) \n product = Mul(x, gate)"
FLAWS = {
    "other function": ("y = Mul(product, nearly_one)", "differs from"),
    "epsilon on small values": ("y = Add(product, tiny)", "differs from"),
    "narrowing cast": ("half = Cast<to = 10>(product) \n y = Cast<to = 1>(half)", "rounds to float16"),
    "uncovered branch": ("flag = Less(product, product) \n y = Where(flag, gate, product)", "every branch"),
    "NaN replaced": ("flag = IsNaN(x) \n y = Where(flag, one, product)", "on NaN"),
    "untested member": ("term = Mul(product, negligible) \n y = Add(product, term)", "untested"),
    "no reference": ("y = com.example.Unknown(product)", "no reference"),
    "random member": ("noise = RandomUniformLike(x) \n none = Mul(noise, zero) \n y = Add(product, none)", "no ref"),
}


def parse_model(body, signature="(float[4, 8] x) => (float[4, 8] y)", **constants):
    constants |= {"one": 1.0, "zero": 0.0, "nearly_one": 1.0001, "tiny": 1e-9, "negligible": 5e-7}
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 17, "com.example": 1]> g {signature} {{{body}}}'
    )
    for name, value in constants.items():
        array = np.float32(value) if isinstance(value, float) else value
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def silu(x):
    return x * ops.sigmoid(x)


def draw_inputs(region, attrs):
    return [[np.linspace(-3, 3, 32).reshape(4, 8) * scale] for scale in (1, 1e-9, 20)]


class WholeGraph(ScopePass):
    stage = -9

    def run(self, graph):
        members = [node for node in graph.graph if node.inputs]
        inputs = [node.output for node in graph.graph.inputs]
        yield self.create_result(graph, Region(members, inputs, graph.graph.outputs))

    def create_result(self, graph, region):
        return FusionScopesResult.of(region, "Claimed")


class ByOp(WholeGraph):
    ops = [Op("Claimed", silu)]


class ByTrials(WholeGraph):
    ops = [Trials("Claimed", silu, draw_inputs).op]


class ByInnerNodes(WholeGraph):
    def create_result(self, graph, region):
        result = super().create_result(graph, region)
        result.add_inner_node("gate", "sigmoid", 0)
        result.add_inner_node("product", "mul", 0, "gate", outputs=[0])
        return result


class ByFormula(WholeGraph):
    definition = formula("Claimed")(silu)
    ops = definition.ops

    def create_result(self, graph, region):
        return self.definition.fit(graph, region.members, region.outputs[0])


KINDS = [ByFormula, ByOp, ByInnerNodes, ByTrials]


def fuse_alone(model, scope_pass):
    report = scopefuse.fuse(model, plugins=[scope_pass], disable=["nn", "rnn", "detection"], target="function").report
    return [fusion.checked for fusion in report.fusions], " ".join(refusal.reason for refusal in report.refusals)


@pytest.mark.parametrize("kind", KINDS)
def test_the_flawless_model_is_accepted(kind):
    assert fuse_alone(parse_model(f"{SILU} \n y = Identity(product)"), kind()) == ([True], "")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("flaw", FLAWS)
def test_every_guard_applies_to_every_kind(flaw, kind):
    body, expected_reason = FLAWS[flaw]
    accepted, reasons = fuse_alone(parse_model(f"{SILU} \n {body}"), kind())
    assert not accepted
    assert expected_reason in reasons


TENSORFLOW_FLAWS = {
    "other function": lambda y: y * 1.0001,
    "epsilon on small values": lambda y: y + 1e-4,
    "narrowing cast": lambda y: tf.cast(tf.cast(y, tf.float16), tf.float32),
    "uncovered branch": lambda y: tf.where(y < y, y * 2, y),
    "NaN replaced": lambda y: tf.where(tf.math.is_nan(y), tf.ones_like(y), y),
    "untested member": lambda y: y + y * 5e-7,
    "random member": lambda y: y + 0 * tf.random.uniform([]),
}


def build_recurrent_cell(flaw):
    x, h, c = (tf.compat.v1.placeholder(tf.float32, [2, 8], name) for name in "xhc")
    random = np.random.default_rng(0)
    kernel, recurrent_kernel = (np.float32(random.normal(size=(8, 32))) for _ in range(2))
    i, f, candidate, o = tf.split(tf.matmul(x, kernel) + tf.matmul(h, recurrent_kernel), 4, 1)
    c = tf.identity(tf.sigmoid(f) * c + tf.sigmoid(i) * flaw(tf.tanh(candidate)), "next_c")
    return tf.sigmoid(o) * tf.tanh(c)


def build_box_decoder(flaw):
    codes, anchors = (tf.compat.v1.placeholder(tf.float32, [6, 4], name) for name in ("codes", "anchors"))
    size = anchors[:, 2:] - anchors[:, :2]
    center = anchors[:, :2] + size / 2 + codes[:, :2] / 10 * size
    size = size * flaw(tf.exp(codes[:, 2:] / 5))
    return tf.concat([center - size / 2, center + size / 2], 1)


def count_layers(build_layer, flaw):
    with tf.Graph().as_default() as graph:
        tf.identity(build_layer(flaw), "y")
    return scopefuse.fuse(graph.as_graph_def()).report.counts


@pytest.mark.parametrize(
    ("build_layer", "op"), [(build_recurrent_cell, "LSTMCell"), (build_box_decoder, "DecodeBoxes")]
)
def test_every_guard_applies_to_recurrent_and_detection_results(build_layer, op):
    assert count_layers(build_layer, lambda y: y)[op] == 1
    assert [name for name, flaw in TENSORFLOW_FLAWS.items() if count_layers(build_layer, flaw)[op]] == []


@pytest.mark.parametrize(
    ("body", "is_accepted"),
    [
        ("indices = Identity(ids)", True),
        ("indices = Min(ids, limit)", False),
        ("indices = Abs(ids)", False),
        ("extra = Div(ids, limit) \n indices = Add(ids, extra)", False),
    ],
)
def test_integer_inputs_cover_the_table(body, is_accepted):
    class Lookup(WholeGraph):
        ops = [Op("Claimed", lambda table, ids: table[ids])]

    signature = "(float[1000, 4] table, int64[2, 5] ids) => (float[2, 5, 4] y)"
    model = parse_model(f"{body} \n y = Gather(table, indices)", signature, limit=np.int64(600))
    assert fuse_alone(model, Lookup())[0] == [True] * is_accepted


def count_members(function, **options):
    return {result.op: len(result.nodes) for result in scopefuse.fuse(build(function, **options)).report.results}


def softmax(x):
    exponentials = np.exp(x - np.max(x, axis=-1, keepdims=True))
    return exponentials / np.sum(exponentials, axis=-1, keepdims=True)


@pytest.mark.parametrize("epsilon", [1e-7, 1e-12, 1e-20, 1e-30])
@pytest.mark.parametrize("combine", [np.add, np.maximum])
def test_an_epsilon_after_a_softmax_stays_outside(combine, epsilon):
    assert count_members(lambda x: np.log(combine(softmax(x), epsilon)), x=(2, 10)) == {"Softmax": 5}


@pytest.mark.parametrize("cap", [30.0, 200.0])
def test_a_soft_cap_after_a_half_precision_norm_stays_outside(cap):
    def normalize(x):
        return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + 1e-3)

    options = {"dtype": "float16", "x": (2, 4096)}
    assert count_members(lambda x: np.tanh(normalize(x) / cap) * cap, **options) == count_members(normalize, **options)


@pytest.mark.parametrize(("source", "expected"), [("x", {"RMSNorm": 1}), ("other", {})])
def test_sizes_that_share_a_name_are_not_taken_as_equal(source, expected):
    body = f"""shape = Shape({source}) \n size = Gather(shape, last) \n count = Cast<to = 1>(size)
        squares = Mul(x, x) \n total = ReduceSum(squares, axes) \n mean = Div(total, count)
        root = Sqrt(mean) \n y = Div(x, root)"""
    signature = "(float[2, length] x, float[length] other) => (float[2, length] y)"
    model = parse_model(body, signature, last=np.int64(-1), axes=np.int64([-1]))
    assert scopefuse.fuse(model, target="function").report.counts == expected


def test_trials_without_inputs_verify_nothing():
    class WithoutInputs(WholeGraph):
        ops = [Trials("Claimed", silu, lambda *_: []).op]

    accepted, reasons = fuse_alone(parse_model(f"{SILU} \n y = Identity(product)"), WithoutInputs())
    assert not accepted and "no test inputs" in reasons


def create_shift(source, count):
    """Return the nodes that shift `source` along its first axis `count` times, filling with zeros, into `shifted`."""
    names = [source, *(f"shift_{index}" for index in range(1, count)), "shifted"]
    step = "padded_{1} = Concat<axis = 0>({0}, zero_row) \n {1} = Slice(padded_{1}, start, end) \n"
    return "".join(step.format(*pair) for pair in pairwise(names))


def test_repeated_shifts_of_a_dynamic_axis_are_a_window():
    constants = {"zero_row": np.zeros((1, 8), np.float32), "start": np.array([1]), "end": np.array([2**62])}
    body = f"{SILU} \n {create_shift('x', 12)} y = Add(product, shifted)"
    model = parse_model(body, "(float[n, 8] x) => (float[n, 8] y)", **constants)
    accepted, reasons = fuse_alone(model, ByOp())
    assert not accepted
    assert "dynamic dimension" in reasons


def claim_quantization(round_steps, body):
    def quantize(x):
        return np.clip(round_steps(x / 0.25), -128, 127).astype(np.int8)

    class Quantization(WholeGraph):
        ops = [Op("Claimed", quantize)]

    model = parse_model(body, "(float[4, 8] x) => (int8[4, 8] y)", scale=0.25, zero_point=np.int8(0), offset=1e-6)
    # The quantization of NaN is undefined, and weights are not tested with it.
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros((4, 8), np.float32), "x"))
    return fuse_alone(model, Quantization())


def test_a_quantization_is_tested_on_ties():
    body = "y = QuantizeLinear(x, scale, zero_point)"
    assert claim_quantization(np.rint, body) == ([True], "")
    accepted, reasons = claim_quantization(lambda steps: np.floor(steps + 0.5), body)
    assert not accepted
    assert "ties" in reasons


def test_a_quantization_does_not_hide_a_small_term():
    body = "term = Mul(x, offset) \n total = Add(x, term) \n y = QuantizeLinear(total, scale, zero_point)"
    accepted, reasons = claim_quantization(np.rint, body)
    assert not accepted
    assert "untested" in reasons


def test_a_branch_on_float_inputs_cannot_be_exempt():
    class ExemptsEverything(WholeGraph):
        def run(self, graph):
            self.ops = [Trials("Claimed", silu, draw_inputs, exempt_nodes=set(graph.graph)).op]
            return super().run(graph)

    body = (
        "above = Greater(x, low) \n below = Less(x, high) \n flag = And(above, below) \n y = Where(flag, one, product)"
    )
    model = parse_model(f"{SILU} \n {body}", low=100.0, high=200.0)
    accepted, reasons = fuse_alone(model, ExemptsEverything())
    assert not accepted
    assert "every branch" in reasons
