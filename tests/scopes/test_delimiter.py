"""Node names whose scopes are separated by something other than a slash."""

import json

import pytest
from click.testing import CliRunner

import scopefuse
from scopefuse import FusionScopesResult, ModelError, ScopefuseError, ScopePass, ScopePattern
from scopefuse.cli import main
from scopefuse.limits import MAX_SCOPE_DEPTH
from scopefuse.testing import build, name_scope


def create_model(delimiter, model_format="onnx"):
    gate = name_scope("gate")(lambda x: x * x.sigmoid())
    model = build(name_scope("block")(lambda x: gate(x).tanh()), model_format, x=(2, 8))
    for node in model.graph.node if model_format == "onnx" else model.node:
        node.name = node.name.replace("/", delimiter)
        if model_format == "tensorflow":
            node.input[:] = [name.replace("/", delimiter) for name in node.input]
    return model


@pytest.mark.parametrize(("delimiter", "model_format"), [(".", "tensorflow"), ("::", "onnx")])
def test_the_delimiter_gives_the_scopes_that_slashes_would(delimiter, model_format):
    model = create_model(delimiter, model_format)
    assert [scope.path for scope in scopefuse.scope_tree(model)] == [""]
    tree = scopefuse.scope_tree(model, scope_delimiter=delimiter)
    assert [scope.path for scope in tree] == ["", "block", "block/gate"]
    assert [result.name for result in scopefuse.fuse(model, scope_delimiter=delimiter).report.results] == [
        "block/gate/Silu"
    ]
    assert not scopefuse.fuse(model, scope_delimiter=delimiter, skip_scopes=["block/gate"]).report.results


def test_convert_takes_the_delimiter():
    converted = scopefuse.convert(create_model(".", "tensorflow"), scope_delimiter=".")
    assert [result.name for result in converted.report.results] == ["block/gate/Silu"]


def test_the_keys_of_a_result_are_last_components():
    class Gate(ScopePass):
        stage, pattern = -5, ScopePattern(name="gate")

        def fuse(self, scope):
            sigmoid, product = (scope.only(op).name.rpartition(".")[2] for op in ("sigmoid", "mul"))
            result = FusionScopesResult(
                op="Gate", scopes=[scope.path], inputs={sigmoid: [0], product: [0, None]}, outputs={product: [0]}
            )
            assert result.get_output_index(scope.only("mul")) == 0
            return result

    assert scopefuse.fuse(create_model("."), scope_delimiter=".", plugins=[Gate()]).report.counts["Gate"] == 1


def test_a_drafted_rule_applies(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(create_model(".").SerializeToString())
    rules = CliRunner().invoke(main, ["rule", str(path), "block", "--scope-delimiter", "."]).output
    fused = scopefuse.fuse(path, rules=json.loads(rules), scope_delimiter=".")
    assert fused.report.counts["Block"] == 1


def test_bad_delimiters_and_names_are_errors():
    with pytest.raises(ScopefuseError, match="not empty"):
        scopefuse.scope_tree(create_model("."), scope_delimiter="")
    with pytest.raises(ModelError, match="scopes around a node"):
        scopefuse.scope_tree(create_model("." * MAX_SCOPE_DEPTH), scope_delimiter=".")
