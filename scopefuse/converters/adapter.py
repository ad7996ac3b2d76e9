"""Running tf2onnx, with the handlers of `handlers` and the optimizations of `rewrites`."""

import logging
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING
from unittest.mock import patch

from tf2onnx import tfonnx, utils
from tf2onnx.graph import Graph
from tf2onnx.handler import tf_op
from tf2onnx.optimizer import back_to_back_optimizer

from scopefuse.converters import handlers, loops, rewrites
from scopefuse.converters.determinism import SortedSet, create_id_function
from scopefuse.converters.freezing import run_grappler
from scopefuse.converters.frozen_graph import FrozenGraph, all_nodes, node_name
from scopefuse.converters.handlers.emitter import Emitter, Tensor
from scopefuse.converters.loading import tf
from scopefuse.converters.onnx_model import nested_nodes
from scopefuse.converters.placeholders import PLACEHOLDER_OP, PlaceholderInfo
from scopefuse.errors import ModelError, require
from scopefuse.formats.onnx.builder import DOMAIN
from scopefuse.formats.wire import join_chunks

if TYPE_CHECKING:
    from onnx import ModelProto

    from scopefuse.formats.tensorflow.protos import GraphDef

_OPSET_18_OPS = ("BitwiseAnd", "BitwiseOr", "BitwiseXor", "Invert", "TensorScatterMax", "TensorScatterMin")
_MAX_REPORTED_OPS = 5


def opset_for(network: FrozenGraph, requested_opset: int | None) -> int:
    """tf2onnx supports opset 18, but there it cannot move transposes through reductions. Few ops need it."""
    needs_18 = any(node.op in _OPSET_18_OPS for node in all_nodes(network.graph_def))
    return min(requested_opset or 18, 18 if needs_18 else 17)


def to_onnx(
    network: FrozenGraph, opset: int, layers: Mapping[bytes, PlaceholderInfo], withheld: Collection[str] = ()
) -> ModelProto:
    """Return a model in which the `withheld` tensors are additional inputs, and each placeholder keeps its token."""
    network = loops.prepare_loops(network)
    graph_def = tf.compat.v1.GraphDef.FromString(join_chunks(network.payloads.serialize(network.graph_def)))
    inputs, outputs = [*network.inputs.values(), *withheld], _copy_aliased_outputs(graph_def, network.outputs)
    graph_def = _simplify_graph(graph_def, [*inputs, *outputs.values()], withheld)
    names = {tensor: name for name, tensor in (*network.inputs.items(), *outputs.items()) if name != tensor}
    with _patch_tf2onnx(layers) as failures, tf.Graph().as_default() as imported:
        tf.import_graph_def(graph_def, name="")
        tensor_names = {tensor.name for op in imported.get_operations() for tensor in op.outputs}
        if conflicts := [name for name in names.values() if name not in names and name in tensor_names]:
            raise ModelError(f"{conflicts[0]} cannot name an input or an output: another tensor has that name")
        for name, tensor in (*network.inputs.items(), *outputs.items()):
            if name in network.nchw and imported.get_tensor_by_name(tensor).shape.rank != 4:
                raise ModelError(f"{name} cannot be made NCHW: its rank is not known to be 4")
        graph = tfonnx.process_tf_graph(
            imported,
            opset=opset,
            input_names=inputs,
            output_names=list(outputs.values()),
            inputs_as_nchw=[tensor for name, tensor in network.inputs.items() if name in network.nchw],
            outputs_as_nchw=[tensor for name, tensor in outputs.items() if name in network.nchw],
            tensors_to_rename=names,
            initialized_tables=network.tables,
            extra_opset=[utils.make_opsetid(DOMAIN, 1)],
        )
        failures.raise_if_failed()
        graph = rewrites.optimize_graph(
            graph, PLACEHOLDER_OP, lambda node: layers[node.get_attr_value("token")].keeps_layout
        )
        model: ModelProto = graph.make_model("")
    # Not in the handler: tf2onnx drops the domain when it copies the nodes of a branch.
    for node in nested_nodes(model.graph):
        if node.op_type == PLACEHOLDER_OP:
            node.domain = DOMAIN
    return model


def _simplify_graph(graph_def: GraphDef, preserved: Sequence[str], withheld: Collection[str]) -> GraphDef:
    """Run the Grappler optimizers that tf2onnx depends on."""
    # tf2onnx finds the body of a v1 loop by Identity nodes, which the last of these would remove.
    has_frames = any(node.op == "LoopCond" for node in graph_def.node)
    optimizers = ["constfold", "function", "dependency"][: 2 if has_frames else 3]
    # Grappler allocates a whole tensor for every placeholder.
    for node in graph_def.node:
        if f"{node.name}:0" in withheld:
            node.op, node.attr["memory_region_name"].s = "ImmutableConst", node.name.encode()
    graph_def = run_grappler(graph_def, preserved, optimizers)
    for node in graph_def.node:
        if f"{node.name}:0" in withheld:
            node.op = "Placeholder"
            del node.attr["memory_region_name"]
    for nodes in (graph_def.node, *(function.node_def for function in graph_def.library.function)):
        nodes.sort(key=lambda node: node.name)
    loops.make_names_unique(graph_def)
    return graph_def


def _copy_aliased_outputs(graph_def: GraphDef, outputs: Mapping[str, str]) -> dict[str, str]:
    """tf2onnx renames tensors in place, so a tensor with a second name needs an Identity."""
    tensors, named_tensors = {}, {f"{node.name}:0" for node in graph_def.node if node.op.startswith("Placeholder")}
    for name, tensor in outputs.items():
        if tensor in named_tensors and name != tensor:
            with tf.Graph().as_default():
                (source,) = tf.import_graph_def(graph_def, return_elements=[tensor], name="")
                graph_def.node.append((copy := tf.identity(source, f"{node_name(tensor)}_copy")).op.node_def)
            tensor = copy.name
        tensors[name] = tensor
        named_tensors.add(tensor)
    return tensors


class _FailureLog(logging.Handler):
    """Collects the ops that tf2onnx cannot convert, which it only logs."""

    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self._messages: dict[str, str] = {}

    def emit(self, record: logging.LogRecord) -> None:
        match str(record.msg).split()[:2], record.args:
            case ["Tensorflow", "op"], (str(name), str(op)):
                self._add_failure(op, name, "it has no exact ONNX translation")
            case _ if record.exc_info and isinstance(error := record.exc_info[1], handlers.TranslationError):
                self._add_failure(*error.args)

    def _add_failure(self, op: str, name: str, reason: str) -> None:
        self._messages.setdefault(op, f"{op} {name} in scope {name.rpartition('/')[0] or '(root)'}: {reason}")

    def raise_if_failed(self) -> None:
        if parts := list(self._messages.values()):
            more = f"; and {len(parts) - _MAX_REPORTED_OPS} other ops" * (len(parts) > _MAX_REPORTED_OPS)
            raise ModelError(f"cannot convert {'; '.join(parts[:_MAX_REPORTED_OPS])}{more}")


@contextmanager
def _patch_tf2onnx(layers: Mapping[bytes, PlaceholderInfo]) -> Iterator[_FailureLog]:
    """tf2onnx has no settings for any of this, so it is patched for the duration of one conversion."""

    def keep_placeholder(b: Emitter, *_: Tensor) -> list[Tensor]:
        require(b.get_attr("token") in layers, "it runs Python code")
        return []

    def create_mapping(opset: int, extra_opsets: object) -> dict[str, handlers.Entry]:
        return handlers.create_mapping(create_default_mapping(opset, extra_opsets), {PLACEHOLDER_OP: keep_placeholder})

    create_default_mapping, run_rewriters = tf_op.create_mapping, tfonnx.run_rewriters
    logger, failures, get_id = logging.getLogger("tf2onnx"), _FailureLog(), create_id_function()
    modules = [module for name, module in sys.modules.items() if name.startswith("tf2onnx.")]
    with ExitStack() as stack:
        patchers: tuple[AbstractContextManager[object], ...] = (
            patch.object(tf_op, "create_mapping", create_mapping),
            patch.object(tfonnx, "run_rewriters", lambda graph, *_: run_rewriters(graph, rewrites.REWRITERS, False)),
            patch.object(Graph, "extract_sub_graph_nodes", rewrites.find_subgraph_nodes),
            patch.dict(back_to_back_optimizer._func_map, rewrites.MERGES),
            # The output must not depend on addresses, or on the names that earlier conversions generated.
            *(patch.multiple(module, set=SortedSet, id=get_id, create=True) for module in modules),
            patch.object(utils, "INTERNAL_NAME", 1),
            patch.object(logger, "handlers", [*logger.handlers, failures]),
        )
        for patcher in patchers:
            stack.enter_context(patcher)
        try:
            yield failures
        except ModelError:
            raise
        except Exception:
            failures.raise_if_failed()
            raise
