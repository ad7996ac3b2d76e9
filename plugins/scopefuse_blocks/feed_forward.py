"""Feed-forward networks. A matrix is [inputs, outputs], or [outputs, inputs] if it is `transposed`."""

import numpy as np

from scopefuse import Array, ScopePattern, Weight, at_least, require
from scopefuse_blocks.activations import ACTIVATION_OPS, ACTIVATIONS, GATED_UNIT_OPS, Activation
from scopefuse_blocks.projections import MATMUL, THROUGH, block_formula, linear

_GATED_OPS = {*ACTIVATION_OPS, *GATED_UNIT_OPS}
_MLP = ScopePattern(ops={MATMUL: at_least(2), "|".join(sorted(ACTIVATION_OPS)): at_least(1)})
_GATED_MLP = ScopePattern(ops={MATMUL: at_least(2), "mul|SwiGLU|GeGLU": at_least(1)})


@block_formula("MLP", around=ACTIVATION_OPS, through=THROUGH | ACTIVATION_OPS, pattern=_MLP)
def mlp(
    x: Array,
    up: Weight,
    down: Weight,
    up_bias: Weight | None = None,
    down_bias: Weight | None = None,
    *,
    activation: Activation,
    transposed: bool = False,
) -> Array:
    """Two projections with an activation between them."""
    hidden = ACTIVATIONS[activation](linear(x, up, up_bias, transposed=transposed))
    output: Array = linear(hidden, down, down_bias, transposed=transposed)
    return output


@block_formula(
    "GatedMLP",
    around=_GATED_OPS,
    through={*THROUGH, *_GATED_OPS, "split", "slice", "strided_slice"},
    pattern=_GATED_MLP,
)
def gated_mlp(
    x: Array,
    gate: Weight,
    down: Weight,
    up: Weight | None = None,
    gate_bias: Weight | None = None,
    down_bias: Weight | None = None,
    up_bias: Weight | None = None,
    *,
    activation: Activation,
    transposed: bool = False,
    up_first: bool = False,
) -> Array:
    """activation(x @ gate) * (x @ up), projected down. Without `up`, `gate` has both: the gate first, or `up_first`."""
    gates = linear(x, gate, gate_bias, transposed=transposed)
    if up is None:
        require(up_bias is None, "a packed matrix has one bias")
        gates, values = np.split(gates, 2, axis=-1)[:: -1 if up_first else 1]
    else:
        require(not up_first, "the matrices are not packed")
        values = linear(x, up, up_bias, transposed=transposed)
    output: Array = linear(ACTIVATIONS[activation](gates) * values, down, down_bias, transposed=transposed)
    return output
