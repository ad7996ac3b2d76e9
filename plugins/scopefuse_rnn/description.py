"""What a fused recurrent op computes. These records are its attributes, with each tensor as the index of an input."""

import base64
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Literal, cast

import numpy as np
from pydantic import PlainSerializer, PlainValidator, SerializationInfo, TypeAdapter

from scopefuse import Array, Attributes, Port

type Fill = Literal["zero", "previous", "state"]


def _get_input_index(port: Port, info: SerializationInfo) -> int:
    indices = cast("dict[Port, int]", info.context)
    return indices.setdefault(port, len(indices))


type Input = Annotated[
    Port, PlainValidator(lambda index, info: info.context[index]), PlainSerializer(_get_input_index, int)
]


@dataclass(frozen=True)
class Block:
    """The box from `start` to `stop` of an input, seen as a matrix or a vector."""

    input: Input
    start: tuple[int, ...]
    stop: tuple[int, ...]
    shape: tuple[int, ...]
    transposed: bool = False
    """Whether the input stores the matrix as [outputs, inputs]."""

    def cut(self, array: Array) -> Array:
        box = array[tuple(map(slice, self.start, self.stop, strict=False))]
        return box.reshape(self.shape[::-1]).T if self.transposed else box.reshape(self.shape)


@dataclass(frozen=True)
class Values:
    """A weight that is a constant inside the loop, and so cannot be an input."""

    shape: tuple[int, ...]
    dtype: str
    base64: str

    @classmethod
    def from_array(cls, array: Array) -> Values:
        return cls(array.shape, array.dtype.str, base64.b64encode(array.tobytes()).decode())

    @property
    def array(self) -> Array:
        return np.frombuffer(base64.b64decode(self.base64), self.dtype).reshape(self.shape)


type Weight = Block | Values


@dataclass(frozen=True)
class Gate[W]:
    """x @ kernel + h @ recurrent_kernel + biases + offset + peephole * c, before its activation."""

    name: str
    kernel: W
    recurrent_kernel: W
    biases: tuple[W, ...] = ()
    recurrent_biases: tuple[W, ...] = ()
    """Those that a GRU's reset gate scales along with the recurrent product."""
    offset: float = 0.0
    peephole: W | None = None

    def map[V](self, convert: Callable[[W], V]) -> Gate[V]:
        kernels = convert(self.kernel), convert(self.recurrent_kernel)
        biases = tuple(map(convert, self.biases)), tuple(map(convert, self.recurrent_biases))
        peephole = None if self.peephole is None else convert(self.peephole)
        return Gate(self.name, *kernels, *biases, self.offset, peephole)


@dataclass(frozen=True)
class Cell[W]:
    """One step; `equations.advance` defines it."""

    kind: Literal["LSTM", "GRU", "RNN"]
    gates: tuple[Gate[W], ...]
    activations: tuple[str, ...]
    reset_after: bool = False
    update_keeps: bool = True
    """Whether a GRU's update gate multiplies the old state, and not the candidate."""
    projection: W | None = None
    subtracts_state: Literal[True] | None = None
    """Whether a GRU blends as h + weight * (candidate - h), which is NaN for an infinite h."""

    def map[V](self, convert: Callable[[W], V]) -> Cell[V]:
        """Return the same cell with each weight converted."""
        gates = tuple(gate.map(convert) for gate in self.gates)
        projection = None if self.projection is None else convert(self.projection)
        flags = self.reset_after, self.update_keeps
        return Cell(self.kind, gates, self.activations, *flags, projection, self.subtracts_state)


@dataclass(frozen=True)
class Steps:
    """A sequence: one tensor with a time axis, or one tensor per step."""

    inputs: tuple[Input, ...]
    time_axis: int | None = None


@dataclass(frozen=True)
class State:
    """None stands for zeros."""

    h: Input | None = None
    c: Input | None = None


@dataclass(frozen=True)
class Direction:
    """A pass over the sequence, in which each cell feeds the next. An invalid step leaves the states unchanged."""

    cells: tuple[Cell[Weight], ...]
    initial: tuple[State, ...]
    reverse: bool = False
    """Whether the valid steps are visited last to first."""
    lengths: Input | None = None
    mask: Steps | None = None


@dataclass(frozen=True)
class Output:
    what: Literal["sequence", "step", "h", "c"]
    """A cell's result at every step or at one, or a final state."""
    cell: int = 0
    direction: int = 0
    step: int = -1
    time_axis: int | None = None
    in_input_order: bool = False
    """For a reverse direction: whether the sequence is in input order, rather than in the order visited."""
    fill: Fill = "zero"
    """The output at an invalid step. The last two differ before the first valid step: zeros, or the initial h."""


@dataclass(frozen=True)
class Layer:
    x: Steps
    directions: tuple[Direction, ...]
    outputs: tuple[Output, ...]
    dtype: str

    @property
    def kind(self) -> str:
        return self.directions[0].cells[0].kind

    def encode(self) -> tuple[list[Port], Attributes]:
        """Return the fused op's inputs, x first, and its attributes."""
        indices: dict[Port, int] = {}
        attrs = _create_adapter().dump_python(self, mode="json", context=indices, exclude_none=True)
        return list(indices), attrs | {"fused_count": sum(len(direction.cells) for direction in self.directions)}

    @staticmethod
    def decode(inputs: Sequence[Port | None], attrs: Mapping[str, object]) -> Layer:
        return _create_adapter().validate_python(attrs, context=inputs)


@cache
def _create_adapter() -> TypeAdapter[Layer]:
    return TypeAdapter(Layer)
