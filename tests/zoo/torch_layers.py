"""The committed PyTorch exports, which `export_torch.py` makes. Loading them needs no torch."""

import functools
from pathlib import Path

import numpy as np
import onnx

from .case import Case
from .data import RUNS, make_feeds

EXPORTS = Path(__file__).parent / "exports"
EXAMPLE = Path(__file__).parents[2] / "examples" / "encoder.onnx"

TOKENS = {"input_ids": (("batch", "length"), np.int64), "attention_mask": (("batch", "length"), np.int64)}
CACHED = {
    "input_ids": (("batch", "length"), np.int64),
    "attention_mask": (("batch", "total"), np.int64),
    "position_ids": (("batch", "length"), np.int64),
    "past_key": (("batch", 2, "past", 8), np.float32),
    "past_value": (("batch", 2, "past", 8), np.float32),
}
PIXELS = {"pixels": (("batch", 3, 10, 14), np.float32)}
# A few tokens after a cache, one decoding step, and a prompt with an empty cache.
CACHE_RUNS = [
    ({"batch": batch, "length": length, "past": past, "total": past + length}, 1.0)
    for batch, length, past in ((3, 5, 6), (5, 1, 9), (5, 7, 0))
]

DECODER = {"Attention": 2, "RoPE": 4, "RMSNorm": 5, "Silu": 2}
CACHED_DECODER = {"Attention": 1, "RoPE": 2, "RMSNorm": 3, "Silu": 1}


def load(path, inputs, layers, runs=RUNS, atol=1e-4):
    model = onnx.load(path)
    return Case(model, make_feeds(inputs, runs), [value.name for value in model.graph.output], dict(layers), atol=atol)


def export(name, *args, **options):
    return f"torch_{name}", functools.partial(load, EXPORTS / f"{name}.onnx", *args, **options)


cases = dict(
    [
        ("torch_example", functools.partial(load, EXAMPLE, TOKENS, {"Attention": 2, "LayerNorm": 5, "Gelu": 2})),
        export("encoder_script", TOKENS, {"Attention": 2, "LayerNorm": 5, "Gelu": 2}),
        export("encoder_dynamo", TOKENS, {"Attention": 2}),
        export("decoder_cache_script", CACHED, CACHED_DECODER, CACHE_RUNS),
        export("decoder_cache_dynamo", CACHED, CACHED_DECODER, CACHE_RUNS),
        export("decoder_fp16_script", TOKENS, DECODER, atol=0.03),
        export("decoder_fp16_dynamo", TOKENS, DECODER, atol=0.03),
        export("scores_script", TOKENS, {"Attention": 3}),
        export("scores_dynamo", TOKENS, {"Attention": 3}),
        export(
            "convnet_script", PIXELS, {"GroupNorm": 1, "Silu": 1, "HardSwish": 1, "Mish": 1, "Gelu": 1, "L2Norm": 1}
        ),
        export("convnet_dynamo", PIXELS, {"GroupNorm": 1, "Silu": 1, "L2Norm": 1}),
    ]
)
