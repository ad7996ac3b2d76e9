"""A MetaGraph's signatures, saver, assets and collections, which refer to nodes by name."""

from collections.abc import Iterator

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from scopefuse.formats.op_mapping import OpTable
from scopefuse.formats.tensorflow import contexts, objects, protos
from scopefuse.formats.tensorflow.program import Program
from scopefuse.formats.wire import LazyTensorStore
from scopefuse.graph.core import Graph, Node
from scopefuse.graph.op_schema import INPUT
from scopefuse.graph.tensor_info import TensorInfo
from scopefuse.semantics.ops import control_flow


class MetaGraph(Program):
    def __init__(self, meta: protos.MetaGraphDef, payloads: LazyTensorStore, table: OpTable) -> None:
        super().__init__(meta.graph_def, payloads, table, sorted(meta.object_graph_def.concrete_functions))
        self.meta = meta
        self.has_python_gradients = meta.HasField("object_graph_def")
        objects.describe_captures(meta.object_graph_def, self)
        for signature in meta.signature_def.values():
            for info in signature.inputs.values():
                self._mark_as_input(info)

    def _mark_as_input(self, info: protos.TensorInfoProto) -> None:
        """Treat each tensor of a signature input as a graph input: a feed overrides the value of its producer."""
        for name in _list_tensor_names(info):
            if (node := self.find(name)) and node.semantics is not INPUT:
                node.semantics, node.op = None, ""
                if len(node.outputs) == 1 and not node.bodies:
                    shape = (
                        protos.read_shape(info.tensor_shape) if info.name and info.HasField("tensor_shape") else None
                    )
                    node.semantics, node.op = INPUT, INPUT.op.name
                    node.output.facts = TensorInfo.intern(self.dialect.declared(node.output).dtype, shape)

    def protect_named(self) -> None:
        """Make the nodes that signatures, savers, assets, objects and collections refer to outputs of the graph."""
        names = [name for name in dict.fromkeys(self._list_referenced_names()) if self.find(name)]
        self.protect(names)
        objects.protect_captured(self.meta.object_graph_def, self)
        for node in filter(None, map(self.find, names)):
            if node.op == "identity" and (source := node.inputs[0]) and source.node.op in ("variable", "read_variable"):
                node.semantics, node.op = control_flow.SNAPSHOT(), control_flow.SNAPSHOT.name

    def _list_referenced_names(self) -> Iterator[str]:
        meta = self.meta
        for _, signature in sorted(meta.signature_def.items()):
            for _, info in (*sorted(signature.inputs.items()), *sorted(signature.outputs.items())):
                yield from _list_tensor_names(info)
        yield from (meta.saver_def.filename_tensor_name, *self._saver_names)
        yield from (asset.tensor_info.name for asset in meta.asset_file_def)
        yield from (node.constant.operation for node in meta.object_graph_def.nodes)
        for key, collection in sorted(meta.collection_def.items()):
            yield from collection.node_list.value
            if key not in contexts.KINDS:
                for content in (*collection.bytes_list.value, *(item.value for item in collection.any_list.value)):
                    yield from _extract_strings(content)

    @property
    def _saver_names(self) -> tuple[str, str]:
        return self.meta.saver_def.save_tensor_name, self.meta.saver_def.restore_op_name

    def list_saver_nodes(self) -> list[Node]:
        """Return the calls that save and restore a TF2 model."""
        return [node for name in self._saver_names if (node := self.find(name))]

    def roots(self) -> list[Graph]:
        """Return the main graph and the public functions."""
        has_signatures = any(node.bodies and node not in self.list_saver_nodes() for node in self.main)
        names = objects.public_functions(self.meta.object_graph_def, has_signatures=has_signatures)
        return [self.main, *(self.library.graphs[name] for name in names if name in self.library.graphs)]

    def write_back(self) -> None:
        super().write_back()
        if self.main in self.replacements:
            contexts.update_collections(self.meta, self.main, self.replacements[self.main])
        if self.changed and self.meta.meta_info_def.stripped_op_list.op:
            self._extend_op_list()

    def _extend_op_list(self) -> None:
        op_list, signatures = self.meta.meta_info_def.stripped_op_list.op, self.dialect.signatures
        used = {node.type for graph in self.replacements for node in graph}
        for op in sorted(used - {op.name for op in op_list} - signatures.functions.keys()):
            if signature := signatures.get(op):
                op_list.append(signature.op_def)


def _list_tensor_names(info: protos.TensorInfoProto) -> Iterator[str]:
    sparse = info.coo_sparse
    yield from (info.name, sparse.values_tensor_name, sparse.indices_tensor_name, sparse.dense_shape_tensor_name)
    for component in info.composite_tensor.components:
        yield from _list_tensor_names(component)


def _extract_strings(content: bytes, depth: int = 3) -> Iterator[str]:
    """Yield every string in a serialized message of unknown type: programs register their own for collections."""
    yield content.decode(errors="replace")
    try:
        fields = UnknownFieldSet(Empty.FromString(content if depth else b""))
    except DecodeError:
        return
    for index in range(len(fields)):
        if isinstance(data := fields[index].data, bytes):
            yield from _extract_strings(data, depth - 1)
