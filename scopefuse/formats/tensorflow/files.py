"""The files that accompany a TensorFlow model: a MetaGraph's checkpoint, and the rest of a SavedModel's directory."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from scopefuse.errors import ModelError
from scopefuse.formats.output import SAVED_MODEL_FILES, Content, write_files, write_folder

FINGERPRINT = "fingerprint.pb"
_STANDARD = {*SAVED_MODEL_FILES, FINGERPRINT, "keras_metadata.pb", "variables", "assets", "assets.extra", "debug"}
_CHECKPOINT = re.compile(r"\.index|\.data-\d{5}-of-\d{5}|(-\d{5}-of-\d{5})?")


@contextmanager
def _wrap_os_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(f"cannot use {error.filename}: {error.strerror}") from error


@_wrap_os_errors()
def write_meta_graph(path: Path, content: Content, source: Path | None) -> None:
    """Write `NAME.meta`, and replace the checkpoint with the prefix `NAME` by a copy of the source's."""
    checkpoint = _find_checkpoint(source) if source else {}
    prefix = path.name.removesuffix(".meta")
    files: dict[Path, Content] = {path.parent / (prefix + suffix): file for suffix, file in checkpoint.items()}
    if path in files:
        raise ModelError(f"{path} must end in .meta, since its checkpoint takes the name without that suffix")

    def list_obsolete() -> list[Path]:
        # A file named like the bare prefix need not be a checkpoint.
        earlier = [file for suffix, file in _find_checkpoint(path).items() if suffix]
        if earlier and source and not checkpoint:
            raise ModelError(f"{source} has no checkpoint, so {path} would be paired with the unrelated {earlier[0]}")
        # Without a source, the checkpoint at the output may be the only copy of this model's variables.
        return earlier if source else []

    write_files({**files, path: content}, [source, *checkpoint.values()], list_obsolete=list_obsolete)


def _find_checkpoint(meta_graph: Path) -> dict[str, Path]:
    """Return the files of the checkpoint beside a MetaGraph, by the suffix that follows their prefix."""
    prefix = meta_graph.name.removesuffix(".meta")
    files = sorted(file for file in meta_graph.parent.iterdir() if file.name.startswith(prefix) and file != meta_graph)
    by_suffix = {file.name.removeprefix(prefix): file for file in files}
    return {suffix: file for suffix, file in by_suffix.items() if _CHECKPOINT.fullmatch(suffix) and file.is_file()}


@_wrap_os_errors()
def write_saved_model(path: Path, name: str, content: Content, source: Path | None, *, changed: bool) -> None:
    """Write a directory with `content` as the file `name`, and a copy of everything beside the file `source`."""
    files, links = _list_auxiliary_files(source) if source else ({}, {})
    if changed:
        files.pop(Path(FINGERPRINT), None)
    files[Path(name)] = content
    if source:
        real, directory = path.resolve(), source.parent.resolve()
        input_paths = [directory, source, *links.values(), *(file for file in files.values() if isinstance(file, Path))]
        if any(input_path.resolve().is_relative_to(real) for input_path in input_paths):
            raise ModelError(f"writing {path} would overwrite the input")
        if real.is_relative_to(directory):
            raise ModelError(f"{path} is inside the input")
    # Without a source, the earlier output may be the only copy of this model's variables.
    replaceable = {file.parts[0] for file in (*files, *links)} | (_STANDARD if source else {FINGERPRINT})
    write_folder(path, files, links, check_replaceable=partial(_check_replaceable, path, replaceable))


def _check_replaceable(path: Path, replaceable: set[str]) -> None:
    if not path.exists():
        return
    if not path.is_dir():
        raise ModelError(f"{path} is a file, but a SavedModel is a directory")
    names = {entry.name for entry in path.iterdir()}
    if names and names.isdisjoint(SAVED_MODEL_FILES):
        raise ModelError(f"{path} is not a SavedModel, so it is not replaced")
    if others := sorted(names - replaceable):
        raise ModelError(f"{path} is not replaced, since {others[0]} in it would be lost")


def _list_auxiliary_files(source: Path) -> tuple[dict[Path, Content | None], dict[Path, Path]]:
    """The files to copy, and the links that stay links: a model must not make us copy files from elsewhere."""
    directory, blobs = source.parent.resolve(), source.resolve().parent
    files: dict[Path, Content | None] = {}
    links: dict[Path, Path] = {}
    worklist = [entry for entry in sorted(directory.iterdir()) if entry.name not in SAVED_MODEL_FILES]
    for entry in worklist:
        name, real = entry.relative_to(directory), Path(os.path.realpath(entry))
        # In Hugging Face's cache, every file is a link into one directory of blobs.
        if real.is_file() and (real.is_relative_to(directory) or real.parent == blobs):
            files[name] = real
        elif entry.is_symlink():
            links[name] = real
        elif entry.is_dir():
            files[name] = None
            worklist += sorted(entry.iterdir())
    return files, links
