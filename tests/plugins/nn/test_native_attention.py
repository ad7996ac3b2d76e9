"""The references and shape rules of the native attention ops, against onnxruntime's kernels."""

import numpy as np
import pytest
from onnx import helper

import scopefuse
from scopefuse import ConcreteShapes, Interpreter, Region
from scopefuse_nn.attention.definition import LOWEST
from tests.zoo.runtimes import run

MICROSOFT = "com.microsoft."
RANDOM = np.random.default_rng(0)


def sample(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def create_bias(*shape):
    """The first three rows are fully masked, with -inf, the lowest float and the next float above it."""
    bias = np.where(sample(*shape) > 0.5, -np.inf, sample(*shape)).astype(np.float32)
    bias[..., :3, :] = np.array([-np.inf, LOWEST, np.nextafter(np.float32(LOWEST), np.float32(0))])[:, None]
    return bias


SPLIT = sample(2, 4, 5, 8), sample(2, 2, 6, 8), sample(2, 2, 6, 3)
MERGED = sample(2, 5, 32), sample(2, 5, 16), sample(2, 5, 16)
UNGROUPED = sample(2, 5, 16), sample(2, 6, 16), sample(2, 6, 6)
PAST = sample(2, 2, 3, 8), sample(2, 2, 3, 3)
LENGTHS = np.full(2, 4, np.int32), np.array(5, np.int32)
HEADS, GROUPS = {"q_num_heads": 4, "kv_num_heads": 2}, {"num_heads": 4, "kv_num_heads": 2}
ROWS, POSITIONS = (sample(9, 4), sample(9, 4)), RANDOM.integers(9, size=(2, 5))
TABLES = sample(2, 5, 4), sample(2, 5, 4)
MHA, GQA, ROTARY = (MICROSOFT + name for name in ("MultiHeadAttention", "GroupQueryAttention", "RotaryEmbedding"))


def create_cached_inputs(batch_size, count, past_length, capacity, *, is_packed=False):
    """Return the inputs of GroupQueryAttention up to total_sequence_length, for heads of size 16."""
    qkv = (
        [sample(batch_size, count, 128), None, None]
        if is_packed
        else [sample(batch_size, count, n) for n in (64, 32, 32)]
    )
    total = past_length + count
    past = [sample(batch_size, 2, capacity, 16) for _ in "kv"]
    return [*qkv, *past, np.full(batch_size, total - 1, np.int32), np.array(total, np.int32)]


ROTARY_CACHES, NO_ROTATION = (sample(12, 8), sample(12, 8)), (None, None, None)
CAUSAL_FORMS = [
    ([*MERGED, None, None, np.array([2, 4], np.int32), LENGTHS[1]], {}),
    ([*MERGED, None, None, *LENGTHS, *NO_ROTATION, create_bias(2, 1, 5, 5)], {}),
    ([*MERGED, None, None, *LENGTHS], {"local_window_size": 2, "softcap": 2.0}),
    ([*MERGED, None, None, *LENGTHS, *NO_ROTATION, None, sample(4)], {}),
    (create_cached_inputs(1, 3, 4, 4), {"local_window_size": 3}),
    ([*create_cached_inputs(2, 1, 4, 9), *NO_ROTATION, sample(2, 1, 1, 5)], {}),
    ([*create_cached_inputs(2, 1, 4, 4, is_packed=True), *ROTARY_CACHES, POSITIONS[:, :1]], {"do_rotary": 1}),
    ([*create_cached_inputs(2, 5, 0, 9), *ROTARY_CACHES, POSITIONS % 4], {"do_rotary": 1, "rotary_interleaved": 1}),
    ([*create_cached_inputs(1, 2, 3, 3), *ROTARY_CACHES], {"do_rotary": 1}),
]
# The native op, its inputs, its attributes, its output count and the neutral op.
FORMS = [
    ("Attention", SPLIT, {"softcap": 2.0}, 1, "Attention"),
    ("Attention", MERGED, {**HEADS, "scale": 0.2}, 1, "Attention"),
    ("Attention", [*SPLIT, create_bias(2, 1, 5, 6)], {"softcap": 2.0}, 1, "standard_attention"),
    ("Attention", [*MERGED, create_bias(1, 4, 5, 5)], HEADS, 1, "standard_attention"),
    ("Attention", [*SPLIT, create_bias(5, 6) > LOWEST], {}, 1, "standard_attention"),
    ("Attention", SPLIT, {"is_causal": 1}, 1, "standard_attention"),
    ("Attention", [*SPLIT, None, *PAST], {"is_causal": 1}, 3, "standard_attention"),
    (MHA, UNGROUPED, {"num_heads": 2}, 1, "Attention"),
    (MHA, [UNGROUPED[0], SPLIT[1], SPLIT[1]], {"num_heads": 2, "scale": 0.2}, 1, "Attention"),
    (MHA, [*UNGROUPED, None, None, create_bias(2, 1, 5, 6)], {"num_heads": 2}, 1, "multi_head_attention"),
    (GQA, [*MERGED, None, None, *LENGTHS], {**GROUPS, "causal": 0}, 3, "group_query_attention"),
    (
        GQA,
        [*MERGED, None, None, *LENGTHS, None, None, None, create_bias(2, 1, 5, 5)],
        {**GROUPS, "causal": 0, "softcap": 2.0, "scale": 0.2},
        3,
        "group_query_attention",
    ),
    *((GQA, inputs, {**GROUPS, **attrs}, 3, "group_query_attention") for inputs, attrs in CAUSAL_FORMS),
    ("RotaryEmbedding", [sample(2, 5, 8), *TABLES], {"num_heads": 1, "interleaved": 1}, 1, "RoPE"),
    ("RotaryEmbedding", [SPLIT[0], *TABLES], {}, 1, "rotary_embedding"),
    ("RotaryEmbedding", [MERGED[0], *TABLES], {"num_heads": 2, "rotary_embedding_dim": 8}, 1, "rotary_embedding"),
    ("RotaryEmbedding", [SPLIT[0], *ROWS, POSITIONS], {"interleaved": 1}, 1, "rotary_embedding"),
    (ROTARY, [MERGED[0], POSITIONS, *ROWS], {"interleaved": 1}, 1, "rotary_embedding"),
    (ROTARY, [MERGED[0], POSITIONS, *ROWS], {"num_heads": 2, "rotary_embedding_dim": 8}, 1, "rotary_embedding"),
    (ROTARY, [SPLIT[0], np.array([3]), *ROWS], {}, 1, "rotary_embedding"),
]


def build_model(op, inputs, attrs, output_count):
    """Returns a model of one node, its feed and the node as scopefuse reads it."""
    names = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)]
    feed = {name: x for name, x in zip(names, inputs, strict=True) if name}
    outputs, (domain, _, op_type) = [f"y{index}" for index in range(output_count)], op.rpartition(".")
    graph = helper.make_graph(
        [helper.make_node(op_type, names, outputs, "node", domain=domain, **attrs)],
        "main",
        [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in feed.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
    )
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    node = scopefuse.fuse(model).graphs[0].graph.outputs[0].node
    return model, feed, node


def create_region(node):
    return Region([node], [port for port in node.inputs if port], node.outputs)


def assert_shapes_hold(node, results):
    for port, result in zip(node.outputs, results, strict=True):
        is_cache = node.type == "GroupQueryAttention" and port.index > 0
        axes = (0, 1, 3) if is_cache else range(result.ndim)
        assert [port.shape[axis] for axis in axes] == [result.shape[axis] for axis in axes]


@pytest.mark.parametrize("op, inputs, attrs, output_count, neutral_op", FORMS)
def test_reference_matches_kernel(op, inputs, attrs, output_count, neutral_op):
    model, feed, node = build_model(op, inputs, attrs, output_count)
    assert node.op == neutral_op
    feeds = [feed]
    for name in (name for name, x in feed.items() if x.dtype == np.float32):
        for value in (np.nan, np.inf, -np.inf):
            feeds.append(feed | {name: feed[name].copy()})
            feeds[-1][name].flat[[1, -1]] = value
    for arrays in feeds:
        expected = run(model, arrays, [port.name for port in node.outputs])
        assert_shapes_hold(node, expected)
        results = Interpreter(create_region(node)).run([*arrays.values()])
        if op == GQA and attrs.get("causal", 1) and arrays is not feed:
            # The tiled kernel returns NaN or 0 for a row with a NaN score, and the reference always 0.
            expected[0] = np.where(np.isnan(expected[0]) & (results[0] == 0), 0, expected[0])
        for actual, reference in zip(results, expected, strict=True):
            np.testing.assert_allclose(actual, reference, rtol=1e-4, atol=1e-5)


def test_packed_group_query_attention_has_shapes():
    inputs = [sample(2, 5, 64), None, None, None, None, *LENGTHS]
    model, feed, node = build_model(GQA, inputs, GROUPS, 3)
    assert_shapes_hold(node, run(model, feed, ["y0", "y1", "y2"]))


@pytest.mark.parametrize(
    "op, inputs, attrs",
    [
        ("Attention", [(3, 4, 300, 8), (3, 2, 400, 8), (3, 2, 400, 8)], {}),
        ("Attention", [(3, 300, 32), (3, 400, 16), (3, 400, 16), (300, 400)], HEADS),
        ("RotaryEmbedding", [(3, 4, 300, 8), (3, 300, 4), (3, 300, 4)], {}),
    ],
)
def test_sequence_axes_shrink(op, inputs, attrs):
    _, _, node = build_model(op, [np.zeros(shape, np.float32) for shape in inputs], attrs, 1)
    shapes = ConcreteShapes(region := create_region(node))
    (output,) = Interpreter(region, shapes=shapes).run([sample(*shapes.get_shape(port)) for port in region.inputs])
    assert output.size < 1000
