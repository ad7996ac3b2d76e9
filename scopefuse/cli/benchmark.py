"""The `benchmark` command, and the options that it shares with `fuse --tune`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

import scopefuse
from scopefuse.cli.options import PATH, Decorator, compose, list_option, outputs_option, parse_shapes
from scopefuse.cli.output import print_lines, show_progress
from scopefuse.report import terminal

_TUNE_PREFIX = "tune_"


def _parse_sizes(_: click.Context, __: click.Parameter, values: Iterable[str]) -> dict[str, int]:
    sizes = {}
    for item in (item for value in values for item in value.split(",")):
        name, _equals, size = (part.strip() for part in item.rpartition("="))
        if not (name and size.isdecimal()):
            raise click.BadParameter(f"{item!r} is not of the form sequence=128")
        sizes[name] = int(size)
    return sizes


def _create_workload_options(prefix: str = "") -> Decorator:
    def name_option(flag: str, keyword: str = "") -> tuple[str, str]:
        return f"--{prefix.replace('_', '-')}{flag}", prefix + (keyword or flag)

    shape_flags, size_flags = name_option("input-shape", "input_shapes"), name_option("size", "sizes")
    return compose(
        click.option(*name_option("inputs"), type=PATH, metavar="FILE.npz", help="Time on these arrays."),
        list_option(*shape_flags, metavar="NAME=1,128", callback=parse_shapes, help="Time on an input of this shape."),
        list_option(*size_flags, metavar="DIM=N", callback=_parse_sizes, help="Time with a named dimension of size N."),
        click.option(*name_option("provider"), metavar="NAME", help="Time on this execution provider, such as CUDA."),
        click.option(*name_option("threads"), type=click.IntRange(1), help="Time with this many threads for each op."),
        click.option(
            *name_option("duration"),
            type=click.FloatRange(0),
            metavar="SECONDS",
            help="Time each model for this long. [default: 2]",
        ),
    )


tuning_options = compose(
    click.option("--tune", is_flag=True, help="Time the exact forms of each class of layer, and keep the fastest."),
    _create_workload_options(_TUNE_PREFIX),
)


def _select_given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value not in (None, {})}


def merge_tuning_options(settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` with those of `tuning_options` as the one keyword `tune`. Each of them implies --tune."""
    workload = {name.removeprefix(_TUNE_PREFIX): settings[name] for name in settings if name.startswith(_TUNE_PREFIX)}
    others = {name: value for name, value in settings.items() if not name.startswith(_TUNE_PREFIX)}
    return {**others, "tune": _select_given(workload) or settings["tune"]}


@click.command()
@click.argument("model", type=PATH)
@click.argument("others", type=PATH, nargs=-1, metavar="[OTHER]...")
@_create_workload_options()
@outputs_option
def benchmark(model: Path, others: tuple[Path, ...], **settings: Any) -> None:
    """Print the latency, memory and session creation time of MODEL beside those of the OTHER models."""
    from scopefuse.runtime.timing import format_shapes

    with show_progress() as progress:
        progress("timing")
        measurements = scopefuse.benchmark(model, *others, **_select_given(settings))
    rows = [("MODEL", "LATENCY", "SPREAD", "SPEEDUP", "PEAK MEMORY", "SESSION CREATION", "LARGEST DIFFERENCE")]
    rows += [
        (
            measurement.name,
            _format_duration(measurement.latency),
            f"{measurement.spread:.1%}",
            f"{measurement.speedup:.2f}x",
            "unknown" if measurement.peak_memory is None else f"{measurement.peak_memory / 2**20:,.0f} MiB",
            _format_duration(measurement.session_creation),
            "no common output" if measurement.difference is None else f"{measurement.difference:.2g}",
        )
        for measurement in measurements
    ]
    first = measurements[0]
    summary = f"{len(first.latencies)} rounds on {format_shapes(first.input_shapes) or 'no inputs'}"
    print_lines([*terminal.format_table(rows), terminal.escape_text(summary)])


def _format_duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"
