"""Each assertion must be able to fail."""

from pathlib import Path

import numpy as np
import pytest

from scopefuse import (
    Array,
    Axes,
    FusionScopesResult,
    Scope,
    ScopePass,
    ScopePattern,
    formula,
    hookimpl,
    lowering,
)
from scopefuse.testing import assert_fuses, assert_refuses, assert_refuses_lookalikes, build, mutants
from tests.zoo import run
from tests.zoo.libraries import tf

EXPORTS = Path(__file__).parents[1] / "zoo/exports"
each_format = pytest.mark.parametrize("format", ["onnx", "tensorflow"])


@formula(op="RMSNorm", around={"sqrt", "rsqrt"})
def rms_norm(x: Array, gain: Array, *, axes: Axes, epsilon: float) -> Array:
    """Divide x by its root mean square over `axes`, then scale by `gain`."""
    return x / np.sqrt(np.mean(x * x, axes, keepdims=True) + epsilon) * gain


class L2Normalize(ScopePass):
    pattern = ScopePattern(ops={"Square": 1, "Sum": 1, "Maximum": 1, "Rsqrt": 1, "Mul": 1})

    def fuse(self, scope: Scope) -> FusionScopesResult:
        square, total, floor, mul = map(scope.only, ("Square", "Sum", "Maximum", "Mul"))
        scope.require(mul.inputs[0] == square.inputs[0], "scales another tensor", at=mul)
        return FusionScopesResult(
            name=scope.path,
            op="L2Normalize",
            attrs={"axes": total.constant(1), "epsilon": floor.constant(1)},
            inputs={square.name: [0], mul.name: [0, None]},
            outputs={mul.name: [0]},
        )


def norm(format="onnx"):
    return build(lambda x, g: rms_norm(x, g, axes=(-1,), epsilon=1e-6), format, x=("n", 8), g=(8,))


@each_format
def test_built_models_compute_what_numpy_does(format):
    def function(x):
        y = np.where(x > 0, x**2, -x) @ np.arange(12.0).reshape(3, 4) / np.sum(abs(x), axis=1, keepdims=True)
        return np.concatenate([np.clip(y, 1, 5), 1 - y], 1).reshape(4, 4).transpose().max(0)

    x, suffix = np.linspace(-1, 1, 6, dtype="float32").reshape(2, 3), ":0" * (format == "tensorflow")
    (actual,) = run(build(function, format, x=(2, 3)), {"x" + suffix: x}, ["y" + suffix])
    np.testing.assert_allclose(actual, function(x), rtol=1e-5)


def test_a_formula_that_shadows_a_shipped_one_is_tested_on_a_real_export():
    first, *_ = assert_fuses(rms_norm, EXPORTS / "decoder_cache_script.onnx", count=3)
    assert first.attrs == {"axes": [-1], "epsilon": pytest.approx(1e-6)}


def test_a_mutant_is_refused_with_its_reason():
    graph = build(lambda x, g: x / ((x * x).sum(-1, keepdims=True) + 1e-6) ** 0.5 * g, x=(2, 8), g=(8,))
    assert_refuses(rms_norm, graph, because="differs from RMSNorm")
    with pytest.raises(AssertionError, match=r"not because it 'is too wide'(?s:.*)differs from RMSNorm"):
        assert_refuses(rms_norm, graph, because="is too wide")
    with pytest.raises(AssertionError, match="fused 0 layers, not some"):
        assert_fuses(rms_norm, graph)


def test_counts_and_fusions_that_were_not_expected_fail():
    with pytest.raises(AssertionError, match="fused 1 layers, not 2"):
        assert_fuses(rms_norm, norm(), count=2)
    with pytest.raises(AssertionError, match="rms_norm fused"):
        assert_refuses(rms_norm, norm())


@pytest.mark.parametrize(
    ("op", "message_pattern"),
    [("Relu", "the lowering of SineGate .* is not exact"), ("Hardmax", "fusing changed the model: y differs")],
)
def test_a_wrong_lowering_fails(op, message_pattern):
    """Hardmax has no NumPy reference, so only the runtime detects it."""

    @formula("SineGate", around={"sin"})
    def sine_gate(x):
        return x * np.sin(x)

    class Plugin:
        @hookimpl
        def scopefuse_lowerings(self):
            return [lowering("SineGate", "onnx")(lambda b, x: b.op(op, x))]

    with pytest.raises(AssertionError, match=message_pattern):
        assert_fuses(sine_gate, build(lambda x: x * np.sin(x), x=(2, 8)), plugins=[Plugin()])


@each_format
def test_a_verified_pass_detects_every_mutant(format):
    all_mutants = assert_refuses_lookalikes(rms_norm, norm(format))
    assert {"mean as sum", "div with its operands swapped", "add with another number for input 1"} <= {
        mutant.description for mutant in all_mutants
    }
    assert len({mutant.model.SerializeToString() for mutant in mutants(norm(format))}) == len(all_mutants)


def test_a_pass_that_only_counts_ops_is_caught_by_a_mutant():
    class OpCountOnly(L2Normalize):
        pattern = ScopePattern(ops={"Square": 1, "Sum": 1, "Maximum": 1, "Mul": 1})

    with tf.Graph().as_default() as graph:
        tf.identity(tf.nn.l2_normalize(tf.placeholder("float32", [2, 8], "x"), -1), "y")
    (result,) = assert_fuses(L2Normalize, graph.as_graph_def())
    assert result.attrs == {"axes": -1, "epsilon": pytest.approx(1e-12)}
    assert_refuses_lookalikes(L2Normalize, graph.as_graph_def())
    with pytest.raises(AssertionError, match="Rsqrt as sqrt for the same L2Normalize"):
        assert_refuses_lookalikes(OpCountOnly, graph.as_graph_def())
