"""Each attention and RoPE lowering against the nodes that it replaces, as fused time over original time.

python -m tests.benchmarks.attention
"""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

import scopefuse
from tests.benchmarks.measure import header, row
from tests.zoo.libraries import ort
from tests.zoo.onnx_builder import Graph

TARGETS = ("onnx", "onnxruntime")
LOWEST = float(np.finfo(np.float32).min)
LAYER_COUNT = 4
# Batch, key heads, query heads per key head, queries, cached keys (0 for self-attention) and head size.
SHAPES = [
    (1, 12, 1, 16, 0, 64),
    (1, 12, 1, 128, 0, 64),
    (3, 4, 1, 128, 0, 8),
    (16, 3, 1, 49, 0, 32),
    (1, 2, 1, 512, 0, 64),
    (1, 1, 1, 256, 0, 256),
    (1, 2, 4, 128, 0, 64),
    (1, 6, 1, 1, 64, 64),
    (1, 6, 1, 1, 1500, 64),
    (4, 6, 1, 4, 512, 64),
    (1, 2, 4, 1, 1500, 64),
]


def add_padding(g, fill):
    bias = g.Where(g.input("keep", ["b", 1, 1, "s"], bool), 0.0, fill)
    return lambda scores: g.Softmax(scores + bias, axis=-1)


def guard_nan(g):
    softmax = add_padding(g, -np.inf)
    return lambda scores: g.Where(g.IsNaN(probabilities := softmax(scores)), 0.0, probabilities)


def select_keys(g):
    keep = g.input("keep", ["b", 1, 1, "s"], bool)
    return lambda scores: g.Softmax(g.Where(keep, scores, -1e4), axis=-1)


MASKS: dict[str, Callable] = {
    "no mask": lambda g: partial(g.Softmax, axis=-1),
    "finite bias": partial(add_padding, fill=LOWEST),
    "-inf bias": partial(add_padding, fill=-np.inf),
    "NaN guard": guard_nan,
    "select -1e4": select_keys,
}


def split_heads(g, x, head_count, head_size):
    return g.Transpose(g.Reshape(x, [0, 0, head_count, head_size]), perm=[0, 2, 1, 3])


def repeat_heads(g, x, heads, group, head_size):
    if group == 1:
        return x
    return g.Reshape(g.Expand(g.Unsqueeze(x, [2]), [1, 1, group, 1, 1]), [0, heads * group, -1, head_size])


def build_attention(create_softmax, heads, group, cached_count, head_size):
    """The projections are of rank 1, so that they stay in the graph and take little of the time."""
    g, width = Graph(), heads * group * head_size
    x, softmax = g.input("x", ["b", "t" if cached_count else "s", 1]), create_softmax(g)
    for layer in range(LAYER_COUNT):
        q = split_heads(g, x @ g.weight(f"q{layer}", (1, width)), heads * group, head_size)
        k, v = (
            g.input(name, ["b", heads, "s", head_size])
            if cached_count
            else split_heads(g, x @ g.weight(name, (1, heads * head_size)), heads, head_size)
            for name in (f"k{layer}", f"v{layer}")
        )
        k, v = (repeat_heads(g, tensor, heads, group, head_size) for tensor in (k, v))
        y = softmax(q * head_size**-0.5 @ g.Transpose(k, perm=[0, 1, 3, 2])) @ v
        x = g.Reshape(g.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, width]) @ g.weight(f"o{layer}", (width, 1), scale=0.1)
    return g.case(x, feeds=[{}]), g.inputs


def build_bare_attention(create_softmax, heads, group, head_size):
    """One layer whose inputs and output have split heads."""
    g = Graph()
    q = g.input("q", ["b", heads * group, "t", head_size])
    k, v = (repeat_heads(g, g.input(name, ["b", heads, "s", head_size]), heads, group, head_size) for name in "kv")
    y = create_softmax(g)(q * head_size**-0.5 @ g.Transpose(k, perm=[0, 1, 3, 2])) @ v
    return g.case(y, feeds=[{}]), g.inputs


def build_rope(heads, head_size):
    g = Graph()
    x, angles = g.input("x", ["b", heads, "t", head_size]), g.input("angles", ["t", head_size // 2])
    doubled = g.Concat(angles, angles, axis=-1)
    cos, sin = g.Cos(doubled), g.Sin(doubled)
    for _ in range(LAYER_COUNT):
        first, second = (g.Slice(x, [start], [start + head_size // 2], [-1]) for start in (0, head_size // 2))
        x = g.Relu(x * cos + g.Concat(g.Neg(second), first, axis=-1) * sin)
    return g.case(x, feeds=[{}]), g.inputs


def measure_ratios(case, inputs, sizes):
    run_count = 300 if sizes["t"] * sizes["s"] <= 4096 else 40
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    fused = [scopefuse.fuse(case.model, target=target) for target in TARGETS]
    models = [case.model, *(each.model for each in fused)]
    sessions = [ort.InferenceSession(model.SerializeToString(), options) for model in models]
    rng = np.random.default_rng(0)
    feed = {
        name: rng.normal(size=[sizes.get(size, size) for size in shape]).astype(dtype)
        for name, (shape, dtype) in inputs.items()
    }
    seconds = np.zeros((run_count, len(sessions)))
    for run_index, index in np.ndindex(seconds.shape):
        start = time.thread_time()
        sessions[index].run(None, feed)
        seconds[run_index, index] = time.thread_time() - start
    original, *others = seconds.min(axis=0)
    is_lowered = [
        all(f.became == target for f in each.report.fusions) for each, target in zip(fused, TARGETS, strict=True)
    ]
    return " / ".join(f"{t / original:.2f}" if ok else "refused" for t, ok in zip(others, is_lowered, strict=True))


def main():
    print("Each cell is", " / ".join(TARGETS))
    header("batch, heads, group, queries, cached keys, head size", *MASKS, "RoPE")
    for shape in SHAPES:
        batch_size, heads, group, query_count, cached_count, head_size = shape
        sizes = {"b": batch_size, "t": query_count, "s": cached_count or query_count}
        models = [build_attention(mask, heads, group, cached_count, head_size) for mask in MASKS.values()]
        row(shape, *(measure_ratios(*model, sizes) for model in (*models, build_rope(heads * group, head_size))))
    header("the same, for one layer whose inputs and output have split heads", *MASKS)
    for shape in SHAPES:
        batch_size, heads, group, query_count, cached_count, head_size = shape
        sizes = {"b": batch_size, "t": query_count, "s": cached_count or query_count}
        models = [build_bare_attention(mask, heads, group, head_size) for mask in MASKS.values()]
        row(shape, *(measure_ratios(*model, sizes) for model in models))


if __name__ == "__main__":
    main()
