"""ONNX models that are easy to fuse incorrectly."""

import numpy as np
from onnx import TensorProto, helper

from .case import Registry
from .data import SEQUENCE, make_feeds, noise, runs_at
from .onnx_builder import Graph, affine, attention, gelu, layer_norm

traps = Registry("onnx")
SQUARE = ("batch", 16, 16)
LOWEST = float(np.finfo(np.float32).min)


def key_mask(g, to):
    return g.Cast(g.Unsqueeze(g.input("mask", SEQUENCE[:2], np.int64), [1, 2]), to=to)


def additive_masking(g):
    bias = (1.0 - key_mask(g, TensorProto.FLOAT)) * LOWEST
    return lambda scores: scores + bias


def unit_rms(g, x):
    return x / g.Sqrt(g.ReduceMean(x * x, axes=[-1]) + np.float32(1e-6))


@traps
def attn_fully_masked_row():
    """Masking replaces the scores, so a sample of nothing but padding averages its values."""
    g = Graph()
    x, keep = g.input(), key_mask(g, TensorProto.BOOL)
    return g.case(attention(g, x, lambda scores: g.Where(keep, scores, -1e9))[0])


@traps
def attn_left_padding():
    """Left padding and holes cannot be reduced to one length per sample."""
    g = Graph()
    x = layer_norm(g, g.input(), "before")
    y = layer_norm(g, x + attention(g, x, additive_masking(g))[0], "after")
    return g.case(y, {"LayerNorm": 2, "Attention": 1})


@traps
def attn_softmax_query_axis():
    """The softmax runs over the queries instead of the keys."""
    g = Graph()
    return g.case(attention(g, g.input(), additive_masking(g), axis=2)[0])


@traps
def custom_op_beside():
    """A norm between a vendor's op, which has no ONNX schema, and a private `Gelu` that is a softsign."""
    g = Graph()
    x = g.FusedMatMul(g.input(), g.weight("kernel", (16, 16)), alpha=0.5, domain="com.microsoft")
    case = g.case(g.Gelu(layer_norm(g, x), domain="private"), {"LayerNorm": 1}, never=("Gelu",))
    body = [helper.make_node("Softsign", ["x"], ["y"])]
    case.model.functions.append(helper.make_function("private", "Gelu", "x", "y", body, case.model.opset_import[:1]))
    return case


@traps
def empty_batch():
    """One run has no samples and one a single token, which fused kernels may refuse."""
    g = Graph()
    runs = [({"batch": batch, "length": length}, 1.0) for batch, length in ((2, 5), (0, 5), (1, 1))]
    return g.case(gelu(g, layer_norm(g, g.input())), runs=runs)


@traps
def float16_upcast():
    """The norm computes in float32, because the squares of its inputs overflow float16."""
    g = Graph(dtype=np.float16)
    with g.scope("norm"):
        unit = unit_rms(g, g.Cast(g.input(), to=TensorProto.FLOAT))
        y = g.weight("weight", (16,), 1.0) * g.Cast(unit, to=TensorProto.FLOAT16)
    return g.case(y, {"RMSNorm": 1}, atol=0.01, runs=runs_at(1.0, 900.0, 0.003))


@traps
def float64():
    """Far from zero float32 loses the signal, and few fused kernels take float64."""
    g = Graph(dtype=np.float64)
    x = layer_norm(g, g.input())
    with g.scope("act"):
        y = x * g.Sigmoid(x)
    return g.case(y, feeds=[{"x": feed["x"] + 3e5} for feed in make_feeds(g.inputs)])


@traps
def fused_name_taken():
    """Other nodes have the scope's own name and the names that a fused node might get."""
    g = Graph()
    y = layer_norm(g, g.input())
    for name in ("/ln", "ln", "/ln/LayerNorm", "ln/LayerNorm", "/ln/LayerNormalization", "/ln_1", "LayerNorm"):
        y = g.Sin(y, name=name)
    return g.case(y, {"LayerNorm": 1})


@traps
def gelu_cubic_coefficient():
    """A tanh GELU with 0.049 for 0.044715."""
    g = Graph()
    x = g.input()
    with g.scope("gelu"):
        y = 0.5 * x * (1.0 + g.Tanh((2 / np.pi) ** 0.5 * (x + 0.049 * x**3.0)))
    return g.case(y, never=("Gelu",))


@traps
def if_duplicate_names():
    """Both branches have a norm with the same node names and captured weights, but with another epsilon."""
    g = Graph()
    x, weights = g.input(), affine(g)

    def branch(name, epsilon):
        return g.subgraph(name, lambda: [(layer_norm(g, x, epsilon=epsilon, weights=weights), g.inputs["x"])])

    feeds = [feed | {"flag": np.array(flag)} for feed in make_feeds(g.inputs) for flag in (True, False)]
    y = g.If(g.input("flag", (), bool), then_branch=branch("then", 1e-5), else_branch=branch("else", 0.1))
    return g.case(y, {"LayerNorm": 2}, feeds=feeds)


@traps
def inner_tensors_escape():
    """A norm's centered value is live-out, and its mean and the attention's probabilities are outputs."""
    g, inner = Graph(), {}
    y, probabilities = attention(g, layer_norm(g, g.input(), inner=inner), additive_masking(g))
    return g.case({"y": y + inner["centered"], "mean": inner["mean"], "probabilities": probabilities})


@traps
def ln_eps_outside_root():
    """Epsilon is added after the root, which shows only at a low variance."""
    g = Graph()
    x = g.input()
    with g.scope("LayerNorm"):
        scale, bias = affine(g)
        centered = x - g.ReduceMean(x, axes=[-1])
        y = centered / (g.Sqrt(g.ReduceMean(centered**2.0, axes=[-1])) + 1e-5) * scale + bias
    return g.case(y, never=("LayerNorm", "RMSNorm"))


@traps
def ln_keepdims_off():
    """The means drop their axis, so the statistics of rows are applied to columns."""
    g = Graph()
    return g.case(layer_norm(g, g.input(shape=(16, 16)), keepdims=0))


@traps
def ln_other_axis():
    """The statistics run over axis 1, while scale and bias follow an equally long last axis."""
    g = Graph()
    return g.case(layer_norm(g, g.input(shape=SQUARE), axis=1))


@traps
def ln_reversed_sub():
    """The centering is mean - x."""
    g = Graph()
    y = layer_norm(g, g.input())
    next(node for node in g.nodes if node.op_type == "Sub").input.reverse()
    return g.case(y)


@traps
def loop_captures_inner():
    """A Loop's body contains a norm, and is the only external consumer of an outer norm's centered value."""
    g, inner = Graph(), {}
    x, flag = layer_norm(g, g.input(), "outer", inner=inner), ((), bool)

    def step(_, going, state):
        return [(g.Identity(going), flag), (layer_norm(g, state + inner["centered"], "inner"), g.inputs["x"])]

    feeds = [feed | {"trips": np.array(trips)} for feed, trips in zip(make_feeds(g.inputs), (3, 0, 1), strict=True)]
    body = g.subgraph("body", step, index=((), np.int64), going=flag, state=g.inputs["x"])
    return g.case(g.Loop(g.input("trips", (), np.int64), True, x, body=body), feeds=feeds)


@traps
def non_ascii_names():
    """Names have spaces, brackets and letters beyond ASCII, and two differ only in such letters."""
    g = Graph()
    x = layer_norm(g, g.input("größe"), "слой [0]/norm λ")
    y = layer_norm(g, gelu(g, x, "活性 (gelu)"), "слой [0]/norm β", epsilon=0.01)
    return g.case({"έξοδος": y}, {"LayerNorm": 2, "Gelu": 1})


@traps
def old_opset_softmax():
    """Before opset 13 a Softmax runs over all axes from `axis` on, so merely raising the opset changes it."""
    g = Graph(opset=11)
    return g.case(g.Softmax(layer_norm(g, g.input()), axis=1))


@traps
def overridable_initializers():
    """Scale and epsilon are initializers that are also inputs, and the later runs override them."""
    g = Graph()
    x, weights, epsilon = g.input(), affine(g), g.weight("epsilon", (), 1e-5, scale=0.0)
    first, *others = make_feeds(g.inputs)
    overrides = {"weight": noise("override", (16,)), "epsilon": np.array(0.5, np.float32)}
    for name, value in overrides.items():
        g.input(name, value.shape)
    y = layer_norm(g, x, epsilon=epsilon, weights=weights)
    return g.case(y, feeds=[first, *(feed | overrides for feed in others)])


@traps
def rms_scale_raises_rank():
    """The scale adds an axis, which the softmax after it depends on."""
    g = Graph()
    with g.scope("norm"):
        y = unit_rms(g, g.input()) * g.weight("weight", (1, 1, 1, 16), 1.0)
    return g.case(g.Softmax(y, axis=2))


@traps
def rope_strided_halves():
    """The ops of half rotation, but the two slices take the even and the odd channels."""
    g = Graph()
    x, positions = g.input(shape=("batch", 4, "length", 8)), g.input("positions", SEQUENCE[:2], np.int64)
    angles = np.outer(np.arange(32), np.tile(100.0 ** -(np.arange(4) / 4), 2)).astype(np.float32)
    cos, sin = (g.Unsqueeze(g.Gather(table(angles), positions), [1]) for table in (np.cos, np.sin))
    with g.scope("rope"):
        even, odd = (g.Slice(x, [start], [8], [3], [2]) for start in (0, 1))
        y = x * cos + g.Concat(g.Neg(odd), even, axis=-1) * sin
    return g.case(y)


@traps
def skip_ln_two_axes():
    """A residual feeds a native norm over two axes, which last-axis kernels cannot do."""
    g = Graph()
    total = g.input("x", ("batch", 6, 16)) + g.input("skip", ("batch", 6, 16))
    return g.case(g.LayerNormalization(total, *affine(g, (6, 16)), axis=1))


@traps
def twins_differ_in_epsilon():
    """Three scopes share a structure and a name prefix, and each has its own epsilon."""
    g = Graph()
    epsilons = {"ln": 1e-5, "ln_1": 1e-2, "ln_10": 1e-9}
    outputs = {f"y_{name}": layer_norm(g, g.input(f"x_{name}"), name, epsilon=e) for name, e in epsilons.items()}
    return g.case(outputs, {"LayerNorm": 3})


@traps
def unnamed_nodes():
    """Anything keyed by node name sees a single node."""
    g = Graph()
    y = gelu(g, layer_norm(g, g.input()))
    for node in g.nodes:
        node.ClearField("name")
    return g.case(y)
