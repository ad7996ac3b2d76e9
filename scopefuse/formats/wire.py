"""Reading and writing protobuf messages while their large tensors stay where they are.

On reading, each large payload is swapped for a short token, which leaves a small message for the protobuf library to
parse. Tokens travel with their tensors through any edit. On writing, they are swapped back for byte ranges.
"""

import math
import os
import re
import stat
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from threading import Lock
from typing import Any, BinaryIO

import numpy as np
from google.protobuf.message import DecodeError

from scopefuse.errors import ModelError
from scopefuse.formats import tensors
from scopefuse.formats.varints import open_varints
from scopefuse.graph.lazy_tensor import LazyTensor, defer_call
from scopefuse.graph.tensor_info import Array
from scopefuse.limits import MAX_GRAPH_ENTRIES, MAX_MESSAGE_BYTES, MAX_MESSAGE_DEPTH, check_limit

LARGE = 1 << 14
_WINDOW = 1 << 15
_PIECE = 1 << 20
_ONNX_GRAPH_FIELD, _ONNX_NODE_FIELD = 7, 1
_GRAPHS = ("GraphProto", "FunctionProto", "GraphDef", "FunctionDef")
# The fields that can stay on disk, and the size of their items.
_PAYLOADS = {"raw_data": 1, "float_data": 4, "double_data": 8, "tensor_content": 1, "float_val": 4, "double_val": 8}
_PAYLOADS |= dict.fromkeys(("int32_data", "int64_data", "uint64_data", "half_val", "int_val", "int64_val"), 1)


class ByteSource:
    """A file, read in pieces because a memory map would count towards resident memory; or bytes."""

    def __init__(self, content: Path | bytes, *, transient: bool = False) -> None:
        self.transient = transient
        """Whether it is one of many files, which cannot all stay open."""
        self.path = content if isinstance(content, Path) else None
        self._bytes = b"" if isinstance(content, Path) else content
        self._file: BinaryIO | None = None
        self._lock = Lock()
        self._stamp = _stamp(content.stat()) if isinstance(content, Path) else None
        self.size = self._stamp[0] if self._stamp else len(self._bytes)

    def close(self) -> None:
        """Give the file's descriptor back. The next read opens it again."""
        if self._file:
            self._file.close()
            self._file = None

    __del__ = close

    def _open(self, path: Path) -> BinaryIO:
        if self._file is None:
            try:
                self._file = path.open("rb", buffering=0)
            except OSError as error:
                raise ModelError(f"cannot read {path}: {error.strerror}") from error
        if _stamp(os.fstat(self._file.fileno())) != self._stamp:
            raise ModelError(f"{path} changed while it was in use")
        return self._file

    def check_unchanged(self) -> None:
        if self.path:
            self._open(self.path)
        if self.transient:
            self.close()

    def read(self, offset: int, length: int) -> bytes:
        if self.path is None:
            return self._bytes[offset : offset + length]
        with self._lock:
            (file := self._open(self.path)).seek(offset)
            return file.read(max(0, min(length, self.size - offset)))

    def copy(self, offset: int, length: int, into: BinaryIO) -> None:
        """In pieces that stay in the processor's cache, which beats copy_file_range at unaligned offsets."""
        end = offset + length
        while offset < end:
            # Each piece but the first starts on a boundary of the output, so no page is written twice.
            if not (piece := self.read(offset, min(end - offset, _PIECE - into.tell() % _PIECE))):
                raise ModelError(f"{self.path} became shorter while it was in use")
            offset += into.write(piece)


def _stamp(status: os.stat_result) -> tuple[int, int]:
    """What tells that a file is still the one whose offsets were noted."""
    if not stat.S_ISREG(status.st_mode):
        raise ModelError("this is not a regular file")
    return status.st_size, status.st_mtime_ns


@dataclass(frozen=True, slots=True)
class ByteRange:
    source: ByteSource
    offset: int
    length: int

    def __len__(self) -> int:
        return self.length

    def read(self) -> bytes:
        return self.source.read(self.offset, self.length)

    def read_part(self, offset: int, length: int) -> bytes:
        return self.source.read(self.offset + offset, length)


@dataclass(frozen=True, slots=True)
class ComputedBytes:
    """The encoding of a tensor that is evaluated when it is written."""

    tensor: LazyTensor

    def __len__(self) -> int:
        return math.prod(self.tensor.shape) * tensors.item_size(self.tensor.dtype)

    def __iter__(self) -> Iterator[bytes]:
        return (tensors.to_bytes(chunk, self.tensor.dtype) for chunk in self.tensor.iterate_chunks())

    def read(self) -> bytes:
        return b"".join(self)


Chunk = bytes | ByteRange | ComputedBytes


def open_tensor(chunks: list[Chunk], dtype: str, shape: tuple[int, ...]) -> LazyTensor:
    """Return the tensor that `chunks` encode, without reading it."""
    if (length := sum(map(len, chunks))) != math.prod(shape) * tensors.item_size(dtype):
        raise ModelError(f"a {dtype} tensor of shape {list(shape)} has {length} bytes")
    match chunks:
        case [ComputedBytes(tensor)]:
            return tensor if tensor.shape == shape else defer_call(np.reshape, [tensor, shape], {})
        case [ByteRange(source, offset)]:

            def read_elements(start: int, count: int) -> Array:
                size = tensors.item_size(dtype)
                content = source.read(offset + start * size, count * size)
                if source.transient:
                    source.close()
                return tensors.from_bytes(content, dtype, [count])

            return LazyTensor.from_rows(dtype, shape, read_elements)
    elements = tensors.from_bytes(join_chunks(chunks), dtype, [math.prod(shape)])
    return LazyTensor.from_rows(dtype, shape, lambda start, count: elements[start : start + count])


def _in_turn(chunks: list[Chunk]) -> Iterator[Chunk]:
    """The chunks, with a file closed when the next one is reached: a model may have thousands."""
    last: ByteSource | None = None
    for chunk in chunks:
        if isinstance(chunk, ByteRange):
            if last and last is not chunk.source and last.transient:
                last.close()
            last = chunk.source
        yield chunk


def write_chunks(chunks: list[Chunk], into: BinaryIO) -> None:
    for chunk in _in_turn(chunks):
        if isinstance(chunk, ByteRange):
            chunk.source.copy(chunk.offset, chunk.length, into)
        else:
            into.writelines([chunk] if isinstance(chunk, bytes) else chunk)


def join_chunks(chunks: list[Chunk]) -> bytes:
    return b"".join(chunk if isinstance(chunk, bytes) else chunk.read() for chunk in _in_turn(chunks))


class LazyTensorStore:
    """The large tensors of one model."""

    def __init__(self) -> None:
        self._spans: list[ByteRange | ComputedBytes] = []
        # Hexadecimal digits survive being parsed as floats or varints, and no file can guess them.
        self._prefix = os.urandom(12).hex().encode()
        self._token = re.compile(self._prefix + b"([0-9a-f]{8})")

    def token(self, span: ByteRange | ComputedBytes) -> bytes:
        self._spans.append(span)
        return self._prefix + b"%08x" % (len(self._spans) - 1)

    @property
    def byte_count(self) -> int:
        return sum(map(len, self._spans))

    def holds_token(self, content: bytes) -> bool:
        return self._prefix in content

    def restore(self, content: bytes) -> list[Chunk]:
        """One payload, with its tokens swapped back."""
        parts = enumerate(self._token.split(content))
        return [self._spans[int(part, 16)] if position % 2 else part for position, part in parts if part]

    def restore_list(self, values: Sequence[float], dtype: str) -> list[Chunk]:
        """The raw bytes of a typed value list, with its tokens swapped back."""
        if not self._spans or len(values) < len(self._prefix) or dtype in ("float32", "float64"):
            return self.restore(tensors.pack_list(values, dtype))
        # Each byte of a token was parsed as one integer.
        chunks: list[Chunk] = []
        done = 0
        for token in self._token.finditer(bytes(int(value) & 0xFF for value in values)):
            span = self._spans[int(token[1], 16)]
            assert isinstance(span, ByteRange)
            tensor = open_varints(span.read_part, len(span), dtype)
            chunks += [tensors.pack_list(values[done : token.start()], dtype), ComputedBytes(tensor)]
            done = token.end()
        return list(filter(None, [*chunks, tensors.pack_list(values[done:], dtype)]))

    def parse(self, source: ByteSource, message_class: Any) -> Any:
        if source.size > MAX_MESSAGE_BYTES:
            raise ModelError("the file exceeds protobuf's limit of 2 GiB")
        skeleton = _rewrite(
            source,
            (0, source.size),
            message_class.DESCRIPTOR,
            lambda start, end: end - start >= LARGE,
            lambda start, end: [self.token(ByteRange(source, start, end - start))],
        )
        try:
            return message_class.FromString(join_chunks(skeleton))
        except DecodeError as error:
            if "UTF-8" in str(error):
                raise ModelError("a name or another string in the file is not UTF-8") from error
            name, depth = message_class.DESCRIPTOR.name, MAX_MESSAGE_DEPTH
            raise ModelError(f"the file is damaged, is not a {name}, or nests more than {depth} deep") from error

    def serialize(self, message: Any, *, nodes_last: bool = False) -> list[Chunk]:
        skeleton = message.SerializeToString(deterministic=True)
        if nodes_last:
            skeleton = _move_nodes_last(skeleton)
        tokens = [match.start() for match in self._token.finditer(skeleton)] if self._spans else []
        if not tokens:
            return [skeleton]
        chunks = _rewrite(
            ByteSource(skeleton),
            (0, len(skeleton)),
            message.DESCRIPTOR,
            lambda start, end: bisect_left(tokens, start) != bisect_left(tokens, end),
            lambda start, end: self.restore(skeleton[start:end]),
        )
        if sum(map(len, chunks)) > MAX_MESSAGE_BYTES:
            raise ModelError("the model would exceed protobuf's limit of 2 GiB")
        return chunks


def _move_nodes_last(model: bytes) -> bytes:
    """Fields may come in any order. With an ONNX graph's nodes last, fusion leaves its weights at the same offsets."""
    source = ByteSource(model)
    for number, _, start, stop in _delimited_fields(source, 0, len(model)):
        if number == _ONNX_GRAPH_FIELD:
            nodes = takewhile(lambda field: field[0] == _ONNX_NODE_FIELD, _delimited_fields(source, start, stop))
            middle = max((end for *_, end in nodes), default=start)
            return model[:start] + model[middle:stop] + model[start:middle] + model[stop:]
    return model


def _rewrite(
    source: ByteSource,
    extent: tuple[int, int],
    descriptor: Any,
    matters: Callable[[int, int], bool],
    swap: Callable[[int, int], list[Chunk]],
    depth: int = 0,
) -> list[Chunk]:
    """A message with the payloads that matter swapped, and the lengths around them corrected."""
    if depth > MAX_MESSAGE_DEPTH:
        raise ModelError(f"the file's messages nest more than {MAX_MESSAGE_DEPTH} deep")
    chunks: list[Chunk] = []
    done, end = extent
    for count, (number, length_at, start, stop) in enumerate(_delimited_fields(source, *extent), 1):
        if count > MAX_GRAPH_ENTRIES and descriptor.name in _GRAPHS:
            check_limit(count, MAX_GRAPH_ENTRIES, "entries in one graph")
        if not matters(start, stop) or (field := descriptor.fields_by_number.get(number)) is None:
            continue
        if field.message_type:
            content = _rewrite(source, (start, stop), field.message_type, matters, swap, depth + 1)
        elif field.name in _PAYLOADS:
            if (stop - start) % _PAYLOADS[field.name]:
                raise ModelError(f"the file is damaged: a tensor's {field.name} ends within a number")
            content = swap(start, stop)
        else:
            continue
        chunks += [source.read(done, length_at - done) + _encode_varint(sum(map(len, content))), *content]
        done = stop
    return [*chunks, source.read(done, end - done)]


def _delimited_fields(source: ByteSource, position: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """The number of each length-delimited field, and where its length, its content and the next field start."""
    window, base, limit = b"", position, position
    groups = 0  # No schema of ours has a group, so the fields within one are not the message's own.
    try:
        while position < end:
            if position + 20 > limit and limit < end:
                window, base = source.read(position, min(_WINDOW, end - position)), position
                limit = base + len(window)
            tag, at = _varint(window, position - base)
            if tag < 8 or (wire_type := tag & 7) > 5:
                raise ModelError("the file is damaged, or is not a protobuf message")
            if wire_type == 2:
                length, start = _varint(window, at)
                position = base + start + length
                if position <= end and not groups:
                    yield tag >> 3, base + at, base + start, position
            elif wire_type in (3, 4):
                position, groups = base + at, groups + (1 if wire_type == 3 else -1)
            else:
                position = base + (_varint(window, at)[1] if wire_type == 0 else at + (8 if wire_type == 1 else 4))
    except IndexError:
        position = end + 1
    if position > end:
        raise ModelError("the file is cut short or damaged")


def _varint(buffer: bytes, at: int) -> tuple[int, int]:
    if (value := buffer[at]) < 0x80:
        return value, at + 1
    value &= 0x7F
    for count in range(1, 10):
        byte = buffer[at + count]
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise IndexError("a varint has at most ten bytes")


def _encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
