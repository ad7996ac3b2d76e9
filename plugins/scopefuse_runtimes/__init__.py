"""The targets whose output runs in onnxruntime and OpenVINO, and what those runtimes can run."""

from scopefuse import Lowering, OpMapping, ScopePass, Target, hookimpl
from scopefuse_runtimes import onnxruntime, onnxruntime_lowering, openvino, skip_norms
from scopefuse_runtimes.cuda import attention, gated_gelu, group_norm
from scopefuse_runtimes.cuda import profile as cuda_profile

_NO_ONNX_OP = {
    "L2Norm": "ONNX's LpNormalization has no epsilon",
    "MulticlassNMS": "ONNX's NonMaxSuppression is only one step of it",
    "ROIAlign": "ONNX's RoiAlign samples other positions",
    **dict.fromkeys(("LayerNormGrad", "InstanceNormGrad"), "ONNX has no gradient ops"),
    **dict.fromkeys(("FastrcnnPredictions", "RpnProposals"), "ONNX has no such op"),
    **dict.fromkeys(("ClipBoxes", "DecodeBoxes", "ResizeToRange", "ScaleBoxes"), "ONNX has no such op"),
}


# The last target of a name is used, and any other plugin may replace these.
@hookimpl(tryfirst=True)
def scopefuse_targets() -> list[Target]:
    return [
        Target(
            "onnx",
            formats=("onnx",),
            fallback="inline",
            raises_opset=True,
            profiles=(onnxruntime.CPU, onnxruntime.CUDA_OPSETS, openvino.CPU),
            validation=("checker", "session"),
        ),
        # For a back end that implements the specification, so no runtime's limits or speed count.
        Target(
            "onnx-standard",
            formats=("onnx",),
            inherits=("onnx",),
            fallback="inline",
            raises_opset=True,
            profiles=(),
            validation=("checker",),
        ),
        # onnxruntime keeps some ops of its own in the standard domain, where ONNX's checker rejects them.
        Target(
            "onnxruntime",
            formats=("onnx",),
            inherits=("onnx",),
            fallback="inline",
            profiles=(onnxruntime.CPU,),
            validation=("session",),
            simplifies=True,
        ),
        # A session without the CUDA provider cannot load all of its ops, so `convert` has no validation for it.
        Target(
            cuda_profile.TARGET,
            formats=("onnx",),
            inherits=("onnxruntime",),
            fallback="inline",
            profiles=(cuda_profile.PROFILE,),
            enables=("embed_layer_norm", "qkv_projection", "skip_layer_norm", "skip_rms_norm"),
        ),
    ]


@hookimpl
def scopefuse_lowerings() -> list[Lowering]:
    unsupported = [Lowering.unsupported(op, "onnx", reason) for op, reason in _NO_ONNX_OP.items()]
    return [
        *unsupported,
        *onnxruntime_lowering.LOWERINGS,
        *skip_norms.LOWERINGS,
        *attention.LOWERINGS,
        *gated_gelu.LOWERINGS,
        *group_norm.LOWERINGS,
    ]


@hookimpl
def scopefuse_passes() -> list[ScopePass]:
    return [
        onnxruntime_lowering.BiasGelu(),
        skip_norms.SkipRMSNorm(),
        skip_norms.SkipLayerNorm(),
        group_norm.StandardGroupNorm(),
    ]


@hookimpl
def scopefuse_native_ops() -> dict[str, dict[str, OpMapping]]:
    return {"onnx": attention.NATIVE_OPS | gated_gelu.NATIVE_OPS | group_norm.NATIVE_OPS}
