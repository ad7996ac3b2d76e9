"""Emitting an ONNX If, for a lowering whose kernel is exact only under a condition that is known at run time."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from scopefuse.formats.onnx import protos, signatures
from scopefuse.formats.onnx.reader import EMITTED_BRANCH_PREFIX, OnnxDialect
from scopefuse.graph.core import Graph, Node, Port
from scopefuse.graph.lifting import copy_nodes
from scopefuse.graph.op_schema import INPUT
from scopefuse.graph.region import find_live_ins
from scopefuse.graph.tensor_info import MANTISSA_BITS, TensorInfo
from scopefuse.graph.traversal import data_producers, depth_first
from scopefuse.matching.predicates import is_data_movement
from scopefuse.matching.region_search import trace_producers
from scopefuse.semantics.ops import control_flow

if TYPE_CHECKING:
    from scopefuse.formats.onnx.builder import OnnxBuilder

type Branch = Callable[[], Sequence[Port]]
"""Emits nodes with the enclosing builder, and returns the results."""

_IF = control_flow.IF()
FALLBACK = control_flow.IF(has_equal_shapes=True)


def emit_if(b: OnnxBuilder, condition: Port, then_branch: Branch, else_branch: Branch) -> Node:
    """The nodes that each branch adds move into its body. The results have the types of the else branch's."""
    bodies = _emit_body(b, then_branch, "then_branch"), _emit_body(b, else_branch, "else_branch")
    for capture in (capture for body in bodies for capture in body.captures):
        # onnxruntime moves a DequantizeLinear past reshapes, and aborts if an If captures one. It stops at a Sum.
        if _is_rearranged_dequantization(capture.native):
            capture.native = b.op("Sum", capture.native)
            capture.output.name = capture.native.name
    ports = [condition, *dict.fromkeys(capture.native for body in bodies for capture in body.captures)]
    native = protos.NodeProto(op_type="If")
    node = Node(b.graph.unique_name(f"{b.site.name}/If"), "If", ports, len(bodies[1].outputs), _IF, native)
    node.version, node.bodies = b.opset, bodies
    for body in bodies:
        body.captures = {capture: ports.index(capture.native, 1) for capture in body.captures}
        body.native = native.attribute.add(name=body.name, type=protos.Attribute.GRAPH).g
        body.name = body.native.name = EMITTED_BRANCH_PREFIX + body.name
        for port in body.outputs:
            protos.write_tensor_type(
                body.native.output.add(name=port.name).type.tensor_type, TensorInfo.intern(port.dtype)
            )
    for port, result in zip(node.outputs, bodies[1].outputs, strict=True):
        port.facts = TensorInfo.intern(result.dtype, result.facts.shape)
    b.created.append(b.graph.add(node))
    b.assign_names(node)
    return node


def _is_rearranged_dequantization(port: Port) -> bool:
    *rearranged, source = trace_producers(port, lambda node: is_data_movement(node) or node.op in ("cast", "pool"))
    return bool(rearranged) and source.node.op == "dequantize" and port.dtype in MANTISSA_BITS


def _emit_body(b: OnnxBuilder, branch: Branch, name: str) -> Graph:
    start, dialect = len(b.created), b.graph.dialect
    assert isinstance(dialect, OnnxDialect)
    outputs: list[Port] = []
    for port in branch():
        # A body produces each of its outputs itself, under a name of its own.
        is_own = port.node in b.created[start:] and port.node.op != "shape" and port not in outputs
        outputs.append(port if is_own else b.op("Identity", port, shared=False))
    # A Shape stays outside if the If would otherwise depend on the values of a tensor only for its size.
    available = {port for node in b.created[start:] if node.op != "shape" for port in (*node.inputs, *node.outputs)}
    hoisted = [node for node in b.created[start:] if node.op == "shape" and node.operands[0] not in available]
    b.created[start:] = [*hoisted, *(node for node in b.created[start:] if node not in hoisted)]
    start += len(hoisted)
    created = set(b.created[start:])
    members = dict.fromkeys(depth_first([port.node for port in outputs], data_producers, enter=created.__contains__))
    body = Graph(dialect, name)
    ports: dict[Port, Port] = {}
    # ONNX's shape inference does not see the value of a captured constant.
    constants = [port.node for port in find_live_ins(members) if port.node.type == "Constant" and port.facts.known]
    for node in copy_nodes(constants, body, ports).values():
        b.assign_names(node)
    for port in [port for port in find_live_ins(members) if port not in ports]:
        capture = body.add(Node(body.unique_name(port.node.name), "(capture)", semantics=INPUT, native=port))
        capture.output.name, capture.output.facts = port.name, port.facts
        body.captures[capture], ports[port] = 0, capture.output
    copies = copy_nodes(members, body, ports).values()
    body.set_inputs(body.sink, [ports[port] for port in outputs])
    b.roll_back(start)
    for node in copies:
        node.native.name = node.output.name  # The enclosing graph may use the node's own name again.
    dialect.names.update(port.name for node in copies for port in node.outputs)
    dialect.undeclared.update(
        port for node in copies if not signatures.is_standard(node.native) for port in node.outputs
    )
    return body
