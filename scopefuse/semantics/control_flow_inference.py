"""Shape inference through calls, branches and loops."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from scopefuse.errors import Refusal
from scopefuse.graph.core import Graph, Node, Port
from scopefuse.graph.loops import Loop
from scopefuse.graph.symbolic_dims import Dim, Size, SymbolRole, has_role, resolve_dim
from scopefuse.graph.tensor_info import UNKNOWN_TENSOR_INFO, TensorInfo
from scopefuse.semantics.call_site_inference import ArgumentJoin
from scopefuse.semantics.ops.control_flow import HANDLES


class SubgraphInference:
    """`run` infers one graph from its inputs. The `shared` graphs have several callers."""

    def __init__(self, run: Callable[[Graph], None], shared: Collection[Graph]) -> None:
        self._run = run
        self._shared = shared
        self._declared: dict[Graph, list[TensorInfo]] = {}
        self._joins: dict[Graph, ArgumentJoin] = {}
        self._last_arguments: dict[Graph, list[TensorInfo]] = {}
        self._states: dict[Node, list[TensorInfo]] = {}

    def start(self, entry: Graph) -> None:
        """Record that a graph is also run from outside, with any arguments that its declarations allow."""
        self._joins[entry] = ArgumentJoin(self._get_declarations(entry), declared=True)

    def finish(self, entry: Graph) -> None:
        self._run_with(entry, self._joins[entry].facts)

    def infer_outputs(self, node: Node) -> list[TensorInfo]:
        """Infer a node's bodies, and from them its outputs if its op has a rule."""
        for body in node.bodies:
            for capture, input_index in body.captures.items():
                capture.output.facts = _get_info(node.inputs[input_index])
        argument_count = min(
            [len(node.inputs), *(input_index for body in node.bodies for input_index in body.captures.values())]
        )
        inputs = [_get_info(port) for port in node.inputs[:argument_count]]
        rule = self._RULES.get(node.op)
        if rule and (outputs := rule(self, node, inputs)) is not None:
            return outputs
        for body in node.bodies:
            self._enter(body, self._complete_arguments(body, []))
        return []

    def _infer_call(self, node: Node, inputs: list[TensorInfo]) -> list[TensorInfo]:
        (function,) = node.bodies
        results = self._enter(function, self._complete_arguments(function, inputs))
        # The runtime may swap in another implementation, of which only the dtypes are the same.
        return [] if node.arguments.get("replaceable") else results

    def _infer_branches(self, node: Node, inputs: list[TensorInfo]) -> list[TensorInfo]:
        results = [self._enter(body, self._complete_arguments(body, inputs[1:])) for body in node.bodies]
        if node.op == "if" and inputs and inputs[0].number is not None and inputs[0].shape in ((), (1,)):
            # Exporters leave behind branches on a tensor's rank, of which only one has a meaningful shape.
            results = [results[0 if inputs[0].number else 1]]
        joined = results[0]
        for others in results[1:]:
            joined = list(map(TensorInfo.join, joined, others, strict=False))
        # The input selects the branch, so the result is not a weight.
        return [TensorInfo.intern(f.dtype, f.shape, f.value, f.fill, f.weight and f.known) for f in joined]

    def _infer_while(self, node: Node, inputs: list[TensorInfo]) -> list[TensorInfo] | None:
        cond, body = node.bodies
        if not len(inputs) == len(body.inputs) == len(body.outputs):
            return None
        state, _ = self._iterate(
            node, body, self._complete_arguments(body, inputs), {index: index for index in range(len(inputs))}
        )
        self._enter(cond, self._complete_arguments(cond, state))
        return state

    def _infer_loop(self, node: Node, inputs: list[TensorInfo]) -> list[TensorInfo] | None:
        (body,), count = node.bodies, len(inputs) - 2
        if count < 0 or len(body.inputs) != count + 2 or len(body.outputs) <= count:
            return None
        first = [*self._get_declarations(body)[:2], *self._complete_arguments(body, inputs)[2:]]
        first[0] = TensorInfo.intern("int64", first[0].shape or ())
        state, results = self._iterate(node, body, first, {index + 2: index + 1 for index in range(count)})
        steps: Size = Dim.fresh()
        with suppress(Refusal):
            steps = steps if (trip_count := Loop(node).trip_count) is None else trip_count
        return [*state[2:], *(_stack_info(facts, steps, 0) for facts in results[count + 1 :])]

    def _infer_scan(self, node: Node, inputs: list[TensorInfo]) -> list[TensorInfo] | None:
        (body,), arguments = node.bodies, node.arguments
        count = len(inputs) - arguments["scanned"]
        if not 0 <= count < len(inputs) == len(body.inputs) or len(body.outputs) < count:
            return None
        axes = dict(enumerate(arguments["input_axes"]))
        steps, slices = zip(
            *(_unstack_info(f, axes.get(index, 0)) for index, f in enumerate(inputs[count:])), strict=True
        )
        first = self._complete_arguments(body, [*inputs[:count], *slices])
        state, results = self._iterate(node, body, first, {index: index for index in range(count)})
        axes = dict(enumerate(arguments["output_axes"]))
        return [
            *state[:count],
            *(_stack_info(f, steps[0], axes.get(index, 0)) for index, f in enumerate(results[count:])),
        ]

    _RULES = {
        "call": _infer_call,
        "if": _infer_branches,
        "case": _infer_branches,
        "while": _infer_while,
        "loop": _infer_loop,
        "scan": _infer_scan,
    }

    def _iterate(
        self, node: Node, body: Graph, first: list[TensorInfo], carried: dict[int, int]
    ) -> tuple[list[TensorInfo], list[TensorInfo]]:
        """Return the arguments that are valid on every iteration, and the results. `carried` maps inputs to outputs."""
        outputs, state = body.outputs, list(first)
        changing = {
            index: to for index, to in carried.items() if outputs[to].skip_identities() is not body.inputs[index].output
        }
        # Starting from what an earlier visit inferred keeps nested loops from multiplying their passes.
        earlier = self._states.get(node, first)
        # TensorFlow enforces the shapes that a body declares; in ONNX they may describe the first iteration only.
        invariants = self._get_declarations(body) if node.op == "while" else [UNKNOWN_TENSOR_INFO] * len(state)
        for index in changing:
            state[index] = _mark_varying_dims(first[index], earlier[index] if node in self._states else None)
        while True:
            results = self._enter(body, state)
            widened = {
                index: facts
                for index, to in changing.items()
                if (
                    facts := _restrict_to_invariant(
                        widen_tensor_info(state[index], results[to]), state[index], invariants[index]
                    )
                )
                is not state[index]
            }
            if not widened:
                self._states[node] = state
                return state, results
            state = [widened.get(index, facts) for index, facts in enumerate(state)]

    def _enter(self, body: Graph, arguments: list[TensorInfo]) -> list[TensorInfo]:
        if body not in self._shared:
            self._run_with(body, arguments)
            return [port.facts for port in body.outputs]
        join = self._joins.setdefault(body, ArgumentJoin(arguments))
        join.admit(arguments)
        self._run_with(body, join.facts)
        return join.translate_results(arguments, [port.facts for port in body.outputs])

    def _run_with(self, graph: Graph, arguments: Sequence[TensorInfo]) -> None:
        inputs = [*arguments, *(capture.output.facts for capture in graph.captures)]
        if self._last_arguments.get(graph) != inputs:
            self._last_arguments[graph] = inputs
            for node, facts in zip(graph.inputs, arguments, strict=True):
                node.output.facts = facts
            self._run(graph)

    def _get_declarations(self, body: Graph) -> list[TensorInfo]:
        if body not in self._declared:
            self._declared[body] = [node.output.facts for node in body.inputs]
        return self._declared[body]

    def _complete_arguments(self, body: Graph, inputs: Sequence[TensorInfo]) -> list[TensorInfo]:
        """Return one argument per input: the caller's information, completed by the body's declaration."""
        padded = [*inputs, *[UNKNOWN_TENSOR_INFO] * len(body.inputs)]
        return list(map(_fill_from_declaration, padded, self._get_declarations(body), strict=False))


def widen_tensor_info(assumed: TensorInfo, actual: TensorInfo) -> TensorInfo:
    """Widen a loop variable's information to cover its next value. Returns `assumed` itself if that covers it."""
    if assumed.shape is None:
        return assumed
    if actual.shape is None or len(actual.shape) != len(assumed.shape):
        return TensorInfo.intern(assumed.dtype)
    stale = [
        not _is_varying(a) and resolve_dim(a) != resolve_dim(b)
        for a, b in zip(assumed.shape, actual.shape, strict=True)
    ]
    if not any(stale):
        return assumed
    sizes = (_create_varying_dim() if is_stale else size for size, is_stale in zip(assumed.shape, stale, strict=True))
    return TensorInfo.intern(assumed.dtype, tuple(sizes))


def _create_varying_dim() -> Dim:
    return Dim.fresh("varying", SymbolRole.LOOP_VARYING)


def _is_varying(size: Size) -> bool:
    return has_role(size, SymbolRole.LOOP_VARYING)


def _mark_varying_dims(first: TensorInfo, earlier: TensorInfo | None) -> TensorInfo:
    """Return a loop variable's initial information, with the dimensions that varied in an earlier visit."""
    # A size that varies in an outer loop must still be able to turn out to vary in this one.
    shape = first.shape and tuple(_create_varying_dim() if _is_varying(size) else size for size in first.shape)
    if shape is not None and earlier is not None:
        if earlier.shape is None or len(earlier.shape) != len(shape):
            return TensorInfo.intern(first.dtype)
        shape = tuple(old if _is_varying(old) else size for size, old in zip(shape, earlier.shape, strict=True))
    return TensorInfo.intern(first.dtype, shape)


def _restrict_to_invariant(widened: TensorInfo, assumed: TensorInfo, invariant: TensorInfo) -> TensorInfo:
    """Return `widened`, but no wider than the loop's shape invariant."""
    if widened is assumed or assumed.shape is None or invariant.shape is None or assumed.dtype in HANDLES:
        return widened
    if len(invariant.shape) != len(assumed.shape):
        return widened
    loose = widened.shape or [size if _is_varying(size) else _create_varying_dim() for size in assumed.shape]
    sizes = zip(assumed.shape, invariant.shape, loose, strict=True)
    shape = tuple(size if size == fixed and isinstance(size, int) else new for size, fixed, new in sizes)
    return assumed if shape == assumed.shape else TensorInfo.intern(assumed.dtype, shape)


def _fill_from_declaration(argument: TensorInfo, declared: TensorInfo) -> TensorInfo:
    shape = argument.shape
    if shape is None:
        # Each call gets new dynamic dimensions.
        shape = declared.shape and tuple(size if isinstance(size, int) else Dim.fresh() for size in declared.shape)
    elif declared.shape is not None and len(declared.shape) == len(shape):
        pairs = zip(shape, declared.shape, strict=True)
        shape = tuple(
            declared_size if isinstance(declared_size, int) and repr(size) == "?" else size
            for size, declared_size in pairs
        )
    if shape == argument.shape and (argument.dtype or not declared.dtype):
        return argument
    return TensorInfo.intern(argument.dtype or declared.dtype, shape, argument.value, argument.fill, argument.weight)


def _get_info(port: Port | None) -> TensorInfo:
    return port.facts if port else UNKNOWN_TENSOR_INFO


def _unstack_info(facts: TensorInfo, axis: int) -> tuple[Size, TensorInfo]:
    """Return the number of slices along `axis`, and the information of one."""
    if facts.shape is None or not -len(facts.shape) <= axis < len(facts.shape):
        return Dim.fresh(), TensorInfo.intern(facts.dtype)
    sizes = list(facts.shape)
    return sizes.pop(axis), TensorInfo.intern(facts.dtype, tuple(sizes))


def _stack_info(facts: TensorInfo, steps: Size, axis: int) -> TensorInfo:
    if facts.shape is None:
        return TensorInfo.intern(facts.dtype)
    sizes = list(facts.shape)
    sizes.insert(axis % (len(sizes) + 1), steps)
    return TensorInfo.intern(facts.dtype, tuple(sizes))
