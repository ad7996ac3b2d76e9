"""ResizeToRange: resize an image so that its sides fall in a range, keeping its aspect ratio."""

from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from scopefuse import (
    Array,
    Attributes,
    FusionScopesResult,
    Interpreter,
    Node,
    OpCategory,
    Port,
    Region,
    ScopeGraph,
    Trials,
    downstream,
    enclose,
    find_first_verified,
    is_data_movement,
    is_literal,
    require,
    trace_producers,
)
from scopefuse.loops import Loop
from scopefuse.ops import Alignment, resize_linear
from scopefuse_detection import kernels, search
from scopefuse_detection.map_loops import BatchMappedPass, define_batched_op

_RESIZES = ("resize", "resize_image")
_MAX_ASPECT_RATIO = 64
_MAX_TIE_SIDE = 400


def resize_to_range(
    image: Array,
    *,
    min_dimension: int,
    max_dimension: int,
    alignment: Alignment = "asymmetric",
    rounding: Literal["half_even", "half_up"] = "half_even",
    pad_values: Sequence[float] | None = None,
    channels_last: bool = True,
    outputs: Sequence[Literal["image", "shape"]] = ("image",),
) -> list[Array]:
    """Scale the short side to `min_dimension`, or less if the long one would pass `max_dimension`.

    With `pad_values`, one per channel, the result is padded to a square. Its shape before that is the second output.
    """
    axes = _get_spatial_axes(channels_last)
    sides = np.array([image.shape[axis] for axis in axes])
    scale = min(min_dimension / sides.min(), max_dimension / sides.max())
    sizes = (np.rint(sides * scale) if rounding == "half_even" else np.floor(sides * scale + 0.5)).astype(int)
    resized = padded = resize_linear(image, dict(zip(axes, sizes, strict=True)), alignment)
    if pad_values is not None:
        shape = list(resized.shape)
        shape[axes[0]] = shape[axes[1]] = max_dimension
        padded = np.zeros(shape) + np.reshape(pad_values, -1 if channels_last else (-1, 1, 1))
        padded[tuple(map(slice, resized.shape))] = resized
    return [{"image": padded, "shape": np.array(resized.shape[-3:])}[name] for name in outputs]


def _get_spatial_axes(channels_last: bool) -> tuple[int, int]:
    return (-3, -2) if channels_last else (-2, -1)


def _generate_image(port: Port, channels_last: bool, height: int, width: int) -> Array:
    shape = [size if isinstance(size, int) else 2 for size in port.shape]
    for axis, side in zip(_get_spatial_axes(channels_last), (height, width), strict=True):
        require(not isinstance(port.shape[axis], int), "a static image size determines no range", at=port.node)
        shape[axis] = side
    pixels = np.random.default_rng(height).uniform(-50, 255, Trials.check_input_size(shape, port))
    return pixels if search.is_float(port) else np.abs(pixels).astype(np.int64)


def _generate_inputs(region: Region, attrs: Attributes) -> Iterator[list[Array]]:
    """Yield wide and tall images that reach each limit, with scaled sides just under, over and at a half."""
    low, high = attrs["min_dimension"], attrs["max_dimension"]
    fractions = {short: min(low * (short + 1) / short, high) % 1 for short in range(5, 64)}
    under, over = (min(fractions, key=lambda short: abs(fractions[short] - target)) for target in (0.3, 0.7))
    wide = 8 << (high // low).bit_length()
    sizes = [(under, under + 1), (over + 1, over), (7, wide), (wide, 5)]
    # Only a scale that is exact in binary gives a rounding tie in every precision.
    if (tie_side := 2 * (low & -low)) <= _MAX_TIE_SIDE:
        sizes += [(tie_side, tie_side + 1), (tie_side + 3, tie_side)]
    assert region.inputs[0]
    for height, width in sizes:
        yield [_generate_image(region.inputs[0], attrs["channels_last"], height, width)]


_TRIALS = Trials("ResizeToRange", resize_to_range, _generate_inputs)


def _find_resizes(node: Node) -> list[Node]:
    """Return `node` if it resizes to a size computed at run time, or the nodes in its branches that do."""
    if node.op == "if":
        return [resize for body in node.bodies for inner in body for resize in _find_resizes(inner)]
    return [node] if node.op in _RESIZES and not all(is_literal(port) for port in node.inputs[1:] if port) else []


def _is_image(port: Port) -> bool:
    return port.facts.shape is not None and port.rank in (3, 4)


def _find_source_images(anchor: Node) -> list[Port]:
    """Return the tensors that may have the same pixels as the input of `anchor`, earliest first."""
    image = next(filter(_is_image, filter(None, anchor.inputs)), None)
    chain = trace_producers(image, lambda node: node.op == "switch" or is_data_movement(node)) if image else []
    return [port for port in reversed(chain) if _is_image(port) and port.node.op != "switch"]


def _is_traversable(node: Node, reached: set[Port]) -> bool:
    """Return whether `node` only measures, moves, resizes or pads tensors derived from the image."""
    is_available = [port in reached or is_literal(port) for port in node.inputs if port]
    if node.op == "merge" or not all(is_available):
        return node.op == "merge" and all(port in reached or port.facts.known for port in node.operands)
    is_size_arithmetic = node.kind in (OpCategory.ELEMENTWISE, OpCategory.REDUCE) and all(
        map(search.is_small_tensor, node.operands)
    )
    return is_size_arithmetic or is_data_movement(node) or node.op in ("shape", "switch", "if", *_RESIZES)


class ResizeToRange(BatchMappedPass):
    """Resize an image, keeping its aspect ratio, so that its sides fall in a range."""

    ops = [define_batched_op(_TRIALS.op)]

    def can_match_body(self, loop: Loop) -> bool:
        return any(map(_find_resizes, loop.inside))

    def find_unmapped(self, graph: ScopeGraph, fused_names: set[str]) -> Iterator[FusionScopesResult]:
        for anchor in graph.find(*_RESIZES, "if"):
            if anchor.name not in fused_names and _find_resizes(anchor):
                with graph.attempt(anchor):
                    if regions := list(self._enumerate_regions(anchor, graph)):
                        yield find_first_verified(self.create_result, zip(regions))

    def _enumerate_regions(self, anchor: Node, graph: ScopeGraph) -> Iterator[Region]:
        for image in _find_source_images(anchor):
            nodes = downstream([image], _is_traversable)
            if anchor not in nodes or not any(node.op in ("if", "div") for node in nodes):
                continue
            context = graph.frames.get_context(image)
            ports = [port for node in nodes for port in node.outputs if graph.frames.get_context(port) == context]
            min_index = anchor.topological_index
            outputs = [p for p in ports if p.node.topological_index >= min_index and p.node.op != "identity"]
            shapes = [port for port in ports if port.facts.shape == (3,) and not search.is_float(port)]
            for output in reversed([port for port in outputs if search.is_float(port) and _is_image(port)]):
                region = enclose([image], [output], graph.frames)
                for shape in shapes:
                    if any(n not in region.members and n.op != "strided_slice" for n in shape.consumers):
                        yield enclose([image], [output, shape], graph.frames)
                yield region

    def match_region(self, region: Region) -> tuple[Region, Attributes]:
        region = Region(region.members, region.inputs, sorted(region.outputs, key=_is_image, reverse=True))
        image, names = region.inputs[0], ["image" if _is_image(port) else "shape" for port in region.outputs]
        matches_signature = image and len(region.inputs) == 1 and _is_image(image) and names.count("image") == 1
        require(matches_signature, "the region does not map one image to one image", at=region.outputs[0].node)
        solved = {**_solve_attributes(region, region.outputs[0]), "outputs": names}
        solved["rounding"] = "half_even" if any(map(_contains_round, region.members)) else "half_up"
        candidates = ({**solved, "alignment": alignment} for alignment in kernels.ALIGNMENTS)
        return region, search.select_attributes(_TRIALS, region, candidates)


def _contains_round(node: Node) -> bool:
    return node.op == "round" or any(_contains_round(inner) for body in node.bodies for inner in body)


def _solve_attributes(region: Region, output: Port) -> Attributes:
    """A square image reveals the lower limit; an elongated one reveals the upper limit and the padding values."""
    image = region.inputs[0]
    assert image
    channels_last = isinstance(image.shape[-1], int) or not isinstance(image.shape[-3], int)
    resizes = [resize for node in region.members for resize in _find_resizes(node)]

    def run(height: int, width: int) -> tuple[int, Array]:
        values = Interpreter(region).trace([_generate_image(image, channels_last, height, width)])
        executed = [node for node in resizes if node.output in values]
        require(len(executed) == 1 and output in values, "the image is not resized exactly once", at=output.node)
        input_shape, output_shape = (values[port].shape for port in (executed[0].operands[0], executed[0].output))
        # The kernel may use another layout. The test image's sides differ from all other dimensions.
        sides = [new for old, new in zip(input_shape, output_shape, strict=True) if old in (height, width)]
        return max(sides, default=0), values[output]

    (low, _), (high, strip) = run(16, 16), run(8, 8 * _MAX_ASPECT_RATIO)
    require(0 < low <= high < low * _MAX_ASPECT_RATIO, "the long side has no limit", at=output.node)
    attrs = {"min_dimension": low, "max_dimension": high, "channels_last": channels_last}
    if strip.shape[_get_spatial_axes(channels_last)[0]] == high:
        corner = strip[..., -1, -1, :] if channels_last else strip[..., -1, -1]
        return {**attrs, "pad_values": corner.reshape(-1, corner.shape[-1])[0].tolist()}
    return attrs
