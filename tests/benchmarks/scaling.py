"""Whether ten times the nodes costs about ten times the time, for graphs of several shapes.

python -m tests.benchmarks.scaling [SHAPE ...]
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from onnx import TensorProto, helper, numpy_helper, save

from tests.benchmarks.measure import SCOPEFUSE, cost, header, row

LAYER_NODES = 10
OPSETS = [helper.make_opsetid("", 14), helper.make_opsetid("layers", 1)]


def layer(prefix, x, y, epsilon=1e-5):
    """A LayerNorm and a matrix product."""
    steps = [
        ("Constant", [], {"value": numpy_helper.from_array(np.float32(epsilon))}),
        ("ReduceMean", [x], {"axes": [-1]}),
        ("Sub", [x, 1], {}),
        ("Mul", [2, 2], {}),
        ("ReduceMean", [3], {"axes": [-1]}),
        ("Add", [4, 0], {}),
        ("Sqrt", [5], {}),
        ("Div", [2, 6], {}),
        ("Mul", [7, "scale"], {}),
        ("MatMul", [8, "kernel"], {}),
    ]
    names = [*(f"{prefix}{index}" for index in range(len(steps) - 1)), y]
    return [
        helper.make_node(
            op, [names[i] if isinstance(i, int) else i for i in inputs], [name], f"{prefix}{op}{k}", **attrs
        )
        for k, ((op, inputs, attrs), name) in enumerate(zip(steps, names, strict=True))
    ]


def stack(count, prefix, epsilon=lambda index: 1e-5):
    return [node for i in range(count) for node in layer(prefix(i), f"x{i}", f"x{i + 1}", epsilon(i))], []


def chain(count):
    ops = ("Tanh", "Sigmoid", "Exp", "Neg", "Sqrt")
    names = ["x0", *(f"t{i}" for i in range(count * LAYER_NODES - 1)), f"x{count}"]
    return [helper.make_node(ops[i % 5], [names[i]], [name], f"chain/{name}") for i, name in enumerate(names[1:])], []


def functions(count):
    inputs = ["x", "scale", "kernel"]
    bodies = [
        helper.make_function("layers", f"F{i}", inputs, ["y"], layer("n", "x", "y"), OPSETS) for i in range(count)
    ]
    calls = [
        helper.make_node(f"F{i}", [f"x{i}", *inputs[1:]], [f"x{i + 1}"], f"layer{i}/call", domain="layers")
        for i in range(count)
    ]
    return calls, bodies


SHAPES = {
    "repeated": lambda count: stack(count, lambda i: f"layer{i}/norm/"),
    "different": lambda count: stack(count, lambda i: f"layer{i}/norm/", lambda i: 1e-5 * (1 + i / count)),
    "flat": lambda count: stack(count, lambda i: f"n{i}_"),
    "chain": chain,
    "functions": functions,
}


def write(path, shape, count):
    nodes, bodies = SHAPES[shape](count)
    rng = np.random.default_rng(0)
    shapes = {"scale": 16, "kernel": (16, 16)}
    weights = [numpy_helper.from_array(rng.normal(size=size).astype(np.float32), name) for name, size in shapes.items()]
    ends = [[helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, ["b", "s", 16])] for i in (0, count)]
    graph = helper.make_graph(nodes, shape, *ends, weights)
    save(helper.make_model(graph, opset_imports=OPSETS, functions=bodies, ir_version=8), path)


def main(shapes):
    header("graph", "20,000 nodes", "200,000 nodes", "ratio")
    with TemporaryDirectory() as directory:
        for shape in shapes or SHAPES:
            costs = []
            for nodes in (20_000, 200_000):
                write(path := Path(directory, "model.onnx"), shape, nodes // LAYER_NODES)
                costs.append(cost(SCOPEFUSE, "fuse", path, repeats=3 if nodes < 100_000 else 1))
            row(shape, *costs, f"{costs[1].seconds / costs[0].seconds:.1f}")


if __name__ == "__main__":
    main(sys.argv[1:])
