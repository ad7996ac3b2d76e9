"""What a pass sees: one graph, its scopes, and what has been fused in it."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from scopefuse.errors import PluginError, Refusal, ScopefuseError
from scopefuse.fusion.fused_node import FusedNode, Fusion, PassId
from scopefuse.fusion.inlined_view import InlinedView
from scopefuse.fusion.result import FusionScopesResult
from scopefuse.fusion.rewriter import insert_fused_node
from scopefuse.graph.cache import Cache
from scopefuse.graph.core import Graph, Node, Port, sort_topologically
from scopefuse.graph.frames import Frames
from scopefuse.graph.op_schema import Op
from scopefuse.matching.canonical_view import CanonicalView, get_canonical_view
from scopefuse.scopes.coverage import ScopeCoverage
from scopefuse.scopes.tree import Scope, ScopeTree

type View = CanonicalView | InlinedView


@dataclass(frozen=True)
class RejectedCandidate:
    origin: PassId
    scope: str
    about: Node | None
    refusal: Refusal
    result: FusionScopesResult | None = None


class ScopeGraph:
    def __init__(self, graph: Graph, ops: Mapping[str, Op], run_cache: Cache) -> None:
        self.graph = graph
        self.ops = ops
        self.run_cache = run_cache
        """Lasts for the run, for verdicts keyed by fingerprint."""
        self.stage_cache = Cache()
        """Lasts for the stage, for whatever refers to nodes."""
        self.origin = PassId("", "")
        self.active_view: View | None = None
        self.fusions: list[Fusion] = []
        self.declined: list[RejectedCandidate] = []
        self._owners: dict[str, Fusion] = {}
        self._moved: dict[str, Port] = {}
        self._inserted: list[Node] = []
        self._result_names: dict[str, int] = {}

    @cached_property
    def tree(self) -> ScopeTree:
        return ScopeTree(self.graph)

    @cached_property
    def frames(self) -> Frames:
        return Frames(self.graph)

    @cached_property
    def canonical_view(self) -> CanonicalView:
        return get_canonical_view(self.graph, self.run_cache)

    @cached_property
    def inlined_view(self) -> InlinedView:
        """First used in each stage while no view is active."""
        calls = [node for node in self.canonical_view.calls if node in self.graph]
        return InlinedView(self.graph, calls, self.run_cache)

    def select_view(self, view: View | None) -> None:
        """Make the graph appear as `view`, or as it is in the file. Only the pipeline calls this."""
        if (view := view or None) is not self.active_view:
            if self.active_view:
                self.active_view.deactivate()
            if view:
                view.activate()
            self.active_view = view
            self.invalidate()

    @cached_property
    def _coverage(self) -> ScopeCoverage:
        """First used before any node is fused."""
        return ScopeCoverage(self.graph)

    @cached_property
    def _by_op(self) -> dict[str, list[Node]]:
        index = defaultdict(list)
        for node in self.graph:
            index[node.op].append(node)
            if node.type != node.op:
                index[node.type].append(node)
        return index

    def find(self, *ops: str) -> list[Node]:
        """The nodes with any of these neutral or native ops, producers first."""
        return sort_topologically({node for op in ops for node in self._by_op.get(op, ())})

    @property
    def results(self) -> list[FusionScopesResult]:
        return [fusion.result for fusion in self.fusions]

    def owner(self, node_name: str) -> FusionScopesResult | None:
        """The accepted result that had this node as a member."""
        return self._owners[node_name].result if node_name in self._owners else None

    def moved(self, node_name: str, index: int = 0) -> Port | None:
        """The port that now carries what a fused node's output did, or None if nothing does."""
        port = self._moved.get(f"{node_name}:{index}")
        return port if port and port.node in self.graph else None

    @contextmanager
    def attempt(self, location: Scope | Node | Fusion) -> Iterator[None]:
        """Try one candidate: a Refusal is recorded and the pass goes on; any other exception names the plugin."""
        try:
            yield
        except Refusal as refusal:
            self.decline(location, refusal)
        except ScopefuseError:
            raise
        except Exception as error:
            raise create_plugin_error(
                self.origin, error, f" in scope {_get_scope_path(location) or '(root)'}"
            ) from error

    def decline(self, location: Scope | Node | Fusion | str, refusal: Refusal) -> None:
        about = location if isinstance(location, Node) else None
        result = location.result if isinstance(location, Fusion) else None
        self.declined.append(
            RejectedCandidate(self.origin, _get_scope_path(location), about, refusal.with_traceback(None), result)
        )

    def insert(self, fusion: Fusion, shared: Container[Node] = ()) -> None:
        """Replace a verified result's members by a fused node. Only the pipeline calls this.

        The `shared` members stay in the graph for another result.
        """
        region, result = fusion.region, fusion.result
        self.canonical_view.unify_inputs(region)
        ports = {repr(port): port for port in (*region.outputs, *region.extra_live_outs)}
        fusion.precision = region.precision
        fusion.children = [node.fusion for node in region.members if isinstance(node, FusedNode)]
        covered = self._coverage.find_covered(region.members, _list_original_nodes(region.members))
        name = result.name
        while result.name in self._result_names:
            self._result_names[name] += 1
            result.name = f"{name}_{self._result_names[name]}"
        self._inserted.append(insert_fused_node(fusion, region, self.frames, shared))
        self._result_names[result.name], result.scopes = 0, result.scopes or covered
        self.fusions.append(fusion)
        self._owners |= dict.fromkeys((node.name for node in region.members), fusion)
        self._moved |= ports

    def refresh(self) -> None:
        """Prepare for the next stage. Each rule has a stage of its own, so this avoids a traversal where it can."""
        if not all(map(_is_strictly_ordered, self._inserted)):
            self.graph.sorted()
        self._inserted = []
        self.__dict__.pop("inlined_view", None)
        self.invalidate()

    def invalidate(self) -> None:
        """Forget what described the graph before the last edits."""
        self.stage_cache.clear()
        has_frames = self.__dict__.get("frames")  # Fusing gives none to a graph that has none.
        for name in ("tree", "_by_op", "frames") if has_frames else ("tree", "_by_op"):
            self.__dict__.pop(name, None)


def _is_strictly_ordered(node: Node) -> bool:
    index = node.topological_index
    follows_producers = all(other.topological_index < index for other in node.producers)
    return follows_producers and all(other.topological_index > index for other in node.consumers)


def _list_original_nodes(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        yield from _list_original_nodes(node.body) if isinstance(node, FusedNode) else (node,)


def _get_scope_path(location: Scope | Node | Fusion | str) -> str:
    if isinstance(location, str):
        return location
    if isinstance(location, Node):
        return "/".join(location.scope)
    return location.path if isinstance(location, Scope) else location.scope


def create_plugin_error(origin: PassId, error: Exception, location: str = "") -> PluginError:
    return PluginError(f"pass {origin.name} of plugin {origin.plugin} raised {type(error).__name__}{location}: {error}")
