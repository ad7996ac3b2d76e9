"""Matching an attention layer, starting at its softmax."""

from dataclasses import dataclass, field

from scopefuse import (
    Dim,
    Node,
    OpCategory,
    Port,
    Refusal,
    Region,
    find_value_consumers,
    is_data_movement,
    ops,
    require,
    resolve_dim,
    trace_consumers,
)
from scopefuse_nn.attention.contractions import (
    LAYOUT_CATEGORIES,
    Contraction,
    OperandSlot,
    get_operand,
    match_scaling,
    trace_rearrangements,
)
from scopefuse_nn.attention.paths import (
    SELECT_OPS,
    DeferredDivision,
    ScorePath,
    ValuePath,
    follows_query_key_product,
    has_shapes,
)


@dataclass
class AttentionMatch:
    """Two contractions, and the steps applied to the scores between them."""

    first: Contraction
    second: Contraction
    softmax: Node
    """Or the exponential, if the division by the sum follows the second contraction."""
    reduction: Node
    """The node that sums over the keys for the softmax."""
    values_slot: OperandSlot
    members: list[Node]
    """The one that computes the result is last."""
    scale: float
    softcap: float = 0.0
    steps: list[tuple[str, float]] = field(default_factory=list)
    masks: list[OperandSlot] = field(default_factory=list)
    probabilities: list[Port] = field(default_factory=list)
    """The result of the last step, in each layout and dtype that it has."""
    sink_nodes: list[Node] = field(default_factory=list)
    """From the concatenation that appends a sink logit to the scores, to the slice that drops its probability."""
    subtracts_maximum: bool = False

    @staticmethod
    def from_paths(scores: ScorePath, values: ValuePath, division: DeferredDivision | None) -> AttentionMatch:
        first, second, softmax = scores.contraction, values.contraction, scores.slots[-1][0]
        if first.is_dense:
            reason = f"the scores come from a dense layer, {first.product.name}, not from queries and keys"
            hint = "a layer that mixes the scores of its heads has no fused form"
            is_near = follows_query_key_product(softmax)
            raise Refusal(reason, at=first.product, hint=hint if is_near else "", near=is_near)
        reason = f"{second.product.name} scales the product with the values by {second.scale:g}"
        require(second.scale == 1, reason, at=second.product, hint="apply the factor after the sum over the keys")
        slots = [*scores.slots, *values.slots]
        members = [*first.nodes, *(node for node, _ in slots), *second.nodes, *(division.nodes if division else ())]
        reduction = division.total if division else softmax
        match = AttentionMatch(first, second, softmax, reduction, values.values_slot, members, first.scale)
        is_exposable = division is None
        for slot in slots:
            step_count = len(match.steps)
            match._add_step(slot)
            if len(match.steps) > step_count or slot[0].op == "slice":
                match.probabilities.clear()
            is_exposable = is_exposable and slot[0].kind is not OpCategory.REPEAT
            if is_exposable:
                match.probabilities.append(slot[0].output)
        match._find_sink_nodes([node for node, _ in slots])
        return match

    @property
    def output(self) -> Port:
        return self.members[-1].output

    @property
    def _is_normalized(self) -> bool:
        return any(name.endswith("softmax") for name, _ in self.steps)

    def _add_step(self, slot: OperandSlot) -> None:
        """Record what a node does to the scores, which are its operand at `slot`."""
        node, index = slot
        if node is self.softmax:
            overflows = (node.op == "exp" or node.arguments.get("overflows")) and not self.subtracts_maximum
            self.steps.append(("naive_softmax" if overflows else "softmax", 0.0))
        elif node.op == "concat":
            self._add_mask("sink", 0.0, (node, 1))
        elif node.op == "tanh":
            reason = f"the scores are capped after they are masked or capped, by {node.name}"
            require(not self.steps and not self.softcap, reason, at=node, hint="cap them once, before any mask or bias")
            self.softcap = 1.0
        elif node.op in SELECT_OPS:
            self._add_select(node, index)
        elif len(node.operands) > 1:
            self._add_arithmetic(node, (node, 1 - index))

    def _find_sink_nodes(self, path: list[Node]) -> None:
        bounds = [index for index, node in enumerate(path) if node.op in ("concat", "slice")]
        if bounds:
            names, node = [name for name, _ in self.steps], path[bounds[0]]
            is_paired = [path[index].op for index in bounds] == ["concat", "slice"]
            require(
                is_paired and names[names.index("sink") + 1] == "softmax",
                f"{node.type} {node.name} appends a column to the scores or drops one, and is no sink",
                at=node,
                hint="a sink is appended directly before the softmax, and dropped after it",
            )
            self.sink_nodes = path[bounds[0] : bounds[1] + 1]
            inner_ports = [node.output for node in self.sink_nodes[:-1]]
            self.sink_nodes += (node for node in self.members if node.op == "max" and node.operands[0] in inner_ports)

    def _add_select(self, node: Node, index: int) -> None:
        condition, fill = node.operands[0], node.operands[3 - index]
        if fill.facts.number is None:
            reason = f"{node.type} {node.name} replaces masked scores by {fill}, which is not a constant"
            raise Refusal(reason, at=node, hint="fill them with one number")
        if condition.node.op == "is_nan" and condition.node.operands == [node.operands[index]]:
            self.members.insert(0, condition.node)
            self.steps.append(("zero_nan", 0.0))
        else:
            self._add_mask("keep" if index == 1 else "drop", fill.facts.number, (node, 0))

    def _add_arithmetic(self, node: Node, other: OperandSlot) -> None:
        if len(node.operands) > 2:
            reason = f"{node.type} {node.name} has {len(node.operands)} operands"
            raise Refusal(reason, at=node, hint="combine the masks first, or apply them one by one")
        other_operand = get_operand(other)
        number = other_operand.facts.number
        if node.op in ("sub", "div") and other[1] == 0:
            reason = f"the scores are the second operand of {node.type} {node.name}"
            raise Refusal(reason, at=node, hint="they can be scaled or offset, but not inverted")
        if node.op in ("mul", "div") and number and (number == 1 or not self._is_normalized):
            self._rescale(number if node.op == "mul" else 1 / number)
        elif node.op == "maximum":
            if number is None:
                reason = f"{node.type} {node.name} bounds the scores by {other_operand}, which is not a constant"
                raise Refusal(reason, at=node, hint="bound them by one number")
            self.steps.append(("floor", number))
        elif node.op == "sub" and (max_nodes := _match_row_maximum(other_operand, node.operands[0])):
            self.members[:0] = max_nodes
            self.subtracts_maximum = True
        elif node.op in ("add", "sub"):
            if number != 0:
                self._add_mask("add", 1.0 if node.op == "add" else -1.0, other)
        else:
            self._add_mask(node.op, 0.0, other)

    def _add_mask(self, step: str, value: float, slot: OperandSlot) -> None:
        self.steps.append((step, value))
        self.masks.append(slot)

    def _rescale(self, factor: float) -> None:
        """Scaling the scores scales every term that was added to them."""
        self.scale *= factor
        self.softcap *= factor
        self.steps = [(step, value * factor) for step, value in self.steps]


@dataclass
class AttentionRegion:
    """A match with the head splits, repeats and scalings that only it uses, and the head merge after it."""

    match: AttentionMatch
    members: list[Node]
    entries: list[OperandSlot]
    """The two operands of the first contraction, in its order, and then the values."""
    output: Port
    scale: float

    @staticmethod
    def from_match(match: AttentionMatch, *, expand: bool) -> AttentionRegion:
        entries = [(match.first.product, 0), (match.first.product, 1), match.values_slot]
        region = AttentionRegion(match, list(match.members), entries, match.output, match.scale)
        if expand:
            region.entries = [region._expand_backward(slot, scales=slot is not match.values_slot) for slot in entries]
            region._expand_forward()
        return region

    def _expand_backward(self, slot: OperandSlot, *, scales: bool) -> OperandSlot:
        while len(find_value_consumers(port := get_operand(slot))) == 1 and not port.facts.weight:
            node = port.node
            if scales and (scaling := match_scaling(node)):
                index, factor = scaling
                self.scale *= factor
            elif preserves_values(node) and not _adds_dynamic_axis(node):
                index = 0
            else:
                break
            self.members.append(node)
            slot = node, index
        return slot

    def _expand_forward(self) -> None:
        """The merge ends at a tensor whose shape later layers read; otherwise the whole layer would stay live."""
        chain = trace_consumers(self.output, lambda node: node.kind in LAYOUT_CATEGORIES and has_shapes(node))
        while len(chain) > 1 and _has_external_shape_use(chain):
            chain.pop()
        self.members += [port.node for port in chain[1:]]
        self.output = chain[-1]


def _has_external_shape_use(chain: list[Port]) -> bool:
    has_shape_reader = any(node.op == "shape" for port in chain[:-1] for node in port.consumers)
    return has_shape_reader and bool(
        Region.from_nodes([port.node for port in chain], [], chain[-1:]).shape_used_tensors
    )


def _match_row_maximum(port: Port, scores: Port) -> list[Node]:
    """Return the nodes that compute `port` as the maximum of `scores`, if any. Softmax is invariant to it."""
    nodes = trace_rearrangements(port)
    return nodes if nodes[-1].op == "max" and nodes[-1].operands == [scores] else []


def preserves_values(node: Node) -> bool:
    if node.op == "cast":
        source, target = node.operands[0].dtype, node.output.dtype
        return has_shapes(node) and (source == target or (source in ("float16", "bfloat16") and target == "float32"))
    return is_data_movement(node) and (node.kind is not OpCategory.INDEX or ops.inserts_axes(node)) and has_shapes(node)


def _adds_dynamic_axis(node: Node) -> bool:
    """The size of such an axis could not be read from the layer's inputs."""
    is_resizing = node.kind in (OpCategory.RESHAPE, OpCategory.REPEAT)
    return is_resizing and _count_dynamic_axes(node.output) > _count_dynamic_axes(node.operands[0])


def _count_dynamic_axes(port: Port) -> int:
    return sum(isinstance(resolve_dim(size), Dim) for size in port.shape if not isinstance(size, int))
