"""A TensorFlow graph prepared for conversion."""

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from scopefuse.errors import GraphError, ModelError
from scopefuse.formats.op_mapping import OpTable
from scopefuse.formats.tensorflow.model import GraphDefModel
from scopefuse.formats.tensorflow.program import Program
from scopefuse.formats.wire import ByteSource, LazyTensorStore
from scopefuse.graph.tensor_info import Array
from scopefuse.graph.traversal import breadth_first

if TYPE_CHECKING:
    from scopefuse.formats.tensorflow.protos import GraphDef, NodeDef

type Shapes = Mapping[str, Sequence[int | str]]
type Table = tuple[Array, Array]
"""The keys and values of a lookup table."""


@dataclass
class FrozenGraph:
    """A GraphDef whose large tensors are tokens of `payloads`, and its inputs and outputs."""

    graph_def: GraphDef
    payloads: LazyTensorStore
    inputs: dict[str, str] = field(default_factory=dict)
    """The tensor for each name in the ONNX model."""
    outputs: dict[str, str] = field(default_factory=dict)
    shapes: Shapes = field(default_factory=dict)
    """The input shapes that the user specified, by tensor."""
    nchw: Collection[str] = ()
    """The inputs and outputs that are NCHW in the ONNX model."""
    tables: dict[bytes, Table] = field(default_factory=dict)
    """By shared name."""
    scope_delimiter: str = "/"


class FrozenGraphModel(GraphDefModel):
    """A copy of a frozen graph, opened for passes."""

    def __init__(self, network: FrozenGraph, table: OpTable) -> None:
        self._network = network
        try:
            super().__init__(ByteSource(b""), table, list(network.outputs.values()))
            self.set_input_shapes(network.shapes)
            self.set_scope_delimiter(network.scope_delimiter)
            self.propagate()
        except GraphError as error:
            raise ModelError(str(error)) from error

    def _read_programs(self, table: OpTable) -> Sequence[Program]:
        self.payloads = self._network.payloads
        self.message.MergeFromString(self._network.graph_def.SerializeToString())
        return super()._read_programs(table)


def node_name(reference: str) -> str:
    return reference.removeprefix("^").partition(":")[0]


def all_nodes(graph_def: GraphDef) -> list[NodeDef]:
    return [*graph_def.node, *(node for function in graph_def.library.function for node in function.node_def)]


def find_ancestors(graph_def: GraphDef, tensors: Sequence[str], *, control: bool = True) -> set[str]:
    """Return the names of the nodes that `tensors` depend on, through control edges too if `control`."""
    inputs = {node.name: [name for name in node.input if control or name[0] != "^"] for node in graph_def.node}
    return set(breadth_first(map(node_name, tensors), lambda name: map(node_name, inputs[name])))


def pruned(graph_def: GraphDef, tensors: Sequence[str]) -> GraphDef:
    """Return a copy with only the ancestors of `tensors`, without device placement or colocation."""
    reachable = find_ancestors(graph_def, tensors)
    result = copy.copy(graph_def)
    del result.node[:]
    result.node.extend(node for node in graph_def.node if node.name in reachable)
    for node in all_nodes(result):
        node.device = ""
        node.attr.pop("_class", None)
    return result
