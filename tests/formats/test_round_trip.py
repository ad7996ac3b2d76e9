"""Reading and writing a model that has nothing to fuse loses nothing."""

import random

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import scopefuse
from scopefuse.formats.wire import LARGE
from tests.zoo.libraries import tf

# Field 1000 as a number, as bytes, and as a group whose content resembles a tensor's data.
UNKNOWN_FIELDS = (b"\xc0\x3e\x2a", b"\xc2\x3e\x03abc", b"\xc3\x3e\x4a\x02hi\xc4\x3e")


def add_unknown_field(message, rng):
    if rng.random() < 0.3:
        message.MergeFromString(rng.choice(UNKNOWN_FIELDS))
    return message


def generate_array(rng):
    dtype = rng.choice(("float32", "float64", "float16", "int32", "int64", "bool"))
    count = rng.choice((0, 1, 5, LARGE // 4 - 1, LARGE // 4, LARGE + 3))
    return np.random.default_rng(rng.getrandbits(32)).normal(0, 9, count).astype(dtype)


def generate_onnx_tensor(name, rng):
    array = generate_array(rng)
    listed = helper.make_tensor(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape, array)
    return add_unknown_field(rng.choice((listed, numpy_helper.from_array(array, name))), rng)


def generate_onnx_graph(rng, prefix="", outer=()):
    weights = [generate_onnx_tensor(f"{prefix}w{index}", rng) for index in range(rng.randint(1, 3))]
    inputs = [] if outer else [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", None, 3])]
    values, nodes = [*outer, *(item.name for item in inputs + weights)], []
    for index in range(rng.randint(1, 8)):
        name, a, b = f"{prefix}v{index}", rng.choice(values), rng.choice(values)
        choices = [
            ("Add", [a, b], [name], {}),
            ("Clip", [a, "", b], [name], {}),
            ("Constant", [], [name], {"value": generate_onnx_tensor("", rng)}),
            ("Mystery", [a, "", b], [name, "", f"{name}_2"], {"domain": "own", "floats": [0.5], "text": b"\xff"}),
        ]
        if len(prefix) < 6:
            branches = {
                side: generate_onnx_graph(rng, f"{name}{side[0]}", values) for side in ("then_branch", "else_branch")
            }
            choices.append(("If", [a], [name], branches))
        op, input_names, output_names, attrs = rng.choice(choices)
        node = helper.make_node(
            op, input_names, output_names, rng.choice((None, "duplicate", f"a/b/{name}")), "prose", **attrs
        )
        nodes.append(add_unknown_field(node, rng))
        values.append(name)
    declared = [onnx.ValueInfoProto(name=nodes[0].output[0])]
    graph = helper.make_graph(nodes, "graph", inputs, [onnx.ValueInfoProto(name=values[-1])], weights, None, declared)
    return add_unknown_field(graph, rng)


def generate_onnx_model(rng):
    model = helper.make_model(
        generate_onnx_graph(rng), opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid("own", 1)]
    )
    helper.set_model_props(model, {"licence": "none"})
    return add_unknown_field(model, rng)


def generate_graph_def(rng):
    model = tf.GraphDef(versions={"producer": 1000})
    model.node.add(name="x", op="Placeholder", attr={"dtype": {"type": "DT_FLOAT"}})
    for index in range(rng.randint(1, 12)):
        a, b = (rng.choice(model.node).name for _ in range(2))
        op, inputs = rng.choice([("AddV2", [a, f"{b}:0"]), ("Neg", [a, f"^{b}"]), ("Mystery", [a]), ("Const", [])])
        node = model.node.add(name=f"a/b/n{index}", op=op, input=inputs, device=rng.choice(("", "/cpu:0")))
        if op == "Const":
            tensor = tf.make_tensor_proto(array := generate_array(rng))
            if array.dtype == np.float32 and rng.random() < 0.5:
                tensor.ClearField("tensor_content")
                tensor.float_val[:] = array[:-1]
            node.attr["value"].tensor.CopyFrom(add_unknown_field(tensor, rng))
        node.attr["_class"].list.s.append(f"loc:@{a}".encode())
        add_unknown_field(node, rng)
    order = {node.name: rng.random() for node in model.node}
    model.node.sort(key=lambda node: order[node.name])
    return add_unknown_field(model, rng)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("build", [generate_onnx_model, generate_graph_def])
def test_a_random_graph_round_trips(build, seed, tmp_path):
    model = build(random.Random(seed))
    (path := tmp_path / "model").write_bytes(content := model.SerializeToString(deterministic=True))
    scopefuse.fuse(path).save(tmp_path / "out")
    for written in ((tmp_path / "out").read_bytes(), scopefuse.fuse(content).model):
        assert type(model).FromString(written).SerializeToString(deterministic=True) == content


def test_an_unbind_keeps_its_size_input():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]> g (float[2, 3] x) => (float[N] y) {
        one = Constant<value = int64 {1}>()
        parts = SplitToSequence<keepdims = 0>(x, one)
        y = SequenceAt(parts, one) }""")
    assert scopefuse.fuse(model).model == model
