"""An MoE as standard ops: the tokens are sorted by expert, and each expert multiplies only its own rows."""

import math

import numpy as np

from scopefuse import OnnxBuilder, Port, require
from scopefuse_blocks.experts.definition import Activation, Experts, Projection
from scopefuse_blocks.experts.operands import Operands

_MAX_SMALL_MATRIX_SIZE = 4096
"""Up to this many elements per matrix, the sorts and the further nodes cost as much time as they save."""


def lower_to_sorted_tokens(b: OnnxBuilder, *inputs: Port, **attrs: object) -> Port:
    experts = Experts.decode(attrs)
    expert_count, k, dtype = experts.routing.expert_count, experts.routing.k, inputs[0].dtype
    is_large = experts.hidden_size * experts.intermediate_size > _MAX_SMALL_MATRIX_SIZE
    require(is_large, "the experts are too small to gain from sorting the tokens")
    operands = Operands(b, inputs, experts)
    rows, indices, factors = operands.emit_tokens()
    indices = b.op("Reshape", indices, [-1])
    order = _emit_argsort(b, indices)
    is_selected = b.op("Equal", indices, np.arange(expert_count)[:, None])
    row_counts = b.reduce("ReduceSum", b.cast(is_selected, "int64"), [1], keepdims=False)

    def project(rows: Port, projection: Projection) -> Port:
        parts = b.node("Split", rows, row_counts, axis=0, outputs=expert_count, since=13).outputs
        products = [
            b.op("Gemm", part, *operands.fold_expert(projection, expert), transB=int(projection.is_output_major))
            for expert, part in enumerate(parts)
        ]
        return b.op("Concat", *products, axis=0)

    def select_part(packed: Port, projection: Projection) -> Port:
        part = projection.get_slice(packed.get_static_size(1))
        return b.slice(packed, 1, part.start, part.stop, part.step)

    def apply_factors(x: Port) -> Port:
        return b.op("Mul", x, b.op("Gather", b.op("Reshape", b.cast(factors, dtype), [-1, 1]), order))

    rows = b.op("Gather", rows, order if k == 1 else b.op("Div", order, [k]))
    rows = apply_factors(rows) if experts.scales_input else rows
    up, gate = project(rows, experts.up), None
    if experts.gate and experts.gate.part == "all":
        gate = project(rows, experts.gate)
    elif experts.gate:
        gate, up = select_part(up, experts.gate), select_part(up, experts.up)
    hidden, scales_hidden = _emit_activation(b, experts.activation, gate, up), experts.zeroed_stage == "hidden"
    results = project(apply_factors(hidden) if scales_hidden else hidden, experts.down)
    results = b.op("Gather", results, b.op("Reshape", _emit_argsort(b, order), [-1, k]))
    if not (experts.scales_input or scales_hidden):
        # Scores are often float32 in a half-precision model, and so is the sum.
        wider = "float32" if factors.dtype == "float32" and dtype != "float64" else dtype
        results = b.op("Mul", b.cast(results, wider), b.op("Reshape", b.cast(factors, wider), [-1, k, 1]))
    return operands.restore_shape(b.cast(b.reduce("ReduceSum", results, [1], keepdims=False), dtype))


def _emit_argsort(b: OnnxBuilder, values: Port) -> Port:
    return b.node("TopK", values, b.op("Shape", values), axis=0, largest=0, outputs=2, since=11).outputs[1]


def _emit_activation(b: OnnxBuilder, activation: Activation, gate: Port | None, up: Port) -> Port:
    if gate is None:
        return _emit_function(b, activation, up)
    if activation.limit is not None:
        low, high = b.constant(-activation.limit, up.dtype), b.constant(activation.limit, up.dtype)
        gate, up = b.op("Min", gate, high), b.op("Clip", up, low, high, since=11)
    if activation.beta:
        up = b.op("Add", up, b.constant(activation.beta, up.dtype))
    return b.op("Mul", _emit_function(b, activation, gate), up)


def _emit_function(b: OnnxBuilder, activation: Activation, x: Port) -> Port:
    """Emit the spelling that the runtimes' own optimizers fuse, which needs no newer opset."""

    def apply(op: str, operand: Port, number: float) -> Port:
        return b.op(op, operand, b.constant(number, x.dtype))

    if activation.function == "swish":
        return b.op("Mul", x, b.op("Sigmoid", x if activation.alpha == 1 else apply("Mul", x, activation.alpha)))
    if activation.function in ("relu", "relu_squared"):
        rectified = b.op("Relu", x)
        return rectified if activation.function == "relu" else b.op("Mul", rectified, rectified)
    if activation.function == "gelu":
        sign = b.op("Erf", apply("Div", x, math.sqrt(2)))
    else:
        cubic = b.op("Add", x, apply("Mul", apply("Pow", x, 3.0), 0.044715))
        sign = b.op("Tanh", apply("Mul", cubic, math.sqrt(2 / math.pi)))
    return b.op("Mul", apply("Mul", x, 0.5), apply("Add", sign, 1.0))
