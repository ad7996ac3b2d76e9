"""The framework's neutral ops, by name."""

from scopefuse.graph.op_schema import Op
from scopefuse.semantics.ops import (
    control_flow,
    convolution,
    elementwise,
    image,
    indexing,
    layout,
    opaque,
    quantization,
    reduction,
    selection,
    sequence,
)

_FAMILIES = (
    control_flow, convolution, elementwise, image, indexing, layout, opaque, quantization, reduction, selection,
    sequence,
)  # fmt: skip

NEUTRAL_OPS = {op.name: op for family in _FAMILIES for op in vars(family).values() if isinstance(op, Op)}
