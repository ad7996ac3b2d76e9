"""Run-time conditions of a lowering. One that the graph decides is a `bool`, and costs no node."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

from scopefuse import OnnxBuilder, Port

type Condition = bool | Port


def compare_sizes(b: OnnxBuilder, op: str, lhs: int | Port, rhs: int | Port) -> Condition:
    """`op` is Equal, Less or Greater."""
    if isinstance(lhs, int) and isinstance(rhs, int):
        return {"Equal": lhs == rhs, "Less": lhs < rhs, "Greater": lhs > rhs}[op]
    condition = b.op(op, b.sizes([lhs]), b.sizes([rhs]), since=11)
    # Sizes that share a name can differ, so only a comparison with a number is decided here.
    is_decided = condition.facts.number is not None and (isinstance(lhs, int) or isinstance(rhs, int))
    return bool(condition.facts.number) if is_decided else condition


def negate_condition(b: OnnxBuilder, condition: Condition) -> Condition:
    return not condition if isinstance(condition, bool) else b.op("Not", condition)


def all_of(b: OnnxBuilder, *conditions: Condition) -> Condition:
    ports = [condition for condition in conditions if isinstance(condition, Port)]
    return False if False in conditions else reduce(partial(b.op, "And"), ports) if ports else True


def any_of(b: OnnxBuilder, *conditions: Condition) -> Condition:
    ports = [condition for condition in conditions if isinstance(condition, Port)]
    return True if True in conditions else reduce(partial(b.op, "Or"), ports) if ports else False


def is_all_false(b: OnnxBuilder, flags: Port) -> Port:
    return b.op("Less", b.op("ReduceSum", b.cast(flags, "float32"), keepdims=0), 0.5)


def emit_sum_of_squares(b: OnnxBuilder, tensors: Sequence[Port]) -> Port:
    """Return a float32 scalar, which bounds every element and is finite only if all are."""
    sums = [b.op("ReduceSumSquare", b.cast(x, "float32"), keepdims=0) for x in tensors]
    return b.op("Sum", *sums) if sums[1:] else sums[0]


def is_below(b: OnnxBuilder, value: Port, limit: float, precondition: Condition = True) -> Condition:
    """Return `precondition and value < limit` for a `value` of at least 0. Layers share all but one node of it."""
    if isinstance(precondition, bool):
        return precondition and b.op("Less", value, limit)
    return b.op("Less", value, b.op("Where", precondition, limit, 0.0))


def select_branch(
    b: OnnxBuilder,
    condition: Condition,
    then_branch: Callable[[], Sequence[Port]],
    else_branch: Callable[[], Sequence[Port]],
) -> Sequence[Port]:
    if isinstance(condition, bool):
        return then_branch() if condition else else_branch()
    return b.emit_if(condition, then_branch, else_branch)
