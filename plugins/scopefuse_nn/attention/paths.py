"""The paths from a softmax back to the product of queries and keys, and on to the product with the values."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from scopefuse import Node, OpCategory, Port, Refusal, breadth_first, find_value_consumers, path_to, trace_consumers
from scopefuse_nn.attention.contractions import (
    Contraction,
    OperandSlot,
    get_operand,
    rearranges,
    trace_rearrangements,
)

SELECT_OPS = ("where", "select_rows")

_MAX_PATH = 16
_MAX_DETOUR = 6
"""How far to look beyond an unsupported op for a product, which shows that the layer is a kind of attention."""
_SCORE_OPS = frozenset({"add", "sub", "mul", "div", "tanh", "maximum", *SELECT_OPS})
_PROBABILITY_OPS = frozenset({"mul", "div", *SELECT_OPS})


class ScorePath(NamedTuple):
    contraction: Contraction
    slots: list[OperandSlot]
    """Where each node reads the scores, up to and including the softmax."""


class ValuePath(NamedTuple):
    slots: list[OperandSlot]
    """Where each node between the softmax and the contraction reads the probabilities."""
    contraction: Contraction
    values_slot: OperandSlot


class DeferredDivision(NamedTuple):
    """The division of the product with the values by the sum of the exponentials."""

    total: Node
    nodes: list[Node]
    """All members after the exponential, other than the contraction. The division is last."""


def find_score_paths(softmax: Node) -> list[ScorePath]:
    """Return the paths from a contraction to `softmax`, the likeliest first. Others lead through a position bias."""

    def get_operands(slot: OperandSlot) -> list[OperandSlot]:
        node = get_operand(slot).node
        is_step = node.op in _SCORE_OPS or rearranges(node)
        indices = _get_data_indices(node) if is_step else range(_appends_column(node))
        return [(node, index) for index in indices if not node.operands[index].facts.weight]

    trail = breadth_first([(softmax, 0)], get_operands, depth=_MAX_PATH - 1)
    contractions = ((slot, Contraction.from_result(get_operand(slot))) for slot in trail)
    if paths := [ScorePath(each, path_to(slot, trail)[::-1]) for slot, each in contractions if each]:
        return sorted(paths, key=lambda path: path.contraction.sort_key)
    source = next((get_operand(slot).node for slot in trail if not get_operands(slot)), softmax)
    raise Refusal(
        f"the scores come from {source.type} {source.name}, not from a product of queries and keys",
        at=source,
        hint="only a scale, a tanh cap, biases and masks may lie between that product and the softmax",
    )


def follows_query_key_product(softmax: Node) -> bool:
    """Return whether a product of two activations lies shortly before `softmax`, even behind an unsupported op."""

    def get_operands(port: Port) -> list[Port]:
        node = port.node
        # Talking heads project scores that have a head axis. A projection of lower rank is an ordinary dense layer.
        mixes_heads = (node.kind is OpCategory.CONTRACT or node.op == "conv") and len(port.facts.shape or ()) > 3
        return node.operands if mixes_heads or node.kind is OpCategory.ELEMENTWISE or rearranges(node) else []

    ports = breadth_first(softmax.operands[:1], get_operands, depth=_MAX_PATH)
    return any(each and not each.is_dense for each in map(Contraction.from_result, ports))


def find_value_paths(softmax: Node) -> list[ValuePath]:
    """Return the paths from `softmax` to a contraction, the likeliest first. A gradient has further ones."""
    paths = _search_forward(softmax, _is_probability_step, _MAX_PATH + 1)
    return sorted(paths, key=lambda path: (path.contraction.sort_key, path.contraction.product.topological_index))


def find_unsupported_step(softmax: Node) -> Node | None:
    """Return the node that separates `softmax` from a nearby matrix product, if there is one."""
    paths = _search_forward(softmax, lambda node: bool(node.outputs), _MAX_DETOUR)
    slots = next((path.slots for path in paths if path.contraction.is_matrix_product), [])
    return next((node for node, _ in slots if not _is_probability_step(node)), None)


def _search_forward(softmax: Node, admits: Callable[[Node], bool], depth: int) -> Iterator[ValuePath]:
    def get_uses(slot: OperandSlot) -> list[OperandSlot]:
        node = slot[0]
        return [
            (consumer, index)
            for consumer in (find_value_consumers(node.output) if node is softmax or admits(node) else ())
            for index in _get_data_indices(consumer)
            if consumer.operands[index] is node.output
        ]

    trail = breadth_first([(softmax, 0)], get_uses, depth=depth)
    for node, index in trail:
        contraction = Contraction.from_probabilities((node, index))
        if contraction and not contraction.is_dense_kernel(1 - index):
            yield ValuePath(path_to((node, index), trail)[1:-1], contraction, (node, 1 - index))


def find_deferred_division(exponential: Node, path: ValuePath) -> DeferredDivision | None:
    """Return the nodes that divide the result of `path` by the sum of `exponential`, as flash attention does."""
    chain = trace_consumers(path.contraction.output, rearranges)
    for division in find_value_consumers(chain[-1]):
        if division.op not in ("div", "mul") or len(division.operands) != 2:
            continue
        divisor = trace_rearrangements(division.operands[division.operands[0] is chain[-1]])
        if division.op == "mul" and _is_reciprocal(divisor[-1]):
            divisor += trace_rearrangements(divisor[-1].operands[-1])
        total = divisor[-1]
        terms = trace_rearrangements(total.operands[0]) if total.op == "sum" else []
        if exponential in terms:
            return DeferredDivision(total, [*terms[:-1], *divisor, *(port.node for port in chain[1:]), division])
    return None


def _is_reciprocal(node: Node) -> bool:
    return node.op == "reciprocal" or (node.op == "div" and node.operands[0].facts.number == 1)


def _is_probability_step(node: Node) -> bool:
    moves_data = rearranges(node) or node.kind is OpCategory.REPEAT or _drops_column(node)
    return moves_data or node.op in _PROBABILITY_OPS or _adds_zeros(node)


def _get_data_indices(node: Node) -> range:
    """Return the indices of the operands that can be the scores. A select's first is its condition."""
    return range(node.op in SELECT_OPS, len(node.operands))


def _appends_column(node: Node) -> bool:
    if node.op != "concat" or len(node.operands) != 2 or not has_shapes(node):
        return False
    return (node.operands[1].facts.shape or ())[-1:] == (1,) and node.output.shape[:-1] == node.operands[0].shape[:-1]


def _drops_column(node: Node) -> bool:
    if node.op != "slice" or not has_shapes(node):
        return False
    *outer, length = node.operands[0].shape
    return node.output.shape == (*outer, length - 1)


def _adds_zeros(node: Node) -> bool:
    """Return whether `node` adds the zero fill of a select that is written as arithmetic."""
    terms = (port.node for port in node.operands) if node.op == "add" else ()
    return any(term.op == "mul" and any(port.facts.number == 0 for port in term.operands) for term in terms)


def has_shapes(node: Node) -> bool:
    return node.output.facts.shape is not None and node.operands[0].facts.shape is not None
