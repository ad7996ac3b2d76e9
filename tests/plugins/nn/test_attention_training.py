"""TensorFlow attention whose inner tensors gradients read, and gradients through a fused call."""

import numpy as np
import pytest

from tests.plugins.detection.helpers import create_tf_case, fuse, generate_noise
from tests.zoo import assert_same_outputs
from tests.zoo.libraries import tf

SHAPES = {"x": [None, None, 16], "mask": [None, 1, None, None]}
FEED = [generate_noise(2, 5, 16), generate_noise(1, 1, 5, 5)]


def project_heads(x, seed):
    projected = tf.matmul(x, generate_noise(16, 16, seed=seed) * 0.3)
    return tf.transpose(tf.reshape(projected, [tf.shape(x)[0], -1, 2, 8]), [0, 2, 1, 3])


def attend_with_soft_cap(q, k, v, mask):
    return tf.matmul(tf.nn.softmax(tf.tanh(tf.matmul(q * 0.3, k, transpose_b=True) / 3) * 3 + mask), v)


def attend_with_dropout(q, k, v, mask):
    probabilities = tf.nn.softmax(tf.matmul(q, k, transpose_b=True) + mask)
    return tf.matmul(tf.nn.experimental.stateless_dropout(probabilities, 0.2, seed=[1, 2]), v)


def attend_by_sums(q, k, v, mask):
    probabilities = tf.nn.softmax(tf.reduce_sum(q[:, :, :, None] * k[:, :, None], 4) + mask)
    return tf.reduce_sum(probabilities[..., None] * v[:, :, None], 3)


def exponentiate(q, k, mask):
    scores = tf.matmul(q, k, transpose_b=True) + mask
    return tf.exp(scores - tf.reduce_max(scores, -1, keepdims=True))


def attend_with_primitive_softmax(q, k, v, mask):
    weights = exponentiate(q, k, mask)
    return tf.matmul(weights / tf.reduce_sum(weights, -1, keepdims=True), v)


def attend_with_deferred_division(q, k, v, mask):
    weights = exponentiate(q, k, mask)
    return tf.matmul(weights, v) / tf.reduce_sum(weights, -1, keepdims=True)


def fuse_layer(attend, *, has_gradients):
    def build(x, mask):
        y = attend(*(project_heads(x, seed) for seed in (1, 2, 3)), mask)
        return y, tf.gradients(y * y, [x, mask]) if has_gradients else []

    case = create_tf_case(build, FEED, **SHAPES)
    model, report = fuse(case)
    assert [fusion.became for fusion in report.fusions if fusion.result.op == "Attention"] == ["function"]
    return case, model


@pytest.mark.parametrize(
    "attend",
    [
        attend_with_soft_cap,
        attend_with_dropout,
        attend_by_sums,
        attend_with_primitive_softmax,
        attend_with_deferred_division,
    ],
)
def test_gradients_read_the_inner_tensors_from_the_call(attend):
    case, model = fuse_layer(attend, has_gradients=True)
    assert {"Softmax", "Exp"}.isdisjoint(node.op for node in model.node)
    assert_same_outputs(case, model)


def compute_gradient(model):
    with tf.Graph().as_default(), tf.Session() as session:
        x, mask, y = tf.import_graph_def(model, return_elements=["x:0", "mask:0", "y0:0"])
        return session.run(tf.gradients(y * y, x)[0], dict(zip((x, mask), FEED, strict=True)))


@pytest.mark.parametrize("attend, has_gradients", [(attend_with_soft_cap, True), (attend_by_sums, False)])
def test_the_gradient_through_a_call_is_correct(attend, has_gradients):
    case, model = fuse_layer(attend, has_gradients=has_gradients)
    np.testing.assert_allclose(compute_gradient(model), compute_gradient(case.model), rtol=1e-3, atol=1e-4)


def test_the_gradient_through_a_call_with_a_maximum_raises():
    _, model = fuse_layer(attend_with_deferred_division, has_gradients=False)
    with pytest.raises(LookupError, match="differentiate the model before it is fused"):
        compute_gradient(model)
