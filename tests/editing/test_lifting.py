"""Lifting, against TensorFlow's own `lift_to_graph` and the runtimes."""

import numpy as np
import onnx
import pytest

from scopefuse import GraphError, fuse
from scopefuse.testing import build
from scopefuse.toolkit import Editor
from tests.zoo import run
from tests.zoo.libraries import Lazy, tf

lifting = Lazy("tensorflow.python.eager.lift_to_graph")
X = np.linspace(-1, 1, 6, dtype="float32").reshape(2, 3)
each_format = pytest.mark.parametrize("format", ["onnx", "tensorflow"])


@pytest.fixture(scope="module")
def create_source_graph():
    with tf.Graph().as_default() as graph:
        x, other = (tf.placeholder("float32", [None, 3], name) for name in ("x", "other"))
        gain = tf.placeholder_with_default(2.0, [], "gain")
        with tf.device("/cpu:0"):
            hidden = tf.tanh(x * gain, "hidden")
        with tf.control_dependencies([tf.no_op("first"), x.op]), tf.colocate_with(other):
            tf.add(hidden, 1.0, "y")
        tf.multiply(other, hidden, "unrelated")
    return graph


def describe_edges(graph_def):
    return {n.name: (n.op, sorted(n.input), n.device, "_class" in n.attr) for n in graph_def.node if n.op != "Const"}


def test_the_copy_matches_lift_to_graph(create_source_graph):
    tensorflow_copy = tf.Graph()
    lifting.lift_to_graph([create_source_graph.get_tensor_by_name("y:0")], tensorflow_copy, add_sources=True)
    editor, editor_copy = Editor.open(create_source_graph.as_graph_def()), Editor.new("tensorflow")
    lifted = editor_copy.lift([editor.graph["y"].output], origin=editor, add_sources=True)
    editor_copy, tensorflow_copy = (
        describe_edges(message := editor_copy.to_message()),
        describe_edges(tensorflow_copy.as_graph_def()),
    )
    assert editor_copy.pop("gain")[0] == tensorflow_copy.pop("gain")[0] == "PlaceholderWithDefault"
    assert editor_copy == tensorflow_copy
    assert lifted[editor.graph["hidden"]].output is lifted[editor.graph["hidden"].output]
    np.testing.assert_allclose(run(message, {"x:0": X}, ["y:0"])[0], np.tanh(2 * X) + 1, rtol=1e-6)


def test_an_undeclared_source_is_rejected_as_in_tensorflow(create_source_graph):
    with pytest.raises(Exception, match="depends transitively on placeholder"):
        lifting.lift_to_graph(
            [create_source_graph.get_tensor_by_name("unrelated:0")],
            tf.Graph(),
            sources=[create_source_graph.get_tensor_by_name("x:0")],
        )
    editor, new = Editor.open(create_source_graph.as_graph_def()), Editor.new("tensorflow")
    graph = editor.graph
    with pytest.raises(GraphError, match="x -> mul -> hidden -> unrelated"):
        new.lift([graph["unrelated"]], [graph["other"].output], origin=editor, disallowed=[graph["x"]])
    with pytest.raises(GraphError, match="depends on the input other"):
        new.lift([graph["unrelated"]], [graph["hidden"].output], origin=editor)
    assert not new.graph.nodes


def test_the_ancestors_of_an_interior_source_are_not_copied(create_source_graph):
    editor = Editor.open(create_source_graph.as_graph_def())
    extracted = editor.extract([editor.graph["unrelated"].output], [editor.graph["hidden"].output]).to_message()
    assert {n.name: n.op for n in extracted.node} == {
        "hidden": "Placeholder",
        "other": "Placeholder",
        "unrelated": "Mul",
    }


def test_a_loop_is_copied_with_its_cycle():
    tf.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph:
            x = tf.placeholder("float32", [2, 3], "x")
            tf.identity(tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, y * 2), (0, x))[1], "y")
    finally:
        tf.enable_control_flow_v2()
    editor = Editor.open(graph.as_graph_def())
    extracted = editor.extract([editor.graph["y"].output]).to_message()
    assert sum(node.op == "NextIteration" for node in extracted.node) == 2
    np.testing.assert_array_equal(run(extracted, {"x:0": X}, ["y:0"])[0], X * 8)


def evaluate(editor, **feeds):
    message, suffix = editor.to_message(), ":0" * (editor.format == "tensorflow")
    if not suffix:
        onnx.checker.check_model(message, full_check=True)
    return run(message, {name + suffix: value for name, value in feeds.items()}, ["y" + suffix])[0]


@each_format
def test_large_weights_and_functions_move_to_another_model(format, tmp_path):
    weight = np.random.default_rng(0).normal(size=(3, 40_000)).astype("float32")
    fuse(build(lambda x: (x * x.sigmoid()) @ weight, format, x=(2, 3)), target="function").save(path := tmp_path / "m")
    editor = Editor.open(path, outputs=["y"] * (format == "tensorflow"))
    expected = X / (1 + np.exp(-X)) @ weight
    np.testing.assert_allclose(evaluate(editor.extract(editor.graph.outputs), x=X), expected, atol=1e-5)


def test_initializers_are_copied_within_a_model_and_out_of_external_data(tmp_path):
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[2,3] x) => (float[2,3] y) { y = Mul(x, w) }'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([1, 2, 3]), "w"))
    onnx.save(model, path := tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    editor = Editor.open(path)
    (y,) = editor.graph.outputs
    again = editor.lift([y], known={editor.graph["x"].output: y})[y]
    editor.move_fanouts(y, again)
    for each in (editor, editor.extract([again])):
        np.testing.assert_allclose(evaluate(each, x=X), X * [1, 4, 9], rtol=1e-6)


@each_format
def test_lifting_into_a_function(format):
    editor = Editor.open(build(lambda x: -np.exp(np.tanh(x) * 2), format, x=(2, 3)))
    graph = editor.graph
    call = editor.add_call("Squash", [graph["exp"].output], [graph["x"].output], name="squash")
    editor.move_fanouts(graph["exp"], call)
    editor.delete(*(graph[name] for name in ("exp", "mul", "tanh", "constant")))
    np.testing.assert_allclose(evaluate(editor, x=X), -np.exp(np.tanh(X) * 2), rtol=1e-6)


def test_captures_become_inputs_in_order_or_are_read_from_outside_again():
    editor = Editor.open(
        onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]> g (bool c, float[2,3] a, float[2,3] b) => (float[2,3] y) {
            y = If(c) <then_branch = t () => (float[2,3] p) { n = Neg(b)  p = Sub(a, n) },
                       else_branch = e () => (float[2,3] q) { q = Neg(a) }>
        }""")
    )
    (inner,) = editor.graph["y"].bodies[0].outputs
    assert [node.name for node in editor.extract([inner]).graph.inputs] == ["b", "a"]
    editor.move_fanouts(editor.graph["y"].output, editor.lift([inner], handle_captures=True)[inner])
    editor.delete(editor.graph["y"])
    np.testing.assert_array_equal(evaluate(editor, c=np.array(False), a=X, b=X), X + X)


def test_models_of_another_format_or_opset_are_refused():
    editor = Editor.open(build(np.tanh, opset=13, x=(2,)))
    for other, message_pattern in ((Editor.new("tensorflow"), "cannot be copied"), (Editor.new("onnx"), "opset 13")):
        with pytest.raises(GraphError, match=message_pattern):
            other.lift(editor.graph.outputs, origin=editor, add_sources=True)
