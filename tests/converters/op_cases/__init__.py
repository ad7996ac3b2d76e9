"""The case table of the op sweep."""

from tests.converters.op_cases.networks import CONTROL_FLOW, CONVOLUTIONS, IMAGES, LAYOUT, LINEAR_ALGEBRA
from tests.converters.op_cases.tensors import BINARY, INDEXING, MOVEMENT, REDUCTIONS, UNARY

GROUPS = {
    "unary": UNARY, "binary": BINARY, "reductions": REDUCTIONS, "movement": MOVEMENT, "indexing": INDEXING,
    "linear_algebra": LINEAR_ALGEBRA, "convolutions": CONVOLUTIONS, "layout": LAYOUT, "images": IMAGES,
    "control_flow": CONTROL_FLOW,
}  # fmt: skip
