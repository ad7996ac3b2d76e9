"""The form of a case, and edge values. An ndarray argument is fed at run time; any other argument is a constant."""

from dataclasses import dataclass, field
from inspect import signature
from itertools import product

import numpy as np

from tests.converters.models import tf2 as tf

INF, NAN = np.inf, np.nan
TABLE = (np.array([b"a", b"b"], object), np.array([4, 2**40], np.int64))


@dataclass
class Constant:
    value: np.ndarray


@dataclass(eq=False)
class Case:
    function: object
    """The name of a raw op, or a function of tensors."""
    args: tuple
    attrs: dict = field(default_factory=dict)
    since: int = 9
    """The oldest opset that the variant converts to, if that is newer than its ops' handlers."""
    atol: float = 0
    min_size: int = 0
    """The smallest size of the first axis that is tested."""
    is_fixed_size: bool = False

    def __call__(self, *args):
        if callable(self.function):
            return self.function(*args)
        op = getattr(tf.raw_ops, self.function)
        return op(**dict(zip(signature(op).parameters, args, strict=False)), **self.attrs)

    def __str__(self):
        args = [getattr(arg, "value", arg) for arg in self.args]
        args = [f"{arg.dtype}{list(arg.shape)}" if isinstance(arg, np.ndarray) else repr(arg) for arg in args]
        name = f"line {self.function.__code__.co_firstlineno}" if callable(self.function) else self.function
        return f"{name}({', '.join(args + [f'{key}={value}' for key, value in self.attrs.items()])})"


def expand(functions, *args, since=9, atol=0, min_size=0, is_fixed_size=False, **attrs):
    """Return a case for each function (or space-separated op name) and each item of every tuple argument."""
    functions = (
        functions.split() if isinstance(functions, str) else functions if type(functions) is tuple else [functions]
    )
    choices = [value if type(value) is tuple else [value] for value in (*args, *attrs.values())]
    return [
        Case(
            function,
            tuple(values[: len(args)]),
            dict(zip(attrs, values[len(args) :], strict=True)),
            since,
            atol,
            min_size,
            is_fixed_size,
        )
        for function, *values in product(functions, *choices)
    ]


def expand_pairs(functions, arrays, **options):
    """Return cases that broadcast every element of each array against every other."""
    return [case for x in arrays for case in expand(functions, x[:, None], x[None], **options)]


def f32(*values):
    return np.array(values, np.float32)


def i32(*values):
    return np.array(values, np.int32)


def i64(*values):
    return np.array(values, np.int64)


def grid(*shape, dtype=np.float32):
    """Return random small multiples of 1/4: sums are exact in any order, and there are ties."""
    values = np.random.default_rng(shape).integers(-8, 9, shape)
    return (values / 4 if np.dtype(dtype).kind == "f" else values).astype(dtype)


FINITE = f32(
    0, -0.0, 1e-20, -1e-6, 1e-3, 0.1, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 3, -7, 9, 20, -20, 80, -100, 1e10, -1e30
)
F32 = np.append(FINITE, f32(NAN, INF, -INF))
F64 = np.append(F32, [1 + 1e-12, 1e300])
F16 = np.append(FINITE[:-2], [NAN, INF, -INF]).astype(np.float16)
I32 = i32(0, 1, -1, 3, -3, 7, -7, 2**24, 2**24 + 1, -(2**24) - 1, 2**31 - 1, 1 - 2**31)
I64 = np.append(I32, i64(2**31, 2**32 + 5, 2**53, 2**53 + 1, -(2**62) - 1))
U8 = np.array([0, 1, 3, 128, 255], np.uint8)
BOOL = np.array([True, False])
FLOATS, INTS = (F32, F64, F16), (I32, I64)
WORDS = np.array([b"b", b"", b"Zz", b"a"], object)
X, X_INT, MASK = grid(3, 4, 5), grid(3, 4, 5, dtype=np.int32), grid(3, 4, 5) > 0
LARGE = X_INT + 2**24
ROWS = f32([1, NAN, 3], [NAN, 1, 2], [2, 1, NAN], [-INF, -INF, -INF], [INF, 0, -INF], [2, 2, 1], [-INF, 0, 0])
TENSORS = (X, LARGE, MASK)
IMAGE, VOLUME, KERNEL, CHANNELS = grid(2, 7, 6, 4), grid(2, 4, 5, 3, 4), grid(3, 2, 4, 4), grid(4)
PADDINGS, UNIT, STRIDED = ("SAME", "VALID"), [1, 1, 1, 1], [1, 2, 2, 1]
BOXES = f32([0, 0, 1, 1], [0, 0, 1, 0.5], [1, 1, 0, 0.1], [0.2, 0.2, 0.2, 0.2], [-0.2, 0.4, 0.7, 1.3], [2, 2, 3, 3])
SCORES = f32(0.9, 0.8, 0.8, 0.5, 0.25, -1)
INDICES, REPEATED = i32([2, 1], [0, 3]), i32([2, 1], [0, 3], [2, 1])
SEGMENTS = i32(0, 0, 2)
