"""The canonical Attention op."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, TypedDict, Unpack

import numpy as np

from scopefuse import (
    Array,
    Attributes,
    InputMutator,
    Node,
    Op,
    Refusal,
    Region,
    divide_sizes,
    ops,
    require,
    resolve_dim,
)
from scopefuse_nn.attention.layouts import Sizes, filter_letters, pack_layout, split_axes, unpack_layout

# The letters of the layouts. A role has several, since reshapes may split its axis further.
BATCH = "bacl"
HEADS = "h"  # of keys and values
GROUP = "gf"  # the query heads that share one key head
QUERIES = "tuv"
KEYS = "srq"
DEPTH = "dxy"  # of queries and keys
WIDTH = "ezw"  # of values

# The layouts of queries, keys, values and the output that the kernels accept.
SPLIT_LAYOUTS = ("b hg t d", "b h s d", "b h s e", "b hg t e")
MERGED_LAYOUTS = ("b t hgd", "b s hd", "b s he", "b t hge")

LOWEST = float(np.finfo(np.float32).min)

type StepName = Literal["add", "mul", "div", "keep", "drop", "floor", "sink", "softmax", "naive_softmax", "zero_nan"]
MASKED_STEPS = ("add", "mul", "div", "keep", "drop", "sink")


class AttentionAttributes(TypedDict):
    layouts: Sequence[str]
    """Of the queries, the keys, the values and each mask."""
    output_layouts: Sequence[str]
    sizes: Sizes
    scale: float
    softcap: float
    """0 means no soft cap."""
    steps: Sequence[StepName]
    """Applied to the scores in order. Each of MASKED_STEPS consumes the next mask."""
    values: Sequence[float]
    """The constant operand of each step."""


def attention(*inputs: Array, **attrs: Unpack[AttentionAttributes]) -> list[Array]:
    """Scaled dot-product attention of q, k, v and masks, with the probabilities as an optional second output."""
    layouts, output_layouts, softcap = attrs["layouts"], attrs["output_layouts"], attrs["softcap"]
    order = filter_letters(BATCH + HEADS + GROUP + QUERIES + KEYS + DEPTH + WIDTH, "".join([*layouts, *output_layouts]))
    q, k, v, *masks = (
        unpack_layout(x, layout, order, attrs["sizes"]) for x, layout in zip(inputs, layouts, strict=True)
    )
    key_axes = [order.index(letter) for letter in filter_letters(KEYS, order)]
    scores = _contract(q, k, order, DEPTH) * attrs["scale"]
    sink = None
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    for step, value in zip(attrs["steps"], attrs["values"], strict=True):
        match step:
            case "add":
                scores = scores + value * masks.pop(0)
            case "mul":
                scores = scores * masks.pop(0)
            case "div":
                scores = scores / masks.pop(0)
            case "keep":
                scores = np.where(masks.pop(0), scores, value)
            case "drop":
                scores = np.where(masks.pop(0), value, scores)
            case "floor":
                scores = np.maximum(scores, value)
            case "sink":
                sink = masks.pop(0)
            case "softmax":
                scores = ops.softmax(scores, key_axes) if sink is None else softmax_with_sink(scores, sink, key_axes)
            case "naive_softmax":
                scores = np.exp(scores) / np.exp(scores).sum(tuple(key_axes), keepdims=True)
            case "zero_nan":
                scores = np.where(np.isnan(scores), 0, scores)
            case _:
                raise ValueError(f"unknown attention step {step!r}")
    results = _contract(scores, v, order, KEYS), scores
    return [pack_layout(x, order, layout) for x, layout in zip(results, output_layouts, strict=False)]


def softmax_with_sink(scores: Array, sink: Array, axes: Sequence[int]) -> Array:
    """The softmax over `scores` and one further logit per row, without that logit's probability."""
    maximum = np.maximum(scores.max(tuple(axes), keepdims=True, initial=-np.inf), sink)
    weights = np.exp(scores - maximum)
    return np.asarray(weights / (weights.sum(tuple(axes), keepdims=True) + np.exp(sink - maximum)))


def _contract(lhs: Array, rhs: Array, order: str, role: str) -> Array:
    """Sum lhs * rhs over the axes of `role`, which stay with size 1, without materializing the product."""
    kept = "".join(letter for letter in order if letter not in role)
    total = np.einsum(f"{order},{order}->{kept}", lhs, rhs)
    return np.expand_dims(total, tuple(order.index(letter) for letter in filter_letters(role, order)))


def _generate_edge_cases(attrs: Attributes) -> Iterator[InputMutator]:
    """Fully and partly masked rows, with each fill value that exporters use."""
    steps = attrs.get("steps", ())

    def create_mutator(fill: float, stride: int) -> InputMutator:
        def mutate_inputs(inputs: list[Array]) -> None:
            for step, mask in zip((step for step in steps if step in MASKED_STEPS), inputs[3:], strict=False):
                # In a lowering, a mask can be computed from another input or from a boolean tensor.
                if mask is not None:
                    mask.flat[::stride] = fill if step == "add" and mask.dtype.kind == "f" else step == "drop"

        return mutate_inputs

    if any(step in MASKED_STEPS for step in steps):
        yield from (create_mutator(-np.inf, 1), create_mutator(-np.inf, 2), create_mutator(LOWEST, 1))
    if "zero_nan" in steps or "floor" in steps:
        yield lambda inputs: inputs[0].fill(np.nan)


def _scale_attributes(attrs: Attributes, scale: Callable[[int], int]) -> Attributes:
    return {**attrs, "sizes": {letter: scale(size) for letter, size in attrs["sizes"].items()}}


def _label_axes(node: Node) -> list[str]:
    """A letter that shares an axis with another keeps its size, which `sizes` states."""
    attrs = node.arguments
    require("layouts" in attrs, f"the layouts of {node.name} are unknown", at=node)
    tensors = [split_axes(layout) for layout in (*attrs["layouts"], *attrs["output_layouts"])]
    merged = {letter for axes in tensors for word in axes if len(word) > 1 for letter in word}
    return ["".join(word if word and merged.isdisjoint(word) else "_" for word in axes) for axes in tensors]


def _check_sizes(region: Region, attrs: Attributes) -> None:
    """The reference takes a size from the tensors where it can, but lowerings and back ends rely on `sizes`."""
    sizes, layouts = attrs["sizes"], [*attrs["layouts"], *attrs["output_layouts"]]
    unconfirmed = set(sizes)
    for port, layout in zip([*region.inputs, *region.outputs], layouts, strict=False):
        for word, size in zip(split_axes(layout), port.shape if port else (), strict=False):
            stated = math.prod(sizes.get(letter, 1) for letter in word)
            quotient = divide_sizes(resolve_dim(size), stated)
            if quotient == 1 or (quotient is not None and not sizes.keys() >= set(word)):
                unconfirmed -= set(word)
            # A dynamic axis may be broadcast against a static one.
            elif isinstance(size, int) and size != 1:
                raise Refusal(f"`sizes` gives {stated} for the axis {word or 1} of {port}, whose size is {size}")
    for letter in sorted(unconfirmed):
        raise Refusal(f"`sizes` gives {sizes[letter]} for {letter}, which is no static size of an input or output")


ATTENTION = Op(
    "Attention",
    attention,
    edge_cases=_generate_edge_cases,
    scale_attributes=_scale_attributes,
    axis_labels=_label_axes,
    allows_recomputation=False,
    check_attributes=_check_sizes,
)
