"""Where queries, keys, values and masks come from, so that only real hazards are guarded."""

from enum import Enum, auto

from scopefuse import Node, OnnxBuilder, OpCategory, Port
from scopefuse.toolkit import breadth_first
from scopefuse_nn.attention.intervals import DATA_MOVEMENT, infer_interval
from scopefuse_nn.size_analysis import ROTATIONS, is_graph_input

_MAX_PATH_LENGTH = 32


class Hazard(Enum):
    """Why queries or keys can be non-finite while the values are finite."""

    GRAPH_INPUT = auto()
    SINGULARITY = auto()


def find_hazard(b: OnnxBuilder, x: Port, values: Port) -> Hazard | None:
    """Inspect the path to `x` that `values` does not share. A NaN on the shared path reaches the output anyway."""
    shared = breadth_first([values], _get_activation_sources, limit=2 * _MAX_PATH_LENGTH)
    path = breadth_first([x], _get_activation_sources, enter=lambda port: port not in shared, limit=_MAX_PATH_LENGTH)
    if any(_has_singularity(b, port.node) for port in path):
        return Hazard.SINGULARITY
    return Hazard.GRAPH_INPUT if any(is_graph_input(port) and not _is_cache(port) for port in path) else None


def find_projection_input(x: Port) -> Port | None:
    """Return the tensor that x is a dense projection of. If that has a non-finite element, so is its token in x."""
    for _ in range(_MAX_PATH_LENGTH):
        node = x.node
        activations = [port for port in node.operands if not port.facts.weight and not port.facts.known]
        if "matmul" in node.op or node.op in ("gemm", "einsum"):
            return activations[0] if activations and node.operands[1].facts.weight else None
        if node.op in ("add", "mul", "div"):
            activations = [port for port in activations if any(size != 1 for size in port.facts.shape or ())]
        is_transparent = node.kind in DATA_MOVEMENT or node.op in ("add", "mul", "div", "cast", "identity")
        if not (node.op.endswith(("Norm", *ROTATIONS)) or (is_transparent and len(activations) == 1)):
            return None
        x = activations[0] if activations else x
    return None


def _is_cache(port: Port) -> bool:
    return all(node.op in ("concat", "shape") for node in port.consumers)


def _get_activation_sources(port: Port) -> list[Port]:
    """The float tensors that `port` is computed from, apart from weights, rotary tables and earlier attention."""
    node = port.node
    operands = node.operands[:1] if node.op in ROTATIONS else node.operands
    if node.op in ("sin", "cos") or node.op.lower().endswith("attention"):
        return []
    return [x for x in operands if "float" in (x.dtype or "float") and not x.facts.weight and not x.facts.known]


def _has_singularity(b: OnnxBuilder, node: Node) -> bool:
    if node.op not in ("div", "reciprocal", "rsqrt", "log", "log1p", "sqrt", "pow"):
        return node.arguments.get("epsilon") == 0
    operand = node.operands[node.op == "div"]
    if operand.facts.weight or operand.facts.known or (node.op == "pow" and node.operands[1].facts.number in (2, 3)):
        return False
    low = infer_interval(b, operand).low
    return low < 0 if node.op == "sqrt" else low <= 0


def is_unprojected_input(x: Port) -> bool:
    """Return whether x is a graph input, up to elementwise ops, data movement, norms and rotation."""

    def is_traversable(port: Port) -> bool:
        return port.node.kind in (OpCategory.ELEMENTWISE, *DATA_MOVEMENT) or port.node.op.endswith(("Norm", *ROTATIONS))

    return any(map(is_graph_input, breadth_first([x], _get_activation_sources, advance=is_traversable)))


def is_shared(mask: Port) -> bool:
    """Return whether other layers use the mask too. Each may have its own view of it, which runtimes deduplicate."""

    def get_source(port: Port) -> list[Port]:
        operands = [x for x in port.node.operands if x.facts.number is None]
        is_unary = port.node.kind is OpCategory.ELEMENTWISE and len(operands) == 1
        return operands[:1] if is_unary or port.node.kind in DATA_MOVEMENT else []

    views = breadth_first([mask], get_source)
    return any(sum(node.op != "shape" for node in port.consumers) > 1 for port in views)
