"""The extent of a linear attention layer, from its dataflow: which nodes it may contain, and where its inputs are."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from scopefuse import Node, OpCategory, Port, Size, breadth_first, is_shape_reader
from scopefuse_nn.linear_attention.definition import LAYOUTS, Layout
from scopefuse_nn.linear_attention.evaluation import is_float
from scopefuse_nn.linear_attention.passes import is_contraction, is_outer_product
from scopefuse_nn.size_analysis import analyze_upstream

_LAYOUT_CATEGORIES = (OpCategory.RESHAPE, OpCategory.TRANSPOSE, OpCategory.REPEAT)
_LAYOUT_OPS = {"identity", "cast", "pad", "slice", "gather", "split"}
_BINARY_OPS = {"add", "sub", "mul", "div"}
_OTHER_OPS = {"exp", "neg", "sum", "cumsum", "where", "triangle", "concat", "scatter_nd", "scatter_elements"}
_MAX_INPUT_COUNT = 6


class DataAnalysis:
    """Tells activations from the tensors that follow from constants and sizes, such as masks and zero states."""

    def __init__(self) -> None:
        self._is_data: dict[Port, bool] = {}

    def is_data(self, port: Port) -> bool:
        def get_sources(port: Port) -> list[Port]:
            return [] if port.facts.weight or port.facts.known or is_shape_reader(port.node) else port.node.operands

        def transfer(port: Port, sources: list[bool]) -> bool:
            return any(sources) or not (port.node.pure or port.facts.weight)

        return analyze_upstream(port, self._is_data, get_sources, transfer)

    def get_operands(self, node: Node) -> list[Port]:
        return [port for port in node.operands if self.is_data(port)]

    def is_admitted(self, node: Node) -> bool:
        """Return whether a layer may contain `node`: multilinear arithmetic, exp and data movement, on floats."""
        is_listed = node.kind in _LAYOUT_CATEGORIES or node.op in _LAYOUT_OPS | _BINARY_OPS | _OTHER_OPS
        if not (is_listed or is_contraction(node)) or not node.outputs:
            return False
        return bool(operands := self.get_operands(node)) and all(map(is_float, [node.output, *operands]))


def find_scaling(node: Node) -> tuple[Port, float] | None:
    """If `node` multiplies a tensor by a nonzero constant: return the tensor and the constant."""
    if node.op == "neg":
        return node.operands[0], -1.0
    match node.op, *(port.facts.number for port in node.operands):
        case "mul", float(factor), None if factor:
            return node.operands[1], factor
        case "mul" | "div", None, float(factor) if factor:
            return node.operands[0], factor if node.op == "mul" else 1 / factor
    return None


def _get_static_size(size: Size) -> int | None:
    return size if isinstance(size, int) else None


@dataclass(frozen=True)
class Geometry:
    """A hypothesis about the leading axes of a layer's inputs. None is a dynamic size."""

    layout: Layout
    sizes: tuple[int | None, ...]

    @property
    def head_count(self) -> int:
        return self.sizes[self.layout.index("h")] or 0

    @property
    def length(self) -> int | None:
        return self.sizes[self.layout.index("t")] if "t" in self.layout else 1

    def is_per_head(self, port: Port) -> bool:
        """Return whether `port` has one number per token and head."""
        return tuple(map(_get_static_size, port.facts.shape or ())) == self.sizes

    def is_per_feature(self, port: Port) -> bool:
        """Return whether `port` has one vector per token and head, or per group of heads."""
        *sizes, width = [*map(_get_static_size, port.facts.shape or ())] or [None]
        if len(sizes) != len(self.sizes) or not width or not (count := sizes[self.layout.index("h")]):
            return False
        sizes[self.layout.index("h")] = self.head_count
        return tuple(sizes) == self.sizes and self.head_count % count == 0

    def is_state(self, port: Port) -> bool:
        match list(map(_get_static_size, port.facts.shape or ())):
            case [batch_size, self.head_count, int(row_count), int(column_count)]:
                return batch_size in (self.sizes[0], 1) and min(row_count, column_count) > 1
        return False


class LayerExtent:
    """The contractions that are connected to `anchor` through admitted nodes, and the nodes around them."""

    def __init__(self, anchor: Node, analysis: DataAnalysis) -> None:
        self._analysis = analysis
        self.contractions = {anchor: None}
        while True:
            self.descendants = self._find_descendants(self.contractions)
            sums = (node for node in self.descendants if node.op == "add" and self._joins_descendants(node))
            self.ancestors = breadth_first([*self.contractions, *sums], self._get_producers)
            found = dict.fromkeys(filter(is_contraction, (*self.descendants, *self.ancestors)))
            if len(found) == len(self.contractions):
                break
            self.contractions = found
        self._chains = self._find_input_chains()

    def _get_producers(self, node: Node) -> Iterable[Node]:
        return filter(self._analysis.is_admitted, (port.node for port in self._analysis.get_operands(node)))

    def _find_descendants(self, nodes: Iterable[Node]) -> dict[Node, Node | None]:
        return breadth_first(nodes, enter=self._analysis.is_admitted)

    def _joins_descendants(self, node: Node) -> bool:
        return all(port.node in self.descendants or is_contraction(port.node) for port in node.operands)

    def _trace_chain(self, port: Port) -> list[Port]:
        """Return `port` and the tensors that it is a function of, each alone."""

        def is_unary(node: Node) -> bool:
            if node.op in ("slice", "split", "gather") and len(shape := node.operands[0].facts.shape or ()) > 3:
                # A projection that packs several inputs is split along its features.
                return self._analysis.is_admitted(node) and shape[-1:] == (node.output.facts.shape or shape)[-1:]
            is_listed = node.kind in _LAYOUT_CATEGORIES or node.op in _LAYOUT_OPS or node.op == "exp"
            return bool(is_listed or find_scaling(node)) and self._analysis.is_admitted(node)

        chain = [port]
        while is_unary(chain[-1].node):
            chain += self._analysis.get_operands(chain[-1].node)[:1]
        return chain

    def _find_input_chains(self) -> list[list[Port]]:
        """Return a chain for each tensor that the core reads. The core is where the inputs have been combined."""
        seeds = [n for n in self.ancestors if n in self.contractions or n.op == "cumsum" or is_outer_product(n)]
        seeds += [node.operands[0].node for node in self.contractions if node.op == "sum"]
        while True:
            core = breadth_first(seeds, enter=self.ancestors.__contains__)
            operands = (port for node in core for port in self._analysis.get_operands(node) if port.node not in core)
            chains = list(map(self._trace_chain, dict.fromkeys(operands)))
            roots = dict.fromkeys(chain[-1] for chain in chains)
            if not (products := [port.node for port in roots if self._combines_inputs(port.node, roots)]):
                return chains
            seeds += products

    def _combines_inputs(self, node: Node, roots: Iterable[Port]) -> bool:
        """`key * beta` belongs to the layer, which also reads `key`. A product with a padding mask does not."""
        if node not in self.ancestors or node.op not in _BINARY_OPS:
            return False
        chains = list(map(self._trace_chain, self._analysis.get_operands(node)))
        is_decay = any(port.node.op == "exp" for chain in chains for port in chain)
        return len(chains) > 1 and (is_decay or any(chain[-1] in roots for chain in chains))

    def list_inputs(self) -> Iterator[tuple[Geometry, list[Port]]]:
        """Yield each geometry under which every chain has a tensor that may be an input, with those tensors."""
        geometries: dict[Geometry, None] = {}
        for chain in self._chains:
            for shape in (port.facts.shape or () for port in reversed(chain)):
                sizes = tuple(map(_get_static_size, shape[:-1]))
                geometries |= {Geometry(layout, sizes): None for layout in LAYOUTS if len(layout) == len(shape)}
        for geometry in sorted(geometries, key=lambda each: -(each.length or 1 << 30)):
            inputs = dict.fromkeys(_select_input(chain, geometry) for chain in self._chains)
            if geometry.head_count and None not in inputs and 3 <= len(inputs) <= _MAX_INPUT_COUNT:
                yield geometry, list(filter(None, inputs))


def _select_input(chain: Sequence[Port], geometry: Geometry) -> Port | None:
    """Return the earliest tensor of `chain` that has the shape of an input. A factor of a whole input stays outside."""
    selected = None
    for index, port in enumerate(chain):
        has_token_axes = geometry.is_per_head(port) or geometry.is_per_feature(port)
        if has_token_axes or geometry.is_state(port):
            selected = port
        is_padded = any(other.node.op == "pad" for other in chain[index:])
        if has_token_axes and find_scaling(port.node) and not is_padded:
            break
    return selected
