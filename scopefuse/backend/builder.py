"""How lowerings add nodes, whatever the format."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from scopefuse.backend.targets import Lowering
from scopefuse.errors import PluginError, Refusal, ScopefuseError, require
from scopefuse.fusion.result import FusionScopesResult, InnerNode
from scopefuse.graph.cache import Cache
from scopefuse.graph.core import Graph, Node, Port
from scopefuse.graph.lazy_tensor import LazyTensor, defer_call, map_arguments
from scopefuse.graph.op_schema import Attributes, BoundOp, Op
from scopefuse.graph.symbolic_dims import Dim, Size, broadcast_parts
from scopefuse.graph.tensor_info import INTEGERS, MANTISSA_BITS, Array, TensorInfo
from scopefuse.semantics.interpreter import as_outputs, widen_floats
from scopefuse.semantics.shape_inference import ShapeInference
from scopefuse.verification.declarations import Declarations, TestVariant
from scopefuse.verification.input_generation import InputConstraints

type ReferenceFunction = Callable[..., Array | Sequence[Array]]

type TensorAxis = tuple[Port, int]


@dataclass(frozen=True)
class InsertionPoint:
    """The fused op that is being lowered."""

    name: str
    outputs: Sequence[TensorInfo]
    precision: str | None
    """The widest float type that the original computed in."""
    template_node: Node | None = None
    """A member, whose placement and scope the new nodes take."""
    frame_input: Port | None = None
    """An input that exists exactly when the op runs, if that is inside a loop frame or a branch."""
    members: Collection[Node] = ()
    """The original nodes, for a kernel that is less accurate than some of the forms that it could replace."""


class Builder(ABC):
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.cache = Cache()
        """For what lowerings infer about this graph."""
        self.lowerings: Mapping[str, Sequence[Lowering]] = {}
        """The target's lowerings of each fused type, in the order in which they are tried."""
        self._shape_inference = ShapeInference()
        self._bound_ops: dict[Hashable, BoundOp] = {}
        self._folded: dict[Node, LazyTensor] = {}
        self.begin(InsertionPoint("", (), None))

    def begin(self, site: InsertionPoint) -> None:
        self.site = site
        self.created: list[Node] = []
        self.reused: list[Node] = []
        """Nodes of earlier transactions that this one asked for again."""
        self.constraints: dict[Port, Callable[[Array], Array]] = {}
        self.declarations = Declarations()

    @contextmanager
    def attempt(self, site: InsertionPoint) -> Iterator[None]:
        """A transaction: if it raises, whatever it added is removed."""
        self.begin(site)
        try:
            yield
        except Exception:
            self.roll_back()
            raise

    def roll_back(self, kept_count: int = 0) -> None:
        """Remove the nodes of this transaction but for the first `kept_count`."""
        self.graph.remove([node for node in self.created[kept_count:] if node in self.graph])
        del self.created[kept_count:]

    def add(self, node: Node) -> Node:
        node.name = self.graph.unique_name(node.name)
        self.created.append(self.graph.add(node))
        if not node.is_constant:
            self._shape_inference.visit(node)
        return node

    @abstractmethod
    def constant(self, value: ArrayLike, dtype: str | None = None) -> Port: ...

    @abstractmethod
    def neutral(self, op: str, *inputs: Port | None, **attrs: object) -> list[Port]:
        """Emit a neutral op as a native one. Refuses one that the format has no single op for."""

    def lower(self, op: str, /, *inputs: Port | None, **attrs: object) -> list[Port]:
        """Emit a fused type through the first of the target's lowerings that does not refuse."""
        refusal = Refusal(f"the target has no lowering of {op}")
        for lowering in self.lowerings.get(op, ()):
            kept_count, constraints, declarations = len(self.created), dict(self.constraints), self.declarations
            try:
                return self.run_lowering(lowering, inputs, attrs)
            except Refusal as error:
                self.roll_back(kept_count)
                refusal, self.constraints, self.declarations = error, constraints, declarations
        raise refusal

    def run_lowering(self, lowering: Lowering, inputs: Sequence[Port | None], attrs: Attributes) -> list[Port]:
        """Return the ports that `lowering` emits. Any exception but a `Refusal` is attributed to its plugin."""
        subject = f"lowering of {lowering.op} for target {lowering.target} of plugin {lowering.plugin}"
        try:
            emitted = lowering(self, *inputs, **attrs)
        except Refusal, ScopefuseError:
            raise
        except Exception as error:
            raise PluginError(f"{subject} raised {type(error).__name__} at {self.site.name!r}: {error}") from error
        ports = list(emitted) if isinstance(emitted, Sequence) else [emitted]
        if not all(isinstance(port, Port) for port in ports):
            raise PluginError(f"{subject} returned {emitted!r}, expected a port or a list of ports")
        return ports

    def is_foldable(self, port: Port) -> bool:
        """Return whether `read` and `fold` accept a tensor."""
        node = port.skip_identities().node
        is_numeric = port.dtype in MANTISSA_BITS or port.dtype in INTEGERS or port.dtype == "bool"
        return is_numeric and (node.is_constant or node in self._folded)

    def read(self, port: Port) -> Array:
        """Return the contents of a constant. The lowering is then verified for these contents."""
        tensor = self.get_lazy_tensor(port)
        self.constraints[port] = lambda _: widen_floats(tensor.read())
        return tensor.read()

    def fold(self, function: Callable[..., Array], *args: object, **kwargs: object) -> Port:
        """Return a new constant: `function(*args, **kwargs)`, with each port in `args` as its array.

        It is computed when the model is written, so memory does not grow with the number of weights.
        """
        ports: list[Port] = []
        structure = repr(map_arguments(Port, ports.append, args))
        tensor = defer_call(function, map_arguments(Port, self.get_lazy_tensor, args), kwargs)

        def evaluate(*arrays: Array) -> Array:
            remaining = iter(arrays)
            return np.asarray(function(*map_arguments(Port, lambda _: next(remaining), args), **kwargs))

        semantics = self._bound_ops.setdefault((function, structure, repr(kwargs)), Op("fold", evaluate)())
        node = self.graph.add(Node(self.graph.unique_name(f"{self.site.name}/fold"), "(fold)", ports, 1, semantics))
        node.output.facts = TensorInfo.intern(tensor.dtype, tensor.shape, weight=True)
        self.created.append(node)
        self._folded[node] = tensor
        return node.output

    def constrain_input(self, port: Port, constrain: Callable[[Array], Array]) -> None:
        """Declare a property of an input that the lowering has proved from the graph.

        `constrain` returns a test input that has the property, so that verification tries no others.
        """
        previous = self.constraints.get(port)
        self.constraints[port] = (lambda array: constrain(previous(array))) if previous else constrain

    def derive_input(self, port: Port, sources: Sequence[Port]) -> None:
        """Declare that the lowering reads `sources` instead of the input `port`, which they and sizes determine.

        Verification then computes that input with the graph's own nodes.
        """
        derived_inputs = {**self.declarations.derived_inputs, port: sources}
        self.declarations = replace(self.declarations, derived_inputs=derived_inputs)

    def replace_tensor(self, port: Port, replacement: Port) -> None:
        """Let an emitted tensor replace `port`, which is a derived input or a shape, for all of its consumers."""
        replacements = {**self.declarations.replacements, port: replacement}
        self.declarations = replace(self.declarations, replacements=replacements)

    def declare_heuristic(self, condition: Port) -> None:
        """Declare that an emitted condition affects only speed. Verification then tries both of its values."""
        self.declarations = replace(self.declarations, heuristics=(*self.declarations.heuristics, condition))

    def add_test_variant(self, sizes: Mapping[Size, int], constraints: InputConstraints | None = None) -> None:
        """Verify also at these dynamic sizes and with these further constraints, to reach a branch of an If."""
        variants = (*self.declarations.test_variants, TestVariant(sizes, constraints or {}))
        self.declarations = replace(self.declarations, test_variants=variants)

    def get_lazy_tensor(self, port: Port) -> LazyTensor:
        require(self.is_foldable(port), f"{port} is not a numeric constant", at=port.node)
        node = port.skip_identities().node
        return self._folded.get(node) or self._open_constant(node)

    def _open_constant(self, node: Node) -> LazyTensor:
        shape = tuple(size for size in node.output.shape if isinstance(size, int))
        return LazyTensor.from_function(str(node.output.dtype), shape, lambda: self.graph.dialect.array(node))

    @abstractmethod
    def add_lazy_constant(self, tensor: LazyTensor) -> Port: ...

    def materialize_folds(self) -> None:
        """Replace the results of `fold` by constants. Until then they are nodes, which verification can evaluate."""
        for node in [node for node in reversed(self.created) if node in self._folded]:
            tensor, port = self._folded.pop(node), node.output
            if any(consumer not in self._folded for consumer in port.consumers):
                constant = self.add_lazy_constant(tensor)
                self.graph.reassign_producer(port, constant)
                port.name, constant.name = constant.name, port.name
            if node in self.graph and not node.output.uses:
                self.graph.remove([node])
        self.created = [node for node in self.created if node in self.graph]

    def bind_reference(self, type: str, reference: ReferenceFunction, attrs: Attributes) -> BoundOp:
        """Return the semantics of a vendor's op, whose `reference` takes the node's inputs and attributes."""
        return self._bound_ops.setdefault((type, reference, repr(attrs)), Op(type, reference)(**attrs))

    @abstractmethod
    def emit_custom_op(
        self, source: FusionScopesResult | InnerNode, inputs: Sequence[Port | None], outputs: int
    ) -> Node:
        """Add a node of a type that only a back end knows."""

    def attach_definition(self, node: Node, definition: Op, inputs: Sequence[Port | None], attrs: Attributes) -> None:
        """Give a custom node the output types and the reference of `definition`, whose operands are `inputs`."""
        canonical = Node(node.name, node.type, inputs, len(node.outputs), definition(**attrs), node.native)
        canonical.graph = self.graph
        self._shape_inference.visit(canonical)
        for port, inferred in zip(node.outputs, canonical.outputs, strict=True):
            port.facts = inferred.facts
        if (evaluate := definition.evaluate) is None:
            return
        # A format may leave out absent inputs, and the node may have further ones.
        indices = tuple(node.inputs.index(port) if port else None for port in inputs)

        def evaluate_node(*arrays: Array) -> Array | Sequence[Array]:
            operands = [None if index is None else arrays[index] for index in indices]
            return as_outputs(evaluate(*operands, **attrs))

        node.semantics = self._bound_ops.setdefault((definition, repr(attrs), indices), Op(node.type, evaluate_node)())

    @abstractmethod
    def call(self, result: FusionScopesResult, body: Graph, inputs: Sequence[Port], roles: Sequence[int]) -> Node:
        """Add a call to `body`. `roles` has the fused input that each of `inputs` is: -1 if only the body needs it."""

    def can_inline_constant(self, constant: Node) -> bool:
        """Return whether a function body may contain a copy of this constant."""
        return True

    def emit_shape(self, node: Node, inputs: Sequence[Port]) -> Port | None:
        """Return the value of a Shape node, read from `inputs` instead of its own operand, if that is possible."""
        if (value := node.output.facts.value) is None:
            return None
        sizes = [size if isinstance(size, int) else self._find_size_sources(size, inputs) for size in value.tolist()]
        return None if [] in sizes else self._emit_sizes(sizes, str(node.output.dtype))

    def _find_size_sources(self, size: object, tensors: Sequence[Port]) -> list[TensorAxis]:
        """Return axes of `tensors` whose sizes broadcast to `size`, or an empty list if there are none."""
        if not isinstance(size, Dim):
            return []
        axes = [(port, axis) for port in tensors for axis in range(len(port.facts.shape or ()))]
        if equal := [(port, axis) for port, axis in axes if port.shape[axis] == size]:
            return equal[:1]
        sources, missing = [], broadcast_parts(size)
        for port, axis in axes:
            parts = broadcast_parts(port.shape[axis])
            if parts & missing and parts <= broadcast_parts(size):
                sources.append((port, axis))
                missing -= parts
        return [] if missing else sources

    @abstractmethod
    def _emit_sizes(self, sizes: Sequence[int | list[TensorAxis]], dtype: str) -> Port:
        """Return a shape. A list in `sizes` stands for the broadcast of the sizes of those axes."""

    def assign_names(self, node: Node) -> None:  # noqa: B027
        """Give a new node's outputs unique names, in a format that names them."""

    def replace_outputs(self, ports: Sequence[Port], replacements: Sequence[Port], members: Sequence[Node]) -> None:
        """Let `replacements` become `ports`, under the same names."""
        # A tensor has one name, so one that has a name already, or is used twice, is copied.
        unique = [
            port
            if port.node in self.created and port not in replacements[:index]
            else self.neutral("identity", port)[0]
            for index, port in enumerate(replacements)
        ]
        for port, replacement in zip(ports, unique, strict=True):
            self.graph.reassign_producer(port, replacement)


def identifier(text: str) -> str:
    """Return `text` as the name of an op or a function, which the formats restrict."""
    return re.sub(r"[^A-Za-z0-9_]", "_", text)


def format_attributes(source: FusionScopesResult | InnerNode) -> Mapping[str, list[str]]:
    """Return the per-port layouts as lists, with "" for a port that has none."""
    sides = {"input_formats": source.input_formats, "output_formats": source.output_formats}
    return {name: [side.get(port, "") for port in range(max(side) + 1)] for name, side in sides.items() if side}
