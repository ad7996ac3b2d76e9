"""Inputs on which the attention and rotary kernels differ from the primitive ops, unless the lowering guards them."""

import subprocess
import sys
from functools import partial
from itertools import product

import numpy as np
import pytest

import scopefuse
from tests.plugins.nn.judge import fuse_everywhere, list_fast_path, types
from tests.zoo.onnx_builder import Graph
from tests.zoo.runtimes import assert_same_outputs, run

pytestmark = pytest.mark.usefixtures("ignore_attention_costs")

LOWEST = float(np.finfo(np.float32).min)
# Right padding, left padding and a sample without keys.
KEEP = np.array([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [0, 0, 0, 0, 0]], bool).reshape(3, 1, 1, 5)
CAUSAL = np.tril(np.ones((5, 5), bool))
BOTH_TARGETS = ("onnx", "onnxruntime")


def create_feed(g, sizes=None, **arrays):
    rng, sizes = np.random.default_rng(0), {"b": 3, "t": 5, "s": 5} | (sizes or {})
    feed = {
        name: rng.normal(size=[sizes.get(size, size) for size in shape]).astype(dtype)
        for name, (shape, dtype) in g.inputs.items()
    }
    return feed | ({"keep": KEEP} if "keep" in feed else {}) | arrays


def set_values(feed, name, index, value):
    changed = feed[name].copy()
    changed[index] = value
    return feed | {name: changed}


def add_qkv(g, query_heads=2, length="t"):
    return g.input("q", ["b", query_heads, length, 8]), *(g.input(name, ["b", 2, "s", 8]) for name in "kv")


def add_keep(g):
    return g.input("keep", ["b", 1, 1, "s"], bool)


def attend(g, q, k, v, on_scores=lambda scores: scores, *, guards_nan=False):
    probabilities = g.Softmax(on_scores(q @ g.Transpose(k, perm=[0, 1, 3, 2]) * 0.35), axis=-1)
    y = (g.Where(g.IsNaN(probabilities), 0.0, probabilities) if guards_nan else probabilities) @ v
    return g.Transpose(y, perm=[0, 2, 1, 3])


def project(g, x, name):
    return g.Transpose(g.Reshape(x @ g.weight(name, (16, 16)), [0, 0, 2, 8]), perm=[0, 2, 1, 3])


def attend_to_self(g, x, on_scores=lambda scores: scores, *, prefix="", guards_nan=False):
    y = attend(g, *(project(g, x, prefix + name) for name in "qkv"), on_scores, guards_nan=guards_nan)
    return g.Reshape(y, [0, 0, 16])


def repeat_heads(g, x):
    return g.Reshape(g.Expand(g.Unsqueeze(x, [2]), [1, 1, 2, 1, 1]), [0, 4, -1, 8])


def normalize(g, x):
    return x / g.ReduceL2(x, axes=[-1])


def get_note(report):
    return next(fusion.note for fusion in report.fusions if fusion.result.op == "Attention")


@pytest.mark.parametrize("guards_nan", [False, True])
def test_non_finite_inputs_with_a_bias(guards_nan):
    g = Graph()
    y = attend(g, *add_qkv(g), lambda scores: scores + g.input("bias", ["b", 1, "t", "s"]), guards_nan=guards_nan)
    rows = [set_values(create_feed(g), "bias", np.s_[0, 0, 1], value) for value in (-np.inf, LOWEST, np.nan, np.inf)]
    elements = [set_values(rows[0], name, (0, 1, 2, 3), value) for name in "qkv" for value in (np.nan, np.inf)]
    fuse_everywhere(g.case(y, feeds=rows + elements), "Attention")


@pytest.mark.parametrize("guards_nan", [False, True])
@pytest.mark.parametrize("fill", [-np.inf, LOWEST])
def test_self_attention_keeps_nan_and_masked_rows_without_scanning_its_output(fill, guards_nan):
    g = Graph()
    bias = g.Where(add_keep(g), 0.0, fill)
    y = attend_to_self(g, g.input("x", ["b", "s", 16]), lambda scores: scores + bias, guards_nan=guards_nan)
    feeds = [create_feed(g), *(set_values(create_feed(g), "x", (sample, 1, 0), np.nan) for sample in range(3))]
    model, _ = fuse_everywhere(g.case(y, feeds=feeds), "Attention")
    assert "IsNaN" not in types(model)


def test_two_finite_masks_can_overflow_to_a_nan_row():
    g = Graph()
    bias = g.Where(add_keep(g), 0.0, LOWEST)
    y = attend(g, *add_qkv(g), lambda scores: scores + bias + bias)
    fuse_everywhere(g.case(y, feeds=[create_feed(g)]), "Attention")


@pytest.mark.parametrize("fill", [-np.inf, LOWEST, -1e4])
def test_a_select_discards_the_nan_of_normalized_padding(fill):
    g = Graph()
    q, k, v = add_qkv(g)
    y = attend(g, normalize(g, q), normalize(g, k), v, lambda scores: g.Where(add_keep(g), scores, fill))
    feed = create_feed(g)
    feed = set_values(feed | {"k": feed["k"] * KEEP.reshape(3, 1, 5, 1)}, "q", 2, 0.0)
    fuse_everywhere(g.case(y, feeds=[feed]), "Attention")


@pytest.mark.parametrize("has_epsilon", [False, True])
def test_a_causal_select_needs_finite_keys(has_epsilon):
    g = Graph()
    q, k, v = add_qkv(g)
    k = k / g.Max(g.ReduceL2(k, axes=[-1]), 1e-6) if has_epsilon else normalize(g, k)
    y = attend(g, q, k, v, lambda scores: g.Where(CAUSAL, scores, -np.inf))
    feeds = [set_values(create_feed(g), "k", np.s_[:, :, 3], 0.0)]
    fuse_everywhere(g.case(y, feeds=feeds), "Attention", native=BOTH_TARGETS if has_epsilon else ())


def test_a_product_with_zero_keeps_nan_keys():
    g = Graph()
    keep = g.Cast(add_keep(g), to=1)
    y = attend(g, *add_qkv(g), lambda scores: scores * keep + (1.0 - keep) * -1e4)
    feeds = [create_feed(g), set_values(create_feed(g), "k", (0, 0, 4), np.nan)]
    fuse_everywhere(g.case(y, feeds=feeds), "Attention")


@pytest.mark.parametrize("is_causal", [False, True])
def test_scores_can_fall_below_a_finite_fill(is_causal):
    g = Graph()
    y = attend(g, *add_qkv(g), lambda scores: g.Where(CAUSAL if is_causal else add_keep(g), scores, -1e4))
    feed = create_feed(g)
    feeds = [feed | {"q": abs(feed["q"]) * 300, "k": abs(feed["k"]) * -300}]
    fuse_everywhere(g.case(y, feeds=feeds), "Attention")


@pytest.mark.parametrize("has_padding", [False, True])
def test_a_finite_fill_after_a_norm_is_lowered_unless_a_bias_reaches_it(has_padding):
    g = Graph()
    x = g.LayerNormalization(g.input("x", ["b", 5, 16]), g.weight("scale", (16,), 1.0))
    bias = g.Cast((g.Cast(add_keep(g), to=7) - np.int64(1)) * np.int64(10000), to=1) if has_padding else 0.0
    y = attend_to_self(g, x, lambda scores: g.Where(CAUSAL, scores + bias, -1e4))
    fuse_everywhere(g.case(y, feeds=[create_feed(g)]), "Attention", native=() if has_padding else BOTH_TARGETS)


@pytest.mark.parametrize("names", ["q", "k", "v", "qkv", "m"])
def test_a_batch_of_one_broadcasts(names):
    g = Graph()
    q, k, v = (g.input(name, [f"{name}_batch", 2, length, 8]) for name, length in zip("qkv", "tss", strict=True))
    y = attend(g, q, k, v, lambda scores: scores + g.input("m", ["m_batch", 1, "t", "s"]))
    feed = create_feed(g, {f"{name}_batch": 1 if name in names else 3 for name in "qkvm"})
    fuse_everywhere(g.case(y, feeds=[feed]), "Attention")


def test_one_memory_serves_many_beams_whose_batch_has_the_same_name():
    g = Graph()
    x, memory = g.input("x", ["b", "t", 16]), g.input("memory", ["b", "s", 16])
    y = attend(g, project(g, x, "q"), project(g, memory, "k"), project(g, memory, "v"))
    feed = create_feed(g)
    fuse_everywhere(g.case(y, feeds=[feed | {"memory": feed["memory"][:1]}]), "Attention")


def test_graph_inputs_whose_batch_has_one_name_broadcast_and_are_not_copied():
    g = Graph()
    y, feed = attend(g, *add_qkv(g)), create_feed(g)
    feeds = [feed, *(feed | {name: feed[name][:1] for name in names} for names in ("q", "k", "kv"))]
    model, _ = fuse_everywhere(g.case(y, feeds=feeds), "Attention")
    assert "Expand" not in types(model)


def test_queries_and_keys_that_share_a_size_name_can_differ():
    g = Graph()
    q, k, v = add_qkv(g, 4, "s")
    y = attend(g, q, repeat_heads(g, k), repeat_heads(g, v))
    feed = create_feed(g)
    fuse_everywhere(g.case(y, feeds=[feed | {"q": feed["q"][:, :, :3]}]), "Attention")


@pytest.mark.parametrize("axis", [0, 1])
def test_an_axis_that_depends_on_the_data_can_be_empty(axis):
    g = Graph()
    rows = g.Reshape(g.NonZero(g.input("flags", [3], bool)), [-1])
    y = attend_to_self(g, g.Gather(g.input("x", ["b", "s", 16]), rows, axis=axis))
    feeds = [create_feed(g, flags=np.array(flags, bool)) for flags in ([1, 0, 1], [0, 0, 0])]
    _, report = fuse_everywhere(g.case(y, feeds=feeds), "Attention", native=("onnxruntime",))
    assert "depends on the data" in get_note(report)


def test_an_empty_batch_does_not_abort_group_query_attention(tmp_path):
    g = Graph()
    x = g.input("x", ["b", 2, "s", 8])
    y = attend(g, g.Concat(x, x * x, axis=1), repeat_heads(g, x), repeat_heads(g, x))
    fused = scopefuse.fuse(g.case(y, feeds=[{}]).model, target="onnxruntime")
    assert "GroupQueryAttention" in types(fused.model)
    fused.save(tmp_path / "model.onnx")
    code = """import sys, numpy, onnxruntime
onnxruntime.InferenceSession(sys.argv[1]).run(None, {"x": numpy.zeros((0, 2, 5, 8), "float32")})"""
    process = subprocess.run([sys.executable, "-c", code, tmp_path / "model.onnx"], capture_output=True, text=True)
    assert process.returncode == 1
    assert "seqlens_k" in process.stderr


@pytest.mark.parametrize("shares_bias", [False, True])
def test_a_bias_is_never_expanded_per_layer(shares_bias):
    g = Graph()
    x, padding = g.input("x", ["b", 5, 16]), g.Where(add_keep(g), 0.0, -1e4)
    biases = [g.weight(f"bias{layer}", (2, 5, 5)) for layer in range(1 if shares_bias else 3)]
    for layer in range(3):
        on_scores = partial(lambda bias, scores: scores + bias + padding, biases[layer % len(biases)])
        x = attend_to_self(g, x, on_scores, prefix=str(layer))
    case = g.case(x, feeds=[create_feed(g)], atol=1e-3)
    model, _ = fuse_everywhere(case, "Attention", native=BOTH_TARGETS if shares_bias else (), count=3)
    assert (
        len({node.input[3] for node in list_fast_path(model.graph) if node.op_type == "Attention" and not node.domain})
        <= 1
    )


def test_a_cache_is_passed_as_it_is_and_the_scale_goes_on_the_queries():
    g = Graph()
    y = attend(g, project(g, g.input("x", ["b", "t", 16]), "q"), *(g.input(name, ["b", 2, "s", 8]) for name in "kv"))
    model, _ = fuse_everywhere(g.case(y, feeds=[create_feed(g, {"t": 1})]), "Attention")
    (node,) = (node for node in list_fast_path(model.graph) if node.op_type == "Attention")
    assert (node.input[1:], [(a.name, a.f) for a in node.attribute]) == (["k", "v"], [("scale", 1.0)])


def rotate(g, x, angles):
    doubled = g.Concat(angles, angles, axis=-1)
    first, second = (g.Slice(x, [start], [start + 4], [-1]) for start in (0, 4))
    return x * g.Cos(doubled) + g.Concat(g.Neg(second), first, axis=-1) * g.Sin(doubled)


@pytest.mark.parametrize("index", [np.s_[:1], np.s_[:, :, :1]])
@pytest.mark.parametrize("name", ["x", "angles"])
@pytest.mark.parametrize("head_count", [1, 2])
def test_rotary_inputs_broadcast(index, name, head_count):
    g = Graph()
    y = rotate(g, g.input("x", ["b", head_count, "t", 8]), g.input("angles", ["table_b", 1, "table_t", 4]))
    feed = create_feed(g, {"table_b": 3, "table_t": 5})
    fuse_everywhere(g.case(y, feeds=[feed | {name: feed[name][index]}]), "RoPE")


def test_a_rotated_batch_that_depends_on_the_data_can_be_empty():
    g = Graph()
    x = g.Compress(g.input("x", ["b", 2, "t", 8]), g.input("flags", [3], bool), axis=0)
    y = rotate(g, x, g.input("angles", ["t", 4]))
    fuse_everywhere(g.case(y, feeds=[create_feed(g, flags=np.zeros(3, bool))]), "RoPE", native=("onnx",))


def test_openvino_runs_grouped_heads_and_tables_of_sizes_that_it_cannot_infer():
    sys.modules["openvino_telemetry"] = None
    import openvino

    g = Graph()
    q, k, v = add_qkv(g, 4)
    # scopefuse infers the sizes of these reshapes, and OpenVINO does not.
    q, k, v, angles = (
        g.Reshape(x, g.Concat(g.Slice(g.Shape(x), [0], [3]), [-1], axis=0))
        for x in (q, k, v, g.input("angles", [1, 1, "t", 4]))
    )
    bias = g.Where(add_keep(g), 0.0, -np.inf)
    y = attend(g, rotate(g, q, angles), repeat_heads(g, k), repeat_heads(g, v), lambda scores: scores + bias)
    case = g.case(y, feeds=[create_feed(g)])
    model = scopefuse.fuse(case.model).model
    assert {"Attention", "RotaryEmbedding"} <= set(types(model))
    core = openvino.Core()
    compiled = core.compile_model(
        core.read_model(model.SerializeToString()), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    np.testing.assert_allclose(compiled(case.feeds[0])[0], run(case.model, case.feeds[0], ["y"])[0], atol=1e-5)


@pytest.mark.parametrize("has_cache", [False, True])
def test_openvino_keeps_nan_under_a_mask(has_cache):
    sys.modules["openvino_telemetry"] = None
    import openvino

    g = Graph()
    x, bias = g.input("x", ["b", "t", 16]), g.Where(add_keep(g), 0.0, LOWEST)
    q, k, v = (project(g, x, f"new_{name}") for name in "qkv")
    if has_cache:
        k, v = (g.Concat(g.input(name, ["b", 2, "past", 8]), new, axis=2) for name, new in (("k", k), ("v", v)))
    case = g.case(attend(g, q, k, v, lambda scores: scores + bias), feeds=[{}])
    model, core = scopefuse.fuse(case.model).model, openvino.Core()
    assert "Attention" in types(model)
    compiled = core.compile_model(
        core.read_model(model.SerializeToString()), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    # With a cache, each of these lengths takes another branch.
    for length, name in product((1, 3, 130), {"x", "k", "v"} & set(g.inputs)):
        feed = create_feed(
            g, {"t": length, "past": 2}, keep=np.arange(length + 2 * has_cache).reshape(1, 1, 1, -1) != 1
        )
        arrays = set_values(feed, name, (0, 0, 1), np.nan)
        np.testing.assert_allclose(compiled(arrays)[0], run(case.model, arrays, ["y"])[0], atol=1e-5)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_nan_guard_discards_non_finite_cached_keys(value):
    g = Graph()
    x = g.input("x", ["b", "t", 16])
    k, v = (g.Concat(g.input(name, ["b", 2, "s", 8]), project(g, x, f"new_{name}"), axis=2) for name in "kv")
    y = attend(g, project(g, x, "q"), k, v, guards_nan=True)
    feeds = [set_values(create_feed(g), name, (0, 1, 2, 3), value) for name in "kv"]
    fuse_everywhere(g.case(y, feeds=feeds), "Attention")


def test_scores_can_fall_below_a_fill_of_minus_1e9():
    g = Graph()
    y = attend_to_self(g, g.input("x", ["b", 5, 16]), lambda scores: g.Where(CAUSAL, scores, -1e9))
    feed = create_feed(g)
    fuse_everywhere(g.case(y, feeds=[feed, feed | {"x": feed["x"] * 1e6}]), "Attention")


@pytest.mark.parametrize(("query_count", "key_count"), [("t", 5), (1, 5), (1, 3000)])
def test_every_form_for_stored_keys_keeps_nan_and_broadcasts(query_count, key_count):
    g = Graph()
    bias = g.Where(add_keep(g), 0.0, -np.inf)
    q = project(g, g.input("x", ["b", query_count, 16]), "q")
    y = attend(g, q, *(g.input(name, ["b", 2, "s", 8]) for name in "kv"), lambda s: s + bias, guards_nan=True)
    keep = np.resize(KEEP.T, (key_count, 1, 1, 3)).T
    feeds = [create_feed(g, {"t": count, "s": key_count}, keep=keep) for count in (1, 4, 130)]
    feeds += [
        *(set_values(feed, name, (0, 1, 2, 3), np.nan) for feed in feeds for name in "kv"),
        *(feed | {"k": feed["k"][:1], "v": feed["v"][:1]} for feed in feeds),
    ]
    fuse_everywhere(g.case(y, feeds=feeds), "Attention")


def test_a_single_query_on_a_small_static_cache_keeps_its_nodes_if_the_kernel_needs_a_check():
    g = Graph()
    q, (k, v) = project(g, g.input("x", [1, 1, 16]), "q"), (g.input(name, [1, 2, 5, 8]) for name in "kv")
    y = attend(g, q, k, v, lambda scores: scores + g.input("bias", [1, 1, 1, 5]))
    _, report = fuse_everywhere(g.case(y, feeds=[create_feed(g)]), "Attention", native=("onnxruntime",))
    assert "so few keys" in get_note(report)


def test_a_small_static_layer_checks_the_output_of_a_kernel_outside_any_branch():
    g = Graph()
    q, k, v = (g.input(name, [3, 2, 5, 8]) for name in "qkv")
    y = attend(g, q, k, v, lambda scores: scores + g.input("bias", [5, 5]))
    feeds = [create_feed(g), *(set_values(create_feed(g), "bias", 1, value) for value in (-np.inf, LOWEST, np.nan))]
    model, _ = fuse_everywhere(g.case(y, feeds=feeds), "Attention")
    outer_types = [node.op_type for node in model.graph.node if node.op_type != "Constant"]
    assert outer_types[-5:] == ["Attention", "Reciprocal", "ReduceSumSquare", "Less", "If"]


def test_onnx_standard_writes_a_float64_layer_without_rounding_its_scale():
    g = Graph(dtype=np.float64)
    case = g.case(attend(g, *add_qkv(g)), feeds=[create_feed(g)])
    model = scopefuse.fuse(case.model, target="onnx-standard").model
    assert "Attention" in types(model)
    np.testing.assert_allclose(*(run(each, case.feeds[0], ["y"])[0] for each in (model, case.model)), atol=1e-12)


def test_simplification_knows_the_shape_of_a_checked_layer():
    g = Graph()
    q, k, v = (g.input(name, [3, 2, length, 8]) for name, length in zip("qkv", "tss", strict=True))

    def add_length(x, axis):
        return x + g.Cast(g.Gather(g.Shape(x), np.int64(axis)), to=1)

    case = g.case(add_length(attend(g, add_length(q, 2), k, v, guards_nan=True), 1), feeds=[create_feed(g)])
    model = scopefuse.fuse(case.model, simplify=True).model
    assert [node.op_type for node in model.graph.node][-2:] == ["If", "Add"]
    assert_same_outputs(case, model)


def test_layers_that_share_repeated_heads_read_them_unrepeated():
    g = Graph()
    x = g.input("x", ["b", "s", 16])
    k, v = (repeat_heads(g, project(g, x, name)) for name in "kv")
    transposed = g.Transpose(k, perm=[0, 1, 3, 2]) * 0.35
    for layer in range(2):
        q = g.Transpose(g.Reshape(x @ g.weight(f"q{layer}", (16, 32)), [0, 0, 4, 8]), perm=[0, 2, 1, 3])
        y = g.Transpose(g.Softmax(q @ transposed, axis=-1) @ v, perm=[0, 2, 1, 3])
        x = g.Reshape(y, [0, 0, 32]) @ g.weight(f"o{layer}", (32, 16))
    model, _ = fuse_everywhere(g.case(x, feeds=[create_feed(g)]), "Attention", count=2)
    assert "Expand" not in types(model)


def test_a_bias_that_can_overflow_needs_no_branch():
    g = Graph()
    bias = (1.0 - g.Cast(g.input("mask", ["b", 1, 1, "s"], np.int64), to=1)) * LOWEST
    y = attend_to_self(g, g.input("x", ["b", "s", 16]), lambda scores: scores + bias)
    feeds = [create_feed(g, mask=KEEP * np.array([[[[1]]], [[[value]]], [[[1]]]])) for value in (1, 2, 3)]
    model, _ = fuse_everywhere(g.case(y, feeds=feeds), "Attention")
    assert "If" not in types(model)
