"""Finding the input, the state and the outputs of a causal convolution, and verifying it."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import product

from scopefuse import (
    Array,
    Attributes,
    Node,
    OpCategory,
    Port,
    Refusal,
    Region,
    Trials,
    downstream,
    find_ancestors,
    find_first_verified,
    find_value_consumers,
    generate_random_values,
    is_within_tolerance,
    require,
    trace_producers,
)
from scopefuse_nn.linear_attention.convolution import (
    CAUSAL_CONV,
    PAST_STATE,
    SHRUNK_CHANNEL_COUNT,
    WEIGHT,
    X,
    causal_conv_with_state,
    shrink_shape,
)
from scopefuse_nn.linear_attention.evaluation import Inputs, SizedEvaluator, create_region, is_float, select_output

_DATA_MOVEMENT = ("cast", "slice", "pad")
_MAX_NODE_COUNT = 16
_SCALES = (1.0, 1e5, 1e-7)


def match_convolution(anchor: Node) -> tuple[Region, Attributes]:
    """Return the region and the attributes of the causal convolution around `anchor`, or raise `Refusal`."""
    if anchor.op == "conv":
        window, weight, *biases = anchor.operands
    else:
        window, weight, *biases = sorted(anchor.operands[0].node.operands, key=lambda port: port.facts.weight)
    x, past_state = _find_sources(window)
    require(x.rank == 3 and isinstance(x.shape[1], int), "the input is not [batch, channels, tokens]", near=False)
    nodes = downstream([window, *filter(None, [past_state])], _is_admitted_after(anchor), _MAX_NODE_COUNT)
    biases += (port for node in nodes if node.op == "add" for port in node.operands if port.facts.weight)
    for port in (weight, *biases[:1]):
        require(all(isinstance(size, int) for size in port.shape), f"the shape of {port} is dynamic", at=port.node)
        require(x.shape[1] in port.shape, f"{port} does not have an axis of channels", at=port.node, near=False)
    inputs = [x, weight, next(iter(biases), None), past_state]
    while inputs[-1] is None:
        inputs.pop()
    # The new state is the window, a part of it, or a part of what it is cut from.
    windows = [port for port in trace_producers(window, _moves_data) if port.node.op in ("concat", "pad")]
    nodes += (node for port in windows for node in port.consumers if _moves_data(node))
    candidates = Region([*nodes, *(port.node for port in windows)], [], []).members
    evaluator = SizedEvaluator(inputs, [node.output for node in candidates])
    dilation = (anchor.arguments.get("dilations") or [1])[0]
    return find_first_verified(
        lambda count: _match_outputs(evaluator, inputs, _draw_inputs(inputs, count, 0), dilation),
        zip(_list_channel_counts(x)),
    )


def _moves_data(node: Node) -> bool:
    is_listed = node.op in _DATA_MOVEMENT or (node.op == "concat" and all(map(_is_zero, node.operands[1:])))
    return is_listed and is_float(node.operands[0]) and is_float(node.output)


def _is_zero(port: Port) -> bool:
    return port.facts.number == 0 or (port.facts.known and 0 in (port.facts.shape or ()))


def _find_sources(window: Port) -> tuple[Port, Port | None]:
    """Return the new tokens and the state that `window` is made of."""
    source = trace_producers(window, lambda node: _moves_data(node) and not _splits_channels(node))[-1]
    if source.node.op == "concat" and source.node.arguments["axis"] in (-1, 2):
        *earlier, x = source.node.operands
        if len(earlier) == 1 and _is_zero(earlier[0]):
            return x, None
        # A rolled state is cut before the new token is appended.
        states = {find_ancestors([port], lambda node: node.op == "slice")[-1] for port in earlier}
        if len(states) == 1 and isinstance((state := states.pop()).shape[-1], int):
            return x, state
    return source, None


def _splits_channels(node: Node) -> bool:
    return (node.operands[0].facts.shape or ())[1:2] != (node.output.facts.shape or ())[1:2]


def _is_admitted_after(anchor: Node) -> Callable[[Node, set[Port]], bool]:
    def admits(node: Node, reached: set[Port]) -> bool:
        if node is anchor or (anchor.op == "sum" and node is anchor.operands[0].node):
            return True
        is_bias = node.op == "add" and anchor.op == "sum" and any(port.facts.weight for port in node.operands)
        is_listed = _moves_data(node) or node.kind is OpCategory.RESHAPE or node.op == "Silu"
        return is_bias or (is_listed and node.operands[0] in reached)

    return admits


def _list_channel_counts(x: Port) -> list[int]:
    """Channels shrink by their number, which fails if another size is the same."""
    count = x.shape[1]
    assert isinstance(count, int)
    return [SHRUNK_CHANNEL_COUNT, count] if count > SHRUNK_CHANNEL_COUNT**2 else [count]


def _draw_inputs(ports: Sequence[Port | None], channel_count: int, case_index: int, span: int = 16) -> Inputs:
    """The dynamic length is more than the `span` of the convolution, then less, and then 1. So is a length of 0."""
    x = ports[X]
    assert x
    dynamic_sizes = (2 - case_index % 2, channel_count, (2 * span + 5, 2, 1)[case_index])
    arrays: list[Array | None] = []
    for index, port in enumerate(ports):
        shape = shrink_shape(index, port.shape, x.shape[1], channel_count) if port else ()
        sizes = [size if isinstance(size, int) and size else dynamic_sizes[axis] for axis, size in enumerate(shape)]
        values = generate_random_values(Trials.check_input_size(sizes, port or x), case_index * len(ports) + index)
        arrays.append(values * (1 if index == WEIGHT else _SCALES[case_index]) if port else None)
    return arrays


def _match_outputs(
    evaluator: SizedEvaluator, inputs: Sequence[Port | None], arrays: Inputs, dilation: int
) -> tuple[Region, Attributes]:
    values = evaluator.trace(arrays, partial=True)
    outputs: dict[Port, Attributes] = {}
    states: dict[Port, None] = {}
    for attrs in _enumerate_attributes(dilation):
        try:
            expected, expected_state = causal_conv_with_state(*arrays, **attrs)  # type: ignore[arg-type]
        except ValueError as error:
            raise Refusal("the state is shorter than the convolution", near=False) from error
        for port in filter(values.__contains__, evaluator.region.outputs):
            if is_within_tolerance(values[port], expected, port):
                outputs[port] = attrs
            elif is_within_tolerance(values[port], expected_state, port):
                states[port] = None
    output = select_output({port: outputs[port] for port in evaluator.region.outputs if port in outputs})
    if output is None:
        raise Refusal("the convolution is not causal", near=False)
    members = create_region(inputs, [output[0]]).members
    used = [port for port in states if any(node not in members for node in find_value_consumers(port))]
    return create_region(inputs, [output[0], *used[-1:]]), output[1]


def _enumerate_attributes(dilation: int) -> Iterator[Attributes]:
    for activation, squeezes in product(("none", "silu"), (False, True)):
        yield {"dilation": dilation, "activation": activation, "squeezes": squeezes}


def check_region(region: Region, attrs: Attributes) -> None:
    """Refuse unless `region` is a CausalConvWithState with `attrs`, on long and short sequences."""
    evaluator, ports = SizedEvaluator(region.inputs, region.outputs), region.inputs
    x, weight = ports[X], ports[WEIGHT]
    assert x and weight
    span = math.prod(weight.shape) // x.shape[1] * attrs["dilation"]

    def evaluate(arrays: Inputs) -> list[Array]:
        return causal_conv_with_state(*arrays, **attrs)  # type: ignore[arg-type]

    def verify_at(channel_count: int) -> None:
        cases = [_draw_inputs(ports, channel_count, index, span) for index in range(len(_SCALES))]
        evaluator.trace(cases[0])
        if x.shape[2] == 0:
            cases.append(
                [array[..., :0] if index == X and array is not None else array for index, array in enumerate(cases[0])]
            )
        evaluator.verify(CAUSAL_CONV.name, evaluate, cases, (X, PAST_STATE))

    find_first_verified(verify_at, zip(_list_channel_counts(x)))
