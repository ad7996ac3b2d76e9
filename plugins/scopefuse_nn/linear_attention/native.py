"""ONNX's LinearAttention and CausalConvWithState. onnxruntime's kernels, as they are emitted, compute the same."""

import math

from scopefuse import Array, BoundOp, NativeOp, Op, OpMapping, Shape
from scopefuse_nn.linear_attention.convolution import CAUSAL_CONV, causal_conv_with_state
from scopefuse_nn.linear_attention.definition import run_recurrence

DOMAIN = "com.microsoft"
CPU, CUDA, STANDARD = "onnxruntime", "onnxruntime-cuda", "onnx-standard"


def _split_heads(x: Array, head_count: int) -> Array:
    return x.reshape(*x.shape[:2], head_count, x.shape[2] // head_count)


def evaluate_attention(
    query: Array,
    key: Array,
    value: Array,
    past_state: Array | None = None,
    decay: Array | None = None,
    beta: Array | None = None,
    *,
    query_head_count: int,
    head_count: int,
    scale: float,
    returns_states: bool,
) -> list[Array]:
    """The inputs are [batch, tokens, heads * features]. A `scale` of 0 stands for the default."""
    query, value = _split_heads(query, query_head_count), _split_heads(value, head_count)
    key = _split_heads(key, key.shape[2] // query.shape[3])
    decay = None if decay is None else _split_heads(decay, head_count)
    output, *states = run_recurrence(query, key, value, past_state, decay, beta, returns_states=returns_states)
    merged = output.reshape(*output.shape[:2], math.prod(output.shape[2:]))
    return [merged * (scale or query.shape[3] ** -0.5), *states]


def _infer_attention_shapes(
    query: Shape, key: Shape, value: Shape, *_: Shape | None, query_head_count: int, head_count: int, **__: object
) -> list[Shape]:
    state = head_count, query[2] // query_head_count, value[2] // head_count
    return [(*query[:2], max(query_head_count, head_count) * state[2]), (query[0], *state), (*query[:2], *state)]


def _infer_attention_dtypes(query: str | None, *others: str | None, **_: object) -> list[str | None]:
    state = next(iter(others[2:]), None) or query
    return [query, state, state]


def _infer_convolution_shapes(x: Shape, weight: Shape, *_: Shape | None, dilation: int, **__: object) -> list[Shape]:
    return [x, (*x[:2], (weight[2] - 1) * dilation)]


_ATTENTION = Op("linear_attention", evaluate_attention, _infer_attention_shapes, dtype=_infer_attention_dtypes)
_CONVOLUTION = Op(CAUSAL_CONV.name, causal_conv_with_state, _infer_convolution_shapes)


def _map_attention(native: NativeOp) -> BoundOp:
    return _ATTENTION(
        query_head_count=native["q_num_heads"],
        head_count=native.get("v_num_heads") or native["kv_num_heads"],
        scale=native.get("scale", 0.0),
        returns_states=native.outputs > 2,
    )


def _map_convolution(native: NativeOp) -> BoundOp:
    activation = "none" if native.get("activation", "none") == "none" else "silu"
    return _CONVOLUTION(dilation=native.get("dilation", 1), activation=activation, squeezes=False)


NATIVE_OPS: dict[str, OpMapping] = {"LinearAttention": _map_attention, "CausalConvWithState": _map_convolution}
