"""The framework under block passes: scope classes, covered scopes, and types that give way to a plugin's."""

from collections import Counter

import numpy as np
import pytest

import scopefuse
from scopefuse import Array, BlockPass, FusionScopesResult, Region, ScopePass, ScopePattern, Weight, formula
from scopefuse.testing import assert_fuses, build, name_scope
from tests.plugins.blocks.layers import SHAPE, WIDTH, Layers, build_stack
from tests.zoo.data import noise


def build_scaled_layers(factors, *, named=True):
    def apply_layers(x):
        for index, factor in enumerate(factors):
            with Layers(named=named).scope(f"layers.{index}"):
                x = np.tanh(x @ noise(str(index), (WIDTH, WIDTH)) * factor)
        return x

    return build(apply_layers, x=SHAPE)


def test_scopes_are_equal_if_they_differ_only_in_names_and_weights():
    tree = scopefuse.scope_tree(build_scaled_layers([2, 2, 2, 3, 2]))
    classes = scopefuse.classify_scopes(tree.root.children.values())
    # The first layer reads an input, which has the same type and shape as an inner tensor.
    assert [[scope.name[-1] for scope in each.nodes] for each in classes] == [["0", "1", "2", "4"], ["3"]]


@pytest.mark.parametrize(("named", "expected_call_count"), [(True, 2), (False, 5)])
def test_a_class_of_scopes_is_searched_once(named, expected_call_count):
    anchors = []

    class Dense(BlockPass):
        around = ("tanh",)
        pattern = ScopePattern(ops={"matmul|gemm": 1, "tanh": 1})

        def match(self, anchor, nodes, graph):
            anchors.append(anchor)
            chain = scopefuse.trace_producers(anchor.output, lambda node: node is anchor or node.op == "mul")
            region = Region([port.node for port in chain], chain[-1].node.operands, [anchor.output])
            return FusionScopesResult.of(region, "Dense")

    fused = scopefuse.fuse(build_scaled_layers([2, 2, 2, 3, 2], named=named), plugins=[Dense()])
    assert (fused.report.counts["Dense"], len(anchors)) == (5, expected_call_count)
    assert all(difference.acceptable for difference in fused.check())


@pytest.mark.parametrize("named", [True, False])
def test_a_formula_with_a_pattern_cuts_its_block_out_of_a_larger_scope(named):
    @formula("SwishMLP", pattern=ScopePattern(ops={"matmul": scopefuse.at_least(3)}))
    def swish_mlp(x: Array, gate: Weight, up: Weight, down: Weight) -> Array:
        return ((y := x @ gate) * scopefuse.ops.sigmoid(y) * (x @ up)) @ down

    assert_fuses(
        swish_mlp, build_stack("pre_norm", named=named), count=2, after=["silu", "rms_norm"], target="function"
    )


@pytest.mark.parametrize("format", ["onnx", "tensorflow"])
def test_a_result_lists_the_scopes_that_it_covers_whole(format):
    def apply_layers(x):
        with name_scope("outer"):
            with name_scope("act"):
                x = x * name_scope("gate")(x.sigmoid)()
            x = np.tanh(x)
            return x * x.sigmoid()

    results = scopefuse.fuse(build(apply_layers, format, x=SHAPE)).report.results
    assert [result.scopes for result in results] == [["outer/act", "outer/act/gate"], []]


def test_the_summary_nests_blocks():
    from scopefuse.report.terminal import format_summary

    report = scopefuse.fuse(build_stack("post_norm"), enable=["blocks"], target="function").report
    lines = [line.partition("  as ")[0].rstrip() for line in format_summary(report)]
    assert {"  2  TransformerBlock", "  2    MLP", "  2      Silu", "  1  RMSNorm"} <= set(lines)


class Mlp(ScopePass):
    """A third-party pass that has the name, and uses the type, of a shipped one."""

    pattern = ScopePattern(name="mlp")

    def fuse(self, scope):
        members = [node for node in scope.all_nodes if not node.is_constant]
        return FusionScopesResult.of(Region(members, scope.inputs, scope.outputs), "MLP", {"tile": 16})


@formula("GatedMLP")
def double_tanh(x: Array) -> Array:
    return np.tanh(x * 2)


@pytest.mark.parametrize("settings", [{"plugins": [Mlp()]}, {"wrap": ["*/mlp=MLP"]}])
def test_an_undefined_type_keeps_its_meaning_beside_a_shipped_one(settings):
    report = scopefuse.fuse(build_stack("post_norm"), **settings).report
    assert Counter((f.checked, f.became) for f in report.fusions if f.result.op == "MLP") == {(False, "function"): 2}


def test_a_defined_type_displaces_the_shipped_one_and_its_lowerings():
    settings = {"plugins": [double_tanh], "enable": ["blocks"], "disable": ["linear"], "target": "onnxruntime"}
    [fusion] = scopefuse.fuse(build_scaled_layers([2]), **settings).report.fusions
    assert (fusion.pass_name, fusion.checked, fusion.became, fusion.note) == ("double_tanh", True, "function", "")
