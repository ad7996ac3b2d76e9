"""Checked edits of nodes and edges. Each validates first, so one that raises GraphError changes nothing."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from numpy.typing import ArrayLike

from scopefuse.backend.builder import Builder, InsertionPoint
from scopefuse.errors import GraphError, Refusal
from scopefuse.formats.editing import NativeEdits
from scopefuse.graph import traversal
from scopefuse.graph.core import Graph, Node, Port, is_back_edge
from scopefuse.graph.op_schema import INPUT
from scopefuse.scopes.tree import is_virtual
from scopefuse.semantics.shape_inference import ShapeInference


class GraphMutator:
    def __init__(self, native: NativeEdits) -> None:
        self._native = native
        self._stale_nodes: set[Node] = set()
        """The nodes whose output shapes may differ from those that the file declares."""

    @property
    def graph(self) -> Graph:
        return self._native.model.main

    def add(
        self,
        type: str,
        *inputs: Port | None,
        name: str = "",
        outputs: int | None = None,
        graph: Graph | None = None,
        **attrs: Any,
    ) -> Node:
        """Add a native op, in the graph of its inputs. TensorFlow's type and count attributes are derived from them."""
        with self._open_builder(inputs, name, graph) as builder:
            node = self._native.create_node(builder, type, inputs, outputs, attrs)
        return self._finalize_node(node, name)

    def add_neutral(self, op: str, *inputs: Port | None, name: str = "", **attrs: Any) -> Node:
        """Add a neutral op such as `mul` or `mean`, as the native op of the model's format."""
        with self._open_builder(inputs, name) as builder:
            node = builder.neutral(op, *inputs, **attrs)[0].node
        return self._finalize_node(node, name)

    def add_constant(
        self, value: ArrayLike, dtype: str | None = None, *, name: str = "", graph: Graph | None = None
    ) -> Port:
        with self._open_builder((), name, graph) as builder:
            node = builder.constant(value, dtype).node
        return self._finalize_node(node, name).output

    def insert_after(self, port: Port, type: str, *other_inputs: Port | None, **options: Any) -> Node:
        """Add a consumer of `port`, and rewire the other consumers of `port` to its output."""
        node = self.add(type, port, *other_inputs, **options)
        if not node.outputs:
            node.graph.remove([node])
            raise GraphError(f"{type} has no output")
        self.move_fanouts(port, node.output)
        return node

    def update(self, node: Node, type: str = "", *, device: str | None = None, **attrs: Any) -> None:
        """Set a node's op, device or attributes. A new op clears the old attributes."""
        _require_in(node.graph, [node])
        if is_virtual(node) or node.is_constant or node.semantics is INPUT or node.bodies:
            raise GraphError(f"{node.name} cannot be changed in place; add another node and move its fanouts")
        if type in ("Switch", "RefSwitch") and node.control_outputs:
            raise GraphError(f"{node.name} has control edges, which a Switch cannot have")
        self._native.update(node, type or node.type, node.device if device is None else device, attrs)
        self._stale_nodes.add(node)

    def set_inputs(self, node: Node, ports: Sequence[Port | None]) -> None:
        """Replace the data inputs of `node`. This also appends, inserts, removes, swaps and clears them."""
        _require_in(node.graph, [node, *(port.node for port in ports if port)])
        if is_virtual(node) or (node.bodies and len(ports) != len(node.inputs)):
            raise GraphError(f"the number of inputs of {node.name} is fixed")
        if self._native.has_control_edges and None in ports:
            raise GraphError("a TensorFlow node cannot skip an input")
        _require_no_cycle([port.node for port in ports if port], node)
        if [port and port.facts for port in ports] != [port and port.facts for port in node.inputs]:
            self._stale_nodes.add(node)
        node.graph.set_inputs(node, ports)
        self._update_after_rewiring(node, [port.node for port in ports if port])

    def set_input(self, node: Node, position: int, port: Port) -> None:
        if position not in range(len(node.inputs)):
            raise GraphError(f"{node.name} has no input {position}")
        self.set_inputs(node, [*node.inputs[:position], port, *node.inputs[position + 1 :]])

    def replace_input(self, node: Node, old: Port, new: Port) -> None:
        """Replace each use of `old` by `node` with `new`."""
        self.set_inputs(node, [new if port is old else port for port in node.inputs])

    def move_fanouts(self, old: Node | Port, new: Node | Port) -> None:
        """Rewire the consumers of `old` to `new`. For a node, this includes all its ports and its control successors.

        Consumers that `new` depends on are not rewired.
        """
        source, replacement = _get_node(old), _get_node(new)
        graph = source.graph
        _require_in(graph, [source, replacement])
        if old is new:
            return
        old_ports, new_ports = ([end] if isinstance(end, Port) else end.outputs for end in (old, new))
        ancestors = traversal.breadth_first(
            [replacement], _get_forward_producers, enter=lambda node: node.topological_index >= source.topological_index
        )
        if self._native.has_named_outputs(graph):
            ancestors[graph.sink] = None
        moves = [(use, index) for index, port in enumerate(old_ports) for use in port.uses if use[0] not in ancestors]
        control_successors = [node for node in source.control_outputs if node not in ancestors] if old is source else []
        if missing := [index for _, index in moves if index >= len(new_ports)]:
            raise GraphError(f"{old_ports[missing[0]]} has consumers, and {replacement.name} has no such output")
        if control_successors and new is replacement:
            _require_no_switch(replacement)
        for node in control_successors:
            self.add_control(new, node)
            graph.remove_control(source, node)
        for (consumer, input_index), index in moves:
            graph.set_input(consumer, input_index, new_ports[index])
            if not _have_same_type(old_ports[index], new_ports[index]):
                self._stale_nodes.add(replacement)
            _drop_redundant_control(replacement, consumer)
        traversal.restore_topological_order(replacement)

    def add_control(self, before: Node | Port, after: Node) -> None:
        """Add a control edge. For a Switch, `before` must be a port; the edge then leaves an Identity on it."""
        source = _get_node(before)
        _require_in(after.graph, [source, after])
        self._require_control_edges([source])
        _require_no_cycle([source], after)
        if isinstance(before, Port) and source.op == "switch":
            identity = next((node for node in before.consumers if node.type == "Identity" and node is not after), None)
            name = after.graph.unique_name(f"{source.name}/port_{before.index}")
            if identity is None or after in traversal.breadth_first([identity], _get_forward_producers):
                identity = self.add("Identity", before, name=name)
            source = identity
        _require_no_switch(source)
        after.graph.add_control(source, after)
        self._update_after_rewiring(after, [source])

    def remove_control(self, before: Node, after: Node) -> None:
        _require_in(after.graph, [before, after])
        after.graph.remove_control(before, after)

    def inputs_to_controls(self, node: Node) -> None:
        """Replace the data inputs of `node` with control inputs."""
        ports = [port for port in node.inputs if port]
        self._require_control_edges([port.node for port in ports])
        self.set_inputs(node, [])
        for port in ports:
            self.add_control(port, node)

    def rename(self, node: Node, name: str) -> None:
        """Rename `node`, and update its consumers, colocation groups and function results."""
        self._require_renameable(node)
        self._native.check_name(name)
        self._rename(node, name)

    def swap_names(self, first: Node, second: Node, *, readers_follow: bool = True) -> None:
        """Exchange two names. Without `readers_follow`, consumers keep the name and so change their producer."""
        _require_in(first.graph, [first, second])
        self._require_renameable(first, second)
        if not readers_follow and first is not second:
            self._swap_consumers(first, second)
        names = first.name, second.name
        self._rename(first, first.graph.unique_name(first.name))
        self._rename(second, names[0])
        self._rename(first, names[1])

    def delete(self, *nodes: Node) -> None:
        """Delete `nodes`, which must have no consumer outside the set."""
        for node in nodes:
            if node in node.graph.captures or (node.graph is not self.graph and node in node.graph.inputs):
                raise GraphError(f"{node.name} is an argument of {node.graph.name}")
        if nodes:
            graph = nodes[0].graph
            graph.remove(nodes)
            if any(node.semantics is INPUT for node in nodes):
                graph.inputs = [node for node in graph.inputs if node in graph]

    def _swap_consumers(self, first: Node, second: Node) -> None:
        graph, pairs = first.graph, ((first, second), (second, first))
        moves = [(use, p.index, new) for old, new in pairs for p in old.outputs for use in p.uses if use[0] is not new]
        control_moves = [(old, new, node) for old, new in pairs for node in old.control_outputs if node is not new]
        for (consumer, _), index, new in moves:
            if index >= len(new.outputs):
                raise GraphError(f"{consumer.name} consumes output {index}, which {new.name} does not have")
            _require_no_cycle([new], consumer)
        for _, new, node in control_moves:
            _require_no_switch(new)
            _require_no_cycle([new], node)
        for (consumer, input_index), index, new in moves:
            graph.set_input(consumer, input_index, new.outputs[index])
        for old, _, node in control_moves:
            graph.remove_control(old, node)
        for _, new, node in control_moves:
            graph.add_control(new, node)
        for node in (first, second):
            self._stale_nodes.add(node)
            traversal.restore_topological_order(node)

    @contextmanager
    def _open_builder(self, inputs: Sequence[Port | None], name: str, graph: Graph | None = None) -> Iterator[Builder]:
        for port in inputs:
            if not isinstance(port, Port | None):
                raise GraphError(f"an input is a port, such as node.output, not {port!r}")
        sources = [port.node for port in inputs if port]
        graph = graph or (sources[0].graph if sources else self.graph)
        _require_in(graph, sources)
        if name:
            self._native.check_new_name(graph, name)
        builder = self._native.model.builder(graph)
        site = InsertionPoint(name or "/".join(sources[0].scope if sources else ()) or "added", (), None)
        try:
            with builder.attempt(site):
                yield builder
        except Refusal as refusal:
            raise GraphError(refusal.reason) from refusal

    def _finalize_node(self, node: Node, name: str) -> Node:
        if name:
            self._rename(node, name)
        if not node.is_constant:
            ShapeInference().visit(node)
        return node

    def _rename(self, node: Node, name: str) -> None:
        node.graph.rename(node, name)
        self._native.sync_name(node)

    def _update_after_rewiring(self, node: Node, sources: Iterable[Node]) -> None:
        if node is not node.graph.sink:
            self._native.refresh_semantics(node)
        for source in sources:
            _drop_redundant_control(source, node)
            if not is_back_edge(source, node):
                node.topological_index = max(node.topological_index, source.topological_index)
        traversal.restore_topological_order(node)

    def _require_control_edges(self, sources: Iterable[Node]) -> None:
        if not self._native.has_control_edges:
            raise GraphError("ONNX has no control edges")
        if argument := next(filter(is_virtual, sources), None):
            raise GraphError(f"the argument {argument.name} cannot be the source of a control edge")

    def _require_renameable(self, *nodes: Node) -> None:
        for node in nodes:
            _require_in(node.graph, [node])
            if is_virtual(node) or (self._native.has_named_outputs(node.graph) and node.graph.sink in node.consumers):
                raise GraphError(f"the name {node.name} is part of the model's interface")


def _get_node(end: Node | Port) -> Node:
    return end.node if isinstance(end, Port) else end


def _have_same_type(old: Port, new: Port) -> bool:
    return (old.dtype, old.facts.shape) == (new.dtype, new.facts.shape)


def _get_forward_producers(node: Node) -> list[Node]:
    return [source for source in node.producers if not is_back_edge(source, node)]


def _drop_redundant_control(source: Node, consumer: Node) -> None:
    """Remove a control edge that duplicates a data edge, unless it puts `consumer` in a v1 branch."""
    in_branch = source.type == "Identity" and any(port.node.op == "switch" for port in source.operands)
    if consumer in source.control_outputs and not in_branch and source in traversal.data_producers(consumer):
        consumer.graph.remove_control(source, consumer)


def _require_in(graph: Graph, nodes: Iterable[Node]) -> None:
    for node in nodes:
        if node not in graph and node is not graph.sink:
            raise GraphError(f"{node.name} is not in this graph")


def _require_no_switch(source: Node) -> None:
    if source.op == "switch":
        raise GraphError(f"{source.name} is a Switch: pass one of its ports, to select the branch")


def _require_no_cycle(sources: Sequence[Node], consumer: Node) -> None:
    """Raise GraphError if an edge from one of `sources` to `consumer` would close a cycle."""
    sources = [source for source in sources if not is_back_edge(source, consumer)]
    max_index = max((source.topological_index for source in sources), default=-1)
    trail = traversal.breadth_first(
        [consumer], traversal.forward_consumers, enter=lambda node: node.topological_index <= max_index
    )
    for source in sources:
        if source in trail:
            cycle = [*traversal.path_to(source, trail), consumer]
            raise GraphError(f"the edit would create a cycle: {traversal.format_path(cycle)}")
