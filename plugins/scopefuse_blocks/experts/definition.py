"""What the fused type MoE computes.

Its inputs are `x` [..., hidden], the `indices` of each token's experts [..., k], the router's `scores`, and then the
weights in the layout of the file. The router stays outside, so it may select and score in any way.
"""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Literal, Self

import numpy as np

from scopefuse import Array, Attributes, ops
from scopefuse_blocks.activations import ACTIVATIONS

type Part = Literal["all", "first_half", "second_half", "even", "odd"]
type Dispatch = Literal["dense", "gathered", "sparse"]
type Stage = Literal["input", "hidden", "output"]

FIRST_WEIGHT_INDEX = 3

FUNCTIONS = ("gelu", "gelu_tanh", "relu", "relu_squared")
"""The activations that the lowerings can emit, besides "swish"."""

# From the scores of a token's selected experts to the factors of their outputs.
WEIGHTINGS: dict[str, Callable[[Array], Array]] = {
    "identity": lambda scores: scores,
    "normalize": lambda scores: scores / scores.sum(-1, keepdims=True),
    "softmax": lambda scores: ops.softmax(scores, -1),
    "sigmoid": ops.sigmoid,
}


@dataclass(frozen=True)
class Projection:
    """One linear map of every expert."""

    matrices: Sequence[int]
    """Indices of inputs: one stack of all experts' matrices, or one matrix per expert."""
    biases: Sequence[int]
    """Likewise, or empty."""
    is_output_major: bool
    """Whether a matrix is [outputs, inputs]."""
    part: Part = "all"
    """Which outputs are this projection's, where the gate and up projections share their matrices."""

    def get_slice(self, output_count: int) -> slice:
        return {
            "all": slice(0, output_count, 1),
            "first_half": slice(0, output_count // 2, 1),
            "second_half": slice(output_count // 2, output_count, 1),
            "even": slice(0, output_count, 2),
            "odd": slice(1, output_count, 2),
        }[self.part]

    def apply(self, x: Array, inputs: Sequence[Array], expert: int) -> Array:
        matrix = inputs[self.matrices[0]][expert] if len(self.matrices) == 1 else inputs[self.matrices[expert]]
        y: Array = x @ (matrix.T if self.is_output_major else matrix)
        if self.biases:
            bias = inputs[self.biases[0]][expert] if len(self.biases) == 1 else inputs[self.biases[expert]]
            y = y + bias.ravel()
        return y[:, self.get_slice(y.shape[1])]


@dataclass(frozen=True)
class Activation:
    """`function(min(gate, limit)) * (clip(up, -limit, limit) + beta)`, or `function(up)` for experts without a gate."""

    function: str = "swish"
    alpha: float = 1.0
    beta: float = 0.0
    limit: float | None = None

    def apply(self, gate: Array | None, up: Array) -> Array:
        if gate is None:
            return self._apply_function(up)
        if self.limit is not None:
            gate, up = np.minimum(gate, self.limit), np.clip(up, -self.limit, self.limit)
        gated: Array = self._apply_function(gate) * (up + self.beta)
        return gated

    def _apply_function(self, x: Array) -> Array:
        return x * ops.sigmoid(self.alpha * x) if self.function == "swish" else ACTIVATIONS[self.function](x)


@dataclass(frozen=True)
class Routing:
    """What is proved about `indices` and `scores`. Every index is in [0, expert_count)."""

    expert_count: int
    k: int
    is_distinct: bool
    """Whether no token selects an expert twice."""
    has_all_scores: bool = False
    """Whether `scores` is [..., expert_count], and not [..., k]."""
    is_bounded: bool = False
    """Whether no score is negative or infinite."""


@dataclass(frozen=True)
class Experts:
    """The attributes of an MoE."""

    routing: Routing
    gate: Projection | None
    up: Projection
    down: Projection
    activation: Activation
    hidden_size: int
    intermediate_size: int
    """The two sizes select a lowering. Shapes come from the tensors, which are smaller during verification."""
    dispatch: Dispatch
    """Whether the original runs every expert, gathers weights per token, or gathers tokens per expert."""
    weighting: str = "identity"
    scales_input: bool = False
    """Whether a token's factor multiplies the input of an expert, and not its output."""
    zeroed_stage: Stage | None = None
    """The tensor of each unselected expert that a dense original multiplies by 0. A non-finite one gives NaN."""

    @classmethod
    def decode(cls, attrs: Attributes) -> Self:
        projections = {name: attrs.get(name) and Projection(**attrs[name]) for name in ("gate", "up", "down")}
        parts = {"routing": Routing(**attrs["routing"]), "activation": Activation(**attrs["activation"])}
        return cls(**{**attrs, **projections, **parts})

    def encode(self) -> Attributes:
        return asdict(self)

    def evaluate(self, inputs: Sequence[Array]) -> Array:
        x, routing = inputs[0].reshape(-1, inputs[0].shape[-1]), self.routing
        indices = inputs[1].reshape(-1, routing.k).astype(np.int64)
        if routing.has_all_scores:
            scores = np.take_along_axis(inputs[2].reshape(-1, routing.expert_count), indices, 1)
        else:
            scores = inputs[2].reshape(indices.shape)
        factors = WEIGHTINGS[self.weighting](scores)
        y = np.zeros(x.shape)
        for expert in sorted(set(indices.ravel().tolist())):
            tokens, slots = np.nonzero(indices == expert)
            factor = factors[tokens, slots, None]
            if self.scales_input:
                np.add.at(y, tokens, self._run_expert(x[tokens] * factor, inputs, expert))
            else:
                np.add.at(y, tokens, self._run_expert(x[tokens], inputs, expert) * factor)
        for expert in range(routing.expert_count) if self.zeroed_stage else ():
            tokens = np.flatnonzero((indices != expert).all(1))
            y[tokens] += self._run_expert(x[tokens], inputs, expert, self.zeroed_stage) * 0
        return y.reshape(inputs[0].shape)

    def _run_expert(self, x: Array, inputs: Sequence[Array], expert: int, zeroed_stage: Stage | None = None) -> Array:
        x = x * 0 if zeroed_stage == "input" else x
        gate = self.gate.apply(x, inputs, expert) if self.gate else None
        hidden = self.activation.apply(gate, self.up.apply(x, inputs, expert))
        return self.down.apply(hidden * 0 if zeroed_stage == "hidden" else hidden, inputs, expert)


def evaluate_experts(*inputs: Array, **attrs: object) -> Array:
    return Experts.decode(attrs).evaluate(inputs)
