"""Passes for blocks: regions too large to search for blindly, which scopes propose."""

from collections.abc import Collection, Container, Iterator, Mapping
from contextlib import suppress

from scopefuse.errors import Refusal
from scopefuse.fusion.passes import ScopePass
from scopefuse.fusion.result import FusionScopesResult
from scopefuse.fusion.scope_graph import ScopeGraph
from scopefuse.graph.core import Node, sort_topologically
from scopefuse.scopes.classes import ScopeClass, classify_scopes
from scopefuse.scopes.patterns import alternatives, match
from scopefuse.scopes.tree import Scope

BLOCK_STAGE = 10
"""Norms, activations and attention are fused nodes by then."""


class BlockPass(ScopePass):
    """Calls `match` for each anchor of each scope that `pattern` selects, once per class of equal scopes.

    An anchor that no scope accounts for is then matched in the whole graph, so a model without names fuses too.
    """

    stage = BLOCK_STAGE
    around: Collection[str] = ()
    """The ops of the anchors, one of which every block contains. By default, the rarest that `pattern` requires."""

    def match(self, anchor: Node, nodes: Container[Node], graph: ScopeGraph) -> FusionScopesResult:
        """Return the result for the block around `anchor`, whose members are among `nodes`, or raise `Refusal`.

        It must depend neither on names nor on the values of weights, since it is reused for equal scopes.
        """
        raise NotImplementedError(f"{type(self).__name__} must define match")

    def find_anchors(self, graph: ScopeGraph) -> list[Node]:
        if self.around:
            return graph.find(*self.around)
        anchors: set[Node] = set()
        for pattern in alternatives(self.pattern):
            groups = sorted((graph.find(*key.split("|")) for key in pattern.required_ops), key=len)
            anchors.update(*groups[:1])
        return sort_topologically(anchors)

    def run(self, graph: ScopeGraph) -> Iterator[FusionScopesResult]:
        if not (anchors := self.find_anchors(graph)):
            return
        matched: set[str] = set()
        for scope_class in classify_scopes(map(self._widen, match(graph.tree, *self.parts, self.pattern))):
            with graph.attempt(scope_class.representative):
                for result in self._match_class(scope_class, set(anchors), graph):
                    matched.update(result.nodes)
                    yield result
        all_nodes = set(graph.graph)
        for anchor in anchors:
            if anchor.name not in matched:
                with graph.attempt(anchor):
                    result = self.match(anchor, all_nodes, graph)
                    matched.update(result.nodes)
                    yield result

    def _widen(self, scope: Scope) -> Scope:
        """A wrapper that adds none of the pattern's ops may add the rest of the block, such as a bias."""
        names = [name for pattern in alternatives(self.pattern) for key in pattern.ops for name in key.split("|")]
        while (parent := scope.parent) and names and all(parent.op_counts[n] == scope.op_counts[n] for n in names):
            scope = parent
        return scope

    def _match_class(
        self, scope_class: ScopeClass, anchors: Container[Node], graph: ScopeGraph
    ) -> Iterator[FusionScopesResult]:
        nodes = dict.fromkeys(scope_class.nodes[scope_class.representative])
        results: list[FusionScopesResult] = []
        for node in nodes:
            if node in anchors and not any(node.name in result.nodes for result in results):
                # The scope may be too small. The search of the whole graph reports the reason otherwise.
                with suppress(Refusal):
                    results.append(self.match(node, nodes, graph))
        for scope in scope_class.nodes if results else ():
            names = {source.name: target.name for source, target in scope_class.map_nodes(scope).items()}
            for result in results:
                # Sizes may be computed outside the scope, by nodes that have no counterpart here.
                if names.keys() >= {*result.nodes, *result.inputs, *result.outputs} and not result.scopes:
                    yield _rename_members(result, names)


def _rename_members(result: FusionScopesResult, names: Mapping[str, str]) -> FusionScopesResult:
    inputs = {names[name]: indices for name, indices in result.inputs.items()}
    outputs = {names[name]: indices for name, indices in result.outputs.items()}
    nodes = [names[name] for name in result.nodes]
    return result.model_copy(update={"nodes": nodes, "inputs": inputs, "outputs": outputs})
