"""Boxes and scores on which each attribute of a multi-class NMS changes the result."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from scopefuse import Array, Attributes, Port, Trials, require
from scopefuse_detection import search

_MAX_BOXES = 2048
_IOU_MARGIN = 1e-3
# In units of the window, by score: outside; two equal once clipped; zero height; across a corner; tiny.
EDGE_CASES = (
    (1.2, 0.1, 1.5, 0.4),
    (-900.0, 0.1, 0.2, 0.3),
    (0.0, 0.1, 0.2, 0.3),
    (0.5, 0.5, 0.5, 0.7),
    (0.8, 0.7, 1.3, 1.2),
    (0.4, 0.1, 0.40001, 0.10001),
    (0.3, -0.2, 0.6, 0.05),
)


@dataclass
class NmsInputGenerator:
    ports: Sequence[Port | None]
    """Boxes, scores, the window, the number of valid boxes, and any further fields."""
    attrs: Attributes
    first_class: int = 0
    """The classes before it are background: they get scores too, and may have no boxes."""

    def __post_init__(self) -> None:
        boxes, scores = self.ports[:2]
        assert boxes and scores
        self._rng = np.random.default_rng(0)
        self._total, self._per_class = self.attrs["max_total_size"], self.attrs["max_size_per_class"]
        self._overflow_count = min(max(self._total or 0, self._per_class) + 3, _MAX_BOXES)
        rows = [port.shape[0] for port in (boxes, scores, *self.ports[4:]) if port]
        static_counts = [size for size in rows if isinstance(size, int)]
        self._classes = scores.get_static_size(-1) if scores.rank > 1 else 1
        box_counts = ((), (1,), (self._classes,), (self._classes - self.first_class,))
        has_matching_rows = len(set(static_counts)) <= 1 and boxes.shape[1:-1] in box_counts
        require(has_matching_rows, "the boxes, scores and fields do not have one row for each box", at=scores.node)
        self.row_count = static_counts[0] if static_counts else max(self._overflow_count, 16)
        Trials.check_input_size((self.row_count, self._classes), scores)
        self._min_score = max(self.attrs["score_threshold"] or 0.0, 0.0)
        # The scores on either side of the threshold. One of them equals it.
        step = self._min_score * 1e-6 + 1e-30
        is_inclusive = self.attrs.get("inclusive_threshold", False)
        self._failing_score = self._min_score - step * is_inclusive
        self._passing_score = self._min_score + step * (not is_inclusive)

    def __iter__(self) -> Iterator[list[Array | None]]:
        first, last, all_labels = [self.first_class], [self._classes - 1], range(self._classes)
        # The first input reaches the members of every class. The verifier reruns the region for each that it does not.
        count = min(self._overflow_count, self.row_count)
        labels = [
            {index % self._classes, (index + 1) % self._classes, *all_labels[index::count]} for index in range(count)
        ]
        yield self._create_inputs(create_grid(count), labels)
        yield self.create_edge_cases()
        nested = create_nested_boxes(self.attrs["iou_threshold"])
        yield self._create_inputs(nested, [first] * 3, extent=500.0, near_threshold=True)
        yield self._create_inputs(create_grid(self._overflow_count), [first] * self._overflow_count)
        # Each class gets its own box, in as many inputs as the total limit requires.
        chunk_size = max(min(self._total or len(all_labels), self.row_count), 1)
        for start in all_labels[::chunk_size]:
            yield self._create_inputs(
                create_grid(chunk_size), [[label] for label in all_labels[start : start + chunk_size]]
            )
        overlapping = search.generate_boxes(self._rng, (24, 4))
        yield self._create_inputs(
            overlapping, [first + last] * len(overlapping), valid=min(self.row_count, len(overlapping)) * 2 // 3
        )
        yield self._create_inputs(overlapping[:0], [], valid=0)

    def create_edge_cases(self) -> list[Array | None]:
        """Return boxes on which each way of clipping gives a different result."""
        return self._create_inputs(np.array(EDGE_CASES), [[self._classes - 1]] * len(EDGE_CASES))

    def create_simple_inputs(self) -> list[Array | None]:
        """Return a few boxes that every form of the op keeps unchanged."""
        return self._create_inputs(create_grid(3), [[self._classes - 1], [self.first_class], [self._classes - 1]])

    def _create_inputs(
        self,
        boxes: Array,
        classes: Sequence[Collection[int]],
        *,
        extent: float = 1.0,
        valid: int | None = None,
        near_threshold: bool = False,
    ) -> list[Array | None]:
        """Box n has scores in `classes[n]`, descending with n. All other scores just fail the threshold."""
        count = min(len(boxes), len(classes), self.row_count)
        rows = self._rng.permutation(max(count, min(self.row_count, 24)))[:count]
        if valid is None and count:
            # The last row shows whether the region reads all of them.
            rows[rows.argmax()] = self.row_count - 1
        scores = np.full((self.row_count, self._classes), self._failing_score)
        for index, (row, labels) in enumerate(zip(rows, classes, strict=False)):
            relative_score = 1 - (index + self._rng.uniform(0.1, 0.9, len(labels))) / count
            scores[row, list(labels)] += relative_score * max(1 - self._min_score, 0.5)
        if near_threshold:
            scores[rows[-1:], self.first_class] = self._passing_score
        window = np.array(self.attrs.get("window") or np.array([0.1, 0.2, 0.8, 1.1]) * extent)
        all_boxes = np.tile([0.25, 0.25, 0.35, 0.35], (self.row_count, 1))
        all_boxes[rows] = boxes[:count]
        all_boxes = all_boxes * np.tile(window[2:] - window[:2], 2) + np.tile(window[:2], 2)
        per_class = self._get_shape(self.ports[0])[1:-1]
        # With per-class boxes, a small shift identifies the class that a box was taken from.
        shifts = 1e-4 * extent * np.arange(math.prod(per_class)).reshape(*per_class, 1)
        all_boxes = all_boxes.reshape(-1, *[1] * len(per_class), 4) + shifts
        arrays: list[Array | None] = [all_boxes, scores.reshape(self._get_shape(self.ports[1])), window]
        arrays.append(np.array(self.row_count if valid is None else valid))
        arrays += [self._create_field(port) if port else None for port in self.ports[4:]]
        return [array if port else None for port, array in zip(self.ports, arrays, strict=False)]

    def _get_shape(self, port: Port | None) -> list[int]:
        assert port
        return [self.row_count, *(size if isinstance(size, int) else 2 for size in port.shape[1:])]

    def _create_field(self, port: Port) -> Array:
        values = self._rng.uniform(1, 1000, Trials.check_input_size(self._get_shape(port), port))
        return values if search.is_float(port) else values.astype(np.int64)


def create_nested_boxes(iou: float) -> Array:
    """Return a box, one that overlaps it by slightly more than `iou`, and one that does so by slightly less."""
    return np.array([(0, 0, 1, 1), (0, 0, 1, min(iou + _IOU_MARGIN, 1)), (0, 0, max(iou - _IOU_MARGIN, 1e-4), 1)])


def create_grid(count: int) -> Array:
    """Return `count` disjoint boxes within the window."""
    side = math.isqrt(count) + 1
    corners = np.stack(np.divmod(np.arange(count), side), -1)
    return np.concatenate([(corners + 0.2) / side, (corners + 0.8) / side], -1)
