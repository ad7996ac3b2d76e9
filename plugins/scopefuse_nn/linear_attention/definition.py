"""LinearAttention: a recurrence over a state of one matrix per head.

A layout names the axes of query, key and value: batch, tokens, heads and features. A single step may lack `t`.
`beta` and `decay` have no feature axis or one of size 1, unless each row of the state decays at its own rate.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from scopefuse import Array, Attributes, InputFactory, Op, Port, Region, Size, require

type Layout = Literal["bthd", "bhtd", "tbhd", "bhd"]

LAYOUTS: tuple[Layout, ...] = ("bthd", "bhtd", "bhd")
"""Those of layers without a loop. A loop may also scan the first axis."""
QUERY, KEY, VALUE, STATE, DECAY, BETA = range(6)
WHOLE_SEQUENCE = -1
"""The `chunk_size` of an original that multiplies all tokens of a dynamic length with each other."""
LOOP_OPS = ("scan", "loop", "if")
"""A loop, or the If that guards one against an empty sequence."""
_SHRUNK_CHUNK_SIZE = 2
_SHRUNK_LENGTH = 5


def to_token_major(x: Array, layout: Layout) -> Array:
    """Return x with the axes [batch, tokens, heads, ...]."""
    if layout == "bhd":
        return x[:, None]
    return x.swapaxes(1, layout.index("t"))


def from_token_major(x: Array, layout: Layout) -> Array:
    return x[:, 0] if layout == "bhd" else to_token_major(x, layout)


def run_recurrence(
    query: Array,
    key: Array,
    value: Array,
    state: Array | None = None,
    decay: Array | None = None,
    beta: Array | None = None,
    *,
    returns_states: bool = False,
) -> list[Array]:
    """Return the unscaled outputs, the last state and, if `returns_states`, each token's. The inputs are token-major.

    Several states may share a query, a key and a `beta`, and several queries a state.
    """
    batch_size, length, head_count, value_size = value.shape
    output_head_count = max(head_count, query.shape[2])
    query, key = _repeat_heads(query, output_head_count), _repeat_heads(key, head_count)
    state = np.zeros((batch_size, head_count, key.shape[-1], value_size)) if state is None else state
    output = np.empty((batch_size, length, output_head_count, value_size))
    states = np.empty((batch_size, length * returns_states, *state.shape[1:]))
    for index in range(length):
        column, update = key[:, index, :, :, None], value[:, index, :, None, :]
        if decay is not None:
            state = state * np.exp(_get_gate(decay, index))
        if beta is not None:
            update = _get_gate(beta, index) * (update - (column * state).sum(-2, keepdims=True))
        state = state + column * update
        output[:, index] = (query[:, index, :, :, None] * state.repeat(output_head_count // head_count, 1)).sum(-2)
        if returns_states:
            states[:, index] = state
    return [output, state, states] if returns_states else [output, state]


def _repeat_heads(x: Array, head_count: int) -> Array:
    return x.repeat(head_count // x.shape[2], axis=2)


def _get_gate(gates: Array, index: int) -> Array:
    """Return the gate of token `index`, in a shape that broadcasts against the state."""
    return gates[:, index, :, :, None] if gates.ndim == 4 else gates[:, index, :, None, None]


def _sum_features(x: Array, head_count: int) -> Array:
    return _repeat_heads(x.sum(-1, keepdims=True) if x.ndim == 4 else x[..., None], head_count)


def _run_chunks(
    query: Array,
    key: Array,
    value: Array,
    state: Array | None,
    decay: Array | None,
    beta: Array,
    chunk_size: int,
    *,
    delays_nan: bool,
) -> list[Array]:
    """Run the recurrence, with NaN wherever the products of a chunk multiply a non-finite value by 0."""
    _, length, head_count, _ = value.shape
    per_token = _sum_features(query, head_count)
    per_chunk = value + _sum_features(key, head_count) + _sum_features(beta, head_count)
    if decay is not None:
        total = _sum_features(decay, head_count)
        if delays_nan:
            per_token = per_token + total
            per_chunk[:, 1:] += total[:, :-1]
            total[:, chunk_size - 1 :: chunk_size] = np.maximum(total[:, chunk_size - 1 :: chunk_size], 0)
        per_chunk = per_chunk + total
    per_chunk = np.add.reduceat(per_chunk * 0, np.arange(0, length, chunk_size), axis=1).repeat(chunk_size, axis=1)
    output, state = run_recurrence(query, key, value + per_chunk[:, :length], state, decay, beta)
    if decay is not None and delays_nan:
        state = state + _get_gate(decay, -1) * 0
    return [output + per_token * 0, state]


def _fold_into_batch(output: Array, chunk_size: int, unrolled_length: int) -> Array:
    """Return token-major `output`, padded to whole chunks and reshaped to [-1, heads, unrolled_length, features]."""
    _, length, head_count, value_size = output.shape
    padding = max(-length % chunk_size, unrolled_length - length)
    padded = np.pad(output, [(0, 0), (0, padding), (0, 0), (0, 0)]).swapaxes(1, 2)
    return padded.reshape(-1, head_count, unrolled_length, value_size).swapaxes(1, 2)[:, :length]


def linear_attention(
    query: Array,
    key: Array,
    value: Array,
    past_state: Array | None = None,
    decay: Array | None = None,
    beta: Array | None = None,
    *,
    scale: float,
    layout: Layout,
    output_layout: Layout,
    chunk_size: int = 0,
    chunk_count: int = 0,
    truncates: bool = False,
    folds_into_batch: bool = False,
    delays_nan: bool = False,
    returns_states: bool = False,
    **_head_counts: int,
) -> list[Array]:
    """For each token: S = exp(decay) * S; S += outer(key, beta * (value - key @ S)); output = scale * query @ S.

    Without `beta` the update is outer(key, value). Returns the outputs, the last state and, if `returns_states`, the
    state of each token in `output_layout`.

    `chunk_size` is that of the original's matrix products, or 0 if it takes one token at a time. Under the delta rule,
    they multiply later tokens by 0: a non-finite query makes its token NaN, and any other input its chunk. In an
    original that `delays_nan`, a decay of -inf at the last token of a chunk spares the tokens before it.

    `chunk_count` is the number of chunks that the exporter unrolled, if the length is dynamic. An original that
    `truncates` ignores the tokens beyond them, and returns zeros for those. Any other does not accept such tokens.
    One that `folds_into_batch` reshapes its output to the unrolled length, with a batch size that takes the rest.
    """
    length, limit = to_token_major(value, layout).shape[1], chunk_size * chunk_count if truncates else None
    query, key, value = (to_token_major(x, layout)[:, :limit] for x in (query, key, value))
    decay, beta = (None if x is None else to_token_major(x, layout)[:, :limit] for x in (decay, beta))
    if chunk_size and beta is not None:
        size = length if chunk_size == WHOLE_SEQUENCE else chunk_size
        results = _run_chunks(query, key, value, past_state, decay, beta, size, delays_nan=delays_nan)
    else:
        results = run_recurrence(query, key, value, past_state, decay, beta, returns_states=returns_states)
    output, state, *states = results
    output = np.pad(output * scale, [(0, 0), (0, length - output.shape[1]), (0, 0), (0, 0)])
    if folds_into_batch:
        output = _fold_into_batch(output, chunk_size, chunk_size * chunk_count)
    return [from_token_major(output, output_layout), state, *(from_token_major(x, output_layout) for x in states)]


def count_heads(region: Region, layout: Layout) -> Attributes:
    """Return the attributes that ONNX's op requires. `onnx.reference` also requires them of a function's call."""
    query, _, value = (port.get_static_size(layout.index("h")) for port in region.inputs[: VALUE + 1] if port)
    return {"q_num_heads": query, "kv_num_heads": value}


def _check_region(region: Region, attrs: Attributes) -> None:
    head_counts = count_heads(region, attrs["layout"])
    require(attrs | head_counts == head_counts | attrs, f"the inputs have the head counts {head_counts}")
    attrs = {name: value for name, value in attrs.items() if name not in head_counts}
    if any(node.op in LOOP_OPS for node in region.members):
        from scopefuse_nn.linear_attention.loop_matching import check_loop_region

        return check_loop_region(region, attrs)
    from scopefuse_nn.linear_attention.verification import check_region

    return check_region(region, attrs)


def _shrink(
    inputs: Sequence[Port | None], attrs: Attributes, create: InputFactory
) -> tuple[list[Port | None], Attributes]:
    layout, value = attrs["layout"], inputs[VALUE]
    assert value
    head_count = value.get_static_size(layout.index("h"))

    def shrink_size(index: int, letter: str, size: Size) -> Size:
        if size == 1:
            return 1
        if letter == "h" and isinstance(size, int):
            return 4 if size == head_count else 2 if size < head_count else 8
        if letter in "dv":
            return 6 if letter == "v" or index == VALUE else 3
        return min(size or _SHRUNK_LENGTH, _SHRUNK_LENGTH) if isinstance(size, int) else size

    ports: list[Port | None] = []
    for index, port in enumerate(inputs):
        axes = zip("bhdv" if index == STATE else layout, port.shape if port else (), strict=False)
        ports.append(port and create(port, tuple(shrink_size(index, *axis) for axis in axes)))
    return ports, attrs | {name: min(attrs[name], _SHRUNK_CHUNK_SIZE) for name in ("chunk_size", "chunk_count")}


LINEAR_ATTENTION = Op("LinearAttention", linear_attention, check=_check_region, shrink=_shrink)
