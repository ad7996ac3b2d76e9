"""The attention pass."""

from collections.abc import Hashable, Iterator
from contextlib import suppress
from itertools import product

from scopefuse import (
    Attributes,
    CacheTable,
    FusionScopesResult,
    Node,
    Refusal,
    Region,
    ScopeGraph,
    ScopePass,
    breadth_first,
    find_first_verified,
    find_nodes_between,
    find_value_consumers,
)
from scopefuse_nn.attention.axis_classification import classify_axes
from scopefuse_nn.attention.contractions import get_operand
from scopefuse_nn.attention.definition import ATTENTION
from scopefuse_nn.attention.matching import AttentionMatch, AttentionRegion
from scopefuse_nn.attention.paths import (
    DeferredDivision,
    ScorePath,
    ValuePath,
    find_deferred_division,
    find_score_paths,
    find_unsupported_step,
    find_value_paths,
    follows_query_key_product,
)

type _Ending = tuple[ValuePath, DeferredDivision | None]

_OTHER_ACTIVATIONS = ("sigmoid", "relu", "softplus", "Silu")
_LAYOUTS = CacheTable[Hashable, tuple[bool, Attributes]]()


class Attention(ScopePass):
    """Scaled dot-product attention, with its masks, head split and head merge."""

    # A decomposed softmax is one op by then.
    stage = 1
    ops = (ATTENTION,)

    def run(self, graph: ScopeGraph) -> Iterator[FusionScopesResult]:
        if graph.graph.is_lowered:
            return
        for softmax in graph.find("softmax", "Softmax", "LogSumExpSoftmax", "exp"):
            with graph.attempt(softmax):
                if softmax.semantics and (result := _match_layer(softmax, graph)):
                    yield result
        for activation in graph.find(*_OTHER_ACTIVATIONS):
            with graph.attempt(activation):
                _refuse_other_activation(activation)


def _match_layer(softmax: Node, graph: ScopeGraph) -> FusionScopesResult | None:
    """Return None if the result of `softmax` does not weight any values, as in a classifier."""
    paths = find_value_paths(softmax)
    # Without scores from queries and keys, a weighted sum is pooling or routing.
    if paths and not paths[0].contraction.is_matrix_product and not _has_attention_scores(softmax):
        return None
    endings: list[_Ending]
    if softmax.op == "exp":
        endings = [(path, division) for path in paths if (division := find_deferred_division(softmax, path))]
        if paths and not endings:
            _refuse_unnormalized(softmax, paths[0])
    else:
        endings = [(path, None) for path in paths]
        if not endings:
            _refuse_unsupported_step(softmax)
    if not endings:
        return None

    def create_result(ending: _Ending, scores: ScorePath, expand: bool) -> FusionScopesResult:
        match = AttentionMatch.from_paths(scores, *ending)
        return _create_result(AttentionRegion.from_match(match, expand=expand), graph)

    # An adjacent reshape may be no head split, so each pair of paths is also tried without expansion.
    return find_first_verified(create_result, product(endings, find_score_paths(softmax), (True, False)))


def _has_attention_scores(softmax: Node) -> bool:
    with suppress(Refusal):
        return any(not path.contraction.is_dense for path in find_score_paths(softmax))
    return False


def _refuse_unsupported_step(softmax: Node) -> None:
    if (node := find_unsupported_step(softmax)) and follows_query_key_product(softmax):
        hint = "only masks and factors may precede the product with the values"
        if node.type == "Dropout":
            hint = "export the model for inference, or draw the random mask outside the layer"
        raise Refusal(f"the probabilities go through {node.type} {node.name}", at=node, hint=hint)


def _refuse_other_activation(activation: Node) -> None:
    if find_value_paths(activation) and _has_attention_scores(activation):
        reason = f"the weights of the values come from {activation.type} {activation.name}, not from a softmax"
        raise Refusal(reason, at=activation, hint="name the layer with --wrap or a rule to get a function")


def _refuse_unnormalized(exponential: Node, values: ValuePath) -> None:
    """An exponential that nothing sums is a decay or a kernel, and no softmax."""
    ports = [exponential.output, *(node.output for node, _ in values.slots)]
    total = next((node for port in ports for node in port.consumers if node.op == "sum"), None)
    if total and _has_attention_scores(exponential):
        reason = f"the divisor of {exponential.name} is not exactly its sum, {total.name}"
        raise Refusal(reason, at=total, hint="mask the scores before the exponential, and add no epsilon to the sum")


def _create_result(candidate: AttentionRegion, graph: ScopeGraph) -> FusionScopesResult:
    match = candidate.match
    inputs = [get_operand(slot) for slot in (*candidate.entries, *match.masks)]
    members = set(candidate.members)
    # Any other inner tensor that is read outside, as by a gradient, becomes a further output of the fused node.
    shared = [node.output for node in match.members[:-1] if not members.issuperset(find_value_consumers(node.output))]
    outputs = [candidate.output, *[port for port in match.probabilities if port in shared][:1]]
    inner_masks = [port.node for port in inputs if port.node in members]
    if feedback := inner_masks or (shared and find_nodes_between(shared, inputs[2:])):
        reason = f"{feedback[0].type} {feedback[0].name} computes a mask or the values from the scores"
        raise Refusal(reason, at=feedback[0], hint="masks must not depend on the scores")
    region = Region.from_nodes(members, inputs, outputs)
    # A small mask that is built from the static shape of the scores looks like shape arithmetic, but is an input.
    helpers = region.members.keys() - members
    mask_nodes = breadth_first(
        (port.node for port in inputs[3:]), lambda node: node.producers, enter=helpers.__contains__
    )
    region = Region((node for node in region.members if node not in mask_nodes), inputs, outputs)
    if (key := region.fingerprint) not in graph.run_cache[_LAYOUTS]:
        graph.run_cache[_LAYOUTS][key] = classify_axes(candidate, region, outputs)
    swapped, layouts = graph.run_cache[_LAYOUTS][key]
    if swapped:
        region = Region(region.members, [inputs[1], inputs[0], *inputs[2:]], outputs)
    steps, values = zip(*match.steps, strict=True)
    attrs = {"scale": candidate.scale, "softcap": match.softcap, "steps": steps, "values": values, **layouts}
    return FusionScopesResult.of(region, ATTENTION.name, attrs)
