"""`--outline`, and the functions that structurally equal scopes and layers share."""

from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import scopefuse
from scopefuse import ScopefuseError
from scopefuse.cli import main
from scopefuse.formats.onnx.reader import iterate_nodes
from scopefuse.testing import build, name_scope
from tests.zoo import LAYERS, assert_same_outputs
from tests.zoo.data import noise
from tests.zoo.libraries import tf
from tests.zoo.loop_forms import in_form

FORMATS = ["onnx", "tensorflow"]
ENCODER = Path(__file__).parents[2] / "examples/encoder.onnx"


def normalize(x):
    centered = x - np.mean(x, axis=-1, keepdims=True)
    return centered / np.sqrt(np.mean(centered * centered, axis=-1, keepdims=True) + 1e-5)


def build_stack(format, apply_layer, shape=(2, 4), count=3):
    def apply_layers(x):
        for index in range(count):
            with name_scope(f"layers.{index}"):
                x = apply_layer(x, index)
        return x

    return build(apply_layers, format, x=shape)


def apply_dense_layer(x, index):
    """The bias is small enough to be known, and uniform in the first layer."""
    with name_scope("norm"):
        y = normalize(x)
    with name_scope("dense"):
        y = y @ noise(f"kernel{index}", (4, 4)) + (noise("bias", (4,)) * index + 1)
    return x + y


def list_functions(model):
    """Return the op types in each function, by the type that it stands for with the number of its variant."""
    if isinstance(model, onnx.ModelProto):
        return {function.name: Counter(node.op_type for node in function.node) for function in model.functions}
    functions = {function.signature.name: function.node_def for function in model.library.function}
    return {
        name.removeprefix("scopefuse_").removesuffix("_0"): Counter(
            node.attr["_fused_op"].s.decode() if "_fused_op" in node.attr else node.op for node in nodes
        )
        for name, nodes in functions.items()
    }


def assert_acceptable(fused):
    differences = fused.check()
    assert differences and all(difference.acceptable for difference in differences)


@pytest.mark.parametrize("format", FORMATS)
def test_nested_scopes_share_one_function_per_class(format):
    model = build_stack(format, apply_dense_layer)
    fused = scopefuse.fuse(model, target="function", outline=["*/dense", "layers.*=Block"])
    functions = list_functions(fused.model)
    assert set(functions) == {"LayerNorm", "Dense", "Block"}
    assert functions["Block"]["LayerNorm"] == functions["Block"]["Dense"] == 1
    assert fused.report.counts == {"LayerNorm": 3, "Dense": 3, "Block": 3}
    parents = {fusion.result.name: fusion.parent for fusion in fused.report.fusions}
    assert parents["layers.1/dense/Dense"] == parents["layers.1/norm/LayerNorm"] == "layers.1/Block"
    assert_acceptable(fused)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("option", ["wrap", "outline"])
def test_scalars_that_differ_are_arguments(format, option):
    model = build_stack(format, lambda x, index: np.sin(apply_dense_layer(x, index) * (index + 0.5)))
    fused = scopefuse.fuse(model, **{option: ["layers.*=Block"]})
    assert [name for name in list_functions(fused.model) if name.startswith("Block")] == ["Block"]
    assert_acceptable(fused)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("option", ["wrap", "outline"])
@pytest.mark.parametrize(
    "apply_layer",
    [
        lambda x, index: x - np.max(x, axis=index % 2, keepdims=True),
        lambda x, index: np.sin(x) - x if index % 2 else x - np.sin(x),
        lambda x, index: x.native("LeakyRelu", alpha=0.25 + index % 2 / 2),
    ],
    ids=["axis", "wiring", "attribute"],
)
def test_scopes_that_compute_differently_do_not_share(format, option, apply_layer):
    fused = scopefuse.fuse(build_stack(format, apply_layer, shape=(4, 4)), **{option: ["layers.*=Block"]})
    assert set(list_functions(fused.model)) == {"Block", "Block_1"}
    assert_acceptable(fused)


@pytest.mark.parametrize("format", FORMATS)
def test_a_computation_that_layers_share_leaves_the_first(format):
    def apply_layers(x, mask):
        bias = None
        for index in range(3):
            with name_scope(f"layers.{index}"):
                bias = np.exp(-mask) if bias is None else bias
                x = np.sin(x + bias)
        return x

    fused = scopefuse.fuse(build(apply_layers, format, x=(2, 4), mask=(2, 4)), outline=["layers.*=Block"])
    (function,) = list_functions(fused.model).values()
    assert "Exp" not in function and fused.report.counts == {"Block": 3}
    assert_acceptable(fused)


def test_no_fusion_crosses_the_boundary():
    model = build(lambda x: x * name_scope("gate")(lambda y: y.sigmoid())(x), x=(2, 4))
    assert scopefuse.fuse(model).report.counts == {"Silu": 1}
    report = scopefuse.fuse(model, outline="gate").report
    assert report.counts == {"Gate": 1}
    assert "it crosses the boundary of an outlined scope" in [refusal.reason for refusal in report.refusals]


@pytest.mark.parametrize("target", ["onnx", "onnxruntime", "function", "custom"])
def test_an_encoder_has_one_layer_function_with_attention_inside(target):
    fused = scopefuse.fuse(ENCODER, target=target, outline=["layers.*=Layer"])
    assert [node.op_type for node in fused.model.graph.node].count("Layer") == 2
    functions = list_functions(fused.model)
    (layer,) = [function for function in fused.model.functions if function.name == "Layer"]
    assert "Layer_1" not in functions and any("Attention" in node.op_type for node in iterate_nodes(layer.node))
    assert_acceptable(fused)


def test_custom_nodes_in_a_function_have_typed_outputs():
    model = scopefuse.fuse(build_stack("onnx", apply_dense_layer), target="custom", outline=["layers.*"]).model
    (function,) = model.functions
    (node,) = [node for node in function.node if node.op_type == "LayerNorm"]
    (info,) = [info.type.tensor_type for info in function.value_info if info.name == node.output[0]]
    assert model.ir_version >= 10 and [dim.dim_value for dim in info.shape.dim] == [2, 4]


@pytest.mark.parametrize(
    ("name", "glob", "target"),
    [
        ("torch_decoder_cache_dynamo", "*layers.*", "onnxruntime"),
        ("torch_decoder_cache_script", "*layers.*", "onnx"),
        ("tf1_bert", "attention", "function"),
    ],
)
def test_exported_models(name, glob, target):
    case = LAYERS[name]()
    fused = scopefuse.fuse(case.model, target=target, outline=[f"{glob}=Layer"])
    assert fused.report.counts["Layer"] == fused.report.counts["Attention"] > 0
    assert "Layer_1" not in list_functions(fused.model)
    assert_same_outputs(case, fused.model)


@pytest.mark.parametrize("target", ["onnx", "function"])
def test_convert(target):
    fused = scopefuse.convert(build_stack("tensorflow", apply_dense_layer), target=target, outline=["layers.*=Block"])
    assert [name for name in list_functions(fused.model) if name.startswith("Block")] == ["Block"]
    assert fused.report.counts == {"LayerNorm": 3, "Block": 3}
    assert_acceptable(fused)


def test_a_scope_that_cannot_be_one_call_is_reported():
    def apply_twice(x):
        activate = name_scope("act")(np.sin)
        return activate(name_scope("other")(np.cos)(activate(x)))

    model = build(apply_twice, x=(2, 4))
    for node in model.graph.node:
        node.name = node.name.replace("act_1/", "act/again_")
    fused = scopefuse.fuse(model, outline=["act", "missing"])
    assert fused.model.graph == model.graph
    first, second = (refusal.reason for refusal in fused.report.refusals)
    assert "leads out of the region and back in" in first and second == "no scope or class matches missing"
    with pytest.raises(ScopefuseError, match="--outline takes GLOB or GLOB=OP"):
        scopefuse.fuse(model, outline=["act="])


def test_the_command_and_its_html_report(tmp_path):
    arguments = ["fuse", ENCODER, "-o", tmp_path / "out.onnx", "--outline", "layers.*", "--report", tmp_path / "r.html"]
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == 0 and "Layers" in result.output, result.output


def test_a_scope_in_a_v1_loop_leaves_its_enters_outside():
    def build_loop(x):
        def step(index, state):
            following = index + 1
            with tf.name_scope("cell"):
                return following, tf.sin(state * scale)

        scale = tf.cos(x)
        return tf.while_loop(lambda index, _: index < 3, step, (0, x))[1]

    model = in_form("frames", build_loop, x=[2, 4])
    fused = scopefuse.fuse(model, outline=["*/cell"])
    assert fused.report.counts == {"Cell": 1}
    assert_acceptable(fused)
    (refusal,) = scopefuse.fuse(model, wrap=["*/cell"]).report.refusals
    assert refusal.reason == "the region cuts through a loop"


@pytest.mark.parametrize("name", ["torch_encoder_script", "tf1_bert"])
def test_nested_fused_nodes_share_functions(name):
    case = LAYERS[name]()
    fused = scopefuse.fuse(case.model, target="function", enable=["blocks"])
    assert any(fusion.parent for fusion in fused.report.fusions)
    assert set(list_functions(fused.model)) == set(fused.report.counts)


def test_a_shared_computation_that_reads_the_shape_of_an_inner_tensor():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        g (float[batch, 4] x, float[4] row) => (float[batch, 4] y) {
            ["layers.0/sin"] a = Sin(x)
            ["layers.0/shape"] sizes = Shape(a)
            ["layers.0/expand"] bias = Expand(row, sizes)
            ["layers.0/add"] b = Add(a, bias)
            ["layers.1/sin"] c = Sin(b)
            ["layers.1/add"] y = Add(c, bias)
        }""")
    fused = scopefuse.fuse(model, outline=["layers.*=Block"])
    assert list_functions(fused.model) == {"Block": {"Sin": 1, "Add": 1}}
    assert_acceptable(fused)


def test_shared_sizes_that_come_from_a_merged_axis():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        g (float[batch, 4] x) => (float[batch, 4] y)
        <int64[2] rows = {-1, 2}, int64[1] two = {2}, int64[1] four = {4}> {
            ["layers.0/split"] a = Reshape(x, rows)
            ["layers.0/shape"] row_count = Shape<end = 1>(a)
            ["layers.0/div"] batch_size = Div(row_count, two)
            ["layers.0/concat"] sizes = Concat<axis = 0>(batch_size, four)
            ["layers.0/sin"] b = Sin(a)
            ["layers.0/merge"] c = Reshape(b, sizes)
            ["layers.1/split"] d = Reshape(c, rows)
            ["layers.1/sin"] e = Sin(d)
            ["layers.1/merge"] y = Reshape(e, sizes)
        }""")
    fused = scopefuse.fuse(model, outline=["layers.*=Block"])
    assert list(list_functions(fused.model)) == ["Block"]
    assert_acceptable(fused)
