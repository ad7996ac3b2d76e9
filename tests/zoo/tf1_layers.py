"""Layers as TensorFlow 1 code writes them, with constants for weights."""

import numpy as np

from .case import Registry
from .data import IMAGE, SEQUENCE, runs_at
from .libraries import tf
from .tf_builder import affine, dense, gelu, graph_case, rotary_tables, weight

cases = Registry("tf1")
HEADS = ("batch", "length", 4, 8)


def moments_norm(x, axes, gamma, beta, epsilon):
    mean, variance = tf.nn.moments(x, axes, keep_dims=True)
    return tf.nn.batch_normalization(x, mean, variance, beta, gamma, epsilon)


def tanh_gelu(x):
    return x * (0.5 * (1.0 + tf.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * tf.pow(x, 3)))))


def rotate_halves(x, cos, sin):
    first, second = tf.split(x, 2, -1)
    return x * cos + tf.concat([-second, first], -1) * sin


@cases
@graph_case({"LayerNorm": 1})
def layer_norm(x):
    with tf.name_scope("LayerNorm"):
        return moments_norm(x, [2], *affine(x), 1e-12)


@cases
@graph_case({"RMSNorm": 2})
def rms_norm(x):
    with tf.name_scope("layer_norm"):
        plain = x * tf.rsqrt(tf.reduce_mean(tf.square(x), -1, keepdims=True) + 1e-6) * weight("scale", [16], 1.0)
    with tf.name_scope("offset_norm"):
        offset = x / tf.sqrt(tf.reduce_mean(x * x, -1, keepdims=True) + 1e-5) * (1.0 + weight("scale", [16]))
    return plain, offset


@cases
@graph_case({"InstanceNorm": 1}, x=IMAGE)
def instance_norm(x):
    with tf.name_scope("InstanceNorm"):
        return moments_norm(x, [1, 2], *affine(x), 1e-6)


@cases
@graph_case({"InstanceNorm": 1}, x=("batch", 12, 5, 6))
def instance_norm_channels_first(x):
    with tf.name_scope("InstanceNorm"):
        return moments_norm(x, [2, 3], weight("gamma", [12, 1, 1], 1.0), weight("beta", [12, 1, 1]), 1e-6)


@cases
@graph_case({"GroupNorm": 1}, x=IMAGE)
def group_norm(x):
    with tf.name_scope("GroupNorm"):
        gamma, beta = (tf.reshape(value, [1, 1, 1, 3, 4]) for value in affine(x))
        grouped = moments_norm(tf.reshape(x, [-1, 5, 6, 3, 4]), [1, 2, 4], gamma, beta, 1e-5)
        return tf.reshape(grouped, tf.shape(x))


@cases
@graph_case({"BatchNorm": 1}, x=IMAGE)
def batch_norm(x):
    with tf.name_scope("BatchNorm"):
        gamma, beta = affine(x)
        mean, variance = weight("moving_mean", [12]), weight("moving_variance", [12], 2.0)
        return tf.nn.batch_normalization(x, mean, variance, beta, gamma, 1e-3)


@cases
@graph_case({"L2Norm": 1}, runs=runs_at(1.0, 30.0, 1e-8))
def l2_norm(x):
    return tf.nn.l2_normalize(x, -1)


@cases
@graph_case({"Gelu": 1})
def gelu_erf(x):
    return gelu(x)


@cases
@graph_case({"Gelu": 1})
def gelu_tanh(x):
    with tf.name_scope("intermediate"):
        return tanh_gelu(dense(x, 24, "dense"))


@cases
@graph_case({"Gelu": 1})
def gelu_sigmoid(x):
    with tf.name_scope("quick_gelu"):
        return x * tf.sigmoid(1.702 * x)


@cases
@graph_case({"Silu": 1})
def silu(x):
    with tf.name_scope("swish"):
        return x * tf.sigmoid(x)


@cases
@graph_case({"HardSwish": 1})
def hard_swish(x):
    with tf.name_scope("hard_swish"):
        return x * tf.nn.relu6(x + 3.0) * (1.0 / 6.0)


@cases
@graph_case({"Mish": 1})
def mish(x):
    with tf.name_scope("mish"):
        return x * tf.tanh(tf.nn.softplus(x))


@cases
@graph_case({"Softmax": 1}, runs=runs_at(1.0, 100.0, 0.003))
def softmax(x):
    with tf.name_scope("softmax"):
        powers = tf.exp(x - tf.reduce_max(x, 1, keepdims=True))
        return powers / tf.reduce_sum(powers, 1, keepdims=True)


@cases
@graph_case({"Attention": 1, "LayerNorm": 2, "Gelu": 1}, x=SEQUENCE, mask=("batch", "length"))
def bert(x, mask):
    """One block in the manner of the first BERT code: rows of tokens, and a bias of -10000 for padding."""
    batch, length = tf.shape(x)[0], tf.shape(x)[1]
    mask = tf.ones([batch, length, 1]) * tf.reshape(mask, [batch, 1, length])
    rows = tf.reshape(x, [-1, 16])
    with tf.name_scope("attention/self"):
        q, k, v = (
            tf.transpose(tf.reshape(dense(rows, 16, name), [batch, length, 2, 8]), [0, 2, 1, 3])
            for name in ("query", "key", "value")
        )
        scores = tf.matmul(q, k, transpose_b=True) * 8**-0.5 + (1.0 - tf.expand_dims(mask, 1)) * -10000.0
        context = tf.reshape(tf.transpose(tf.matmul(tf.nn.softmax(scores), v), [0, 2, 1, 3]), [batch * length, 16])
    with tf.name_scope("attention/output"):
        rows = add_and_norm(rows, dense(context, 16, "dense"))
    with tf.name_scope("intermediate"):
        hidden = tanh_gelu(dense(rows, 24, "dense"))
    with tf.name_scope("output"):
        return tf.reshape(add_and_norm(rows, dense(hidden, 16, "dense")), [batch, length, 16])


def add_and_norm(residual, update):
    total = residual + update
    with tf.name_scope("LayerNorm"):
        return moments_norm(total, [1], *affine(total), 1e-12)


@cases
@graph_case({"RoPE": 2}, q=HEADS, k=("batch", "length", 2, 8))
def rope_half(q, k):
    tables = rotary_tables(q, 8, lambda rates: np.tile(rates, 2))
    with tf.name_scope("rope"):
        return rotate_halves(q, *tables), rotate_halves(k, *tables)


@cases
@graph_case({"RoPE": 1}, x=HEADS)
def rope_interleaved(x):
    cos, sin = rotary_tables(x, 8, lambda rates: rates)
    with tf.name_scope("rope"):
        even, odd = x[..., ::2], x[..., 1::2]
        return tf.reshape(tf.stack([even * cos - odd * sin, odd * cos + even * sin], -1), tf.shape(x))


@cases
@graph_case({"RoPE": 1}, x=("batch", "length", 4, 12))
def rope_partial(x):
    tables = rotary_tables(x, 8, lambda rates: np.tile(rates, 2))
    with tf.name_scope("rope"):
        return tf.concat([rotate_halves(x[..., :8], *tables), x[..., 8:]], -1)
