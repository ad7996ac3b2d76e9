"""Activations whose values near 0 are observed. TensorFlow keeps their digits, and onnxruntime's kernels do not."""

from dataclasses import replace
from functools import partial

from scopefuse.backend.targets import Lowering
from scopefuse.formats.onnx.builder import OnnxBuilder
from scopefuse.fusion.result import FusionScopesResult
from scopefuse.graph.core import Port

_TAIL_START = -2.0
# In the tail, the normal distribution function is exp(-x^2 / 2) / x * (limit + sum(residue / (x^2 + offset))).
# This is a minimax fit.
_LIMIT = -0.398942254
_RESIDUES_AND_OFFSETS = ((0.0533212977, 8.46843327), (0.213446381, 3.06240734), (0.132160527, 0.680096978))


def require_exact_tail(result: FusionScopesResult, lowering: Lowering) -> Lowering:
    """Return what to use for `result` instead of `lowering`."""
    if result.op == "Gelu" and result.attrs["approximate"] == "none":
        return replace(lowering, emit=partial(_emit_gelu, lowering))
    reason = "the kernel loses the digits of results near 0, and no later sum absorbs that error"
    return Lowering.unsupported(lowering.op, lowering.target, reason)


def _emit_gelu(lowering: Lowering, b: OnnxBuilder, x: Port, *, approximate: str) -> Port:
    """The kernel and a formula for the tail alone take fewer nodes than erfc does."""
    result: Port = lowering(b, x, approximate=approximate)
    if x.dtype != "float32":
        return result
    constant, square = partial(b.constant, dtype=x.dtype), b.op("Mul", x, x)
    factor = constant(_LIMIT)
    for residue, offset in _RESIDUES_AND_OFFSETS:
        factor = b.op("Add", b.op("Div", constant(residue), b.op("Add", square, constant(offset))), factor)
    gate = b.op("Mul", b.op("Exp", b.op("Mul", square, constant(-0.5))), b.op("Div", factor, x))
    return b.op("Where", b.op("Less", x, constant(_TAIL_START)), b.op("Mul", x, gate), result)
