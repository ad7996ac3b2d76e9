import click
import numpy as np
import pytest

import scopefuse
from scopefuse.report.grouping import strip_names, summarize_paths
from scopefuse.report.terminal import format_tree
from scopefuse.testing import build, name_scope


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ([f"h.{index}/ln_1" for index in (0, 1, 2, 3, 5, 10, 11)], ["h.{0..3,5,10,11}/ln_1"]),
        ([f"h.{i}/ln_{j}" for i in range(3) for j in (1, 2)], ["h.{0..2}/ln_1", "h.{0..2}/ln_2"]),
        ([f"h.{index}" for index in range(0, 30, 2)], ["h.{0,2,...,28}"]),
        (["dense", "dense_1", "dense_1", "pool"], ["dense", "dense_1", "pool"]),
        (["a.01", "a.1", "a." + "9" * 5000], ["a.01", "a.1", "a." + "9" * 5000]),
    ],
    ids=["ranges", "two indices", "many ranges", "nothing to merge", "not indices"],
)
def test_paths_that_differ_in_an_index_are_merged(paths, expected):
    assert summarize_paths(paths) == expected


def test_messages_keep_their_values_and_lose_their_names():
    assert strip_names("h.0/Cast rounds to float16") == strip_names("Cast_12:0 rounds to float16")
    assert strip_names("Cast rounds to float16") != strip_names("Cast rounds to bfloat16")
    assert strip_names("the constant is 0.5") != strip_names("the constant is 0.25")


def test_the_tree_shows_a_class_once():
    def compute(x):
        for index in range(5):
            with name_scope(f"layers.{index}/act"):
                x = np.cos(x) if index == 3 else np.sin(x)
        with name_scope("head/act"):
            return np.sin(x)

    lines = format_tree(scopefuse.scope_tree(build(compute, x=(2, 8))).root, 1)
    assert list(map(click.unstyle, lines))[1:] == [
        "  layers.{0..2,4}  4 x 1 node: 1 Sin",
        "  layers.3  1 node: 1 Cos",
        "  head  1 node: 1 Sin",
    ]
