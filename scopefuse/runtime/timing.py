"""Timing models side by side. Each has a process of its own, and they take turns, so that noise affects all alike."""

import math
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from scopefuse.errors import ScopefuseError, truncate_message
from scopefuse.fusion.model import Model
from scopefuse.graph.tensor_info import TensorInfo
from scopefuse.runtime.comparison import list_data_outputs, measure_difference, save_model
from scopefuse.runtime.sessions import (
    Feed,
    InputSpecs,
    LoadOptions,
    Outputs,
    create_tensor_infos,
    import_runtime,
    load_model,
)
from scopefuse.runtime.worker import RunError, Worker
from scopefuse.runtime.workload import Workload, strip_port

_MIN_ROUND_SECONDS = 0.02
"""A fast model runs repeatedly in its turn, since the first run after another process has cold caches."""


@dataclass(frozen=True)
class Measurement:
    name: str
    latencies: Sequence[float]
    """The seconds that one run took, in each round."""
    speedup: float
    """The median, over the rounds, of the first model's latency over this one's."""
    peak_memory: int | None
    """The bytes by which loading and running the model raised the process's peak resident memory, if that is known."""
    session_creation: float
    """In seconds, without importing the runtime."""
    difference: float | None
    """The largest difference from the first model's outputs, or None if their names do not correspond."""
    input_shapes: Mapping[str, tuple[int, ...]]

    @property
    def latency(self) -> float:
        return statistics.median(self.latencies)

    @property
    def spread(self) -> float:
        """Half the interquartile range of the latencies, relative to their median."""
        low, _, high = statistics.quantiles(self.latencies)
        return (high - low) / 2 / self.latency


class TimedSession:
    """A model that is loaded in a worker of its own."""

    def __init__(self, name: str, worker: Worker, options: LoadOptions) -> None:
        self.name = name
        self._worker, self._options = worker, options
        self._run_count = 1
        specs, self.creation_seconds, self._baseline_memory = self._call("does not load", _load_timed)
        self.inputs = create_tensor_infos(specs)

    def set_feed(self, feed: Feed) -> Outputs:
        """Keep the arrays of `feed` that the model reads for the timed runs, warm up, and return the outputs."""
        if missing := [name for name in self.inputs if strip_port(name) not in feed]:
            raise ScopefuseError(f"{self.name} has the input {missing[0]}, which the first model does not have")
        arrays = {name: feed[strip_port(name)] for name in self.inputs}
        shapes = truncate_message(format_shapes({name: array.shape for name, array in arrays.items()}))
        outputs = self._call(f"does not run on {shapes}", partial(_warm_up, arrays))
        self._run_count = 1
        self._run_count = min(math.ceil(_MIN_ROUND_SECONDS / self.time_round()), 1000)
        return {strip_port(name): value for name, value in outputs.items()}

    def time_round(self) -> float:
        return self._call("does not run repeatedly", partial(_time_runs, self._run_count))

    def get_peak_memory(self) -> int | None:
        peak = self._call("has terminated", _read_peak_memory)
        return None if peak is None or self._baseline_memory is None else peak - self._baseline_memory

    def _call[T](self, failure: str, function: Callable[[LoadOptions], T]) -> T:
        try:
            return self._worker.run(partial(function, self._options))
        except RunError as error:
            raise type(error)(f"{self.name} {failure}: {error}") from error


@contextmanager
def open_timed_session(
    name: str, model: Model, workload: Workload, path: Path | None = None, directory: Path | None = None
) -> Iterator[TimedSession]:
    """Load a finished model from `path`, or from a temporary copy under `directory`."""
    with ExitStack() as stack:
        # The runtimes' loaders are selected by suffix, and read only binary files.
        if not (path and (path.is_dir() or path.suffix == model.suffix == ".onnx")):
            temporary = stack.enter_context(TemporaryDirectory(prefix=".scopefuse-", dir=directory))
            path = save_model(model, Path(temporary, "model"))
        options = LoadOptions(
            path, list_data_outputs(model.main), True, workload.provider, workload.threads, spins=True
        )
        stack.callback((worker := Worker()).stop)
        yield TimedSession(name, worker, options)


def find_valid_feed(session: TimedSession, model: Model, workload: Workload) -> tuple[Feed, Outputs]:
    """Return the first feed of `workload` that the session of `model` accepts, and the outputs for it."""
    ports = {strip_port(node.output.name or node.name): node.output for node in model.main.inputs}
    inputs: dict[str, TensorInfo] = {strip_port(name): info for name, info in session.inputs.items()}
    inputs |= {name: port.facts for name, port in ports.items() if name in inputs}
    errors = []
    for feed in workload.enumerate_feeds(inputs, ports):
        try:
            return feed, session.set_feed(feed)
        except RunError as error:
            errors.append(error)
    raise ScopefuseError(f"{errors[0]}; give valid sizes, shapes or inputs")


def time_rounds(sessions: Sequence[TimedSession], duration: float, min_round_count: int = 5) -> list[list[float]]:
    """Return each session's latency in each round. The order of their turns rotates."""
    latencies: list[list[float]] = [[] for _ in sessions]
    deadline = time.monotonic() + duration * len(sessions)
    while (round_index := len(latencies[0])) < min_round_count or time.monotonic() < deadline:
        for offset in range(len(sessions)):
            index = (round_index + offset) % len(sessions)
            latencies[index].append(sessions[index].time_round())
    return latencies


def compute_speedups(baseline: Sequence[float], latencies: Sequence[float]) -> list[float]:
    return [first / second for first, second in zip(baseline, latencies, strict=True)]


def measure_models(models: Sequence[tuple[Model, Path | None]], workload: Workload) -> list[Measurement]:
    """Time models on a feed for the first. Each is given with the path that it was read from, if any."""
    with ExitStack() as stack:
        sessions = [
            stack.enter_context(open_timed_session(str(path or f"model {number}"), model, workload, path))
            for number, (model, path) in enumerate(models, 1)
        ]
        feed, expected = find_valid_feed(sessions[0], models[0][0], workload)
        differences = [0.0, *(_find_largest_difference(expected, session.set_feed(feed)) for session in sessions[1:])]
        latencies = time_rounds(sessions, workload.duration)
        shapes = {name: array.shape for name, array in feed.items()}
        return [
            Measurement(
                name=session.name,
                latencies=rounds,
                speedup=statistics.median(compute_speedups(latencies[0], rounds)),
                peak_memory=session.get_peak_memory(),
                session_creation=session.creation_seconds,
                difference=difference,
                input_shapes=shapes,
            )
            for session, rounds, difference in zip(sessions, latencies, differences, strict=True)
        ]


def _find_largest_difference(expected: Outputs, actual: Outputs) -> float | None:
    pairs = [(value, actual[name]) for name, value in expected.items() if name in actual]
    if not pairs and len(expected) == len(actual) == 1:
        pairs = list(zip(expected.values(), actual.values(), strict=True))
    return max((measure_difference(*pair, (0.0, 0.0), 0.0)[0] for pair in pairs), default=None)


def format_shapes(shapes: Mapping[str, Sequence[int]]) -> str:
    """Inputs whose names differ only in numbers, and that have one shape, are listed once."""
    groups: dict[tuple[str, tuple[int, ...]], list[str]] = {}
    for name, shape in shapes.items():
        groups.setdefault((re.sub(r"\d+", "*", name), tuple(shape)), []).append(name)
    return ", ".join(f"{glob if names[1:] else names[0]}{list(shape)}" for (glob, shape), names in groups.items())


# The rest runs in the workers.

_feed: Feed = {}


def _load_timed(options: LoadOptions) -> tuple[InputSpecs, float, int | None]:
    import_runtime("onnxruntime" if options.path.suffix == ".onnx" else "tensorflow")
    baseline_memory, start = _read_peak_memory(options), time.perf_counter()
    return load_model(options).inputs, time.perf_counter() - start, baseline_memory


def _warm_up(feed: Feed, options: LoadOptions) -> Outputs:
    global _feed
    _feed = feed
    return load_model(options).run(feed)


def _time_runs(run_count: int, options: LoadOptions) -> float:
    run, durations = load_model(options).run, []
    for _ in range(run_count):
        start = time.perf_counter()
        run(_feed)
        durations.append(time.perf_counter() - start)
    return statistics.median(durations)


def _read_peak_memory(_: LoadOptions) -> int | None:
    # On Linux, getrusage starts from the peak of the parent process.
    with suppress(OSError):
        if match := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text("utf-8")):
            return int(match[1]) * 1024
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return None
