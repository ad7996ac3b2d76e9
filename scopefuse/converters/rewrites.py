"""The graph rewriters and optimizers of tf2onnx that `convert` runs, restricted to the patterns they get right."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from onnx import TensorProto, helper
from tf2onnx import optimizer, rewriter
from tf2onnx.graph import Graph, Node
from tf2onnx.optimizer.back_to_back_optimizer import _func_map

from scopefuse.graph.traversal import breadth_first

type Rewriter = Callable[[Graph, list[Node]], list[Node]]
type Merge = Callable[[Graph, Node, list[Node]], list[str]]

QUANTIZE_OPS = ("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV3", "QuantizeAndDequantizeV4")


def _restrict(rewrite: Rewriter, is_exact: Callable[[Node], bool]) -> Rewriter:
    """Offer `rewrite` only the nodes that satisfy `is_exact` as the roots of its pattern."""

    def rewrite_exact(graph: Graph, nodes: list[Node]) -> list[Node]:
        rewrite(graph, list(filter(is_exact, nodes)))
        return list(graph.get_nodes())

    return rewrite_exact


def _is_int8_quantization(node: Node) -> bool:
    """QuantizeLinear has 8 bits, rounds ties to even, and saturates at -128 even for a narrow range."""
    if node.type not in QUANTIZE_OPS:
        return False
    get_attr, bits = node.get_attr_value, node.inputs[3:]
    bit_count = bits[0].is_const() and bits[0].get_tensor_value() if bits else get_attr("num_bits")
    is_clipped = get_attr("narrow_range") and get_attr("range_given")
    return bool(bit_count == 8 and get_attr("round_mode") != b"HALF_UP" and get_attr("signed_input") and not is_clipped)


def _ends_dilated_convolution(node: Node) -> bool:
    if node.type != "BatchToSpaceND":
        return False
    path = [node.inputs[0], node.inputs[0].inputs[0]] if node.inputs[0].type == "Squeeze" else node.inputs[:1]
    steps = [*path[-1].get_attr_value("strides", ()), *path[-1].get_attr_value("dilations", ())]
    return set(steps) == {1} and all(len(node.graph.find_output_consumers(step.output[0])) == 1 for step in path)


# The others match a layer without checking its constants or operands, or repeat what Grappler and the optimizers do.
REWRITERS: list[Rewriter] = [
    _restrict(rewriter.rewrite_quantize_and_dequantize, _is_int8_quantization),
    _restrict(rewriter.rewrite_conv_dilations, _ends_dilated_convolution),
    _restrict(rewriter.rewrite_conv2d_with_pad, lambda node: node.get_attr_value("padding") == b"VALID"),
    rewriter.rewrite_generic_loop,
    rewriter.rewrite_cond,
    rewriter.rewrite_gemm,
]


def _merge_casts(graph: Graph, node: Node, consumers: list[Node], merge: Merge = _func_map["Cast",]) -> list[str]:
    """tf2onnx also drops a first Cast that rounds, as in float32 -> float16 -> float32."""
    if not (source_code := graph.get_dtype(node.input[0])):
        return []
    source, target = map(helper.tensor_dtype_to_np_dtype, (source_code, node.get_attr_value("to")))
    is_lossless = np.can_cast(source, target) and (source == target or source.itemsize < target.itemsize)
    return merge(graph, node, consumers) if is_lossless else [consumer.output[0] for consumer in consumers]


def _merge_reshapes(graph: Graph, node: Node, consumers: list[Node], merge: Merge = _func_map["Reshape",]) -> list[str]:
    """A 0 in the second shape copies a dimension of the first Reshape's output, so that Reshape must stay."""
    shapes = [consumer.inputs[1] for consumer in consumers]
    copies_dim = any(shape.is_const() and 0 in shape.get_tensor_value() for shape in shapes if shape)
    return [] if copies_dim else merge(graph, node, consumers)


MERGES = {("Cast",): _merge_casts, ("Reshape",): _merge_reshapes}


class _TransposeOptimizer(optimizer.TransposeOptimizer):  # type: ignore[misc]
    def __init__(self, placeholder_op: str, is_layout_agnostic: Callable[[Node], bool]) -> None:
        super().__init__()
        self._handler_map[placeholder_op] = self._move_through_placeholder
        self._is_layout_agnostic = is_layout_agnostic

    def _move_through_placeholder(self, transpose: Node, node: Node) -> bool:
        """The placeholder records the layout as `perm`. Otherwise transposes would remain between convolutions."""
        perm = transpose.get_attr_value("perm")
        is_data = [name == transpose.output[0] for name in node.input] == [True] + [False] * len(node.input[1:])
        if not (self._is_layout_agnostic(node) and is_data and self._switch_transpose_and_node(node, transpose)):
            return False
        node.set_attr("perm", [perm[axis] for axis in node.get_attr_value("perm", range(len(perm)))])
        return True

    def _handle_nhwc_tranpose(self, transpose: Node) -> bool:
        """The handlers assume that no other operand has a higher rank."""
        consumers, rank = self._g.find_output_consumers(transpose.output[0]), len(transpose.get_attr_value("perm"))
        if len(consumers) == 1 and any(
            len(self._g.get_shape(name) or ()) > rank for name in consumers[0].input if name
        ):
            return False
        return bool(super()._handle_nhwc_tranpose(transpose))

    def _mul_handler(self, transpose: Node, node: Node) -> bool:
        """tf2onnx multiplies a constant into the kernel of a Conv in place, even if another Conv shares it."""
        conv = transpose.inputs[0]
        is_shared = conv.type == "Conv" and len(self._g.find_output_consumers(conv.input[1])) > 1
        if is_shared and conv.inputs[1].is_const():
            return bool(self._handle_node_having_branches(transpose, node))
        return bool(super()._mul_handler(transpose, node))

    def _add_handler(self, transpose: Node, node: Node) -> bool:
        """Fold a constant into a convolution as its bias. tf2onnx does not check which axis the constant varies on."""
        graph, conv, bias = self._g, transpose.inputs[0], node.inputs[1]
        has_no_bias = conv.type in ("Conv", "ConvTranspose") and len(conv.input) == 2 and conv.graph is graph
        if has_no_bias and bias.is_const() and self._nodes_has_single_consumer_node([conv]):
            value, shape = bias.get_tensor_value(as_list=False), graph.get_shape(conv.output[0])
            is_channels_last = shape and transpose.get_attr_value("perm")[-1] == 1
            if is_channels_last and value.shape[-1:] == (value.size,) == (shape[1],):
                graph.replace_inputs(conv, [*conv.input, graph.make_const(f"{node.name}/bias", value.ravel()).name])
                node.type = "Identity"
                graph.replace_inputs(node, node.input[:1])
                return True
        return bool(self._handle_node_having_branches(transpose, node))

    def post_optimize_action(self) -> None:
        """This turns the transposes that move only size-1 axes into reshapes, in whose shapes a 0 is a size."""
        transposes = {node.name for node in self.nodes if node.type == "Transpose"}
        super().post_optimize_action()
        for node in self.nodes:
            if node.name in transposes and node.type == "Reshape" and not node.inputs[1].is_const():
                node.set_attr("allowzero", 1)  # tf2onnx omits it below opset 14


def _may_be_empty(graph: Graph, node: Node) -> bool:
    """Whether the data may empty an input with several dynamic dimensions. No Reshape can then infer a -1."""
    is_ambiguous = (graph.get_shape(node.input[0]) or []).count(-1) > 1
    return is_ambiguous and any(other.type in ("NonZero", "NonMaxSuppression") for other in graph.get_nodes())


class _ReshapeOptimizer(optimizer.ReshapeOptimizer):  # type: ignore[misc]
    def _optimize_reshape(self, node: Node, graph: Graph) -> bool:
        """tf2onnx may append a Squeeze, which needs the output's rank and which a graph output would bypass."""
        if node.inputs[1].is_const() or graph.get_shape(node.output[0]) is None or node.output[0] in graph.outputs:
            return False
        if _may_be_empty(graph, node) or not super()._optimize_reshape(node, graph):
            return False
        node.attr.pop("allowzero", None)  # in the new shape, 0 copies a dimension
        return True


class _GlobalPoolOptimizer(optimizer.GlobalPoolOptimizer):  # type: ignore[misc]
    def _optimize_reduce(self, node: Node, graph: Graph) -> bool:
        """onnxruntime has no pooling in float64, and its GlobalMaxPool never returns -inf."""
        is_exact = node.type == "ReduceMean" and graph.get_dtype(node.output[0]) == TensorProto.FLOAT
        return is_exact and bool(super()._optimize_reduce(node, graph))


class _MergeDuplicatedNodesOptimizer(optimizer.MergeDuplicatedNodesOptimizer):  # type: ignore[misc]
    def _skip_node_type(self, node: Node) -> bool:
        return bool(node.type.startswith(("Random", "Multinomial")) or super()._skip_node_type(node))


class _IdentityOptimizer(optimizer.IdentityOptimizer):  # type: ignore[misc]
    @staticmethod
    def _handle_non_graph_output_identity(graph: Graph, identity: Node) -> bool:
        """tf2onnx registers every node of the graph as a consumer of the operand of every Identity."""
        name = identity.output[0]
        consumers = [node for node in graph.get_nodes() if name in node.input]
        graph.replace_all_inputs(name, identity.input[0], ops=consumers)
        graph.remove_node(identity.name)
        return True


def find_subgraph_nodes(
    graph: Graph,
    outputs: Sequence[str],
    input_checker: Callable[[Node], bool] | None = None,
    remove_unused_inputs: bool = True,
) -> list[Node]:
    """Replaces `Graph.extract_sub_graph_nodes`, which runs after every optimizer and traverses once per output."""

    def find_producers(names: Sequence[str]) -> list[Node]:
        nodes = map(graph.get_node_by_output_in_current_graph, names)
        return [node for node in nodes if node and not (input_checker and input_checker(node) is False)]

    roots = find_producers([*outputs, *(node.output[0] for node in graph.inputs if not remove_unused_inputs)])
    nodes = breadth_first(roots, lambda node: find_producers([*node.input, *node.get_implicit_inputs()]))
    return sorted(nodes, key=lambda node: node.name)


def optimize_graph(graph: Graph, placeholder_op: str, is_layout_agnostic: Callable[[Node], bool]) -> Graph:
    """Run the optimizers, in tf2onnx's order, to a fixed point."""
    factories = (
        partial(_TransposeOptimizer, placeholder_op, is_layout_agnostic),
        optimizer.ConstFoldOptimizer,
        optimizer.LoopOptimizer,
        _MergeDuplicatedNodesOptimizer,
        _ReshapeOptimizer,
        _GlobalPoolOptimizer,
        _IdentityOptimizer,
        optimizer.BackToBackOptimizer,
    )
    return optimizer.optimize_graph(graph, catch_errors=False, optimizers=dict(enumerate(factories)))
