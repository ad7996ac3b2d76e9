"""The `scopefuse` command."""

import os
from pathlib import Path
from typing import Any

import click

import scopefuse
from scopefuse.cli.benchmark import benchmark, merge_tuning_options, tuning_options
from scopefuse.cli.convert import convert
from scopefuse.cli.options import (
    PATH,
    assume_option,
    fusion_options,
    outputs_option,
    plugin_options,
    rules_option,
    scope_delimiter_option,
)
from scopefuse.cli.output import output_options, print_lines, show_progress, write_outputs
from scopefuse.errors import ScopefuseError
from scopefuse.report import terminal


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except ScopefuseError as error:
            raise click.ClickException(terminal.escape_text(str(error))) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="scopefuse")
def main() -> None:
    """Find the layers in a TensorFlow or ONNX model, check what they compute, and fuse each into one op."""


@main.command()
@click.argument("model", type=PATH)
@click.option("-o", "--output", type=PATH, help="Where to write. [default: MODEL with .fused before its suffix]")
@output_options
@fusion_options
@assume_option
@tuning_options
def fuse(model: Path, output: Path | None, **settings: Any) -> None:
    """Fuse the layers of MODEL."""
    output = output or _get_default_output(model)
    write_outputs(scopefuse.fuse, model, output, destination=output, **merge_tuning_options(settings))


main.add_command(convert)
main.add_command(benchmark)


@main.command()
@click.argument("model", type=PATH)
@click.argument("results", type=PATH, metavar="REPORT.json")
@click.option("-o", "--output", type=PATH, help="Where to write. [default: MODEL with .fused before its suffix]")
@click.option("--target", help="Lower for this target. [default: the report's]")
@click.option("--skip-refused", is_flag=True, help="Apply the results that fit, and list the others as near misses.")
@output_options
@plugin_options
def apply(model: Path, output: Path | None, **settings: Any) -> None:
    """Apply the results in a report, or in a JSON array, to MODEL. Each is verified again, and no pass runs."""
    for name in ("target", "disable"):
        if not settings[name]:
            del settings[name]  # The report's value applies.
    write_outputs(scopefuse.apply, model, output or _get_default_output(model), **settings)


@main.command()
@click.argument("model", type=PATH)
@click.argument("scope", default="")
@click.option("-v", "--verbose", is_flag=True, help="Also list the candidates that were far from any layer.")
@fusion_options
@assume_option
def explain(model: Path, scope: str, **settings: Any) -> None:
    """Report what would be fused in MODEL, or in SCOPE, and why the rest would not. Nothing is written."""
    with show_progress() as progress:
        explanation = scopefuse.explain(model, scope, progress=progress, **settings)
    print_lines([str(explanation)])


@main.command()
@click.argument("model", type=PATH)
@click.argument("glob", default="")
@rules_option
@outputs_option
@scope_delimiter_option
@plugin_options
def rule(model: Path, glob: str, rules: list[str], **settings: Any) -> None:
    """Print rules for the scopes or PyTorch classes that GLOB matches, or complete those of --rules."""
    if not glob and not rules:
        raise click.UsageError("give a GLOB, or a file to complete with --rules")
    print_lines([scopefuse.draft_rules(model, glob, rules=rules, **settings)])


@main.command()
@click.argument("model", type=PATH)
@click.argument("scope", default="")
@click.option("--depth", type=click.IntRange(0), help="Show this many levels.")
@scope_delimiter_option
@plugin_options
def tree(model: Path, scope: str, depth: int | None, **settings: Any) -> None:
    """Show the scopes of MODEL, or those under SCOPE."""
    print_lines(terminal.format_tree(scopefuse.scope_tree(model, **settings)[scope], depth))


@main.command()
@plugin_options
def passes(plugins: list[str], disable: list[str]) -> None:
    """List the passes, in the order in which they run."""
    from scopefuse.registry import Registry, get_options

    registry = Registry(plugins, disable)
    rows: list[tuple[object, ...]] = [("PASS", "STAGE", "RUNS", "PLUGIN", "DISTRIBUTION", "WHAT IT FUSES")]
    for pass_id, scope_pass in registry.passes:
        is_enabled = scope_pass.enabled and pass_id.name not in disable
        enablers = [name for name, each in registry.targets.items() if {pass_id.name, pass_id.plugin} & {*each.enables}]
        runs = ", ".join((scope_pass.targets or ["always"]) if is_enabled else (enablers or ["on request"]))
        options = "".join(f" [{name}={value}]" for name, value in get_options(scope_pass).items())
        distribution = registry.distribution(pass_id.plugin)
        rows.append((pass_id.name, scope_pass.stage, runs, pass_id.plugin, distribution, scope_pass.summary + options))
    print_lines(terminal.format_table(rows))


def _get_default_output(model: Path) -> Path:
    """Return the default output path. For a SavedModel it is a sibling of the model's directory."""
    from scopefuse.formats.output import SAVED_MODEL_FILES

    if model.is_dir() or model.name in SAVED_MODEL_FILES:
        directory = Path(os.path.abspath(model if model.is_dir() else model.parent))  # noqa: PTH100  Links stay links.
        return Path(f"{directory}.fused")
    return model.with_name(f"{model.stem}.fused{model.suffix}")
