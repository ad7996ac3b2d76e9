"""ONNX's Loop and Scan in the terms of `loops.Loop`."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from scopefuse.errors import Refusal, require
from scopefuse.graph.core import Node, Port, sort_topologically
from scopefuse.graph.loop_parts import Scan, Stack, Variable, origin, size_in
from scopefuse.graph.op_schema import INPUT, OpCategory
from scopefuse.graph.symbolic_dims import Size, is_nonnegative
from scopefuse.graph.traversal import breadth_first

_INTEGERS = ("int32", "int64")
# tf2onnx compares counters as float32, which represents every integer up to 2^24.
_INDEX_DTYPES = (*_INTEGERS, "float32", "float64")
_MAX_INDEX_DEPTH = 8
_UNLIMITED = 2**63 - 1
_NOT_COUNTING = "the loop does not count up to a limit"


class Progression(NamedTuple):
    """A scalar that is `start + i * step` in iteration i."""

    start: Size
    step: int


class OnnxLoop:
    """`get_outside` returns the tensor outside the loop that a tensor of the body equals in every iteration."""

    def __init__(self, node: Node, get_outside: Callable[[Port], Port | None]) -> None:
        require(len(node.bodies) == 1, f"the body of {node.name} is missing", at=node)
        self._node, self._get_outside = node, get_outside
        (body,) = node.bodies
        self.inside = [item for item in sort_topologically(body) if item.semantics is not INPUT]
        self.captures = {capture.output: port for capture, i in body.captures.items() if (port := node.inputs[i])}
        self._arguments = node.inputs[: min([len(node.inputs), *body.captures.values()])]
        self._parameters, self._results = [item.output for item in body.inputs], body.outputs
        # A Loop's states follow the trip count and the condition. A Scan's precede the scanned tensors.
        self._is_scan = node.op == "scan"
        input_offset, result_offset = (0, 0) if self._is_scan else (2, 1)
        count = len(self._arguments) - (node.arguments["scanned"] if self._is_scan else 2)
        has_matching_arity = (
            0 <= count <= len(node.outputs) == len(self._results) - result_offset
            and len(self._arguments) == len(self._parameters)
            and all(self._arguments[input_offset:])
        )
        require(has_matching_arity, f"the body of {node.name} does not match its signature", at=node)
        self._initial = list(filter(None, self._arguments[input_offset:]))
        sides = (self._initial, self._parameters[input_offset:], self._results[result_offset:], node.outputs[:count])
        self.variables = [
            Variable(initial, current, current, next_value, (final,))
            for initial, current, next_value, final in zip(*sides, strict=False)
        ]
        self._scan_outputs = list(zip(node.outputs[count:], self._results[result_offset + count :], strict=True))

    def get_progression(self, port: Port, depth: int = _MAX_INDEX_DEPTH) -> Progression | None:
        """Return the value of an integer scalar as a linear function of the iteration number, if it is one."""
        port = self._resolve_scalar(port)
        if (size := size_in(port)) is not None:
            return Progression(size, 0)
        if not self._is_scan and port is self._parameters[0]:
            return Progression(0, 1)
        if variable := next((item for item in self.variables if item.current is port), None):
            return self._match_induction_variable(variable)
        if not depth or port.node.op not in ("add", "sub", "mul") or port.dtype not in _INTEGERS:
            return None
        match port.node.op, [self.get_progression(operand, depth - 1) for operand in port.node.operands]:
            case "add", [Progression() as a, Progression() as b]:
                return Progression(a.start + b.start, a.step + b.step)
            case "sub", [Progression() as a, Progression() as b]:
                return Progression(a.start - b.start, a.step - b.step)
            case "mul", [Progression() as a, Progression(int(n), 0)] | [Progression(int(n), 0), Progression() as a]:
                return Progression(a.start * n, a.step * n)
        return None

    def _match_induction_variable(self, variable: Variable) -> Progression | None:
        start, update = size_in(variable.initial), origin(variable.next).node
        if start is None or update.op not in ("add", "sub") or len(update.operands) != 2:
            return None
        for current, increment in [update.operands] + [update.operands[::-1]] * (update.op == "add"):
            step = size_in(self._resolve_scalar(increment))
            if origin(current) is variable.current and isinstance(step, int):
                return Progression(start, step if update.op == "add" else -step)
        return None

    def _resolve_scalar(self, port: Port) -> Port:
        """Return a scalar before its casts and reshapes, and before it enters the loop."""
        while True:
            port = origin(self._get_outside(port) or port)
            node = port.node
            is_index_cast = node.op == "cast" and port.dtype in _INDEX_DTYPES and node.operands[0].dtype in _INTEGERS
            if not is_index_cast and node.kind is not OpCategory.RESHAPE:
                return port
            port = node.operands[0]

    @cached_property
    def limits(self) -> list[Port]:
        if self._is_scan:
            return []
        max_count, entry_condition = self._arguments[:2]
        bounds = list(map(self._match_bound, self._list_conjuncts(self._results[0])))
        entries = list(map(self._match_bound, self._list_conjuncts(entry_condition)))
        # The body's condition decides on the next iteration, so `i + 1 < n` ends the loop after n iterations.
        limits = [limit for index, limit in bounds if index == (1, 1)]
        # That is no limit on the first iteration, unless the entry condition or `max_count` is one too.
        entry_limits = [*filter(None, [max_count]), *(limit for index, limit in entries if index == (0, 0))]
        for limit in limits:
            size = size_in(limit)
            is_positive = isinstance(size, int) and size > 0
            require(is_positive or self._is_among(limit, entry_limits), _NOT_COUNTING, at=limit.node)
        if max_count and size_in(max_count) != _UNLIMITED:
            limits.insert(0, max_count)
        for index, limit in (*bounds, *entries):
            require(index in ((0, 0), (0, 1), (1, 1)) and self._is_among(limit, limits), _NOT_COUNTING, at=limit.node)
        require(limits, _NOT_COUNTING, at=self._node)
        return limits

    def _list_conjuncts(self, condition: Port | None) -> list[Port]:
        """Return the terms of a conjunction, without those that are true whenever the body runs."""

        def get_terms(port: Port) -> list[Port]:
            return list(map(self._resolve_scalar, port.node.operands)) if port.node.op == "and" else []

        terms = breadth_first([self._resolve_scalar(condition)] if condition else [], get_terms)
        return [p for p in terms if p.node.op != "and" and p.facts.number != 1 and p is not self._parameters[1]]

    def _match_bound(self, term: Port) -> tuple[Progression, Port]:
        """Return the two sides of `index < limit`."""
        node = term.node
        require(node.op in ("less", "greater"), _NOT_COUNTING, at=node)
        index, limit = node.operands if node.op == "less" else reversed(node.operands)
        limit, progression = self._resolve_scalar(limit), self.get_progression(index)
        is_invariant = limit.node.graph is self._node.graph and limit.dtype in _INTEGERS
        if progression is None or not (is_invariant or size_in(limit) is not None):
            raise Refusal(_NOT_COUNTING, at=node)
        return progression, limit

    def _is_among(self, limit: Port, others: list[Port]) -> bool:
        limit = self._resolve_scalar(limit)
        size = size_in(limit)
        return limit in map(self._resolve_scalar, others) or (size is not None and size in map(size_in, others))

    @property
    def trip_count(self) -> Size | None:
        if self._is_scan:
            scan = self.match_scans()[0]
            return scan.tensor.shape[scan.axis]
        counts = set(map(size_in, self.limits))
        count = counts.pop() if len(counts) == 1 else None
        return count if count is not None and is_nonnegative(count) else None

    def match_scans(self) -> list[Scan]:
        if not self._is_scan:
            return [scan for node in self.inside if (scan := self._match_read(node))]
        count = len(self.variables)
        return [
            Scan(tensor, item, (), *self._get_layout("input", index, tensor))
            for index, (tensor, item) in enumerate(zip(self._initial[count:], self._parameters[count:], strict=True))
        ]

    def _get_layout(self, side: str, index: int, tensor: Port) -> tuple[int, bool]:
        """Return the axis and the direction of a scan input or output."""
        lists = (self._node.attributes.get(f"scan_{side}_{name}", ()) for name in ("axes", "directions"))
        axis, direction = (dict(enumerate(values)).get(index, 0) for values in lists)
        return _normalize_axis(axis, tensor), bool(direction)

    def _match_read(self, node: Node) -> Scan | None:
        """Match a read of one row of an outer tensor: by Gather, by Slice, or from the tensor split into a sequence."""
        read = origin(node.operands[0]).node if node.op == "squeeze" else node
        if read.op not in ("gather", "slice", "sequence_at") or len(read.inputs) < 2 or not (index := read.inputs[1]):
            return None
        tensor = self._get_outside(_skip_whole_slices(read.operands[0]))
        nodes: tuple[Node, ...] = ()
        if tensor is None or (rows := self.get_progression(index)) is None:
            return None
        if read.op == "sequence_at":
            nodes = (split := origin(tensor).node,)
            if split.op != "split_to_sequence" or split.arguments.get("sizes", 1) != 1:
                return None
            tensor, axis = split.operands[0], split.arguments["axis"]
        elif read.op == "slice":
            ends, arguments = read.inputs[2], read.arguments
            axes = arguments.get("axes", [0])
            if index.facts.shape != (1,) or arguments.get("steps", [1]) != [1] or not isinstance(axes[0], int):
                return None
            if not ends or rows.start == -1 or self.get_progression(ends) != (rows.start + 1, rows.step):
                return None
            axis = axes[0]
        else:
            axis = read.arguments["axis"]
        if (shape := tensor.facts.shape) is None:
            return None
        axis = _normalize_axis(axis, tensor)
        if node.output.facts.shape != (*shape[:axis], *shape[axis + 1 :]):
            return None
        if rows not in ((0, 1), (-1, -1), (shape[axis] - 1, -1)):
            return None
        return Scan(tensor, node.output, nodes, axis, rows.step < 0)

    def match_stacks(self) -> list[Stack]:
        length = None
        with suppress(Refusal):
            length = self.trip_count
        stacks = [
            Stack(tensor, item, None, length, False, (), *self._get_layout("output", index, tensor))
            for index, (tensor, item) in enumerate(self._scan_outputs)
        ]
        return stacks + [stack for variable in self.variables for stack in _match_sequence_stacks(variable, length)]


def _match_sequence_stacks(variable: Variable, length: Size | None) -> Iterator[Stack]:
    """Match a sequence that starts empty, gains an element in each iteration, and is then concatenated."""
    start, insert = origin(variable.initial).node, origin(variable.next).node
    if (start.op, insert.op) != ("sequence_empty", "sequence_insert"):
        return
    sequence, element, *position = insert.operands
    if (
        origin(sequence) is not variable.current
        or (position and size_in(position[0]) != 0)
        or element.facts.shape is None
    ):
        return
    for concat in (node for node in variable.finals[0].consumers if node.op == "concat_from_sequence"):
        item, axis, rank = element, concat.arguments["axis"], element.rank + concat.arguments["new_axis"]
        if not concat.arguments["new_axis"]:
            unsqueeze = origin(element).node
            if unsqueeze.op != "unsqueeze" or unsqueeze.arguments["axes"] not in ([axis % rank], [axis % rank - rank]):
                continue
            item = unsqueeze.operands[0]
        yield Stack(concat.output, item, variable, length, False, (concat,), axis % rank, bool(position))


def _normalize_axis(axis: int, tensor: Port) -> int:
    return axis if axis >= 0 else axis + tensor.rank


def _skip_whole_slices(port: Port) -> Port:
    """TorchScript writes a Slice for each colon of `x[:, t]`."""
    while (node := (port := origin(port)).node).op == "slice":
        is_forward = node.arguments.get("steps", [1]) == [1]
        if not is_forward or port.facts.shape is None or port.facts.shape != node.operands[0].facts.shape:
            break
        port = node.operands[0]
    return port
