"""Random programs over dynamic sizes: every shape and value that propagation claims is the runtime's."""

import random

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from scopefuse.graph.symbolic_dims import Dim
from tests.zoo import run
from tests.zoo.claims import assert_inference_is_sound, infer_main_graph
from tests.zoo.onnx_builder import Graph

END = 2**63 - 1
SIZES = [(1, 1, 1), (2, 3, 5), (7, 2, 1), (1, 6, 4), (4, 4, 4), (3, 0, 2)]


class Program:
    """Numbers are int64 tensors of one element, and tensors have rank 2. No step can fail at any size."""

    def __init__(self, rng):
        self.rng, self.g = rng, Graph(opset=18)
        self.tensors = [self.g.input("x", ("a", "b")), self.g.input("z", ("c", 4))]
        self.numbers = [self.size() for _ in range(3)]
        for _ in range(25):
            if rng.random() < 0.6:
                self.numbers.append(self.arithmetic())
            else:
                self.tensors.append(self.layout())

    def number(self):
        return self.rng.choice(self.numbers) if self.rng.random() < 0.7 else self.g.constant([self.rng.randint(-3, 5)])

    def size(self):
        return self.g.Gather(self.g.Shape(self.rng.choice(self.tensors)), [self.rng.choice((0, 1, -1))])

    def arithmetic(self):
        g, rng, a, b = self.g, self.rng, self.number(), self.number()
        divisor = rng.choice([lambda: g.constant([rng.choice((2, 3, -2))]), lambda: g.Add(self.size(), [1])])

        def through_float():
            pair = g.Concat(g.Cast(a, to=TensorProto.FLOAT), np.float32([rng.choice((2.5, -1.5))]), axis=0)
            return g.Gather(g.Cast(pair * rng.choice((1.0, 2.0, 0.5)), to=TensorProto.INT64), [rng.randrange(2)])

        steps = [
            self.size,
            self.size,
            through_float,
            lambda: g.op(rng.choice(("Add", "Sub", "Max", "Min")), a, b),
            lambda: g.op(rng.choice(("Add", "Sub", "Mul")), self.size(), rng.choice((self.size(), [2]))),
            lambda: g.op(rng.choice(("Div", "Mod")), a, divisor()),
            lambda: g.op(rng.choice(("Neg", "Abs")), a),
            lambda: g.Where(g.op(rng.choice(("Equal", "Less", "Greater")), a, b), self.number(), self.number()),
            lambda: g.op(rng.choice(("ReduceSum", "ReduceProd")), g.Shape(rng.choice(self.tensors))),
            lambda: g.Shape(g.Range(g.Squeeze(a, [0]), g.Squeeze(b, [0]), rng.choice((1, 1, -1, 2)))),
        ]
        return rng.choice(steps)()

    def layout(self):
        g, rng, x, axis = self.g, self.rng, self.rng.choice(self.tensors), self.rng.randrange(2)

        def bound():
            return rng.choice((self.number(), self.number(), [0], [END], [-END]))

        def rows():
            return g.Reshape(x, g.Concat(g.Unsqueeze(g.Size(x), [0]), [1], axis=0), allowzero=1)

        steps = [
            rows,
            lambda: g.Slice(x, bound(), bound(), [axis], [rng.choice((1, 1, 1, 2, -1))]),
            lambda: g.Slice(x, bound(), bound(), [axis]),
            lambda: g.Concat(x, x, axis=axis),
            lambda: g.Transpose(x),
            lambda: g.Tile(x, [1, 2]),
            lambda: g.Pad(x, [0, 1, 2, 0]),
            lambda: g.ConstantOfShape(g.Concat(self.size(), g.Abs(self.number()), axis=0)),
            lambda: g.Expand(g.ReduceSum(x, [1]), g.Concat([1], self.size(), axis=0)),
        ]
        return rng.choice(steps)()


@pytest.mark.parametrize("batch", range(8))
def test_inference_is_sound_at_every_size(batch):
    dynamic = 0
    for seed in range(batch * 10, batch * 10 + 10):
        program = Program(random.Random(seed))
        model = program.g.case(program.g.Identity(program.tensors[0]), feeds=[{}]).model
        graph = infer_main_graph(model)
        inner = [port for node in graph.sorted() if node.inputs for port in node.outputs if port.name != "y"]
        model.graph.output.extend(onnx.ValueInfoProto(name=port.name) for port in inner)
        for a, b, c in SIZES:
            feed = {"x": np.ones((a, b), np.float32), "z": np.ones((c, 4), np.float32)}
            arrays = {node.output: feed[node.output.name] for node in graph.inputs}
            assert_inference_is_sound(
                arrays | dict(zip(inner, run(model, feed, [port.name for port in inner]), strict=True))
            )
        values = [item for port in inner if port.facts.value is not None for item in port.facts.value.flat]
        dynamic += sum(isinstance(item, Dim) for item in values)
    assert dynamic > 100, "claiming nothing would be sound too"


@pytest.mark.parametrize("name", ["length", "varying", "element"])
def test_name_of_a_dimension_has_no_effect_in_a_loop(name):
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 17]>
        g (float[{name}, 8] x, int64 count) => (float[?, 8] y) {{
            [loop] y = Loop(count, "", x) <body = b (int64 i, bool c, float[?, 8] h) => (bool d, float[?, 8] next) {{
                d = Identity(c)
                next = Tanh(h)
            }}>
        }}""")
    loop = infer_main_graph(model)["loop"]
    assert loop.output.shape == loop.inputs[2].shape
