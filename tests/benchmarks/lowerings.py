"""Time each norm, activation and recurrent lowering against the nodes that it replaces, in a default session.

    python -m tests.benchmarks.lowerings [NAME_SUBSTRING ...]

Prints the ratio of the best CPU times on one thread, and exits with status 1 if one exceeds `MAX_RATIO`.
"""

import sys
import time
from dataclasses import replace
from functools import partial
from itertools import product

import scopefuse
from tests.benchmarks.measure import header, row
from tests.plugins.differential import ONNX_TARGETS, LoweringCase, create_session
from tests.plugins.nn import lowering_cases as nn
from tests.plugins.rnn import lowering_cases as rnn

MAX_RATIO = 1.08
TIMER_NOISE_SECONDS = 1e-6
SECONDS_PER_CELL = 0.1
SEQUENCES = [(1, 1, 768), (1, 128, 768), (8, 512, 32)]
IMAGES = [(1, 3, 128, 128), (1, 16, 64, 64), (1, 64, 56, 56), (4, 64, 7, 7), (4, 512, 7, 7)]
INNER_AXIS_SHAPES = [(1, 2, 128), (8, 2, 16), (1, 1000, 2), (256, 2, 4), (50_000, 2, 4), (16, 1000, 4)]
STATES = [(1, 32), (1, 256), (4, 128), (32, 128)]
RECURRENT_FORMS = [
    *((kind, kind, {}) for kind in rnn.GATE_COUNTS),
    ("GRU, reset first", "GRU", {"resets_first": True}),
    ("LSTM, Relu", "LSTM", {"candidate": "Relu"}),
]


def measure_best_times(sessions, feed, seconds=SECONDS_PER_CELL):
    """Return the best CPU time of each session, in alternating runs."""
    best, deadline, round_count = [float("inf")] * len(sessions), time.thread_time() + seconds, 0
    while round_count < 5 or time.thread_time() < deadline:
        round_count += 1
        for index, session in enumerate(sessions):
            start = time.thread_time()
            session.run(None, feed)
            best[index] = min(best[index], time.thread_time() - start)
    return best


def generate_cases():
    """The batch is dynamic, as are the spatial axes of an image."""

    def create_case(name, op, build, **sizes):
        return LoweringCase(name, op, build, sizes=sizes, dtypes=nn.NARROW)

    norms = {"LayerNorm": (nn.standardize, "scale bias"), "RMSNorm": (nn.divide_by_rms, "scale")}
    for batch, length, width in SEQUENCES:
        shape = ["b", "t", width]
        create = partial(create_case, b=batch, t=length)
        for op, (normalize, weights) in norms.items():
            yield create(op, op, partial(nn.build_norm, normalize, shape, [-1], (width,), weights))
            yield create(f"{op}, widened", op, partial(nn.build_widened_norm, normalize, shape, weights))
            yield create(f"{op} of a sum", op, partial(nn.build_skip_norm, normalize, shape, weights))
        yield create("Softmax", "Softmax", partial(nn.build_softmax, shape, -1))
        for name in nn.ACTIVATIONS:
            yield create(name, "", partial(nn.build_activation, name, shape))
        for name in ("gelu", "tanh_gelu"):
            yield create(f"{name} with bias", "", partial(nn.build_activation, name, shape, has_bias=True))
    for batch, channels, height, width in IMAGES:
        create = partial(create_case, b=batch, h=height, w=width)
        first, last, per_channel = ["b", channels, "h", "w"], ["b", "h", "w", channels], (channels, 1, 1)
        for op, (normalize, weights) in norms.items():
            yield create(f"{op} over channels", op, partial(nn.build_norm, normalize, first, [1], per_channel, weights))
        build = partial(nn.build_norm, nn.standardize)
        yield create("LayerNorm over an image", "LayerNorm", partial(build, last, [1, 2, 3], (channels,), "scale bias"))
        for layout, shape, axes, weight in (("NCHW", first, [2, 3], per_channel), ("NHWC", last, [1, 2], (channels,))):
            yield create(f"InstanceNorm, {layout}", "InstanceNorm", partial(build, shape, axes, weight, "scale bias"))
            yield create(
                f"BatchNorm, {layout}", "BatchNorm", partial(nn.build_batch_norm, shape, weight, is_folded=True)
            )
        yield create("GroupNorm", "GroupNorm", partial(nn.build_group_norm, first, min(channels, 32)))
        yield create("Softmax over channels", "Softmax", partial(nn.build_softmax, first, 1))
    for shape in INNER_AXIS_SHAPES:
        yield create_case("Softmax over an inner axis", "Softmax", partial(nn.build_softmax, list(shape), 1))
    yield replace(create_case("Mish at opset 18", "Mish", partial(nn.build_activation, "mish", SEQUENCES[1])), opset=18)
    for (name, kind, options), step_count, (batch, size) in product(RECURRENT_FORMS, (1, 16), STATES):
        for batch_dim in ("b", batch) if step_count > 1 or kind != "RNN" else ():
            build = partial(rnn.build_layer, kind, step_count, input_size=size, hidden_size=size, **options)
            yield create_case(
                f"{name}, {step_count} steps, batch {batch_dim}", kind, partial(build, batch=batch_dim), b=batch
            )


def main(substrings):
    header("layer", "input", "dtype", "original (µs)", *ONNX_TARGETS)
    worst = 0.0
    for case in generate_cases():
        for dtype in case.dtypes if any(part in case.name for part in substrings or [""]) else ():
            model, inputs = case.create_model(dtype)
            feed = case.create_feed(inputs, case.sizes)
            results = [scopefuse.fuse(model, target=target) for target in ONNX_TARGETS]
            models = [model, *(result.model for result in results)]
            sessions = [create_session(each.SerializeToString(), optimize=True) for each in models]
            original, *times = measure_best_times(sessions, feed)
            cells = []
            for target, result, seconds in zip(ONNX_TARGETS, results, times, strict=True):
                is_lowered = any(fusion.became == target for fusion in result.report.fusions)
                worst = max(worst, (seconds - TIMER_NOISE_SECONDS) / original * is_lowered)
                cells.append(f"{seconds / original:.2f}" if is_lowered else "not lowered")
            row(case.name, list(next(iter(feed.values())).shape), dtype, f"{original * 1e6:.0f}", *cells)
    print(f"\nBeyond the timer's noise, the worst ratio is {worst:.2f}.")
    return int(worst > MAX_RATIO)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
