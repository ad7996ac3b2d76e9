"""The TensorFlow models of the zoo, converted and judged by the real runtimes."""

from collections import Counter

import numpy as np
import onnx
import pytest

import scopefuse
from tests.converters.models import graph_def, noise, ops, placeholder
from tests.zoo import LAYERS, TRAPS, run
from tests.zoo.libraries import keras, tf

# To tf2onnx, most of Keras 2's layers look like Keras 3's.
PREFIXES = ("tf", "keras3", "keras2_layer_norm", "keras2_causal", "keras2_batch_norm")
CASES = {name: build for name, build in (LAYERS | TRAPS).items() if name.startswith(PREFIXES)}
# These read a variable that they write.
del CASES["tf_variable_write_inside"], CASES["tf_control_edges"]
ONNX_OPS = {
    "LayerNorm": "LayerNormalization",
    "RMSNorm": "RMSNormalization",
    "InstanceNorm": "InstanceNormalization",
    "RoPE": "RotaryEmbedding",
    **{op: op for op in ("Attention", "HardSwish")},
}
FEW = ("tf1_bert", "tf1_rope_half", "keras3_l2_norm", "tf_inside_v1_while", "tf_inside_function", "tf_float16")


def converted(name, **settings):
    case = CASES[name]()
    result = scopefuse.convert(case.model, inputs=list(case.feeds[0]), outputs=case.outputs, **settings)
    return case, *result


def assert_same(case, model):
    for feed in case.feeds:
        for expected, actual in zip(*(run(item, feed, case.outputs) for item in (case.model, model)), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=case.atol, strict=True)


def nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes(attribute.g)


@pytest.mark.parametrize("name", CASES)
def test_layers_become_standard_ops(name):
    case, model, report = converted(name)
    onnx.checker.check_model(model, full_check=True)
    assert_same(case, model)
    found = Counter(node.op_type for node in nodes(model.graph))
    expected = {op: count for op, count in case.layers.items() if op in ONNX_OPS}
    assert {op: found[ONNX_OPS[op]] for op in expected} == expected, report.refusals
    assert report.counts >= Counter(case.layers)
    for fusion in report.fusions:
        assert (fusion.became, bool(fusion.note)) in (("onnx", False), ("inline", True))
        assert "not exact" not in fusion.note and not fusion.unverified
    assert [entry.domain for entry in model.opset_import] == [""]


@pytest.mark.parametrize("name", FEW)
def test_the_function_target_holds_every_layer_in_a_function(name):
    case, model, report = converted(name, target="function")
    assert_same(case, model)
    calls = Counter(node.op_type.partition("_")[0] for node in nodes(model.graph) if node.domain == "scopefuse")
    assert calls == report.counts
    assert calls >= Counter(case.layers)
    assert {fusion.became for fusion in report.fusions} == {"function"}


def test_the_custom_target_leaves_bare_nodes_with_their_attributes():
    case, model, report = converted("tf1_bert", target="custom")
    bare = [node for node in model.graph.node if node.domain == "scopefuse"]
    assert Counter(node.op_type for node in bare) == case.layers
    norm = next(node for node in bare if node.op_type == "LayerNorm")
    assert {attribute.name for attribute in norm.attribute} == {"axes", "epsilon"}
    assert not model.functions
    assert {fusion.became for fusion in report.fusions} == {"custom"}


def test_the_onnxruntime_target_builds_on_the_lowered_layers():
    case, model, _ = converted("tf1_bert", target="onnxruntime", enable="skip_layer_norm")
    assert_same(case, model)
    assert {"MultiHeadAttention", "SkipLayerNormalization"} <= {node.op_type for node in model.graph.node}


@pytest.mark.parametrize("opset", [11, 17])
def test_layers_that_an_opset_lacks_stay_inline_with_the_reason(opset):
    case, model, report = converted("tf1_bert", opset=opset)
    assert_same(case, model)
    assert model.opset_import[0].version == opset
    lowered = {fusion.result.op for fusion in report.fusions if fusion.became == "onnx"}
    assert lowered == ({"LayerNorm"} if opset == 17 else set())
    assert "Attention needs opset 23" in {fusion.note for fusion in report.fusions}


def test_an_exact_gelu_converts_without_the_op():
    case, model, _ = converted("keras3_gelu_erf", opset=17)
    assert_same(case, model)


def test_a_layer_that_onnx_lacks_stays_inline_with_the_reason():
    _, model, report = converted("keras3_l2_norm")
    assert {node.domain for node in model.graph.node} == {""}
    assert [(fusion.became, fusion.note) for fusion in report.fusions] == [
        ("inline", "ONNX's LpNormalization has no epsilon")
    ]


def test_a_shape_read_inside_a_layer_does_not_keep_its_old_nodes():
    def build():
        q, k, v = (tf.reshape(placeholder(name, (2, None, 8)), [2, -1, 2, 4]) for name in "qkv")
        weights = tf.nn.softmax(tf.einsum("bthd,bshd->bhts", q, k) / 2)
        merged = tf.reshape(tf.einsum("bhts,bshd->bthd", weights, v), [2, -1, 8])
        tf.tensordot(merged, noise(8, 8), 1, "y")

    converted = scopefuse.convert(graph_def(build), outputs="y")
    assert [op for op in ops(converted.model) if op in ("Attention", "Softmax")] == ["Attention"]
    assert converted.check()[0].acceptable


def test_the_output_is_the_same_every_time():
    model = CASES["keras3_cross_attention"]().model.SerializeToString()
    assert len({scopefuse.convert(model).model for _ in range(2)}) == 1


def test_a_batch_norm_is_not_transposed_for_its_kernel():
    source = keras.Sequential([keras.Input((5, 12)), keras.layers.BatchNormalization()])
    source.set_weights([noise(12), noise(12) / 2, noise(12) * 2, 1 + noise(12) ** 2])
    converted = scopefuse.convert(source)
    assert converted.report.counts == {"BatchNorm": 1}
    assert [op for op in ops(converted.model) if op != "Constant"] == ["Mul", "Add"]
    assert converted.check()[0].acceptable
