"""Raising a model's opset. Most new versions of an op only widen it; the rest are listed here."""

from collections.abc import Callable
from typing import Any

import numpy as np

from scopefuse.formats.onnx.builder import OnnxBuilder
from scopefuse.formats.onnx.op_mapping import REDUCTIONS
from scopefuse.formats.onnx.protos import set_attributes
from scopefuse.formats.onnx.reader import OLDEST_KNOWN_OPSET
from scopefuse.formats.onnx.signatures import (
    NEWEST_KNOWN_OPSET,
    find_version,
    first_version,
    fits,
    has_required,
    is_standard,
    signature,
)
from scopefuse.graph.core import Node
from scopefuse.graph.tensor_info import INTEGERS, MANTISSA_BITS

Step = Callable[[OnnxBuilder, Node], None]


def lowest_ir_version(opset: int) -> int:
    firsts = {9: 4, 10: 5, 11: 6, 12: 7, 15: 8, 19: 9, 21: 10, 23: 11, 24: 12, 25: 13, 28: 14}
    return max((ir for first, ir in firsts.items() if opset >= first), default=3)


def _to_inputs(*names: str, dtype: str | None = "int64") -> Step:
    """Attributes became inputs, in this order. A dtype of None is that of the node's data."""

    def step(builder: OnnxBuilder, node: Node) -> None:
        attributes = node.attributes
        for name in names[: max((i + 1 for i, name in enumerate(names) if name in attributes), default=0)]:
            port = builder.constant(attributes[name], dtype or node.operands[0].dtype) if name in attributes else None
            node.graph.append_input(node, port)
        set_attributes(node.native, dict.fromkeys(names))

    return step


def _set(**attrs: Any) -> Step:
    return lambda builder, node: set_attributes(node.native, attrs)


def _default(name: str, value: Any) -> Step:
    return lambda builder, node: set_attributes(node.native, {name: node.attributes.get(name, value)})


def _rename(op: str) -> Step:
    def step(builder: OnnxBuilder, node: Node) -> None:
        node.type = node.native.op_type = op

    return step


def _softmax(builder: OnnxBuilder, node: Node) -> None:
    """Before opset 13 it flattens its input at `axis`."""
    axis, (x,) = node.attributes.get("axis", 1), node.operands
    set_attributes(node.native, {"axis": -1})
    if axis != -1 and (x.facts.shape is None or axis != x.rank - 1):
        node.graph.set_input(node, 0, builder.op("Flatten", x, axis=axis))
        result = node.output
        keep_zeros = 1 if builder.opset >= 14 else None
        restored = builder.op("Reshape", x, builder.op("Shape", x), allowzero=keep_zeros, shared=False)
        node.graph.reassign_producer(result, restored)
        node.graph.set_input(result.node, 0, node.output)


def _drop_mask(builder: OnnxBuilder, node: Node) -> None:
    """Its type changes, which a declaration of the old one would contradict."""
    for port in node.outputs[1:]:
        port.name = ""


def _top_k(builder: OnnxBuilder, node: Node) -> None:
    node.graph.append_input(node, builder.constant([node.attributes["k"]]))
    set_attributes(node.native, {"k": None})


def _split(builder: OnnxBuilder, node: Node) -> None:
    if not any(node.inputs[1:]):
        set_attributes(node.native, {"num_outputs": len(node.outputs)})


def _resize(builder: OnnxBuilder, node: Node) -> None:
    scales = node.inputs[1]
    node.graph.set_input(node, 1, builder.constant(np.zeros(0, "float32")))
    node.graph.append_input(node, scales)
    set_attributes(node.native, {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"})


def _dft(builder: OnnxBuilder, node: Node) -> None:
    if len(node.inputs) == 1:
        node.graph.append_input(node, None)
    node.graph.append_input(node, builder.constant(node.attributes.get("axis", 1)))
    set_attributes(node.native, {"axis": None})


def _grid_sample(builder: OnnxBuilder, node: Node) -> None:
    set_attributes(node.native, {"mode": node.attributes.get("mode", "bilinear").removeprefix("bi")})


def _is_always_upgradable(node: Node) -> bool:
    return True


def _is_never_upgradable(node: Node) -> bool:
    return False


def _is_float(node: Node) -> bool:
    return any(port.dtype in MANTISSA_BITS for port in node.operands[:1])


def _not_integer(node: Node) -> bool:
    return all(port.dtype not in INTEGERS for port in node.operands[:1])


def _never_shrinks(node: Node) -> bool:
    """Old nearest-neighbour resizing rounded up when shrinking and down when growing."""
    scales = node.inputs[1].facts.value if node.inputs[1] else None
    grows = scales is not None and scales.dtype != object and bool((scales >= 1).all())
    return grows or node.attributes.get("mode", "nearest") != "nearest"


def _mask_is_unread(node: Node) -> bool:
    """Its type changed at 10, and what onnxruntime fills it with at 12."""
    return not any(port.uses for port in node.outputs[1:])


def _has_current_mode(node: Node) -> bool:
    return node.attributes.get("coordinate_transformation_mode") != "tf_half_pixel_for_nn"


# For each op: the version that changed it, whether a node can follow, and the steps that it takes.
CHANGES: dict[str, list[tuple[Any, ...]]] = {
    **{op: [(13 if op == "ReduceSum" else 18, _is_always_upgradable, _to_inputs("axes"))] for op in REDUCTIONS},
    **{op: [(13, _is_always_upgradable, _softmax)] for op in ("Softmax", "LogSoftmax", "Hardmax")},
    **{op: [(13, _is_always_upgradable, _to_inputs("axes"))] for op in ("Squeeze", "Unsqueeze")},
    "BatchNormalization": [
        (9, lambda node: node.attributes.get("spatial", 1) == 1, _set(spatial=None)),
        (14, lambda node: len(node.outputs) == 1),
    ],
    "Clip": [(11, _is_float, _to_inputs("min", "max", dtype=None))],
    "DFT": [(20, _is_always_upgradable, _dft)],
    "Dropout": [(10, _mask_is_unread, _drop_mask), (12, _mask_is_unread, _set(ratio=None))],
    "Erf": [(13, _not_integer)],
    "GridSample": [(20, _is_always_upgradable, _grid_sample)],
    "GroupNormalization": [(21, _is_never_upgradable)],
    "HammingWindow": [(29, _is_never_upgradable)],
    "MeanVarianceNormalization": [(29, _is_never_upgradable)],
    "Pad": [(11, _is_float, _to_inputs("pads"), _to_inputs("value", dtype=None))],
    "ReduceLogSum": [(18, _is_always_upgradable, _to_inputs("axes")), (28, _not_integer)],
    "ReduceLogSumExp": [(18, _is_always_upgradable, _to_inputs("axes")), (28, _not_integer)],
    "Resize": [(11, _never_shrinks, _resize), (13, _has_current_mode)],
    "RoiAlign": [(16, _is_always_upgradable, _default("coordinate_transformation_mode", "output_half_pixel"))],
    "Scan": [(9, _is_never_upgradable)],
    "Scatter": [(11, _is_always_upgradable, _rename("ScatterElements"))],
    "Slice": [(10, _is_always_upgradable, _to_inputs("starts", "ends", "axes"))],
    "Split": [(13, _is_always_upgradable, _to_inputs("split")), (18, _is_always_upgradable, _split)],
    "TopK": [(10, lambda node: "k" in node.attributes, _top_k)],
    "Upsample": [
        (9, lambda node: "scales" in node.attributes, _to_inputs("scales", dtype="float32")),
        (10, _is_always_upgradable, _rename("Resize")),
        (11, _is_always_upgradable, _resize),
    ],
}


def _changes(node: Node) -> list[tuple[Any, ...]]:
    if node.type not in CHANGES or not is_standard(node.native):
        return []
    return [change for change in CHANGES[node.type] if change[0] > node.version]


def get_node_max_opset(node: Node) -> int:
    """Return the highest opset that a standard node can be brought to."""
    if node.version < OLDEST_KNOWN_OPSET:
        return node.version
    if signature(node.type, node.version) is None:
        # A runtime's own op in the standard domain. It must fit the standard op of that name, once there is one.
        if node.semantics is None:
            return node.version
        if (since := first_version(node.type)) > 1 and find_version(node.type, since, node.inputs) != since:
            return max(node.version, since - 1)
    for version, can_upgrade, *_ in _changes(node):
        is_valid = fits(node.native, node.version) and has_required(node.native, node.version, node.inputs)
        if not (is_valid and can_upgrade(node)):
            return int(version) - 1
    return max(node.version, NEWEST_KNOWN_OPSET)


def upgrade(builder: OnnxBuilder, opset: int) -> None:
    builder.opset = opset
    for node in list(builder.graph):
        for version, _, *steps in _changes(node):
            if version <= opset:
                builder.set_insertion_point(node)
                for step in steps:
                    step(builder, node)
                node.version = version
