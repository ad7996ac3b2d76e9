"""Elementwise ops, with NumPy's broadcasting."""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from scopefuse.graph.core import Node
from scopefuse.graph.op_schema import Op, OpCategory
from scopefuse.graph.symbolic_dims import UNKNOWN, Shape, Size, Unknown, broadcast_shapes, is_nonnegative, unify_dims
from scopefuse.graph.tensor_info import INTEGERS, MANTISSA_BITS, Array, TensorInfo, round_array

type _Integer = Size | Unknown
type _Boolean = bool | Unknown
type _Bound = Array | float | None


def elementwise(name: str, evaluate: Callable[..., object] | None, **fields: Any) -> Op:
    """Define an elementwise op by its NumPy function."""
    return Op(name, evaluate, _infer_broadcast_shape, OpCategory.ELEMENTWISE, **fields)


def _infer_broadcast_shape(*shapes: Shape | None, **_: object) -> Shape:
    return broadcast_shapes(*(shape for shape in shapes if shape is not None))


def _vectorize(function: Callable[..., object], arity: int = 1) -> Callable[..., Array]:
    vectorized = np.frompyfunc(function, arity, 1)
    return lambda *arrays: np.asarray(vectorized(*arrays), dtype=arrays[-1].dtype)


def _make_variadic(function: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    return lambda *arrays: reduce(function, arrays)


erf = _vectorize(math.erf)
erfc = _vectorize(math.erfc)


def sigmoid(x: Array) -> Array:
    return np.exp(-softplus(-x))


def softplus(x: Array) -> Array:
    return np.asarray(np.logaddexp(x, 0))


def _evaluate_div(a: Array, b: Array) -> Array:
    return np.asarray(a / b if a.dtype.kind == "f" else np.sign(a) * np.sign(b) * (abs(a) // abs(b)))


def _divide_sizes(a: _Integer, b: _Integer) -> _Integer:
    if isinstance(a, Unknown) or isinstance(b, Unknown):
        return UNKNOWN
    return a // b if is_nonnegative(a) and is_nonnegative(b) else UNKNOWN


def _are_sizes_equal(a: _Integer, b: _Integer) -> _Boolean:
    if isinstance(a, Unknown) or isinstance(b, Unknown):
        return UNKNOWN
    are_different = is_nonnegative(a - b - 1) or is_nonnegative(b - a - 1)
    return True if a == b else False if are_different else UNKNOWN


def _is_size_less(a: _Integer, b: _Integer) -> _Boolean:
    if isinstance(a, Unknown) or isinstance(b, Unknown):
        return UNKNOWN
    return True if is_nonnegative(b - a - 1) else False if is_nonnegative(a - b) else UNKNOWN


def _and_symbolic(a: _Boolean, b: _Boolean) -> _Boolean:
    known = [value for value in (a, b) if value is not UNKNOWN]
    return UNKNOWN if all(known) and len(known) < 2 else all(known)


def _get_max_size(a: _Integer, b: _Integer) -> _Integer:
    if isinstance(a, Unknown) or isinstance(b, Unknown):
        return UNKNOWN
    return a if is_nonnegative(a - b) else b if is_nonnegative(b - a) else UNKNOWN


def _get_min_size(a: _Integer, b: _Integer) -> _Integer:
    return -_get_max_size(-a, -b)


def _evaluate_cast(x: Array, *, to: str) -> Array:
    # A test run stays in float64: the precision guard checks casts between float types.
    if to in MANTISSA_BITS:
        return x.astype(np.float64)
    if to not in INTEGERS and to != "bool":
        raise TypeError(f"NumPy has no {to}")
    return x.astype(to)


def _cast_sizes(x: Array, *, to: str) -> Array:
    if to not in ("int32", "int64", "float32", "float64"):
        raise TypeError(f"a cast to {to} may change a dynamic dimension")
    return _vectorize(lambda item: int(item) if isinstance(item, float) else item)(x) if to in INTEGERS else x


def _infer_cast_like(node: Node) -> list[TensorInfo]:
    """Only the dtype of the second operand matters, so a constant stays known."""
    x, like = (port.facts for port in node.operands)
    if x.dtype and x.dtype == like.dtype:
        return [x]
    is_numeric = like.dtype in MANTISSA_BITS or like.dtype in INTEGERS or like.dtype == "bool"
    if not is_numeric or (x.value is not None and x.value.dtype == object):
        return [TensorInfo.intern(like.dtype, x.shape, weight=x.weight)]
    value, fill = (None if array is None else round_array(array, like.dtype) for array in (x.value, x.fill))
    return [TensorInfo.intern(like.dtype, x.shape, value, fill, x.weight)]


def _evaluate_cast_like(x: Array, like: Array, *, source: str | None = None, to: str | None = None) -> Array:
    """The precision guard inspects only `cast`, so a rounding to a narrower float type must not pass as exact."""
    if source in MANTISSA_BITS and to in MANTISSA_BITS and MANTISSA_BITS[to] < MANTISSA_BITS[source]:
        raise ValueError(f"the rounding from {source} to {to} is not modeled")
    return _evaluate_cast(x, to=to or like.dtype.name)


def _evaluate_clip(
    x: Array, lower: _Bound = None, upper: _Bound = None, *, low: _Bound = None, high: _Bound = None
) -> Array:
    lower, upper = _select_bounds(lower, upper, low, high)
    x = x if lower is None else np.maximum(x, lower)
    return x if upper is None else np.minimum(x, upper)


def _select_bounds(lower: _Bound, upper: _Bound, low: _Bound, high: _Bound) -> tuple[_Bound, _Bound]:
    return low if lower is None else lower, high if upper is None else upper


def _list_clip_branches(
    x: Array, lower: _Bound = None, upper: _Bound = None, *, low: _Bound = None, high: _Bound = None
) -> list[Array]:
    bounds = [
        bound for bound in _select_bounds(lower, upper, low, high) if bound is not None and np.isfinite(bound).all()
    ]
    return [branch for bound in bounds for branch in (x <= bound, x >= bound)]


def _list_extremum_branches(choose: Callable[..., Array]) -> Callable[..., list[Array]]:
    return lambda *arrays: [array == choose(*arrays) for array in arrays]


def _list_sign_branches(x: Array, **_: object) -> list[Array]:
    return [x < 0, x > 0]


def list_uncoverable_branch(*_: Array, **__: object) -> list[Array]:
    """Test inputs cannot cover every step of a step function."""
    return [np.array(False)]


def _define_comparison(name: str, compare: Callable[..., Array], symbolic: Callable[..., Array] | None = None) -> Op:
    return elementwise(
        name, compare, dtype="bool", branches=lambda a, b: [compare(a, b), ~compare(a, b)], symbolic=symbolic
    )


def _evaluate_hard_sigmoid(x: Array, *, alpha: float, beta: float) -> Array:
    return _evaluate_clip(alpha * x + beta, 0, 1)


def _reshape_to_channels(bias: Array, x: Array) -> Array:
    return bias.reshape(-1, *[1] * (x.ndim - 2))


def _evaluate_select_rows(condition: Array, a: Array, b: Array) -> Array:
    return np.where(condition.reshape(condition.shape + (1,) * (a.ndim - condition.ndim)), a, b)


def _infer_select_rows_shape(*shapes: Shape | None) -> Shape | None:
    result = shapes[1] or shapes[2]
    for shape in shapes:
        for size, result_size in zip(shape or (), result or (), strict=False):
            unify_dims(size, result_size)
    return result


def _list_condition_branches(condition: Array, a: Array, b: Array) -> list[Array]:
    return [condition, ~condition]


def _get_selected_dtype(condition: str | None, a: str | None, b: str | None) -> str | None:
    return a or b


def _require_integer_dtype(function: Callable[..., Array]) -> Callable[..., Array]:
    """Dynamic dimensions are integers, so a floating-point quotient of them is not tracked."""

    def symbolic(*arrays: Array, dtype: str | None) -> Array:
        if dtype not in INTEGERS:
            raise TypeError(f"the dtype {dtype} is not an integer type")
        return function(*arrays)

    return symbolic


def _ignore_dtype(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *arrays, dtype, **arguments: function(*arrays, **arguments)


_sum, _maximum, _minimum = _make_variadic(operator.add), _make_variadic(np.maximum), _make_variadic(np.minimum)
_divide_symbolic = _require_integer_dtype(_vectorize(_divide_sizes, 2))

IDENTITY = elementwise("identity", lambda x, **_: x, symbolic=lambda x, **_: x)
CAST = elementwise("cast", _evaluate_cast, dtype=lambda _, to: to, symbolic=_ignore_dtype(_cast_sizes))
NEG = elementwise("neg", np.negative, symbolic=_ignore_dtype(np.negative))
SQRT = elementwise("sqrt", np.sqrt)
RSQRT = elementwise("rsqrt", lambda x: 1 / np.sqrt(x))
RECIPROCAL = elementwise("reciprocal", lambda x: 1 / x)
SQUARE = elementwise("square", np.square)
EXP = elementwise("exp", np.exp)
EXPM1 = elementwise("expm1", np.expm1)
LOG = elementwise("log", np.log)
LOG1P = elementwise("log1p", np.log1p)
SIN = elementwise("sin", np.sin)
COS = elementwise("cos", np.cos)
TANH = elementwise("tanh", np.tanh)
ERF = elementwise("erf", erf)
ERFC = elementwise("erfc", erfc)
SIGMOID = elementwise("sigmoid", sigmoid)
SOFTPLUS = elementwise("softplus", softplus)
SOFTSIGN = elementwise("softsign", lambda x: x / (1 + abs(x)), branches=_list_sign_branches)
ABS = elementwise("abs", np.abs, branches=_list_sign_branches)
SIGN = elementwise("sign", np.sign, branches=_list_sign_branches)
RELU = elementwise("relu", lambda x: np.maximum(x, 0), branches=_list_sign_branches)
LEAKY_RELU = elementwise("leaky_relu", lambda x, alpha: np.where(x > 0, x, alpha * x), branches=_list_sign_branches)
ELU = elementwise("elu", lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)), branches=_list_sign_branches)
HARD_SIGMOID = elementwise(
    "hard_sigmoid", _evaluate_hard_sigmoid, branches=lambda x, alpha, beta: _list_clip_branches(alpha * x + beta, 0, 1)
)
CLIP = elementwise("clip", _evaluate_clip, branches=_list_clip_branches)
FLOOR = elementwise("floor", np.floor, branches=list_uncoverable_branch)
CEIL = elementwise("ceil", np.ceil, branches=list_uncoverable_branch)
ROUND = elementwise("round", np.rint, branches=list_uncoverable_branch)
IS_NAN = elementwise("is_nan", np.isnan, dtype="bool")
IS_INF = elementwise("is_inf", np.isinf, dtype="bool")
IS_FINITE = elementwise("is_finite", np.isfinite, dtype="bool")
NOT = elementwise("not", np.logical_not)

ADD = elementwise("add", _sum, symbolic=_ignore_dtype(_sum))
SUB = elementwise("sub", np.subtract, symbolic=_ignore_dtype(np.subtract))
MUL = elementwise("mul", np.multiply, symbolic=_ignore_dtype(np.multiply))
DIV = elementwise("div", _evaluate_div, symbolic=_divide_symbolic)
FLOOR_DIV = elementwise("floor_div", np.floor_divide, branches=list_uncoverable_branch, symbolic=_divide_symbolic)
MOD = elementwise("mod", np.mod, branches=list_uncoverable_branch)
POW = elementwise("pow", lambda a, b: np.power(a, b).astype(a.dtype), dtype=lambda a, _: a)
SQUARED_DIFFERENCE = elementwise("squared_difference", lambda a, b: np.square(a - b))
MAXIMUM = elementwise(
    "maximum",
    _maximum,
    branches=_list_extremum_branches(_maximum),
    symbolic=_ignore_dtype(_make_variadic(_vectorize(_get_max_size, 2))),
)
MINIMUM = elementwise(
    "minimum",
    _minimum,
    branches=_list_extremum_branches(_minimum),
    symbolic=_ignore_dtype(_make_variadic(_vectorize(_get_min_size, 2))),
)
AND = elementwise("and", np.logical_and, symbolic=_ignore_dtype(_vectorize(_and_symbolic, 2)))
OR = elementwise("or", np.logical_or)
EQUAL = _define_comparison("equal", np.equal, symbolic=_ignore_dtype(_vectorize(_are_sizes_equal, 2)))
NOT_EQUAL = _define_comparison("not_equal", np.not_equal)
LESS = _define_comparison("less", np.less, symbolic=_ignore_dtype(_vectorize(_is_size_less, 2)))
LESS_EQUAL = _define_comparison("less_equal", np.less_equal)
GREATER = _define_comparison(
    "greater", np.greater, symbolic=_ignore_dtype(_vectorize(lambda a, b: _is_size_less(b, a), 2))
)
GREATER_EQUAL = _define_comparison("greater_equal", np.greater_equal)
WHERE = elementwise(
    "where",
    np.where,
    dtype=_get_selected_dtype,
    branches=_list_condition_branches,
    symbolic=_ignore_dtype(
        _vectorize(lambda condition, a, b: UNKNOWN if condition is UNKNOWN else a if condition else b, 3)
    ),
)

DIV_NO_NAN = elementwise("div_no_nan", lambda a, b: np.where(b == 0, 0, a / b))
CAST_LIKE = Op("cast_like", _evaluate_cast_like, infer=_infer_cast_like)

# These two broadcast from the left, so they are not elementwise in NumPy's sense.
ADD_CHANNELS = Op("add_channels", lambda x, bias: x + _reshape_to_channels(bias, x), lambda x, _: x)
SELECT_ROWS = Op(
    "select_rows",
    _evaluate_select_rows,
    _infer_select_rows_shape,
    dtype=_get_selected_dtype,
    branches=_list_condition_branches,
)

OPAQUE_ELEMENTWISE = elementwise("opaque_elementwise", None)
