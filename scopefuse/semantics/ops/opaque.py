"""Ops without a NumPy reference. Shapes and dtypes propagate through them, but no verified region contains them."""

from collections.abc import Sequence

from scopefuse.graph.op_schema import Op
from scopefuse.graph.symbolic_dims import Shape, Size
from scopefuse.semantics.ops.layout import PartialShape, PartialSize, assume_rank, get_stated_dtype, replace_axis
from scopefuse.semantics.ops.reduction import MATMUL


def _infer_diagonal_shape(x: Shape, *_: Shape, offset: object, rows: Size, columns: Size) -> PartialShape:
    if offset != 0:
        raise ValueError("only the main diagonal is supported")
    if rows == columns == -1:
        return (*x, x[-1])
    return (*x[:-1], *(None if size == -1 else size for size in (rows, columns)))


def _infer_recurrent_shapes(
    x: Shape | None,
    kernel: Shape | None,
    recurrent_kernel: Shape | None,
    *_: Shape | None,
    hidden: Size | None,
    directions: int,
    batch_first: bool,
) -> list[Shape]:
    """The sequence, then the final value of each state."""
    x, hidden = assume_rank(x, 3), assume_rank(recurrent_kernel, 3)[2] if hidden is None else hidden
    if batch_first:
        return [(x[0], x[1], directions, hidden), *[(x[0], directions, hidden)] * 2]
    return [(x[0], directions, x[1], hidden), *[(directions, x[1], hidden)] * 2]


def _infer_dft_shape(
    x: Shape, *, axis: int, inverse: bool, one_sided: bool, length: Size | None = None
) -> PartialShape:
    """The last axis has the real and the imaginary part. A one-sided inverse transform returns real numbers."""
    if one_sided and inverse:
        return replace_axis((*x[:-1], 1), axis, (x[axis] - 1) * 2 if length is None else length)
    length = x[axis] if length is None else length
    return replace_axis((*x[:-1], 2), axis, length // 2 + 1 if one_sided else length)


def _infer_packed_shape(x: Shape, *, axis: int, to: str, group_size: int, group_bits: int) -> PartialShape:
    word_bits, group_count = int(to.removeprefix("uint")), (x[axis] + group_size - 1) // group_size
    return replace_axis(x, axis, (group_count * group_bits + word_bits - 1) // word_bits)


def _get_stated_shape(*_: Shape | None, shape: Sequence[PartialSize], **__: object) -> PartialShape:
    return tuple(shape)


def infer_matmul_shape(
    a: Shape, b: Shape, *_: Shape | None, transpose_a: bool = False, transpose_b: bool = False, **__: object
) -> PartialShape:
    assert MATMUL.shape
    return tuple(MATMUL.shape(a, b, transpose_a=transpose_a, transpose_b=transpose_b))


def _infer_embedding_shapes(ids: Shape, segments: Shape | None, words: Shape, *_: Shape | None) -> list[Shape]:
    """The normalized embedding, the lengths, and the embedding before the normalization."""
    return [(*ids, words[1]), ids[:1], (*ids, words[1])]


DIAGONAL = Op("diagonal", shape=_infer_diagonal_shape)
DFT = Op("dft", shape=_infer_dft_shape)
RECURRENT = Op("recurrent", shape=_infer_recurrent_shapes)
EMBEDDING = Op(
    "embedding", shape=_infer_embedding_shapes, dtype=lambda ids, segments, words, *_: [words, "int32", words]
)
OPAQUE_MATMUL = Op("opaque_matmul", shape=infer_matmul_shape, dtype=get_stated_dtype)
GROUPED_MATMUL = Op(
    "grouped_matmul", shape=lambda x, weights, groups, *_, transpose_b: (*groups, weights[1 if transpose_b else 2])
)
PROJECTION = Op("projection", shape=lambda x, *_, width: (*x[:-1], width))
PACK_BITS = Op("pack_bits", shape=_infer_packed_shape, dtype=get_stated_dtype)
UNPACK_BITS = Op("unpack_bits", shape=lambda x, axis, count: replace_axis(x, axis, count), dtype="uint8")
SAME_SHAPE = Op("same_shape", shape=lambda x, *_, **__: x, dtype=get_stated_dtype)
SHAPED = Op("shaped", shape=_get_stated_shape, dtype=lambda *dtypes, to=None, **_: to or dtypes[-1])
RANDOM = Op("random", shape=_get_stated_shape, dtype=get_stated_dtype, pure=False)
RANDOM_LIKE = Op("random_like", shape=lambda x, to: x, dtype=get_stated_dtype, pure=False)
ASSIGN = Op("assign", shape=lambda _, value: value, pure=False)
DROPOUT = Op("dropout", shape=lambda x, *_, mask: [x, x], dtype=lambda x, *_, mask: [x, mask or x], pure=False)
