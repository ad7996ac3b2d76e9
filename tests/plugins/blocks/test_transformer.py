import pytest

import scopefuse
from scopefuse import FusionScopesResult
from scopefuse.testing import build
from scopefuse_blocks.transformer import TransformerBlock
from tests.plugins.blocks.layers import BATCH, HEADS, MEMORY_LENGTH, SHAPE, WIDTH, Layers, build_stack
from tests.plugins.experts.mixtures import Mixture
from tests.zoo.onnx_builder import Graph, attention

ARRANGEMENTS = {
    "pre_norm": ({}, ["self_attention", "feed_forward"], False, False),
    "post_norm": ({}, ["self_attention", "feed_forward"], True, False),
    "parallel": ({}, ["self_attention", "feed_forward"], False, True),
    "cross": (
        {"memory": (BATCH, MEMORY_LENGTH, WIDTH)},
        ["self_attention", "cross_attention", "feed_forward"],
        False,
        False,
    ),
}


def fuse_blocks(model, **settings):
    fused = scopefuse.fuse(model, **{"enable": ["blocks"], "target": "function", **settings})
    return fused, [fusion for fusion in fused.report.fusions if fusion.result.op == "TransformerBlock"]


def assert_unchanged(fused):
    assert all(difference.acceptable for difference in fused.check())


@pytest.mark.parametrize(("format", "named"), [("onnx", True), ("onnx", False), ("tensorflow", True)])
@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_each_arrangement_becomes_one_checked_block_per_layer(arrangement, format, named):
    inputs, sublayers, post_norm, parallel = ARRANGEMENTS[arrangement]
    model = build_stack(arrangement.replace("cross", "pre_norm"), format, named=named, **inputs)
    fused, blocks = fuse_blocks(model)
    assert [(block.checked, block.became) for block in blocks] == [(True, "function")] * 2
    attrs = blocks[0].result.attrs
    assert (attrs["sublayers"], attrs["post_norm"], attrs["parallel"]) == (sublayers, post_norm, parallel)
    assert attrs == blocks[1].result.attrs
    assert [block.result.scopes[:1] for block in blocks] == ([["layers.0"], ["layers.1"]] if named else [[], []])
    outside = [fusion.result.op for fusion in fused.report.fusions if not fusion.parent]
    assert sorted(outside) == ["RMSNorm", "TransformerBlock", "TransformerBlock"]
    if format == "onnx":
        assert_unchanged(fused)


def test_the_steps_are_the_same_in_both_formats():
    steps = [
        fuse_blocks(build_stack("post_norm", format))[1][0].result.attrs["steps"] for format in ("onnx", "tensorflow")
    ]
    assert steps[0] == steps[1]
    expected = ["QKVProjection", "Attention", "Linear", "add", "RMSNorm", "MLP", "add", "RMSNorm"]
    assert [step["op"] for step in steps[0]] == expected


def test_a_branch_may_fork():
    fused, blocks = fuse_blocks(build_stack("shifted"))
    assert len(blocks) == 2
    assert_unchanged(fused)


def test_experts_are_a_step_with_a_reference():
    g = Graph()
    x = (x := g.input()) + attention(g, x)[0]
    fused, [block] = fuse_blocks(g.case(x + Mixture()(g, x)).model, target="custom")
    assert "MoE" in [step["op"] for step in block.result.attrs["steps"]]
    assert_unchanged(fused)


def test_a_cache_is_an_input_and_an_output():
    def apply_layer(x, past_key, past_value):
        layers = Layers()
        return [layers.apply_pre_norm(x, past=[past_key, past_value]), *layers.present]

    cache = (BATCH, HEADS, "past", WIDTH // HEADS)
    fused, [block] = fuse_blocks(build(apply_layer, x=SHAPE, past_key=cache, past_value=cache))
    assert len(block.result.attrs["outputs"]) == 3
    assert_unchanged(fused)


@pytest.mark.parametrize("name", ["encoder", "decoder_cache"])
@pytest.mark.parametrize("exporter", ["script", "dynamo"])
def test_the_references_of_exported_blocks_compute_what_the_model_does(name, exporter):
    """Under the custom target, `check` runs each block through its reference alone."""
    fused, blocks = fuse_blocks(f"tests/zoo/exports/{name}_{exporter}.onnx", target="custom")
    assert blocks
    assert {block.became for block in blocks} == {"custom"}
    assert_unchanged(fused)


@pytest.mark.parametrize(
    ("apply_layer", "reason"),
    [
        (lambda layers, x: x + layers.attend(x), "no feed-forward network follows"),
        (lambda layers, x: layers.feed_forward(layers.attend(x)), "not added to its input"),
        (
            lambda layers, x: (y := x + layers.attend(x).native("Atan")) + layers.feed_forward(y),
            "Atan has no reference",
        ),
    ],
)
def test_other_arrangements_are_refused_with_a_reason(apply_layer, reason):
    fused, blocks = fuse_blocks(build(lambda x: apply_layer(Layers(), x), x=SHAPE))
    assert not blocks
    assert any(
        reason in refusal.reason for refusal in fused.report.refusals if refusal.pass_name == "transformer_block"
    )


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda result: result.attrs["steps"][4]["attrs"].update(epsilon=1e-3), "attribute steps"),
        (lambda result: result.attrs["steps"][3].update(op="sub"), "attribute steps"),
        (lambda result: result.attrs.update(post_norm=False), "attribute post_norm"),
        (lambda result: next(ports for ports in result.inputs.values() if 6 in ports).insert(1, None), ""),
    ],
)
def test_a_result_that_misdescribes_its_members_is_refused(edit, reason):
    class EditedBlock(TransformerBlock):
        def match(self, *arguments):
            result = FusionScopesResult.model_validate_json(super().match(*arguments).model_dump_json())
            edit(result)
            return result

    settings = {"plugins": [EditedBlock()], "enable": ["blocks", "edited_block"], "disable": ["transformer_block"]}
    fused, blocks = fuse_blocks(build_stack("post_norm"), **settings)
    assert not blocks
    assert any(reason in refusal.reason for refusal in fused.report.refusals if refusal.pass_name == "edited_block")
