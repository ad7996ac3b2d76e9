"""Small files that describe huge models are rejected or passed through, within memory and CPU time limits."""

import os
import resource
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import scopefuse
from scopefuse import limits
from scopefuse.formats.tensorflow.protos import DTYPE_CODES, GraphDef
from tests.zoo.claims import infer_main_graph
from tests.zoo.onnx_builder import Graph, gelu

MEMORY, CPU_SECONDS = 1 << 30, 30
FLOAT = DTYPE_CODES["float32"]


def run_with_limits(content, tmp_path, *options):
    """Run the command under resource limits. Exceeding one kills it, which no test accepts."""

    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))

    (path := tmp_path / "model").write_bytes(content if isinstance(content, bytes) else content.SerializeToString())
    command, environment = (
        [sys.executable, "-m", "scopefuse", "fuse", path, *options],
        os.environ | {"OPENBLAS_NUM_THREADS": "1"},
    )
    return subprocess.run(command, preexec_fn=cap, env=environment, capture_output=True, text=True, check=False)


def graph_def(*nodes):
    """Each node is (name, op, inputs, attributes), after a placeholder `x`."""
    model = GraphDef(versions={"producer": 1000})
    for name, op, inputs, attrs in [("x", "Placeholder", [], {"dtype": {"type": FLOAT}}), *nodes]:
        model.node.add(name=name, op=op, input=inputs, attr={"T": {"type": FLOAT}} | attrs)
    return model


def filled(name, *shape):
    tensor = {"dtype": FLOAT, "tensor_shape": {"dim": [{"size": size} for size in shape]}, "float_val": [1.5]}
    return name, "Const", [], {"dtype": {"type": FLOAT}, "value": {"tensor": tensor}}


def onnx_model(nodes, functions=()):
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, [2])]
    graph = helper.make_graph(nodes, "main", inputs, [onnx.ValueInfoProto(name="y")])
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("own", 1)]
    return helper.make_model(graph, opset_imports=opsets, functions=functions)


def calls(depth, fan_out):
    """Function `f{n}` calls `f{n - 1}` several times."""

    def call(level, source, result):
        return helper.make_node(f"f{level}" if level else "Relu", [source], [result], domain="own" if level else "")

    names, opsets = ["x", *(f"t{index}" for index in range(1, fan_out)), "y"], onnx_model([]).opset_import
    bodies = ([call(level, *names[index : index + 2]) for index in range(fan_out)] for level in range(depth))
    functions = [helper.make_function("own", f"f{n}", "x", "y", body, opsets) for n, body in enumerate(bodies, 1)]
    return onnx_model([call(depth, "x", "y")], functions)


def nested_bodies():
    """Encode the bytes directly, since protobuf rejects this depth."""
    from scopefuse.formats.wire import _encode_varint

    def within(tag, content):
        return tag + _encode_varint(len(content)) + content

    graph = b""
    for _ in range(3000):
        graph = within(b"\x0a", within(b"\x2a", within(b"\x32", graph)))
    return b"\x08\x08" + within(b"\x3a", graph)


def unpack(name, count):
    return name, "Unpack", ["x"], {"num": {"i": count}}


REFUSED = {
    "nodes": (
        lambda: graph_def().SerializeToString() + b"\x0a\x00" * (limits.MAX_GRAPH_ENTRIES + 1),
        "entries in one graph",
    ),
    "scope depth": (lambda: graph_def(("a/" * 1_000_000 + "y", "Relu", ["x"], {})), "scopes around a node"),
    "outputs": (lambda: graph_def(unpack("y", 2**40)), "outputs of one node"),
    "outputs of an unknown op": (
        lambda: graph_def(("a", "Mystery", [], {}), ("y", "Relu", ["a:99999999"], {})),
        "outputs of one node",
    ),
    "nested bodies": (nested_bodies, "nest more than"),
    "nested text": (lambda: b"node {" + b'attr { key: "a" value { func {' * 5000, "depth"),
    "nested calls": (lambda: calls(3000, 1), "nest more than"),
    "multiplying calls": (lambda: calls(60, 2), "call contexts"),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_exceeding_a_limit_is_rejected(kind, tmp_path):
    build, cause = REFUSED[kind]
    result = run_with_limits(build(), tmp_path)
    assert result.returncode == 1 and len(result.stderr.splitlines()) == 1, result.stderr[-2000:]
    assert cause in result.stderr


def test_huge_rule_file_is_refused(tmp_path):
    with (rules := tmp_path / "rules.json").open("wb") as sparse:
        sparse.truncate(4 * MEMORY)
    result = run_with_limits(graph_def(), tmp_path, "--rules", rules)
    assert result.returncode == 1 and "the limit for a rule file" in result.stderr


@pytest.mark.parametrize(("limit", "what"), [("MAX_NODES", "nodes"), ("MAX_TENSORS", "tensors")])
@pytest.mark.parametrize("model", [graph_def(*[(f"y{n}", "Relu", ["x"], {}) for n in range(6)]), calls(3, 2)])
def test_counts_cover_the_whole_model(limit, what, model, monkeypatch):
    monkeypatch.setattr(limits, limit, 7)
    scopefuse.fuse(model.SerializeToString())
    monkeypatch.setattr(limits, limit, 6)
    with pytest.raises(scopefuse.ModelError, match=f"more than 6 {what}"):
        scopefuse.fuse(model.SerializeToString())


def repeated(step, start):
    """A layer beside a value to which `step` is applied 200 times."""
    g = Graph()
    x = g.input()
    value = start(g, x)
    for _ in range(200):
        value = step(g, value)
    gelu(g, x)
    model = onnx_model(
        [*g.nodes, helper.make_node("Mystery", [value.name, g.nodes[-1].output[0]], ["y"], domain="own")]
    )
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", "length", 16]))
    return model


def huge_fill_beside_a_layer():
    activation = [("gate", "Sigmoid", ["wide"], {}), ("y", "Mul", ["wide", "gate"], {})]
    return graph_def(filled("ones", 2**20, 2**20), ("wide", "AddV2", ["x", "ones"], {}), *activation)


def huge_fill_within_a_layer():
    scaled = [("scaled", "Mul", ["x", "slope"], {}), ("gate", "Sigmoid", ["scaled"], {})]
    return graph_def(filled("slope", 2**20, 2**20), *scaled, ("y", "Mul", ["x", "gate"], {}))


def norm_of_a_huge_axis():
    """Its fused op would need a scale, of ones."""
    g = Graph()
    x = g.input(shape=(2, 2**31))
    return g.case(x / g.Sqrt(g.ReduceMean(x * x, axes=[-1]) + 1e-5), feeds=[{}]).model


PASSED = {
    "norm of a vast axis": norm_of_a_huge_axis,
    "huge fill beside a layer": huge_fill_beside_a_layer,
    "huge fill within a layer": huge_fill_within_a_layer,
    "empty but vast": lambda: graph_def(filled("y", 0, 2**62, 2**62)),
    "rank of thousands": lambda: graph_def(filled("y", *[1] * 50_000)),
    "squared sizes": lambda: repeated(lambda g, v: v * v + 1, lambda g, x: g.Shape(x)),
    "doubled rank": lambda: repeated(lambda g, v: g.Gather(v, v), lambda g, x: g.constant(np.zeros((1, 1), int))),
    "squared extent": lambda: repeated(
        lambda g, v: g.Reshape(g.Unsqueeze(v, [0]) + g.Unsqueeze(v, [1]), [-1]), lambda g, x: g.constant([1, 2])
    ),
    "huge range": lambda: repeated(lambda g, v: v + v, lambda g, x: g.Range(0, 2**60, 1)),
    "huge ConstantOfShape": lambda: repeated(lambda g, v: v + v, lambda g, x: g.ConstantOfShape([2**30, 2**30])),
    "endless einsum": lambda: repeated(
        lambda g, v: v, lambda g, x: g.Einsum(*[list(range(64))] * 9, equation="a,b,c,d,e,f,g,h,i->")
    ),
}


@pytest.mark.parametrize("kind", PASSED)
def test_a_small_file_with_huge_shapes_stays_within_the_limits(kind, tmp_path):
    result = run_with_limits(PASSED[kind](), tmp_path)
    assert result.returncode == 0, result.stderr[-2000:]
    assert (tmp_path / "model.fused").stat().st_size < 2 * (tmp_path / "model").stat().st_size + 1000


def test_a_pass_cannot_expand_a_huge_fill():
    graph = infer_main_graph(graph_def(filled("ones", 2**20, 2**20), ("y", "Relu", ["ones"], {})).SerializeToString())
    assert graph["ones"].output.facts.fill == 1.5
    with pytest.raises(scopefuse.Refusal, match="would expand to"):
        graph["y"].constant(0)
