"""Whether a layer's steps can compute NaN or an infinity."""

from collections.abc import Iterable

from scopefuse import Node, Port, Refusal, breadth_first, is_data_movement
from scopefuse_rnn.column_slices import FLOATS
from scopefuse_rnn.description import Direction

_SATURATING_ACTIVATIONS = {"sigmoid", "tanh", "softsign", "hard_sigmoid_5", "hard_sigmoid_6"}
# Without a division, a logarithm, a root or an exponential, finite operands give finite results.
_FINITE_OPS = {
    "add", "sub", "mul", "neg", "matmul", "gemm", "conv", "sigmoid", "tanh", "relu", "maximum", "minimum", "clip",
    "where", "cast", "identity", "gather", "reverse_sequence", "fill", "loop", "scan", "recurrent",
}  # fmt: skip


def require_finite_steps(x: Port, direction: Direction) -> None:
    """Refuse unless multiplying by a mask equals selecting by it."""
    problem = "the loop applies its mask by multiplication, which spreads NaN from masked steps"
    for name in {name for cell in direction.cells for name in cell.activations} - _SATURATING_ACTIVATIONS:
        raise Refusal(f"{problem}, and {name} is unbounded", at=x.node)
    states = (port for state in direction.initial for port in (state.h, state.c) if port)
    for port in breadth_first([x, *states], _list_float_sources):
        if not _is_constant(port) and not _preserves_finiteness(port.node):
            hint = "convert the TensorFlow model with `scopefuse convert`"
            raise Refusal(f"{problem}, and {port.name or port} can be NaN", at=port.node, hint=hint)


def _is_constant(port: Port) -> bool:
    return port.facts.weight or port.facts.number == 0


def _list_float_sources(port: Port) -> Iterable[Port]:
    inputs = () if _is_constant(port) else filter(None, port.node.inputs)
    return (source for source in inputs if source.dtype is None or source.dtype in FLOATS)


def _preserves_finiteness(node: Node) -> bool:
    inner_nodes = (inner for body in node.bodies for inner in body if inner.inputs)
    float_nodes = (inner for inner in inner_nodes if any(port.dtype in (*FLOATS, None) for port in inner.outputs))
    return (node.op in _FINITE_OPS or is_data_movement(node)) and all(map(_preserves_finiteness, float_nodes))
