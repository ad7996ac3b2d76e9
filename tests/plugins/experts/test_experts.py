"""Expert blocks are found by what they compute, and look-alikes are refused with a reason."""

from dataclasses import replace

import numpy as np
import pytest
from onnx import TensorProto

import scopefuse
from scopefuse_blocks.experts.kernel import run_kernel
from tests.plugins.differential import create_session
from tests.plugins.experts import mixtures
from tests.plugins.experts.lowering_cases import CLAMPED, enlarge
from tests.plugins.experts.mixtures import FORMS, Mixture
from tests.zoo.onnx_builder import Graph, Value
from tests.zoo.runtimes import assert_same_outputs

DISPATCHES = dict(zip(FORMS, ("gathered", "sparse", "sparse", "dense", "dense"), strict=True))


def fuse_experts(case, target="onnxruntime", count=1):
    """Return the first MoE's record and the op types of the output, which must equal the case's model."""
    model, report = scopefuse.fuse(case.model, target=target)
    fusions = [fusion for fusion in report.fusions if fusion.result.op == "MoE"]
    assert [(fusion.checked, fusion.unverified) for fusion in fusions] == [(True, "")] * count, report.refusals
    assert_same_outputs(case, model)
    return fusions[0], [node.op_type for node in model.graph.node]


def list_reasons(build):
    g = Graph()
    report = scopefuse.fuse(g.case(build(g)).model).report
    assert not any(fusion.result.op == "MoE" for fusion in report.fusions)
    return " ".join(refusal.reason for refusal in report.refusals if refusal.pass_name == "moe")


@pytest.mark.parametrize("mixture", [Mixture(packing="separate"), CLAMPED], ids=["swiglu", "clamped"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_small_experts_but_the_dense_ones_becomes_the_kernel(form, mixture):
    fusion, types = fuse_experts(replace(mixture, form=form).create_case())
    assert fusion.result.attrs["dispatch"] == DISPATCHES[form]
    if DISPATCHES[form] == "dense":
        assert (fusion.became, fusion.result.attrs["zeroed_stage"]) == ("inline", "output")
    else:
        assert (types.count("MoE"), types.count("MatMul"), types.count("Gemm")) == (1, 1, 0)


def test_attributes_describe_the_experts():
    attrs = fuse_experts(CLAMPED.create_case(), "function")[0].result.attrs
    assert attrs["activation"] == {"function": "swish", "alpha": pytest.approx(1.702), "beta": 1, "limit": 3}
    assert (attrs["gate"]["part"], attrs["up"]["part"], attrs["down"]["is_output_major"]) == ("even", "odd", False)
    assert (attrs["routing"]["expert_count"], attrs["routing"]["k"]) == (6, 2)


@pytest.mark.parametrize(
    "sizes",
    [
        {"hidden_size": 72, "intermediate_size": 72},
        {"hidden_size": 96, "intermediate_size": 48},
        {"hidden_size": 64, "intermediate_size": 72, "expert_count": 72, "k": 8, "form": "grouped"},
        {"hidden_size": 64, "intermediate_size": 80, "token_shape": (1, 40)},
        {"hidden_size": 64, "intermediate_size": 80, "token_shape": (1, 1), "form": "loop"},
    ],
    ids=["square", "packed_square", "as_many_experts", "as_many_rows", "one_token"],
)
def test_sizes_may_coincide(sizes):
    fusion, types = fuse_experts(Mixture(**sizes).create_case(), "onnx")
    assert fusion.became == "onnx"
    assert types.count("Gemm") == 2 * sizes.get("expert_count", 6)


def mask_probabilities(g, logits, indices):
    mask = g.ScatterElements(g.Expand(0.0, g.Shape(logits)), indices, g.Expand(1.0, g.Shape(indices)), axis=1)
    masked = g.Softmax(logits) * mask
    return masked / mixtures.sum_rows(g, masked)


def scatter_logits(g, logits, indices):
    return g.ScatterElements(
        g.Expand(-np.inf, g.Shape(logits)), indices, g.GatherElements(logits, indices, axis=1), axis=1
    )


@pytest.mark.parametrize(
    "weighting, weigh, scales_input",
    [
        ("normalize", mask_probabilities, False),
        ("softmax", lambda g, *routing: g.Softmax(scatter_logits(g, *routing)), False),
        ("sigmoid", lambda g, *routing: g.Sigmoid(scatter_logits(g, *routing)), True),
    ],
)
def test_dense_factors_are_recognized(weighting, weigh, scales_input):
    g = Graph()
    x = g.input("x", ["batch", 16])
    logits = x @ g.weight("router", (16, 6))
    factors = weigh(g, logits, mixtures.top_k(g, logits, 1 if scales_input else 2)[1])
    factors = g.Unsqueeze(g.Transpose(factors), [-1])
    hidden = (x * factors if scales_input else x) @ g.weight("up", (6, 16, 4096))
    results = mixtures.silu(g, hidden) @ g.weight("down", (6, 4096, 16), scale=0.01)
    fusion, _ = fuse_experts(g.case(g.ReduceSum(results if scales_input else results * factors, [0], keepdims=0)))
    assert (fusion.result.attrs["weighting"], fusion.result.attrs["scales_input"]) == (weighting, scales_input)
    assert fusion.became == "onnxruntime"


def test_layers_and_shared_experts_stay_apart():
    g = Graph()
    x = g.input()
    for name in ("first", "second"):
        with g.scope(name):
            shared = mixtures.silu(g, x @ g.weight("shared_up", (16, 20))) @ g.weight("shared_down", (20, 16))
            x = x + (Mixture("loop")(g, x) + shared)
    _, types = fuse_experts(g.case(x), count=2)
    assert (types.count("MoE"), types.count("MatMul")) == (2, 6)


def test_signed_scores_do_not_reach_the_kernel():
    fusion, types = fuse_experts(Mixture(router=mixtures.signed_router).create_case())
    assert fusion.became == "inline"
    assert "MoE" not in types


def test_dense_experts_that_nearly_all_run_stay_as_they_are():
    fusion, _ = fuse_experts(enlarge(Mixture("dense", k=5)).create_case())
    assert (fusion.became, "little to skip" in fusion.note) == ("inline", True)


def limit_capacity(capacity):
    def filter_tokens(g, selected):
        counts = g.CumSum(g.Cast(selected, to=TensorProto.INT64), np.int64(0))
        return g.And(selected, g.LessOrEqual(counts, np.int64(capacity)))

    return filter_tokens


def limit_sequences(g, selected):
    """An expert that more than 40 tokens of one sequence select gets none of them."""
    shape = g.Concat(g.Slice(g.Shape(Value(g, "x")), [0], [2]), [2], axis=0)
    sequences = g.Reshape(selected, shape)
    counts = g.ReduceSum(g.Cast(sequences, to=TensorProto.INT64), [1, 2])
    return g.Reshape(g.And(sequences, g.LessOrEqual(counts, np.int64(40))), [-1, 2])


def clip_widely(g, gate, up):
    return g.Clip(mixtures.swiglu(g, gate, up), -6e4, 6e4)


@pytest.mark.parametrize(
    "mixture, reason",
    [
        (Mixture("loop", filter_tokens=limit_capacity(200)), "may have a capacity"),
        (Mixture("loop", filter_tokens=limit_sequences), "may have a capacity"),
        (Mixture("loop", filter_tokens=limit_capacity(100_000)), "could limit the tokens of an expert"),
        (Mixture(activation=clip_widely), "no activation"),
        (Mixture(activation=lambda g, gate, up: g.Tanh(gate) * up), "no activation"),
        (Mixture(activation=lambda g, *parts: mixtures.swiglu(g, *parts) * g.weight("w", (24,))), "neither a matrix"),
        (Mixture(activation=lambda g, *parts: mixtures.swiglu(g, *parts) * g.input("w", [24])), "depends on w"),
        # A token that selects an expert twice would lose one of the two results.
        (Mixture("loop", mixtures.arg_max_router), "differs from MoE"),
    ],
    ids=["capacity", "per_sequence", "large_capacity", "wide_clip", "activation", "weight", "input", "repeated_index"],
)
def test_a_look_alike_is_refused(mixture, reason):
    assert reason in list_reasons(mixture)


def test_other_selections_are_ignored():
    assert not list_reasons(lambda g: mixtures.top_k(g, g.Sigmoid(g.input()), 3)[0])


@pytest.mark.parametrize("activation_type", ["swiglu", "silu", "gelu"])
def test_the_reference_models_the_kernel(activation_type):
    random, g = np.random.default_rng(0), Graph()
    row_count = 10 if activation_type == "swiglu" else 5
    shapes = {
        "x": (6, 4),
        "logits": (6, 3),
        "w1": (3, row_count, 4),
        "b1": (3, row_count),
        "w2": (3, 4, 5),
        "b2": (3, 4),
    }
    feed = {name: random.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    feed["logits"][:4] = [[1, 1, 1], [0, np.nan, 1], [0, -np.inf, -np.inf], [np.inf, 0, 0]]
    feed["x"][4:, 0] = np.nan, np.inf
    attrs = {"k": 2, "activation_type": activation_type}
    if activation_type == "swiglu":
        attrs |= {"swiglu_fusion": 1, "activation_alpha": 1.5, "activation_beta": 0.5, "swiglu_limit": 1.0}
    y = g.MoE(*(g.input(name, shape) for name, shape in shapes.items()), domain="com.microsoft", **attrs)
    (actual,) = create_session(g.case(y, feeds=[feed]).model.SerializeToString(), optimize=False).run(None, feed)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(run_kernel(*feed.values(), **attrs), actual, atol=1e-5)
