"""Inferred tensor information: dtype, shape and constant values."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from scopefuse.graph.symbolic_dims import UNKNOWN, Dim, Shape, product

type Array = np.ndarray

# Bits after the binary point, which orders the float types by precision.
MANTISSA_BITS = {"bfloat16": 7, "float16": 10, "float32": 23, "float64": 52}
INTEGERS = frozenset(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))

# Shapes, axes and coefficients have at most this many elements. No pass may depend on the values of a larger tensor.
MAX_KNOWN_INTEGERS = 64
MAX_KNOWN_FLOATS = 5

_MAX_INTERNED = 1 << 16
_interned: dict[Hashable, TensorInfo] = {}


@dataclass(frozen=True, slots=True, eq=False)
class TensorInfo:
    """Equal instances are nearly always identical, so caches key on them cheaply. Create with `TensorInfo.intern`."""

    dtype: str | None
    shape: Shape | None
    value: Array | None
    """The contents of a small tensor (see `is_small`). An object array contains dynamic dimensions or UNKNOWN."""
    fill: Array | None
    """The value of every element, if the tensor is uniform."""
    weight: bool
    """Whether the tensor depends only on constants and variables."""
    known: bool
    """Whether the contents are determined by constants and dimensions."""

    @staticmethod
    def intern(
        dtype: str | None = None,
        shape: Shape | None = None,
        value: Array | None = None,
        fill: Array | None = None,
        weight: bool = False,
    ) -> TensorInfo:
        key = (dtype, shape, _get_array_key(value), _get_array_key(fill), weight)
        if (info := _interned.get(key)) is None:
            if len(_interned) > _MAX_INTERNED:
                _interned.clear()
            if fill is None and value is not None:
                fill = _get_uniform_value(value)
            info = _interned[key] = TensorInfo(dtype, shape, value, fill, weight, _is_known(value, fill))
        return info

    @staticmethod
    def constant(array: Array, dtype: str | None = None) -> TensorInfo:
        dtype = dtype or array.dtype.name
        if is_small(dtype, array.shape):
            return TensorInfo.intern(dtype, array.shape, array, weight=True)
        return TensorInfo.intern(dtype, array.shape, fill=_get_uniform_value(array), weight=True)

    @property
    def number(self) -> float | None:
        """`fill` as a float, or None if the tensor is not known to be uniform."""
        return None if self.fill is None else float(self.fill)

    def join(self, other: TensorInfo) -> TensorInfo:
        """Return the least upper bound: the information that is valid for both `self` and `other`."""
        if self is other:
            return self
        shape = None
        if self.shape is not None and other.shape is not None and len(self.shape) == len(other.shape):
            shape = tuple(a if a == b else Dim.fresh() for a, b in zip(self.shape, other.shape, strict=True))
        return TensorInfo.intern(
            self.dtype if self.dtype == other.dtype else None, shape, weight=self.weight and other.weight
        )

    def __repr__(self) -> str:
        return f"{self.dtype or '?'}{'[...]' if self.shape is None else list(self.shape)}"


def is_small(dtype: str | None, shape: Shape | None) -> bool:
    """Return whether a tensor has few enough elements for its value to be tracked."""
    if shape is None or not all(isinstance(size, int) for size in shape):
        return False
    limit = MAX_KNOWN_FLOATS if dtype in MANTISSA_BITS else MAX_KNOWN_INTEGERS if dtype in {*INTEGERS, "bool"} else -1
    return product(shape) in range(limit + 1)


def numpy_dtype(dtype: str | None) -> np.dtype:
    """Return the NumPy dtype for `dtype`. bfloat16 maps to float32, which represents all its values exactly."""
    return np.dtype("float32" if dtype == "bfloat16" else dtype)


def round_array(array: Array, dtype: str | None) -> Array:
    """Return the values of `array` as a tensor of `dtype` stores them."""
    stored = array.astype(numpy_dtype(dtype))
    if dtype == "bfloat16":
        bits = stored.view(np.uint32)
        return np.asarray((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000, np.uint32).view(np.float32)
    return stored


def _is_known(value: Array | None, fill: Array | None) -> bool:
    if value is not None and value.dtype == object:
        return UNKNOWN not in value.ravel().tolist()
    return value is not None or fill is not None


def _get_array_key(array: Array | None) -> Hashable:
    if array is None:
        return None
    return tuple(array.flat) if array.dtype == object else array.tobytes()


def _get_uniform_value(array: Array) -> Array | None:
    if not array.size or array.dtype == object:
        return None
    first = array.flat[0]
    return np.asarray(first) if first == array.flat[-1] and (array.size == 1 or (array == first).all()) else None


UNKNOWN_TENSOR_INFO = TensorInfo.intern()
