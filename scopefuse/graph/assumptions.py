"""What a user can promise about the values of a mask input."""

from collections.abc import Mapping
from typing import Literal

import numpy as np

from scopefuse.graph.tensor_info import Array

type Assumption = Literal["ones", "right-padded"]
"""Every element is 1, or each row along the last axis is at least one 1 followed by any number of 0s."""

ASSUMPTIONS: tuple[Assumption, ...] = ("ones", "right-padded")


def satisfy_assumption(assumption: Assumption, array: Array) -> Array:
    """Return a test input like `array` that satisfies `assumption`."""
    if assumption == "ones":
        return np.ones_like(array)
    lengths = np.maximum(np.count_nonzero(array, -1, keepdims=True), 1)
    return np.asarray(np.arange(array.shape[-1]) < lengths, array.dtype)


def satisfy_assumptions(assumptions: Mapping[str, Assumption], feed: Mapping[str, Array]) -> dict[str, Array]:
    return {name: satisfy_assumption(assumptions[name], x) if name in assumptions else x for name, x in feed.items()}
