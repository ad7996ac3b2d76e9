"""Evaluating one node of a lowered model through its NumPy reference."""

from collections.abc import Sequence

import numpy as np

from scopefuse.errors import truncate_message
from scopefuse.graph.core import Node
from scopefuse.graph.region import Region
from scopefuse.graph.tensor_info import Array, numpy_dtype
from scopefuse.runtime.worker import RunError
from scopefuse.semantics.interpreter import Interpreter, widen_floats


def has_reference(node: Node) -> bool:
    return node.semantics is not None and node.semantics.op.evaluate is not None


def run_reference(node: Node, inputs: Sequence[Array | None]) -> list[Array]:
    """Return the outputs of `node` in their declared dtypes. As in verification, floats are computed in float64."""
    used_count = max((port.index + 1 for port in node.outputs if port.uses), default=1)
    ports = node.outputs[:used_count]
    try:
        widened = [None if array is None else widen_floats(array) for array in inputs]
        results = Interpreter(Region([node], node.inputs, ports)).run(widened)
    except Exception as error:
        raise RunError(f"the reference of {node.type} {node.name} failed: {truncate_message(error)}") from error
    # The dtype of an op without a type rule is that of its first operand, which is wrong for indices and masks.
    dtypes = [numpy_dtype(port.dtype) if port.dtype else x.dtype for port, x in zip(ports, results, strict=True)]
    with np.errstate(over="ignore"):
        return [
            x.astype(dtype) if (x.dtype.kind == "f") == (dtype.kind == "f") else x
            for x, dtype in zip(results, dtypes, strict=True)
        ]
