"""Running cases in TensorFlow, and converted in onnxruntime."""

from contextlib import suppress
from functools import cache

import numpy as np

from scopefuse.converters.frozen_graph import FrozenGraph, all_nodes
from scopefuse.formats.wire import LazyTensorStore
from tests.converters.models import tf2 as tf
from tests.converters.op_cases.inputs import TABLE, Constant
from tests.zoo.libraries import Lazy, ort
from tests.zoo.libraries import tf as tf1

adapter, handlers = Lazy("scopefuse.converters.adapter"), Lazy("scopefuse.converters.handlers")

RTOL = {"float16": 4e-3, "float32": 1e-5, "float64": 1e-12}


def is_fed(arg):
    return isinstance(arg, np.ndarray)


def is_batched(case, x):
    """Whether `x` shares its first dimension with the case's first array."""
    return not case.is_fixed_size and x.ndim and x.shape[:1] == next(filter(is_fed, case.args)).shape[:1]


def call_case(case, inputs):
    inputs = iter(inputs)
    args = [next(inputs) if is_fed(arg) else arg.value if isinstance(arg, Constant) else arg for arg in case.args]
    return tf.nest.flatten(case(*args))


@cache
def compute_samples(case):
    """Return (inputs, expected outputs) for the case's arrays, then with the first axis at size 1 and at size 0."""
    arrays = list(filter(is_fed, case.args))

    def evaluate(inputs):
        return inputs, [np.asarray(output) for output in call_case(case, map(tf.constant, inputs))]

    samples = [evaluate(arrays)] * 3
    for index, size in ((1, 1), (2, 0)):
        # TensorFlow rejects some of these inputs, and then there is nothing to compare.
        with suppress(tf.errors.OpError, ValueError):
            if size >= case.min_size:
                samples[index] = evaluate([x[:size] if is_batched(case, x) else x for x in arrays])
    return samples


def build_graph(cases, dynamic):
    """Return one graph with all `cases`. If `dynamic`, the inputs' dimensions are unknown, except for channels."""
    inputs, outputs = {}, {}
    with tf.Graph().as_default() as graph:
        for index, case in enumerate(cases):
            placeholders = []
            for x in filter(is_fed, case.args):
                shape = list(x.shape)
                if dynamic and is_batched(case, x):
                    count = max(x.ndim - 1, 1)
                    shape[:count] = [None] * count
                placeholders.append(tf1.placeholder(tf.as_dtype(x.dtype), shape, f"case{index}/input"))
            with tf.name_scope(f"case{index}/"):
                results = [tf.identity(result, "output") for result in call_case(case, placeholders)]
            inputs |= {x.name: x.name for x in placeholders}
            outputs |= {x.name: x.name for x in results}
    return FrozenGraph(graph.as_graph_def(), LazyTensorStore(), inputs, outputs, tables={b"table": TABLE})


@cache
def list_ops(case):
    if isinstance(case.function, str):
        return {case.function}
    return {node.op for node in all_nodes(build_graph([case], dynamic=True).graph_def)}


def get_min_opset(case):
    return max(
        [case.since, *(handlers.get_first_opset(op) for op in list_ops(case) if op in handlers.EXACT_IN_TF2ONNX)]
    )


def convert_cases(cases, opset, dynamic):
    """Return a function from the inputs of all `cases` to their outputs in onnxruntime."""
    graph = build_graph(cases, dynamic)
    model = adapter.to_onnx(graph, opset, {})
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False)

    def run(inputs):
        inputs = [x.astype(str).astype(object) if x.dtype == object else x for x in inputs]
        used = {info.name for info in session.get_inputs()}
        feed = {name: x for name, x in zip(graph.inputs, inputs, strict=True) if name in used}
        return session.run(list(graph.outputs), feed)

    return run


def describe_mismatch(actual, expected, atol):
    if expected.dtype.kind in "OS":
        actual, expected = actual.astype(bytes).astype(object), expected.astype(object)
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{actual.dtype}{actual.shape}, expected {expected.dtype}{expected.shape}"
    if expected.dtype.kind == "f":
        # TensorFlow flushes subnormal numbers to zero.
        atol = max(atol, float(np.finfo(expected.dtype).tiny))
        is_equal = np.isclose(actual, expected, RTOL[expected.dtype.name], atol, equal_nan=True)
    else:
        is_equal = np.asarray(actual == expected)
    if is_equal.all():
        return None
    return f"{actual[~is_equal][:4]}, expected {expected[~is_equal][:4]} at {np.argwhere(~is_equal)[:4].tolist()}"


def find_mismatches(cases, opset, dynamic):
    run, mismatches = convert_cases(cases, opset, dynamic), {}
    for samples in list(zip(*map(compute_samples, cases), strict=True))[: 3 if dynamic else 1]:
        outputs = iter(run([x for inputs, _ in samples for x in inputs]))
        for case, (inputs, results) in zip(cases, samples, strict=True):
            for index, expected in enumerate(results):
                if mismatch := describe_mismatch(next(outputs), expected, case.atol):
                    mismatches.setdefault(str(case), f"output {index} for {[x.shape for x in inputs]}: {mismatch}")
    return [f"{case}: {mismatch}" for case, mismatch in mismatches.items()]
