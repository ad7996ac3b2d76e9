"""Where a kernel of onnxruntime can differ from TensorFlow's, by dataflow analysis of the TensorFlow graph.

The handlers guard every such op, unless its node is marked here as one that needs no guard.
"""

from collections.abc import Collection, Iterable, Iterator
from math import isfinite

from scopefuse.fusion.fused_node import FusedNode, Fusion
from scopefuse.fusion.model import Model
from scopefuse.graph.core import Graph, Node, Port
from scopefuse.graph.op_schema import OpCategory
from scopefuse.graph.symbolic_dims import Dim, Size, broadcast_parts
from scopefuse.graph.tensor_info import MANTISSA_BITS
from scopefuse.graph.traversal import breadth_first

NO_GUARD_ATTRIBUTE = "_needs_no_guard"

_TAIL_OPS = ("sigmoid", "erfc")
"""Their fast forms have an absolute error of 1e-7, so a value near 0 loses its digits."""
_MIN_ABSORBING_ADDEND = 2.0**-6
_ABSORBING_OPS = ("exp", "sigmoid", "softplus", "softmax", "log_softmax", "cos", "erfc", "shape", "size", "rank")
_AMPLIFYING_OPS = ("log", "sqrt", "rsqrt", "reciprocal")
_DISCONTINUOUS_OPS = ("sign", "ceil", "floor", "top_k")
_NORMS = ("LayerNorm", "RMSNorm", "InstanceNorm", "GroupNorm", "L2Norm")
_RECURRENT_TYPES = ("LSTM", "GRU", "RNN", "LSTMCell", "GRUCell")
_NON_FINITE_SOURCES = (*_AMPLIFYING_OPS, "log1p", "log_softmax", "pow", "opaque_elementwise")


def mark_unguarded_nodes(model: Model) -> set[Fusion]:
    """Mark the nodes that need no guard. Return the fusions whose values near 0 must keep their digits."""
    input_sizes = {size for node in model.main.inputs for size in node.output.facts.shape or ()}
    observed_fusions: set[Fusion] = set()
    for graph in model.live_graphs():
        (amplified, observed), non_finite = _find_observed_tensors(graph), _find_non_finite_sources(graph)
        for node in (member for outer in graph for member in _iterate_members(outer)):
            if isinstance(node, FusedNode):
                members = list(_iterate_members(node))
                has_observed_tail = any(each.op in _TAIL_OPS and each.output in observed for each in members)
                has_amplified_gates = node.op in _RECURRENT_TYPES and not amplified.isdisjoint(node.outputs)
                if has_amplified_gates or (has_observed_tail and all(map(_is_elementwise, members))):
                    observed_fusions.add(node.fusion)
            elif (node.op in _TAIL_OPS and node.output not in observed) or _is_safe(node, non_finite, input_sizes):
                node.native.attr[NO_GUARD_ATTRIBUTE].b = True
    return observed_fusions


def is_unguarded(node: Node) -> bool:
    return node.native is not None and NO_GUARD_ATTRIBUTE in getattr(node.native, "attr", ())


def _iterate_members(node: Node) -> Iterator[Node]:
    """Yield `node`, and the original nodes that it stands for."""
    yield node
    for member in node.body if isinstance(node, FusedNode) else ():
        yield from _iterate_members(member)


def _is_elementwise(node: Node) -> bool:
    return isinstance(node, FusedNode) or node.is_constant or node.kind is OpCategory.ELEMENTWISE


def _is_contraction(node: Node) -> bool:
    return any(member.kind is OpCategory.CONTRACT or member.op.startswith("conv") for member in _iterate_members(node))


def _find_observed_tensors(graph: Graph) -> tuple[set[Port], set[Port]]:
    """Return the tensors whose absolute error of 1e-7 a later op magnifies, and all where no later sum absorbs it."""

    def list_sources(port: Port) -> list[Port]:
        if port.node.op in _NORMS or _absorbs_error(port.node):
            return []
        return [port.node.get_inner_output(port)] if isinstance(port.node, FusedNode) else port.node.operands

    def list_members(node: Node) -> list[Node]:
        return node.body if isinstance(node, FusedNode) and node.op not in _NORMS else []

    def passes_error(port: Port) -> bool:
        return isinstance(port.node, FusedNode) or not _is_contraction(port.node)

    nodes = [node for node in breadth_first([*graph, graph.sink], list_members) if not list_members(node)]
    amplified = breadth_first((port for node in nodes for port in _list_amplified_operands(node)), list_sources)
    read = (port for node in nodes if _reads_exact_values(node) for port in node.operands)
    return set(amplified), {*amplified, *breadth_first(read, list_sources, advance=passes_error)}


def _absorbs_error(node: Node) -> bool:
    if node.op in ("add", "sub", "add_channels"):
        addends = [port.facts.number for port in node.operands if port.facts.weight]
        return any(addend is None or abs(addend) >= _MIN_ABSORBING_ADDEND for addend in addends)
    return node.op in _ABSORBING_OPS


def _list_amplified_operands(node: Node) -> list[Port]:
    if node.op in ("div", "div_no_nan", "floor_div"):
        return node.operands[1:]
    is_root = node.op == "pow" and (node.operands[1].facts.number or 0) < 1
    return node.operands[:1] if is_root or node.op in _AMPLIFYING_OPS else []


def _reads_exact_values(node: Node) -> bool:
    if not node.pure or node.bodies or node.op in _NORMS or node.op in _DISCONTINUOUS_OPS:
        return True
    return node.op not in _ABSORBING_OPS and any(port.dtype not in MANTISSA_BITS for port in node.outputs[:1])


def _find_non_finite_sources(graph: Graph) -> Collection[Node]:
    """Return the nodes whose results can have NaN or -inf that no convolution or matrix product has spread."""
    sources = filter(_creates_non_finite_values, graph)
    return breadth_first(sources, enter=lambda node: not _is_contraction(node) and node.op not in ("shape", "size"))


def _creates_non_finite_values(node: Node) -> bool:
    if not node.outputs or node.output.facts.weight:
        return bool(node.outputs) and not isfinite(node.output.facts.number or 0)
    return not node.pure or node.op in _NON_FINITE_SOURCES or (node.op == "div" and not node.operands[1].facts.weight)


def _is_safe(node: Node, non_finite: Collection[Node], input_sizes: Collection[Size]) -> bool:
    match node.op:
        case "pool":
            return node.operands[0].node not in non_finite
        case "arg_reduction":
            x = node.operands[0]
            is_last_axis = node.arguments["axes"] in (-1, len(x.facts.shape or ()) - 1)
            return is_last_axis and _has_uniform_rows(x.node)
        case "sum" | "prod":
            return _holds_sizes_or_flags(node.operands[0])
        case "reshape":
            sizes = node.arguments["shape"]
            return isinstance(sizes, list) and _are_input_sizes(sizes, input_sizes)
    return False


def _has_uniform_rows(node: Node) -> bool:
    """Whether NaN in one element of a row implies NaN in all."""
    while node.op in ("identity", "add", "sigmoid", "tanh") and all(p.facts.weight for p in node.operands[1:]):
        node = node.operands[0].node
    return node.op in ("softmax", "log_softmax") or (node.op in ("matmul", "conv") and node.operands[1].facts.weight)


def _holds_sizes_or_flags(x: Port) -> bool:
    """Neither the sum nor the product of such integers overflows."""
    node = x.node
    while node.op in ("identity", "gather", "strided_slice", "window"):
        node = node.operands[0].node
    is_shape = node.op == "shape" or (x.facts.known and x.facts.fill is None)
    return is_shape or (node.op == "cast" and node.operands[0].dtype == "bool")


def _are_input_sizes(sizes: Iterable[object], input_sizes: Collection[Size]) -> bool:
    """Whether a size can be 0 only if an input of the model is empty."""

    def is_input_product(size: Dim) -> bool:
        factors = (part for symbol in size.symbols for part in broadcast_parts(Dim({(symbol,): 1})))
        return len(size.terms) == 1 and all(factor in input_sizes for factor in factors)

    return all(is_input_product(size) if isinstance(size, Dim) else isinstance(size, int) and size for size in sizes)
