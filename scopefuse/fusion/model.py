"""What the pipeline needs from a file format."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from scopefuse.errors import ModelError, ScopefuseError
from scopefuse.graph.call_graph import CallContext, CallGraph
from scopefuse.graph.core import Graph, Node
from scopefuse.limits import MAX_SCOPE_DEPTH, check_limit
from scopefuse.scopes.tree import is_virtual
from scopefuse.semantics.shape_inference import ShapeInference

if TYPE_CHECKING:
    from scopefuse.backend.builder import Builder
    from scopefuse.backend.targets import Target


class Model(ABC):
    format: ClassVar[str]
    default_target: ClassVar[str]
    suffix: ClassVar[str]
    """The usual ending of its path."""
    main: Graph

    @property
    def entries(self) -> Sequence[Graph]:
        """The graphs that are run from outside, the main one first."""
        return [self.main]

    @cached_property
    def calls(self) -> CallGraph:
        """As the model was read. Functions that hold fused layers, and those that nothing runs, are not in it."""
        return CallGraph(self.entries)

    @cached_property
    def places(self) -> list[CallContext]:
        """The model as its author thinks of it: a function under each of its callers, and no stored copies."""
        return self.calls.list_contexts([self.main])

    @cached_property
    def all_places(self) -> list[CallContext]:
        return self.places if len(self.entries) == 1 else [*self.places, *self.calls.list_contexts(self.entries)]

    def graphs(self) -> Iterator[Graph]:
        """The graphs that the author thinks of, each before those that it runs."""
        return iter(dict.fromkeys(place.graph for place in self.places))

    def live_graphs(self) -> Iterator[Graph]:
        """Every graph that can run, callers first. A body that was fused along with its owner is left out."""
        live = set(self.entries)
        for graph in self.calls.order:
            if graph in live:
                yield graph
                live.update(body for node in self.calls.callers[graph] if node in graph for body in node.bodies)

    def set_scope_delimiter(self, delimiter: str) -> None:
        """Let `delimiter` separate scopes in node names. It must be set before any scope is read."""
        if not delimiter or not isinstance(delimiter, str):
            raise ScopefuseError(f"the scope delimiter must be a string that is not empty, not {delimiter!r}")
        if delimiter != "/":
            for graph in self.entries:
                graph.dialect.scope_delimiter = delimiter
            depths = (node.path.count("/") for graph in self.calls.order for node in graph)
            check_limit(max(depths, default=0), MAX_SCOPE_DEPTH, "scopes around a node")

    def propagate(self) -> None:
        for graph, scope in reversed(self.all_places):
            graph.scope = scope
        for index, graph in enumerate(self.calls.order):
            graph.index = index
        ShapeInference.through(self.calls)

    @property
    def node_count(self) -> int:
        shown = set(self.graphs())
        return sum(not is_virtual(node) for graph in self.live_graphs() if graph in shown for node in graph)

    @property
    def opset(self) -> int | None:
        return None

    @abstractmethod
    def set_input_shapes(self, shapes: Mapping[str, Sequence[int | str]]) -> None:
        """Declare the shapes of inputs, in the file too: fusions that rely on them hold for no others."""

    def assume(self, assumptions: Mapping[str, str]) -> None:
        """Record promises about the values of inputs, which lowerings may rely on. `finish` adds their checks."""
        if assumptions:
            raise ModelError(f"assumptions apply to ONNX models, and this is a {self.format} model: convert it first")

    @abstractmethod
    def prepare(self, target: Target, opset: int | None) -> None:
        """Called before the first builder is asked for."""

    @property
    def has_open_opset(self) -> bool:
        """Whether the opset depends on the lowerings, so that `choose_opset` has to be called before them."""
        return False

    def choose_opset(self, candidates: Iterable[tuple[list[Node], int]]) -> None:  # noqa: B027
        """`candidates` has the nodes that each kind of fused node would emit, with a weight."""

    def describe_requirements(self) -> list[str]:
        """Return the oldest release of each of the target's runtimes that runs the finished model."""
        return []

    @abstractmethod
    def builder(self, graph: Graph) -> Builder: ...

    @abstractmethod
    def finish(self) -> None:
        """Called after the last edit."""

    def start_copying_weights(self, path: Path) -> None:  # noqa: B027
        """Called before the first edit, if it is known that the model will be saved to `path`."""

    @abstractmethod
    def save(self, path: Path) -> None: ...

    @abstractmethod
    def to_bytes(self) -> bytes: ...

    @abstractmethod
    def to_message(self) -> Any:
        """The model as a protobuf message."""


def with_bodies(graphs: Sequence[Graph]) -> Iterator[Graph]:
    """Some graphs, and the branches and loop bodies within them."""
    worklist = list(reversed(graphs))
    while worklist:
        yield (graph := worklist.pop())
        worklist += reversed([body for node in graph if node.bodies and node.op != "call" for body in node.bodies])
