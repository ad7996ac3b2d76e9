"""Run models in TensorFlow and onnxruntime, with their own graph rewrites off."""

import numpy as np

from .case import is_onnx
from .libraries import ort, tf


def run(model, feed, outputs):
    """Return the arrays of `outputs`, from a fresh session."""
    return run_each(model, [feed], outputs)[0]


def run_each(model, feeds, outputs):
    """Return the arrays of `outputs` for each of `feeds`. A stateless model is loaded once."""
    if is_onnx(model):
        return _run_onnx(model, feeds, list(outputs))
    stateful = any(node.op.startswith(("Var", "Random")) for node in model.node)
    groups, outputs = [[feed] for feed in feeds] if stateful else [feeds], list(outputs)
    return [results for group in groups for results in _run_tensorflow(model, group, outputs)]


def assert_same_outputs(case, fused_model):
    """Check that `fused_model` gives the types, shapes and values of the case's model on every feed."""
    runs = (run_each(model, case.feeds, case.outputs) for model in (case.model, fused_model))
    for run_index, (expected, actual) in enumerate(zip(*runs, strict=True)):
        for name, expected_array, actual_array in zip(case.outputs, expected, actual, strict=True):
            location = f"run {run_index}, {name}"
            assert actual_array.dtype == expected_array.dtype, (
                f"{location}: type {actual_array.dtype}, expected {expected_array.dtype}"
            )
            assert actual_array.shape == expected_array.shape, (
                f"{location}: shape {actual_array.shape}, expected {expected_array.shape}"
            )
            np.testing.assert_allclose(
                actual_array, expected_array, rtol=1e-3, atol=case.atol, equal_nan=True, err_msg=location
            )


def _run_onnx(model, feeds, outputs):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return [session.run(outputs, feed) for feed in feeds]


def _run_tensorflow(model, feeds, outputs):
    config = tf.ConfigProto(allow_soft_placement=True)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
    with tf.Graph().as_default(), tf.Session(config=config) as session:
        # Through bytes, as the message may come from another descriptor pool than TensorFlow's.
        tf.import_graph_def(tf.GraphDef.FromString(model.SerializeToString()), name="")
        return [[np.asarray(value) for value in session.run(outputs, feed)] for feed in feeds]
