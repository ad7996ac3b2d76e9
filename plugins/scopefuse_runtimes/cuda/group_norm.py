"""GroupNorm, with the Silu that may follow it, as the CUDA provider's channels-last kernel."""

from collections.abc import Iterator
from dataclasses import replace

from scopefuse import (
    Array,
    BoundOp,
    FusionScopesResult,
    NativeOp,
    OnnxBuilder,
    OpMapping,
    Port,
    Region,
    ScopeGraph,
    ScopePass,
    find_nodes_between,
    lowering,
    require,
)
from scopefuse_nn import activations, native, norms
from scopefuse_nn.onnx_lowering import emit_filled, emit_with_transposes
from scopefuse_nn.size_analysis import has_data_dependent_shape
from scopefuse_runtimes.cuda.profile import TARGET
from scopefuse_runtimes.onnxruntime import DOMAIN

_MAX_GROUP_SIZE = 512
"""Each thread of the kernel takes two channels, and a group must fit in a block of 256 threads."""


def _evaluate_kernel(x: Array, *weights: Array, axis: int, groups: int, epsilon: float, has_silu: bool) -> Array:
    normalized: Array = norms.group_norm(x, *weights, axis=axis, groups=groups, epsilon=epsilon)
    return activations.silu(normalized) if has_silu else normalized


_KERNEL = replace(native.GROUP_NORM, name="group_norm_kernel", evaluate=_evaluate_kernel, scale_attributes=None)


def _map_kernel(node: NativeOp) -> BoundOp:
    axis, epsilon = -1 if node.get("channels_last", 1) else -3, float(node.get("epsilon", 1e-5))
    return _KERNEL(axis=axis, groups=node["groups"], epsilon=epsilon, has_silu=bool(node["activation"]))


class StandardGroupNorm(ScopePass):
    """A GroupNormalization node, which onnxruntime would expand into primitive ops."""

    stage, overridable = 2, True
    targets = (TARGET,)
    ops = norms.group_norm.ops

    def run(self, graph: ScopeGraph) -> Iterator[FusionScopesResult]:
        for node in graph.find("GroupNorm"):
            if node.type == "GroupNormalization":
                yield FusionScopesResult.of(Region([node], node.operands, [node.output]), "GroupNorm", node.arguments)


@lowering("GroupNorm", TARGET)
def lower_group_norm(
    b: OnnxBuilder,
    x: Port,
    scale: Port | None = None,
    bias: Port | None = None,
    *,
    axis: int,
    groups: int,
    epsilon: float,
) -> Port:
    require(x.rank == 4, f"the kernel takes rank 4, not {x.rank}")
    require(b.site.precision != "float64", "the kernels do not compute in float64")
    require(epsilon >= 0, f"the kernel rejects epsilon={epsilon:g}")
    require(not has_data_dependent_shape(b, x), "a size depends on the data, and the kernel rejects empty tensors")
    channel_count = x.get_static_size(axis)
    group_size = channel_count // groups
    # With any other size, the kernel returns wrong values and no error.
    is_supported = group_size % 2 == 0 and group_size <= _MAX_GROUP_SIZE
    require(is_supported, f"the kernel needs an even group size up to {_MAX_GROUP_SIZE}, not {group_size}")

    def fit_weight(weight: Port | None, default: float) -> Port:
        if weight is None:
            return emit_filled(b, default, [channel_count], "float32")
        return b.reshape(b.cast(weight, "float32"), [channel_count])

    def normalize(image: Port) -> Port:
        weights = fit_weight(scale, 1.0), fit_weight(bias, 0.0)
        return b.op("GroupNorm", image, *weights, domain=DOMAIN, groups=groups, epsilon=epsilon, activation=0)

    # The kernel computes in float32, whatever the type of its input.
    dtype = b.site.outputs[0].dtype
    data = x if x.dtype == dtype else b.cast(x, "float32")
    return b.cast(emit_with_transposes(b, data, (0, 1, 2, 3) if axis == -1 else (0, 2, 3, 1), normalize), dtype)


@lowering("Silu", TARGET)
def lower_silu_into_group_norm(b: OnnxBuilder, x: Port) -> Port:
    """Emit the GroupNorm that produces x again, with its activation. The first one is then unused."""
    normalized = x.node.operands[0] if x.node.op == "transpose" else x
    norm = normalized.node
    require(norm.op == _KERNEL.name and not norm.arguments["has_silu"], "its input is not from a GroupNorm kernel")
    members = find_nodes_between([x], b.site.template_node.outputs) if b.site.template_node else ()
    is_exclusive = (normalized is x or len(normalized.consumers) == 1) and set(x.consumers) <= set(members)
    require(is_exclusive and x.dtype == b.site.outputs[0].dtype, "the output of the GroupNorm is also used elsewhere")
    y = b.op("GroupNorm", *norm.inputs, domain=DOMAIN, **{**norm.attributes, "activation": 1})
    return y if normalized is x else b.transpose(y, x.node.arguments["perm"])


NATIVE_OPS: dict[str, OpMapping] = {f"{DOMAIN}.GroupNorm": _map_kernel}
LOWERINGS = [lower_group_norm, lower_silu_into_group_norm]
