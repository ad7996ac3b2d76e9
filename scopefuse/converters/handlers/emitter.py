"""A small expression language that emits ONNX nodes into a tf2onnx graph, at any opset."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx
from numpy.typing import DTypeLike
from tf2onnx import utils
from tf2onnx.graph import Graph, Node

from scopefuse.converters.hazards import NO_GUARD_ATTRIBUTE
from scopefuse.errors import Refusal, require
from scopefuse.graph.tensor_info import Array

type Operand = Tensor | Array | np.generic | float | Sequence[int]
type Dim = Tensor | int
"""An int64 scalar, as an int if it is known during conversion."""
type Handler = Callable[..., Tensor | Sequence[Tensor] | None]
"""Takes an `Emitter` and the op's inputs. Returns its outputs, None to apply tf2onnx's handler,
or no outputs if the node needs no further change."""


def _define_operator(op: str, *, reflected: bool = False) -> Callable[[Tensor, Operand], Tensor]:
    return lambda lhs, rhs: lhs.emitter.emit(op, *((rhs, lhs) if reflected else (lhs, rhs)))


@dataclass(frozen=True)
class Tensor:
    """A tensor of the graph. Operators emit the ONNX op, so `/` truncates integers."""

    emitter: Emitter
    name: str

    __add__ = __radd__ = _define_operator("Add")
    __mul__ = __rmul__ = _define_operator("Mul")
    __sub__, __rsub__ = _define_operator("Sub"), _define_operator("Sub", reflected=True)
    __truediv__, __rtruediv__ = _define_operator("Div"), _define_operator("Div", reflected=True)
    __floordiv__ = __truediv__  # for dimensions, which are not negative
    __lt__, __gt__ = _define_operator("Less"), _define_operator("Greater")
    __and__, __or__, __xor__ = _define_operator("And"), _define_operator("Or"), _define_operator("Xor")

    def __invert__(self) -> Tensor:
        return self.emitter.Not(self)

    @property
    def dtype(self) -> np.dtype:
        return onnx.helper.tensor_dtype_to_np_dtype(self.emitter.graph.get_dtype(self.name))

    @property
    def is_float(self) -> bool:
        return self.dtype.kind in "fV"  # bfloat16 has kind V

    @property
    def shape(self) -> list[int] | None:
        """Unknown dimensions are -1."""
        shape = self.emitter.graph.get_shape(self.name)
        return None if shape is None else list(shape)

    @property
    def rank(self) -> int:
        if self.shape is None:
            raise Refusal(f"the rank of {self.name} is unknown")
        return len(self.shape)

    @property
    def is_constant(self) -> bool:
        return bool(self.emitter.graph.is_const(self.name))

    @property
    def value(self) -> Array:
        require(self.is_constant, f"{self.name} is not a constant")
        return np.asarray(self.emitter.graph.get_tensor_value(self.name, as_list=False))

    def cast(self, dtype: DTypeLike) -> Tensor:
        if self.dtype == dtype:
            return self
        return self.emitter.Cast(self, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def get_dim(self, axis: int) -> Dim:
        if self.shape and self.shape[axis] >= 0:
            return int(self.shape[axis])
        return self.emitter.Shape(self).get_element(axis if axis >= 0 else axis + self.rank)

    def get_element(self, index: int) -> Dim:
        """Return an element of an integer vector."""
        return int(self.value[index]) if self.is_constant else self.emitter.Gather(self.cast("int64"), np.int64(index))

    def unsqueeze(self, *axes: int) -> Tensor:
        axes = tuple(axis if axis >= 0 else axis + self.rank + len(axes) for axis in axes)
        return self.emitter.Unsqueeze(self, axes=axes) if axes else self

    def squeeze(self, *axes: int) -> Tensor:
        return self.emitter.Squeeze(self, axes=axes) if axes else self


class Emitter:
    """Translates one node. `b.Relu(x)` is short for `b.emit("Relu", x)`."""

    def __init__(self, graph: Graph, node: Node, apply_default: Callable[[], None]) -> None:
        self.graph, self.node, self.apply_default = graph, node, apply_default
        self.op: str = node.type
        self.opset: int = graph.opset
        self.get_attr = node.get_attr_value
        self.needs_guard = NO_GUARD_ATTRIBUTE not in node.attr

    def __getattr__(self, op: str) -> Callable[..., Tensor]:
        return partial(self.emit, op)

    def emit(self, op: str, *inputs: Operand, **parameters: Operand | str) -> Tensor:
        """Python scalars take the dtype of the last tensor input, and sequences are int64.

        Each of `parameters` becomes an attribute or an input, as the schema of `op` at this opset declares it.
        """
        require(onnx.defs.has(op, self.opset), f"ONNX has no {op} at opset {self.opset}")
        schema = onnx.defs.get_schema(op, self.opset)
        dtype = next((x.dtype for x in reversed(inputs) if isinstance(x, Tensor)), None)
        names = {index: self.to_tensor(x, dtype).name for index, x in enumerate(inputs)}
        input_indices, attributes = {formal.name: index for index, formal in enumerate(schema.inputs)}, {}
        for key, value in parameters.items():
            if key in schema.attributes:
                attributes[key] = value.value.tolist() if isinstance(value, Tensor) else value
            elif key in input_indices and not isinstance(value, str):
                names[input_indices[key]] = self.to_tensor(value).name
            else:
                raise Refusal(f"ONNX's {op} has no parameter {key} at opset {self.opset}")
        operands = [names.get(index, "") for index in range(max(names) + 1)]
        node = self.graph.make_node(op, operands, attributes, schema.min_output, op_name_scope=self.node.name)
        return Tensor(self, node.output[0])

    def to_tensor(self, value: Operand, dtype: DTypeLike | None = None) -> Tensor:
        if isinstance(value, Tensor):
            return value
        array = np.asarray(value, "int64" if isinstance(value, Sequence) else getattr(value, "dtype", dtype))
        return Tensor(self, self.graph.make_const(utils.make_name("const"), array).output[0])

    def require_opset(self, opset: int, variant: str) -> None:
        require(self.opset >= opset, f"{variant} needs opset {opset}, not {self.opset}")

    def replace_input(self, index: int, value: Operand) -> None:
        self.graph.replace_input(self.node, self.node.input[index], self.to_tensor(value).name, index)

    def replace_node(self, results: Sequence[Tensor]) -> None:
        """Produce the node's outputs from `results`, keeping the names and shapes that TensorFlow gave them."""
        outputs = list(zip(self.node.output, self.node.output_shapes, self.node.output_dtypes, results, strict=True))
        self.graph.remove_node(self.node.name)
        for name, shape, dtype, result in outputs:
            if shape is not None and not result.is_constant:
                self.graph.set_shape(result.name, shape)
            self.graph.make_node("Identity", [result.name], outputs=[name], shapes=[shape], dtypes=[dtype])

    def make_vector(self, *dims: Dim) -> Tensor:
        if len(static := [dim for dim in dims if isinstance(dim, int)]) == len(dims):
            return self.to_tensor(static)
        return self.Concat(*([dim] if isinstance(dim, int) else dim.unsqueeze(0) for dim in dims), axis=0)

    def make_range(self, size: Dim) -> Tensor:
        if isinstance(size, int):
            return self.to_tensor(np.arange(size))
        if self.opset >= 11:
            return self.Range(0, size, 1)
        return self.NonZero(self.Expand(np.True_, size.unsqueeze(0))).squeeze(0)

    def reshape(self, x: Tensor, shape: Tensor) -> Tensor:
        """Reshape as TensorFlow does, where 0 is a size and does not copy the input's dimension."""
        may_have_zero = not (shape.is_constant and shape.value.all())
        if may_have_zero and self.opset < 14 and self.needs_guard and shape.shape != [0]:
            # Give x a dimension of size 0 wherever `shape` has one, for Reshape to copy.
            column_shape = self.Concat([-1], self.Expand([1], self.Shape(shape) - 1), axis=0)
            x = self.Tile(self.Reshape(x, column_shape), shape.cast("bool").cast("int64"))
        result = self.Reshape(x, shape, **{"allowzero": 1} if may_have_zero and self.opset >= 14 else {})
        if result.shape is None and shape.shape and shape.shape[0] >= 0:
            self.graph.set_shape(result.name, [-1] * shape.shape[0])
        return result
