import math

import numpy as np
import pytest

from scopefuse.api import open_model
from scopefuse.registry import Registry
from scopefuse_nn.attention.intervals import infer_interval
from tests.zoo.onnx_builder import Graph


def fill(g, value):
    return g.Where(g.input("keep", [4, 4], bool), 0.0, value)


@pytest.mark.parametrize(
    "build, expected",
    [
        (lambda g: g.Transpose(fill(g, -9.0)), (-9, 0)),
        (lambda g: (1.0 - g.Cast(g.input("keep", [4], bool), to=1)) * -1e4, (-1e4, 0)),
        (lambda g: g.Neg(fill(g, 4.0)) / 2.0 + 1.0, (-1, 1)),
        (lambda g: g.Trilu(fill(g, -2.0) - 1.0), (-3, 0)),
        (lambda g: g.ScatterND(fill(g, -2.0), np.array([[0, 0]]), np.float32([7])), (-2, 7)),
        (lambda g: g.Sqrt(g.ReduceSumSquare(g.input("x", [4])) + 4.0), (2, math.inf)),
        (lambda g: g.Cast(g.input("n", [4], np.int8) + np.int8(1), to=1), (-128, 127)),
        # Zero times infinity is NaN.
        (lambda g: fill(g, -np.inf) * fill(g, 1.0), (-math.inf, math.inf)),
        (lambda g: g.Pad(fill(g, -2.0), [0, 0, 1, 1], 5.0), (-math.inf, math.inf)),
        (lambda g: g.Log(fill(g, 1.0)), (-math.inf, math.inf)),
    ],
)
def test_bounds(build, expected):
    g = Graph()
    model = open_model(g.case(build(g), feeds=[{}]).model, Registry([], []))
    assert infer_interval(model.builder(model.main), model.main.outputs[0]) == expected
