"""Bringing the ONNX messages up to date with their graphs. What no edit touched stays as it was read."""

from collections.abc import Callable, Sequence
from typing import Any

from scopefuse.formats.onnx import protos
from scopefuse.formats.onnx.reader import INITIALIZER, OnnxDialect, subgraphs
from scopefuse.graph.core import Graph, Node
from scopefuse.scopes.tree import is_virtual


def unique_value_name(dialect: OnnxDialect, base_name: str) -> str:
    name, attempt = base_name, 0
    while name in dialect.names:
        attempt += 1
        name = f"{base_name}_{attempt}"
    dialect.names.add(name)
    return name


def write_back(graph: Graph) -> None:
    """Update `graph.native`, a GraphProto or a FunctionProto."""
    native, order = graph.native, graph.sorted()
    values = {port.name for node in order for port in node.outputs}
    is_function = not hasattr(native, "initializer")
    nodes = [_updated(node) for node in order if not is_virtual(node) or (is_function and node.type == INITIALIZER)]
    del native.node[:]
    native.node.extend(nodes)
    _declare_types(graph, order, is_function)
    _keep(native.value_info, lambda info: info.name in values)
    if not is_function:
        stored = {tensor.name for tensor in native.initializer}
        for node in order:
            if node.type == INITIALIZER and node.output.name not in stored:
                node.native.name = node.output.name
                native.initializer.append(node.native)
        _keep(native.initializer, lambda tensor: tensor.name in values)
        _keep(native.input, lambda info: info.name in values)
        _keep(native.quantization_annotation, lambda annotation: annotation.tensor_name in values)


def _declare_types(graph: Graph, nodes: Sequence[Node], is_function: bool) -> None:
    """In a function this needs a newer IR version, so there it is done only for custom nodes."""
    assert isinstance(graph.dialect, OnnxDialect)
    undeclared, custom_types = graph.dialect.undeclared, graph.dialect.custom_types
    if is_function:
        ports = [port for node in nodes if node.type in custom_types and node.native.domain for port in node.outputs]
    else:
        ports = [port for node in nodes for port in node.outputs if port in undeclared] if undeclared else []
    infos = (*graph.native.value_info, *graph.native.output) if ports else ()
    declared = {info.name for info in infos if not isinstance(info, str)}
    for port in ports:
        if port.name and port.name not in declared and port.dtype in protos.DTYPE_CODES:
            protos.write_tensor_type(graph.native.value_info.add(name=port.name).type.tensor_type, port.facts)


def inherit_annotations(nodes: Sequence[Node], members: Sequence[Node]) -> None:
    """Give new nodes the metadata and device configurations of the members. For each key, the last member wins."""
    natives = [node.native for node in members if isinstance(node.native, protos.NodeProto)]
    metadata = {entry.key: entry for native in natives for entry in native.metadata_props}
    configurations = [each for native in natives for each in native.device_configurations]
    for node in nodes if metadata or configurations else ():
        present = {entry.key for entry in node.native.metadata_props}
        node.native.metadata_props.extend(entry for key, entry in metadata.items() if key not in present)
        names = {port.name for port in (*node.inputs, *node.outputs) if port}
        merged = {each.configuration_id: each for each in node.native.device_configurations}
        for source in configurations:
            if source.configuration_id not in merged:
                merged[source.configuration_id] = added = node.native.device_configurations.add()
                added.CopyFrom(source)
                added.ClearField("sharding_spec")
            specs = merged[source.configuration_id].sharding_spec
            missing = names - {spec.tensor_name for spec in specs}
            specs.extend(spec for spec in source.sharding_spec if spec.tensor_name in missing)


def _updated(node: Node) -> Any:
    if node.type == INITIALIZER:
        constant = protos.NodeProto(op_type="Constant", output=[node.output.name])
        protos.set_attributes(constant, {"value": node.native})
        return constant
    native, inputs = node.native, node.inputs
    nested = node.bodies and node.op != "call"
    for body, message in zip(node.bodies, subgraphs(native), strict=True) if nested else ():
        for capture, position in body.captures.items():
            capture.output.name = outer.name if (outer := node.inputs[position]) else ""
        inputs = inputs[: min([len(inputs), *body.captures.values()])]
        write_back(body)
        if message is not body.native:
            message.CopyFrom(body.native)
    for field, names in (
        (native.input, [port.name if port else "" for port in inputs]),
        (native.output, [port.name for port in node.outputs]),
    ):
        if field != names:
            field[:] = names
    return native


def _keep(entries: Any, is_kept: Callable[[Any], bool]) -> None:
    for index in reversed([index for index, entry in enumerate(entries) if not is_kept(entry)]):
        del entries[index]
