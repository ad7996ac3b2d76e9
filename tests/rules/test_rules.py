import json
from pathlib import Path

import numpy as np
import pytest

import scopefuse
from scopefuse import ScopefuseError, draft_rules
from scopefuse.testing import build, name_scope
from scopefuse.toolkit import Editor
from tests.zoo import run
from tests.zoo.libraries import tf

DYNAMO = Path(__file__).parents[1] / "zoo/exports/encoder_dynamo.onnx"
SCOPE = {
    "id": "Mixer",
    "match_kind": "scope",
    "instances": ["block_1/", "block_10"],
    "inputs": [[{"node": "sub$", "port": 1}], [{"node": "tanh$", "port": 0}, {"node": "mul$", "port": 1}]],
    "outputs": [{"node": "mul$", "port": 0}],
    "custom_attributes": {"mode": "fast", "sizes": [1, 2], "nested": {"é": True}},
    "comment": "unknown keys are tolerated",
}
POINTS = {
    "id": "Head",
    "match_kind": "points",
    "instances": {"start_points": ["head/sin", "head/cos"], "end_points": ["head/add"]},
}


def blocks(x, z):
    for name in ("block_1", "block_10"):
        with name_scope(name):
            x = (np.tanh(x) + 0.5 - z) * x
    with name_scope("head"):
        total = (sine := np.sin(x)) + np.cos(z)
        return total, -sine


@pytest.fixture(params=["onnx", "tensorflow"])
def model(request):
    return build(blocks, request.param, x=(2, 3), z=(3,))


def fuse(model, **settings):
    fused = scopefuse.fuse(model, **settings)
    assert all(difference.largest == 0 for difference in fused.check())
    return fused


def list_reasons(model, **settings):
    report = scopefuse.fuse(model, **settings).report
    return [refusal.reason for refusal in report.refusals if refusal.plugin in ("rules", "--wrap")]


def test_a_scope_rule_wraps_each_instance_with_its_constants(model):
    first, second = (fused := fuse(model, rules=SCOPE)).report.results
    assert (first.op, first.attrs) == ("Mixer", SCOPE["custom_attributes"])
    assert second.inputs == {"block_10/tanh": [1], "block_10/sub": [None, 0], "block_10/mul": [None, 1]}
    call = Editor.open(fused.model).graph["head/sin"].operands[0].node
    assert len(call.inputs) == 2 and call.inputs[0].node.name == "z"


def test_a_points_rule_gains_the_outputs_that_it_does_not_list(model):
    (result,) = fuse(model, rules=POINTS | {"op": "Detect"}).report.results
    assert (result.op, result.inputs) == ("Detect", {"head/sin": [0], "head/cos": [1]})
    assert result.outputs["head/add"] == [0] and len(result.outputs) > 1


def test_points_can_be_excluded():
    model = build(lambda x: -np.sin(np.exp(np.tanh(x))), x=(2,))
    rule = POINTS | {"include_inputs_to_sub_graph": False, "include_outputs_to_sub_graph": False}
    rule["instances"] = {"start_points": ["tanh"], "end_points": ["neg"]}
    assert fuse(model, rules=rule).report.results[0].nodes == ["exp", "sin"]


def test_a_shared_constant_does_not_join_other_layers_to_the_match():
    def shared(x):
        gain = x.constant(2.0)
        return np.tanh(x * gain) * gain

    rule = POINTS | {"instances": {"start_points": ["tanh"], "end_points": ["mul_1"]}}
    assert fuse(build(shared, x=(2,)), rules=rule).report.results[0].nodes == ["tanh", "mul_1"]


@pytest.mark.parametrize(
    ("rule", "message_pattern"),
    [
        (SCOPE | {"instances": ["nowhere/"]}, "no node's name starts with nowhere/"),
        (SCOPE | {"instances": ["block_1/"], "inputs": [[{"node": "gone$", "port": 0}]]}, "no node matches the input"),
        (SCOPE | {"instances": ["block_1/"], "outputs": [{"node": ".*", "port": 0}]}, "matches both"),
        (SCOPE | {"instances": ["block_1/"], "outputs": [{"node": "mul$", "port": 1}]}, "has no output 1"),
        (SCOPE | {"instances": ["block_1/"], "inputs": [[{"node": "sub$", "port": p} for p in (0, 1)]]}, "2 tensors"),
        (POINTS | {"instances": {"start_points": ["head/sin"], "end_points": ["gone"]}}, "the point gone matches 0"),
        (POINTS | {"instances": {"start_points": ["head/sin"], "end_points": ["head/add"]}}, "head/cos -> z"),
        ({"id": "ObjectDetectionAPIOutputReplacement", "match_kind": "general"}, "skipped"),
    ],
)
def test_a_rule_that_does_not_apply_says_why_once(model, rule, message_pattern):
    assert [message_pattern in reason for reason in list_reasons(model, rules=rule)] == [True]


def test_rules_come_before_passes_and_a_known_op_is_checked():
    model = build(name_scope("act")(lambda x: x * x.sigmoid()), x=(2, 3))
    rule = {"id": "Mine", "match_kind": "scope", "instances": ["act/"]}
    assert fuse(model, rules=rule).report.counts == {"Mine": 1}
    assert scopefuse.fuse(model, rules=rule | {"op": "Silu"}).report.fusions[0].checked
    assert "differs from Mish" in list_reasons(model, rules=rule | {"op": "Mish"})[0]


def test_wrap_takes_globs_and_names_and_applies_in_order(model):
    assert fuse(model, wrap="block_*").report.counts == {"Block": 2}
    assert fuse(model, wrap=["head=Tail", "*"]).report.counts["Tail"] == 1
    assert list_reasons(model, wrap="blok") == ["no scope or class matches blok"]
    with pytest.raises(ScopefuseError, match="GLOB=OP"):
        scopefuse.fuse(model, wrap="head=")


def test_wrap_takes_pytorch_classes():
    counts = scopefuse.fuse(DYNAMO, wrap=["torch.nn.modules.linear.Linear", "LayerNorm", "EncoderLayer"]).report.counts
    assert counts == {"Linear": 12, "LayerNormScope": 5, "EncoderLayer": 2}


@pytest.mark.parametrize("resource", [False, True])
def test_wrap_leaves_variables_and_their_initialisers_outside(resource):
    with tf.Graph().as_default() as graph:
        x = tf.placeholder("float32", [1, 2], "x")
        with tf.variable_scope("dense"):
            y = tf.tanh(x @ tf.get_variable("w", [2, 2], use_resource=resource))
        tf.identity(y, "y")
        tf.global_variables_initializer()
    fused = scopefuse.fuse(graph.as_graph_def(), wrap="dense")
    assert fused.report.counts == {"Dense": 1}
    with tf.Graph().as_default(), tf.Session() as session:
        tf.import_graph_def(tf.GraphDef.FromString(fused.model.SerializeToString()), name="")
        session.run("init")
        assert session.run("y:0", {"x:0": [[0, 0]]}).tolist() == [[0, 0]]


def test_wrapping_every_scope_leaves_a_saver_working(tmp_path):
    with tf.Graph().as_default(), tf.Session() as session:
        x = tf.placeholder("float32", [1, 2], "x")
        with tf.variable_scope("dense"):
            y = tf.tanh(x @ tf.get_variable("w", [2, 2], use_resource=False))
        tf.identity(y[0], "y")
        session.run(tf.global_variables_initializer())
        tf.train.Saver().save(session, str(tmp_path / "model"))
    report = fuse(tmp_path / "model.meta", wrap="*").report
    assert report.counts["Dense"] == 1 and not [each for each in report.refusals if each.scope == "strided_slice"]


def test_a_scope_that_contains_a_whole_loop_is_wrapped():
    tf.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph:
            x = tf.placeholder("float32", [None, 2], "x")
            with tf.name_scope("Preprocessor"):
                y = tf.map_fn(lambda row: row * 2, x) - 1
            tf.identity(y, "y")
    finally:
        tf.enable_control_flow_v2()
    fused = scopefuse.fuse(graph.as_graph_def(), rules={"id": "Pre", "match_kind": "scope", "instances": [".*Pre.*/"]})
    assert fused.report.counts == {"Pre": 1}
    assert run(fused.model, {"x:0": [[1, 2], [3, 4]]}, ["y:0"])[0].tolist() == [[1, 3], [5, 7]]


def test_a_printed_rule_applies_unedited(model):
    (rule,) = json.loads(draft_rules(model, "block_*"))
    assert rule["instances"] == ["block_1/", "block_10/"]
    assert (rule["inputs"], rule["outputs"]) == (SCOPE["inputs"][::-1], SCOPE["outputs"])
    assert fuse(model, rules=rule).report.counts == {"Block": 2}


def test_printed_rules_apply_to_dynamo_exports():
    rules = json.loads(draft_rules(DYNAMO, "Sequential"))
    assert scopefuse.fuse(DYNAMO, rules=rules).report.counts["Sequential"] == 2


def test_completing_fills_only_missing_ports(model):
    given = [{key: value for key, value in SCOPE.items() if key != "outputs"}, POINTS]
    assert json.loads(draft_rules(model, rules=given)) == [{"version": 1, **rule} for rule in (SCOPE, POINTS)]


def test_a_rule_of_a_later_version_is_rejected(model):
    with pytest.raises(ScopefuseError, match="version"):
        draft_rules(model, rules={**SCOPE, "version": 2})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_load_as_editors_save_them(model, encoding, tmp_path):
    text = json.dumps([SCOPE], indent=1, ensure_ascii=False).replace("\n", "\r\n")
    (path := tmp_path / "rules.JSON").write_bytes(text.encode(encoding))
    assert scopefuse.fuse(model, rules=path).report.results[0].attrs == SCOPE["custom_attributes"]


@pytest.mark.parametrize(
    ("content", "message_pattern"),
    [
        ("", "not valid JSON"),
        ('[{"id": "a",\n?}]', "line 2"),
        ('[{"id": "a", "id": "b"}]', "'id' has two values"),
        (SCOPE, "must contain an array"),
        ([SCOPE, 1], "entry 2"),
        ([POINTS, SCOPE | {"match_kind": "pattern"}], "entry 2 (Mixer): match_kind: it must be scope"),
        ([SCOPE | {"id": ""}], "entry 1: id:"),
        ([SCOPE | {"instances": ["a", "("]}], "instances[1]: '(' is not a regular expression"),
        ([SCOPE | {"inputs": [[{"node": "a", "port": -1}]]}], "inputs[0][0].port"),
        ([POINTS | {"instances": {"start_points": ["a"]}}], "instances.end_points: Field required"),
    ],
)
def test_errors_point_at_the_entry(content, message_pattern, tmp_path):
    (path := tmp_path / "rules.json").write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(ScopefuseError) as error:
        scopefuse.fuse(DYNAMO, rules=path)
    assert str(path) in str(error.value) and message_pattern in str(error.value)
