"""Every op that `convert` accepts computes what TensorFlow computes, on edge values; the other variants are refused."""

from itertools import batched, groupby, product

import numpy as np
import pytest

from scopefuse import ModelError
from tests.converters.models import tf2 as tf
from tests.converters.op_cases import GROUPS
from tests.converters.op_cases.inputs import F32, IMAGE, LARGE, WORDS, Case, X, i32
from tests.converters.sweep import convert_cases, find_mismatches, get_min_opset, handlers, list_ops

BATCH_SIZE = 32  # tf2onnx's optimizers are quadratic in the size of the graph

RANDOM_CASES = {
    "uniform": (lambda x: tf.random.uniform(tf.shape(x), 2, 4), 3, 3**-0.5),
    "uniform_int": (lambda x: tf.random.uniform([4096], -1, 1, tf.int32), -0.5, 0.5),
    "normal": (lambda x: tf.random.normal(tf.shape(x), 1, 2), 1, 2),
    "categorical": (lambda x: tf.random.categorical(tf.math.log([[0.9, 0.1]]), 4096), 0.1, 0.3),
    "shuffle": (lambda x: tf.random.shuffle(x), 0.5, 12**-0.5),
}
RAMP = np.linspace(0, 1, 4096, dtype=np.float32)


@pytest.mark.parametrize(
    ("group", "base_opset", "dynamic"),
    [*product(GROUPS, [9], [False]), *product(GROUPS, [17], [True]), ("layout", 18, False)],
)
def test_op_matches_tensorflow(group, base_opset, dynamic):
    """Each case runs at its oldest opset with static shapes, and at the default opset with dynamic shapes."""
    mismatches = []
    for opset, cases in groupby(sorted(GROUPS[group], key=get_min_opset), lambda x: max(get_min_opset(x), base_opset)):
        for batch in batched(cases, BATCH_SIZE, strict=False):
            mismatches += find_mismatches(batch, opset, dynamic)
    assert mismatches == []


def test_every_accepted_op_has_a_case():
    cases = [case for group in GROUPS.values() for case in group]
    cases += [Case(function, (RAMP,)) for function, *_ in RANDOM_CASES.values()]
    # tf2onnx's own name for a v1 loop, which test_adapter.py covers, and ops that compute nothing.
    covered = {"Loop", "NoOp", "PlaceholderV2"}.union(*map(list_ops, cases))
    assert handlers.ACCEPTED_OPS - covered == set()


@pytest.mark.parametrize(("function", "mean", "deviation"), RANDOM_CASES.values(), ids=RANDOM_CASES)
def test_random_ops_are_independent_and_have_the_right_distribution(function, mean, deviation):
    first, second = convert_cases([Case(lambda x: (function(x), function(x)), (RAMP,))], 17, True)([RAMP])
    np.testing.assert_allclose([first.mean(), first.std()], [mean, deviation], atol=deviation / 6)
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.15


POOL = {"ksize": [1, 2, 2, 1], "strides": [1, 3, 3, 1], "padding": "SAME"}


@pytest.mark.parametrize(
    ("op", "args", "attrs", "opset", "reason"),
    [
        ("AdjustSaturation", (IMAGE[..., :3], 0.5), {}, 17, "no exact ONNX translation"),
        ("SegmentMax", (X, i32(0, 0, 2)), {}, 17, "no exact ONNX translation"),
        ("Equal", (WORDS, WORDS), {}, 17, "compares strings"),
        ("Erfc", (F32.astype(np.float64),), {}, 17, "float64"),
        ("Unique", (F32,), {}, 17, "NaN"),
        ("AsString", (F32,), {}, 17, "integers"),
        ("Round", (F32,), {}, 10, "no Round at opset 10"),
        ("Cumsum", (X, 0), {}, 10, "needs opset 11, not 10"),
        ("TopKV2", (LARGE, 2), {}, 10, "int32 needs opset 11"),
        ("Pad", (LARGE, [[1, 1]] * 3), {}, 10, "int32 needs opset 11"),
        ("ScatterNd", (i32([0], [0], [1]), X, [2, 4, 5]), {}, 15, "repeated indices needs opset 16"),
        ("MatrixDiagPartV3", (X, 1, 0.0), {}, 17, "main diagonal"),
        ("MaxPool", (LARGE[None],), POOL, 17, "pooling of int32"),
        ("MaxPool", (IMAGE,), POOL, 17, "needs static dimensions"),
        ("MaxPool", (IMAGE,), POOL | {"ksize": [1, 1, 1, 2], "strides": [1, 1, 1, 2]}, 17, "over channels"),
        ("CropAndResize", (IMAGE, [[0.0] * 4], [0], [2, 2]), {"method": "nearest"}, 17, "nearest"),
        ("QuantizeAndDequantizeV2", (X, -1.0, 1.0), {"num_bits": 4}, 17, "no exact ONNX translation"),
    ],
)
def test_inexact_variant_is_refused_by_name(op, args, attrs, opset, reason):
    with pytest.raises(ModelError, match=f"^cannot convert {op} case0/{op} in scope case0: .*{reason}"):
        convert_cases([Case(op, args, attrs)], opset, dynamic=True)
