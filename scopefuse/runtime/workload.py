"""What models are timed on: inputs, or shapes to generate them from, and the settings of the runtime."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from os import PathLike
from typing import Any, Self

import numpy as np

from scopefuse.errors import ScopefuseError
from scopefuse.graph.core import Port
from scopefuse.graph.op_schema import OpCategory
from scopefuse.graph.symbolic_dims import Dim, Size, Symbol, resolve_dim
from scopefuse.graph.tensor_info import MANTISSA_BITS, Array, TensorInfo
from scopefuse.graph.traversal import breadth_first
from scopefuse.runtime.samples import check_can_generate, load_feed
from scopefuse.runtime.sessions import Feed

_DEFAULT_BATCH_SIZE = 1
_DEFAULT_SIZE = 128


@dataclass(frozen=True)
class Workload:
    inputs: Feed | str | PathLike[str] | None = None
    """Arrays by name, or an .npz file. The other inputs are generated."""
    input_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    sizes: Mapping[str, int] = field(default_factory=dict)
    """The sizes of dynamic dimensions, by their names in the model."""
    provider: str = ""
    """onnxruntime's execution provider, such as "CUDA". The default is the CPU."""
    threads: int = 0
    """How many threads an op may use. With 0 the runtime decides."""
    duration: float = 2.0
    """For how many seconds each model is timed, at least."""

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        names = [option.name for option in fields(cls)]
        if unknown := sorted(options.keys() - names):
            raise ScopefuseError(f"tune has no option {unknown[0]!r}; the options are {', '.join(names)}")
        return cls(**options)

    def __post_init__(self) -> None:
        sizes = [*self.sizes.values(), *(size for shape in self.input_shapes.values() for size in shape)]
        for size in (*sizes, self.threads):
            if not isinstance(size, int | np.integer) or size < 0:
                raise ScopefuseError(f"sizes and thread counts must be integers of at least 0, not {size!r}")
        if not 0 <= self.duration < np.inf:
            raise ScopefuseError(f"duration must be a finite number of seconds of at least 0, not {self.duration}")

    def enumerate_feeds(self, inputs: Mapping[str, TensorInfo], ports: Mapping[str, Port]) -> Iterator[Feed]:
        """Yield feeds to try in turn. `ports` are those of the `inputs` that the model's graph has."""
        given = {strip_port(name): array for name, array in load_feed(self.inputs or {}).items()}
        shapes = {strip_port(name): tuple(shape) for name, shape in self.input_shapes.items()}
        shapes |= {name: array.shape for name, array in given.items()}
        if unknown := sorted(shapes.keys() - inputs.keys()):
            raise ScopefuseError(f"there is no input named {unknown[0]!r}; the inputs are {', '.join(inputs)}")
        generated = {name: info for name, info in inputs.items() if name not in given}
        for name, info in generated.items():
            check_can_generate(name, TensorInfo.intern(info.dtype, shapes.get(name, info.shape)))
        unsized = {name: info.shape or () for name, info in generated.items() if name not in shapes}
        for sizes in _enumerate_sizes(list(unsized.values()), self._bind_symbols(inputs, shapes)):
            all_shapes = shapes | {name: [_evaluate(size, sizes) for size in shape] for name, shape in unsized.items()}
            rng = np.random.default_rng(0)
            yield {
                name: given[name] if name in given else _generate_array(rng, info, all_shapes[name], ports.get(name))
                for name, info in inputs.items()
            }

    def _bind_symbols(self, inputs: Mapping[str, TensorInfo], shapes: Mapping[str, Sequence[int]]) -> dict[Symbol, int]:
        """Return the sizes that `self.sizes` and `shapes` give to the dimensions of `inputs`."""
        dims = dict.fromkeys(size for info in inputs.values() for size in info.shape or () if isinstance(size, Dim))
        names = dict.fromkeys(name for dim in dims if not (name := dim.symbols[0].name).startswith("?"))
        if unknown := sorted(self.sizes.keys() - names.keys()):
            listed = ", ".join(names) or "none"
            raise ScopefuseError(f"no input has a dimension named {unknown[0]!r}; the names are: {listed}")
        pairs: list[tuple[Size, int]] = [
            (dim, self.sizes[n]) for dim in dims if (n := dim.symbols[0].name) in self.sizes
        ]
        for name, shape in shapes.items():
            declared = inputs[name].shape
            if declared is None:
                continue
            fits = all(isinstance(size, Dim) or size == value for size, value in zip(declared, shape, strict=False))
            if len(declared) != len(shape) or not fits:
                raise ScopefuseError(f"input {name} is {inputs[name]}, and cannot have the shape {list(shape)}")
            pairs += zip(declared, shape, strict=True)
        # A dimension that was unified with another gives it its size, unless that has one of its own.
        pairs = [*((resolve_dim(size), value) for size, value in pairs), *pairs]
        return {symbol: value for size, value in pairs if (symbol := _get_symbol(size))}


def strip_port(name: str) -> str:
    """Return `name` without the ":0" that TensorFlow and tf2onnx give to a node's first output."""
    return name.removesuffix(":0")


def _get_symbol(size: Size) -> Symbol | None:
    """Return the symbol that `size` consists of, if it is only that."""
    return size.symbols[0] if isinstance(size, Dim) and size.terms == {(size.symbols[0],): 1} else None


def _list_free_symbols(size: Size, bound: Mapping[Symbol, int]) -> list[Symbol]:
    resolved = size if _get_symbol(size) in bound else resolve_dim(size)
    return [symbol for symbol in resolved.symbols if symbol not in bound] if isinstance(resolved, Dim) else []


def _enumerate_sizes(shapes: Sequence[Sequence[Size]], bound: Mapping[Symbol, int]) -> Iterator[dict[Symbol, int]]:
    """Yield the default sizes, and then those in which one is the sum of two, as the length of a decoder's mask is."""
    sizes = {symbol: _DEFAULT_SIZE for shape in shapes for size in shape for symbol in _list_free_symbols(size, bound)}
    batch = [symbol for shape in shapes for size in shape[:1] for symbol in _list_free_symbols(size, bound)]
    free = [symbol for symbol in sizes if symbol not in batch]
    sizes |= dict.fromkeys(batch, _DEFAULT_BATCH_SIZE) | dict(bound)
    yield sizes
    lengths = dict.fromkeys(_get_symbol(size) for shape in shapes for size in shape[1:])
    first_axes = {_get_symbol(shape[0]) for shape in shapes if shape}
    terms = [symbol for symbol in sizes if symbol not in first_axes and (symbol in bound or symbol in lengths)]
    for total in free[:4]:
        if len(others := [sizes[symbol] for symbol in terms if symbol is not total]) > 1:
            yield sizes | {total: sum(others[:2])}


def _evaluate(size: Size, sizes: Mapping[Symbol, int]) -> int:
    if (symbol := _get_symbol(size)) and symbol in sizes:
        return sizes[symbol]
    resolved = resolve_dim(size)
    return max(resolved, 0) if isinstance(resolved, int) else _evaluate(resolved.substitute(sizes.__getitem__), sizes)


def _generate_array(rng: np.random.Generator, info: TensorInfo, shape: Sequence[int], port: Port | None) -> Array:
    """Floats are normal. Integers are random rows of the table that they index, or else 1, as in a full mask."""
    try:
        if info.dtype in MANTISSA_BITS:
            return np.asarray(rng.standard_normal(shape, np.float32), info.dtype)
        row_count = _count_table_rows(port) if port and info.dtype in ("int32", "int64") else 0
        return np.asarray(rng.integers(row_count, size=shape) if row_count else np.ones(shape), info.dtype)
    except (MemoryError, ValueError) as error:
        raise ScopefuseError(f"cannot generate an input of shape {list(shape)}: {error}") from error


def _count_table_rows(indices: Port) -> int:
    """Return the length of the shortest constant table that `indices` select rows from, or 0 if there is none."""

    def list_copies(port: Port) -> list[Port]:
        nodes = (node for node in port.consumers if node.op in ("cast", "identity") or node.kind is OpCategory.RESHAPE)
        return [node.output for node in nodes if node.operands[0] is port]

    gathers = [node for port in breadth_first([indices], list_copies) for node in port.consumers if node.op == "gather"]
    tables = [node.operands[0].facts for node in gathers if node.arguments.get("axis", 0) == 0]
    lengths = (table.shape[0] for table in tables if table.weight and table.shape)
    return min((length for length in lengths if isinstance(length, int)), default=0)
