"""Shared by the detection passes: box predicates, candidate regions and attribute selection."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress

import numpy as np

from scopefuse import (
    Array,
    Attributes,
    Interpreter,
    Node,
    Port,
    Refusal,
    Region,
    Size,
    Trials,
    breadth_first,
    find_ancestors,
    is_data_movement,
    is_literal,
    is_within_tolerance,
    trace_producers,
)

_MAX_DEPTH = 30
_MAX_CUTS = 12


def is_boxes(port: Port) -> bool:
    shape = port.facts.shape
    return shape is not None and len(shape) > 1 and shape[-1] == 4 and is_float(port) and not is_literal(port)


def is_float(port: Port) -> bool:
    return "float" in (port.dtype or "")


def is_small_tensor(port: Port) -> bool:
    """Return whether `port` has at most 4 elements, as an image size or a window has."""
    return port.facts.shape in ((), (1,), (2,), (3,), (4,))


def trace_sources(port: Port) -> list[Port]:
    """Return `port` and the tensors that it is selected or clipped from, nearest first."""
    return trace_producers(port, is_selection)


def is_selection(node: Node) -> bool:
    """Return whether each element that `node` returns is one of its operands' elements."""
    return is_data_movement(node) or node.op in ("minimum", "maximum", "clip", "max", "top_k", "reverse_sequence")


def enumerate_box_regions(output: Port, arithmetic: Collection[str]) -> list[tuple[list[Port], list[Port]]]:
    """Return the cuts that compute `output` from one or two box tensors, using data movement and `arithmetic` ops.

    Each cut is a pair of box tensors and small tensors. The cut with the most arithmetic ops comes first.
    """
    cuts: dict[int, tuple[list[Port], list[Port]]] = {}

    def is_traversable(node: Node) -> bool:
        return node.op in arithmetic or is_data_movement(node)

    def extend_cut(expanded: frozenset[Node]) -> list[frozenset[Node]]:
        """Record the cut that passes through the box producers in `expanded`, and return its extensions."""

        def admits(node: Node) -> bool:
            is_boundary = any(is_boxes(port) or is_small_tensor(port) for port in node.outputs)
            return node in expanded or (is_traversable(node) and not is_boundary)

        ports = find_ancestors([output], admits, lambda port: not is_literal(port), depth=_MAX_DEPTH)
        members = {port.node for port in ports if admits(port.node)}
        leaves = [port for port in ports if port.node not in members]
        if not all(is_boxes(port) or is_small_tensor(port) or port.facts.weight for port in leaves):
            return []
        boxes = list(filter(is_boxes, leaves))
        boxes = boxes if len(boxes) <= 2 else [port for port in boxes if not port.facts.weight]
        if 0 < len(boxes) <= 2:
            op_count = sum(node.op in arithmetic for node in members)
            cuts.setdefault(op_count, (boxes, list(filter(is_small_tensor, leaves))))
        return [expanded | {port.node} for port in boxes if is_traversable(port.node)]

    breadth_first([frozenset([output.node])], extend_cut, limit=_MAX_CUTS)
    return [cuts[op_count] for op_count in sorted(cuts, reverse=True) if op_count]


def choose_box_shapes(ports: Sequence[Port], trial_index: int) -> list[tuple[int, ...]]:
    """Return test shapes at which `ports` broadcast. Dynamic dimensions vary by axis and by `trial_index`."""
    sizes = {
        axis: size for port in ports for axis, size in enumerate(port.shape[::-1]) if isinstance(size, int) and size > 1
    }
    dynamic = (0, 9, 2, 3) if trial_index % 2 else (0, 6, 3, 2)

    def choose_size(size: Size, axis: int) -> int:
        return size if isinstance(size, int) else sizes.get(axis, dynamic[min(axis, 3)])

    return [
        Trials.check_input_size(list(map(choose_size, port.shape, reversed(range(port.rank)), strict=False)), port)
        for port in ports
    ]


def generate_boxes(rng: np.random.Generator, shape: tuple[int, ...], extent: float = 1.0) -> Array:
    """Return boxes of positive area, approximately within `extent`."""
    corner: Array = rng.uniform(-0.1, 0.7, (*shape[:-1], 2))
    return np.concatenate([corner * extent, (corner + rng.uniform(0.1, 0.5, corner.shape)) * extent], -1)


def round_to_dtype(value: float, port: Port) -> float:
    """Round a solved `value` to the precision of the constant that it came from."""
    return float(f"{value:.12g}") if port.dtype == "float64" else float(np.float32(value))


def enumerate_attributes(**choices: Iterable[object]) -> Iterator[Attributes]:
    return (dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values()))


def select_attributes(trials: Trials, region: Region, candidates: Iterable[Attributes]) -> Attributes:
    """Return the first of `candidates` with which the formula matches one run of `region`."""
    inputs: Sequence[Array | None] = ()
    actual: list[Array] = []
    for attrs in candidates:
        if not actual:
            inputs = next(iter(trials.draw(region, attrs)))
            actual = Interpreter(region, trials.kernels).run(inputs)
        with suppress(ValueError, LookupError), np.errstate(all="ignore"):
            expected = trials.formula(*inputs, **attrs)
            expected = expected if isinstance(expected, list) else [expected]
            if all(map(is_within_tolerance, actual, expected, region.outputs, strict=True)):
                return attrs
    raise Refusal(f"differs from {trials.name} for all attribute values", at=region.outputs[0].node)
