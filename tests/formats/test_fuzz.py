"""Fuzzing: `fuse` accepts every mutant that its runtime runs, and raises nothing but ModelError for the others.

SCOPEFUSE_FUZZ_RUNS sets the number of mutants per model.
"""

import functools
import os
import random
import traceback
from collections import Counter

import numpy as np
import pytest
from google.protobuf import text_format
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

import scopefuse
from scopefuse.formats import wire
from scopefuse.formats.onnx.op_mapping import ONNX_OPS
from scopefuse.formats.onnx.protos import ModelProto
from scopefuse.formats.tensorflow.op_mapping import TENSORFLOW_OPS
from tests.zoo import LAYERS, TRAPS, onnx_ops, tf_ops
from tests.zoo.case import is_onnx
from tests.zoo.isolation import IsolatedRuntime
from tests.zoo.mutation import mutate_bytes, mutate_fields

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

RUNS = int(os.environ.get("SCOPEFUSE_FUZZ_RUNS", "16"))
MODELS = {
    "onnx": (
        "onnx_attn_left_padding", "onnx_if_duplicate_names", "onnx_loop_captures_inner", "onnx_old_opset_softmax",
        "onnx_custom_op_beside", "torch_convnet_dynamo",
    ),
    "tensorflow": ("tf_control_edges", "tf_unsorted_nodes", "tf1_rope_half"),
}  # fmt: skip
SETTINGS = ({}, {"target": "function"}, {"target": "custom"}, {"target": "onnxruntime"}, {"opset": 23})


@functools.cache
def get_case(name):
    return (LAYERS | TRAPS)[name]()


@pytest.fixture(scope="module")
def runtime():
    yield (runtime := IsolatedRuntime())
    runtime.close()


def fuse_or_reject(content, **settings):
    """Return the result of `fuse`, or None if it raises ModelError."""
    try:
        fused = scopefuse.fuse(content, **settings)
        assert fused.model and fused.report.model_dump_json()
    except scopefuse.ModelError:
        return None
    return fused


def check_mutant(runtime, case, content, settings, label):
    """Fuse the serialized mutant `content`, compare it in the runtime, and return the stages that it reached."""

    def run(model):
        return runtime.run(model, case.is_onnx, case.feeds[0], case.outputs)

    if isinstance(expected := run(content), Exception):
        return ["accepted"] if fuse_or_reject(content, **settings) else []
    # A forced opset can be invalid for a valid model, and custom ops have no kernels.
    if "opset" in settings or settings.get("target") == "custom":
        fuse_or_reject(content, **settings)
        settings = {}
    try:
        fused = scopefuse.fuse(content, outputs=() if case.is_onnx else case.outputs, **settings)
    except scopefuse.ModelError as error:
        # onnxruntime enforces neither the documented limits nor protobuf's rule that names are UTF-8.
        causes = "".join(traceback.format_exception(error))
        assert "bad UTF-8" in causes or "the limit" in str(error), f"{label} runs, but is rejected: {error}"
        return []
    actual = run(fused.model)
    assert not isinstance(actual, Exception), f"{label} no longer runs: {actual}"
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_array, expected_array, 1e-3, case.atol, err_msg=label, strict=True)
    return ["accepted", *(["fused"] if fused.report.fusions else [])]


def mutate_model(model, rng):
    """Return a serialized mutant, and settings for `fuse` that its format supports."""
    ops, choices = (ONNX_OPS, SETTINGS) if is_onnx(model) else (TENSORFLOW_OPS, SETTINGS[:3])
    return mutate_fields(model, rng, sorted(ops)).SerializeToString(deterministic=True), rng.choice(choices)


@pytest.mark.parametrize("format", MODELS)
def test_mutants(format, runtime):
    counts = Counter()
    for name in MODELS[format]:
        case = get_case(name)
        content = case.model.SerializeToString(deterministic=True)
        assert "fused" in check_mutant(runtime, case, content, {}, name)
        for seed in range(RUNS):
            rng, label = random.Random(seed), f"{name}, seed {seed}"
            counts.update(check_mutant(runtime, case, *mutate_model(case.model, rng), f"{label}, fields"))
            counts.update(check_mutant(runtime, case, mutate_bytes(content, rng), {}, f"{label}, bytes"))
    mutant_count = 2 * RUNS * len(MODELS[format])
    assert counts["accepted"] >= mutant_count // 5 and counts["fused"] >= mutant_count // 20, counts


def test_constant_with_an_unnamed_attribute_stays_outside_functions(runtime):
    case = get_case("onnx_attn_left_padding")
    model = ModelProto.FromString(case.model.SerializeToString())
    for node in model.graph.node:
        if node.op_type == "Constant":
            node.attribute[0].name = ""
    assert "accepted" in check_mutant(runtime, case, model.SerializeToString(), {"target": "function"}, "unnamed")


def test_name_that_is_not_utf8_is_reported_as_such():
    content = get_case("tf_control_edges").model.SerializeToString().replace(b"Placeholder", b"Placeholde\xff")
    with pytest.raises(scopefuse.ModelError, match="not UTF-8"):
        scopefuse.fuse(content)


def test_mutated_text():
    content = text_format.MessageToString(get_case("tf_control_edges").model).encode()
    results = [fuse_or_reject(mutate_bytes(content, random.Random(seed))) for seed in range(RUNS * 5)]
    assert any(fused and fused.report.fusions for fused in results) and None in results


def test_mutated_single_ops():
    accepted_count = 0
    for seed in range(RUNS * 5):
        rng = random.Random(seed)
        for model in (rng.choice(onnx_ops.OPS).model(), rng.choice(tf_ops.OPS).model()[0]):
            content, settings = mutate_model(model, rng)
            accepted_count += fuse_or_reject(content, **settings) is not None
    assert accepted_count >= RUNS * 6


def assert_scanner_matches_protobuf(content):
    """With every field treated as large, the scanner rejects what protobuf rejects and preserves the rest."""
    try:
        expected = ModelProto.FromString(content).SerializeToString()
    except DecodeError:
        expected = None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(wire, "LARGE", 1)
        patch.setattr(wire, "_WINDOW", 32)
        store = wire.LazyTensorStore()
        try:
            actual = wire.join_chunks(store.serialize(store.parse(wire.ByteSource(content), ModelProto)))
        except scopefuse.ModelError:
            actual = None
    assert actual == expected


def test_scanner_on_mutated_models():
    content = get_case("onnx_if_duplicate_names").model.SerializeToString()
    for seed in range(RUNS * 10):
        assert_scanner_matches_protobuf(mutate_bytes(content, random.Random(seed)))


def encode_field(number, wire_type, content):
    tag = bytes([number << 3 | wire_type])
    if wire_type == 2:
        return tag + wire._encode_varint(len(content)) + content
    return tag + content + (bytes([number << 3 | 4]) if wire_type == 3 else b"")


# These numbers lead from a model through its graph to a tensor's data.
FIELD_NUMBERS = st.sampled_from([1, 4, 5, 7, 9, 10])
WIRE = st.recursive(
    st.binary(max_size=12) | st.builds(encode_field, FIELD_NUMBERS, st.sampled_from([0, 1, 5]), st.binary(max_size=11)),
    lambda inner: st.lists(
        st.builds(encode_field, FIELD_NUMBERS, st.sampled_from([2, 2, 2, 3]), inner), max_size=3
    ).map(b"".join),
)


@settings(max_examples=RUNS * 10, derandomize=True, database=None, deadline=None)
@given(WIRE, st.sampled_from([(), (7,), (5, 7)]))
def test_scanner_on_any_fields(content, path):
    for number in path:
        content = encode_field(number, 2, content)
    assert_scanner_matches_protobuf(content)
