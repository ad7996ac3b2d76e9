"""Attention layers with the masks that exporters write, for the differential tests of the CUDA target."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from onnx import TensorProto, helper

from tests.plugins.differential import CUDA_TARGET, LoweringCase
from tests.plugins.nn.lowering_cases import divide_by_rms
from tests.plugins.nn.test_rope import slice_channels

VOCABULARY_SIZE, WIDTH, HEAD_SIZE, HEAD_COUNT = 11, 32, 16, 4


@dataclass(frozen=True)
class Layer:
    """One self-attention. With a cache, it has grouped heads and RoPE."""

    is_causal: bool = False
    has_padding: bool = False
    has_cache: bool = False
    window: int | None = None
    fill: float | None = None
    """By default, the lowest value of the model's type."""
    zeroes_nan: bool = False
    takes_embeddings: bool = False
    has_query_source: bool = False
    """Whether the queries are projected from another tensor than the keys and values."""

    def build(self, g):
        if self.takes_embeddings:
            x = g.input("x", ["b", "t", WIDTH])
        else:
            x = g.Gather(g.weight("embeddings", (VOCABULARY_SIZE, WIDTH)), g.input("ids", ["b", "t"], np.int64))
        x, outputs = divide_by_rms(g, x, [-1]), {}
        kv_head_count = 2 if self.has_cache else HEAD_COUNT
        q = project(g, g.Tanh(x) if self.has_query_source else x, "q", HEAD_COUNT)
        k, v = (project(g, x, name, kv_head_count) for name in "kv")
        if self.has_cache:
            positions = g.Cast(g.input("positions", ["b", "t"], np.int64), to=get_element_type(g))
            angles = g.Unsqueeze(positions, [1, 3]) * (0.5 ** np.arange(HEAD_SIZE // 2)).astype(g.dtype)
            doubled = g.Concat(angles, angles, axis=-1)
            tables = g.Cos(doubled), g.Sin(doubled)
            q, k = rotate(g, q, *tables), rotate(g, k, *tables)
            for name, new in (("key", k), ("value", v)):
                outputs[f"present_{name}"] = g.Concat(g.input(f"past_{name}", ["b", 2, "p", HEAD_SIZE]), new, axis=2)
            k, v = (repeat_heads(g, present) for present in outputs.values())
        scores = q @ g.Transpose(k, perm=[0, 1, 3, 2]) * HEAD_SIZE**-0.5
        if visible := self._build_visibility(g, x, k):
            scores = scores + g.Where(visible, 0.0, self.fill or float(np.finfo(g.dtype).min))
        probabilities = g.Softmax(scores, axis=-1)
        probabilities = g.Where(g.IsNaN(probabilities), 0.0, probabilities) if self.zeroes_nan else probabilities
        return {"y": g.Reshape(g.Transpose(probabilities @ v, perm=[0, 2, 1, 3]), [0, 0, -1]), **outputs}

    def _build_visibility(self, g, x, k):
        visible = None
        if self.is_causal:
            query_count, key_count = g.Gather(g.Shape(x), np.int64(1)), g.Gather(g.Shape(k), np.int64(2))
            keys = g.Range(np.int64(0), key_count, np.int64(1))
            queries = g.Unsqueeze(g.Range(np.int64(0), query_count, np.int64(1)) + (key_count - query_count), [1])
            visible = g.LessOrEqual(keys, queries)
            visible = g.And(visible, g.Greater(keys, queries - np.int64(self.window))) if self.window else visible
        if self.has_padding:
            mask = g.input("mask", ["b", "s" if self.has_cache else "t"], np.int64)
            kept = g.Unsqueeze(g.Cast(mask, to=TensorProto.BOOL), [1, 2])
            visible = g.And(visible, kept) if visible else kept
        return visible


def get_element_type(g):
    return helper.np_dtype_to_tensor_dtype(np.dtype(g.dtype))


def project(g, x, name, head_count):
    y = x @ g.weight(name, (WIDTH, head_count * HEAD_SIZE), scale=0.2) + g.weight(
        f"{name}_bias", (head_count * HEAD_SIZE,)
    )
    return g.Transpose(g.Reshape(y, [0, 0, head_count, HEAD_SIZE]), perm=[0, 2, 1, 3])


def rotate(g, x, cos, sin):
    halves = g.Neg(slice_channels(g, x, HEAD_SIZE // 2)), slice_channels(g, x, 0, HEAD_SIZE // 2)
    return x * cos + g.Concat(*halves, axis=-1) * sin


def repeat_heads(g, x):
    return g.Reshape(g.Expand(g.Unsqueeze(x, [2]), [1, 1, 2, 1, 1]), [0, HEAD_COUNT, -1, HEAD_SIZE])


def fill_inputs(padding, feed):
    """Give the integer inputs valid values. Sample n has 2 n keys of padding, which can be all of them."""
    random, (batch_size, token_count) = np.random.default_rng(0), next(iter(feed.values())).shape[:2]
    key_count = token_count + (feed["past_key"].shape[2] if "past_key" in feed else 0)
    lengths = key_count - 2 * np.arange(batch_size)[:, None] * (padding != "none")
    mask = np.arange(key_count) < (lengths.clip(1) if padding == "right" else lengths)
    values = {
        "ids": random.integers(VOCABULARY_SIZE, size=(batch_size, token_count)),
        "positions": random.integers(16, size=(batch_size, token_count)),
        "mask": (mask[:, ::-1] if padding == "left" else mask).astype(np.int64),
    }
    # Larger keys would magnify the float16 rounding of the queries, which the CPU skips in the original.
    values |= {name: array.clip(-4, 4) for name, array in feed.items() if name == "past_key"}
    return {name: values.get(name, array) for name, array in feed.items()}


def reverse_tokens(feed):
    """The special values are in the first token. In the last, they are in a tile that a causal kernel skips."""
    return feed | {"x": feed["x"][:, ::-1].copy()}


def create_late_nan_case(name, layer):
    case = create_case(name, replace(layer, takes_embeddings=True), sizes={"b": 2, "t": 300, "p": 0})
    return replace(case, dtypes=("float16",), adjust_feed=lambda feed: reverse_tokens(case.adjust_feed(feed)))


def create_case(name, layer, padding="none", sizes=(), assumption=None):
    return LoweringCase(
        f"cuda_{name}",
        "Attention",
        layer.build,
        targets=(CUDA_TARGET,),
        dtypes=("float16",) if layer.has_cache else ("float32", "float16"),
        sizes={"b": 3, "t": 4, "p": 5, **dict(sizes)},
        fixed_dims=("s",),
        may_raise_if_empty=True,
        adjust_feed=partial(fill_inputs, padding),
        options={"assume": {"mask": assumption}} if assumption else {},
    )


ENCODER = Layer(has_padding=True)
DECODER = Layer(is_causal=True, has_padding=True, has_cache=True)
CASES = [
    create_case("unmasked", Layer(takes_embeddings=True)),
    create_case("padded", ENCODER, "left"),
    create_case("padded_by_infinity", Layer(has_padding=True, fill=-np.inf, zeroes_nan=True), "left"),
    create_case("key_lengths", ENCODER, "right", assumption="right-padded"),
    create_case("causal", Layer(is_causal=True)),
    create_case("causal_key_lengths", Layer(is_causal=True, has_padding=True), "right", assumption="right-padded"),
    create_case("causal_embeddings", Layer(is_causal=True, takes_embeddings=True)),
    create_case("decoder", DECODER),
    create_case("decoder_prompt", DECODER, "left", {"p": 0}),
    create_case("decoder_step", DECODER, "left", {"t": 1}),
    create_case("decoder_single_sample", DECODER, sizes={"b": 1}),
    create_case("decoder_embeddings", replace(DECODER, takes_embeddings=True), sizes={"b": 1}),
    create_case("decoder_ones", DECODER, assumption="ones"),
    create_case("decoder_left_padded", DECODER, "left"),
    create_case("decoder_right_padded", DECODER, "right", assumption="right-padded"),
    create_case("decoder_window", replace(DECODER, window=3)),
    create_case("decoder_window_step", replace(DECODER, window=3), sizes={"b": 1, "t": 1}),
    create_case("decoder_zeroing_nan", replace(DECODER, fill=-np.inf, zeroes_nan=True), sizes={"b": 1}),
    create_case("decoder_step_zeroing_nan", replace(DECODER, fill=-np.inf, zeroes_nan=True), "left", {"t": 1}),
    create_case("decoder_query_source", replace(DECODER, takes_embeddings=True, has_query_source=True), sizes={"b": 1}),
    create_late_nan_case("decoder_late_nan", DECODER),
    create_late_nan_case("causal_late_nan", Layer(is_causal=True)),
]
