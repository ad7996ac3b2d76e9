"""The code in the guides runs, prints what they show, and uses names that exist."""

import inspect
import re
from pathlib import Path

import pytest

import scopefuse
from scopefuse import hookspecs, toolkit
from tests.code_blocks import SELF_CONTAINED_PAGES, enter_workspace, run_page

ROOT = Path(__file__).parents[1]


def read_page(name):
    return (ROOT / f"docs/{name}.md").read_text("utf-8")


@pytest.mark.parametrize("name", SELF_CONTAINED_PAGES)
def test_the_examples_run(name, tmp_path):
    with enter_workspace(tmp_path, ROOT / "examples"):
        run_page(ROOT / f"docs/{name}.md")


def test_the_names_that_other_tools_map_to_exist():
    public = {**vars(scopefuse.public), "toolkit": toolkit, "Editor": toolkit.Editor}
    cells = [row.split("|")[2] for row in read_page("migrating").splitlines() if row.startswith("| ")]
    names = re.findall(r"`(\w+)(?:\.(\w+))?`", " ".join(cells))
    assert len(names) > 50
    for owner, member in names:
        fields = getattr(public[owner], "model_fields", {}) | getattr(public[owner], "__dataclass_fields__", {})
        assert not member or member in fields or hasattr(public[owner], member), f"{owner}.{member}"


def test_every_hook_and_every_tool_is_documented():
    assert [name for name in vars(hookspecs) if name.startswith("scopefuse_") and name not in read_page("hooks")] == []
    methods = [name for name, _ in inspect.getmembers(toolkit.Editor, inspect.isfunction) if name[0] != "_"]
    functions = [name for name in toolkit.__all__ if name.islower()]
    assert [name for name in (*methods, *functions) if name not in read_page("toolkit")] == []
