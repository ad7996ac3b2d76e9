"""Resolving a graph's inputs and outputs, and their names in the ONNX model."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from scopefuse.converters.frozen_graph import FrozenGraph, FrozenGraphModel, Shapes, all_nodes, node_name, pruned
from scopefuse.converters.weights import make_placeholder
from scopefuse.errors import ModelError, ScopefuseError
from scopefuse.formats.op_mapping import OpTable
from scopefuse.formats.tensorflow.reader import PLACEHOLDERS
from scopefuse.graph.core import Graph, Node, Port
from scopefuse.graph.op_schema import OpCategory
from scopefuse.graph.traversal import breadth_first
from scopefuse.semantics.ops.control_flow import HANDLES

if TYPE_CHECKING:
    from scopefuse.formats.tensorflow.protos import GraphDef

_WITH_SHAPE = re.compile(r"(.+)\[([-\d, ]*)\]")
_FUNCTION_RESULT = re.compile(r"Identity(_\d+)?")
_SIDE_EFFECT_OPS = re.compile(r"Assign.*|.*Apply[A-Z].*|.*Summary(V2)?")
_OPTIONAL_INPUT_OP = "PlaceholderWithDefault"
TO_NCHW = (0, 3, 1, 2)


def settle(
    network: FrozenGraph, inputs: Sequence[str], outputs: Sequence[str], shapes: Shapes, table: OpTable
) -> FrozenGraph:
    """Return the subgraph between `inputs` and `outputs`, which default to the signature's or to inferred ones."""
    model = FrozenGraphModel(replace(network, outputs={}), table)
    graph, graph_def = model.main, model.message

    def find_port(name: str, signature: Mapping[str, str]) -> Port:
        """`name` is a tensor name or a key of `signature`."""
        tensor = signature.get(name) or signature.get(name.removesuffix(":0")) or name
        if node_name(tensor) not in graph.nodes:
            known = f"; the signature has {', '.join(signature)}" if signature else ""
            raise ModelError(f"there is no tensor named {name!r}{known}")
        return model.programs[0].dialect.port(graph, tensor, graph.sink)

    def select_ports(names: Sequence[str], signature: Mapping[str, str]) -> dict[str, Port]:
        ports = {name: find_port(name, signature) for name in names or signature}
        return {name if name in signature or ":" in name else f"{name}:0": port for name, port in ports.items()}

    inputs, inline_shapes = _split_shapes(inputs)
    output_ports = select_ports(outputs, network.outputs) or {repr(port): port for port in _infer_outputs(graph)}
    input_ports = select_ports(inputs, network.inputs)
    sizes = {find_port(name, network.inputs): shape for name, shape in {**inline_shapes, **shapes}.items()}
    tensors = {port: _replace_with_placeholder(graph_def, port) for port in dict.fromkeys(input_ports.values())}
    output_tensors = {name: tensors.get(port, repr(port)) for name, port in output_ports.items()}
    input_tensors = {name: tensors[port] for name, port in input_ports.items()}
    graph_def = pruned(graph_def, [*output_tensors.values(), *input_tensors.values()])
    if not input_ports:
        input_ports = {
            f"{node.name}:0": graph[node.name].output for node in graph_def.node if _is_likely_input(graph[node.name])
        }
        input_tensors = {name: name for name in input_ports}
    for node in graph_def.node:
        if node.op == _OPTIONAL_INPUT_OP and f"{node.name}:0" not in input_tensors.values():
            node.op, node.attr["T"].type = "Identity", node.attr["dtype"].type
            del node.attr["dtype"], node.attr["shape"]
    # The declared shapes may be valid only for the original input shapes.
    for node in all_nodes(graph_def) if sizes else ():
        node.attr.pop("_output_shapes", None)
    input_shapes = {tensors.get(port, repr(port)): shape for port, shape in sizes.items()}
    declared = {tensors.get(port, repr(port)): port for port in input_ports.values() if port not in sizes}
    input_shapes |= _infer_scalar_inputs(declared, is_only_input=not input_shapes)
    return replace(network, graph_def=graph_def, inputs=input_tensors, outputs=output_tensors, shapes=input_shapes)


def arrange(
    network: FrozenGraph,
    input_names: Sequence[str],
    output_names: Sequence[str],
    inputs_as_nchw: Sequence[str],
    outputs_as_nchw: Sequence[str],
) -> FrozenGraph:
    """Rename the inputs and outputs, and record which are NCHW. Those may be given by their old or new name."""
    inputs, outputs = (
        _rename_tensors(network.inputs, input_names, "inputs"),
        _rename_tensors(network.outputs, output_names, "outputs"),
    )
    if shared := [name for name in inputs if outputs.get(name, inputs[name]) != inputs[name]]:
        raise ScopefuseError(f"{shared[0]} names both an input and an output; rename one of them")
    nchw = [
        *_resolve_aliases(inputs_as_nchw, network.inputs, inputs),
        *_resolve_aliases(outputs_as_nchw, network.outputs, outputs),
    ]
    return replace(network, inputs=inputs, outputs=outputs, nchw=nchw)


def _resolve_aliases(names: Sequence[str], old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    aliases = {
        alias.removesuffix(":0"): name
        for (old_name, tensor), name in zip(old.items(), new, strict=True)
        for alias in (tensor, old_name, name)
    }
    if unknown := [name for name in names if name.removesuffix(":0") not in aliases]:
        raise ScopefuseError(f"{unknown[0]} cannot be made NCHW: it is none of {', '.join(new)}")
    return [aliases[name.removesuffix(":0")] for name in names]


def _rename_tensors(tensors: dict[str, str], names: Sequence[str], side: str) -> dict[str, str]:
    if names and (len(names) != len(tensors) or len(set(names)) < len(names)):
        raise ScopefuseError(f"give each of the {side} ({', '.join(tensors)}) one new name of its own")
    return dict(zip(names, tensors.values(), strict=True)) if names else tensors


def _split_shapes(inputs: Sequence[str]) -> tuple[list[str], Shapes]:
    """tf2onnx's `x:0[-1,224,224,3]` specifies an input together with its shape."""
    matches = [_WITH_SHAPE.fullmatch(name) for name in inputs]
    sizes = {match[1]: re.findall(r"-?\d+", match[2]) for match in matches if match}
    shapes = {name: ["?" if size[0] == "-" else int(size) for size in shape] for name, shape in sizes.items()}
    return [match[1] if match else name for name, match in zip(inputs, matches, strict=True)], shapes


def _infer_outputs(graph: Graph) -> list[Port]:
    """Return the unconsumed tensors that depend on the inputs. The other nodes initialize, save, train or log."""
    data = [node for node in graph.inputs if node.type != _OPTIONAL_INPUT_OP] or graph.inputs
    reachable = breadth_first(data, lambda node: [consumer for port in node.outputs for consumer in port.consumers])
    sinks = [node for node in dict.fromkeys(port.node for port in graph.outputs) if node in reachable and node.inputs]
    # A traced function keeps the tensors that it computed and did not return.
    sinks = [node for node in sinks if _FUNCTION_RESULT.fullmatch(node.name)] or sinks
    ports = [
        port
        for node in sinks
        if not _SIDE_EFFECT_OPS.fullmatch(node.type)
        for port in (node.outputs[:1] if node.type.startswith("FusedBatchNorm") else node.outputs)
        if port.dtype not in HANDLES
    ]
    if not ports:
        raise ModelError("no outputs can be inferred; name them with --outputs")
    return ports


def _infer_scalar_inputs(inputs: Mapping[str, Port], *, is_only_input: bool) -> Shapes:
    """ONNX requires a rank. As in tf2onnx, a rate or flag of unknown rank next to a data input is a scalar."""
    unranked = {tensor: port for tensor, port in inputs.items() if port.facts.shape is None}
    for port in unranked.values():
        is_scalar_use = all(
            node.kind in (OpCategory.ELEMENTWISE, OpCategory.CONTROL) or node.op == "identity"
            for node in port.consumers
        )
        if not is_scalar_use or (is_only_input and len(unranked) == len(inputs)):
            raise ModelError(f"ONNX needs the rank of input {port}; give its shape, as in --inputs '{port}[-1,8]'")
    return dict.fromkeys(unranked, ())


def _is_likely_input(node: Node) -> bool:
    if node.type != _OPTIONAL_INPUT_OP:
        return node.type in PLACEHOLDERS
    return node.operands[0].node.is_constant and not node.name.endswith("keras_learning_phase")


def _replace_with_placeholder(graph_def: GraphDef, port: Port) -> str:
    """Feed the consumers of `port` from a placeholder, unless it is one, and return that tensor."""
    node, graph = port.node, port.node.graph
    if node in graph.inputs and all(operand.node.is_constant for operand in node.operands):
        return repr(port)
    if port.dtype is None:
        raise ModelError(f"{port} cannot be an input: its type is unknown")
    if len(node.outputs) == 1:
        make_placeholder(node.native, port.dtype, port.facts.shape)
        return repr(port)
    name = graph.unique_name(f"{node.name}_fed_{port.index}")
    make_placeholder(graph_def.node.add(name=name), port.dtype, port.facts.shape)
    for consumer, input_index in port.uses:
        if consumer is not graph.sink:
            consumer.native.input[input_index] = name
    return f"{name}:0"
