"""Output that appears whole or not at all, also if the process is killed or another one writes the same path."""

__lazy_modules__ = ["filecmp", "shutil", "tempfile"]

import errno
import filecmp
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from scopefuse.errors import ModelError
from scopefuse.formats.early_copy import PartlyCopied
from scopefuse.formats.wire import ByteRange, ByteSource, Chunk, write_chunks

SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
_DEVICE_DIRECTORIES = (Path("/dev"), Path("/dev/fd"))

type Content = list[Chunk] | PartlyCopied | Path
"""What to write, or the file to copy."""


def write_files(
    files: Mapping[Path, Content],
    inputs: Iterable[Path | None] = (),
    *,
    list_obsolete: Callable[[], Collection[Path]] | None = None,
) -> None:
    """Write a set of files, of which the last is the one that readers open.

    Several files cannot be replaced at once. So the earlier set is moved away first, starting with that file, which
    is thus never beside files of another set. `list_obsolete` returns further files of the earlier set.
    """
    inputs, main_path = list(inputs), list(files)[-1]
    if len(files) == 1 and not list_obsolete and _is_stream(main_path):
        _check_not_input(main_path, inputs)
        _write_stream(main_path, files[main_path])
        return
    _check_output_paths(files, inputs)
    with _stage(main_path) as create_temporary_path:
        renames = [(_write(create_temporary_path(path), content, path), path) for path, content in files.items()]
        if len(renames) == 1 and not list_obsolete:
            renames[0][0].replace(main_path)
            return
        with _lock_output(main_path):
            obsolete = list_obsolete() if list_obsolete else ()
            _check_output_paths(obsolete, inputs)
            earlier = list(filter(os.path.lexists, dict.fromkeys([*reversed(list(files)), *obsolete])))
            if list(files) == earlier == [main_path]:
                earlier = []
            backups = [(path, _get_temporary_path(path)) for path in earlier]
            _rename_all([*backups, *renames])
        for _, backup in backups:
            _remove(backup)


def write_with_data(
    path: Path, data: Path, content: Callable[[str], tuple[Content, Content]], inputs: Iterable[Path | None]
) -> None:
    """Write a model and the data file that it names. `content` returns both, for a name of the data file.

    An earlier model is first replaced by an interim model that names a copy of the new data, so that the model on disk
    has its own weights at every moment.
    """
    _check_output_paths([path, data], inputs)
    model, weights = content(data.name)
    with _stage(path) as create_temporary_path:
        new_model = _write(create_temporary_path(path), model, path)
        new_data = _write(create_temporary_path(data), weights, data if data.exists() else path)
        # The staging does not own this path, which must outlast a failure once the interim model names it.
        interim_data = _get_temporary_path(data)
        with _lock_output(path):
            if path.exists() and not filecmp.cmp(path, new_model, shallow=False):
                interim_model = _write(create_temporary_path(path), content(interim_data.name)[0], path)
                try:
                    # A hard link would save the copy, but onnx refuses to load one.
                    _write(interim_data, new_data, new_data)
                    interim_model.replace(path)
                finally:
                    if interim_model.exists():
                        _remove(interim_data)
            new_data.replace(data)
            new_model.replace(path)
        _remove(interim_data)


def write_folder(
    path: Path,
    files: Mapping[Path, Content | None],
    links: Mapping[Path, Path],
    *,
    check_replaceable: Callable[[], None] = lambda: None,
) -> None:
    """Build a directory under a temporary name, then replace `path` by it. None stands for a subdirectory."""
    real_path = path.resolve()
    with _stage(path) as create_temporary_path, _lock_output(real_path):
        check_replaceable()
        (directory := create_temporary_path(real_path)).mkdir()
        _copy_mode(real_path, directory)
        for name, content in files.items():
            if content is None:
                (directory / name).mkdir()
            else:
                _write(directory / name, content, real_path / name)
        for name, target in links.items():
            (directory / name).symlink_to(target)
        if not real_path.exists():
            directory.replace(real_path)
        elif not _exchange(directory, real_path):
            _rename_all([(real_path, backup := _get_temporary_path(real_path)), (directory, real_path)])
            _remove(backup)


def _check_output_paths(paths: Iterable[Path], inputs: Iterable[Path | None]) -> None:
    inputs = list(inputs)
    for path in paths:
        _check_not_input(path, inputs)
        if path.is_dir():
            raise ModelError(f"cannot write {path}: it is a directory")
        if _is_stream(path):
            raise ModelError(f"cannot write {path}: it is a device or a pipe, and this output has several files")


def _check_not_input(path: Path, inputs: Iterable[Path | None]) -> None:
    if (file_id := _get_file_id(path)) and any(source and _get_file_id(source) == file_id for source in inputs):
        raise ModelError(f"writing {path} would overwrite the input")


def _is_stream(path: Path) -> bool:
    """/dev/stdout is a link, which leads to a regular file under a redirection."""
    return path.exists() and not path.is_dir() and (not path.is_file() or path.absolute().parent in _DEVICE_DIRECTORIES)


def _write_stream(path: Path, content: Content) -> None:
    """A device or a pipe cannot be replaced, nor written out of order."""
    with tempfile.TemporaryDirectory() as directory, _stage(path):
        staged = _write(Path(directory, "output"), content, None)
        with staged.open("rb") as source, path.open("wb") as stream:
            shutil.copyfileobj(source, stream)


def _copy_mode(source: Path | None, destination: Path) -> None:
    """An output stays as private as the one that it replaces."""
    if source and source.exists():
        shutil.copymode(source, destination)


def _get_file_id(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _get_temporary_path(path: Path) -> Path:
    return path.with_name(f".{path.name[:40]}.{os.urandom(4).hex()}.part")


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def _rename_all(renames: Sequence[tuple[Path, Path]]) -> None:
    """Rename each source to a destination that is free by then. After a failure, undo the renames."""
    try:
        for source, destination in renames:
            source.replace(destination)
    except BaseException:
        # The files tell which renames happened; a counter would miss an interrupt just after one.
        for source, destination in reversed(renames):
            if not os.path.lexists(source):
                destination.replace(source)
        raise


@contextmanager
def _stage(output: Path) -> Iterator[Callable[[Path], Path]]:
    """Yield a function that returns a temporary path beside a given one. What remains at those is removed on exit."""
    temporary_paths: list[Path] = []

    def create_temporary_path(path: Path) -> Path:
        temporary_paths.append(_get_temporary_path(path))
        return temporary_paths[-1]

    try:
        yield create_temporary_path
    except OSError as error:
        raise ModelError(f"cannot write {output}: {error.strerror}") from error
    finally:
        for path in temporary_paths:
            _remove(path)


@contextmanager
def _lock_output(path: Path) -> Iterator[None]:
    """Wait until no other process or thread replaces `path`. The system releases the lock if this process dies."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    lock_path = path.with_name(f".{path.name[:40]}.lock")
    while True:
        with lock_path.open("ab") as lock_file:
            try:
                fcntl.flock(lock_file, fcntl.LOCK_EX)
            except OSError as error:
                if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
                    raise
            # The previous holder removed its file, so a lock on that one excludes nobody.
            status = os.fstat(lock_file.fileno())
            if _get_file_id(lock_path) == (status.st_dev, status.st_ino):
                try:
                    yield
                finally:
                    _remove(lock_path)
                return


def _write(path: Path, content: Content, replaced: Path | None) -> Path:
    if isinstance(content, PartlyCopied):
        if content.early_copy.complete(content.chunks, path):
            _copy_mode(replaced, path)
            return path
        content = content.chunks
    if isinstance(content, Path):
        content = [ByteRange(source := ByteSource(content), 0, source.size)]
    with path.open("xb") as file:
        _copy_mode(replaced, path)
        # Preallocating is faster than growing the file. A full disk shows again when writing.
        with suppress(AttributeError, OSError):
            os.posix_fallocate(file.fileno(), 0, sum(map(len, content)))
        write_chunks(content, file)
    return path


def _exchange(a: Path, b: Path) -> bool:
    """Swap two directories atomically. Returns False where the system cannot."""
    import ctypes

    if os.name != "posix":
        return False
    libc, names = ctypes.CDLL(None), (os.fsencode(a), os.fsencode(b))
    current_directory, swap = -100, 2  # AT_FDCWD; RENAME_EXCHANGE on Linux and RENAME_SWAP on macOS
    if hasattr(libc, "renameat2"):
        return bool(libc.renameat2(current_directory, names[0], current_directory, names[1], swap) == 0)
    return hasattr(libc, "renamex_np") and libc.renamex_np(*names, swap) == 0
