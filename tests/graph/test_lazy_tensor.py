"""Deferred expressions over weights give what NumPy gives, in chunks of bounded size."""

import operator

import numpy as np
import pytest

from scopefuse.graph import lazy_tensor
from scopefuse.graph.lazy_tensor import LazyTensor, defer_call

ARRAYS = [np.arange(size, dtype=np.float32).reshape(shape) for size, shape in ((210, (5, 6, 7)), (140, (5, 4, 7)))]
EXPRESSIONS = {
    "concatenate": lambda call, a, b: call(np.concatenate, [a, b], axis=1),
    "concatenate rows": lambda call, a, b: call(np.concatenate, [a, a]),
    "transpose": lambda call, a, b: call(np.transpose, a, (2, 0, 1)),
    "reverse axes": lambda call, a, b: call(np.transpose, a),
    "slice": lambda call, a, b: call(operator.getitem, a, np.s_[1:, ::2, 2:-1]),
    "row": lambda call, a, b: call(operator.getitem, a, -2),
    "stack": lambda call, a, b: call(np.stack, [a, call(np.negative, a)], axis=1),
    "merge axes": lambda call, a, b: call(np.reshape, call(operator.getitem, a, np.s_[:, :1]), (5, -1)),
    "interleave": lambda call, a, b: call(np.reshape, call(np.stack, [b, call(np.negative, b)], axis=2), (5, 8, 7)),
    "cast": lambda call, a, b: call(np.astype, a, "float16"),
    "broadcast": lambda call, a, b: call(np.multiply, a, call(operator.getitem, b, np.s_[:1, 2:3])),
    "scalar": lambda call, a, b: call(np.add, a, 0.5),
    "nested": lambda call, a, b: call(
        operator.getitem, call(np.transpose, call(np.concatenate, [a, b, a], axis=-2), (1, 0, 2)), np.s_[1::3]
    ),
}


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    monkeypatch.setattr(lazy_tensor, "CHUNK_ELEMENTS", 16)


def open_tensors(read_counts):
    def open_array(array):
        def read_elements(start, count):
            read_counts.append(count)
            return array.ravel()[start : start + count]

        return LazyTensor.from_rows("float32", array.shape, read_elements)

    return map(open_array, ARRAYS)


def defer(function, *args, **kwargs):
    return defer_call(function, args, kwargs)


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_an_expression_is_streamed(name):
    expected, read_counts = EXPRESSIONS[name](operator.call, *ARRAYS), []
    tensor = EXPRESSIONS[name](defer, *open_tensors(read_counts))
    assert (tensor.dtype, tensor.shape, read_counts) == (expected.dtype.name, expected.shape, [])
    chunks = list(tensor.iterate_chunks())
    np.testing.assert_array_equal(np.concatenate([chunk.ravel() for chunk in chunks]), expected.ravel())
    assert max(*(chunk.size for chunk in chunks), *read_counts) <= 16
    np.testing.assert_array_equal(tensor.read(), expected)


def test_any_other_function_is_evaluated_once_when_it_is_written():
    read_counts = []
    a, _ = open_tensors(read_counts)
    tensor = defer(np.cumsum, a, axis=0)
    assert (tensor.shape, read_counts) == (a.shape, [])
    (chunk,) = tensor.iterate_chunks()
    np.testing.assert_array_equal(chunk, ARRAYS[0].cumsum(0))
    assert sum(read_counts) == ARRAYS[0].size


def test_maximum_is_read_in_chunks_and_keeps_nan():
    read_counts = []
    tensor, _ = open_tensors(read_counts)
    assert defer_call(np.max, [tensor], {}).read() == ARRAYS[0].max()
    assert max(read_counts) <= lazy_tensor.CHUNK_ELEMENTS
    roots = defer_call(np.sqrt, [defer_call(np.subtract, [200, tensor], {})], {})
    assert np.isnan(defer_call(np.max, [roots], {}).read())
