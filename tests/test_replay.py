"""`apply`: reports replay to the same bytes, and stored or edited results are verified again."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import scopefuse
from scopefuse import FusionScopesResult, Report, ScopefuseError, formula
from scopefuse.cli import main
from scopefuse.testing import build, name_scope
from tests.zoo.libraries import tf

ENCODER = Path(__file__).parents[1] / "examples/encoder.onnx"
RELEASE = Path(__file__).parent / "compatibility/v0.1.0"


def dump_report(fused):
    return json.loads(fused.report.model_dump_json())


def assert_replays(model, transform=scopefuse.fuse, **options):
    fused = transform(model, **options)
    replayed = scopefuse.apply(model, dump_report(fused), plugins=options.get("plugins", ()))
    assert fused.report.fusions and replayed.report.fusions == fused.report.fusions
    assert replayed.model.SerializeToString(deterministic=True) == fused.model.SerializeToString(deterministic=True)
    return fused


@pytest.mark.parametrize(
    "options",
    [
        {"opset": 20},
        {"target": "onnxruntime", "outline": ["layers.*", "*/mlp"]},
        {"target": "custom", "skip_scopes": ["layers.1"], "disable": ["gelu"]},
        {"wrap": ["layers.0/mlp=MLP", "layers.1/mlp"]},
        {"input_shapes": {"input_ids": [1, "length"], "attention_mask": [1, "length"]}},
    ],
    ids=lambda options: "-".join(options),
)
def test_settings_replay(options):
    assert_replays(ENCODER, **options)


def test_the_command_writes_the_same_file(tmp_path):
    def invoke(*arguments):
        return CliRunner().invoke(main, list(map(str, arguments)))

    report = tmp_path / "report.json"
    invoke("fuse", ENCODER, "-o", tmp_path / "first.onnx", "--target", "onnxruntime", "--report", report)
    assert invoke("apply", ENCODER, report, "-o", tmp_path / "second.onnx", "--check").exit_code == 0
    assert (tmp_path / "first.onnx").read_bytes() == (tmp_path / "second.onnx").read_bytes()

    content = json.loads(report.read_text())
    result = content["fusions"][0]["result"]
    result["attrs"]["epsilon"] = 0.5
    report.write_text(json.dumps(content))
    failure = invoke("apply", ENCODER, report, "-o", tmp_path / "third.onnx")
    assert failure.exit_code == 1 and result["name"] in failure.output and not (tmp_path / "third.onnx").exists()
    partial = invoke("apply", ENCODER, report, "-o", tmp_path / "third.onnx", "--skip-refused")
    assert partial.exit_code == 0 and result["name"] in partial.output


BODIES = """<ir_version: 8, opset_import: ["": 17, "local": 1]>
g (float[2, 8] x, bool flag) => (float[2, 8] y) {
    first = local.Activation(x)
    second = local.Activation(first)
    y = If(flag) <
        then_branch = branch () => (float[2, 8] out) { gate = Sigmoid(first)  out = Mul(first, gate) },
        else_branch = branch () => (float[2, 8] out) { gate = Sigmoid(second)  out = Mul(second, gate) }>
}
<domain: "local", opset_import: ["": 17]>
Activation(u) => (w) { v = Sigmoid(u)  w = Mul(u, v) }"""


def test_functions_and_bodies_of_one_name():
    model = onnx.parser.parse_model(BODIES)
    fused = assert_replays(model, target="function")
    assert [fusion.graph for fusion in fused.report.fusions] == ["Activation"] * 2 + ["branch"] * 2
    content = dump_report(fused)
    del content["fusions"][2]
    assert scopefuse.apply(model, content).report.fusions[2:] == fused.report.fusions[3:]
    content = dump_report(fused)
    for record in content["fusions"]:
        del record["graph_index"], record["stage"]
    assert scopefuse.apply(model, content).model == fused.model


def test_a_saved_model_with_functions_that_its_signature_does_not_call(tmp_path):
    module, signature = tf.Module(), [tf.TensorSpec([None, 8])]
    module.serve = tf.function(lambda x: x * tf.sigmoid(x), input_signature=signature, autograph=False)
    module.__call__ = tf.function(lambda x: -(x * tf.sigmoid(x)), input_signature=signature, autograph=False)
    tf.saved_model.save(module, tmp_path / "model", signatures=module.serve)
    assert assert_replays(tmp_path / "model").report.hidden_fusions
    options = {"rename_outputs": ["y"], "opset": 17, "target": "function"}
    assert assert_replays(tmp_path / "model", scopefuse.convert, **options).model.graph.output[0].name == "y"


def build_gate(format="onnx"):
    return build(name_scope("block")(lambda x: np.sin(x * x.sigmoid())), format, x=(2, 8))


SILU = {
    "op": "Silu",
    "name": "block/act",
    "nodes": ["block/sigmoid", "block/mul"],
    "inputs": {"sigmoid": [0], "mul": [0]},
    "outputs": {"mul": [0]},
}


@pytest.mark.parametrize("format", ["onnx", "tensorflow"])
@pytest.mark.parametrize("members", [{"nodes": ["block/act", "block/sin"]}, {"scopes": ["block"]}], ids=str)
def test_plain_nested_results(format, members):
    outer = {"op": "Block", **members, "inputs": {"act": [0]}, "outputs": {"sin": [0]}}
    fused = scopefuse.apply(build_gate(format), [SILU, outer], target="function")
    outcomes = [(fusion.result.op, fusion.checked, fusion.parent) for fusion in fused.report.fusions]
    assert outcomes == [("Silu", True, "block/Block"), ("Block", False, "")]
    assert all(difference.acceptable for difference in fused.check())


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"op": "Gelu", "attrs": {"approximate": "none"}}, "differs from Gelu"),
        ({"attrs": {"unknown": 1}}, "unknown"),
        ({"op": "LayerNorm"}, "LayerNorm"),
        ({"nodes": ["block/sigmoid", "block/product"]}, "there is no node named 'block/product'"),
        ({"inputs": {"sigmoid": [0]}}, "is not in the input map"),
        ({"outputs": {"mul": [1]}}, "not numbered"),
        ({"outputs": {"mul": "first"}}, "outputs.mul"),
        ({"members": []}, "members: Extra inputs"),
    ],
)
def test_a_result_that_does_not_fit_is_refused_by_name(changes, expected):
    with pytest.raises(ScopefuseError, match="'block/act'") as error:
        scopefuse.apply(build_gate(), [SILU | changes])
    assert expected in str(error.value)


def test_overlapping_results_are_refused_and_the_given_records_are_unchanged():
    results = [FusionScopesResult(**SILU), FusionScopesResult(**SILU | {"name": ""})]
    with pytest.raises(ScopefuseError, match="Silu at index 1: its members belong to another result"):
        scopefuse.apply(build_gate(), results)
    assert scopefuse.apply(build_gate(), results, skip_refused=True).report.counts == {"Silu": 1}
    assert not results[1].name


def test_a_verified_result_needs_its_plugin():
    @formula("SoftCap", around={"tanh"})
    def soft_cap(x, *, cap: float):
        return cap * np.tanh(x / cap)

    model = build(lambda x: np.tanh(x / 3) * 3, x=(2, 8))
    fused = assert_replays(model, plugins=[soft_cap])
    with pytest.raises(ScopefuseError, match="no plugin defines SoftCap"):
        scopefuse.apply(model, fused.report)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("3", "must be a report or an array of results"),
        ("[3]", "result at index 0"),
        ("{", "is not valid JSON"),
        ('{"format": "onnx"}', "is not a report that this version reads: target"),
    ],
)
def test_a_malformed_file(content, expected, tmp_path):
    (tmp_path / "results.json").write_text(content)
    with pytest.raises(ScopefuseError, match=expected):
        scopefuse.apply(build_gate(), tmp_path / "results.json")


def test_a_report_cannot_name_plugins_to_load():
    content = dump_report(scopefuse.fuse(build_gate()))
    content["settings"]["plugins"] = ["plugin.py"]
    with pytest.raises(ScopefuseError, match=r"settings\.plugins"):
        scopefuse.apply(build_gate(), content)


@pytest.mark.parametrize("path", sorted(RELEASE.glob("reports/*.json")), ids=lambda path: path.stem)
def test_released_reports_apply(path):
    (model,) = RELEASE.glob(f"models/{path.stem.removesuffix('_rules')}.*")
    fused = scopefuse.apply(model, path)
    assert fused.report.counts == Report.load(path).counts
    assert all(difference.acceptable for difference in fused.check())


def test_an_attribute_of_the_wrong_type_is_refused_by_name():
    def check_limit(region, attrs):
        scopefuse.require(attrs["limit"] > 0, "the limit is not positive")

    class Definitions(scopefuse.ScopePass):
        ops = [scopefuse.Op("Limited", check=check_limit)]

    result = SILU | {"op": "Limited", "attrs": {"limit": "high"}}
    with pytest.raises(ScopefuseError, match=r"'block/act': its attributes or ports are malformed \(TypeError"):
        scopefuse.apply(build_gate(), [result], plugins=[Definitions()])
