"""The model classes for GraphDefs, MetaGraphs and SavedModels."""

import sys
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from scopefuse.backend.targets import Target
from scopefuse.errors import ModelError
from scopefuse.formats.input_shapes import check_input_shape
from scopefuse.formats.op_mapping import OpTable
from scopefuse.formats.output import SAVED_MODEL_FILES, write_files
from scopefuse.formats.schemas import message_class
from scopefuse.formats.tensorflow import files, protos
from scopefuse.formats.tensorflow.builder import TensorFlowBuilder
from scopefuse.formats.tensorflow.metagraph import MetaGraph
from scopefuse.formats.tensorflow.program import Program
from scopefuse.formats.wire import ByteSource, Chunk, LazyTensorStore, join_chunks
from scopefuse.fusion.model import Model
from scopefuse.graph.call_graph import CallContext
from scopefuse.graph.core import Graph, Node
from scopefuse.graph.symbolic_dims import Dim, Shape
from scopefuse.graph.tensor_info import TensorInfo


class GraphDefModel(Model):
    format = "tensorflow"
    default_target = "function"
    suffix = ".pb"
    kind: ClassVar[str] = "GraphDef"
    module: ClassVar[str] = "tensorflow.core.framework.graph_pb2"
    """The module that defines TensorFlow's own class for the message."""

    def __init__(self, source: ByteSource, table: OpTable, outputs: Sequence[str] = (), *, text: bool = False) -> None:
        self._path, self._text, self._has_new_input_shapes = source.path, text, False
        self._class = message_class(f"tensorflow.{self.kind}")
        self.payloads = LazyTensorStore()
        self.message = self._parse_text(source) if text else self.payloads.parse(source, self._class)
        self.programs = self._read_programs(table)
        if not self.programs or not self.programs[0].graph_def.node:
            raise ModelError(f"the file is not a {self.kind}, or the graph has no nodes")
        self.main = self.programs[0].main
        self._protect_outputs(outputs)

    def _parse_text(self, source: ByteSource) -> Any:
        from google.protobuf import text_format

        try:
            return text_format.Parse(source.read(0, source.size).decode("utf-8-sig"), self._class())
        except (text_format.ParseError, UnicodeDecodeError, RecursionError) as error:
            raise ModelError(f"the file is not a text {self.kind}: {str(error)[:300]}") from error

    def _read_programs(self, table: OpTable) -> Sequence[Program]:
        return [Program(self.message, self.payloads, table)]

    def list_graph_defs(self) -> list[protos.GraphDef]:
        """Return the GraphDef of each program, from `message`."""
        return [self.message]

    def _protect_outputs(self, outputs: Sequence[str]) -> None:
        self.programs[0].protect(outputs or self.programs[0].list_unconsumed_nodes())

    @property
    def entries(self) -> Sequence[Graph]:
        return [graph for program in self.programs for graph in program.entries]

    def set_input_shapes(self, shapes: Mapping[str, Sequence[int | str]]) -> None:
        symbols = {size: Dim.fresh(size) for shape in shapes.values() for size in shape if isinstance(size, str)}
        for name, sizes in shapes.items():
            if not (nodes := self._inputs.get(name.removesuffix(":0"))):
                raise ModelError(f"there is no input named {name!r}; the inputs are {', '.join(self._inputs)}")
            shape = tuple(s if isinstance(s, int) else Dim.fresh() if s == "?" else symbols[s] for s in sizes)
            for node in nodes:
                check_input_shape(name, sizes, node.output.facts)
                self._set_input_shape(node, shape)

    @cached_property
    def _inputs(self) -> dict[str, list[Node]]:
        return {node.name: [node] for node in self.main.inputs}

    def _set_input_shape(self, node: Node, shape: Shape) -> None:
        protos.write_shape(node.native.attr["shape"].shape, shape)
        node.native.attr.pop("_output_shapes", None)
        node.output.facts, self._has_new_input_shapes = TensorInfo.intern(node.output.dtype, shape), True

    def prepare(self, target: Target, opset: int | None) -> None:
        if opset is not None:
            raise ModelError("a TensorFlow graph has no opset")

    def builder(self, graph: Graph) -> TensorFlowBuilder:
        return TensorFlowBuilder(graph, next(program for program in self.programs if program.dialect is graph.dialect))

    def finish(self) -> None:
        for program in self.programs:
            program.write_back()

    def save(self, path: Path) -> None:
        write_files({path: self._serialize(text=path.suffix.lower() == ".pbtxt")}, [self._path])

    def _serialize(self, *, text: bool) -> list[Chunk]:
        if not text:
            return self.payloads.serialize(self.message)
        from google.protobuf import text_format

        return [text_format.MessageToString(self._class.FromString(self.to_bytes())).encode()]

    def to_bytes(self) -> bytes:
        return join_chunks(self._serialize(text=False))

    def to_message(self) -> Any:
        """Return TensorFlow's own message type if TensorFlow is imported, otherwise one with the same fields."""
        return getattr(sys.modules.get(self.module), self.kind, self._class).FromString(self.to_bytes())


class MetaGraphModel(GraphDefModel):
    suffix = ".meta"
    kind = "MetaGraphDef"
    module = "tensorflow.core.protobuf.meta_graph_pb2"
    programs: Sequence[MetaGraph]

    def _read_programs(self, table: OpTable) -> Sequence[MetaGraph]:
        return [MetaGraph(meta, self.payloads, table) for meta in self._list_meta_graphs()]

    def _list_meta_graphs(self) -> list[Any]:
        return [self.message]

    def list_graph_defs(self) -> list[protos.GraphDef]:
        return [meta.graph_def for meta in self._list_meta_graphs()]

    def _protect_outputs(self, outputs: Sequence[str]) -> None:
        super()._protect_outputs(outputs)
        for program in self.programs[1:]:
            program.protect(program.list_unconsumed_nodes())
        for program in self.programs:
            program.protect_named()

    @cached_property
    def places(self) -> list[CallContext]:
        return self.calls.list_contexts(self.programs[0].roots(), hidden=self.programs[0].list_saver_nodes())

    @cached_property
    def _inputs(self) -> dict[str, list[Node]]:
        """The input nodes, by node name and by signature key."""
        inputs = {node.name: [node] for node in self.main.inputs}
        for key, _, node in self._list_signature_inputs():
            inputs.setdefault(key, []).append(node)
        return inputs

    def _list_signature_inputs(self) -> list[tuple[str, protos.TensorInfoProto, Node]]:
        program = self.programs[0]
        signatures = [signature for _, signature in sorted(program.meta.signature_def.items())]
        candidates = [(key, info, program.find(info.name)) for s in signatures for key, info in s.inputs.items()]
        return [(key, info, node) for key, info, node in candidates if node and node in self.main.inputs]

    def _set_input_shape(self, node: Node, shape: Shape) -> None:
        super()._set_input_shape(node, shape)
        for _, info, input_node in self._list_signature_inputs():
            if input_node is node:
                protos.write_shape(info.tensor_shape, shape)

    def save(self, path: Path) -> None:
        files.write_meta_graph(path, self._serialize(text=path.suffix.lower() == ".pbtxt"), self._path)


class SavedModel(MetaGraphModel):
    suffix = ""
    kind = "SavedModel"
    module = "tensorflow.core.protobuf.saved_model_pb2"

    def _list_meta_graphs(self) -> list[Any]:
        """Return the MetaGraph tagged `serve` first."""
        return sorted(self.message.meta_graphs, key=lambda meta: "serve" not in meta.meta_info_def.tags)

    def save(self, path: Path) -> None:
        source = self._path if self._path and self._path.name in SAVED_MODEL_FILES else None
        changed = self._has_new_input_shapes or any(program.changed for program in self.programs)
        content = source if source and not changed else self._serialize(text=self._text)
        directory = path.parent if path.name in SAVED_MODEL_FILES else path
        files.write_saved_model(directory, SAVED_MODEL_FILES[self._text], content, source, changed=changed)


MODELS = {model.kind: model for model in (GraphDefModel, MetaGraphModel, SavedModel)}
