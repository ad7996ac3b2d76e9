"""Matches a rule's patterns to a region."""

from collections.abc import Iterable, Sequence

from scopefuse.errors import GraphError, Refusal, require
from scopefuse.graph import traversal
from scopefuse.graph.core import Node, Port, sort_topologically
from scopefuse.graph.op_schema import INPUT
from scopefuse.graph.region import Region, find_live_ins, find_live_outs
from scopefuse.graph.subgraphs import sub_graph_between
from scopefuse.rules.names import NameIndex, filter_nodes_by_name
from scopefuse.rules.schema import PointsRule, PortPattern, ScopeRule


class NoMatch(Refusal):
    """The graph has no node that a rule names. Another graph of the model may."""


def join_patterns(instance: str, pattern: str) -> str:
    return f"{instance}{'' if instance.endswith('/') or pattern.startswith('/') else '/'}{pattern}"


def create_closed_region(nodes: Iterable[Node], inputs: Sequence[Port] = (), outputs: Sequence[Port] = ()) -> Region:
    """Return the region of `nodes`: `inputs` and `outputs` first, then every other live-in and live-out."""
    members = filter_compute_nodes(nodes)
    require(members, "there is nothing to wrap but constants, variables and inputs")
    for port in outputs:
        require(port.node in members, f"the output {port} is not computed inside", at=port.node)
    extra_inputs = [
        port
        for port in find_live_ins(members)
        if port not in inputs and (not port.node.is_constant or _is_referenced_by_name(port.node))
    ]
    all_outputs = list(dict.fromkeys([*outputs, *find_live_outs(members)]))
    require(all_outputs, "none of its outputs has a consumer", hint="name its results with --outputs")
    return Region(members, [*inputs, *extra_inputs], all_outputs)


def match_scope_rule(rule: ScopeRule, instance: str, names: NameIndex) -> Region:
    nodes = names.find(instance)
    if not nodes:
        raise NoMatch(f"no node's name starts with {instance}", hint="`scopefuse tree` lists the scopes")
    for item in (item for items in rule.inputs for item in items):
        if not filter_nodes_by_name(nodes, f".*{item.node}") and not names.find(f".*{item.node}"):
            raise NoMatch(f"no node matches the input {item.node}")

    def find_ports(item: PortPattern, side: str) -> list[Port]:
        matches = filter_nodes_by_name(nodes, join_patterns(instance, item.node))
        if len(matches) > 1:
            raise Refusal(f"{item.node} matches both {matches[0].name} and {matches[1].name}", hint="end it with $")
        return [_get_port(node, side, item.port) for node in matches]

    inputs = []
    for index, items in enumerate(rule.inputs):
        ports = list(dict.fromkeys(port for item in items for port in find_ports(item, "inputs")))
        require(len(ports) == 1, f"input {index} of the rule matches {len(ports)} tensors, not one: {ports}")
        inputs += ports
    return create_closed_region(nodes, inputs, [port for item in rule.outputs for port in find_ports(item, "outputs")])


def match_points_rule(rule: PointsRule, names: NameIndex) -> Region:
    starts = [_find_point(names, name) for name in rule.instances.start_points]
    ends = [_find_point(names, name) for name in rule.instances.end_points]
    if rule.include_inputs_to_sub_graph:
        inputs = [_get_port(node, "inputs", 0) for node in starts]
    else:
        inputs = [port for node in starts for port in node.outputs if port.uses]
        starts = list(dict.fromkeys(consumer for node in starts for consumer in traversal.data_consumers(node)))
    if rule.include_outputs_to_sub_graph:
        outputs = [_get_port(node, "outputs", 0) for node in ends]
    else:
        outputs = [port for node in ends for port in node.inputs if port and not port.node.is_constant]
        ends = [port.node for port in outputs]
    try:
        # The traversal must not enter other layers through a shared constant or variable.
        subgraph = sub_graph_between(starts, ends, control=False, enter=lambda node: not _is_weight(node))
    except GraphError as error:
        raise Refusal(str(error), hint="add a start point on that path") from error
    return create_closed_region(subgraph.nodes, inputs, outputs)


def _find_point(names: NameIndex, name: str) -> Node:
    if name in names.graph.nodes:
        return names.graph[name]
    matches = names.find(f"(?:{name})$")
    if len(matches) != 1:
        raise NoMatch(f"the point {name} matches {len(matches)} nodes, not one")
    return matches[0]


def _get_port(node: Node, side: str, index: int) -> Port:
    ports: list[Port | None] = getattr(node, side)
    if index >= len(ports) or (port := ports[index]) is None:
        raise Refusal(f"{node.name} has no {side[:-1]} {index}", at=node)
    return port


def _is_referenced_by_name(node: Node) -> bool:
    """Return whether callers run or feed `node` by name, as with a Saver's file name."""
    # A shared weight has more consumers than the graph has outputs.
    return node in node.graph.sink.producers


def _is_weight(node: Node) -> bool:
    source = node.operands[0].node if node.op in ("identity", "read_variable") else node
    if node is not source and node.control_inputs:
        return False
    return source.is_constant or source.op == "variable" or (source.semantics is INPUT and source.output.facts.weight)


def filter_compute_nodes(nodes: Iterable[Node]) -> dict[Node, None]:
    """Return `nodes` without constants, inputs, variables, their initializers and assignments, and entry points."""
    ordered = sort_topologically(nodes)
    outside = {node for node in ordered if node.is_constant or node.semantics is INPUT or node.op == "variable"}
    variable_updates: set[Node] = set()
    for node in reversed(ordered):
        uses_variable = any(port.node.op == "variable" for port in node.inputs if port)
        is_read = node.op in ("read_variable", "gather_variable", "enter", "switch")
        is_entry_point = not node.outputs and _is_referenced_by_name(node) and not node.graph.name
        if (
            is_entry_point
            or (uses_variable and not is_read and (node.op == "identity" or not traversal.data_consumers(node)))
            or (node.consumers and variable_updates.issuperset(node.consumers))
        ):
            variable_updates.add(node)
    return dict.fromkeys(node for node in ordered if node not in outside and node not in variable_updates)
