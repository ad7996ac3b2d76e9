"""The opset follows the target's runtime profiles."""

import numpy as np
import onnx
import pytest

import scopefuse
from scopefuse import KernelLimit, RuntimeProfile, Target, lowering
from scopefuse.testing import build
from tests.backend.plugins import create_plugin
from tests.zoo.libraries import ort

RMS_NORM = """squares = Mul(x, x) \n mean = ReduceMean<axes = [-1]>(squares) \n shifted = Add(mean, epsilon)
    root = Sqrt(shifted) \n y = Div(x, root)"""


def parse_model(body, signature, opset=17):
    text = f"""<ir_version: 8, opset_import: ["": {opset}]>
        g {signature} <float epsilon = {{1e-5}}, float step = {{0.1}}, int8 signed = {{0}}, uint8 unsigned = {{0}}>
        {{ {body} }}"""
    return onnx.parser.parse_model(text)


@pytest.mark.parametrize(
    ("body", "blocker"),
    [
        ("z = Relu(x)", ""),
        ("z = AveragePool<kernel_shape = [1]>(x)", "AveragePool slower"),
        ("z = MaxPool<kernel_shape = [1]>(x)", "on CUDA has no kernel for MaxPool"),
        ("q = QuantizeLinear(x, step, signed) \n z = DequantizeLinear(q, step, signed)", "int8"),
        ("q = QuantizeLinear(x, step, unsigned) \n z = DequantizeLinear(q, step, unsigned)", ""),
    ],
)
def test_the_opset_rises_only_if_every_node_keeps_a_fast_kernel(body, blocker):
    model = parse_model(f"{RMS_NORM} \n {body}", "(float[2, 4, 8] x) => (float[2, 4, 8] y, float[2, 4, 8] z)")
    fused, report = scopefuse.fuse(model)
    (fusion,) = report.fusions
    assert (fusion.became, report.opset_after) == (("inline", 17) if blocker else ("onnx", 23))
    assert blocker in fusion.note
    assert report.requires == [f"onnxruntime 1.{12 if blocker else 23} or later"]
    ort.InferenceSession(fused.SerializeToString())


@pytest.mark.parametrize(("channel_count", "became"), [(32, "onnx"), (24, "inline")])
def test_a_2d_average_pool_limits_the_opset_unless_its_channels_are_blocked(channel_count, became):
    image = f"float[1, {channel_count}, 4, 4]"
    signature = f"(float[2, 4, 8] x, {image} image) => (float[2, 4, 8] y, {image} z)"
    model = parse_model(f"{RMS_NORM} \n z = AveragePool<kernel_shape = [1, 1]>(image)", signature)
    assert scopefuse.fuse(model).report.fusions[0].became == became


def test_an_explicit_opset_overrides_a_slow_kernel_but_not_a_missing_one():
    signature = "(float[2, 4, 8] x) => (float[2, 4, 8] y, float[2, 4, 8] z)"
    slow = parse_model(f"{RMS_NORM} \n z = MaxPool<kernel_shape = [1]>(x)", signature)
    assert scopefuse.fuse(slow, opset=23).report.fusions[0].became == "onnx"
    with pytest.raises(scopefuse.ModelError, match="no kernel for RandomUniformLike"):
        scopefuse.fuse(parse_model(f"{RMS_NORM} \n z = RandomUniformLike(x)", signature), opset=23)


def lower_activations(function, target):
    lowerings = [
        lowering("Silu", "npu")(lambda b, x: b.op("Swish", x, since=25)),
        lowering("HardSwish", "npu")(lambda b, x: b.op("HardSwish", x)),
    ]
    plugin = create_plugin(targets=[target], lowerings=lowerings)
    report = scopefuse.fuse(build(function, x=(2, 8)), target="npu", plugins=[plugin]).report
    return report.opset_after, {fusion.result.op for fusion in report.fusions if fusion.became == "npu"}


def repeat_activations(silu_count, hard_swish_count):
    def apply(x):
        for _ in range(silu_count):
            x = np.sin(x * x.sigmoid())
        for _ in range(hard_swish_count):
            x = np.sin(x * np.clip(x + 3, 0, 6) / 6)
        return x

    return apply


def test_a_target_has_only_the_profiles_that_it_declares_or_inherits():
    function = repeat_activations(1, 0)
    assert lower_activations(function, Target("npu", raises_opset=True)) == (25, {"Silu"})
    assert lower_activations(function, Target("npu", inherits=["onnx"], raises_opset=True))[1] == set()
    assert lower_activations(function, Target("npu", inherits=["onnx"], raises_opset=True, profiles=()))[1] == {"Silu"}


def test_the_opset_is_chosen_after_all_candidates_are_known():
    profile = RuntimeProfile("npu", limits=[KernelLimit("HardSwish", 22, "has no kernel for HardSwish")])
    target = Target("npu", raises_opset=True, profiles=[profile])
    assert lower_activations(repeat_activations(1, 3), target)[1] == {"HardSwish"}
    assert lower_activations(repeat_activations(5, 1), target) == (25, {"Silu"})


def test_type_constraints_choose_the_version_of_an_op():
    model = build(lambda x: x * np.clip(x + 3, 0, 6) / 6, dtype="bfloat16", opset=14, x=(2, 8))
    onnx.checker.check_model(model, full_check=True)
    fused, report = scopefuse.fuse(model)
    assert report.counts == {"HardSwish": 1}
    onnx.checker.check_model(fused, full_check=True)
