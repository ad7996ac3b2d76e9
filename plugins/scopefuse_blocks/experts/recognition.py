"""From a router's selection to a result."""

from collections.abc import Hashable, Iterator

from scopefuse import (
    Attributes,
    CacheTable,
    FusionScopesResult,
    Node,
    Port,
    Refusal,
    ScopeGraph,
    find_first_verified,
    require,
)
from scopefuse_blocks.experts.identification import Identifier
from scopefuse_blocks.experts.routing import describe_indices, is_float
from scopefuse_blocks.experts.search import Block, BlockSearch
from scopefuse_blocks.experts.trials import check_experts

_ATTRIBUTES = CacheTable[Hashable, Attributes | Refusal]()


def recognize_experts(selection: Node, graph: ScopeGraph) -> Iterator[FusionScopesResult]:
    """Yield the result for the experts that `selection` chooses among, if it ranks the scores of a linear router."""
    routing = describe_indices(selection.outputs[-1])
    if not routing or not (search := BlockSearch(selection, routing)).has_router:
        return

    def create_result(output: Port) -> FusionScopesResult:
        block = search.find_block(output)
        return FusionScopesResult.of(block.region, "MoE", _find_attributes(block, graph))

    outputs = [(output,) for output in search.list_outputs()]
    require(outputs, f"the indices of {selection.name} weight no sum of experts", at=selection, near=False)
    yield find_first_verified(create_result, outputs)


def _find_attributes(block: Block, graph: ScopeGraph) -> Attributes:
    region, cache = block.region, graph.run_cache[_ATTRIBUTES]
    # The fingerprint omits the values of long constants, such as the range that indices are compared with.
    constants = [port for port in region.live_ins if not port.facts.known and port not in region.inputs]
    for port in constants:
        require(not is_float(port), f"{port} is neither a matrix nor a bias of the experts", at=port.node)
    key = (region.fingerprint, block.routing, *(graph.graph.dialect.array(port.node).tobytes() for port in constants))
    if key not in cache:
        try:
            attrs = Identifier(block).find_attributes().encode()
            if constants:
                check_experts(region, attrs)
            cache[key] = attrs
        except Refusal as refusal:
            cache[key] = refusal
    if isinstance(verdict := cache[key], Refusal):
        raise Refusal(verdict.reason, at=region.outputs[0].node)
    return verdict
