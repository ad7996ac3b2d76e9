import onnx
import pytest

import scopefuse
from scopefuse import GraphError, Refusal
from scopefuse.limits import MAX_SCOPE_DEPTH
from scopefuse.toolkit import Editor


def chain(*names, format="tensorflow"):
    editor = Editor.new(format)
    port = editor.add_input("x", [2])
    for name in names:
        port = editor.add("Tanh" if name.endswith("t") else "Neg", port, name=name).output
    editor.add_output(port)
    return scopefuse.scope_tree(editor.to_message())


def names(items):
    return [item.name for item in items]


@pytest.mark.parametrize("format", ["onnx", "tensorflow"])
def test_every_prefix_is_a_scope_in_order_of_appearance(format):
    tree = chain("b/n", "a/b", "a/b/t", "a//t", "b/c/n", format=format)
    assert [scope.path for scope in tree] == ["", "b", "b/c", "a", "a/b"]
    assert names(tree["a"].nodes) == ["a/b", "a//t"]
    assert names(tree["/a/"].all_nodes) == ["a/b", "a//t", "a/b/t"]
    assert tree["a/b"].parent is tree["a"] and tree["a"].descendants == [tree["a/b"]]
    assert tree.scope_of(tree["a/b"].nodes[0]) is tree["a/b"]
    with pytest.raises(GraphError, match="no scope 'a/c'"):
        tree["a/c"]


def test_ops_count_at_every_depth_under_both_names():
    scope = chain("a/n", "a/b/n", "a/b/t", "t")["a"]
    assert scope.op_counts == {"Neg": 2, "neg": 2, "Tanh": 1, "tanh": 1}
    assert scope.op_counts["Mul"] == 0
    assert scope.only("tanh") is scope.only("Tanh")
    with pytest.raises(Refusal, match="2 neg nodes"):
        scope.only("neg")


@pytest.mark.parametrize(
    ("name", "last"), [("while_1", "while"), ("x_1_2", "x_1"), ("x_01", "x"), ("x_", "x_"), ("x_1a", "x_1a")]
)
def test_last_name_drops_one_index(name, last):
    assert chain(f"a/{name}/n")[f"a/{name}"].last_name == last


def test_inputs_and_outputs_cross_the_boundary_and_a_longer_name_is_another_scope():
    tree = chain("a/n", "a/t", "a_1/n")
    assert (repr(tree["a"].inputs), repr(tree["a"].outputs)) == ("[x:0]", "[a/t:0]")
    assert repr(tree["a_1"].outputs) == "[a_1/n:0]"


def test_dynamo_metadata_gives_paths_and_classes():
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 18]> g (float[2] x) => (float[2] y) {y = Neg(x)}'
    )
    namespace = ": Net/layers.0: my.Block/layers.0.norm: torch.nn.LayerNorm/neg: aten.neg.default"
    model.graph.node[0].metadata_props.add(key="namespace", value=namespace)
    classes = {scope.path: scope.class_name for scope in scopefuse.scope_tree(model)}
    assert classes == {"": "", "layers.0": "my.Block", "layers.0/norm": "torch.nn.LayerNorm"}


def test_the_deepest_name_that_is_allowed_has_all_its_scopes():
    assert len(list(chain("a/" * MAX_SCOPE_DEPTH + "n"))) == MAX_SCOPE_DEPTH + 1
