"""The runtime: ONNX's reference evaluator for the standard ops, and the kernels for the rest."""

from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from numpy_backend.kernels import DOMAIN, KERNELS


def create_session(model):
    """Return an object whose `run(None, inputs)` runs a ModelProto that was fused for the target `numpy`."""
    return ReferenceEvaluator(model, new_ops=[_create_op(name, kernel) for name, kernel in KERNELS.items()])


def _create_op(name, kernel):
    def run_kernel(self, *inputs, **attributes):
        outputs = kernel(*inputs, **attributes)
        outputs = outputs if isinstance(outputs, list) else [outputs]
        return tuple(output.astype(inputs[0].dtype) for output in outputs)

    return type(name, (OpRun,), {"op_domain": DOMAIN, "_run": run_kernel})
