"""Tensor encoding and decoding, shared by both formats."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from scopefuse.errors import ModelError
from scopefuse.graph.tensor_info import INTEGERS, MANTISSA_BITS, Array
from scopefuse.limits import MAX_RANK

NUMERIC = frozenset({*INTEGERS, *MANTISSA_BITS, "bool"})
# Constants of up to this many elements are decoded on reading, to detect uniform ones.
MAX_INSPECTED = 2048


def is_plausible(shape: Sequence[object]) -> bool:
    """Return whether NumPy can create a view of this shape."""
    static = [size for size in shape if isinstance(size, int) and size]
    return len(shape) <= MAX_RANK and min(static, default=0) >= 0 and math.prod(static) < 1 << 59


def item_size(dtype: str) -> int:
    return _get_storage_dtype(dtype).itemsize


def _get_storage_dtype(dtype: str) -> np.dtype:
    return np.dtype("uint16" if dtype == "bfloat16" else dtype).newbyteorder("<")


def from_bytes(content: bytes, dtype: str, shape: Sequence[int]) -> Array:
    if not is_plausible(shape) or len(content) != math.prod(shape) * item_size(dtype):
        raise ModelError(f"a {dtype} tensor of shape {list(shape[:MAX_RANK])} has {len(content)} bytes")
    array = np.frombuffer(content, _get_storage_dtype(dtype)).reshape(shape)
    return np.asarray(array.astype(np.uint32) << 16).view(np.float32) if dtype == "bfloat16" else array


def to_bytes(array: Array, dtype: str) -> bytes:
    if dtype == "bfloat16":
        single = array.astype(np.float32)
        bits = single.view(np.uint32).astype(np.uint64)
        nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16  # Round to nearest, ties to even.
        return np.where(np.isnan(single), 0x7FC0, nearest).astype("<u2").tobytes()
    with np.errstate(over="ignore"):
        return array.astype(_get_storage_dtype(dtype)).tobytes()


def pack_list(values: Sequence[float] | Array, dtype: str) -> bytes:
    """Return a typed value list as raw bytes. Both formats list half-precision values as bit patterns."""
    stored = "uint16" if dtype in ("float16", "bfloat16") else dtype
    wide = stored if stored in MANTISSA_BITS or stored == "uint64" else "int64"
    return np.array(values, wide).astype(_get_storage_dtype(stored)).tobytes()


def default_dtype(array: Array) -> str:
    """Return the dtype name of `array`. Python floats map to float32, as in both formats' attributes."""
    return _get_dtype_name(array.dtype)


@cache
def _get_dtype_name(dtype: np.dtype) -> str:
    """NumPy computes `name` in Python, on each access."""
    return "float32" if dtype == np.float64 else dtype.name
