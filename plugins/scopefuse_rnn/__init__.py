"""Recurrent cells and layers. Most models have none, so the modules that do the work are imported on first use."""

from dataclasses import replace
from functools import partial
from typing import Literal

from scopefuse import Array, BoundOp, Lowering, NativeOp, OnnxBuilder, OpMapping, Port, ScopePass, hookimpl, ops
from scopefuse_rnn import passes


@hookimpl
def scopefuse_passes() -> list[ScopePass]:
    return [passes.RecurrentLayer(), passes.RecurrentCell()]


@hookimpl
def scopefuse_native_ops() -> dict[str, dict[str, OpMapping]]:
    return {"onnx": {kind: partial(_map_kernel, kind) for kind in passes.LAYERS}}


@hookimpl
def scopefuse_lowerings() -> list[Lowering]:
    fused_types, targets = (*passes.LAYERS, *passes.CELLS), ("onnx", "onnxruntime")
    return [Lowering(op, target, partial(_lower, target == "onnx")) for op in fused_types for target in targets]


def _map_kernel(kind: Literal["LSTM", "GRU", "RNN"], native: NativeOp) -> BoundOp:
    def evaluate(x: Array, *operands: Array | None, **_: object) -> list[Array]:
        from scopefuse_rnn.onnx_reference import evaluate_kernel

        return evaluate_kernel(kind, native, x, *operands)

    op = replace(ops.NEUTRAL_OPS["recurrent"], evaluate=evaluate)
    directions = 2 if native.get("direction") == "bidirectional" else 1
    return op(hidden=native.get("hidden_size"), directions=directions, batch_first=native.get("layout", 0))


def _lower(is_portable: bool, b: OnnxBuilder, *inputs: Port | None, **attrs: object) -> list[Port]:
    from scopefuse_rnn.description import Layer
    from scopefuse_rnn.onnx_lowering import lower_layer

    return lower_layer(b, Layer.decode(inputs, attrs), is_portable=is_portable)
