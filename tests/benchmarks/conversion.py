"""`scopefuse convert` beside plain tf2onnx: the cost of converting, and the speed of the result in onnxruntime.

    python -m tests.benchmarks.conversion [MODEL...]

Both convert the same frozen Keras 3 graph. The runs alternate, so that timing noise affects both sides equally.
"""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from tests.benchmarks.measure import SCOPEFUSE, cost, header, row
from tests.benchmarks.tensorflow_runtime import median_times, tf2
from tests.zoo.libraries import freezing, keras, ort


def encoder(x):
    layers = keras.layers
    for _ in range(12):
        x = layers.LayerNormalization(epsilon=1e-6)(x + layers.MultiHeadAttention(12, 64)(x, x))
        # tf2onnx cannot convert the exact GELU.
        hidden = layers.Dense(3072, lambda h: keras.activations.gelu(h, approximate=True))(x)
        x = layers.LayerNormalization(epsilon=1e-6)(x + layers.Dense(768)(hidden))
    return x


def gru(x):
    return keras.layers.GRU(64)(keras.layers.GRU(64, return_sequences=True)(x))


def lstm(x):
    return keras.layers.Bidirectional(keras.layers.LSTM(128, return_sequences=True))(x)


def mobilenet(x):
    return keras.applications.MobileNetV3Small(x.shape[1:], weights=None, include_top=False)(x)


def efficientnet(x):
    return keras.applications.EfficientNetB0(input_shape=x.shape[1:], weights=None, include_top=False)(x)


def resnet(x):
    return keras.applications.ResNet50V2(input_shape=x.shape[1:], weights=None, include_top=False)(x)


def conv1d(x):
    layers = keras.layers
    for _ in range(6):
        x = layers.Activation("silu")(layers.BatchNormalization()(layers.Conv1D(128, 3, padding="same")(x)))
        x = layers.BatchNormalization()(layers.Dense(128)(x))
    return x


MODELS = {
    "encoder": (encoder, (128, 768)),
    "gru": (gru, (128, 64)),
    "lstm": (lstm, (128, 64)),
    "mobilenet": (mobilenet, (224, 224, 3)),
    "efficientnet": (efficientnet, (224, 224, 3)),
    "resnet": (resnet, (224, 224, 3)),
    "conv1d": (conv1d, (512, 128)),
}


def write_frozen(build, shape, path):
    keras.utils.set_random_seed(0)
    x = keras.Input(shape)
    model, random = keras.Model(x, build(x)), np.random.default_rng(0)
    # Fresh biases and scales are zeros and ones, which a converter would drop.
    for weight in model.weights:
        if len(weight.shape) == 1 and weight.dtype == "float32":
            weight.assign(weight + random.uniform(0, 0.1, weight.shape).astype("float32"))
    traced = tf2.function(lambda x: model(x)).get_concrete_function(tf2.TensorSpec((None, *shape)))
    frozen = freezing.convert_variables_to_constants_v2(traced, lower_control_flow=False)
    path.write_bytes(frozen.graph.as_graph_def().SerializeToString())


def runner(path, x):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda: session.run(None, {"x:0": x})[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--repeats", type=int, default=1, help="of each conversion")
    parser.add_argument("--rounds", type=int, default=40, help="of each run")
    arguments = parser.parse_args()
    header("model", "tf2onnx", "scopefuse", "faster", "less memory", "tf2onnx's runs in", "ours runs in", "faster")
    for name in arguments.models or MODELS:
        build, shape = MODELS[name]
        with TemporaryDirectory() as directory:
            model, tf2onnx_path, scopefuse_path = (
                Path(directory, file) for file in ("model.pb", "theirs.onnx", "ours.onnx")
            )
            write_frozen(build, shape, model)
            ends = "--inputs", "x:0", "--outputs", "Identity:0"
            plain = sys.executable, "-m", "tf2onnx.convert", "--graphdef", model, "--output", tf2onnx_path, *ends
            before = cost(*plain, repeats=arguments.repeats)
            after = cost(SCOPEFUSE, "convert", model, "-o", scopefuse_path, *ends, repeats=arguments.repeats)
            x = np.random.default_rng(0).standard_normal((1, *shape), np.float32)
            runners = [runner(path, x) for path in (tf2onnx_path, scopefuse_path)]
        expected, actual = (run() for run in runners)
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4 * np.abs(expected).max())
        slow, fast = median_times(runners, arguments.rounds)
        ratios = (f"{a / b:.1f}x" for a, b in zip(before, after, strict=True))
        row(name, before, after, *ratios, f"{slow * 1e3:.2f} ms", f"{fast * 1e3:.2f} ms", f"{slow / fast:.2f}x")


if __name__ == "__main__":
    main()
