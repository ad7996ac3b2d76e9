"""TensorFlow's tensors, shapes and attributes, to and from Python."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from scopefuse.errors import ModelError, require
from scopefuse.formats import tensors
from scopefuse.formats.schemas import message_class
from scopefuse.formats.wire import LazyTensorStore, join_chunks
from scopefuse.graph.symbolic_dims import Dim, Shape
from scopefuse.graph.tensor_info import Array, TensorInfo
from scopefuse.limits import MAX_EXPANDED_ELEMENTS, MAX_RANK

if TYPE_CHECKING:  # The stubs describe the same messages as the private descriptor pool.
    from tensorflow.core.framework import attr_value_pb2, function_pb2, graph_pb2, node_def_pb2, op_def_pb2, tensor_pb2
    from tensorflow.core.framework.tensor_shape_pb2 import TensorShapeProto
    from tensorflow.core.framework.types_pb2 import DataType
    from tensorflow.core.protobuf import meta_graph_pb2

    AttrValue = attr_value_pb2.AttrValue
    type DTypeCode = DataType.ValueType
    FunctionDef = function_pb2.FunctionDef
    GraphDef = graph_pb2.GraphDef
    MetaGraphDef = meta_graph_pb2.MetaGraphDef
    NodeDef = node_def_pb2.NodeDef
    OpDef = op_def_pb2.OpDef
    TensorInfoProto = meta_graph_pb2.TensorInfo
    TensorProto = tensor_pb2.TensorProto
else:
    GraphDef = message_class("tensorflow.GraphDef")
    NodeDef = message_class("tensorflow.NodeDef")
    TensorProto = message_class("tensorflow.TensorProto")

REF_OFFSET = 100
_DATA_TYPE_ENUM = message_class("tensorflow.TensorProto").DESCRIPTOR.fields_by_name["dtype"].enum_type
_RENAMED = {"DT_FLOAT": "float32", "DT_DOUBLE": "float64", "DT_HALF": "float16"}
DTYPE_CODES: dict[str, DTypeCode] = {
    _RENAMED.get(value.name, value.name[3:].lower()): value.number
    for value in _DATA_TYPE_ENUM.values
    if 0 < value.number < REF_OFFSET
}
DTYPES = {code + offset: name for name, code in DTYPE_CODES.items() for offset in (0, REF_OFFSET)}
_FIELDS = {"string": "s", "int": "i", "float": "f", "bool": "b"}
_VALUE_LIST_FIELDS = {
    "float32": "float_val", "float64": "double_val", "float16": "half_val", "bfloat16": "half_val",
    "int64": "int64_val", "uint32": "uint32_val", "uint64": "uint64_val", "bool": "bool_val",
}  # fmt: skip


@dataclass(frozen=True)
class DTypeAttribute:
    """Marks dtype names for `set_attributes`, which would otherwise store them as text."""

    value: str | list[str]


def read_shape(shape: TensorShapeProto) -> Shape | None:
    sizes = tuple(dim.size if dim.size >= 0 else Dim.fresh() for dim in shape.dim)
    return sizes if not shape.unknown_rank and tensors.is_plausible(sizes) else None


def write_shape(message: TensorShapeProto, shape: Shape | None) -> None:
    message.Clear()
    message.SetInParent()
    message.unknown_rank = shape is None
    for size in shape or ():
        message.dim.add(size=size if isinstance(size, int) else -1)


def _decode_elements(tensor: TensorProto, dtype: str, payloads: LazyTensorStore) -> Array:
    """Return the stored elements. In a value list the last element repeats, and an empty list means zeros."""
    if content := tensor.tensor_content:
        element_count = math.prod(dim.size for dim in tensor.tensor_shape.dim)
        return tensors.from_bytes(join_chunks(payloads.restore(content)), dtype, [element_count])
    values = getattr(tensor, _VALUE_LIST_FIELDS.get(dtype, "int_val")) or [0]
    content = join_chunks(payloads.restore_list(values, dtype))
    return tensors.from_bytes(content, dtype, [len(content) // tensors.item_size(dtype)])


def decode_tensor(tensor: TensorProto, payloads: LazyTensorStore) -> Array:
    shape = tuple(dim.size for dim in tensor.tensor_shape.dim)
    if not tensors.is_plausible(shape):
        raise ModelError(f"a constant has the invalid shape {list(shape[:MAX_RANK])}")
    elements, count = _decode_elements(tensor, DTYPES[tensor.dtype], payloads), math.prod(shape)
    require(count <= max(elements.size, MAX_EXPANDED_ELEMENTS), f"a constant would expand to {count:,} elements")
    if elements.size == 1:
        return np.broadcast_to(elements[0], shape)
    return np.pad(elements[:count], (0, max(0, count - elements.size)), "edge" if count else "constant").reshape(shape)


def read_tensor_info(tensor: TensorProto, payloads: LazyTensorStore) -> TensorInfo:
    dtype, shape = DTYPES.get(tensor.dtype), tuple(dim.size for dim in tensor.tensor_shape.dim)
    if not tensors.is_plausible(shape):
        return TensorInfo.intern(dtype, weight=True)
    if dtype not in tensors.NUMERIC:
        return TensorInfo.intern(dtype, shape, weight=True)
    if math.prod(shape) <= tensors.MAX_INSPECTED:
        return TensorInfo.constant(np.array(decode_tensor(tensor, payloads)), dtype)
    is_uniform = not tensor.tensor_content and len(getattr(tensor, _VALUE_LIST_FIELDS.get(dtype, "int_val"))) <= 1
    return TensorInfo.intern(
        dtype, shape, fill=np.asarray(_decode_elements(tensor, dtype, payloads)[0]) if is_uniform else None, weight=True
    )


def make_tensor(array: Array, dtype: str) -> TensorProto:
    tensor = TensorProto(dtype=DTYPE_CODES[dtype], tensor_content=tensors.to_bytes(array, dtype))
    write_shape(tensor.tensor_shape, array.shape)
    return tensor


def has_type(attribute: AttrValue, declared: str) -> bool:
    """Return whether `attribute` has the type `declared` by the op's definition, such as `int` or `list(type)`."""
    if declared.startswith("list("):
        fields, item_type = {field.name for field, _ in attribute.list.ListFields()}, declared[5:-1]
        return attribute.WhichOneof("value") in ("list", None) and fields <= {_FIELDS.get(item_type, item_type)}
    return attribute.WhichOneof("value") == _FIELDS.get(declared, declared)


def read_attribute(attribute: AttrValue) -> object:
    """Decode `attribute`: dtypes and functions to names, shapes to tuples. Raises LookupError for a placeholder."""
    kind = attribute.WhichOneof("value")
    if kind == "list":
        return [_decode_value(field.name, item) for field, items in attribute.list.ListFields() for item in items]
    if kind == "placeholder":
        raise LookupError("the attribute is a placeholder that the function's caller sets")
    return _decode_value(kind, getattr(attribute, kind)) if kind else None


def _decode_value(kind: str, value: Any) -> object:
    match kind:
        case "s":
            return value.decode(errors="replace")
        case "type":
            return DTYPES.get(value)
        case "shape":
            return read_shape(value)
        case "func":
            return value.name
    return value


def set_attributes(node: NodeDef, attrs: Mapping[str, object]) -> None:
    """Store `attrs` in `node`. A value for which TensorFlow has no attribute type is stored as JSON."""
    for name, value in attrs.items():
        if value is not None:
            node.attr[name].Clear()
            _encode_attribute(node.attr[name], value)


def _encode_attribute(attribute: AttrValue, value: Any) -> None:
    if isinstance(value, TensorProto):
        attribute.tensor.CopyFrom(value)
        return
    is_dtype = isinstance(value, DTypeAttribute)
    value = value.value if is_dtype else value
    items = list(value) if isinstance(value, list | tuple) else [value]
    kinds = {"b": bool, "i": int, "f": int | float, "type" if is_dtype else "s": str}
    field = next((field for field, kind in kinds.items() if all(isinstance(item, kind) for item in items)), None)
    if field is None:
        attribute.s = json.dumps(value).encode()
        return
    items = [DTYPE_CODES[item] if is_dtype else item.encode() if field == "s" else item for item in items]
    if isinstance(value, list | tuple):
        attribute.list.SetInParent()
        getattr(attribute.list, field).extend(items)
    else:
        setattr(attribute, field, items[0])
