"""The `convert` command."""

import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr
from functools import partial
from pathlib import Path
from typing import Any

import click

from scopefuse.cli.options import PATH, fusion_options, list_option
from scopefuse.cli.output import output_options, write_outputs


def _split_names(_: click.Context, __: click.Parameter, values: Iterable[str]) -> list[str]:
    """Split at the commas that are not inside a shape."""
    return [name.strip() for value in values for name in re.split(r",(?![^\[]*\])", value) if name.strip()]


_listed = partial(list_option, callback=_split_names)


@click.command()
@click.argument("model", type=PATH)
@click.option("-o", "--output", type=PATH, metavar="OUT.onnx", required=True, help="Where to write.")
@_listed(
    "--inputs", help="Tensors to feed, each with an optional shape. [default: the placeholders]", metavar="A,B[1,8]"
)
@click.option("--signature", "--signature_def", help="The SavedModel's signature. [default: serving_default]")
@_listed("--tag", help="The tags of the SavedModel's graph. [default: serve]")
@_listed("--rename-inputs", help="New names for the inputs, in order.")
@_listed("--rename-outputs", help="New names for the outputs, in order.")
@_listed("--inputs-as-nchw", help="NHWC inputs that the ONNX model takes as NCHW.")
@_listed("--outputs-as-nchw", help="NHWC outputs that the ONNX model returns as NCHW.")
@click.option("-v", "--verbose", is_flag=True, help="Show the logs of TensorFlow and tf2onnx.")
@output_options
@fusion_options
def convert(model: Path, output: Path, verbose: bool, **settings: Any) -> None:
    """Convert the TensorFlow MODEL to ONNX, with its layers intact."""
    from scopefuse.converters import conversion

    if not output.parent.is_dir():
        raise click.BadParameter(f"there is no directory {output.parent}", param_hint="--output")
    with _show_logs() if verbose else _suppress_logs():
        write_outputs(conversion.convert, model, output, **settings)


@contextmanager
def _show_logs() -> Iterator[None]:
    import logging

    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "0"
    logging.basicConfig()
    logging.getLogger("tf2onnx").setLevel(logging.INFO)
    yield


@contextmanager
def _suppress_logs() -> Iterator[None]:
    """No setting silences TensorFlow's C++ code, so redirect descriptor 2 to the null device but keep `sys.stderr`."""
    import logging

    loggers = [logging.getLogger(name) for name in ("tensorflow", "absl")]
    with open(os.dup(2), "w") as original_stderr, open(os.devnull, "w") as null_device, warnings.catch_warnings():  # noqa: PTH123
        warnings.simplefilter("ignore")
        os.dup2(null_device.fileno(), 2)
        for logger in loggers:
            logger.disabled = True
        try:
            with redirect_stderr(original_stderr if sys.stderr is sys.__stderr__ else sys.stderr):
                yield
        finally:
            os.dup2(original_stderr.fileno(), 2)
            for logger in loggers:
                logger.disabled = False
