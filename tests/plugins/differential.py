"""The cases, inputs and runner of the differential test in test_lowerings.py.

To add cases, define `CASES`, a list of `LoweringCase`, in a module `tests/plugins/*/*lowering_cases.py`.
"""

import hashlib
import multiprocessing
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field

import numpy as np
from onnx.reference import ReferenceEvaluator

import scopefuse
from tests.zoo.libraries import ort
from tests.zoo.onnx_builder import Graph

ONNX_TARGETS = ("onnx", "onnxruntime")
CUDA_TARGET = "onnxruntime-cuda"
STANDARD_TARGET = "onnx-standard"
CPU_PROVIDER, CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"
DTYPES = ("float32", "float16", "float64")
LARGE_MEAN = 300.0


@dataclass
class LoweringCase:
    name: str
    op: str
    """The fused type."""
    build: Callable
    """Adds the original nodes to a `Graph`, and returns its output or a dict of outputs."""
    refusals: dict = field(default_factory=dict)
    """For each target that must refuse the float32 model, a part of the reason. The others must lower it."""
    targets: tuple = ONNX_TARGETS
    dtypes: tuple = DTYPES
    sizes: dict = field(default_factory=dict)
    """Sizes of dynamic dimensions, by name. Each of the others gets a small size of its own."""
    fixed_dims: tuple = ()
    """Dynamic dimensions that are not also tested at sizes 0 and 1."""
    may_raise_if_empty: bool = False
    """Whether a kernel may raise an error on an empty graph input. It may never abort."""
    adjust_feed: Callable = lambda feed: feed
    """Returns the feed with valid values in the inputs for which random ones will not do."""
    options: dict = field(default_factory=dict)
    """Keywords of `fuse`."""
    opset: int = 17

    def create_model(self, dtype="float32"):
        """Return the model, and the shape and dtype of each input."""
        graph = Graph(self.opset, np.dtype(dtype).type)
        return graph.case(self.build(graph), feeds=[{}]).model, graph.inputs

    def create_feed(self, inputs, sizes):
        random, feed = np.random.default_rng(0), {}
        for name, (shape, dtype) in inputs.items():
            values = random.normal(size=[sizes.get(size, size) for size in shape])
            feed[name] = np.asarray(values if dtype.kind == "f" else values > -0.5).astype(dtype)
        return self.adjust_feed(feed)

    def generate_feeds(self, inputs):
        """Yield a description, a feed, and the factor by which its values magnify rounding errors."""
        dims = dict.fromkeys(size for shape, _ in inputs.values() for size in shape if isinstance(size, str))
        sizes = {dim: index + 3 for index, dim in enumerate(dims)} | self.sizes
        yield "random values", (feed := self.create_feed(inputs, sizes)), 1
        for dim in (dim for dim in dims if dim not in self.fixed_dims):
            for size in (0, 1):
                yield f"{dim}={size}", self.create_feed(inputs, sizes | {dim: size}), 1
        for name, x in feed.items():
            for description, array, condition in _list_special_values(x) if x.dtype.kind == "f" else ():
                yield f"{description} in {name}", self.adjust_feed(feed | {name: array.astype(x.dtype)}), condition


def _list_special_values(x):
    index = np.arange(x.size).reshape(x.shape)
    return [
        *((f"one {value}", np.where(index == 1, value, x), 1) for value in (np.nan, np.inf, -np.inf)),
        (
            "infinities of both signs",
            np.where((index == 1) | (index == 2), np.where(index == 1, np.inf, -np.inf), x),
            1,
        ),
        *((f"only {value}", np.full_like(x, value), 8) for value in (0, 64)),
        ("small values", x * 1e-3, 1),
        ("large values", x * 30, 30),
        ("a large mean", x + LARGE_MEAN, LARGE_MEAN),
    ]


_FUSED_MODELS = {}


def fuse_once(model, target, options):
    """Return the result of `fuse`, which tests of equal models share and must not change."""
    key = hashlib.sha256(model.SerializeToString()).digest(), target, repr(options)
    if key not in _FUSED_MODELS:
        _FUSED_MODELS[key] = scopefuse.fuse(model, target=target, **options)
    return _FUSED_MODELS[key]


def create_session(model, *, optimize, provider=CPU_PROVIDER):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if provider == CPU_PROVIDER:
        return ort.InferenceSession(model, options, [provider])
    ort.preload_dlls()
    session = ort.InferenceSession(model, options, [(provider, {"use_tf32": 0})], enable_fallback=False)
    assert provider in session.get_providers()
    return session


def _run_feeds(model, feeds, provider):
    create_session(model, optimize=True, provider=provider)
    session, results = create_session(model, optimize=False, provider=provider), []
    for feed in feeds:
        try:
            results.append(session.run(None, feed))
        except Exception as error:
            results.append(RuntimeError(str(error)))
    return results


def run_reference(model, feeds):
    """Return for each feed the outputs of ONNX's reference evaluator, or a `RuntimeError`."""
    evaluator, results = ReferenceEvaluator(model), []
    for feed in feeds:
        try:
            with warnings.catch_warnings(action="ignore"):
                results.append(evaluator.run(None, feed))
        except Exception as error:
            results.append(RuntimeError(str(error)))
    return results


class IsolatedRunner:
    """Runs ONNX models in a child process, which is replaced if a kernel aborts it."""

    def __init__(self, provider=CPU_PROVIDER):
        self._pool, self._provider = None, provider

    def run(self, model, feeds):
        """Return for each feed its outputs, a `RuntimeError`, or a `BrokenProcessPool` after an abort."""
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self._pool.submit(_run_feeds, model.SerializeToString(), feeds, self._provider).result()
        except BrokenProcessPool as abort:
            self.close()
            return [result for feed in feeds for result in self.run(model, [feed])] if feeds[1:] else [abort]

    def close(self):
        if self._pool:
            self._pool.shutdown()
        self._pool = None


def describe_difference(actual, expected, condition):
    """Return how two outputs differ beyond rounding, or "" if they do not."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return f"{actual.dtype}{actual.shape}, expected {expected.dtype}{expected.shape}"
    # A float16 model is computed in float32, and only its results are rounded.
    rounding = 4 * float(np.finfo(np.float16).eps) if expected.dtype == np.float16 else 0.0
    tolerance = rounding + 32 * condition * float(np.finfo(np.result_type(expected, np.float32)).eps)
    actual, expected = actual.astype(float), expected.astype(float)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1.0)
    is_close = np.isclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=True)
    return "" if is_close.all() else f"{actual[~is_close][:3]}, expected {expected[~is_close][:3]}"
