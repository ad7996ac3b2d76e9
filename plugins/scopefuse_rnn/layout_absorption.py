"""The transposes and reversals around a recurrence, which make it a batch-major or a backward layer."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from scopefuse import FusionScopesResult, Node, OpCategory, Port, Region, RegionBuilder, breadth_first, ops, require
from scopefuse.loops import origin, size_in
from scopefuse_rnn.description import Direction, Layer, Output, Steps

type NodeFilter = Callable[[Node], bool]

_MAX_INDEX = 2**31 - 1


@dataclass(frozen=True)
class LayerMatch:
    """A layer and its region."""

    layer: Layer
    members: list[Node]
    outputs: list[Port]

    @property
    def region(self) -> Region:
        return Region(self.members, self.layer.encode()[0], self.outputs)

    def result(self, op: str) -> FusionScopesResult:
        inputs, attrs = self.layer.encode()
        return FusionScopesResult.of(Region(self.members, inputs, self.outputs), op, attrs)


def list_inputs(x: Steps, direction: Direction) -> list[Port]:
    """Return the sequences and the lengths, whose producers may still be absorbed, and then every other input."""
    movable = [*x.inputs, *(direction.mask.inputs if direction.mask else ()), *filter(None, [direction.lengths])]
    rest = Layer(Steps(()), (replace(direction, mask=None, lengths=None),), (), "")
    return movable + rest.encode()[0]


def absorb_layout_ops(
    members: RegionBuilder,
    x: Steps,
    direction: Direction,
    outputs: Mapping[Port, Output],
    *,
    is_differentiated: bool = False,
) -> LayerMatch:
    """Extend a recurrence by the ops that rearrange its input and output sequences.

    If it `is_differentiated`, the gradients may read any inner tensor. Those become further outputs of the fused node.
    """
    lengths = direction.lengths
    while lengths and lengths.node.op == "identity" and members.absorb_producer([lengths]):
        lengths = lengths.node.operands[0]
    # Reversing padded sequences changes which steps precede the padding.
    is_reversible = not lengths or all(output.fill == "zero" and output.what != "step" for output in outputs.values())
    for may_reverse in (is_reversible and not direction.reverse, False):
        builder = members.copy()
        mask, mask_reversed = (
            _absorb_input_ops(builder, direction.mask, lengths, may_reverse) if direction.mask else (None, None)
        )
        steps, reverse = _absorb_input_ops(builder, x, lengths, may_reverse)
        if mask_reversed in (None, reverse):
            break
    direction = replace(direction, reverse=reverse or direction.reverse, lengths=lengths, mask=mask)
    described = dict(outputs)
    for port, output in outputs.items():
        for nodes, new_output in _enumerate_output_chains(builder, port, output, direction):
            builder.nodes |= dict.fromkeys(nodes)
            described[nodes[-1].output] = new_output
    for reversal in [node for node in builder.nodes if node.op == "reverse_sequence" and not lengths]:
        # Its lengths may be computed from the shape of an inner tensor, which is not an output for that.
        builder.nodes |= dict.fromkeys(_find_size_nodes(reversal.operands[1], builder))
    live_outputs = {port: output for port, output in described.items() if builder.is_live_out(port)}
    require(live_outputs, "nothing reads the layer")
    layer = Layer(steps, (direction,), tuple(live_outputs.values()), str(next(iter(live_outputs)).dtype))
    allowed = {port for node in builder.nodes for port in node.outputs} if is_differentiated else live_outputs
    return LayerMatch(layer, builder.close(allowed), list(live_outputs))


def _find_size_nodes(size: Port, members: RegionBuilder) -> list[Node]:
    """Return the nodes that compute `size` from the shapes of members."""
    ancestors = breadth_first([size.node], lambda node: [] if node.op == "shape" else node.producers)
    shapes = [node for node in ancestors if node.op == "shape" and node.operands[0].node in members.nodes]
    return list(breadth_first(shapes, enter=ancestors.__contains__))


def _absorb_input_ops(
    members: RegionBuilder, steps: Steps, lengths: Port | None, may_reverse: bool
) -> tuple[Steps, bool]:
    """Return the sequence before at most one transpose and one reversal, and whether there was a reversal."""
    if steps.time_axis is None:
        return steps, False
    (port,), axis = steps.inputs, steps.time_axis
    allowed = {"copy", "swap", *["reverse"] * may_reverse}
    while (kind := _classify_layout_op(port.node, axis, lengths)) in allowed and members.absorb_producer([port]):
        port, axis = port.node.operands[0], 1 - axis if kind == "swap" else axis
        allowed -= {kind} - {"copy"}
    return Steps((port,), axis), may_reverse and "reverse" not in allowed


def _enumerate_output_chains(
    members: RegionBuilder, port: Port, output: Output, direction: Direction
) -> Iterator[tuple[list[Node], Output]]:
    """Yield each chain of consumers of an output that ends in another layout of it."""
    for consumer in port.consumers if output.time_axis is not None else ():
        if consumer in members.nodes or consumer.control_inputs or not members.is_available(consumer):
            continue
        assert output.time_axis is not None
        kind = _classify_layout_op(consumer, output.time_axis, direction.lengths)
        if kind and consumer.operands[0] is not port:
            continue
        if kind == "swap":
            new_output = replace(output, time_axis=1 - output.time_axis)
        elif kind == "reverse" and direction.reverse and output.what == "sequence":
            new_output = replace(output, in_input_order=not output.in_input_order)
        elif not output.in_input_order and (nodes := _match_last_row(consumer, port, output.time_axis)):
            yield nodes, replace(output, what="step", time_axis=None)
            continue
        elif kind == "copy" and consumer.op == "identity":
            new_output = output
        else:
            continue
        if new_output is not output:
            yield [consumer], new_output
        for nodes, final_output in _enumerate_output_chains(members, consumer.output, new_output, direction):
            yield [consumer, *nodes], final_output


def _classify_layout_op(node: Node, time_axis: int, lengths: Port | None) -> str:
    """Return "copy", "swap" (the time and batch axes), "reverse" (the valid steps), or "" for any other op."""
    if node.op == "identity":
        return "copy"
    if not node.pure or not node.operands or (shape := node.operands[0].facts.shape) is None or len(shape) < 2:
        return ""
    known, rank = all(port.facts.known for port in node.inputs[1:] if port), len(shape)
    if node.op == "unsqueeze" and node.output.facts.shape == (*shape, 1) and node.output.dtype == "bool":
        return "copy"
    if node.op == "transpose" and known:
        return "swap" if ops.permutation(rank, node.arguments.get("perm")) == (1, 0, *range(2, rank)) else ""
    if node.op == "reverse" and known and not lengths:
        return "reverse" if ops.as_axes(node.arguments["axes"], rank) == (time_axis,) else ""
    if node.op == "slice" and known and not lengths:
        return "reverse" if _is_flip(node, time_axis) else ""
    if node.op == "reverse_sequence" and _has_lengths(node, lengths):
        axes = node.arguments["time_axis"], node.arguments["batch_axis"]
        return "reverse" if axes == (time_axis, 1 - time_axis) else ""
    return ""


def _is_flip(node: Node, axis: int) -> bool:
    """ONNX reverses an axis by a Slice from its last element to beyond its first."""
    arguments = node.arguments
    if arguments.get("steps") != [-1] or ops.as_axes(arguments.get("axes", [0]), node.output.rank) != (axis,):
        return False
    (start,), (end,) = arguments["starts"], arguments["ends"]
    return (
        isinstance(start, int) and isinstance(end, int) and (start == -1 or start >= _MAX_INDEX) and end <= -_MAX_INDEX
    )


def _has_lengths(reversal: Node, lengths: Port | None) -> bool:
    """Return whether a ReverseSequence reverses `lengths` steps of each sample, or without `lengths` all of them."""
    x, counts = reversal.operands
    if lengths:
        return skip_integer_casts(counts) is skip_integer_casts(lengths)
    while counts.node.kind is OpCategory.REPEAT:
        counts = counts.node.operands[0]
    count = size_in(counts) if counts.facts.fill is None else int(counts.facts.fill)
    return bool(count == x.shape[reversal.arguments["time_axis"]])


def _match_last_row(node: Node, sequence: Port, axis: int) -> list[Node]:
    """Return the nodes that take the last row of `sequence` along `axis`, starting with `node`, or none."""
    if node.op not in ("strided_slice", "gather", "slice") or node.operands[0] is not sequence:
        return []
    arguments, rank = node.arguments, sequence.rank
    if node.op == "strided_slice":
        is_last = (axis, arguments["begin"], arguments["strides"], arguments["masks"]) == (
            0,
            [-1],
            [1],
            [0, 0, 0, 0, 1],
        )
        return [node] * is_last
    if node.op == "gather":
        index = node.operands[1].facts
        return [node] * (index.shape == () and index.number == -1 and arguments["axis"] in (axis, axis - rank))
    axes, (squeeze, *others) = ([axis], [axis - rank]), node.consumers or [node]
    is_last = arguments.get("axes", [0]) in axes and arguments["starts"] == [-1] and arguments.get("steps", [1]) == [1]
    if not is_last or others or squeeze.op != "squeeze" or squeeze.arguments["axes"] not in axes:
        return []
    # With any other end the slice is empty, and the Squeeze fails.
    return [node, squeeze]


def skip_integer_casts(lengths: Port) -> Port:
    """Return `lengths` before any casts between int32 and int64."""
    while (lengths := origin(lengths)).node.op == "cast":
        if not {lengths.dtype, lengths.node.operands[0].dtype} <= {"int32", "int64"}:
            break
        lengths = lengths.node.operands[0]
    return lengths


def get_initial_state(port: Port) -> Port | None:
    """Return `port`, or None if it is all zeros."""
    return None if port.facts.fill is not None and port.facts.fill == 0 else port
