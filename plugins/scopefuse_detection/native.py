"""The semantics of the native ops inside detection layers."""

from collections.abc import Callable, Sequence

import numpy as np

from scopefuse import Array, BoundOp, NativeOp, Node, Op, OpMapping
from scopefuse.ops import NEUTRAL_OPS
from scopefuse_detection import kernels


def _evaluate_suppression(
    boxes: Array, scores: Array, *, limit: int, second: str = "", sigma: float = 0.0, **thresholds: float
) -> list[Array | int]:
    """`second` says what follows the indices: their scores, their count, or their count after padding them."""
    if sigma:
        raise ValueError("soft suppression is not supported")
    kept = kernels.suppress_boxes(boxes, scores, limit, **thresholds)
    padded = np.pad(kept, (0, limit - len(kept))) if second == "padded_count" else kept
    return [padded, *{"": [], "scores": [scores[kept], len(kept)]}.get(second, [len(kept)])]


def _infer_suppression_shapes(*_: object, second: str = "", **__: object) -> list[tuple[None, ...]]:
    return [(None,), (None,), ()] if second == "scores" else [(None,), ()]


def _infer_suppression_dtypes(_: str, scores: str, *, second: str = "", **__: object) -> list[str]:
    return ["int32", scores if second == "scores" else "int32", "int32"]


def _evaluate_batched_suppression(
    boxes: Array,
    scores: Array,
    *,
    limit: int | list[int] = 0,
    iou_threshold: float | list[float] = 0.0,
    **threshold: float | list[float],
) -> Array:
    """ONNX's form: a row of image, class and index for each selected box. Scalars may be vectors of one element."""
    numbers = [np.ravel(number)[0] for number in (limit, iou_threshold, *threshold.values())]
    rows = [
        (image, label, index)
        for image, label in np.ndindex(*scores.shape[:2])
        for index in kernels.suppress_boxes(boxes[image], scores[image, label], *numbers)
    ]
    return np.array(rows, np.int64).reshape(-1, 3)


def _evaluate_crop_and_resize(
    images: Array, boxes: Array, owners: Array, *, size: Sequence[int], outside: float
) -> Array:
    crops = np.empty((len(boxes), *size, images.shape[-1]))
    for crop, box, image in zip(crops, boxes, (images[owner] for owner in owners), strict=True):
        ys, xs = (kernels.space_coordinates(box[a], box[a + 2], size[a], image.shape[a]) for a in (0, 1))
        crop[...] = kernels.sample_grid(image, ys, xs, outside=outside)
    return crops


def _evaluate_sparse_to_dense(indices: Array, values: Array, default: Array, *, shape: Sequence[int]) -> Array:
    dense = np.full(shape, default)
    dense[*indices.reshape(-1, dense.ndim).T] = values
    return dense


def _evaluate_top_k(node: Node, x: Array, k: Array | None = None) -> list[Array]:
    """An unsorted top-k may return any order. The reverse one shows whether a region depends on it."""
    evaluate = NEUTRAL_OPS["top_k"].evaluate
    assert evaluate
    arguments = node.arguments | ({"k": k.tolist()} if k is not None else {})
    results = evaluate(x, **arguments)
    return [result if node.attributes.get("sorted", True) else np.flip(result, arguments["axis"]) for result in results]


def _evaluate_arg_max(node: Node, x: Array, *_: Array) -> Array:
    if node.attributes.get("select_last_index"):
        raise ValueError("select_last_index is not supported")
    (axis,) = np.ravel(node.arguments["axes"])
    indices = np.asarray(x.argmax(axis))
    return np.expand_dims(indices, axis) if node.arguments["keepdims"] else indices


KERNELS: dict[str, Callable[..., Array | list[Array]]] = {
    "ArgMax": _evaluate_arg_max,
    "TopK": _evaluate_top_k,
    "TopKV2": _evaluate_top_k,
}
"""For the ops whose results have no reference because their order, or the choice among equals, is unspecified."""

SUPPRESS = Op("non_max_suppression", _evaluate_suppression, _infer_suppression_shapes, dtype=_infer_suppression_dtypes)
SUPPRESS_BATCH = Op(SUPPRESS.name, _evaluate_batched_suppression, lambda *_, **__: (None, 3), dtype="int64")
CROP_AND_RESIZE = Op(
    "crop_and_resize",
    _evaluate_crop_and_resize,
    lambda images, boxes, _, size, outside: (boxes[0], *size, images[-1]),
    dtype="float32",
)
SPARSE_TO_DENSE = Op(
    "sparse_to_dense",
    _evaluate_sparse_to_dense,
    lambda *_, shape: tuple(shape),
    dtype=lambda indices, values, default, **_: values,
)


def _bind_suppression(op: Op = SUPPRESS, **attrs: object) -> BoundOp:
    return op(None, None, "limit", "iou_threshold", "score_threshold", "sigma", **attrs)


def _map_crop_and_resize(n: NativeOp) -> BoundOp | None:
    bilinear = n["method"] == "bilinear"
    return CROP_AND_RESIZE(None, None, None, "size", outside=n["extrapolation_value"]) if bilinear else None


NATIVE_OPS: dict[str, dict[str, OpMapping]] = {
    "onnx": {
        "NonMaxSuppression": lambda n: None if n.get("center_point_box") else _bind_suppression(SUPPRESS_BATCH),
    },
    "tensorflow": {
        "CropAndResize": _map_crop_and_resize,
        "NonMaxSuppression": lambda n: _bind_suppression(iou_threshold=n["iou_threshold"]),
        "NonMaxSuppressionV2": _bind_suppression(),
        "NonMaxSuppressionV3": _bind_suppression(),
        "NonMaxSuppressionV4": lambda n: _bind_suppression(
            second="padded_count" if n["pad_to_max_output_size"] else "count"
        ),
        "NonMaxSuppressionV5": lambda n: None if n["pad_to_max_output_size"] else _bind_suppression(second="scores"),
        "SparseToDense": SPARSE_TO_DENSE(None, "shape"),
    },
}
