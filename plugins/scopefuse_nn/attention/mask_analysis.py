"""Reducing an attention mask to a conjunction of known terms. The proof is symbolic, and holds for all sizes."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from scopefuse import (
    Assumption,
    CacheTable,
    Dim,
    OnnxBuilder,
    Port,
    Refusal,
    Size,
    breadth_first,
    find_nodes_between,
    resolve_dim,
    unify_dims,
)
from scopefuse_nn.attention.definition import BATCH, KEYS, QUERIES
from scopefuse_nn.attention.inequalities import implies, negate
from scopefuse_nn.attention.layouts import filter_letters, split_axes
from scopefuse_nn.attention.masking import VANISHING_FILL, Step
from scopefuse_nn.attention.symbolic_evaluation import SymbolicEvaluator
from scopefuse_nn.attention.symbolic_values import Case, Comparison, Irreducible, Predicate


@dataclass(frozen=True)
class KeyPadding:
    """Key s of sample b is kept where `comparison(source[b, s], threshold) == is_kept_if`."""

    source: Port
    """Has a batch axis, then a key axis, and any others of size 1. Either axis may be longer than the layer's."""
    key_axis: int
    comparison: Comparison
    threshold: float
    is_kept_if: bool
    assumption: Assumption | None
    """What the user has promised about the kept keys."""
    broadcasts: bool
    """Whether the graph accepts a key axis of size 1 for any number of keys."""
    sizes_band: bool
    """Whether the graph then broadcasts the band's first column too."""
    offsets_band: bool
    """Whether the graph then takes the queries' positions from that size too, and not from the cache."""


@dataclass(frozen=True)
class MaskTerms:
    """Query t sees key s where `lower <= s - t <= upper` and the key is not padding. None is no bound."""

    lower: Size | None
    upper: Size | None
    padding: KeyPadding | None
    fill: float
    """What the step adds to, or writes over, the other scores."""
    is_causal: bool
    """Whether the last query sees the last key, and no query sees a key after its own."""

    @property
    def window(self) -> int | None:
        """How many keys a causal query sees, its own included."""
        width = None if self.lower is None or self.upper is None else self.upper - self.lower + 1
        return width if self.is_causal and isinstance(width, int) else None

    @property
    def is_padded(self) -> bool:
        return self.padding is not None and self.padding.assumption != "ones"

    @property
    def keeps_all(self) -> bool:
        is_banded = self.lower is not None or self.upper is not None
        return not is_banded and not self.is_padded


class MaskAnalysis:
    """Analyzes the masks of the layers whose scores have these sizes, by letter."""

    def __init__(self, b: OnnxBuilder, sizes: Mapping[str, Size]) -> None:
        self._b, self._sizes = b, sizes
        self._variables = {letter: Dim.fresh(letter) for letter in sizes}
        self._batch, self._query, self._key = (self._variables.get(role[0], 0) for role in (BATCH, QUERIES, KEYS))
        extents = {self._variables[letter]: size for letter, size in sizes.items()}
        self._evaluator = SymbolicEvaluator(b, extents, self._key)
        self._terms: dict[Step, MaskTerms | None] = {}

    def analyze(self, step: Step) -> MaskTerms | None:
        if step not in self._terms:
            try:
                self._terms[step] = self._reduce(step)
            except Irreducible, Refusal:
                self._terms[step] = None
        return self._terms[step]

    def _reduce(self, step: Step) -> MaskTerms:
        kept, masked, fill = self._partition_cases(step)
        literals = frozenset.intersection(*(case.literals for case in kept))
        upper, lower = (self._find_bound(kept, masked, sign) for sign in (1, -1))
        offset = self._key - self._query
        band = [sign * (bound - offset) for bound, sign in ((upper, 1), (lower, -1)) if bound is not None]
        terms = Case(0, frozenset(band), literals)
        if len(literals) > 1 or any(self._evaluator.is_feasible(case.restrict(terms)) for case in masked):
            raise Irreducible
        assert step.mask
        padding = next((self._describe_padding(step.mask, *literal) for literal in literals), None)
        last_offset = resolve_dim(self._sizes[KEYS[0]] - self._sizes.get(QUERIES[0], 1))
        if QUERIES[0] not in self._sizes and upper is None:
            return MaskTerms(lower, None if lower is None else last_offset, padding, fill, is_causal=True)
        return MaskTerms(lower, upper, padding, fill, is_causal=upper == last_offset)

    def _partition_cases(self, step: Step) -> tuple[list[Case], list[Case], float]:
        """Return the cases that keep a score, those that mask it, and the fill."""
        if not step.mask or step.name not in ("add", "keep", "drop") or KEYS[0] not in self._sizes:
            raise Irreducible
        cases = self._evaluator.evaluate(step.mask, tuple(map(self._create_index, split_axes(step.layout))))
        kept = [case for case in cases if (case.value == 0) != (step.name == "keep")]
        masked = [case for case in cases if case not in kept]
        numbers = [case.value for case in masked if isinstance(case.value, int | float)]
        fills = {number * step.value for number in numbers} if step.name == "add" else {step.value}
        if not kept or len(numbers) < len(masked) or len(fills) > 1 or not all(x <= VANISHING_FILL for x in fills):
            raise Irreducible
        return kept, masked, max(fills, default=-math.inf)

    def _create_index(self, word: str) -> Size:
        index: Size = 0
        for letter in word:
            if letter not in self._sizes:
                raise Irreducible
            index = index * resolve_dim(self._sizes[letter]) + self._variables[letter]
        return index

    def _find_bound(self, kept: Sequence[Case], masked: Sequence[Case], sign: int) -> Size | None:
        """Return the tightest upper (`sign` 1) or lower (-1) bound on s - t over the kept scores."""
        offset, domain = self._key - self._query, self._evaluator.domain
        indices = {symbol for variable in self._variables.values() for symbol in variable.symbols}
        tightest = None
        for inequality in {each for case in (*kept, *masked) for each in case.inequalities}:
            for candidate in (inequality, negate(inequality)):
                bound = sign * candidate + offset
                is_bound = isinstance(bound, int) or indices.isdisjoint(bound.symbols)
                premises = domain if tightest is None else [sign * (tightest - offset)]
                is_tighter = is_bound and not implies(premises, candidate)
                if is_tighter and all(implies(domain | case.inequalities, candidate) for case in kept):
                    tightest = bound
        return tightest

    def _describe_padding(self, mask: Port, predicate: Predicate, is_kept_if: bool) -> KeyPadding:
        source, index, comparison, threshold = predicate
        axes = [axis for axis, each in enumerate(index) if each != 0 or source.shape[axis] != 1]
        if [index[axis] for axis in axes] not in ([self._batch, self._key], [self._key]) or threshold % 1:
            raise Irreducible
        length = source.shape[axes[-1]]
        is_gathered = any(node.op.startswith("gather") for node in find_nodes_between([source], [mask]))
        upstream = breadth_first([mask], lambda port: [] if port is source or port.facts.known else port.node.operands)
        ranges = (port for port in upstream if port.node.op == "range" and port.shape == (length,))
        is_other_size = length != self._sizes[KEYS[0]] and not isinstance(length, int) and not is_gathered
        sizes_band = is_other_size and any((self._key,) in self._evaluator.list_evaluated_indices(p) for p in ranges)
        offsets_band = is_other_size and _is_offset_by(length, upstream)
        # Test inputs then get a mask that fits the layer.
        unify_dims(length, self._sizes[KEYS[0]])
        if len(axes) == 2:
            unify_dims(source.shape[axes[0]], self._sizes.get(BATCH[0], 1))
        is_promise_useful = not is_kept_if and axes[-1] == source.rank - 1
        assumption = None if not is_promise_useful else self._b.graph.assumptions.get(source)
        broadcasting = not is_gathered, sizes_band, offsets_band
        return KeyPadding(source, axes[-1], comparison, threshold, is_kept_if, assumption, *broadcasting)


def _is_offset_by(length: Size, tensors: Iterable[Port]) -> bool:
    """Return whether one of `tensors` is computed from a difference such as `length - query_count`."""
    inputs = (port for tensor in tensors for port in (tensor, *tensor.node.inputs) if port)
    sizes = (size for port in inputs if port.facts.value is not None for size in port.facts.value.flat)
    symbols = set(length.symbols) if isinstance(length, Dim) else set()
    return any(isinstance(size, Dim) and symbols < set(size.symbols) for size in sizes)


_ANALYSES = CacheTable[Hashable, MaskAnalysis]()


def analyze_mask(b: OnnxBuilder, step: Step, sizes: Mapping[str, Size]) -> MaskTerms | None:
    """Return the terms of a step's mask, or None if it stays a tensor. `sizes` is from `operands.get_score_sizes`."""
    if any(len(filter_letters(role, "".join(sizes))) > 1 for role in (BATCH, QUERIES, KEYS)):
        return None
    if (key := tuple(sizes.items())) not in b.cache[_ANALYSES]:
        b.cache[_ANALYSES][key] = MaskAnalysis(b, sizes)
    return b.cache[_ANALYSES][key].analyze(step)


def declare_mask_terms(b: OnnxBuilder, mask: Port, terms: MaskTerms) -> None:
    """Call this when a lowering uses `terms` in place of `mask`. It is then verified with the mask's own nodes."""
    b.derive_input(mask, [terms.padding.source] if terms.padding else [])
