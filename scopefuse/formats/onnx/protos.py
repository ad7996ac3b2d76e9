"""ONNX's tensors, types and attributes, to and from Python."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from scopefuse.formats import tensors
from scopefuse.formats.schemas import message_class
from scopefuse.graph.symbolic_dims import Dim, Size
from scopefuse.graph.tensor_info import UNKNOWN_TENSOR_INFO, Array, TensorInfo

if TYPE_CHECKING:
    import onnx

ModelProto = message_class("onnx.ModelProto")
NodeProto = message_class("onnx.NodeProto")
TensorProto = message_class("onnx.TensorProto")
Attribute = message_class("onnx.AttributeProto")

_RENAMED = {"FLOAT": "float32", "DOUBLE": "float64"}
DTYPES: dict[int, str] = {code: _RENAMED.get(name, name.lower()) for name, code in TensorProto.DataType.items() if code}
DTYPE_CODES = {name: code for code, name in DTYPES.items()}
_LISTS = {
    "float32": "float_data",
    "float64": "double_data",
    "int64": "int64_data",
    "uint32": "uint64_data",
    "uint64": "uint64_data",
}

_READERS: dict[int, Callable[[onnx.AttributeProto], object]] = {
    Attribute.FLOAT: lambda a: a.f,
    Attribute.INT: lambda a: a.i,
    Attribute.STRING: lambda a: a.s.decode(errors="replace"),
    Attribute.TENSOR: lambda a: a.t,
    Attribute.FLOATS: lambda a: list(a.floats),
    Attribute.INTS: lambda a: list(a.ints),
    Attribute.STRINGS: lambda a: [item.decode(errors="replace") for item in a.strings],
}


def is_external(tensor: onnx.TensorProto) -> bool:
    return bool(tensor.data_location == TensorProto.EXTERNAL)


def get_value_list(tensor: onnx.TensorProto) -> Sequence[float]:
    values: Sequence[float] = getattr(tensor, _LISTS.get(DTYPES[tensor.data_type], "int32_data"))
    return values


def stored_bytes(tensor: onnx.TensorProto) -> bytes:
    return tensor.raw_data or tensors.pack_list(get_value_list(tensor), DTYPES[tensor.data_type])


def tensor_facts(tensor: onnx.TensorProto, content: Callable[[onnx.TensorProto], bytes] = stored_bytes) -> TensorInfo:
    dtype, shape = DTYPES.get(tensor.data_type), tuple(tensor.dims)
    if not tensors.is_plausible(shape):
        return TensorInfo.intern(dtype, weight=True)
    if dtype not in tensors.NUMERIC or math.prod(shape) > tensors.MAX_INSPECTED:
        return TensorInfo.intern(dtype, shape, weight=True)
    return TensorInfo.constant(tensors.from_bytes(content(tensor), dtype, shape), dtype)


def make_tensor(array: Array, dtype: str) -> Any:
    return TensorProto(dims=array.shape, data_type=DTYPE_CODES[dtype], raw_data=tensors.to_bytes(array, dtype))


_CONSTANT_ATTRIBUTES = {
    Attribute.TENSOR: "value",
    Attribute.FLOAT: "value_float",
    Attribute.FLOATS: "value_floats",
    Attribute.INT: "value_int",
    Attribute.INTS: "value_ints",
}


def constant_tensor(node: onnx.NodeProto) -> Any:
    """The tensor of a Constant node, however it is given; None if it is sparse, text or the caller's."""
    if len(node.attribute) != 1 or node.attribute[0].ref_attr_name:
        return None
    attribute = node.attribute[0]
    if attribute.name != _CONSTANT_ATTRIBUTES.get(attribute.type):
        return None  # onnxruntime ignores the name in a graph, but not in a function.
    if attribute.type == Attribute.TENSOR:
        return attribute.t
    dtype = "float32" if attribute.type in (Attribute.FLOAT, Attribute.FLOATS) else "int64"
    return make_tensor(np.array(_READERS[attribute.type](attribute), dtype), dtype)


def type_facts(
    declared: onnx.TypeProto, symbols: dict[str, Dim], *, anonymous: Callable[[], Size] = Dim.fresh
) -> TensorInfo:
    """What a TypeProto says. Sizes with the same name are the same size, throughout the model."""
    if not declared.HasField("tensor_type"):
        return UNKNOWN_TENSOR_INFO

    def size(dim: onnx.TensorShapeProto.Dimension) -> Size:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return dim.dim_value
        if dim.dim_param in ("", "?", "None", "-1"):
            return anonymous()
        if dim.dim_param not in symbols:
            symbols[dim.dim_param] = Dim.fresh(dim.dim_param)
        return symbols[dim.dim_param]

    tensor = declared.tensor_type
    shape = tuple(map(size, tensor.shape.dim)) if tensor.HasField("shape") else None
    return TensorInfo.intern(DTYPES.get(tensor.elem_type), shape if tensors.is_plausible(shape or ()) else None)


def write_tensor_type(tensor_type: onnx.TypeProto.Tensor, info: TensorInfo) -> None:
    tensor_type.elem_type = DTYPE_CODES[str(info.dtype)]
    if info.shape is not None:
        tensor_type.shape.SetInParent()
        for size in info.shape:
            tensor_type.shape.dim.add(dim_value=size if isinstance(size, int) else None)


def describe_placement(node: onnx.NodeProto) -> str:
    """Return a node's layer annotation and pipeline stages, by which runtimes assign it to a device."""
    parts = [f"layer {entry.value}" for entry in node.metadata_props if entry.key == "layer_ann"]
    parts += [f"{each.configuration_id} stage {each.pipeline_stage}" for each in node.device_configurations]
    return " ".join(parts)


def read_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {a.name: _READERS[a.type](a) for a in node.attribute if a.type in _READERS and not a.ref_attr_name}


def set_attributes(node: onnx.NodeProto, attrs: Mapping[str, object]) -> None:
    """Replace or add attributes; None removes one. What ONNX has no type for is stored as JSON."""
    for index in reversed([index for index, attribute in enumerate(node.attribute) if attribute.name in attrs]):
        del node.attribute[index]
    for name, value in attrs.items():
        if value is not None:
            node.attribute.add(name=name, **_attribute_fields(value))


def _attribute_fields(value: object) -> dict[str, Any]:
    if isinstance(value, TensorProto):
        return {"type": Attribute.TENSOR, "t": value}
    if isinstance(value, int):
        return {"type": Attribute.INT, "i": int(value)}
    if isinstance(value, float):
        return {"type": Attribute.FLOAT, "f": value}
    if isinstance(value, list | tuple):
        if all(isinstance(item, int) for item in value):
            return {"type": Attribute.INTS, "ints": map(int, value)}
        if all(isinstance(item, int | float) for item in value):
            return {"type": Attribute.FLOATS, "floats": value}
        if all(isinstance(item, str) for item in value):
            return {"type": Attribute.STRINGS, "strings": [item.encode() for item in value]}
    return {"type": Attribute.STRING, "s": (value if isinstance(value, str) else json.dumps(value)).encode()}
