"""onnxruntime and TensorFlow behind one interface, in a child process."""

import importlib
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np

from scopefuse.errors import ScopefuseError
from scopefuse.graph.symbolic_dims import Dim, Size
from scopefuse.graph.tensor_info import Array, TensorInfo
from scopefuse.runtime.worker import RunError, call_in_process, call_in_worker

type Feed = Mapping[str, Array]
type Value = Array | list[Value] | dict[int | str, float] | None
"""ONNX outputs can also be sequences, maps and absent optionals."""
type Outputs = dict[str, Value]


def import_runtime(name: str, extra: str = "") -> ModuleType:
    """Import onnxruntime or TensorFlow: silent, with no telemetry, and without oneDNN's inexact rewrites."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    logging.getLogger("tensorflow").addFilter(_should_log)
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ScopefuseError(f"this needs {name}: install scopefuse with its [{extra or name}] extra") from error


def _should_log(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR or os.environ["TF_CPP_MIN_LOG_LEVEL"] != "3"


class LoadOptions(NamedTuple):
    path: Path
    outputs: Sequence[str]
    optimize: bool
    provider: str = ""
    """onnxruntime's execution provider. The default is the CPU."""
    thread_count: int = 0
    spins: bool = False
    """Whether idle threads spin during a run, as they do in a default session."""
    is_partition: bool = False


@dataclass(frozen=True)
class Session:
    """A saved model in its runtime. It is loaded on first use, which unloads any other."""

    path: Path
    outputs: Sequence[str]
    """The tensors to fetch from a GraphDef or a MetaGraph. Other formats declare theirs."""
    optimize: bool = False
    """Whether the runtime's default graph optimizations are on. They always are for a SavedModel."""
    in_process: bool = False
    is_partition: bool = False
    """Whether it is one of many parts of a model. These stay loaded together, so each gets only one thread."""

    def __str__(self) -> str:
        return f"the {self.path.stem} model{' in a default session' * self.optimize}"

    def get_inputs(self) -> dict[str, TensorInfo]:
        """Return the inputs that must be fed, as the runtime declares them."""
        try:
            inputs = self._call(partial(_get_inputs, self._options))
        except RunError as error:
            raise ScopefuseError(f"{self} does not load in its runtime: {error}") from error
        return create_tensor_infos(inputs)

    def run(self, feed: Feed, timeout: float | None = None) -> Outputs:
        """Raises `RunError`. Loading does not count toward the timeout."""
        Session.get_inputs(self)
        return self._call(partial(_run_model, self._options, feed), timeout)

    def unload(self) -> None:
        self._call(_unload_model)

    @property
    def _options(self) -> LoadOptions:
        return LoadOptions(
            self.path, self.outputs, self.optimize, thread_count=int(self.is_partition), is_partition=self.is_partition
        )

    def _call[T](self, function: Callable[[], T], timeout: float | None = None) -> T:
        return call_in_process(function) if self.in_process else call_in_worker(function, timeout)


def create_tensor_infos(inputs: InputSpecs) -> dict[str, TensorInfo]:
    return {
        name: TensorInfo.intern(dtype, None if sizes is None else tuple(map(_create_dim, sizes)))
        for name, (dtype, sizes) in inputs.items()
    }


def _create_dim(size: int | None) -> Size:
    return Dim.fresh() if size is None else size


type InputSpecs = Mapping[str, tuple[str | None, tuple[int | None, ...] | None]]


class LoadedModel(NamedTuple):
    options: LoadOptions
    inputs: InputSpecs
    run: Callable[[Feed], Outputs]


_loaded_models: dict[Path, LoadedModel] = {}


def load_model(options: LoadOptions) -> LoadedModel:
    if (loaded := _loaded_models.get(options.path)) and loaded.options == options:
        return loaded
    del loaded  # Its memory is released before the next model is loaded.
    if not (options.is_partition and all(each.options.is_partition for each in _loaded_models.values())):
        _unload_model()
    if options.path.suffix != ".onnx" and options.provider.upper() not in ("", "CPU"):
        raise ScopefuseError(f"provider {options.provider} applies only to ONNX models")
    load = _load_onnx if options.path.suffix == ".onnx" else _load_graph
    _loaded_models[options.path] = _load_saved_model(options) if options.path.is_dir() else load(options)
    return _loaded_models[options.path]


def _unload_model() -> None:
    _loaded_models.clear()


def _get_inputs(options: LoadOptions) -> InputSpecs:
    return load_model(options).inputs


def _run_model(options: LoadOptions, feed: Feed) -> Outputs:
    return load_model(options).run(feed)


def _load_onnx(options: LoadOptions) -> LoadedModel:
    ort = import_runtime("onnxruntime")
    settings = ort.SessionOptions()
    settings.log_severity_level = 4
    settings.intra_op_num_threads = options.thread_count
    settings.add_session_config_entry("session.intra_op.allow_spinning", str(int(options.spins)))
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    if not options.optimize:
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    provider = _find_provider(options.provider or "CPU", ort.get_available_providers())
    session = ort.InferenceSession(options.path, settings, [provider])
    # A provider whose libraries do not load is silently replaced by the CPU.
    _find_provider(provider, session.get_providers())
    session.disable_fallback()
    names = [output.name for output in session.get_outputs()]
    inputs = {argument.name: (None, None) for argument in session.get_inputs()}
    return LoadedModel(options, inputs, lambda feed: dict(zip(names, session.run(names, dict(feed)), strict=True)))


def _find_provider(name: str, available: Sequence[str]) -> str:
    short_names = {provider.removesuffix("ExecutionProvider"): provider for provider in available}
    for short_name, provider in short_names.items():
        if name.lower() in (short_name.lower(), provider.lower()):
            return provider
    raise ScopefuseError(f"provider {name} is not available; onnxruntime has {', '.join(short_names)}")


def _load_graph(options: LoadOptions) -> LoadedModel:
    """Load a binary GraphDef, or a MetaGraph with the checkpoint beside it."""
    tf, path, outputs = import_runtime("tensorflow").compat.v1, options.path, list(options.outputs)
    config = tf.ConfigProto(allow_soft_placement=True, intra_op_parallelism_threads=options.thread_count)
    config.graph_options.rewrite_options.disable_meta_optimizer = not options.optimize
    with tf.Graph().as_default() as graph:
        session = tf.Session(config=config)
        if path.suffix != ".meta":
            tf.import_graph_def(tf.GraphDef.FromString(path.read_bytes()), name="")
        elif saver := tf.train.import_meta_graph(str(path)):
            saver.restore(session, str(path.with_suffix("")))
    tensors = {op.name: op.outputs[0] for op in graph.get_operations() if op.type == "Placeholder"}

    def run(feed: Feed) -> Outputs:
        values = {name if ":" in name else f"{name}:0": _unwrap_string(array) for name, array in feed.items()}
        return dict(zip(outputs, map(np.asarray, session.run(outputs, values)), strict=True))

    inputs = {name: (x.dtype.name, tuple(x.shape) if x.shape else None) for name, x in tensors.items()}
    return LoadedModel(options, inputs, run)


def _load_saved_model(options: LoadOptions) -> LoadedModel:
    tf = import_runtime("tensorflow")
    if options.thread_count:
        tf.config.threading.set_intra_op_parallelism_threads(options.thread_count)
    loaded = tf.saved_model.load(str(options.path))
    if not loaded.signatures:
        raise ScopefuseError("the SavedModel has no signature to run")
    key = "serving_default" if "serving_default" in loaded.signatures else min(loaded.signatures)
    specs = loaded.signatures[key].structured_input_signature[1]

    def run(feed: Feed) -> Outputs:
        results = loaded.signatures[key](**{name: tf.constant(_unwrap_string(array)) for name, array in feed.items()})
        return {name: np.asarray(tensor) for name, tensor in sorted(results.items())}

    inputs = {name: (x.dtype.name, tuple(x.shape) if x.shape else None) for name, x in specs.items()}
    return LoadedModel(options, inputs, run)


def _unwrap_string(array: Array) -> Array | str | bytes:
    return array.item() if array.dtype.kind in "SU" and not array.ndim else array
