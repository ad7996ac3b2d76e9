"""ONNX's Loop and Scan as whole layers, in the forms that tf2onnx and PyTorch write and that people write by hand."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser

import scopefuse
from tests.plugins.differential import create_session, describe_difference
from tests.zoo.data import noise

HIDDEN_SIZE, INPUT_SIZE = 8, 6
# Each reads `row` and the states `h` and `c`, and defines `next_h` and `next_c`.
CELLS = {
    "LSTM": """
        a = MatMul(row, w) b = MatMul(h, r) s = Add(a, b) total = Add(s, bias)
        i, f, g, o = Split<axis=1, num_outputs=4>(total)
        gi = Sigmoid(i) gf = Sigmoid(f) gg = Tanh(g) go = Sigmoid(o)
        kept = Mul(gf, c) added = Mul(gi, gg) next_c = Add(kept, added) out = Tanh(next_c) next_h = Mul(go, out)""",
    "GRU": """
        a = MatMul(row, w) b = Gemm(h, r, bias) xz, xr, xn = Split<axis=1, num_outputs=3>(a)
        hz, hr, hn = Split<axis=1, num_outputs=3>(b) sz = Add(xz, hz) sr = Add(xr, hr) z = Sigmoid(sz) gr = Sigmoid(sr)
        reset = Mul(gr, hn) sn = Add(xn, reset) n = Tanh(sn) unit = Constant<value_float=1.0>() rest = Sub(unit, z)
        kept = Mul(z, h) added = Mul(rest, n) next_h = Add(kept, added) next_c = Identity(c)""",
    "RNN": """
        a = Gemm<beta=0.0>(row, w) b = Gemm(h, r, bias) s = Add(a, b) next_h = Tanh(s) next_c = Identity(c)""",
}
PRELUDE = """
    zero = Constant<value_int=0>() one = Constant<value_int=1>() first = Constant<value_ints=[0]>()
    yes = Constant<value=bool {1}>() shape = Shape(x) steps = Gather(shape, zero) last = Sub(steps, one)"""
STATES, NEXT_STATES = "float[B, 8] h, float[B, 8] c", "float[B, 8] next_h, float[B, 8] next_c"


def write_scan(attributes="", source="x"):
    return f"""final, unused, y = Scan<num_scan_inputs=1{attributes}, body=step ({STATES}, float[B, 6] row)
        => ({NEXT_STATES}, float[B, 8] item) {{ CELL item = Identity(next_h) }}>(h0, h0, {source})"""


def write_loop(
    read="row = Gather(x, t)", *, count="steps", entry="yes", condition="again = Identity(on)", item="next_h"
):
    return f"""final, unused, y = Loop<body=step (int64 t, bool on, {STATES})
        => (bool again, {NEXT_STATES}, float[B, 8] item) {{ {read} CELL item = Identity({item}) {condition} }}
        >({count}, {entry}, h0, h0)"""


def write_list_loop(read, concatenation="new_axis=1", element="element = Identity(next_h)"):
    return f"""empty = SequenceEmpty()
        final, unused, rows = Loop<body=step (int64 t, bool on, {STATES}, seq(float[]) old)
        => (bool again, {NEXT_STATES}, seq(float[]) new)
        {{ {read} CELL {element} new = SequenceInsert(old, element) again = Identity(on) }}>(steps, yes, h0, h0, empty)
        y = ConcatFromSequence<axis=0, {concatenation}>(rows)"""


def write_masked_loop(select, source):
    """`select` is a template that defines {result} as {new} on valid steps, and as {old} on the others."""
    selects = (select.format(result=f"kept_{name}", new=f"next_{name}", old=name) for name in "hc")
    return f"""{source} backward = Constant<value_ints=[-1]>() start = Constant<value_ints=[-9223372036854775807]>()
        flipped = Slice(data, backward, start, first, backward)
        data_shape = Shape(data) count = Gather(data_shape, zero)
        flipped_mask = Slice(mask, backward, start, first, backward)
        final, unused, y = Loop<body=step (int64 t, bool on, {STATES})
        => (bool again, float[B, 8] kept_h, float[B, 8] kept_c, float[B, 8] item) {{
            row = Gather(flipped, t) valid = Gather(flipped_mask, t) invalid = Not(valid) CELL {" ".join(selects)}
            item = Identity(kept_h) again = Identity(on) }}>(count, yes, initial, initial)"""


FLOAT_CONDITION = """t1 = Add(t, one) ft = Cast<to=1>(t) ft1 = Cast<to=1>(t1)
    lagging = Less(ft, limit) exact = Less(ft1, limit) again = And(lagging, exact)"""
FLOAT_ENTRY = "limit = Cast<to=1>(steps) nothing = Constant<value_float=0.0>() entry = Less(nothing, limit)"
WHERE = "{result} = Where(valid, {new}, {old})"
PRODUCTS = """{result}_a = Cast<to=1>(valid) {result}_b = Cast<to=1>(invalid)
    {result}_c = Mul({result}_a, {new}) {result}_d = Mul({old}, {result}_b) {result} = Add({result}_c, {result}_d)"""
FROM_INPUT = "data = Identity(x) initial = Identity(h0)"
FROM_TABLE = """flags = Cast<to=7>(mask) ids = Squeeze(flags, two) data = Gather(table, ids)
    state_shape = Shape(h0) initial = ConstantOfShape(state_shape)"""

LAYERS = {
    "scan": write_scan(),
    "scan_batch_major": "xt = Transpose<perm=[1, 0, 2]>(x)"
    + write_scan(", scan_input_axes=[1], scan_output_axes=[-2]", " xt"),
    "scan_reversed": write_scan(", scan_input_directions=[1]"),
    "scan_reversed_in_input_order": write_scan(", scan_input_directions=[1], scan_output_directions=[1]"),
    "loop": write_loop(),
    "loop_reversed": write_loop("index = Sub(last, t) row = Gather(x, index)"),
    "loop_sliced": write_loop("begin = Unsqueeze(t, first) end = Add(begin, one) part = Slice(x, begin, end, first)"
                              " row = Squeeze(part, first)"),
    "tf2onnx_condition": FLOAT_ENTRY + write_loop(count='""', entry="entry", condition=FLOAT_CONDITION),
    "torchscript_stack": write_list_loop("row = Gather(x, t)"),
    "torchscript_cat": write_list_loop("row = Gather(x, t)", "new_axis=0", "element = Unsqueeze(next_h, first)"),
    "torchscript_unbind": "parts = SplitToSequence<keepdims=0>(x, one) count = SequenceLength(parts) "
    + write_list_loop("row = SequenceAt(parts, t)").replace("(steps,", "(count,"),
    "masked": write_masked_loop(WHERE, FROM_INPUT),
    "masked_by_products": write_masked_loop(PRODUCTS, FROM_TABLE),
}  # fmt: skip
LOOKALIKES = {
    "may end before its sequence": write_loop(count="last"),
    "does not count up to a limit": write_loop(condition="peak = ReduceMax<keepdims=0>(h) again = Less(peak, peak)"),
    # Without an entry condition, the first iteration runs whatever the limit.
    "count up to a limit": FLOAT_ENTRY + write_loop(count='""', condition=FLOAT_CONDITION),
    "also returns y": write_loop(item="h"),
    "stacks its results backward": write_scan(", scan_output_directions=[1]"),
    "x can be NaN": write_masked_loop(PRODUCTS, "data = Identity(x)" + FROM_TABLE.partition("ids)")[2]),
}


def create_model(kind, nodes, *, batch="B", state_batch=None, has_bias=True):
    text = f"""<ir_version: 9, opset_import: ["" : 18]>
        main (float[T, B, 6] x, float[{state_batch or "B"}, 8] h0, bool[T, B, 1] mask)
        => (float[?, ?, 8] y, float[?, 8] final) {{ {PRELUDE} {nodes.replace("CELL", CELLS[kind])} }}"""
    model = parser.parse_model(text.replace("B,", f"{batch},"))
    width = HIDDEN_SIZE * {"LSTM": 4, "GRU": 3, "RNN": 1}[kind]
    shapes = {"w": (INPUT_SIZE, width), "r": (HIDDEN_SIZE, width), "bias": (width,), "table": (2, INPUT_SIZE)}
    weights = {name: noise(name, shape, 0.4, 0.0, np.float32) for name, shape in shapes.items()}
    weights |= {"two": np.array([2]), "bias": weights["bias"] * has_bias}
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def create_feed(step_count=5, batch_size=3):
    random = np.random.default_rng(0)
    return {
        "x": random.normal(size=(step_count, batch_size, INPUT_SIZE)).astype(np.float32),
        "h0": random.normal(size=(batch_size, HIDDEN_SIZE)).astype(np.float32),
        "mask": random.random((step_count, batch_size, 1)) < 0.6,
    }


def assert_equivalent(model, fused, feeds):
    sessions = [create_session(each.SerializeToString(), optimize=False) for each in (fused, model)]
    for feed in feeds:
        for actual, expected in zip(*(session.run(None, feed) for session in sessions), strict=True):
            assert not describe_difference(actual, expected, 1)


@pytest.mark.parametrize(
    ("kind", "form"), [*(("LSTM", form) for form in LAYERS), ("GRU", "scan_reversed"), ("RNN", "torchscript_stack")]
)
def test_a_loop_becomes_one_kernel(kind, form):
    model = create_model(kind, LAYERS[form], batch=3 if kind == "RNN" else "B")
    fused, report = scopefuse.fuse(model)
    assert [(f.result.op, f.became, f.unverified) for f in report.fusions] == [(kind, "onnx", "")], report.refusals
    assert not {"Loop", "Scan", "SequenceEmpty", "Sigmoid"} & {node.op_type for node in fused.graph.node}
    onnx.checker.check_model(fused, full_check=True)
    with_nan = create_feed()
    with_nan["x"][2, 1, 0] = np.nan
    assert_equivalent(model, fused, [create_feed(), create_feed(step_count=1), with_nan])


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_special_values_take_the_guarded_branch(kind):
    model = create_model(kind, LAYERS["scan"])
    feeds = [create_feed() for _ in range(4)]
    feeds[0]["x"][1, 0, :2] = np.inf, -np.inf
    feeds[1]["x"][1] *= 1e36
    feeds[2]["h0"][0, 1], feeds[3]["h0"][0, 1] = np.inf, np.nan
    fused = scopefuse.fuse(model).model
    assert_equivalent(model, fused, feeds)
    assert sum(np.prod(tensor.dims) for tensor in fused.graph.initializer) < 1.3 * 4 * HIDDEN_SIZE * 15


def test_a_weight_that_is_nan_stays_nan():
    model = create_model("LSTM", LAYERS["scan"])
    kernel = numpy_helper.to_array(model.graph.initializer[0]).copy()
    kernel[0, 0] = np.nan
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(kernel, "w"))
    fused, report = scopefuse.fuse(model)
    assert report.fusions[0].became == "onnx"
    assert_equivalent(model, fused, [create_feed()])


def test_a_loop_runs_inside_a_function():
    model = create_model("GRU", LAYERS["torchscript_unbind"])
    fused, _ = scopefuse.fuse(model, target="function")
    assert [node.op_type for node in fused.graph.node if node.domain] == ["GRU"]
    assert_equivalent(model, fused, [create_feed()])


def test_a_batch_of_one_is_broadcast_against_the_states():
    model = create_model("LSTM", LAYERS["scan"], state_batch="N")
    fused, report = scopefuse.fuse(model)
    assert report.fusions[0].became == "onnx"
    assert_equivalent(model, fused, [create_feed() | {"x": create_feed(batch_size=1)["x"]}])


@pytest.mark.parametrize("reason", LOOKALIKES)
def test_reports_why_a_loop_is_not_a_layer(reason):
    report = scopefuse.fuse(create_model("LSTM", LOOKALIKES[reason]), target="function").report
    assert report.counts == {"LSTMCell": 1}
    assert any(reason in refusal.reason for refusal in report.refusals), report.refusals


@pytest.mark.parametrize(("options", "reason"), [({}, "large batch"), ({"batch": 3, "has_bias": False}, "rounds tanh")])
def test_an_rnn_stays_a_loop_where_the_kernel_is_slower_or_inexact(options, reason):
    model = create_model("RNN", LAYERS["scan"], **options)
    fused, report = scopefuse.fuse(model)
    assert [reason in fusion.note for fusion in report.fusions] == [True]
    assert_equivalent(model, fused, [create_feed()])


def test_weights_that_are_fed_are_not_rearranged_in_each_run():
    model = create_model("LSTM", LAYERS["scan"])
    model.graph.input.append(onnx.helper.make_tensor_value_info("r", onnx.TensorProto.FLOAT, (HIDDEN_SIZE, 32)))
    (fusion,) = scopefuse.fuse(model).report.fusions
    assert (fusion.became, "is not a constant" in fusion.note) == ("inline", True)
