"""Layers that are a loop. The body's cells are verified numerically, and their connections structurally."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

from scopefuse import Node, Port, Refusal, RegionBuilder, Size, require, resolve_dim
from scopefuse.loops import Loop, Scan, Stack, Variable, origin, size_in
from scopefuse_rnn.cells import Step, match_steps
from scopefuse_rnn.column_slices import FLOATS, get_identity
from scopefuse_rnn.description import Direction, Fill, Output, State, Steps
from scopefuse_rnn.finiteness import require_finite_steps
from scopefuse_rnn.gates import GateCache
from scopefuse_rnn.layout_absorption import (
    LayerMatch,
    NodeFilter,
    absorb_layout_ops,
    get_initial_state,
    list_inputs,
    skip_integer_casts,
)
from scopefuse_rnn.masking import match_step_select
from scopefuse_rnn.weights import resolve_loop_weight


def match_loop_layer(anchor: Node, is_available: NodeFilter) -> LayerMatch | None:
    """Return the layer that the loop at `anchor` computes, or None if it resembles none. A near miss is refused."""
    loop = Loop(anchor)
    ops = {node.op for node in loop.inside}
    if not loop.scans and ops.isdisjoint(("list_read", "array_read")):
        return None
    if ops.isdisjoint(("matmul", "gemm")):
        if kernel := next((node for node in loop.inside if node.op == "recurrent"), None):
            raise Refusal(f"each step already runs as ONNX's {kernel.type}", at=kernel)
        return None
    return _LoopMatcher(loop).match_layer(is_available)


class _LoopMatcher:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        for scan in loop.scans:
            _ = scan.tensor.shape
        steps = self._match_cells()
        if push := next((node for node in loop.inside if node.op == "stack_push"), None):
            reason = "the loop pushes its inner tensors onto stacks for the gradients, a side effect that no layer has"
            raise Refusal(reason, at=push, hint="build the graph with control flow v2, or without gradients")
        if effect := next(iter(loop.effects), None):
            raise Refusal(f"the loop contains {effect.type}, which is not part of a recurrent layer", at=effect)
        self._scan, self._steps = self._order_cells(steps)
        self._states = list(map(self._get_state_variables, self._steps))
        self._sequence_mask = match_step_select(loop, self._states[0][0].next).sequence_mask
        for step, variables in zip(self._steps, self._states, strict=True):
            for result, variable in zip(step.results, variables, strict=True):
                self._check_carried(result, variable)

    def match_layer(self, is_available: NodeFilter) -> LayerMatch:
        loop, scan, (mask, lengths, is_multiplied) = self._loop, self._scan, self._sequence_mask
        self._check_scan_order()
        outputs = {port: output for port, output in self._describe_outputs().items() if port.uses}
        ends_early = all(
            item.what in ("h", "c") or (item.what, item.fill) == ("sequence", "zero") for item in outputs.values()
        )
        for limit in loop.limits:
            is_sufficient = _covers_all_steps(limit, self._step_count, lengths if ends_early else None)
            require(is_sufficient, "the loop may end before its sequence does", at=limit.node)
        self._require_no_other_results(outputs)
        x = Steps((scan.tensor,), scan.axis)
        cells = tuple(step.cell.map(partial(resolve_loop_weight, loop)) for step in self._steps)
        states = tuple(State(*(get_initial_state(variable.initial) for variable in item)) for item in self._states)
        mask_steps = Steps((mask.tensor,), mask.axis) if mask else None
        direction = Direction(cells, states, scan.is_reversed, lengths, mask_steps)
        if is_multiplied:
            require_finite_steps(scan.tensor, direction)
        builder = RegionBuilder(loop.members, list_inputs(x, direction), is_available)
        return absorb_layout_ops(builder, x, direction, outputs, is_differentiated=bool(loop.accumulators))

    @property
    def _step_count(self) -> Size:
        return self._scan.tensor.shape[self._scan.axis]

    def _check_scan_order(self) -> None:
        scan, (mask, lengths, _), anchor = self._scan, self._sequence_mask, self._loop.anchor
        sides: list[Scan | Stack] = [scan, mask or scan, *(stack for stack in self._loop.stacks if stack.tensor.uses)]
        for side in sides:
            require(side.axis < 2, f"{side.tensor} has its steps on axis {side.axis}, not 0 or 1", at=anchor)
        is_aligned = (mask or scan).is_reversed == scan.is_reversed and not (lengths and scan.is_reversed)
        require(is_aligned, "the loop reads the sequence and its mask in opposite directions", at=anchor)

    def _require_no_other_results(self, outputs: Collection[Port]) -> None:
        """`RegionBuilder` ignores what only the graph returns, since a GraphDef returns every unused tensor."""
        anchor = self._loop.anchor
        results = [stack.tensor for stack in self._loop.stacks if stack.tensor.uses]
        if anchor.op in ("loop", "scan"):
            members = self._loop.members
            results += (port for node in members for port in node.outputs if anchor.graph.sink in port.consumers)
        for port in results:
            require(port in outputs, f"the loop also returns {port.name or port}, which no layer does", at=anchor)

    def _find_variable(self, state: Port) -> Variable | None:
        return next((item for item in self._loop.variables if get_identity(item.current) == get_identity(state)), None)

    def _get_state_variables(self, step: Step) -> list[Variable]:
        variables = list(filter(None, map(self._find_variable, step.states)))
        require(len(variables) == len(step.states), "c is not carried from the previous step", at=step.states[-1].node)
        return variables

    def _match_cells(self) -> list[Step]:
        """Return the cells whose h is a loop variable."""
        loop, steps = self._loop, []
        for variable in loop.variables:
            if variable.current.dtype in FLOATS and variable.current.facts.shape != ():
                matches = match_steps(match_step_select(loop, variable.next).valid, GateCache())
                steps += [step for step in matches if self._find_variable(step.states[0]) is variable]
        if not steps:
            raise Refusal("no state of the loop comes from an LSTM, GRU or RNN cell", at=loop.anchor, near=False)
        return steps

    def _order_cells(self, steps: list[Step]) -> tuple[Scan, list[Step]]:
        """Return the input sequence and the stacked cells, starting with the one that reads it."""
        loop = self._loop
        require(len({step.cell.kind for step in steps}) == 1, "the loop stacks cells of several kinds", at=loop.anchor)
        steps_by_input = {get_identity(step.x): step for step in steps}
        scan = next((scan for scan in loop.scans if get_identity(scan.item) in steps_by_input), None)
        if scan is None:
            raise Refusal("the cell does not read the sequence as it is", at=steps[0].x.node)
        stack = [steps_by_input.pop(get_identity(scan.item))]
        while next_step := steps_by_input.pop(get_identity(stack[-1].results[0]), None):
            stack.append(next_step)
        require(len(stack) == len(steps), "the loop's cells do not feed one another directly", at=loop.anchor)
        return scan, stack

    def _check_carried(self, result: Port, variable: Variable) -> None:
        sequence_mask, valid, otherwise = match_step_select(self._loop, variable.next)
        node = origin(variable.next).node
        require(get_identity(valid) == get_identity(result), f"{node.name} alters a state between steps", at=node)
        kept = otherwise is None or self._loop.variable(otherwise) is variable
        require(sequence_mask == self._sequence_mask and kept, "the states are not all kept on the same steps", at=node)

    def _describe_outputs(self) -> dict[Port, Output]:
        """Return the loop's outputs that a layer can have. `RegionBuilder` refuses any other live-out."""
        outputs: dict[Port, Output] = {}
        for variable in self._loop.variables:
            if output := self._describe_step_output(variable.next):
                outputs |= dict.fromkeys(variable.finals, replace(output, what="step"))
        for index, (h, *c) in enumerate(self._states):
            outputs |= dict.fromkeys(h.finals, Output("h", index))
            outputs |= {final: Output("c", index) for variable in c for final in variable.finals}
        for stack in self._loop.stacks:
            output, rows = self._describe_step_output(stack.item), 1 if stack.last_only else self._step_count
            if output and stack.is_reversed:
                reason = "the loop reads its sequence forward, but stacks its results backward"
                require(self._scan.is_reversed or not stack.tensor.uses, reason, at=self._loop.anchor)
                output = replace(output, in_input_order=True)
            if output and stack.length is not None and resolve_dim(stack.length) == resolve_dim(rows):
                axis = None if stack.tensor.node.op == "array_read" else stack.axis
                outputs[stack.tensor] = replace(output, what="step" if stack.last_only else "sequence", time_axis=axis)
        return outputs

    def _describe_step_output(self, port: Port) -> Output | None:
        if port.dtype not in FLOATS:
            return None
        sequence_mask, valid, otherwise = match_step_select(self._loop, port)
        for index, step in enumerate(self._steps):
            if sequence_mask == self._sequence_mask and get_identity(valid) == get_identity(step.results[0]):
                fill = self._classify_fill(port, otherwise, self._states[index][0])
                return fill and Output("sequence", index, fill=fill)
        return None

    def _classify_fill(self, port: Port, otherwise: Port | None, h: Variable) -> Fill | None:
        if otherwise is None or get_initial_state(self._loop.outside(otherwise) or otherwise) is None:
            return "zero"
        variable = self._loop.variable(otherwise)
        if variable is h:
            return "state"
        repeats = variable and origin(variable.next) is origin(port) and get_initial_state(variable.initial) is None
        return "previous" if repeats else None


def _covers_all_steps(limit: Port, steps: Size, lengths: Port | None) -> bool:
    """Return whether `limit` lets the loop run every step, or at least every step that is valid by `lengths`."""
    size, node = size_in(limit), origin(limit).node
    if size is not None:
        return size == steps or (isinstance(size, int) and isinstance(steps, int) and size > steps)
    if node.op in ("minimum", "maximum"):
        return (all if node.op == "minimum" else any)(_covers_all_steps(item, steps, lengths) for item in node.operands)
    return (
        node.op == "max" and lengths is not None and skip_integer_casts(node.operands[0]) is skip_integer_casts(lengths)
    )
