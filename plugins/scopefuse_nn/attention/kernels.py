"""The attention kernels of ONNX and of onnxruntime, in the order in which each target tries them."""

from collections.abc import Sequence
from functools import partial
from typing import Unpack

from scopefuse import Lowering, OnnxBuilder, Port, lowering, require
from scopefuse_nn.attention.definition import GROUP, MERGED_LAYOUTS, SPLIT_LAYOUTS, AttentionAttributes
from scopefuse_nn.attention.layouts import filter_letters
from scopefuse_nn.attention.lowering import AttentionLowering, check_attributes
from scopefuse_nn.attention.shared_heads import skip_head_repetition
from scopefuse_nn.size_analysis import has_data_dependent_shape, is_size_declared, may_broadcast, read_size


def _check_not_empty(b: OnnxBuilder, inputs: Sequence[Port]) -> None:
    may_be_empty = has_data_dependent_shape(b, *inputs[:3])
    require(not may_be_empty, "a size depends on the data, and the kernel rejects empty tensors")


def lower_to_standard(
    b: OnnxBuilder,
    *inputs: Port,
    hides_nan: bool = False,
    keeps_half: bool = False,
    **attrs: Unpack[AttentionAttributes],
) -> Port:
    """onnxruntime's float16 CPU kernel is slower than casts around the float32 one, and its scores overflow."""
    _check_not_empty(b, inputs)
    ports, attrs = skip_head_repetition(b, inputs, attrs)
    layer = AttentionLowering(b, ports, attrs)
    layer.dtype = layer.dtype if keeps_half or layer.dtype == "float64" else "float32"
    get_size = layer.operands.get_static_size
    layouts = min(SPLIT_LAYOUTS, MERGED_LAYOUTS, key=layer.operands.count_transposes)

    def emit_kernel(q: Port, k: Port, v: Port, bias: Port | None, scale: float) -> Port:
        heads = {"q_num_heads": get_size("hg"), "kv_num_heads": get_size("h")} if layouts is MERGED_LAYOUTS else {}
        if heads and not is_size_declared(v, 2):
            # ONNX's shape inference takes a width that it cannot infer for zero, and then rejects the model.
            v = b.op("Reshape", v, [0, 0, get_size("he")])
        if not heads and filter_letters(GROUP, "".join(attrs["sizes"])):
            # OpenVINO repeats the keys only if it can infer both head counts.
            counts = zip((q, k, v), map(get_size, ("hg", "h", "h")), strict=True)
            q, k, v = (x if is_size_declared(x, 1) else b.op("Reshape", x, [0, count, 0, 0]) for x, count in counts)
        return b.op("Attention", q, k, v, bias, scale=scale, softcap=attrs["softcap"] or None, **heads)

    return layer.emit(emit_kernel, layouts, "b hg t s", is_standard=True, hides_nan=hides_nan)


@lowering("Attention", "onnxruntime")
def lower_decoder(b: OnnxBuilder, *inputs: Port, **attrs: Unpack[AttentionAttributes]) -> Port:
    check_attributes(b, attrs)
    require(inputs[3:] or inputs[1].node.op == "concat", "the layer has neither a cache nor a causal mask")
    from scopefuse_nn.attention.decoder_lowering import DecoderLowering

    return DecoderLowering(b, inputs, attrs).emit()


@lowering("Attention", "onnxruntime")
def lower_to_group_query(b: OnnxBuilder, *inputs: Port, **attrs: Unpack[AttentionAttributes]) -> Port:
    ports, attrs = skip_head_repetition(b, inputs, attrs)
    require(filter_letters(GROUP, "".join(attrs["sizes"])) or attrs["softcap"], "every head has its own keys")
    _check_not_empty(b, inputs)
    layer = AttentionLowering(b, ports, attrs)
    get_size, head_size = layer.operands.get_size, layer.operands.get_static_size("d")
    require(head_size == get_size("e") and head_size % 8 == 0, f"GroupQueryAttention has no head size {head_size}")
    heads = {"num_heads": layer.operands.get_static_size("hg"), "kv_num_heads": layer.operands.get_static_size("h")}

    def emit_kernel(q: Port, k: Port, v: Port, bias: Port | None, scale: float) -> Port:
        may_differ = may_broadcast(b, (q, 1), (k, 1)) or may_broadcast(b, (k, 1), (q, 1))
        require(q.shape[1] == k.shape[1] and not may_differ, "GroupQueryAttention needs as many keys as queries")
        total = b.cast(b.sizes([get_size("s")]), "int32")
        # The kernel aborts on an empty batch. With one length too many it raises an error first.
        batch_size = size if isinstance(size := read_size(b, q, 0), int) else b.op("Max", size, [1], since=12)
        last_keys = b.expand(b.op("Sub", total, b.constant([1], "int32")), [batch_size])
        optional = None, None, last_keys, b.squeeze(total, [0]), None, None, None, bias
        settings = {"causal": 0, "scale": scale, "softcap": attrs["softcap"] or None, **heads}
        return b.op("GroupQueryAttention", q, k, v, *optional, domain="com.microsoft", outputs=3, **settings)

    return layer.emit(emit_kernel, MERGED_LAYOUTS, "b hg t s")


@lowering("Attention", "onnxruntime")
def lower_to_multi_head(b: OnnxBuilder, *inputs: Port, **attrs: Unpack[AttentionAttributes]) -> Port:
    require(not attrs["softcap"], "MultiHeadAttention has no soft cap")
    return emit_multi_head(b, AttentionLowering(b, *skip_head_repetition(b, inputs, attrs)))


def emit_multi_head(b: OnnxBuilder, layer: AttentionLowering) -> Port:
    """The query heads that share keys are passed as further queries, so the keys are not repeated."""
    operands, head_count = layer.operands, layer.operands.get_static_size("h")
    choices = [("b gt hd", *layouts[1:3], "b gt he") for layouts in (SPLIT_LAYOUTS, MERGED_LAYOUTS)]
    # The kernel copies merged keys and values into the split layout, which it accepts only with equal head sizes.
    choices = choices[operands.get_size("d") != operands.get_size("e") :]
    layouts = min(choices, key=operands.count_transposes)

    def emit_kernel(q: Port, k: Port, v: Port, bias: Port | None, scale: float) -> Port:
        optional = None, None, bias
        return b.op("MultiHeadAttention", q, k, v, *optional, domain="com.microsoft", num_heads=head_count, scale=scale)

    return layer.emit(emit_kernel, layouts, "b h gt s")


LOWERINGS = [
    # OpenVINO's kernel hides NaN.
    Lowering("Attention", "onnx", partial(lower_to_standard, hides_nan=True)),
    Lowering("Attention", "onnx-standard", lower_to_standard),
    lower_decoder,
    lower_to_group_query,
    lower_to_multi_head,
    Lowering("Attention", "onnxruntime", lower_to_standard),
]
