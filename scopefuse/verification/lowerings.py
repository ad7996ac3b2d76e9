"""Verifying the nodes that a lowering emitted against the fused type's reference."""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import cycle, product

import numpy as np

from scopefuse.errors import Refusal, require
from scopefuse.graph.assumptions import satisfy_assumption
from scopefuse.graph.core import Graph, Node, Port
from scopefuse.graph.op_schema import Attributes, Op
from scopefuse.graph.region import Region, find_live_ins, find_nodes_between, fingerprint
from scopefuse.graph.tensor_info import Array
from scopefuse.graph.traversal import breadth_first, data_producers, depth_first
from scopefuse.semantics.concrete_shapes import ConcreteShapes
from scopefuse.semantics.interpreter import BudgetExceeded, Inputs, Interpreter, as_outputs
from scopefuse.semantics.shape_inference import INFERENCE_ERRORS
from scopefuse.verification import guards
from scopefuse.verification.declarations import Declarations
from scopefuse.verification.input_generation import InputConstraints, InputGenerator, plan_special_values
from scopefuse.verification.verifier import NumericalMismatch, Verifier, create_reference, draw_samples, plan_inputs

_SMALL_ELEMENT_COUNT = 1 << 14
"""Tensors up to this size are not shrunk."""
_MAX_FULLY_TESTED_ELEMENTS = 1 << 17
"""Larger tensors that cannot shrink get only the first few test cases."""
_MAX_ELEMENT_COUNT = 1 << 22
_REDUCED_CASE_COUNT = 3


def find_emitted_region(
    emitted: Collection[Node], inputs: Sequence[Port | None], outputs: Sequence[Port], declarations: Declarations
) -> Region:
    """Return the region that computes `outputs` from the fused op's `inputs`.

    A lowering may read the tensor that an input is computed from. That tensor is then an input of the region, and the
    fused op's input is a further output. The replacements of such inputs come last.
    """
    boundary, heuristics = dict.fromkeys(filter(None, inputs)), declarations.heuristics

    def find_producers(node: Node) -> list[Node]:
        return [port.node for port in node.inputs if port and port not in boundary and port not in heuristics]

    replacements = list(_get_replaced_inputs(declarations).values())
    roots = [port.node for port in (*outputs, *replacements) if port not in boundary]
    members = dict.fromkeys(breadth_first(roots, find_producers, enter=lambda n: n in emitted and not n.is_constant))
    for node in [node for node in members if node.op == "shape"]:
        # Dimensions are symbols, which get the same sizes as those of the inputs.
        if node.operands[0].node not in members and node.output.facts.known:
            del members[node]
    declared = {source for sources in declarations.derived_inputs.values() for source in sources}
    foreign = [p for p in find_live_ins(members) if p not in boundary and p not in declared and not p.facts.known]
    if foreign := [port for port in foreign if port.node not in emitted]:
        members |= dict.fromkeys(find_nodes_between(foreign, boundary))
        members |= dict.fromkeys(find_nodes_between([*foreign, *boundary], foreign))
    members |= _find_derivations(declarations.derived_inputs, declared)
    derived = [port for port in boundary if port.node in members]
    # A constant is read with its real values, unless it is a declared source, which can then shrink.
    unknown = (port for port in find_live_ins(members) if port not in boundary and not port.facts.known)
    extra = [port for port in unknown if port in declared or not port.node.is_constant]
    # Emitted nodes may have equal topological indices, so they are sorted here.
    ordered = depth_first(members, data_producers, enter=members.__contains__)
    # Test cases address inputs by index, so the source of a derived input takes its index.
    upstream = {x: depth_first([x], lambda p: p.node.operands if p.node in members else ()) for x in derived}
    sources = {port: next((p for p in upstream[port] if p in extra), None) for port in derived}
    indexed = [sources.get(port, port) if port else None for port in inputs]
    return Region(
        ordered, [*indexed, *(port for port in extra if port not in indexed)], [*outputs, *derived, *replacements]
    )


def _find_derivations(ports: Collection[Port], sources: Collection[Port]) -> dict[Node, None]:
    """Return the nodes that compute `ports` from `sources`, constants and sizes."""

    def is_computed(port: Port) -> bool:
        return port not in sources and not port.facts.known and bool(port.node.inputs)

    upstream = breadth_first(ports, lambda port: filter(None, port.node.inputs), enter=is_computed)
    return dict.fromkeys(port.node for port in upstream)


def _get_replaced_inputs(declarations: Declarations) -> dict[Port, Port]:
    """Shapes are left out, since tests take them from the symbolic sizes."""
    return {port: new for port, new in declarations.replacements.items() if not port.facts.known}


def _list_bodies(nodes: Iterable[Node]) -> list[Graph]:
    return [each for node in nodes for body in node.bodies for each in (body, *_list_bodies(body))]


def compute_structure_key(region: Region) -> Hashable:
    """Like `Region.fingerprint`, but independent of the order in which the nodes were created or reused."""
    roots = [port.node for port in region.outputs]
    nodes = depth_first([*roots, *region.members], data_producers, enter=set(region.members).__contains__)
    bodies = ((fingerprint(body, body.outputs), *body.captures.values()) for body in _list_bodies(nodes))
    return fingerprint(nodes, [*region.inputs, *region.outputs]), *bodies


def verify_lowering(
    region: Region,
    inputs: Sequence[Port | None],
    op: Op,
    attrs: Attributes,
    constraints: InputConstraints,
    declarations: Declarations,
) -> str:
    """Refuse if the emitted `region` differs from `op`. Returns why it could not be compared, or "" if it was."""
    if op.evaluate is None:
        return f"{op.name} has no reference implementation"
    bodies = _list_bodies(region.members)
    for node in (*region.members, *(node for body in bodies for node in body if node.inputs)):
        if not (node.op == "if" or (node.semantics and node.semantics.op.evaluate)):
            return f"{node.type} has no reference implementation"
    guards.check_no_narrowing_cast(region)
    full_size = partial(ConcreteShapes, region, shrink=False, inputs_only=True)
    compare = partial(_compare, inputs=inputs, op=op, attrs=attrs, constraints=constraints, declarations=declarations)
    element_count, mismatch = full_size(0).max_element_count, None
    for create_shapes in _list_shrinking_strategies(region) if element_count > _SMALL_ELEMENT_COUNT else ():
        try:
            if create_shapes(0).max_element_count < min(element_count, _MAX_ELEMENT_COUNT):
                return compare(create_shapes)
        except NumericalMismatch as refusal:
            mismatch = refusal
        except Refusal:
            pass  # Sizes in attributes and in constants do not shrink with the tensors.
    if element_count <= _MAX_ELEMENT_COUNT:
        with suppress(BudgetExceeded):
            return compare(full_size)
    if mismatch:
        raise mismatch
    return "its tensors are too large to evaluate and cannot be shrunk"


def _list_shrinking_strategies(region: Region) -> list[Callable[..., ConcreteShapes]]:
    """By factors, which needs every shape; then by value, first of all sizes and then of those that no weight has."""
    shapes = [(port.facts.shape or (), port.facts.weight) for port in region.inputs if port]
    widths = {size for shape, is_weight in shapes for size in (shape if is_weight else shape[-1:])}
    by_value = partial(ConcreteShapes, region, inputs_only=True)
    strategies = [by_value, partial(by_value, fixed_sizes=widths)]
    if not _list_bodies(region.members):
        return [partial(ConcreteShapes, region), *strategies]
    # Factors do not pass through a body. A sequence length is among the largest sizes, and can shrink alone.
    sizes = {size for shape, _ in shapes for size in shape if isinstance(size, int)}
    return [*strategies, *(partial(by_value, fixed_sizes=sizes - {size}) for size in sorted(sizes, reverse=True)[:3])]


def _compare(
    create_shapes: Callable[..., ConcreteShapes],
    inputs: Sequence[Port | None],
    op: Op,
    attrs: Attributes,
    constraints: InputConstraints,
    declarations: Declarations,
) -> str:
    variants = [create_shapes(0), create_shapes(1)]
    variants += (create_shapes(0, dynamic_sizes=variant.sizes) for variant in declarations.test_variants)
    region, replaced = variants[0].region, list(_get_replaced_inputs(declarations))
    derived = [port for port in region.outputs if port in inputs and port not in region.inputs]
    require(set(replaced) <= set(derived), "it replaces a tensor that is not a derived input")
    # Kernels pin the sizes that their attributes state, as the fused op's attributes do.
    reference = create_reference(op, attrs, len(region.outputs) - len(derived) - len(replaced), prefer_pinned=True)
    interpreters = {shapes: Interpreter(region, shapes=shapes) for shapes in variants}
    derivation = Region(region.members, region.inputs, derived)
    derivations = {shapes: Interpreter(derivation, shapes=shapes) for shapes in variants if derived}
    verifier = Verifier(list(interpreters.values()), op.name)

    def compute_expected(shapes: ConcreteShapes, arrays: Inputs) -> list[Array]:
        derived_arrays = derivations[shapes].run(arrays) if derived else []
        values = dict(zip([*region.inputs, *derived], [*arrays, *derived_arrays], strict=True))
        outputs = as_outputs(reference(shapes, [values[port] if port else None for port in inputs]))
        return [*outputs, *derived_arrays, *(derived_arrays[derived.index(port)] for port in replaced)]

    def is_valid(shapes: ConcreteShapes, arrays: Inputs) -> bool:
        with suppress(Refusal, *INFERENCE_ERRORS), np.errstate(all="ignore"):
            return compute_expected(shapes, arrays) is not None
        return False

    plans = plan_inputs(variants[0], interpreters[variants[0]].steps, op.edge_cases(attrs) if op.edge_cases else ())
    # A known input keeps its value, so a plan that scales only that input would repeat the first plan.
    pinned = {index for index, port in enumerate(region.inputs) if port and port.facts.known}
    plans = [plan for plan in plans if not (set(plan.scales[:-1]) == {1.0} and len(plan.scales) - 1 in pinned)]
    variant_plans = [plans[0], *plan_special_values(_drop_duplicates(region.inputs))]
    if variants[0].max_element_count > _MAX_FULLY_TESTED_ELEMENTS:
        # A NaN takes the branch that guards against it.
        branch_plans = variant_plans[1:2] if _list_bodies(region.members) else []
        plans, variant_plans = [*plans[:_REDUCED_CASE_COUNT], *branch_plans], variant_plans[:1]
    cases = [(variants[index % 2], plan) for index, plan in enumerate(plans)]
    cases += product(variants[2:], variant_plans[:1])
    cases += zip(cycle(variants[2:]), variant_plans[1:], strict=False)
    further_constraints = [{}, {}, *(variant.constraints for variant in declarations.test_variants)]
    generators = {
        shapes: InputGenerator(shapes, {**_pin_known_inputs(shapes), **_compose(further, constraints)})
        for shapes, further in zip(variants, further_constraints, strict=True)
    }
    for shapes, plan in cases:
        evaluate = partial(verifier.evaluate, interpreters[shapes], reference=partial(compute_expected, shapes))
        if samples := draw_samples(generators[shapes], plan, evaluate, partial(is_valid, shapes)):
            verifier.compare(interpreters[shapes], samples, plan.description, test_members=False)
    executed = {body for interpreter in interpreters.values() for body in interpreter.executed_bodies}
    return "" if executed.issuperset(_list_bodies(region.members)) else "no test input takes one of its branches"


def _compose(first: InputConstraints, second: InputConstraints) -> InputConstraints:
    def apply_both(port: Port, array: Array) -> Array:
        return second[port](first[port](array))

    return {**first, **second, **{port: partial(apply_both, port) for port in first if port in second}}


def _drop_duplicates(ports: Sequence[Port | None]) -> list[Port | None]:
    return [None if port in ports[:index] else port for index, port in enumerate(ports)]


def _pin_known_inputs(shapes: ConcreteShapes) -> InputConstraints:
    """A lowering may rely on the value of an input that is known, and on the user's assumptions."""
    inputs = list(filter(None, shapes.region.inputs))
    pinned = {port: partial(lambda value, _: value, shapes.get_literal(port)) for port in inputs if port.facts.known}
    assumed = ((port, port.node.graph.assumptions.get(port)) for port in inputs)
    return {**pinned, **{port: partial(satisfy_assumption, value) for port, value in assumed if value}}
