"""The test inputs that verify an expert block.

Branches that depend on x, on the scores or on a running count must be covered. The others, such as the sign correction
of a division of indices, are accounted for by the routings: they use every expert, and load one beyond every constant.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np

from scopefuse import Array, Attributes, Dim, Node, Refusal, Region, Trials, breadth_first, require
from scopefuse_blocks.experts.definition import FIRST_WEIGHT_INDEX, Experts
from scopefuse_blocks.experts.overflow import find_zeroed_stage
from scopefuse_blocks.experts.probe import Probe, list_constants
from scopefuse_blocks.experts.routing import describe_indices, is_bounded, list_value_consumers

_SCALES = (1e-7, 1e-3, 30.0, 1e5)
_MAX_TOKEN_COUNT = 4096
_UNBOUNDED = 10**9
"""Exporters write "to the end" as an integer of at least this size."""


def check_experts(region: Region, attrs: Attributes) -> None:
    """Refuse unless `region` computes the MoE that `attrs` describe."""
    experts, inputs = Experts.decode(attrs), [port for port in region.inputs if port]
    require(len(region.inputs) == len(inputs) > FIRST_WEIGHT_INDEX, "an input of the experts is missing")
    claimed, proved = experts.routing, describe_indices(inputs[1])
    proved = proved and replace(proved, has_all_scores=claimed.has_all_scores, is_bounded=is_bounded(inputs[2]))
    require(claimed == proved, f"the router gives {proved}, not {claimed}", at=inputs[1].node)
    sizes = (experts.intermediate_size, experts.hidden_size)[:: -1 if experts.down.is_output_major else 1]
    matrix = inputs[experts.down.matrices[0]]
    require(matrix.shape[-2:] == sizes, f"the matrices of {matrix} are not {sizes[0]}x{sizes[1]}", at=matrix.node)
    probe = Probe(region, claimed, experts.hidden_size, experts.intermediate_size)
    _check_shapes(probe)
    stage = find_zeroed_stage(probe, experts)
    require(stage == experts.zeroed_stage, f"zeroed_stage is {stage}, not {experts.zeroed_stage}", at=matrix.node)
    cumulative_sums = (node for node in region.members if node.op == "cumsum")
    counting_nodes = breadth_first(cumulative_sums, list_value_consumers, enter=region.members.__contains__)
    context = ""

    def draw(*_: object) -> Iterator[list[Array]]:
        nonlocal context
        yield from _generate_inputs(probe)
        for inputs in _generate_overloads(probe):
            context = " where all tokens select the same experts, so these may have a capacity"
            yield inputs
        context = ""

    trials = Trials(
        "MoE",
        lambda *arrays, **_: experts.evaluate(arrays),
        draw,
        exempt_nodes=region.members.keys() - probe.value_nodes - counting_nodes.keys(),
        special_inputs=(0, 2),
    )
    try:
        trials(probe.region, attrs)
    except Refusal as refusal:
        raise Refusal(refusal.reason + context, at=refusal.at) from refusal


def _check_shapes(probe: Probe) -> None:
    """Refuse unless every tensor has shrunk as the inputs have, so that no slice depends on the real sizes."""
    for port, array in probe.interpreter.trace(probe.create_inputs()).items():
        for size, actual in zip(port.facts.shape or (), np.shape(array), strict=False):
            is_scaled = isinstance(size, Dim) or actual == probe.shrunk_sizes.get(size, size)
            require(is_scaled, f"{port.node.name} does not scale with the sizes of its inputs", at=port.node)


def _generate_inputs(probe: Probe) -> Iterator[list[Array]]:
    expert_count, k = probe.routing.expert_count, probe.routing.k
    # Special values go into the first and the last score of the first inputs, so those experts are selected.
    inputs = probe.create_inputs()
    rows = inputs[1].reshape(-1, k).copy()
    if probe.routing.has_all_scores and expert_count - 1 not in rows[-1]:
        rows[-1, -1] = expert_count - 1
    yield _replace_indices(probe, inputs, rows)
    covered_count = 0
    while covered_count < expert_count:
        yield (inputs := probe.create_inputs(expert_count, covered_count))
        covered_count += inputs[1].size
    yield probe.create_inputs(1, 1)
    constants = {abs(number) for node in probe.value_nodes for number in list_constants(node)}
    for scale in sorted({*_SCALES, *(number for number in constants if 1e-30 < number < 1e30)}):
        inputs = probe.create_inputs(probe.min_token_count + 5)
        rows = np.argsort(probe.generate_values((inputs[1].size // k, expert_count)))[:, :k]
        if not probe.routing.is_distinct:
            rows[-1] = rows[-1, 0]
        x, indices, scores, *others = _replace_indices(probe, inputs, rows)
        yield [x * scale, indices, scores, *others]
        yield [x, indices, scores * scale, *others]


def _generate_overloads(probe: Probe) -> Iterator[list[Array]]:
    expert_count, k = probe.routing.expert_count, probe.routing.k
    # A capacity may count the tokens along any one axis.
    overload = _find_max_count(probe) + 2 + probe.min_token_count if probe.dynamic_dim_count else 0
    for long_dim, first_expert in product(range(probe.dynamic_dim_count) or [None], (0, expert_count - k)):
        inputs = probe.create_inputs(overload, long_dim=long_dim)
        yield _replace_indices(probe, inputs, np.tile(first_expert + np.arange(k)[::-1], (inputs[1].size // k, 1)))


def _replace_indices(probe: Probe, inputs: list[Array], rows: Array) -> list[Array]:
    """Return `inputs` with the [tokens, k] indices `rows`, but for the tokens that keep every expert in use."""
    if probe.min_token_count > 1:
        rows[: probe.min_token_count] = inputs[1].reshape(rows.shape)[: probe.min_token_count]
    return [inputs[0], rows.reshape(inputs[1].shape).astype(inputs[1].dtype), *inputs[2:]]


def _find_max_count(probe: Probe) -> int:
    """Return the largest constant that could bound a number of tokens, as the capacity of an expert does."""
    bounds = [0.0]
    for node in probe.interpreter.steps:
        if node.op in ("slice", "top_k"):
            arguments = (np.array(node.arguments.get(name), object) for name in ("starts", "ends", "k"))
            sizes = [size for argument in arguments for size in argument.flat if isinstance(size, int)]
            bounds += map(abs, sizes) if _cuts_dynamic_axis(node) else ()
        elif node not in probe.value_nodes and node.op != "where" and not node.output.facts.known:
            bounds += map(abs, list_constants(node))
    bound = int(max(bound for bound in bounds if bound < _UNBOUNDED))
    require(bound < _MAX_TOKEN_COUNT, f"the constant {bound} could limit the tokens of an expert")
    return bound


def _cuts_dynamic_axis(node: Node) -> bool:
    shape, axes = node.operands[0].facts.shape, node.arguments.get("axes", [node.arguments.get("axis")])
    if shape is None or not isinstance(axes, list):
        return True
    return any(not isinstance(axis, int) or isinstance(shape[axis], Dim) for axis in axes)
