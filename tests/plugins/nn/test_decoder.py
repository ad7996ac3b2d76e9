"""Causal self-attention as GroupQueryAttention: each branch, on exact-length caches and on shared buffers."""

import json
import runpy
from collections import Counter
from itertools import product
from pathlib import Path

import numpy as np
import pytest

import scopefuse
from tests.plugins.differential import create_session
from tests.plugins.nn import decoders
from tests.plugins.nn.judge import list_fast_path
from tests.zoo.libraries import ort
from tests.zoo.onnx_builder import Graph

LONG_PROMPT = 260
"""Enough tokens for the kernel to be chosen without a buffer."""
FORMS = {
    "plain": {},
    "packed": {"is_packed": True, "layer_count": 2},
    "sliced mask": {"build_mask": decoders.build_sliced_mask, "has_positions": False},
    "window and sink": {"window": 3, "has_sink": True},
    "-inf and NaN guard": {"fill": -np.inf, "guards_nan": True},
    "-inf": {"fill": -np.inf, "softcap": 2.0},
    "finite fill": {"fill": -1e4},
    "select": {"fill": -1e9, "is_select": True},
    "no cache": {"has_cache": False, "window": 3},
}


def fuse_decoder(dtype=np.float32, assumption=None, **options):
    g = Graph(dtype=dtype)
    model = g.case(decoders.build_decoder(g, **options), feeds=[{}]).model
    fused = scopefuse.fuse(model, target="onnxruntime", assume=assumption and {"attention_mask": assumption})
    outcomes = {
        (each.became, each.note, each.unverified) for each in fused.report.fusions if each.result.op == "Attention"
    }
    assert outcomes == {("onnxruntime", "", "")}
    return g, model, fused.model


def list_kernels(graph):
    nested = (node for outer in graph.node for attribute in outer.attribute for node in list_kernels(attribute.g))
    return [*(node for node in graph.node if node.op_type == "GroupQueryAttention"), *nested]


def create_feed(g, batch_size, token_count, past_length, padding="none"):
    past_length *= "past0" in g.inputs
    mask = np.ones((batch_size, past_length + token_count), np.int64)
    count = min(2, mask.shape[1] - 1)
    mask[
        0,
        {"none": slice(0), "left": slice(count), "right": slice(mask.shape[1] - count, None), "all": slice(None)}[
            padding
        ],
    ] = 0
    random, sizes = np.random.default_rng(0), {"b": batch_size, "t": token_count, "past": past_length}
    integers = {"attention_mask": mask, "position_ids": np.maximum(mask.cumsum(1) - 1, 0)[:, past_length:].copy()}
    return {
        name: integers[name] if name in integers else random.normal(size=[sizes.get(n, n) for n in shape]).astype(dtype)
        for name, (shape, dtype) in g.inputs.items()
    }


def run_on_buffers(session, feed, spare_row_count=3):
    """Bind each past and its present to one buffer, and return the outputs without the spare rows."""
    binding, key_count, buffers = session.io_binding(), feed["attention_mask"].shape[1], []
    binding.bind_output("y")
    for name, x in feed.items():
        if name.startswith("past"):
            widths = [(0, 0), (0, 0), (0, key_count + spare_row_count - x.shape[2]), (0, 0)]
            buffers.append(np.pad(x, widths, constant_values=7))
            value = ort.OrtValue.ortvalue_from_numpy(buffers[-1])
            binding.bind_ortvalue_input(name, value)
            binding.bind_ortvalue_output(name.replace("past", "present"), value)
        else:
            binding.bind_cpu_input(name, x)
    session.run_with_iobinding(binding)
    return [binding.get_outputs()[0].numpy().copy(), *(buffer[:, :, :key_count] for buffer in buffers)]


def assert_same_results(original, fused, feeds, tolerance=1e-4):
    reference, session = (
        create_session(original.SerializeToString(), optimize=False),
        create_session(fused.SerializeToString(), optimize=True),
    )
    for feed in feeds:
        expected, shapes = reference.run(None, feed), {name: x.shape for name, x in feed.items()}
        runs = [session.run(None, feed)]
        if "past0" in feed and feed["attention_mask"].shape[1] > 1:
            runs.append(run_on_buffers(session, feed))
        for actual, reference_output in ((x, y) for outputs in runs for x, y in zip(outputs, expected, strict=True)):
            np.testing.assert_allclose(actual, reference_output, tolerance, tolerance, err_msg=str(shapes))


def generate_feeds(g, paddings=("none", "left", "right", "all")):
    for batch_size, token_count, past_length, padding in product((1, 2), (1, 3, LONG_PROMPT), (0, 5), paddings):
        yield create_feed(g, batch_size, token_count, past_length, padding)


def generate_special_feeds(g):
    for token_count, padding in product((1, LONG_PROMPT), ("none", "left")):
        feed = create_feed(g, 1, token_count, 5, padding)
        for name, value, index in product({"x", "past0", "past1"} & set(feed), (np.nan, -np.inf), (1, -1)):
            changed = feed[name].copy()
            changed.flat[index] = value
            yield feed | {name: changed}


@pytest.mark.parametrize("name", FORMS)
def test_every_input_of_the_original_gives_the_same_results(name):
    g, original, fused = fuse_decoder(**FORMS[name])
    assert list_kernels(fused.graph)
    assert_same_results(original, fused, [*generate_feeds(g), *generate_special_feeds(g)])


def test_scores_can_exceed_a_finite_fill():
    g, original, fused = fuse_decoder(fill=-1e4)
    feed = create_feed(g, 1, LONG_PROMPT, 0)
    assert_same_results(original, fused, [feed | {"x": feed["x"] * 200}], tolerance=0.5)


def test_a_mask_of_one_column_or_one_row_broadcasts():
    g, original, fused = fuse_decoder(build_mask=decoders.build_sliced_mask)
    feed = create_feed(g, 2, LONG_PROMPT, 0, "left")
    masks = feed["attention_mask"][:1], feed["attention_mask"][:, -1:]
    assert_same_results(original, fused, [feed | {"attention_mask": mask} for mask in masks])


@pytest.mark.parametrize("past_length", [0, 4])
def test_a_mask_of_one_column_also_offsets_queries_whose_positions_come_from_its_length(past_length):
    path = Path(__file__).parents[3] / "examples" / "decoder.onnx"
    fused = scopefuse.fuse(path, target="onnxruntime").model
    tokens, past = np.arange(6).reshape(2, 3), np.random.default_rng(0).normal(size=(2, 2, past_length, 8))
    feed = {"input_ids": tokens, "position_ids": tokens, "attention_mask": np.ones((2, 1), np.int64)}
    feed |= dict.fromkeys(("past_key", "past_value"), past.astype(np.float32))
    actual, expected = (create_session(m, optimize=True).run(None, feed)[0] for m in (fused.SerializeToString(), path))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_the_kernel_takes_the_cache_the_rotation_and_the_packed_projection():
    _, _, fused = fuse_decoder(is_packed=True, layer_count=2)
    kernels = [node for node in list_fast_path(fused.graph) if node.op_type == "GroupQueryAttention"]
    assert [node.input[1:5] for node in kernels] == [["", "", "past0", "past1"], ["", "", "past2", "past3"]]
    assert all(len(node.input) == 10 and "do_rotary" in str(node.attribute) for node in kernels)
    counts = Counter(node.op_type for node in fused.graph.node)
    # Two per layer, and one that builds the bias for both.
    assert (counts["If"], counts["RotaryEmbedding"], counts["Transpose"]) == (5, 0, 0)


def test_half_precision_stays_half_precision():
    g, original, fused = fuse_decoder(np.float16, fill=-65504)
    assert [node.input[3] for node in list_kernels(fused.graph)] == ["past0"] * 2
    assert_same_results(original, fused, generate_feeds(g, ("none", "right")), tolerance=2e-2)


@pytest.mark.parametrize("assumption, paddings", [("ones", ["none"]), ("right-padded", ["none", "right"])])
def test_an_assumption_is_recorded_and_enforced(assumption, paddings):
    g, original, fused = fuse_decoder(assumption=assumption)
    assert [json.loads(entry.value) for entry in fused.metadata_props] == [{"attention_mask": assumption}]
    assert len(list_kernels(fused.graph)) == len(paddings)
    assert_same_results(original, fused, generate_feeds(g, paddings))
    session = create_session(fused.SerializeToString(), optimize=True)
    for padding in {"left", "right", "all"} - set(paddings):
        with pytest.raises(Exception, match=f"attention_mask violates the assumption {assumption}"):
            session.run(None, create_feed(g, 2, 3, 5, padding))


def test_the_example_generates_the_same_tokens_on_shared_buffers():
    _, original, fused = fuse_decoder(has_tokens=True, layer_count=2)
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "generate_text.py"))
    prompts, reference = [[1, 2, 3, 4], [5, 6]], create_session(original.SerializeToString(), optimize=False)
    generated = example["generate_tokens"](create_session(fused.SerializeToString(), optimize=True), prompts, 6)
    for prompt, continuation in zip(prompts, generated, strict=True):
        tokens = np.array([prompt + continuation])
        pasts = {
            f"past{index}": np.zeros((1, decoders.KV_HEADS, 0, decoders.HEAD_SIZE), np.float32) for index in range(4)
        }
        feed = {
            "input_ids": tokens,
            "attention_mask": np.ones_like(tokens),
            "position_ids": np.arange(tokens.size)[None],
        }
        assert reference.run(["y"], feed | pasts)[0][0, len(prompt) - 1 : -1].argmax(-1).tolist() == continuation


def test_a_checked_kernel_with_large_static_sizes_is_verified():
    g = Graph()
    model = g.case(decoders.build_decoder(g), feeds=[{}]).model
    shapes = {"x": [1, 2048, decoders.WIDTH], "position_ids": [1, 2048], "attention_mask": [1, 2048]}
    shapes |= {name: [1, decoders.KV_HEADS, 0, decoders.HEAD_SIZE] for name in ("past0", "past1")}
    (fusion,) = (
        each for each in scopefuse.fuse(model, input_shapes=shapes).report.fusions if each.result.op == "Attention"
    )
    assert (fusion.became, fusion.unverified) == ("onnx", "")
