"""Slicing, indexing, reductions and matrix ops."""

import re
from functools import partial, reduce
from operator import mul
from string import digits

import numpy as np

from scopefuse.converters.handlers.elementwise import clamp_to_initial_extremum, emit_equal, emit_minimum, emit_where
from scopefuse.converters.handlers.emitter import Dim, Emitter, Handler, Tensor
from scopefuse.converters.handlers.integers import emit_integer_reduction
from scopefuse.errors import require

_MAX_INDEX = 2**62


def _choose(b: Emitter, condition: Tensor | bool, x: Dim, y: Dim) -> Dim:
    if isinstance(condition, bool):
        return x if condition else y
    return b.Where(condition, b.to_tensor(x), b.to_tensor(y))


def emit_strided_slice(b: Emitter, x: Tensor, begin: Tensor, end: Tensor, strides: Tensor) -> Tensor:
    count = max((vector.shape or [-1])[0] for vector in (begin, end, strides))
    require(count >= 0, "the length of begin, end and strides is unknown")
    masks = ("ellipsis", "new_axis", "shrink_axis", "begin", "end")
    ellipsis, new_axis, shrink, open_begin, open_end = (
        {index for index in range(count) if b.get_attr(f"{name}_mask", 0) >> index & 1} for name in masks
    )
    slices: list[tuple[int, Dim, Dim, Dim]] = []
    squeezed: list[int] = []
    unsqueezed: list[int] = []
    axis = 0
    for index in range(count):
        if index in ellipsis:
            axis += x.rank - (count - len(new_axis | ellipsis))
            continue
        if index in new_axis:
            unsqueezed.append(axis - len(squeezed) + len(unsqueezed))
            continue
        step = strides.get_element(index)
        if index in shrink:
            start = begin.get_element(index)
            slices.append(
                (axis, start, _choose(b, start < 0, _choose(b, start < -1, start + 1, _MAX_INDEX), start + 1), 1)
            )
            squeezed.append(axis)
        elif index not in open_begin & open_end or step != 1:
            start = _choose(b, step < 0, -1, 0) if index in open_begin else begin.get_element(index)
            stop = _choose(b, step < 0, -_MAX_INDEX, _MAX_INDEX) if index in open_end else end.get_element(index)
            if index not in open_begin and (step < 0) is not False:
                # Backward from before the first element is empty in TensorFlow; ONNX clamps the start to 0.
                stop = _choose(b, step < 0, _choose(b, start + x.get_dim(axis) < 0, 0, stop), stop)
            slices.append((axis, start, stop, step))
        axis += 1
    if slices:
        axes, starts, ends, steps = (b.make_vector(*column) for column in zip(*slices, strict=True))
        is_strided = any(step != 1 for *_, step in slices)
        x = b.Slice(x, starts=starts, ends=ends, axes=axes, **{"steps": steps} if is_strided else {})
    return x.squeeze(*squeezed).unsqueeze(*unsqueezed)


def emit_slice(b: Emitter, x: Tensor, begin: Tensor, size: Tensor) -> Tensor | None:
    if begin.is_constant and size.is_constant:
        return None
    begin, size = begin.cast("int64"), size.cast("int64")
    return b.Slice(x, starts=begin, ends=b.Where(size < 0, _MAX_INDEX, begin + size))


def emit_reshape(b: Emitter, x: Tensor, shape: Tensor) -> Tensor | None:
    if shape.is_constant and shape.value.all():
        return None
    if shape.is_constant:
        b.require_opset(14, "a dimension of size 0")
    return b.reshape(x, shape.cast("int64"))


def emit_range(b: Emitter, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor | None:
    """onnxruntime computes the length in float64, which can add an element."""
    if not start.is_float:
        return None
    return b.make_range(b.Ceil((limit - start) / delta).cast("int64")).cast(start.dtype) * delta + start


def normalize_split_sizes(b: Emitter, x: Tensor, sizes: Tensor, axis: Tensor) -> None:
    """Replace the size -1, which ONNX does not have."""
    if not sizes.is_constant or (-1 in sizes.value and isinstance(x.get_dim(int(axis.value)), Tensor)):
        b.require_opset(13, "a size that is computed at run time")
        sizes = sizes.cast("int64")
        b.replace_input(1, b.Where(sizes < 0, x.get_dim(int(axis.value)) - (b.ReduceSum(sizes) + 1), sizes))


def emit_gather(b: Emitter, x: Tensor, indices: Tensor, axis_input: Tensor) -> Tensor | None:
    """onnxruntime's GatherND aborts on an empty batch, so merge the batch axes into the gathered axis instead."""
    if not (batch_rank := b.get_attr("batch_dims", 0)):
        return None
    batch_rank, axis = batch_rank + indices.rank * (batch_rank < 0), int(axis_input.value) % x.rank
    dims, index_rank = [x.get_dim(index) for index in range(x.rank)], indices.rank
    batch_size = reduce(mul, dims[:batch_rank])
    offsets = b.make_range(batch_size) * dims[axis]
    offsets = b.reshape(offsets, b.make_vector(*dims[:batch_rank], *[1] * (index_rank - batch_rank)))
    x = b.Transpose(x, perm=np.insert(np.delete(np.arange(x.rank), axis), batch_rank, axis).tolist())
    x = b.reshape(x, b.make_vector(batch_size * dims[axis], *dims[batch_rank:axis], *dims[axis + 1 :]))
    # The axes between the batch and `axis` move back in front of those of `indices`.
    order, end = list(range(index_rank + len(dims) - batch_rank - 1)), index_rank + axis - batch_rank
    order[batch_rank:end] = order[index_rank:end] + order[batch_rank:index_rank]
    return b.Transpose(b.Gather(x, indices.cast("int64") + offsets), perm=order)


def prepare_pad(b: Emitter, x: Tensor, _: Tensor, *fill: Tensor) -> None:
    """tf2onnx pads in float32, except for 32-bit and 64-bit types from opset 11."""
    if x.dtype.itemsize >= 4 and not x.is_float:
        b.require_opset(11, str(x.dtype))
    elif fill and x.dtype.itemsize < 4 and b.opset >= 11:
        b.replace_input(2, fill[0].cast("float32"))


def emit_one_hot(b: Emitter, indices: Tensor, depth: Tensor, on: Tensor, off: Tensor) -> Tensor | None:
    if on.dtype == "float32" and indices.dtype.kind == "i":
        return None
    axis = b.get_attr("axis") % (indices.rank + 1)
    classes = b.make_range(int(depth.value) if depth.is_constant else depth.cast("int64"))
    is_on = b.Equal(indices.cast("int64").unsqueeze(axis), classes.unsqueeze(*range(1, indices.rank - axis + 1)))
    return emit_where(b, is_on, on, off)


def prepare_arg_reduction(b: Emitter, x: Tensor, _: Tensor) -> None:
    """onnxruntime starts from the first element, and keeps it if it is NaN."""
    if b.needs_guard and x.dtype.kind == "f":
        b.replace_input(0, clamp_to_initial_extremum(b, x, is_maximum=b.op == "ArgMax"))


def emit_top_k(b: Emitter, x: Tensor, k: Tensor) -> list[Tensor] | None:
    """tf2onnx sorts in float32."""
    if np.can_cast(x.dtype, "float32"):
        return None
    b.require_opset(11, str(x.dtype))
    values = b.TopK(x, k.cast("int64").unsqueeze(0))
    indices = Tensor(b, b.graph.get_node_by_output(values.name).output[1])
    return [values, indices.cast(Tensor(b, b.node.output[1]).dtype)]


def emit_scatter(b: Emitter, indices: Tensor, updates: Tensor, shape: Tensor) -> Tensor:
    """TensorFlow sums the updates of a repeated index."""
    zeros = b.Expand(np.zeros((), updates.dtype), shape.cast("int64"))
    b.require_opset(16, "summing repeated indices")
    return b.ScatterND(zeros, indices.cast("int64"), updates, reduction="add")


def emit_segment_sum(b: Emitter, x: Tensor, *inputs: Tensor) -> Tensor:
    """Sum, Mean or SqrtN over segments. Negative ids go to an extra segment, which is then dropped."""
    if b.op.startswith("Sparse"):
        x, inputs = b.Gather(x, inputs[0]), inputs[1:]
    ids = inputs[0].cast("int64")
    count = inputs[1].cast("int64") if inputs[1:] else b.ReduceMax(b.Concat(ids, [-1], axis=0), keepdims=0) + 1
    indices = b.Where(ids < 0, count, ids).unsqueeze(-1)

    def sum_segments(values: Tensor) -> Tensor:
        shape = b.make_vector(count + 1, *map(values.get_dim, range(ids.rank, values.rank)))
        return b.Slice(emit_scatter(b, indices, values, shape), starts=[0], ends=[-1], axes=[0])

    if "Sum" in b.op:
        return sum_segments(x)
    ones = b.Expand(np.ones((), x.dtype), b.Shape(ids))
    sizes = b.Max(sum_segments(ones), 1).unsqueeze(*range(1, x.rank))
    return sum_segments(x) / (b.Sqrt(sizes) if "SqrtN" in b.op else sizes)


def emit_reduction(b: Emitter, x: Tensor, axes: Tensor) -> Tensor | None:
    """Restore the NaN that onnxruntime drops from a maximum or minimum, and that is the mean of no elements."""
    if axes.is_constant and not axes.value.size:
        return x
    # onnxruntime reduces integers in float64, which rounds them or saturates where TensorFlow wraps around.
    is_rounded = x.dtype.kind == "i" and b.needs_guard and b.op in ("Sum", "Prod", *["Mean"] * (x.dtype == "int64"))
    if not is_rounded and (not x.is_float or b.op in ("Sum", "Prod")):
        return None
    op, keep_dims = f"Reduce{b.op}", b.get_attr("keep_dims")
    indices = [axis if axis >= 0 or x.shape is None else axis + x.rank for axis in axes.value.ravel().tolist()]
    if is_rounded:
        return emit_integer_reduction(b, x.cast("int64"), indices).cast(x.dtype).squeeze(*() if keep_dims else indices)
    if b.op != "Mean":
        magnitude = b.ReduceSum(b.Abs(x), axes=indices)
        return (b.emit(op, x, axes=indices) + b.Min(magnitude, 0)).squeeze(*() if keep_dims else indices)
    # A feature map is never empty, and reading its shape would force a layout change.
    is_pooling = x.shape and x.rank > 3 and sorted(indices) == list(range(1, x.rank - 1))
    if is_pooling or (x.shape and all(x.shape[axis] > 0 for axis in indices)):
        return None
    is_filled = b.ReduceMin(b.Shape(x).cast("float32"), keepdims=0) > 0
    return b.emit(op, x, axes=indices, keepdims=keep_dims) / is_filled.cast(x.dtype)


def _emit_diagonal_index(b: Emitter, row_count: Dim, column_count: Dim) -> Tensor:
    """Return column - row for each element of a matrix."""
    return b.make_range(column_count) - b.make_range(row_count).unsqueeze(1)


def emit_band_part(b: Emitter, x: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    index = _emit_diagonal_index(b, x.get_dim(-2), x.get_dim(-1))
    lower, upper = lower.cast("int64"), upper.cast("int64")
    is_outside = ((lower > -1) & (index + lower < 0)) | ((upper > -1) & (index > upper))
    return emit_where(b, is_outside, 0, x)


def _require_main_diagonal(k: Tensor | None) -> None:
    require(k is None or not k.value.any(), "only the main diagonal (k = 0) is supported")


def emit_diag(b: Emitter, diagonal: Tensor, k: Tensor | None = None, *options: Tensor) -> Tensor:
    _require_main_diagonal(k)
    require(all(size.value == -1 for size in options[:2]), "num_rows and num_cols are not supported")
    size = diagonal.get_dim(-1)
    is_outside = ~emit_equal(b, _emit_diagonal_index(b, size, size), 0)
    return emit_where(b, is_outside, options[2] if options else 0, diagonal.unsqueeze(-1))


def emit_set_diag(b: Emitter, x: Tensor, diagonal: Tensor, k: Tensor) -> Tensor:
    _require_main_diagonal(k)
    rows = emit_minimum(b, b.make_range(x.get_dim(-2)), diagonal.get_dim(-1) - 1)
    is_diagonal = emit_equal(b, _emit_diagonal_index(b, x.get_dim(-2), x.get_dim(-1)), 0)
    return emit_where(b, is_diagonal, b.Gather(diagonal, rows, axis=x.rank - 2).unsqueeze(-1), x)


def emit_diag_part(b: Emitter, x: Tensor, k: Tensor | None = None, *_: Tensor) -> Tensor:
    _require_main_diagonal(k)
    *batch, row_count, column_count = map(x.get_dim, range(x.rank))
    size = _choose(b, row_count < column_count, row_count, column_count)
    flat = b.reshape(x, b.make_vector(*batch, row_count * column_count))
    return b.Gather(flat, b.make_range(size) * (column_count + 1), axis=x.rank - 2)


def require_transposable(b: Emitter, *operands: Tensor) -> None:
    """tf2onnx omits the transpose of an operand whose rank is unknown."""
    for operand, attributes in zip(operands, (("transpose_a", "adj_x"), ("transpose_b", "adj_y")), strict=True):
        if operand.shape is None and any(map(b.get_attr, attributes)):
            require(b.op == "MatMul", f"the rank of {operand.name} is unknown")
            b.graph.set_shape(operand.name, [-1, -1])


def emit_einsum(b: Emitter, *operands: Tensor) -> Tensor:
    """Lower to MatMul. onnxruntime's Einsum aborts on an empty operand, and tf2onnx merges the labels `a` and `A`."""
    *terms, result = re.split(",|->", b.get_attr("equation").decode())
    for index, (term, x) in enumerate(zip(terms, operands, strict=True)):
        if "..." in term:
            terms[index] = term.replace("...", digits[len(digits) - (x.rank - len(term) + 3) :])
    result = result.replace("...", "".join(sorted(set(digits) & set("".join(terms)))))
    require(all(len(set(term)) == len(term) for term in (*terms, result)), "a repeated label is not supported")
    dims = {
        label: partial(x.get_dim, term.index(label)) for term, x in zip(terms, operands, strict=True) for label in term
    }

    def arrange(x: Tensor, term: str, *groups: str) -> Tensor:
        """Transpose to the order of `groups`, sum over the other labels, and merge each group into one axis."""
        order = "".join(groups)
        summed = [axis for axis, label in enumerate(term) if label not in order]
        arranged = b.ReduceSum(x, axes=summed, keepdims=0) if summed else x
        if (kept := "".join(label for label in term if label in order)) != order:
            arranged = b.Transpose(arranged, perm=[kept.index(label) for label in order])
        if all(len(group) == 1 for group in groups):
            return arranged
        sizes = [reduce(mul, [x.get_dim(term.index(label)) for label in group] or [1]) for group in groups]
        return b.reshape(arranged, b.make_vector(*sizes))

    if len(operands) == 1:
        return arrange(operands[0], terms[0], *result)
    lhs, rhs = terms
    batch, rows, columns = (
        "".join(label for label in result if (label in lhs, label in rhs) == membership)
        for membership in ((True, True), (True, False), (False, True))
    )
    inner = "".join(label for label in lhs if label in rhs and label not in result)
    row_groups = [rows] if batch or not rows else list(rows)
    product = b.MatMul(
        arrange(operands[0], lhs, *batch, *row_groups, inner), arrange(operands[1], rhs, *batch, inner, columns)
    )
    if any(len(group) != 1 for group in (*row_groups, columns)):
        sizes = [*map(product.get_dim, range(len(batch))), *(dims[label]() for label in rows + columns)]
        product = b.reshape(product, b.make_vector(*sizes))
    return arrange(product, batch + rows + columns, *result)


def emit_random(b: Emitter, *_: Tensor) -> list[Tensor]:
    """tf2onnx gives every unseeded op the seed 0, so they would all produce the same numbers."""
    is_seeded = b.get_attr("seed") or b.get_attr("seed2")
    b.apply_default()
    if not is_seeded:
        b.node.attr.pop("seed")
    return []


HANDLERS: dict[str, Handler] = {
    "StridedSlice": emit_strided_slice,
    "Slice": emit_slice,
    "Reshape": emit_reshape,
    "Range": emit_range,
    "Transpose": lambda b, x, perm: b.replace_input(1, perm.value % max(perm.value.size, 1)),
    "SplitV": normalize_split_sizes,
    "GatherV2": emit_gather,
    "Pad PadV2 MirrorPad": prepare_pad,
    "OneHot": emit_one_hot,
    "ArgMax ArgMin": prepare_arg_reduction,
    "TopKV2": emit_top_k,
    "ScatterNd": emit_scatter,
    "TensorScatterMax TensorScatterMin": lambda b, *_: b.require_opset(18, "this reduction"),
    "SegmentSum SegmentMean UnsortedSegmentSum SparseSegmentSum SparseSegmentMean SparseSegmentSqrtN": emit_segment_sum,
    "SparseSegmentSumWithNumSegments SparseSegmentMeanWithNumSegments": emit_segment_sum,
    "SparseSegmentSqrtNWithNumSegments": emit_segment_sum,
    "Sum Prod Mean Max Min": emit_reduction,
    "MatrixBandPart": emit_band_part,
    "MatrixDiag MatrixDiagV3": emit_diag,
    "MatrixSetDiagV3": emit_set_diag,
    "MatrixDiagPart MatrixDiagPartV3": emit_diag_part,
    "MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3": require_transposable,
    "Einsum": emit_einsum,
    "RandomUniform RandomUniformInt RandomStandardNormal Multinomial": emit_random,
    "Unique UniqueWithCounts": lambda b, x: require(not x.is_float, "ONNX's Unique is undefined for NaN"),
    "DenseBincount": lambda b, x, *_: require(x.rank > 0, "the input is a scalar"),
    "AsString": lambda b, x: require(x.dtype.kind == "i" and b.get_attr("width") < 0, "only unpadded integers convert"),
    "ReverseSequence": lambda b, *_: require(
        0 in (b.get_attr("seq_dim"), b.get_attr("batch_dim")) or b.get_attr("seq_dim") < 2,
        "seq_dim or batch_dim must be 0",
    ),
}
