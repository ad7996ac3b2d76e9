"""What the graph proves about a router's indices and scores."""

import math

from scopefuse import (
    Node,
    OpCategory,
    Port,
    Size,
    find_value_consumers,
    is_data_movement,
    is_no_op,
    resolve_dim,
    trace_producers,
)
from scopefuse_blocks.experts.definition import Routing

_SQUASHING_OPS = ("softmax", "Softmax", "LogSumExpSoftmax", "sigmoid")
_NON_NEGATIVE_OPS = ("softplus", "exp", "relu", "abs", "square", "sqrt")
_SIGN_PRESERVING_OPS = ("add", "mul", "sum", "max", "maximum", "where", "top_k", "cast")
_MAX_DEPTH = 12


def is_float(port: Port) -> bool:
    return "float" in (port.dtype or "")


def count_elements(port: Port) -> Size:
    count: Size = 1
    for size in port.shape:
        count = count * size
    return resolve_dim(count)


def list_value_consumers(node: Node) -> list[Node]:
    return [consumer for port in node.outputs for consumer in find_value_consumers(port)]


def is_selection(node: Node) -> bool:
    """Return whether `node` ranks scores, and does not just sort integers."""
    return node.op in ("top_k", "arg_reduction") and is_float(node.operands[0])


def describe_indices(port: Port) -> Routing | None:
    """Return the routing that `port` is, if it holds positions along the last axis of some scores."""
    node = port.node
    if node.op == "concat" and not is_float(port) and node.arguments["axis"] in (-1, port.rank - 1):
        sources = (trace_producers(operand, _is_reshape_or_cast)[-1] for operand in node.operands)
        parts = [part for source in sources if (part := describe_indices(source))]
        k = sum(part.k for part in parts)
        if len(parts) == len(node.operands) and k == port.shape[-1]:
            return Routing(max(part.expert_count for part in parts), k, is_distinct=False)
    if not is_selection(node) or port is not node.outputs[-1] or not (shape := node.operands[0].facts.shape):
        return None
    is_last_axis = node.arguments.get("axis", node.arguments.get("axes")) in (-1, len(shape) - 1)
    k_size = port.shape[-1] if node.op == "top_k" else 1
    if is_last_axis and isinstance(shape[-1], int) and shape[-1] > 1 and isinstance(k_size, int) and k_size > 0:
        return Routing(shape[-1], k_size, is_distinct=True)
    return None


def _is_reshape_or_cast(node: Node) -> bool:
    is_index_cast = node.op == "cast" and node.output.dtype in ("int32", "int64")
    return node.kind is OpCategory.RESHAPE or is_index_cast or is_no_op(node)


def is_bounded(port: Port, depth: int = _MAX_DEPTH, *, allow_infinity: bool = False) -> bool:
    """Return whether every element is NaN or in [0, inf). Overflow of a sum or product is not considered."""
    node = port.node
    if (number := port.facts.number) is not None:
        return 0 <= number < math.inf
    if node.op in _SQUASHING_OPS or (allow_infinity and node.op in _NON_NEGATIVE_OPS):
        return True
    if not depth or not (operands := list(filter(is_float, node.operands))):
        return False
    if node.op == "div" and _is_sum_of(operands[1], operands[0]):
        return is_bounded(operands[0], depth - 1, allow_infinity=True)
    if node.op == "div":
        is_preserved = bool(operands[1].facts.number)
    else:
        is_preserved = node.op in _SIGN_PRESERVING_OPS or (is_data_movement(node) and node.op != "pad")
    return is_preserved and all(is_bounded(each, depth - 1, allow_infinity=allow_infinity) for each in operands)


def _is_sum_of(divisor: Port, terms: Port) -> bool:
    """Return whether `divisor` is at least the sum of `terms` along their last axis, given that none is negative."""

    def is_no_smaller(node: Node) -> bool:
        if node.op in ("add", "maximum"):
            return all((operand.facts.number or 0) > 0 for operand in node.operands[1:])
        is_floor = node.op == "clip" and node.arguments.get("high") is None and not any(node.inputs[2:])
        return is_floor or is_no_op(node)

    total = trace_producers(divisor, is_no_smaller)[-1]
    is_row_sum = total.node.op == "sum" and total.facts.shape == (*terms.shape[:-1], 1)
    return is_row_sum and trace_producers(total.node.operands[0], is_no_op)[-1] is trace_producers(terms, is_no_op)[-1]
