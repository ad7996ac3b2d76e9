"""What a model says beside its nodes survives fusion, and what onnxruntime loads is accepted."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import scopefuse
from tests.zoo.libraries import ort

GELU = """scaled = Div(x, root) \n erf = Erf(scaled) \n shifted = Add(erf, one)
    both = Mul(x, shifted) \n y = Mul(both, half)"""
CONSTANTS = "".join(
    f"{name} = Constant<value = float {{{value}}}>() \n"
    for name, value in (("root", 1.4142135), ("one", 1.0), ("half", 0.5))
)
SIGNATURE = "(float[2, 8] x) => (float[2, 8] y)"


def parse_model(body=CONSTANTS + GELU, opset=17, ir_version=11, functions=""):
    header = f'<ir_version: {ir_version}, opset_import: ["": {opset}, "local": 1]>'
    return onnx.parser.parse_model(f"{header} g {SIGNATURE} {{ {body} }} {functions}")


def annotate(model, stages):
    model.configuration.add(name="two", num_devices=2)
    for node, stage in zip(model.graph.node[3:], stages, strict=True):
        node.metadata_props.add(key="layer_ann", value=f"device{stage}")
        node.device_configurations.add(configuration_id="two", pipeline_stage=stage)
    return model


@pytest.mark.parametrize("target", ["onnx", "onnxruntime", "function", "custom"])
def test_a_fused_node_keeps_metadata_and_device_annotations(target):
    model = annotate(parse_model(), [1] * 5)
    model.graph.node[4].metadata_props.add(key="owner", value="team")
    model.graph.node[-1].device_configurations[0].sharding_spec.add(tensor_name="y", device=[0, 1])
    (node,) = scopefuse.fuse(model, target=target).model.graph.node
    assert {entry.key: entry.value for entry in node.metadata_props} == {"layer_ann": "device1", "owner": "team"}
    assert node.device_configurations == model.graph.node[-1].device_configurations


def test_a_layer_on_two_devices_is_not_fused():
    report = scopefuse.fuse(annotate(parse_model(), [0, 0, 1, 1, 1])).report
    assert not report.fusions and "several devices" in report.refusals[-1].reason


def add_training_step(model, tensor, updated=None):
    step = helper.make_node("Neg", [tensor], ["step"])
    output = helper.make_tensor_value_info("step", TensorProto.FLOAT, None)
    info = model.training_info.add(algorithm=helper.make_graph([step], "train", [], [output]))
    if updated:
        info.update_binding.add(key=updated, value="step")
    return model


@pytest.mark.parametrize("target", ["onnx", "onnxruntime", "function"])
def test_the_tensors_that_training_reads_survive_at_their_opset(target):
    model, report = scopefuse.fuse(add_training_step(parse_model(), "erf"), target=target)
    assert report.counts == {"Gelu": 1} and report.opset_after == 17
    assert "erf" in {name for node in model.graph.node for name in node.output}


def test_an_initializer_that_training_updates_is_no_constant():
    model = parse_model(CONSTANTS.replace("half", "unused") + GELU)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(0.5), "half"))
    assert scopefuse.fuse(model).report.counts == {"Gelu": 1}
    fused, report = scopefuse.fuse(add_training_step(model, "half", updated="half"), target="onnxruntime")
    assert not report.fusions and fused.graph.initializer == model.graph.initializer


def test_the_later_of_two_constants_with_one_name_is_used():
    model = parse_model("half = Constant<value = float {0.25}>() \n" + CONSTANTS + GELU)
    fused, report = scopefuse.fuse(model)
    feed = {"x": np.linspace(-2, 2, 16, dtype=np.float32).reshape(2, 8)}
    expected, actual = (ort.InferenceSession(each.SerializeToString()).run(None, feed)[0] for each in (model, fused))
    assert report.counts == {"Gelu": 1}
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_a_function_with_an_older_opset_import_is_raised():
    function = f'<domain: "local", opset_import: ["": 19]> F (x) => (y) {{ {CONSTANTS + GELU} }}'
    model, _ = scopefuse.fuse(parse_model("y = local.F(x)", opset=20, functions=function))
    assert [node.op_type for node in model.functions[0].node] == ["Gelu"]
    onnx.checker.check_model(model, full_check=True)


def test_packed_external_tensors_need_no_length(tmp_path):
    model = parse_model(CONSTANTS + GELU, opset=21)
    (tmp_path / "weights").write_bytes(bytes(range(64)))
    for name, offset in (("first", 0), ("second", 32)):
        tensor = model.graph.initializer.add(name=name, data_type=TensorProto.INT4, dims=[63])
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="weights")
        tensor.external_data.add(key="offset", value=str(offset))
    (tmp_path / "in.onnx").write_bytes(model.SerializeToString())
    scopefuse.fuse(tmp_path / "in.onnx").save(tmp_path / "out.onnx")
    stored = [tensor.raw_data for tensor in onnx.load(tmp_path / "out.onnx").graph.initializer]
    assert stored == [bytes(range(32)), bytes(range(32, 64))]
