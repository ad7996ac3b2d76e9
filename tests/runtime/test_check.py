import os
import subprocess
import sys
import time
from functools import partial

import numpy as np
import onnx.parser
import pytest
from click.testing import CliRunner

import scopefuse
from scopefuse import ScopefuseError
from scopefuse.api import open_model
from scopefuse.cli import main
from scopefuse.registry import Registry
from scopefuse.runtime import sessions
from scopefuse.runtime.comparison import compare
from scopefuse.runtime.worker import AbortError, RunError, call_in_worker
from scopefuse.testing import build
from tests.zoo import LAYERS
from tests.zoo.onnx_builder import Graph

ENCODER = "examples/encoder.onnx"
# Mean has no NumPy reference, so only the real runtime shows the difference.
WRONG_LOWERING = """
from scopefuse import hookimpl, lowering

@hookimpl
def scopefuse_lowerings():
    return [lowering("Gelu", "onnx")(lambda b, x, approximate: b.op("Mean", x, x))]
"""
FLOATS, INTEGERS = "float[n, m] x", "int32[n, m] x"


def run_fuse(*arguments):
    return CliRunner().invoke(main, ["fuse", *map(str, arguments)])


def compare_bodies(inputs, *bodies, feed=None, opsets=(21, 21)):
    """Compare two graphs in ONNX's text syntax, each of which computes `y`."""
    models = []
    for body, opset in zip(bodies, opsets, strict=True):
        header = f'<ir_version: 10, opset_import: ["": {opset}]>'
        model = onnx.parser.parse_model(f"{header} g ({inputs}) => (float y) {{ {body} }}")
        model.graph.output[0].ClearField("type")
        models.append(open_model(model, Registry()))
    models[1].finish()
    (difference,) = compare(*models, feed)
    return difference


def constant(name, value, dtype="float"):
    return f"{name} = Constant<value = {dtype} {{{value}}}>() "


def test_prints_the_difference_and_writes(tmp_path):
    result = run_fuse(ENCODER, "-o", tmp_path / "out.onnx", "--check")
    assert result.exit_code == 0, result.output
    assert 0 < float(result.output.splitlines()[1].split()[-1]) < 1e-4
    assert (tmp_path / "out.onnx").exists()


def test_writes_nothing_when_the_outputs_differ(tmp_path):
    (tmp_path / "wrong.py").write_text(WRONG_LOWERING)
    result = run_fuse(ENCODER, "-o", tmp_path / "out.onnx", "--check", "--plugin", tmp_path / "wrong.py")
    assert result.exit_code == 1
    assert "on random inputs, so nothing was written" in result.output
    assert not (tmp_path / "out.onnx").exists()


THREE = constant("c", 3, "int32")
MISMATCHES = {
    "negative values": (FLOATS, "y = Identity(x)", constant("c", -5) + "y = Max(x, c)"),
    "large values": (FLOATS, constant("c", 30) + "y = Min(x, c)", "y = Identity(x)"),
    "an outlier": (FLOATS, constant("c", 150) + "y = Min(x, c)", "y = Identity(x)"),
    "zero padding": (FLOATS, "s = Div(x, x) y = Mul(s, x)", "y = Identity(x)"),
    "a NaN": (FLOATS, "y = Identity(x)", constant("c", 0) + "m = IsNaN(x) y = Where(m, c, x)"),
    "negative integers": (INTEGERS, THREE + "y = Mod(x, c)", THREE + "q = Div(x, c) p = Mul(q, c) y = Sub(x, p)"),
    "large integers": (INTEGERS, "y = Identity(x)", constant("c", 127, "int32") + "y = Min(x, c)"),
    "the shapes": (FLOATS, "y = Relu(x)", "r = Relu(x) y = Squeeze(r)"),
}


@pytest.mark.parametrize("description", MISMATCHES)
def test_edge_case_exposes_a_difference(description):
    difference = compare_bodies(*MISMATCHES[description])
    assert not difference.acceptable
    assert difference.condition.startswith(f"on {description}")


def test_number_in_place_of_nan_is_a_difference():
    bodies = "y = Sqrt(x)", "r = Relu(x) y = Sqrt(r)"
    assert compare_bodies(FLOATS, *bodies, feed={"x": np.float32([[1, 4]])}).acceptable
    assert not compare_bodies(FLOATS, *bodies, feed={"x": np.float32([[-1, 4]])}).acceptable


def test_rounding_on_an_ill_conditioned_edge_case_is_acceptable():
    """Both compute sin(x^4), which amplifies the rounding of a large x far beyond the tolerance."""
    bodies = "s = Mul(x, x) p = Mul(s, s) y = Sin(p)", "s = Mul(x, x) c = Mul(s, x) p = Mul(c, x) y = Sin(p)"
    assert compare_bodies(FLOATS, *bodies).acceptable
    assert not compare_bodies(FLOATS, *bodies, feed={"x": np.float32([np.linspace(30, 60, 17) / 0.9])}).acceptable


@pytest.mark.parametrize(("factor", "is_acceptable"), [(2.1, True), (2.9, False)])
def test_rounding_that_a_quantizer_amplifies_is_acceptable(factor, is_acceptable):
    """Every element of the feed is at a threshold of the quantizer."""
    quantize = "s = Constant<value = float {0.02}>() q = QuantizeLinear(p, s) y = DequantizeLinear(q, s)"
    original = "a = Constant<value = float {3}>() b = Constant<value = float {0.7}>() t = Mul(x, a) p = Mul(t, b)"
    fused = f"a = Constant<value = float {{{factor}}}>() p = Mul(x, a)"
    feed = {"x": np.float32([(np.arange(200) + 0.5) * 0.02 / 2.1])}
    difference = compare_bodies(FLOATS, f"{original} {quantize}", f"{fused} {quantize}", feed=feed)
    assert difference.acceptable == is_acceptable


def test_broadcast_that_only_the_original_allows_is_an_error():
    with pytest.raises(ScopefuseError, match=r"fused model does not run on the shapes a\[1\]"):
        compare_bodies("float[n] a, float[m] b", "y = Add(a, b)", "s = Shape(a) r = Reshape(b, s) y = Add(a, r)")


def test_empty_outputs_for_an_empty_input_may_differ_in_shape():
    reshaped = "s = Shape(x) n = ReduceMin<keepdims = 0>(s) z = Sign(n) t = Mul(s, z) y = Reshape<allowzero = 1>(x, t)"
    assert compare_bodies(FLOATS, "y = Identity(x)", reshaped).acceptable
    assert not compare_bodies(FLOATS, "y = Identity(x)", reshaped, feed={"x": np.zeros((0, 2), np.float32)}).acceptable


def test_model_that_fails_only_in_a_default_session_is_an_error():
    """From opset 21, onnxruntime's optimizer writes an invalid node between these two."""
    body = constant("s", 0.1) + constant("z", 0, "int8")
    body += "q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) t = Transpose(d) y = Relu(t)"
    assert compare_bodies(FLOATS, body, body).acceptable
    with pytest.raises(ScopefuseError, match="fused model in a default session does not load"):
        compare_bodies(FLOATS, body, body, opsets=(19, 21))


def test_kernel_that_aborts_is_an_error():
    """onnxruntime's GRU terminates the process on an empty batch."""
    weights = "w = Constant<value = float[1, 3, 1] {0, 0, 0}>() "
    with pytest.raises(ScopefuseError, match=r"on the shapes x\[2, 0, 1\]: it aborted the process with signal"):
        compare_bodies(
            "float[2, n, 1] x",
            "y = Relu(x)",
            weights + "h = GRU<hidden_size = 1>(x, w, w) s = Add(x, h) r = Relu(s) "
            "a = Constant<value = int64[1] {0}>() y = ReduceMax<keepdims = 0>(r, a)",
        )


def test_worker_is_replaced_after_an_abort_or_a_timeout():
    with pytest.raises(RunError, match="invalid literal"):
        call_in_worker(partial(int, "text"))
    with pytest.raises(AbortError, match="exit status 3"):
        call_in_worker(partial(os._exit, 3))
    with pytest.raises(AbortError, match="exceeded the timeout"):
        call_in_worker(partial(time.sleep, 600), timeout=0.05)
    assert call_in_worker(partial(print, "output on stdout")) is None
    assert call_in_worker(os.getpid) != os.getpid()


def test_script_without_a_main_guard_runs_once(tmp_path):
    script = f"import scopefuse\nprint('started')\nprint(scopefuse.fuse({ENCODER!r}).check()[0].acceptable)"
    (tmp_path / "script.py").write_text(script)
    result = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, check=True)
    assert (result.stdout, result.stderr) == ("started\nTrue\n", "")


@pytest.mark.parametrize("name", [name for name in LAYERS if "cache" in name or name.startswith("tf1_bert")])
def test_generated_sizes_are_consistent(name):
    case = LAYERS[name]()
    differences = scopefuse.fuse(case.model, outputs=case.outputs, target="function").check()
    assert [difference.acceptable for difference in differences] == [True] * len(case.outputs)


def test_uses_the_given_inputs(tmp_path):
    g = Graph()
    x = g.input("x", ["n"])
    fused = scopefuse.fuse(g.case(g.Gather(x * g.Sigmoid(x), [25]), feeds=[{}]).model)
    with pytest.raises(ScopefuseError, match=r"does not run.*\.npz"):
        fused.check()
    np.savez(tmp_path / "in.npz", x=np.linspace(-3, 3, 26, dtype=np.float32))
    assert [difference.acceptable for difference in fused.check(tmp_path / "in.npz")] == [True]


def test_random_model_cannot_be_compared():
    g = Graph()
    x = g.input()
    with pytest.raises(ScopefuseError, match="other outputs on every run"):
        scopefuse.fuse(g.case(x + g.RandomNormalLike(x)).model).check()


def test_inputs_must_be_an_npz_file(tmp_path):
    (tmp_path / "in.npz").write_text("text")
    with pytest.raises(ScopefuseError, match=r"not an \.npz file"):
        scopefuse.fuse(ENCODER).check(tmp_path / "in.npz")


def test_op_that_only_the_caller_has_registered_runs_in_its_process(monkeypatch):
    def reject_load(function, timeout=None):
        raise RunError("Op type not registered 'VendorOp' in binary")

    sessions.import_runtime("tensorflow")
    monkeypatch.setattr(sessions, "call_in_worker", reject_load)
    model = build(lambda x: x * x.sigmoid(), "tensorflow", x=(2, 8))
    assert [difference.acceptable for difference in scopefuse.fuse(model).check()] == [True]
