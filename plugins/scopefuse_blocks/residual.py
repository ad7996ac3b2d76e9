"""Finding the sublayers of a transformer layer along its residual stream."""

from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass

from scopefuse import (
    Node,
    Port,
    Refusal,
    downstream,
    find_ancestors,
    find_nodes_between,
    require,
    trace_consumers,
)
from scopefuse_blocks.activations import ACTIVATION_OPS, GATED_UNIT_OPS
from scopefuse_blocks.projections import is_projection

NORMS = ("LayerNorm", "RMSNorm")
_NETWORKS = ("MLP", "GatedMLP", "MoE")
_ACTIVATIONS = (*sorted(ACTIVATION_OPS), *sorted(GATED_UNIT_OPS))
FEED_FORWARD = (*_NETWORKS, *_ACTIVATIONS)
"""A network that no fused type describes, such as a quantized or a convolutional one, is found from its activation."""
_MIXERS = ("Attention", *_NETWORKS)
_NONLINEAR_OPS = (*_ACTIVATIONS, "sigmoid", "tanh")
_MAX_BRANCH_LENGTH = 32
_MAX_SUM_DEPTH = 8
_MAX_NODES_BETWEEN_MIXERS = 200


@dataclass(frozen=True)
class Sublayer:
    """`total` is `source` plus a branch that takes `source` through `mixer`."""

    mixer: Node
    source: Port
    total: Port

    @property
    def kind(self) -> str:
        if self.mixer.op in FEED_FORWARD:
            return "feed_forward"
        return "self_attention" if find_nodes_between([self.source], self.mixer.operands[1:2]) else "cross_attention"


def find_sublayers(attention: Node, nodes: Container[Node]) -> list[Sublayer]:
    """Return the sublayers from `attention` to the first feed-forward network. Two with one source are parallel."""
    sublayers = [_find_sublayer(attention, nodes)]
    while sublayers[-1].kind != "feed_forward":
        last = sublayers[-1]
        # Post-norm: the next sublayer reads the normalized sum.
        stream = [last.source, *follow_norm(last.total, nodes)]
        following = (each for each in _enumerate_following(last, nodes) if each.source in stream)
        sublayer = next(following, None)
        if sublayer is None or sublayer.kind == "self_attention":
            raise Refusal("no feed-forward network follows the attention on its residual stream", at=last.mixer)
        sublayers.append(sublayer)
    return sublayers


def follow_norm(total: Port, nodes: Container[Node]) -> list[Port]:
    """Return `total` and the tensors after it, as far as one norm and conversions around it lead."""
    chain = trace_consumers(total, lambda node: node in nodes and (node.op in NORMS or is_conversion(node)))
    norms = [index for index, port in enumerate(chain) if index and port.node.op in NORMS]
    return chain[: norms[1]] if norms[1:] else chain


def _is_summation(node: Node) -> bool:
    """Return whether the residual stream may pass through `node` on its way into a sum."""
    is_scaling = node.op == "mul" and any(port.facts.number is not None for port in node.operands)
    return node.op == "add" or is_scaling or is_conversion(node)


def is_conversion(node: Node) -> bool:
    return node.op in ("identity", "cast", "reshape", "transpose")


def _enumerate_following(last: Sublayer, nodes: Container[Node]) -> Iterator[Sublayer]:
    def admits(node: Node, reached: set[Port]) -> bool:
        return node in nodes and any(port in reached and port.node.op not in _MIXERS for port in node.operands)

    for node in downstream([last.source], admits, _MAX_NODES_BETWEEN_MIXERS):
        if node.op in (*_MIXERS, *_ACTIVATIONS) and node is not last.mixer:
            with suppress(Refusal):
                sublayer = _find_sublayer(node, nodes)
                if node.op in _ACTIVATIONS:
                    _check_network(sublayer, last)
                yield sublayer


def _check_network(sublayer: Sublayer, last: Sublayer) -> None:
    """Refuse unless the activation is the only one on its branch, and has projections of its own on both sides."""
    shared = {sublayer.mixer, *find_nodes_between([last.mixer.output], [last.total])}
    before = find_nodes_between([sublayer.source], sublayer.mixer.operands)
    after = find_nodes_between([sublayer.mixer.output], [sublayer.total])
    for side in (before, after):
        own = [node for node in side if node not in shared]
        require(any(map(is_projection, own)), "the activation does not lie between two projections")
        require(not any(node.op in _NONLINEAR_OPS for node in own), "the branch has a second activation")


def _find_sublayer(mixer: Node, nodes: Container[Node]) -> Sublayer:
    def is_in_branch(node: Node, _: object = None) -> bool:
        return node in nodes and node.op not in _MIXERS and all(map(_is_activation, node.outputs[:1]))

    sources = find_ancestors(mixer.operands[:1], is_in_branch, _is_activation, depth=_MAX_BRANCH_LENGTH)
    for node in downstream([mixer.output], is_in_branch, _MAX_BRANCH_LENGTH):
        if node.op == "add":
            terms = find_ancestors([node.output], _is_summation, depth=_MAX_SUM_DEPTH)
            if source := next((port for port in sources if port in terms), None):
                return Sublayer(mixer, source, node.output)
    raise Refusal("its result is not added to its input", at=mixer, near=False)


def _is_activation(port: Port) -> bool:
    return not (port.facts.weight or port.facts.known) and port.facts.value is None
