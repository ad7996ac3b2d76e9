"""Tensors that are stored as packed varints, as float16 is in `int32_data` and `half_val`."""

from bisect import bisect_right
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from scopefuse.errors import ModelError
from scopefuse.formats import tensors
from scopefuse.graph.lazy_tensor import LazyTensor
from scopefuse.graph.tensor_info import Array

_BLOCK_BYTES = 1 << 17
_CONTINUATION_BIT = 0x80


def open_varints(read_bytes: Callable[[int, int], bytes], byte_count: int, dtype: str) -> LazyTensor:
    """Return the flat tensor of a packed field. `read_bytes` takes an offset into the field and a length."""
    # Varints differ in length, so an index has the offset and the first element of each block.
    offsets, first_elements = [0], [0]
    while (offset := offsets[-1]) < byte_count:
        ends = _find_ends(read_bytes(offset, min(_BLOCK_BYTES, byte_count - offset)))
        if not ends.size:
            raise ModelError(f"the file is damaged: a {dtype} tensor ends within a number")
        offsets.append(offset + int(ends[-1]))
        first_elements.append(first_elements[-1] + ends.size)

    @lru_cache(maxsize=1)
    def read_block(index: int) -> bytes:
        return tensors.pack_list(_decode(read_bytes(offsets[index], offsets[index + 1] - offsets[index])), dtype)

    def read_elements(start: int, count: int) -> Array:
        first, last = (bisect_right(first_elements, index) - 1 for index in (start, start + count - 1))
        content = b"".join(map(read_block, range(first, last + 1)))
        offset, size = start - first_elements[first], tensors.item_size(dtype)
        return tensors.from_bytes(content[offset * size : (offset + count) * size], dtype, [count])

    return LazyTensor.from_rows(dtype, (first_elements[-1],), read_elements)


def _find_ends(content: bytes) -> Array:
    return np.flatnonzero(np.frombuffer(content, np.uint8) < _CONTINUATION_BIT) + 1


def _decode(content: bytes) -> Array:
    lengths = np.diff(ends := _find_ends(content), prepend=0)
    starts = ends - lengths
    shifts = (np.arange(len(content)) - np.repeat(starts, lengths)).astype(np.uint64) * 7
    digits = np.frombuffer(content, np.uint8) % _CONTINUATION_BIT
    return np.add.reduceat(digits.astype(np.uint64) << shifts, starts)
