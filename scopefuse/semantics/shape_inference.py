"""Inference of dtypes, shapes and short values from the declared inputs."""

import math
from collections.abc import Collection, Hashable, Sequence
from contextlib import suppress
from weakref import WeakKeyDictionary

import numpy as np

from scopefuse.graph.call_graph import CallGraph
from scopefuse.graph.core import Graph, Node, is_back_edge
from scopefuse.graph.op_schema import CONSTANT, INPUT, Attributes, BoundOp, OpCategory
from scopefuse.graph.symbolic_dims import UNKNOWN, Dim, Shape, Size, product
from scopefuse.graph.tensor_info import (
    INTEGERS,
    MANTISSA_BITS,
    UNKNOWN_TENSOR_INFO,
    Array,
    TensorInfo,
    is_small,
    round_array,
)
from scopefuse.limits import MAX_EXPANDED_ELEMENTS, MAX_RANK, MAX_SIZE
from scopefuse.semantics.control_flow_inference import SubgraphInference, widen_tensor_info
from scopefuse.semantics.ops.layout import require_static_shape

# What a rule raises when it cannot infer: UNKNOWN and None support almost no operation.
INFERENCE_ERRORS = (TypeError, ValueError, LookupError, ArithmeticError, StopIteration, AttributeError)
# On float vectors, these prepare a layer's weights. Folded, they would hide the layer whenever its weights are few or
# all equal.
_WEIGHT_ARITHMETIC = ("add", "sqrt", "rsqrt", "pow")
_KEEPS_FILL = (OpCategory.RESHAPE, OpCategory.TRANSPOSE, OpCategory.REPEAT)
_stale_value_info: WeakKeyDictionary[Graph, bool] = WeakKeyDictionary()


class ShapeInference:
    """Fills in `Port.facts`. The result is cached for nodes with the same semantics and input information."""

    def __init__(self, shared: Collection[Graph] = ()) -> None:
        self._cache: dict[Hashable, Sequence[TensorInfo]] = {}
        self._subgraphs = SubgraphInference(self.run, shared)

    @classmethod
    def through(cls, calls: CallGraph) -> None:
        """Infer a whole model. The information in a body is valid for all of its callers."""
        subgraphs, entries = cls(calls.shared)._subgraphs, set(calls.entries)
        for graph in calls.entries:
            subgraphs.start(graph)
        for graph in calls.order:
            if graph in entries:
                subgraphs.finish(graph)

    def run(self, graph: Graph) -> None:
        order = graph.sorted()
        loops = [n for n in order if n.op == "merge" and any(is_back_edge(p.node, n) for p in n.operands)]
        widened_infos: dict[Node, TensorInfo] = {}
        with np.errstate(all="ignore"):
            while True:
                for node in order:
                    if node.semantics is not CONSTANT and node.semantics is not INPUT:
                        self.visit(node)
                    if node in widened_infos:
                        node.output.facts = widened_infos[node]
                changes = {merge: facts for merge in loops if (facts := _widen_merge(merge))}
                if not changes:
                    return
                widened_infos |= changes

    def visit(self, node: Node) -> None:
        if node.bodies:
            inferred = self.complete_outputs(self._subgraphs.infer_outputs(node), node)
        elif (
            known := self._cache.get(key := (node.semantics, *[port and port.facts for port in node.inputs]))
        ) is None:
            inferred, is_complete = _infer_outputs(node)
            if is_complete and len(inferred) >= len(node.outputs):
                self._cache[key] = inferred
            else:
                inferred = self.complete_outputs(inferred, node)
        else:
            inferred = known
        for port, facts in zip(node.outputs, inferred, strict=False):
            port.facts = facts

    def complete_outputs(self, inferred: Sequence[TensorInfo], node: Node) -> Sequence[TensorInfo]:
        """Return the information of every output, of which `inferred` lacks some or has unknown parts."""
        padded = [*inferred, *[UNKNOWN_TENSOR_INFO] * len(node.outputs)]
        return [_complete_from_declaration(padded[index], node, index) for index in range(len(node.outputs))]


def _widen_merge(merge: Node) -> TensorInfo | None:
    """Return wider information for a loop variable whose shape changes between iterations, or None if it does not."""
    facts = merge.output.facts
    for port in merge.operands:
        if is_back_edge(port.node, merge):
            facts = widen_tensor_info(facts, port.facts)
    return None if facts is merge.output.facts else facts


def _infer_outputs(node: Node) -> tuple[Sequence[TensorInfo], bool]:
    """Return the information of a node's outputs, and whether it can be cached for structurally equal nodes."""
    if (semantics := node.semantics) is None:
        return [], False
    if semantics.op.infer:
        try:
            inferred = semantics.op.infer(node)
        except INFERENCE_ERRORS:
            return [], False
        return inferred, all(facts.known for facts in inferred) and _has_known_arguments(node)
    operands = [port.facts if port else None for port in semantics.operands(node.inputs)]
    arguments = node.arguments
    dtypes = _infer_dtypes(semantics, operands, arguments, len(node.outputs))
    shapes = _infer_shapes(semantics, operands, arguments)
    weight = semantics.op.pure and all(_is_constant(port.facts) for port in node.inputs if port)
    if shapes is None:
        return [TensorInfo.intern(dtype, weight=weight) for dtype in dtypes], False
    is_complete = all(dtypes) and not any(size is None for shape in shapes for size in shape)
    values, fill = _infer_values(semantics, operands, arguments, dtypes[0], shapes) if is_complete else (None, None)
    inferred = [
        TensorInfo.intern(dtype, shape, None if values is None else values[index], fill, weight)
        for index, (dtype, shape) in enumerate(zip(dtypes, shapes, strict=False))
    ]
    return inferred, is_complete and _has_known_arguments(node)


def _has_known_arguments(node: Node) -> bool:
    keywords = node.semantics.keywords if node.semantics else ()
    return all(port.facts.known for index, port in enumerate(node.inputs) if port and index in keywords)


def _infer_dtypes(
    semantics: BoundOp, operands: Sequence[TensorInfo | None], arguments: Attributes, count: int
) -> list[str | None]:
    rule, dtypes = semantics.op.dtype, [facts.dtype if facts else None for facts in operands]
    inferred: str | list[str | None] | None = rule if isinstance(rule, str) else None
    if rule is None:
        inferred = next(
            filter(None, dtypes if semantics.op.kind in (OpCategory.ELEMENTWISE, OpCategory.CONTRACT) else dtypes[:1]),
            None,
        )
    elif callable(rule):
        with suppress(*INFERENCE_ERRORS):
            inferred = rule(*dtypes, **arguments)
    return inferred if isinstance(inferred, list) else [inferred] * max(count, 1)


def _infer_shapes(
    semantics: BoundOp, operands: Sequence[TensorInfo | None], arguments: Attributes
) -> list[Shape] | None:
    op = semantics.op
    # Elsewhere None is an absent operand, so an unknown shape must not reach the rule.
    if op.shape is None or (op.kind is OpCategory.ELEMENTWISE and any(f and f.shape is None for f in operands)):
        return None
    try:
        inferred = op.shape(*[facts and facts.shape for facts in operands], **arguments)
        shapes = [
            tuple(map(_validate_size, shape)) for shape in (inferred if isinstance(inferred, list) else [inferred])
        ]
        return shapes if shapes and max(map(len, shapes)) <= MAX_RANK else None
    except INFERENCE_ERRORS:
        return None


def _validate_size(size: object) -> Size:
    # None marks the dimension for `_complete_from_declaration`, which replaces it.
    is_valid = isinstance(size, Dim) or (isinstance(size, int) and 0 <= size <= MAX_SIZE)
    return size if is_valid else None  # type: ignore[return-value]


def _infer_values(
    semantics: BoundOp,
    operands: Sequence[TensorInfo | None],
    arguments: Attributes,
    dtype: str | None,
    shapes: list[Shape],
) -> tuple[list[Array] | None, Array | None]:
    """Return the values of the outputs if they are short, or else the one value that fills them."""
    op, present = semantics.op, [facts for facts in operands if facts]
    if op.evaluate is None or not any(facts.value is not None or facts.fill is not None for facts in present):
        return None, None
    if op.name in _WEIGHT_ARITHMETIC and dtype in MANTISSA_BITS and product(shapes[0]) != 1:
        return None, None
    try:
        if all(is_small(dtype, shape) for shape in shapes):
            static = list(map(require_static_shape, shapes))
            if any(math.prod(filter(None, shape)) > MAX_EXPANDED_ELEMENTS for shape in static):
                return None, None  # The result is empty, but a reference may allocate its other dimensions.
            arrays = [None if facts is None else _get_contents(facts) for facts in operands]
            if any(array is not None and array.dtype == object for array in arrays):
                arrays = [None if array is None else array.astype(object) for array in arrays]
                results = op.symbolic(*arrays, dtype=dtype, **arguments)  # type: ignore[misc]
            else:
                results = op.evaluate(*arrays, **arguments)
            results = results if isinstance(results, list) else [results]
            return [
                _round_to_dtype(result, dtype).reshape(shape) for result, shape in zip(results, static, strict=True)
            ], None
        if all(facts.fill is not None for facts in present):
            if op.kind in _KEEPS_FILL:
                return None, present[0].fill
            if op.kind is OpCategory.ELEMENTWISE:
                return None, _round_to_dtype(
                    op.evaluate(*[facts and facts.fill for facts in operands], **arguments), dtype
                )
    except INFERENCE_ERRORS:
        pass
    return None, None


def _get_contents(facts: TensorInfo) -> Array:
    if facts.value is not None:
        return facts.value
    if facts.dtype in INTEGERS and is_small(facts.dtype, facts.shape):
        return np.full(require_static_shape(facts.shape or ()), UNKNOWN, object)
    raise ValueError("the contents are not known")


def _round_to_dtype(result: object, dtype: str | None) -> Array:
    array = np.asarray(result)
    if array.dtype == object and any(isinstance(item, int) and abs(item) > MAX_SIZE for item in array.flat):
        raise OverflowError("at run time the value wraps around")
    if array.dtype == object and any(item is UNKNOWN or isinstance(item, Dim) for item in array.flat):
        return array
    return round_array(array, dtype)


def _complete_from_declaration(facts: TensorInfo, node: Node, index: int) -> TensorInfo:
    """Take what is unknown from the file's declarations. These can be stale, so they never override inference."""
    if facts.dtype and facts.shape is not None and None not in facts.shape:
        return facts
    declared = node.graph.dialect.declared(node.outputs[index])
    if declared.shape and any(isinstance(size, int) for size in declared.shape) and _has_stale_value_info(node.graph):
        declared = TensorInfo.intern(declared.dtype, tuple(Dim.fresh() for _ in declared.shape))
    shape = declared.shape if facts.shape is None else facts.shape
    if shape is not None:
        declared_sizes = (
            declared.shape if declared.shape and len(declared.shape) == len(shape) else (None,) * len(shape)
        )
        known = (
            declared_size if size is None else size for size, declared_size in zip(shape, declared_sizes, strict=True)
        )
        shape = tuple(Dim.fresh() if size is None else size for size in known)
    return TensorInfo.intern(facts.dtype or declared.dtype, shape, facts.value, facts.fill, facts.weight)


def _has_stale_value_info(graph: Graph) -> bool:
    """Whether the declarations fix an input's dynamic dimension, as in a model that was made dynamic after export."""
    if graph not in _stale_value_info:
        dynamic_dims = {
            size for node in graph.inputs for size in node.output.facts.shape or () if isinstance(size, Dim)
        }
        consumers = (
            consumer for node in graph.inputs for consumer in node.output.consumers if consumer.native is not None
        )
        _stale_value_info[graph] = any(
            size in dynamic_dims and isinstance(declared_size, int)
            for consumer in (consumers if dynamic_dims else ())
            for facts, port in zip(_infer_outputs(consumer)[0], consumer.outputs, strict=False)
            for size, declared_size in zip(facts.shape or (), graph.dialect.declared(port).shape or (), strict=False)
        )
    return _stale_value_info[graph]


def _is_constant(info: TensorInfo) -> bool:
    """A weight stays one when it is reshaped to static sizes that were read from another tensor."""
    return info.weight or (info.value is not None and info.value.dtype != object)
