"""The references of ONNX's recurrent ops, against onnxruntime's kernels."""

import math

import numpy as np
import pytest

from tests.plugins.native_nodes import assert_matches_kernel

STEP_COUNT, BATCH_SIZE, INPUT_SIZE, HIDDEN_SIZE = 4, 5, 3, 6
GATE_COUNTS = {"LSTM": 4, "GRU": 3, "RNN": 1}
HARD_SIGMOID = {"activation_alpha": [0.2], "activation_beta": [0.5]}

# The op, the optional inputs that it gets, and its attributes.
FORMS = [
    *((kind, inputs, {}) for kind in GATE_COUNTS for inputs in ("", "bias", "lengths h", "bias lengths h")),
    *((kind, "lengths h", {"direction": name}) for kind in GATE_COUNTS for name in ("reverse", "bidirectional")),
    ("LSTM", "h c peepholes", {}),
    ("LSTM", "bias", {"clip": 0.5}),
    ("LSTM", "", {"activations": ["HardSigmoid", "Tanh", "Tanh"], **HARD_SIGMOID}),
    ("LSTM", "", {"activations": ["Sigmoid", "Softsign", "Softsign"], "clip": math.inf}),
    ("LSTM", "", {"activations": ["Sigmoid", "Elu", "Elu"], "activation_alpha": [0.0, 0.0], "clip": math.inf}),
    ("GRU", "h", {"linear_before_reset": 1}),
    ("GRU", "bias h", {"linear_before_reset": 1}),
    ("GRU", "", {"activations": ["Sigmoid", "LeakyRelu"], "activation_alpha": [0.2], "clip": math.inf}),
    ("RNN", "", {"activations": ["Affine"], "activation_alpha": [1.0], "activation_beta": [0.0]}),
    ("RNN", "", {"activations": ["HardSigmoid"], **HARD_SIGMOID}),
]


@pytest.mark.parametrize("kind, optional_inputs, attributes", FORMS, ids=str)
def test_reference_matches_kernel(kind, optional_inputs, attributes):
    random = np.random.default_rng(0)
    direction_count, row_count = 1 + (attributes.get("direction") == "bidirectional"), GATE_COUNTS[kind] * HIDDEN_SIZE

    def sample(*shape):
        return random.normal(scale=0.5, size=shape).astype(np.float32)

    x = sample(STEP_COUNT, BATCH_SIZE, INPUT_SIZE)
    x[1, :3, 0] = np.nan, np.inf, -np.inf
    optional = {
        "bias": sample(direction_count, 2 * row_count),
        "lengths": np.array([4, 3, 4, 0, 1], np.int32),
        "h": sample(direction_count, BATCH_SIZE, HIDDEN_SIZE),
        "c": sample(direction_count, BATCH_SIZE, HIDDEN_SIZE),
        "peepholes": sample(direction_count, 3 * HIDDEN_SIZE),
    }
    arrays = [x, sample(direction_count, row_count, INPUT_SIZE), sample(direction_count, row_count, HIDDEN_SIZE)]
    arrays += [array if name in optional_inputs.split() else None for name, array in optional.items()]
    is_lstm = kind == "LSTM"
    assert_matches_kernel(kind, arrays[: 8 if is_lstm else 6], {"hidden_size": HIDDEN_SIZE, **attributes}, 2 + is_lstm)
