"""Choosing among the exact forms of each class of layer, by timing the whole model with each.

A layer on its own would mislead: the runtime fuses across its boundary, and layers share masks and tables.
"""

import statistics
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from scopefuse.backend.choices import ORIGINAL
from scopefuse.fusion.fused_node import Fusion
from scopefuse.fusion.model import Model
from scopefuse.fusion.pipeline import Progress
from scopefuse.graph.tensor_info import TensorInfo
from scopefuse.report.records import TuningRecord
from scopefuse.runtime.comparison import get_tolerances, measure_difference
from scopefuse.runtime.sessions import Feed, Outputs
from scopefuse.runtime.timing import TimedSession, compute_speedups, find_valid_feed, open_timed_session, time_rounds
from scopefuse.runtime.worker import RunError
from scopefuse.runtime.workload import Workload

type Choices = Mapping[str, str]
"""The name of a lowering, by the name of a result."""
type Lower = Callable[[Choices], tuple[Model, Sequence[Fusion]]]
"""Fuses the model again, with these choices."""

_MIN_ROUND_COUNT = 9
# An alternative has to be this much faster in three rounds of four. Two processes of one model differ by less.
_MIN_SPEEDUP = 1.01


@dataclass
class _Variant:
    choices: Choices
    fusions: Sequence[Fusion]
    session: TimedSession
    resources: ExitStack
    """Its worker and its files."""


class Tuner:
    """Changes one class at a time, and keeps a change that makes the model faster."""

    def __init__(self, lower: Lower, workload: Workload, directory: Path | None, progress: Progress) -> None:
        self._lower, self._workload, self._directory, self._progress = lower, workload, directory, progress
        self._feed: Feed = {}
        self._expected: Outputs = {}
        self._tolerances = (0.0, 0.0)

    def run(self, original: Model, choices: Choices) -> tuple[Choices, list[TuningRecord]]:
        """Return `choices` with those for the other results that are faster than their defaults, and the timings."""
        model, fusions = self._lower(choices)
        visited = set(choices)
        if not _find_next_class(fusions, visited):
            return choices, []
        # A fused model may accept sizes that the original rejects, and that the other alternatives would reject too.
        original.finish()
        with open_timed_session("the original model", original, self._workload, directory=self._directory) as session:
            self._feed, _ = find_valid_feed(session, original, self._workload)
        self._best = self._load("the fused model", model, fusions, choices)
        records = []
        try:
            self._expected = self._best.session.set_feed(self._feed)
            self._tolerances = get_tolerances(original)
            # A block that goes back to its original nodes reveals the layers inside it.
            while members := _find_next_class(self._best.fusions, visited):
                visited.update(fusion.result.name for fusion in members)
                records.append(self._tune_class(members))
        finally:
            self._best.resources.close()
        return self._best.choices, records

    def _tune_class(self, members: Sequence[Fusion]) -> TuningRecord:
        first, names = members[0], [fusion.result.name for fusion in members]
        record = TuningRecord(op=first.result.op, results=names, default=first.lowering, chosen=first.lowering)
        for alternative in (*first.alternatives, ORIGINAL):
            self._progress(f"timing {first.result.op} as {alternative}")
            try:
                self._try_alternative(record, alternative)
            except RunError as error:
                record.rejected[alternative] = str(error)
        return record

    def _try_alternative(self, record: TuningRecord, alternative: str) -> None:
        choices = {**self._best.choices, **dict.fromkeys(record.results, alternative)}
        model, fusions = self._lower(choices)
        for fusion in fusions:
            is_applied = fusion.lowering == alternative and not fusion.unverified
            if fusion.result.name in record.results and alternative != ORIGINAL and not is_applied:
                record.rejected[alternative] = fusion.note or f"it is unverified: {fusion.unverified}"
                return
        variant = self._load("it", model, fusions, choices)
        try:
            outputs = variant.session.set_feed(self._feed)
            for name, expected in self._expected.items():
                if not measure_difference(expected, outputs[name], self._tolerances, 0.0)[1]:
                    record.rejected[alternative] = f"it changes the output {name} in the runtime"
                    return
            latencies = time_rounds([self._best.session, variant.session], self._workload.duration, _MIN_ROUND_COUNT)
            lower_quartile, median, _ = statistics.quantiles(compute_speedups(*latencies))
            record.speedups[alternative] = round(median * record.speedups.get(record.chosen, 1.0), 4)
            if lower_quartile > _MIN_SPEEDUP:
                self._best, variant, record.chosen = variant, self._best, alternative
        finally:
            variant.resources.close()

    def _load(self, name: str, model: Model, fusions: Sequence[Fusion], choices: Choices) -> _Variant:
        resources = ExitStack()
        session = resources.enter_context(open_timed_session(name, model, self._workload, directory=self._directory))
        return _Variant(choices, fusions, session, resources)


def _find_next_class(fusions: Sequence[Fusion], visited: set[str]) -> list[Fusion]:
    """Return the largest group of lowered results that are not `visited`, and have one type, form and signature."""
    classes: dict[Hashable, list[Fusion]] = {}
    for fusion in fusions:
        if fusion.lowering and fusion.result.name not in visited:
            shapes = tuple(_get_static_signature(port.facts) for port in fusion.region.inputs if port)
            classes.setdefault((fusion.result.op, repr(fusion.result.attrs), fusion.lowering, shapes), []).append(
                fusion
            )
    return max(classes.values(), key=lambda group: sum(len(fusion.region.members) for fusion in group), default=[])


def _get_static_signature(info: TensorInfo) -> Hashable:
    """Equal layers may have distinct symbols for their dynamic dimensions."""
    return info.dtype, tuple(size if isinstance(size, int) else None for size in info.shape or ())
