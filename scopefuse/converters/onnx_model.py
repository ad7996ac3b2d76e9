"""tf2onnx's model, with its weights put back."""

import copy
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from scopefuse.converters.weights import Weight
from scopefuse.errors import ModelError, truncate_message
from scopefuse.formats.onnx import protos
from scopefuse.formats.onnx.external import lay_out
from scopefuse.formats.onnx.model import OnnxModel
from scopefuse.formats.onnx.reader import iterate_nodes
from scopefuse.formats.op_mapping import OpTable
from scopefuse.formats.output import write_files, write_with_data
from scopefuse.formats.wire import ByteSource, Chunk, join_chunks, open_tensor
from scopefuse.graph.core import Port
from scopefuse.limits import MAX_MESSAGE_BYTES
from scopefuse.runtime.sessions import import_runtime


class ConvertedModel(OnnxModel):
    def __init__(self, proto: Any, table: OpTable, weights: Mapping[str, Weight]) -> None:
        super().__init__(ByteSource(proto.SerializeToString()), table)
        self.sources: list[Path | None] = []
        """The files that saving must not replace."""
        graph = self.main.native
        for node in [node for node in self.main.inputs if node.output.name in weights]:
            self.main.inputs.remove(node)
            self._set_weight(node.output, weights[node.output.name])
            self.main.remove([node])
        inputs = [info for info in graph.input if info.name not in weights]
        del graph.input[:]
        graph.input.extend(inputs)

    def _set_weight(self, port: Port, weight: Weight) -> None:
        """Let an initializer produce a tensor of the main graph."""
        builder = self.builder(self.main)
        constant = builder.add_lazy_constant(open_tensor([weight.content], weight.dtype, weight.shape))
        port.facts = constant.facts
        self.main.reassign_producer(port, constant)

    def finish(self) -> None:
        super().finish()
        graph = self.message.graph
        for info, port in zip(graph.output, self.main.outputs, strict=True):
            # ONNX requires a rank, which tf2onnx often loses.
            if not info.type.tensor_type.HasField("shape") and port.facts.shape is not None and port.dtype:
                protos.write_tensor_type(info.type.tensor_type, port.facts)
        nodes = [node for owner in (graph, *self.message.functions) for node in nested_nodes(owner)]
        imports = [entry for entry in self.message.opset_import if entry.domain in {"", *(n.domain for n in nodes)}]
        del self.message.opset_import[:]
        self.message.opset_import.extend(imports)

    def validate(self, *, standard: bool, runnable: bool) -> None:
        """Have ONNX check the model and onnxruntime load it, with inputs in place of the large weights."""
        import onnx

        message = copy.copy(self.message)
        graph = message.graph
        for index, tensor in reversed(list(enumerate(graph.initializer))):
            if self.payloads.holds_token(tensor.raw_data):
                declared = graph.input.add(name=tensor.name).type.tensor_type
                declared.elem_type = tensor.data_type
                for size in tensor.dims:
                    declared.shape.dim.add(dim_value=size)
                del graph.initializer[index]
        try:
            if runnable:
                _load(join_chunks(self.payloads.serialize(message)))
            # TensorFlow allows outputs of unknown rank, and so do the runtimes.
            for info in graph.output:
                if info.type.HasField("tensor_type"):
                    info.type.tensor_type.shape.SetInParent()
            if standard:
                onnx.checker.check_model(join_chunks(self.payloads.serialize(message)))
        except Exception as error:
            raise ModelError(f"the converted model is not valid: {truncate_message(error)}") from error

    def save(self, path: Path) -> None:
        contents = [self.payloads.restore(tensor.raw_data) for tensor in self.message.graph.initializer]
        if sum(len(chunk) for chunks in contents for chunk in chunks) + self.message.ByteSize() < MAX_MESSAGE_BYTES:
            write_files({path: self.payloads.serialize(self.message)}, self.sources)
        else:
            write_with_data(path, path.parent / f"{path.name}.data", self._with_external_data, self.sources)

    def _with_external_data(self, location: str) -> tuple[list[Chunk], list[Chunk]]:
        message = copy.copy(self.message)
        large = [tensor for tensor in message.graph.initializer if self.payloads.holds_token(tensor.raw_data)]
        data = lay_out(((tensor, self.payloads.restore(tensor.raw_data)) for tensor in large), location)
        for tensor in large:
            tensor.ClearField("raw_data")
            tensor.data_location = protos.TensorProto.EXTERNAL
        return self.payloads.serialize(message), data


def nested_nodes(owner: Any) -> Iterator[Any]:
    return iterate_nodes(owner.node)


def _load(content: bytes) -> None:
    """The optimiser can both hide a missing kernel and fail by itself, so load with and without it."""
    ort = import_runtime("onnxruntime", "convert")
    for level in (ort.GraphOptimizationLevel.ORT_DISABLE_ALL, ort.GraphOptimizationLevel.ORT_ENABLE_ALL):
        options = ort.SessionOptions()
        options.graph_optimization_level, options.log_severity_level, options.intra_op_num_threads = level, 4, 1
        ort.InferenceSession(content, options, ["CPUExecutionProvider"], enable_fallback=False)
