"""Time fused models against their originals in a default TensorFlow session.

    python -m tests.benchmarks.tensorflow_runtime [MODEL...]

Runs alternate, so that timing noise affects both sides equally. A second session of the original measures it.
"""

import argparse
import statistics
import time
from contextlib import ExitStack

import numpy as np

import scopefuse
from tests.zoo.libraries import Lazy, freezing, keras, tf

tf2 = Lazy("tensorflow")
SHAPE = (8, 64, 128)


def transformer(x):
    layers = keras.layers
    for _ in range(4):
        h = layers.LayerNormalization(epsilon=1e-6)(x)
        x = x + layers.MultiHeadAttention(4, 32)(h, h)
        x = x + layers.Dense(128)(layers.Dense(512, "gelu")(layers.LayerNormalization(epsilon=1e-6)(x)))
    return x


def convolutional(x):
    layers = keras.layers
    for _ in range(6):
        x = layers.Activation("hard_swish")(layers.BatchNormalization()(layers.Conv1D(128, 3, padding="same")(x)))
    return x


def recurrent(x):
    return keras.layers.GRU(128)(keras.layers.LSTM(128, return_sequences=True)(x))


# Each model, and whether its loops are lowered to v1 frames.
MODELS = {
    "transformer": (transformer, False),
    "convolutional": (convolutional, False),
    "recurrent": (recurrent, False),
    "recurrent_frames": (recurrent, True),
}


def frozen(build, lower):
    """A GraphDef with its input's and its output's names."""
    x = keras.Input(SHAPE[1:])
    model = keras.Model(x, build(x))
    traced = tf2.function(lambda x: model(x)).get_concrete_function(tf2.TensorSpec((None, *SHAPE[1:])))
    function = freezing.convert_variables_to_constants_v2(traced, lower_control_flow=lower)
    return function.graph.as_graph_def(), function.inputs[0].name, function.outputs[0].name


def runner(graph_def, feed, fetch, sessions):
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
    session = tf.Session(graph=graph)
    sessions.callback(session.close)
    return lambda: session.run(fetch, feed)


def median_times(runners, rounds):
    times = [[] for _ in runners]
    for number in range(rounds):
        for at in np.roll(range(len(runners)), number):
            start = time.perf_counter()
            runners[at]()
            times[at].append(time.perf_counter() - start)
    return [statistics.median(each) for each in times]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--rounds", type=int, default=60)
    arguments = parser.parse_args()
    print(f"{'model':18}{'layers':>7}{'original':>11}{'fused':>8}{'noise':>8}")
    for name in arguments.models or MODELS:
        original, x, y = frozen(*MODELS[name])
        fused, report = scopefuse.fuse(original, outputs=[y])
        feed = {x: np.random.default_rng(0).standard_normal(SHAPE, np.float32)}
        with ExitStack() as sessions:
            runners = [runner(each, feed, y, sessions) for each in (original, fused, original)]
            expected, actual, _ = (run() for run in runners)
            np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3)
            before, after, again = median_times(runners, arguments.rounds)
        print(f"{name:18}{len(report.fusions):7}{before * 1e3:8.1f} ms{after / before:7.2f}x{again / before:7.2f}x")


if __name__ == "__main__":
    main()
