"""Estimating whether a kernel with its guards is slower than the nodes that it replaces.

Both compute the same two products and the same softmax, so the other nodes decide. The unit of time is the overhead of
one node in onnxruntime on the CPU, about a microsecond.
"""

import math
from collections.abc import Iterable, Iterator

from scopefuse import Node, OnnxBuilder, OpCategory, Port, require
from scopefuse.toolkit import breadth_first

_IF_COST = 4
_CORE_NODE_COST = 2
_EXPAND_OVERHEAD = 3
_ELEMENTS_PER_UNIT = 6000
# Where has no vectorized kernel.
_SELECT_SLOWDOWN = 4
# Each dynamic size is tried at these values. The overheads dominate at the first, and memory traffic at the second.
_DYNAMIC_SIZES = 1, 128


def require_no_slower(b: OnnxBuilder, y: Port) -> None:
    """Refuse if the nodes that this lowering has added for `y` take longer than the original ones."""
    created = set(b.created)
    emitted = list(_list_fast_path(breadth_first([y.node], _get_producers, enter=created.__contains__)))
    for size in _DYNAMIC_SIZES if b.site.members else ():
        extra_cost = _estimate_cost(emitted, size) - _estimate_cost(b.site.members, size)
        reason = "the heads are already split, so the kernel saves less time than its guards and transposes take"
        require(extra_cost <= 0, reason)


def _get_producers(node: Node) -> list[Node]:
    return [port.node for port in node.inputs if port]


def _list_fast_path(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        yield from _list_fast_path(node.bodies[0] if node.bodies else ())


def _estimate_cost(nodes: Iterable[Node], dynamic_size: int) -> float:
    return sum(_estimate_node_cost(node, dynamic_size) for node in nodes if not _is_optimized_away(node))


def _is_optimized_away(node: Node) -> bool:
    """A session folds constants, removes no-ops, and moves a scale or a transposition into the adjacent MatMul."""
    if not node.operands or not node.outputs or node.output.facts.weight:
        return True
    x, y = node.operands[0], node.output
    if node.op in ("cast", "cast_like"):
        # It casts the operands of a half-precision original too.
        return x.dtype == y.dtype or not {x.dtype, y.dtype}.isdisjoint(("float16", "bfloat16"))
    if node.op in ("identity", "expand"):
        return x.facts.shape == y.facts.shape and node.graph.sink not in y.consumers
    if node.op == "transpose":
        return list(node.arguments.get("perm") or ())[:-2] == list(range(len(x.facts.shape or ()) - 2))
    if node.op in ("mul", "div") and any(port.facts.number is not None for port in node.operands):
        return any(neighbor.op in ("matmul", "transpose") for neighbor in (x.node, *y.consumers))
    return y.facts.value is not None and y.facts.value.dtype != object


def _estimate_node_cost(node: Node, dynamic_size: int) -> float:
    if node.bodies:
        return _IF_COST
    if node.kind is OpCategory.CONTRACT or node.op.lower().endswith(("softmax", "attention")):
        return _CORE_NODE_COST
    if node.kind is OpCategory.RESHAPE or node.op in ("shape", "add"):
        return 1
    shapes = (port.facts.shape or () for port in (*node.operands, node.output))
    element_count = max(math.prod(s if isinstance(s, int) else dynamic_size for s in shape) for shape in shapes)
    overhead = _EXPAND_OVERHEAD if node.op == "expand" else 1
    return overhead + element_count * (_SELECT_SLOWDOWN if node.op == "where" else 1) / _ELEMENTS_PER_UNIT
