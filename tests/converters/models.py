"""Small TensorFlow graphs, and running what they were converted to."""

import numpy as np

from tests.zoo import run
from tests.zoo.libraries import Lazy, tf

tf2 = Lazy("tensorflow")


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def graph_def(build):
    """`build` adds nodes to a fresh graph."""
    with tf.Graph().as_default() as graph:
        build()
    return graph.as_graph_def()


def placeholder(name="x", shape=(None, 8), dtype="float32"):
    return tf.placeholder(dtype, shape, name)


def layer_norm(x):
    mean, variance = tf.nn.moments(x, [-1], keep_dims=True)
    return (x - mean) * tf.rsqrt(variance + 1e-3)


def names(model):
    return [[info.name for info in side] for side in (model.graph.input, model.graph.output)]


def ops(model):
    return [node.op_type for node in model.graph.node]


def outputs(model, *arrays):
    ins, outs = names(model)
    return run(model, dict(zip(ins, arrays, strict=True)), outs)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
