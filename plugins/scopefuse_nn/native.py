"""Native norm and activation ops, mapped to the canonical ops that the formulas define."""

import string
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from scopefuse import Array, Attributes, BoundOp, Formula, NativeOp, Node, Op, OpMapping, Refusal, Shape, ops
from scopefuse_nn import activations, gated_units, norms
from scopefuse_nn.gradients_ops import GRADIENT_OPS
from scopefuse_nn.linear_attention.native import NATIVE_OPS as LINEAR_ATTENTION_OPS
from scopefuse_nn.native_attention import ATTENTION_OPS

_LETTERS = string.ascii_letters


def _get_input_shape(x: Shape, *_: Shape | None, **__: object) -> Shape:
    return x


def _label_broadcast_axes(node: Node) -> list[str]:
    """Label the operands of an op whose weights broadcast against its input."""
    letters = _LETTERS[: node.output.rank]
    return [letters[len(letters) - port.rank :] for port in (*node.operands, node.output)]


def _label_channel_axes(node: Node) -> list[str]:
    """Label the operands of an op whose weights are vectors along `axis`. Grouped channels do not shrink."""
    letters, axis = _LETTERS[: node.output.rank], node.arguments["axis"]
    if groups := node.arguments.get("groups"):
        # If another axis of the same size shrank, the number of groups would shrink with it.
        axes = zip(letters, node.output.shape, strict=True)
        letters = "".join("_" if letter == letters[axis] or size == groups else letter for letter, size in axes)
    return [letters, *[letters[axis]] * len(node.operands[1:]), letters]


def _create_canonical_op(definition: Formula, axis_labels: Callable[[Node], Sequence[str]] | None = None) -> Op:
    def evaluate(*arrays: Array | None, **attrs: object) -> object:
        try:
            return definition(*arrays, **attrs)
        except Refusal as refusal:
            # The native op accepts operands that the formula does not, and constant folding expects this error.
            raise ValueError(refusal.reason) from refusal

    return replace(definition.ops[0], evaluate=evaluate, shape=_get_input_shape, axis_labels=axis_labels)


def _get_scale_dtype(x: str | None, scale: str | None, *_: str | None, **__: object) -> str | None:
    return scale


def _evaluate_training_batch_norm(x: Array, scale: Array, bias: Array, *_: Array, axis: int, epsilon: float) -> Array:
    standardized = norms.standardize(x, (0, *norms.get_spatial_axes(x.ndim, axis)), epsilon)
    return norms.apply_affine(
        standardized, norms.reshape_per_channel(axis, x, scale), norms.reshape_per_channel(axis, x, bias)
    )


def _create_skip_op(definition: Formula, *, is_centered: bool) -> Op:
    """The kernel may add a bias to the sum, which it returns last, after the mean and the inverse deviation."""
    weight_count = 1 + is_centered

    def evaluate(x: Array, skip: Array, *weights: Array | None, epsilon: float) -> list[Array]:
        skip = norms.apply_affine(skip, None, next(iter(weights[weight_count:]), None))
        total = x + skip
        mean = total.mean(-1, keepdims=True) if is_centered else np.zeros((*x.shape[:-1], 1))
        inverse_deviation = 1 / np.sqrt(np.square(total - mean).mean(-1, keepdims=True) + epsilon)
        return [definition(x, skip, *weights[:weight_count], epsilon=epsilon), mean, inverse_deviation, total]

    return replace(
        definition.ops[0],
        evaluate=evaluate,
        shape=lambda x, *_, **__: [x, (*x[:-1], 1), (*x[:-1], 1), x],
        dtype=lambda x, *_, **__: [x, None, None, x],
        axis_labels=lambda node: [*(labels := _label_broadcast_axes(node)), *labels[-1:] * 3],
    )


# Where x and the scale may differ in type, the output has the type of the scale.
LAYER_NORM = replace(_create_canonical_op(norms.layer_norm, _label_broadcast_axes), dtype=_get_scale_dtype)
RMS_NORM = replace(_create_canonical_op(norms.rms_norm, _label_broadcast_axes), dtype=_get_scale_dtype)
INSTANCE_NORM = _create_canonical_op(norms.instance_norm, _label_channel_axes)
GROUP_NORM = _create_canonical_op(norms.group_norm, _label_channel_axes)
BATCH_NORM = _create_canonical_op(norms.batch_norm, _label_channel_axes)
SKIP_LAYER_NORM = _create_skip_op(norms.skip_layer_norm, is_centered=True)
SKIP_RMS_NORM = _create_skip_op(norms.skip_rms_norm, is_centered=False)
GELU = _create_canonical_op(activations.gelu)
BIAS_GELU = _create_canonical_op(activations.bias_gelu, _label_broadcast_axes)
SILU = _create_canonical_op(activations.silu)
HARD_SWISH = _create_canonical_op(activations.hard_swish)
MISH = _create_canonical_op(activations.mish)
SWIGLU = _create_canonical_op(gated_units.swiglu, _label_broadcast_axes)
GEGLU = _create_canonical_op(gated_units.geglu, _label_broadcast_axes)

# These compute no canonical op.
TRAINING_BATCH_NORM = Op("training_batch_norm", _evaluate_training_batch_norm, _get_input_shape)
SWISH = Op("swish", lambda x, alpha: x * ops.sigmoid(alpha * x), _get_input_shape)
OPAQUE_LAYER = Op("opaque_layer", shape=_get_input_shape)

_BATCH_NORM_OPERANDS = (0, 3, 4, 1, 2)
"""Native ops take x, scale, bias, mean, variance. The formula takes the statistics first."""


def _get_epsilon(native: NativeOp, default: float = 1e-5) -> float:
    return float(native.get("epsilon", default))


def _derive_trailing_axes(first_axis: int, node: Node) -> Attributes:
    return {"axes": list(range(first_axis - node.operands[0].rank, 0))}


def _derive_channel_axis(node: Node) -> Attributes:
    return {"axis": 1 - node.operands[0].rank}


def _map_trailing_norm(op: Op, native: NativeOp) -> BoundOp:
    if (first_axis := native.get("axis", -1)) < 0:
        return op(axes=list(range(-len(_LETTERS), 0)[first_axis:]), epsilon=_get_epsilon(native))
    return replace(op(epsilon=_get_epsilon(native)), derive_attrs=partial(_derive_trailing_axes, first_axis))


def _map_channel_norm(op: Op, native: NativeOp, **attrs: int) -> BoundOp:
    return replace(op(epsilon=_get_epsilon(native), **attrs), derive_attrs=_derive_channel_axis)


def _map_group_normalization(native: NativeOp) -> BoundOp:
    if native.version < 21:
        return OPAQUE_LAYER()  # The scale has one element per group.
    return _map_channel_norm(GROUP_NORM, native, groups=native["num_groups"])


def _map_batch_normalization(native: NativeOp) -> BoundOp:
    if native.outputs > 1 or native.get("training_mode") or not native.get("spatial", 1):
        return OPAQUE_LAYER()
    return replace(_map_channel_norm(BATCH_NORM, native), operand_indices=_BATCH_NORM_OPERANDS)


def _map_fused_batch_norm(native: NativeOp) -> BoundOp:
    layout = native["data_format"]
    attrs = {"axis": layout.index("C") - len(layout), "epsilon": native["epsilon"]}
    if native["is_training"]:
        return TRAINING_BATCH_NORM(**attrs)
    return BoundOp(BATCH_NORM, attrs, operand_indices=_BATCH_NORM_OPERANDS)


def _map_swish(default_alpha: float, native: NativeOp) -> BoundOp:
    alpha = native.get("alpha", default_alpha)
    if np.float32(alpha) == np.float32(activations.SIGMOID_GELU_SLOPE):
        return GELU(approximate="sigmoid")
    return SILU() if alpha == 1 else SWISH(alpha=alpha)


NATIVE_OPS: dict[str, dict[str, OpMapping]] = {
    "onnx": {
        **ATTENTION_OPS,
        **LINEAR_ATTENTION_OPS,
        "BatchNormalization": _map_batch_normalization,
        "GeGLU": lambda n: GEGLU(approximate=n.get("approximate", "none"), up_first=False),
        "Gelu": lambda n: GELU(approximate=n.get("approximate", "none")),
        "GroupNormalization": _map_group_normalization,
        "HardSwish": HARD_SWISH(),
        "InstanceNormalization": partial(_map_channel_norm, INSTANCE_NORM),
        "LayerNormalization": partial(_map_trailing_norm, LAYER_NORM),
        "Mish": MISH(),
        "RMSNormalization": partial(_map_trailing_norm, RMS_NORM),
        "SimplifiedLayerNormalization": partial(_map_trailing_norm, RMS_NORM),
        "SwiGLU": lambda n: SWIGLU(alpha=n.get("alpha", 1.0), up_first=False),
        "Swish": partial(_map_swish, 1.0),
        "com.microsoft.BiasGelu": BIAS_GELU(approximate="none"),
        "com.microsoft.FastGelu": lambda n: (BIAS_GELU if n.inputs > 1 else GELU)(approximate="tanh"),
        "com.microsoft.Gelu": GELU(approximate="none"),
        "com.microsoft.QuickGelu": partial(_map_swish, activations.SIGMOID_GELU_SLOPE),
        "com.microsoft.SkipLayerNormalization": lambda n: SKIP_LAYER_NORM(epsilon=_get_epsilon(n, 1e-12)),
        "com.microsoft.SkipSimplifiedLayerNormalization": lambda n: SKIP_RMS_NORM(epsilon=_get_epsilon(n, 1e-12)),
    },
    "tensorflow": {
        **dict.fromkeys(("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"), _map_fused_batch_norm),
        **GRADIENT_OPS,
    },
}
