"""A region as a list of steps: canonical ops in a canonical order, without the exporter's arithmetic on sizes.

A step has an `op`, `inputs` and `attrs`. An input is the index of one of the region's inputs, or `[step, output]`.
A dynamic size in an attribute is `{"size": [tensor, axis]}`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import numpy as np

from scopefuse import Array, Attributes, Dim, Node, Op, OpCategory, Port, Refusal, is_no_op, require, resolve_dim
from scopefuse.toolkit import depth_first

type Reference = int | list[int]


class Step(TypedDict):
    op: str
    inputs: list[Reference | None]
    attrs: Attributes


def get_parameters[T](step: Step, inputs: Sequence[T]) -> list[T | None]:
    """Return what a step reads from the block's `inputs`, the stream aside: its weights, masks and tables."""
    references = (reference for reference in step["inputs"] if reference != 0 and not isinstance(reference, list))
    return [None if reference is None else inputs[reference] for reference in references]


class StepWriter:
    """Describes how `members` compute `outputs`. `inputs` starts with `x`, and then follows the order of use."""

    def __init__(self, members: Mapping[Node, None], x: Port, outputs: Sequence[Port]) -> None:
        self.inputs = [x]
        self.steps: list[Step] = []
        self._references: dict[Port, Reference] = {x: 0}
        self._live_ins = [port for node in members for port in node.operands if port.node not in members]

        def get_producers(node: Node) -> list[Node]:
            return [] if node.output.facts.known else [port.node for port in node.operands]

        for node in depth_first([port.node for port in outputs], get_producers, enter=members.__contains__):
            self._add_step(node)
        self.outputs = [self._references[port] for port in outputs]

    def _add_step(self, node: Node) -> None:
        if not (node.pure and node.semantics and node.semantics.op.evaluate):
            raise Refusal(f"{node.type} has no reference implementation", at=node)
        facts = node.output.facts
        if not facts.known and is_no_op(node):
            self._references[node.output] = self._refer(node.operands[0])
            return
        op, operands, attrs = node.op, node.semantics.operands(node.inputs), node.arguments
        if facts.known:
            contents = facts.fill if facts.value is None else facts.value
            assert contents is not None
            op, operands = "constant", []
            attrs = {"value": contents.tolist(), "shape": node.output.shape, "dtype": facts.dtype}
        elif node.kind is OpCategory.RESHAPE:
            op, operands, attrs = "reshape", operands[:1], {"shape": node.output.shape}
        inputs = [self._refer(port) if port else None for port in operands]
        self.steps.append(Step(op=op, inputs=inputs, attrs={k: self._encode(v, node) for k, v in attrs.items()}))
        self._references |= {port: [len(self.steps) - 1, port.index] for port in node.outputs}

    def _refer(self, port: Port) -> Reference:
        if port not in self._references:
            self._references[port] = len(self.inputs)
            self.inputs.append(port)
        return self._references[port]

    def _encode(self, value: object, node: Node) -> Any:
        if isinstance(value, list | tuple):
            if node.kind is OpCategory.RESHAPE and sum(not self._is_available(size, node) for size in value) == 1:
                value = [size if self._is_available(size, node) else -1 for size in value]
            return [self._encode(item, node) for item in value]
        require(self._is_available(value, node), f"{node.type} needs a size that no tensor of the block has", at=node)
        if isinstance(value, Dim) and (source := self._find_size(value, node)):
            return {"size": [self._refer(source[0]), source[1]]}
        return value

    def _is_available(self, value: object, node: Node) -> bool:
        return bool(self._find_size(value, node)) if isinstance(value, Dim) else not _is_unknown(value)

    def _find_size(self, size: Dim, node: Node) -> tuple[Port, int] | None:
        """Sizes that share a symbol may differ at run time, so the node's own operands come first."""
        for port in (*node.operands, *self._references, *self._live_ins):
            sizes = list(map(resolve_dim, port.facts.shape or ()))
            if resolve_dim(size) in sizes and (port in self._references or port in self._live_ins):
                return port, sizes.index(resolve_dim(size))
        return None


def _is_unknown(value: object) -> bool:
    return not isinstance(value, int | float | str | dict | None)


def run_steps(
    inputs: Sequence[Array], steps: Sequence[Step], outputs: Sequence[Reference], ops: Mapping[str, Op]
) -> list[Array]:
    results: list[Sequence[Array]] = []

    def read(reference: Reference) -> Array:
        return inputs[reference] if isinstance(reference, int) else results[reference[0]][reference[1]]

    def decode(value: Any) -> Any:
        if isinstance(value, dict) and value.keys() == {"size"}:
            tensor, axis = value["size"]
            return read(tensor).shape[axis]
        return list(map(decode, value)) if isinstance(value, list) else value

    for step in steps:
        evaluate = _BUILT_IN.get(step["op"]) or ops[step["op"]].evaluate
        assert evaluate
        operands = [None if reference is None else read(reference) for reference in step["inputs"]]
        result = evaluate(*operands, **{name: decode(value) for name, value in step["attrs"].items()})
        results.append(result if isinstance(result, list | tuple) else [result])
    return list(map(read, outputs))


_BUILT_IN: dict[str, Any] = {
    "reshape": np.reshape,
    "constant": lambda value, shape, dtype: np.full(shape, value, float if "float" in dtype else dtype),
}
