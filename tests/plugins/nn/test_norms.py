import numpy as np
import onnx
import pytest

import scopefuse
from tests.plugins.nn.judge import fuse_everywhere, types
from tests.zoo.libraries import ort
from tests.zoo.onnx_builder import Graph, gelu, layer_norm
from tests.zoo.runtimes import assert_same_outputs


def standardize(g, x, axes, epsilon=1e-3):
    centered = x - g.ReduceMean(x, axes=axes)
    return centered / g.Sqrt(g.ReduceMean(centered * centered, axes=axes) + epsilon)


def create_case(g, y, offset=0.0):
    rng = np.random.default_rng(0)
    arrays = {
        name: rng.normal(offset, size=[{"b": 3, "n": 5}.get(n, n) for n in s]) for name, (s, _) in g.inputs.items()
    }
    return g.case(y, feeds=[{name: array.astype(g.dtype) for name, array in arrays.items()}])


@pytest.mark.parametrize(
    "shape, axes, scale, bias, op, attrs",
    [
        (["b", 6], [1], None, None, "LayerNorm", {"axes": [-1]}),
        (["b", "n", 6], [2], None, (6,), "LayerNorm", {"axes": [-1]}),
        (["b", 16, "n", 4], [1], (16, 1, 1), (1, 16, 1, 1), "LayerNorm", {"axes": [-3]}),
        (["b", 4, 6], [1, 2], (6,), (4, 1), "LayerNorm", {"axes": [-2, -1]}),
        ([4, "b", 6], [0, 2], (4, 1, 6), None, "LayerNorm", {"axes": [-3, -1]}),
        (["b", 6, "n", 4], [2, 3], None, None, "InstanceNorm", {"axis": -3}),
        (["b", "n", 4, 6], [1, 2], (6,), (6,), "InstanceNorm", {"axis": -1}),
        (["b", 6, "n"], [2], (6, 1), None, "InstanceNorm", {"axis": -2}),
    ],
)
def test_any_axes_and_any_weights(shape, axes, scale, bias, op, attrs):
    g = Graph()
    y = standardize(g, g.input("x", shape), axes)
    y = y * g.weight("scale", scale, 1.0) if scale else y
    y = y + g.weight("bias", bias) if bias else y
    has_kernel = axes != [0, 2]
    model, report = fuse_everywhere(create_case(g, y), op, native=("onnx", "onnxruntime") * has_kernel)
    assert report.results[0].attrs == {**attrs, "epsilon": pytest.approx(1e-3)}
    assert not has_kernel or not {"Mul", "Add"} & set(types(model))


@pytest.mark.parametrize("spatial", [[], ["n"], [4, "n"]])
def test_group_norm_of_any_rank(spatial):
    g = Graph()
    x = g.input("x", ["b", 12, *spatial])
    y = g.Reshape(standardize(g, g.Reshape(x, [0, 3, -1]), [2]), g.Shape(x))
    y = y * g.weight("scale", (12, *[1] * len(spatial)), 1.0)
    _, report = fuse_everywhere(create_case(g, y), "GroupNorm", native=())
    assert report.results[0].attrs["groups"] == 3


def test_a_huge_static_group_norm_is_verified_at_small_sizes():
    g = Graph()
    x = g.input("x", [32, 1024, 32, 4096])
    y = g.Reshape(standardize(g, g.Reshape(x, [0, 32, -1]), [2]), g.Shape(x)) * g.weight("scale", (1024, 1, 1))
    (result,) = scopefuse.fuse(g.case(y, feeds=[{}]).model).report.results
    assert (result.op, result.attrs["groups"]) == ("GroupNorm", 32)


@pytest.mark.parametrize("count, fuses", [(4096.0, True), (4095.0, False), (3.0, False), (2.0, False)])
def test_a_sum_is_a_mean_only_over_its_true_count(count, fuses):
    g = Graph()
    x = g.input("x", [64, 128, 4096])
    y = x / g.Sqrt(g.ReduceSum(x * x, [-1]) / count + 1e-6)
    assert scopefuse.fuse(g.case(y, feeds=[{}]).model).report.counts["RMSNorm"] == fuses


def test_a_layer_that_is_undefined_for_ordinary_inputs_is_not_repaired():
    g = Graph()
    x = g.input()
    report = scopefuse.fuse(g.case(g.Sqrt(x) ** 2.0 * g.Sigmoid(x)).model).report
    assert not report.fusions


@pytest.mark.parametrize("limit", [50.0, 1e9, 1e30])
def test_a_clip_inside_a_layer_is_detected_at_any_limit(limit):
    g = Graph()
    x = g.input()
    assert not scopefuse.fuse(g.case(g.Min(x, limit) * g.Sigmoid(x)).model).report.fusions


def test_rounding_inside_a_layer_is_kept():
    g = Graph()
    x = g.input()
    report = scopefuse.fuse(g.case(x * g.Cast(g.Cast(g.Sigmoid(x), to=10), to=1)).model).report
    assert not report.fusions
    assert "rounds to float16" in report.refusals[0].reason


@pytest.mark.parametrize("op, axes", [("LayerNorm", [2]), ("InstanceNorm", [1])])
def test_kernels_keep_their_precision_on_a_large_mean(op, axes):
    g = Graph()
    case = create_case(g, standardize(g, g.input("x", ["b", 32, 32]), axes), offset=300.0)
    case.atol = 1e-3
    fuse_everywhere(case, op)


@pytest.mark.parametrize("shape", [["b", 16], ["b", "n", 16]])
@pytest.mark.parametrize("offset", [0.0, 150.0])
def test_a_residual_sum_is_fused_with_its_norm_and_stays_an_output(shape, offset):
    g = Graph()
    total = g.input("x", shape) + g.input("skip", shape)
    case = create_case(g, {"y": layer_norm(g, total), "total": total}, offset)
    case.atol = 1e-3
    fuse_everywhere(case, "LayerNorm")
    assert types(scopefuse.fuse(case.model, target="onnxruntime").model) == ["Add", "LayerNormalization"]
    model, _ = scopefuse.fuse(case.model, target="onnxruntime", enable="skip_layer_norm")
    assert types(model) == ["SkipLayerNormalization"]
    assert_same_outputs(case, model)


def test_a_residual_sum_is_fused_with_its_rms_norm():
    g = Graph()
    total = g.input("x", ["b", "n", 16]) + g.input("skip", ["b", "n", 16])
    case = create_case(g, total / g.Sqrt(g.ReduceMean(total * total, axes=[-1]) + 1e-6) * g.weight("scale", (16,)))
    assert types(scopefuse.fuse(case.model, target="onnxruntime").model) == ["Add", "SimplifiedLayerNormalization"]
    model, _ = scopefuse.fuse(case.model, target="onnxruntime", enable="skip_rms_norm")
    assert types(model) == ["SkipSimplifiedLayerNormalization"]
    assert_same_outputs(case, model)


def test_a_residual_that_may_broadcast_is_not_fused():
    g = Graph()
    y = layer_norm(g, g.input("x", ["b", "n", 16]) + g.input("skip", ["b", "m", 16]))
    model, _ = scopefuse.fuse(g.case(y, feeds=[{}]).model, target="onnxruntime", enable="skip_layer_norm")
    assert types(model) == ["Add", "LayerNormalization"]


def test_a_bias_is_fused_with_its_gelu():
    g = Graph()
    case = g.case(gelu(g, g.input() + g.weight("bias", (16,))))
    fuse_everywhere(case, "Gelu")
    assert types(scopefuse.fuse(case.model, target="onnxruntime").model) == ["BiasGelu"]


@pytest.mark.parametrize("stable", [True, False])
def test_a_softmax_that_overflows_still_does(stable):
    g = Graph()
    x = g.input("x", ["b", 6])
    powers = g.Exp(x - g.ReduceMax(x, axes=[-1]) if stable else x)
    case = create_case(g, powers / g.ReduceSum(powers, [-1]), offset=200.0)
    fuse_everywhere(case, "Softmax", native=("onnx", "onnxruntime") * stable)


@pytest.mark.parametrize("channels", [3, 12])
@pytest.mark.parametrize("trained", [True, False])
def test_batch_norm_with_few_channels_or_untrained_weights(channels, trained):
    g = Graph()
    steps = np.linspace(0, trained, channels, dtype=np.float32)
    mean, variance, scale, bias = (g.constant(start + steps) for start in (0, 1, 1, 0))
    y = (g.input("x", ["b", "n", channels]) - mean) / g.Sqrt(variance + 1e-3) * scale + bias
    _, report = fuse_everywhere(create_case(g, y), "BatchNorm")
    assert report.results[0].attrs == {"axis": -1, "epsilon": pytest.approx(1e-3)}


def test_onnxruntime_fuses_the_silu_that_the_default_target_leaves_inline(tmp_path):
    g = Graph()
    x = g.input()
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "optimized.onnx"), 4
    ort.InferenceSession(scopefuse.fuse(g.case(x * g.Sigmoid(x)).model.SerializeToString()).model, options)
    assert types(onnx.load(tmp_path / "optimized.onnx")) == ["QuickGelu"]
