"""CausalConvWithState as onnxruntime's kernel, as a Conv, and as the standard op."""

import math
from collections.abc import Callable
from functools import partial

from scopefuse import Attributes, Lowering, OnnxBuilder, Port, TensorInfo, require
from scopefuse_nn.linear_attention.convolution import causal_conv_with_state
from scopefuse_nn.linear_attention.native import CPU, CUDA, DOMAIN, STANDARD
from scopefuse_nn.size_analysis import read_size

_MAX_CPU_CONVOLUTION_LENGTH = 16
"""Up to this many tokens the CPU kernel is faster than Conv at any width. See tests/benchmarks/linear_attention.py."""


def _emit_convolution_kernel(
    domain: str,
    b: OnnxBuilder,
    x: Port,
    weight: Port,
    bias: Port | None,
    state: Port | None,
    dilation: int,
    activation: str,
) -> list[Port]:
    span = (weight.get_static_size(-1) - 1) * dilation
    require(not domain or (span and x.shape[2] != 0), "the kernel needs at least one token and two taps")
    unread_count = state.get_static_size(-1) - span if state else 0
    # Releases before the attribute reject it.
    attrs: Attributes = {"activation": activation, **({"dilation": dilation} if dilation > 1 else {})}
    y, present_state = b.node(
        "CausalConvWithState",
        *(x, weight, bias, b.slice(state, 2, unread_count) if state and unread_count else state),
        domain=domain,
        since=29 if dilation > 1 and not domain else 0,
        outputs=2,
        reference=causal_conv_with_state,
        **attrs,
    ).outputs
    y.facts = TensorInfo.intern(x.dtype, x.shape)
    present_state.facts = TensorInfo.intern(x.dtype, (*x.shape[:2], span))
    if not (state and unread_count):
        return [y, present_state]
    # The model's state is longer than the kernel's.
    if isinstance(length := x.shape[2], int) and length < span + unread_count:
        return [y, b.op("Concat", b.slice(state, 2, length), x, axis=2)]
    return [y, b.slice(b.op("Concat", state, x, axis=2), 2, -span - unread_count)]


def _emit_cpu_convolution(
    b: OnnxBuilder, x: Port, weight: Port, bias: Port | None, state: Port | None, dilation: int, activation: str
) -> list[Port]:
    """The kernel is several times faster than Conv on a few tokens, and slower on many. Its Silu is always slower."""
    emit_kernel = partial(_emit_convolution_kernel, DOMAIN, b, x, weight, bias, state, dilation, "none")

    def emit_conv() -> list[Port]:
        span = (weight.get_static_size(-1) - 1) * dilation
        attrs = {"group": x.get_static_size(-2), "dilations": [dilation]}
        if state is None:
            y = b.op("Conv", x, weight, bias, pads=[span, 0], **attrs)
            if not b.site.outputs[1:]:
                return [y]
            require(span, "a convolution of one tap has no state")
            return [y, b.slice(b.op("Pad", b.slice(x, 2, -span), [0, 0, span, 0, 0, 0], since=11), 2, -span)]
        tokens, state_length = b.op("Concat", state, x, axis=2), state.get_static_size(-1)
        window = b.slice(tokens, 2, state_length - span) if state_length > span else tokens
        return [b.op("Conv", window, weight, bias, **attrs), b.slice(tokens, 2, -state_length)]

    if isinstance(length := read_size(b, x, 2), int):
        y, *present_state = emit_kernel() if length <= _MAX_CPU_CONVOLUTION_LENGTH else emit_conv()
    elif state is None:
        # Without a state the model reads whole prompts.
        y, *present_state = emit_conv()
    else:
        b.add_test_variant({x.shape[2]: _MAX_CPU_CONVOLUTION_LENGTH + 1})
        # Conv rejects an empty sequence, for which an original that slices with [-length:] returns a token.
        is_short = b.op("And", b.op("Greater", length, 0), b.op("Less", length, _MAX_CPU_CONVOLUTION_LENGTH + 1))
        y, *present_state = b.emit_if(is_short, emit_kernel, emit_conv)
    return [b.op("QuickGelu", y, domain=DOMAIN, alpha=1.0) if activation == "silu" else y, *present_state]


def _lower_convolution(
    emit: Callable[..., list[Port]],
    b: OnnxBuilder,
    x: Port,
    weight: Port,
    bias: Port | None = None,
    past_state: Port | None = None,
    *,
    dilation: int,
    activation: str,
    squeezes: bool,
) -> list[Port]:
    dtype, channel_count = b.site.precision, x.get_static_size(-2)
    tap_count = math.prod(weight.shape) // channel_count
    weight = b.reshape(b.cast(weight, dtype), [channel_count, 1, tap_count])
    bias = bias and b.reshape(b.cast(bias, dtype), [channel_count])
    state = past_state and b.cast(past_state, dtype)
    y, *present_state = emit(b, b.cast(x, dtype), weight, bias, state, dilation, activation)
    outputs = b.squeeze(y, [2] if squeezes else []), *present_state
    return [b.cast(port, info.dtype) for port, info in zip(outputs, b.site.outputs, strict=False)]


LOWERINGS = [
    Lowering("CausalConvWithState", CPU, partial(_lower_convolution, _emit_cpu_convolution)),
    Lowering("CausalConvWithState", CUDA, partial(_lower_convolution, partial(_emit_convolution_kernel, DOMAIN))),
    Lowering("CausalConvWithState", STANDARD, partial(_lower_convolution, partial(_emit_convolution_kernel, ""))),
    Lowering.unsupported("CausalConvWithState", "onnx", "OpenVINO has no importer for ONNX's CausalConvWithState"),
]
