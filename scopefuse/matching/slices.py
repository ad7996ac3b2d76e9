"""The candidate regions for a block's formula: slices of a scope, bounded by the formula's parameter count."""

from collections.abc import Iterator

from scopefuse.graph.core import Node, Port
from scopefuse.graph.traversal import Predicate, breadth_first
from scopefuse.matching.candidates import Candidate, starts_with_no_op
from scopefuse.matching.predicates import is_no_op
from scopefuse.matching.region_search import downstream, enumerate_cuts
from scopefuse.matching.signature import Signature

_MAX_DESCENDANTS = 32
_MAX_MEMBERS = 96


def list_slices(anchor: Node, admits: Predicate, signature: Signature) -> list[Candidate]:
    """Return the regions of admitted nodes that contain `anchor` and could take the formula's tensors, by size."""

    def is_evaluable(node: Node) -> bool:
        return bool(admits(node) and node.pure and node.semantics and node.semantics.op.evaluate)

    def is_traversable(node: Node, _: object = None) -> bool:
        return is_evaluable(node) and all(map(_is_activation, node.outputs[:1]))

    def enumerate_slices(output: Port) -> Iterator[list[Node]]:
        for members, inputs in enumerate_cuts([output], is_traversable, _is_tensor, _MAX_MEMBERS):
            if sum(port.facts.weight for port in inputs) >= len(signature.tensors):
                return
            if anchor in members and sum(map(_is_activation, inputs)) <= signature.max_activation_count:
                # What is computed from weights, such as a transpose or a dequantization, may belong to the formula.
                sources = [port.node for port in inputs if port.facts.weight]
                arithmetic = breadth_first(
                    sources, _get_tensor_producers, enter=lambda n: is_evaluable(n) and _is_weight_arithmetic(n)
                )
                yield from ([*members, *arithmetic], members) if arithmetic else (members,)

    descendants = downstream(anchor.outputs, is_traversable, _MAX_DESCENDANTS)
    outputs = [node.output for node in (anchor, *descendants) if not is_no_op(node)]
    candidates = (Candidate.from_nodes(members, port) for port in outputs for members in enumerate_slices(port))
    trimmed = (candidate for candidate in candidates if not starts_with_no_op(candidate))
    return sorted(trimmed, key=lambda candidate: -len(candidate.members))


def _is_tensor(port: Port) -> bool:
    """Return whether `port` is neither a literal nor a size."""
    return not port.facts.known and port.facts.value is None


def _is_activation(port: Port) -> bool:
    return _is_tensor(port) and not port.facts.weight


def _get_tensor_producers(node: Node) -> list[Node]:
    return [port.node for port in node.operands if _is_tensor(port)]


def _is_weight_arithmetic(node: Node) -> bool:
    """A weight that several layers share stays an input of each."""
    return bool(node.inputs) and node.op != "identity" and len(node.consumers) == 1
