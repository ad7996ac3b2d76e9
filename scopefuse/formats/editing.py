"""The format-specific half of the editor."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import ClassVar, Self

from google.protobuf.message import Message

from scopefuse.backend.builder import Builder
from scopefuse.errors import GraphError
from scopefuse.formats.wire import LazyTensorStore, join_chunks
from scopefuse.fusion.model import Model
from scopefuse.graph.core import Graph, Node, Port
from scopefuse.graph.op_schema import Attributes
from scopefuse.graph.tensor_info import TensorInfo


class NativeEdits(ABC):
    """Keeps a model's messages consistent with edits. A method that raises GraphError has changed nothing."""

    has_control_edges: ClassVar[bool]
    model: Model
    payloads: LazyTensorStore

    def materialize[M: Message](self, message: M) -> M:
        """Return a copy of `message` with its lazily loaded weights inlined."""
        return type(message).FromString(join_chunks(self.payloads.serialize(message)))

    def check_new_name(self, graph: Graph, name: str) -> None:
        self.check_name(name)
        if name in graph.nodes:
            raise GraphError(f"there is already a node named {name!r}")

    @abstractmethod
    def create_empty(self) -> Self:
        """Return the edits of an empty model of this format and version."""

    @abstractmethod
    def check_name(self, name: str) -> None: ...

    @abstractmethod
    def has_named_outputs(self, graph: Graph) -> bool:
        """Return whether callers fetch the outputs of `graph` by node name, so those names cannot move."""

    @abstractmethod
    def create_node(
        self, builder: Builder, type: str, inputs: Sequence[Port | None], outputs: int | None, attrs: Attributes
    ) -> Node: ...

    @abstractmethod
    def create_input(self, name: str, info: TensorInfo, template: Node | None = None) -> Port:
        """Add an input to the main graph, with the device and the default value of `template`."""

    @abstractmethod
    def create_output(self, port: Port, name: str) -> None: ...

    @abstractmethod
    def update(self, node: Node, type: str, device: str, attrs: Attributes) -> None: ...

    @abstractmethod
    def refresh_semantics(self, node: Node) -> None:
        """Look up the op semantics of a node whose inputs or attributes have changed."""

    @abstractmethod
    def sync_name(self, node: Node) -> None: ...

    @abstractmethod
    def check_importable(self, nodes: Sequence[Node], source: Self) -> None: ...

    @abstractmethod
    def import_nodes(self, copies: Sequence[Node], source: Self) -> None:
        """Attach `copies` of nodes of `source` to this model, with their weights and callees."""

    @abstractmethod
    def finish(self, stale: Collection[Node]) -> None:
        """Update the messages. The declared shapes of the outputs of the `stale` nodes may be invalid."""
