"""The lowering step: late, transactional and verified."""

import numpy as np
import onnx
import pytest

import scopefuse
from scopefuse import PluginError, Refusal, ScopePass, Target, formula, hookimpl, lowering, ops
from scopefuse.testing import build, name_scope
from tests.backend.plugins import create_plugin

NPU = Target("npu")
FORMATS = ["onnx", "tensorflow"]


def silu(x):
    return x * x.sigmoid()


def emit_silu(b, x):
    return b.op("Mul", x, b.node("Sigmoid", x).outputs[0])


def lower_silu(*emitters, format="onnx", shape=(2, 8), function=silu):
    plugin = create_plugin(targets=[NPU], lowerings=[lowering("Silu", "npu")(emit) for emit in emitters])
    return scopefuse.fuse(build(function, format, x=shape), target="npu", plugins=[plugin])


@pytest.mark.parametrize("format", FORMATS)
def test_an_exact_lowering_is_used(format):
    fused = lower_silu(emit_silu, format=format)
    assert [(fusion.became, fusion.unverified) for fusion in fused.report.fusions] == [("npu", "")]
    assert all(difference.acceptable for difference in fused.check())


WRONG_LOWERINGS = {
    "other function": (lambda b, x: b.op("Relu", x), "differs from Silu"),
    "epsilon": (lambda b, x: b.op("Add", emit_silu(b, x), 1e-9), "differs from Silu"),
    "clip": (lambda b, x: b.op("Min", emit_silu(b, x), 1e9), "differs from Silu"),
    "NaN replaced": (lambda b, x: b.op("Where", b.op("IsNaN", x), 0.0, emit_silu(b, x)), "on NaN"),
    "narrowing cast": (lambda b, x: b.cast(emit_silu(b, b.cast(x, "float16")), "float32"), "rounds to float16"),
    "dtype": (lambda b, x: b.cast(emit_silu(b, x), "float64"), "returned float64, expected float32"),
    "shape": (lambda b, x: b.unsqueeze(emit_silu(b, x), [0]), "in shape"),
    "output count": (lambda b, x: [emit_silu(b, x)] * 2, "returned 2 outputs, expected 1"),
    "type constraint": (lambda b, x: b.op("Not", x), "does not accept float32"),
    "reference": (lambda b, x: b.op("Fast", x, domain="com.example", reference=np.tanh), "differs from Silu"),
}


@pytest.mark.parametrize("shape", [(2, 8), ("batch", 8), (64, 4096, 4096)], ids=str)
@pytest.mark.parametrize("name", WRONG_LOWERINGS)
def test_a_wrong_lowering_leaves_nothing_behind(name, shape):
    emit, expected_note = WRONG_LOWERINGS[name]
    fused = lower_silu(emit, shape=shape)
    (fusion,) = fused.report.fusions
    assert fusion.became == "function" and expected_note in fusion.note
    assert fused.model == lower_silu(shape=shape).model


def test_the_next_lowering_follows_a_wrong_one():
    model, report = lower_silu(lambda b, x: b.op("Relu", x), emit_silu)
    assert model == lower_silu(emit_silu).model and "is not exact" in report.fusions[0].note


def test_a_refusal_takes_back_its_nodes_and_its_opset():
    def refuse(b, x):
        b.op("Prefetch", b.op("Gelu", x), domain="com.example")
        raise Refusal("unsupported shape")

    plugin = create_plugin(targets=[Target("npu", raises_opset=True)], lowerings=[lowering("Silu", "npu")(refuse)])
    model, report = scopefuse.fuse(build(silu, x=(2, 8)), target="npu", plugins=[plugin])
    assert report.opset_after == report.opset_before and model == lower_silu().model


def test_a_vendor_op_is_verified_by_its_reference_or_reported():
    def emit(reference):
        return lambda b, x: b.op("Fast", x, domain="com.example", reference=reference, alpha=1.0)

    (verified,) = lower_silu(emit(lambda x, alpha: x * ops.sigmoid(alpha * x))).report.fusions
    (unverified,) = lower_silu(emit(None)).report.fusions
    assert (verified.became, verified.unverified) == ("npu", "")
    assert (unverified.became, unverified.unverified) == ("npu", "Fast has no reference implementation")


def test_an_error_names_the_plugin_of_the_lowering():
    with pytest.raises(PluginError, match="Silu for target npu of plugin vendor raised ZeroDivisionError"):
        lower_silu(lambda b, x: 1 // 0)
    with pytest.raises(PluginError, match="returned None, expected a port"):
        lower_silu(lambda b, x: None)


def test_lowerings_are_inherited_through_every_level():
    targets = [Target("a", inherits=["c"]), Target("b", inherits=["a"]), Target("c", inherits=["b"])]
    plugin = create_plugin(targets=targets, lowerings=[lowering("Silu", "a")(emit_silu)])
    assert scopefuse.fuse(build(silu, x=(2, 8)), target="c", plugins=[plugin]).report.fusions[0].became == "c"


def normalize(x):
    centered = x - np.mean(x, axis=1, keepdims=True)
    return centered / np.sqrt(np.mean(centered * centered, axis=1, keepdims=True) + 1e-5)


@pytest.mark.parametrize("target", ["onnx", "onnxruntime", "function", "custom"])
def test_a_later_stage_sees_canonical_ops_under_every_target(target):
    observed = []

    class Observe(ScopePass):
        stage = 100

        def run(self, graph):
            observed.extend((node.op, node.arguments) for node in graph.graph.sorted() if node.inputs)
            return []

    scopefuse.fuse(build(lambda x: normalize(silu(x)), x=(2, 8, 5, 3)), target=target, plugins=[Observe()])
    assert observed == [("Silu", {}), ("LayerNorm", {"axes": [-3], "epsilon": pytest.approx(1e-5)})]


def test_a_layer_without_a_kernel_stays_as_it_was():
    original = build(lambda x: np.sin(silu(-silu(x))), x=(2, 8))
    model, report = scopefuse.fuse(original)
    assert model.graph == original.graph and not model.functions
    assert [(fusion.became, fusion.note) for fusion in report.fusions] == [
        ("inline", "onnxruntime has no kernel for Swish")
    ] * 2
    assert len({result.name for result in report.results}) == 2


def test_what_the_user_names_and_what_has_no_lowering_become_functions():
    @formula("SoftCap", around={"tanh"})
    def soft_cap(x, *, cap: float):
        return cap * np.tanh(x / cap)

    model = build(lambda x: np.tanh(name_scope("act")(silu)(x) / 30) * 30, x=(2, 8))
    report = scopefuse.fuse(model, wrap=["act=Silu"], plugins=[soft_cap]).report
    assert {fusion.result.op: fusion.became for fusion in report.fusions} == {"Silu": "function", "SoftCap": "function"}


@pytest.mark.parametrize("format", FORMATS)
def test_a_custom_node_keeps_small_weights_and_declares_its_output(format):
    bias = np.float32([1, 2, 3, 4])
    model = build(lambda x: -name_scope("head")(lambda y: np.sin(y) + bias)(x), format, x=(2, 4))
    fused = scopefuse.fuse(model, target="custom", wrap=["head=Head"])
    (head,) = [node for node in scopefuse.toolkit.Editor.open(fused.model).graph if node.type == "Head"]
    assert head.constant(1) == bias.tolist()
    assert head.output.shape == (2, 4)


def test_hook_order_disabling_and_wrappers():
    class Last:
        @hookimpl(trylast=True)
        def scopefuse_lowerings(self):
            return [lowering("Silu", "npu")(lambda b, x: b.op("Last", x, domain="com.example"))]

    class Wrapper:
        @hookimpl(wrapper=True)
        def scopefuse_passes(self):
            return (yield)

    def list_ops(*plugins, **options):
        model = scopefuse.fuse(build(silu, x=(2, 8)), target="npu", plugins=plugins, **options).model
        return [node.op_type for node in model.graph.node]

    targets = create_plugin("targets", targets=[NPU])
    kernels = create_plugin("kernels", lowerings=[lowering("Silu", "npu")(emit_silu)])
    assert list_ops(targets, Last(), kernels) == ["Sigmoid", "Mul"]
    assert list_ops(targets, Last(), kernels, disable=["kernels"]) == ["Last"]
    assert list_ops(create_plugin("kernels", targets=[NPU]), kernels) == ["Sigmoid", "Mul"]
    with pytest.raises(PluginError, match="wrapper"):
        list_ops(targets, Wrapper())


@formula("Projections", around={"tanh"}, through={"matmul"})
def projections(x, first: scopefuse.Weight, second: scopefuse.Weight):
    return np.tanh(x @ first) * (x @ second)


def emit_packed(b, x, first, second):
    packed = b.op("MatMul", x, b.fold(np.concatenate, [first, second], axis=1))
    gate, linear = b.node("Split", packed, axis=-1, outputs=2).outputs
    return b.op("Mul", b.op("Tanh", gate), linear)


def fuse_projections(emit, directory, **save_options):
    first, second = np.float32(np.random.default_rng(0).normal(size=(2, 96, 64)) / 10)
    model = build(lambda x: np.tanh(x @ first) * (x @ second), opset=17, x=(3, 96))
    for node in [node for node in model.graph.node if node.op_type == "Constant"]:
        model.graph.initializer.append(node.attribute[0].t)
        model.graph.initializer[-1].name = node.output[0]
        model.graph.node.remove(node)
    onnx.save(model, directory / "in.onnx", **save_options)
    plugin = create_plugin(passes=[projections], targets=[NPU], lowerings=[lowering("Projections", "npu")(emit)])
    return scopefuse.fuse(directory / "in.onnx", target="npu", plugins=[plugin]), np.hstack([first, second])


@pytest.mark.parametrize("is_external", [False, True])
def test_folded_weights_replace_their_sources_and_are_stored_like_them(is_external, tmp_path):
    fused, expected = fuse_projections(emit_packed, tmp_path, save_as_external_data=is_external)
    assert [(fusion.became, fusion.unverified) for fusion in fused.report.fusions] == [("npu", "")]
    fused.save(tmp_path / "out.onnx")
    (stored,) = onnx.load(tmp_path / "out.onnx", load_external_data=False).graph.initializer
    assert onnx.external_data_helper.uses_external_data(stored) == is_external
    for model in (onnx.load(tmp_path / "out.onnx"), fused.model):
        np.testing.assert_array_equal(onnx.numpy_helper.to_array(model.graph.initializer[0]), expected)
    assert all(difference.acceptable for difference in fused.check())


def test_a_fold_in_the_wrong_order_is_refused(tmp_path):
    fused, _ = fuse_projections(lambda b, x, first, second: emit_packed(b, x, second, first), tmp_path)
    assert "differs from Projections" in fused.report.fusions[0].note


@pytest.mark.parametrize(("factor", "expected"), [(1, "npu"), (2, "function")])
def test_a_weight_that_is_read_is_verified_with_its_contents(factor, expected, tmp_path):
    def emit(b, x, first, second):
        return emit_packed(b, x, b.constant(b.read(first) * factor), second)

    assert fuse_projections(emit, tmp_path)[0].report.fusions[0].became == expected
