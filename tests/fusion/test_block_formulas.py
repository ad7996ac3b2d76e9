"""Blocks as a vendor first writes them: squeeze-and-excitation and a quantized product."""

from typing import Literal

import numpy as np
import pytest

import scopefuse
from scopefuse import ScopePattern, Weight, at_least, formula, ops
from scopefuse.testing import assert_fuses, assert_refuses, build
from tests.zoo.data import noise


def squeeze_excite(x, w1: Weight, b1: Weight, w2: Weight, b2: Weight, *, activation: Literal["relu", "silu"]):
    hidden = x.mean(axis=(2, 3)) @ w1.reshape(len(w1), -1).T + b1
    hidden = np.maximum(hidden, 0) if activation == "relu" else hidden * ops.sigmoid(hidden)
    return x * ops.sigmoid(hidden @ w2.reshape(len(w2), -1).T + b2)[:, :, None, None]


def build_squeeze_excite(activation):
    def apply_block(x):
        y = x.native("GlobalAveragePool").native("Conv", noise("w1", (8, 32, 1, 1)), noise("b1", (8,)))
        y = y.relu() if activation == "relu" else y * y.sigmoid()
        return x * y.native("Conv", noise("w2", (32, 8, 1, 1)), noise("b2", (32,))).sigmoid()

    return build(apply_block, x=("batch", 32, 14, 14))


@pytest.mark.parametrize("keywords", [{}, {"pattern": ScopePattern(ops={"conv": 2, "sigmoid": at_least(1)})}])
@pytest.mark.parametrize("activation", ["relu", "silu"])
def test_a_product_in_a_formula_matches_a_pointwise_convolution(activation, keywords):
    tested = formula("SqueezeExcite", **keywords)(squeeze_excite)
    [result] = assert_fuses(tested, build_squeeze_excite(activation), count=1, after=["silu"])
    assert result.attrs == {"activation": activation}


def test_a_refusal_names_the_op_that_stopped_the_search():
    tested = formula("SqueezeExcite", around={"sigmoid"}, through={"matmul"})(squeeze_excite)
    refusals = scopefuse.fuse(build_squeeze_excite("relu"), plugins=[tested]).report.refusals
    assert any("stopped at conv" in refusal.hint for refusal in refusals if refusal.pass_name == tested.name)


def define_quantized_matmul(low=-128):
    @formula("QuantizedMatMul", pattern=ScopePattern(ops={"matmul": 1, "dequantize": 2, "quantize": 1}))
    def quantized_matmul(x, w: Weight, *, x_scale: float, x_zero: int, w_scale: float, y_scale: float, y_zero: int):
        y = ((x.astype(float) - x_zero) * x_scale) @ (w * w_scale)
        return np.clip(np.rint(y / y_scale) + y_zero, low, 127).astype(np.int8)

    return quantized_matmul


def apply_quantized_matmul(x):
    def convert(op, y, scale, zero):
        return y.native(op, x.constant(scale), np.array(zero, np.int8))

    # The weight comes first in the file, as onnxruntime's quantizer writes it.
    weight = convert("DequantizeLinear", x.constant(noise("w", (768, 3072), 30).astype(np.int8)), 2**-10, 0)
    data = convert("DequantizeLinear", convert("QuantizeLinear", x, 2**-5, -5), 2**-5, -5)
    return convert("QuantizeLinear", data @ weight, 2**-6, 3)


def test_scales_that_commute_are_bound_in_the_order_of_their_operands():
    model = build(apply_quantized_matmul, x=("batch", 768))
    [result] = assert_fuses(define_quantized_matmul(), model, count=1, run=False)
    assert result.attrs == {"x_scale": 2**-5, "x_zero": -5, "w_scale": 2**-10, "y_scale": 2**-6, "y_zero": 3}


def test_a_quantization_is_tested_at_the_ends_of_its_range():
    assert_refuses(define_quantized_matmul(low=-127), build(apply_quantized_matmul, x=("batch", 768)))
