"""Running a TensorFlow model that has ops which TensorFlow lacks: in a copy, each is a PyFunc of its reference."""

import copy
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from scopefuse.errors import ScopefuseError
from scopefuse.formats.tensorflow import protos
from scopefuse.formats.tensorflow.model import GraphDefModel
from scopefuse.formats.tensorflow.protos import DTypeAttribute
from scopefuse.graph.core import Graph, Node, Port
from scopefuse.graph.tensor_info import Array, numpy_dtype
from scopefuse.runtime.references import has_reference, run_reference
from scopefuse.runtime.sessions import Session, import_runtime


def find_reference_nodes(model: GraphDefModel) -> set[Node]:
    """Return the nodes that have a reference, and whose op is not registered in this process's TensorFlow."""
    candidates = {
        node
        for program in model.programs
        for graph in program.graphs
        for node in graph
        if has_reference(node) and program.dialect.signatures.get(node.type) is None
    }
    if not candidates:
        return candidates
    registry = import_runtime("tensorflow.python.framework.op_def_registry", "tensorflow")
    return {node for node in candidates if registry.get(node.type) is None}


@dataclass(frozen=True, kw_only=True)
class _CallbackSession(Session):
    callback_owner: object
    """The TensorFlow graph that keeps the callbacks registered."""


def open_callback_session(model: GraphDefModel, nodes: Collection[Node], path: Path, outputs: Sequence[str]) -> Session:
    """The session runs in this process, which has the references."""
    tf = import_runtime("tensorflow").compat.v1
    tokens: dict[Graph, dict[str, bytes]] = defaultdict(dict)
    with tf.Graph().as_default() as owner:
        for node in nodes:
            callback = tf.py_func(partial(_run_callback, node), [], tf.float32)
            tokens[node.graph][node.name] = callback.op.get_attr("token")
    patched = copy.copy(model)
    patched.message = copy.copy(model.message)
    for program, graph_def in zip(model.programs, patched.list_graph_defs(), strict=True):
        functions = {function.signature.name: function for function in graph_def.library.function}
        for graph in filter(tokens.__contains__, program.graphs):
            if graph is program.main:
                _replace_nodes(graph_def.node, graph, tokens[graph])
            else:
                _replace_function_nodes(functions[graph.native.signature.name], graph, tokens[graph])
    patched.save(path)
    return _CallbackSession(path, outputs, in_process=True, callback_owner=owner)


def _run_callback(node: Node, *inputs: Array) -> list[Array]:
    results = run_reference(node, inputs)
    return [*results, *(np.empty(0, numpy_dtype(port.dtype)) for port in node.outputs[len(results) :])]


def _replace_nodes(natives: Sequence[protos.NodeDef], graph: Graph, tokens: Mapping[str, bytes]) -> None:
    for native in natives:
        if native.name in tokens:
            node, native.op = graph[native.name], "PyFunc"
            native.attr.clear()
            protos.set_attributes(native, {"Tin": _list_dtypes(node.inputs), "Tout": _list_dtypes(node.outputs)})
            native.attr["token"].s = tokens[native.name]


def _replace_function_nodes(function: Any, graph: Graph, tokens: Mapping[str, bytes]) -> None:
    """In a function, a tensor is referred to by the name of its op's output argument."""
    _replace_nodes(function.node_def, graph, tokens)
    names = {f"{name}:{port.name}": f"{name}:output:{port.index}" for name in tokens for port in graph[name].outputs}
    for native in function.node_def:
        native.input[:] = [names.get(name, name) for name in native.input]
    function.ret.update({key: names.get(name, name) for key, name in function.ret.items()})


def _list_dtypes(ports: Sequence[Port | None]) -> DTypeAttribute:
    for port in filter(None, ports):
        if port.dtype is None:
            raise ScopefuseError(f"the dtype of {port} is unknown, so a reference cannot take or return it")
    return DTypeAttribute([str(port.dtype) for port in ports if port])
