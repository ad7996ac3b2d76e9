"""A convolution with the batch norm and the activation that follow it."""

from collections.abc import Container, Sequence
from itertools import repeat
from typing import Any, cast

from scopefuse import (
    Array,
    Attributes,
    BlockPass,
    FusionScopesResult,
    Node,
    Port,
    Refusal,
    Region,
    ScopeGraph,
    ScopePattern,
    ops,
    require,
    trace_consumers,
    trace_producers,
)
from scopefuse_blocks.activations import ACTIVATIONS, get_activation
from scopefuse_blocks.shrinking import Inputs, Shapes, create_shrinking_op
from scopefuse_nn.norms import batch_norm


def conv_batch_norm(
    x: Array,
    kernel: Array,
    bias: Array | None,
    *statistics: Array | None,
    epsilon: float,
    activation: str,
    **window: Any,
) -> Array:
    """The inputs after the convolution's are the mean, the variance, the scale and the bias of the norm."""
    convolve = ops.NEUTRAL_OPS["conv"].evaluate
    assert convolve
    axis = -1 if window.get("channels_last") else 1 - x.ndim
    y: Array = batch_norm(convolve(x, kernel, bias, **window), *statistics, axis=axis, epsilon=epsilon)
    return ACTIVATIONS[activation](y) if activation else y


def _list_shrunk_shapes(inputs: Sequence[Port | None], attrs: Attributes) -> Shapes:
    """A few groups of a few channels, in an image a little larger than the window."""
    x, kernel, *vectors = (port.shape if port else None for port in inputs)
    if not (x and kernel and all(isinstance(size, int) for size in kernel)):
        raise Refusal("the shape of the kernel is dynamic")
    sizes, layout, is_channels_last = cast("tuple[int, ...]", kernel), attrs["layout"], attrs.get("channels_last")
    window, input_count = (sizes[2:], sizes[1]) if layout == "out_first" else (sizes[:-2], sizes[-2])
    is_dense = layout != "depthwise" and x[-1 if is_channels_last else 1] == input_count
    group_count, group_width = (1, 3) if is_dense else (3, 1 if layout == "depthwise" else min(input_count, 2))
    channels = group_count * group_width
    kernels = {
        "out_first": (6, group_width, *window),
        "out_last": (*window, group_width, 6),
        "depthwise": (*window, 3, 2),
    }
    steps = zip(window, attrs.get("dilations") or repeat(1), attrs.get("strides") or repeat(1), strict=False)
    image = [size * dilation + stride + axis for axis, (size, dilation, stride) in enumerate(steps)]
    x_shape = (2, *image, channels) if is_channels_last else (2, channels, *image)
    return [x_shape, kernels[layout], *(None if shape is None else (6,) for shape in vectors)]


def _constrain_variance(inputs: Inputs) -> None:
    inputs[4] = None if inputs[4] is None else abs(inputs[4])


CONV_BATCH_NORM = create_shrinking_op("ConvBatchNorm", conv_batch_norm, _list_shrunk_shapes, _constrain_variance)


class ConvBatchNorm(BlockPass):
    """A convolution, its batch norm and its activation."""

    enabled, overridable = False, True
    ops = (CONV_BATCH_NORM,)
    around = ("BatchNorm",)
    pattern = ScopePattern(ops={"conv": 1, "BatchNorm": 1})

    def match(self, anchor: Node, nodes: Container[Node], graph: ScopeGraph) -> FusionScopesResult:
        chain = trace_producers(anchor.operands[0], _is_bias)[::-1]
        conv = chain[0].node
        require(conv in nodes and conv.op == "conv", "it does not follow a convolution", at=anchor, near=False)
        require(all(len(port.uses) == 1 for port in chain), "the convolution has other consumers", at=conv)
        x, kernel, *biases = *conv.operands, *(port.node.operands[1] for port in chain if _is_bias(port.node))
        require(len(biases) < 2, "the convolution has two biases", at=conv)
        tail = trace_consumers(anchor.output, lambda node: node in nodes and get_activation(node), 1)
        assert anchor.semantics
        statistics: list[Port | None] = list(anchor.semantics.operands(anchor.inputs)[1:])
        inputs = [x, kernel, next(iter(biases), None), *statistics]
        attrs = {"epsilon": anchor.arguments["epsilon"], "activation": get_activation(tail[-1].node), **conv.arguments}
        region = Region([port.node for port in (*chain, *tail)], inputs, tail[-1:])
        return FusionScopesResult.of(region, CONV_BATCH_NORM.name, attrs)


def _is_bias(node: Node) -> bool:
    return node.op in ("add", "add_channels") and node.operands[1].facts.weight and node.operands[1].rank == 1
