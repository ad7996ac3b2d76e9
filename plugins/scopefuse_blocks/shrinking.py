"""Fused types whose shapes are tied to each other, and which therefore choose their own small test shapes."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from scopefuse import Array, Attributes, InputFactory, Op, Port, Region, Trials, generate_random_values

type Shapes = list[tuple[int, ...] | None]
type Inputs = list[Array | None]

_SCALES = (1.0, 30.0, 1e5, 1e-2, 1e-4, 1e-7)


def create_shrinking_op(
    name: str,
    evaluate: Callable[..., object],
    list_shapes: Callable[[Sequence[Port | None], Attributes], Shapes],
    constrain: Callable[[Inputs], None] = lambda inputs: None,
) -> Op:
    """Return a type that is verified, as its lowerings are, at the shapes that `list_shapes` gives its inputs.

    `constrain` edits random inputs into valid ones.
    """

    def draw_inputs(region: Region, attrs: Attributes) -> Iterator[Inputs]:
        shapes = list_shapes(region.inputs, attrs)
        for trial_index, scale in enumerate(_SCALES):
            inputs: Inputs = []
            for port, shape in zip(region.inputs, shapes, strict=True):
                values = generate_random_values(shape or (), trial_index * len(shapes) + len(inputs))
                inputs.append(_convert_values(values, port, scale) if port else None)
            constrain(inputs)
            # A tensor that fills several inputs has one value.
            yield list(map(dict(zip(region.inputs, inputs, strict=True)).get, region.inputs))

    def shrink(
        ports: Sequence[Port | None], attrs: Attributes, create: InputFactory
    ) -> tuple[list[Port | None], Attributes]:
        return [
            port and create(port, shape) for port, shape in zip(ports, list_shapes(ports, attrs), strict=True)
        ], attrs

    return Op(name, evaluate, check=Trials(name, evaluate, draw_inputs), shrink=shrink)


def _convert_values(values: Array, port: Port, scale: float) -> Array:
    return np.asarray(values * scale if "float" in str(port.dtype) else (values * 1e6 % 256).astype(str(port.dtype)))
