"""Families: regions that are equal but for their float constants, each of which stays within a power of two."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from scopefuse.graph.core import Node, Port
from scopefuse.graph.tensor_info import MANTISSA_BITS

INDIVIDUAL_MEMBER_COUNT = 4
"""So many members of a family are searched and verified in full, before a result carries over to further ones."""


@dataclass(frozen=True, slots=True)
class FamilyMember:
    family: Hashable
    """The structure, with the sign, exponent and order of the numbers."""
    numbers: tuple[float, ...]
    """The distinct float constants and attributes, ascending."""

    @staticmethod
    def describe(
        nodes: Iterable[Node], marked: Iterable[Port | None], attrs: Mapping[str, object] = {}
    ) -> FamilyMember:
        """Like `fingerprint`. `attrs` are those of a fused op, whose numbers vary with those of `nodes`."""
        numbers: list[float] = []

        def classify(value: object) -> Hashable:
            if isinstance(value, float) and not math.isnan(value):
                numbers.append(value)
            return classify_value(value)

        def classify_port(port: Port) -> Hashable:
            info = port.facts
            if info.fill is not None and info.dtype in MANTISSA_BITS:
                return info.dtype, info.shape, info.weight, classify(info.number)
            return info

        indices: dict[Port | None, int] = {None: 0}
        parts: list[Hashable] = [(name, classify(value)) for name, value in attrs.items()]
        for node in nodes:
            parts += (node.type, node.op, node.version, *node.bodies)
            parts += ((name, classify(value)) for name, value in node.attributes.items())
            parts += (indices.setdefault(port, len(indices)) for port in (*node.inputs, None, *node.outputs))
        parts += (indices.setdefault(port, len(indices)) for port in marked)
        parts += map(classify_port, filter(None, indices))
        distinct = tuple(sorted(set(numbers)))
        return FamilyMember((*parts, tuple(map(distinct.index, numbers))), distinct)

    def find_difference(self, other: FamilyMember) -> tuple[float, float] | None:
        """Return this member's number and that of `other`, if they differ in exactly one."""
        differences = [pair for pair in zip(self.numbers, other.numbers, strict=True) if pair[0] != pair[1]]
        return differences[0] if len(differences) == 1 else None


def classify_value(value: object) -> Hashable:
    """Return the sign and exponent of an ordinary float. Any other value is in a class of its own."""
    if isinstance(value, float) and math.isfinite(value) and value:
        return value > 0, math.frexp(value)[1]
    return repr(value)


def list_ports(nodes: Iterable[Node], marked: Sequence[Port | None]) -> list[Port]:
    """Return the ports of a region in an order that is the same for each member of its family."""
    return list(filter(None, [*(port for node in nodes for port in (*node.inputs, *node.outputs)), *marked]))
