"""Integer arithmetic that onnxruntime's kernels would round to float64 or saturate. TensorFlow's wraps around."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
from onnx import TensorProto

from scopefuse.converters.handlers.emitter import Emitter, Handler, Tensor

_DIGIT_BASE = 1 << 22
"""An int64 has three such digits, and float64 sums 2^31 of them exactly."""
_MAX_FACTOR_COUNT = 64


def emit_integer_reduction(b: Emitter, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Sum, Mean or Prod along `axes`, which stay with size 1."""
    if b.op == "Prod":
        return reduce(lambda x, axis: _emit_product(b, x, axis), axes, x)
    middle = x / _DIGIT_BASE
    high = middle / _DIGIT_BASE
    digits = high, middle - high * _DIGIT_BASE, x - middle * _DIGIT_BASE
    total = reduce(lambda total, low: total * _DIGIT_BASE + low, (b.ReduceSum(digit, axes=axes) for digit in digits))
    if b.op == "Sum":
        return total
    count = b.ReduceProd(b.Gather(b.Shape(x), axes))
    return total / (count + (count < 1).cast("int64"))


def _emit_product(b: Emitter, x: Tensor, axis: int) -> Tensor:
    count = x.get_dim(axis)
    if isinstance(count, int) and 0 < count <= _MAX_FACTOR_COUNT:
        return reduce(b.Mul, (b.Gather(x, [index], axis=axis) for index in range(count)))
    # A row of ones keeps the scan from being empty.
    order = [axis, *(other for other in range(x.rank) if other != axis)]
    ones = b.Expand(np.int64(1), b.make_vector(1, *map(x.get_dim, order[1:])))
    rows = b.Concat(ones, b.Transpose(x, perm=order), axis=0)
    body = b.graph.create_new_graph_with_same_config()
    body.parent_graph = b.graph
    names = [f"{rows.name}/{role}" for role in ("product", "row")]
    for name in names:
        body.add_graph_input(name, TensorProto.INT64, [-1] * (x.rank - 1))
    body.add_graph_output(body.make_node("Mul", names).output[0], TensorProto.INT64, [-1] * (x.rank - 1))
    scan = b.graph.make_node(
        "Scan",
        [ones.squeeze(0).name, rows.name],
        {"num_scan_inputs": 1},
        shapes=[[-1] * (x.rank - 1)],
        dtypes=[TensorProto.INT64],
        branches={"body": body},
    )
    return Tensor(b, scan.output[0]).unsqueeze(axis)


def emit_power(b: Emitter, base: Tensor, exponent: Tensor) -> Tensor | None:
    """Square and multiply, for each bit that `exponent` can have."""
    if base.dtype.kind != "i":
        return None
    largest = exponent.value.max(initial=1) if exponent.is_constant else np.iinfo(exponent.dtype).max
    factors = []
    for _ in range(int(largest).bit_length()):
        half = exponent / 2
        factors.append((base - 1) * (exponent - half * 2) + 1)
        base, exponent = base * base, half
    return reduce(b.Mul, factors)


HANDLERS: dict[str, Handler] = {"Pow": emit_power}
