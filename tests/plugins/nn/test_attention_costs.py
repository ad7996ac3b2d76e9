"""A layer with split heads is lowered only if no guard makes the kernel slower."""

import pytest

import scopefuse
from tests.plugins.nn.judge import fuse_everywhere, types
from tests.plugins.nn.test_attention_guards import add_qkv, attend, create_feed, get_note
from tests.zoo.onnx_builder import Graph
from tests.zoo.runtimes import assert_same_outputs


@pytest.mark.parametrize(("batch", "native"), [("b", ()), (3, ("onnx",))])
def test_a_dynamic_batch_needs_a_check_that_outweighs_the_kernel(batch, native):
    g = Graph()
    q, k, v = (g.input(name, [batch, 2, 5, 8]) for name in "qkv")
    case = g.case(g.Softmax(q @ g.Transpose(k, perm=[0, 1, 3, 2]), axis=-1) @ v, feeds=[create_feed(g)])
    _, report = fuse_everywhere(case, "Attention", native=native)
    assert ("already split" in get_note(report)) == (not native)
    model = scopefuse.fuse(case.model, target="onnx-standard").model
    assert "Attention" in types(model)
    assert_same_outputs(case, model)


def test_transposing_the_output_does_not_pay_for_the_guards_of_split_inputs():
    g = Graph()
    y = attend(g, *add_qkv(g), lambda scores: scores + g.input("bias", ["b", 1, "t", "s"]))
    _, report = fuse_everywhere(g.case(y, feeds=[create_feed(g)]), "Attention", native=())
    assert "already split" in get_note(report)
