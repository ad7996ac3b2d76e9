"""Attributes that a local function takes from its callers."""

import copy
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from typing import TYPE_CHECKING

from scopefuse.formats.onnx import protos
from scopefuse.formats.onnx.reader import default_opset, iterate_nodes

if TYPE_CHECKING:
    import onnx

FunctionKey = tuple[str, str, str]
_LAYER_NORMALIZATION_OPSET = 17


def state_default_attributes(function: onnx.FunctionProto) -> None:
    """Give `stash_type` to the norms that have no schema in ONNX: in a function, onnxruntime crashes without it."""
    is_legacy = default_opset(function) < _LAYER_NORMALIZATION_OPSET
    ops = {"SimplifiedLayerNormalization", *["LayerNormalization"] * is_legacy}
    for node in iterate_nodes(function.node):
        if node.op_type in ops and not node.domain and all(each.name != "stash_type" for each in node.attribute):
            protos.set_attributes(node, {"stash_type": protos.TensorProto.FLOAT})


def get_function_key(function: onnx.FunctionProto) -> FunctionKey:
    return function.domain, function.name, function.overload


def get_callee_key(node: onnx.NodeProto) -> FunctionKey:
    return node.domain, node.op_type, node.overload


def inline_common_attributes(model: onnx.ModelProto, closed_domain: str) -> dict[FunctionKey, onnx.FunctionProto]:
    """Copies of the functions whose callers all give an attribute one value, with that value in its place."""
    functions = {get_function_key(each): each for each in model.functions}
    if not any(each.attribute or each.attribute_proto for each in model.functions if each.domain != closed_domain):
        return {}
    callees = {
        key: [k for node in iterate_nodes(f.node) if (k := get_callee_key(node)) in functions]
        for key, f in functions.items()
    }
    try:
        order = list(TopologicalSorter(callees).static_order())
    except CycleError:
        return {}
    calls = defaultdict(list)
    for node in iterate_nodes(model.graph.node):
        calls[get_callee_key(node)].append(node)
    specialized = {}
    for key in reversed(order):
        function = functions[key]
        if function.domain != closed_domain and (values := _find_common_attributes(function, calls[key])):
            function = specialized[key] = copy.copy(function)
            for attribute in (attribute for node in iterate_nodes(function.node) for attribute in node.attribute):
                if (value := values.get(attribute.ref_attr_name)) is not None:
                    name = attribute.name
                    attribute.CopyFrom(value)
                    attribute.name = name
        for node in iterate_nodes(function.node):
            calls[get_callee_key(node)].append(node)
    return specialized


def _find_common_attributes(
    function: onnx.FunctionProto, calls: list[onnx.NodeProto]
) -> dict[str, onnx.AttributeProto]:
    defaults = {attribute.name: attribute for attribute in function.attribute_proto}
    given = [defaults | {attribute.name: attribute for attribute in call.attribute} for call in calls]
    return {
        name: value
        for name, value in (given[0] if given else {}).items()
        if name and not value.ref_attr_name and value.type not in (value.GRAPH, value.GRAPHS)
        if all(other.get(name) == value for other in given)
    }
