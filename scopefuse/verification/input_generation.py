"""The test inputs of a region: every scale, the full range of indices, NaN and infinities."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import pairwise

import numpy as np

from scopefuse.errors import require
from scopefuse.graph.core import Node, Port
from scopefuse.graph.op_schema import InputMutator, OpCategory
from scopefuse.graph.tensor_info import INTEGERS, MANTISSA_BITS, Array
from scopefuse.semantics.concrete_shapes import ConcreteShapes

type InputConstraints = Mapping[Port, Callable[[Array], Array]]
"""For some inputs, a function that gives a test input a property which the real tensor is proved to have."""

_SCALES = (1.0, 4.0, 30.0, 1e5, 1e-2, 1e-4, 1e-7, 1e-13, 0.0)
_SECONDARY_SCALES = (1e5, 1e-5, 1e-13)
_LARGE_INTEGER = 1 << 15


@dataclass(frozen=True)
class InputPlan:
    """Describes one test case."""

    description: str
    """Completes the sentence "differs from the reference ..."."""
    scales: Sequence[float] = ()
    """The scale of each float input; 1 for those that are not listed."""
    mutator: InputMutator | None = None
    integer_range: range | None = None
    """The integer inputs cover it, as far as the region accepts them. By default they are below 10."""


class InputGenerator:
    """Draws random inputs at some concrete shapes. Every run of the program draws the same sequence."""

    def __init__(self, shapes: ConcreteShapes, constraints: InputConstraints | None = None) -> None:
        self._shapes = shapes
        self._constraints = constraints or {}
        self._seed = shapes.variant
        self._quantized = {node.operands[0] for node in shapes.steps if node.op == "dequantize"}

    def draw(self, plan: InputPlan | None = None) -> list[Array | None]:
        ports, plan = self._shapes.region.inputs, plan or InputPlan("")
        arrays: dict[Port | None, Array | None] = {None: None}
        for port, scale in zip(ports, [*plan.scales, *[1.0] * len(ports)], strict=False):
            if port and port not in arrays:
                arrays[port] = self._draw_tensor(port, scale, plan.integer_range)
        if plan.mutator:
            plan.mutator([arrays[port] for port in ports])  # type: ignore[misc]
        for port, constrain in self._constraints.items():
            if (array := arrays.get(port)) is not None:
                arrays[port] = np.asarray(constrain(array))
        return [arrays[port] for port in ports]

    def _draw_tensor(self, port: Port, scale: float, integer_range: range | None) -> Array:
        self._seed += 2
        values = generate_random_values(self._shapes.get_shape(port), self._seed)
        if port.dtype in MANTISSA_BITS:
            return np.asarray(values * scale)
        if port.dtype == "bool":
            return np.asarray(values > -0.4)
        require(port.dtype in INTEGERS, f"the dtype of {port} is {port.dtype or 'unknown'}", at=port.node)
        if integer_range is None and port in self._quantized:
            integer_range = range(-128, 256)
        if integer_range is None:
            return np.asarray(np.abs(values * 1.5), port.dtype)
        limits = np.iinfo(str(port.dtype))
        low, high = max(integer_range.start, limits.min), min(integer_range.stop - 1, limits.max)
        integers = np.asarray(np.rint(low + (to_uniform(values) + 1) / 2 * (high - low)), port.dtype)
        integers.flat[-1:] = high
        return integers


def plan_scales(inputs: Sequence[Port | None], constants: Sequence[float]) -> Iterator[InputPlan]:
    """Scale the first input alone, also to each constant, then all together, then each other input alone."""
    scales = list(_SCALES)
    for constant in filter(None, constants):
        for candidate in (abs(constant), math.sqrt(abs(constant))):
            if not any(0.25 < scale / candidate < 4 for scale in scales):
                scales.append(candidate)
    schedule = [[scale] for scale in (1.0, *scales)]
    for scale in _SECONDARY_SCALES if len(inputs) > 1 else ():
        schedule.append([scale] * len(inputs))
        schedule += ([*[1.0] * index, scale] for index in range(1, len(inputs)) if inputs[index])
    return (InputPlan(f"on values near {scales[-1]:.2g}", scales) for scales in schedule)


def plan_special_values(inputs: Sequence[Port | None]) -> Iterator[InputPlan]:
    """Put NaN, and then both infinities, into each float input that is not a weight."""
    for index, port in enumerate(inputs):
        if port and port.dtype in MANTISSA_BITS and not port.facts.weight and not port.facts.known:
            yield InputPlan(f"on NaN in input {index}", mutator=partial(_inject_values, index, np.nan, None))
            yield InputPlan(f"on infinities in input {index}", mutator=partial(_inject_values, index, np.inf, -np.inf))


def plan_thresholds(constants: Sequence[float]) -> Iterator[InputPlan]:
    """Two thresholds may enclose an interval too narrow for sampling to hit, though it covers both sides of each."""
    for low, high in pairwise(sorted(constants)):
        if high - low < abs(high):
            yield InputPlan(f"between {low:.2g} and {high:.2g}", mutator=partial(_fill_half, (low + high) / 2))


def plan_quantization_ties(inputs: Sequence[Port | None], nodes: Sequence[Node]) -> Iterator[InputPlan]:
    """Sampling never hits the midpoint of two steps, which is where rounding modes differ."""
    for x, scale, *_ in (node.operands for node in nodes if node.op == "quantize"):
        if x in inputs and (step := scale.facts.number):
            yield InputPlan("on ties between two steps", mutator=partial(_fill_ties, inputs.index(x), step))


def plan_integer_ranges(shapes: ConcreteShapes, nodes: Sequence[Node]) -> Iterator[InputPlan]:
    """Cover each axis that an integer input could index, and a range beyond every small constant."""
    if any(port and port.dtype in INTEGERS and not port.facts.known for port in shapes.region.inputs):
        tables = (node.operands[0] for node in nodes if node.kind is OpCategory.INDEX and len(node.operands) > 1)
        bounds = {size for port in tables if port.facts.shape for size in shapes.get_shape(port)}
        bounds.update(2 * int(abs(constant)) + 2 for constant in collect_scalar_constants(nodes, INTEGERS))
        for bound in sorted(bounds | {_LARGE_INTEGER}):
            yield InputPlan(f"on integers below {bound}", integer_range=range(bound))
            yield InputPlan(f"on integers within ±{bound}", integer_range=range(-bound, bound))


def narrow_integer_range(plan: InputPlan) -> InputPlan | None:
    """Return the plan to try if the region rejects the integers of `plan`."""
    if plan.integer_range is None or plan.integer_range.stop < 3:
        return None
    start, stop = plan.integer_range.start, plan.integer_range.stop
    return replace(plan, integer_range=range(-(-start * 2 // 3), stop * 2 // 3))


def collect_scalar_constants(nodes: Sequence[Node], dtypes: frozenset[str] | None = None) -> list[float]:
    """Return the finite uniform operands of `nodes`, of some dtypes or of all, and their float attributes."""
    infos = [port.facts for node in nodes for port in node.operands if dtypes is None or port.dtype in dtypes]
    constants = [info.number for info in infos if info.number is not None]
    if dtypes is None:
        constants += (value for node in nodes for value in node.arguments.values() if isinstance(value, float))
    return [value for value in dict.fromkeys(constants) if math.isfinite(value)]


def _inject_values(index: int, first: float, last: float | None, inputs: list[Array]) -> None:
    inputs[index].flat[:1] = first
    if last is not None:
        inputs[index].flat[-1:] = last


def _fill_half(value: float, inputs: list[Array]) -> None:
    inputs[0].flat[::2] = value


def _fill_ties(index: int, step: float, inputs: list[Array]) -> None:
    inputs[index].flat = (np.arange(inputs[index].size) % 8 - 3.5) * step


def generate_random_values(shape: tuple[int, ...], seed: int) -> Array:
    """Return values from a logistic distribution with about unit variance."""
    table, count = _create_random_table(), math.prod(shape)
    # The table's length is prime, so every stride visits all of it before it repeats.
    start, stride = seed * 1009, seed * 37 % (table.size - 1) + 1
    period = table.take(np.arange(start, start + min(count, table.size) * stride, stride) % table.size)
    return period.reshape(shape) if count <= table.size else np.resize(period, shape)


def to_uniform(values: Array) -> Array:
    """Map the values of `generate_random_values` to the interval from -1 to 1."""
    return np.asarray(np.tanh(values / 1.2))


@cache
def _create_random_table() -> Array:
    """A hash gives the same values on every machine, without the cost of importing numpy.random."""
    state = np.arange(1, 1 << 13, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ state >> np.uint64(shift)) * np.uint64(factor)
    uniform = ((state >> np.uint64(12)) + 0.5) / 2.0**52
    return np.log(uniform / (1 - uniform)) * 0.6
