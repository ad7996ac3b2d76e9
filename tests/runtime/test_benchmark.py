"""`benchmark` and `--tune`. No test depends on how long a model takes."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import scopefuse
from scopefuse import Report, ScopefuseError, Target, hookimpl, lowering
from scopefuse.api import open_model
from scopefuse.cli import main
from scopefuse.registry import Registry
from scopefuse.runtime import timing, tuning
from scopefuse.runtime.workload import Workload
from scopefuse.testing import build

ENCODER = Path(__file__).parents[2] / "examples/encoder.onnx"
DECODER = """
<ir_version: 8, opset_import: ["": 17]>
decoder (int64[batch, sequence] ids, float[batch, total] mask, float[batch, past, 2] cache) => (float[?, ?, 2] y)
<float[3, 2] table = {1, 2, 3, 4, 5, 6}, int64[1] last = {-1}> {
    rows = Gather(table, ids)
    joined = Concat<axis = 1>(cache, rows)
    column = Unsqueeze(mask, last)
    y = Mul(joined, column)
}
"""


def list_feeds(text=DECODER, **options):
    model = open_model(onnx.parser.parse_model(text), Registry([], []))
    ports = {node.output.name: node.output for node in model.main.inputs}
    return list(Workload(**options).enumerate_feeds({name: port.facts for name, port in ports.items()}, ports))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [(1, 128), (1, 256), (1, 128, 2)]),
        ({"sizes": {"sequence": 1, "past": 40}}, [(1, 1), (1, 41), (1, 40, 2)]),
        ({"input_shapes": {"ids": [4, 7]}, "sizes": {"past": 0}}, [(4, 7), (4, 7), (4, 0, 2)]),
        ({"inputs": {"cache:0": np.zeros((2, 5, 2), "float32")}}, [(2, 128), (2, 133), (2, 5, 2)]),
    ],
)
def test_sizes_carry_over_to_the_other_inputs(options, expected):
    assert expected in [[array.shape for array in feed.values()] for feed in list_feeds(**options)]


def test_indices_cover_their_table():
    assert set(list_feeds()[0]["ids"].flat) == {0, 1, 2}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sizes": {"length": 1}}, "the names are: batch, sequence, total, past"),
        ({"input_shapes": {"tokens": [1, 2]}}, "no input named 'tokens'"),
        ({"input_shapes": {"cache": [1, 2, 3]}}, r"cannot have the shape \[1, 2, 3\]"),
        ({"input_shapes": {"ids": ["batch", 2]}}, "must be integers"),
        ({"sizes": {"sequence": 2**62}}, "cannot generate an input"),
        ({"duration": float("nan")}, "duration must be"),
    ],
)
def test_a_bad_workload_is_an_error(options, message):
    with pytest.raises(ScopefuseError, match=message):
        list_feeds(**options)


def test_each_model_is_measured_on_the_same_inputs():
    models = [onnx.parser.parse_model(text) for text in (DECODER, DECODER.replace("5, 6}", "5, 7}"))]
    mask = np.ones((1, 9), "float32")
    first, second = scopefuse.benchmark(*models, inputs={"mask": mask}, sizes={"past": 1, "sequence": 8}, duration=0)
    assert (first.name, first.speedup, first.difference, second.difference) == ("model 1", 1, 0, pytest.approx(1))
    assert second.input_shapes == {"ids": (1, 8), "mask": (1, 9), "cache": (1, 1, 2)}
    assert len(first.latencies) == len(second.latencies) == 5
    assert min(second.latency, second.session_creation, second.peak_memory) > 0


def test_a_graph_def_beside_an_onnx_model():
    models = [build(lambda x: x * x.sigmoid(), name, x=("batch", 8)) for name in ("tensorflow", "onnx")]
    _, second = scopefuse.benchmark(*models, input_shapes={"x": [3, 8]}, threads=1, duration=0)
    assert (second.input_shapes, second.difference < 1e-6) == ({"x": (3, 8)}, True)


def test_the_order_of_turns_rotates():
    turns = []

    class Session(int):
        def time_round(self):
            turns.append(self)
            return float(self)

    assert timing.time_rounds([Session(0), Session(1)], 0, 3) == [[0, 0, 0], [1, 1, 1]]
    assert turns == [0, 1, 1, 0, 0, 1]


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        (["--input-shape", "input_ids=2,5", "--threads", "1"], 0, "input_ids[2, 5], attention_mask[2, 5]"),
        (["--provider", "Missing"], 1, "provider Missing is not available; onnxruntime has"),
        (["--input-shape", "input_ids=2,5", "--input-shape", "attention_mask=3,4"], 1, "does not run on input_ids[2"),
        (["--size", "sequence"], 2, "not of the form sequence=128"),
    ],
)
def test_the_command(arguments, status, text):
    result = CliRunner().invoke(main, ["benchmark", str(ENCODER), "--duration", "0", *arguments])
    assert (result.exit_code, text in result.output) == (status, True), result.output


def create_plugin(*emitters):
    class Plugin:
        @hookimpl
        def scopefuse_targets(self):
            return [Target("tuned", fallback="inline")]

        @hookimpl
        def scopefuse_lowerings(self):
            return [lowering("Silu", "tuned")(emit) for emit in emitters]

    return Plugin()


def multiply(b, x, **_):
    return b.op("Mul", x, b.op("Sigmoid", x))


def swap_operands(b, x, **_):
    return b.op("Mul", b.op("Sigmoid", x), x)


def omit_gate(b, x, **_):
    return b.op("Relu", x)


def misstate_reference(b, x, **_):
    return b.op("Atan", x, reference=lambda x: x / (1 + np.exp(-x)))


SILUS = """
<ir_version: 8, opset_import: ["": 17]>
silus (float[n, 8] x) => (float[n, 8] y) {
    gate = Sigmoid(x)
    hidden = Mul(x, gate)
    shifted = Neg(hidden)
    second_gate = Sigmoid(shifted)
    y = Mul(shifted, second_gate)
}
"""


def fake_speedups(monkeypatch, *speedups):
    """Each comparison of the best variant so far with another gets the next of `speedups`, one for each round."""
    remaining = iter(speedups)
    monkeypatch.setattr(tuning, "time_rounds", lambda *_: (rounds := next(remaining), [1.0] * len(rounds)))


def test_tuning_keeps_the_fastest_exact_alternative(monkeypatch):
    fake_speedups(monkeypatch, [1.5] * 9, [0.8] * 9)
    model = onnx.parser.parse_model(SILUS).SerializeToString()
    options = {"target": "tuned", "plugins": [create_plugin(multiply, omit_gate, misstate_reference, swap_operands)]}
    fused = scopefuse.fuse(model, tune=True, **options)
    (record,) = fused.report.tuning
    assert (record.op, len(record.results), record.chosen) == ("Silu", 2, "tuned.swap_operands")
    assert record.speedups == {"tuned.swap_operands": 1.5, "original": 1.2}
    assert "not exact" in record.rejected["tuned.omit_gate"]
    assert "changes the output y" in record.rejected["tuned.misstate_reference"]
    repeated = scopefuse.apply(model, fused.report, plugins=options["plugins"])
    assert repeated.model == fused.model != scopefuse.fuse(model, **options).model


@pytest.mark.parametrize(("rounds", "became"), [([1.1] * 9, "inline"), ([0.9] * 4 + [1.3] * 5, "onnxruntime")])
def test_the_original_nodes_are_chosen_only_if_they_are_consistently_faster(monkeypatch, tmp_path, rounds, became):
    fake_speedups(monkeypatch, rounds)
    onnx.save(onnx.parser.parse_model(SILUS), path := tmp_path / "model.onnx")
    arguments = ["fuse", path, "--target", "onnxruntime", "--tune-size", "n=3", "--report", tmp_path / "report.json"]
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert ("chose original" in result.output) == (became == "inline"), result.output
    assert {fusion.became for fusion in Report.load(tmp_path / "report.json").fusions} == {became}
    assert sorted(file.name for file in tmp_path.iterdir()) == ["model.fused.onnx", "model.onnx", "report.json"]


def test_tuning_needs_inputs_that_the_original_accepts():
    shapes = {"input_ids": [2, 5], "attention_mask": [3, 4]}
    with pytest.raises(ScopefuseError, match=r"the original model does not run on input_ids\[2, 5\]"):
        scopefuse.fuse(ENCODER, tune={"input_shapes": shapes})


def test_an_unknown_choice_is_an_error():
    with pytest.raises(ScopefuseError, match=r"the choices are onnx\.\w+, original"):
        scopefuse.fuse(ENCODER, lowerings={"norm/LayerNorm": "fastest"})
    with pytest.raises(ScopefuseError, match="tune has no option 'shapes'"):
        scopefuse.fuse(ENCODER, tune={"shapes": {}})
