"""Finding the attributes of an expert block, by comparing its values with those of each candidate."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import permutations, product

import numpy as np

from scopefuse import Array, Port, Refusal, is_within_tolerance, require
from scopefuse_blocks.experts.definition import FUNCTIONS, WEIGHTINGS, Activation, Experts, Part, Projection
from scopefuse_blocks.experts.linears import Linear
from scopefuse_blocks.experts.overflow import find_zeroed_stage
from scopefuse_blocks.experts.probe import Probe, list_constants
from scopefuse_blocks.experts.search import Block
from scopefuse_nn.activations import SIGMOID_GELU_SLOPE

_PACKINGS: list[tuple[Part, Part]] = [
    ("first_half", "second_half"),
    ("even", "odd"),
    ("second_half", "first_half"),
    ("odd", "even"),
]
_SATURATING_SCORE = 1e4
_MAX_CONSTANT_COUNT = 3


class Identifier:
    """Proposes attributes. Only the verifier decides whether they are right."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self._routing = block.routing
        self._output = block.region.outputs[0]
        self._ports = [port for port in block.region.inputs if port]
        self._input_indices = {port: index for index, port in enumerate(self._ports)}
        require(len(block.up_groups) <= 2, "the experts have different structures", at=block.up_groups[-1][0].node)
        self._ups = [self._create_projection(linears) for linears in block.up_groups]
        self._down = self._create_projection(block.downs)
        hidden_size, (rows, columns) = self._ports[0].shape[-1], self._get_matrix_shape(self._down)
        reason = f"the experts' last matrices are {rows}x{columns}, and their input has {hidden_size} channels"
        require(hidden_size in (rows, columns), reason, at=self._output.node)
        self._hidden_size, self._intermediate_size = (rows, columns) if rows == hidden_size else (columns, rows)
        self._probe = Probe(block.region, block.routing, self._hidden_size, self._intermediate_size)

    def find_attributes(self) -> Experts:
        # With equal experts, the order of their matrices does not matter yet.
        inputs, limit = self._create_uniform_inputs(), max(self._list_limits(), default=1.0)
        experts = self._find_match(self._list_candidates(), inputs, [inputs[0] * 3 * limit, *inputs[1:]])
        for projection in (*self._ups, self._down):
            if len(projection.matrices) > 1:
                experts = self._sort_matrices(experts, projection)
        # Weightings that sum to 1 differ only on experts that differ.
        weightings = (replace(experts, weighting=name) for name in WEIGHTINGS)
        experts = self._find_match(weightings, self._probe.create_inputs())
        return replace(experts, zeroed_stage=find_zeroed_stage(self._probe, experts))

    def _create_projection(self, linears: Sequence[Linear]) -> Projection:
        expert_count, node = self._routing.expert_count, linears[0].node
        biases: dict[Port, Port | None] = {}
        for linear in linears:
            biases |= zip(linear.matrices, [*linear.biases, *[None] * len(linear.matrices)], strict=False)
        shape = next(iter(biases)).shape
        is_stack = len(biases) == 1 and len(shape) == 3 and shape[0] == expert_count
        is_list = len(biases) == expert_count and len(shape) == 2 and all(port.shape == shape for port in biases)
        reason = f"{len(biases)} weights of shape {list(shape)} are not the matrices of {expert_count} experts"
        require(is_stack or is_list, reason, at=node)
        bias_ports = [port for port in biases.values() if port]
        require(len(bias_ports) in (0, len(biases)), "only some experts have a bias", at=node)
        if is_stack and bias_ports:
            require(bias_ports[0].shape[0] == expert_count, f"{bias_ports[0]} is not a bias per expert", at=node)
        matrices = [self._input_indices[port] for port in biases]
        return Projection(matrices, [self._input_indices[port] for port in bias_ports], is_output_major=False)

    def _get_matrix_shape(self, projection: Projection) -> tuple[int, int]:
        port = self._ports[projection.matrices[0]]
        return port.get_static_size(-2), port.get_static_size(-1)

    def _list_orientations(self, projection: Projection, input_size: int, output_size: int) -> list[Projection]:
        shapes = {False: (input_size, output_size), True: (output_size, input_size)}
        matches = [key for key, shape in shapes.items() if shape == self._get_matrix_shape(projection)]
        return [replace(projection, is_output_major=key) for key in matches]

    def _list_first_layers(self) -> Iterator[tuple[Projection | None, Projection]]:
        """Yield the gate and up projections that the shapes allow."""
        hidden_size, intermediate_size = self._hidden_size, self._intermediate_size
        options = [self._list_orientations(each, hidden_size, intermediate_size) for each in self._ups]
        if len(options) == 2:
            for gates, ups in permutations(options):
                yield from product(gates, ups)
            return
        yield from product([None], options[0])
        packed_options = self._list_orientations(self._ups[0], hidden_size, 2 * intermediate_size)
        for packed, parts in product(packed_options, _PACKINGS):
            yield replace(packed, part=parts[0]), replace(packed, part=parts[1])

    def _list_constants(self, *ops: str) -> list[float]:
        nodes = (node for node in self._probe.value_nodes if node.op in ops)
        return sorted({number for node in nodes for number in list_constants(node)})[-_MAX_CONSTANT_COUNT:]

    def _list_limits(self) -> list[float]:
        return [limit for limit in self._list_constants("clip", "minimum") if limit > 0]

    def _list_activations(self) -> list[Activation]:
        alphas = dict.fromkeys([1.0, *self._list_constants("mul"), SIGMOID_GELU_SLOPE])
        functions = [*product(["swish"], alphas), *product(FUNCTIONS, [1.0])]
        options = product([None, *self._list_limits()], [0.0, *self._list_constants("add")], functions)
        return [Activation(function, alpha, beta, limit) for limit, beta, (function, alpha) in options]

    def _list_candidates(self) -> Iterator[Experts]:
        sizes, dispatch = (self._hidden_size, self._intermediate_size), self._block.dispatch
        first_layers, downs = list(self._list_first_layers()), self._list_orientations(self._down, *sizes[::-1])
        shapes = " and ".join("x".join(map(str, self._get_matrix_shape(each))) for each in (*self._ups, self._down))
        require(first_layers, f"matrices of {shapes} are not those of an MLP", at=self._output.node)
        options = product((False, True), WEIGHTINGS, self._list_activations(), first_layers, downs)
        for scales_input, weighting, activation, (gate, up), down in options:
            yield Experts(self._routing, gate, up, down, activation, *sizes, dispatch, weighting, scales_input)

    def _find_match(self, candidates: Iterator[Experts], *cases: list[Array]) -> Experts:
        """Return the first candidate that gives the block's values in each case, on the first two tokens."""
        samples = []
        for inputs in cases:
            token_count = inputs[1].size // self._routing.k
            y, *rows = (array.reshape(token_count, -1)[:2] for array in (self._probe.run(inputs), *inputs[:3]))
            samples.append((y, [*rows, *inputs[3:]]))
        with np.errstate(all="ignore"):
            for experts in candidates:
                if all(is_within_tolerance(y, experts.evaluate(inputs), self._output) for y, inputs in samples):
                    return experts
        raise Refusal("no activation, weight layout and weighting gives the block's values", at=self._output.node)

    def _create_uniform_inputs(self, varied: Projection | None = None) -> list[Array]:
        """Return inputs with one value for all matrices of each projection but `varied`, and for its biases."""
        inputs = self._probe.create_inputs()
        for projection in (*self._ups, self._down):
            for group in (projection.biases,) if projection is varied else (projection.matrices, projection.biases):
                for index in group:
                    inputs[index] = inputs[group[0]]
        return inputs

    def _sort_matrices(self, experts: Experts, projection: Projection) -> Experts:
        """Return `experts` with the matrices of `projection` in the order of the experts that use them."""
        expert_count, k = self._routing.expert_count, self._routing.k
        uniform = self._create_uniform_inputs(projection)[: len(self._ports)]
        actual, expected = list[Array](), list[Array]()
        while len(actual) < expert_count:
            # Each token has the same values, and only its first expert contributes.
            inputs = self._probe.create_inputs(expert_count)
            tokens = np.arange(inputs[1].size // k)[:, None] + len(actual)
            indices = (tokens + np.arange(k)) % expert_count
            is_first = np.arange(expert_count) == indices[:, :1] if self._routing.has_all_scores else np.arange(k) == 0
            scores = np.where(is_first, _SATURATING_SCORE, -_SATURATING_SCORE * (experts.weighting == "sigmoid"))
            inputs[0] = np.resize(uniform[0].ravel()[: uniform[0].shape[-1]], inputs[0].shape)
            inputs[1] = indices.reshape(inputs[1].shape).astype(inputs[1].dtype)
            inputs[2] = np.resize(scores, inputs[2].shape)
            inputs[3 : len(uniform)] = uniform[3:]
            actual += list(self._probe.run(inputs).reshape(len(tokens), -1))
            expected += list(experts.evaluate(inputs).reshape(len(tokens), -1))
        order = [int(np.abs(np.array(expected[:expert_count]) - row).sum(1).argmin()) for row in actual[:expert_count]]
        matrices = [projection.matrices[index] for index in order]
        biases = [projection.biases[index] for index in order] if projection.biases else []

        def reorder(each: Projection) -> Projection:
            return replace(each, matrices=matrices, biases=biases) if each.matrices == projection.matrices else each

        gate = experts.gate and reorder(experts.gate)
        return replace(experts, gate=gate, up=reorder(experts.up), down=reorder(experts.down))
