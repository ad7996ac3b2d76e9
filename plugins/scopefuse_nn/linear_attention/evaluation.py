"""Evaluating regions that pad, slice and scatter along a dynamic axis, whose inner shapes cannot be inferred."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from scopefuse import (
    Array,
    Dim,
    Interpreter,
    Node,
    Port,
    Region,
    Size,
    Trials,
    breadth_first,
    find_value_consumers,
    is_literal,
    is_shape_reader,
    require,
    resolve_dim,
)

type Inputs = Sequence[Array | None]

_UNRELATED_SIZE = 13
_UNBOUNDED = 2**31 - 1
"""Exporters write "to the end" as the largest value of some integer type."""


def is_float(port: Port) -> bool:
    return "float" in str(port.dtype)


def _find_producers(inputs: Sequence[Port | None], outputs: Sequence[Port]) -> list[Node]:
    """Return the nodes that compute `outputs` from `inputs`, constants and the shapes of other tensors."""
    last_index = max(port.node.topological_index for port in outputs)
    consumers = (node for port in inputs if port for node in port.consumers)
    dependents = breadth_first(consumers, enter=lambda node: node.topological_index <= last_index)

    def is_computed(port: Port) -> bool:
        # A scale that is derived from a static size keeps its value when the tensors shrink.
        is_scalar = is_float(port) and is_literal(port) and port.facts.value is not None
        return port not in inputs and bool(port.node.inputs) and not is_scalar

    def get_inputs(port: Port) -> Iterable[Port]:
        is_outer_shape = is_shape_reader(port.node) and port.node.operands[0].node not in dependents
        return () if is_outer_shape else filter(None, port.node.inputs)

    return list(dict.fromkeys(port.node for port in breadth_first(outputs, get_inputs, enter=is_computed)))


def create_region(inputs: Sequence[Port | None], outputs: Sequence[Port]) -> Region:
    """Return the region of the nodes that depend on `inputs`, by value or by shape, and that `outputs` depend on."""
    reached = set(filter(None, inputs))
    members = []
    for node in Region(_find_producers(inputs, outputs), inputs, outputs).members:
        # The sizes of an input are often read outside too.
        is_input_shape = is_shape_reader(node) and node.operands[0] in inputs
        if not is_input_shape and not reached.isdisjoint(node.inputs):
            members.append(node)
            reached.update(node.outputs)
    return Region(members, inputs, outputs)


class SizedEvaluator:
    """Evaluates `outputs` from arrays that may be smaller than `inputs`. Other tensors' shapes follow from theirs."""

    def __init__(self, inputs: Sequence[Port | None], outputs: Sequence[Port]) -> None:
        self._inputs = inputs
        nodes = dict.fromkeys(_find_producers(inputs, outputs))
        self._shape_ports = [
            node.output
            for node in nodes
            if node.op == "shape" and node.operands[0] not in inputs and node.operands[0].node not in nodes
        ]
        for port in self._shape_ports:
            require(port.facts.known, f"the shape of {port.node.operands[0]} is unknown", at=port.node)
            del nodes[port.node]
        constants = [port for port in Region(nodes, inputs, outputs).live_ins if port not in inputs]
        # A loop's body captures the shapes that its graph computes.
        self._shape_ports += (
            port for port in constants if not port.node.inputs and port.facts.value is not None and not is_literal(port)
        )
        self._fills = {port: fill for port in constants if (fill := _read_fill(port)) is not None}
        self.region = Region(nodes, [*inputs, *self._shape_ports, *self._fills], outputs)

    def complete_inputs(self, arrays: Inputs) -> Inputs:
        """Return `arrays`, then the shapes that the region reads from other tensors, then its uniform constants."""
        sizes: dict[Size, int] = {}
        for port, array in zip(self._inputs, arrays, strict=True):
            if port and array is not None:
                sizes |= zip(map(resolve_dim, port.shape), array.shape, strict=True)

        def get_size(size: Size) -> Size:
            if isinstance(size := resolve_dim(size), int) or size in sizes:
                return sizes.get(size, size)
            # No input has it, so the layer is right only if its value does not matter.
            return size.substitute(lambda symbol: sizes.get(Dim({(symbol,): 1}), _UNRELATED_SIZE))

        values = (np.ravel(port.facts.value).tolist() for port in self._shape_ports)  # type: ignore[arg-type]
        shapes = [
            np.array(list(map(get_size, value)), np.int64).reshape(np.shape(port.facts.value))  # type: ignore[arg-type]
            for port, value in zip(self._shape_ports, values, strict=True)
        ]
        fills = [np.full(np.array(list(map(get_size, port.shape)), int), fill) for port, fill in self._fills.items()]
        return [*arrays, *shapes, *fills]

    def trace(self, arrays: Inputs, *, partial: bool = False) -> dict[Port, Array]:
        """Return the value of every tensor. Refuses if a larger tensor would be sliced differently."""
        values = Interpreter(self.region).trace(self.complete_inputs(arrays), partial=partial)
        for node in self.region.members if not partial else ():
            if node.op == "slice" and node.operands[0] in values:
                _check_slice_bounds(node, np.shape(values[node.operands[0]]))
        return values

    def verify(
        self, name: str, reference: Callable[[Inputs], list[Array]], cases: Iterable[Inputs], special: Sequence[int]
    ) -> None:
        """Refuse unless the region matches `reference` on `cases`, and on non-finite values in the inputs `special`."""
        # PyTorch's older exporter replaces each -1 in a shape, which never has one.
        exempt = {node for node in self.region.members if node.op in ("where", "equal") and _reads_shapes(node)}
        trials = Trials(
            name, reference, lambda *_: map(self.complete_inputs, cases), exempt_nodes=exempt, special_inputs=special
        )
        output_count = len(self.region.outputs)
        trials.compare(self.region, {}, lambda arrays: reference(arrays[: len(self._inputs)])[:output_count])


def _read_fill(port: Port) -> Array | None:
    """If `port` is a uniform constant that is too large for inference to have read: return its value."""
    if not port.node.is_constant or port.facts.known or not port.facts.weight:
        return None
    array = port.node.graph.dialect.array(port.node)
    if not array.size or (array != array.flat[0]).any():
        return None
    return np.asarray(array.flat[0], np.float64 if is_float(port) else array.dtype)


def _reads_shapes(node: Node) -> bool:
    comparison = node.operands[0].node if node.op == "where" else node
    is_placeholder_test = comparison.op == "equal" and any(port.facts.number == -1 for port in comparison.operands)
    return is_placeholder_test and all(map(_is_shape, comparison.consumers))


def _is_shape(node: Node) -> bool:
    is_operand = any(node.output in consumer.operands for consumer in node.consumers)
    return node.op == "where" and not is_operand


def _check_slice_bounds(node: Node, shape: Sequence[int]) -> None:
    arguments = node.arguments
    starts, ends = arguments["starts"], arguments["ends"]
    if isinstance(starts, list) and isinstance(ends, list):
        for axis, *bounds in zip(arguments.get("axes") or range(len(starts)), starts, ends, strict=True):
            is_clamped = any(isinstance(bound, int) and shape[axis] < abs(bound) < _UNBOUNDED for bound in bounds)
            require(not is_clamped, f"{node.name} has a bound beyond the sizes that can be tested", at=node)


def select_output[T](matches: dict[Port, T]) -> tuple[Port, T] | None:
    """Of some tensors with equal values, in topological order: return the last one that hides no used tensor."""
    for port, description in matches.items():
        if len(find_value_consumers(port)) != 1 or port is next(reversed(matches)):
            return port, description
    return None
