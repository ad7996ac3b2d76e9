"""For plugins: the neutral ops, and the NumPy functions that formulas and shape rules tend to need."""

from scopefuse.semantics.op_registry import NEUTRAL_OPS
from scopefuse.semantics.ops.elementwise import elementwise, erf, erfc, sigmoid, softplus
from scopefuse.semantics.ops.image import Alignment, interpolate, resize_linear
from scopefuse.semantics.ops.indexing import inserts_axes
from scopefuse.semantics.ops.layout import as_axes, permutation
from scopefuse.semantics.ops.reduction import reduced_axes, softmax, subscripts

__all__ = [
    "NEUTRAL_OPS",
    "Alignment",
    "as_axes",
    "elementwise",
    "erf",
    "erfc",
    "inserts_axes",
    "interpolate",
    "permutation",
    "reduced_axes",
    "resize_linear",
    "sigmoid",
    "softmax",
    "softplus",
    "subscripts",
]
