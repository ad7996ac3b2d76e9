"""Elementwise ops."""

from functools import reduce

import numpy as np

from scopefuse.converters.handlers.emitter import Emitter, Handler, Operand, Tensor
from scopefuse.errors import require

# erfc(x) = t * exp(P(t) - x^2) with t = 2 / (2 + x), to a relative error of 1.2e-7 for x >= 0. Highest power first.
_ERFC_COEFFICIENTS = (
    0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807,
    -0.18628806, 0.09678418, 0.37409196, 1.00002368, -1.26551223,
)  # fmt: skip


def emit_where(b: Emitter, condition: Tensor, x: Operand, y: Tensor) -> Tensor:
    """onnxruntime's Where has no kernel for bool and the narrow integers."""
    x = b.to_tensor(x, y.dtype)
    if y.dtype == bool:
        return (condition & x) | (~condition & y)
    dtype = "int32" if y.dtype.kind in "iu" and y.dtype.itemsize < 4 else y.dtype
    return b.Where(condition, x.cast(dtype), y.cast(dtype)).cast(y.dtype)


def emit_select(b: Emitter, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """A vector `condition` of Select, unlike that of SelectV2, indexes the first axis."""
    shape = x.shape if y.shape is None else y.shape
    if condition.shape is None or (condition.rank == 1 and shape is None):
        missing_rank = b.Shape(b.Shape(x)) - b.Shape(condition_shape := b.Shape(condition))
        condition = b.reshape(condition, b.Concat(condition_shape, b.Expand([1], missing_rank), axis=0))
    elif condition.rank == 1 and shape:
        condition = condition.unsqueeze(*range(1, len(shape)))
    return emit_where(b, condition, x, y)


def emit_equal(b: Emitter, x: Tensor, y: Operand) -> Tensor:
    require(x.dtype != object, "ONNX compares strings only from opset 19, which tf2onnx does not write")
    y = b.to_tensor(y, x.dtype)
    if b.opset >= 11 or x.dtype in ("bool", "int32"):
        return b.Equal(x, y)
    if x.is_float:
        return ~((x < y) | (x > y) | b.IsNaN(x) | b.IsNaN(y))
    return b.Equal(x.cast("int64"), y.cast("int64"))


def emit_less(b: Emitter, x: Tensor, y: Tensor) -> Tensor:
    """In the condition of a While, tf2onnx later changes the counter and its limit from int32 to int64."""
    if b.graph._is_subgraph and x.dtype == "int32" and not x.shape:
        x, y = x.cast("int64"), y.cast("int64")
    return x < y


def emit_less_equal(b: Emitter, x: Tensor, y: Tensor) -> Tensor:
    if b.opset >= 12:
        return b.LessOrEqual(x, y)
    return ~((x > y) | b.IsNaN(x) | b.IsNaN(y)) if x.is_float else ~(x > y)


def emit_maximum(b: Emitter, x: Tensor, y: Operand) -> Tensor:
    return b.Max(x, y) if b.opset >= 12 or x.is_float else emit_where(b, x < y, y, x)


def emit_minimum(b: Emitter, x: Tensor, y: Operand) -> Tensor:
    return b.Min(x, y) if b.opset >= 12 or x.is_float else emit_where(b, x > y, y, x)


def _differs_in_sign(remainder: Tensor, divisor: Tensor) -> Tensor:
    if divisor.is_constant and (divisor.value > 0).all():
        return remainder < 0
    return ((remainder < 0) & (divisor > 0)) | ((remainder > 0) & (divisor < 0))


def emit_floor_div(b: Emitter, x: Tensor, y: Tensor) -> Tensor:
    quotient = x / y
    return b.Floor(quotient) if x.is_float else quotient - _differs_in_sign(x - quotient * y, y).cast(x.dtype)


def emit_floor_mod(b: Emitter, x: Tensor, y: Tensor) -> Tensor:
    if not x.is_float:
        return b.Mod(x, y) if b.opset >= 10 else x - emit_floor_div(b, x, y) * y
    remainder = b.Mod(x, y, fmod=1)
    return b.Where(_differs_in_sign(remainder, y), remainder + y, remainder)


def emit_truncate_div(b: Emitter, x: Tensor, y: Tensor) -> Tensor:
    quotient = x / y
    return b.Sign(quotient) * b.Floor(b.Abs(quotient)) if x.is_float else quotient


def emit_shift(b: Emitter, x: Tensor, count: Tensor) -> Tensor:
    """TensorFlow clamps `count` to the bit width. ONNX shifts only unsigned integers."""
    count = emit_minimum(b, emit_maximum(b, count.cast("int64"), 0), 8 * x.dtype.itemsize - 1).cast("uint64")
    if b.op == "LeftShift" or x.dtype.kind == "u":
        return b.BitShift(x.cast("uint64"), count, direction=b.op.removesuffix("Shift").upper()).cast(x.dtype)
    # An arithmetic shift of a negative x is the complement of the shift of its complement, -1 - x.
    shifted = b.BitShift(emit_maximum(b, x, -1 - x).cast("uint64"), count, direction="RIGHT").cast(x.dtype)
    return emit_where(b, x < 0, -1 - shifted, shifted)


def emit_atan2(b: Emitter, y: Tensor, x: Tensor) -> Tensor:
    # The reciprocal has the sign of a zero.
    y_sign, x_sign = (b.Sign(value + 1 / value) for value in (y, x))
    is_diagonal = emit_equal(b, b.Abs(x), b.Abs(y))  # 0 / 0 and inf / inf are NaN
    angle = b.Atan(b.Where(is_diagonal, b.Sign(y) * x_sign, y / x))
    return b.Where(x_sign < 0, angle + y_sign * np.pi, angle)


def emit_erfc(b: Emitter, x: Tensor) -> Tensor:
    """1 - erf(x) is 0 from x = 4. It is much faster, and serves where a later sum absorbs the difference."""
    require(x.dtype != "float64", "float64 is not supported")
    if not b.needs_guard:
        return 1 - b.Erf(x)
    z = x.cast("float32")
    t = 2 / (b.Abs(z) + 2)
    polynomial = t * _ERFC_COEFFICIENTS[0]
    for coefficient in _ERFC_COEFFICIENTS[1:-1]:
        polynomial = (polynomial + coefficient) * t
    tail = b.Exp(polynomial + _ERFC_COEFFICIENTS[-1] - z * z) * t
    # 2 - tail for a negative z, and cheaper than Where.
    return b.Abs(tail - (z < 0).cast("float32") * 2).cast(x.dtype)


def emit_sigmoid(b: Emitter, x: Tensor) -> Tensor | None:
    """onnxruntime's kernel has an absolute error of 1e-7, so log(sigmoid(-20)) would be -inf."""
    if b.needs_guard and x.dtype in ("float32", "float64"):
        return 1 / (b.Exp(b.Neg(x)) + 1)
    return None


def clamp_to_initial_extremum(b: Emitter, x: Tensor, *, is_maximum: bool = True) -> Tensor:
    """TensorFlow starts a maximum from the lowest float and takes only greater elements, so never NaN or -inf."""
    limits = np.finfo(x.dtype)
    return b.Where(x > limits.min, x, limits.min) if is_maximum else b.Where(x < limits.max, x, limits.max)


def emit_bias_add(b: Emitter, x: Tensor, bias: Tensor) -> Tensor:
    return x + (bias.unsqueeze(*range(1, x.rank - 1)) if b.get_attr("data_format") == b"NCHW" else bias)


def emit_fake_quant(b: Emitter, x: Tensor, *limits: Tensor) -> Tensor:
    """QuantizeLinear rounds ties to even, and TensorFlow rounds them up. The arithmetic is that of its kernels."""
    low, high = [limit.value for limit in limits] or np.array([b.get_attr("min"), b.get_attr("max")], "f4")
    require(low < high, f"the range [{low}, {high}] is empty")
    first, last = np.array([b.get_attr("narrow_range"), 2 ** b.get_attr("num_bits") - 1], "f4")
    scale, inverse_scale = (high - low) / (last - first), (last - first) / (high - low)
    zero_point = np.floor(np.clip(first - low / scale, first, last) + np.float32(0.5))
    low, high = (first - zero_point) * scale, (last - zero_point) * scale
    shifted = b.Max(b.Min(x, high), low) - low
    level = b.Floor((shifted / scale if limits else shifted * inverse_scale) + 0.5)
    return b.Add(level * scale, low)


HANDLERS: dict[str, Handler] = {
    "Select": emit_select,
    "SelectV2": emit_where,
    "Equal": emit_equal,
    "NotEqual": lambda b, x, y: ~emit_equal(b, x, y),
    "Less": emit_less,
    "Greater Log": lambda b, *inputs: b.emit(b.op, *inputs),
    "LessEqual": emit_less_equal,
    "GreaterEqual": lambda b, x, y: emit_less_equal(b, y, x),
    "Maximum": emit_maximum,
    "Minimum": emit_minimum,
    "ClipByValue": lambda b, x, low, high: emit_maximum(b, emit_minimum(b, x, high), low),
    "IsFinite": lambda b, x: b.Abs(x) < np.inf,
    "IsInf": lambda b, x: emit_equal(b, b.Abs(x), np.inf),
    "Sign": lambda b, x: b.Sign(x.cast("float32")).cast(x.dtype) if x.dtype == "float16" else None,
    "Round": lambda b, x: b.Round(x) if x.is_float else x,
    "AddN": lambda b, *terms: None if terms[0].is_float else reduce(b.Add, terms),
    "FloorDiv": emit_floor_div,
    "FloorMod": emit_floor_mod,
    "TruncateDiv": emit_truncate_div,
    "DivNoNan": lambda b, x, y: b.Where(emit_equal(b, y, 0), 0, x / y),
    "LeftShift RightShift": emit_shift,
    "Atan2": emit_atan2,
    "Erfc": emit_erfc,
    # Unlike exp(x) - 1, this is accurate near 0.
    "Expm1": lambda b, x: b.Tanh(x * 0.5) * (b.Exp(x) + 1),
    "Sigmoid": emit_sigmoid,
    "BiasAdd": emit_bias_add,
    "FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars": emit_fake_quant,
}
