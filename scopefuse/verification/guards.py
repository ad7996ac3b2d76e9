"""The conditions under which equal results on test inputs are evidence of equal functions."""

from collections.abc import Container, Iterable, Sequence

from scopefuse.errors import Refusal, require
from scopefuse.graph.core import Node, Port
from scopefuse.graph.op_schema import OpCategory
from scopefuse.graph.region import Region
from scopefuse.graph.symbolic_dims import UNKNOWN, Dim, Size, Symbol, product, resolve_dim
from scopefuse.graph.tensor_info import MANTISSA_BITS
from scopefuse.graph.traversal import breadth_first, data_producers, select_dependents
from scopefuse.semantics.concrete_shapes import ConcreteShapes, find_evaluated_members
from scopefuse.semantics.interpreter import Interpreter, is_literal

MAX_TEST_ELEMENTS = 1 << 21
_SIZE_OPS = ("shape", "size")
# Designed inputs cannot cover every step of these; a formula that matches on several steps has accounted for them.
_STEP_FUNCTIONS = frozenset({"round", "floor", "ceil", "floor_div", "mod"})


def create_test_shapes(region: Region, variant: int = 0, *, shrink: bool = True) -> ConcreteShapes:
    """Return the shapes to test a region at. Refuses if its behaviour at a few sizes says nothing about the others."""
    steps = find_evaluated_members(region)
    for node in steps:
        _check_size_independent(node)
    _check_no_repeated_shift(steps)
    known = {*region.inputs, *(port for node in steps for port in node.outputs)}
    for node in steps:
        for port in node.operands:
            if port not in known:
                _check_literal(port, node)
    shapes = ConcreteShapes(region, variant, shrink=shrink)
    if shapes.max_element_count > MAX_TEST_ELEMENTS and not shrink:
        shapes = ConcreteShapes(region, variant)
    count = shapes.max_element_count
    require(count <= MAX_TEST_ELEMENTS, f"a test would need tensors of {count} elements", at=steps[0])
    # Other inputs may be empty, as the unused statistics of a batch norm are.
    data = filter(None, [*region.inputs[:1], *region.outputs])
    require(all(0 not in shapes.get_shape(port) for port in data), "the tensors are empty", at=steps[0])
    return shapes


def _check_size_independent(node: Node) -> None:
    has_reference = node.semantics and node.semantics.op.evaluate and node.pure
    require(has_reference, f"{node.type} has no reference implementation", at=node)
    if node.kind is OpCategory.RESHAPE:
        input_count, output_count = (resolve_dim(product(port.shape)) for port in (node.operands[0], node.output))
        require(input_count == output_count, f"the sizes that {node.name} reshapes to are unknown", at=node)
        return
    for name, value in node.arguments.items():
        is_known = UNKNOWN not in value if isinstance(value, list) else value is not UNKNOWN
        require(is_known, f"{node.name} takes its {name} at run time", at=node)
    if node.kind is OpCategory.INDEX:
        keeps_dims = not _changes_dynamic_dims(node) or _is_off_by_one(node)
        require(keeps_dims, f"{node.name} slices or concatenates a dynamic dimension", at=node)
    if node.op == "cast":
        require(node.output.dtype in MANTISSA_BITS, f"{node.name} rounds to {node.output.dtype}", at=node)


def _is_off_by_one(node: Node) -> bool:
    """Adding or dropping one element, whatever the size, is no window that only a longer input would show."""
    if node.op not in ("concat", "slice"):
        return False
    changes = [after - before for before, after in zip(node.operands[0].shape, node.output.shape, strict=True)]
    return [change for change in changes if change != 0] in ([1], [-1])


def _check_no_repeated_shift(steps: Sequence[Node]) -> None:
    """One element may be added and dropped once on each path. Repeated, that is a shift beyond the tested sizes."""
    applied_ops: dict[Node, set[str]] = {}
    for node in steps:
        applied_ops[node] = {op for port in node.operands for op in applied_ops.get(port.node, ())}
        if node.kind is OpCategory.INDEX and _changes_dynamic_dims(node):
            reason = f"{node.name} is the second {node.op} of a dynamic dimension on one path"
            require(node.op not in applied_ops[node], reason, at=node)
            applied_ops[node].add(node.op)


def _changes_dynamic_dims(node: Node) -> bool:
    return _collect_dynamic_dims(node.operands) != _collect_dynamic_dims(node.outputs)


def _collect_dynamic_dims(ports: Sequence[Port]) -> set[Size]:
    return {size for port in ports for size in map(resolve_dim, port.shape) if isinstance(size, Dim)}


def _check_literal(port: Port, consumer: Node) -> None:
    info = port.facts
    require(info.known, f"{consumer.name} reads {port}, which is neither an input nor a known constant", at=consumer)
    sizes = info.value.flat if info.value is not None and info.value.dtype == object else ()
    require(not any(map(_is_nonlinear_dim, sizes)), f"two sizes cannot determine {port}, a polynomial", at=consumer)


def _is_nonlinear_dim(size: object) -> bool:
    """A sum that contains a power can equal any other formula at the two tested sizes."""
    terms = size.terms if isinstance(size, Dim) else {}
    return len(terms) > 1 and any(len(set(monomial)) < len(monomial) for monomial in terms)


def check_dims_related(region: Region) -> None:
    """Refuse arithmetic with the dynamic size of an unrelated tensor: exporters give one name to sizes that differ."""
    for port in region.live_ins:
        if port.facts.value is None or is_literal(port):
            continue
        consumers = [node for node in port.consumers if node in region.members and node.outputs]
        consumers = [node for node in consumers if not node.output.facts.known]
        if any(port in node.operands for node in consumers):
            symbols = {symbol for size in port.facts.value.flat if isinstance(size, Dim) for symbol in size.symbols}
            own = _find_dim_carriers([operand for node in region.members for operand in node.operands], symbols)
            computation = breadth_first([port.node], data_producers, advance=lambda node: node.op not in _SIZE_OPS)
            for source in (node.operands[0] for node in computation if node.op in _SIZE_OPS):
                carriers = _find_dim_carriers([source], symbols)
                reason = f"{port} is a size of {source}, which need not equal the sizes of the layer"
                require(not carriers or not carriers.isdisjoint(own), reason, at=port.node)


def _find_dim_carriers(ports: Sequence[Port], symbols: set[Symbol]) -> set[Port]:
    """Return those of `ports` that have one of the dimensions, and the tensors that they inherit it from."""

    def has_dim(port: Port) -> bool:
        return any(isinstance(size, Dim) and not symbols.isdisjoint(size.symbols) for size in port.facts.shape or ())

    return set(breadth_first(ports, lambda port: port.node.operands, enter=has_dim))


def check_no_precision_loss(region: Region) -> None:
    """Rounding is part of the semantics: a fused op may round less than its members, but no cast may be lost."""
    check_no_narrowing_cast(region)
    for port in region.outputs:
        source_dtype = port.node.operands[0].dtype if port.node.op == "cast" else None
        if source_dtype in MANTISSA_BITS and port.dtype in MANTISSA_BITS:
            require(MANTISSA_BITS[source_dtype] >= MANTISSA_BITS[port.dtype], "ends in a wider type", at=port.node)
    input_bits = max(_list_mantissa_bits(filter(None, region.inputs[:1])), default=0)
    computed = (port for node in region.members if node.op not in ("cast", "identity") for port in node.outputs[:1])
    computed_bits = max(_list_mantissa_bits(computed), default=input_bits)
    require(input_bits <= computed_bits, "computes in a narrower type than its input")


def check_no_narrowing_cast(region: Region) -> None:
    """Refuse if a member, a fused member included, rounds to a float type that is narrower than the outputs."""
    output_bits = min(_list_mantissa_bits(region.outputs), default=0)
    for node in (*region.members, *(inner for member in region.members for body in member.bodies for inner in body)):
        if node.outputs and MANTISSA_BITS.get(node.output.dtype or "", output_bits) < output_bits:
            has_wider_input = any(port.dtype != node.output.dtype for port in node.operands[:1])
            is_cast = node.op in ("cast", "cast_like") or (node.op[:1].isupper() and has_wider_input)
            if is_cast and not node.output.facts.known:
                reason = f"{node.type} rounds to {node.output.dtype} inside the layer, and a fused op would not"
                raise Refusal(reason, at=node, hint="export the layer in one dtype, or with casts only at its ends")


def _list_mantissa_bits(ports: Iterable[Port]) -> list[int]:
    return [MANTISSA_BITS[port.dtype] for port in ports if port.dtype in MANTISSA_BITS]


def check_branch_coverage(
    interpreters: Sequence[Interpreter], *, allow_step_functions: bool = False, exempt: Container[Node] = ()
) -> None:
    """Refuse unless the test inputs cover every branch of each piecewise op that an output depends on.

    A member in `exempt` is exempt only if it does not depend on the values of a float input.
    """
    region = interpreters[0].region
    exempt = {node for node in region.members if node in exempt} - _find_float_dependents(region) if exempt else ()
    live = {port.node for port in region.outputs}
    for node in reversed(region.members):
        if node in live:
            live.update(port.node for port in node.inputs if port)
    for node in interpreters[0].coverage:
        is_exempt = node in exempt or node.output.facts.known or (allow_step_functions and node.op in _STEP_FUNCTIONS)
        if not is_exempt and (node in live or node not in region.members):
            branches = zip(*(each.coverage[node] for each in interpreters if node in each.coverage), strict=True)
            require(all(map(any, branches)), f"no test input covers every branch of {node.name}", at=node)


def _find_float_dependents(region: Region) -> set[Node]:
    sources = {port for port in region.inputs if port and port.dtype in MANTISSA_BITS and not port.facts.known}

    def get_value_inputs(node: Node) -> Sequence[Port | None]:
        return () if node.op in (*_SIZE_OPS, "rank", "full_like") else node.inputs

    return set(select_dependents(region.members, sources, get_value_inputs))
