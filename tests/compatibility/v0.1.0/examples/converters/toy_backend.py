"""A back end with kernels for two layers. It reads the records to choose, and runs the `custom` target's nodes."""

import math
import sys

import numpy as np
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

import scopefuse
from scopefuse import FusionScopesResult


class LayerNorm(OpRun):
    """A custom node has the fused op's inputs in order, and the result's attributes."""

    op_domain = "scopefuse"

    def _run(self, x, scale=None, bias=None, axes=None, epsilon=None):
        y = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)
        return (y * (1 if scale is None else scale) + (0 if bias is None else bias),)


class Gelu(OpRun):
    op_domain = "scopefuse"

    def _run(self, x, approximate=None):
        return (x * (1 + np.vectorize(math.erf, [x.dtype])(x / math.sqrt(2))) / 2,)


def has_kernel(result: FusionScopesResult) -> bool:
    match result.op, result.attrs:
        case ("LayerNorm", {"axes": [-1]}) | ("Gelu", {"approximate": "none"}):
            return True
    return False


def compile_model(model):
    """Returns something that runs the model, and the results that have kernels. Other layers stay as plain ops."""
    unwanted = set()
    # A smaller layer can come to light once the one around it is left alone.
    while True:
        fused, report = scopefuse.fuse(model, target="custom", disable=unwanted)
        if not (lacking := {each.pass_name for each in report.fusions if not has_kernel(each.result)}):
            return ReferenceEvaluator(fused, new_ops=[LayerNorm, Gelu]), report.results
        unwanted |= lacking


if __name__ == "__main__":
    _, results = compile_model(sys.argv[1])
    for result in results:
        print(f"{result.name}: one {result.op} kernel for {len(result.nodes)} nodes, with {result.attrs}")
