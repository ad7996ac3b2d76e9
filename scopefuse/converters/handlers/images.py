"""Convolution, pooling, resizing and detection ops."""

import numpy as np
from onnx import TensorProto, numpy_helper
from tf2onnx.symbolic_executor import SymbolicExecutionException, SymbolicExecutor, SymbolicTensorElement

from scopefuse.converters.handlers.elementwise import clamp_to_initial_extremum, emit_maximum, emit_minimum
from scopefuse.converters.handlers.emitter import Dim, Emitter, Handler, Tensor
from scopefuse.errors import require

_BICUBIC_TABLE_SIZE = 1024
_EXACT_SCALES = range(1, 33)


def _resolve_same_padding(b: Emitter, x: Tensor, window: list[int], strides: list[int]) -> None:
    """With dynamic dimensions tf2onnx writes `auto_pad`, which onnxruntime rejects for some windows at run time."""
    if b.get_attr("padding") != b"SAME" or -1 not in (x.shape or [])[1:]:
        return
    dilations = b.get_attr("dilations", [1] * len(window))
    extents = [(size - 1) * dilation + 1 for size, dilation in zip(window, dilations, strict=True)]
    if min(window) > 0 and all(1 in pair for pair in zip(extents, strides, strict=True)):
        b.node.set_attr("padding", "EXPLICIT")
        b.node.set_attr("explicit_paddings", [pad for extent in extents for pad in ((extent - 1) // 2, extent // 2)])
    else:
        has_gaps = "Pool" in b.op and any(np.less(extents, strides))
        require(extents == window and not has_gaps, f"SAME padding with strides {strides} needs static dimensions")


def prepare_convolution(b: Emitter, x: Tensor, kernel: Tensor) -> None:
    *window, channel_count, _ = kernel.shape or [-1] * x.rank
    is_channels_last = b.get_attr("data_format").endswith(b"C")
    if b.op == "Conv3D":
        input_channels = (x.shape or [-1, -1])[-1 if is_channels_last else 1]
        require(input_channels in (channel_count, -1), "groups are not supported")
    _resolve_same_padding(b, x, [1, *window, 1] if is_channels_last else [1, 1, *window], b.get_attr("strides"))


def emit_transposed_convolution(b: Emitter, sizes: Tensor, kernel: Tensor, _: Tensor) -> list[Tensor]:
    """Where the output extends past the last window, tf2onnx writes negative pads, or below opset 12 crops it."""
    padding, strides = b.get_attr("padding"), b.get_attr("strides")
    require(padding != b"EXPLICIT", "explicit padding is not supported")
    is_covered = padding == b"SAME" and kernel.shape and min(kernel.shape[:-2]) >= max(strides)
    b.apply_default()
    if not is_covered and max(strides) > 1 and not {"pads", "output_shape"} & b.node.attr.keys():
        b.require_opset(12, f"a dynamic output shape ({sizes.name})")
    if min(pads := b.get_attr("pads", [0])) < 0:
        b.node.set_attr("output_padding", np.maximum(-np.reshape(pads, (2, -1)).sum(0), 0).tolist())
        b.node.set_attr("pads", np.maximum(pads, 0).tolist())
    return []


def prepare_pooling(b: Emitter, x: Tensor, *parameters: Tensor) -> None:
    window, strides = [vector.value.tolist() for vector in parameters] or map(b.get_attr, ("ksize", "strides"))
    channel_axis = -1 if b.get_attr("data_format", b"NHWC").endswith(b"C") else 1
    require(window[channel_axis] == strides[channel_axis] == 1, "pooling over channels is not supported")
    require(x.is_float or x.dtype.itemsize < 4, f"ONNX has no pooling of {x.dtype}")
    _resolve_same_padding(b, x, window, strides)
    if b.needs_guard and x.dtype.kind == "f" and b.op in ("MaxPool", "MaxPoolV2"):
        b.replace_input(0, clamp_to_initial_extremum(b, x))
    elif b.needs_guard and b.op == "MaxPool3D" and x.dtype == "float32":
        # This op does return -inf, as only the float64 kernel of onnxruntime does.
        b.replace_input(0, x.cast("float64"))
        b.graph.set_dtype(b.node.output[0], TensorProto.DOUBLE)
        cast = b.graph.insert_new_node_on_output("Cast", b.node.output[0], to=TensorProto.FLOAT)
        b.graph.set_dtype(cast.output[0], TensorProto.FLOAT)
        b.graph.copy_shape(b.node.output[0], cast.output[0])


def prepare_batch_norm(b: Emitter, *_: Tensor) -> None:
    require(not any(map(b.graph.find_output_consumers, b.node.output[1:])), "only its first output is supported")
    # The factor does not affect that output, but with any other value tf2onnx ignores `is_training`.
    b.node.set_attr("exponential_avg_factor", 1.0)


def emit_patches(b: Emitter, x: Tensor) -> Tensor:
    """tf2onnx convolves with an identity kernel, which spreads NaN and infinity over the whole patch."""
    sizes, strides, rates = map(b.get_attr, ("ksizes", "strides", "rates"))
    batch_size, channel_count, counts = x.get_dim(0), x.get_dim(3), []
    pads: list[Dim] = [0] * 8
    for axis in (1, 2):
        dim, extent = x.get_dim(axis), (sizes[axis] - 1) * rates[axis] + 1
        span = dim + strides[axis] - (1 if b.get_attr("padding") == b"SAME" else extent)
        counts.append(span // strides[axis])
        if b.get_attr("padding") == b"SAME":
            total = (counts[-1] - 1) * strides[axis] + extent - dim
            total = max(total, 0) if isinstance(total, int) else emit_maximum(b, total, 0)
            pads[axis], pads[axis + 4] = total // 2, total - total // 2
    if any(pad != 0 for pad in pads):
        x = b.Pad(x, pads=b.make_vector(*pads))
    for axis in (2, 1):
        origins = b.make_range(counts[axis - 1]).unsqueeze(1) * strides[axis]
        x = b.Gather(x, origins + np.arange(sizes[axis]) * rates[axis], axis=axis)
    shape = b.make_vector(batch_size, *counts, channel_count * sizes[1] * sizes[2])
    return b.reshape(b.Transpose(x, perm=[0, 1, 3, 2, 4, 5]), shape)


def _emit_source_positions(b: Emitter, input_size: Dim, output_size: Dim) -> Tensor:
    """Return (index + 0.5 if half_pixel_centers else index) * scale, rounded as in TensorFlow's kernels."""
    numerator, denominator = (b.to_tensor(size).cast("float32") for size in (input_size, output_size))
    if b.get_attr("align_corners"):
        numerator, denominator = numerator - 1, b.Max(denominator - 1, 1)
    indices = b.make_range(output_size).cast("float32")
    return (indices + 0.5 if b.get_attr("half_pixel_centers") else indices) * (numerator / denominator)


def _gather_clamped(b: Emitter, x: Tensor, indices: Tensor, axis: int, size: Dim) -> Tensor:
    return b.Gather(x, emit_minimum(b, emit_maximum(b, indices.cast("int64"), 0), size - 1), axis=axis)


def _has_integer_scales(b: Emitter, x: Tensor, size: Tensor) -> bool:
    """Whether `size` is a small multiple of the height and width of `x`, whatever those are at run time."""
    dims = [SymbolicTensorElement([axis] * (dim < 0), abs(dim)) for axis, dim in enumerate(x.shape or [-1] * 4)]
    shapes = {node.output[0]: np.array(dims) for node in b.graph.find_output_consumers(x.name) if node.type == "Shape"}
    executor = SymbolicExecutor(b.graph)
    executor.op_map["Identity"] = lambda node, values: [values[node.input[0]]]
    try:
        (sizes,) = executor.compute_outputs([size.name], shapes)
    except SymbolicExecutionException:
        return False
    pairs = zip(sizes, dims[1:3], strict=True)
    return all(new.terms == old.terms and new.constant / old.constant in _EXACT_SCALES for new, old in pairs)


def emit_nearest(b: Emitter, x: Tensor, size: Tensor) -> Tensor | None:
    """At other scales, Resize rounds the positions differently and selects other pixels."""
    is_aligned = b.get_attr("align_corners")
    if not is_aligned and _has_integer_scales(b, x, size):
        b.node.set_attr("half_pixel_centers", 0)  # selects the same pixels
        return None
    for axis, input_size in [(axis, x.get_dim(axis)) for axis in (2, 1)]:
        positions = _emit_source_positions(b, input_size, size.get_element(axis - 1))
        x = _gather_clamped(b, x, positions + 0.5 if is_aligned else positions, axis, input_size)
    return x


def emit_bilinear(b: Emitter, image: Tensor, size: Tensor) -> Tensor | None:
    """tf2onnx passes scales, from which Resize can derive a size that is too small by one."""
    x, is_centered = image.cast("float32"), b.get_attr("half_pixel_centers")
    mode = "align_corners" if b.get_attr("align_corners") else "half_pixel" if is_centered else "asymmetric"
    if (b.opset >= 11 or mode == "asymmetric") and _has_integer_scales(b, image, size):
        b.replace_input(0, x)
        return None
    if b.opset >= 11:
        x, unused = b.Transpose(x, perm=[0, 3, 1, 2]), np.zeros(0, "float32")
        sizes = b.make_vector(x.get_dim(0), x.get_dim(1), size.get_element(0), size.get_element(1))
        x = b.Resize(x, unused, unused, sizes, mode="linear", coordinate_transformation_mode=mode)
        return b.Transpose(x, perm=[0, 2, 3, 1])
    for axis, input_size in [(axis, x.get_dim(axis)) for axis in (2, 1)]:
        positions = _emit_source_positions(b, input_size, size.get_element(axis - 1)) - 0.5 * is_centered
        low, high = (_gather_clamped(b, x, b.emit(op, positions), axis, input_size) for op in ("Floor", "Ceil"))
        x = low + (high - low) * (positions - b.Floor(positions)).unsqueeze(*range(1, 4 - axis))
    return x


def emit_bicubic(b: Emitter, x: Tensor, size: Tensor) -> Tensor:
    """TensorFlow reads the weights from a table, so they differ from those of ONNX's Resize by up to 1e-3."""
    is_centered = b.get_attr("half_pixel_centers")
    a, x = -0.5 if is_centered else -0.75, x.cast("float32")
    for axis, input_size in [(axis, x.get_dim(axis)) for axis in (1, 2)]:
        positions = _emit_source_positions(b, input_size, size.get_element(axis - 1)) - 0.5 * is_centered
        base, offsets = b.Floor(positions), np.arange(-1, 3, dtype="float32")[:, None]
        distance = b.Abs(b.Round((positions - base) * _BICUBIC_TABLE_SIZE) / _BICUBIC_TABLE_SIZE - offsets)
        inner = ((a + 2) * distance - (a + 3)) * distance * distance + 1
        weights = b.Where(distance > 1, (((distance - 5) * distance + 8) * distance - 4) * a, inner)
        taps = (base + offsets).cast("int64")
        if is_centered:
            weights = weights * ((taps > -1) & (taps < input_size)).cast("float32")
            weights = weights / b.ReduceSum(weights, axes=[0])
        weights = weights.unsqueeze(*range(2, 5 - axis))
        x = b.ReduceSum(_gather_clamped(b, x, taps, axis, input_size) * weights, axes=[axis], keepdims=0)
    return x


def prepare_crop_and_resize(b: Emitter, x: Tensor, *_: Tensor) -> None:
    b.require_opset(11, "TensorFlow's sampling grid")
    require(b.get_attr("method") == b"bilinear", "method nearest is not supported")
    b.replace_input(0, x.cast("float32"))


def emit_combined_nms(b: Emitter, *_: Tensor) -> list[Tensor]:
    """tf2onnx fills the unused slots with the score 0, where they would outrank negative scores."""
    existing = set(b.graph.get_nodes())
    b.apply_default()
    top_k = next(node for node in b.graph.get_nodes() if node not in existing and node.type == "TopK")
    top_k.inputs[0].inputs[0].set_attr("value", numpy_helper.from_array(np.array([-np.inf], "float32")))
    scores, consumers = Tensor(b, top_k.output[0]), b.graph.find_output_consumers(top_k.output[0])
    b.graph.replace_all_inputs(scores.name, b.Where(scores > -np.inf, scores, 0).name, consumers)
    return []


HANDLERS: dict[str, Handler] = {
    "Conv2D Conv3D DepthwiseConv2dNative": prepare_convolution,
    "Conv2DBackpropInput Conv3DBackpropInputV2": emit_transposed_convolution,
    "AvgPool AvgPool3D MaxPool MaxPoolV2 MaxPool3D MaxPoolWithArgmax": prepare_pooling,
    "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3": prepare_batch_norm,
    "ExtractImagePatches": emit_patches,
    "ResizeNearestNeighbor": emit_nearest,
    "ResizeBilinear": emit_bilinear,
    "ResizeBicubic": emit_bicubic,
    "CropAndResize": prepare_crop_and_resize,
    "CombinedNonMaxSuppression": emit_combined_nms,
}
