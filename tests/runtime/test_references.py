"""`check` and `run` evaluate the ops that a runtime lacks through their references."""

import numpy as np
import onnx
import pytest

import scopefuse
from scopefuse import ScopefuseError, Target, lowering, ops
from scopefuse.testing import build, name_scope
from tests.backend.plugins import create_plugin
from tests.zoo import LAYERS
from tests.zoo.libraries import tf

FORMATS = ["onnx", "tensorflow"]


def silu(x):
    return x * x.sigmoid()


def compute_silu(x):
    return x * ops.sigmoid(x)


def create_vendor(op="Silu", reference=compute_silu, **options):
    def emit(b, x):
        domain = {"domain": "com.example"} if isinstance(b, scopefuse.OnnxBuilder) else {"output_names": ["y"]}
        return b.op("FastKernel", x, reference=reference, **domain)

    plugin = create_plugin(targets=[Target("npu")], lowerings=[lowering(op, "npu", **options)(emit)])
    return {"target": "npu", "plugins": [plugin]}


def assert_acceptable(fused):
    differences = fused.check()
    assert differences and all(difference.acceptable for difference in differences)


@pytest.mark.parametrize("format", FORMATS)
def test_a_vendor_op_runs_between_native_ones(format):
    fused = scopefuse.fuse(build(lambda x: silu(np.sin(silu(x)) + x), format, x=("batch", 8)), **create_vendor())
    assert [fusion.became for fusion in fused.report.fusions] == ["npu"] * 2
    x = np.linspace(-3, 3, 24, dtype=np.float32).reshape(3, 8)
    (actual,) = fused.run({"x": x}).values()
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, compute_silu(np.sin(compute_silu(x)) + x), atol=1e-6)
    assert_acceptable(fused)
    with pytest.raises(ScopefuseError, match="does not run on the given inputs"):
        fused.run({})


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("reference", "expected"), [(np.sin, True), (np.cos, False)])
def test_check_judges_the_lowering_of_an_unchecked_result(format, reference, expected):
    model = build(lambda x: -name_scope("head")(np.sin)(x), format, x=(2, 8))
    fused = scopefuse.fuse(model, wrap=["head=Head"], **create_vendor("Head", reference, allow_unchecked=True))
    assert [difference.acceptable for difference in fused.check()] == [expected]


@pytest.mark.parametrize("name", ["torch_decoder_cache_script", "tf1_bert"])
def test_custom_nodes_run_through_their_definitions(name):
    fused = scopefuse.fuse(LAYERS[name]().model, target="custom")
    assert "Attention" in fused.report.counts
    assert_acceptable(fused)


def test_an_op_without_a_reference_is_named():
    fused = scopefuse.fuse(build(silu, x=(2, 8)), **create_vendor(reference=None))
    with pytest.raises(ScopefuseError, match="FastKernel"):
        fused.check()


def test_weights_in_external_data(tmp_path):
    kernel = np.float32(np.random.default_rng(0).normal(size=(96, 96)) / 10)
    model = build(lambda x: silu(x @ kernel) @ kernel, x=(2, 96))
    onnx.save(model, tmp_path / "in.onnx", save_as_external_data=True, convert_attribute=True)
    assert_acceptable(scopefuse.fuse(tmp_path / "in.onnx", **create_vendor()))


CONTROL_FLOW = """<ir_version: 8, opset_import: ["": 17, "local": 1]>
g (float[3, 8] x) => (float[3, 8] y, float[2, 3, 8] steps, float[8] total, float[8, 3] rows) <int64 n = {2}> {
    y, steps = Loop(n, "", x) <body = loop (int64 i, bool go, float[3, 8] a)
        => (bool on, float[3, 8] b, float[3, 8] c) {
        on = Identity(go)
        is_later = Cast<to = 9>(i)
        b = If(is_later) <
            then_branch = yes () => (float[3, 8] d) { gate = Sigmoid(a)  d = Mul(a, gate) },
            else_branch = no () => (float[3, 8] e) { e = local.Activation(x) }>
        c = Add(b, x)
    }>
    start = ReduceMax<axes = [0], keepdims = 0>(x)
    total, rows = Scan(start, x) <num_scan_inputs = 1, scan_input_directions = [1], scan_output_axes = [1],
        body = scan (float[8] sum, float[8] row) => (float[8] next, float[8] out) {
        weight = Sigmoid(row)
        out = Mul(row, weight)
        next = Sub(out, sum)
    }>
}
<domain: "local", opset_import: ["": 17]>
Activation(u) => (w) { t = Neg(u)  v = Sigmoid(t)  w = Mul(t, v) }"""


def test_vendor_ops_in_onnx_branches_loops_and_functions():
    fused = scopefuse.fuse(onnx.parser.parse_model(CONTROL_FLOW), **create_vendor())
    assert [fusion.became for fusion in fused.report.fusions] == ["npu"] * 3
    assert_acceptable(fused)


def test_vendor_ops_in_a_saved_model_and_in_its_conversion(tmp_path):
    module = tf.Module()
    module.scale = tf.Variable(1.5)

    @tf.function(input_signature=[tf.TensorSpec([None, 8])], autograph=False)
    def serve(x):
        _, x = tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, y * tf.sigmoid(y) * module.scale), (0, x))
        return x * tf.sigmoid(x)

    tf.saved_model.save(module, tmp_path / "model", signatures=serve)
    for transform in (scopefuse.fuse, scopefuse.convert):
        fused = transform(tmp_path / "model", **create_vendor())
        assert [fusion.became for fusion in fused.report.fusions] == ["npu"] * 2
        assert_acceptable(fused)
