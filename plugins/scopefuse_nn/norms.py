"""Normalization layers. Each formula is the definition that a region is verified against."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from scopefuse import Array, Axes, Axis, Count, Weight, formula, require

ROOT_OPS = {"sqrt", "norm"}
# Some exporters use a batch norm op to standardize rows.
NORM_ANCHORS = {*ROOT_OPS, "BatchNorm", "training_batch_norm"}


def standardize(x: Array, axes: tuple[int, ...], epsilon: float) -> Array:
    centered = x - x.mean(axes, keepdims=True)
    return divide_by_rms(centered, axes, epsilon)


def divide_by_rms(x: Array, axes: tuple[int, ...], epsilon: float) -> Array:
    normalized: Array = x / np.sqrt((x * x).mean(axes, keepdims=True) + epsilon)
    return normalized


def apply_affine(x: Array, scale: Array | None, bias: Array | None) -> Array:
    x = x if scale is None else x * scale
    return x if bias is None else x + bias


def check_weight_axes(axes: tuple[int, ...], x: Array, weight: Array | None) -> Array | None:
    """Return `weight`. Refuses unless it broadcasts against `x` and varies only along `axes`."""
    if weight is not None:
        varying = {axis for axis in range(-weight.ndim, 0) if weight.shape[axis] != 1}
        require(weight.ndim <= x.ndim and varying <= set(axes), "a weight varies along an axis that is not normalized")
    return weight


def reshape_per_channel(axis: int, x: Array, weight: Array | None) -> Array | None:
    """Reshape a weight with one element per channel so that it broadcasts along `axis` of `x`."""
    if weight is not None and weight.size != x.shape[axis]:
        raise ValueError("the weights do not all have one element per channel")
    return None if weight is None else weight.reshape(_get_channel_shape(axis, x))


def _get_channel_shape(axis: int, x: Array) -> list[int]:
    return [x.shape[axis], *[1] * (-axis - 1)]


def get_spatial_axes(rank: int, channel_axis: int) -> tuple[int, ...]:
    return tuple(axis for axis in range(1 - rank, 0) if axis != channel_axis)


@formula("InstanceNorm", around=NORM_ANCHORS, through=(), keeps_shape=True)
def instance_norm(
    x: Array, scale: Array | None = None, bias: Array | None = None, *, axis: Axis, epsilon: float = 0.0
) -> Array:
    """Standardize each channel (`axis`) of each sample, then scale and shift per channel."""
    require(x.ndim >= 3 and axis in (-1, 1 - x.ndim), "the channels are neither first nor last")
    require(x.ndim > 3 or axis == -1 or scale is not None or bias is not None, "this is a plain layer norm")
    scale, bias = reshape_per_channel(axis, x, scale), reshape_per_channel(axis, x, bias)
    return apply_affine(standardize(x, get_spatial_axes(x.ndim, axis), epsilon), scale, bias)


@formula("LayerNorm", around=NORM_ANCHORS, through=(), keeps_shape=True)
def layer_norm(
    x: Array, scale: Array | None = None, bias: Array | None = None, *, axes: Axes, epsilon: float = 0.0
) -> Array:
    """Standardize over `axes`, then scale and shift along them."""
    scale, bias = check_weight_axes(axes, x, scale), check_weight_axes(axes, x, bias)
    return apply_affine(standardize(x, axes, epsilon), scale, bias)


@layer_norm.further_outputs
def compute_statistics(x: Array, *_: Array | None, axes: Sequence[int], epsilon: float = 0.0) -> list[Array]:
    """Return the mean and the inverse standard deviation, which the backward pass reads."""
    return [x.mean(tuple(axes), keepdims=True), 1 / np.sqrt(x.var(tuple(axes), keepdims=True) + epsilon)]


@instance_norm.further_outputs
def compute_channel_statistics(x: Array, *_: Array | None, axis: int, epsilon: float = 0.0) -> list[Array]:
    return compute_statistics(x, axes=list(get_spatial_axes(x.ndim, axis)), epsilon=epsilon)


@formula("GroupNorm", around={*NORM_ANCHORS, "InstanceNorm"}, needs={"reshape"}, through=(), keeps_shape=True)
def group_norm(
    x: Array, scale: Array | None = None, bias: Array | None = None, *, axis: Axis, groups: Count, epsilon: float = 0.0
) -> Array:
    """Standardize each group of channels (`axis`) of each sample, then scale and shift per channel."""
    require(x.ndim >= 2 and axis in (-1, 1 - x.ndim), "the channels are neither first nor last")
    require(x.shape[axis] % groups == 0, "the groups do not divide the channels")
    scale, bias = reshape_per_channel(axis, x, scale), reshape_per_channel(axis, x, bias)
    outer_size, inner_size = math.prod(x.shape[1:axis]), math.prod(x.shape[axis:]) // groups
    grouped = standardize(x.reshape(len(x), outer_size, groups, inner_size), (-3, -1), epsilon)
    return apply_affine(grouped.reshape(x.shape), scale, bias)


@formula("RMSNorm", around=ROOT_OPS, through=(), keeps_shape=True)
def rms_norm(x: Array, scale: Array | None = None, *, axes: Axes, epsilon: float = 0.0) -> Array:
    """Divide by the root mean square over `axes`, then scale along them."""
    scale = check_weight_axes(axes, x, scale)
    return apply_affine(divide_by_rms(x, axes, epsilon), scale, None)


@formula("BatchNorm", around=ROOT_OPS, through=(), keeps_shape=True)
def batch_norm(
    x: Array,
    mean: Weight,
    variance: Weight,
    scale: Weight | None = None,
    bias: Weight | None = None,
    *,
    axis: Axis,
    epsilon: float = 0.0,
) -> Array:
    """Standardize each channel (`axis`) with stored statistics, then scale and shift per channel."""
    require(-axis < x.ndim, "the channels cannot be the batch")
    mean, variance = (weight.reshape(_get_channel_shape(axis, x)) for weight in (mean, variance))
    scale, bias = reshape_per_channel(axis, x, scale), reshape_per_channel(axis, x, bias)
    return apply_affine((x - mean) / np.sqrt(variance + epsilon), scale, bias)


@formula("L2Norm", around=ROOT_OPS, through=(), keeps_shape=True)
def l2_norm(
    x: Array, *, axes: Axes, epsilon: float = 0.0, guard: Literal["max_square", "add_square", "max", "add"] = "max"
) -> Array:
    """Divide by the Euclidean length over `axes`. `guard` says how `epsilon` bounds the length or its square."""
    combine = np.maximum if guard.startswith("max") else np.add
    square = (x * x).sum(axes, keepdims=True)
    length: Array = np.sqrt(combine(square, epsilon)) if guard.endswith("square") else combine(np.sqrt(square), epsilon)
    unit: Array = x / length
    return unit


@formula("SkipLayerNorm")
def skip_layer_norm(
    x: Array, skip: Array, scale: Array | None = None, bias: Array | None = None, *, epsilon: float = 0.0
) -> Array:
    """LayerNorm of x + skip over the last axis."""
    return apply_affine(standardize(x + skip, (-1,), epsilon), scale, bias)


@formula("SkipRMSNorm")
def skip_rms_norm(x: Array, skip: Array, scale: Array | None = None, *, epsilon: float = 0.0) -> Array:
    """RMSNorm of x + skip over the last axis."""
    return apply_affine(divide_by_rms(x + skip, (-1,), epsilon), scale, None)


@skip_layer_norm.further_outputs
@skip_rms_norm.further_outputs
def compute_residual_sum(x: Array, skip: Array, *_: Array | None, epsilon: float = 0.0) -> list[Array]:
    return [x + skip]
