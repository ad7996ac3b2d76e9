"""The frozen graph in TensorFlow against the converted model in onnxruntime."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from scopefuse.converters.frozen_graph import FrozenGraph, node_name
from scopefuse.converters.interface import TO_NCHW
from scopefuse.fusion.model import Model
from scopefuse.graph.tensor_info import TensorInfo
from scopefuse.runtime.comparison import Comparison, Difference, Inputs, save_model
from scopefuse.runtime.loading import open_session
from scopefuse.runtime.sessions import Feed, Outputs, Session, Value


@dataclass(frozen=True, kw_only=True)
class _FrozenGraphSession(Session):
    """Its inputs and outputs have the names and the layouts of the ONNX model's."""

    network: FrozenGraph

    def get_inputs(self) -> dict[str, TensorInfo]:
        declared, tensors = super().get_inputs(), self.network.inputs.items()
        return {name: declared[node_name(tensor)] for name, tensor in tensors if node_name(tensor) in declared}

    def run(self, feed: Feed, timeout: float | None = None) -> Outputs:
        to_nhwc = np.argsort(TO_NCHW).tolist()
        native = {self.network.inputs.get(name, name): self._transpose(name, feed[name], to_nhwc) for name in feed}
        results = super().run(native, timeout)
        return {name: self._transpose(name, results[tensor], TO_NCHW) for name, tensor in self.network.outputs.items()}

    def _transpose[T: Value](self, name: str, value: T, order: Sequence[int]) -> T:
        is_nchw = name in self.network.nchw and isinstance(value, np.ndarray) and value.ndim == len(order)
        return value.transpose(order) if is_nchw else value  # type: ignore[union-attr, return-value]


def compare(network: FrozenGraph, frozen: Model, converted: Model, inputs: Inputs) -> list[Difference]:
    known = {name: frozen.main[node_name(tensor)].output.facts for name, tensor in network.inputs.items()}
    for name in known.keys() & network.nchw:
        if shape := known[name].shape:
            known[name] = TensorInfo.intern(known[name].dtype, tuple(shape[axis] for axis in TO_NCHW))
    frozen.finish()
    with TemporaryDirectory() as directory:
        path = save_model(frozen, Path(directory, "original"))
        reference = _FrozenGraphSession(path, list(network.outputs.values()), network=network)
        candidate = open_session(converted, Path(directory, "fused"))
        return Comparison(frozen, reference, candidate).run(known, inputs)
