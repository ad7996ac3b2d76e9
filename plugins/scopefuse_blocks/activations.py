"""The activations that blocks contain, by the name that their `activation` attribute gives them."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np

from scopefuse import Array, Node
from scopefuse_nn.activations import gelu, hard_swish, mish, silu

Activation = Literal["relu", "relu_squared", "silu", "gelu", "gelu_tanh", "gelu_sigmoid", "hard_swish", "mish"]

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": lambda x: np.maximum(x, 0),
    "relu_squared": lambda x: np.maximum(x, 0) ** 2,
    "relu6": lambda x: np.clip(x, 0, 6),
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": partial(gelu, approximate="tanh"),
    "gelu_sigmoid": partial(gelu, approximate="sigmoid"),
    "hard_swish": hard_swish,
    "mish": mish,
}
ACTIVATION_OPS = {"relu", "Silu", "Gelu", "BiasGelu", "HardSwish", "Mish"}

GATED_UNIT_OPS = {"SwiGLU", "GeGLU"}
_NAMES = {"relu": "relu", "Silu": "silu", "HardSwish": "hard_swish", "Mish": "mish"}


def get_activation(node: Node) -> str:
    """Return the name of the activation that `node` computes, or "" if it is none."""
    if node.op == "Gelu":
        return f"gelu_{node.arguments['approximate']}".removesuffix("_none")
    if node.op == "clip" and [port.facts.number for port in node.operands[1:]] == [0, 6]:
        return "relu6"
    return _NAMES.get(node.op, "")
