"""The records that describe a loop of any format."""

from dataclasses import dataclass

from scopefuse.graph.core import Node, Port
from scopefuse.graph.symbolic_dims import UNKNOWN, Size


@dataclass(frozen=True, eq=False)
class Variable:
    """A loop-carried tensor."""

    initial: Port
    tested: Port
    """Its value in the condition."""
    current: Port
    """Its value in the body."""
    next: Port
    finals: tuple[Port, ...]
    """Its value after the loop."""


@dataclass(frozen=True, eq=False)
class Scan:
    """In iteration i, `item` is row i of `tensor` along `axis`, counted from the end if `is_reversed`."""

    tensor: Port
    item: Port
    nodes: tuple[Node, ...]
    """The nodes before the loop that make a list of the tensor."""
    axis: int = 0
    is_reversed: bool = False


@dataclass(frozen=True, eq=False)
class Stack:
    """Row i of `tensor` along `axis`, counted from the end if `is_reversed`, is what `item` was in iteration i.

    Rows that no iteration reaches are zero.
    """

    tensor: Port
    item: Port
    variable: Variable | None
    """The list that collects the rows. None for a scan output of an ONNX loop."""
    length: Size | None
    last_only: bool
    """Whether `tensor` contains only the last iteration's item: as its one row or, if it is read back, unstacked."""
    nodes: tuple[Node, ...]
    """The nodes before and after the loop that make the list and stack it."""
    axis: int = 0
    is_reversed: bool = False


def origin(port: Port) -> Port:
    """Return the tensor that `port` is a copy of."""
    while port.node.op in ("identity", "identity_n"):
        port = port.node.operands[port.index]
    return port


def size_in(port: Port) -> Size | None:
    """Return the value of an integer scalar, as a number or a dynamic dimension, if it is known."""
    value = port.facts.value
    if value is None and port.node.op in ("max", "min") and port.node.operands[0].facts.shape == ():
        return size_in(port.node.operands[0])
    size = None if value is None or value.size != 1 or value.dtype.kind not in "iOf" else value.item()
    if isinstance(size, float):
        return int(size) if size.is_integer() else None
    return None if size is UNKNOWN else size
