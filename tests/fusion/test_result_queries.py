"""Asking a result about its members and ports."""

from pathlib import Path

import scopefuse
from scopefuse import FusionScopesResult

RESULT = FusionScopesResult(
    op="Cell",
    scopes=["rnn/cell"],
    nodes=["loose", "rnn/bias"],
    inputs={"MatMul": [0, None, [1, 2]], "rnn/bias": [3], "Split": [None]},
    outputs={"gates/Mul": [None, 0]},
)


def test_scopes_are_matched_by_whole_components():
    paths = ["rnn/cell", "/rnn/cell/", "rnn/cell/gates", "rnn", "rnn/cell_1", ""]
    assert list(map(RESULT.contains_scope, paths)) == [True, True, True, False, False, False]


def test_a_node_named_like_a_scope_is_not_in_it():
    names = ["loose", "rnn/cell/gates/Mul", "rnn/cell", "rnn/cell_1/Mul", "rnn/loose"]
    assert list(map(RESULT.contains_node, names)) == [True, True, False, False, False]


def test_where_ports_went():
    assert [RESULT.get_input_indices("rnn/cell/MatMul", index) for index in range(4)] == [[0], [], [1, 2], []]
    assert [RESULT.get_output_index("rnn/cell/gates/Mul", index) for index in range(3)] == [None, 0, None]
    for name in ("rnn/cell/BatchMatMul", "other/MatMul", "rnn/cell/rnn/bias"):
        assert RESULT.get_input_indices(name) == []


def test_internal_members_have_no_exposed_port():
    names = ["loose", "rnn/cell/Split", "rnn/cell/MatMul", "rnn/cell/gates/Mul", "other/Split"]
    assert list(map(RESULT.is_internal, names)) == [True, True, False, False, False]


def test_the_answers_agree_with_the_fused_region():
    (graph,) = scopefuse.fuse(Path(__file__).parents[2] / "examples/encoder.onnx", target="function").graphs
    norms = [fusion.result for fusion in graph.fusions if fusion.result.op == "LayerNorm"]
    nodes = scopefuse.scope_tree(Path(__file__).parents[2] / "examples/encoder.onnx").root.all_nodes
    members = [node for node in nodes if not node.is_constant and norms[0].contains_node(node)]
    assert members == [node for node in nodes if graph.owner(node.name) is norms[0]]
    sources = {
        (role, port)
        for node in members
        for i, port in enumerate(node.inputs)
        for role in norms[0].get_input_indices(node, i)
    }
    assert sorted(role for role, _ in sources) == [0, 1, 2]
    assert [node for node in members if norms[0].get_output_index(node) == 0] == members[-1:]
    assert 0 < sum(map(norms[0].is_internal, members)) < len(members)
