"""Run the fenced code blocks of a Markdown page."""

import re
import shlex
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from click.testing import CliRunner

from scopefuse.cli import main

CODE_BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.M | re.S)
SELF_CONTAINED_PAGES = ("benchmarking", "blocks", "cli", "python", "tutorial", "hooks", "toolkit", "rules", "reports")


@contextmanager
def enter_workspace(directory, examples_directory):
    """Make `directory` current and importable, with the example models in it. Unload its modules on exit."""
    (directory / "examples").mkdir()
    for model in examples_directory.glob("*.onnx"):
        shutil.copy(model, directory / "examples")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.syspath_prepend(directory)
        try:
            yield
        finally:
            for path in directory.glob("*.py"):
                sys.modules.pop(path.stem, None)


def run_command(command, expected_lines=()):
    """Run a `scopefuse` command line. Its output must contain `expected_lines`, up to whitespace."""
    result = CliRunner().invoke(main, shlex.split(command, comments=True)[1:], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    output_lines = [line.split() for line in result.output.splitlines()]
    for line in expected_lines:
        assert line.split() in output_lines, f"{command} printed:\n{result.output}"
    return result.output


def run_page(path, **namespace):
    """Write each titled block to a file, execute each Python block and replay each `$` command. Return the globals."""
    blocks = CODE_BLOCK.findall(path.read_text("utf-8"))
    assert blocks
    for language, file_name, text in blocks:
        if file_name:
            Path(file_name).write_text(text, "utf-8")
        elif language == "python":
            exec(compile(text, path.name, "exec"), namespace)
        elif language == "console":
            for session in re.split(r"^\$ ", text, flags=re.M)[1:]:
                command, *expected_lines = session.splitlines()
                run_command(command, expected_lines)
    return namespace
