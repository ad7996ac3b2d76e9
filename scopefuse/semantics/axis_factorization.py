"""Which axes of a region's tensors are the same axis.

Every axis is a sequence of factors, major first. Reshapes split and merge factors and transposes reorder them, so the
factors tell how elements move whatever the decomposition. They also tell which sizes a test may shrink together.
"""

from collections.abc import Iterable, Sequence

from scopefuse.errors import Refusal
from scopefuse.graph.core import Node, Port
from scopefuse.graph.op_schema import OpCategory
from scopefuse.graph.symbolic_dims import Size, divide, resolve_dim
from scopefuse.semantics.ops.indexing import inserts_axes
from scopefuse.semantics.ops.layout import permutation
from scopefuse.semantics.ops.reduction import reduced_axes, subscripts

_SIZE_INDEPENDENT_REDUCTIONS = ("mean", "max", "min", "all", "any", "softmax")
_PRODUCT_OPS = ("mul", "div", "identity", "cast", "reshape", "transpose")


class AxisFactor:
    __slots__ = ("parts", "size")

    def __init__(self, size: Size) -> None:
        self.size = size
        self.parts: Sequence[AxisFactor] | None = () if size == 1 else None
        """What the factor turned out to be: another one, several, or none if its size is 1."""

    def __repr__(self) -> str:
        return f"Factor({self.size})"


def _list_atoms(factors: Iterable[AxisFactor]) -> list[AxisFactor]:
    atoms, worklist = [], list(factors)[::-1]
    while worklist:
        factor = worklist.pop()
        if factor.parts is None:
            atoms.append(factor)
        else:
            worklist += reversed(factor.parts)
    return atoms


class AxisFactorization:
    """With `apart`, each reading of an outside tensor has factors of its own, as if it were a copy."""

    def __init__(self, nodes: Iterable[Node], *, apart: bool = False) -> None:
        self._apart = apart
        self._axes: dict[Port | tuple[Node, int], list[AxisFactor]] = {}
        self._pinned: list[AxisFactor] = []
        for node in nodes:
            if not node.output.facts.known or node.output.facts.value is None:
                self._relate(node)

    def of(self, port: Port) -> list[list[AxisFactor]]:
        """The factors of each axis. An axis of size 1 has none."""
        return [_list_atoms([axis]) for axis in self._of(port)]

    def of_operand(self, node: Node, position: int) -> list[list[AxisFactor]]:
        return [_list_atoms([axis]) for axis in self._operand(node, position)]

    @property
    def all(self) -> list[AxisFactor]:
        return list(dict.fromkeys(_list_atoms(axis for axes in self._axes.values() for axis in axes)))

    @property
    def pinned(self) -> set[AxisFactor]:
        """The factors whose size the result depends on: those that are counted, cut or joined."""
        return set(_list_atoms(self._pinned))

    def _of(self, port: Port) -> list[AxisFactor]:
        if port not in self._axes:
            self._axes[port] = [AxisFactor(resolve_dim(size)) for size in port.shape]
        return self._axes[port]

    def _operand(self, node: Node, position: int) -> list[AxisFactor]:
        port = node.operands[position]
        if self._apart and port not in self._axes:
            return self._axes.setdefault((node, position), [AxisFactor(resolve_dim(size)) for size in port.shape])
        return self._of(port)

    def _relate(self, node: Node) -> None:
        operands = [self._operand(node, position) for position in range(len(node.operands))]
        result = self._of(node.output)
        match node.kind:
            case OpCategory.ELEMENTWISE | OpCategory.ALONG_AXIS:
                for operand in operands:
                    self._align(node, reversed(operand), reversed(result))
            case OpCategory.RESHAPE:
                self._unify(node, operands[0], result)
            case OpCategory.INDEX if inserts_axes(node):
                self._unify(node, operands[0], result)
            case OpCategory.TRANSPOSE:
                order = permutation(len(result), node.arguments.get("perm"))
                self._align(node, [operands[0][axis] for axis in order], result)
            case OpCategory.REDUCE:
                reduced = reduced_axes(node)
                kept = [factor for axis, factor in enumerate(operands[0]) if axis not in reduced]
                self._unify(node, kept, result)
                if node.op not in _SIZE_INDEPENDENT_REDUCTIONS and not _is_contraction(node):
                    self._pinned += [operands[0][axis] for axis in reduced]
            case OpCategory.REPEAT:
                for source, repeated in zip(reversed(operands[0]), reversed(result), strict=False):
                    times = divide(repeated.size, source.size)
                    self._unify(node, [AxisFactor(0 if times is None else times), source], [repeated])
            case OpCategory.CONTRACT:
                self._contract(node, operands, result)
            case _ if node.semantics and node.semantics.op.axis_labels:
                self._match_by_label(node, node.semantics.op.axis_labels(node), operands)
            case _ if len({tuple(factor.size for factor in axes) for axes in (*operands, result) if axes}) == 1:
                for axes in (*operands, *map(self._of, used_outputs(node))):
                    self._align(node, axes, result)
            case _:
                self._match_by_size(node, [*operands, *map(self._of, used_outputs(node))])

    def _align(self, node: Node, sources: Iterable[AxisFactor], results: Iterable[AxisFactor]) -> None:
        for source, result in zip(sources, results, strict=False):
            if source.size == result.size and result.parts is None and source is not result:
                result.parts = (source,) if result not in _list_atoms([source]) else None
            elif source.size != 1:
                self._unify(node, [source], [result])

    def _contract(self, node: Node, operands: list[list[AxisFactor]], result: list[AxisFactor]) -> None:
        inputs, output = subscripts(node)
        axes = dict(zip(output, result, strict=True))
        for letters, operand in zip(inputs, operands, strict=True):
            for letter, factor in zip(letters, operand, strict=True):
                if factor.size != 1:
                    self._unify(node, [factor], [axes.setdefault(letter, factor)])

    def _match_by_label(self, node: Node, labels: Sequence[str], operands: list[list[AxisFactor]]) -> None:
        outputs = [self._of(port) if port in used_outputs(node) else [] for port in node.outputs]
        first: dict[str, AxisFactor] = {}
        for letters, axes in zip(labels, [*operands, *outputs], strict=False):
            for letter, factor in zip(letters, axes, strict=False):
                if letter == "_":
                    self._pinned.append(factor)
                elif factor.size != 1:
                    self._unify(node, [factor], [first.setdefault(letter, factor)])

    def _match_by_size(self, node: Node, tensors: list[list[AxisFactor]]) -> None:
        """Without a rule, axes of one size shrink together, and only if every tensor has them equally often."""
        tensors = [axes for axes in tensors if axes]
        first: dict[Size, AxisFactor] = {}
        for factor in (factor for axes in tensors for factor in axes):
            self._unify(node, [factor], [first.setdefault(factor.size, factor)])
        for size, factor in first.items():
            if len({sum(other.size == size for other in axes) for axes in tensors}) > 1:
                self._pinned.append(factor)

    def _unify(self, node: Node, lhs: Sequence[AxisFactor], rhs: Sequence[AxisFactor]) -> None:
        while True:
            lhs, rhs = _list_atoms(lhs), _list_atoms(rhs)
            if not lhs and not rhs:
                return
            if not lhs or not rhs or not _share_major_part(lhs[0], rhs[0]):
                raise Refusal(f"{node.name} regroups elements across axes", at=node)
            lhs, rhs = _list_atoms(lhs)[1:], _list_atoms(rhs)[1:]


def _is_contraction(reduction: Node) -> bool:
    """Return whether `reduction` sums a product that broadcasts two tensors, as a matrix product does."""
    node, factors = reduction, reduction.operands
    while len(factors) == 1 and (node := factors[0].node).op in _PRODUCT_OPS:
        factors = [port for port in node.operands if not port.facts.known]
    if reduction.op != "sum" or node.op != "mul":
        return False
    return len({port.facts.shape for port in factors}) > 1 or any(p.node.kind is OpCategory.REPEAT for p in factors)


def used_outputs(node: Node) -> list[Port]:
    """Kernels have spare outputs, such as saved statistics, of which nothing is known."""
    return [port for port in node.outputs if port.uses or port.facts.shape is not None]


def _share_major_part(a: AxisFactor, b: AxisFactor) -> bool:
    if a is b:
        return True
    for whole, major in ((a, b), (b, a)):
        if whole.size != 0 and (rest := divide(whole.size, major.size)) is not None:
            whole.parts = (major, AxisFactor(rest))
            return True
    return False
