"""The options that several commands share."""

from collections.abc import Callable, Iterable
from pathlib import Path

import click

type Callback = Callable[..., None]
type _Parser = Callable[[click.Context, click.Parameter, Iterable[str]], object]
type Decorator = Callable[[Callback], Callback]

PATH = click.Path(path_type=Path)


def _parse_names(_: click.Context, __: click.Parameter, values: Iterable[str]) -> list[str]:
    return [name.strip() for value in values for name in value.split(",") if name.strip()]


def parse_shapes(_: click.Context, __: click.Parameter, values: Iterable[str]) -> dict[str, list[int | str]]:
    shapes = {}
    for value in values:
        name, _equals, sizes = value.rpartition("=")
        if not name:
            raise click.BadParameter(f"{value!r} is not of the form x=batch,128,768")
        parts = [part.strip() for part in sizes.strip("[]").split(",") if part.strip()]
        shapes[name] = [int(part) if part.isdecimal() else "?" if part == "-1" else part for part in parts]
    return shapes


def _parse_pass_options(_: click.Context, __: click.Parameter, values: Iterable[str]) -> dict[str, dict[str, str]]:
    options: dict[str, dict[str, str]] = {}
    for value in values:
        key, equals, setting = value.partition("=")
        pass_name, dot, name = key.rpartition(".")
        if not (equals and dot):
            raise click.BadParameter(f"{value!r} is not of the form PASS.OPTION=VALUE")
        options.setdefault(pass_name, {})[name] = setting
    return options


def _parse_assumptions(_: click.Context, __: click.Parameter, values: Iterable[str]) -> dict[str, str]:
    assumptions: dict[str, str] = {}
    for value in values:
        name, _equals, assumption = value.rpartition("=")
        if not name or assumptions.setdefault(name, assumption) != assumption:
            raise click.BadParameter(f"{value!r} is not of the form INPUT=ones or INPUT=right-padded, once per input")
    return assumptions


def compose(*decorators: Decorator) -> Decorator:
    def decorate(command: Callback) -> Callback:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def list_option(*flags: str, help: str, metavar: str = "A,B", callback: _Parser | None = _parse_names) -> Decorator:
    return click.option(*flags, multiple=True, metavar=metavar, callback=callback, help=help)


outputs_option = list_option("--outputs", help="Tensors to keep. [default for a GraphDef: nodes without consumers]")
rules_option = list_option("--rules", metavar="FILE.json", callback=None, help="Load this rule file.")
assume_option = list_option(
    "--assume",
    metavar="INPUT=ones|right-padded",
    callback=_parse_assumptions,
    help="Promise the values of a mask. The model raises an error on others.",
)
scope_delimiter_option = click.option(
    "--scope-delimiter",
    default="/",
    metavar="TEXT",
    help="Split node names into scopes at TEXT, as well as at slashes.",
)
plugin_options = compose(
    list_option("--plugin", "plugins", metavar="FILE.py", callback=None, help="Load a plugin that is not installed."),
    list_option("--disable", help="Disable these passes or plugins."),
)
fusion_options = compose(
    click.option(
        "--target",
        help="onnx, onnx-standard, onnxruntime, onnxruntime-cuda, function, custom or a plugin's. "
        "[default: onnx; function for TensorFlow output]",
    ),
    click.option("--opset", type=int, help="The ONNX opset to write. [default: the lowest that the fused ops need]"),
    click.option(
        "--simplify/--no-simplify",
        default=None,
        help="Fold constants and remove redundant ONNX nodes. [default: on for the onnxruntime targets]",
    ),
    outputs_option,
    list_option(
        "--input-shape", "input_shapes", metavar="NAME=B,8", callback=parse_shapes, help="Declare an input's shape."
    ),
    list_option("--enable", help="Run these passes, though they are off by default."),
    list_option("--skip-scope", "skip_scopes", metavar="GLOB", callback=None, help="Fuse nothing in these scopes."),
    list_option(
        "--option", "options", metavar="PASS.KEY=VALUE", callback=_parse_pass_options, help="Set a pass's option."
    ),
    rules_option,
    list_option("--wrap", metavar="GLOB[=OP]", callback=None, help="Make each matching scope or PyTorch class one op."),
    list_option(
        "--outline", metavar="GLOB[=OP]", callback=None, help="Fuse inside each matching scope, then make it a call."
    ),
    scope_delimiter_option,
    plugin_options,
)
