"""Small decoders, with the masks that exporters write."""

import numpy as np

from tests.plugins.nn.test_attention_guards import LOWEST

HEADS, KV_HEADS, HEAD_SIZE, WIDTH = 4, 2, 16, 8
BOOL, INT64 = 9, 7


def read_size(g, x, axis):
    return g.Gather(g.Shape(x), np.int64(axis))


def create_range(g, start, limit):
    return g.Range(start, limit, np.int64(1))


def cast_to_float(g, x):
    return g.Cast(x, to=10 if g.dtype == np.float16 else 1)


def build_gathered_mask(g, padding, batch_size, past_length, key_count, window):
    """As transformers 5 writes it. Returns which scores are kept."""
    keys = g.Unsqueeze(create_range(g, np.int64(0), key_count), [0, 1, 2])
    queries = g.Unsqueeze(create_range(g, past_length, key_count), [0, 1, 3])
    visible = g.LessOrEqual(keys, queries)
    if window:
        visible = g.And(visible, g.Greater(keys, queries - np.int64(window)))
    samples = g.Unsqueeze(create_range(g, np.int64(0), batch_size), [1, 2, 3])
    flat = g.Reshape(g.Cast(padding, to=BOOL), [-1])
    return g.And(visible, g.Gather(flat, keys + samples * read_size(g, padding, 1)))


def build_sliced_mask(g, padding, batch_size, past_length, key_count, window):
    """As transformers 4 writes it: the padding mask gives the width, and each layer slices the result."""
    keys = create_range(g, np.int64(0), read_size(g, padding, 1))
    queries = g.Unsqueeze(create_range(g, past_length, key_count), [1])
    hidden = g.Greater(keys, queries)
    if window:
        hidden = g.Or(hidden, g.LessOrEqual(keys, queries - np.int64(window)))
    total = cast_to_float(g, hidden) * -1e4 + cast_to_float(g, g.Unsqueeze(padding, [1, 2]))
    return g.Slice(g.Not(g.Or(hidden, g.Equal(total, 0.0))), [0], g.Unsqueeze(key_count, [0]), [3])


def rotate(g, x, cos, sin):
    first, second = (g.Slice(x, [start], [start + HEAD_SIZE // 2], [-1]) for start in (0, HEAD_SIZE // 2))
    return x * cos + g.Concat(g.Neg(second), first, axis=-1) * sin


def repeat_heads(g, x):
    return g.Reshape(g.Expand(g.Unsqueeze(x, [2]), [1, 1, HEADS // KV_HEADS, 1, 1]), [0, HEADS, -1, HEAD_SIZE])


def project(g, x, is_packed):
    counts = HEADS, KV_HEADS, KV_HEADS
    if is_packed:
        packed, ends = x @ g.weight("qkv", (WIDTH, sum(counts) * HEAD_SIZE)), np.cumsum([0, *counts]) * HEAD_SIZE
        parts = [g.Slice(packed, ends[index : index + 1], ends[index + 1 : index + 2], [2]) for index in range(3)]
    else:
        parts = [x @ g.weight(name, (WIDTH, count * HEAD_SIZE)) for name, count in zip("qkv", counts, strict=True)]
    split = (g.Reshape(part, [0, 0, count, HEAD_SIZE]) for part, count in zip(parts, counts, strict=True))
    return [g.Transpose(part, perm=[0, 2, 1, 3]) for part in split]


def apply_softmax(g, scores, q, has_sink):
    if not has_sink:
        return g.Softmax(scores, axis=-1)
    sizes = g.Concat(g.Slice(g.Shape(q), [0], [3]), [1], axis=0)
    logits = g.Concat(scores, g.Expand(g.weight("sinks", (1, HEADS, 1, 1), 1.0), sizes), axis=-1)
    return g.Slice(g.Softmax(logits - g.ReduceMax(logits, axes=[-1]), axis=-1), [0], [-1], [3])


def build_decoder(
    g,
    *,
    build_mask=build_gathered_mask,
    layer_count=1,
    fill=LOWEST,
    window=None,
    softcap=None,
    has_cache=True,
    has_positions=True,
    has_sink=False,
    has_tokens=False,
    is_packed=False,
    is_select=False,
    guards_nan=False,
):
    """Return the outputs by name. Without `has_positions`, the positions follow from the length of the cache."""
    if has_tokens:
        x = g.Gather(g.weight("embeddings", (WIDTH, WIDTH), scale=1.0), g.input("input_ids", ["b", "t"], np.int64))
    else:
        x = g.input("x", ["b", "t", WIDTH])
    padding = g.input("attention_mask", ["b", "total" if has_cache else "t"], np.int64)
    pasts = [
        g.input(f"past{index}", ["b", KV_HEADS, "past", HEAD_SIZE]) for index in range(2 * layer_count * has_cache)
    ]
    past_length = read_size(g, pasts[0], 2) if has_cache else g.constant(np.int64(0))
    key_count = past_length + read_size(g, x, 1)
    keep = build_mask(g, padding, read_size(g, x, 0), past_length, key_count, window)
    bias = g.Where(keep, 0.0, float(fill))
    if has_positions:
        positions = g.input("position_ids", ["b", "t"], np.int64)
    else:
        positions = g.Unsqueeze(create_range(g, past_length, key_count), [0])
    angles = cast_to_float(g, g.Unsqueeze(positions, [1, 3])) * g.weight("frequencies", (HEAD_SIZE // 2,), scale=0.1)
    cos, sin = (function(g.Concat(angles, angles, axis=-1)) for function in (g.Cos, g.Sin))
    outputs = {}
    for layer in range(layer_count):
        with g.scope(f"layer{layer}"):
            q, k, v = project(g, x, is_packed)
            q, k = rotate(g, q, cos, sin), rotate(g, k, cos, sin)
            if has_cache:
                k, v = (g.Concat(pasts[2 * layer + index], new, axis=2) for index, new in enumerate((k, v)))
                outputs |= {f"present{2 * layer}": k, f"present{2 * layer + 1}": v}
            scores = q @ g.Transpose(repeat_heads(g, k), perm=[0, 1, 3, 2]) * 0.25
            scores = g.Tanh(scores / softcap) * softcap if softcap else scores
            weights = apply_softmax(g, g.Where(keep, scores, float(fill)) if is_select else scores + bias, q, has_sink)
            y = (g.Where(g.IsNaN(weights), 0.0, weights) if guards_nan else weights) @ repeat_heads(g, v)
            y = g.Reshape(g.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, HEADS * HEAD_SIZE])
            x = y @ g.weight("output", (HEADS * HEAD_SIZE, WIDTH))
    return {"y": x, **outputs}


def fit_mask_to_tokens(feed):
    """Return `feed` with a mask that is as long as the cache and the new tokens, and pads the first key."""
    mask = np.ones((len(feed["x"]), feed["past0"].shape[2] + feed["x"].shape[1]), np.int64)
    mask[:1, :1] = 0
    return feed | {"attention_mask": mask}
