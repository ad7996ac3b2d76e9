"""Opening a model in its runtime. Ops that the runtime lacks, such as a vendor's, run as their NumPy references."""

from collections.abc import Sequence
from pathlib import Path

from scopefuse.formats.onnx.model import OnnxModel
from scopefuse.formats.tensorflow.model import GraphDefModel
from scopefuse.fusion.model import Model
from scopefuse.runtime import onnx_partitions, tensorflow_callbacks
from scopefuse.runtime.sessions import Session


def open_session(model: Model, stem: Path, outputs: Sequence[str] = ()) -> Session:
    """Return a session for a finished model. Its files are written beside `stem`; `outputs` is as in `Session`."""
    path = stem.with_suffix(model.suffix)
    if isinstance(model, OnnxModel) and (nodes := onnx_partitions.find_reference_nodes(model)):
        return onnx_partitions.PartitionedSession(path, outputs, executor=onnx_partitions.Executor(model, nodes, path))
    if isinstance(model, GraphDefModel) and (nodes := tensorflow_callbacks.find_reference_nodes(model)):
        return tensorflow_callbacks.open_callback_session(model, nodes, path, outputs)
    model.save(path)
    return Session(path, outputs)
