"""The NumPy references inside the verifier. tests/formats/*/test_op_mapping.py compares their values with runtimes."""

import math

import numpy as np
import pytest

from scopefuse import ConcreteShapes, Refusal, Region, verify
from scopefuse.ops import NEUTRAL_OPS
from tests.zoo.claims import InputSpec, f32, floats, infer_main_graph, integers
from tests.zoo.onnx_ops import OnnxOp

ACTIVATIONS, IMAGE = floats(64, 512, 1024), floats(32, 256, 6, 7)


def create_region(op_type, *inputs, outputs=1, **attrs):
    node = infer_main_graph(OnnxOp(op_type, inputs, attrs, outputs, 21, False).model())["node"]
    fed = [port for port, source in zip(node.inputs, inputs, strict=True) if isinstance(source, InputSpec)]
    return Region([node], fed, node.outputs)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attrs"),
    [
        ("Conv", [IMAGE, floats(512, 256, 3, 3), floats(512)], {"pads": [1] * 4}),
        ("Conv", [IMAGE, floats(256, 1, 3, 3), floats(256)], {"group": 256}),
        ("MaxPool", [IMAGE], {"kernel_shape": [2, 2]}),
        ("Pad", [floats(512, 1024, 3), [0, 0, 1, 0, 0, 2]], {}),
        ("TopK", [floats(512, 1024, 9), [2]], {"outputs": 2}),
        ("CumSum", [ACTIVATIONS, 1], {}),
        ("LogSoftmax", [ACTIVATIONS], {}),
        ("Trilu", [ACTIVATIONS], {}),
        ("CastLike", [InputSpec(ACTIVATIONS.shape, "float16"), floats()], {}),
        ("GatherElements", [floats(512, 1024, 20), integers(512, 1024, 2, dtype="int64")], {"axis": 2}),
        ("DequantizeLinear", [integers(4096, 1024, dtype="int8"), floats(1024)], {}),
        ("DequantizeLinear", [integers(4096, 64, dtype="int8"), floats(4096, 2)], {"block_size": 32}),
        (
            "com.microsoft.MatMulNBits",
            [floats(512, 64), integers(4096, 2, 16, dtype="uint8"), floats(4096, 2)],
            {"K": 64, "N": 4096, "bits": 4, "block_size": 32},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_large_tensors_shrink(op_type, inputs, attrs):
    region = create_region(op_type, *inputs, **attrs)
    shapes = ConcreteShapes(region)
    assert max(math.prod(shapes.get_shape(port)) for port in (*region.inputs, *region.outputs)) < 2000


def test_tap_that_reads_only_padding_is_an_uncovered_branch():
    """At small sizes, a convolution with a large dilation equals its center tap."""
    region = create_region("Conv", floats("n", 1, "h"), floats(1, 1, 3), dilations=[50], pads=[50, 50])
    with pytest.raises(Refusal, match="branch"):
        verify(region, lambda _, inputs: inputs[0] * inputs[1][0, 0, 1], "Scale")


def test_log_softmax_is_accurate_near_zero():
    result = NEUTRAL_OPS["log_softmax"].evaluate(np.array([0.0, -100.0]), axes=-1)
    assert result[0] == pytest.approx(-math.exp(-100), rel=1e-12, abs=0)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attrs"),
    [
        ("MaxPool", [f32([[[1, 2]]])], {"kernel_shape": [1 << 40], "pads": [1 << 39] * 2, "strides": [1 << 40]}),
        ("OneHot", [np.zeros(0, np.int64), 1 << 40, f32([0, 1])], {}),
        ("Pad", [f32([1, 2]), [1 << 40, -(1 << 40)]], {}),
    ],
    ids=["MaxPool", "OneHot", "Pad"],
)
def test_large_argument_of_a_short_result_is_not_evaluated(op_type, inputs, attrs):
    (output,) = create_region(op_type, *inputs, **attrs).outputs
    assert output.facts.shape is not None and output.facts.value is None
