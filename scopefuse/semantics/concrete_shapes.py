"""Small concrete shapes for a region's tensors, at which it can be evaluated cheaply."""

import copy
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from scopefuse.errors import Refusal, require
from scopefuse.graph.core import Graph, Node, Port
from scopefuse.graph.lifting import copy_nodes
from scopefuse.graph.op_schema import Attributes, OpCategory
from scopefuse.graph.region import Region
from scopefuse.graph.symbolic_dims import Dim, Shape, Size, Symbol, resolve_dim
from scopefuse.graph.tensor_info import MANTISSA_BITS, Array, TensorInfo
from scopefuse.semantics.axis_factorization import AxisFactor, AxisFactorization, used_outputs
from scopefuse.semantics.shape_inference import ShapeInference

TARGET_ELEMENT_COUNT = 400
"""Static dimensions shrink if any tensor is larger than this."""
_MAX_UNSHRUNK_SIZE = 7
_SUBSTITUTE_RANKS = (3, 4)


class ConcreteShapes:
    """One assignment of sizes to a region. The two values of `variant` differ in every dynamic dimension.

    With `inputs_only`, the shapes of inner tensors need not be known. Static sizes then shrink by their value, except
    the `fixed_sizes`, and only an evaluation can tell whether the region accepts that. `dynamic_sizes` assigns
    some of the dynamic dimensions.
    """

    def __init__(
        self,
        region: Region,
        variant: int = 0,
        *,
        shrink: bool = True,
        inputs_only: bool = False,
        fixed_sizes: Collection[Size] = (),
        dynamic_sizes: Mapping[Size, int] | None = None,
    ) -> None:
        self.region = region
        self.variant = variant
        self.steps = [] if inputs_only else find_evaluated_members(region)
        """The members whose shapes are assigned."""
        computed = {*region.inputs, *(port for node in self.steps for port in node.outputs)}
        self.literals = list({port: None for node in self.steps for port in node.operands if port not in computed})
        """The operands that are neither inputs nor computed by a step."""
        self.factors: AxisFactorization | None = None
        chosen = ((resolve_dim(dim), size) for dim, size in (dynamic_sizes or {}).items())
        self._symbol_sizes = {dim.symbols[0]: size for dim, size in chosen if isinstance(dim, Dim)}
        self.shrunk_sizes: dict[int, int] = {}
        self._pinned: set[AxisFactor] = set()
        self._shapes: dict[Port, tuple[int, ...]] = {}
        self._substitute_shape = tuple(Dim.fresh() for _ in range(_SUBSTITUTE_RANKS[0])) if inputs_only else None
        with suppress(Refusal):
            self.factors = None if inputs_only else AxisFactorization(self.steps)
        ports = [*filter(None, region.inputs), *(port for node in self.steps for port in used_outputs(node))]
        used_sizes = {size for port in ports for size in self._get_symbolic_shape(port)}
        used_sizes.update(factor.size for factor in (self.factors.all if self.factors else ()))
        self._unused_sizes = _generate_unused_sizes(used_sizes, variant)
        if shrink and any(math.prod(self._compute_shape(port)) > TARGET_ELEMENT_COUNT for port in ports):
            if inputs_only:
                self._shrink(
                    size for port in ports for size in self._get_symbolic_shape(port) if size not in fixed_sizes
                )
            elif self.factors:
                non_uniform = (port for port in self.literals if port.facts.fill is None)
                self._pinned = self.factors.pinned.union(
                    *(axis for port in non_uniform for axis in self.factors.of(port))
                )
                self._shrink(factor.size for factor in self.factors.all if factor not in self._pinned)
        self.max_element_count = max((math.prod(self.get_shape(port)) for port in ports), default=0)

    def transfer(self, region: Region, ports: Mapping[Port, Port]) -> ConcreteShapes:
        """Return the shapes that were assigned so far, for a `region` whose corresponding `ports` have equal shapes."""
        other = copy.copy(self)
        other.region, other.steps = region, find_evaluated_members(region)
        other.literals = [ports[port] for port in self.literals]
        other._shapes = {ports[port]: shape for port, shape in self._shapes.items()}
        return other

    def get_shape(self, port: Port) -> tuple[int, ...]:
        if port not in self._shapes:
            self._shapes[port] = self._compute_shape(port)
        return self._shapes[port]

    def get_size(self, size: Size) -> int:
        """Return the value of a dynamic dimension."""
        size = resolve_dim(size)
        return size if isinstance(size, int) else self.get_size(size.substitute(self._get_symbol_size))

    def scale_count(self, count: int, *, prefer_pinned: bool = False) -> int:
        """Return the shrunk value of a static size, such as a number of groups or heads.

        A size can be shrunk on one axis and be a divisor of a pinned one. `prefer_pinned` then leaves it unchanged.
        """
        if prefer_pinned and any(isinstance(factor.size, int) and factor.size % count == 0 for factor in self._pinned):
            return count
        return self.shrunk_sizes.get(count, count)

    def get_literal(self, port: Port) -> Array:
        """Return the value of a tensor whose contents follow from constants and dimensions."""
        info = port.facts
        dtype = np.float64 if info.dtype in MANTISSA_BITS else info.dtype
        if info.fill is not None:
            return np.full(self.get_shape(port), info.fill, dtype)
        assert info.value is not None
        return np.array(self._substitute(info.value.tolist()), dtype).reshape(info.value.shape)

    def get_arguments(self, node: Node) -> Attributes:
        return {name: self._substitute(value) for name, value in node.arguments.items()}

    def _substitute(self, value: object) -> object:
        if isinstance(value, list):
            return [self._substitute(item) for item in value]
        return self.get_size(value) if isinstance(value, Dim) else value

    def _get_symbolic_shape(self, port: Port) -> Shape:
        return self._substitute_shape if port.facts.shape is None and self._substitute_shape else port.shape

    def _compute_shape(self, port: Port) -> tuple[int, ...]:
        if self.shrunk_sizes and self.factors:
            return tuple(math.prod(map(self._get_factor_size, axis)) for axis in self.factors.of(port))
        return tuple(map(self._get_shrunk_size, self._get_symbolic_shape(port)))

    def _get_factor_size(self, factor: AxisFactor) -> int:
        return self.get_size(factor.size) if factor in self._pinned else self._get_shrunk_size(factor.size)

    def _get_shrunk_size(self, size: Size) -> int:
        return self.scale_count(size) if isinstance(size, int) else self.get_size(size)

    def _get_symbol_size(self, symbol: Symbol) -> int:
        if symbol not in self._symbol_sizes:
            self._symbol_sizes[symbol] = next(self._unused_sizes)
        return self._symbol_sizes[symbol]

    def _shrink(self, sizes: Iterable[Size]) -> None:
        for size in dict.fromkeys(sizes):
            if isinstance(size, int) and size > _MAX_UNSHRUNK_SIZE:
                self.shrunk_sizes[size] = next(self._unused_sizes)


def _generate_unused_sizes(used_sizes: set[Size], variant: int) -> Iterator[int]:
    """Yield small sizes that no static axis has. The variants swap them in pairs, so no size is the same in both."""
    unused = (size for size in itertools.count(2) if size not in used_sizes)
    for pair in zip(unused, unused, strict=False):
        yield from pair if variant else reversed(pair)


def find_evaluated_members(region: Region) -> list[Node]:
    """Return the members that the outputs depend on, except those whose value is known."""
    required = set(region.outputs)
    steps = []
    for node in reversed(region.members):
        if any(port in required and (not port.facts.known or port in region.outputs) for port in node.outputs):
            steps.append(node)
            required.update(port for port in node.operands if port not in region.inputs)
    return steps[::-1]


def instantiate_ranks(region: Region) -> Iterator[Region]:
    """Yield the region or, if the rank of an input is unknown, copies of it at several ranks."""
    unranked = [port for port in region.inputs if port and port.facts.shape is None]
    if not unranked:
        yield region
        return
    reason = f"the shape of {unranked[0]} is unknown"
    for node in region.members:
        require(_is_rank_agnostic(node), reason, at=node, hint="give it with --input-shape")
    for rank in _SUBSTITUTE_RANKS:
        graph = Graph(region.graph.dialect)
        shape = tuple(Dim.fresh() for _ in range(rank))
        ports = {port: graph.add_input(port.node.name, port.facts) for port in region.live_ins}
        for port in unranked:
            dtype = port.dtype or region.outputs[0].dtype
            ports[port].facts = TensorInfo.intern(dtype, shape, weight=port.facts.weight)
        members = copy_nodes(region.members, graph, ports)
        ShapeInference().run(graph)
        yield Region(members.values(), [p and ports[p] for p in region.inputs], [ports[p] for p in region.outputs])


def _is_rank_agnostic(node: Node) -> bool:
    if node.kind in (OpCategory.REDUCE, OpCategory.ALONG_AXIS):
        axes: Sequence[object] = np.ravel(node.arguments.get("axes", [])).tolist()
        return bool(axes) and all(isinstance(axis, int) and axis < 0 for axis in axes)
    return node.kind is OpCategory.ELEMENTWISE
