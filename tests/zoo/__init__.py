"""Small seeded models for the tests, by name. Each value builds a fresh `Case` when called.

`LAYERS` has layers as real libraries and exporters write them. `TRAPS` has valid models that are easy to fuse
incorrectly: near matches, and true layers in unusual contexts. A name's prefix is the model's producer.
"""

from . import keras_layers, onnx_traps, tf1_layers, tf_traps, torch_layers
from .case import Case
from .runtimes import assert_same_outputs, run

__all__ = ["LAYERS", "TRAPS", "Case", "assert_same_outputs", "run"]

LAYERS = {**keras_layers.keras3, **keras_layers.keras2, **tf1_layers.cases, **torch_layers.cases}
TRAPS = {**onnx_traps.traps, **tf_traps.traps}
