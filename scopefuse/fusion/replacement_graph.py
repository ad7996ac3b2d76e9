"""A result's inner nodes as a small program."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from typing import TypeVar

import numpy as np

from scopefuse.errors import Refusal, require
from scopefuse.fusion.result import InnerNode
from scopefuse.graph.op_schema import Op
from scopefuse.graph.region import Region
from scopefuse.graph.tensor_info import Array
from scopefuse.semantics.interpreter import as_outputs
from scopefuse.verification.trials import Trials

T = TypeVar("T")


class ReplacementGraph:
    """Refuses, when made, unless the wiring is complete and acyclic."""

    def __init__(self, nodes: Sequence[InnerNode], region: Region) -> None:
        self._nodes = {node.name: node for node in nodes}
        require(len(self._nodes) == len(nodes), "two inner nodes have the same name")
        dependencies = {
            node.name: [self._resolve_reference(r)[0] for r in node.inputs if isinstance(r, str)] for node in nodes
        }
        try:
            self.order = [self._nodes[name] for name in TopologicalSorter(dependencies).static_order()]
        except CycleError as error:
            raise Refusal(f"the inner nodes form a cycle: {' -> '.join(error.args[1])}") from error
        read = {reference for node in nodes for reference in node.inputs if isinstance(reference, int)}
        present = {index for index, port in enumerate(region.inputs) if port}
        require(read == present, f"the inner nodes read inputs {sorted(read)}, but the input map has {sorted(present)}")
        written = sorted(index for node in nodes for index in node.outputs if index is not None)
        expected = list(range(len(region.outputs)))
        require(written == expected, f"the inner nodes write outputs {written}, but the output map has {expected}")

    def run(self, inputs: Sequence[T | None], step: Callable[[InnerNode, list[T | None]], Sequence[T]]) -> list[T]:
        """Call `step` for each node in turn: to compute arrays, or to emit nodes."""
        produced: dict[str, Sequence[T]] = {}
        outputs: dict[int, T] = {}

        def read(reference: int | str | None) -> T | None:
            if isinstance(reference, str):
                name, index = self._resolve_reference(reference)
                return produced[name][index]
            return None if reference is None else inputs[reference]

        for node in self.order:
            produced[node.name] = values = step(node, [read(reference) for reference in node.inputs])
            require(len(values) >= len(node.outputs), f"inner node {node.name} has only {len(values)} outputs")
            outputs |= {index: value for index, value in zip(node.outputs, values, strict=False) if index is not None}
        return [outputs[index] for index in range(len(outputs))]

    def can_evaluate(self, ops: Mapping[str, Op]) -> bool:
        return all(node.op == "constant" or (node.op in ops and ops[node.op].evaluate) for node in self.order)

    def to_op(self, name: str, ops: Mapping[str, Op]) -> Op:
        """Return the op that the inner nodes compute together. It keeps the test inputs that type `name` designs."""

        def evaluate_node(node: InnerNode, arrays: list[Array | None]) -> Sequence[Array]:
            if node.op == "constant":
                return [np.array(node.attrs["value"])]
            return as_outputs(ops[node.op].evaluate(*arrays, **node.attrs))  # type: ignore[misc]

        def evaluate(*arrays: Array | None, **_: object) -> list[Array]:
            return self.run(arrays, evaluate_node)

        trials = ops[name].check if name in ops else None
        return Op(name, evaluate, check=replace(trials, formula=evaluate) if isinstance(trials, Trials) else None)

    def _resolve_reference(self, reference: str) -> tuple[str, int]:
        name, _, index = (reference, "", "0") if reference in self._nodes else reference.rpartition(":")
        is_known = name in self._nodes and index.isdecimal() and int(index) < len(self._nodes[name].outputs)
        require(is_known, f"no inner node produces {reference!r}")
        return name, int(index)
