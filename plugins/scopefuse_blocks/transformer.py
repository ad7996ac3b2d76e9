"""A whole transformer layer, built on the fused nodes inside it."""

from collections.abc import Container, Mapping, Sequence
from functools import cache
from itertools import dropwhile
from typing import Any

import numpy as np

from scopefuse import (
    Array,
    Attributes,
    BlockPass,
    FusionScopesResult,
    InputFactory,
    Node,
    Op,
    Port,
    Refusal,
    Region,
    ScopeGraph,
    ScopePattern,
    add_exclusive_producers,
    add_reentrant_paths,
    at_least,
    find_nodes_between,
    find_value_consumers,
    is_data_movement,
    ops,
    require,
    trace_producers,
)
from scopefuse_blocks.narrowing import narrow_block
from scopefuse_blocks.projections import is_projection
from scopefuse_blocks.residual import FEED_FORWARD, NORMS, Sublayer, find_sublayers, follow_norm, is_conversion
from scopefuse_blocks.steps import Reference, Step, StepWriter, run_steps


def transformer_block(*inputs: Array, steps: list[Step], outputs: list[Reference], **_: Any) -> list[Array]:
    """Run the `steps`. The first input and the first output are the residual stream."""
    return run_steps(inputs, steps, outputs, _list_step_ops())


def _check(region: Region, attrs: Attributes) -> None:
    """Verification by parts: each fused member was verified, so the steps must be the members and their wiring."""
    attention = next((node for node in region.members if node.op == "Attention"), None)
    if attention is None:
        raise Refusal("the region contains no attention")
    expected, expected_attrs = _match_block(attention, region.members)
    for name in ("members", "inputs", "outputs"):
        require(getattr(region, name) == getattr(expected, name), f"the {name} are not those of the layer")
    for name in sorted({*attrs, *expected_attrs}):
        require(attrs.get(name) == expected_attrs.get(name), f"the attribute {name} does not describe the layer")


def _shrink(
    inputs: Sequence[Port | None], attrs: Attributes, create: InputFactory
) -> tuple[list[Port | None], Attributes]:
    """A size can coincide with a head count, so the narrow block is run once to see that its shapes fit."""
    ports, attrs = narrow_block(inputs, attrs, create)
    shapes = [[size if isinstance(size, int) else 1 for size in port.shape] for port in ports if port]
    try:
        with np.errstate(all="ignore"):
            transformer_block(*map(np.ones, shapes), **attrs)
    except (ValueError, LookupError, TypeError) as error:
        raise Refusal(f"the block cannot be narrowed: {error}") from error
    return ports, attrs


TRANSFORMER_BLOCK = Op("TransformerBlock", transformer_block, check=_check, shrink=_shrink)


class TransformerBlock(BlockPass):
    """Self-attention, any cross-attention and a feed-forward network, with their norms and residual sums."""

    stage, enabled, overridable = BlockPass.stage + 1, False, True
    ops = (TRANSFORMER_BLOCK,)
    around = ("Attention",)
    pattern = ScopePattern(ops={"Attention": at_least(1), "|".join(FEED_FORWARD): 1, "|".join(NORMS): at_least(1)})

    def match(self, anchor: Node, nodes: Container[Node], graph: ScopeGraph) -> FusionScopesResult:
        region, attrs = _match_block(anchor, nodes)
        for name in (step["op"] for step in attrs["steps"] if step["op"] != "constant"):
            definition = _list_step_ops().get(name)
            is_known = definition and graph.ops.get(name, definition) is definition
            require(is_known, f"a block has no step of type {name}, which another plugin defines", at=anchor)
        return FusionScopesResult.of(region, TRANSFORMER_BLOCK.name, attrs)


def _match_block(attention: Node, nodes: Container[Node]) -> tuple[Region, Attributes]:
    sublayers = find_sublayers(attention, nodes)
    x, y = sublayers[0].source, max((each.total for each in sublayers), key=lambda port: port.node.topological_index)
    is_parallel = sublayers[-1].source is sublayers[-2].source
    is_post_norm = any(port.node.op in NORMS for port in trace_producers(sublayers[-1].source, is_conversion)[-1:])
    if is_post_norm and not is_parallel:
        y = _find_normalized_stream(y, nodes)
    members = dict.fromkeys([*find_nodes_between([x], [y]), *_find_memory_projections(sublayers, nodes)])

    def is_size_arithmetic(node: Node) -> bool:
        return node in nodes and node.output.facts.value is not None and not node.output.facts.weight

    region = Region(add_exclusive_producers(add_reentrant_paths(members), is_size_arithmetic), [x], [y])
    outside = next((node for node in region.members if node not in nodes), None)
    require(not outside, "the layer reaches beyond its scope", at=outside)
    outputs = [y, *(port for port in region.extra_live_outs if _is_used_outside(port, region))]
    writer = StepWriter(region.members, x, outputs)
    attrs = {
        "sublayers": [each.kind for each in sublayers],
        "post_norm": is_post_norm and not is_parallel,
        "parallel": is_parallel,
        "steps": writer.steps,
        "outputs": writer.outputs,
    }
    return Region(region.members, writer.inputs, outputs), attrs


def _find_normalized_stream(total: Port, nodes: Container[Node]) -> Port:
    """Return the norm of `total`. If the stream is transposed for the norm, include the inverse transpose."""
    chain = follow_norm(total, nodes)
    normalized = list(dropwhile(lambda port: port.node.op not in NORMS, chain))
    require(normalized, "the layer normalizes its stream after the attention, but not at its end", at=total.node)
    return next((port for port in normalized if port.facts.shape == total.facts.shape), normalized[0])


def _is_used_outside(port: Port, region: Region) -> bool:
    return port.facts.value is None and any(node not in region.members for node in find_value_consumers(port))


def _find_memory_projections(sublayers: list[Sublayer], nodes: Container[Node]) -> list[Node]:
    """Return the nodes that compute a cross-attention's keys and values, which do not depend on the stream."""
    members: list[Node] = []
    for port in (port for each in sublayers if each.kind == "cross_attention" for port in each.mixer.operands[1:3]):
        chain = trace_producers(port, lambda node: node in nodes and is_data_movement(node))
        if chain[-1].node in nodes and is_projection(chain[-1].node):
            members += (port.node for port in chain)
    return members


@cache
def _list_step_ops() -> Mapping[str, Op]:
    """The block's own package imports this module, so the plugins are imported on first use."""
    import scopefuse_blocks.experts
    import scopefuse_nn

    plugins = (scopefuse_nn, scopefuse_blocks, scopefuse_blocks.experts)
    passes = (scope_pass for plugin in plugins for scope_pass in plugin.scopefuse_passes())
    return {**ops.NEUTRAL_OPS, **{op.name: op for scope_pass in passes for op in scope_pass.ops}}
