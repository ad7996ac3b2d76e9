"""Tensors whose bytes lie in files beside the model."""

import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from scopefuse.errors import ModelError
from scopefuse.formats import tensors
from scopefuse.formats.onnx.protos import DTYPES, TensorProto, is_external
from scopefuse.formats.wire import ByteRange, ByteSource, Chunk, ComputedBytes

if TYPE_CHECKING:
    import onnx

# Runtimes can map a tensor into memory only if it starts on a page.
_PAGE = 4096


class ExternalData:
    def __init__(self, model: Path | None) -> None:
        self._model = model
        self._sources: dict[str, ByteSource] = {}
        self._computed: dict[str, ComputedBytes] = {}
        self._latest: ByteSource | None = None

    @property
    def files(self) -> list[Path]:
        return [self._model.parent / location for location in self._sources] if self._model else []

    def attach(self, tensor: onnx.TensorProto, content: ComputedBytes) -> None:
        """Make `tensor` external, with contents that are in no file yet."""
        location = os.urandom(12).hex()
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=location)
        self._computed[location] = content

    def span(self, tensor: onnx.TensorProto) -> ByteRange | ComputedBytes:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        if (location := entries.get("location", "")) in self._computed:
            return self._computed[location]
        source, needed = self._source(location), _size(tensor)
        try:
            offset = int(entries.get("offset", 0))
            length = int(entries.get("length", 0)) or (source.size - offset if needed is None else needed)
        except ValueError as error:
            raise ModelError(f"tensor {tensor.name!r} has a bad offset or length") from error
        if needed not in (None, length):
            raise ModelError(f"tensor {tensor.name!r} needs {needed} bytes of external data, but is given {length}")
        if offset < 0 or length < 0 or offset + length > source.size:
            raise ModelError(f"external data file {location} is cut short: it lacks tensor {tensor.name!r}")
        return ByteRange(source, offset, length)

    def _source(self, location: str) -> ByteSource:
        """Only the latest stays open."""
        if location not in self._sources:
            self._sources[location] = ByteSource(self._locate(location), transient=True)
        if self._latest and self._latest is not self._sources[location]:
            self._latest.close()
        self._latest = self._sources[location]
        return self._latest

    def _locate(self, location: str) -> Path:
        if self._model is None:
            raise ModelError(f"the model keeps weights in {location}: pass its path, or load them into it first")
        if not isinstance(location, str) or "\0" in location:
            raise ModelError(f"external data {location!r} is not a file name")
        directory = self._model.parent.resolve()
        written, real = Path(os.path.normpath(directory / location)), Path(os.path.realpath(directory / location))
        # In Hugging Face's cache, the model and its data are both links into one directory of blobs.
        if not written.is_relative_to(directory) or not (
            real.is_relative_to(directory) or real.parent == self._model.resolve().parent
        ):
            raise ModelError(f"external data {location!r} lies outside the model's directory")
        try:
            real.stat()
        except FileNotFoundError as error:
            raise ModelError(f"external data file {location!r} is missing") from error
        return real

    def gather(self, model: onnx.ModelProto, location: str) -> list[Chunk]:
        """Point the model's external tensors at one new file, and return that file's content."""
        return lay_out(((tensor, [self.span(tensor)]) for tensor in external_tensors(model)), location)

    def embed(self, model: onnx.ModelProto, token: Callable[[ByteRange | ComputedBytes], bytes]) -> None:
        for tensor in external_tensors(model):
            tensor.raw_data, tensor.data_location = token(self.span(tensor)), TensorProto.DEFAULT
            del tensor.external_data[:]


def lay_out(contents: Iterable[tuple[onnx.TensorProto, list[Chunk]]], location: str) -> list[Chunk]:
    """The content of one data file, at which each tensor is pointed."""
    chunks: list[Chunk] = []
    size = 0
    for tensor, content in contents:
        length = sum(map(len, content))
        padding = -size % (_PAGE if length >= 16 * _PAGE else 16)
        chunks += [bytes(padding), *content]
        size += padding
        del tensor.external_data[:]
        for key, value in (("location", location), ("offset", size), ("length", length)):
            tensor.external_data.add(key=key, value=str(value))
        size += length
    return chunks


def _size(tensor: onnx.TensorProto) -> int | None:
    """Return a tensor's size in bytes, unless it contains strings."""
    dtype = DTYPES.get(tensor.data_type, "")
    # The name of a numeric type has its width, and narrow types are packed.
    width = re.search(r"\d+", "bool8" if dtype == "bool" else dtype)
    if width is None or not tensors.is_plausible(tensor.dims):
        return None
    return -(-math.prod(tensor.dims) * int(width[0]) // 8)


def external_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    graphs = [model.graph, *(g for info in model.training_info for g in (info.initialization, info.algorithm))]
    defaults = [attribute for function in model.functions for attribute in function.attribute_proto]
    attributes = [attribute for function in model.functions for node in function.node for attribute in node.attribute]
    return filter(is_external, _tensors(graphs, defaults + attributes))


def _tensors(
    graphs: Iterable[onnx.GraphProto], attributes: Iterable[onnx.AttributeProto]
) -> Iterator[onnx.TensorProto]:
    for graph in graphs:
        yield from graph.initializer
        yield from (part for sparse in graph.sparse_initializer for part in (sparse.values, sparse.indices))
        yield from _tensors((), (attribute for node in graph.node for attribute in node.attribute))
    for attribute in attributes:
        if attribute.type in (attribute.TENSOR, attribute.TENSORS):
            yield from attribute.tensors or [attribute.t]
        elif attribute.type in (attribute.GRAPH, attribute.GRAPHS):
            yield from _tensors(attribute.graphs or [attribute.g], ())
        elif attribute.type == attribute.SPARSE_TENSOR:
            yield from (attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
