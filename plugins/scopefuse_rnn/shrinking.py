"""A small layer with the structure of a given one, on which its lowering is verified.

At full size, verification would copy the weights, and a long recurrence with random weights amplifies rounding errors.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from scopefuse import Attributes, InputFactory, Port, Size, resolve_dim
from scopefuse_rnn.description import Block, Direction, Layer, State, Steps, Values, Weight

_MAX_STEP_COUNT = 4


def _shrink_size(size: int) -> int:
    return size if size < 8 else 3 + size % 5


def _get_step_count(steps: Steps) -> Size:
    shape = steps.inputs[0].facts.shape
    return shape[steps.time_axis] if shape and steps.time_axis is not None else len(steps.inputs)


def shrink_layer(
    inputs: Sequence[Port | None], attrs: Attributes, create_input: InputFactory
) -> tuple[list[Port], Attributes]:
    """Return the inputs and attributes of the small layer. Each block of a weight gets an input of its own."""

    @cache
    def shrink_input(port: Port, time_axis: int | None = None) -> Port:
        if port.facts.shape is None:
            return create_input(port, None)
        shape: list[Size] = [_shrink_size(size) if isinstance(size, int) else size for size in port.shape]
        if time_axis is not None and isinstance(step_count := port.shape[time_axis], int):
            shape[time_axis] = min(step_count, _MAX_STEP_COUNT)
        elif time_axis is not None and resolve_dim(shape[time_axis]) != resolve_dim(x_step_count):
            # A mask may be longer than x, but not shorter.
            shape[time_axis] += min(x_step_count, _MAX_STEP_COUNT) if isinstance(x_step_count, int) else x_step_count
        return create_input(port, tuple(shape))

    def shrink_steps(steps: Steps) -> Steps:
        ports = tuple(shrink_input(port, steps.time_axis) for port in steps.inputs[:_MAX_STEP_COUNT])
        return Steps(ports, steps.time_axis)

    def shrink_weight(weight: Weight) -> Weight:
        shape = tuple(map(_shrink_size, weight.shape))
        if isinstance(weight, Values):
            return Values.from_array(weight.array[tuple(map(slice, shape))])
        start = tuple(min(index, 1) for index in weight.start)
        stop = tuple(
            min(low, 1) + _shrink_size(high - low) for low, high in zip(weight.start, weight.stop, strict=True)
        )
        return Block(create_input(weight.input, stop), start, stop, shape, weight.transposed)

    def shrink_direction(direction: Direction) -> Direction:
        return Direction(
            tuple(cell.map(shrink_weight) for cell in direction.cells),
            tuple(State(*(port and shrink_input(port) for port in (state.h, state.c))) for state in direction.initial),
            direction.reverse,
            direction.lengths and shrink_input(direction.lengths),
            direction.mask and shrink_steps(direction.mask),
        )

    layer = Layer.decode(inputs, attrs)
    x_step_count = _get_step_count(layer.x)
    steps = [max(-_MAX_STEP_COUNT, min(output.step, _MAX_STEP_COUNT - 1)) for output in layer.outputs]
    outputs = tuple(replace(output, step=step) for output, step in zip(layer.outputs, steps, strict=True))
    return Layer(shrink_steps(layer.x), tuple(map(shrink_direction, layer.directions)), outputs, layer.dtype).encode()
