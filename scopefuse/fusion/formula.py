"""Passes written as one NumPy function, which is the fused op's definition, reference and documentation."""

from collections.abc import Callable, Collection, Container, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from scopefuse.errors import Refusal, require
from scopefuse.fusion.blocks import BlockPass
from scopefuse.fusion.checks import verify_once
from scopefuse.fusion.passes import ScopePass
from scopefuse.fusion.result import FusionScopesResult
from scopefuse.fusion.scope_graph import ScopeGraph
from scopefuse.graph.cache import CacheTable
from scopefuse.graph.core import Node, Port, sort_topologically
from scopefuse.graph.op_schema import Attributes
from scopefuse.graph.region import Region
from scopefuse.graph.tensor_info import Array
from scopefuse.matching.binding import Definition, FormulaFunction, Match, Mismatch
from scopefuse.matching.candidates import DEFAULT_CATEGORIES, Candidate, SearchWindow
from scopefuse.matching.equivalence import EquivalenceClass, MatchResult
from scopefuse.matching.slices import list_slices
from scopefuse.scopes.patterns import Batch, ScopePattern, alternatives

if TYPE_CHECKING:
    from scopefuse.matching.tracing import Trace

# Other ops that exporters write for an anchor.
_EQUIVALENT_ANCHORS = {
    "sqrt": {"rsqrt"}, "rsqrt": {"sqrt"}, "relu": {"maximum", "clip"}, "matmul": {"gemm"},
    "exp": {"expm1"}, "expm1": {"exp"}, "log": {"log1p"}, "log1p": {"log"},
}  # fmt: skip
_MAX_SIBLING_SIZE_DIFFERENCE = 3
"""Layers that share an anchor differ at most in their affine nodes."""


_CLASSES = CacheTable[Hashable, EquivalenceClass]()
_FAMILIES = CacheTable[Hashable, list[EquivalenceClass]]()
_MAIN_GRAPHS = CacheTable[ScopePass, ScopeGraph]()
_WINDOWS = CacheTable[tuple[Node, frozenset[str]], tuple[SearchWindow, EquivalenceClass]]()


class Formula(ScopePass):
    """Created by `formula`. Calling it calls the function."""

    def __init__(
        self, function: FormulaFunction, op: str, around: Iterable[str], through: Iterable[str] | None
    ) -> None:
        self.around: Collection[str] = _to_set(around).union(
            *(_EQUIVALENT_ANCHORS.get(op, ()) for op in _to_set(around))
        )
        self.through = None if through is None else _to_set(through)
        self.needs: frozenset[str] = frozenset()
        self.keeps_shape = False
        self._definition = Definition(op, function)
        self.ops = [self._definition.op]
        self.__doc__ = function.__doc__

    @property
    def name(self) -> str:
        return self._definition.function.__name__

    def __call__(self, *arrays: object, **attrs: object) -> Any:
        return self._definition.evaluate(*arrays, **attrs)

    def further_outputs(self, function: Callable[..., list[Array]]) -> Callable[..., list[Array]]:
        """Decorate a function of the formula's arguments that returns inner tensors, in topological order.

        Where the rest of the graph uses exactly those, they become outputs of the fused op.
        """
        self._definition.optional_outputs = function
        return function

    @cached_property
    def _trace(self) -> Trace | None:
        """None if the declaration leaves nothing to infer, as for the shipped formulas."""
        signature = self._definition.signature
        signature.check_bindable()
        if self.around and self.through is not None and signature.returns_one_array:
            return None
        from scopefuse.matching.tracing import trace_formula

        return trace_formula(self._definition.function, signature)

    def run(self, graph: ScopeGraph) -> Iterator[FusionScopesResult]:
        anchors = self.find_anchors(graph)
        # Bodies without an anchor would only repeat what the main graph reports.
        if graph.run_cache[_MAIN_GRAPHS].setdefault(self, graph) is not graph and not anchors:
            return
        self._check_op_names(graph)
        trace, through, has_results = self._trace, self.through or frozenset(), False
        if trace and self.through is None:
            through = frozenset(node.op for node in graph.graph if trace.is_traversable(node))
            through |= _to_set(self.around) if trace.nonlinear_count > 1 else frozenset()
        for anchor in anchors:
            with graph.attempt(anchor):
                has_reference = anchor.semantics and anchor.semantics.op.evaluate
                require(has_reference, f"the anchor {anchor.type} has no reference implementation", at=anchor)
                search = self._match_outputs if trace and trace.output_count > 1 else self._match_output
                if match := search(anchor, through, graph):
                    siblings = self._create_sibling_results(anchor, through, graph)
                    yield from siblings or [self._create_result(*match, graph)]
                    has_results = True
        if trace and not trace.output_count and not has_results:
            reason = f"the formula raises for every sample input: {type(trace.error).__name__}: {trace.error}"
            hint = "" if self.around else "if it needs particular shapes, give `around`"
            raise Refusal(reason, hint=hint, near=not (self.around and isinstance(trace.error, Refusal)))

    def fit(self, graph: ScopeGraph, members: Iterable[Node], output: Port) -> FusionScopesResult:
        """For a pass that finds its own regions: return the result if `members` compute this formula, or refuse."""
        self._definition.signature.check_bindable()
        candidate = Candidate.from_nodes(members, output)
        if (outcome := self._definition.bind(candidate, graph)) is None:
            raise Refusal(f"the tensors do not fit the parameters of {self.ops[0].name}", at=output.node, near=False)
        return self._create_result(candidate, outcome, graph)

    def match_region(self, anchor: Node, nodes: Container[Node], graph: ScopeGraph) -> tuple[Region, Attributes]:
        """For a pass that has this formula as a part: return the largest match among `nodes`, or raise `Refusal`."""
        trace, admitted = self._trace, {"identity_n", *self.around, *(self.through or ())}

        def admits(node: Node) -> bool:
            if self.through is None:
                return node in nodes and not (trace and trace.rules_out(node))
            is_activation = node.op[:1].isupper() and len(node.operands) == 1 and "axes" not in node.arguments
            return node in nodes and (node.kind in DEFAULT_CATEGORIES or node.op in admitted or is_activation)

        mismatches: list[tuple[Candidate, Mismatch]] = []
        for candidate in list_slices(anchor, admits, self._definition.signature):
            if any(pattern.accepts_ops(candidate.members) for pattern in alternatives(self.pattern or ScopePattern())):
                match self.needs <= candidate.ops and self._definition.bind(candidate, graph):
                    case Match() as match:
                        return self._create_region(candidate, match, graph), match.attrs
                    case Mismatch() as mismatch:
                        mismatches.append((candidate, mismatch))
        if not mismatches:
            raise self._create_signature_refusal(anchor)
        candidate, mismatch = min(mismatches, key=lambda result: result[1])
        refusal = mismatch.create_refusal(candidate)
        refusal.hint = refusal.hint or f"the closest region is {', '.join(node.op for node in candidate.members)}"
        raise refusal

    def find_anchors(self, graph: ScopeGraph) -> list[Node]:
        anchors = graph.find(*self.around)
        if not self.around and (trace := self._trace) and trace.output_count:
            anchors = sort_topologically(filter(trace.is_anchor, graph.graph))
        elif "sqrt" in self.around and "pow" not in self.around:
            anchors += [node for node in graph.find("pow") if node.operands[1].facts.number in (0.5, -0.5)]
        return [node for node in anchors if node.outputs and not node.output.facts.known]

    def _check_op_names(self, graph: ScopeGraph) -> None:
        """Raise `Refusal` if `around` or `needs` rules out every region. Capitalized names may be native types."""
        unknown = {
            op for op in (*self.around, *self.needs) if op.islower() and op not in graph.ops and not graph.find(op)
        }
        for keyword, names in (
            ("needs", self.needs & unknown),
            ("around", self.around if unknown.issuperset(self.around) else ()),
        ):
            if names:
                raise Refusal(f"`{keyword}` names no known op: {sorted(names)}", hint="see ops.NEUTRAL_OPS", near=False)
        if self.around and all(op in unknown or (op in graph.ops and not graph.ops[op].evaluate) for op in self.around):
            raise Refusal(f"`around` names no op with a reference implementation: {sorted(self.around)}")

    def _create_result(self, candidate: Candidate, outcome: Match | Mismatch, graph: ScopeGraph) -> FusionScopesResult:
        if isinstance(outcome, Mismatch):
            raise outcome.create_refusal(candidate)
        return FusionScopesResult.of(self._create_region(candidate, outcome, graph), self.ops[0].name, outcome.attrs)

    def _create_region(self, candidate: Candidate, match: Match, graph: ScopeGraph) -> Region:
        return self._definition.add_optional_outputs(match.create_region(candidate), match.attrs, graph)

    def _create_signature_refusal(self, anchor: Node, boundary_ops: Sequence[str] = ()) -> Refusal:
        names = ", ".join(parameter.name for parameter in self._definition.signature.tensors)
        hint = f"the search stopped at {', '.join(boundary_ops)}; add to `through`, or give a block a `pattern`"
        reason = f"no region around {anchor.type} has the inputs of {self.ops[0].name}({names})"
        return Refusal(reason, at=anchor, hint=hint if boundary_ops else "", near=False)

    def _match_outputs(self, anchor: Node, through: frozenset[str], graph: ScopeGraph) -> MatchResult:
        """Match a formula with several outputs. Siblings are outside the window's key, so each anchor is searched."""
        window, mismatches = SearchWindow(anchor, through), []
        for first in window.list_candidates(min_size=1):
            for candidate in window.add_siblings(first, len(self._definition.signature.tensors)):
                match self.needs <= candidate.ops and self._definition.bind(candidate, graph):
                    case Match() as match:
                        return candidate, match
                    case Mismatch() as mismatch:
                        mismatches.append((candidate, mismatch))
        if not mismatches:
            raise self._create_signature_refusal(anchor)
        return min(mismatches, key=lambda result: result[1])

    def _match_output(self, anchor: Node, through: frozenset[str], graph: ScopeGraph) -> MatchResult | None:
        """Match a formula with one output. Return None if an earlier formula has matched at this anchor."""
        windows, classes = graph.stage_cache[_WINDOWS], graph.stage_cache[_CLASSES]
        if (anchor, through) not in windows:
            window = SearchWindow(anchor, through)
            if (group := classes.get(key := window.compute_key())) is None:
                group = classes[key] = EquivalenceClass(window, graph.stage_cache[_FAMILIES])
            windows[anchor, through] = window, group
        window, group = windows[anchor, through]
        if self._definition not in group.results:
            group.results[self._definition] = self._predict_or_search(group, graph)
        if result := group.results[self._definition]:
            return group.map_candidate(result[0], window), result[1]
        if not group.largest_match:
            raise self._create_signature_refusal(anchor, () if self.keeps_shape else group.boundary_ops)
        return None

    def _create_sibling_results(
        self, anchor: Node, through: frozenset[str], graph: ScopeGraph
    ) -> list[FusionScopesResult]:
        """Return a result for each layer at `anchor` if there are several, as for norms that share statistics."""
        if (searched := graph.stage_cache[_WINDOWS].get((anchor, through))) is None:
            return []
        window, group = searched
        if self._definition not in group.siblings:
            group.siblings[self._definition] = self._find_siblings(group, graph)
        matches = ((group.map_candidate(each, window), match) for each, match in group.siblings[self._definition])
        return [FusionScopesResult.of(match.create_region(c), self.ops[0].name, match.attrs) for c, match in matches]

    def _find_siblings(self, group: EquivalenceClass, graph: ScopeGraph) -> list[tuple[Candidate, Match]]:
        first, match = group.results.get(self._definition) or (None, None)
        if not (first and isinstance(match, Match) and first.extra_live_out_count):
            return []
        matches = [(first, match)]
        for candidate in group.candidates:
            is_similar = abs(len(candidate.members) - len(first.members)) <= _MAX_SIBLING_SIZE_DIFFERENCE
            if not is_similar or not self._may_match(candidate):
                continue
            if any(c.output.node in candidate.members or candidate.output.node in c.members for c, _ in matches):
                continue
            if isinstance(outcome := self._definition.bind(candidate, graph), Match):
                matches.append((candidate, outcome))
        return matches if len(matches) > 1 else []

    def _may_match(self, candidate: Candidate) -> bool:
        return self.needs <= candidate.ops and (candidate.keeps_shape or not self.keeps_shape)

    def _predict_or_search(self, group: EquivalenceClass, graph: ScopeGraph) -> MatchResult | None:
        for result in group.predict_results(self._definition):
            with suppress(Refusal):
                if result and isinstance(match := result[1], Match):
                    verify_once(graph, match.create_region(result[0]), self._definition.op, match.attrs)
                    group.largest_match = len(result[0].members)
                return result
        return self._search(group, graph)

    def _search(self, group: EquivalenceClass, graph: ScopeGraph) -> MatchResult | None:
        """A constant with one element is bound to a weight only if nothing else matches."""
        result = self._find_best_match(group, group.candidates, graph, scalars=False)
        signature = self._definition.signature
        if group.largest_match or len(signature.tensors) == 1:
            return result
        scalings = group.scalar_multiplications
        candidates = [c for c in group.candidates if signature.needs_weights or not scalings.isdisjoint(c.members)]
        scalar_result = self._find_best_match(group, candidates, graph, scalars=True)
        return scalar_result if group.largest_match else result

    def _find_best_match(
        self, group: EquivalenceClass, candidates: list[Candidate], graph: ScopeGraph, *, scalars: bool
    ) -> MatchResult | None:
        """Return the largest matching candidate, unless a smaller one leaves fewer tensors to be computed twice."""
        best: tuple[Candidate, Match] | None = None
        mismatches: list[tuple[Candidate, Mismatch]] = []
        for candidate in candidates:
            # All candidates contain the anchor, so one no larger than an earlier pass's match would lose to it.
            if len(candidate.members) <= group.largest_match or (best and not best[0].extra_live_out_count):
                break
            has_fewer_live_outs = best is None or candidate.extra_live_out_count < best[0].extra_live_out_count
            if has_fewer_live_outs and self._may_match(candidate):
                match self._definition.bind(candidate, graph, scalars=scalars):
                    case Match() as match:
                        best = candidate, match
                    case Mismatch() as mismatch:
                        mismatches.append((candidate, mismatch))
        if best is None:
            return min(mismatches, key=lambda result: result[1], default=None)
        group.largest_match = len(best[0].members)
        return best


class BlockFormula(BlockPass, Formula):
    """A formula with a `pattern`. Its candidates are slices of a scope, which may contain any op with a reference."""

    def find_anchors(self, graph: ScopeGraph) -> list[Node]:
        self._definition.signature.check_bindable()
        is_anchored = self.around or all(pattern.required_ops for pattern in alternatives(self.pattern))
        return BlockPass.find_anchors(self, graph) if is_anchored else Formula.find_anchors(self, graph)

    def match(self, anchor: Node, nodes: Container[Node], graph: ScopeGraph) -> FusionScopesResult:
        region, attrs = self.match_region(anchor, nodes, graph)
        return FusionScopesResult.of(region, self.ops[0].name, attrs)


def _to_set(ops: Iterable[str]) -> frozenset[str]:
    return frozenset([ops] if isinstance(ops, str) else ops)


def formula(
    op: str,
    *,
    around: Collection[str] = (),
    through: Collection[str] | None = None,
    needs: Collection[str] = (),
    pattern: Batch = (),
    keeps_shape: bool = False,
    stage: int | None = None,
    enabled: bool = True,
    overrides: bool = False,
    overridable: bool = False,
    targets: Collection[str] | None = None,
) -> Callable[[FormulaFunction], Formula]:
    """Create a pass that fuses each region that computes the decorated function into one op of type `op`.

    The search starts at the ops in `around`, one of which every decomposition must contain. It traverses elementwise
    ops, reductions, reshapes and the ops in `through`. Either is inferred by tracing the function if it is omitted.
    A candidate must contain all the ops in `needs`. `keeps_shape` declares that the result has the shape of an input,
    which rules out many candidates. The function returns an array, or a tuple or list of arrays, and may call
    `require` to reject its arguments.

    With a `pattern`, the formula is a block: the search is bounded by the scopes that match, and a candidate must have
    the pattern's numbers of ops. The default `stage` is then that of a `BlockPass` rather than 0.
    """

    def decorate(function: FormulaFunction) -> Formula:
        result = (BlockFormula if pattern else Formula)(function, op, around, through)
        result.pattern, result.overridable = pattern, overridable
        result.needs, result.targets = _to_set(needs), targets
        result.stage = result.stage if stage is None else stage
        result.keeps_shape, result.enabled, result.overrides = keeps_shape, enabled, overrides
        return result

    return decorate
