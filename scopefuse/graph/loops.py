"""One view of a loop: a frame of Switch and Merge nodes, a While with two functions, or ONNX's Loop or Scan."""

from collections.abc import Iterable, Iterator
from functools import cached_property

from scopefuse.errors import require
from scopefuse.graph.core import Node, Port, is_back_edge, sort_topologically
from scopefuse.graph.loop_parts import Scan, Stack, Variable, origin, size_in
from scopefuse.graph.onnx_loops import OnnxLoop
from scopefuse.graph.op_schema import OpCategory
from scopefuse.graph.region import Region
from scopefuse.graph.symbolic_dims import Size
from scopefuse.graph.traversal import breadth_first, consumers

TENSORFLOW_LOOP_ANCHORS = ("loop_cond", "while")
LOOP_ANCHORS = (*TENSORFLOW_LOOP_ANCHORS, "loop", "scan")
"""Every loop has exactly one node with one of these ops."""


class Loop:
    """The loop that a node in `LOOP_ANCHORS` belongs to. Raises `Refusal` for a malformed loop."""

    def __init__(self, anchor: Node) -> None:
        self.anchor = anchor
        self.nodes: list[Node] = [anchor]
        """The loop in its own graph: the one node, or the whole frame from its Enters to its Exits."""
        self.inside: list[Node] = []
        """The nodes that run in every iteration, in any graph, including constants."""
        self._invariants: dict[Port, Port] = {}
        self.constant_entries: list[Node] = []
        """The Enter nodes of a frame's invariants."""
        self.condition: Port | None = None
        """What TensorFlow tests before each iteration."""
        self._onnx = OnnxLoop(anchor, self.outside) if anchor.op not in TENSORFLOW_LOOP_ANCHORS else None
        if self._onnx:
            self.inside, carried = self._onnx.inside, self._onnx.variables
            self._invariants |= self._onnx.captures
        else:
            self.condition, carried = self._read_frame() if anchor.op == "loop_cond" else self._read_functions()
        self.variables: list[Variable] = []
        """Only those that change. `outside` resolves the invariant ones."""
        for variable in carried:
            if origin(variable.next) is variable.current:
                self._invariants |= dict.fromkeys((variable.tested, variable.current), variable.initial)
            else:
                self.variables.append(variable)
        self.carried = [*self.variables, *(variable for variable in carried if variable not in self.variables)]
        """Those that change, and then the invariant ones."""

    def _read_functions(self) -> tuple[Port, list[Variable]]:
        node = self.anchor
        require(len(node.bodies) == 2, f"the functions of {node.name} are missing", at=node)
        test, body = node.bodies
        sides = (node.operands, test.inputs, body.inputs, body.outputs, node.outputs)
        has_matching_arity = len({len(side) for side in sides}) == 1 and len(test.outputs) == 1
        require(has_matching_arity, f"the functions of {node.name} do not match its signature", at=node)
        self.inside = [item for graph in node.bodies for item in sort_topologically(graph) if item not in graph.inputs]
        return test.outputs[0], [
            Variable(initial, tested.output, current.output, next_value, (final,))
            for initial, tested, current, next_value, final in zip(*sides, strict=True)
        ]

    def _read_frame(self) -> tuple[Port, list[Variable]]:
        variables = [_match_variable(switch) for switch in self.anchor.output.consumers if switch.op == "switch"]
        require(variables, f"{self.anchor.name} controls no variable", at=self.anchor)
        frame = _get_enter_node(variables[0].tested.node).arguments["frame"]
        exits = {port.node for variable in variables for port in variable.finals}

        def is_entry(node: Node) -> bool:
            return node.op == "enter" and node.arguments["frame"] == frame

        def get_neighbors(node: Node) -> list[Node]:
            return ([] if is_entry(node) else node.producers) + ([] if node in exits else consumers(node))

        self.inside = sort_topologically(breadth_first([self.anchor], get_neighbors))
        self.constant_entries = [node for node in self.inside if is_entry(node) and node.arguments["constant"]]
        self._invariants |= {node.output: node.operands[0] for node in self.constant_entries}
        self.nodes = [node for node in self.inside if not node.is_constant]
        return self.anchor.operands[0], variables

    def outside(self, port: Port) -> Port | None:
        """Return the tensor outside the loop that `port` equals in every iteration, if there is one."""
        return self._invariants.get(origin(port))

    def variable(self, port: Port) -> Variable | None:
        """Return the variable whose current value is `port`."""
        port = origin(port)
        return next((item for item in self.variables if port in (item.current, item.tested)), None)

    def is_counter(self, port: Port) -> bool:
        """Whether `port` is 0 in the first iteration, 1 in the second, and so on."""
        if self._onnx:
            return self._onnx.get_progression(port) == (0, 1)
        variable = self.variable(port)
        if variable is None or size_in(variable.initial) != 0 or (step := origin(variable.next).node).op != "add":
            return False
        added = [port for port in step.operands if origin(port) is not variable.current]
        return len(step.operands) == 2 and [size_in(self.outside(port) or port) for port in added] == [1]

    @cached_property
    def limits(self) -> list[Port]:
        """The scalars whose minimum is the trip count. Raises `Refusal` for any other loop condition.

        A limit is a tensor outside the loop, or one that the condition computes from such tensors.
        ONNX's Scan has none.
        """
        if self._onnx:
            return self._onnx.limits
        assert self.condition
        limits = []
        for port in breadth_first([self.condition], lambda p: n.operands if (n := origin(p).node).op == "and" else ()):
            if (node := origin(port).node).op != "and":
                reason = "the loop does not count up to a limit"
                require(node.op in ("less", "greater"), reason, at=node)
                counter, limit = node.operands if node.op == "less" else reversed(node.operands)
                require(self.is_counter(counter) and self._is_invariant(limit), reason, at=node)
                limits.append(self.outside(limit) or origin(limit))
        return limits

    @property
    def trip_count(self) -> Size | None:
        """The number of iterations, or None unless shape inference knows it. Raises `Refusal` as `limits` does."""
        if self._onnx:
            return self._onnx.trip_count
        counts = set(map(size_in, self.limits))
        return counts.pop() if len(counts) == 1 else None

    def _is_invariant(self, port: Port) -> bool:
        ancestors = breadth_first([port], _get_inputs, enter=lambda ancestor: not self.outside(ancestor))
        return all(ancestor.node.pure for ancestor in ancestors)

    @cached_property
    def scans(self) -> list[Scan]:
        if self._onnx:
            return self._onnx.match_scans()
        reads = (node for node in self.inside if node.op in ("list_read", "array_read"))
        return [scan for node in reads if self.is_counter(node.operands[1]) and (scan := self._match_scan(node))]

    def _match_scan(self, read: Node) -> Scan | None:
        if (filled := self.outside(read.operands[0 if read.op == "list_read" else 2])) is None:
            return None
        fill = origin(filled).node
        if read.op == "list_read":
            return Scan(fill.operands[0], read.output, (fill,)) if fill.op == "list_from_tensor" else None
        array = array_of(read.operands[0])
        if array is None or fill.op != "array_scatter" or set(array_users(array)) != {fill, read}:
            return None
        _, rows, tensor, _ = fill.operands
        covers_all_rows = tensor.facts.shape and _is_range_to(rows, tensor.shape[0])
        return Scan(tensor, read.output, (array, fill)) if covers_all_rows else None

    @cached_property
    def stacks(self) -> list[Stack]:
        if self._onnx:
            return self._onnx.match_stacks()
        return [stack for variable in self.variables for stack in self._match_stacks(variable)]

    def _match_stacks(self, variable: Variable) -> Iterator[Stack]:
        write, start = origin(variable.next).node, origin(variable.initial).node
        if (start.op, write.op) not in (("list_reserve", "list_write"), ("array", "array_write")):
            return
        row, item = write.operands[1:3]
        last_only = size_in(self.outside(row) or row) == 0
        follows = origin(write.operands[0 if write.op == "list_write" else 3]) is variable.current
        if not follows or not (last_only or self.is_counter(row)) or start.arguments.get("grows"):
            return
        length = size_in(start.operands[0])
        final_consumers = [node for final in variable.finals for node in _find_consumers(final)]
        sizes = [node for node in final_consumers if node.op == "array_size"]
        if start.op == "array" and not (
            write in (users := array_users(start)) and set(users) <= {write, *final_consumers}
        ):
            return
        for node in final_consumers:
            gathers = node.op == "array_gather" and array_of(node.operands[0]) is start
            if node.op == "list_stack" or (gathers and _is_range_to(node.operands[1], length)):
                yield Stack(node.output, item, variable, length, last_only, (start, *sizes, node))
            elif node.op == "array_read" and not last_only and self._is_last_iteration(node.operands[1]):
                yield Stack(node.output, item, variable, 1, True, (start, node))

    def _is_last_iteration(self, row: Port) -> bool:
        node = origin(row).node
        counts = [final for item in self.variables if self.is_counter(item.current) for final in item.finals]
        return node.op == "sub" and origin(node.operands[0]) in counts and size_in(node.operands[1]) == 1

    @property
    def accumulators(self) -> list[Variable]:
        """The lists that gain one tensor in each iteration. A While saves tensors for its gradient in such lists."""
        pushes = {variable: origin(variable.next).node for variable in self.variables}
        return [v for v, push in pushes.items() if push.op == "list_push" and origin(push.operands[0]) is v.current]

    @property
    def is_map(self) -> bool:
        """Whether the loop has one iteration for each row that it scans, and stacks a row in each."""
        if any(side.axis or side.is_reversed for sides in (self.scans, self.stacks) for side in sides):
            return False
        counts = {*map(size_in, self.limits), *(stack.length for stack in self.stacks)}
        row_counts = {scan.tensor.shape[0] for scan in self.scans}
        return len(counts) == 1 and counts <= row_counts and not any(stack.last_only for stack in self.stacks)

    @property
    def members(self) -> list[Node]:
        """The loop with the nodes that fill and stack its lists: what turns the scanned tensors into the stacked ones.

        The size arithmetic between them is not included, since other nodes may share it.
        """
        list_nodes = [node for side in (self.scans, self.stacks) for item in side for node in item.nodes]
        return sort_topologically({*self.nodes, *list_nodes})

    def body(self, inputs: Iterable[Port], outputs: Iterable[Port]) -> Region:
        """Return the region that computes `outputs` from `inputs`, variables, invariants and scanned rows."""
        inputs, outputs = list(inputs), list(outputs)
        stops = {*inputs, *self._invariants, *(v.current for v in self.variables), *(s.item for s in self.scans)}
        inside = {node for node in self.inside if not node.is_constant}
        ports = breadth_first(outputs, _get_inputs, enter=lambda port: port not in stops and port.node in inside)
        return Region({port.node for port in ports}, inputs, outputs)

    @property
    def effects(self) -> list[Node]:
        """The nodes inside that do more than compute, read variables, and work on the scanned and stacked lists."""
        lists = {scan.item.node for scan in self.scans}
        lists |= {origin(stack.variable.next).node for stack in self.stacks if stack.variable}
        harmless_ops = ("no_op", "read_variable")
        return [
            n for n in self.inside if not (n.pure or n.kind is OpCategory.CONTROL or n.op in harmless_ops or n in lists)
        ]


def _get_inputs(port: Port) -> Iterable[Port]:
    return filter(None, port.node.inputs)


def array_of(handle: Port) -> Node | None:
    """Return the node that created the array that `handle` refers to."""
    while handle.node.op in ("identity", "enter"):
        handle = handle.node.operands[0]
    return handle.node if handle.node.op == "array" else None


def array_users(array: Node) -> list[Node]:
    return list(_find_consumers(array.outputs[0], ("identity", "enter")))


def _find_consumers(port: Port, through: tuple[str, ...] = ("identity",)) -> Iterator[Node]:
    for node in port.consumers:
        yield from _find_consumers(node.output, through) if node.op in through else [node]


def _is_range_to(rows: Port, length: Size | None) -> bool:
    """Whether `rows` is 0, 1, ... up to `length`."""
    node = origin(rows).node
    if node.op == "range":
        return length is not None and list(map(size_in, node.operands)) == [0, length, 1]
    return node.is_constant and isinstance(length, int) and node.graph.dialect.array(node).tolist() == [*range(length)]


def _get_enter_node(merge: Node) -> Node:
    return next(port.node for port in merge.operands if port.node.op == "enter")


def _match_variable(switch: Node) -> Variable:
    merge = origin(switch.operands[0]).node
    sources = sorted(port.node.op for port in merge.operands)
    require(merge.op == "merge" and sources == ["enter", "next_iteration"], "the loop is malformed", at=switch)
    back = next(port.node for port in merge.operands if is_back_edge(port.node, merge))
    finals = tuple(node.output for node in _find_consumers(switch.outputs[0]) if node.op == "exit")
    return Variable(_get_enter_node(merge).operands[0], merge.output, switch.outputs[1], back.operands[0], finals)
