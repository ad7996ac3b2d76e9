"""The commands, and the choice of plugins and passes as a user makes it."""

import json
import subprocess
import sys
import textwrap
from importlib.metadata import EntryPoint
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from scopefuse import Report, registry
from scopefuse.cli import main
from scopefuse.testing import build, name_scope

PLUGIN = """
from dataclasses import dataclass
from scopefuse import *

@dataclass(frozen=True)
class Squash(ScopePass):
    '''Wraps a tanh.'''
    level: int = 1
    pattern = ScopePattern(ops={"tanh": 1})
    %s

    def fuse(self, scope):
        %s
        region = Region(scope.all_nodes, scope.inputs, scope.outputs)
        return FusionScopesResult.of(region, "Squash", {"level": self.level})

%s

@hookimpl
def scopefuse_passes():
    return [%s]
"""


def network(x):
    for name in ("first/act", "second/act"):
        with name_scope(name):
            x = x * x.sigmoid() + 1
    with name_scope("almost"):
        x = x * (1.01 * x).sigmoid()
    with name_scope("squash"):
        return np.tanh(x.native("Atan"))


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(build(network, x=(2, 8)), "m.onnx")


def plugin(name="mine", fields="", body="", more="", passes="Squash()"):
    Path(f"{name}.py").write_text(PLUGIN % (fields, body, textwrap.dedent(more), passes))
    return f"--plugin {name}.py"


def command(line, code=0):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def fused(options=""):
    command(f"fuse m.onnx --report r.json {options}")
    return Report.load("r.json")


def assert_fails(options, code=1):
    output = command(f"fuse m.onnx {options}", code)
    assert not Path("m.fused.onnx").exists()
    return output


def test_fuse_summarises_in_plain_text_and_writes_the_same_bytes_every_time():
    output, first = command("fuse m.onnx"), Path("m.fused.onnx").read_bytes()
    for line in (
        "Fused 2 layers",
        "2  Silu  as inline: onnxruntime has no kernel for Swish",
        "Nodes: 14 -> 14",
        "silu at almost: differs from Silu",
    ):
        assert line in output
    assert "\x1b" not in output
    command("fuse m.onnx")
    assert Path("m.fused.onnx").read_bytes() == first


def test_a_saved_model_is_written_next_to_its_directory():
    import tensorflow as tf

    module = tf.Module()
    module.f = tf.function(lambda x: x * tf.sigmoid(x), input_signature=[tf.TensorSpec([2, 8])])
    tf.saved_model.save(module, "net.v1")
    for argument in ("net.v1/", "net.v1/saved_model.pb"):
        assert command(f"fuse {argument}").rstrip().endswith("net.v1.fused")
    assert Path("net.v1.fused/saved_model.pb").exists()


@pytest.mark.parametrize("report", ["r.txt", "missing/r.json", "rules.json --rules rules.json"])
def test_an_invalid_report_path_fails_before_fusing(report):
    assert "--report" in assert_fails(f"--report {report}", 2)


def test_tree_shows_a_scope_to_a_depth():
    assert [line.split()[0] for line in command("tree m.onnx first").splitlines()] == ["first", "act"]
    assert len(command("tree m.onnx --depth 1").splitlines()) == 5
    assert "no scope" in command("tree m.onnx third", 1)


def test_explain_shows_the_pass_error_node_and_hint():
    assert "Silu() by silu, as function\n    in first/act, second/act" in command("explain m.onnx --target function")
    almost = command("explain m.onnx almost")
    assert "Nothing was fused in almost" in almost and "first/act" not in almost
    assert "Near misses:\n  silu: differs from Silu by 0.00" in almost and "at almost/mul_1" in almost
    assert command("explain m.onnx almost/sigmoid") == almost
    assert "did you mean 'first/act'" in command("explain m.onnx act", 1)
    assert "did not run (see --enable and --target): silu" in command("explain m.onnx first --disable silu")
    assert sorted(path.name for path in Path().iterdir()) == ["m.onnx"]


def test_control_characters_in_names_are_escaped():
    onnx.save(build(name_scope("a\x1b[2J\u202e\nb")(network), x=(2, 8)), "m.onnx")
    for line in ("fuse m.onnx", "tree m.onnx", "explain m.onnx"):
        output = CliRunner().invoke(main, line.split(), color=True).output
        assert "a\\x1b[2J\\u202e\\nb" in output and "\x1b[2J" not in output


def test_rule_prints_what_rules_and_wrap_apply():
    Path("rules.json").write_text(command("rule m.onnx */act"))
    assert fused("--rules rules.json").counts == fused("--wrap */act").counts == {"Act": 2}


def test_disable_enable_and_skip_scope():
    assert not fused("--disable silu").fusions and not fused("--disable nn").fusions
    assert [fusion.scope for fusion in fused("--skip-scope fir*").fusions] == ["second/act"]
    optional = plugin(fields="enabled = False")
    assert "Squash" not in fused(optional).counts
    assert (
        fused(f"{optional} --enable squash").counts["Squash"]
        == fused(f"{optional} --enable mine").counts["Squash"]
        == 1
    )
    for flag in ("--enable", "--disable"):
        assert "no pass named sillu" in command(f"fuse m.onnx {flag} sillu", 1)


def test_options_are_typed_and_can_come_from_a_general_rule():
    plugin_rows = plugin(fields="enabled = False")
    assert "valid integer" in assert_fails(f"{plugin_rows} --enable squash --option squash.level=high")
    assert "no option size; it has level" in assert_fails(f"{plugin_rows} --enable squash --option squash.size=1")
    assert "PASS.OPTION=VALUE" in assert_fails("--option level", 2)
    Path("g.json").write_text(
        json.dumps([{"id": "Squash", "match_kind": "general", "custom_attributes": {"level": 2}}])
    )
    assert fused(f"{plugin_rows} --rules g.json").results[-1].attrs == {"level": 2}
    assert fused(f"{plugin_rows} --rules g.json --option squash.level=3").results[-1].attrs == {"level": 3}


def test_passes_are_listed_in_the_order_in_which_they_run():
    plugin_rows = plugin(
        more="class Late(Squash): stage = 99\nclass Early(Squash): stage = -99", passes="Late(), Squash(), Early()"
    )
    rows = [line.split() for line in command(f"passes {plugin_rows}").splitlines()[1:]]
    assert (rows[0][0], rows[-1][0]) == ("early", "late")
    assert [int(row[1]) for row in rows] == sorted(int(row[1]) for row in rows)
    assert {row[0]: row[3:5] for row in rows}["silu"] == ["nn", "scopefuse"]
    assert "Wraps a tanh. [level=1]" in command(f"passes {plugin_rows}")


@pytest.mark.parametrize(
    ("passes", "winner"), [("Squash(), SquashCopy()", "squash"), ("SquashCopy(), Squash()", "squash_copy")]
)
def test_the_earlier_pass_wins_a_tie(passes, winner):
    report = fused(plugin(more="class SquashCopy(Squash): pass", passes=passes))
    assert [fusion.pass_name for fusion in report.fusions if fusion.plugin == "mine"] == [winner]


@pytest.mark.parametrize(("stage", "count"), [(0, 0), (50, 2)])
def test_only_a_later_stage_sees_fused_ops(stage, count):
    more = f"class Outer(Squash):\n stage = {stage}\n pattern = ScopePattern(ops={{'Silu': 1, 'add': 1}})"
    assert fused(plugin(more=more, passes="Outer()") + " --target function").counts["Squash"] == count


def test_reusing_a_shipped_pass_name_requires_overrides():
    assert "plugins mine and nn both have a pass silu" in assert_fails(plugin(fields="name = 'silu'"))
    assert fused(plugin("other", fields="name, overrides = 'silu', True")).counts == {"Squash": 1}


@pytest.mark.parametrize(
    ("parts", "message_pattern"),
    [
        ({"more": "import no_such_module"}, "plugin mine failed to load: ModuleNotFoundError"),
        ({"more": "def broken("}, "plugin mine failed to load: SyntaxError"),
        ({"more": "@hookimpl\ndef scopefuse_pases(): pass"}, "scopefuse_pases"),
        ({"passes": "1 / 0"}, "plugin mine failed in scopefuse_passes"),
        ({"passes": "Squash"}, "not an instance of ScopePass"),
        ({"body": "1 / 0"}, "pass squash of plugin mine raised ZeroDivisionError in scope squash"),
        ({"fields": "def run(self, graph): return [None]"}, "pass squash of plugin mine gave None"),
    ],
)
def test_a_faulty_plugin_is_named_and_nothing_is_written(parts, message_pattern):
    assert message_pattern in assert_fails(plugin(**parts))


def test_a_refusal_in_a_plugin_is_a_record():
    report = fused(plugin(body="scope.require(False, 'too wide', at=scope.only('tanh'), hint='narrow it')"))
    (refusal,) = (each for each in report.refusals if each.plugin == "mine")
    assert (refusal.scope, refusal.node, refusal.reason, refusal.hint) == (
        "squash",
        "squash/tanh",
        "too wide",
        "narrow it",
    )


def test_a_broken_installed_plugin_stops_the_command_unless_it_is_disabled(monkeypatch):
    points = [*registry.entry_points(group="scopefuse"), EntryPoint("broken", "no_such_module", "scopefuse")]
    monkeypatch.setattr(registry, "entry_points", lambda group: points)
    assert "--disable broken" in assert_fails("")
    assert fused("--disable broken").counts == {"Silu": 2}


def test_a_plain_run_imports_none_of_the_extras():
    program = "import sys, scopefuse.cli as c; c.main(['fuse', 'm.onnx'], standalone_mode=False); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()[-1].split())
    extras = ["rules", "editing", "testing", "report.html", "report.explanation"]
    assert "scopefuse.api" in loaded and loaded.isdisjoint(["onnx", "rich", *(f"scopefuse.{name}" for name in extras)])
