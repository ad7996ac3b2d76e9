"""Small models of either format, written as NumPy expressions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from types import FunctionType
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import ArrayLike, DTypeLike

from scopefuse.editing.editor import Editor, Format
from scopefuse.errors import GraphError
from scopefuse.graph.core import Port
from scopefuse.graph.op_schema import Attributes
from scopefuse.graph.symbolic_dims import Shape
from scopefuse.semantics.op_registry import NEUTRAL_OPS

type Operand = Tensor | ArrayLike

_NUMPY_NAMES = {
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "power": "pow",
    "negative": "neg",
    "absolute": "abs",
}
_REDUCTIONS = ("sum", "mean", "prod", "max", "min")

_prefix: ContextVar[str] = ContextVar("prefix", default="")


@contextmanager
def name_scope(name: str) -> Iterator[None]:
    """Within `build`, put the nodes that are created in this context in a scope."""
    token = _prefix.set(f"{_prefix.get()}{name}/")
    try:
        yield
    finally:
        _prefix.reset(token)


class Tensor(NDArrayOperatorsMixin):
    """Operators, NumPy's functions and methods named after neutral ops (`x.erf()`) each add a node."""

    def __init__(self, editor: Editor, port: Port) -> None:
        self._editor = editor
        self.port = port

    @property
    def shape(self) -> Shape:
        return self.port.shape

    @property
    def ndim(self) -> int:
        return self.port.rank

    def native(self, type: str, *others: Operand, **attrs: Any) -> Tensor:
        """Add a node of one of the format's own ops."""
        node = self._editor.add(type, *map(self._to_port, (self, *others)), name=self._create_name(type), **attrs)
        return Tensor(self._editor, node.output)

    def constant(self, value: Operand) -> Tensor:
        """A weight of this tensor's type, so that arithmetic on it creates nodes instead of running in NumPy."""
        return Tensor(self._editor, self._to_port(value))

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        return self._apply("reshape", self, shape=np.ravel(shape).tolist())

    def transpose(self, *axes: int | Sequence[int]) -> Tensor:
        return self._apply("transpose", self, perm=np.ravel(axes).tolist() or list(reversed(range(self.ndim))))

    def astype(self, dtype: DTypeLike) -> Tensor:
        return self._apply("cast", self, to=dtype if isinstance(dtype, str) else np.dtype(dtype).name)

    def __pow__(self, exponent: Operand) -> Any:
        # NumPy also maps `** 0.5` to sqrt. `np.power` creates a Pow node.
        return np.sqrt(self) if isinstance(exponent, float) and exponent == 0.5 else np.power(self, exponent)

    def __getattr__(self, op: str) -> Callable[..., Tensor]:
        if op not in NEUTRAL_OPS:
            raise AttributeError(f"there is no neutral op named {op!r}")
        return partial(self._reduce if op in _REDUCTIONS else self._apply, op, self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Operand, **options: object) -> Any:
        if method != "__call__" or options.keys() - {"out"}:
            return NotImplemented
        return self._apply(_NUMPY_NAMES.get(ufunc.__name__, ufunc.__name__), *operands)

    def __array_function__(self, function: FunctionType, types: object, arguments: Any, options: Attributes) -> Any:
        match function.__name__, arguments:
            case "clip", (x, low, high):
                return np.minimum(np.maximum(x, low), high)
            case "concatenate", (parts, *rest):
                return self._apply("concat", *parts, axis=options.get("axis", next(iter(rest), 0)))
            case "where", _ if self._editor.format == "tensorflow":
                return arguments[0].native("SelectV2", *map(self.constant, arguments[1:]))
            case "where", _:
                return self._apply("where", *arguments)
            case name, (Tensor() as x, *rest) if name in (*_REDUCTIONS, "reshape", "transpose"):
                return getattr(x, name)(*rest, **options)
        return NotImplemented

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("a Tensor has no values; use a method named after the neutral op, such as x.erf()")

    def _reduce(self, op: str, x: Tensor, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Tensor:
        axes = list(range(x.ndim)) if axis is None else np.ravel(axis).tolist()
        return self._apply(op, x, axes=axes, keepdims=keepdims)

    def _apply(self, op: str, *operands: Operand, **attrs: Any) -> Tensor:
        template = next((x for x in operands if isinstance(x, Tensor) and x.port.dtype != "bool"), self)
        if self._editor.format == "onnx" and op in ("square", "rsqrt"):
            return self * self if op == "square" else self.sqrt().reciprocal()
        node = self._editor.add_neutral(op, *map(template._to_port, operands), name=self._create_name(op), **attrs)
        return Tensor(self._editor, node.output)

    def _to_port(self, value: Operand) -> Port:
        """Return the port for `value`. Scalars and float arrays take this tensor's dtype; other arrays keep theirs."""
        if isinstance(value, Tensor):
            return value.port
        keeps_dtype = (isinstance(value, np.ndarray) and value.dtype.kind != "f") or self.port.dtype == "bool"
        dtype = None if keeps_dtype else self.port.dtype
        return self._editor.add_constant(value, dtype, name=self._create_name("constant"))

    def _create_name(self, op: str) -> str:
        return self._editor.graph.unique_name(_prefix.get() + op)


def build(
    function: Callable[..., Tensor | Sequence[Tensor]],
    format: Format = "onnx",
    /,
    *,
    dtype: str = "float32",
    opset: int = 18,
    **shapes: Sequence[int | str],
) -> Any:
    """Return a ModelProto or a GraphDef that computes `function` of inputs with these names and shapes.

    A string in a shape names a dynamic dimension. Arrays become weights. The outputs are `y`, `y_1` and so on.
    """
    editor = Editor.new(format, opset=opset)
    results = function(*(Tensor(editor, editor.add_input(name, shape, dtype)) for name, shape in shapes.items()))
    for index, result in enumerate(results if isinstance(results, Sequence) else [results]):
        if not isinstance(result, Tensor):
            raise GraphError(f"the function returned {type(result).__name__}, which does not depend on its inputs")
        editor.add_output(result.port, editor.graph.unique_name(f"y_{index}" if index else "y"))
    return editor.to_message()
