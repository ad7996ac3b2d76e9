"""The image and box kernels that detection layers are built from, in NumPy."""

from typing import get_args

import numpy as np

from scopefuse import Array
from scopefuse.ops import Alignment, interpolate

ALIGNMENTS: tuple[Alignment, ...] = get_args(Alignment)


def compute_area(boxes: Array) -> Array:
    sides: Array = boxes[..., 2:] - boxes[..., :2]
    return np.asarray(sides[..., 0] * sides[..., 1])


def suppress_boxes(
    boxes: Array, scores: Array, limit: int, iou_threshold: float, score_threshold: float = -np.inf
) -> Array:
    """Greedy non-maximum suppression: the indices of the selected boxes, by descending score."""
    candidates = np.flatnonzero(scores > score_threshold)
    candidates = candidates[np.argsort(-scores[candidates], kind="stable")]
    low, high = (select(boxes[candidates, :2], boxes[candidates, 2:]) for select in (np.minimum, np.maximum))
    sizes = (high - low).prod(-1)
    kept: list[int] = []
    while len(candidates) and len(kept) < limit:
        kept.append(candidates[0])
        intersections = np.maximum(np.minimum(high, high[0]) - np.maximum(low, low[0]), 0).prod(-1)
        is_distinct = intersections <= iou_threshold * (sizes + sizes[0] - intersections)
        is_distinct[0] = False
        candidates, low, high, sizes = candidates[is_distinct], low[is_distinct], high[is_distinct], sizes[is_distinct]
    return np.array(kept, np.int64)


def sample_grid(image: Array, ys: Array, xs: Array, *, reach: int = 0, outside: float = 0.0) -> Array:
    """Sample an [H, W, C] image on a grid. Points more than `reach` beyond its border are `outside`."""
    rows, columns = (
        (coordinates >= -reach) & (coordinates <= size - 1 + reach)
        for coordinates, size in zip((ys, xs), image.shape, strict=False)
    )
    return np.where((rows[:, None] & columns)[..., None], interpolate(interpolate(image, ys, 0), xs, 1), outside)


def space_coordinates(start: float, end: float, count: int, size: int) -> Array:
    """Return `count` coordinates from `start` to `end`, which are fractions of an axis of `size` elements."""
    return (np.linspace(start, end, count) if count > 1 else np.array([(start + end) / 2])) * (size - 1)


def average_blocks(x: Array, block: tuple[int, ...]) -> Array:
    """Average pooling by windows that tile the tensor."""
    shape = [part for size, length in zip(x.shape, block, strict=True) for part in (size // length, length)]
    return x.reshape(shape).mean(tuple(range(1, len(shape), 2)))
