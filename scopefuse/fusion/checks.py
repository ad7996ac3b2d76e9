"""What every result must pass before the graph is edited, whichever pass made it."""

from collections.abc import Hashable

from scopefuse.errors import require
from scopefuse.fusion.fused_node import Fusion
from scopefuse.fusion.legality import check_legality
from scopefuse.fusion.replacement_graph import ReplacementGraph
from scopefuse.fusion.scope_graph import ScopeGraph
from scopefuse.graph.cache import CacheTable
from scopefuse.graph.op_schema import Attributes, BoundOp, Op
from scopefuse.graph.region import Region
from scopefuse.verification.families import VerifiedFamilies
from scopefuse.verification.guards import check_dims_related
from scopefuse.verification.verifier import verify_op

_VERIFIED = CacheTable[Hashable, bool]()
_FAMILIES = CacheTable[Op, VerifiedFamilies]()
_BOUND_OPS = CacheTable[Hashable, BoundOp]()
_REPLACEMENT_OPS = CacheTable[Hashable, Op]()


def check_fusion(fusion: Fusion, graph: ScopeGraph) -> None:
    """Refuse an unsound result, and record on a sound one whether it was numerically verified."""
    result, view = fusion.result, graph.active_view
    region = view.project(fusion.region) if view else fusion.region
    check_legality(region, graph.frames)
    definition = fusion.declared_definition or graph.ops.get(result.op)
    if result.inner_nodes:
        replacement = ReplacementGraph(result.inner_nodes, region)
        fusion.inner_definitions = graph.ops
        if replacement.can_evaluate(graph.ops):
            key = (result.op, repr(result.attrs), repr(result.inner_nodes))
            definitions = graph.run_cache[_REPLACEMENT_OPS]
            fusion.definition = definitions.get(key) or definitions.setdefault(
                key, replacement.to_op(result.op, graph.ops)
            )
    elif definition and (definition.check or definition.evaluate):
        fusion.definition = definition
    else:
        missing = [index for index, port in enumerate(region.inputs) if port is None]
        require(not missing, f"nothing feeds fused inputs {missing}")
    if fusion.definition:
        check_dims_related(region)
        verify_once(graph, region, fusion.definition, result.attrs)
        operands, output_count = range(len(region.inputs)), len(region.outputs)
        semantics = BoundOp(fusion.definition, result.attrs, operand_indices=operands, output_count=output_count)
        signature = (fusion.definition, repr(result.attrs), operands, output_count)
        fusion.semantics = graph.run_cache[_BOUND_OPS].setdefault(signature, semantics)


def verify_once(graph: ScopeGraph, region: Region, definition: Op, attrs: Attributes) -> None:
    """Verify one of all structurally equal regions. Only a success is cached: a refusal names its own nodes."""
    if (key := (region.fingerprint, definition, repr(attrs))) not in graph.run_cache[_VERIFIED]:
        families = graph.run_cache[_FAMILIES].setdefault(definition, VerifiedFamilies(definition))
        if not families.accepts(region, attrs):
            verify_op(region, definition, attrs)
            families.add(region, attrs)
        graph.run_cache[_VERIFIED][key] = True
