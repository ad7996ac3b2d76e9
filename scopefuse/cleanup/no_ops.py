"""Recognizing nodes that return one of their operands, and reshapes whose target can be a constant."""

from scopefuse.graph.core import Node, Port
from scopefuse.graph.op_schema import OpCategory
from scopefuse.graph.symbolic_dims import UNKNOWN
from scopefuse.graph.tensor_info import INTEGERS

# The value that leaves the other operand unchanged, and the indices at which it may stand.
_NEUTRAL_OPERANDS = {
    "add": (0, (0, 1)),
    "sub": (0, (1,)),
    "mul": (1, (0, 1)),
    "div": (1, (1,)),
    "and": (1, (0, 1)),
    "or": (0, (0, 1)),
}


def find_unchanged_operand(node: Node) -> Port | None:
    """Return the operand that equals the only output of `node`, if there is one."""
    if len(node.outputs) != 1 or (x := _find_candidate(node)) is None:
        return None
    result = node.output.facts
    if node.op == "identity":
        return x
    is_same_dtype = x.dtype is not None and x.dtype == result.dtype
    keeps_shape = node.op in ("cast", "cast_like") or (result.shape is not None and x.facts.shape == result.shape)
    return x if is_same_dtype and keeps_shape else None


def _find_candidate(node: Node) -> Port | None:
    """Return the operand that `node` returns if their dtypes and shapes are equal."""
    if node.op in _NEUTRAL_OPERANDS and len(operands := node.operands) == 2:
        value, indices = _NEUTRAL_OPERANDS[node.op]
        # Adding a zero changes the sign of a float's zero.
        is_exact = value or node.output.dtype in INTEGERS or node.output.dtype == "bool"
        return next((operands[1 - i] for i in indices if is_exact and operands[i].facts.number == value), None)
    if node.op == "where":
        condition, *choices = node.operands
        return None if condition.facts.number is None else choices[not condition.facts.number]
    return node.operands[0] if _keeps_elements(node) else None


def _keeps_elements(node: Node) -> bool:
    match node.op:
        case "identity" | "cast" | "cast_like":
            return True
        case "concat":
            return len(node.inputs) == 1
        case "slice":
            return (steps := node.arguments.get("steps", [])) is not UNKNOWN and all(step == 1 for step in steps)
        case "transpose":
            return (perm := node.arguments.get("perm")) is not None and perm == sorted(perm)
        case "reshape":
            return not can_reject_empty_input(node)
    return node.kind is OpCategory.REPEAT


def can_reject_empty_input(reshape: Node) -> bool:
    """Whether a -1 stands beside a dimension that can be 0. Lowerings use that error to keep a kernel from aborting."""
    target, shape = reshape.arguments["shape"], reshape.output.facts.shape
    if not isinstance(target, list) or shape is None or len(target) != len(shape):
        return True
    others = [size for size, entry in zip(shape, target, strict=True) if entry != -1]
    return len(others) < len(target) and not all(isinstance(size, int) and size for size in others)


def find_constant_target(reshape: Node) -> list[int] | None:
    """Return a target that means the same for every input, with 0 to copy a dimension and -1 to infer one."""
    arguments, x_shape, shape = reshape.arguments, reshape.operands[0].facts.shape or (), reshape.output.facts.shape
    if not isinstance(target := arguments["shape"], list) or shape is None or len(target) != len(shape):
        return None
    sizes: list[int] = []
    for axis, (entry, size) in enumerate(zip(target, shape, strict=True)):
        if entry == -1 and arguments["copy_zeros"]:
            sizes.append(-1)
        elif isinstance(size, int) and size:
            sizes.append(size)
        else:
            sizes.append(0 if x_shape[axis : axis + 1] == (size,) else -1)
    # A -1 has no solution beside a copied 0, so the two may meet only where they did before.
    had_inferred_size = -1 in target and arguments["copy_zeros"]
    is_solvable = -1 not in sizes or 0 not in sizes or had_inferred_size
    return sizes if sizes.count(-1) <= 1 and is_solvable else None
