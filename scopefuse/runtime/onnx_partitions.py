"""Running an ONNX model that has ops which onnxruntime lacks.

onnxruntime cannot call back into Python, so each graph is partitioned: each run of nodes between those ops is a
separate model. Calls, branches and loops that contain such an op are executed here.
"""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import count, groupby
from pathlib import Path
from typing import cast

import numpy as np

from scopefuse.formats.onnx import protos, signatures
from scopefuse.formats.onnx.functions import get_callee_key, get_function_key
from scopefuse.formats.onnx.model import OnnxModel
from scopefuse.formats.onnx.reader import INITIALIZER
from scopefuse.fusion.model import with_bodies
from scopefuse.graph.core import Graph, Node, Port
from scopefuse.graph.op_schema import INPUT
from scopefuse.graph.region import find_live_ins, find_live_outs
from scopefuse.graph.tensor_info import Array, TensorInfo, numpy_dtype
from scopefuse.runtime.references import has_reference, run_reference
from scopefuse.runtime.sessions import Feed, Outputs, Session, Value, import_runtime
from scopefuse.runtime.worker import RunError, call_in_worker

type _Values = dict[Port, Value]


def find_reference_nodes(model: OnnxModel) -> set[Node]:
    """Return the nodes that have a reference, and whose op onnxruntime has no CPU kernel for."""
    candidates = {
        node
        for graph in with_bodies([model.main, *model.functions])
        for node in graph
        if has_reference(node)
        and not (signatures.is_standard(node.native) and signatures.signature(node.type, node.version))
    }
    known = call_in_worker(_list_runtime_ops) if candidates else ()
    return {node for node in candidates if (node.native.domain, node.type) not in known}


@cache
def _list_runtime_ops() -> set[tuple[str, str]]:
    kernels = import_runtime("onnxruntime").capi.onnxruntime_pybind11_state.get_all_opkernel_def()
    return {(kernel.domain, kernel.op_name) for kernel in kernels if kernel.provider == "CPUExecutionProvider"}


@dataclass(frozen=True, kw_only=True)
class PartitionedSession(Session):
    executor: Executor

    def get_inputs(self) -> dict[str, TensorInfo]:
        return self.executor.get_inputs()

    def run(self, feed: Feed, timeout: float | None = None) -> Outputs:
        return self.executor.run(feed, self.optimize, timeout)


class Executor:
    """`reference_nodes` run in NumPy. The partitions are written beside `path`."""

    def __init__(self, model: OnnxModel, reference_nodes: Collection[Node], path: Path) -> None:
        self._model = model
        self._reference_nodes = reference_nodes
        self._path = path
        self._functions = {get_function_key(function.native): function for function in model.functions}
        self._sessions: dict[Hashable, Session] = {}
        self._get_steps = cache(self._partition_graph)
        self._contains_references = cache(lambda graph: any(map(self._is_executed_here, graph)))
        self._optimize = False
        self._timeout: float | None = None

    def get_inputs(self) -> dict[str, TensorInfo]:
        ports = (node.output for node in self._model.main.inputs)
        return {port.name: port.facts for port in ports if not port.facts.weight}

    def run(self, feed: Feed, optimize: bool, timeout: float | None) -> Outputs:
        self._optimize, self._timeout = optimize, timeout
        graph = self._model.main
        ports = {node.output.name: node.output for node in graph.inputs}
        missing, unknown = sorted(self.get_inputs().keys() - feed.keys()), sorted(feed.keys() - ports.keys())
        if missing or unknown:
            raise RunError(f"the feed lacks the inputs {missing}" if missing else f"there are no inputs {unknown}")
        values: _Values = {ports[name]: np.asarray(array) for name, array in feed.items()}
        for tensor in graph.native.initializer:
            if tensor.name in ports and tensor.name not in feed:
                values[ports[tensor.name]] = graph.dialect.array(Node(tensor.name, INITIALIZER, native=tensor))
        return dict(zip((info.name for info in graph.native.output), self._run_graph(graph, values), strict=False))

    def _list_bodies(self, node: Node) -> Sequence[Graph]:
        is_node = isinstance(node.native, protos.NodeProto)
        callee = self._functions.get(get_callee_key(node.native)) if is_node else None
        return [callee] if callee else node.bodies

    def _is_executed_here(self, node: Node) -> bool:
        return node in self._reference_nodes or any(map(self._contains_references, self._list_bodies(node)))

    def _partition_graph(self, graph: Graph) -> list[Node | tuple[Node, ...]]:
        nodes = [node for node in graph.sorted() if not node.is_constant and node.semantics is not INPUT]
        steps: list[Node | tuple[Node, ...]] = []
        for is_executed_here, group in groupby(nodes, self._is_executed_here):
            run = tuple(group)
            steps += run if is_executed_here else [run]
        return steps

    def _run_graph(self, graph: Graph, values: _Values) -> list[Value]:
        for step in self._get_steps(graph):
            if isinstance(step, Node):
                inputs = [_read_value(port, values) if port else None for port in step.inputs]
                values.update(zip(step.outputs, self._run_node(step, inputs), strict=False))
            else:
                values.update(self._run_partition(dict.fromkeys(step), values))
        return [_read_value(port, values) for port in graph.outputs]

    def _run_node(self, node: Node, inputs: list[Value]) -> Sequence[Value]:
        arrays = cast("list[Array]", inputs)
        if node in self._reference_nodes:
            return run_reference(node, arrays)
        if get_callee_key(node.native) in self._functions:
            return self._run_body(self._list_bodies(node)[0], inputs, inputs)
        match node.type:
            case "If":
                return self._run_body(node.bodies[0 if arrays[0] else 1], [], inputs)
            case "Loop":
                return self._run_loop(node.bodies[0], inputs)
            case "Scan" if node.semantics:
                return self._run_scan(node, arrays)
        raise RunError(f"{node.type} {node.name} contains an op that only has a reference, which is not supported")

    def _run_body(self, body: Graph, arguments: Sequence[Value], outer_inputs: Sequence[Value]) -> list[Value]:
        values: _Values = {node.output: value for node, value in zip(body.inputs, arguments, strict=False)}
        values |= {capture.output: outer_inputs[index] for capture, index in body.captures.items()}
        return self._run_graph(body, values)

    def _run_loop(self, body: Graph, inputs: list[Value]) -> list[Value]:
        state_count = len(body.inputs) - 2
        trip_count, condition, state = inputs[0], inputs[1], inputs[2 : 2 + state_count]
        rows = []
        for index in count() if trip_count is None else range(np.asarray(trip_count).item()):
            if inputs[1] is not None and not condition:
                break
            arguments = [np.array(index, np.int64), np.array(True) if condition is None else condition, *state]
            condition, *results = self._run_body(body, arguments, inputs)
            state = results[:state_count]
            rows.append(results[state_count:])
        return [*state, *_stack_rows(rows, body.outputs[1 + state_count :])]

    def _run_scan(self, node: Node, inputs: list[Array]) -> list[Value]:
        (body,), attributes = node.bodies, node.attributes
        state_count = len(body.inputs) - attributes["num_scan_inputs"]

        def get_layout(side: str, index: int) -> tuple[int, int]:
            axes, directions = (attributes.get(f"scan_{side}_{name}") for name in ("axes", "directions"))
            return axes[index] if axes else 0, -1 if directions and directions[index] else 1

        sequences = []
        for index, array in enumerate(inputs[state_count : len(body.inputs)]):
            axis, step = get_layout("input", index)
            sequences.append(np.moveaxis(array, axis, 0)[::step])
        state: Sequence[Value] = inputs[:state_count]
        rows = []
        for items in zip(*sequences, strict=True):
            results = self._run_body(body, [*state, *map(np.asarray, items)], inputs)
            state = results[:state_count]
            rows.append(results[state_count:])
        outputs = list(state)
        for index, array in enumerate(_stack_rows(rows, body.outputs[state_count:])):
            axis, step = get_layout("output", index)
            outputs.append(np.moveaxis(array[::step], 0, axis))
        return outputs

    def _run_partition(self, nodes: dict[Node, None], values: _Values) -> _Values:
        inputs = {port: _read_value(port, values) for port in find_live_ins(nodes) if not port.node.is_constant}
        if not (outputs := find_live_outs(nodes)):
            return {}
        types = {port.name: _get_value_type(value) for port, value in inputs.items()}
        if (key := (next(iter(nodes)), *types.values())) not in self._sessions:
            path = self._path.with_stem(f"{self._path.stem}_part{len(self._sessions)}")
            self._save_partition(nodes, types, outputs, path)
            self._sessions[key] = Session(path, [], is_partition=True)
        feed = cast("Feed", {port.name: value for port, value in inputs.items()})
        results = replace(self._sessions[key], optimize=self._optimize).run(feed, self._timeout)
        return {port: results[port.name] for port in outputs}

    def _save_partition(
        self, nodes: dict[Node, None], types: dict[str, tuple[bool, int]], outputs: Sequence[Port], path: Path
    ) -> None:
        source = self._model.message
        # Up to IR 3, every initializer would have to be listed as an input.
        message = protos.ModelProto(ir_version=max(source.ir_version, 4), opset_import=source.opset_import)
        message.functions.extend(each.native for each in self._model.functions if not self._contains_references(each))
        graph = message.graph
        graph.name = path.stem
        for name, (is_sequence, dtype_code) in types.items():
            declared = graph.input.add(name=name).type
            (declared.sequence_type.elem_type if is_sequence else declared).tensor_type.elem_type = dtype_code
        for port in find_live_ins(nodes):
            if port.node.is_constant:
                graph.initializer.append(self._model.dialect.tensor(port.node))
                graph.initializer[-1].name = port.name
        graph.node.extend(node.native for node in nodes)
        for port in outputs:
            graph.output.add(name=port.name)
        self._model.save_fragment(message, path)


def _read_value(port: Port, values: _Values) -> Value:
    if port.node.is_constant:
        return port.node.graph.dialect.array(port.node)
    if port not in values:
        raise RunError(f"{port.name} has no value: sparse initializers and omitted arguments are not supported")
    return values[port]


def _get_value_type(value: Value) -> tuple[bool, int]:
    """Return whether `value` is a sequence, and the code of its element type."""
    array = np.asarray(next(iter(value), np.float32(0)) if isinstance(value, list) else value)
    return isinstance(value, list), protos.DTYPE_CODES["string" if array.dtype.kind in "OSU" else array.dtype.name]


def _stack_rows(rows: Sequence[Sequence[Value]], ports: Sequence[Port]) -> list[Array]:
    """Return one array per scan output. Without iterations, a dynamic size is 0."""
    if rows:
        return [np.stack(column) for column in zip(*rows, strict=True)]
    shapes = ([size if isinstance(size, int) else 0 for size in port.facts.shape or ()] for port in ports)
    return [np.empty([0, *shape], numpy_dtype(port.dtype)) for port, shape in zip(ports, shapes, strict=True)]
