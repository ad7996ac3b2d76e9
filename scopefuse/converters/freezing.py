"""Inlining a graph's calls and converting its variables to constants. All use of TensorFlow's internals is here."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import TYPE_CHECKING
from unittest.mock import patch

import numpy as np

from scopefuse.converters.frozen_graph import FrozenGraph, all_nodes, find_ancestors, node_name, pruned
from scopefuse.converters.loading import VARIABLE_OPS, LoadedModel, tf
from scopefuse.converters.weights import WeightSpillFile
from scopefuse.errors import ModelError
from scopefuse.formats.tensorflow import protos
from scopefuse.formats.tensorflow.reader import PLACEHOLDERS
from scopefuse.formats.wire import LARGE
from scopefuse.graph.tensor_info import Array

if TYPE_CHECKING:
    from scopefuse.formats.tensorflow.protos import GraphDef, NodeDef, TensorProto

_WRITE_OPS = re.compile(r"Assign(Add|Sub)?(VariableOp)?|(Resource)?Scatter(Nd)?(Update|Add|Sub|Mul|Div|Min|Max)")
_TABLE_OPS = ("HashTableV2", "MutableHashTableV2")
# These attributes prevent inlining a call, or mark it as fused by an earlier run.
_CALL_BARRIERS = ("_noinline", "_XlaMustCompile", "_XlaCompile", "api_implements", "api_preferred_device", "_fused_op")


def freeze(network: FrozenGraph, loaded: LoadedModel, spill: WeightSpillFile) -> FrozenGraph:
    """Without calls, every use of a layer has its own nodes, with the shapes and weights of that use."""
    io_tensors = [*network.inputs.values(), *network.outputs.values()]
    graph_def = tf.compat.v1.GraphDef.FromString(network.graph_def.SerializeToString())
    for owner in (*all_nodes(graph_def), *graph_def.library.function):
        for name in _CALL_BARRIERS:
            owner.attr.pop(name, None)
    if graph_def.library.function:
        graph_def = run_grappler(graph_def, io_tensors, ["function"])
    _drop_unread_writes(graph_def, io_tensors)
    graph_def = pruned(graph_def, io_tensors)
    for node in all_nodes(graph_def):
        if _WRITE_OPS.fullmatch(node.op):
            raise ModelError(f"cannot convert {node.op} {node.name}: it writes a variable, and ONNX keeps no state")
    values = {node.name: value for node in graph_def.node if (value := loaded.read_value(node)) is not None}
    if values:
        graph_def = _replace_with_constants(
            graph_def, values, lambda content: network.payloads.token(spill.add(content))
        )
    for node in graph_def.node:
        if node.op in PLACEHOLDERS and f"{node.name}:0" not in io_tensors:
            raise ModelError(f"the outputs need {node.name}:0, which is not among the inputs")
    tables = {}
    for node in graph_def.node:
        if node.op in _TABLE_OPS and loaded.read_table:
            tables[node.name.encode()], node.attr["shared_name"].s = loaded.read_table(node), node.name.encode()
    return replace(network, graph_def=graph_def, tables=tables)


def run_grappler(graph_def: GraphDef, preserved: Iterable[str], optimizers: Sequence[str]) -> GraphDef:
    """Run some of Grappler's optimizers, on graphs of any size without lowering loops."""
    from tensorflow.python.grappler import tf_optimizer

    config, meta_graph = tf.compat.v1.ConfigProto(), tf.compat.v1.MetaGraphDef(graph_def=graph_def)
    options = config.graph_options.rewrite_options
    options.optimizers.extend(optimizers)
    options.min_graph_nodes, options.function_optimization = -1, options.AGGRESSIVE
    options.experimental_disable_folding_quantization_emulation = True
    meta_graph.collection_def["train_op"].node_list.value.extend(preserved)
    for node in all_nodes(meta_graph.graph_def):
        node.attr.pop("_lower_using_switch_merge", None)
    optimized: GraphDef = tf_optimizer.OptimizeGraph(config, meta_graph)
    return optimized


def _drop_unread_writes(graph_def: GraphDef, io_tensors: Sequence[str]) -> None:
    """Remove the control dependencies on writes to variables that no output reads, such as counters."""
    nodes, live_names = (
        {node.name: node for node in graph_def.node},
        find_ancestors(graph_def, io_tensors, control=False),
    )

    def get_variable_id(variable: NodeDef) -> bytes:
        return (variable.attr["shared_name"].s if "shared_name" in variable.attr else b"") or variable.name.encode()

    variables = {get_variable_id(nodes[name]) for name in live_names}
    for node in graph_def.node:
        if _WRITE_OPS.fullmatch(node.op):
            target = nodes[node_name(node.input[0])]
            while target.op == "Identity":
                target = nodes[node_name(target.input[0])]
            if target.op in (*VARIABLE_OPS, "Placeholder") and get_variable_id(target) not in variables:
                for consumer in graph_def.node:
                    consumer.input[:] = [name for name in consumer.input if name != f"^{node.name}"]


def _replace_with_constants(graph_def: GraphDef, values: dict[str, Array], store: Callable[[bytes], bytes]) -> GraphDef:
    from tensorflow.python.framework import convert_to_constants as freezer

    def make_tensor_proto(array: Array, dtype: int, shape: Sequence[int]) -> TensorProto:
        """Write large values to disk, which also avoids protobuf's limit of 2 GiB."""
        is_large = array.nbytes >= LARGE and array.dtype != object
        tensor: TensorProto = tf.make_tensor_proto(np.zeros(0, array.dtype) if is_large else array, dtype)
        protos.write_shape(tensor.tensor_shape, tuple(shape))
        if is_large:
            tensor.tensor_content = store(array.tobytes())
        return tensor

    _clear_handle_shapes(graph_def)
    data = freezer._ConverterData(graph_def)
    for name, value in values.items():
        array = np.asarray(value, object if isinstance(value, bytes) else None)
        data.tensor_data[name] = freezer._TensorData(array, tf.as_dtype(array.dtype).as_datatype_enum, None)
    with patch.object(freezer, "tensor_util", SimpleNamespace(make_tensor_proto=make_tensor_proto)):
        frozen: GraphDef = freezer._replace_variables_by_constants(data)[0]
    for node in all_nodes(frozen):
        if node.op in ("RefSwitch", "RefEnter", "RefIdentity"):
            node.op = node.op.removeprefix("Ref")
        elif node.op == "ResourceGather" and not node.attr["batch_dims"].i:
            # TensorFlow does not convert these inside functions, although they now read a constant.
            node.op, node.attr["Tparams"].type = "Gather", node.attr["dtype"].type
            del node.attr["dtype"], node.attr["batch_dims"]
    return frozen


def _clear_handle_shapes(graph_def: GraphDef) -> None:
    """A handle is a scalar, and the constant that replaces it is not."""
    handle = protos.DTYPE_CODES["resource"]
    for node in all_nodes(graph_def):
        if any(handle in (attribute.type, *attribute.list.type) for attribute in node.attr.values()):
            node.attr.pop("_output_shapes", None)
    for function in graph_def.library.function:
        for index, argument in enumerate(function.signature.input_arg):
            if argument.type == handle and index in function.arg_attr:
                function.arg_attr[index].attr.pop("_output_shapes", None)
