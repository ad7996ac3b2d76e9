"""Large value lists of varints stay in the file, and are decoded only where a pass or a lowering reads them."""

import numpy as np
import onnx
import pytest
from onnx import helper

from scopefuse import ModelError
from scopefuse.formats import varints
from scopefuse.formats.detection import read
from scopefuse.formats.wire import LARGE, open_tensor
from tests.zoo.libraries import tf

SHAPE = (150, 120)
FIELDS = {"float16": "half_val", "int8": "int_val", "int32": "int_val", "int64": "int64_val"}


@pytest.fixture(autouse=True)
def use_small_blocks(monkeypatch):
    monkeypatch.setattr(varints, "_BLOCK_BYTES", 1001)


def generate_array(dtype):
    return np.random.default_rng(0).normal(0, 40 if dtype == "int8" else 9000, SHAPE).astype(dtype)


def read_onnx_model(array):
    tensor = helper.make_tensor("w", helper.np_dtype_to_tensor_dtype(array.dtype), SHAPE, array)
    graph = helper.make_graph([], "graph", [], [onnx.ValueInfoProto(name="w")], [tensor])
    return read(helper.make_model(graph), {})


@pytest.mark.parametrize("dtype", FIELDS)
def test_an_onnx_list_stays_out_of_the_message_and_is_read_in_parts(dtype):
    model = read_onnx_model(array := generate_array(dtype))
    assert model.message.ByteSize() < LARGE
    np.testing.assert_array_equal(model.dialect.array(model.main["w"]), array, strict=True)
    tensor = open_tensor(model.dialect.locate_content(model.main["w"].native), dtype, SHAPE)
    np.testing.assert_array_equal(tensor.read_box((range(70, 99, 3), range(5, 9))), array[70:99:3, 5:9], strict=True)


@pytest.mark.parametrize(("dtype", "field"), FIELDS.items())
def test_a_tensorflow_list_stays_out_of_the_message(dtype, field):
    tensor = tf.make_tensor_proto(array := generate_array(dtype))
    tensor.ClearField("tensor_content")
    getattr(tensor, field)[:] = (array.view("uint16") if dtype == "float16" else array).ravel().tolist()
    graph_def = tf.GraphDef()
    graph_def.node.add(name="w", op="Const", attr={"value": {"tensor": tensor}, "dtype": {"type": tensor.dtype}})
    node = read(graph_def, {}).entries[0]["w"]
    assert node.native.ByteSize() < LARGE
    np.testing.assert_array_equal(node.graph.dialect.array(node), array, strict=True)


def test_values_beside_a_large_list_keep_their_positions():
    model = read_onnx_model(array := generate_array("int32"))
    values = [-300, *model.main["w"].native.int32_data, 70000]
    tensor = open_tensor(model.payloads.restore_list(values, "int32"), "int32", (array.size + 2,))
    np.testing.assert_array_equal(tensor.read(), [-300, *array.flat, 70000])


def test_a_list_that_ends_within_a_number_is_an_error():
    with pytest.raises(ModelError, match="ends within a number"):
        varints.open_varints(lambda offset, length: b"\x01\x80"[offset : offset + length], 2, "float16")
