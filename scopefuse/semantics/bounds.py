"""Lower bounds of float tensors that hold for every input, NaN aside, and under any monotonic rounding."""

import math
from collections.abc import Callable

from scopefuse.graph.core import Node, Port
from scopefuse.graph.op_schema import OpCategory
from scopefuse.graph.tensor_info import MANTISSA_BITS

CLAMP_OPS = frozenset({"maximum", "minimum", "clip", "relu", "abs"})

# Sigmoid and its like are absent: their kernels are approximations, which can leave the range by an ulp.
_NONNEGATIVE_OPS = frozenset({"abs", "relu", "square", "squared_difference", "sum_square", "norm", "exp", "sqrt"})
_REARRANGING_CATEGORIES = frozenset({OpCategory.RESHAPE, OpCategory.TRANSPOSE, OpCategory.REPEAT})
_MAX_DEPTH = 8


def find_unclamped_operand(node: Node, resolve: Callable[[Port], Port]) -> Port | None:
    """Return the operand that `node`, one of `CLAMP_OPS`, provably returns unchanged.

    `resolve` maps tensors with equal values to one port.
    """
    operands = [port for port in node.operands if port.facts.number is None]
    if len(operands) != 1 or node.output.dtype not in MANTISSA_BITS:
        return None
    (x,) = operands
    constants = [port for port in node.operands if port is not x]
    is_broadcast = any(port.facts.shape != () for port in constants)
    if is_broadcast and (x.facts.shape is None or x.facts.shape != node.output.facts.shape):
        return None
    if node.op == "clip" and x is not node.inputs[0]:
        return None
    low, high = _get_clamp_range(node, [port.facts.number or 0.0 for port in constants])
    return x if high == math.inf and compute_lower_bound(x, resolve) >= low else None


def _get_clamp_range(node: Node, constants: list[float]) -> tuple[float, float]:
    """Return the interval in which `node` is the identity. NaN among the `constants` makes it empty."""
    if any(map(math.isnan, constants)):
        return math.inf, -math.inf
    match node.op:
        case "maximum":
            return max(constants, default=-math.inf), math.inf
        case "minimum":
            return -math.inf, min(constants, default=math.inf)
        case "clip":
            lower, upper = (port.facts.number if port else None for port in [*node.inputs, None, None][1:3])
            low = node.arguments.get("low") if lower is None else lower
            high = node.arguments.get("high") if upper is None else upper
            return -math.inf if low is None else low, math.inf if high is None else high
    return 0.0, math.inf


def compute_lower_bound(port: Port, resolve: Callable[[Port], Port], depth: int = _MAX_DEPTH) -> float:
    """Return a bound of `port` from `depth` levels of its producers: -inf if nothing is known."""
    port = resolve(port)
    node = port.node
    if (number := port.facts.number) is not None:
        return -math.inf if math.isnan(number) else number
    if not depth or port.dtype not in MANTISSA_BITS:
        return -math.inf
    if node.op in _NONNEGATIVE_OPS or _is_square(node, resolve):
        return 0.0

    def list_operand_bounds() -> list[float]:
        return [compute_lower_bound(operand, resolve, depth - 1) for operand in node.operands]

    if node.op == "identity" or node.kind in _REARRANGING_CATEGORIES:
        return list_operand_bounds()[0]
    if node.op == "maximum":
        return max(list_operand_bounds())
    if node.op in ("add", "mul", "div", "sum", "mean", "cast") and min(bounds := list_operand_bounds()) >= 0:
        if node.op == "div" and not bounds[1]:
            return -math.inf  # The divisor may be a negative zero.
        return max(bounds) if node.op == "add" else 0.0
    return -math.inf


def _is_square(node: Node, resolve: Callable[[Port], Port]) -> bool:
    if node.op == "pow":
        return node.operands[1].facts.number == 2
    return node.op == "mul" and resolve(node.operands[0]) is resolve(node.operands[1])
