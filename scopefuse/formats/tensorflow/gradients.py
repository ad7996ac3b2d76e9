"""The gradient of a fused call must be correct or raise an error.

`tf.saved_model.load` differentiates a function with the same Python rules as any graph, given its arguments' shapes.
`tf.gradients` on an imported graph uses TensorFlow's C++ rules instead, which for some ops are silently wrong.
"""

from collections.abc import Iterator

from scopefuse.formats.tensorflow import protos
from scopefuse.graph.core import Graph, Port
from scopefuse.graph.op_schema import OpCategory
from scopefuse.graph.traversal import breadth_first
from scopefuse.semantics.ops.control_flow import HANDLES

# The C++ rules for these assume that the reduced axes are dropped.
_KEEPDIMS_UNAWARE_OPS = ("Max", "Min")


def has_incorrect_gradient(body: Graph) -> bool:
    """Return whether the C++ rules might be wrong for `body`: they give zeros for loops and skip custom gradients."""
    nodes = (node for node in body if node.native is not None)
    return any(
        node.kind is OpCategory.CONTROL
        or node.bodies
        or node.type in _KEEPDIMS_UNAWARE_OPS
        or "_gradient_op_type" in node.native.attr
        for node in nodes
    )


def describe_arguments(function: protos.FunctionDef, body: Graph) -> None:
    """Record what the Python rules need: the shape of each argument, or for a resource that of its variable."""
    for arg, node in zip(function.signature.input_arg, body.inputs, strict=True):
        info = node.output.facts
        protos.write_shape(function.attr["_input_shapes"].list.shape.add(), () if info.dtype in HANDLES else info.shape)
        if info.dtype == "resource" and (dtype := _find_variable_dtype(node.output)):
            protos.write_shape(arg.handle_data.add(dtype=dtype).shape, info.shape)


def _find_variable_dtype(handle: Port) -> protos.DTypeCode | None:
    """Return the dtype code that the consumers of a resource `handle` declare, through control flow."""
    consumers = (node for port in breadth_first([handle], _find_forwarded_handles) for node in port.consumers)
    attrs = (node.native.attr for node in consumers if node.native is not None)
    return next((attr["dtype"].type for attr in attrs if "dtype" in attr), None)


def _find_forwarded_handles(handle: Port) -> Iterator[Port]:
    for node, index in handle.uses:
        index -= node.op in ("if", "case")
        arguments = [body.inputs[index].output for body in node.bodies if 0 <= index < len(body.inputs)]
        yield from arguments or (port for port in node.outputs if port.dtype == "resource")
