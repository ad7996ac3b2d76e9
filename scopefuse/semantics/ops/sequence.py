"""The lists that loops read rows from and collect results in.

A `list_` op passes its list by value. Such a list has the type "variant" and the shape that it would have if stacked.
An `array_` op changes its list in place through a handle, and is ordered by a scalar that it forwards, the flow.
The handle's shape is the array's length.
"""

import numpy as np

from scopefuse.graph.core import Node, Port
from scopefuse.graph.loop_parts import size_in
from scopefuse.graph.loops import array_of, array_users
from scopefuse.graph.op_schema import Op
from scopefuse.graph.symbolic_dims import Dim, Shape, Size, SymbolRole, has_role, unify_dims
from scopefuse.graph.tensor_info import TensorInfo

_FLOW = TensorInfo.intern("float32", ())


def _parse_element_shape(sizes: object) -> Shape | None:
    """In the ops' arguments, -1 is an unknown dimension, and a value that is not a list is an unknown rank."""
    if not isinstance(sizes, list | tuple):
        return None
    return tuple(
        size if isinstance(size, int) and size >= 0 else Dim.fresh("element", SymbolRole.LIST_ELEMENT) for size in sizes
    )


def _merge_shapes(*shapes: Shape | None) -> Shape | None:
    """Merge several valid shapes of one tensor. A static dimension takes precedence, then the first."""
    known = [shape for shape in shapes if shape is not None]
    sizes = zip(*known, strict=True)
    return tuple(next((s for s in axis if isinstance(s, int)), axis[0]) for axis in sizes) if known else None


def _get_length(port: Port) -> Size:
    size = size_in(port)
    return Dim.fresh() if size is None or (isinstance(size, int) and size < 0) else size


def _prepend_length(length: Size, element: Shape | None) -> Shape | None:
    return None if element is None else (length, *element)


def _infer_list_element(node: Node) -> Shape | None:
    # A file declares a list to be a scalar, which says nothing of its elements.
    shape = node.operands[0].facts.shape
    return _merge_shapes(shape[1:] if shape else None, _parse_element_shape(node.arguments["element"]))


def _infer_list_reserve(node: Node) -> list[TensorInfo]:
    return [
        TensorInfo.intern(
            "variant", _prepend_length(_get_length(node.operands[0]), _parse_element_shape(node.arguments["element"]))
        )
    ]


def _infer_list_write(node: Node) -> list[TensorInfo]:
    list_shape, _, item = (port.facts.shape for port in node.operands)
    if not list_shape or node.arguments.get("grows"):
        return [TensorInfo.intern("variant")]
    written = item if item is not None and len(item) == len(list_shape) - 1 else [None] * (len(list_shape) - 1)
    return [
        TensorInfo.intern("variant", (list_shape[0], *map(_merge_written_size, list_shape[1:], written, strict=False)))
    ]


def _merge_written_size(list_size: Size, written: Size | None) -> Size:
    if has_role(list_size, SymbolRole.LIST_ELEMENT):
        unify_dims(list_size, list_size if written is None else written)
        return list_size
    return list_size if written == list_size else Dim.fresh()


def _infer_list_stack(node: Node) -> list[TensorInfo]:
    shape, count = node.operands[0].facts.shape, node.arguments["count"]
    length = count if count >= 0 else shape[0] if shape else Dim.fresh()
    return [TensorInfo.intern(node.arguments["dtype"], _prepend_length(length, _infer_list_element(node)))]


def _infer_array_element(node: Node) -> Shape | None:
    """An array's elements have the shape of what its only writer stores."""
    written, declared = None, None
    if array := array_of(node.operands[0]):
        declared = _parse_element_shape(array.arguments["element"])
        writers = [user for user in array_users(array) if user.op not in ("array_read", "array_gather", "array_size")]
        # A writer that comes later in topological order has not been inferred yet.
        if (
            len(writers) == 1
            and writers[0].op in ("array_write", "array_scatter")
            and writers[0].topological_index < node.topological_index
        ):
            shape = writers[0].operands[2].facts.shape
            written = shape and shape[writers[0].op == "array_scatter" :]
    return _merge_shapes(written, declared, _parse_element_shape(node.arguments.get("element")))


def _infer_array_gather(node: Node) -> list[TensorInfo]:
    (count,) = node.operands[1].facts.shape or (Dim.fresh(),)
    return [TensorInfo.intern(node.arguments["dtype"], _prepend_length(count, _infer_array_element(node)))]


def _infer_array(node: Node) -> list[TensorInfo]:
    return [TensorInfo.intern("resource", None if node.arguments["grows"] else (_get_length(node.operands[0]),)), _FLOW]


def _infer_array_size(node: Node) -> list[TensorInfo]:
    shape = node.operands[0].facts.shape
    value = np.array(shape[0], np.int32 if isinstance(shape[0], int) else object) if shape else None
    return [TensorInfo.intern("int32", (), value)]


def _infer_sequence_length(node: Node) -> list[TensorInfo]:
    """The length is known where the sequence holds the rows of a tensor."""
    split = node.operands[0].node
    if split.op != "split_to_sequence" or split.arguments.get("sizes", 1) != 1 or not split.operands[0].facts.shape:
        return [TensorInfo.intern("int64", ())]
    length = split.operands[0].shape[split.arguments["axis"]]
    return [TensorInfo.intern("int64", (), np.array(length, np.int64 if isinstance(length, int) else object))]


SEQUENCE_EMPTY = Op("sequence_empty", infer=lambda node: [])
SEQUENCE_INSERT = Op("sequence_insert", infer=lambda node: [])
SEQUENCE_LENGTH = Op("sequence_length", infer=_infer_sequence_length)

LIST_RESERVE = Op("list_reserve", infer=_infer_list_reserve)
LIST_FROM_TENSOR = Op(
    "list_from_tensor", infer=lambda node: [TensorInfo.intern("variant", node.operands[0].facts.shape)]
)
LIST_READ = Op("list_read", infer=lambda node: [TensorInfo.intern(node.arguments["dtype"], _infer_list_element(node))])
LIST_WRITE = Op("list_write", infer=_infer_list_write)
LIST_PUSH = Op("list_push", infer=lambda node: [TensorInfo.intern("variant")])
LIST_LENGTH = Op("list_length", infer=lambda node: [TensorInfo.intern("int32", ())])
LIST_ELEMENT_SHAPE = Op("list_element_shape", infer=lambda node: [TensorInfo.intern(node.arguments["dtype"])])
LIST_STACK = Op("list_stack", infer=_infer_list_stack)

ARRAY = Op("array", infer=_infer_array, pure=False)
ARRAY_SCATTER = Op("array_scatter", infer=lambda node: [_FLOW], pure=False)
ARRAY_WRITE = Op("array_write", infer=lambda node: [_FLOW], pure=False)
ARRAY_READ = Op(
    "array_read",
    infer=lambda node: [TensorInfo.intern(node.arguments["dtype"], _infer_array_element(node))],
    pure=False,
)
ARRAY_GATHER = Op("array_gather", infer=_infer_array_gather, pure=False)
STACK_PUSH = Op("stack_push", infer=lambda node: [node.operands[1].facts], pure=False)
ARRAY_SIZE = Op("array_size", infer=_infer_array_size, pure=False)
