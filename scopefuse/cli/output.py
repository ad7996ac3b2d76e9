"""The steps shared by the commands that write a model: progress, checking, writing and the summary."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

import scopefuse
from scopefuse.cli.options import PATH, compose
from scopefuse.errors import ScopefuseError
from scopefuse.report import terminal

output_options = compose(
    click.option(
        "--report", "reports", type=PATH, metavar="FILE", multiple=True, help="Also write a .json or .html report."
    ),
    click.option("--check", is_flag=True, help="Run both models, and write nothing if their outputs differ."),
    click.option("--check-inputs", type=PATH, metavar="FILE.npz", help="Check on these arrays, not on random inputs."),
)


def write_outputs(
    transform: Callable[..., scopefuse.FusedModel],
    model: Path,
    output: Path,
    reports: Sequence[Path],
    check: bool,
    check_inputs: Path | None,
    **settings: Any,
) -> None:
    for report in reports:
        used_paths = {
            Path(path).resolve() for path in (model, output, *settings.get("rules", ()), settings.get("results", model))
        }
        if report.suffix.lower() not in scopefuse.api.REPORT_SUFFIXES or report.resolve() in used_paths:
            raise click.BadParameter("it must be a .json or .html file of its own", param_hint="--report")
        if report.is_dir():
            raise click.BadParameter(f"{report} is a directory", param_hint="--report")
        if not report.parent.is_dir():
            raise click.BadParameter(f"there is no directory {report.parent}", param_hint="--report")
    with show_progress() as progress:
        fused = transform(model, progress=progress, **settings)
        progress("checking")
        differences = fused.check(check_inputs) if check or check_inputs else []
    if differences:
        rows = [(difference.output, f"{difference.largest:.2g}") for difference in differences]
        print_lines(terminal.format_table([("OUTPUT", "LARGEST DIFFERENCE"), *rows]))
    if mismatches := [difference for difference in differences if not difference.acceptable]:
        names = ", ".join(repr(difference.output) for difference in mismatches)
        location = f"output{'s' * (len(mismatches) > 1)} {names} {mismatches[0].condition}"
        raise ScopefuseError(f"the fused model differs in {location}, so nothing was written")
    with show_progress() as progress:
        progress("writing")
        fused.save(output)
        for report in reports:
            try:
                fused.save_report(report)
            except ScopefuseError as error:
                raise ScopefuseError(f"{error}; the model was written to {output}") from error
    print_lines(
        [
            *terminal.format_summary(fused.report),
            *(terminal.escape_text(f"Wrote {path}") for path in (output, *reports)),
        ]
    )


def print_lines(lines: Iterable[str]) -> None:
    click.echo("\n".join(lines))


@contextmanager
def show_progress() -> Iterator[Callable[[str], None]]:
    if not sys.stderr.isatty():
        yield lambda step: None
        return
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status("starting") as status:
        yield lambda step: status.update(Text(step))
