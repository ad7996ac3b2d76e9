"""A tiny builder of TensorFlow 1 graphs, and the blocks that several of them share."""

import functools

import numpy as np

from .case import Case
from .data import RUNS, SEQUENCE, make_feeds, noise
from .libraries import tf


def graph_case(layers=(), *, never=(), atol=1e-4, runs=RUNS, dtype=np.float32, edit=None, **shapes):
    """Turn a function from placeholders to output tensors into a case builder.

    `shapes` names the placeholders (one sequence `x` by default). `edit` may change the finished GraphDef.
    """

    def decorate(body):
        @functools.wraps(body)
        def build():
            inputs = shapes or {"x": SEQUENCE}
            with tf.Graph().as_default() as graph:
                result = body(*(tf.placeholder(dtype, unknown(shape), name) for name, shape in inputs.items()))
                outputs = [tf.identity(tensor, "y").name for tensor in tf.nest.flatten(result)]
            model = graph.as_graph_def()
            if edit:
                edit(model)
            feeds = make_feeds({f"{name}:0": (shape, dtype) for name, shape in inputs.items()}, runs)
            return Case(model, feeds, outputs, dict(layers), never, atol)

        return build

    return decorate


def unknown(shape):
    return [None if isinstance(dim, str) else dim for dim in shape]


def weight(name, shape, mean=0.0, dtype=np.float32):
    return tf.constant(noise(f"{tf.get_default_graph().get_name_scope()}/{name}", shape, 0.3, mean, dtype), name=name)


def affine(x):
    """A scale and a bias for the last axis of `x`."""
    shape, dtype = [x.shape[-1]], x.dtype.as_numpy_dtype
    return weight("gamma", shape, 1.0, dtype), weight("beta", shape, 0.0, dtype)


def dense(x, units, name):
    with tf.name_scope(name):
        return tf.matmul(x, weight("kernel", [x.shape[-1], units])) + weight("bias", [units])


def layer_norm(x, name="ln", *, epsilon=1e-5, weights=None, on_variance=lambda variance: variance, keepdims=True):
    """A plain LayerNorm. `on_variance` receives the variance and returns what the layer goes on with."""
    with tf.name_scope(name):
        gamma, beta = weights or affine(x)
        centered = x - tf.reduce_mean(x, -1, keepdims=keepdims, name="mean")
        variance = tf.reduce_mean(tf.square(centered), -1, keepdims=keepdims, name="variance")
        return centered * tf.rsqrt(on_variance(variance) + epsilon) * gamma + beta


def gelu(x, name="gelu"):
    with tf.name_scope(name):
        return x * 0.5 * (1.0 + tf.erf(x / np.sqrt(2.0)))


def rotary_tables(x, width, spread):
    """Cosines and sines of shape [length, 1, ...] for `x` of shape [batch, length, heads, size]."""
    with tf.name_scope("tables"):
        positions = tf.cast(tf.range(tf.shape(x)[1]), tf.float32)
        angles = positions[:, None, None] * spread(100.0 ** -(np.arange(0, width, 2) / width)).astype(np.float32)
        return tf.cos(angles), tf.sin(angles)
