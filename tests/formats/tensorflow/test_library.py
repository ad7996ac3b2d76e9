"""The functions of a GraphDef."""

import pytest

import scopefuse
from scopefuse.errors import ModelError
from scopefuse.formats.tensorflow.protos import DTypeAttribute, GraphDef, set_attributes, write_shape

FLOAT = DTypeAttribute("float32")


def add(nodes, name, op, *inputs, **attrs):
    set_attributes(node := nodes.add(name=name, op=op, input=inputs), attrs)
    return node


def add_call(nodes, name, function, x):
    call = add(nodes, name, "PartitionedCall", x, Tin=DTypeAttribute(["float32"]), Tout=DTypeAttribute(["float32"]))
    call.attr["f"].func.name = function


def add_function(graph, name, callee=None, **attrs):
    """Add a function with a call, or with a Softmax along axis 1, which needs a known rank to be recognized."""
    function = graph.library.function.add()
    function.signature.name, nodes = name, function.node_def
    function.signature.input_arg.add(name="x", type=1)
    function.signature.output_arg.add(name="y", type=1)
    set_attributes(function, attrs)
    if callee:
        add_call(nodes, "y", callee, "x")
    else:
        axis = add(nodes, "axis", "Const", dtype=DTypeAttribute("int32")).attr["value"].tensor
        axis.dtype, axis.int_val[:] = 3, [1]
        add(nodes, "exp", "Exp", "x", T=FLOAT)
        add(nodes, "sum", "Sum", "exp:y:0", "axis:output:0", T=FLOAT, keep_dims=True)
        add(nodes, "y", "RealDiv", "exp:y:0", "sum:output:0", T=FLOAT)
    function.ret["y"] = "y:output:0" if callee else "y:z:0"


def create_calling_graph(*functions):
    graph = GraphDef()
    write_shape(add(graph.node, "x", "Placeholder", dtype=FLOAT).attr["shape"].shape, (2, 5, 8))
    for name in functions:
        add_call(graph.node, f"{name}/PartitionedCall", name, "x")
    return graph


def axes(graph):
    return [result.attrs["axes"] for result in scopefuse.fuse(graph).report.results]


def test_an_unreachable_function_is_unchanged():
    add_function(graph := create_calling_graph("used"), "used")
    add_function(graph, "unused")
    assert axes(graph) == [[-2]]
    assert str(scopefuse.fuse(graph).model.library.function[1]) == str(graph.library.function[1])


def test_a_caller_in_an_unread_function_counts():
    add_function(graph := create_calling_graph("used"), "used")
    add_function(graph, "gradient", callee="used")
    assert not axes(graph)


@pytest.mark.parametrize(("second", "layers"), [("another", 2), ("api", 0)])
def test_interchangeable_functions_infer_nothing_from_their_callers(second, layers):
    add_function(graph := create_calling_graph("a", "b"), "a", api_implements="api")
    add_function(graph, "b", api_implements=second)
    assert len(axes(graph)) == layers


def test_recursion_is_refused():
    add_function(graph := create_calling_graph("a"), "a", callee="b")
    add_function(graph, "b", callee="a")
    with pytest.raises(ModelError, match="calls itself"):
        scopefuse.fuse(graph)


def test_inliner_nodes_are_in_the_scope_of_the_call():
    add((graph := create_calling_graph()).node, "Func/lstm/PartitionedCall/input/_0", "Identity", "x", T=FLOAT)
    assert list(scopefuse.scope_tree(graph).root.children) == ["lstm"]
