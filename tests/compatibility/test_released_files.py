"""The reports, rule files and fused models that version 0.1.0 wrote (see `write_fixtures.py`) still work."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import scopefuse
from scopefuse import FusionScopesResult, InnerNode, Report
from scopefuse.report.records import FusionRecord, RefusalRecord
from scopefuse.toolkit import Editor
from scopefuse_rnn.description import Layer
from tests.zoo import run
from tests.zoo.data import noise
from tests.zoo.libraries import tf

RELEASE = Path(__file__).parent / "v0.1.0"
REPORTS = sorted(RELEASE.glob("reports/*.json"))
MODEL_NAMES = ("layers_onnx.onnx", "layers_tensorflow.pb", "branches.onnx", "recurrent.pb")


def load_message(path):
    return (onnx.ModelProto if path.suffix == ".onnx" else tf.GraphDef).FromString(path.read_bytes())


def assert_contains(actual, expected, location="report"):
    """Assert equality, except that a dictionary in `actual` may have additional keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{location}.{key} is missing"
            assert_contains(actual[key], value, f"{location}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), location
        for index, (actual_item, expected_item) in enumerate(zip(actual, expected, strict=True)):
            assert_contains(actual_item, expected_item, f"{location}[{index}]")
    else:
        assert actual == expected, location


@pytest.mark.parametrize("path", REPORTS, ids=lambda path: path.stem)
def test_a_report_loads_without_loss(path):
    assert_contains(json.loads(Report.load(path).model_dump_json()), json.loads(path.read_bytes()))


def test_the_reports_set_every_released_field():
    reports = [json.loads(path.read_bytes()) for path in REPORTS]
    fusions = [fusion for report in reports for fusion in report["fusions"]]
    results = [fusion["result"] for fusion in fusions]
    records = {
        Report: reports,
        FusionRecord: fusions,
        RefusalRecord: [refusal for report in reports for refusal in report["refusals"]],
        FusionScopesResult: results,
        InnerNode: [node for result in results for node in result["inner_nodes"]],
    }
    for record_type, instances in records.items():
        assert {key for instance in instances for key, value in instance.items() if value} == instances[0].keys()
        assert instances[0].keys() <= record_type.model_fields.keys()
    assert {fusion["checked"] for fusion in fusions} == {False, True}


def test_stored_recurrent_attributes_decode():
    (result,) = Report.load(RELEASE / "reports/recurrent.json").results
    inputs = Editor.open(RELEASE / "custom/recurrent.pb").scope_tree().root.only("LSTM").inputs
    (cell,) = Layer.decode(inputs, result.attrs).directions[0].cells
    assert [gate.name for gate in cell.gates] == ["input", "forget", "candidate", "output"]


@pytest.mark.parametrize("name", MODEL_NAMES[:2])
def test_a_rule_file_selects_the_same_regions(name):
    def describe_rule_results(report):
        fusions = [fusion for fusion in report.fusions if fusion.plugin == rules.name]
        return [(fusion.checked, fusion.result.model_dump(include=fields)) for fusion in fusions]

    model, fields = RELEASE / "models" / name, {"op", "attrs", "nodes", "inputs", "outputs"}
    rules = RELEASE / f"rules/{model.stem}.json"
    report = scopefuse.fuse(model, rules=rules).report
    expected = describe_rule_results(Report.load(RELEASE / f"reports/{model.stem}_rules.json"))
    assert len(expected) == 5 and describe_rule_results(report) == expected
    assert [refusal.pass_name for refusal in report.refusals if refusal.plugin == rules.name] == ["UnknownPass"]
    assert json.loads(scopefuse.draft_rules(model, rules=rules)) == json.loads(rules.read_bytes())


@pytest.mark.parametrize("target", ["function", "custom"])
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_a_fused_model_round_trips(name, target, tmp_path):
    fused = scopefuse.fuse(path := RELEASE / target / name, target=target)
    fused.save(tmp_path / name)
    assert not fused.report.fusions
    assert load_message(tmp_path / name) == load_message(path)


def list_custom_ops(model):
    """Return the type, input count, output count and attributes of each fused node."""
    nodes = [node for graph in Editor.open(model).graphs for node in graph if node.semantics is None]
    ops = [[node.type, len(node.inputs), len(node.outputs), dict(node.attributes)] for node in nodes]
    return sorted(ops, key=lambda op: op[0])


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_custom_ops_keep_their_serialized_form(name):
    expected = list_custom_ops(RELEASE / "custom" / name)
    assert expected
    assert_contains(list_custom_ops(scopefuse.fuse(RELEASE / "models" / name, target="custom").model), expected, name)


@pytest.mark.parametrize(("name", "suffix"), [("layers_onnx.onnx", ""), ("layers_tensorflow.pb", ":0")])
def test_a_fused_model_can_be_edited_and_run(name, suffix):
    editor = Editor.open(RELEASE / "function" / name)
    editor.insert_after(editor.graph["head/tanh"].output, "Neg")
    feed = {f"x{suffix}": noise("x", (2, 5, 8)), f"mask{suffix}": noise("mask", (2, 5))}
    (expected,) = run(load_message(RELEASE / "models" / name), feed, [f"y{suffix}"])
    np.testing.assert_allclose(run(editor.to_message(), feed, [f"y{suffix}"])[0], -expected, atol=1e-6)
