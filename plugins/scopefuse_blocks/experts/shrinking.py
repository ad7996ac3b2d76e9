"""A few small experts with the structure of the given ones, on which a lowering is verified."""

from collections.abc import Sequence
from dataclasses import replace

from scopefuse import Attributes, InputFactory, Port, Size
from scopefuse_blocks.experts.definition import Experts, Projection

_MAX_K = 3
_MAX_STATIC_SIZE = 3
# The CUDA kernel takes no smaller ones.
_HIDDEN_SIZE = 16
_INTERMEDIATE_SIZE = 24


def shrink_experts(
    inputs: Sequence[Port | None], attrs: Attributes, create_input: InputFactory
) -> tuple[list[Port], Attributes]:
    experts, ports = Experts.decode(attrs), [port for port in inputs if port]
    k = min(experts.routing.k, _MAX_K)
    expert_count = min(experts.routing.expert_count, k + 2)
    token_shape = [min(size, _MAX_STATIC_SIZE) if isinstance(size, int) else size for size in ports[0].shape[:-1]]
    token_count: Size = 1
    for size in token_shape:
        token_count = token_count * size

    def create_per_token(port: Port, width: int) -> Port:
        return create_input(port, (*token_shape, width) if port.rank == ports[0].rank else (token_count, width))

    score_count = expert_count if experts.routing.has_all_scores else k
    small = [create_per_token(port, width) for port, width in zip(ports, (_HIDDEN_SIZE, k, score_count), strict=False)]

    def create_weights(indices: Sequence[int], shape: tuple[int, ...]) -> list[int]:
        stack_shape = (expert_count,) if len(indices) == 1 else ()
        start = len(small)
        small.extend(create_input(ports[index], (*stack_shape, *shape)) for index in indices[:expert_count])
        return list(range(start, len(small)))

    def shrink_projection(projection: Projection, input_size: int, output_size: int) -> Projection:
        output_size *= 1 if projection.part == "all" else 2
        shape = (output_size, input_size) if projection.is_output_major else (input_size, output_size)
        matrices, biases = create_weights(projection.matrices, shape), create_weights(projection.biases, (output_size,))
        return replace(projection, matrices=matrices, biases=biases)

    up, gate = shrink_projection(experts.up, _HIDDEN_SIZE, _INTERMEDIATE_SIZE), experts.gate
    if gate:
        is_packed = gate.part != "all"
        gate = replace(up, part=gate.part) if is_packed else shrink_projection(gate, _HIDDEN_SIZE, _INTERMEDIATE_SIZE)
    down = shrink_projection(experts.down, _INTERMEDIATE_SIZE, _HIDDEN_SIZE)
    routing = replace(experts.routing, expert_count=expert_count, k=k)
    return small, replace(experts, routing=routing, gate=gate, up=up, down=down).encode()
