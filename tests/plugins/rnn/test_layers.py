"""Whole layers: fused in TensorFlow, and converted to ONNX's kernels."""

from collections import Counter
from copy import deepcopy
from functools import cache

import numpy as np
import onnx
import pytest
from onnx import helper

import scopefuse
from scopefuse_rnn.equations import evaluate_layer
from tests.plugins.differential import IsolatedRunner
from tests.plugins.nn.judge import list_fast_path
from tests.zoo import assert_same_outputs
from tests.zoo.recurrent import BEYOND_ONNX, LAYERS, LOOKALIKES
from tests.zoo.runtimes import run, run_each

KERNELS = ("LSTM", "GRU", "RNN")


@cache
def fuse_case(name):
    case = {**LAYERS, **LOOKALIKES, **BEYOND_ONNX}[name]()
    return case, scopefuse.fuse(case.model, outputs=case.outputs)


@cache
def convert_case(name):
    case, _ = fuse_case(name)
    return case, *scopefuse.convert(case.model, inputs=list(case.feeds[0]), outputs=case.outputs, target="onnxruntime")


def count_layers(model):
    calls = [node for graph in (model.node, *(f.node_def for f in model.library.function)) for node in graph]
    counts = Counter()
    for node in (node for node in calls if "_fused_count" in node.attr):
        counts[node.attr["_fused_op"].s.decode()] += node.attr["_fused_count"].i
    return counts


def get_tensor_names(result, model):
    """Return the names that a result's inputs and outputs have in the original model."""
    nodes = {node.name: node for node in model.node}
    inputs = {role: nodes[name].input[i] for name, roles in result.inputs.items() for i, role in enumerate(roles)}
    outputs = {role: f"{name}:{i}" for name, roles in result.outputs.items() for i, role in enumerate(roles)}
    inputs = {role: name if ":" in name else f"{name}:0" for role, name in inputs.items()}
    return [[side[role] for role in range(len(side.keys() - {None}))] for side in (inputs, outputs)]


def generate_non_finite_feeds(feed):
    """Each sample gets NaN or infinities in one element of x or of a state, in valid and in masked steps."""
    for name in feed.keys() & {"x:0", "h:0", "c:0"}:
        for values in ([np.nan], [np.inf, -np.inf]) if name == "x:0" else ([np.nan], [np.inf], [-np.inf]):
            array = feed[name].copy()
            array[(slice(1, None), 1, slice(len(values))) if array.ndim == 3 else (slice(1, None), 1)] = values
            yield feed | {name: array}


@pytest.mark.parametrize("name", [*LAYERS, *LOOKALIKES, *BEYOND_ONNX])
def test_fuses_the_layers_and_changes_no_value(name):
    case, fused = fuse_case(name)
    assert count_layers(fused.model) == case.layers
    assert_same_outputs(case, fused.model)


@pytest.mark.parametrize("name", [*LAYERS, *BEYOND_ONNX])
def test_reference_matches_tensorflow(name):
    case, fused = fuse_case(name)
    for result in fused.graphs[0].results:
        inputs, outputs = get_tensor_names(result, case.model)
        for arrays in run_each(case.model, case.feeds, inputs + outputs):
            for actual, expected in zip(evaluate_layer(arrays, result.attrs), arrays[len(inputs) :], strict=True):
                assert actual.shape == expected.shape
                np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=case.atol)


@pytest.mark.parametrize("name", [name for name in LAYERS if not name.startswith("keras2")])
def test_converts_to_verified_kernels_that_propagate_nan(name):
    case, model, report = convert_case(name)
    assert not any(fusion.unverified for fusion in report.fusions)
    feeds = [*case.feeds, *generate_non_finite_feeds(case.feeds[0])]
    for actual_outputs, expected_outputs in zip(
        *(run_each(m, feeds, case.outputs) for m in (model, case.model)), strict=True
    ):
        for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=case.atol, strict=True)
    kernels = [node for node in list_fast_path(model.graph) if node.op_type in KERNELS]
    assert {name for node in kernels for name in node.input[1:3]} <= {weight.name for weight in model.graph.initializer}
    direction_counts = (1 + (helper.get_node_attr_value(node, "direction") == b"bidirectional") for node in kernels)
    assert sum(direction_counts) == sum(case.layers.values()), [fusion.note for fusion in report.fusions]


def test_empty_batch_and_empty_sequence_do_not_abort():
    runner = IsolatedRunner()
    for name in ("keras3_lstm_from_states", "keras3_gru_masked", "keras3_bilstm_masked", "keras3_gru_reset_before"):
        case, model, _ = convert_case(name)
        feed = case.feeds[0]
        empty_batch = {key: array[:0] for key, array in feed.items()}
        no_steps = {key: array[:, :0] if key in ("x:0", "mask:0") else array for key, array in feed.items()}
        without_samples, without_steps = runner.run(model, [empty_batch, no_steps])
        expected = run(case.model, feed, case.outputs)
        assert [array.shape for array in without_samples] == [(0, *array.shape[1:]) for array in expected], name
        initial_states = [feed[key] for key in ("h:0", "c:0") if key in feed] or [0]
        assert without_steps[0].shape == expected[0][:, :0].shape
        for index, state in enumerate(without_steps[1:]):
            np.testing.assert_array_equal(state, initial_states[index % len(initial_states)])
    runner.close()


def test_an_lstm_for_onnxruntime_can_be_quantized(tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(deepcopy(convert_case("keras3_lstm_from_states")[1]), tmp_path / "quantized.onnx")
    assert "DynamicQuantizeLSTM" in {node.op_type for node in onnx.load(tmp_path / "quantized.onnx").graph.node}


def test_two_directions_share_one_kernel():
    assert sum(node.op_type in KERNELS for node in list_fast_path(convert_case("tf1_bigru_lengths")[1].graph)) == 1


def test_two_directions_read_a_longer_mask_from_opposite_ends():
    case, model, _ = convert_case("keras3_bigru_masked_last")
    feed = case.feeds[0] | {"x:0": case.feeds[0]["x:0"][:, :4]}
    for actual, expected in zip(*(run(m, feed, case.outputs) for m in (model, case.model)), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=case.atol, strict=True)


def test_a_converted_layer_without_a_kernel_stays_a_loop_and_says_why():
    case, _ = fuse_case("keras3_rnn_linear")
    converted = scopefuse.convert(case.model, inputs=list(case.feeds[0]), outputs=case.outputs)
    assert "exact only under --target onnxruntime" in converted.report.fusions[0].note
    assert "Loop" in {node.op_type for node in converted.model.graph.node}
    assert all(difference.acceptable for difference in converted.check())


@pytest.mark.parametrize("name", LAYERS)
def test_no_inner_tensor_is_live_out(name):
    case, fused = fuse_case(name)
    calls = [node for node in fused.model.node if "_fused_count" in node.attr]
    output_count = sum(len(result.attrs["outputs"]) for result in fused.graphs[0].results)
    assert sum(len(node.attr["Tout"].list.type) for node in calls) == output_count
    custom = scopefuse.apply(case.model, fused.report, outputs=case.outputs, target="custom").model
    assert not [
        node.op for node in custom.node if any(word in node.op for word in ("While", "Enter", "Tensor", "MatMul"))
    ]


@pytest.mark.parametrize("reason", BEYOND_ONNX)
def test_reports_why_onnx_has_no_kernel(reason):
    case, model, report = convert_case(reason)
    assert [reason in fusion.note for fusion in report.fusions] == [True]
    for actual, expected in zip(*(run(m, case.feeds[0], case.outputs) for m in (model, case.model)), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=case.atol, strict=True)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("cell_clip", "clipped"),
        ("inactive_clip", "no state of the loop comes from"),
        ("leaking_state", "no state of the loop comes from"),
        ("outputs_the_old_state", "also returns"),
        ("stops_at_step_100", "may end before its sequence"),
        ("resets_at_step_100", "neither a mask nor sequence lengths"),
        ("reads_every_row_twice", "does not read the sequence"),
        ("live_dropout", "RandomUniform"),
        ("padding_resets_the_state", "not all kept"),
    ],
)
def test_reports_why_a_loop_is_not_a_layer(name, reason):
    reasons = [rejected.refusal.reason for graph in fuse_case(name)[1].graphs for rejected in graph.declined]
    assert any(reason in text for text in reasons), reasons
