"""The loops that the interpreter runs: maps, which compute each row of a result from one row of their inputs."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from scopefuse.errors import Refusal
from scopefuse.graph.core import Node, Port
from scopefuse.graph.loops import TENSORFLOW_LOOP_ANCHORS, Loop


@dataclass(frozen=True)
class MappedBody:
    """What one iteration computes for one stacked tensor."""

    steps: list[Node]
    output: Port
    rows: Mapping[Port, Port]
    """For each body input that is a row of a tensor outside the loop, that tensor."""
    invariants: Mapping[Port, Port]
    """For each body input that is a copy of a tensor outside the loop, that tensor."""

    @property
    def sources(self) -> list[Port]:
        return [*self.rows.values(), *self.invariants.values()]


def find_mapped_bodies(members: Iterable[Node]) -> dict[Node, MappedBody]:
    """Return the body behind each node that stacks the results of a map. Other loops are left out."""
    bodies: dict[Node, MappedBody] = {}
    for anchor in members:
        if anchor.op in TENSORFLOW_LOOP_ANCHORS:
            with suppress(Refusal):
                bodies |= _read_bodies(Loop(anchor))
    return bodies


def _read_bodies(loop: Loop) -> dict[Node, MappedBody]:
    # A branch selects its constants through control edges, which `Loop.body` does not follow.
    has_branches = sum(node.op == "merge" for node in loop.inside) > len(loop.carried) * (loop.anchor.op != "while")
    if has_branches or not loop.is_map or any(node.op != "assert" for node in loop.effects):
        return {}
    rows = {scan.item: scan.tensor for scan in loop.scans}
    bodies = {}
    for stack in loop.stacks:
        body = loop.body([], [stack.item])
        invariants = {port: source for port in body.live_ins if (source := loop.outside(port))}
        bodies[stack.tensor.node] = MappedBody(list(body.members), stack.item, rows, invariants)
    return bodies
