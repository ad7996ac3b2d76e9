"""Turning lowered loops back into `While` nodes: tf2onnx cannot translate tensor lists in Switch and Merge frames."""

from collections.abc import Sequence
from dataclasses import replace

from scopefuse.backend.builder import InsertionPoint
from scopefuse.converters.frozen_graph import FrozenGraph, FrozenGraphModel, all_nodes
from scopefuse.formats.tensorflow import protos
from scopefuse.formats.tensorflow.protos import DTypeAttribute
from scopefuse.graph.core import Graph, Node, Port
from scopefuse.graph.lifting import Lift
from scopefuse.graph.loop_parts import origin
from scopefuse.graph.loops import Loop
from scopefuse.graph.tensor_info import TensorInfo

_SCALAR = TensorInfo.intern("int32", ())
_UNLIMITED = -1


def functionalize_loops(network: FrozenGraph) -> FrozenGraph:
    """Return `network` with a `While` for each frame that a tensor list enters, nested ones included."""
    while any(_is_list_entry(node) for node in all_nodes(network.graph_def)):
        model = FrozenGraphModel(network, {})
        loops = [Loop(node) for graph in model.live_graphs() for node in graph if node.op == "loop_cond"]
        loops = [loop for loop in loops if any(n.op == "enter" and _is_list_entry(n.native) for n in loop.nodes)]
        if not loops:
            break
        # The largest is not nested in another. The frames inside it are in a function body in the next round.
        _replace_frame(model, max(loops, key=lambda loop: len(loop.inside)))
        model.finish()
        network = replace(network, graph_def=model.message)
    return network


def _is_list_entry(node: protos.NodeDef) -> bool:
    return node.op == "Enter" and protos.DTYPES.get(node.attr["T"].type) == "variant"


def _replace_frame(model: FrozenGraphModel, loop: Loop) -> None:
    """tf2onnx takes the first two inputs of a `While` as its counter and its iteration limit, so both are added.

    It also needs the lists that are written to precede those that are read, which `Loop.carried` ensures.
    """
    graph, name = loop.anchor.graph, loop.anchor.name
    b, program = model.builder(graph), model.programs[0]
    # A lowered `While` carries its invariants as variables, and a v1 loop enters them as constants.
    parameters = [[variable.tested, variable.current] for variable in loop.carried]
    parameters += [[node.output] for node in loop.constant_entries]
    initial = [origin(variable.initial) for variable in loop.carried]
    initial += [origin(node.operands[0]) for node in loop.constant_entries]
    dtypes = ["int32", "int32", *(protos.DTYPES[ports[0].node.native.attr["T"].type] for ports in parameters)]

    def define_function(kind: str, results: Sequence[Port]) -> str:
        body = Graph(graph.dialect, kind)
        counter, limit = (body.add_input(f"input_{index}", _SCALAR) for index in range(2))
        arguments: dict[Port, Port] = {}
        for ports in parameters:
            arguments |= dict.fromkeys(ports, body.add_input("input", ports[0].facts))
        lifted = Lift.plan(results, known=arguments).copy(body, arguments.__getitem__)
        # tf2onnx recognizes a list only where an op reads the parameter itself.
        for member in lifted.nodes.values():
            if member.op in ("list_read", "list_write"):
                body.set_input(member, 0, origin(member.operands[0]))
        outputs = [origin(lifted[port]) for port in results]
        if kind == "body":
            inner = model.builder(body)
            with inner.attempt(InsertionPoint("counter", (), None)):
                outputs = [inner.op("AddV2", counter, 1), limit, *outputs]
        body.set_inputs(body.sink, outputs)
        function = program.define(kind, body, dtypes, dtypes if kind == "body" else ["bool"])
        function.attr["_input_shapes"].CopyFrom(node.native.attr["output_shapes"])
        return function.signature.name

    assert loop.condition, "a frame always has a condition"
    next_values = [*(variable.next for variable in loop.carried), *(node.output for node in loop.constant_entries)]
    with b.attempt(InsertionPoint(name, (), None, loop.anchor)):
        counters = [b.constant(value, "int32") for value in (0, _UNLIMITED)]
        node = b.create_node("While", [*counters, *initial], len(dtypes), T=DTypeAttribute(dtypes))
        for shape in ((), (), *(ports[0].facts.shape for ports in parameters)):
            protos.write_shape(node.native.attr["output_shapes"].list.shape.add(), shape)
        node.native.attr["cond"].func.name = define_function("cond", [loop.condition])
        node.native.attr["body"].func.name = define_function("body", next_values)
    _reconnect_exits(graph, loop, node)
    program.replacements[graph] |= {member.name: node for member in loop.inside}


def _reconnect_exits(graph: Graph, loop: Loop, node: Node) -> None:
    """Each Exit becomes an Identity, so that its name and its control edges stay."""
    exits: dict[Node, Port] = {}
    for variable, result in zip(loop.carried, node.outputs[2:], strict=False):
        exits |= {final.node: result for final in variable.finals}
    for exit_node, result in exits.items():
        exit_node.type = exit_node.native.op = "Identity"
        graph.set_input(exit_node, 0, result)
    graph.remove(member for member in loop.inside if member not in exits)
