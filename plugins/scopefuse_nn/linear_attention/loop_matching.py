"""LinearAttention as a Loop or Scan: its body is verified as one step, and its wiring by structure."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from scopefuse import (
    Attributes,
    Node,
    Port,
    Refusal,
    Region,
    Size,
    find_first_verified,
    is_within_tolerance,
    require,
    resolve_dim,
)
from scopefuse.loops import Loop, Stack, Variable, origin, size_in
from scopefuse_nn.linear_attention.definition import LOOP_OPS, STATE, VALUE, Layout, linear_attention
from scopefuse_nn.linear_attention.evaluation import SizedEvaluator, create_region, is_float
from scopefuse_nn.linear_attention.matching import Roles, draw_samples, fit_scale
from scopefuse_nn.linear_attention.verification import TestSizes, check_region, list_test_sizes

_LAYOUTS_BY_AXIS: dict[int, Layout] = {0: "tbhd", 1: "bthd", 2: "bhtd"}
_STEP: Attributes = {"layout": "bhd", "output_layout": "bhd", "chunk_size": 0, "chunk_count": 0, "truncates": False}


def match_loop(anchor: Node) -> tuple[Region, Attributes]:
    """Return the region and the attributes of the layer that `anchor`, a loop or the If around one, computes."""
    loop = Loop(_find_loop_node(anchor))
    state, stacks = _find_state(loop), _find_stacks(loop)
    roles, scale = _match_step(loop, state, stacks)
    scans = {scan.item: scan for scan in loop.scans}
    layout = _get_layout({scans[port].axis for port in roles if port in scans}, loop)
    output_layout = _get_layout({stack.axis for stack in stacks}, loop)
    inputs = [port and (state.initial if port is state.current else scans[port].tensor) for port in roles]
    outputs = [stacks[0].tensor, state.finals[0], *(stack.tensor for stack in stacks[1:])]
    members = loop.members
    if anchor is not loop.anchor:
        guard = _Guard(anchor, loop)
        members, inputs = [anchor], [port and guard.get_input(port) for port in inputs]
        outputs = guard.get_outputs(outputs, state, stacks)
    if (initial := inputs[STATE]) and initial.facts.number == 0:
        inputs[STATE] = None
    while inputs[-1] is None:
        inputs.pop()
    attrs = _STEP | {"scale": scale, "layout": layout, "output_layout": output_layout}
    return _absorb_transposes(Region(members, inputs, outputs), attrs | {"returns_states": len(stacks) > 1})


def check_loop_region(region: Region, attrs: Attributes) -> None:
    """Refuse unless `region` and `attrs` are those of its loop, which `match_loop` verifies."""
    anchor = next(node for node in region.members if node.op in LOOP_OPS)
    matched, matched_attrs = match_loop(anchor)
    is_same = (matched.inputs, matched.outputs, matched_attrs) == (region.inputs, region.outputs, attrs)
    require(is_same, f"{anchor.name} is a LinearAttention with other ports or attributes", at=anchor)


def _find_loop_node(anchor: Node) -> Node:
    if anchor.op != "if":
        return anchor
    loops = [node for body in anchor.bodies for node in body if node.op in ("scan", "loop")]
    require(len(loops) == 1, f"{anchor.name} has {len(loops)} loops", at=anchor, near=False)
    return loops[0]


def _find_state(loop: Loop) -> Variable:
    states = [item for item in loop.variables if is_float(item.current) and len(item.current.facts.shape or ()) == 4]
    require(len(states) == 1, "the loop does not carry one matrix per head", at=loop.anchor, near=False)
    require(not loop.effects, "the loop's body has side effects", at=loop.anchor)
    return states[0]


def _find_stacks(loop: Loop) -> list[Stack]:
    """Return the stack of the outputs and, if the model reads one, that of the states."""
    stacks = sorted((stack for stack in loop.stacks if stack.tensor.uses), key=lambda stack: stack.item.rank)
    ranks = [stack.item.rank for stack in stacks]
    require(ranks in ([3], [3, 4]), "the loop does not stack one vector per head", at=loop.anchor, near=False)
    is_forward = not any(side.is_reversed for sides in (loop.scans, stacks) for side in sides)
    require(is_forward, "the loop runs backward", at=loop.anchor)
    length = loop.trip_count
    for scan in loop.scans:
        is_whole = length is not None and resolve_dim(scan.tensor.shape[scan.axis]) == resolve_dim(length)
        require(is_whole, f"the loop may not take every token of {scan.tensor}", at=loop.anchor)
    return stacks


def _get_layout(axes: set[int], loop: Loop) -> Layout:
    is_common = len(axes) == 1 and axes <= _LAYOUTS_BY_AXIS.keys()
    require(is_common, f"the loop has its tokens along the axes {sorted(axes)}", at=loop.anchor)
    return _LAYOUTS_BY_AXIS[min(axes)]


def _enumerate_roles(items: Sequence[Port], state: Port) -> Iterator[Roles]:
    """Yield each assignment of the scanned `items` to query, key, value, decay and beta that their shapes allow."""
    head_count, key_size, value_size = map(state.get_static_size, (1, 2, 3))

    def has_heads(port: Port | None, *, may_exceed: bool = False) -> bool:
        match port and port.facts.shape:
            case (_, int(count), width) if count and width == key_size:
                return head_count % count == 0 or (may_exceed and count % head_count == 0)
        return False

    def has_shape(port: Port | None, *shapes: tuple[int, ...]) -> bool:
        return port is None or port.shape[1:] in shapes

    per_head = (head_count,), (head_count, 1)
    for query, key, value, decay, beta in dict.fromkeys(permutations([*items, *[None] * (5 - len(items))])):
        if (
            has_heads(query, may_exceed=True)
            and has_heads(key)
            and value
            and has_shape(value, (head_count, value_size))
            and has_shape(decay, *per_head, (head_count, key_size))
            and has_shape(beta, *per_head, (1,), (1, 1))
        ):
            yield query, key, value, state, decay, beta


def _match_step(loop: Loop, state: Variable, stacks: Sequence[Stack]) -> tuple[Roles, float]:
    """Return the roles of the body's tensors and the scale, once the body is verified as one step."""
    results = [stacks[0].item, state.next]
    items = [scan.item for scan in loop.scans]
    live_ins = loop.body([*items, state.current], results).live_ins
    items = [port for port in items if port in live_ins]
    assignments = list(_enumerate_roles(items, state.current)) if 3 <= len(items) <= 5 else []
    require(assignments, "the loop scans no query, key and value", at=loop.anchor, near=False)
    inputs = [*items, state.current]
    evaluator = SizedEvaluator(inputs, results)

    def bind(sizes: TestSizes) -> tuple[Roles, float]:
        values = evaluator.trace(draw_samples(inputs, sizes))
        for roles in assignments:
            arrays = [port and values[port] for port in roles]
            unscaled, expected_state = linear_attention(*arrays, scale=1.0, **_STEP)  # type: ignore[arg-type]
            scale = fit_scale(values[results[0]], unscaled, results[0])
            if scale and is_within_tolerance(values[state.next], expected_state, state.next):
                return roles, scale
        raise Refusal("the loop's body is no linear, gated or delta step", at=loop.anchor)

    tensors = list(filter(None, assignments[0][: VALUE + 1]))
    with np.errstate(all="ignore"):
        roles, scale = find_first_verified(bind, zip(list_test_sizes(tensors, "bhd", 1)))
    step = create_region(roles, results)
    require(step.precision == state.next.dtype, "the loop rounds its state after each token", at=loop.anchor)
    check_region(step, _STEP | {"scale": scale})
    for stack in stacks[1:]:
        is_state = _skip_cast(stack.item) is origin(state.next)
        require(is_state, f"{stack.tensor} does not have the state of each token", at=loop.anchor)
    return roles, scale


def _skip_cast(port: Port) -> Port:
    port = origin(port)
    return origin(port.node.operands[0]) if port.node.op == "cast" and is_float(port) else port


@dataclass(frozen=True)
class _Guard:
    """An If that skips a loop over an empty sequence. ONNX's function body has one, since Scan needs a token."""

    node: Node
    loop: Loop

    def get_input(self, port: Port) -> Port:
        """Return the tensor outside that a branch reads as `port`."""
        capture = origin(port).node
        index = capture.graph.captures.get(capture)
        if index is None or (outer := self.node.inputs[index]) is None:
            raise Refusal(f"{port} is computed inside {self.node.name}", at=self.node)
        return outer

    def get_outputs(self, ports: Sequence[Port], state: Variable, stacks: Sequence[Stack]) -> list[Port]:
        """Return the outputs of the If that are `ports`. Refuses unless the other branch is the loop of no token."""
        branch_index = self.node.bodies.index(self.loop.anchor.graph)
        results = list(map(origin, self.node.bodies[branch_index].outputs))
        require(set(ports) <= set(results), f"{self.node.name} does not return the loop's results", at=self.node)
        indices = list(map(results.index, ports))
        if self._may_skip_loop(is_then_branch=branch_index == 0):
            output, final, *states = (self.node.bodies[1 - branch_index].outputs[index] for index in indices)
            is_empty = all(map(_is_empty_stack, (output, *states), stacks, strict=True))
            keeps_state = self.get_input(final) is self.get_input(state.initial)
            require(is_empty and keeps_state, "the other branch is not the result of no token", at=self.node)
        return [self.node.outputs[index] for index in indices]

    def _may_skip_loop(self, *, is_then_branch: bool) -> bool:
        """Refuses if the loop may be skipped for a length other than 0."""
        condition, length = origin(self.node.operands[0]), self.loop.trip_count
        if (number := condition.facts.number) is not None:
            is_skipped = bool(number) != is_then_branch
            require(not is_skipped or length == 0, "the loop never runs", at=self.node, near=False)
            return is_skipped
        test = condition.node.op, *map(size_in, condition.node.operands)
        tests = [("equal", length, 0), ("equal", 0, length)]
        if is_then_branch:
            tests = [("greater", length, 0), ("less", 0, length)]
        require(test in tests, f"{self.node.name} does not test for an empty sequence", at=self.node)
        return True


def _is_empty_stack(port: Port, stack: Stack) -> bool:
    shape: list[Size] = list(map(resolve_dim, port.shape))
    length = shape.pop(stack.axis) if len(shape) > stack.axis else None
    return length in (0, stack.length) and shape == list(map(resolve_dim, stack.item.shape))


def _absorb_transposes(region: Region, attrs: Attributes) -> tuple[Region, Attributes]:
    """Take in the transposes that put the tokens first for a Scan, and those that restore the batch axis."""

    def swaps_leading_axes(node: Node) -> bool:
        return node.op == "transpose" and node.arguments.get("perm") == [1, 0, *range(2, node.output.rank)]

    members, inputs, outputs = list(region.members), list(region.inputs), list(region.outputs)
    sequences = {index: port for index, port in enumerate(inputs) if port and index != STATE}
    is_transposed = all(swaps_leading_axes(port.node) and len(port.consumers) == 1 for port in sequences.values())
    if attrs["layout"] == "tbhd" and is_transposed:
        for index, port in sequences.items():
            members.append(port.node)
            inputs[index] = port.node.operands[0]
        attrs = attrs | {"layout": "bthd"}
    consumers = [port.consumers for port in outputs[::2]]
    if attrs["output_layout"] == "tbhd" and all(len(nodes) == 1 and swaps_leading_axes(*nodes) for nodes in consumers):
        members += (node for (node,) in consumers)
        outputs[::2] = [node.output for (node,) in consumers]
        attrs = attrs | {"output_layout": "bthd"}
    return Region(members, inputs, outputs), attrs
