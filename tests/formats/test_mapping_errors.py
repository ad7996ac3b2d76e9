"""An op mapping that raises is its plugin's error, unless the mapping is a shipped one and the node is malformed."""

import pytest

import scopefuse
from scopefuse import NativeOp, PluginError, hookimpl, ops
from scopefuse.formats.op_mapping import translate
from tests.zoo.claims import PLUGIN_OPS, floats, infer_main_graph
from tests.zoo.onnx_ops import OnnxOp


def create_model(op_type, *inputs, **attrs):
    return OnnxOp(op_type, inputs, attrs, 1, 21, False).model()


class MisspelledAttribute:
    @hookimpl
    def scopefuse_native_ops(self):
        return {"onnx": {"Celu": lambda n: ops.NEUTRAL_OPS["elu"](alpha=n["alhpa"])}}


def test_error_in_a_plugin_mapping_names_the_plugin_the_op_and_the_attribute():
    with pytest.raises(PluginError, match=r"Celu in plugin MisspelledAttribute raised KeyError: 'alhpa'.*\['alpha'\]"):
        scopefuse.fuse(create_model("Celu", floats(2), alpha=1.0), plugins=[MisspelledAttribute()])


def test_node_without_a_required_attribute_is_an_unknown_op():
    assert infer_main_graph(create_model("MaxPool", floats(1, 4, 3)))["node"].semantics is None
    assert translate(PLUGIN_OPS["tensorflow"]["CropAndResize"], NativeOp({}, inputs=4, outputs=1)) is None
