"""Temporary edits of a graph."""

from collections.abc import Collection, Sequence

from scopefuse.graph.core import Graph, Node, Port
from scopefuse.graph.op_schema import BoundOp


class Overlay:
    """Edits that `revert` undoes exactly, the order of nodes and uses included. They replace containers by copies."""

    def __init__(self) -> None:
        self._saved: dict[tuple[object, str], object] = {}

    def revert(self) -> None:
        for (owner, name), value in self._saved.items():
            setattr(owner, name, value)
        self._saved.clear()

    def set_inputs(self, node: Node, ports: Sequence[Port | None]) -> None:
        old_ports = node.inputs
        self._set_attribute(node, "inputs", list(ports))
        for index, port in enumerate(old_ports):
            if port and (index >= len(ports) or ports[index] is not port):
                del self._get_writable_uses(port)[node, index]
        for index, port in enumerate(ports):
            if port and (node, index) not in port.uses:
                self._get_writable_uses(port)[node, index] = None

    def set_semantics(self, node: Node, semantics: BoundOp) -> None:
        self._set_attribute(node, "semantics", semantics)
        self._set_attribute(node, "op", semantics.op.name)

    def add(self, graph: Graph, nodes: Collection[Node]) -> None:
        self._set_attribute(graph, "nodes", graph.nodes | {node.name: node for node in nodes})
        for node in nodes:
            for index, port in enumerate(node.inputs):
                if port:
                    self._get_writable_uses(port)[node, index] = None

    def remove(self, graph: Graph, nodes: Collection[Node]) -> None:
        """Take out `nodes`, which have no consumers but each other. They keep their `inputs`."""
        self._set_attribute(graph, "nodes", dict(graph.nodes))
        for node in nodes:
            del graph.nodes[node.name]
            for index, port in enumerate(node.inputs):
                if port:
                    del self._get_writable_uses(port)[node, index]

    def _set_attribute(self, owner: object, name: str, value: object) -> None:
        self._saved.setdefault((owner, name), getattr(owner, name))
        setattr(owner, name, value)

    def _get_writable_uses(self, port: Port) -> dict[tuple[Node, int], None]:
        if (port, "uses") not in self._saved:
            self._set_attribute(port, "uses", dict(port.uses))
        return port.uses
