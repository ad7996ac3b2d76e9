"""The kernels. Like those of a real device, they know nothing of scopefuse and want their weights packed."""

import math

import numpy as np

DOMAIN = "com.example.numpy"

_erfc = np.vectorize(math.erfc, [float])
ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * np.exp(-np.logaddexp(0, -x)),
    "gelu": lambda x: x * _erfc(x / -math.sqrt(2)).astype(x.dtype) / 2,
}


def project_packed(x, weights, *, widths):
    """Several projections without biases, as one matrix product."""
    return np.split(x @ weights, np.cumsum(widths[:-1]), axis=-1)


def run_gated_mlp(x, gate_and_up, down, *, activation):
    gates, values = np.split(x @ gate_and_up, 2, axis=-1)
    return (ACTIVATIONS[activation](gates) * values) @ down


def run_encoder_layer(x, *weights, heads, scale, epsilons, activation):
    """A post-norm layer without a mask. `weights` has six pairs, each of a matrix or scale and a bias."""
    qkv, output, first_norm, up, down, second_norm = zip(weights[::2], weights[1::2], strict=True)
    batch, length, _ = x.shape
    q, k, v = _project(x, *qkv).reshape(batch, length, 3, heads, -1).transpose(2, 0, 3, 1, 4)
    scores = q @ k.mT * scale
    exponentials = np.exp(scores - scores.max(-1, keepdims=True))
    context = (exponentials / exponentials.sum(-1, keepdims=True) @ v).swapaxes(1, 2).reshape(batch, length, -1)
    x = _normalize(x + _project(context, *output), *first_norm, epsilons[0])
    return _normalize(x + _project(ACTIVATIONS[activation](_project(x, *up)), *down), *second_norm, epsilons[1])


def _project(x, matrix, bias):
    return x @ matrix + bias


def _normalize(x, scale, bias, epsilon):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon) * scale + bias


KERNELS = {"PackedProjection": project_packed, "GatedMlp": run_gated_mlp, "EncoderLayer": run_encoder_layer}
