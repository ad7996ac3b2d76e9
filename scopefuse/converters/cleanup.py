"""What tf2onnx would have simplified, had it seen the weights and the lowered layers."""

import numpy as np

from scopefuse.cleanup.transpose_elimination import are_inverse_transposes
from scopefuse.converters.onnx_model import ConvertedModel


def fold_batch_norms(model: ConvertedModel) -> None:
    """One whose channels had to be moved for the kernel runs faster as a product and a sum, where they were."""
    graph, builder = model.main, model.builder(model.main)
    for norm in [node for node in graph if node.type == "BatchNormalization" and node.op == "BatchNorm"]:
        x, *weights = norm.operands
        before, after = x.node, norm.consumers[0]
        if (
            norm.consumers[1:]
            or not are_inverse_transposes(before, after)
            or not all(w.node.is_constant for w in weights)
        ):
            continue
        mean, variance, scale, bias = (graph.dialect.array(port.node).astype(np.float64) for port in weights)
        factor, perm = scale / np.sqrt(variance + norm.arguments["epsilon"]), before.arguments["perm"]
        shape = [-1] + [1] * (len(perm) - 1 - perm[1])
        builder.set_insertion_point(norm)
        factors, terms = (builder.constant(each.reshape(shape), x.dtype) for each in (factor, bias - mean * factor))
        result = builder.op("Add", builder.op("Mul", before.operands[0], factors), terms)
        builder.replace_outputs([after.output], [result], [])
        graph.prune([after])
