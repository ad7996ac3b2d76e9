"""Ops that combine elements along axes: reductions and contractions."""

import math
import string
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypedDict, Unpack, cast

import numpy as np

from scopefuse.graph.core import Node
from scopefuse.graph.op_schema import Op, OpCategory
from scopefuse.graph.symbolic_dims import Shape, Size, broadcast_size
from scopefuse.graph.tensor_info import Array
from scopefuse.limits import MAX_CONTRACTION_STEPS
from scopefuse.semantics.ops.layout import PartialShape, as_axes, assume_rank


class _AxisArguments(TypedDict, total=False):
    axes: int | list[int] | None
    empty_means_all: bool
    first: int
    """In place of `axes`: this axis and all later ones."""


def _resolve_axes(rank: int, arguments: _AxisArguments) -> tuple[int, ...]:
    if "first" in arguments:
        return tuple(range(rank)[arguments["first"] :])
    axes = arguments.get("axes")
    if axes is None or axes == []:
        return tuple(range(rank)) if arguments.get("empty_means_all") else ()
    return tuple(sorted(set(as_axes(axes, rank))))


def reduced_axes(node: Node) -> tuple[int, ...]:
    """Return the non-negative axes of a reduction or a softmax."""
    return _resolve_axes(node.operands[0].rank, cast(_AxisArguments, node.arguments))


def _infer_reduced_shape(x: Shape, *, keepdims: bool, **arguments: Unpack[_AxisArguments]) -> Shape:
    axes = _resolve_axes(len(x), arguments)
    return tuple(1 if axis in axes else size for axis, size in enumerate(x) if keepdims or axis not in axes)


def _define_reduction(name: str, function: Callable[..., object], *, is_symbolic: bool = False) -> Op:
    def evaluate(x: Array, *, keepdims: bool, **arguments: Unpack[_AxisArguments]) -> Array:
        return np.asarray(function(x, axis=_resolve_axes(x.ndim, arguments), keepdims=bool(keepdims)), x.dtype)

    return Op(name, evaluate, _infer_reduced_shape, OpCategory.REDUCE, symbolic=evaluate if is_symbolic else None)


def _compute_mean(x: Array, *, axis: tuple[int, ...], keepdims: bool) -> Array:
    if not (count := math.prod(x.shape[index] for index in axis)):
        raise ValueError("runtimes differ on the mean of an empty axis")
    total = x.sum(axis, np.float64, keepdims=True) / count
    return np.asarray(total if keepdims else total.squeeze(axis))


def softmax(x: Array, axes: int | Sequence[int]) -> Array:
    axis = as_axes(axes, x.ndim)
    powers = np.exp(x - x.max(axis, keepdims=True))
    return np.asarray(powers / powers.sum(axis, keepdims=True))


def _evaluate_softmax(x: Array, **arguments: Unpack[_AxisArguments]) -> Array:
    return softmax(x, _resolve_axes(x.ndim, arguments))


def _evaluate_log_softmax(x: Array, **arguments: Unpack[_AxisArguments]) -> Array:
    axes = _resolve_axes(x.ndim, arguments)
    shifted = x - x.max(axes, keepdims=True)
    # The largest term is left out of the sum, so that log1p keeps the digits of a result near zero.
    others = np.where(shifted == 0, 0, np.exp(shifted)).sum(axes, keepdims=True)
    return np.asarray(shifted - np.log1p(others + ((shifted == 0).sum(axes, keepdims=True) - 1)))


def _evaluate_cumsum(x: Array, *, axis: int | list[int], exclusive: bool, reverse: bool) -> Array:
    (axis,), step = as_axes(axis, x.ndim), -1 if reverse else 1
    sums = np.cumulative_sum(np.moveaxis(x, axis, 0)[::step], axis=0, dtype=x.dtype, include_initial=True)
    return np.moveaxis((sums[:-1] if exclusive else sums[1:])[::step], 0, axis)


def _parse_einsum(*ranks: int, equation: str) -> tuple[list[str], str]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    unused_letters = "".join(letter for letter in string.ascii_letters if letter not in equation)
    widths = [rank - len(term) + 3 if "..." in term else 0 for rank, term in zip(ranks, terms, strict=True)]
    batch = unused_letters[: max(widths)]
    if not arrow:
        counts = Counter(filter(str.isalpha, left))
        right = "..." + "".join(sorted(letter for letter in counts if counts[letter] == 1))
    inputs = [term.replace("...", batch[len(batch) - width :]) for term, width in zip(terms, widths, strict=True)]
    return inputs, right.replace("...", batch)


def _get_matmul_subscripts(
    a: int, b: int, transpose_a: bool = False, transpose_b: bool = False
) -> tuple[list[str], str]:
    left = "k" if a == 1 else "...ki" if transpose_a else "...ik"
    right = "k" if b == 1 else "...jk" if transpose_b else "...kj"
    return _parse_einsum(a, b, equation=f"{left},{right}->...{'i' * (a > 1)}{'j' * (b > 1)}")


_SUBSCRIPTS: dict[str, Callable[..., tuple[list[str], str]]] = {
    "einsum": _parse_einsum,
    "matmul": _get_matmul_subscripts,
    "scaled_matmul": lambda *ranks, alpha, **transposes: _get_matmul_subscripts(*ranks, **transposes),
}


def subscripts(node: Node) -> tuple[list[str], str]:
    """Return a contraction's einsum subscripts: a letter per axis of each operand, and of the result."""
    return _SUBSCRIPTS[node.op](*(port.rank for port in node.operands), **node.arguments)


def _define_contraction(name: str, evaluate: Callable[..., Array]) -> Op:
    def shape(*shapes: Shape, **arguments: object) -> PartialShape:
        if None in shapes and "..." not in (equation := str(arguments.get("equation", "..."))):
            return (None,) * len(_parse_einsum(*[0] * len(shapes), equation=equation)[1])
        inputs, output = _SUBSCRIPTS[name](*map(len, shapes), **arguments)
        sizes: dict[str, Size] = {}
        for letters, operand in zip(inputs, shapes, strict=True):
            for letter, size in zip(letters, operand, strict=True):
                sizes[letter] = broadcast_size(sizes.get(letter, 1), size)
        return tuple(sizes[letter] for letter in output)

    return Op(name, evaluate, shape, OpCategory.CONTRACT)


def _evaluate_einsum(*arrays: Array, equation: str) -> Array:
    """The step count is exponential in the number of operands, however short they are."""
    terms, _ = _parse_einsum(*map(np.ndim, arrays), equation=equation)
    axes = {pair for term, array in zip(terms, arrays, strict=True) for pair in zip(term, array.shape, strict=True)}
    if math.prod(size for _, size in axes) > MAX_CONTRACTION_STEPS:
        raise ValueError(f"the contraction is too large: the limit is {MAX_CONTRACTION_STEPS} products")
    return np.asarray(np.einsum(equation, *arrays))


def _evaluate_matmul(a: Array, b: Array, *, transpose_a: bool = False, transpose_b: bool = False) -> Array:
    return np.asarray((a.mT if transpose_a else a) @ (b.mT if transpose_b else b))


def _evaluate_gemm(
    a: Array, b: Array, c: Array | None = None, *, alpha: float, beta: float, **transposes: bool
) -> Array:
    return np.asarray(alpha * _evaluate_matmul(a, b, **transposes) + (0 if c is None else beta * c))


def _infer_gemm_shape(
    a: Shape, b: Shape, *_: Shape | None, transpose_a: bool, transpose_b: bool, **__: object
) -> Shape:
    return assume_rank(a, 2)[bool(transpose_a)], assume_rank(b, 2)[not transpose_b]


def _label_gemm_axes(node: Node) -> list[str]:
    a, b = "ki" if node.arguments["transpose_a"] else "ik", "jk" if node.arguments["transpose_b"] else "kj"
    return [a, b, *("ij"[2 - bias.rank :] for bias in node.operands[2:]), "ij"]


SUM = _define_reduction("sum", np.add.reduce, is_symbolic=True)
MEAN = _define_reduction("mean", _compute_mean)
PROD = _define_reduction("prod", np.multiply.reduce, is_symbolic=True)
MAX = _define_reduction("max", np.maximum.reduce)
MIN = _define_reduction("min", np.minimum.reduce)
ALL = _define_reduction("all", np.all)
ANY = _define_reduction("any", np.any)
SUM_SQUARE = _define_reduction("sum_square", lambda x, **along: np.sum(x * x, **along))
NORM = _define_reduction("norm", lambda x, **along: np.sqrt(np.sum(x * x, **along)))
OPAQUE_REDUCTION = Op("opaque_reduction", shape=_infer_reduced_shape, kind=OpCategory.REDUCE)
ARG_REDUCTION = Op("arg_reduction", shape=_infer_reduced_shape, kind=OpCategory.REDUCE, dtype=lambda _, to, **__: to)

# Before opset 13, ONNX passes `first` in place of `axes`: the softmax runs over that axis and all later ones.
SOFTMAX = Op("softmax", _evaluate_softmax, lambda x, **_: x, OpCategory.ALONG_AXIS)
LOG_SOFTMAX = Op("log_softmax", _evaluate_log_softmax, lambda x, **_: x)
CUMSUM = Op("cumsum", _evaluate_cumsum, lambda x, **_: x)

MATMUL = _define_contraction("matmul", _evaluate_matmul)
SCALED_MATMUL = _define_contraction(
    "scaled_matmul", lambda a, b, alpha, **transposes: alpha * _evaluate_matmul(a, b, **transposes)
)
EINSUM = _define_contraction("einsum", _evaluate_einsum)
GEMM = Op("gemm", _evaluate_gemm, _infer_gemm_shape, axis_labels=_label_gemm_axes)
