import pytest

from tests.plugins.detection.helpers import (
    assert_fused,
    assert_refused,
    create_tf_case,
    fuse,
    generate_noise,
    list_results,
)
from tests.zoo.libraries import tf
from tests.zoo.onnx_builder import Graph


def folded(x, axes, gamma, beta):
    """As tf-slim and Keras write it."""
    mean, variance = tf.nn.moments(x, axes, keepdims=True)
    return tf.nn.batch_normalization(x, mean, variance, beta, gamma, 1e-3)


def plain(x, axes, gamma, beta, root=lambda centered, v: centered * tf.rsqrt(v)):
    centered = x - tf.reduce_mean(x, axes, keepdims=True)
    return root(centered, tf.reduce_mean(tf.square(centered), axes, keepdims=True) + 1e-3) * gamma + beta


def divided(*arguments):
    return plain(*arguments, root=lambda centered, v: centered / tf.sqrt(v))


def training(
    norm=folded,
    shape=(None, None, 12),
    axes=(2,),
    parameters=(12,),
    after=lambda y, x: y,
    gradient_count=3,
    gated=False,
):
    def build(x, dy):
        gamma, beta = (tf.constant(generate_noise(*parameters, seed=seed)) for seed in (2, 3))
        y = after(norm(x, list(axes), gamma, beta), x)
        return y, tf.gradients(y, [x, gamma, beta][:gradient_count], dy, gate_gradients=gated)

    sizes = [size or 2 + axis for axis, size in enumerate(shape)]
    return create_tf_case(
        build, [generate_noise(*sizes), generate_noise(*sizes, seed=5)], x=list(shape), dy=list(shape)
    )


@pytest.mark.parametrize(
    ("norm", "statistic"), [(folded, "inverse_deviation"), (plain, "inverse_deviation"), (divided, "deviation")]
)
@pytest.mark.parametrize("shape", [(None, None, 12), (32, 50, 12)])
def test_decompositions_of_layer_norm(norm, statistic, shape):
    attrs = assert_fused(training(norm, shape), "LayerNormGrad")
    assert attrs == {"axes": [-1], "statistic": statistic, "gradients": ["x", "scale", "bias"]}


def test_the_axes_and_the_gradients_follow_the_graph():
    attrs = assert_fused(training(shape=(None, 5, 12), axes=(1, 2), gradient_count=1), "LayerNormGrad")
    assert (attrs["axes"], attrs["gradients"]) == ([-2, -1], ["x"])


@pytest.mark.parametrize(
    ("shape", "axes", "parameters", "axis"),
    [((None, None, None, 6), (1, 2), (6,), -1), ((None, 6, 9, 9), (2, 3), (1, 6, 1, 1), -3)],
)
def test_instance_norm(shape, axes, parameters, axis):
    attrs = assert_fused(training(folded, shape, axes, parameters), "InstanceNormGrad")
    assert (attrs["axis"], attrs["gradients"]) == (axis, ["x", "scale", "bias"])


@pytest.mark.parametrize("shape", [(None, None, 12), (32, 50, 12)])
def test_gradients_with_an_optimizers_control_dependencies(shape):
    case = training(shape=shape, after=lambda y, x: tf.nn.relu(y), gated=True)
    assert assert_fused(case, "LayerNormGrad")["gradients"] == ["x", "scale", "bias"]


def test_the_gradient_of_a_mean_as_tensorflow_1_wrote_it():
    @tf.RegisterGradient("MeanByTiling")
    def by_tiling(op, dy):
        shape, axes = tf.shape(op.inputs[0]), op.inputs[1]
        kept = tf.dynamic_stitch([tf.range(tf.size(shape)), axes], [shape, tf.ones_like(axes)])
        count = tf.reduce_prod(shape) // tf.maximum(tf.reduce_prod(tf.shape(op.outputs[0])), 1)
        return tf.tile(tf.reshape(dy, kept), shape // tf.maximum(kept, 1)) / tf.cast(count, tf.float32), None

    def norm(*arguments):
        with tf.get_default_graph().gradient_override_map({"Mean": "MeanByTiling"}):
            return plain(*arguments)

    case = training(norm)
    assert "DynamicStitch" in {node.op for node in case.model.node}
    assert assert_fused(case, "LayerNormGrad")["gradients"] == ["x", "scale", "bias"]


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("target", ["function", "custom"])
def test_the_forward_op_outputs_its_mean_and_inverse_deviation(target, gated):
    fused = fuse(training(gated=gated), target=target)
    ops = {node.attr["_fused_op"].s.decode(): node for node in fused.model.node if "_fused_op" in node.attr}
    sources = {node.name: node.input[0] for node in fused.model.node if node.op == "Identity"}
    forward = ops["LayerNorm"]
    assert [sources[name] for name in ops["LayerNormGrad"].input[2:4]] == [f"{forward.name}:1", f"{forward.name}:2"]
    assert "dy" not in forward.input
    assert not {"Mean", "Rsqrt", "Mul", "Shape"} & {node.op for node in fused.model.node}


def test_a_residual_term_is_added_by_an_inner_node():
    case = training(after=lambda y, x: tf.tanh(y) + tf.sin(x))
    assert assert_fused(case, "LayerNormGrad")["addends"] == 1
    fused = fuse(case, target="custom")
    (result,) = (result for result in list_results(fused) if result.op == "LayerNormGrad")
    assert [node.op for node in result.inner_nodes] == ["LayerNormGrad", "add"]
    (bare,) = (node for node in fused.model.node if node.op == "LayerNormGrad")
    assert len(bare.input) == 5


def test_every_layer_of_a_residual_stack_with_a_loss():
    def build(x):
        parameters, h = [], x
        for layer in range(3):
            parameters += [tf.constant(generate_noise(12, seed=layer)), tf.constant(generate_noise(12, seed=9))]
            h += tf.matmul(folded(h, [1], *parameters[-2:]), generate_noise(12, 12) / 4)
        return tf.gradients(tf.reduce_mean(tf.square(h)), [x, *parameters])

    attrs = assert_fused(create_tf_case(build, [generate_noise(5, 12)], x=[None, 12]), "LayerNormGrad", count=3)
    assert (attrs["addends"], attrs["gradients"]) == (1, ["x", "scale", "bias"])


def test_a_closed_form_in_onnx():
    g = Graph()
    x, dy, gamma = g.input("x", ["batch", 16]), g.input("dy", ["batch", 16]), g.weight("gamma", [16], 1.0)

    def mean(value):
        return g.ReduceMean(value, axes=[-1])

    centered = x - mean(x)
    deviation = g.Sqrt(mean(centered * centered) + 1e-5)
    unit, scaled = centered / deviation, dy * gamma
    dx = (scaled - mean(scaled) - unit * mean(scaled * unit)) / deviation
    case = g.case({"y": unit * gamma, "dx": dx, "dgamma": g.ReduceSum(dy * unit, [0], keepdims=0)})
    assert assert_fused(case, "LayerNormGrad")["gradients"] == ["x", "scale"]


def test_a_gradient_that_skips_the_mean_is_refused():
    def detached(x, axes, gamma, beta):
        centered = x - tf.stop_gradient(tf.reduce_mean(x, axes, keepdims=True))
        return centered * tf.rsqrt(tf.reduce_mean(tf.square(centered), axes, keepdims=True) + 1e-3) * gamma + beta

    assert_refused(training(detached), "LayerNormGrad", "no tensor equals the gradient")


def test_a_batch_norms_gradient_is_not_an_instance_norms():
    case = training(shape=(None, 4, 5, 12), axes=(0, 1, 2))
    assert_refused(case, "InstanceNormGrad")
    assert_refused(case, "LayerNormGrad")
