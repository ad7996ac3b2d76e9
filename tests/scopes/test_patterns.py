import numpy as np
import pytest

import scopefuse
from scopefuse import ABSENT, FusionScopesResult, ScopePass, ScopePattern, at_least, multiple_of
from scopefuse.scopes.patterns import match
from scopefuse.testing import assert_refuses, build, name_scope


def network(x):
    with name_scope("layer"):
        for index in range(3):
            with name_scope(f"loop/cell_{index + 1}"):
                x = np.tanh(x * x * x)
    with name_scope("wrapper/head"):
        return x.native("LeakyRelu", alpha=0.5).native("LeakyRelu", alpha=0.1)


@pytest.fixture(params=["onnx", "tensorflow"])
def matches(request):
    tree = scopefuse.scope_tree(build(network, request.param, x=(2,)))
    return lambda *batches: [scope.path for scope in match(tree, *batches)]


CELLS = [f"layer/loop/cell_{index}" for index in (1, 2, 3)]


@pytest.mark.parametrize(
    ("features", "paths"),
    [
        ({"ops": {"tanh": 1, "Mul": 2}}, CELLS),
        ({"ops": {"tanh": 2}}, []),
        ({"ops": {"tanh": at_least(2)}}, ["layer/loop"]),
        ({"ops": {"mul": multiple_of(3)}}, ["layer/loop"]),
        ({"ops": {"mul": multiple_of(4, 2)}}, CELLS),
        ({"ops": {"conv": multiple_of(2)}}, []),
        ({"ops": {"tanh": ABSENT}}, ["wrapper/head"]),
        ({"ops": {"tanh": 0}}, ["wrapper/head"]),
        ({"attrs": {"LeakyRelu": {"alpha": 0.1}}}, ["wrapper/head"]),
        ({"attrs": {"LeakyRelu": {"alpha": 0.10001}}}, []),
        ({"attrs": {"LeakyRelu": {"beta": 0.1}}}, []),
        ({"name": "cell"}, CELLS),
        ({"name": "ell"}, []),
        ({"holds": "lo*"}, ["layer"]),
        ({"holds": "oo"}, []),
    ],
)
def test_features_pick_the_innermost_scopes(matches, features, paths):
    assert matches(ScopePattern(**features)) == paths


def test_alternatives_and_batches(matches):
    parts = [
        ScopePattern(ops={"tanh": 1}, tag="cell"),
        ScopePattern(name="cell", tag="late"),
        ScopePattern(name="head"),
    ]
    assert matches(parts) == [*CELLS, "wrapper/head"]
    loop = ScopePattern(sub_types={"cell": multiple_of(3), "late": ABSENT}, tag="loop")
    assert matches(parts, loop, ScopePattern(sub_types={"loop": 1})) == ["layer"]
    assert matches(ScopePattern(name="nothing"), ScopePattern(name="head")) == []


class Loop(ScopePass):
    parts = [ScopePattern(ops={"tanh": 1}, tag="cell")]
    pattern = ScopePattern(sub_types={"cell": 3})

    def fuse(self, scope):
        return FusionScopesResult.of(scopefuse.Region(scope.all_nodes, scope.inputs, scope.outputs), "Loop")


def test_tags_do_not_leak_into_the_next_pass():
    class Selects(Loop):
        def run(self, graph):
            assert self.select(graph)
            return []

    class Untagged(Loop):
        parts = ()

    model = build(network, x=(2,))
    assert scopefuse.fuse(model, plugins=[Loop()]).report.counts["Loop"] == 1
    assert "Loop" not in scopefuse.fuse(model, plugins=[Selects(), Untagged()]).report.counts


def test_a_mismatch_in_one_feature_is_explained():
    class Cell(Loop):
        pattern = ScopePattern(ops={"tanh": 1, "mul": 3})

    assert_refuses(Cell, build(network, x=(2,)), because="has 2 mul nodes, not 3")
