"""Copying nodes into another graph."""

import copy
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import overload

from scopefuse.errors import GraphError
from scopefuse.graph.core import Graph, Node, Port, sort_topologically
from scopefuse.graph.op_schema import INPUT
from scopefuse.graph.traversal import breadth_first, format_path, path_to


@dataclass(frozen=True)
class Lifted:
    """The copy of each node and port in the new graph. Index it with either."""

    nodes: dict[Node, Node]
    ports: dict[Port, Port]

    @overload
    def __getitem__(self, old: Node) -> Node: ...
    @overload
    def __getitem__(self, old: Port) -> Port: ...
    def __getitem__(self, old: Node | Port) -> Node | Port:
        return self.nodes[old] if isinstance(old, Node) else self.ports[old]


@dataclass(frozen=True)
class Lift:
    """The nodes that some targets depend on, determined before anything is copied."""

    nodes: list[Node]
    sources: list[Port]
    """The tensors that need a placeholder: captured ones first, in their original order."""
    known: Mapping[Port, Port]

    @classmethod
    def plan(
        cls,
        targets: Iterable[Port | Node],
        sources: Iterable[Port] = (),
        *,
        add_sources: bool = False,
        disallowed: Collection[Node] | None = None,
        known: Mapping[Port, Port] | None = None,
    ) -> Lift:
        """Traverse data and control edges backward, up to `sources` and the ports in `known`.

        Any other graph input is an error, unless `add_sources` is set or `disallowed` is given and excludes it.
        """
        known = known or {}
        boundary = dict.fromkeys([*known, *sources])
        replaced = {port.node for port in boundary}

        def get_required_nodes(items: Iterable[Port | Node | None]) -> list[Node]:
            required = (item for item in items if item and item not in boundary and item not in replaced)
            return [item.node if isinstance(item, Port) else item for item in required]

        trail = breadth_first(
            get_required_nodes(targets), lambda node: get_required_nodes([*node.inputs, *node.control_inputs])
        )
        for node in trail:
            if node.semantics is INPUT:
                if node in disallowed if disallowed is not None else not add_sources:
                    path = path_to(node, trail)
                    raise GraphError(f"{path[0].name} depends on the input {node.name}: {format_path(path[::-1])}")
                boundary[node.output] = None
        needed = [port for port in boundary if port not in known]
        needed.sort(key=lambda port: port.node.graph.captures.get(port.node, math.inf))
        return cls(sort_topologically(node for node in trail if node.semantics is not INPUT), needed, known)

    def copy(self, into: Graph, create_placeholder: Callable[[Port], Port]) -> Lifted:
        ports = {**self.known, **{port: create_placeholder(port) for port in self.sources}}
        replacements = {old.node: new.node for old, new in ports.items()}
        copies = copy_nodes(self.nodes, into, ports)
        for node, new_node in copies.items():
            for predecessor in node.control_inputs:
                if predecessor not in copies:
                    into.add_control(replacements[predecessor], new_node)
        into.sorted()
        return Lifted(replacements | copies, ports)


def copy_nodes(nodes: Iterable[Node], into: Graph, ports: dict[Port, Port]) -> dict[Node, Node]:
    """Copy `nodes` with the edges among them, cycles included.

    `ports` maps each external tensor that they read to its replacement, and gains the copied ports.
    """
    copies: dict[Node, Node] = {}
    for node in nodes:
        new_node = Node(
            into.unique_name(node.name), node.type, (), len(node.outputs), node.semantics, copy.copy(node.native)
        )
        new_node.device, new_node.version, new_node.topological_index, new_node.bodies = (
            node.device,
            node.version,
            node.topological_index,
            node.bodies,
        )
        for old, new in zip(node.outputs, new_node.outputs, strict=True):
            new.name, new.facts = old.name, old.facts
            ports.setdefault(old, new)
        copies[node] = into.add(new_node)
    for node, new_node in copies.items():
        for port in node.inputs:
            into.append_input(new_node, port and ports[port])
        for predecessor in node.control_inputs:
            if predecessor in copies:
                into.add_control(copies[predecessor], new_node)
    return copies
