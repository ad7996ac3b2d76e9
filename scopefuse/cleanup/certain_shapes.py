"""Shape inference for rewrites that nothing verifies, and that therefore cannot rest on an expectation.

Dimensions that share a name get symbols of their own, declared shapes are ignored, and no unification is applied.
"""

from collections.abc import Sequence
from itertools import zip_longest

from scopefuse.graph.core import Graph, Node, Port
from scopefuse.graph.symbolic_dims import UNKNOWN, Dim, Size, divide, product
from scopefuse.graph.tensor_info import UNKNOWN_TENSOR_INFO, TensorInfo
from scopefuse.semantics.shape_inference import INFERENCE_ERRORS, ShapeInference


class CertainShapeInference(ShapeInference):
    """Overwrites `Port.facts` until `restore` is called."""

    def __init__(self) -> None:
        super().__init__()
        self._original_infos: dict[Port, TensorInfo] = {}

    def visit_input(self, port: Port, *, is_checked: bool) -> None:
        """The runtime checks the static dimensions of a model's inputs, but not those of a body's."""
        info = port.facts
        shape = info.shape and tuple(
            size if is_checked and isinstance(size, int) else Dim.fresh() for size in info.shape
        )
        self.set_info(port, TensorInfo.intern(info.dtype, shape))

    def set_info(self, port: Port, info: TensorInfo) -> None:
        self._original_infos.setdefault(port, port.facts)
        port.facts = info

    def visit(self, node: Node, *, has_visited_bodies: bool = False) -> None:
        for port in node.outputs:
            self._original_infos.setdefault(port, port.facts)
        if node.bodies:
            inferred = _join_branches(node) if has_visited_bodies and node.op == "if" else []
            if node.op == "if" and node.arguments.get("has_equal_shapes"):
                inferred = self._visit_branch(node, node.bodies[1])
            for port, info in zip(node.outputs, self.complete_outputs(inferred, node), strict=True):
                port.facts = info
            return
        super().visit(node)
        if node.op == "reshape":
            _correct_inferred_dim(node)

    def visit_captures(self, node: Node, body: Graph) -> None:
        for capture, index in body.captures.items():
            if outer := node.inputs[index]:
                self.set_info(capture.output, outer.facts)

    def _visit_branch(self, node: Node, body: Graph) -> list[TensorInfo]:
        self.visit_captures(node, body)
        for member in body.sorted():
            if member.inputs and member is not body.sink:
                self.visit(member)
        return [TensorInfo.intern(port.dtype, port.facts.shape) for port in body.outputs]

    def complete_outputs(self, inferred: Sequence[TensorInfo], node: Node) -> Sequence[TensorInfo]:
        """Take only dtypes and ranks from what was known before."""
        completed = []
        for port, info in zip_longest(node.outputs, inferred[: len(node.outputs)], fillvalue=UNKNOWN_TENSOR_INFO):
            assert isinstance(port, Port) and isinstance(info, TensorInfo)
            sizes: Sequence[Size | None] | None = info.shape
            if sizes is None and port.facts.shape is not None:
                sizes = [None] * port.rank
            shape = None if sizes is None else tuple(Dim.fresh() if size is None else size for size in sizes)
            completed.append(TensorInfo.intern(info.dtype or port.dtype, shape, info.value, info.fill))
        return completed

    def restore(self) -> None:
        for port, info in self._original_infos.items():
            if not port.node.is_constant:
                port.facts = info


def _join_branches(node: Node) -> list[TensorInfo]:
    return [
        first.facts.join(second.facts) for first, second in zip(*(body.outputs for body in node.bodies), strict=False)
    ]


def _correct_inferred_dim(reshape: Node) -> None:
    """The shape rule resolves a -1 through unified dimensions, which broadcasting allows to differ."""
    x, info, target = reshape.operands[0].facts, reshape.output.facts, reshape.arguments["shape"]
    if x.shape is None or info.shape is None or not isinstance(target, list):
        return
    axes = [axis for axis, size in enumerate(target) if size is UNKNOWN or size == -1]
    if len(axes) != 1 or len(target) != len(info.shape):
        return
    (axis,) = axes
    try:
        size = divide(product(x.shape), product(info.shape[:axis] + info.shape[axis + 1 :]))
    except INFERENCE_ERRORS:
        size = None
    if size is None:
        reshape.output.facts = TensorInfo.intern(info.dtype, (*info.shape[:axis], Dim.fresh(), *info.shape[axis + 1 :]))
