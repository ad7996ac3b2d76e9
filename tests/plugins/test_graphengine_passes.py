"""Each row of the table of GraphEngine's passes in docs/migrating.md, on the layer that it names."""

import json
import re
from pathlib import Path

import pytest

from tests.plugins.detection import (
    test_coordinates,
    test_decode,
    test_nms,
    test_nms_forms,
    test_predictions,
    test_proposals,
    test_resize,
    test_roi_align,
)
from tests.plugins.detection.helpers import fuse
from tests.plugins.nn import test_gradients
from tests.zoo import LAYERS, assert_same_outputs, recurrent
from tests.zoo.libraries import tf, tf_keras


def run_basic_cell(x, h, c):
    return recurrent.cells.BasicLSTMCell(recurrent.UNITS)(x[:, 0], recurrent.cells.LSTMStateTuple(c, h))


def run_basic_layer(x):
    return tf.nn.dynamic_rnn(recurrent.cells.BasicLSTMCell(recurrent.UNITS), x, dtype=tf.float32)[0]


# By the name of the pass, or by the layer where one pass has several rows.
BUILDERS = {
    "LayerNorm": LAYERS["tf1_layer_norm"],
    "LayerNormGrad": test_gradients.training,
    "InstanceNorm": LAYERS["tf1_instance_norm"],
    "InstanceNormGrad": lambda: test_gradients.training(shape=(None, None, None, 12), axes=(1, 2)),
    "BasicLSTMCell": lambda: recurrent.case("frames", run_basic_cell, {}),
    "DynamicLSTM": lambda: recurrent.case("frames", run_basic_layer, {}),
    "DynamicRNN": recurrent.LAYERS["tf1_lengths_peepholes_from_states"],
    "DynamicGRU": lambda: recurrent.keras_case(tf_keras, "frames", "GRU"),
    "ClipBoxes": lambda: test_coordinates.create_image_clip("xy", 0),
    "DecodeBbox": test_decode.create_paired_decoder,
    "ROIAlign": lambda: test_roi_align.pixel_rois(border=True),
    "RpnProposals": lambda: test_proposals.create_case(test_proposals.Proposals(score=0.0)),
    "FastrcnnPredictions": lambda: test_predictions.create_case(test_predictions.Predictions().map_to_boxes),
    "DecodeBboxV2": test_decode.create_decoder,
    "NormalizeBBox": lambda: test_coordinates.create_mapped_scaling("normalised"),
    "ToAbsoluteBBox": lambda: test_coordinates.create_mapped_scaling("absolute"),
    "KeepRatioResizeBilinear": lambda: test_resize.create_mapped_resize("frames"),
    "BatchMultiClassNonMaxSuppression": lambda: test_nms.batched(test_nms.Nms()),
    "FaceBoxes": lambda: test_nms_forms.create_case(test_nms_forms.FaceBoxes()),
    "RetinaNet": lambda: test_nms_forms.create_case(test_nms_forms.RetinaNet()),
    "BatchMultiClassNMS": lambda: test_nms.batched(test_nms.Nms(clip="after")),
}


def read_rows():
    page = (Path(__file__).parents[2] / "docs/migrating.md").read_text("utf-8")
    section = page.partition("### GraphEngine's built-in passes")[2].partition("\n## ")[0]
    lines = [line for line in section.splitlines() if line.startswith("|")][2:]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    return {layer if layer in BUILDERS else name: (name, *others) for name, layer, *others in rows}


ROWS = read_rows()


def test_the_table_has_all_19_passes():
    assert ROWS.keys() == BUILDERS.keys()
    assert len({name for name, *_ in ROWS.values()}) == 19


@pytest.mark.parametrize("key", BUILDERS)
def test_the_layer_is_fused_as_its_row_says(key):
    _, pass_name, op, attributes = ROWS[key]
    case = BUILDERS[key]()
    fused = fuse(case)
    (fusion,) = (fusion for fusion in fused.report.fusions if fusion.result.op == op)
    assert (fusion.pass_name, fusion.checked) == (pass_name.strip("`"), True)
    for name, value in re.findall(r"`(\w+)=?([^`]*)`", attributes):
        actual = fusion.result.attrs[name]
        assert actual == json.loads(value) if value else actual is not None
    assert_same_outputs(case, fused.model)
