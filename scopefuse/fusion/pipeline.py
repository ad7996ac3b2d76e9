"""Stage by stage: run the passes, resolve overlaps, verify, and insert canonical fused nodes."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby

from scopefuse.errors import PluginError, Refusal, ScopefuseError, require
from scopefuse.fusion.checks import check_fusion
from scopefuse.fusion.fused_node import Fusion, PassId
from scopefuse.fusion.legality import can_share_members
from scopefuse.fusion.model import Model
from scopefuse.fusion.passes import ScopePass
from scopefuse.fusion.resolution import resolve
from scopefuse.fusion.result import FusionScopesResult, describe_region
from scopefuse.fusion.scope_graph import ScopeGraph, View, create_plugin_error
from scopefuse.graph.cache import Cache
from scopefuse.graph.core import Graph, Node, ScopePath
from scopefuse.graph.op_schema import Op
from scopefuse.graph.region import Region
from scopefuse.scopes.tree import find_common_scope, is_in_scope
from scopefuse.semantics.shape_inference import INFERENCE_ERRORS

Progress = Callable[[str], None]


@dataclass(frozen=True)
class Pipeline:
    passes: Sequence[tuple[PassId, ScopePass]]
    ops: Mapping[str, Op]
    skipped_scopes: Sequence[str] = ()
    progress: Progress = lambda step: None
    guards: Sequence[Callable[[Fusion], None]] = ()
    """Further conditions on every result, which raise `Refusal`."""
    has_stored_results: bool = False
    """Whether the results are the user's data, so that a malformed one is refused and is no fault of a plugin."""

    def run(self, model: Model) -> dict[Graph, ScopeGraph]:
        """Fuse every graph that can run. Callers go first, so a pass that takes a whole loop finds its body unfused."""
        run_cache = Cache()
        scope_graphs: dict[Graph, ScopeGraph] = {}
        scopes: dict[Graph, list[ScopePath]] = defaultdict(list)
        for graph, scope in model.all_places:
            scopes[graph].append(scope)
        for graph in model.live_graphs():
            scope_graphs[graph] = self.fuse_graph(graph, run_cache, scopes[graph])
        return scope_graphs

    def fuse_graph(self, graph: Graph, run_cache: Cache, scopes: list[ScopePath]) -> ScopeGraph:
        """Run every stage on `graph`. `scopes` are those that it is called from."""
        view = ScopeGraph(graph, self.ops, run_cache)
        is_stale = False
        for _, stage in groupby(self.passes, key=lambda entry: entry[1].stage):
            if is_stale:
                view.refresh()
            is_stale = self._run_stage(view, list(stage), scopes)
        view.select_view(None)
        view.invalidate()
        return view

    def _run_stage(self, view: ScopeGraph, passes: list[tuple[PassId, ScopePass]], scopes: list[ScopePath]) -> bool:
        """Return whether the graph changed. `scopes` are those that the graph is called from."""
        proposals = self._collect_proposals(view, passes)
        owners: dict[Node, list[Fusion]] = {}
        accepted: list[Fusion] = []
        # The largest region wins an overlap; the sort is stable, so the earlier pass wins a tie.
        for fusion in sorted(proposals, key=lambda fusion: -len(fusion.region.members)):
            view.origin, fusion.stage = fusion.origin, passes[0][1].stage
            if all(node in owners for node in fusion.region.members):
                continue
            with view.attempt(fusion):
                _require_no_conflict(fusion, owners)
                self._require_not_skipped(fusion, scopes)
                for guard in self.guards:
                    guard(fusion)
                self._check_fusion(fusion, view, proposals[fusion])
                for node in fusion.region.members:
                    owners.setdefault(node, []).append(fusion)
                accepted.append(fusion)
        if accepted:
            view.select_view(None)
        for fusion in sorted(accepted, key=lambda fusion: fusion.region.outputs[0].node.topological_index):
            view.origin = fusion.origin
            for node in fusion.region.members:
                owners[node].remove(fusion)
            with view.attempt(fusion):
                view.insert(fusion, shared={node for node in fusion.region.members if owners[node]})
        view.declined = [declined for declined in view.declined if declined.about not in owners]
        return bool(accepted)

    def _check_fusion(self, fusion: Fusion, graph: ScopeGraph, view: View | None) -> None:
        """Verify `fusion` in the `view` that its pass saw."""
        if not self.has_stored_results:
            graph.select_view(view)
            return check_fusion(fusion, graph)
        # A stored result does not record its view.
        has_call = any(node.op == "call" for node in fusion.region.members)
        if has_call:
            graph.select_view(None)
        if view := (has_call and graph.inlined_view) or graph.canonical_view:
            with suppress(Refusal, *INFERENCE_ERRORS):
                graph.select_view(view)
                return check_fusion(fusion, graph)
        graph.select_view(None)
        try:
            return check_fusion(fusion, graph)
        except INFERENCE_ERRORS as error:
            raise Refusal(f"its attributes or ports are malformed ({type(error).__name__}: {error})") from error

    def _collect_proposals(
        self, graph: ScopeGraph, passes: list[tuple[PassId, ScopePass]]
    ) -> dict[Fusion, View | None]:
        """Run `passes`. Return their results in terms of the file's nodes, each with the view that it was found in."""
        proposals: dict[Fusion, View | None] = {}
        for is_canonical, group in groupby(passes, key=lambda entry: entry[1].uses_canonical_view):
            proposals |= self._search_view(graph, graph.canonical_view if is_canonical else None, list(group))
        checked_passes = [(origin, each) for origin, each in passes if each.uses_canonical_view and each.ops]
        if checked_passes and graph.canonical_view.calls:
            graph.select_view(None)
            if graph.inlined_view:
                declined_count = len(graph.declined)
                proposals |= self._search_view(graph, graph.inlined_view, checked_passes)
                del graph.declined[declined_count:]  # They are about copies of nodes, which are searched in their turn.
        for fusion in proposals:
            fusion.scope = "/".join(find_common_scope(fusion.region.members))
            fusion.result.name = fusion.result.name or f"{fusion.scope}/{fusion.result.op}".lstrip("/")
        return proposals

    def _search_view(
        self, graph: ScopeGraph, view: View | None, passes: list[tuple[PassId, ScopePass]]
    ) -> dict[Fusion, View | None]:
        graph.select_view(view)
        fusions = [fusion for origin, each in passes for fusion in self._propose(graph, origin, each)]
        if not (view and fusions):
            return dict.fromkeys(fusions)
        graph.select_view(None)
        pairs = zip(fusions, view.lift_all([fusion.region for fusion in fusions]), strict=True)
        return {_move_fusion(fusion, region, graph): view for fusion, regions in pairs for region in regions}

    def _propose(self, view: ScopeGraph, origin: PassId, each: ScopePass) -> Iterator[Fusion]:
        self.progress(origin.name)
        view.origin = origin
        try:
            results = list(each.run(view))
        except Refusal as refusal:
            return view.decline(view.tree.root, refusal)
        except ScopefuseError:
            raise
        except Exception as error:
            raise create_plugin_error(origin, error) from error
        for result in results:
            if not isinstance(result, FusionScopesResult):
                raise PluginError(f"pass {origin.name} of plugin {origin.plugin} gave {result!r} for a result")
            try:
                region = resolve(result, view)
            except Refusal as refusal:
                view.decline(next(iter(result.scopes), result.name), refusal)
                continue
            definition = next((op for op in each.ops if op.name == result.op), None)
            yield Fusion(origin, result, region, "", each.is_requested, definition)

    def _require_not_skipped(self, fusion: Fusion, scopes: list[ScopePath]) -> None:
        """A function is fused for all of its callers or for none."""
        for glob in self.skipped_scopes:
            inner = {node.scope[len(node.graph.scope) :] for node in fusion.region.members}
            require(
                not any(is_in_scope(scope + path, glob) for scope in scopes for path in inner), f"skipped by {glob}"
            )


def _move_fusion(fusion: Fusion, region: Region, graph: ScopeGraph) -> Fusion:
    if region is fusion.region:
        return fusion
    fields = describe_region(region, graph.canonical_view.find_input_duplicates(region))
    return replace(fusion, region=region, result=fusion.result.model_copy(update=fields))


def _require_no_conflict(fusion: Fusion, owners: Mapping[Node, Sequence[Fusion]]) -> None:
    """Layers of one defined type may share inner nodes, as two norms of one tensor share its statistics."""
    for other in dict.fromkeys(owner for node in fusion.region.members for owner in owners.get(node, ())):
        is_sibling = other.checked and other.result.op == fusion.result.op
        if not (is_sibling and can_share_members(fusion.region, other.region)):
            raise Refusal(f"overlaps the larger {other.result.op} at {other.result.name}")


def list_scope_graphs(model: Model, scope_graphs: Mapping[Graph, ScopeGraph]) -> list[ScopeGraph]:
    """After lowering: what happened in each graph, under each scope that it is called from."""
    for view in scope_graphs.values():
        for fusion in reversed(view.fusions):
            for child in fusion.children:
                child.became = child.became or fusion.became
    return [_rebase_scope_paths(scope, scope_graphs[graph]) for graph, scope in model.places if graph in scope_graphs]


def _rebase_scope_paths(scope: ScopePath, view: ScopeGraph) -> ScopeGraph:
    """What happened in a graph, under the scope of another of its callers."""
    if scope == view.graph.scope:
        return view
    old, new = "/".join(view.graph.scope), "/".join(scope)

    def rebase_path(path: str) -> str:
        return f"{new}/{path.removeprefix(old).lstrip('/')}".strip("/")

    def rebase_result(result: FusionScopesResult) -> FusionScopesResult:
        return result.model_copy(
            update={"name": rebase_path(result.name), "scopes": list(map(rebase_path, result.scopes))}
        )

    rebased = copy.copy(view)
    rebased.fusions = [
        replace(each, scope=rebase_path(each.scope), result=rebase_result(each.result)) for each in view.fusions
    ]
    rebased.declined = [replace(each, scope=rebase_path(each.scope)) for each in view.declined]
    return rebased
