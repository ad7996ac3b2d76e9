"""The GeGLU of a diffusion model, with the bias of its projection, as com.microsoft.BiasSplitGelu."""

import numpy as np

from scopefuse import Array, OnnxBuilder, Op, OpMapping, Port, lowering, require
from scopefuse_nn.gated_units import geglu
from scopefuse_nn.onnx_lowering import emit_filled, emit_with_casts
from scopefuse_nn.size_analysis import has_data_dependent_shape
from scopefuse_runtimes.cuda.profile import TARGET
from scopefuse_runtimes.onnxruntime import DOMAIN
from scopefuse_runtimes.skip_norms import split_bias

_WIDTHS = (2560, 5120, 6144, 10240, 12288)
"""The kernel is compiled for these."""


def _evaluate_kernel(x: Array, bias: Array) -> Array:
    return np.asarray(geglu(x + bias, up_first=True))


_KERNEL = Op(
    "bias_split_gelu", _evaluate_kernel, lambda x, _: (*x[:-1], x[-1] // 2), axis_labels=lambda _: ["bt_", "_", "bt_"]
)


@lowering("GeGLU", TARGET)
def lower_geglu(b: OnnxBuilder, x: Port, up: Port | None = None, *, approximate: str, up_first: bool) -> Port:
    require(up is None and up_first, "BiasSplitGelu takes one tensor, whose second half is the gate")
    require(approximate == "none", "BiasSplitGelu has only the exact Gelu")
    require(x.rank == 3 and x.shape[-1] in _WIDTHS, f"BiasSplitGelu takes rank 3 and a width in {_WIDTHS}")
    require(not has_data_dependent_shape(b, x), "a size depends on the data, and the kernel rejects empty tensors")
    data, bias = split_bias(b, x)
    bias = bias or emit_filled(b, 0.0, [x.get_static_size(-1)], x.dtype)
    return emit_with_casts(b, lambda *inputs: b.op("BiasSplitGelu", *inputs, domain=DOMAIN), data, bias, widens=True)


NATIVE_OPS: dict[str, OpMapping] = {f"{DOMAIN}.BiasSplitGelu": _KERNEL()}
LOWERINGS = [lower_geglu]
