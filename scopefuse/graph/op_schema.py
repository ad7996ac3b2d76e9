"""Op semantics, independent of any file format."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

from scopefuse.graph.tensor_info import Array, TensorInfo

if TYPE_CHECKING:
    from scopefuse.graph.core import Node, Port
    from scopefuse.graph.symbolic_dims import Shape

type Attributes = dict[str, Any]
"""An op's keyword arguments. Those of a fused op are in their serialized form: JSON values."""
type InputFactory = Callable[[Port, Shape | None], Port]
"""Returns a new tensor of the given shape that is otherwise like the port: a random constant, or an input."""
type NodeRule[T] = Callable[[Node], T]
type ShrinkRule = Callable[[Sequence[Port | None], Attributes, InputFactory], tuple[Sequence[Port | None], Attributes]]
type InputMutator = Callable[[list[Array]], None]
"""Edits test inputs in place."""


class OpCategory(Enum):
    """How an op relates the axes of its operands to those of its result."""

    ELEMENTWISE = auto()
    REDUCE = auto()
    ALONG_AXIS = auto()
    RESHAPE = auto()
    TRANSPOSE = auto()
    REPEAT = auto()
    INDEX = auto()
    CONTRACT = auto()
    CONTROL = auto()
    OTHER = auto()


@dataclass(frozen=True, eq=False)
class Op:
    """A neutral op or a fused type. Its functions take operands by position, and axes, sizes and flags by keyword."""

    name: str
    evaluate: Callable[..., Any] | None = None
    """The NumPy reference. Without one, shapes propagate through the op but no region that contains it is verified."""
    shape: Callable[..., Any] | None = None
    """From the operands' shapes to the result's: a tuple, or a list of tuples for several outputs.

    None is an unknown dimension. A rule that cannot infer raises TypeError, ValueError or LookupError.
    """
    kind: OpCategory = OpCategory.OTHER
    dtype: str | Callable[..., Any] | None = None
    """The result's dtype, or a function of the operands' dtypes. By default, that of the first operand."""
    branches: Callable[..., Sequence[Array]] | None = None
    """For a piecewise op: the mask of each branch. The test inputs must cover them all."""
    symbolic: Callable[..., Any] | None = None
    """`evaluate` for arrays that contain dynamic dimensions."""
    infer: NodeRule[Sequence[TensorInfo]] | None = None
    """Infers a node's outputs, for an op that `shape` and `dtype` cannot describe."""
    check: Callable[..., None] | None = None
    """For a fused type whose regions random inputs cannot test: takes the region and the attributes, and raises
    `Refusal` or returns. It is a `Trials`, or a function that calls `verify` on the parts of the region."""
    pure: bool = True
    edge_cases: Callable[[Attributes], Iterable[InputMutator]] | None = None
    """From the attributes to further test inputs that random sampling would not produce, such as a masked row."""
    scale_attributes: Callable[[Attributes, Callable[[int], int]], Attributes] | None = None
    """Returns the attributes for shrunk tensors, given the mapping of each static size. With it, tests shrink."""
    axis_labels: NodeRule[Sequence[str]] | None = None
    """For an op of category OTHER: a string per present operand, then per output, with a character per axis.

    Axes with one letter shrink together in tests, or have size 1. An axis labelled `_` keeps its size.
    """
    shrink: ShrinkRule | None = None
    """For a type whose attributes fix its sizes: returns the inputs and attributes of a small node of the same
    structure. A lowering is then run on that node too, and verified there."""
    min_outputs: int | None = None
    """A lowering may return only this many outputs; the others are then computed by the original nodes."""
    allows_recomputation: bool = True
    """Whether a lowering is worthwhile if the original nodes must stay too, for inner tensors that are read outside."""
    check_attributes: Callable[..., None] | None = None
    """Takes the region and the attributes, and raises `Refusal` for a false attribute that `evaluate` does not read."""
    is_self_contained: Callable[[Attributes], bool] = lambda attrs: True
    """Whether the inputs and these attributes determine the result. If not, the op cannot become a custom node."""

    def __call__(self, *keywords: str | None, **attrs: Any) -> BoundOp:
        """Describe a native node: which keyword each input feeds (None for an operand), and the fixed arguments."""
        return BoundOp(self, attrs, {index: name for index, name in enumerate(keywords) if name})


@dataclass(frozen=True, eq=False)
class BoundOp:
    """An op with its arguments. Structurally equal nodes share one instance."""

    op: Op
    attrs: Mapping[str, Any] = field(default_factory=dict)
    keywords: Mapping[int, str] = field(default_factory=dict)
    """The inputs that are passed by keyword, by input index."""
    operand_indices: Sequence[int] | None = None
    """The input index of each operand, if the operands are not simply the inputs without a keyword."""
    derive_attrs: NodeRule[Attributes] | None = None
    """Returns the arguments that depend on a node's input shapes. Raises `Refusal` if they are unknown."""
    output_count: int | None = None
    """How many of the node's outputs are the op's, if not all."""

    def operands[T](self, inputs: Sequence[T]) -> Sequence[T]:
        if self.operand_indices is not None:
            return [inputs[index] for index in self.operand_indices if index < len(inputs)]
        if not self.keywords:
            return inputs
        return [item for index, item in enumerate(inputs) if index not in self.keywords]


@dataclass(frozen=True)
class NativeOp:
    """A native node as an op mapping sees it. Attributes for which the format has defaults are present."""

    attrs: Mapping[str, Any]
    inputs: int
    outputs: int
    version: int = 0

    def __getitem__(self, name: str) -> Any:
        return self.attrs[name]

    def get(self, name: str, default: object = None) -> Any:
        return self.attrs.get(name, default)


OpMapping = BoundOp | Callable[[NativeOp], BoundOp | None]
"""An op table's entry. None means that this use of the op has unknown semantics."""

INPUT = Op("input", pure=False)()
CONSTANT = Op("constant")()
