"""The inputs of an MoE in the shapes that its lowerings need."""

import math
import operator
from collections.abc import Sequence
from functools import partial

import numpy as np

from scopefuse import Array, OnnxBuilder, Port, require
from scopefuse_blocks.experts.definition import FIRST_WEIGHT_INDEX, Experts, Projection, Routing
from scopefuse_blocks.experts.overflow import emit_is_bounded

type Tokens = tuple[Port, Port, Port]


class Operands:
    """Flattens the token axes of the inputs on request, and declares what `experts.routing` proves about them."""

    def __init__(self, b: OnnxBuilder, inputs: Sequence[Port], experts: Experts) -> None:
        self._b = b
        self._inputs = inputs
        self._experts = experts
        self._copy_count: Port | None = None
        self.x = inputs[0]
        expert_count, k = experts.routing.expert_count, experts.routing.k
        saves_work = experts.dispatch != "dense" or 4 * k <= 3 * expert_count
        require(saves_work, f"each token selects {k} of {expert_count} experts, so there is little to skip")
        for port in inputs[FIRST_WEIGHT_INDEX:]:
            require(b.is_foldable(port), f"the weight {port} is not a constant", at=port.node)
            require(port.dtype == self.x.dtype, f"the weight {port} is {port.dtype}, and the input is {self.x.dtype}")
        b.constrain_input(inputs[1], partial(_constrain_indices, experts.routing))
        if experts.routing.is_bounded:
            b.constrain_input(inputs[2], lambda scores: np.where(np.isinf(scores), 1.0, np.abs(scores)))

    def emit_tokens(self) -> Tokens:
        """Return x as [rows, hidden], and the int64 indices and the factors of each row's experts as [rows, k].

        There is a row per token. Where a dense original may give NaN, copies of all tokens follow, which select the
        remaining experts with the factor 0. The weights stay outside the If, whose branches would each pack them.
        """
        b, routing = self._b, self._experts.routing
        rows = self._flatten(self.x, self.x.shape[-1])
        indices = b.cast(self._flatten(self._inputs[1], routing.k), "int64")
        factors = self._emit_factors(indices)
        if not self._experts.zeroed_stage:
            return rows, indices, factors
        require(routing.is_distinct, "the original runs the unselected experts too, and their number varies")
        unselected_count = routing.expert_count - routing.k
        max_copy_count = math.ceil(unselected_count / routing.k)
        is_bounded = emit_is_bounded(b, self._inputs, self._experts)
        self._copy_count = b.op("Where", is_bounded, [1], [1 + max_copy_count], since=9)
        repeats = b.sizes([self._copy_count, 1])

        def emit_copies() -> list[Port]:
            token_count = b.size(indices, 0)
            zeros = b.expand(b.constant(np.zeros((1, routing.expert_count), "int64")), [token_count, 1])
            is_selected = b.op("ScatterElements", zeros, indices, b.op("Add", indices, 1), axis=1, since=11)
            unselected = b.node("TopK", is_selected, [unselected_count], largest=0, outputs=2, since=11).outputs[1]
            columns = np.arange(max_copy_count * routing.k).reshape(-1, routing.k) % unselected_count
            copies = b.op(
                "Reshape", b.transpose(b.op("Gather", unselected, columns, axis=1), [1, 0, 2]), [-1, routing.k]
            )
            zero_factors = b.op("Expand", b.constant(0, factors.dtype), b.op("Shape", copies))
            parts = (indices, copies), (factors, zero_factors)
            return [b.op("Tile", rows, repeats), *(b.op("Concat", *pair, axis=0) for pair in parts)]

        rows, indices, factors = b.emit_if(is_bounded, lambda: [rows, indices, factors], emit_copies)
        return rows, indices, factors

    def _emit_factors(self, indices: Port) -> Port:
        b, routing = self._b, self._experts.routing
        scores = self._flatten(self._inputs[2], routing.expert_count if routing.has_all_scores else routing.k)
        if routing.has_all_scores:
            scores = b.op("GatherElements", scores, indices, axis=1)
        match self._experts.weighting:
            case "normalize":
                return b.op("Div", scores, b.reduce("ReduceSum", scores, [1]))
            case "softmax":
                return b.op("Softmax", scores, axis=1)
            case "sigmoid":
                return b.op("Sigmoid", scores)
        return scores

    def restore_shape(self, rows: Port) -> Port:
        """Return the sum of each token's `rows`, in the shape of x."""
        b, options = self._b, {"allowzero": 1} if self._b.opset >= 14 else {}
        if self._copy_count:
            copies = b.op("Reshape", rows, b.sizes([self._copy_count, b.op("Shape", self.x)]), **options)
            return b.reduce("ReduceSum", copies, [0], keepdims=False)
        return rows if self.x.rank == 2 else b.op("Reshape", rows, b.op("Shape", self.x), **options)

    def fold_expert(self, projection: Projection, expert: int) -> tuple[Port, Port | None]:
        """Return one expert's matrix and bias, as the file lays them out."""

        def select(indices: Sequence[int]) -> Port:
            if len(indices) > 1:
                return self._inputs[indices[expert]]
            return self._b.fold(operator.getitem, self._inputs[indices[0]], expert)

        return select(projection.matrices), select(projection.biases) if projection.biases else None

    def fold_stack(self, projection: Projection, *, is_whole: bool = False) -> tuple[Port, Port | None]:
        """Return the matrices as [experts, outputs, inputs] and the biases as [experts, outputs].

        They hold only the projection's own part, unless `is_whole`.
        """
        b, expert_count = self._b, self._experts.routing.expert_count

        def stack(indices: Sequence[int]) -> Port:
            ports = [self._inputs[index] for index in indices]
            return ports[0] if len(ports) == 1 else b.fold(np.stack, ports)

        matrices, biases = stack(projection.matrices), stack(projection.biases) if projection.biases else None
        if not projection.is_output_major:
            matrices = b.fold(np.transpose, matrices, (0, 2, 1))
        if biases and biases.rank != 2:
            biases = b.fold(np.reshape, biases, (expert_count, -1))
        if is_whole or projection.part == "all":
            return matrices, biases
        index = (slice(None), projection.get_slice(matrices.get_static_size(1)))
        return b.fold(operator.getitem, matrices, index), biases and b.fold(operator.getitem, biases, index)

    def _flatten(self, port: Port, width: object) -> Port:
        is_flat = port.rank == 2 and port.shape[1] == width
        return port if is_flat else self._b.op("Reshape", port, [-1, width])


def _constrain_indices(routing: Routing, indices: Array) -> Array:
    rows = np.abs(indices.reshape(-1, routing.k))
    if routing.is_distinct:
        rows = rows.sum(1, keepdims=True) - np.arange(routing.k)
    return np.asarray(rows % routing.expert_count, indices.dtype).reshape(indices.shape)
