"""A transformer block with narrower heads, on which the lowering of a wide one can be verified."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from scopefuse import Attributes, InputFactory, Port, Size, require
from scopefuse_blocks.projections import compute_parameter_shape
from scopefuse_blocks.steps import Step

_NARROW_HEAD_SIZE = 8
_SIZE_ATTRIBUTES = ("shape", "sizes", "starts", "ends", "width")
_HEAD_COUNT_LETTERS = "hgf"
_PACKED_OPERANDS = {"matmul_nbits": [(1, 2, 3)], "QKVProjection": [(1, 7, 10), (2, 8, 11), (3, 9, 12)]}
"""The operand indices of each quantized weight, its scales and its zero points."""


def narrow_block(
    inputs: Sequence[Port | None], attrs: Attributes, create: InputFactory
) -> tuple[list[Port | None], Attributes]:
    """Divide every width by one factor, which keeps the sums and products among them. Head counts stay."""
    sizes: Mapping[str, int] = next(step for step in attrs["steps"] if step["op"] == "Attention")["attrs"]["sizes"]
    head_size = sizes.get("d", 0)
    factor = head_size // _NARROW_HEAD_SIZE
    require(factor > 1 and head_size % _NARROW_HEAD_SIZE == 0, f"heads of size {head_size} cannot be narrowed")
    counts = {sizes.get("h", 1), sizes.get("h", 1) * sizes.get("g", 1)}

    def narrow_size(size: Size) -> Size:
        is_width = isinstance(size, int) and size % factor == 0 and (size not in counts or size == head_size)
        return size // factor if isinstance(size, int) and is_width else size

    def narrow_attribute(value: Any) -> Any:
        if isinstance(value, list):
            return [narrow_size(size) for size in value]
        if isinstance(value, dict):
            return {key: size if key in _HEAD_COUNT_LETTERS else narrow_size(size) for key, size in value.items()}
        return value

    def narrow_step(step: Step) -> Step:
        narrowed = {name: narrow_attribute(step["attrs"][name]) for name in _SIZE_ATTRIBUTES if name in step["attrs"]}
        return {**step, "attrs": step["attrs"] | narrowed}

    shapes = {index: tuple(map(narrow_size, port.shape)) for index, port in enumerate(inputs) if port}
    for step in attrs["steps"]:
        shapes |= _narrow_packed_weights(step, inputs, narrow_size)
    ports = [create(port, shapes[index]) if port else None for index, port in enumerate(inputs)]
    return ports, attrs | {"steps": list(map(narrow_step, attrs["steps"]))}


def _narrow_packed_weights(
    step: Step, inputs: Sequence[Port | None], narrow_size: Callable[[Size], Size]
) -> dict[int, tuple[Size, ...]]:
    """Return the shapes of a step's quantized weights and their parameters, by input index. Blocks keep their size."""
    bits, block_size = step["attrs"].get("bits", 0), step["attrs"].get("block_size", 0)
    shapes: dict[int, tuple[Size, ...]] = {}
    for operand_indices in _PACKED_OPERANDS.get(step["op"], ()) if bits else ():
        references = [step["inputs"][index] for index in operand_indices if index < len(step["inputs"])]
        ports = [(index, port) for index in references if isinstance(index, int) and (port := inputs[index])]
        require(len(ports) == len(references) - references.count(None), "the block computes its quantized weights")
        (weight_index, weight), *parameters = ports
        width = cast("int", narrow_size(weight.get_static_size(0)))
        block_count = -(-cast("int", narrow_size(weight.get_static_size(1) * block_size)) // block_size)
        shapes[weight_index] = (width, block_count, *weight.shape[2:])
        shapes |= {index: compute_parameter_shape(port, width, block_count, bits) for index, port in parameters}
    return shapes
