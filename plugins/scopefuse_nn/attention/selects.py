"""Selects that are written as arithmetic: `scores * keep + fill * (1 - keep)`, as GPT and tf2onnx do."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from scopefuse import Array, OnnxBuilder, OpCategory, Port, Shape, resolve_dim
from scopefuse_nn.attention.masking import ABSORBING_FILL, Step, infer_bias_interval
from scopefuse_nn.size_analysis import read_small_constant

_MAX_DEPTH = 12
_VALUE_PRESERVING_OPS = ("cast", "identity", "slice", "window", "strided_slice", "gather")
_VALUE_PRESERVING_CATEGORIES = (OpCategory.RESHAPE, OpCategory.TRANSPOSE, OpCategory.REPEAT)


class AffineMask(NamedTuple):
    """A tensor that is `off` where `flag` is zero and `on` where it is one."""

    flag: Port
    off: float
    on: float


def convert_to_selects(b: OnnxBuilder, steps: Sequence[Step]) -> list[Step]:
    """Turn each product with zeros and ones, and the fill that is then added at the zeros, into one select."""
    converted: list[Step] = []
    worklist = list(steps)
    while worklist:
        step = worklist.pop(0)
        factor = _match_affine_mask(b, step.mask) if step.name == "mul" and step.mask else None
        if factor and {factor.off, factor.on} == {0, 1} and _are_scores_finite(b, converted):
            fill = _match_fill(b, factor, step.layout, worklist[0]) if worklist else None
            del worklist[: fill is not None]
            _constrain_mask(b, factor.flag, AffineMask(factor.flag, 0, 1))
            _constrain_mask(b, step.mask, factor)
            step = Step("keep" if factor.on else "drop", fill or 0.0, b.cast(factor.flag, "bool"), step.layout)
        converted.append(step)
    return converted


def _constrain_mask(b: OnnxBuilder, port: Port | None, mask: AffineMask) -> None:
    """Give the test inputs that depend on one flag the same pattern, which has a row of zeros."""

    def create_pattern(array: Array) -> Array:
        indices = np.arange(array.size).reshape(array.shape)
        is_on = (indices % 3 > 0) & (indices >= math.prod(array.shape[-1:]) % max(array.size, 1))
        return np.where(is_on, mask.on, mask.off).astype(array.dtype)

    if port:
        b.constrain_input(port, create_pattern)


def _are_scores_finite(b: OnnxBuilder, steps: Sequence[Step]) -> bool:
    """Zero times a score of -inf is NaN, which a select would hide."""
    biases = [step for step in steps if step.name == "add"]
    return all(step.value > -math.inf for step in steps) and infer_bias_interval(b, biases).magnitude <= -ABSORBING_FILL


def _match_fill(b: OnnxBuilder, factor: AffineMask, layout: str, step: Step) -> float | None:
    """Return what `step` adds where `factor` is zero, if it adds nothing elsewhere."""
    term = _match_affine_mask(b, step.mask) if step.name == "add" and step.mask and step.layout == layout else None
    if term is None or term.flag is not factor.flag:
        return None
    _constrain_mask(b, step.mask, term)
    kept, dropped = (term.on, term.off) if factor.on else (term.off, term.on)
    return step.value * dropped if kept == 0 and np.isfinite(dropped) else None


def _match_affine_mask(b: OnnxBuilder, port: Port, max_depth: int = _MAX_DEPTH) -> AffineMask | None:
    node = port.node
    varying = {operand for operand in node.operands if operand.facts.number is None}
    evaluate = node.semantics.op.evaluate if node.semantics and node.kind is OpCategory.ELEMENTWISE else None
    if max_depth and evaluate and len(varying) == 1:
        (source,) = varying
        has_same_shape = _resolve_shape(source) is not None and _resolve_shape(source) == _resolve_shape(port)
        if has_same_shape and all(node.inputs) and (mask := _match_affine_mask(b, source, max_depth - 1)):
            values = np.array([mask.off, mask.on], _get_numpy_dtype(source))
            with np.errstate(all="ignore"):
                results = evaluate(*(values if p is source else p.facts.fill for p in node.operands), **node.arguments)
                return AffineMask(mask.flag, *map(float, np.asarray(results, _get_numpy_dtype(port))))
    return AffineMask(port, 0.0, 1.0) if _is_binary(b, port) else None


def _resolve_shape(port: Port) -> Shape | None:
    return port.facts.shape and tuple(map(resolve_dim, port.facts.shape))


def _get_numpy_dtype(port: Port) -> str | None:
    return "float32" if port.dtype == "bfloat16" else port.dtype


def _is_binary(b: OnnxBuilder, port: Port) -> bool:
    for _ in range(_MAX_DEPTH):
        node = port.node
        if port.dtype == "bool":
            return True
        if (array := read_small_constant(b, port)) is not None:
            return bool(np.isin(array, (0, 1)).all())
        if node.op not in _VALUE_PRESERVING_OPS and node.kind not in _VALUE_PRESERVING_CATEGORIES:
            return False
        port = node.operands[0]
    return False
