"""Tracing a formula on sample arrays, to infer which ops a graph that computes it may contain."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice, product
from typing import Any, Literal, get_args, get_origin

import numpy as np

from scopefuse.graph.core import Node
from scopefuse.graph.op_schema import OpCategory
from scopefuse.graph.tensor_info import Array
from scopefuse.matching.signature import Parameter, Signature

_SIZE = 12
_MAX_ATTRIBUTE_SAMPLES = 16
_MAX_SHAPE_SAMPLES = 256
_NUMPY_FUNCTIONS = {
    OpCategory.CONTRACT: "matmul matvec vecmat vecdot dot inner outer einsum tensordot",
    OpCategory.TRANSPOSE: "transpose matrix_transpose swapaxes moveaxis rollaxis",
    OpCategory.INDEX: "getitem setitem take split array_split concatenate stack unstack flip roll pad",
    OpCategory.REDUCE: "reduce norm",
}
_CATEGORIES = {name: category for category, names in _NUMPY_FUNCTIONS.items() for name in names.split()}
_REDUCING_CATEGORIES = (OpCategory.ALONG_AXIS, OpCategory.OTHER)
# Exporters rearrange these freely, so none of them is certain to be in a decomposition.
_ARITHMETIC_UFUNCS = frozenset({"add", "subtract", "multiply", "divide", "negative", "reciprocal", "square", "power"})
_ARITHMETIC_OPS = frozenset({"add", "sub", "mul", "div", "neg", "reciprocal", "square", "squared_difference", "pow"})


@dataclass
class Trace:
    """What a formula did on sample inputs."""

    categories: set[OpCategory] = field(default_factory=set)
    nonlinear_count: int = 0
    """The largest number of elementwise calls other than arithmetic in one run."""
    output_count: int = 0
    """0 if every run raised an exception, the first of which is `error`."""
    error: Exception | None = None

    def is_anchor(self, node: Node) -> bool:
        """Return whether `node` is of the rarest class of ops that the formula uses."""
        if self.nonlinear_count:
            is_arithmetic = node.op in _ARITHMETIC_OPS and node.op != "pow"
            is_elementwise = node.kind is OpCategory.ELEMENTWISE and node.op not in ("identity", "cast")
            return (is_elementwise and not is_arithmetic) or node.kind is OpCategory.ALONG_AXIS or node.op == "norm"
        if category := next((category for category in _NUMPY_FUNCTIONS if category in self.categories), None):
            return _get_category(node) is category
        return node.op in _ARITHMETIC_OPS

    def rules_out(self, node: Node) -> bool:
        """Return whether `node` reduces, as a norm or a softmax does, although the formula does not."""
        may_reduce = not self.output_count or OpCategory.REDUCE in self.categories
        return not may_reduce and node.kind in _REDUCING_CATEGORIES and "axes" in node.arguments

    def is_traversable(self, node: Node) -> bool:
        """Return whether the search must pass through `node`. Without a complete trace, every category counts."""
        categories = self.categories if self.output_count else _NUMPY_FUNCTIONS
        if (category := _get_category(node)) is OpCategory.TRANSPOSE and OpCategory.CONTRACT in categories:
            return True  # An einsum hides its transposes.
        return category in categories or (self.nonlinear_count != 1 and self.is_anchor(node))


def _get_category(node: Node) -> OpCategory:
    return OpCategory.CONTRACT if node.op in ("gemm", "conv") else node.kind


def trace_formula(function: Callable[..., object], signature: Signature) -> Trace:
    """Run `function` for each combination of its flags, on the first sample shapes that it accepts."""
    trace, names = Trace(), [parameter.name for parameter in signature.attributes]
    for values in islice(product(*map(_list_sample_values, signature.attributes)), _MAX_ATTRIBUTE_SAMPLES):
        for shapes in islice(_enumerate_shapes(len(signature.tensors)), _MAX_SHAPE_SAMPLES):
            calls: list[tuple[str, bool]] = []
            try:
                with np.errstate(all="ignore"):
                    arrays = [_TracedArray.wrap(np.full(shape, 0.5), calls) for shape in shapes]
                    outputs = function(*arrays, **dict(zip(names, values, strict=True)))
            except Exception as error:  # The sample may be at fault, so no exception is fatal.
                trace.error = trace.error or error
                continue
            trace.categories.update(_CATEGORIES[name] for name, _ in calls if name in _CATEGORIES)
            trace.nonlinear_count = max(trace.nonlinear_count, sum(is_nonlinear for _, is_nonlinear in calls))
            trace.output_count = len(outputs) if isinstance(outputs, tuple | list) else 1
            break
    return trace


def _list_sample_values(parameter: Parameter) -> Iterable[object]:
    if get_origin(parameter.hint) is Literal:
        return get_args(parameter.hint)
    if parameter.hint is bool:
        return (False, True)
    if not parameter.is_required:
        return [parameter.default]
    return [{"axes": (-1,), "axis": -1}.get(parameter.marker, 0.5 if parameter.hint is float else 2)]


def _enumerate_shapes(tensor_count: int) -> Iterator[tuple[tuple[int, ...], ...]]:
    """Yield shapes for the tensor parameters: first equal ones for all but the data, then every combination."""
    data_shapes = [(_SIZE,) * rank for rank in (3, 2, 4)]
    other_shapes = [(_SIZE, _SIZE), (_SIZE,), (_SIZE // 2,), (_SIZE // 2, _SIZE), *data_shapes[::2]]
    yield from ((data, *[other] * (tensor_count - 1)) for data in data_shapes for other in other_shapes)
    yield from product(data_shapes, *[other_shapes[: 4 if tensor_count < 5 else 2]] * (tensor_count - 1))


class _TracedArray(np.ndarray):
    """Appends each NumPy call on it, and whether that is a nonlinear elementwise function, to `calls`."""

    calls: list[tuple[str, bool]]

    @staticmethod
    def wrap(value: object, calls: list[tuple[str, bool]]) -> object:
        if isinstance(value, tuple | list):
            return [_TracedArray.wrap(item, calls) for item in value]
        if isinstance(value, np.ndarray):
            value = value.view(_TracedArray)
            value.calls = calls
        return value

    def __array_finalize__(self, base: Array | None) -> None:
        self.calls = getattr(base, "calls", [])

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Array, **options: Any) -> object:
        name = ufunc.__name__ if method == "__call__" else method
        self.calls.append((name, name not in _ARITHMETIC_UFUNCS and name not in _CATEGORIES))
        if "out" in options:
            options["out"] = tuple(map(np.asarray, options["out"]))
        return self.wrap(getattr(ufunc, method)(*map(np.asarray, inputs), **options), self.calls)

    def __array_function__(
        self,
        function: Callable[..., object],
        types: Iterable[type],
        args: Iterable[object],
        kwargs: Mapping[str, object],
    ) -> object:
        self.calls.append((function.__name__, function is np.where))
        result = super().__array_function__(function, types, args, kwargs)
        return self.wrap(result, self.calls) if isinstance(result, np.ndarray) else result


def _trace_method(name: str, call: str) -> None:
    """Record the methods and properties of arrays that no NumPy protocol intercepts."""
    member = getattr(np.ndarray, name)

    def record(self: _TracedArray, *args: object, **kwargs: object) -> object:
        self.calls.append((call, False))
        return member(self, *args, **kwargs) if callable(member) else member.__get__(self)

    setattr(_TracedArray, name, record if callable(member) else property(record))


for _name in ("T", "mT", "transpose", "swapaxes"):
    _trace_method(_name, "transpose")
for _name in ("__getitem__", "__setitem__", "take", "dot"):
    _trace_method(_name, _name.strip("_"))
