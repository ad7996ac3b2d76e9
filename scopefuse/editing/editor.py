"""A model that is open for editing."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from scopefuse.api import open_model
from scopefuse.editing.mutations import GraphMutator
from scopefuse.errors import GraphError, ScopefuseError
from scopefuse.formats.detection import ModelSource
from scopefuse.formats.editing import NativeEdits
from scopefuse.formats.onnx.editing import OnnxEdits
from scopefuse.formats.onnx.model import OnnxModel
from scopefuse.formats.tensorflow.editing import TensorFlowEdits
from scopefuse.formats.tensorflow.model import GraphDefModel
from scopefuse.fusion.result import FusionScopesResult
from scopefuse.graph import traversal
from scopefuse.graph.core import Graph, Node, Port
from scopefuse.graph.lifting import Lift, Lifted
from scopefuse.graph.op_schema import INPUT
from scopefuse.graph.symbolic_dims import Dim
from scopefuse.graph.tensor_info import TensorInfo
from scopefuse.registry import Registry
from scopefuse.scopes.tree import ScopeTree

Format = Literal["onnx", "tensorflow"]


class Editor(GraphMutator):
    """Create one with `Editor.open` or `Editor.new`. Weights stay on disk, and the original is never changed."""

    def __init__(self, native: NativeEdits) -> None:
        super().__init__(native)
        self._named_dims: dict[str, Dim] = {}

    @classmethod
    def open(cls, model: ModelSource, *, outputs: Sequence[str] = (), plugins: Iterable[object] = ()) -> Editor:
        """Open any model that `fuse` accepts. A GraphDef's only outputs are `outputs`, which cannot be deleted."""
        native_model = open_model(model, Registry(plugins), outputs)
        if isinstance(native_model, OnnxModel):
            return cls(OnnxEdits(native_model))
        assert isinstance(native_model, GraphDefModel)
        native = TensorFlowEdits(native_model)
        if not outputs and type(native_model) is GraphDefModel:
            native.forget_outputs()
        return cls(native)

    @classmethod
    def new(cls, format: Format, *, opset: int = 18) -> Editor:
        if format not in ("onnx", "tensorflow"):
            raise ScopefuseError(f"the formats are onnx and tensorflow, not {format}")
        native_ops = Registry().native_ops.get(format)
        return cls(OnnxEdits.new(opset, native_ops) if format == "onnx" else TensorFlowEdits.new(native_ops))

    @property
    def format(self) -> str:
        return self._native.model.format

    @property
    def graphs(self) -> list[Graph]:
        """The main graph, then functions and bodies. Every edit works in any of them."""
        return list(self._native.model.calls.order)

    def scope_tree(self) -> ScopeTree:
        return ScopeTree(*self._native.model.places)

    def add_input(self, name: str, shape: Sequence[int | str] | None, dtype: str = "float32") -> Port:
        """A string in `shape` names a dynamic dimension."""
        self._native.check_new_name(self.graph, name)
        sizes = [self._named_dims.setdefault(s, Dim.fresh(s)) if isinstance(s, str) else s for s in shape or ()]
        return self._native.create_input(name, TensorInfo.intern(dtype, None if shape is None else tuple(sizes)))

    def add_output(self, port: Port, name: str = "") -> None:
        if port.node not in self.graph:
            raise GraphError(f"{port.node.name} is not in the main graph")
        self._native.create_output(port, name)

    def lift(
        self,
        targets: Sequence[Port | Node],
        sources: Iterable[Port] = (),
        *,
        origin: Editor | None = None,
        into: Graph | None = None,
        add_sources: bool = False,
        disallowed: Collection[Node] | None = None,
        handle_captures: bool = False,
        known: Mapping[Port, Port] | None = None,
    ) -> Lifted:
        """Copy the backward slice of `targets` from `origin`, or from this model, into one of this model's graphs.

        Each source becomes an input. `known` maps old ports to existing ports of `into`. With `handle_captures`,
        a tensor that a body captures from its enclosing graph is consumed directly.
        """
        source_model, into, known = origin or self, into or self.graph, dict(known or {})
        if source_model.format != self.format:
            raise GraphError(f"{source_model.format} nodes cannot be copied into a {self.format} model")
        graphs = {(target.node if isinstance(target, Port) else target).graph for target in targets}
        if len(graphs) != 1 or not graphs <= set(source_model.graphs) or into not in self.graphs:
            raise GraphError("the targets must be in one graph of `origin`, and `into` in this model")
        if foreign_port := next((port for port in known.values() if port.node not in into), None):
            raise GraphError(f"{foreign_port} is not in the graph to copy into")
        source_graph = graphs.pop()
        if handle_captures and source_graph.captures:
            owner = next(node for graph in source_model.graphs for node in graph if source_graph in node.bodies)
            outer = {node.output: owner.inputs[index] for node, index in source_graph.captures.items()}
            known = {old: port for old, port in outer.items() if port and port.node in into} | known
        plan = Lift.plan(targets, sources, add_sources=add_sources, disallowed=disallowed, known=known)
        for port in plan.sources:
            if into is not self.graph:
                raise GraphError(f"{into.name} cannot gain an argument; map {port} to one of its ports in `known`")
            if port.dtype is None:
                raise GraphError(f"the type of {port} is unknown")
        self._native.check_importable(plan.nodes, source_model._native)
        lifted = plan.copy(into, lambda port: self._native.create_input(self._name_input(port), port.facts, port.node))
        copies = [lifted[node] for node in plan.nodes]
        for node in copies:
            if node.bodies and source_model is not self:
                # Its callees are copied as messages, which this editor does not parse.
                node.bodies, node.semantics, node.op = (), None, ""
        self._native.import_nodes(copies, source_model._native)
        return lifted

    def extract(self, outputs: Sequence[Port], inputs: Iterable[Port] = ()) -> Editor:
        """Return a new model that computes `outputs` from `inputs` and any other graph input that they need."""
        self._finish()  # Tensors take their final names.
        extracted = Editor(self._native.create_empty())
        lifted = extracted.lift(outputs, inputs, origin=self, add_sources=True)
        for port in outputs:
            extracted.add_output(lifted[port])
        return extracted

    def add_call(self, function: str, outputs: Sequence[Port], inputs: Sequence[Port], *, name: str = "") -> Node:
        """Copy the nodes between `inputs` and `outputs` into a new function, and add a call. The originals stay."""
        plan = Lift.plan(outputs, inputs)
        self._native.check_importable(plan.nodes, self._native)
        with self._open_builder([*outputs, *inputs], name) as builder:
            body = Graph(builder.graph.dialect, function)
            arguments = {port: body.add_input(f"input_{index}", port.facts) for index, port in enumerate(inputs)}
            lifted = plan.copy(body, arguments.__getitem__)
            body.set_inputs(body.sink, [lifted[port] for port in outputs])
            call = builder.call(FusionScopesResult(op=function), body, inputs, range(len(inputs)))
        self._finalize_node(call, name)
        for port, original in zip(call.outputs, outputs, strict=True):
            port.facts = original.facts
        return call

    def propagate(self) -> None:
        """Infer dtypes and shapes again. An edit infers them only for the nodes that it adds."""
        self._native.model.propagate()

    def save(self, path: str | PathLike[str]) -> None:
        self._finish()
        self._native.model.save(Path(path))

    def to_message(self) -> Any:
        """Return the model as a ModelProto or a GraphDef, weights included."""
        self._finish()
        return self._native.model.to_message()

    def _name_input(self, port: Port) -> str:
        if self.format == "onnx":
            return port.name
        return port.node.name if port.node.semantics is INPUT or not port.index else f"{port.node.name}_{port.index}"

    def _finish(self) -> None:
        self._native.finish(traversal.breadth_first(node for node in self._stale_nodes if node in node.graph))
        self._stale_nodes.clear()
