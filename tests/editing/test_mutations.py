"""Edits, verified in the runtimes after the model is written back."""

import random

import numpy as np
import onnx
import pytest

from scopefuse import GraphError, ModelError
from scopefuse.testing import build
from scopefuse.toolkit import Editor
from tests.zoo import run
from tests.zoo.libraries import tf

X = np.linspace(-1, 1, 6, dtype="float32").reshape(2, 3)


@pytest.fixture(params=["onnx", "tensorflow"])
def editor(request):
    return Editor.open(build(lambda x: np.exp(x) - np.tanh(x), request.param, x=(2, 3)))


def assert_computes(editor, expected):
    message, suffix = editor.to_message(), ":0" * (editor.format == "tensorflow")
    if not suffix:
        onnx.checker.check_model(message, full_check=True)
    np.testing.assert_allclose(run(message, {"x" + suffix: X}, ["y" + suffix])[0], expected, rtol=1e-5, atol=1e-6)


def test_insert_after_and_save_twice(editor, tmp_path):
    editor.insert_after(editor.graph["tanh"].output, "Relu")
    editor.save(tmp_path / "once")
    editor.insert_after(editor.graph["sub"].output, "Mul", editor.add_constant(3.0), name="triple")
    editor.save(tmp_path / "twice")
    assert_computes(Editor.open(tmp_path / "once"), np.exp(X) - np.tanh(X).clip(0))
    assert_computes(reopened := Editor.open(tmp_path / "twice"), 3 * (np.exp(X) - np.tanh(X).clip(0)))
    assert reopened.graph["triple"].type == "Mul"
    with pytest.raises(ModelError, match="overwrite the input"):
        reopened.save(tmp_path / "twice")


def test_inputs_are_swapped_and_replaced(editor):
    sub, exp, x = (editor.graph[name] for name in ("sub", "exp", "x"))
    editor.set_inputs(sub, sub.inputs[::-1])
    editor.replace_input(sub, exp.output, x.output)
    editor.delete(exp)
    assert_computes(editor, np.tanh(X) - X)


def test_move_fanouts_skips_the_ancestors_of_the_new_node(editor):
    x = editor.graph["x"].output
    editor.move_fanouts(x, editor.add("Neg", editor.add("Abs", x).output).output)
    assert_computes(editor, np.exp(-abs(X)) - np.tanh(-abs(X)))


def test_an_output_keeps_its_name_when_an_input_feeds_it(editor):
    editor.move_fanouts(editor.graph["sub"], editor.graph["x"])
    assert_computes(editor, X)


def test_an_outputs_declared_type_follows_the_edit(editor):
    cast = editor.add_neutral("cast", editor.graph["sub"].output, to="float64")
    editor.move_fanouts(editor.graph["sub"], cast)
    if editor.format == "tensorflow":
        editor.update(editor.graph["y"])
    assert_computes(editor, np.exp(X) - np.tanh(X))


def test_update_changes_the_op_and_its_semantics(editor):
    editor.update(node := editor.graph["tanh"], "LeakyRelu", alpha=0.5)
    assert (node.op, node.arguments) == ("leaky_relu", {"alpha": 0.5})
    assert_computes(editor, np.exp(X) - np.maximum(X, X / 2))


@pytest.mark.parametrize("follow", [True, False])
def test_swapping_names(editor, follow):
    editor.swap_names(editor.graph["exp"], editor.graph["tanh"], readers_follow=follow)
    assert Editor.open(editor.to_message()).graph["exp"].type == "Tanh"
    assert_computes(editor, (np.exp(X) - np.tanh(X)) * (1 if follow else -1))


@pytest.mark.parametrize(
    ("message_pattern", "edit"),
    [
        ("cycle: exp -> sub -> exp", lambda e, g: e.set_input(g["exp"], 0, g["sub"].output)),
        ("cycle: exp -> exp", lambda e, g: e.set_input(g["exp"], 0, g["exp"].output)),
        ("no input 2", lambda e, g: e.set_input(g["sub"], 2, g["x"].output)),
        ("sub reads it", lambda e, g: e.delete(g["exp"], g["tanh"])),
        ("already a node", lambda e, g: e.rename(g["exp"], "tanh")),
        ("name", lambda e, g: e.rename(g["exp"], "")),
        ("already a node", lambda e, g: e.insert_after(g["x"].output, "Neg", name="exp")),
        ("is a port", lambda e, g: e.add("Neg", g["x"])),
        ("no plain", lambda e, g: e.add_neutral("conv", g["x"].output)),
        ("not in this graph", lambda e, g: e.set_input(g["exp"], 0, Editor.new(e.format).add_input("z", [1]))),
        ("cycle|no control edges", lambda e, g: e.add_control(g["sub"], g["exp"])),
    ],
)
def test_a_refused_edit_changes_nothing(editor, message_pattern, edit):
    before = editor.to_message()
    with pytest.raises(GraphError, match=message_pattern):
        edit(editor, editor.graph)
    assert editor.to_message() == before


@pytest.mark.parametrize("seed", range(4))
def test_random_edits_are_written_back_as_the_graph_shows_them(editor, seed):
    rng, graph, applied_count = random.Random(seed), editor.graph, 0
    for step in range(40):
        a, b = rng.choices([node for node in graph if node.name != "y"], k=2)
        edits = [
            (editor.insert_after, a.output, rng.choice(["Neg", "Sin", "Tanh"])),
            (editor.set_input, a, 0, b.output),
            (editor.move_fanouts, a, b),
            (editor.add_control, a, b),
        ] + [(editor.rename, a, f"n{step}"), (editor.delete, a)] * (a.name != "x")
        edit, *arguments = rng.choice(edits)
        before = editor.to_message()
        try:
            edit(*arguments)
            applied_count += editor.to_message() != before
        except GraphError:
            assert editor.to_message() == before
    assert applied_count >= 5
    values = {}
    for node in graph.sorted():
        values[node.output] = node.semantics.op.evaluate(*map(values.get, node.inputs)) if node.inputs else X
    assert_computes(editor, values[graph.outputs[0] if graph.outputs else graph["y"].output])


def test_tensorflow_attributes_are_inferred_or_required():
    editor = Editor.new("tensorflow")
    x, axis = editor.add_input("x", ["batch", 3]), editor.add_constant(0, "int32")
    parts = editor.add("Split", axis, x, num_split=2)
    editor.add("ConcatV2", *parts.outputs[::-1], axis, name="y")
    assert_computes(editor, X[::-1])
    editor.update(parts, device="/cpu:0")
    editor.set_inputs(editor.graph["y"], [*parts.outputs, x, axis])
    editor.update(editor.graph["y"])
    assert_computes(editor, np.concatenate([X, X]))
    with pytest.raises(GraphError, match="Cast needs the attribute DstT"):
        editor.add("Cast", x)
    with pytest.raises(GraphError, match="Mul takes 2 inputs, not 1"):
        editor.add("Mul", x)


def test_control_edges_are_added_once_and_dropped_when_data_makes_them_redundant():
    editor = Editor.open(build(lambda x: np.exp(x) - np.tanh(x), "tensorflow", x=(2, 3)))
    x, exp, tanh = (editor.graph[name] for name in ("x", "exp", "tanh"))
    for before in (exp, exp, x):
        editor.add_control(before, tanh)
    assert tanh.control_inputs == (exp,)
    editor.set_input(tanh, 0, exp.output)
    assert tanh.control_inputs == ()
    successor = editor.add("Identity", tanh.output, name="waiter")
    editor.inputs_to_controls(successor)
    editor.update(successor, "NoOp")
    assert [list(node.input) for node in editor.to_message().node if node.op == "NoOp"] == [["^tanh"]]
    assert_computes(editor, np.exp(X) - np.tanh(np.exp(X)))


def test_a_control_edge_from_a_switch_selects_one_branch():
    editor = Editor.new("tensorflow")
    switch = editor.add("Switch", editor.add_input("x", []), editor.add_input("p", [], "bool"))
    sides = [editor.add_constant(value) for value in (10.0, 20.0)]
    editor.add("Merge", *sides, name="y")
    with pytest.raises(GraphError, match="is a Switch"):
        editor.add_control(switch, sides[0].node)
    for port, side in zip(switch.outputs * 2, sides * 2, strict=True):
        editor.add_control(port, side.node)
    assert sum(node.type == "Identity" for node in editor.graph) == 2
    assert [run(editor.to_message(), {"x:0": 0, "p:0": p}, ["y:0"])[0] for p in (False, True)] == [10, 20]


def test_colocation_is_updated_on_rename_and_delete():
    with tf.Graph().as_default() as graph:
        x = tf.placeholder("float32", [2, 3], "x")
        with tf.colocate_with(tf.abs(x, "a")), tf.colocate_with(tf.abs(x, "b")):
            tf.negative(x, "y")
    editor = Editor.open(graph.as_graph_def(), outputs=["y"])
    editor.delete(editor.graph["b"])
    editor.rename(editor.graph["a"], "c")
    assert list(editor.to_message().node[1].attr["_class"].list.s) == [b"loc:@c"]
    assert_computes(editor, -X)
    with pytest.raises(GraphError, match="interface"):
        editor.rename(editor.graph["y"], "z")


def test_a_function_of_a_saved_model_is_edited(tmp_path):
    import tensorflow

    module = tensorflow.Module()
    module.f = tensorflow.function(lambda x: tensorflow.tanh(x), input_signature=[tensorflow.TensorSpec([2, 3])])
    tensorflow.saved_model.save(module, tmp_path / "old")
    editor = Editor.open(tmp_path / "old")
    for node in [node for graph in editor.graphs for node in graph if node.op == "tanh"]:
        editor.insert_after(node.output, "Neg")
        editor.rename(node, "renamed")
    editor.save(tmp_path / "new")
    np.testing.assert_allclose(tensorflow.saved_model.load(tmp_path / "new").f(X), -np.tanh(X), rtol=1e-6)
