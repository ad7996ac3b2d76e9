"""LinearAttention as onnxruntime's kernel and as the standard op, and GatedRMSNorm as the CUDA kernel."""

from functools import partial

import numpy as np

from scopefuse import Array, Attributes, Lowering, OnnxBuilder, Port, TensorInfo, lowering, require
from scopefuse_nn.gated_units import gated_rms_norm
from scopefuse_nn.linear_attention import chunk_lowering
from scopefuse_nn.linear_attention.definition import Layout
from scopefuse_nn.linear_attention.native import CPU, CUDA, DOMAIN, STANDARD, evaluate_attention
from scopefuse_nn.onnx_lowering import emit_filled
from scopefuse_nn.size_analysis import broadcast_to_axes, read_size

_RULES = {(False, False): "linear", (True, False): "gated", (False, True): "delta", (True, True): "gated_delta"}
_MAX_FAST_STATE_SIZE = 8192
"""Up to this many elements per state, the kernel beats the products of a chunk however that is inverted."""


def _evaluate_attention_kernel(
    *arrays: Array, q_num_heads: int, kv_num_heads: int, scale: float, **_: str
) -> list[Array]:
    return evaluate_attention(
        *arrays, query_head_count=q_num_heads, head_count=kv_num_heads, scale=scale, returns_states=False
    )


def _evaluate_norm_kernel(x: Array, scale: Array, gate: Array, *, epsilon: float, activation: str) -> Array:
    return np.asarray(gated_rms_norm(x, gate, scale, epsilon=epsilon, activation=activation))


def _swap_token_axis(b: OnnxBuilder, x: Port, layout: Layout) -> Port:
    """Return x in `layout` if it is token-major, and token-major if it is in `layout`."""
    order, axis = list(range(x.rank)), layout.index("t")
    order[1], order[axis] = axis, 1
    return b.transpose(x, order)


def _emit_token_major(b: OnnxBuilder, x: Port, layout: Layout) -> Port:
    return b.unsqueeze(x, [1]) if layout == "bhd" else _swap_token_axis(b, x, layout)


def _merge_heads(b: OnnxBuilder, x: Port) -> Port:
    return b.reshape(x, [0, 0, x.get_static_size(2) * x.get_static_size(3)]) if x.rank == 4 else x


def _emit_kernel(
    b: OnnxBuilder, domain: str, tensors: list[Port | None], past_state: Port | None, scale: float, output_count: int
) -> list[Port]:
    """`tensors` are the token-major query, key, value, decay and beta. Each output has an axis of heads."""
    query, key, value, decay, beta = tensors
    assert query and key and value
    query_head_count, key_head_count, head_count = (x.get_static_size(2) for x in (query, key, value))
    attrs: Attributes = {"q_num_heads": query_head_count, "kv_num_heads": head_count, "scale": scale}
    attrs["update_rule"] = _RULES[bool(decay), bool(beta)]
    if domain:
        require(output_count < 3, "the kernel does not return the state of each token")
        require(value.shape[1] != 0, "the kernel rejects an empty sequence")
    elif key_head_count != head_count or query_head_count < head_count:
        require(query_head_count == key_head_count, "ONNX's op shares queries among states only together with keys")
        attrs |= {"kv_num_heads": key_head_count, "v_num_heads": head_count}
    operands = [x and _merge_heads(b, x) for x in tensors]
    output, state, *states = b.node(
        "LinearAttention",
        *(*operands[:3], past_state, *operands[3:]),
        domain=domain,
        since=29 if "v_num_heads" in attrs or output_count > 2 else 0,
        outputs=max(output_count, 2),
        reference=_evaluate_attention_kernel,
        **attrs,
    ).outputs
    output_head_count, value_size = max(query_head_count, head_count), value.get_static_size(3)
    output.facts = TensorInfo.intern(value.dtype, (*value.shape[:2], output_head_count * value_size))
    state.facts = TensorInfo.intern(value.dtype, (value.shape[0], head_count, key.shape[3], value_size))
    return [b.reshape(output, [0, 0, output_head_count, value_size]), state, *states]


def _lower_linear_attention(
    domain: str,
    b: OnnxBuilder,
    query: Port,
    key: Port,
    value: Port,
    past_state: Port | None = None,
    decay: Port | None = None,
    beta: Port | None = None,
    *,
    scale: float,
    layout: Layout,
    output_layout: Layout,
    chunk_size: int,
    chunk_count: int,
    truncates: bool,
    folds_into_batch: bool = False,
    delays_nan: bool = False,
    returns_states: bool = False,
    **_head_counts: int,
) -> list[Port]:
    reason = "without the delta rule, the products of chunks are faster than the kernel and spread NaN differently"
    require(beta or not chunk_size, reason)
    if chunk_size and key.get_static_size(-1) * value.get_static_size(-1) > _MAX_FAST_STATE_SIZE:
        # PyTorch's exports copy the whole triangular matrix for each row that they substitute.
        scatter_count = sum(node.op.startswith("scatter") for node in b.site.members)
        reason = "on so large a state, the kernel is slower than chunks that are inverted without scatters"
        b.require_faster(scatter_count > max(chunk_size // 2, 0), reason)
    dtype = b.site.precision
    tensors = [x and _emit_token_major(b, b.cast(x, dtype), layout) for x in (query, key, value, decay, beta)]
    templates = {axis: [(x, axis) for x in tensors if x] for axis in (0, 1)}
    if past_state:
        templates[0].append((past_state, 0))
        past_state = broadcast_to_axes(b, b.cast(past_state, dtype), {0: templates[0]}, trust_names=True)
    tensors = [x and broadcast_to_axes(b, x, templates, trust_names=True) for x in tensors]
    emit = partial(_emit_kernel, b, domain, past_state=past_state, scale=scale, output_count=2 + returns_states)
    if not chunk_size:
        output, state, *states = emit(tensors)
    else:
        whole, unrolled_length, states = next(filter(None, tensors)), chunk_size * chunk_count, []
        tensors = [b.slice(x, 1, 0, unrolled_length) if x and truncates else x for x in tensors]
        output, state = chunk_lowering.emit_with_nan_spread(b, emit, tensors, chunk_size, delays_nan=delays_nan)
        if folds_into_batch:
            output = chunk_lowering.fold_into_batch(b, output, whole, chunk_size, unrolled_length)
        elif truncates:
            output = chunk_lowering.pad_tokens(b, output, b.op("Sub", read_size(b, whole, 1), read_size(b, output, 1)))
    output = b.squeeze(output, [1]) if output_layout == "bhd" else _swap_token_axis(b, output, output_layout)
    outputs = [output, state, *(_swap_token_axis(b, x, output_layout) for x in states)]
    return [b.cast(port, info.dtype) for port, info in zip(outputs, b.site.outputs, strict=False)]


@lowering("GatedRMSNorm", CUDA)
def lower_gated_rms_norm(
    b: OnnxBuilder, x: Port, gate: Port, scale: Port | None = None, *, epsilon: float, activation: str
) -> Port:
    dtype, width = b.site.outputs[0].dtype, x.get_static_size(-1)
    scale = scale or emit_filled(b, 1.0, [width], dtype)
    require(scale.shape == (width,), "the kernel takes a scale along the last axis")
    require(x.dtype == gate.dtype == scale.dtype == dtype, "the kernel takes operands of one type")
    require(b.site.precision != "float64", "the kernel does not compute in float64")
    attrs = {"epsilon": epsilon, "activation": activation}
    return b.op("GatedRMSNorm", x, scale, gate, domain=DOMAIN, reference=_evaluate_norm_kernel, **attrs)


LOWERINGS = [
    Lowering("LinearAttention", CPU, partial(_lower_linear_attention, DOMAIN)),
    Lowering("LinearAttention", STANDARD, partial(_lower_linear_attention, "")),
    Lowering.unsupported("LinearAttention", "onnx", "OpenVINO has no importer for ONNX's LinearAttention"),
    lower_gated_rms_norm,
    Lowering.unsupported("GatedRMSNorm", CPU, "the CPU kernel is slower than a norm, an activation and a product"),
]
