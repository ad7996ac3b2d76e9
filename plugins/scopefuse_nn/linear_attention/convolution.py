"""CausalConvWithState: a depthwise convolution over the last tokens, some of which a state may carry."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from scopefuse import Array, Attributes, InputFactory, Op, Port, Region, Size, ops

X, WEIGHT, BIAS, PAST_STATE = range(4)
SHRUNK_CHANNEL_COUNT = 3


def causal_conv_with_state(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    past_state: Array | None = None,
    *,
    dilation: int = 1,
    activation: Literal["none", "silu"] = "none",
    squeezes: bool = False,
) -> list[Array]:
    """Convolve each channel of x [batch, channels, tokens] with its row of `weight`, over `past_state` and then x.

    Returns the result, which lacks its axis of one token if it `squeezes`, and the new state. That has the length of
    `past_state`, which may be more than the convolution reads. Without a state, zeros precede x.
    """
    taps = weight.reshape(x.shape[1], -1, 1)
    span, length = (taps.shape[1] - 1) * dilation, x.shape[2]
    past_state = np.zeros((*x.shape[:2], span)) if past_state is None else past_state
    tokens = np.concatenate([past_state, x], axis=2)
    starts = range(past_state.shape[2] - span, past_state.shape[2] + 1, dilation)
    y = np.sum([taps[:, index] * tokens[..., start : start + length] for index, start in enumerate(starts)], axis=0)
    y = y if bias is None else y + bias.reshape(-1, 1)
    y = y * ops.sigmoid(y) if activation == "silu" else y
    return [y[..., 0] if squeezes else y, tokens[..., length:]]


def shrink_shape(index: int, shape: Sequence[Size], channel_count: Size, shrunk_count: int) -> tuple[Size, ...]:
    """Return the shape of the input `index` with `shrunk_count` channels."""
    axis = list(shape).index(channel_count) if index in (WEIGHT, BIAS) else 1
    return (*shape[:axis], shrunk_count, *shape[axis + 1 :])


def _check_region(region: Region, attrs: Attributes) -> None:
    from scopefuse_nn.linear_attention.convolution_matching import check_region

    check_region(region, attrs)


def _shrink(
    inputs: Sequence[Port | None], attrs: Attributes, create: InputFactory
) -> tuple[list[Port | None], Attributes]:
    channel_count = next(filter(None, inputs)).shape[1]
    ports: list[Port | None] = []
    for index, port in enumerate(inputs):
        shape = shrink_shape(index, port.shape, channel_count, SHRUNK_CHANNEL_COUNT) if port else ()
        # An empty sequence would test nothing.
        ports.append(port and create(port, (*shape[:2], 1) if index == X and shape[2] == 0 else shape))
    return ports, attrs


CAUSAL_CONV = Op("CausalConvWithState", causal_conv_with_state, check=_check_region, shrink=_shrink)
