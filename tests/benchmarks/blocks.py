"""What each block pass gains in onnxruntime on the CPU: python -m tests.benchmarks.blocks

The ratio is the time with the pass over the time without it, both under `--target onnxruntime`, on one thread.
"""

import statistics
import time

import numpy as np

import scopefuse
from scopefuse.testing import build
from tests.benchmarks import measure
from tests.zoo.data import noise
from tests.zoo.libraries import ort

ROUND_COUNT = 15


def create_weight(name, *shape):
    return noise(name, shape, shape[0] ** -0.5)


def apply_attention(x, width=2048, heads=32):
    def project(name):
        return (x @ create_weight(name, width, width)).reshape(1, -1, heads, width // heads).transpose(0, 2, 1, 3)

    probabilities = (project("q") @ project("k").transpose(0, 1, 3, 2)).native("Softmax")
    return (probabilities @ project("v")).transpose(0, 2, 1, 3).reshape(1, -1, width)


def apply_gated_mlp(x, width=2048, hidden=5632):
    gate = x @ create_weight("gate", width, hidden)
    return (gate * gate.sigmoid() * (x @ create_weight("up", width, hidden))) @ create_weight("down", hidden, width)


def apply_embedding(x, width=768):
    indices = abs(x).astype("int64")
    terms = [x.constant(create_weight(str(rows), rows, width)).native("Gather", indices) for rows in (30522, 512, 16)]
    return sum(terms[1:], terms[0]).native("LayerNormalization", noise("scale", (width,)), noise("bias", (width,)))


def apply_conv_batch_norm(x, channels=128):
    vectors = [abs(noise(name, (channels,))) + 0.5 for name in ("scale", "bias", "mean", "variance")]
    y = x.native("Conv", create_weight("kernel", channels, channels, 3, 3), pads=[1] * 4)
    return y.native("BatchNormalization", *vectors).relu()


CASES = [
    *(("qkv_projection", apply_attention, (1, length, 2048)) for length in (1, 128)),
    *(("gated_mlp", apply_gated_mlp, (1, length, 2048)) for length in (1, 128)),
    *(("embed_layer_norm", apply_embedding, shape) for shape in ((1, 16), (8, 512))),
    ("conv_batch_norm", apply_conv_batch_norm, (1, 128, 28, 28)),
]


def measure_ratio(pass_name, function, shape):
    model, options = build(function, x=shape), ort.SessionOptions()
    options.intra_op_num_threads = 1
    variants = [scopefuse.fuse(model, target="onnxruntime", **{key: [pass_name]}) for key in ("enable", "disable")]
    assert any(
        fusion.pass_name == pass_name and fusion.became == "onnxruntime" for fusion in variants[0].report.fusions
    )
    sessions = [ort.InferenceSession(variant.model.SerializeToString(), options) for variant in variants]
    feed, ratios = {"x": noise("x", shape)}, []
    for _ in range(ROUND_COUNT):
        durations = []
        for session in sessions:
            start = time.thread_time()
            for _ in range(int(np.clip(2**18 // np.prod(shape), 1, 8))):
                session.run(None, feed)
            durations.append(time.thread_time() - start)
        ratios.append(durations[0] / durations[1])
    return statistics.median(ratios)


if __name__ == "__main__":
    measure.header("pass", "input", "time ratio")
    for pass_name, function, shape in CASES:
        measure.row(pass_name, shape, f"{measure_ratio(pass_name, function, shape):.2f}")
