"""The nodes around a recurrent kernel that reproduce a chunked original on non-finite values and excess tokens.

Every tensor is token-major. A product with 0 turns a non-finite value into NaN, and any other into 0.
"""

from collections.abc import Callable

import numpy as np

from scopefuse import OnnxBuilder, Port, TensorInfo
from scopefuse_nn.linear_attention.definition import WHOLE_SEQUENCE
from scopefuse_nn.size_analysis import read_size

type Tensors = list[Port | None]
"""Query, key, value, decay and beta."""


def pad_tokens(b: OnnxBuilder, x: Port, after: int | Port, before: int = 0) -> Port:
    return b.op("Pad", x, b.sizes([0, before, 0, 0, 0, after, 0, 0]), since=11) if before or after else x


def _emit_padding(b: OnnxBuilder, length: int | Port, chunk_size: int) -> int | Port:
    return -length % chunk_size if isinstance(length, int) else b.op("Mod", b.op("Neg", length), [chunk_size])


def _emit_head_means(b: OnnxBuilder, x: Port, head_count: int) -> Port:
    """Return [batch, tokens, head_count, 1], which is non-finite where a feature of x is."""
    means = b.reduce("ReduceMean", x, [3]) if x.rank == 4 else b.unsqueeze(x, [3])
    if (count := x.get_static_size(2)) == head_count:
        return means
    return b.op("Gather", means, np.arange(head_count) * count // head_count, axis=2)


def emit_with_nan_spread(
    b: OnnxBuilder, emit: Callable[[Tensors], list[Port]], tensors: Tensors, chunk_size: int, *, delays_nan: bool
) -> list[Port]:
    """Return the output and the state of the kernel that `emit` adds, with NaN as `linear_attention` defines it."""
    query, key, value, decay, beta = tensors
    assert query and key and value and beta
    head_count, zero, length = value.get_static_size(2), b.constant(0, value.dtype), read_size(b, value, 1)
    per_token = _emit_head_means(b, query, head_count)
    per_chunk = b.op("Add", _emit_head_means(b, key, head_count), _emit_head_means(b, beta, head_count))
    padding = 0 if chunk_size == WHOLE_SEQUENCE else _emit_padding(b, length, chunk_size)
    if decay:
        decay_means = _emit_head_means(b, decay, head_count)
        own = b.op("Where", b.op("Less", decay_means, zero), zero, decay_means) if delays_nan else decay_means
        per_chunk = b.op("Add", per_chunk, own)
    per_chunk = pad_tokens(b, b.op("Add", value, per_chunk), padding)
    if decay and delays_nan:
        # A decay of -inf counts for the chunk of the next token, and for the output of its own.
        per_chunk = b.op("Add", per_chunk, b.slice(pad_tokens(b, decay_means, padding, before=1), 1, 0, -1))
        per_token = b.op("Add", per_token, decay_means)
    spread = b.op("Add", value, _emit_chunk_zeros(b, per_chunk, length, chunk_size, value))
    spread.facts = TensorInfo.intern(value.dtype, value.shape)
    output, state = emit([query, key, spread, decay, beta])
    if decay and delays_nan and b.site.outputs[1:]:
        last = b.unsqueeze(b.op("Gather", decay, -1, axis=1, since=11), [3] if decay.rank == 4 else [2, 3])
        state = b.op("Add", state, b.op("Mul", last, zero))
    return [b.op("Add", output, b.op("Mul", per_token, zero)), state]


def _emit_chunk_zeros(b: OnnxBuilder, padded: Port, length: int | Port, chunk_size: int, value: Port) -> Port:
    """Return a term for `value` that is 0, or NaN for each chunk and feature in which `padded` is not finite."""
    zero = b.constant(0, value.dtype)
    if chunk_size == WHOLE_SEQUENCE or (isinstance(length, int) and length <= chunk_size):
        return b.op("Mul", b.reduce("ReduceMean", padded, [1]), zero)
    if isinstance(length, int):
        chunk_indices = b.constant(np.arange(length) // chunk_size)
    else:
        chunk_indices = b.op("Div", b.op("Range", 0, b.squeeze(length, [0]), 1), chunk_size)
    chunks = b.reshape(padded, [0, -1, chunk_size, value.get_static_size(2), value.get_static_size(3)])
    return b.op("Gather", b.op("Mul", b.reduce("ReduceMean", chunks, [2], keepdims=False), zero), chunk_indices, axis=1)


def fold_into_batch(b: OnnxBuilder, output: Port, whole: Port, chunk_size: int, unrolled_length: int) -> Port:
    """Pad `output` to the chunks of `whole`, an input with all tokens, and move the excess into the batch axis."""
    length = read_size(b, whole, 1)
    b.add_test_variant({whole.shape[1]: 2 * unrolled_length})
    padded_length = b.op("Max", b.op("Add", length, _emit_padding(b, length, chunk_size)), [unrolled_length], since=12)
    padded = b.transpose(pad_tokens(b, output, b.op("Sub", padded_length, read_size(b, output, 1))), [0, 2, 1, 3])
    folded = b.op("Reshape", padded, [-1, output.get_static_size(2), unrolled_length, output.get_static_size(3)])
    return b.transpose(b.slice(folded, 2, 0, length), [0, 2, 1, 3])
