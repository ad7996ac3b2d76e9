import pytest

from scopefuse.rules.names import NameIndex, filter_nodes_by_name
from scopefuse.testing import build, name_scope
from scopefuse.toolkit import Editor

PATTERNS = r"a/ a a\.b/ a.b/ ab?/ ab*/ ab{0}/ ab+/ ^ab/ z|ab/ (?i)AB/ .*b/ a\w/ a[b.] ab(?#)?/ a\.?b/ a/$ b".split()  # noqa: SIM905


def add_scopes(x):
    for name in ("ab", "a", "a.b", "b"):
        with name_scope(name):
            x = -x
    return x


@pytest.mark.parametrize("pattern", PATTERNS)
def test_the_index_finds_what_a_scan_finds(pattern):
    graph = Editor.open(build(add_scopes, "onnx", x=(2,))).graph
    expected = filter_nodes_by_name(graph, pattern)
    assert NameIndex(graph).find(pattern) == expected
    assert expected or pattern == "a/$"
