"""What the graph proves about dynamic sizes, which kernels constrain more than primitive ops do."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest

from scopefuse import Array, CacheTable, Dim, OnnxBuilder, Port, Size, broadcast_parts
from scopefuse.toolkit import depth_first

type Axis = tuple[Port, int]

ROTATIONS = ("RoPE", "rotary_embedding")
_MAX_READ_ELEMENTS = 1 << 23
_DATA_SIZED_OPS = ("non_zero", "compress", "unique", "unique_with_counts", "selected_boxes")
_GRAPH_INPUTS = CacheTable[Port, frozenset[Port]]()
_INPUTS_BY_SIZE = CacheTable[Size, set[Port]]()
_DEPENDS_ON_DATA = CacheTable[Port, tuple[bool, bool]]()
"""Whether a tensor's values, and whether its shape, depend on the values of the graph's inputs."""


def analyze_upstream[T](
    port: Port,
    results: dict[Port, T],
    get_sources: Callable[[Port], Sequence[Port]],
    transfer: Callable[[Port, list[T]], T],
) -> T:
    """A forward dataflow analysis, evaluated on demand for `port` and memoized in `results`."""
    if port in results:
        return results[port]
    for other in depth_first([port], get_sources, enter=lambda other: other not in results):
        results[other] = transfer(other, [results[source] for source in get_sources(other) if source in results])
    return results[port]


def read_small_constant(b: OnnxBuilder, port: Port) -> Array | None:
    """Unlike `b.read`, this does not pin the test input to the contents, so verification can still shrink it."""
    is_readable = b.is_foldable(port) and math.prod(port.shape) in range(1, _MAX_READ_ELEMENTS)
    return b.get_lazy_tensor(port).read() if is_readable else None


def is_graph_input(port: Port) -> bool:
    return not port.node.inputs and not port.facts.weight and not port.facts.known


def _index_inputs_by_size(b: OnnxBuilder) -> dict[Size, set[Port]]:
    if not (index := b.cache[_INPUTS_BY_SIZE]):
        for port in (port for node in b.graph if not node.inputs for port in node.outputs if is_graph_input(port)):
            for size in port.facts.shape or ():
                index.setdefault(size, set()).add(port)
    return index


def find_inputs_with_size(b: OnnxBuilder, axis: Axis) -> frozenset[Port]:
    """Return the upstream graph inputs that declare this dynamic size. Exporters give one name to sizes that differ."""

    def get_sources(port: Port) -> list[Port]:
        operands = port.node.operands[:1] if port.node.op in ROTATIONS else port.node.operands
        return [source for source in operands if not source.facts.weight and not source.facts.known]

    def collect_inputs(port: Port, sources: list[frozenset[Port]]) -> frozenset[Port]:
        return frozenset([port] if is_graph_input(port) else ()).union(*sources)

    x, index = axis
    if not isinstance(size := x.shape[index], Dim):
        return frozenset()
    inputs_by_size = _index_inputs_by_size(b)
    declaring = set().union(*(inputs_by_size.get(part, ()) for part in broadcast_parts(size)))
    return analyze_upstream(x, b.cache[_GRAPH_INPUTS], get_sources, collect_inputs) & declaring


def may_broadcast(b: OnnxBuilder, axis: Axis, other: Axis, *, trust_names: bool = False) -> bool:
    """Return whether `axis` may be 1 at run time while `other` is not."""
    size, other_size = (x.shape[index] for x, index in (axis, other))
    if axis == other or other_size == 1 or (isinstance(size, int) and size != 1):
        return False
    if not broadcast_parts(other_size) <= broadcast_parts(size):
        return True
    return not trust_names and not find_inputs_with_size(b, other) <= find_inputs_with_size(b, axis)


def broadcast_to_axes(
    b: OnnxBuilder, x: Port, templates: Mapping[int, Sequence[Axis]], *, trust_names: bool = False
) -> Port:
    """Expand the axes of x that may be 1 at run time while one of their `templates` is not."""
    sizes: list[list[int | Port]] = [[] for _ in x.shape]
    for index, candidates in templates.items():
        covered = [(x, index)]
        for axis in candidates:
            if all(may_broadcast(b, other, axis, trust_names=trust_names) for other in covered):
                covered.append(axis)
                sizes[index].append(read_size(b, *axis))
    for shape in zip_longest(*sizes, fillvalue=1):
        x = b.expand(x, shape)
    return x


def read_size(b: OnnxBuilder, x: Port, index: int) -> int | Port:
    """Unlike `b.size`, read a dynamic size from x itself and not from another tensor that shares its name."""
    if isinstance(size := x.shape[index], int):
        return size
    axis = index % x.rank
    return b.op("Shape", x, start=axis, end=axis + 1) if b.opset >= 15 else b.op("Gather", b.op("Shape", x), [axis])


def is_size_declared(x: Port, axis: int) -> bool:
    """Return whether a runtime infers this static size too, although it does not evaluate shape arithmetic."""
    node = x.node
    if x.facts.shape is None or not isinstance(x.shape[axis], int):
        return False
    if is_graph_input(x) or x.facts.weight:
        return True
    if node.op == "reshape":
        shape = node.inputs[1] if len(node.inputs) > 1 else None
        return bool(shape and shape.node.is_constant and node.arguments["shape"][axis] == x.shape[axis])
    if node.op == "transpose" and (perm := node.arguments.get("perm")):
        return is_size_declared(node.operands[0], perm[axis])
    if node.op == "matmul":
        return axis == x.rank - 1 and node.operands[1].node.is_constant
    if node.op == "concat":
        return node.arguments["axis"] % x.rank != axis and is_size_declared(node.operands[0], axis)
    if node.op in ("add", "mul", "cast"):
        source = max(node.operands, key=lambda operand: operand.facts.shape == x.shape)
        return source.facts.shape == x.shape and is_size_declared(source, axis)
    return False


def has_data_dependent_shape(b: OnnxBuilder, *tensors: Port) -> bool:
    """Return whether a tensor can be empty although no graph input is, as after NonZero or NonMaxSuppression."""
    input_sizes = {size for node in b.graph.inputs for size in node.output.facts.shape or ()}
    input_symbols = {symbol for size in input_sizes if isinstance(size, Dim) for symbol in size.symbols}

    def has_input_sizes(port: Port) -> bool:
        shape = port.facts.shape
        parts = (part for size in shape or () for part in broadcast_parts(size) if isinstance(part, Dim))
        return shape is not None and all(input_symbols.issuperset(part.symbols) for part in parts)

    def get_sources(port: Port) -> list[Port]:
        outer = port.node.native
        return [outer] if isinstance(outer, Port) else [source for source in port.node.inputs if source]

    def propagate(port: Port, sources: list[tuple[bool, bool]]) -> tuple[bool, bool]:
        node = port.node
        if not sources:
            return is_graph_input(port), False
        values, shape = (any(flags) for flags in zip(*sources, strict=True))
        if node.op in ("shape", "size"):
            return shape, False
        size_inputs = [source for source in get_sources(port) if node.op == "range" or source not in node.operands]
        if node.op in _DATA_SIZED_OPS:
            shape |= values
        elif node.inputs:
            shape |= any(results.get(source, (False,))[0] for source in size_inputs)
        return values, shape and not has_input_sizes(port)

    results = b.cache[_DEPENDS_ON_DATA]
    return any(not has_input_sizes(x) and analyze_upstream(x, results, get_sources, propagate)[1] for x in tensors)
