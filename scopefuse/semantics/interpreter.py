"""The only evaluator: runs a region on NumPy arrays, with floats in float64."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial as bind
from typing import Any

import numpy as np

from scopefuse.errors import Refusal, require
from scopefuse.graph.core import Graph, Node, Port
from scopefuse.graph.op_schema import INPUT, Attributes, OpCategory
from scopefuse.graph.region import Region
from scopefuse.graph.symbolic_dims import Dim
from scopefuse.graph.tensor_info import Array
from scopefuse.graph.traversal import depth_first
from scopefuse.semantics.concrete_shapes import ConcreteShapes
from scopefuse.semantics.mapped_loops import MappedBody, find_mapped_bodies
from scopefuse.semantics.shape_inference import INFERENCE_ERRORS

type Inputs = Sequence[Array | None]
type Kernels = Mapping[str, Callable[..., Array | list[Array]]]
"""NumPy functions, by native type, for ops that have no reference. Each takes the node, then all of its inputs."""
type Interceptor = Callable[[Node, list[Array], Callable[[list[Array]], list[Array]]], list[Array]]
"""Is called in place of each computation, with the node, its inputs and the function that evaluates it."""

MAX_ELEMENTS = 1 << 26
"""How many elements one run may compute, over all of its steps."""
_CONTROL_FLOW_OPS = frozenset({"switch", "merge", "if", "call", "assert", "no_op"})
_SIZE_ARGUMENTS = ("shape", "repeats")
_DEAD = np.empty(0)
"""The value of a tensor in a branch that is not taken."""


class BudgetExceeded(Refusal):
    """A run would compute more than MAX_ELEMENTS elements."""


def is_literal(port: Port) -> bool:
    """Return whether a tensor's contents are known, and the same in every run of the model."""
    info = port.facts
    if info.value is not None:
        return not info.value.dtype.hasobject
    return info.fill is not None and info.shape is not None and all(isinstance(size, int) for size in info.shape)


class Interpreter:
    """Shapes and branches may depend on the data. Of loops, only maps are entered: run the body of any other.

    With `shapes`, dynamic dimensions and the reshapes among its steps take their sizes from it. Otherwise an input may
    be smaller than its static shape, whose sizes then stand for the smaller ones in every reshape.
    """

    def __init__(self, region: Region, kernels: Kernels | None = None, *, shapes: ConcreteShapes | None = None) -> None:
        self.region = region
        self.shapes = shapes
        self._mapped_bodies = {} if shapes else find_mapped_bodies(region.members)
        self._schedule = (shapes and shapes.steps) or _find_required_members(region, self._mapped_bodies)
        self.steps = [*self._schedule, *(node for body in self._mapped_bodies.values() for node in body.steps)]
        self.coverage: dict[Node, list[bool]] = {}
        """For each piecewise member, which of its branches the runs without an interceptor have taken."""
        self.executed_bodies: set[Graph] = set()
        self._kernels = kernels or {}
        self._is_static = bool(shapes and shapes.steps)
        self._evaluators: dict[Node, Callable[[list[Array]], list[Array]]] = {}
        self._literals: dict[Port | None, Any] = {None: None}
        self._values: dict[Port | None, Any] = {}
        self._skipped: set[Node] = set()
        self._shrunk_sizes = shapes.shrunk_sizes if shapes else {}
        self._interceptor: Interceptor | None = None
        self._budget = 0
        self._element_counts: dict[Node, float] = {}

    def run(self, inputs: Inputs, *, interceptor: Interceptor | None = None) -> list[Array]:
        self._execute_steps(inputs, interceptor, partial=False)
        for port in self.region.outputs:
            require(port in self._values, f"output {port.index} of {port.node.name} has no reference", at=port.node)
            require(self._values[port] is not _DEAD, f"{port} is in a branch that was not taken", at=port.node)
        outputs = [self._values[port] for port in self.region.outputs]
        self._values = {}
        return outputs

    def trace(self, inputs: Inputs, *, partial: bool = False) -> dict[Port, Array]:
        """Return the value of every port that was computed, those in the bodies of branches included.

        A `partial` trace omits what cannot be evaluated, for a pass that is still searching for its outputs.
        """
        self._execute_steps(inputs, None, partial=partial)
        return {port: value for port, value in self._values.items() if port and value is not _DEAD}

    def _execute_steps(self, inputs: Inputs, interceptor: Interceptor | None, *, partial: bool) -> None:
        fed = {port: x for port, x in zip(self.region.inputs, inputs, strict=True) if port and x is not None}
        self._values, self._skipped = {**self._literals, **fed}, set()  # type: ignore[dict-item]
        self._budget, self._interceptor = MAX_ELEMENTS, interceptor
        if self.shapes is None:
            sizes = (pair for port, x in fed.items() for pair in zip(port.facts.shape or (), x.shape, strict=False))
            self._shrunk_sizes = {static: size for static, size in sizes if isinstance(static, int) and static != size}
        with np.errstate(all="ignore"):
            for node in self._schedule:
                try:
                    self._execute(node)
                except Refusal:
                    if not partial:
                        raise
                    self._skip(node)

    def _execute(self, node: Node) -> None:
        values = self._values
        if node in self._mapped_bodies:
            return self._execute_map(node, self._mapped_bodies[node])
        if self._is_static:
            # The keyword inputs are known, so they are not evaluated.
            operands = node.semantics.operands(node.inputs) if node.semantics else ()
            arrays = [values[port] if port in values else self._read(port, node) for port in operands]
        else:
            arrays = [] if node.op == "assert" else [self._read(port, node) for port in node.inputs]
            alive = [array is not _DEAD for array in arrays]
            if not (any(alive) if node.op == "merge" else all(alive) and self._skipped.isdisjoint(node.control_inputs)):
                return self._skip(node)
        try:
            if node.op in _CONTROL_FLOW_OPS:
                results = self._execute_control_flow(node, arrays)
            else:
                evaluate = self._evaluators.get(node) or self._evaluators.setdefault(node, self._create_evaluator(node))
                results = self._interceptor(node, arrays, evaluate) if self._interceptor else evaluate(arrays)
        except INFERENCE_ERRORS as error:
            raise Refusal(f"{node.name} cannot be evaluated: {error}", at=node) from error
        return values.update(zip(node.outputs, results, strict=False))

    def _execute_map(self, node: Node, body: MappedBody) -> None:
        arrays = {port: self._read(port, node) for port in body.sources}
        if any(array is _DEAD for array in arrays.values()):
            return self._skip(node)
        row_counts = {len(arrays[tensor]) for tensor in body.rows.values()}
        require(len(row_counts) == 1 and 0 not in row_counts, f"{node.name} maps over {row_counts} rows", at=node)
        self._values |= {port: arrays[source] for port, source in body.invariants.items()}
        results = []
        for row in range(row_counts.pop()):
            self._values |= {item: arrays[tensor][row] for item, tensor in body.rows.items()}
            for step in body.steps:
                self._execute(step)
            results.append(self._read(body.output, node))
        require(len(set(map(np.shape, results))) == 1, f"the rows of {node.name} differ in shape", at=node)
        return self._values.update({node.output: np.stack(results)})

    def _skip(self, node: Node) -> None:
        self._skipped.add(node)
        self._values.update(dict.fromkeys(node.outputs, _DEAD))

    def _read(self, port: Port | None, consumer: Node) -> Any:
        if port and port not in self._values:
            if self.shapes and port.facts.known:
                self._values[port] = self._literals[port] = self.shapes.get_literal(port)
            elif self._skipped.isdisjoint(port.node.control_inputs):
                self._values[port] = widen_floats(self._read_constant(port, consumer))
            else:
                self._values[port] = _DEAD
        return self._values[port]

    def _read_constant(self, port: Port, consumer: Node) -> Array:
        info = port.facts
        if is_literal(port) and info.value is not None:
            return info.value
        require(is_literal(port) or info.weight, f"{consumer.name} reads {port}, which is not an input", at=consumer)
        shape = [self._shrunk_sizes.get(size, size) for size in port.shape if isinstance(size, int)]
        require(len(shape) == port.rank, f"the shape of {port} is not static", at=consumer)
        self._charge_budget(math.prod(shape), consumer)
        if info.fill is not None:
            return np.full(shape, info.fill)
        source = port.skip_identities().node
        if source.is_constant and tuple(shape) == info.shape:
            return source.graph.dialect.array(source)
        # A variable can have any value, so whatever depends on one must not match a formula.
        return np.full(shape, np.nan)

    def _execute_control_flow(self, node: Node, arrays: list[Array]) -> list[Array]:
        if node.op == "merge":
            return next([array, np.array(index, np.int32)] for index, array in enumerate(arrays) if array is not _DEAD)
        if node.op == "switch":
            return [_DEAD, arrays[0]] if arrays[1] else [arrays[0], _DEAD]
        if node.op == "if":
            return self._execute_body(node.bodies[0 if arrays[0] else 1], arrays, arrays[1:])
        if node.op == "call":
            return self._execute_body(node.bodies[0], arrays, arrays)
        return []

    def _execute_body(self, body: Graph, arrays: list[Array], arguments: list[Array]) -> list[Array]:
        self.executed_bodies.add(body)
        self._values.update(zip((node.output for node in body.inputs), arguments, strict=False))
        self._values.update((capture.output, arrays[index]) for capture, index in body.captures.items())
        for node in body.sorted():
            if node.semantics is not INPUT and not node.is_constant:
                self._execute(node)
        return [self._read(port, body.sink) for port in body.outputs]

    def _create_evaluator(self, node: Node) -> Callable[[list[Array]], list[Array]]:
        if not (node.semantics and node.pure and (node.semantics.op.evaluate or node.type in self._kernels)):
            raise Refusal(f"{node.type} has no reference implementation", at=node)
        if not (self.shapes and self._is_static):
            return bind(self._evaluate_dynamically, node, node.arguments)
        shapes = [self.shapes.get_shape(port) if port.facts.shape is not None else None for port in node.outputs]
        # The file's own size arguments do not apply to shrunk tensors.
        if node.kind in (OpCategory.RESHAPE, OpCategory.REPEAT):
            resize = np.reshape if node.kind is OpCategory.RESHAPE else _repeat
            shape = self.shapes.get_shape(node.output)
            return lambda operands: [resize(operands[0], shape)]
        arguments = self.shapes.get_arguments(node)
        if scale := node.semantics.op.scale_attributes:
            arguments = scale(arguments, self.shapes.scale_count)

        def evaluate(operands: list[Array]) -> list[Array]:
            results = self._call_reference(node, operands, arguments)
            if any(shape is not None and shape != np.shape(x) for shape, x in zip(shapes, results, strict=False)):
                raise Refusal(f"{node.name} does not scale with the sizes of its inputs", at=node)
            return results

        return evaluate

    def _evaluate_dynamically(self, node: Node, static_arguments: Attributes, arrays: list[Array]) -> list[Array]:
        assert node.semantics
        operands, arguments = node.semantics.operands(arrays), dict(static_arguments)
        for index, name in node.semantics.keywords.items():
            if index < len(arrays) and arrays[index] is not None:
                arguments[name] = value = arrays[index].tolist()
                if name in _SIZE_ARGUMENTS and isinstance(value, list) and not self._is_measured(node, index, value):
                    arguments[name] = self._shrink_sizes(value, static_arguments[name])
        # With `shapes`, every run has the same sizes.
        if self.shapes is None or node not in self._element_counts:
            self._element_counts[node] = _count_output_elements(node, operands, arguments)
        self._charge_budget(self._element_counts[node], node)
        kernel = self._kernels.get(node.type)
        results = as_outputs(kernel(node, *arrays)) if kernel else self._call_reference(node, operands, arguments)
        return list(map(widen_floats, results))

    def _is_measured(self, node: Node, index: int, sizes: list[int]) -> bool:
        """Return whether `sizes` has one that would shrink, although all come from the shapes of this run's tensors."""
        if self._shrunk_sizes.keys().isdisjoint(sizes):
            return False

        def get_sources(port: Port) -> list[Port]:
            producer = port.node
            if producer.op == "shape" or producer not in self.region.members:
                return []
            return producer.operands[:1] if producer.op == "gather" else producer.operands

        sources = depth_first(filter(None, [node.inputs[index]]), get_sources)
        # A shape may be compared with -1, and filled with 1.
        given = (port for port in sources if port.node.is_constant or port.node not in self.region.members)
        return all(port.facts.number in (-1, 1) for port in given)

    def _shrink_sizes(self, sizes: list[int], inferred: object) -> list[int]:
        """A size that was computed from the data may equal a static one by chance, and then stays as it is."""
        static_sizes = inferred if isinstance(inferred, list) and len(inferred) == len(sizes) else sizes
        pairs = zip(sizes, static_sizes, strict=True)
        return [size if isinstance(static, Dim) else self._shrunk_sizes.get(size, size) for size, static in pairs]

    def _call_reference(self, node: Node, operands: Sequence[Array], arguments: Attributes) -> list[Array]:
        assert node.semantics and node.semantics.op.evaluate
        op = node.semantics.op
        if op.branches and not self._interceptor and not all(covered := self.coverage.get(node, [False])):
            taken = [bool(np.any(mask)) for mask in op.branches(*operands, **arguments)]
            self.coverage[node] = list(map(max, taken, covered, strict=True)) if node in self.coverage else taken
        return as_outputs(node.semantics.op.evaluate(*operands, **arguments))[: node.semantics.output_count]

    def _charge_budget(self, element_count: float, node: Node) -> None:
        self._budget -= int(element_count) + 1
        if self._budget <= 0:
            raise BudgetExceeded(f"the tensors up to {node.name} are too large to verify", at=node)


def as_outputs(result: Array | Sequence[Array]) -> list[Array]:
    """A reference returns one array, or a list or tuple of them."""
    return list(result) if isinstance(result, list | tuple) else [result]  # type: ignore[list-item]


def widen_floats(value: Array) -> Array:
    array = np.asarray(value)
    return array.astype(np.float64, copy=False) if array.dtype.kind == "f" else array


def _find_required_members(region: Region, mapped_bodies: Mapping[Node, MappedBody]) -> list[Node]:
    """Return the members that the outputs depend on. The condition of an Assert is not evaluated."""

    def get_dependencies(node: Node) -> list[Node]:
        if node.op == "assert":
            return []
        inputs = mapped_bodies[node].sources if node in mapped_bodies else node.inputs
        producers = [port.node for port in inputs if port and port not in region.inputs]
        pivots = (other for producer in producers if producer.is_constant for other in producer.control_inputs)
        return [*producers, *node.control_inputs, *pivots]

    required = depth_first((port.node for port in region.outputs), get_dependencies, enter=region.members.__contains__)
    # The graph's order ignores back edges, so in it a loop's result may precede the tensors that the loop scans.
    return required if mapped_bodies else list(filter(set(required).__contains__, region.members))


def _repeat(x: Array, shape: tuple[int, ...]) -> Array:
    x = np.reshape(x, (1,) * (len(shape) - np.ndim(x)) + np.shape(x))
    return np.tile(x, [whole // part for whole, part in zip(shape, x.shape, strict=True)])


def _count_output_elements(node: Node, operands: Sequence[Array], arguments: Attributes) -> float:
    """The file chooses this count, so it is computed before anything is allocated."""
    assert node.semantics
    if node.op == "range":
        return abs(float(operands[1] - operands[0]) / float(operands[2]))
    if node.op == "fill":
        return abs(float(np.prod(arguments["shape"], dtype=float)))
    if node.semantics.op.shape is None or node.kind in (OpCategory.RESHAPE, OpCategory.TRANSPOSE):
        return 0
    shapes = node.semantics.op.shape(*[None if x is None else x.shape for x in operands], **arguments)
    shapes = shapes if isinstance(shapes, list) else [shapes]
    return sum(math.prod(abs(size) for size in shape if isinstance(size, int)) for shape in shapes)
