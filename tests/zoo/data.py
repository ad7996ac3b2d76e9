"""Seeded weights and feeds."""

import zlib

import numpy as np

SEQUENCE = ("batch", "length", 16)
IMAGE = ("batch", 5, 6, 12)

# The sizes of the named dimensions and the magnitude of the values, for each run. The small magnitude shows epsilon.
RUNS = (
    ({"batch": 2, "length": 5, "memory": 7}, 1.0),
    ({"batch": 5, "length": 9, "memory": 6}, 3.0),
    ({"batch": 3, "length": 7, "memory": 11}, 0.003),
)


def noise(key, shape, scale=1.0, mean=0.0, dtype=np.float32):
    """Normal values that depend only on the arguments."""
    rng = np.random.default_rng([zlib.crc32(key.encode()), *shape])
    return np.asarray(rng.normal(mean, scale, shape), dtype)


def padding(batch, length):
    """A 0/1 mask whose rows have in turn left padding, right padding, holes, nothing but padding, and no padding."""
    index = np.arange(length)
    rows = np.array([index >= 2, index < length - 2, index % 3 != 1, index < 0, index >= 0])
    return rows[np.arange(batch) % len(rows)]


def make_feeds(inputs, runs=RUNS):
    """One feed per run for `inputs`, a dict of name -> (shape, dtype). The name and type say what an input contains."""

    def generate_value(name, shape, dtype, magnitude):
        if "mask" in name:
            return padding(*shape).astype(dtype)
        if np.issubdtype(dtype, np.integer):
            return (np.abs(noise(name, shape, 20)) % 32).astype(dtype)
        return noise(name, shape, magnitude, magnitude / 3, dtype)

    return [
        {
            name: generate_value(name, [sizes.get(dim, dim) for dim in shape], dtype, magnitude)
            for name, (shape, dtype) in inputs.items()
        }
        for sizes, magnitude in runs
    ]


def runs_at(*magnitudes):
    """Return the default dimensions with other `magnitudes`."""
    return [(sizes, magnitude) for (sizes, _), magnitude in zip(RUNS, magnitudes, strict=True)]
