"""Whether peak memory grows with the weights. Needs 10 GB of disk.

python -m tests.benchmarks.memory DIRECTORY
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx

from tests.benchmarks.measure import SCOPEFUSE, header, once, row
from tests.zoo.libraries import tf
from tests.zoo.onnx_builder import Graph, layer_norm

WIDTH = 4096
KERNEL = np.linspace(-1, 1, WIDTH * WIDTH, dtype=np.float32).reshape(WIDTH, WIDTH)  # 64 MiB


def external_data(directory, layers=48):
    g = Graph(opset=14)
    x = g.input("x", ["batch", WIDTH])
    for index in range(layers):
        x = layer_norm(g, x, f"norm_{index}", weights=(g.weight(f"s{index}", (WIDTH,)), 0.5))
        x = x @ g.weight(f"kernel_{index}", (1, 1))
    model = g.case(x, feeds=[{}]).model
    model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
    with (directory / "weights").open("wb") as file:
        for tensor in (tensor for tensor in model.graph.initializer if tensor.name.startswith("kernel")):
            tensor.dims[:] = KERNEL.shape
            onnx.external_data_helper.set_external_data(tensor, "weights", file.tell(), file.write(KERNEL.data))
            tensor.ClearField("raw_data")
    (path := directory / "model.onnx").write_bytes(model.SerializeToString())
    return path


def tensorflow_stack(layers, weight):
    x = tf.placeholder(tf.float32, [None, WIDTH], "x")
    for _ in range(layers):
        mean, variance = tf.nn.moments(x, [-1], keepdims=True)
        x = tf.nn.batch_normalization(x, mean, variance, KERNEL[0], KERNEL[1], 1e-5) @ weight()
    return x


def frozen_graph(directory):
    with tf.Graph().as_default() as graph:
        tensorflow_stack(23, lambda: tf.constant(KERNEL))
    (path := directory / "model.pb").write_bytes(graph.as_graph_def().SerializeToString())
    return path


def saved_model(directory):
    with tf.Graph().as_default() as graph, tf.Session() as session:
        y = tensorflow_stack(48, lambda: tf.Variable(tf.random.normal(KERNEL.shape)))
        session.run(tf.global_variables_initializer())
        tf.saved_model.simple_save(session, str(directory / "model"), {"x": graph.get_tensor_by_name("x:0")}, {"y": y})
    return directory / "model"


def main(parent):
    header("model", "size", "whole process")
    for build in (external_data, frozen_graph, saved_model):
        with TemporaryDirectory(dir=parent) as directory:
            path = build(Path(directory))
            size = sum(file.stat().st_size for file in Path(directory).rglob("*"))
            row(build.__name__.replace("_", " "), f"{size / 2**30:.1f} GiB", once(SCOPEFUSE, "fuse", path))


if __name__ == "__main__":
    main(sys.argv[1])
