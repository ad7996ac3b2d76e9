"""The backward passes of layer and instance norm.

Autodiff emits about eighty nodes for one. The search starts at the forward pass's square root, expands backward to
the incoming gradient, evaluates its descendants, and takes as outputs the tensors that equal the formula's values.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from scopefuse import (
    Array,
    Attributes,
    FusionScopesResult,
    Interpreter,
    Node,
    Op,
    OpCategory,
    Port,
    Refusal,
    Region,
    ScopeGraph,
    ScopePass,
    Size,
    Trials,
    downstream,
    enclose,
    enumerate_cuts,
    find_ancestors,
    find_value_consumers,
    is_literal,
    is_shape_reader,
    is_within_tolerance,
    require,
    trace_consumers,
)
from scopefuse.loops import origin
from scopefuse.ops import reduced_axes
from scopefuse_nn.norms import check_weight_axes, reshape_per_channel

Statistic = Literal["inverse_deviation", "deviation"]
GRADIENTS = ("x", "scale", "bias")
_INPUT_COUNT = 5
_MAX_STEPS = 40
_SMALL_SIZES = (3, 5, 2, 7, 4, 6)


def _compute_gradients(
    dy: Array, x: Array, mean: Array, root: Array, scale: Array | None, axes: Sequence[int], statistic: Statistic
) -> tuple[Array, Array]:
    """Return the gradient of x, and that of the scale before it is summed."""
    inverse = root if statistic == "inverse_deviation" else 1 / root
    normalized, g, reduced = (x - mean) * inverse, dy if scale is None else dy * scale, tuple(axes)
    projection = normalized * (g * normalized).mean(reduced, keepdims=True)
    return inverse * (g - g.mean(reduced, keepdims=True) - projection), dy * normalized


def _sum_to_shape(full: Array, shape: tuple[int, ...]) -> Array:
    """Sum `full` over the axes along which a parameter of `shape` was broadcast."""
    broadcast_axes = tuple(axis for axis in range(-full.ndim, 0) if -axis > len(shape) or shape[axis] == 1)
    return np.reshape(full.sum(broadcast_axes), shape)


def layer_norm_grad(
    dy: Array,
    x: Array,
    mean: Array,
    root: Array,
    scale: Array | None = None,
    *,
    axes: Sequence[int],
    statistic: Statistic = "inverse_deviation",
    gradients: Sequence[str] = GRADIENTS,
) -> list[Array]:
    """Return the `gradients` of a LayerNorm, from its input and its statistics."""
    dx, dscale = _compute_gradients(dy, x, mean, root, check_weight_axes(tuple(axes), x, scale), axes, statistic)
    shape = scale.shape if scale is not None else tuple(x.shape[a] if a in axes else 1 for a in range(min(axes), 0))
    by_name = {"x": dx, "scale": _sum_to_shape(dscale, shape), "bias": _sum_to_shape(dy, shape)}
    return [by_name[name] for name in gradients]


def instance_norm_grad(
    dy: Array,
    x: Array,
    mean: Array,
    root: Array,
    scale: Array | None = None,
    *,
    axis: int,
    statistic: Statistic = "inverse_deviation",
    gradients: Sequence[str] = GRADIENTS,
) -> list[Array]:
    """Return the `gradients` of an InstanceNorm with its channels along `axis`."""
    axes = _get_spatial_axes(x.ndim, axis)
    dx, dscale = _compute_gradients(dy, x, mean, root, reshape_per_channel(axis, x, scale), axes, statistic)
    shape = (x.shape[axis],) if scale is None else scale.shape
    by_name = {"x": dx, "scale": dscale.sum((0, *axes)).reshape(shape), "bias": dy.sum((0, *axes)).reshape(shape)}
    return [by_name[name] for name in gradients]


def _get_spatial_axes(rank: int, axis: int) -> list[int]:
    return [other for other in range(1 - rank, 0) if other != axis]


def _sample_inputs(
    ports: Sequence[Port | None], attrs: Attributes, trial_index: int = 0, size: float = 1.0
) -> list[Array | None]:
    """Return random tensors and their statistics. The axes that are not normalized shrink."""
    assert ports[1]
    static_shape, rng = ports[1].shape, np.random.default_rng(trial_index)
    axes = tuple(attrs["axes"] if "axes" in attrs else _get_spatial_axes(len(static_shape), attrs["axis"]))
    kept = {
        dim for dim in static_shape if isinstance(dim, int) and (dim <= 8 or dim in [static_shape[a] for a in axes])
    }
    small_sizes = itertools.islice(itertools.cycle(_SMALL_SIZES), trial_index, None)
    sizes: dict[Size, int] = {
        dim: dim if isinstance(dim, int) and dim in kept else next(small_sizes) for dim in static_shape
    }
    shape = Trials.check_input_size([sizes[dim] for dim in static_shape], ports[1])
    x = (rng.normal(size=shape) + 0.7) * size
    deviation = np.sqrt(x.var(axes, keepdims=True) + size**2 / 10)
    root = deviation if attrs["statistic"] == "deviation" else 1 / deviation

    def sample_input(port: Port) -> Array:
        if not _is_parameter(port):
            return rng.normal(size=shape)
        return rng.normal(size=[sizes.get(dim, dim) for dim in port.shape if isinstance(dim, int)])

    others = [sample_input(port) if port else None for port in ports[4:]]
    return [rng.normal(size=shape), x, x.mean(axes, keepdims=True), root, *others]


def _generate_inputs(region: Region, attrs: Attributes) -> Iterator[list[Array | None]]:
    for node in region.members:
        if node.semantics and node.semantics.op.branches and node.op != "where" and any(map(_is_data, node.operands)):
            # Values of both signs cross a threshold of zero, such as a variance's lower bound, at every magnitude.
            at_zero = any(port.facts.fill == 0 for port in node.operands) and len(node.operands) == 2
            require(at_zero, f"{node.name} is not smooth", at=node)
    for trial_index, size in enumerate((1.0, -1e4, 1e-6)):
        yield _sample_inputs(region.inputs, attrs, trial_index, size)


LAYER_NORM_GRAD = Trials("LayerNormGrad", layer_norm_grad, _generate_inputs, every_piece=False).op
INSTANCE_NORM_GRAD = Trials("InstanceNormGrad", instance_norm_grad, _generate_inputs, every_piece=False).op


def _is_data(port: Port) -> bool:
    """Return whether `port` is an activation, as opposed to a weight or a shape."""
    source = port.node.operands[0] if port.node.op == "cast" else port
    return "float" in (source.dtype or "float") and not port.facts.weight and not port.facts.known


def _is_parameter(port: Port) -> bool:
    facts = port.facts
    if not facts.weight or "float" not in (facts.dtype or "") or facts.shape is None:
        return False
    long_axes = [size for size in facts.shape if size != 1]
    static = all(isinstance(size, int) for size in long_axes)
    return static and (len(long_axes) == 1 or (len(long_axes) > 1 and facts.fill is None))


def _is_arithmetic(node: Node) -> bool:
    return bool(node.pure and node.semantics and node.semantics.op.evaluate) and node.kind is not OpCategory.CONTRACT


@dataclass
class _Forward:
    """A forward normalization, identified by the square root of its variance."""

    root: Port
    mean: Port
    tensors: set[Port]
    """The tensors computed from x and weights with no other reduction, which a backward pass may read or recompute."""

    @staticmethod
    def from_root(root: Node) -> _Forward | None:
        means: list[Node] = []

        def is_traversable(node: Node) -> bool:
            if node.op == "mean" and len(means) < 2:
                means.append(node)
            return len(means) < 2 and (node.kind is OpCategory.ELEMENTWISE or node.op == "mean")

        find_ancestors([root.output], is_traversable, _is_data, depth=_MAX_STEPS)
        means = [node for node in means if node.arguments["keepdims"]]
        means = [node for node in means if all(is_literal(port) for port in node.inputs[1:] if port)]
        if len(means) < 2:
            return None
        mean = min(means, key=lambda node: node.operands[0].node.topological_index)
        # A two-pass variance centers its input twice. The first mean is the layer's statistic.
        if (centering := mean.operands[0].node).op == "sub":
            x, first = centering.operands[0], origin(centering.operands[1]).node
            if first.op == "mean" and first.operands[0] is x:
                means.append(mean := first)

        def admits(node: Node, reached: set[Port]) -> bool:
            is_derived = all(port in reached or not _is_data(port) for port in node.operands)
            return is_derived and (node.kind is OpCategory.ELEMENTWISE or node in means)

        nodes = downstream(mean.operands[:1], admits, _MAX_STEPS)
        return _Forward(root.output, mean.output, {mean.operands[0], *(node.output for node in nodes)})

    @property
    def x(self) -> Port:
        return self.mean.node.operands[0]

    @property
    def axes(self) -> list[int]:
        return [axis - self.x.rank for axis in reduced_axes(self.mean.node)]

    @property
    def last_consumer(self) -> Node:
        return max(find_value_consumers(self.root), key=lambda node: node.topological_index)

    def enumerate_incoming_gradients(self) -> Iterator[Port]:
        """Yield the candidates for dy, nearest first: the tensors on every path from the loss to `last_consumer`."""

        def is_gradient(port: Port) -> bool:
            return _is_data(port) and port not in self.tensors

        anchors = set(self.last_consumer.outputs[:1]) - self.tensors
        for _, inputs in enumerate_cuts(anchors, lambda node, _: _is_arithmetic(node), is_gradient, _MAX_STEPS):
            if len(inputs) == 1 and not self._is_reduced(inputs[0]):
                yield inputs[0]

    def _is_reduced(self, port: Port) -> bool:
        shape, full = port.facts.shape or self.x.shape, self.x.shape
        return len(shape) != len(full) or any(a == 1 != b for a, b in zip(shape, full, strict=True))


@dataclass
class _Backward:
    """The descendants of a candidate for the incoming gradient `dy`."""

    forward: _Forward
    dy: Port
    addends: dict[Port, set[Port]] = field(default_factory=dict)
    """For each tensor that depends on dy: the external terms that were added to it."""

    def __post_init__(self) -> None:
        self.addends[self.dy] = set()
        self.nodes = downstream([self.dy, self.forward.x], self._admits)
        leaves = dict.fromkeys(port for node in self.nodes for port in node.operands)
        self.parameters = [port for port in leaves if _is_parameter(port)]
        self.terms = [port for port in leaves if any(port in terms for terms in self.addends.values())]

    def _admits(self, node: Node, reached: set[Port]) -> bool:
        missing = {p for p in node.inputs if p and p not in reached and not p.facts.weight and not is_literal(p)}
        inherited = [self.addends[port] for port in node.operands if port in self.addends and _is_data(port)]
        if not _is_arithmetic(node) or self.dy.node is node or (missing and not (inherited and node.op == "add")):
            return False
        if inherited and not is_shape_reader(node):
            self.addends[node.output] = missing.union(*inherited)
        return True

    def match_op(self, op: Op, attrs: Attributes) -> tuple[list[Port | None], dict[str, Port]] | None:
        """Return the inputs and named outputs with which these nodes compute the gradient `op`, if any."""
        op_inputs = [self.dy, self.forward.x, self.forward.mean, self.forward.root]
        ports = [*op_inputs, *self.parameters, *self.terms]
        arrays = _sample_inputs(ports, attrs)
        region = Region([node for node in self.nodes if node.output not in op_inputs], ports, list(self.addends)[1:])
        values = Interpreter(region).trace(arrays, partial=True)
        for scale in (*self.parameters, None):
            try:
                dx, dscale, dbias = op.evaluate(*arrays[:4], scale and values[scale], **attrs)  # type: ignore[misc]
            except Refusal, ValueError:
                continue
            if output := self._find_port(values, dx, with_addends=True):
                sums = {"scale": dscale, "bias": dbias} if scale else {"bias": dbias}
                sum_ports = {name: self._find_port(values, total) for name, total in sums.items()}
                inputs = [*op_inputs, scale, *(term for term in self.terms if term in self.addends[output])]
                return inputs, {"x": output, **{name: port for name, port in sum_ports.items() if port}}
        return None

    def _find_port(self, values: dict[Port, Array], expected: Array, *, with_addends: bool = False) -> Port | None:
        def has_value(port: Port) -> bool:
            addends = [values[term] for term in self.addends[port] if with_addends]
            return is_within_tolerance(values[port], sum(addends, expected), self.forward.x)

        port = next((port for port in self.addends if port in values and has_value(port)), None)
        # An optimizer delays each gradient until all are computed, which a fused op does anyway.
        return port and trace_consumers(port, lambda node: node.op == "identity" and node.control_inputs)[-1]


class NormGrad(ScopePass):
    """The gradients of a layer or instance norm's input, scale and bias."""

    # Before the forward op, whose only other live-outs are then its mean and its square root.
    stage = -1
    ops = [LAYER_NORM_GRAD, INSTANCE_NORM_GRAD]

    def run(self, graph: ScopeGraph) -> Iterator[FusionScopesResult]:
        for root in graph.find("rsqrt", "sqrt"):
            if len({*find_value_consumers(root.output)}) > 1 and (forward := _Forward.from_root(root)):
                with graph.attempt(forward.last_consumer):
                    yield from self._fuse(forward, graph)

    def _fuse(self, forward: _Forward, graph: ScopeGraph) -> Iterator[FusionScopesResult]:
        candidates = list(forward.enumerate_incoming_gradients())
        matches = []
        for dy in candidates:
            backward = _Backward(forward, dy)
            for op, attrs in _list_op_variants(forward):
                if match := backward.match_op(op, attrs):
                    matches.append((op, attrs, *match))
            if any(len(outputs) == len(GRADIENTS) for *_, outputs in matches):
                break
        if candidates:
            require(matches, "no tensor equals the gradient of a layer or instance norm", at=forward.root.node)
            op, attrs, inputs, outputs = max(matches, key=lambda match: (len(match[3]), bool(match[2][4])))
            while inputs[-1] is None:
                inputs.pop()
            region = enclose(inputs, list(outputs.values()), graph.frames)
            yield _create_result(region, op.name, {**attrs, "gradients": list(outputs)})


def _list_op_variants(forward: _Forward) -> list[tuple[Op, Attributes]]:
    """As in the forward passes, a channels-last instance norm takes precedence where both match."""
    rank, axes = forward.x.rank, forward.axes
    shared = {"statistic": "inverse_deviation" if forward.root.node.op == "rsqrt" else "deviation"}
    variants: list[tuple[Op, Attributes]] = [(LAYER_NORM_GRAD, {"axes": axes, **shared})]
    for axis in (-1, 1 - rank) if rank > 2 else ():
        if axes == _get_spatial_axes(rank, axis):
            variants.insert(0 if rank > 3 or axis == -1 else 1, (INSTANCE_NORM_GRAD, {"axis": axis, **shared}))
    return variants


def _create_result(region: Region, op: str, attrs: Attributes) -> FusionScopesResult:
    """External terms that share a sum with the gradient of x are added to it by inner nodes."""
    terms = range(_INPUT_COUNT, len(region.inputs))
    if not terms:
        return FusionScopesResult.of(region, op, attrs)
    result = FusionScopesResult.of(region, op, {**attrs, "addends": len(terms)})
    op_inputs = [index if region.inputs[index] else None for index in range(_INPUT_COUNT)]
    last = result.add_inner_node(
        "gradient", op, *op_inputs, attrs=attrs, outputs=[None, *range(1, len(region.outputs))]
    )
    for term in terms:
        last = result.add_inner_node(f"add_{term}", "add", last.name, term)
    last.outputs = [0]
    return result
