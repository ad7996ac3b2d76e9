"""Verifying a region on inputs that its pass designs, where random ones would not make every attribute matter."""

import math
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from scopefuse.errors import require
from scopefuse.graph.core import Node, Port
from scopefuse.graph.op_schema import Attributes, Op
from scopefuse.graph.region import Region
from scopefuse.graph.tensor_info import Array
from scopefuse.semantics.interpreter import MAX_ELEMENTS, Inputs, Interpreter, Kernels
from scopefuse.verification import guards
from scopefuse.verification.input_generation import plan_special_values
from scopefuse.verification.verifier import Sample, Verifier


@dataclass(frozen=True, eq=False)
class Trials:
    """An `Op.check` that gives the verifier designed inputs. Shapes may then depend on the data."""

    name: str
    formula: Callable[..., Any]
    draw: Callable[[Region, Attributes], Iterable[Inputs]]
    """From a region and the attributes claimed for it, to inputs on which a wrong claim would show."""
    kernels: Kernels = field(default_factory=dict)
    every_piece: bool = True
    """Whether the inputs must cover each side of every comparison. If not, `draw` has to account for them."""
    exempt_nodes: Container[Node] = ()
    """Members whose branches `draw` accounts for, though `every_piece` holds for the others. Only those that
    depend on integer inputs and sizes alone can be exempt."""
    special_inputs: Container[int] = (0,)
    """The indices of the inputs that are also tested with NaN and infinities."""

    @property
    def op(self) -> Op:
        return Op(self.name, self.formula, check=self)

    @staticmethod
    def check_input_size(shape: Sequence[int], port: Port) -> tuple[int, ...]:
        """Return `shape`, unless an input of that size is empty or would exhaust memory. The file chooses the sizes."""
        require(0 < math.prod(shape) <= MAX_ELEMENTS // 4, f"{port} is empty, or too large to verify", at=port.node)
        return tuple(shape)

    def __call__(self, region: Region, attrs: Attributes) -> None:
        self.compare(region, attrs, lambda inputs: self.formula(*inputs, **attrs))

    def compare(self, region: Region, attrs: Attributes, reference: Callable[[Inputs], Array | list[Array]]) -> None:
        guards.check_no_precision_loss(region)
        interpreter = Interpreter(region, self.kernels)
        verifier = Verifier([interpreter], self.name)
        first_inputs: Inputs | None = None
        for inputs in self.draw(region, attrs):
            first_inputs = first_inputs or inputs
            sample = verifier.evaluate(interpreter, inputs, reference)
            # Designed inputs never overflow, so a NaN comes from a variable that the region reads.
            is_finite = all(np.isfinite(array).all() for array in sample.actual)
            require(is_finite, f"differs from {self.name} in finiteness", at=region.outputs[0].node)
            verifier.compare(interpreter, [sample])
        require(first_inputs, f"{self.name} has no test inputs for this region")
        # The other inputs may be tied to each other, as statistics are to their data.
        special_ports = [port if index in self.special_inputs else None for index, port in enumerate(region.inputs)]
        for plan in plan_special_values(special_ports):
            special = [None if array is None else np.array(array) for array in first_inputs or ()]
            plan.mutator(special)  # type: ignore[misc,arg-type]
            sample = verifier.evaluate(interpreter, special, reference)
            # In a long sum, the order of the terms decides between an infinity and NaN.
            actual, expected = (list(map(_replace_infinities, side)) for side in (sample.actual, sample.expected))
            verifier.compare(interpreter, [Sample(special, actual, expected)], plan.description, test_members=False)
        verifier.finish(check_branches=self.every_piece, allow_step_functions=True, exempt=self.exempt_nodes)


def _replace_infinities(array: Array) -> Array:
    return np.where(np.isinf(array), np.nan, array) if np.asarray(array).dtype.kind == "f" else array
