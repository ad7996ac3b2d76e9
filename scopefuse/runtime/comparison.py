"""The original against the fused model, in the real runtime."""

import math
import pickle
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from scopefuse.errors import ScopefuseError
from scopefuse.fusion.model import Model
from scopefuse.graph.assumptions import Assumption, satisfy_assumptions
from scopefuse.graph.core import Graph, Port
from scopefuse.graph.tensor_info import TensorInfo
from scopefuse.runtime.loading import open_session
from scopefuse.runtime.samples import FeedGenerator, load_feed, perturb_feed
from scopefuse.runtime.sessions import Feed, Outputs, Session, Value
from scopefuse.runtime.worker import RunError

type Inputs = Feed | str | PathLike[str] | None
"""Arrays by name, an .npz file, or None for generated inputs."""

# Kernels sum in another order than the ops that they replace. Relative to the element, and to the largest one.
_TOLERANCES = {"float16": (1e-2, 1e-2), "bfloat16": (5e-2, 5e-2), "float32": (1e-3, 1e-4), "float64": (1e-7, 1e-9)}
# An edge case may be ill-conditioned. It may differ by this multiple of the effect of rounding on the original.
_ROUNDING_FACTOR = 8
_PERTURBATION_COUNT = 4
_QUANTIZED_PERTURBATION_COUNT = 32  # few perturbations cross a threshold of a quantizer
_QUANTIZING_OPS = ("quantize", "dynamic_quantize", "projection")  # the last may quantize its input inside the kernel


@dataclass(frozen=True)
class Difference:
    output: str
    largest: float
    """On the first feed that is not acceptable, or else on the regular one."""
    acceptable: bool
    condition: str = ""
    """The inputs and the session for which it is not acceptable."""


class _Case(NamedTuple):
    description: str
    feed: Feed
    expected: Outputs
    is_edge_case: bool = False


def compare(original: Model, fused: Model, inputs: Inputs = None) -> list[Difference]:
    """Return the difference of each output. `original` is a model that was read and not fused."""
    outputs = list_data_outputs(original.main)
    known = {node.output.name or node.name: node.output.facts for node in original.main.inputs}
    original.finish()
    with TemporaryDirectory() as directory:
        reference = Session(save_model(original, Path(directory, "original")), outputs)
        candidate = open_session(fused, Path(directory, "fused"), outputs)
        return Comparison(original, reference, candidate, fused.main.assumptions).run(known, inputs)


def run_model(model: Model, inputs: Feed | str | PathLike[str]) -> Outputs:
    """Return the outputs of a finished model, by name."""
    with TemporaryDirectory() as directory:
        session = open_session(model, Path(directory, "fused"), list_data_outputs(model.main))
        try:
            return session.run(load_feed(inputs))
        except RunError as error:
            raise ScopefuseError(f"{session} does not run on the given inputs: {error}") from error
        finally:
            session.unload()


def save_model(model: Model, stem: Path) -> Path:
    model.save(path := stem.with_suffix(model.suffix))
    return path


def list_data_outputs(graph: Graph) -> list[str]:
    """Return the outputs that depend on a placeholder. A TensorFlow graph's others initialize and save variables."""
    reachable = {node for node in graph.inputs if node.type == "Placeholder"}
    for node in graph.sorted():
        if not reachable.isdisjoint(node.producers):
            reachable.add(node)
    ports = (port for port in graph.outputs if port.node in reachable and port.dtype != "resource")
    return list(dict.fromkeys(map(repr, ports)))


def get_tolerances(model: Model) -> tuple[float, float]:
    """Inner tensors of a half-precision model round coarsely, even if its outputs are float32."""
    dtypes = {port.dtype or "" for graph in model.graphs() for node in graph for port in node.outputs}
    return max(_TOLERANCES.get(dtype, _TOLERANCES["float64"]) for dtype in dtypes)


def _quantizes_activations(model: Model) -> bool:
    """A quantizer turns a rounding error near one of its thresholds into a whole step."""
    return any(
        node.op in _QUANTIZING_OPS and not node.output.facts.weight for graph in model.graphs() for node in graph
    )


class Comparison:
    """Only one model is loaded at a time, and the original's outputs wait in files beside it."""

    def __init__(
        self, original: Model, reference: Session, candidate: Session, assumptions: Mapping[Port, Assumption] = {}
    ) -> None:
        self._reference, self._candidate = reference, candidate
        self._tensors = {port.facts for graph in original.graphs() for node in graph for port in node.outputs}
        self._tolerances = get_tolerances(original)
        self._is_discontinuous = _quantizes_activations(original)
        self._assumptions = {port.name: assumption for port, assumption in assumptions.items()}
        self._timeout = 0.0

    def run(self, known_inputs: Mapping[str, TensorInfo], inputs: Inputs) -> list[Difference]:
        """`known_inputs` refines the runtime's declarations. Raises if only the fused model fails to run."""
        feed = None if inputs is None else load_feed(inputs)
        try:
            declared = self._load_reference()
            files: list[Path] = []
            for case in self._record_cases({name: known_inputs.get(name, declared[name]) for name in declared}, feed):
                files.append(self._reference.path.with_name(f"case{len(files)}"))
                files[-1].write_bytes(pickle.dumps(case))
            return self._compare_cases(files)
        finally:
            self._reference.unload()
            self._candidate.unload()

    def _load_reference(self) -> dict[str, TensorInfo]:
        try:
            return self._reference.get_inputs()
        except ScopefuseError as error:
            if "Op type not registered" not in str(error) or "tensorflow" not in sys.modules:
                raise
        # The caller may have loaded a library of custom ops, which a child process does not have.
        self._reference = replace(self._reference, in_process=True)
        self._candidate = replace(self._candidate, in_process=self._candidate.path.suffix != ".onnx")
        return self._reference.get_inputs()

    def _record_cases(self, inputs: Mapping[str, TensorInfo], feed: Feed | None) -> Iterator[_Case]:
        """Yield the regular case, then each edge case that the original accepts."""
        generator = FeedGenerator(inputs if feed is None else {}, self._tensors)
        errors = []
        for sizes in generator.enumerate_sizes():
            try:
                regular = (
                    satisfy_assumptions(self._assumptions, generator.generate_feed(sizes)) if feed is None else feed
                )
                yield self._record_regular_case("random inputs" if feed is None else "the given inputs", regular)
                break
            except RunError as error:
                errors.append(error)
        else:
            raise ScopefuseError(f"{self._reference} does not run: {errors[0]}; give valid inputs in an .npz file")
        for description, generated in generator.generate_edge_cases(sizes):
            edge_feed = satisfy_assumptions(self._assumptions, generated)
            with suppress(RunError):
                yield _Case(description, edge_feed, self._reference.run(edge_feed, self._timeout), is_edge_case=True)

    def _record_regular_case(self, description: str, feed: Feed) -> _Case:
        start = time.monotonic()
        case = _Case(description, feed, self._reference.run(feed))
        self._timeout = 30 + 20 * (time.monotonic() - start)
        if not all(difference.acceptable for difference in self._measure(case.expected, self._reference.run(feed))):
            raise ScopefuseError("the original gives other outputs on every run, so it cannot be compared")
        return case

    def _compare_cases(self, files: Sequence[Path]) -> list[Difference]:
        differences: dict[str, Difference] = {}
        for optimize in (False,) if self._candidate.path.is_dir() else (False, True):
            session = replace(self._candidate, optimize=optimize)
            suspects = []
            for file in files:
                case: _Case = pickle.loads(file.read_bytes())
                if (actual := self._run_candidate(session, case)) is None:
                    continue
                measured = self._measure(case.expected, actual)
                differences = differences or {d.output: replace(d, acceptable=True) for d in measured}
                if not all(difference.acceptable for difference in measured):
                    suspects.append(file.with_suffix(".actual"))
                    suspects[-1].write_bytes(pickle.dumps((case, actual)))
            for file in suspects:
                case, actual = pickle.loads(file.read_bytes())
                condition = f"on {case.description}{' in a default session' * optimize}"
                for difference in self._reassess(case, actual, optimize=optimize):
                    if not difference.acceptable and differences[difference.output].acceptable:
                        differences[difference.output] = replace(difference, condition=condition)
            if not all(difference.acceptable for difference in differences.values()):
                break
        return list(differences.values())

    def _run_candidate(self, session: Session, case: _Case) -> Outputs | None:
        """Return None for a failure that is allowed."""
        is_empty = case.is_edge_case and any(map(_is_empty, case.feed.values()))
        try:
            outputs = session.run(case.feed, self._timeout)
        except ScopefuseError as error:
            if type(error) is RunError and is_empty:
                return None  # A kernel may reject an empty batch or sequence, but it may not abort.
            if session.optimize and self._run_optimized_reference(case.feed) is None:
                return None
            if isinstance(error, RunError):
                raise ScopefuseError(f"{session} does not run on {case.description}: {error}") from error
            raise
        # A loop that runs zero times cannot know the other dimensions of the empty tensor that it stacks.
        return outputs | {n: x for n, x in case.expected.items() if is_empty and _is_empty(x) and _is_empty(outputs[n])}

    def _run_optimized_reference(self, feed: Feed) -> Outputs | None:
        with suppress(ScopefuseError):
            return replace(self._reference, optimize=True).run(feed, self._timeout)
        return None

    def _reassess(self, case: _Case, actual: Outputs, *, optimize: bool) -> list[Difference]:
        """Measure again, allowing for what the runtime's optimizer and rounding do to the original too."""
        reference, expected = self._reference, case.expected
        alternatives = [expected]
        if optimize and (optimized := self._run_optimized_reference(case.feed)) is not None:
            reference, expected = replace(reference, optimize=True), optimized
            alternatives.append(optimized)
        is_ill_conditioned = case.is_edge_case or self._is_discontinuous
        count = _QUANTIZED_PERTURBATION_COUNT if self._is_discontinuous else _PERTURBATION_COUNT * is_ill_conditioned
        differences = self._measure_closest(alternatives, actual, is_ill_conditioned=is_ill_conditioned)
        for seed in range(count):
            if all(difference.acceptable for difference in differences):
                break
            with suppress(RunError):
                alternatives.append(reference.run(perturb_feed(case.feed, seed), self._timeout))
            differences = self._measure_closest(alternatives, actual, is_ill_conditioned=True)
        return differences

    def _measure_closest(
        self, alternatives: Sequence[Outputs], actual: Outputs, *, is_ill_conditioned: bool
    ) -> list[Difference]:
        """Accept an output that matches any of `alternatives`. Their spread around the first is the rounding noise."""
        noise = dict.fromkeys(alternatives[0], 0.0)
        for alternative in alternatives if is_ill_conditioned else ():
            for difference in self._measure(alternatives[0], alternative):
                if math.isfinite(difference.largest):
                    noise[difference.output] = max(noise[difference.output], _ROUNDING_FACTOR * difference.largest)
        by_output = zip(*(self._measure(alternative, actual, noise) for alternative in alternatives), strict=True)
        return [replace(group[0], acceptable=any(d.acceptable for d in group)) for group in by_output]

    def _measure(self, expected: Outputs, actual: Outputs, noise: Mapping[str, float] = {}) -> list[Difference]:
        return [
            Difference(name, *measure_difference(value, actual[name], self._tolerances, noise.get(name, 0.0)))
            for name, value in expected.items()
        ]


def _is_empty(value: Value) -> bool:
    return isinstance(value, np.ndarray) and not value.size


def measure_difference(
    expected: Value, actual: Value, tolerances: tuple[float, float], noise: float
) -> tuple[float, bool]:
    """Return the largest difference, and whether all are within tolerance. NaN equals NaN, and nothing else."""
    if isinstance(expected, dict) and isinstance(actual, dict) and expected.keys() == actual.keys():
        expected, actual = np.array([*expected.values()]), np.array([actual[key] for key in expected])
    if isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        parts = [measure_difference(*pair, tolerances, noise) for pair in zip(expected, actual, strict=True)]
        return max((largest for largest, _ in parts), default=0.0), all(acceptable for _, acceptable in parts)
    if not (isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray)):
        return (0.0, True) if expected is actual is None else (math.inf, False)
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return math.inf, False
    if expected.dtype.kind in "OSU":
        return (0.0, True) if np.array_equal(expected, actual) else (math.inf, False)
    differs = (expected != actual) & ~(np.isnan(expected) & np.isnan(actual))
    wide = expected.astype(np.result_type(expected, np.float64))
    errors = np.nan_to_num(np.abs(wide[differs] - actual[differs]), nan=math.inf, posinf=math.inf)
    if expected.dtype.kind in "biu":
        errors, tolerances = np.maximum(errors, 1), (0, 0)
    magnitudes = np.nan_to_num(np.abs(wide), posinf=0)
    allowed = tolerances[0] * magnitudes[differs] + tolerances[1] * magnitudes.max(initial=0) + noise
    return float(errors.max(initial=0)), bool((errors <= allowed).all())
