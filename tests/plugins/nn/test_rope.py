import numpy as np
import pytest

import scopefuse
from tests.plugins.nn.judge import fuse_everywhere, types
from tests.zoo.onnx_builder import Graph

END = 2**63 - 1
HEADS_FIRST, SEQUENCE_FIRST = ["b", 2, "t", 8], ["b", "t", 2, 8]


def create_feeds(g):
    rng = np.random.default_rng(0)
    sizes = {"b": 3, "t": 5}
    return [
        {name: rng.normal(size=[sizes.get(n, n) for n in shape]).astype(t) for name, (shape, t) in g.inputs.items()}
    ]


def slice_channels(g, x, start, end=END, step=1):
    return g.Slice(x, [start], [end], [-1], [step])


def interleave(g, first, second, width):
    return g.Reshape(g.Concat(g.Unsqueeze(first, [-1]), g.Unsqueeze(second, [-1]), axis=-1), [0, 0, 0, width])


def rotate_halves(g, x, angles, width):
    doubled = g.Concat(angles, angles, axis=-1)
    swapped = g.Concat(g.Neg(slice_channels(g, x, width // 2)), slice_channels(g, x, 0, width // 2), axis=-1)
    return x * g.Cos(doubled) + swapped * g.Sin(doubled)


def rotate_interleaved(g, x, angles, width):
    doubled = interleave(g, angles, angles, width)
    swapped = interleave(g, g.Neg(slice_channels(g, x, 1, step=2)), slice_channels(g, x, 0, step=2), width)
    return g.Sin(doubled) * swapped + g.Cos(doubled) * x


def rotate_half_pairs(g, x, angles, width):
    a, b, cos, sin = slice_channels(g, x, 0, width // 2), slice_channels(g, x, width // 2), g.Cos(angles), g.Sin(angles)
    return g.Concat(a * cos - b * sin, b * cos + a * sin, axis=-1)


def rotate_interleaved_pairs(g, x, angles, width):
    pairs, cos, sin = g.Reshape(x, [0, 0, 0, width // 2, 2]), g.Cos(angles), g.Sin(angles)
    a, b = (g.Gather(pairs, np.int64(lane), axis=-1) for lane in (0, 1))
    return interleave(g, a * cos - b * sin, a * sin + b * cos, width)


@pytest.mark.parametrize(
    "decomposition", [rotate_halves, rotate_interleaved, rotate_half_pairs, rotate_interleaved_pairs]
)
@pytest.mark.parametrize(
    "shape, table, width",
    [(HEADS_FIRST, ["b", 1, "t"], 8), (HEADS_FIRST, [1, 1, "t"], 4), (SEQUENCE_FIRST, [1, "t", 1], 8)],
)
def test_decompositions_layouts_and_widths(decomposition, shape, table, width):
    g = Graph()
    x, angles = g.input("x", shape), g.input("angles", [*table, width // 2])
    y = decomposition(g, x if width == 8 else slice_channels(g, x, 0, width), angles, width)
    y = y if width == 8 else g.Concat(y, slice_channels(g, x, width), axis=-1)
    model, report = fuse_everywhere(g.case(y, feeds=create_feeds(g)), "RoPE")
    assert report.results[0].attrs["interleaved"] == decomposition.__name__.startswith("rotate_interleaved")
    assert not {"Mul", "Neg"} & set(types(model))


def rotate_with(g, cos, sin):
    x = g.input("x", ["b", 2, 5, 8])
    return x * cos + g.Concat(g.Neg(slice_channels(g, x, 4)), slice_channels(g, x, 0, 4), axis=-1) * sin


@pytest.mark.parametrize("doubled", [True, False])
def test_a_stored_table_is_halved_only_if_its_halves_are_equal(doubled):
    g = Graph()
    angles = np.random.default_rng(0).normal(size=(5, 8)).astype(np.float32)
    angles = np.tile(angles[:, :4], 2) if doubled else angles
    case = g.case(rotate_with(g, g.constant(np.cos(angles)), g.constant(np.sin(angles))), feeds=create_feeds(g))
    fuse_everywhere(case, "RoPE", **({} if doubled else {"native": ()}))


@pytest.mark.parametrize(
    "table",
    [
        lambda g, a: g.input("free", [5, 8]),
        lambda g, a: g.Concat(a, g.Neg(a), axis=-1),
        lambda g, a: g.Reshape(g.Tile(g.Unsqueeze(a, [-1]), [1, 1, 2]), [5, 8]),
        lambda g, a: g.Concat(a, a, axis=-1) * g.weight("gain", (8,)),
        lambda g, a: g.Gather(g.Concat(a, a, axis=-1), [1, 0, 2, 3, 4, 5, 6, 7], axis=-1),
    ],
)
def test_tables_that_may_differ_between_the_halves_are_kept_whole(table):
    g = Graph()
    angles = table(g, g.input("angles", [5, 4]))
    fuse_everywhere(g.case(rotate_with(g, g.Cos(angles), g.Sin(angles)), feeds=create_feeds(g)), "RoPE", native=())


def test_a_rotation_without_the_sign_is_not_rope():
    g = Graph()
    x, cos, sin = g.input("x", HEADS_FIRST), g.input("cos", ["t", 8]), g.input("sin", ["t", 8])
    y = x * cos + g.Concat(slice_channels(g, x, 4), slice_channels(g, x, 0, 4), axis=-1) * sin
    report = scopefuse.fuse(g.case(y, feeds=[{}]).model).report
    assert not report.fusions
    assert any("differs from RoPE" in refusal.reason for refusal in report.refusals)


@pytest.mark.parametrize("is_stored", [False, True])
def test_interleaved_tables_that_are_concatenated_or_sliced(is_stored):
    g = Graph()
    x = g.input("x", [2, 5, 8])
    if is_stored:
        table = g.constant(np.repeat(np.random.default_rng(0).normal(size=(5, 8)), 2, 1).astype(np.float32))
        cos, sin = (g.Slice(table, [start], [start + 8], [1]) for start in (0, 8))
    else:
        axes = [g.Reshape(g.Expand(g.input(name, [5, 2, 1]), [1, 1, 2]), [5, 4]) for name in ("rows", "columns")]
        cos, sin = (g.Concat(*map(function, axes), axis=-1) for function in (g.Cos, g.Sin))
    even, odd = (g.Unsqueeze(g.Slice(x, [start], [8], [2], [2]), [3]) for start in (0, 1))
    y = x * cos + g.Reshape(g.Concat(g.Neg(odd), even, axis=-1), [2, 5, 8]) * sin
    fuse_everywhere(g.case(y), "RoPE")


def stack_last(g, *parts):
    return g.Concat(*(g.Unsqueeze(part, [-1]) for part in parts), axis=-1)


def create_matrices(g, *, is_rotation=True):
    """As in FLUX: [batch, 1, sequence, pairs, 2, 2], from the tables of two axes of positions."""
    tables = []
    for name in ("rows", "columns"):
        angles = g.input(name, ["b", "t", 2])
        cos, sin = g.Cos(angles), g.Sin(angles)
        entries = stack_last(g, cos, g.Neg(sin) if is_rotation else sin, g.Sin(angles), cos)
        tables.append(g.Reshape(entries, [0, 0, 0, 2, 2]))
    return g.Unsqueeze(g.Concat(*tables, axis=-3), [1])


def get_columns(g, tensor):
    return [g.Gather(tensor, np.int64(index), axis=-1) for index in (0, 1)]


def multiply_columns(g, columns, x):
    first, second = get_columns(g, g.Reshape(x, [0, 0, 0, 4, 1, 2]))
    return columns[0] * first + columns[1] * second


MATRIX_PRODUCTS = {
    "columns": lambda g, matrices, x: multiply_columns(g, get_columns(g, matrices), x),
    "einsum": lambda g, m, x: g.Einsum(g.Reshape(x, [0, 0, 0, 4, 2]), m, equation="bhtpj,bhtpij->bhtpi"),
    "matmul": lambda g, matrices, x: matrices @ g.Reshape(x, [0, 0, 0, 4, 2, 1]),
    "transposed": lambda g, matrices, x: g.Reshape(x, [0, 0, 0, 4, 1, 2]) @ matrices,
    "sum": lambda g, matrices, x: g.ReduceSum(g.Reshape(x, [0, 0, 0, 4, 1, 2]) * matrices, [-1], keepdims=0),
}


@pytest.mark.parametrize(("form", "is_rotation"), [*((form, True) for form in MATRIX_PRODUCTS), ("columns", False)])
def test_2x2_matrices_are_lowered_only_if_they_are_rotations(form, is_rotation):
    g = Graph()
    pairs = MATRIX_PRODUCTS[form](g, create_matrices(g, is_rotation=is_rotation), g.input("x", HEADS_FIRST))
    case = g.case(g.Reshape(pairs, [0, 0, 0, 8]), feeds=create_feeds(g))
    _, report = fuse_everywhere(case, "RoPE", **({} if is_rotation else {"native": ()}))
    assert report.results[0].attrs["tables"] == ("columns" if form == "columns" else "matrices")


@pytest.mark.parametrize("sign", [-1, 1])
def test_stored_columns_are_lowered_only_if_they_are_rotations(sign):
    g = Graph()
    angles = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
    cos, sin = np.cos(angles), np.sin(angles)
    columns = [g.constant(np.stack(column, -1)) for column in ((cos, sin), (sign * sin, cos))]
    y = g.Reshape(multiply_columns(g, columns, g.input("x", ["b", 2, 5, 8])), [0, 0, 0, 8])
    fuse_everywhere(g.case(y, feeds=create_feeds(g)), "RoPE", **({} if sign < 0 else {"native": ()}))


def test_prefix_tokens_stay_outside_the_rotation():
    """As in EVA, whose sin and cos TorchScript takes from one table through a sequence."""
    g = Graph()
    x = g.input("x", ["b", 2, 6, 8])
    table = np.repeat(np.random.default_rng(0).normal(size=(5, 8)), 2, 1).astype(np.float32)
    sin, cos = (g.SequenceAt(g.SplitToSequence(table, [8, 8], axis=-1), index) for index in (0, 1))
    prefix, patches = g.Slice(x, [0], [1], [2]), g.Slice(x, [1], [END], [2])
    swapped = interleave(g, g.Neg(slice_channels(g, patches, 1, step=2)), slice_channels(g, patches, 0, step=2), 8)
    y = g.Concat(prefix, patches * cos + swapped * sin, axis=2)
    fuse_everywhere(g.case(y, feeds=create_feeds(g)), "RoPE")
