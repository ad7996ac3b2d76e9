"""Copying weights to the output on another core, while the graph is still being fused."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from threading import Thread

from scopefuse.formats.wire import ByteRange, Chunk, write_chunks

MIN_BYTES = 1 << 24
_BUFFER_BYTES = 1 << 22
"""Large, since each system call has to wait for the interpreter's lock afterwards."""


class EarlyCopy:
    """Predicts that weights keep the offsets which they have in `chunks`. A wrong prediction only costs time.

    The file has no name until it is complete, so nothing is left of it if the process ends before that.
    """

    def __init__(self, directory: Path, chunks: list[Chunk]) -> None:
        self._file = os.fdopen(os.open(directory, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
        self._copied: dict[int, ByteRange] = {}
        self._buffer = memoryview(bytearray(_BUFFER_BYTES))
        self._is_cancelled = False
        self._thread = Thread(target=self._copy_ranges, args=[chunks], daemon=True)
        self._thread.start()

    @staticmethod
    def start(directory: Path, chunks: list[Chunk]) -> EarlyCopy | None:
        """Return None if there is little to copy, or if the system has no unnamed files."""
        if sys.platform == "linux" and sum(map(len, chunks)) >= MIN_BYTES:
            with suppress(OSError):
                return EarlyCopy(directory, chunks)
        return None

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def _copy_ranges(self, chunks: list[Chunk]) -> None:
        # Whatever fails here is tried again by `complete`, which reports it.
        with suppress(OSError):
            os.posix_fallocate(self._file.fileno(), 0, sum(map(len, chunks)))
            for offset, chunk in _enumerate_offsets(chunks):
                if isinstance(chunk, ByteRange) and chunk.source.path and not self._is_cancelled:
                    self._copy_range(chunk.source.path, chunk, offset)

    def _copy_range(self, path: Path, chunk: ByteRange, offset: int) -> None:
        with path.open("rb", buffering=0) as source:
            source.seek(chunk.offset)
            for start in range(0, len(chunk), len(self._buffer)):
                piece = self._buffer[: len(chunk) - start]
                if source.readinto(piece) != len(piece) or os.pwrite(self._file.fileno(), piece, offset + start) != len(
                    piece
                ):
                    return
        self._copied[offset] = chunk

    def complete(self, chunks: list[Chunk], path: Path) -> bool:
        """Write what is missing of `chunks`, and name the file `path`. Returns False if it cannot have that name."""
        self._is_cancelled = True
        self._thread.join()
        if self._file.closed:
            return False
        with self._file as file:
            for offset, chunk in _enumerate_offsets(chunks):
                if isinstance(chunk, ByteRange) and self._copied.get(offset) == chunk:
                    chunk.source.check_unchanged()
                else:
                    file.seek(offset)
                    write_chunks([chunk], file)
            file.truncate(sum(map(len, chunks)))
            file.flush()
            try:
                # Only with a directory descriptor does Python call linkat, which can follow this link.
                os.link(f"/proc/self/fd/{file.fileno()}", path, src_dir_fd=file.fileno())
            except OSError:
                return False
        return True


@dataclass(frozen=True)
class PartlyCopied:
    """The contents of a file, of which an early copy may have written a part."""

    chunks: list[Chunk]
    early_copy: EarlyCopy


def _enumerate_offsets(chunks: list[Chunk]) -> Iterator[tuple[int, Chunk]]:
    return zip(accumulate(map(len, chunks), initial=0), chunks, strict=False)
