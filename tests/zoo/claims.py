"""Compares inferred tensor information with the values that a runtime computes."""

from dataclasses import dataclass

import numpy as np

from scopefuse.formats.detection import read
from scopefuse.graph.symbolic_dims import UNKNOWN, Dim
from scopefuse.registry import Registry

from .data import noise

# Each dynamic dimension is 1 once, where broadcasting hides mistakes.
SIZES = ({"n": 2, "h": 8, "w": 12}, {"n": 1, "h": 12, "w": 4}, {"n": 5, "h": 4, "w": 8})


@dataclass(frozen=True)
class InputSpec:
    """An input that is fed at run time. A name in its shape is a dynamic dimension."""

    shape: tuple
    dtype: str = "float32"
    low: float = -3.0
    high: float = 3.0

    def get_shape(self, sizes):
        return [sizes.get(size, size) for size in self.shape]

    def generate(self, key, sizes):
        unit = noise(key, self.get_shape(sizes), 1000.0, dtype=np.float64) % 1
        return np.asarray(unit > 0.5 if self.dtype == "bool" else self.low + unit * (self.high - self.low), self.dtype)


def floats(*shape):
    return InputSpec(shape)


def positives(*shape):
    return InputSpec(shape, low=0.1, high=0.9)


def booleans(*shape):
    return InputSpec(shape, "bool")


def integers(*shape, dtype="int32", low=-9, high=9):
    return InputSpec(shape, dtype, low, high)


def f32(value):
    return np.array(value, np.float32)


PLUGIN_OPS = Registry((), ()).native_ops


def list_op_tables(op, format, own):
    """The plugins' tables, and none as well if a plugin overrides the framework's own entry."""
    return [PLUGIN_OPS, {}] if op in own and op in PLUGIN_OPS[format] else [PLUGIN_OPS]


def infer_main_graph(model, tables=PLUGIN_OPS):
    """The main graph of a model, after shape inference."""
    native_model = read(model, tables)
    native_model.propagate()
    return native_model.main


def assert_inference_is_sound(arrays):
    """`arrays` maps ports, producers first, to their values in one run. A symbol is bound at its first occurrence."""
    symbols = {}

    def check(inferred, actual, message):
        if isinstance(inferred, Dim):
            unseen = [symbol for symbol in inferred.symbols if symbol not in symbols]
            if len(unseen) == 1 and inferred.terms == {(unseen[0],): 1}:
                assert actual >= 0, f"{message}: {inferred} is a size, but it is {actual}"
                symbols[unseen[0]] = int(actual)
            elif not unseen:
                assert inferred.substitute(symbols.get) == actual, f"{message}: {inferred} is not {actual}"
        elif inferred is not UNKNOWN:
            assert inferred == actual, f"{message}: {inferred} is not {actual}"

    for port, array in arrays.items():
        facts, message = port.facts, f"{port.node.type} {port} is {port.facts}, but ran as {array.dtype}{array.shape}"
        assert facts.dtype in (None, array.dtype.name), message
        if facts.shape is not None:
            assert len(facts.shape) == array.ndim, message
            for inferred, actual in zip(facts.shape, array.shape, strict=True):
                check(inferred, actual, message)
        if facts.value is not None and facts.value.dtype == object:
            for inferred, actual in zip(facts.value.ravel().tolist(), array.ravel().tolist(), strict=True):
                check(inferred, actual, f"the value of {port.node.type} {port}")
        elif facts.value is not None:
            assert_close(facts.value, array, message)
        if facts.fill is not None:
            assert_close(np.broadcast_to(facts.fill, array.shape), array, message)


def assert_close(inferred, actual, message):
    assert np.shape(inferred) == actual.shape, message
    if actual.dtype.kind == "f":
        precision = 4e-3 if actual.dtype == np.float16 else 2e-5
        np.testing.assert_allclose(inferred, actual, rtol=precision, atol=precision, err_msg=message)
    else:
        np.testing.assert_array_equal(inferred, actual, err_msg=message)


def assert_node_matches_runtime(node, arrays, *, static, partial, modeled=None):
    """Assert that the inferred information is sound and complete, and that the NumPy reference matches."""
    assert node.semantics, f"{node.type} has no op semantics"
    assert_inference_is_sound(arrays)
    first = node.output.facts
    assert first.dtype and (partial or first.shape is not None), f"{node.type} gives only {first}"
    assert partial or not static or all(isinstance(size, int) for size in first.shape), f"only {first} is known"
    evaluate = node.semantics.op.evaluate
    assert evaluate or not modeled, f"{node.type} has no reference"
    # Where runtimes disagree about a slice or a range, it has no size, and no test run evaluates it.
    if not evaluate or (partial and node.op in ("slice", "range")):
        return
    operands = [port and arrays[port] for port in node.semantics.operands(node.inputs)]
    operands = [x.astype(np.float64) if x is not None and x.dtype.kind == "f" else x for x in operands]
    keywords = {name: node.inputs[index] for index, name in node.semantics.keywords.items() if index < len(node.inputs)}
    arguments = node.arguments | {name: arrays[port].tolist() for name, port in keywords.items() if port}
    try:
        with np.errstate(all="ignore"):
            results = evaluate(*operands, **arguments)
    except ValueError:
        if modeled is False or (partial and node.op == "pool"):
            return
        raise
    assert modeled is not False, f"the reference of {node.type} accepts a form that it does not model"
    for port, result in zip(node.outputs, results if isinstance(results, list) else [results], strict=False):
        assert_close(result, arrays[port], f"the reference of {node.type} differs from the runtime")
