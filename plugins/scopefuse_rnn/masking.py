"""How a layer skips the steps that are not valid."""

from itertools import permutations
from typing import NamedTuple

from scopefuse import OpCategory, Port, Refusal, resolve_dim
from scopefuse.loops import Loop, Scan, origin

SELECTS = ("where", "select_rows")
# For `counter OP lengths`: whether it is true on the valid steps. The second table is for `lengths OP counter`.
_COUNTER_FIRST = {"less": True, "greater_equal": False}
_LENGTHS_FIRST = {"greater": True, "less_equal": False}


class SequenceMask(NamedTuple):
    """The tensor that marks the valid steps. Without either, all are valid."""

    mask: Scan | None = None
    lengths: Port | None = None
    is_multiplied: bool = False
    """Whether the selection is `flag * a + !flag * b`, as tf2onnx writes it. That spreads NaN from either side."""


class StepSelect(NamedTuple):
    sequence_mask: SequenceMask
    valid: Port
    otherwise: Port | None


class Selection(NamedTuple):
    """A per-sample selection between two tensors."""

    flags: Port
    when_set: Port
    otherwise: Port


def match_selection(port: Port) -> Selection | None:
    node = origin(port).node
    if node.op not in SELECTS:
        return None
    flags, first, second = node.operands
    if len(flags.facts.shape or ()) not in ((1, 2) if node.op == "select_rows" else (2,)):
        return None
    return _resolve_flags(flags, first, second)


def _resolve_flags(flags: Port, first: Port, second: Port) -> Selection | None:
    while (flags := origin(flags)).node.op == "not" or _broadcasts_rows(flags):
        first, second = (second, first) if flags.node.op == "not" else (first, second)
        flags = flags.node.operands[0]
    return Selection(flags, first, second) if flags.facts.shape and flags.shape[1:] in ((), (1,)) else None


def _match_multiplied_selection(port: Port) -> Selection | None:
    node = origin(port).node
    products = [origin(operand).node for operand in node.operands] if node.op == "add" else []
    terms = [
        (cast.operands[0], value)
        for product in products
        if product.op == "mul"
        for factor, value in permutations(product.operands)
        if (cast := origin(factor).node).op == "cast" and cast.operands[0].dtype == "bool"
    ]
    if len(terms) != 2 or len(products) != 2 or any(len(flags.facts.shape or ()) != 2 for flags, _ in terms):
        return None
    (flags, first), (other_flags, second) = terms
    selection = _resolve_flags(flags, first, second)
    return selection if selection == _resolve_flags(other_flags, second, first) else None


def _broadcasts_rows(port: Port) -> bool:
    if port.node.kind not in (OpCategory.REPEAT, OpCategory.RESHAPE):
        return False
    input_shape, output_shape = port.node.operands[0].facts.shape, port.facts.shape
    if not input_shape or not output_shape or resolve_dim(input_shape[0]) != resolve_dim(output_shape[0]):
        return False
    return port.node.kind is OpCategory.RESHAPE or len(input_shape) == len(output_shape)


def match_step_select(loop: Loop, port: Port) -> StepSelect:
    """Return the values of the body tensor `port` on valid steps and on the others."""
    node = origin(port).node
    multiplied = _match_multiplied_selection(port)
    if node.op not in SELECTS and not multiplied:
        return StepSelect(SequenceMask(), port, None)
    if selected := multiplied or match_selection(port):
        flags, first, second = selected
        if scan := next((scan for scan in loop.scans if scan.item is flags), None):
            return StepSelect(SequenceMask(scan, None, bool(multiplied)), first, second)
        for table, order in ((_COUNTER_FIRST, 1), (_LENGTHS_FIRST, -1)):
            if flags.node.op in table:
                counter, limit = flags.node.operands[::order]
                if loop.is_counter(counter) and (lengths := loop.outside(limit)):
                    return StepSelect(
                        SequenceMask(None, lengths, bool(multiplied)),
                        *((first, second) if table[flags.node.op] else (second, first)),
                    )
    raise Refusal(f"{node.name} selects by neither a mask nor sequence lengths", at=node)
