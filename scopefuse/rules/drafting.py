"""Generates rules with their inputs and outputs filled in, for a user to reorder and rename."""

import re
from collections.abc import Sequence

from scopefuse.errors import Refusal, ScopefuseError
from scopefuse.graph.core import Graph, Node
from scopefuse.rules.matching import create_closed_region
from scopefuse.rules.names import NameIndex, get_qualified_name
from scopefuse.rules.schema import PortPattern, Rule, ScopeRule
from scopefuse.rules.selection import derive_op_name, find_outermost_scopes
from scopefuse.scopes.tree import ScopeTree


def draft(graphs: Sequence[Graph], glob: str) -> list[Rule]:
    """Return rules for the scopes whose path or class matches `glob`. Structurally equal scopes share one."""
    rules: dict[str, ScopeRule] = {}
    indexes = list(map(NameIndex, graphs))
    for scope in find_outermost_scopes(ScopeTree(*graphs).root, glob.strip("/")):
        empty_rule = ScopeRule(id=derive_op_name(scope), match_kind="scope", instances=[re.escape(scope.path) + "/"])
        rule = _fill_ports(empty_rule, indexes)
        if (first := rules.setdefault(rule.model_dump_json(exclude={"instances"}), rule)) is not rule:
            first.instances += rule.instances
    if not rules:
        raise ScopefuseError(f"no scope or class matches {glob}; `scopefuse tree` lists them")
    return list(rules.values())


def complete(rules: Sequence[Rule], graphs: Sequence[Graph]) -> list[Rule]:
    """Fill in the missing inputs and outputs of each `scope` rule from its first instance."""
    indexes = list(map(NameIndex, graphs)) if rules else []
    return [_fill_ports(r, indexes) if isinstance(r, ScopeRule) and not (r.inputs and r.outputs) else r for r in rules]


def _fill_ports(rule: ScopeRule, indexes: Sequence[NameIndex]) -> ScopeRule:
    instance = rule.instances[0]
    try:
        nodes = next((nodes for index in indexes if (nodes := index.find(instance))), None)
        if nodes is None:
            raise Refusal(f"no node's name starts with {instance}")
        region = create_closed_region(nodes)
        inputs = [
            [_create_port_pattern(node, index, instance) for node, index in port.uses if node in region.members]
            for port in region.inputs
            if port
        ]
        outputs = [_create_port_pattern(port.node, port.index, instance) for port in region.outputs]
    except Refusal as refusal:
        raise ScopefuseError(f"rule {rule.id}: {refusal.reason}") from refusal
    return rule.model_copy(update={"inputs": rule.inputs or inputs, "outputs": rule.outputs or outputs})


def _create_port_pattern(node: Node, port: int, instance: str) -> PortPattern:
    """Return a pattern for the node's name, without the shortest scope prefix that `instance` matches."""
    for name in (node.name, get_qualified_name(node)):
        for slash in re.finditer("/", name):
            if any(re.fullmatch(instance, name[:end]) for end in slash.span()):
                return PortPattern(node=re.escape(name[slash.end() :]) + "$", port=port)
    raise Refusal(f"{instance} matches {node.name} in the middle of a name; end it with /")
