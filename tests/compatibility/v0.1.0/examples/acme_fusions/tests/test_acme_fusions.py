"""These run against the installed plugin."""

import subprocess
import sys

import numpy as np
import pytest
from acme_fusions import Cube, GatedTanh, snake

import scopefuse
from scopefuse.testing import assert_fuses, assert_refuses, assert_refuses_lookalikes, build, name_scope

ALPHA = np.linspace(0.5, 2, 16).reshape(1, 16, 1)
AUDIO = ("batch", 16, "time")
each_format = pytest.mark.parametrize("format", ["onnx", "tensorflow"])


def snake_layer(x):
    alpha = x.constant(ALPHA)
    return x + (alpha + 1e-9).reciprocal() * (alpha * x).sin() ** 2


@name_scope("gate")
def gate(a, b):
    return a.tanh() * b.sigmoid()


def test_the_command_lists_the_passes_with_their_distribution():
    listing = subprocess.check_output([sys.executable, "-m", "scopefuse", "passes"], text=True)
    ours = [line.split()[0] for line in listing.splitlines() if "acme-fusions 1.0.0" in line]
    assert ours == ["snake", "gated_tanh", "cube"]


@each_format
def test_fuse_finds_the_plugin_by_itself(format):
    model = build(lambda x: gate(snake_layer(x), x) ** 3, format, x=AUDIO)
    assert scopefuse.fuse(model).report.counts == {"Snake": 1, "GatedTanh": 1, "Cube": 1}


@each_format
def test_snake(format):
    model = build(snake_layer, format, x=AUDIO)
    (result,) = assert_fuses(snake, model)
    assert result.attrs == {"epsilon": pytest.approx(1e-9)}
    assert_refuses_lookalikes(snake, model)


@each_format
def test_gate(format):
    assert_fuses(GatedTanh, build(gate, format, a=AUDIO, b=AUDIO), count=1)
    other = build(lambda a, b: (a.tanh() * b, b.sigmoid()), format, a=AUDIO, b=AUDIO)
    assert_refuses(GatedTanh, other, because="multiplies something else")


def test_inner_nodes_replace_the_members():
    model = build(lambda x: x**3, x=AUDIO)
    assert_fuses(Cube, model)
    assert [node.op_type for node in scopefuse.fuse(model).model.graph.node] == ["Mul", "Mul"]


@pytest.mark.parametrize(("dtype", "domain"), [("float32", "com.acme"), ("float64", "scopefuse")])
def test_the_kernel_serves_float32_and_a_function_the_rest(dtype, domain):
    fused = scopefuse.fuse(build(snake_layer, x=AUDIO, dtype=dtype), target="acme").model
    assert [node.domain for node in fused.graph.node if node.op_type == "Snake"] == [domain]
