"""How two results are compared: relative per element, with slack only for cancellation."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from scopefuse.graph.core import Port
from scopefuse.graph.tensor_info import Array

# The rounding of stored constants, as it shows in a layer's output. For float32 that allows constants typed to six
# digits. The half types get one unit in the last place, which is all that their arithmetic resolves.
TOLERANCES = {"bfloat16": 2.0**-7, "float16": 2.0**-10, "float32": 2.0**-19, "float64": 2.0**-40}
_FLOAT64_ROUNDING = 2.0**-48
"""A reference's own rounding error, relative to the mean magnitude of its result."""


def get_tolerance(dtypes: Iterable[str | None]) -> float:
    """Return the tolerance of the narrowest float type in `dtypes`."""
    return max((TOLERANCES[dtype] for dtype in dtypes if dtype in TOLERANCES), default=TOLERANCES["float32"])


def is_within_tolerance(actual: Array, expected: Array, port: Port) -> bool:
    """Return whether `expected` is plausibly the finite value of `port`. For searching; only `verify` decides."""
    return bool(np.isfinite(actual).all()) and compute_scaled_error(actual, expected) <= get_tolerance([port.dtype])


def compute_scaled_error(actual: Array, expected: Array) -> float:
    """Return the largest difference, relative to the sum of the element's magnitude and the mean magnitude.

    The result is infinite for another shape, other integers, or NaN or infinity at other positions.
    """
    if np.shape(expected) != np.shape(actual):
        return math.inf
    if actual.dtype.kind != "f":
        return 0.0 if np.array_equal(actual, expected) else math.inf
    if not (is_finite := np.isfinite(actual)).all():
        if not np.array_equal(actual[~is_finite], np.asarray(expected)[~is_finite], equal_nan=True):
            return math.inf
        actual, expected = actual[is_finite], np.asarray(expected)[is_finite]
    if not actual.size:
        return 0.0
    magnitude = np.abs(actual)
    with np.errstate(all="ignore"):
        error = float((np.abs(actual - expected) / (magnitude + (magnitude.sum() / magnitude.size + 1e-300))).max())
    return math.inf if math.isnan(error) else error


def compute_relative_error(actual: Array, expected: Array, *, slack: Array | float | None = None) -> float:
    """Return the largest difference beyond `slack`, relative to the element. Non-finite elements are ignored.

    By default, `slack` is the rounding error of float64 arithmetic.
    """
    if actual.dtype.kind != "f":
        return 0.0
    with np.errstate(all="ignore"):
        magnitude = np.abs(actual)
        excess = np.abs(actual - expected) - (estimate_rounding_error(actual) if slack is None else slack)
        return float(np.fmax.reduce(excess / (magnitude + 1e-300), axis=None, initial=0.0))


def estimate_rounding_error(values: Array) -> float:
    magnitude = np.abs(values[np.isfinite(values)])
    return float(magnitude.sum()) / max(magnitude.size, 1) * _FLOAT64_ROUNDING


def concatenate_outputs(runs: Sequence[Sequence[Array]]) -> list[Array]:
    """Return one flat array per output, over all runs."""
    return [np.concatenate([np.ravel(array) for array in output]) for output in zip(*runs, strict=True)]
