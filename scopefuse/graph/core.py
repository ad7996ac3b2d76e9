"""One graph for every format: nodes, the ports between them, and the edits that keep both consistent."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

from scopefuse.errors import GraphError, Refusal
from scopefuse.graph.assumptions import Assumption
from scopefuse.graph.dialect import Dialect
from scopefuse.graph.op_schema import CONSTANT, INPUT, BoundOp, OpCategory
from scopefuse.graph.symbolic_dims import UNKNOWN, Shape, resolve_dim
from scopefuse.graph.tensor_info import UNKNOWN_TENSOR_INFO, TensorInfo

ScopePath = tuple[str, ...]


class Port:
    """One output of a node."""

    __slots__ = ("facts", "index", "name", "node", "uses")

    def __init__(self, node: Node, index: int, name: str = "") -> None:
        self.node = node
        self.index = index
        self.name = name
        self.facts = UNKNOWN_TENSOR_INFO
        self.uses: dict[tuple[Node, int], None] = {}

    @property
    def dtype(self) -> str | None:
        return self.facts.dtype

    @property
    def shape(self) -> Shape:
        """Refuses if the rank is unknown; `facts.shape` gives None instead."""
        if self.facts.shape is None:
            raise Refusal(f"the shape of {self} is unknown", at=self.node, hint="give it with --input-shape")
        return self.facts.shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    def get_static_size(self, axis: int) -> int:
        """Refuses if the size along `axis` is dynamic."""
        if not isinstance(size := resolve_dim(self.shape[axis]), int):
            raise Refusal(f"{self} has a dynamic size along axis {axis}", at=self.node)
        return size

    @property
    def consumers(self) -> list[Node]:
        return list({node: None for node, _ in self.uses})

    def skip_identities(self) -> Port:
        """Return the tensor that this one is a copy of, through identities and casts to the same dtype."""
        port = self
        while port.node.op in ("identity", "cast", "cast_like") and (before := port.node.inputs[0]):
            if port.node.op != "identity" and (port.dtype is None or port.dtype != before.dtype):
                break
            port = before
        return port

    def __repr__(self) -> str:
        return f"{self.node.name}:{self.index}"


class Node:
    """An op. `type` is its name in the file and `op` its neutral name, or "" where its semantics are unknown."""

    __slots__ = (
        "bodies", "control_inputs", "control_outputs", "device", "graph", "inputs", "name", "native", "op", "outputs",
        "semantics", "topological_index", "type", "version",
    )  # fmt: skip
    graph: Graph

    def __init__(
        self,
        name: str,
        type: str,
        inputs: Iterable[Port | None] = (),
        outputs: int = 1,
        semantics: BoundOp | None = None,
        native: Any = None,
    ) -> None:
        self.name = name
        self.type = type
        self.inputs = list(inputs)
        self.outputs = [Port(self, 0)] if outputs == 1 else [Port(self, index) for index in range(outputs)]
        self.semantics = semantics
        self.op = semantics.op.name if semantics else ""
        self.native = native
        self.control_inputs: tuple[Node, ...] = ()
        self.control_outputs: dict[Node, None] = {}
        self.bodies: tuple[Graph, ...] = ()
        self.device = ""
        self.version = 0
        self.topological_index = 0.0
        """Never lower than that of a producer."""

    @property
    def output(self) -> Port:
        return self.outputs[0]

    @property
    def kind(self) -> OpCategory:
        return self.semantics.op.kind if self.semantics else OpCategory.OTHER

    @property
    def pure(self) -> bool:
        return self.semantics is not None and self.semantics.op.pure

    @property
    def is_constant(self) -> bool:
        return self.semantics is CONSTANT

    @property
    def operands(self) -> list[Port]:
        """The inputs that carry data, as opposed to axes and sizes."""
        return list(filter(None, self.semantics.operands(self.inputs) if self.semantics else self.inputs))

    @property
    def arguments(self) -> dict[str, Any]:
        """The neutral op's keyword arguments, whether the file holds them as attributes or as inputs."""
        if self.semantics is None:
            return {}
        arguments = dict(self.semantics.attrs)
        for index, name in self.semantics.keywords.items():
            if index < len(self.inputs) and (port := self.inputs[index]):
                arguments[name] = _as_argument(port.facts)
        if self.semantics.derive_attrs:
            with suppress(Refusal):
                arguments |= self.semantics.derive_attrs(self)
        return arguments

    @property
    def attributes(self) -> Mapping[str, Any]:
        """The attributes in the file, under their native names."""
        return self.graph.dialect.attributes(self)

    @property
    def path(self) -> str:
        """The name, with a slash for each scope delimiter."""
        return self.name.replace(self.graph.dialect.scope_delimiter, "/")

    @property
    def scope(self) -> ScopePath:
        return self.graph.scope + tuple([name for name, _ in self.graph.dialect.scopes(self)])

    @property
    def producers(self) -> list[Node]:
        return list(dict.fromkeys([port.node for port in self.inputs if port] + list(self.control_inputs)))

    @property
    def consumers(self) -> list[Node]:
        """The nodes that depend on this one. The graph's sink is among them if this is an output."""
        return list({node: None for port in self.outputs for node, _ in port.uses} | self.control_outputs)

    def constant(self, position: int) -> Any:
        """The value of an input, as a number or nested lists. Refuses if it is not constant."""
        port = self.inputs[position] if position < len(self.inputs) else None
        if port and port.facts.value is not None and port.facts.value.dtype != object:
            return port.facts.value.tolist()
        if port and (source := port.skip_identities().node).is_constant:
            return source.graph.dialect.array(source).tolist()
        raise Refusal(f"input {position} of {self.name} is not a constant", at=self)

    def __repr__(self) -> str:
        return f"<{self.type} {self.name}>"


def _as_argument(facts: TensorInfo) -> Any:
    if facts.value is not None:
        return facts.value.tolist()
    match facts.shape:
        case (int(length),) if length <= 64:
            return [UNKNOWN] * length
    return UNKNOWN


class Graph:
    """Nodes with unique names. What the graph returns, or must keep, is wired into its `sink`."""

    def __init__(self, dialect: Dialect, name: str = "", native: Any = None) -> None:
        self.dialect = dialect
        self.name = name
        self.native = native
        self.nodes: dict[str, Node] = {}
        self.inputs: list[Node] = []
        self.captures: dict[Node, int] = {}
        """For a body: the nodes that stand for outer tensors, and which input of the owning node each one is."""
        self.assumptions: dict[Port, Assumption] = {}
        """What the user has promised about the values of some inputs."""
        self.is_lowered = False
        """Whether an earlier run's lowering wrote this body, and so chose its primitive ops over a kernel."""
        self.scope: ScopePath = ()
        self.index = 0
        """Its position among the graphs of its model, callers first. Names need not be unique."""
        self.sink = Node("(output)", "(output)", outputs=0)
        self.sink.graph = self
        self._suffixes: dict[str, int] = {}
        self._suspended_names: set[str] = set()
        self._original_order: list[Node] = []

    def __iter__(self) -> Iterator[Node]:
        return iter(self.nodes.values())

    def __contains__(self, node: Node) -> bool:
        return self.nodes.get(node.name) is node

    def __getitem__(self, name: str) -> Node:
        if name not in self.nodes:
            raise GraphError(f"there is no node named {name!r}")
        return self.nodes[name]

    @property
    def outputs(self) -> list[Port]:
        return [port for port in self.sink.inputs if port]

    def unique_name(self, base_name: str) -> str:
        name = base_name
        while name in self.nodes or name in self._suspended_names:
            self._suffixes[base_name] = self._suffixes.get(base_name, 0) + 1
            name = f"{base_name}_{self._suffixes[base_name]}"
        return name

    def add(self, node: Node) -> Node:
        if node.name in self.nodes:
            raise GraphError(f"there is already a node named {node.name!r}")
        if node.inputs:
            self._require_own([port.node for port in node.inputs if port])
            for index, port in enumerate(node.inputs):
                if port:
                    port.uses[node, index] = None
                    node.topological_index = max(node.topological_index, port.node.topological_index)
        self.nodes[node.name] = node
        node.graph = self
        return node

    def add_input(self, name: str, facts: TensorInfo) -> Port:
        node = self.add(Node(self.unique_name(name), "(input)", semantics=INPUT))
        node.output.facts = facts
        self.inputs.append(node)
        return node.output

    def append_input(self, node: Node, port: Port | None) -> None:
        if port:
            self._require_own([port.node])
            port.uses[node, len(node.inputs)] = None
        node.inputs.append(port)

    def set_input(self, node: Node, index: int, port: Port) -> None:
        self._require_own([port.node])
        if index not in range(len(node.inputs)):
            raise GraphError(f"{node.name} has no input {index}")
        if old := node.inputs[index]:
            del old.uses[node, index]
        node.inputs[index] = port
        port.uses[node, index] = None

    def set_inputs(self, node: Node, ports: Sequence[Port | None]) -> None:
        self._require_own(port.node for port in ports if port)
        for index, port in enumerate(node.inputs):
            if port:
                del port.uses[node, index]
        node.inputs = []
        for port in ports:
            self.append_input(node, port)

    def add_control(self, before: Node, after: Node) -> None:
        self._require_own([before])
        if before is after:
            raise GraphError(f"{before.name} cannot wait for itself")
        if after not in before.control_outputs:
            before.control_outputs[after] = None
            after.control_inputs += (before,)
            after.topological_index = max(after.topological_index, before.topological_index)

    def remove_control(self, before: Node, after: Node) -> None:
        before.control_outputs.pop(after, None)
        after.control_inputs = tuple(node for node in after.control_inputs if node is not before)

    def rename(self, node: Node, name: str) -> None:
        self._require_own([node])
        if self.nodes.get(name, node) is not node:
            raise GraphError(f"there is already a node named {name!r}")
        del self.nodes[node.name]
        node.name = name
        self.nodes[name] = node

    def reassign_producer(self, port: Port, successor: Port) -> None:
        """Let the node behind `successor` produce `port`, whose name, facts and readers stay as they are."""
        self._require_own([port.node, successor.node])
        for node, index in list(successor.uses):
            self.set_input(node, index, port)
        port.node, successor.node = successor.node, port.node
        port.index, successor.index = successor.index, port.index
        successor.facts = port.facts
        for moved in (port, successor):
            moved.node.outputs[moved.index] = moved

    def remove(self, nodes: Iterable[Node]) -> None:
        """Delete nodes that only each other still read."""
        removed = dict.fromkeys(nodes)
        self._require_own(removed)
        for node in removed:
            if consumer := next((other for other in node.consumers if other not in removed), None):
                raise GraphError(f"{node.name} cannot be removed: {consumer.name} reads it")
        for node in removed:
            self._detach(node)

    def suspend(self, nodes: Sequence[Node]) -> None:
        """Take out nodes that have no consumers or control edges outside. Their names stay reserved."""
        inside = set(nodes)
        self._original_order = self._original_order or list(self)
        for node in nodes:
            for index, port in enumerate(node.inputs):
                if port and port.node not in inside:
                    del port.uses[node, index]
            del self.nodes[node.name]
            self._suspended_names.add(node.name)

    def resume(self, nodes: Sequence[Node]) -> None:
        """Undo `suspend`."""
        for node in nodes:
            self._suspended_names.remove(node.name)
            self.nodes[node.name] = node
            for index, port in enumerate(node.inputs):
                if port:
                    port.uses[node, index] = None

    def restore_order(self) -> None:
        """Move resumed nodes back to where they were before the first `suspend`."""
        self.nodes = {node.name: node for node in self._original_order if node in self} | self.nodes
        self._original_order = []

    def prune(self, candidates: Iterable[Node]) -> None:
        """Delete the pure nodes among `candidates` that nothing reads, then whatever served only those."""
        worklist = list(candidates)
        while worklist:
            node = worklist.pop()
            if node.pure and node in self and not node.control_outputs and not any(p.uses for p in node.outputs):
                worklist += node.producers
                self._detach(node)

    def sorted(self) -> list[Node]:
        """Producers first, and otherwise in the order of the file. A loop's back edge does not count."""
        order: list[Node] = []
        done: dict[Node, bool] = {}
        stack = list(reversed(self.nodes.values()))
        while stack:
            node = stack[-1]
            if (state := done.get(node)) is None:
                done[node] = False
                for producer in [port.node for port in node.inputs if port] + list(node.control_inputs):
                    if not (finished := done.get(producer)) and not is_back_edge(producer, node):
                        if finished is False:
                            raise GraphError(f"{producer.name} depends on itself, and not through a loop")
                        stack.append(producer)
                if stack[-1] is not node:
                    continue
            stack.pop()
            if not state:
                done[node] = True
                node.topological_index = len(order)
                order.append(node)
        self.sink.topological_index = len(order)
        return order

    def _detach(self, node: Node) -> None:
        for index, port in enumerate(node.inputs):
            if port:
                del port.uses[node, index]
        for before in node.control_inputs:
            del before.control_outputs[node]
        del self.nodes[node.name]

    def _require_own(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if self.nodes.get(node.name) is not node:
                raise GraphError(f"{node.name} is not in this graph")


def is_back_edge(producer: Node, consumer: Node) -> bool:
    return producer.op == "next_iteration" and consumer.op == "merge"


def sort_topologically(nodes: Iterable[Node]) -> list[Node]:
    """Some nodes of a sorted graph, producers first."""
    return sorted(nodes, key=attrgetter("topological_index"))
