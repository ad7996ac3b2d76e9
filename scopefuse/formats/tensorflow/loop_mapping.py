"""Op mappings for TensorFlow's TensorArray and TensorList ops."""

from scopefuse.graph.op_schema import OpMapping
from scopefuse.semantics.ops import sequence

LOOP_OPS: dict[str, OpMapping] = {
    "StackPushV2": sequence.STACK_PUSH(),
    "TensorArrayGatherV3": lambda n: sequence.ARRAY_GATHER(dtype=n["dtype"], element=n["element_shape"]),
    "TensorArrayReadV3": lambda n: sequence.ARRAY_READ(dtype=n["dtype"]),
    "TensorArrayScatterV3": sequence.ARRAY_SCATTER(),
    "TensorArraySizeV3": sequence.ARRAY_SIZE(),
    "TensorArrayV3": lambda n: sequence.ARRAY(element=n["element_shape"], grows=n["dynamic_size"]),
    "TensorArrayWriteV3": sequence.ARRAY_WRITE(),
    "TensorListElementShape": lambda n: sequence.LIST_ELEMENT_SHAPE(dtype=n["shape_type"]),
    "TensorListFromTensor": sequence.LIST_FROM_TENSOR(None, "element"),
    "TensorListGetItem": lambda n: sequence.LIST_READ(None, None, "element", dtype=n["element_dtype"]),
    "TensorListLength": sequence.LIST_LENGTH(),
    "TensorListPushBack": sequence.LIST_PUSH(),
    "TensorListReserve": sequence.LIST_RESERVE("element"),
    "TensorListSetItem": lambda n: sequence.LIST_WRITE(grows=n["resize_if_index_out_of_bounds"]),
    "TensorListStack": lambda n: sequence.LIST_STACK(
        None, "element", dtype=n["element_dtype"], count=n["num_elements"]
    ),
}
