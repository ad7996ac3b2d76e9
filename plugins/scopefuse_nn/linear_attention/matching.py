"""Binding the tensors of a candidate layer to the inputs and outputs of LinearAttention, by their values."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import permutations

import numpy as np

from scopefuse import (
    Array,
    Attributes,
    CacheTable,
    Node,
    Port,
    Refusal,
    Region,
    ScopeGraph,
    compute_value_key,
    find_first_verified,
    find_value_consumers,
    generate_random_values,
    is_within_tolerance,
    require,
)
from scopefuse_nn.linear_attention.dataflow import Geometry, LayerExtent, find_scaling
from scopefuse_nn.linear_attention.definition import (
    LAYOUTS,
    QUERY,
    STATE,
    VALUE,
    WHOLE_SEQUENCE,
    Layout,
    from_token_major,
    run_recurrence,
    to_token_major,
)
from scopefuse_nn.linear_attention.evaluation import SizedEvaluator, create_region, select_output
from scopefuse_nn.linear_attention.passes import is_outer_product
from scopefuse_nn.linear_attention.verification import TestSizes, list_lengths, list_test_sizes, probe_chunks

type Roles = Sequence[Port | None]
"""Query, key, value, state, decay and beta."""
type Binding = tuple[list[int | None], list[int], Attributes]
"""The inputs and the outputs, as indices into the tensors of a candidate, and the attributes."""

_BINDINGS = CacheTable[Hashable, Binding]()
_SAMPLE_SCALE = 0.2
"""Every role is stable at this scale, once a vector is divided by the root of its size."""


def match_layer(extent: LayerExtent, graph: ScopeGraph) -> tuple[Region, Attributes]:
    """Return the region and the attributes of the layer in `extent`, or refuse. Equal layers share a search."""

    cache = graph.run_cache[_BINDINGS]

    def match_inputs(geometry: Geometry, inputs: list[Port]) -> tuple[Region, Attributes]:
        assignments = list(_enumerate_roles(geometry, inputs))
        require(assignments, "no tensors have the shapes of query, key and value", near=False)
        evaluator = SizedEvaluator(inputs, _list_output_candidates(extent, inputs))
        region = evaluator.region
        ports = [*inputs, *region.outputs]
        # The fingerprint has no values of masks.
        masks = tuple(compute_value_key(port) for port in region.live_ins if port.facts.weight)
        if (key := (region.fingerprint, geometry, masks)) not in cache:
            cache[key] = _find_binding(evaluator, extent, geometry, assignments, ports)
        input_indices, output_indices, attrs = cache[key]
        roles = [None if index is None else ports[index] for index in input_indices]
        return _absorb_query_scale(roles, [ports[index] for index in output_indices], attrs)

    candidates = list(extent.list_inputs())
    require(candidates, "the operands have no common batch, token and head axes", near=False)
    return find_first_verified(match_inputs, candidates)


def _list_output_candidates(extent: LayerExtent, inputs: Sequence[Port]) -> list[Port]:
    """Return the descendants of the contractions, and any state that only a contraction's operand leads to."""
    between = create_region(inputs, [node.output for node in extent.contractions]).members
    nodes = Region([*extent.descendants, *(node for node in between if node.op == "add")], [], []).members
    return [node.output for node in nodes if node.op not in ("exp", "slice") or node in extent.descendants]


def _enumerate_roles(geometry: Geometry, inputs: Sequence[Port]) -> Iterator[Roles]:
    """Yield each assignment of all `inputs` that their shapes allow."""
    head_axis = geometry.layout.index("h")
    for roles in dict.fromkeys(permutations([*inputs, *[None] * (6 - len(inputs))])):
        query, key, value, state, decay, beta = roles
        if not (query and key and value and all(map(geometry.is_per_feature, (query, key, value)))):
            continue
        key_size = key.shape[-1]
        is_per_row = decay and geometry.is_per_feature(decay) and decay.shape[head_axis] == geometry.head_count
        is_per_row = is_per_row and decay and decay.shape[-1] == key_size
        if (
            query.shape[-1] == key_size
            and value.shape[head_axis] == geometry.head_count
            and (state is None or (geometry.is_state(state) and state.shape[2:] == (key_size, value.shape[-1])))
            and (decay is None or is_per_row or geometry.is_per_head(decay))
            and (beta is None or geometry.is_per_head(beta))
        ):
            yield roles


def _find_chunking(region: Region, geometry: Geometry) -> tuple[int, int]:
    """For a dynamic length: return the size that it is padded to a multiple of, and the number of unrolled chunks."""
    divisors = {node.operands[1].facts.number for node in region.members if node.op in ("mod", "floor_div")}
    if geometry.length or len(divisors) != 1 or not (chunk_size := divisors.pop()) or chunk_size < 1:
        return 0, 0
    indices: dict[Port, set[float | None]] = {}
    for node in region.members:
        if node.op == "gather" and not node.operands[0].dtype.startswith("int"):  # type: ignore[union-attr]
            indices.setdefault(node.operands[0], set()).add(node.operands[1].facts.number)
    return int(chunk_size), max(map(len, indices.values()), default=1)


def _find_binding(
    evaluator: SizedEvaluator, extent: LayerExtent, geometry: Geometry, assignments: Sequence[Roles], ports: list[Port]
) -> Binding:
    chunk_size, chunk_count = _find_chunking(evaluator.region, geometry)
    tensors = list(filter(None, assignments[0][: VALUE + 1]))
    inputs = ports[: len(ports) - len(evaluator.region.outputs)]

    def bind(sizes: TestSizes) -> Binding:
        arrays = draw_samples(inputs, sizes)
        values = evaluator.trace(arrays, partial=True)
        if any(node.output not in values for node in extent.contractions):
            # This raises the reason.
            SizedEvaluator(inputs, [node.output for node in extent.contractions]).trace(arrays)
        outputs = {port: values[port] for port in evaluator.region.outputs if port in values}
        for roles in assignments:
            if match := _match_outputs(roles, geometry.layout, values, outputs):
                matched, scale, output_layout = match
                attrs = {"scale": scale, "layout": geometry.layout, "output_layout": output_layout}
                attrs |= {"chunk_size": chunk_size or _measure_chunk_size(extent, geometry, values)}
                attrs |= {"chunk_count": chunk_count, "truncates": False}
                if attrs["chunk_size"]:
                    attrs |= probe_chunks(SizedEvaluator(roles, matched), roles, sizes, attrs)
                indices = [None if port is None else ports.index(port) for port in roles]
                return indices, list(map(ports.index, matched)), attrs
        raise Refusal("no tensor has the values of a linear, gated or delta recurrence", near=len(inputs) > VALUE + 1)

    length = list_lengths(chunk_size, chunk_count)[0]
    return find_first_verified(bind, zip(list_test_sizes(tensors, geometry.layout, length)))


def draw_samples(ports: Sequence[Port], sizes: TestSizes) -> list[Array]:
    """Return values for `ports` that keep the recurrence stable, whichever role each has."""
    arrays = [generate_random_values(sizes.get_shape(port), seed) * _SAMPLE_SCALE for seed, port in enumerate(ports)]
    return [x / math.sqrt(x.shape[-1]) if x.ndim >= len(sizes.layout) else x for x in arrays]


def fit_scale(actual: Array, unscaled: Array, port: Port) -> float:
    """Return the factor by which `actual`, the value of `port`, is a multiple of `unscaled`, or 0 if it is none."""
    if actual.shape != unscaled.shape:
        return 0.0
    scale = float(np.float32(np.vdot(actual, unscaled) / np.vdot(unscaled, unscaled)))
    return scale if is_within_tolerance(actual, unscaled * scale, port) else 0.0


def _match_outputs(
    roles: Roles, layout: Layout, values: Mapping[Port, Array], candidates: Mapping[Port, Array]
) -> tuple[list[Port], float, Layout] | None:
    """Return the candidates that are the output and the last state under `roles`, with the scale and the layout."""
    arrays = [
        port and (values[port] if i == STATE else to_token_major(values[port], layout)) for i, port in enumerate(roles)
    ]
    with np.errstate(all="ignore"):
        expected, expected_state = run_recurrence(*arrays)  # type: ignore[arg-type]
    layouts = [each for each in LAYOUTS if "t" in each or expected.shape[1] == 1]
    expected_by_layout = {each: from_token_major(expected, each) for each in layouts}
    outputs: dict[Port, tuple[float, Layout]] = {}
    states: dict[Port, None] = {}
    for port, actual in candidates.items():
        if actual.shape == expected_state.shape and is_within_tolerance(actual, expected_state, port):
            states[port] = None
        for output_layout, unscaled in expected_by_layout.items():
            if scale := fit_scale(actual, unscaled, port):
                outputs.setdefault(port, (scale, output_layout))
    if (output := select_output(outputs)) is None:
        return None
    members = create_region(roles, [output[0]]).members
    used = [port for port in states if any(node not in members for node in find_value_consumers(port))]
    return [output[0], *used[:1]], *output[1]


def _measure_chunk_size(extent: LayerExtent, geometry: Geometry, values: Mapping[Port, Array]) -> int:
    """Return the size of the products of tokens with tokens, or 0 if the state is updated one token at a time."""
    if geometry.length == 1 or any(map(is_outer_product, extent.ancestors)):
        return 0
    first = min(extent.contractions, key=lambda node: (not _is_masked(node, extent), node.topological_index))
    return int(values[first.output].shape[-1]) if geometry.length else WHOLE_SEQUENCE


def _is_masked(node: Node, extent: LayerExtent) -> bool:
    return all(consumer.op in ("mul", "where", "triangle", "neg") for consumer in find_value_consumers(node.output))


def _absorb_query_scale(roles: list[Port | None], outputs: list[Port], attrs: Attributes) -> tuple[Region, Attributes]:
    while roles[-1] is None:
        roles.pop()
    query = roles[QUERY]
    assert query
    if scaling := find_scaling(query.node):
        (unscaled, factor), members = scaling, create_region(roles, outputs).members
        if unscaled.facts.shape == query.shape and all(node in members for node in find_value_consumers(query)):
            roles[QUERY] = unscaled
            attrs = attrs | {"scale": attrs["scale"] * factor}
    return create_region(roles, outputs), attrs
