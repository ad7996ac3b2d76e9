"""How a kernel can skip masked keys exactly with no test at run time, which would make the host wait for the GPU.

The original multiplies a masked value by zero, so a non-finite one gives NaN at every query.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from scopefuse import OnnxBuilder, Port, breadth_first
from scopefuse_nn.attention.hazards import Hazard, find_hazard, find_projection_input
from scopefuse_nn.onnx_lowering import emit_filled
from scopefuse_nn.size_analysis import is_graph_input

# A score near half of these has a rounding error of 8 or more, so no score that determines a weight reaches them.
_UNREACHABLE_FILL, _UNREACHABLE_FLOAT16_FILL = -1e9, -65504.0
_TEST_LIMIT = 2.0
"""A projection of such values has scores far above any fill."""


def are_dense_projections(b: OnnxBuilder, qkv: Sequence[Port], tables: Sequence[Port] = ()) -> bool:
    """Return whether a token is non-finite in `qkv` only if it is in all of its values, and so in all outputs."""
    sources = set(map(find_projection_input, qkv))
    if len(sources) > 1 or None in sources or any(find_hazard(b, x, qkv[2]) is Hazard.SINGULARITY for x in qkv[:2]):
        return False
    return not any(map(is_graph_input, breadth_first(tables, _list_float_operands)))


def _list_float_operands(port: Port) -> list[Port]:
    return [x for x in port.node.operands if "float" in (x.dtype or "float")]


def emit_nan_term(b: OnnxBuilder, x: Port) -> Port:
    """Return [batch, 1, 1]: NaN for a sample of x, [batch, tokens, channels], with a non-finite element, else 0."""
    zeros = emit_filled(b, 0.0, [x.get_static_size(-1), 1], x.dtype)
    return b.reduce("ReduceSum", b.op("MatMul", x, zeros), [1])


def are_scores_bounded(qkv: Sequence[Port], fill: float) -> bool:
    """Return whether every score is so far above `fill` that a masked key gets no weight."""
    return fill <= (_UNREACHABLE_FLOAT16_FILL if qkv[0].dtype == "float16" else _UNREACHABLE_FILL)


def constrain_to_bounded(b: OnnxBuilder, ports: Iterable[Port | None]) -> None:
    """Declare that the finite elements of `ports` are small."""
    for port in filter(None, ports):
        b.constrain_input(port, lambda x: np.where(np.isfinite(x), x.clip(-_TEST_LIMIT, _TEST_LIMIT), x))


def constrain_to_finite(b: OnnxBuilder, ports: Iterable[Port | None]) -> None:
    for port in filter(None, ports):
        b.constrain_input(port, lambda x: np.where(np.isfinite(x), x, 0.0))


def constrain_to_dense(b: OnnxBuilder, port: Port) -> None:
    """Declare that `port` is non-finite in all channels or none. Its layout is unknown, so that takes all tokens."""
    b.constrain_input(port, lambda x: x if np.isfinite(x).all() else np.full_like(x, np.nan))
