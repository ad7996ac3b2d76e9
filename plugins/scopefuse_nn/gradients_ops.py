"""The ops that TensorFlow's automatic differentiation writes around a norm."""

from collections.abc import Callable

import numpy as np

from scopefuse import Array, Op, OpCategory, OpMapping


def _find_broadcast_axes(a: Array, b: Array) -> list[Array]:
    """Return, for each of two shapes, the axes along which it is broadcast against the other."""
    rank = max(len(a), len(b))
    if np.array_equal(a, b):
        return [a[:0], b[:0]]
    return [np.flatnonzero(np.pad(shape, (rank - len(shape), 0), constant_values=1) == 1) for shape in (a, b)]


def _stitch(*arrays: Array) -> Array:
    indices, parts = arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :]
    rows = {
        int(index[element]): part[element]
        for index, part in zip(indices, parts, strict=True)
        for element in np.ndindex(index.shape)
    }
    return np.array([rows[index] for index in range(len(rows))])


def _define_gradient_op(name: str, evaluate: Callable[[Array, Array], Array]) -> Op:
    """Define an op from a function's result and that result's gradient to the gradient of its argument."""
    return Op(name, evaluate, lambda y, dy: y, OpCategory.OTHER)


RSQRT_GRAD = _define_gradient_op("rsqrt_grad", lambda y, dy: -0.5 * y**3 * dy)
SQRT_GRAD = _define_gradient_op("sqrt_grad", lambda y, dy: 0.5 * dy / y)
BROADCAST_GRADIENT_AXES = Op("broadcast_gradient_axes", _find_broadcast_axes, lambda a, b: [(None,), (None,)])
STITCH = Op("stitch", _stitch, dtype=lambda *dtypes: dtypes[-1])

GRADIENT_OPS: dict[str, OpMapping] = {
    "BroadcastGradientArgs": BROADCAST_GRADIENT_AXES(),
    "DynamicStitch": STITCH(),
    "RsqrtGrad": RSQRT_GRAD(),
    "SqrtGrad": SQRT_GRAD(),
}
