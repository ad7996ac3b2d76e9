"""The fused nodes that a target accepts: by type, dtype and shape."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from types import EllipsisType

from scopefuse.errors import PluginError
from scopefuse.graph.core import Node, Port
from scopefuse.graph.symbolic_dims import Shape, Size
from scopefuse.graph.tensor_info import MANTISSA_BITS
from scopefuse.scopes.patterns import Quantity

type SizePattern = int | Collection[int] | Quantity | None
"""A size, a set or range of sizes, or a predicate such as `multiple_of(16)`. None also matches a dynamic size."""
type ShapePattern = Sequence[SizePattern | EllipsisType]
"""One entry per axis. A leading `...` matches any number of axes."""


@dataclass(frozen=True)
class SupportedOp:
    """A fused type that a target accepts, and the conditions on it. Entries for one type are alternatives."""

    op: str
    _: KW_ONLY
    dtypes: Collection[str] | None = None
    """The dtypes of the first input and of every floating-point input and output."""
    shapes: Sequence[ShapePattern | None] = ()
    """A pattern for each input, by index. None, like an absent optional input, matches."""
    static_shapes: bool = False
    """Whether every size of every input and output must be static."""
    where: Callable[[Node], bool] | None = None
    """A further condition on the fused node, such as on its `attributes`."""

    def __post_init__(self) -> None:
        if isinstance(self.dtypes, str):
            object.__setattr__(self, "dtypes", [self.dtypes])
        for pattern in self.shapes:
            if pattern is not None and (not isinstance(pattern, Sequence) or ... in pattern[1:]):
                raise PluginError(
                    f"shapes of {self.op} takes one tuple per input, in which only the first entry may be `...`;"
                    f" got {pattern!r}"
                )

    def find_mismatch(self, node: Node, inputs: Sequence[Port | None], outputs: Sequence[Port]) -> str:
        """Return the first condition that `node` violates, or "" if it is supported."""
        ports = [*filter(None, inputs), *outputs]
        for port in ports if self.dtypes is not None else ():
            if (port is ports[0] or port.dtype in MANTISSA_BITS) and port.dtype not in (self.dtypes or ()):
                return f"with dtype {port.dtype or 'unknown'}"
        for index, (operand, pattern) in enumerate(zip(inputs, self.shapes, strict=False)):
            if operand and pattern is not None and not _match_shape(pattern, operand.facts.shape):
                return f"with input {index} of type {operand.facts}"
        for port in ports if self.static_shapes else ():
            if port.facts.shape is None or not all(isinstance(size, int) for size in port.facts.shape):
                return f"with the dynamic shape of {port.facts}"
        try:
            return "" if self.where is None or self.where(node) else "where its `where` condition is false"
        except Exception as error:
            raise PluginError(f"the `where` condition of {self.op} raised {type(error).__name__}: {error}") from error


def explain_unsupported(
    supports: Iterable[SupportedOp | str], node: Node, inputs: Sequence[Port | None], outputs: Sequence[Port]
) -> str:
    """Return the type of `node` with the condition that it violates, or "" if an entry of `supports` accepts it."""
    entries = (SupportedOp(entry) if isinstance(entry, str) else entry for entry in supports)
    mismatches = [entry.find_mismatch(node, inputs, outputs) for entry in entries if entry.op == node.type]
    return " ".join([node.type, *mismatches[:1]]) if all(mismatches) else ""


def _match_shape(pattern: ShapePattern, shape: Shape | None) -> bool:
    if shape is None:
        return False
    sizes = [size for size in pattern if not isinstance(size, EllipsisType)]
    has_rank = len(shape) >= len(sizes) if ... in pattern else len(shape) == len(sizes)
    return has_rank and all(map(_match_size, reversed(sizes), reversed(shape), strict=False))


def _match_size(pattern: SizePattern, size: Size) -> bool:
    if pattern is None or not isinstance(size, int):
        return pattern is None
    if isinstance(pattern, Quantity):
        return pattern.predicate(size)
    return size == pattern if isinstance(pattern, int) else size in pattern
