"""The large scopes of object detectors: image resizing, box decoding, box filtering and ROI pooling."""

from scopefuse import OpMapping, ScopePass, hookimpl
from scopefuse_detection import coordinates, decode, native, nms_search, predictions, proposals, resize, roi_align


@hookimpl
def scopefuse_passes() -> list[ScopePass]:
    return [
        nms_search.MulticlassNms(),
        proposals.RpnProposals(),
        predictions.FastrcnnPredictions(),
        resize.ResizeToRange(),
        roi_align.RoiAlign(),
        decode.DecodeBoxes(),
        coordinates.ClipBoxes(),
        coordinates.ScaleBoxes(),
    ]


@hookimpl
def scopefuse_native_ops() -> dict[str, dict[str, OpMapping]]:
    return native.NATIVE_OPS
