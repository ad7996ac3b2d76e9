"""A layer fuses however it is spelled, and what only resembles one keeps its outputs."""

import math
import random

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import scopefuse
from tests.zoo import LAYERS, TRAPS, assert_same_outputs, onnx_builder, run
from tests.zoo.libraries import ort, tf
from tests.zoo.onnx_builder import Graph
from tests.zoo.tf_builder import graph_case, weight


class Speller:
    """Arithmetic for either format, each step of which picks one of several equivalent spellings."""

    def __init__(self, rng, ops, weight):
        self.rng, self.ops, self.weight = rng, ops, weight

    def either(self, *spellings):
        return self.rng.choice(spellings)()

    def times(self, *factors):
        first, *others = self.rng.sample(factors, len(factors))
        return math.prod(others, start=first)

    def plus(self, a, b):
        return self.either(lambda: a + b, lambda: b + a)

    def minus(self, a, b):
        return self.either(lambda: a - b, lambda: self.plus(a, self.ops["neg"](b)))

    def over(self, a, b):
        inverse = 1 / b if isinstance(b, float) else None
        return self.either(lambda: a / b, lambda: self.times(a, inverse or self.ops["reciprocal"](b)))

    def over_root(self, a, b):
        return self.either(
            lambda: self.over(a, self.ops["sqrt"](b)), lambda: self.times(a, b**-0.5), lambda: a / b**0.5
        )

    def square(self, x):
        return self.either(lambda: x * x, lambda: x**2.0)

    def mean(self, x):
        axis = self.rng.choice((-1, 2))
        return self.either(lambda: self.ops["mean"](x, axis), lambda: self.over(self.ops["sum"](x, axis), 16.0))

    def scale(self, x):
        gain = self.weight("gain", (16,))
        return self.either(lambda: x, lambda: self.times(x, gain), lambda: self.times(x, self.plus(gain, 1.0)))

    def sigmoid(self, x):
        ops = self.ops
        return self.either(
            lambda: ops["sigmoid"](x), lambda: ops["reciprocal"](self.plus(ops["exp"](ops["neg"](x)), 1.0))
        )


def rms_norm(s, x):
    return s.scale(s.over_root(x, s.plus(s.mean(s.square(x)), s.rng.choice((1e-5, 1e-3, 1e-12)))))


def layer_norm(s, x):
    y = rms_norm(s, s.minus(x, s.mean(x)))
    return s.either(lambda: y, lambda: s.plus(y, s.weight("bias", (16,))))


def erf_gelu(s, x):
    return s.times(x, 0.5, s.plus(s.ops["erf"](s.over(x, math.sqrt(2))), 1.0))


def tanh_gelu(s, x):
    cubic = s.either(lambda: s.times(x**3.0, 0.044715), lambda: s.times(x, x, x, 0.044715))
    return s.times(x, 0.5, s.plus(s.ops["tanh"](s.times(s.plus(x, cubic), math.sqrt(2 / math.pi))), 1.0))


def silu(s, x):
    return s.times(x, s.sigmoid(x))


def softmax(s, x):
    powers = s.ops["exp"](s.minus(x, s.ops["max"](x, -1)))
    return s.over(powers, s.ops["sum"](powers, 2))


FORMULAS = {
    rms_norm: "RMSNorm", layer_norm: "LayerNorm", erf_gelu: "Gelu", tanh_gelu: "Gelu", silu: "Silu", softmax: "Softmax"
}  # fmt: skip
UNARY = ("neg", "reciprocal", "sqrt", "exp", "erf", "tanh", "sigmoid")


def in_onnx(formula, rng):
    g = Graph(opset=rng.choice((13, 14, 17)))
    ops = {name: getattr(g, name.title()) for name in UNARY}
    ops["mean"], ops["max"] = (lambda x, axis, op=op: g.op(op, x, axes=[axis]) for op in ("ReduceMean", "ReduceMax"))
    ops["sum"] = lambda x, axis: g.ReduceSum(x, [axis])
    case = g.case(formula(Speller(rng, ops, g.weight), g.input()))
    read = {name for node in case.model.graph.node for name in node.input}
    for unread in [tensor for tensor in case.model.graph.initializer if tensor.name not in read]:
        case.model.graph.initializer.remove(unread)
    return case


def in_tensorflow(formula, rng):
    ops = {name: getattr(tf.math, "negative" if name == "neg" else name) for name in UNARY}
    for name in ("mean", "max", "sum"):
        ops[name] = lambda x, axis, name=name: getattr(tf, f"reduce_{name}")(x, axis, keepdims=True)
    return graph_case()(lambda x: formula(Speller(rng, ops, weight), x))()


@pytest.mark.parametrize("build", [in_onnx, in_tensorflow])
@pytest.mark.parametrize("formula", FORMULAS, ids=lambda formula: formula.__name__)
def test_any_spelling_fuses(formula, build):
    for seed in range(12 if build is in_onnx else 5):
        case = build(formula, random.Random(seed))
        model, report = scopefuse.fuse(case.model)
        assert report.counts == {FORMULAS[formula]: 1}, (seed, report.refusals)
        assert_same_outputs(case, model)


ALIKE = (
    ("Add", "Sub", "Mul", "Div", "Max", "Min"),
    ("Sqrt", "Erf", "Tanh", "Sigmoid", "Neg", "Abs", "Relu", "Identity", "Softplus", "Softsign"),
    ("ReduceMean", "ReduceMax", "ReduceL2", "ReduceSumSquare"),
    ("Softmax", "LogSoftmax"),
)


def mutate(model, rng):
    """Change one op, one wire, one axis or one constant. Says whether it did."""
    node = rng.choice(model.graph.node)
    if node.op_type == "Constant" and (value := numpy_helper.to_array(node.attribute[0].t)).dtype.kind == "f":
        with np.errstate(over="ignore"):
            changed = np.asarray(value * rng.choice((1.002, 0.9, -1, 2, 0, 100)), value.dtype)
        node.attribute[0].t.CopyFrom(numpy_helper.from_array(changed))
        return True
    if axes := [attribute for attribute in node.attribute if attribute.name in ("axis", "axes")]:
        axes[0].MergeFrom(type(axes[0])(ints=[1]) if axes[0].ints else type(axes[0])(i=1))
        return True
    if alike := next((ops for ops in ALIKE if node.op_type in ops), None):
        match rng.randrange(4) if len(node.input) == 2 else 0:
            case 1:
                node.input.reverse()
            case 2:
                node.input[1] = node.input[0]
            case _:
                node.op_type = rng.choice(alike)
    return bool(alike)


def runs(case):
    """A mutant may be no valid model."""
    errors = vars(ort.capi.onnxruntime_pybind11_state)
    try:
        return all(np.isfinite(run(case.model, feed, case.outputs)[0]).all() for feed in case.feeds)
    except errors["Fail"], errors["InvalidArgument"], errors["RuntimeException"], errors["InvalidGraph"]:
        return False


MUTATED = {formula.__name__: lambda rng, formula=formula: in_onnx(formula, rng) for formula in FORMULAS} | {
    name: lambda rng, name=name: (LAYERS | TRAPS)[name]()
    for name in ("onnx_attn_left_padding", "torch_convnet_script", "torch_decoder_cache_script")
}


@pytest.mark.parametrize("name", MUTATED)
def test_a_mutant_is_refused_or_keeps_its_outputs(name):
    judged = 0
    for seed in range(20):
        rng = random.Random(seed)
        case = MUTATED[name](rng)
        while not mutate(case.model, rng):
            pass
        if runs(case):
            judged += 1
            assert_same_outputs(case, scopefuse.fuse(case.model, target=rng.choice(("onnx", "onnxruntime"))).model)
    assert judged >= 6


@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
def test_a_negative_epsilon_keeps_its_outputs(target):
    g = Graph()
    case = g.case(onnx_builder.layer_norm(g, g.input() + g.input("skip"), epsilon=-1e-9))
    assert_same_outputs(case, scopefuse.fuse(case.model, target=target).model)


@pytest.mark.parametrize("perm", [[0, 2, 1, 7], [0, 2, 2, 3], [1, 0]])
def test_a_transpose_with_a_declared_shape_but_no_valid_order_is_refused(perm):
    model = onnx.shape_inference.infer_shapes(TRAPS["onnx_attn_left_padding"]().model)
    next(node for node in model.graph.node if node.op_type == "Transpose").attribute[0].ints[:] = perm
    assert scopefuse.fuse(model).report.counts["LayerNorm"] == 2
