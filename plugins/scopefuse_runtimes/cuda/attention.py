"""The lowerings of Attention that come before the inherited ones, and the reference of com.microsoft.Attention."""

from typing import Unpack

import numpy as np

from scopefuse import Array, BoundOp, NativeOp, Node, OnnxBuilder, Op, OpMapping, Port, Shape, lowering, ops, require
from scopefuse_nn.attention.definition import AttentionAttributes
from scopefuse_nn.attention.kernels import emit_multi_head
from scopefuse_nn.attention.lowering import AttentionLowering, check_attributes
from scopefuse_runtimes.cuda.profile import TARGET
from scopefuse_runtimes.onnxruntime import DOMAIN


def _evaluate_kernel(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    past: Array | None = None,
    score_bias: Array | None = None,
    *,
    heads: int,
    scale: float,
    is_causal: bool,
) -> Array:
    if past is not None or (lengths is not None and (lengths.shape != x.shape[:1] or (lengths < 1).any())):
        raise ValueError("the reference models neither a past nor any mask_index but positive lengths")
    packed = x @ weight if bias is None else x @ weight + bias
    q, k, v = packed.reshape(*x.shape[:2], 3, heads, weight.shape[1] // (3 * heads)).transpose(2, 0, 3, 1, 4)
    scores = q @ k.swapaxes(2, 3) * (scale or q.shape[3] ** -0.5) + (0.0 if score_bias is None else score_bias)
    keys = np.arange(x.shape[1])
    if lengths is not None:
        scores = np.where(keys < lengths[:, None, None, None], scores, -np.inf)
    if is_causal:
        scores = np.where(keys <= keys[:, None], scores, -np.inf)
    return np.reshape((ops.softmax(scores, -1) @ v).swapaxes(1, 2), (*x.shape[:2], weight.shape[1] // 3))


def _infer_shape(x: Shape, weight: Shape, *_: Shape | None, **__: object) -> Shape:
    return *x[:2], weight[1] // 3


def _label_axes(node: Node) -> list[str]:
    """Only the contracted axis of the weight shrinks, since the number of heads is an attribute."""
    labels = ("btk", "k_", "_", "b", "_____", "b_tt")
    return [*(label for label, port in zip(labels, node.inputs, strict=False) if port), "bt_"]


_KERNEL = Op("projected_attention", _evaluate_kernel, _infer_shape, axis_labels=_label_axes)


def _map_kernel(node: NativeOp) -> BoundOp | None:
    if node.outputs > 1 or node.inputs > 6 or node.attrs.keys() - {"num_heads", "scale", "unidirectional"}:
        return None
    return _KERNEL(heads=node["num_heads"], scale=node.get("scale", 0.0), is_causal=bool(node.get("unidirectional")))


@lowering("Attention", TARGET)
def lower_with_projection(b: OnnxBuilder, *inputs: Port, **attrs: Unpack[AttentionAttributes]) -> Port:
    check_attributes(b, attrs)
    from scopefuse_runtimes.cuda.projected_attention import ProjectedAttention

    return ProjectedAttention(b, inputs, attrs).emit()


@lowering("Attention", TARGET)
def lower_decoder(b: OnnxBuilder, *inputs: Port, **attrs: Unpack[AttentionAttributes]) -> Port:
    check_attributes(b, attrs)
    from scopefuse_runtimes.cuda.decoder import CudaDecoderLowering

    return CudaDecoderLowering(b, inputs, attrs).emit()


@lowering("Attention", TARGET)
def lower_to_multi_head(b: OnnxBuilder, *inputs: Port, **attrs: Unpack[AttentionAttributes]) -> Port:
    """This precedes the inherited GroupQueryAttention, which any bias sends to its unfused path."""
    require(not attrs["softcap"], "MultiHeadAttention has no soft cap")
    layer = AttentionLowering(b, inputs, attrs)
    layer.uses_cpu_costs = False
    is_one_bias = list(attrs["steps"][:2]) == ["add", "softmax"] and attrs["values"][0] == 1 and len(inputs) == 4
    if is_one_bias and {x.dtype for x in inputs} == {"float16"}:
        layer.dtype = "float16"
        b.constrain_input(inputs[3], _round_to_float16)
    return emit_multi_head(b, layer)


def _round_to_float16(array: Array) -> Array:
    with np.errstate(over="ignore"):
        return array.astype(np.float16).astype(array.dtype)


NATIVE_OPS: dict[str, OpMapping] = {f"{DOMAIN}.Attention": _map_kernel}
LOWERINGS = [lower_with_projection, lower_decoder, lower_to_multi_head]
