"""Turning a result's names and index maps into a region, without trusting any of them."""

from collections.abc import Collection, Sequence
from typing import TypeVar

from scopefuse.errors import GraphError, Refusal, require
from scopefuse.fusion.result import FusionScopesResult
from scopefuse.fusion.scope_graph import ScopeGraph
from scopefuse.graph.core import Node, Port
from scopefuse.graph.op_schema import INPUT
from scopefuse.graph.region import Region
from scopefuse.matching.canonical_view import CanonicalView

T = TypeVar("T")
Role = TypeVar("Role")


def resolve(result: FusionScopesResult, graph: ScopeGraph) -> Region:
    """Constants are not members: the fused op copies those it needs, so other readers keep them."""
    try:
        nodes = [graph.graph[name] for name in result.nodes]
        scopes = [graph.tree[path] for path in _list_defining_scopes(result.scopes, nodes)]
        listed = [node for scope in scopes for node in scope.all_nodes if node.semantics is not INPUT]
        named = {node.name: node for node in listed + nodes}
    except GraphError as error:
        raise Refusal(str(error)) from error
    members = dict.fromkeys(node for node in named.values() if not node.is_constant)
    require(members, "the result has no members")
    for node in members:
        if node.semantics is INPUT:
            raise Refusal(f"{node.name} is an input of the model", at=node)
        if not node.outputs and graph.graph.sink in node.control_outputs and not graph.graph.name:
            raise Refusal(f"{node.name} is run by name, and has no tensor to pass the name on to", at=node)
    return Region(
        members, _resolve_inputs(result, named, members, graph.canonical_view), _resolve_outputs(result, named)
    )


def _list_defining_scopes(paths: Sequence[str], nodes: Sequence[Node]) -> list[str]:
    """A scope that contains one of `nodes` only describes them. Any other stands for its nodes."""
    described = {"/".join(node.scope) + "/" for node in nodes} if paths else set()
    return [path for path in paths if not any(scope.startswith(path.strip("/") + "/") for scope in described)]


def _find_member(key: str, named: dict[str, Node]) -> Node:
    if key in named:
        return named[key]
    matches = [node for node in named.values() if any(name.endswith("/" + key) for name in (node.name, node.path))]
    require(len(matches) == 1, f"the key {key!r} matches {len(matches)} members, not one")
    return matches[0]


def _resolve_inputs(
    result: FusionScopesResult, named: dict[str, Node], members: Collection[Node], view: CanonicalView
) -> list[Port | None]:
    producers: dict[int, Port] = {}
    mapped: dict[Node, int] = {}
    for key, indices in result.inputs.items():
        node = _find_member(key, named)
        require(node not in mapped, f"two keys match {node.name}", at=node)
        mapped[node] = len(indices)
        for port, roles in _pair_ports(node, node.inputs, indices, "inputs"):
            if not port or port.node in members:
                raise Refusal(f"{node.name} has no input from outside for fused input {roles}", at=node)
            for role in roles if isinstance(roles, list) else [roles]:
                if producers.setdefault(role, port) is not port:
                    reason = f"fused input {role} has two producers, {producers[role]} and {port}"
                    require(view.are_equal(producers[role], port), reason, at=node)
                    producers[role] = min(producers[role], port, key=lambda each: each.node.topological_index)
    for node in members:
        for port in node.inputs[mapped.get(node, 0) :]:
            if port and port.node not in members and not port.node.is_constant and not port.facts.known:
                raise Refusal(f"the edge from {port} to {node.name} is not in the input map", at=node)
    return [producers.get(index) for index in range(max(producers, default=-1) + 1)]


def _resolve_outputs(result: FusionScopesResult, named: dict[str, Node]) -> list[Port]:
    ports: dict[int, Port] = {}
    for key, indices in result.outputs.items():
        node = _find_member(key, named)
        require(not node.is_constant, f"{node.name} is a constant, not an output", at=node)
        for port, role in _pair_ports(node, node.outputs, indices, "outputs"):
            require(ports.setdefault(role, port) is port, f"fused output {role} has two producers", at=node)
    require(ports, "the result has no outputs")
    require(max(ports) + 1 == len(set(ports.values())), "the fused outputs are not numbered 0, 1, 2...")
    return [ports[index] for index in range(len(ports))]


def _pair_ports[T, Role](
    node: Node, ports: Sequence[T], indices: Sequence[Role | None], side: str
) -> list[tuple[T, Role]]:
    require(len(indices) <= len(ports), f"{node.name} has {len(ports)} {side}, not {len(indices)}", at=node)
    return [(port, index) for port, index in zip(ports, indices, strict=False) if index is not None]
