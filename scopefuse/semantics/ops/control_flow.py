"""Control flow and stateful ops."""

from dataclasses import replace

from scopefuse.graph.core import Node, is_back_edge
from scopefuse.graph.op_schema import Op, OpCategory
from scopefuse.graph.tensor_info import UNKNOWN_TENSOR_INFO, TensorInfo

HANDLES = ("resource", "variant")
"""The dtypes for which `TensorInfo` has the shape of the contents, while files declare that of the handle."""


def _forward_first_operand(node: Node) -> list[TensorInfo]:
    return [node.operands[0].facts] * len(node.outputs)


def _forward_operands(node: Node) -> list[TensorInfo]:
    return [port.facts for port in node.operands]


def _drop_value(facts: TensorInfo, *, weight: bool = False) -> TensorInfo:
    return TensorInfo.intern(facts.dtype, facts.shape, weight=weight)


def _infer_merge(node: Node) -> list[TensorInfo]:
    """A loop's Merge starts from its first value; shape inference widens it if the back edge disagrees."""
    first, *others = (port.facts for port in node.operands if not is_back_edge(port.node, node))
    for facts in others:
        first = first.join(facts)
    return [_drop_value(first), TensorInfo.intern("int32", ())]


def _infer_variable(node: Node) -> list[TensorInfo]:
    return [node.arguments["facts"]]


def _infer_variable_read(node: Node) -> list[TensorInfo]:
    return [TensorInfo.intern(node.arguments["dtype"], node.operands[0].facts.shape, weight=True)]


def _define_control_op(name: str) -> Op:
    return Op(name, kind=OpCategory.CONTROL, infer=_forward_first_operand, pure=False)


ENTER = _define_control_op("enter")
EXIT = _define_control_op("exit")
SWITCH = _define_control_op("switch")
NEXT_ITERATION = _define_control_op("next_iteration")
LOOP_COND = _define_control_op("loop_cond")
MERGE = replace(_define_control_op("merge"), infer=_infer_merge)
IDENTITY_N = Op("identity_n", lambda *arrays: list(arrays), infer=_forward_operands)
NO_OP = Op("no_op", infer=lambda node: [])
ASSERT = Op("assert", infer=lambda node: [UNKNOWN_TENSOR_INFO] * len(node.outputs), pure=False)

# These run their `Node.bodies`, through which `control_flow_inference` infers their outputs.
CALL = Op("call", pure=False)
IF = Op("if", pure=False)
"""The bodies are `then` and `else`; their arguments follow the condition."""
CASE = Op("case", pure=False)
WHILE = Op("while", pure=False)
"""TensorFlow's: the bodies are `cond` and `body`, whose inputs match the node's inputs and outputs one to one."""
LOOP = Op("loop", pure=False)
SCAN = Op("scan", pure=False)

# The file names this tensor as a variable's value, so it must never come out of a fused op.
SNAPSHOT = Op("snapshot", infer=_forward_first_operand, pure=False)
# A variable's handle has the type "resource" and the shape of its contents.
VARIABLE = Op("variable", infer=_infer_variable, pure=False)
READ_VARIABLE = Op("read_variable", infer=_infer_variable_read, pure=False)
GATHER_VARIABLE = Op(
    "gather_variable", shape=lambda x, indices, dtype: (*indices, *x[1:]), dtype=lambda *_, dtype: dtype, pure=False
)
