"""Hand-written results, and what the checks and the applier make of them, through the public API."""

import numpy as np
import onnx
import pytest
from pydantic import ValidationError

import scopefuse
from scopefuse import FusionScopesResult, InnerNode, Op, ScopePass
from scopefuse.testing import assert_fuses, assert_refuses, build, name_scope
from scopefuse.toolkit import Editor

each_format = pytest.mark.parametrize("format", ["onnx", "tensorflow"])
MAPS = {"inputs": {"tanh": [1], "sub": [None, 0]}, "outputs": {"mul": [0]}}
GATE = Op("Gate", lambda b, a, *, gain: (np.tanh(a) - b) * gain)


def layer(a, b):
    with name_scope("gate"):
        y = (np.tanh(a) - b) * 2
    return -y


def model(format="onnx", function=layer):
    return build(function, format, a=(2, 3), b=(2, 3))


class Given(ScopePass):
    """Proposes the same results whenever their scope is there."""

    def __init__(self, *results, ops=()):
        self.results, self.ops = results, ops

    def run(self, graph):
        return [result.model_copy(deep=True) for result in self.results if graph.find("tanh")]


def gate(**fields):
    return FusionScopesResult(**{"op": "Gate", "scopes": ["gate"], **MAPS, **fields})


def inner(factor=2.0):
    return [
        InnerNode(name="scaled", op="mul", inputs=["difference", "factor"], outputs=[0]),
        InnerNode(name="squashed", op="tanh", inputs=[1]),
        InnerNode(name="difference", op="sub", inputs=["squashed:0", 0]),
        InnerNode(name="factor", op="constant", attrs={"value": factor, "dtype": "float32"}),
    ]


def fused_node(fused):
    """The node behind the final Neg, read back from the written model."""
    return Editor.open(fused.model).graph["neg"].operands[0].node


@pytest.mark.parametrize(("format", "target"), [("onnx", "onnx"), ("onnx", "function"), ("tensorflow", "function")])
@pytest.mark.parametrize("fields", [{}, {"inner_nodes": inner()}], ids=["one op", "inner nodes"])
def test_runnable_targets_keep_the_outputs(format, target, fields):
    assert_fuses(Given(gate(**fields)), model(format), count=1, target=target)


@each_format
@pytest.mark.parametrize("target", ["function", "custom"])
def test_the_index_maps_order_the_inputs(format, target):
    fused = scopefuse.fuse(model(format), plugins=Given(gate()), target=target)
    assert [port.node.name for port in fused_node(fused).inputs] == ["b", "a"]
    (record,) = fused.report.fusions
    assert (record.became, record.checked, record.scope) == (target, False, "gate")
    view = fused.graphs[0]
    assert view.owner("gate/tanh") == record.result and view.owner("neg") is None
    assert view.moved("gate/mul") is view.graph["neg"].inputs[0] and view.moved("gate/tanh") is None


@each_format
def test_attributes_and_formats_reach_the_custom_node_and_the_report(format, tmp_path):
    result = gate(attrs={"gain": np.float32(2)}, input_formats={1: "NHWC"}, output_formats={0: "NCHW"})
    fused = scopefuse.fuse(model(format), plugins=Given(result, ops=[GATE]), target="custom")
    node = fused_node(fused)
    expected = {"gain": 2.0, "input_formats": ["", "NHWC"], "output_formats": ["NCHW"]}
    assert node.type == "Gate" and {name: node.attributes[name] for name in expected} == expected
    fused.save_report(tmp_path / "report.json")
    assert (loaded := scopefuse.Report.load(tmp_path / "report.json")) == fused.report
    assert loaded.fusions[0].checked and loaded.results[0].input_formats == {1: "NHWC"}


@each_format
def test_inner_nodes_that_only_a_back_end_knows_need_the_custom_target(format):
    result = gate()
    result.add_inner_node("kernel", "AcmeGate", 0, 1)
    result.add_inner_node("last", "abs", "kernel", outputs=[0])
    result.inner_node("kernel").input_formats = {0: "NC1HWC0"}
    last = fused_node(scopefuse.fuse(model(format), plugins=Given(result), target="custom"))
    assert (last.type, last.operands[0].node.type) == ("Abs", "AcmeGate")
    assert last.operands[0].node.attributes["input_formats"] == ["NC1HWC0"]
    assert scopefuse.fuse(model(format), plugins=Given(result)).report.fusions[0].became == "function"


def test_checked_inner_nodes_replace_the_members_in_onnx():
    fused = scopefuse.fuse(model(), plugins=Given(gate(inner_nodes=inner())))
    onnx.checker.check_model(fused.model, full_check=True)
    assert not fused.model.functions and fused.report.fusions[0].checked


def rewired(**inputs):
    return [node.model_copy(update={"inputs": inputs.get(node.name, node.inputs)}) for node in inner()]


@each_format
@pytest.mark.parametrize(
    ("words", "fields"),
    [
        ("no scope 'gat'", {"scopes": ["gat"]}),
        ("no node named", {"nodes": ["missing"]}),
        ("input of the model", {"nodes": ["a"]}),
        ("'anh' matches 0 members", {"inputs": {"anh": [1], "sub": [None, 0]}}),
        ("two keys match", {"inputs": {"tanh": [1], "gate/tanh": [1], "sub": [None, 0]}}),
        ("from b:0 to gate/sub is not in the input map", {"inputs": {"tanh": [0]}}),
        ("from b:0 to gate/sub is not in the input map", {"inputs": {"tanh": [0], "sub": [None]}}),
        ("two producers", {"inputs": {"tanh": [0], "sub": [None, 0]}}),
        ("no input from outside", {"inputs": {"tanh": [0], "sub": [2, 1]}}),
        ("has 1 inputs, not 2", {"inputs": {"tanh": [1, None], "sub": [None, 0]}}),
        ("nothing feeds fused inputs [1]", {"inputs": {"tanh": [2], "sub": [None, 0]}}),
        ("no outputs", {"outputs": {"mul": [None]}}),
        ("not numbered", {"outputs": {"mul": [1]}}),
        ("not numbered", {"outputs": {"mul": [1], "sub": [2]}}),
        ("output 0 has two producers", {"outputs": {"mul": [0], "sub": [0]}}),
        (
            "out of the region and back in",
            {
                "scopes": [],
                "nodes": ["gate/tanh", "gate/mul"],
                "inputs": {"tanh": [0], "mul": [1]},
                "outputs": {"tanh": [0], "mul": [1]},
            },
        ),
        ("differs from Gate", {"inner_nodes": inner(2.001)}),
        ("differs from Gate", {"inner_nodes": rewired(difference=[0, "squashed"])}),
        ("same name", {"inner_nodes": inner() + inner()[-1:]}),
        ("form a cycle", {"inner_nodes": rewired(squashed=["scaled"])}),
        ("no inner node produces", {"inner_nodes": rewired(difference=["squashed:1", 0])}),
        ("read inputs [1]", {"inner_nodes": rewired(difference=["squashed", 1])}),
        ("write outputs []", {"inner_nodes": inner()[1:]}),
    ],
)
def test_an_unsound_result_is_refused_and_changes_nothing(format, words, fields):
    original, proposer = model(format), Given(gate(**fields))
    fused = scopefuse.fuse(original, plugins=proposer)
    assert [words in each.reason for each in fused.report.refusals if each.pass_name == "given"] == [True]
    assert fused.model == original


@each_format
def test_a_definition_checks_attributes_and_the_order_of_inputs(format):
    assert_refuses(Given(gate(attrs={"gain": 2.001}), ops=[GATE]), model(format), because="differs from Gate")
    swapped = gate(attrs={"gain": 2}, inputs={"tanh": [0], "sub": [None, 1]})
    assert_refuses(Given(swapped, ops=[GATE]), model(format), because="differs from Gate")


@each_format
def test_a_disabled_port_still_feeds_a_function_but_not_a_custom_node(format):
    hidden = gate(inputs={"tanh": [0], "sub": [None, None]})
    assert_fuses(Given(hidden), model(format), count=1)
    bare = fused_node(scopefuse.fuse(model(format), plugins=Given(hidden), target="custom"))
    assert [port.node.name for port in bare.inputs] == ["a"]


@each_format
def test_an_inner_tensor_that_is_read_outside_survives(format):
    def leaky(a, b):
        with name_scope("gate"):
            y = ((squashed := np.tanh(a)) - b) * 2
        return -y, np.exp(squashed)

    assert_fuses(Given(gate()), model(format, leaky), count=1)
    bare = fused_node(scopefuse.fuse(model(format, leaky), plugins=Given(gate()), target="custom"))
    assert "Gate" in (bare.type, bare.operands[0].node.type)


@each_format
def test_the_larger_of_two_overlapping_results_wins(format):
    small = FusionScopesResult(op="Small", nodes=["gate/mul", "neg"], inputs={"mul": [0]}, outputs={"neg": [0]})
    report = scopefuse.fuse(model(format), plugins=Given(small, gate())).report
    assert report.counts == {"Gate": 1}
    assert any("overlaps the larger Gate" in refusal.reason for refusal in report.refusals)


def test_devices_must_agree_and_control_edges_move_to_the_fused_node():
    editor = Editor.open(model("tensorflow"))
    graph = editor.graph
    editor.add_control(editor.add("NoOp", name="before"), graph["gate/sub"])
    editor.add_control(graph["gate/tanh"], editor.add("NoOp", name="after"))
    editor.update(graph["gate/tanh"], device="/cpu:0")
    node = fused_node(scopefuse.fuse(editor.to_message(), plugins=Given(gate())))
    assert [n.name for n in (*node.control_inputs, *node.control_outputs)] == ["before", "after"]
    assert node.device == "/cpu:0"
    editor.update(graph["gate/mul"], device="/cpu:1")
    assert_refuses(Given(gate()), editor.to_message(), because="several devices")


def test_an_op_that_callers_run_by_name_cannot_be_a_member():
    editor = Editor.open(model("tensorflow"))
    editor.add_control(editor.graph["gate/tanh"], editor.add("NoOp", name="gate/update"))
    assert_refuses(Given(gate()), editor.to_message(), because="gate/update is run by name")


@pytest.mark.parametrize("fields", [{"op": ""}, {"inputs": {"a": [-1]}}, {"attrs": {"f": object()}}, {"input": {}}])
def test_a_malformed_result_cannot_be_made(fields):
    with pytest.raises(ValidationError):
        gate(**fields)
