"""Native norms and activations have the canonical semantics, which match onnxruntime's kernels."""

import numpy as np
import pytest

from tests.plugins.native_nodes import assert_matches_kernel

RANDOM = np.random.default_rng(0)
MICROSOFT = "com.microsoft."


def sample(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


X = sample(4, 6, 6)
X[1:, 0, 0] = np.nan, np.inf, -np.inf
VECTORS = [sample(6), sample(6), sample(6), abs(sample(6))]
SCALE, BIAS = VECTORS[:2]
SUM_TERMS = [X[:2], sample(2, 6, 6)]
EPSILON = {"epsilon": 0.25}

# The native op, its inputs and attributes, and the canonical op with its attributes.
FORMS = [
    ("LayerNormalization", [X, SCALE, BIAS], EPSILON, "LayerNorm", {"axes": [-1], **EPSILON}),
    ("LayerNormalization", [X, sample(6, 6)], {"axis": 1}, "LayerNorm", {"axes": [-2, -1], "epsilon": 1e-5}),
    ("RMSNormalization", [X, sample(6, 6)], {"axis": -2, **EPSILON}, "RMSNorm", {"axes": [-2, -1], **EPSILON}),
    ("SimplifiedLayerNormalization", [X, SCALE], EPSILON, "RMSNorm", {"axes": [-1], **EPSILON}),
    ("InstanceNormalization", [X, SCALE, BIAS], EPSILON, "InstanceNorm", {"axis": -2, **EPSILON}),
    ("BatchNormalization", [X, *VECTORS], EPSILON, "BatchNorm", {"axis": -2, **EPSILON}),
    (
        "GroupNormalization",
        [X, SCALE, BIAS],
        {"num_groups": 2, **EPSILON},
        "GroupNorm",
        {"axis": -2, "groups": 2, **EPSILON},
    ),
    ("Gelu", [X], {}, "Gelu", {"approximate": "none"}),
    ("Gelu", [X], {"approximate": "tanh"}, "Gelu", {"approximate": "tanh"}),
    ("HardSwish", [X], {}, "HardSwish", {}),
    ("Mish", [X], {}, "Mish", {}),
    ("Swish", [X], {}, "Silu", {}),
    ("Swish", [X], {"alpha": 1.702}, "Gelu", {"approximate": "sigmoid"}),
    ("Swish", [X], {"alpha": 0.5}, "swish", {"alpha": 0.5}),
    (MICROSOFT + "QuickGelu", [X], {}, "Gelu", {"approximate": "sigmoid"}),
    (MICROSOFT + "QuickGelu", [X], {"alpha": 1.0}, "Silu", {}),
    (MICROSOFT + "Gelu", [X], {}, "Gelu", {"approximate": "none"}),
    (MICROSOFT + "FastGelu", [X], {}, "Gelu", {"approximate": "tanh"}),
    (MICROSOFT + "FastGelu", [X, BIAS], {}, "BiasGelu", {"approximate": "tanh"}),
    (MICROSOFT + "BiasGelu", [X, BIAS], {}, "BiasGelu", {"approximate": "none"}),
    (MICROSOFT + "SkipLayerNormalization", [*SUM_TERMS, *VECTORS[:3]], EPSILON, "SkipLayerNorm", EPSILON),
    (MICROSOFT + "SkipSimplifiedLayerNormalization", [*SUM_TERMS, SCALE, BIAS], EPSILON, "SkipRMSNorm", EPSILON),
]


@pytest.mark.parametrize("native_type, arrays, attributes, op, arguments", FORMS, ids=[form[0] for form in FORMS])
def test_native_op_has_canonical_semantics(native_type, arrays, attributes, op, arguments):
    node = assert_matches_kernel(native_type, arrays, attributes, output_count=4 if op.startswith("Skip") else 1)
    assert (node.op, node.arguments) == (op, arguments)


@pytest.mark.parametrize("native_type", ["SimplifiedLayerNormalization", "LayerNormalization"])
def test_output_has_the_dtype_of_the_scale(native_type):
    node = assert_matches_kernel(native_type, [sample(3, 6), SCALE.astype(np.float16)], {}, opset=13)
    assert node.output.dtype == "float16"
