"""docs/api.md lists every exported name, and nothing that does not exist."""

import inspect
import re
import typing
from importlib import import_module
from pathlib import Path

import pytest

import scopefuse
from scopefuse.ops import NEUTRAL_OPS

PAGE = (Path(__file__).parents[1] / "docs/api.md").read_text("utf-8")
SECTIONS = dict(re.findall(r"^## `([\w.]+)`\n(.*?)(?=^## |\Z)", PAGE, re.M | re.S))
MODULES = ["scopefuse", "scopefuse.toolkit", "scopefuse.ops", "scopefuse.loops", "scopefuse.testing"]


def list_entries(section):
    """Return the parameters of each name in the first column of the tables that are headed `Name`."""
    tables = re.findall(r"^\| Name \|.*\n((?:\|.*\n)+)", section, re.M)
    cells = [row.split("|")[1] for table in tables for row in table.splitlines()]
    return {name: re.findall(r"\w+", text) for name, text in re.findall(r"`(\w+)(\(.*?\))?`", " ".join(cells))}


@pytest.mark.parametrize("module_name", MODULES)
def test_the_entries_are_the_exported_names(module_name):
    module = import_module(module_name)
    exported = dir(module) if module_name == "scopefuse" else module.__all__
    entries = list_entries(SECTIONS[module_name])
    assert set(entries) == set(exported)
    for name, parameters in entries.items():
        if parameters:
            signature = inspect.signature(getattr(module, name))
            assert set(parameters) <= set(signature.parameters), name


@pytest.mark.parametrize("module_name", MODULES)
def test_every_exported_callable_has_a_signature(module_name):
    module = import_module(module_name)
    exported = [getattr(module, name) for name in (dir(module) if module_name == "scopefuse" else module.__all__)]
    classes = filter(inspect.isclass, exported)
    methods = [
        method for cls in classes for name, method in inspect.getmembers(cls, inspect.isfunction) if name[0] != "_"
    ]
    signatures = [inspect.signature(each) for each in (*exported, *methods) if callable(each)]
    assert signatures


@pytest.mark.parametrize(("name", "type_name"), [("explain", "Explanation"), ("benchmark", "Measurement")])
def test_a_lazily_imported_return_type_resolves(name, type_name):
    annotation = inspect.signature(getattr(scopefuse, name)).return_annotation
    (alias,) = typing.get_args(annotation) or [annotation]
    assert inspect.isclass(alias.__value__) and alias.__value__.__name__ == type_name


def test_every_neutral_op_is_listed():
    table = SECTIONS["scopefuse.ops"].partition("| Group |")[2]
    assert set(re.findall(r"`(\w+)`", table)) == set(NEUTRAL_OPS)
