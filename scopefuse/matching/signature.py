"""A formula's parameters, and the values in a region that each type of attribute can be bound to."""

import inspect
import typing
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations
from typing import Annotated, Literal

import numpy as np

from scopefuse.errors import Refusal, require
from scopefuse.graph.core import Port
from scopefuse.graph.op_schema import OpCategory
from scopefuse.graph.tensor_info import Array
from scopefuse.graph.traversal import data_producers, depth_first
from scopefuse.semantics.interpreter import Interpreter
from scopefuse.semantics.ops.reduction import reduced_axes
from scopefuse.verification.input_generation import collect_scalar_constants

Weight = Annotated[Array, "weight"]
"""A tensor that must come from constants and variables alone."""
Axes = Annotated[tuple[int, ...], "axes"]
"""The axes of the first tensor that the region reduces, counted from the end."""
Axis = Annotated[int, "axis"]
"""Any one axis of the first tensor, counted from the end."""
Count = Annotated[int, "count"]
"""The number of parts that the region splits an axis into."""


@dataclass(frozen=True)
class Parameter:
    name: str
    hint: object
    default: object

    @property
    def is_required(self) -> bool:
        return self.default is inspect.Parameter.empty

    @property
    def is_flag(self) -> bool:
        return self.hint is bool and not self.is_required

    @cached_property
    def marker(self) -> str:
        hints = (self.hint, *typing.get_args(self.hint))
        return next((hint.__metadata__[0] for hint in hints if hasattr(hint, "__metadata__")), "")


class Signature:
    """Positional parameters are the fused op's inputs, and keyword-only ones its attributes."""

    def __init__(self, function: Callable[..., object]) -> None:
        hints = typing.get_type_hints(function, include_extras=True)
        self.tensors: list[Parameter] = []
        self.attributes: list[Parameter] = []
        self._parameters = inspect.signature(function).parameters
        self.returns_one_array = hints.get("return") == Array
        for name, parameter in self._parameters.items():
            group = self.attributes if parameter.kind is parameter.KEYWORD_ONLY else self.tensors
            group.append(Parameter(name, hints.get(name, float), parameter.default))

    def check_bindable(self) -> None:
        """Raise `Refusal` if no region can provide the arguments."""
        require(self.tensors, "the formula has no positional parameter for its data")
        for name, parameter in self._parameters.items():
            is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            require(is_named, f"the formula's parameter {name} is {parameter.kind.description} and cannot be bound")
        for attribute in self.attributes:
            is_literal = typing.get_origin(attribute.hint) is Literal
            if not (
                is_literal or attribute.hint in (float, int, bool) or attribute.marker in ("axes", "axis", "count")
            ):
                reason = f"the formula's attribute {attribute.name} has type {inspect.formatannotation(attribute.hint)}"
                raise Refusal(
                    f"{reason} and cannot be bound", hint="use float, int, bool, Literal, Axes, Axis or Count"
                )

    @cached_property
    def needs_weights(self) -> bool:
        return any(parameter.is_required and parameter.marker == "weight" for parameter in self.tensors)

    @cached_property
    def max_activation_count(self) -> int:
        return sum(parameter.marker != "weight" for parameter in self.tensors)

    @cached_property
    def has_flags(self) -> bool:
        return any(parameter.is_flag for parameter in self.attributes)

    def accepts(self, ports: Sequence[Port]) -> bool:
        """Return whether the number of `ports`, and of activations among them, matches the tensor parameters."""
        if not sum(parameter.is_required for parameter in self.tensors) <= len(ports) <= len(self.tensors):
            return False
        return sum(not port.facts.weight for port in ports) <= self.max_activation_count

    def enumerate_assignments(self, ports: Sequence[Port]) -> Iterator[list[int | None]]:
        """Yield an index into `ports`, or None, for each tensor parameter. The first parameter is the data."""
        indices = range(len(self.tensors))
        required = {0, *(index for index in indices if self.tensors[index].is_required)}
        weights = {index for index in indices if self.tensors[index].marker == "weight"}
        activations = [index for index, port in enumerate(ports) if not port.facts.weight]
        for targets in permutations(indices, len(ports)):
            activation_targets = [targets[index] for index in activations]
            has_data_first = not activations or 0 in activation_targets
            if has_data_first and required.issubset(targets) and weights.isdisjoint(activation_targets):
                yield [targets.index(index) if index in targets else None for index in indices]


def list_attribute_values(
    parameter: Parameter, interpreter: Interpreter, inputs: list[Array | None], data_index: int
) -> Sequence[object]:
    """Return the values that the region offers for an attribute, if `inputs[data_index]` is the first tensor."""
    x = np.asarray(inputs[data_index])
    if parameter.marker == "axes":
        return [tuple(a - x.ndim for a in axes) for axes in _find_reduced_axes(interpreter, inputs, data_index) if axes]
    if parameter.marker == "axis":
        return range(-1, -x.ndim - 1, -1)
    if parameter.marker == "count":
        factors = interpreter.shapes.factors.all if interpreter.shapes and interpreter.shapes.factors else ()
        return [*(factor.size for factor in factors if isinstance(factor.size, int)), 1]
    if parameter.hint is bool:
        return [False, True]
    if parameter.hint is not int and parameter.hint is not float:
        return typing.get_args(parameter.hint)
    # In the order of the operands, as a formula reads. Of two constants that commute, the first is then bound first.
    roots = [port.node for port in interpreter.region.outputs]
    numbers = collect_scalar_constants(depth_first(roots, data_producers, enter=set(interpreter.steps).__contains__))
    if parameter.hint is int:
        return [int(number) for number in numbers if number.is_integer()]
    # An exporter writes x / c as x * (1 / c), and x - c as x + -c.
    inverses = [*(-number for number in numbers), *(1 / number for number in numbers if number)]
    return numbers + inverses if parameter.is_required else numbers


def _find_reduced_axes(interpreter: Interpreter, inputs: list[Array | None], data_index: int) -> list[tuple[int, ...]]:
    """Read the axes from the reductions. If the layout changes, perturb one element and see which outputs change."""
    x = np.asarray(inputs[data_index])
    reductions = [node for node in interpreter.steps if node.kind in (OpCategory.REDUCE, OpCategory.ALONG_AXIS)]
    if reductions and not any(node.kind in (OpCategory.RESHAPE, OpCategory.TRANSPOSE) for node in interpreter.steps):
        return [reduced_axes(node) for node in reductions if node.operands[0].rank == x.ndim]
    perturbed = x.copy()
    perturbed.flat[0] += 1
    original, changed = (
        interpreter.run([*inputs[:data_index], a, *inputs[data_index + 1 :]])[0] for a in (x, perturbed)
    )
    if original.shape != x.shape or not x.ndim:
        return []
    changed_indices = np.nonzero(abs(np.subtract(changed, original, dtype=float)) > 1e-12)
    return [tuple(axis for axis, indices in enumerate(changed_indices) if indices.any())]
