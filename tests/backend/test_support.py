"""The back-end contract: what a target declares, consent for unchecked results, and typed custom nodes."""

import numpy as np
import pytest

import scopefuse
from scopefuse import FusionScopesResult, PluginError, Region, ScopePass, SupportedOp, Target, lowering, multiple_of
from scopefuse.testing import build, name_scope
from scopefuse.toolkit import Editor
from tests.backend.plugins import create_plugin

FORMATS = ["onnx", "tensorflow"]


def silu(x):
    return x * x.sigmoid()


def normalize(x):
    centered = x - np.mean(x, axis=-1, keepdims=True)
    return centered / np.sqrt(np.mean(centered * centered, axis=-1, keepdims=True) + 1e-5)


def fuse_for_npu(model, *, passes=(), lowerings=(), options=None, **fields):
    plugin = create_plugin(targets=[Target("npu", **fields)], passes=passes, lowerings=lowerings)
    return scopefuse.fuse(model, target="npu", plugins=[plugin], **options or {})


def list_outcomes(fused):
    return [(fusion.result.op, fusion.became) for fusion in fused.report.fusions]


@pytest.mark.parametrize("format", FORMATS)
def test_an_undeclared_type_stays_as_it_was(format):
    fused = fuse_for_npu(
        build(lambda x: silu(normalize(x)), format, x=(2, 8)), fallback="custom", supports=["LayerNorm"]
    )
    assert list_outcomes(fused) == [("LayerNorm", "custom"), ("Silu", "inline")]
    assert fused.report.fusions[1].note == "target npu does not support Silu"
    types = [node.type for node in Editor.open(fused.model).graph]
    assert {"LayerNorm", "Sigmoid", "Mul"} <= set(types) and "Sqrt" not in types


@pytest.mark.parametrize(
    ("conditions", "shape", "expected_note"),
    [
        ({"dtypes": ["float32"]}, (2, 8), ""),
        ({"dtypes": "float16"}, (2, 8), "with dtype float32"),
        ({"shapes": [(..., multiple_of(4))]}, ("batch", 3, 8), ""),
        ({"shapes": [(..., multiple_of(16))]}, (2, 8), "with input 0 of type float32[2, 8]"),
        ({"shapes": [(None, range(9))]}, ("batch", 8), ""),
        ({"shapes": [(None, None, None)]}, (2, 8), "with input 0"),
        ({"shapes": [(2, 8)]}, ("batch", 8), "with input 0"),
        ({"static_shapes": True}, ("batch", 8), "with the dynamic shape"),
        ({"where": lambda node: node.attributes["epsilon"] > 1e-3}, (2, 8), "`where` condition is false"),
    ],
)
def test_conditions_on_dtypes_shapes_and_attributes(conditions, shape, expected_note):
    model = build(normalize, x=shape)
    fused = fuse_for_npu(model, fallback="custom", supports=[SupportedOp("LayerNorm", **conditions)])
    (fusion,) = fused.report.fusions
    assert fusion.became == ("inline" if expected_note else "custom") and expected_note in fusion.note
    actual, original = (sorted(each.graph.node, key=lambda node: node.output[0]) for each in (fused.model, model))
    assert (actual == original) == bool(expected_note)


def test_entries_are_alternatives_and_are_inherited():
    supports = [SupportedOp("Silu", dtypes=["float16"]), SupportedOp("Silu", shapes=[(2, 8)])]
    targets = [Target("base", supports=supports), Target("npu", inherits=["base"], fallback="custom")]
    model = build(lambda x: silu(normalize(x)), x=(2, 8))
    fused = scopefuse.fuse(model, target="npu", plugins=[create_plugin(targets=targets)])
    assert list_outcomes(fused) == [("LayerNorm", "inline"), ("Silu", "custom")]


def test_a_malformed_declaration_is_an_error():
    with pytest.raises(PluginError, match="one tuple per input"):
        SupportedOp("Silu", shapes=(None, 8))
    with pytest.raises(PluginError, match="`where` condition of Silu raised KeyError"):
        fuse_for_npu(build(silu, x=(2, 8)), supports=[SupportedOp("Silu", where=lambda node: node.attributes["x"])])


class Block(ScopePass):
    stage = 50
    ops = [scopefuse.Op("Block", lambda x: normalize(x * scopefuse.ops.sigmoid(x)))]

    def run(self, graph):
        for last in graph.find("LayerNorm"):
            first = last.inputs[0].node
            yield FusionScopesResult.of(Region([first, last], first.inputs[:1], last.outputs[:1]), "Block")


@pytest.mark.parametrize("format", FORMATS)
def test_an_unsupported_block_leaves_its_layers_to_be_lowered(format):
    model = build(lambda x: normalize(silu(x)), format, x=(2, 8))
    fused = fuse_for_npu(model, passes=[Block()], fallback="custom", supports=["Silu"])
    assert list_outcomes(fused) == [("Silu", "custom"), ("LayerNorm", "inline"), ("Block", "inline")]


def test_the_layers_in_an_unsupported_block_raise_the_opset():
    model = build(lambda x: normalize(silu(x)), opset=13, x=(2, 8))
    fused = fuse_for_npu(model, passes=[Block()], inherits=["onnx"], raises_opset=True, supports=["LayerNorm"])
    assert list_outcomes(fused)[1] == ("LayerNorm", "npu") and fused.report.opset_after == 17


def test_a_block_lowering_composes_those_of_its_layers():
    @lowering("Block", "npu")
    def emit_block(b, x):
        return b.lower("LayerNorm", b.op("Mul", x, b.op("Sigmoid", x)), axes=[-1], epsilon=1e-5)

    model = build(lambda x: normalize(silu(x)), opset=17, x=(2, 8))
    fused = fuse_for_npu(model, passes=[Block()], lowerings=[emit_block], inherits=["onnx"])
    assert list_outcomes(fused)[2] == ("Block", "npu") and not fused.report.fusions[2].unverified
    assert fused.model.graph.node[-1].op_type == "LayerNormalization"
    (*_, block) = fuse_for_npu(model, passes=[Block()], lowerings=[emit_block]).report.fusions
    assert block.note == "the target has no lowering of LayerNorm"


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("allow_unchecked", [False, True])
def test_an_unchecked_result_is_lowered_only_by_consent(format, allow_unchecked):
    @lowering("Head", "npu", allow_unchecked=allow_unchecked)
    def emit_head(b, x, bias):
        return b.op("Add", b.op("Sin", x), bias)

    model = build(name_scope("head")(lambda x: np.sin(x) + np.float32([1, 2, 3, 4])), format, x=(2, 4))
    fused = fuse_for_npu(model, lowerings=[emit_head], options={"wrap": ["head=Head"]})
    (fusion,) = fused.report.fusions
    assert not fusion.checked and fusion.became == ("npu" if allow_unchecked else "function")
    assert fusion.unverified == "Head has no definition" * allow_unchecked
    assert all(difference.acceptable for difference in fused.check())


class SplitSilu(ScopePass):
    stage = -1

    def run(self, graph):
        (gate,), (product,) = graph.find("sigmoid"), graph.find("mul")
        result = FusionScopesResult.of(Region([gate, product], gate.inputs, product.outputs), "Gate")
        result.add_inner_node("first", "Silu", 0)
        result.add_inner_node("second", "Vendor", "first", outputs=[0])
        yield result


@pytest.mark.parametrize("format", FORMATS)
def test_every_custom_node_has_typed_outputs_and_a_unique_name(format):
    model = scopefuse.fuse(build(lambda x: -silu(x), format, x=(2, 8)), target="custom", plugins=[SplitSilu()]).model
    nodes = [node for node in Editor.open(model).graph if node.type in ("Silu", "Vendor")]
    assert nodes[-1].output.shape == (2, 8) and len({node.native.name for node in nodes}) == 2
    if format == "onnx":
        assert [node.output.dtype for node in nodes] == ["float32"] * 2
    else:
        assert [list(node.native.attr["_output_types"].list.type) for node in nodes] == [[1]] * 2
