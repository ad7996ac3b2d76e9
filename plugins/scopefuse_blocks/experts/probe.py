"""Running an expert block on shrunken weights."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import count

import numpy as np

from scopefuse import (
    Array,
    Dim,
    Interpreter,
    Node,
    Port,
    Refusal,
    Region,
    Size,
    Trials,
    breadth_first,
    find_value_consumers,
    generate_random_values,
    require,
    resolve_dim,
)
from scopefuse_blocks.experts.definition import FIRST_WEIGHT_INDEX, Routing
from scopefuse_blocks.experts.routing import count_elements, is_float, list_value_consumers

_MAX_ELEMENT_COUNT = 1 << 24


class Probe:
    """A block whose hidden and intermediate sizes are replaced by small ones, in its tensors and in its integers.

    The known tensors that it reads are further inputs of `region`, so that they can take those sizes.
    """

    def __init__(self, region: Region, routing: Routing, hidden_size: int, intermediate_size: int) -> None:
        self._inputs = [port for port in region.inputs if port]
        self._literals = [port for port in region.live_ins if port.facts.known and port not in self._inputs]
        self.routing = routing
        self.region = Region(region.members, [*self._inputs, *self._literals], region.outputs)
        self.interpreter = Interpreter(self.region)
        self.shrunk_sizes = self._choose_sizes(hidden_size, intermediate_size)
        self._seeds = count()
        dims = (resolve_dim(size) for port in self._inputs[:FIRST_WEIGHT_INDEX] for size in port.shape)
        self._symbols = sorted({symbol for size in dims if isinstance(size, Dim) for symbol in size.symbols})
        self.min_token_count = 1
        """Above 1 if the block fails unless every expert has a token, as a traced loop over the used experts does."""
        try:
            self.run(self.create_inputs(1))
        except Refusal:
            self.min_token_count = math.ceil(routing.expert_count / routing.k)

    @property
    def dynamic_dim_count(self) -> int:
        return len(self._symbols)

    def create_inputs(self, token_count: int = 6, first_expert: int = 0, long_dim: int | None = None) -> list[Array]:
        """Return random inputs with at least `token_count` tokens, unless their number is static.

        The dynamic dimension `long_dim` has that size by itself. The tokens select the experts in turn, from
        `first_expert` on.
        """
        token_count = max(token_count, self.min_token_count)
        sizes = dict.fromkeys(self._symbols, min(token_count, 2))
        if long_dim is not None:
            sizes[self._symbols[long_dim]] = token_count
        elif self._symbols and token_count > 1:
            sizes[self._symbols[-1]] = max(3, math.ceil(token_count / 2 ** (len(sizes) - 1)))

        def get_size(size: Size) -> int:
            if isinstance(size := resolve_dim(size), int):
                return self.shrunk_sizes.get(size, size)
            require(sizes.keys() >= set(size.symbols), f"the block reads the unrelated dimension {size}")
            value = size.substitute(sizes.__getitem__)
            assert isinstance(value, int)
            return value

        shapes = [tuple(map(get_size, port.shape)) for port in self._inputs]
        require(all(map(all, shapes)), "an input of the experts is empty")
        reason = "the weights are too large to verify, and a size that equals a number of tokens cannot shrink"
        require(sum(map(math.prod, shapes)) <= _MAX_ELEMENT_COUNT, reason, at=self._inputs[-1].node)
        arrays = list(map(self.generate_values, shapes))
        indices = (np.arange(arrays[1].size) + first_expert) % self.routing.expert_count
        arrays[1] = indices.reshape(arrays[1].shape).astype(self._inputs[1].dtype)
        return [*arrays, *(_create_literal(port, get_size) for port in self._literals)]

    def generate_values(self, shape: tuple[int, ...]) -> Array:
        return generate_random_values(shape, next(self._seeds))

    def run(self, inputs: Sequence[Array]) -> Array:
        return self.interpreter.run(inputs)[0]

    @cached_property
    def value_nodes(self) -> set[Node]:
        """The members whose values depend on x or on the scores, and not on the indices alone."""
        starts = [*find_value_consumers(self._inputs[0]), *find_value_consumers(self._inputs[2])]
        return set(breadth_first(starts, list_value_consumers, enter=self.region.members.__contains__))

    def _choose_sizes(self, hidden_size: int, intermediate_size: int) -> dict[int, int]:
        """Integers are replaced by their value, so a size that could be an index or a token count is kept."""
        expert_count, k = self.routing.expert_count, self.routing.k
        token_count = count_elements(self._inputs[1]) // k
        counts = {*range(expert_count + 2), *self._inputs[0].shape[:-1]}
        counts |= {token_count, token_count * k, token_count * expert_count}
        used = {size for node in self.region.members for port in node.outputs for size in port.facts.shape or ()}
        # The sizes of a group keep their ratios, which are its values.
        groups = [{intermediate_size: 1, 2 * intermediate_size: 2}]
        if hidden_size not in groups[0]:
            groups.append({hidden_size: 1})
        sizes: dict[int, int] = {}
        for ratios in groups:
            excluded = {*used, *sizes.values(), hidden_size, *groups[0]}
            unit = next(size for size in count(5) if excluded.isdisjoint(size * ratio for ratio in ratios.values()))
            if counts.isdisjoint(ratios) and unit < min(ratios):
                sizes |= {sign * size: sign * unit * ratio for size, ratio in ratios.items() for sign in (1, -1)}
        return sizes


def _create_literal(port: Port, get_size: Callable[[Size], int]) -> Array:
    dtype, value = np.float64 if is_float(port) else port.dtype, port.facts.value
    if value is None or (is_float(port) and port.facts.fill is not None):
        shape = list(map(get_size, port.shape))
        Trials.check_input_size([max(size, 1) for size in shape], port)
        return np.full(shape, port.facts.fill, dtype)
    elements = [get_size(each) if type(each) in (int, Dim) else each for each in value.ravel().tolist()]
    return np.array(elements, dtype).reshape(value.shape)


def list_constants(node: Node) -> list[float]:
    """Return the finite scalar operands and float attributes of `node`."""
    values = [*(port.facts.number for port in node.operands), *node.arguments.values()]
    return [value for value in values if isinstance(value, float) and math.isfinite(value)]
