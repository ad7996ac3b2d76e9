"""Activations. Each formula is the definition that a region is verified against, and is accurate in its tails."""

import math
from typing import Literal

import numpy as np

from scopefuse import Array, Axes, Weight, formula, ops, require

# GELU's sigmoid form is x * sigmoid(1.702 x).
SIGMOID_GELU_SLOPE = 1.702


@formula("Gelu", around={"erf", "erfc", "tanh", "sigmoid"}, through=(), keeps_shape=True)
def gelu(x: Array, *, approximate: Literal["none", "tanh", "sigmoid"] = "none") -> Array:
    """x times the normal distribution function of x, or its tanh or sigmoid approximation."""
    if approximate == "sigmoid":
        gate = ops.sigmoid(SIGMOID_GELU_SLOPE * x)
    elif approximate == "tanh":
        gate = ops.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
    else:
        gate = ops.erfc(x / -math.sqrt(2)) / 2
    activated: Array = x * gate
    return activated


@formula("BiasGelu", around={"Gelu"}, through=(), keeps_shape=True)
def bias_gelu(x: Array, bias: Weight, *, approximate: Literal["none", "tanh"]) -> Array:
    """Add a bias along the last axis, then apply Gelu."""
    require(bias.shape == x.shape[-1:], "the bias is not a vector along the last axis")
    activated: Array = gelu(x + bias, approximate=approximate)
    return activated


@formula("Silu", around={"sigmoid", "exp"}, through=(), keeps_shape=True)
def silu(x: Array) -> Array:
    """x times sigmoid(x)."""
    activated: Array = x * ops.sigmoid(x)
    return activated


@formula("HardSwish", around={"clip", "hard_sigmoid", "minimum"}, through=(), keeps_shape=True)
def hard_swish(x: Array) -> Array:
    """x times clip(x / 6 + 1 / 2, 0, 1)."""
    activated: Array = x * (np.clip(x + 3, 0, 6) / 6)
    return activated


@formula("Mish", around={"tanh"}, through=(), keeps_shape=True)
def mish(x: Array) -> Array:
    """x times tanh(softplus(x))."""
    activated: Array = x * np.tanh(ops.softplus(x))
    return activated


@formula("Softmax", around={"exp", "log"}, through=(), keeps_shape=True)
def softmax(x: Array, *, axes: Axes, overflows: bool = False) -> Array:
    """exp(x) over its sum along `axes`, as primitive ops. It `overflows` unless the maximum is subtracted."""
    return np.exp(x) / np.exp(x).sum(axes, keepdims=True) if overflows else ops.softmax(x, axes)


@formula("LogSumExpSoftmax", around={"log"}, needs={"exp"}, through=(), keeps_shape=True)
def log_sum_exp_softmax(x: Array, *, axes: Axes) -> Array:
    """exp(x - logsumexp(x)) along `axes`. Beside an infinity it gives 0, where Softmax gives NaN."""
    maximum = np.nan_to_num(x.max(axes, keepdims=True), posinf=0, neginf=0)
    probabilities: Array = np.exp(x - maximum - np.log(np.exp(x - maximum).sum(axes, keepdims=True)))
    return probabilities
