"""What `explain` says about layers that are not fused, and what it leaves out."""

import numpy as np
import onnx
import pytest

import scopefuse
from scopefuse.report import diagnosis, terminal
from scopefuse.report.records import DiagnosedRefusal
from scopefuse.testing import build, name_scope

RANDOM = np.random.default_rng(0)
SHAPE = (2, 4, 6, 8)


def create_weight(*shape):
    return RANDOM.normal(size=shape).astype("float32")


def keep_tensor(x):
    return x


def compute_layer_norm(x, edit=keep_tensor, axis=-1):
    centered = x - x.mean(-1, keepdims=True)
    variance = edit((centered * centered).mean(axis, keepdims=True))
    return centered / np.sqrt(variance + 1e-5) * create_weight(8) + create_weight(8)


def compute_instance_norm(x, edit=keep_tensor):
    centered = x - x.mean((2, 3), keepdims=True)
    variance = edit((centered * centered).mean((2, 3), keepdims=True))
    return centered / np.sqrt(variance + 1e-5) * create_weight(4, 1, 1) + create_weight(4, 1, 1)


def compute_gelu(x, edit=keep_tensor, coefficient=0.044715):
    return x * 0.5 * (1 + edit(np.tanh(0.7978845608 * (x + coefficient * x * x * x))))


def compute_attention(x, edit=keep_tensor, axis=3):
    query, key, value = (x @ create_weight(8, 8) for _ in range(3))
    return edit((query @ key.transpose(0, 1, 3, 2) * 0.35).native("Softmax", axis=axis)) @ value


def compute_rope(x, edit=keep_tensor):
    first, second = (x.native("Slice", *map(np.array, ([start], [start + 4], [3]))) for start in (0, 4))
    return x * create_weight(6, 8) + edit(np.concatenate([-second, first], axis=3)) * create_weight(6, 8)


def compute_softmax(x, edit=keep_tensor):
    exponentials = np.exp(x - x.max(-1, keepdims=True))
    return exponentials / edit(exponentials.sum(-1, keepdims=True))


LAYERS = {
    "LayerNorm": compute_layer_norm,
    "InstanceNorm": compute_instance_norm,
    "RMSNorm": lambda x, edit: x / np.sqrt(edit((x * x).mean(-1, keepdims=True)) + 1e-5) * create_weight(8),
    "Gelu": compute_gelu,
    "Silu": lambda x, edit: x * edit(x.sigmoid()),
    "Softmax": compute_softmax,
    "Attention": compute_attention,
    "RoPE": compute_rope,
}


def replace_by_custom_op(model, op_type):
    """Turn the nodes of `op_type` into an op with neither a reference nor a shape rule."""
    for node in model.graph.node:
        if node.op_type == op_type:
            node.domain, node.op_type = "com.example", "Custom"
    model.opset_import.add(domain="com.example", version=1)
    return model


def get_only_near_miss(model, **settings):
    explanation = scopefuse.explain(model, **settings)
    (refusal,) = explanation.refusals
    assert refusal.near and refusal.reason in str(explanation) and refusal.hint in str(explanation)
    return refusal


def get_cause(model):
    """Return the diagnosis and its node, whether or not the pass has a reason of its own."""
    refusal = get_only_near_miss(model)
    return (
        (refusal.cause, refusal.cause_node) if isinstance(refusal, DiagnosedRefusal) else (refusal.reason, refusal.node)
    )


@pytest.mark.parametrize("op", LAYERS)
def test_an_unknown_op_inside_a_layer_is_named(op):
    model = replace_by_custom_op(build(lambda x: LAYERS[op](x, np.sin), x=SHAPE), "Sin")
    cause, node_name = get_cause(model)
    assert cause.startswith(f"would be {op} without the Custom before ") and node_name == "sin"
    assert "scopefuse_native_ops" in get_only_near_miss(model).hint


@pytest.mark.parametrize("op", LAYERS)
def test_an_extra_op_inside_a_layer_is_named(op):
    cause, node_name = get_cause(build(lambda x: LAYERS[op](x, np.sin), x=SHAPE))
    assert cause.startswith(f"would be {op} without the Sin before ") and node_name == "sin"


def test_an_unknown_op_after_a_fused_part_is_named():
    def compute(x):
        probabilities = compute_softmax(x @ (x @ create_weight(8, 8)).transpose(0, 1, 3, 2))
        return np.sin(probabilities) @ (x @ create_weight(8, 8))

    cause, _ = get_cause(replace_by_custom_op(build(compute, x=SHAPE), "Sin"))
    assert cause == "would be Attention without the Custom before MatMul"


@pytest.mark.parametrize(
    ("edit", "expected"),
    [(np.sin, "Sin before Tanh"), (lambda t: t.astype("float16").astype("float32"), "Cast to float16 and back")],
    ids=["extra op", "cast"],
)
def test_a_pass_that_records_no_refusal_gets_a_cause(edit, expected):
    def compute_cell(x, h, c):
        i, f, g, o = (x @ create_weight(8, 8) + h @ create_weight(8, 8) + create_weight(8) for _ in range(4))
        state = f.sigmoid() * c + i.sigmoid() * np.tanh(g)
        return o.sigmoid() * np.tanh(edit(state)), state

    assert (
        get_cause(build(compute_cell, x=(3, 8), h=(3, 8), c=(3, 8)))[0] == f"would be LSTMCell without the {expected}"
    )


@pytest.mark.parametrize("op", ["LayerNorm", "Gelu", "Attention"])
def test_a_narrowing_cast_is_named(op):
    refusal = get_only_near_miss(
        build(lambda x: LAYERS[op](x, lambda t: t.astype("float16").astype("float32")), x=SHAPE)
    )
    assert "Cast rounds to float16" in refusal.reason and refusal.node == "cast" and "one dtype" in refusal.hint


def compute_norm_without_keepdims(x):
    centered = x - x.mean(-1)
    return centered / np.sqrt((centered * centered).mean(-1) + 1e-5)


CAUSES = {
    "constant": (
        lambda x: compute_gelu(x, coefficient=0.0485),
        "Gelu if the constant of Mul were 0.044715, not 0.0485",
    ),
    "distant constant": (lambda x: x * np.clip(x + 3, 0, 6) / 5, "HardSwish if the constant of Div were 6, not 5"),
    "factor": (
        lambda x: compute_layer_norm(x, lambda t: t * (8 / 7)),
        "LayerNorm without the Mul by 1.14286 before Add",
    ),
    "axis": (lambda x: compute_attention(x, axis=2), "Attention if the axes of Softmax were [-1], not [-2]"),
}


@pytest.mark.parametrize("case", CAUSES)
def test_the_cause_names_the_op_and_the_value(case):
    function, expected = CAUSES[case]
    assert get_cause(build(function, x=SHAPE))[0] == f"would be {expected}"


@pytest.mark.parametrize("format", ["onnx", "tensorflow"])
def test_statistics_that_drop_their_axis_are_named(format):
    cause, _ = get_cause(build(compute_norm_without_keepdims, format, x=(8, 8)))
    assert cause.startswith("would be LayerNorm if ") and "Mean had keepdims=1" in cause


def test_a_rotation_with_another_pairing_is_a_near_miss():
    def compute(x):
        even, odd = (x.native("Slice", *map(np.array, ([start], [8], [3], [2]))) for start in (0, 1))
        return x * create_weight(6, 8) + np.concatenate([-odd, even], axis=3) * create_weight(6, 8)

    refusal = get_only_near_miss(build(compute, x=SHAPE))
    assert "neither as halves nor as neighbors" in refusal.reason and refusal.node == "concat"


def test_an_epsilon_that_is_an_input_is_named():
    model = build(lambda x, eps: x / np.sqrt((x * x).mean(-1, keepdims=True) + eps), x=SHAPE, eps=())
    assert "would be RMSNorm if the scalar eps that Add reads were a constant" in get_cause(model)


@pytest.mark.parametrize("op", ["InstanceNorm", "Attention"])
def test_an_unknown_rank_is_traced_to_the_input(op):
    model = build(LAYERS[op], x=SHAPE)
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        value.type.tensor_type.ClearField("shape")
    refusal = get_only_near_miss(model)
    assert refusal.reason == "the rank of the input x is unknown" and "--input-shape x=" in refusal.hint
    assert scopefuse.fuse(model, input_shapes={"x": SHAPE}).report.counts == {op: 1}


def test_a_diagnosis_in_a_function_is_listed_under_each_caller():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 18, "my": 1]>
        g (float[2,8] x) => (float[2,8] y) { one = my.Act(x)  y = my.Act(one) }
        <domain: "my", opset_import: ["": 18]> Act (a) => (b) { s = Sigmoid(a)  t = Sin(s)  b = Mul(a, t) }""")
    refusals = scopefuse.explain(model).refusals
    assert [(each.scope, each.node) for each in refusals] == [("one", "t"), ("y", "t")]
    assert scopefuse.explain(model, "y").refusals == refusals[1:]


def compute_network(x):
    for index in range(6):
        with name_scope(f"layers.{index}/act"):
            x = x * (1.01 * x if index in (2, 4) else x).sigmoid()
    with name_scope("pooler"):
        return np.sin(np.tanh(x @ create_weight(8, 8)))


def test_repetitions_are_grouped_and_unrelated_ops_are_left_out():
    fused = scopefuse.fuse(replace_by_custom_op(build(compute_network, x=(2, 8)), "Sin"), target="function")
    assert str(fused.explain()).splitlines() == [
        "Fused in the model:",
        "  4 x Silu() by silu, as function",
        "    in layers.{0,1,3,5}/act",
        "",
        "Near misses:",
        "  2 x silu: differs from Silu by 0.0064",
        "    at layers.{2,4}/act/mul_1",
        "    in layers.{2,4}/act",
        "    cause: it would be Silu without the Mul by 1.01 before Sigmoid; see layers.2/act/mul",
        "    to fix: correct the model if this is a mistake, or define this variant with @formula in a plugin",
        "",
        "--verbose lists 1 more candidate.",
    ]
    for explanation in (fused.explain(verbose=True), fused.explain("pooler")):
        assert "Also tried:\n  gelu: no region around Tanh has the inputs of Gelu(x)" in str(explanation)
    assert "cannot contain Custom (1)" in str(fused.explain("pooler"))


def test_a_scope_that_is_named_like_a_pass_is_never_left_out():
    def compute(x):
        with name_scope("fast_gelu"):
            return np.tanh(x * x.sigmoid()) @ create_weight(8, 8)

    assert get_only_near_miss(build(compute, x=(2, 8))).pass_name == "gelu"


def test_layers_that_are_single_ops_are_listed():
    model = build(lambda x: x.native("LayerNormalization", create_weight(8)), x=SHAPE)
    assert "Already single ops: LayerNormalization (1)" in str(scopefuse.explain(model))


def test_the_summary_has_the_closest_pass_and_runs_no_diagnosis(monkeypatch):
    monkeypatch.delattr(diagnosis.Diagnoser, "__init__")
    report = scopefuse.fuse(build(lambda x: compute_layer_norm(x, lambda t: t * 1.02), x=SHAPE)).report
    assert {refusal.pass_name for refusal in report.refusals if refusal.near} == {"layer_norm", "rms_norm"}
    summary = "\n".join(terminal.format_summary(report))
    assert "differs from LayerNorm" in summary and "RMSNorm" not in summary


def test_a_spent_budget_is_reported(monkeypatch):
    monkeypatch.setattr(diagnosis, "MAX_TRIALS", 0)
    explanation = scopefuse.explain(build(compute_network, x=(2, 8)), "layers.2")
    assert explanation.undiagnosed_count == 1 and "No cause was searched for 1 candidate" in str(explanation)
    assert explanation.refusals[0].reason.startswith("differs from Silu by")
