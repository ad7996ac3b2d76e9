"""Run-time checks around an attention kernel. Where one fails, primitive ops compute the layer instead."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from scopefuse import CacheTable, OnnxBuilder, Port, Shape, require, resolve_dim
from scopefuse_nn.attention import primitives
from scopefuse_nn.attention.definition import QUERIES, AttentionAttributes
from scopefuse_nn.attention.layouts import filter_letters
from scopefuse_nn.attention.masking import Step
from scopefuse_nn.attention.operands import AttentionOperands
from scopefuse_nn.conditions import Condition, all_of, compare_sizes, emit_sum_of_squares, is_below, select_branch
from scopefuse_nn.size_analysis import Axis, read_size

# No score overflows below this sum of squares.
_MAX_ENERGY = 1e30
_MAX_FEW_QUERIES = 16
# Up to so many queries, or key elements for one query, the checks take more time than the kernel saves.
_MAX_UNCHECKED_QUERIES = 128
_MAX_UNCHECKED_KEY_ELEMENTS = 1 << 17
_FIRST_KEYS = CacheTable[Shape, Port]()


@dataclass
class RuntimeChecks:
    """Each is set only where analysis of the graph finds its hazard."""

    equal_axes: list[Axis] = field(default_factory=list)
    """Batch axes that share a name. The kernels do not broadcast them, and Expand would copy a whole input."""
    score_limit: float | None = None
    """The kernel has a lower fill than the original, which is the same only for scores of a smaller magnitude."""
    rejects_nan: bool = False
    """The original may discard a NaN that the kernel keeps."""
    rejects_zero: bool = False
    """The kernel may turn NaN into zero."""
    checks_output: bool = False
    """Whether to look for those two in the output. Otherwise the operands must be finite, which scans the keys."""

    @property
    def rejects_non_finite(self) -> bool:
        return self.rejects_nan or self.rejects_zero

    @property
    def needs_branch(self) -> bool:
        return bool(self.equal_axes or self.score_limit or self.rejects_non_finite)


def emit_checked(
    b: OnnxBuilder,
    checks: RuntimeChecks,
    are_operands_valid: Condition,
    emit_kernel: Callable[[], Port],
    emit_epilogue: Callable[[Port], Port],
    emit_fallback: Callable[[], Port],
) -> Port:
    """Return `emit_epilogue(emit_kernel())` where the checks pass, and otherwise `emit_fallback()`."""
    checks_output = checks.rejects_non_finite and checks.checks_output

    def select_result(is_exact: Condition, emit_result: Callable[[], Port]) -> Port:
        if isinstance(is_exact, bool):
            return emit_result() if is_exact else emit_fallback()
        return b.emit_fallback(is_exact, emit_result, emit_fallback)

    def check_output(y: Port) -> Port:
        values = b.op("Reciprocal", b.cast(y, "float32")) if checks.rejects_zero else y
        return b.op("Less", emit_sum_of_squares(b, [values]), math.inf)

    def emit_with_verdict() -> list[Port]:
        y = emit_kernel()
        return [check_output(y), emit_epilogue(y)]

    def emit_placeholders() -> list[Port]:
        output = b.site.outputs[0]
        return [b.constant(False), b.op("Reshape", b.constant(0, output.dtype), [1] * len(output.shape or ()))]

    precondition = all_of(b, _are_sizes_equal(b, checks.equal_axes), are_operands_valid)
    if not checks.equal_axes and not (checks.score_limit and checks.checks_output):
        # The kernel accepts every input and is nearly always exact, so it stays in the enclosing graph.
        y = emit_kernel()
        return select_result(all_of(b, precondition, not checks_output or check_output(y)), partial(emit_epilogue, y))
    if not checks_output:
        return select_result(precondition, lambda: emit_epilogue(emit_kernel()))
    is_exact, y = select_branch(b, precondition, emit_with_verdict, emit_placeholders)
    return select_result(is_exact, lambda: y)


def _are_sizes_equal(b: OnnxBuilder, axes: Sequence[Axis]) -> Condition:
    if not axes:
        return True
    sizes = b.sizes([read_size(b, *axis) for axis in axes])
    # Shape inference would take an Equal of two sizes with one name for true.
    are_equal = b.op("Equal", *(b.op(op, sizes, since=12) for op in ("ReduceMin", "ReduceMax")))
    b.declare_heuristic(are_equal)
    return are_equal


def check_operands(
    b: OnnxBuilder,
    checks: RuntimeChecks,
    qkv: Sequence[Port],
    bias: Port | None,
    operands: AttentionOperands,
    scale: float,
) -> Condition:
    """`qkv` are the kernel's operands. Pass `bias` only if it can be NaN."""
    q, k, v = qkv
    is_bounded = not checks.score_limit or _are_scores_bounded(b, checks, q, k, operands, scale)
    if not checks.rejects_non_finite or checks.checks_output:
        return is_bounded
    energy = emit_sum_of_squares(b, [q, k, v] if checks.rejects_zero else [q, k])
    is_bias_valid = not bias or b.op("Less", b.op("ReduceSum", bias, keepdims=0), math.inf)
    return all_of(b, is_bounded, is_below(b, energy, _MAX_ENERGY), is_bias_valid)


def _are_scores_bounded(
    b: OnnxBuilder, checks: RuntimeChecks, q: Port, k: Port, operands: AttentionOperands, scale: float
) -> Condition:
    """The bound scans the keys. For few queries that costs more than the primitive ops, which are then used."""
    depth, limit = operands.get_size("d"), checks.score_limit or 0.0
    query_count = operands.get_size("t") if operands.may_have_few_queries and b.has_runtime else None
    is_worth_scanning = query_count is None or compare_sizes(b, "Greater", query_count, _MAX_FEW_QUERIES)
    b.require_faster(is_worth_scanning, "keeping the scores above their fill would scan the keys, which is slower")
    if isinstance(is_worth_scanning, Port):
        b.declare_heuristic(is_worth_scanning)

    def check_bound() -> list[Port]:
        return [b.op("Less", primitives.emit_score_bound(b, q, k, depth, scale), limit**2)]

    return select_branch(b, is_worth_scanning, check_bound, lambda: [b.constant(False)])[0]


def select_faster_form(
    b: OnnxBuilder,
    operands: AttentionOperands,
    emit_primitives: Callable[..., Port],
    emit_kernel: Callable[[Condition], Port],
) -> Port:
    """For few queries on stored keys, primitive ops are faster than the kernel with its checks.

    The conditions depend only on sizes, so all layers share their nodes. `emit_kernel` takes a further precondition.
    """
    query_count, query_axis = operands.get_size("t"), operands.qkv[0].find_axis(operands.resolve("t"))
    are_several: Condition = True
    is_large: Condition = True
    if isinstance(query_count, Port) and query_axis and operands.resolve("t") == QUERIES[0]:
        b.add_test_variant({resolve_dim(query_axis[0].shape[query_axis[1]]): 1})
        are_several = compare_sizes(b, "Greater", query_count, 1)
        is_large = compare_sizes(b, "Greater", query_count, _MAX_UNCHECKED_QUERIES)
    elif query_count == 1:
        is_large = _is_cache_large(b, operands.unguarded_qkv[1].port)
    require(is_large, "for a single query on so few keys, the kernel's checks take more time than it saves")
    if isinstance(is_large, bool):
        return emit_kernel(True)
    # Tests cannot set a condition inside a branch, so they fail the kernel's checks through this copy.
    precondition = b.op("Identity", is_large)
    b.declare_heuristic(is_large)
    b.declare_heuristic(precondition)
    b.add_test_variant({}, {is_large: np.ones_like, precondition: np.ones_like})
    b.add_test_variant({}, {is_large: np.ones_like, precondition: np.zeros_like})
    b.add_test_variant({}, {is_large: np.zeros_like})

    def emit_by_size() -> list[Port]:
        return b.emit_if(is_large, lambda: [emit_kernel(precondition)], lambda: [emit_primitives()])

    return select_branch(b, are_several, emit_by_size, lambda: [emit_primitives(is_single_query=True)])[0]


def _is_cache_large(b: OnnxBuilder, keys: Port) -> Condition:
    """The first layer whose keys have this shape decides for the others."""
    if isinstance(element_count := math.prod(keys.shape), int):
        return element_count > _MAX_UNCHECKED_KEY_ELEMENTS
    first_keys = b.cache[_FIRST_KEYS]
    if keys.shape not in first_keys or first_keys[keys.shape].node not in b.graph:
        first_keys[keys.shape] = keys
    return b.op("Greater", b.op("Size", first_keys[keys.shape]), _MAX_UNCHECKED_KEY_ELEMENTS, since=9)


def emit_primitive_layer(
    b: OnnxBuilder,
    operands: AttentionOperands,
    steps: Sequence[Step],
    attrs: AttentionAttributes,
    *,
    is_single_query: bool = False,
) -> Port:
    """Emit the original steps, with the broadcasting of the original. A single query needs no transposes."""
    layouts = primitives.GROUPED_LAYOUTS if operands.is_grouped else primitives.UNGROUPED_LAYOUTS
    query_layout, key_layout, value_layout, result_layout, score_layout = map(operands.resolve, layouts)
    convert = partial(operands.converter.convert, broadcasts=True)

    def convert_queries(x: Port, source: str, target: str, *, is_single: bool) -> Port:
        moved = operands.converter.move_unit_axis(x, source, target, QUERIES[0]) if is_single else None
        return moved or convert(x, source, target, broadcasts=target is query_layout)

    def convert_mask(step: Step) -> Port | None:
        return step.mask and convert(operands.expand_mask(step.mask, step.layout), step.layout, score_layout)

    q, k, v = operands.unguarded_qkv
    # For stored keys, the kernel has scaled queries too. Otherwise onnxruntime moves the scale into the product.
    scale = None if operands.is_decoding else attrs["scale"]
    queries = q.port if scale else primitives.scale_queries(b, q.port, attrs["scale"], attrs["softcap"])
    queries = convert_queries(queries, q.layout, query_layout, is_single=is_single_query)
    qkv = queries, convert(*k, key_layout), convert(*v, value_layout)
    converted_steps = [replace(step, mask=convert_mask(step)) for step in steps]
    y = primitives.emit_primitive_attention(b, *qkv, converted_steps, attrs["softcap"], scale=scale, is_nan_rare=False)
    # A mask can broadcast a single query to several rows.
    has_single_row = is_single_query and not any(filter_letters(QUERIES, step.layout) for step in steps)
    y = convert_queries(y, result_layout, operands.output_layout, is_single=has_single_row)
    return b.cast(y, b.site.outputs[0].dtype)
