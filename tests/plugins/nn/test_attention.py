import numpy as np
import pytest

import scopefuse
from scopefuse import FusionScopesResult, ScopePass
from scopefuse_nn.attention.search import Attention
from tests.plugins.nn.judge import TARGETS, fuse_everywhere, types
from tests.zoo.onnx_builder import Graph

HEADS, DEPTH = 4, 8
LOWEST = float(np.finfo(np.float32).min)
# Right padding, left padding, holes, and nothing at all.
KEEP = np.array([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [1, 0, 1, 0, 1], [0, 0, 0, 0, 0]], bool)


def create_feeds(g, queries=3, keep=KEEP):
    rng = np.random.default_rng(0)
    sizes = {"b": len(keep), "t": queries, "s": keep.shape[1], "past": 2}
    feed = {}
    for name, (shape, dtype) in g.inputs.items():
        shape = [sizes.get(size, size) for size in shape]
        feed[name] = keep.reshape(shape) if name == "keep" else rng.normal(size=shape).astype(dtype)
    return [feed]


def split_heads(g, name, length, heads=HEADS, depth=DEPTH, perm=(0, 2, 1, 3)):
    """In a graph that has the input x, a tensor of length s is a projection of it."""
    if length == "s" and "x" in g.inputs:
        x = g.input("x", ["b", "s", 6]) @ g.weight(name, (6, heads * depth))
    else:
        x = g.input(name, ["b", length, heads * depth])
    return g.Transpose(g.Reshape(x, [0, 0, heads, depth]), perm=perm)


def merge_heads(g, x):
    return g.Reshape(g.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, -1])


def attend(g, on_scores, on_probabilities=lambda p: p):
    scores = split_heads(g, "q", "t") @ split_heads(g, "k", "s", perm=(0, 2, 3, 1)) * 0.35
    return merge_heads(g, on_probabilities(g.Softmax(on_scores(scores), axis=-1)) @ split_heads(g, "v", "s"))


def add_keep(g):
    return g.input("keep", ["b", 1, 1, "s"], bool)


def add_causal_mask(g):
    return g.constant(np.tril(np.ones((3, 5), bool), 2))


def add_position_bias(g):
    return g.weight("positions", (HEADS, 3, 5))


def create_nan_guard(g):
    return lambda p: g.Where(g.IsNaN(p), 0.0, p)


EXACT_IN_KERNELS = {
    "no mask": lambda g: attend(g, lambda s: s),
    "add -1e4": lambda g: attend(g, lambda s: s + g.Where(add_keep(g), 0.0, -1e4)),
    "add lowest": lambda g: attend(g, lambda s: s + g.Where(add_keep(g), 0.0, LOWEST)),
    "subtract": lambda g: attend(g, lambda s: s - g.Where(add_keep(g), 0.0, 1e9)),
    "add -inf, guarded": lambda g: attend(g, lambda s: s + g.Where(add_keep(g), 0.0, -np.inf), create_nan_guard(g)),
    "add -inf, floored": lambda g: attend(g, lambda s: g.Max(s + g.Where(add_keep(g), 0.0, -np.inf), LOWEST)),
    "mild fill": lambda g: attend(g, lambda s: g.Where(add_keep(g), s, -5.0)),
    "select -1e4": lambda g: attend(g, lambda s: g.Where(add_keep(g), s, -1e4)),
    "select lowest": lambda g: attend(g, lambda s: g.Where(g.Not(add_keep(g)), LOWEST, s)),
    "select twice": lambda g: attend(g, lambda s: g.Where(add_keep(g), g.Where(add_causal_mask(g), s, -1e31), -1e31)),
    "select, add": lambda g: attend(
        g, lambda s: g.Where(add_causal_mask(g), s, LOWEST) + g.Where(add_keep(g), 0.0, LOWEST)
    ),
    "bias, select": lambda g: attend(g, lambda s: g.Where(add_keep(g), s + add_position_bias(g), -1e9)),
    "bias, scale": lambda g: attend(g, lambda s: (s + add_position_bias(g)) / 3.0),
    "select again": lambda g: attend(
        g, lambda s: g.Where(add_keep(g), s, -1e9), lambda p: g.Where(add_keep(g), p, 0.0)
    ),
    "multiply again": lambda g: attend(
        g, lambda s: g.Where(add_keep(g), s, -1e9), lambda p: p * g.Cast(add_keep(g), to=1)
    ),
    "temperature": lambda g: attend(g, lambda s: s * g.weight("temperature", (HEADS, 1, 1), 1.0)),
    "stabilized": lambda g: attend(g, lambda s: s - g.ReduceMax(s, axes=[-1])),
    "rescaled probabilities": lambda g: attend(g, lambda s: s, lambda p: p * 0.5),
}
NO_EXACT_KERNEL = {
    "mild causal fill": lambda g: attend(g, lambda s: g.Where(add_causal_mask(g), s, -5.0)),
    "finite fills meet": lambda g: attend(
        g, lambda s: g.Where(add_causal_mask(g), s, -1e4) + g.Where(add_keep(g), 0.0, -1e4)
    ),
    "mask, then fill": lambda g: attend(
        g, lambda s: g.Where(add_causal_mask(g), s + g.Where(add_keep(g), 0.0, -1e4), -1e4)
    ),
    "multiplied scores": lambda g: attend(g, lambda s: s * g.input("gate", ["b", 1, "t", "s"])),
    "other mask after": lambda g: attend(
        g, lambda s: g.Where(add_keep(g), s, -1e9), lambda p: g.Where(add_causal_mask(g), p, 0.0)
    ),
}


@pytest.mark.parametrize("name", [*EXACT_IN_KERNELS, *NO_EXACT_KERNEL])
@pytest.mark.usefixtures("ignore_attention_costs")
def test_masks_give_the_same_values_on_every_row(name):
    g = Graph()
    case = g.case((EXACT_IN_KERNELS | NO_EXACT_KERNEL)[name](g), feeds=create_feeds(g))
    model, _ = fuse_everywhere(case, "Attention", **({} if name in EXACT_IN_KERNELS else {"native": ()}))
    assert ("Softmax" in types(model)) == (name in NO_EXACT_KERNEL)


def test_hand_written_softmax():
    g = Graph()
    scores = split_heads(g, "q", "t") @ split_heads(g, "k", "s", perm=(0, 2, 3, 1))
    powers = g.Exp(scores - g.ReduceMax(scores, axes=[-1]))
    y = merge_heads(g, powers / g.ReduceSum(powers, [-1]) @ split_heads(g, "v", "s"))
    fuse_everywhere(g.case(y, feeds=create_feeds(g)), "Attention")


def repeat_heads(g, name, length, kv_heads, interleave):
    x = split_heads(g, name, length, kv_heads)
    times = HEADS // kv_heads
    if not interleave:
        return g.Tile(x, [1, times, 1, 1])
    return g.Reshape(g.Expand(g.Unsqueeze(x, [2]), [1, 1, times, 1, 1]), [0, HEADS, -1, DEPTH])


@pytest.mark.parametrize("kv_heads, interleave", [(2, True), (2, False), (1, True)])
@pytest.mark.parametrize("length, kernel", [("t", "MultiHeadAttention"), ("s", "GroupQueryAttention")])
def test_grouped_heads_are_not_repeated(kv_heads, interleave, length, kernel):
    g = Graph()
    g.input("x", ["b", "s", 6])
    k, v = (repeat_heads(g, name, "s", kv_heads, interleave) for name in "kv")
    scores = split_heads(g, "q", length) @ g.Transpose(k, perm=[0, 1, 3, 2]) + g.Where(add_keep(g), 0.0, LOWEST)
    case = g.case(merge_heads(g, g.Softmax(scores, axis=-1) @ v), feeds=create_feeds(g))
    model, report = fuse_everywhere(case, "Attention")
    sizes = report.results[0].attrs["sizes"]
    assert (sizes.get("h", 1), sizes["g"], sizes["d"]) == (kv_heads, HEADS // kv_heads, DEPTH)
    assert "Tile" not in types(model)
    assert kernel in types(scopefuse.fuse(case.model, target="onnxruntime").model)


def test_soft_cap_comes_before_the_mask():
    g = Graph()
    g.input("x", ["b", "s", 6])
    scores = split_heads(g, "q", "s") @ split_heads(g, "k", "s", perm=(0, 2, 3, 1)) * 0.5
    probabilities = g.Softmax(g.Tanh(scores / 2.0) * 2.0 + g.Where(add_keep(g), 0.0, LOWEST), axis=-1)
    _, report = fuse_everywhere(
        g.case(merge_heads(g, probabilities @ split_heads(g, "v", "s")), feeds=create_feeds(g)), "Attention"
    )
    assert (report.results[0].attrs["scale"], report.results[0].attrs["softcap"]) == (0.5, 2.0)


@pytest.mark.parametrize(
    "q, k, v, scores, output",
    [
        ("bthd", "bshd", "bshe", "bhts", "bthe"),
        ("tbhd", "sbhd", "sbhe", "bhts", "tbhe"),
        ("bhdt", "bhds", "bhes", "bhst", "bhet"),
        ("bthgd", "bshd", "bshe", "bhgts", "bthge"),
        ("bthd", "bsd", "bse", "bhts", "bthe"),
        ("btd", "bsd", "bse", "bts", "bte"),
        ("td", "sd", "se", "ts", "te"),
        ("bhd", "bshd", "bshe", "bhs", "bhe"),
        ("thd", "bshd", "bshe", "bhts", "bthe"),
        ("bthd", "shd", "she", "bhts", "bthe"),
        ("bwthd", "bwshd", "bwshe", "bwhts", "bwthe"),
    ],
)
def test_any_layout(q, k, v, scores, output):
    g = Graph()
    sizes = {"h": 2, "g": 3, "d": 8, "e": 6, "w": 7}
    q_, k_, v_ = (g.input(name, [sizes.get(c, c) for c in axes]) for name, axes in zip("qkv", (q, k, v), strict=True))
    probabilities = g.Softmax(g.Einsum(k_, q_, equation=f"{k},{q}->{scores}"), axis=scores.index("s"))
    y = g.Einsum(probabilities, v_, equation=f"{scores},{v}->{output}")
    saves_transposes = q not in ("bhdt", "btd", "bhd")
    fuse_everywhere(g.case(y, feeds=create_feeds(g)), "Attention", native=TARGETS[: 2 * saves_transposes])


def test_one_tensor_as_queries_keys_and_values():
    g = Graph()
    x = g.input("x", ["b", "s", 8])
    y = g.Softmax(x @ g.Transpose(x, perm=[0, 2, 1]), axis=-1) @ x
    fuse_everywhere(g.case(y, feeds=create_feeds(g)), "Attention")


def test_a_dynamic_mask_axis_may_be_one():
    g = Graph()
    case = g.case(attend(g, lambda s: s + g.input("bias", ["one", "also", "or_t", "s"])), feeds=[{}])
    g.inputs["bias"] = ([1, 1, 1, "s"], np.float32)
    case.feeds = create_feeds(g)
    fuse_everywhere(case, "Attention")


def test_large_static_shapes_are_verified_at_small_sizes():
    g = Graph()
    q, k, v = (g.input(name, [8, 32, 8192, 128]) for name in "qkv")
    y = g.Softmax(q @ g.Transpose(k, perm=[0, 1, 3, 2]), axis=-1) @ v
    (result,) = scopefuse.fuse(g.case(y, feeds=[{}]).model).report.results
    assert result.attrs["sizes"] == {"b": 8, "h": 32, "t": 8192, "s": 8192, "d": 128, "e": 128}


def test_externally_used_probabilities_become_an_output():
    g, seen = Graph(), []
    y = attend(g, lambda s: s, lambda p: seen.append(p) or p)
    _, report = fuse_everywhere(g.case({"y": y, "p": seen[0]}, feeds=create_feeds(g)), "Attention", native=())
    assert len(report.results[0].attrs["output_layouts"]) == 2


def mix_heads(g, x):
    return g.Einsum(x, g.weight("mixing", (HEADS, HEADS)), equation="bhts,hg->bgts")


@pytest.mark.parametrize(
    "on_scores, on_probabilities, reason",
    [
        (lambda g, s: g.Relu(s), lambda g, p: p, "the scores come from Relu"),
        (lambda g, s: s, lambda g, p: g.Relu(p), "the probabilities go through Relu"),
        (lambda g, s: s, lambda g, p: p + 1e-6, "the probabilities go through Add"),
        (mix_heads, lambda g, p: p, "the scores come from a dense layer, /Einsum"),
        (mix_heads, mix_heads, "the probabilities go through Einsum"),
        (lambda g, s: 1.0 - s, lambda g, p: p, "the second operand of Sub"),
        (lambda g, s: g.Where(g.Greater(s, 0.0), s, -9.0), lambda g, p: p, "computes a mask or the values from"),
        (lambda g, s: s, lambda g, p: p * p, "computes a mask or the values from"),
        (lambda g, s: g.Tanh(s + add_position_bias(g)), lambda g, p: p, "capped after they are masked"),
        (lambda g, s: g.Cast(g.Cast(s, to=10), to=1), lambda g, p: p, "rounds to float16"),
        (lambda g, s: s - g.ReduceMax(s, axes=[-2]), lambda g, p: p, "differs from Attention"),
    ],
)
def test_mutants_are_refused_with_a_reason(on_scores, on_probabilities, reason):
    g = Graph()
    y = attend(g, lambda s: on_scores(g, s), lambda p: on_probabilities(g, p))
    report = scopefuse.fuse(g.case(y, feeds=[{}]).model).report
    assert not report.fusions
    assert any(reason in refusal.reason for refusal in report.refusals if refusal.pass_name == "attention")


def test_a_result_with_a_wrong_scale_is_refused():
    class WrongScalePass(ScopePass):
        def run(self, graph):
            for result in Attention().run(graph):
                yield FusionScopesResult(**result.model_dump() | {"attrs": result.attrs | {"scale": 0.351}})

    g = Graph()
    model = g.case(attend(g, lambda s: s), feeds=[{}]).model
    report = scopefuse.fuse(model, plugins=[WrongScalePass()], disable=["attention"]).report
    assert not report.fusions
    assert "differs from Attention" in report.refusals[0].reason


def test_dropout_in_inference_mode():
    g = Graph()
    y = attend(g, lambda s: s, lambda p: g.Dropout(p, 0.1, np.bool_(False)))
    fuse_everywhere(g.case(y, feeds=create_feeds(g)), "Attention")


def test_mask_from_the_static_shape_of_the_scores():
    def mask_scores(scores):
        keys = g.Range(np.int64(0), g.Gather(g.Shape(scores), np.int64(3)), np.int64(1))
        return g.Where(g.GreaterOrEqual(g.Unsqueeze(keys, [1]), keys), scores, -np.inf)

    g = Graph()
    q, k, v = (split_heads(g, name, 5) for name in "qkv")
    y = merge_heads(g, g.Softmax(mask_scores(q @ g.Transpose(k, perm=[0, 1, 3, 2])), axis=-1) @ v)
    fuse_everywhere(g.case(y, feeds=create_feeds(g)), "Attention")
