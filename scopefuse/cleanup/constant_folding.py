"""Replacing nodes that read only constants by their results, which are computed when the model is written."""

import math
from collections.abc import Iterable
from functools import partial

import numpy as np

from scopefuse.backend.builder import Builder, InsertionPoint
from scopefuse.errors import Refusal
from scopefuse.graph.core import Node, Port
from scopefuse.graph.lazy_tensor import LazyTensor, defer_call
from scopefuse.graph.op_schema import OpCategory
from scopefuse.graph.tensor_info import INTEGERS, MANTISSA_BITS, Array, numpy_dtype
from scopefuse.semantics.interpreter import as_outputs, is_literal, widen_floats
from scopefuse.semantics.ops.layout import require_static_shape
from scopefuse.semantics.shape_inference import INFERENCE_ERRORS

_FOLDED_CATEGORIES = (
    OpCategory.ELEMENTWISE, OpCategory.RESHAPE, OpCategory.TRANSPOSE, OpCategory.INDEX, OpCategory.REPEAT
)  # fmt: skip
_FOLDED_DTYPES = {*MANTISSA_BITS, *INTEGERS, "bool"}
_FOLDED_OPS = ("fill", "triangle")
MAX_FOLDED_BYTES = 1 << 20
"""Larger operands and results are left to the runtime, so that large weights are copied without being decoded."""
MAX_ADDED_BYTES = 1 << 10
"""How much larger a result may be than the operands that only its node reads."""


def fold_constants(builder: Builder) -> None:
    """Fold every node of the builder's graph whose results are small, or no larger than its operands."""
    for node in builder.graph.sorted():
        if node.pure and any(node.inputs) and _has_constant_inputs(builder, node):
            is_small = all(port.facts.value is not None for port in node.outputs)
            if (is_small or _count_bytes(node.outputs) <= _count_bytes(node.operands)) and fold_node(builder, node):
                builder.graph.prune([node])


def is_within_budget(builder: Builder, node: Node) -> bool:
    """Return whether the results of `node` are constant, and storing them hardly enlarges the model."""
    if all(is_literal(port) and port.facts.value is not None for port in node.outputs):
        return True
    if not _has_constant_inputs(builder, node):
        return False
    freed = {port for port in node.operands if all(user is node or not _is_used(user) for user, _ in port.uses)}
    byte_count = _count_bytes(node.outputs)
    is_small = max(byte_count, _count_bytes(node.operands)) <= MAX_FOLDED_BYTES
    return is_small and byte_count <= _count_bytes(freed) + MAX_ADDED_BYTES


def fold_node(builder: Builder, node: Node) -> bool:
    """Let constants produce the outputs of `node`, and return whether that is possible. An output keeps its node."""
    if builder.graph.sink in node.consumers or any(port.dtype not in _FOLDED_DTYPES for port in node.outputs):
        return False
    try:
        with builder.attempt(InsertionPoint(node.name, (), None)):
            constants = [builder.add_lazy_constant(tensor) for tensor in _defer_outputs(builder, node)]
    except (Refusal, *INFERENCE_ERRORS):
        return False
    for port, constant in zip(list(node.outputs), constants, strict=False):
        info = constant.facts
        builder.graph.reassign_producer(port, constant)
        port.facts = info
    return bool(constants)


def _has_constant_inputs(builder: Builder, node: Node) -> bool:
    return all(builder.is_foldable(port) for port in node.inputs if port)


def _is_used(node: Node) -> bool:
    return not node.pure or any(port.uses for port in node.outputs)


def _defer_outputs(builder: Builder, node: Node) -> list[LazyTensor]:
    shapes = [require_static_shape(port.shape) for port in node.outputs]
    if all(is_literal(port) and port.facts.value is not None for port in node.outputs):
        computes = [partial(np.asarray, port.facts.value) for port in node.outputs]
    elif not (node.semantics and node.semantics.op.evaluate) or not (
        node.kind in _FOLDED_CATEGORIES or node.op in _FOLDED_OPS
    ):
        return []
    else:
        operands = [port and builder.get_lazy_tensor(port) for port in node.semantics.operands(node.inputs)]
        if node.op == "transpose":
            return [defer_call(np.transpose, [operands[0], node.arguments.get("perm")], {})]
        evaluate, arguments = node.semantics.op.evaluate, node.arguments
        # As in the interpreter, a reference of several steps must not round between them.
        prepare = widen_floats if node.kind is OpCategory.ELEMENTWISE else np.asarray

        def compute(index: int) -> Array:
            return as_outputs(evaluate(*(x and prepare(x.read()) for x in operands), **arguments))[index]

        computes = [partial(compute, index) for index in range(len(shapes))]
        if _count_bytes(node.operands) <= MAX_FOLDED_BYTES:
            # Evaluated now, a reference that rejects its operands only leaves the node in the graph.
            computes = [partial(np.asarray, _convert(*pair)) for pair in zip(computes, node.outputs, strict=True)]
    return [
        LazyTensor.from_function(str(port.dtype), shape, partial(_convert, compute_output, port))
        for port, shape, compute_output in zip(node.outputs, shapes, computes, strict=True)
    ]


def _convert(compute: partial[Array], port: Port) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(compute(), numpy_dtype(port.dtype))


def _count_bytes(ports: Iterable[Port]) -> float:
    """Return infinity unless all shapes are static."""
    try:
        return sum(math.prod(require_static_shape(port.shape)) * numpy_dtype(port.dtype).itemsize for port in ports)
    except (Refusal, *INFERENCE_ERRORS):
        return math.inf
