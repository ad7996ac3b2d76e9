"""A tensor times an activated gate: SwiGLU, GeGLU, and the gated RMSNorm of linear attention layers."""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from scopefuse import (
    Array,
    Attributes,
    FusionScopesResult,
    Node,
    Port,
    Region,
    ScopeGraph,
    ScopePass,
    find_value_consumers,
    formula,
    is_no_op,
    ops,
    require,
    resolve_dim,
    trace_consumers,
    trace_producers,
)
from scopefuse_nn.activations import gelu, silu
from scopefuse_nn.norms import apply_affine, divide_by_rms

GATED_STAGE = 9
"""The last stage before the blocks. Passes of earlier stages, such as those for experts, see the bare activations."""


def _unpack_operands(x: Array, up: Array | None, *, up_first: bool) -> list[Array]:
    require(up is None or not up_first, "up_first applies only to halves of one tensor")
    return np.split(x, 2, axis=-1)[:: -1 if up_first else 1] if up is None else [x, up]


@formula("SwiGLU")
def swiglu(x: Array, up: Array | None = None, *, alpha: float = 1.0, up_first: bool = False) -> Array:
    """x * sigmoid(alpha * x) * up. Without `up`, the last axis of x has both halves: the gate first, or `up_first`."""
    gate, up = _unpack_operands(x, up, up_first=up_first)
    product: Array = gate * ops.sigmoid(alpha * gate) * up
    return product


@formula("GeGLU")
def geglu(
    x: Array,
    up: Array | None = None,
    *,
    approximate: Literal["none", "tanh", "sigmoid"] = "none",
    up_first: bool = False,
) -> Array:
    """Gelu(x) * up. Without `up`, the last axis of x has both halves: the gate first, or `up_first`."""
    gate, up = _unpack_operands(x, up, up_first=up_first)
    product: Array = gelu(gate, approximate=approximate) * up
    return product


@formula("GatedRMSNorm")
def gated_rms_norm(
    x: Array, gate: Array, scale: Array | None = None, *, epsilon: float, activation: Literal["silu", "sigmoid"]
) -> Array:
    """RMSNorm of x over its last axis, times the activated gate."""
    activated = silu(gate) if activation == "silu" else ops.sigmoid(gate)
    product: Array = apply_affine(divide_by_rms(x, (-1,), epsilon), scale, None) * activated
    return product


def _is_conversion(node: Node) -> bool:
    """Return whether `node` changes at most the float type of a tensor that nothing else reads."""
    is_float_cast = node.op == "cast" and "float" in str(node.operands[0].dtype) and "float" in str(node.output.dtype)
    return (is_float_cast or is_no_op(node)) and len(find_value_consumers(node.output)) == 1


def _get_sizes(port: Port) -> list[object] | None:
    return None if port.facts.shape is None else list(map(resolve_dim, port.shape))


def _find_product(factor: Node) -> tuple[list[Node], Port, Port] | None:
    """If `factor` only multiplies another activation: return the nodes, that activation and the product."""
    chain = trace_consumers(factor.output, _is_conversion)
    match find_value_consumers(chain[-1]):
        case [product] if product.op == "mul":
            other = next(port for port in product.operands if port is not chain[-1])
            if not other.facts.weight and not other.facts.known:
                return [*(port.node for port in chain), product], other, product.output
    return None


def _find_half(port: Port) -> tuple[Port, int] | None:
    """If `port` is a half of a tensor's last axis: return that tensor and the index of the half."""
    node = port.node
    if node.op not in ("split", "slice", "strided_slice") or len(find_value_consumers(port)) != 1:
        return None
    whole, sizes = node.operands[0], _get_sizes(port)
    if not sizes or not isinstance(width := sizes[-1], int) or _get_sizes(whole) != [*sizes[:-1], 2 * width]:
        return None
    if node.op == "split":
        return (whole, port.index) if len(node.outputs) == 2 else None
    assert node.semantics and node.semantics.op.evaluate
    try:
        columns = np.arange(2 * width).reshape(*[1] * (whole.rank - 1), -1)
        selected = np.ravel(node.semantics.op.evaluate(columns, **node.arguments))
    except TypeError, ValueError, LookupError:
        return None
    index = next((i for i in (0, 1) if np.array_equal(selected, columns.ravel()[i * width : (i + 1) * width])), None)
    return None if index is None else (whole, index)


class _GatedUnit(ScopePass):
    stage = GATED_STAGE
    overridable = True
    activation_ops: tuple[str, ...] = ()

    def run(self, graph: ScopeGraph) -> Iterator[FusionScopesResult]:
        for activation in graph.find(*self.activation_ops):
            if activation.op in self.activation_ops and (product := _find_product(activation)):
                members, up, output = product
                gate = activation.operands[0]
                if _get_sizes(gate) == _get_sizes(up) and gate is not up:
                    yield self._create_result(members, gate, up, output, activation.arguments)

    def _create_result(
        self, members: list[Node], gate: Port, up: Port, output: Port, attrs: Attributes
    ) -> FusionScopesResult:
        inputs, up_first = [gate, up], False
        match _find_half(gate), _find_half(up):
            case (whole, gate_index), (other, up_index) if whole is other and gate_index != up_index:
                members, inputs, up_first = [*members, gate.node, up.node], [whole], up_index == 0
        region = Region.from_nodes(members, inputs, [output])
        return FusionScopesResult.of(region, self.ops[0].name, attrs | {"up_first": up_first})


class SwiGLU(_GatedUnit):
    """Silu(gate) * up, from two tensors or from the halves of one."""

    name = "swiglu"
    ops = swiglu.ops
    activation_ops = ("Silu", "swish")


class GeGLU(_GatedUnit):
    """Gelu(gate) * up, from two tensors or from the halves of one."""

    name = "geglu"
    ops = geglu.ops
    activation_ops = ("Gelu",)


class GatedRMSNorm(ScopePass):
    """An RMSNorm times the Silu or the sigmoid of a gate."""

    stage = GATED_STAGE
    overridable = True
    ops = gated_rms_norm.ops

    def run(self, graph: ScopeGraph) -> Iterator[FusionScopesResult]:
        for norm in graph.find("RMSNorm"):
            if norm.arguments.get("axes") == [-1] and (product := _find_product(norm)):
                members, factor, output = product
                *conversions, activated = trace_producers(factor, _is_conversion)
                if activated.node.op not in ("Silu", "sigmoid") or len(find_value_consumers(activated)) != 1:
                    continue
                *widenings, gate = trace_producers(activated.node.operands[0], _is_conversion)
                x, *scale = norm.operands
                if _is_same_layout(x, gate):
                    members += (port.node for port in (*conversions, activated, *widenings))
                    if (consumers := find_value_consumers(output)) and [node.op for node in consumers] == ["cast"]:
                        members, output = [*members, *consumers], consumers[0].output
                    attrs = {"epsilon": norm.arguments["epsilon"], "activation": activated.node.op.lower()}
                    yield FusionScopesResult.of(Region(members, [x, gate, *scale], [output]), "GatedRMSNorm", attrs)


def _is_same_layout(x: Port, gate: Port) -> bool:
    return _get_sizes(x) == _get_sizes(gate) and x is not gate
