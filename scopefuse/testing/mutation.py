"""Mutants: copies of a model with one op or one scalar changed."""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import NamedTuple

from google.protobuf.message import Message

from scopefuse.editing.editor import Editor
from scopefuse.formats.detection import ModelSource
from scopefuse.graph.core import Node
from scopefuse.graph.tensor_info import MANTISSA_BITS

_REPLACEMENT_OPS = {
    "add": "sub", "sub": "add", "mul": "add", "div": "mul", "pow": "mul", "squared_difference": "mul",
    "maximum": "minimum", "minimum": "maximum", "mean": "sum", "sum": "mean", "max": "min", "min": "max",
    "sqrt": "abs", "rsqrt": "sqrt", "square": "abs", "reciprocal": "neg", "neg": "abs", "abs": "neg",
    "exp": "softplus", "log": "sqrt", "log1p": "sqrt", "softplus": "relu", "relu": "abs", "sin": "cos", "cos": "sin",
    "tanh": "erf", "erf": "tanh", "erfc": "sigmoid", "sigmoid": "tanh",
}  # fmt: skip
_NONCOMMUTATIVE_OPS = ("sub", "div")

Mutation = Callable[[Editor, Node], None]


class Mutant(NamedTuple):
    description: str
    node: str
    """The name of the node that was changed."""
    model: Message


def mutants(model: ModelSource, nodes: Collection[str] | None = None) -> Iterator[Mutant]:
    """Yield a mutant for each op, operand order and scalar of the main graph, or of the named `nodes`."""
    for original in Editor.open(model).graph:
        if (nodes is None or original.name in nodes) and original.outputs and original.output.dtype in MANTISSA_BITS:
            for description, mutate in _list_mutations(original):
                editor = Editor.open(model)
                mutate(editor, editor.graph[original.name])
                yield Mutant(f"{original.name} {description}", original.name, editor.to_message())


def _list_mutations(node: Node) -> Iterator[tuple[str, Mutation]]:
    if node.op in _REPLACEMENT_OPS and len(node.operands) <= 2 and node.arguments.get("axes", True):
        if len({port.dtype for port in node.operands}) == 1:
            yield f"as {_REPLACEMENT_OPS[node.op]}", _replace_op
        if node.op in _NONCOMMUTATIVE_OPS:
            yield "with its operands swapped", lambda editor, copy: editor.set_inputs(copy, copy.inputs[::-1])
    for index, port in enumerate(node.inputs):
        if port and port.dtype in MANTISSA_BITS and port.facts.fill is not None and port.facts.shape in ((), (1,)):
            yield f"with another number for input {index}", partial(_replace_scalar, index=index)


def _replace_op(editor: Editor, node: Node) -> None:
    name, arguments = node.name, node.arguments
    attrs = {key: arguments[key] for key in ("axes", "keepdims") if key in arguments}
    if isinstance(attrs.get("axes"), int):
        attrs["axes"] = [attrs["axes"]]
    other = editor.add_neutral(_REPLACEMENT_OPS[node.op], *node.operands, **attrs)
    for predecessor in node.control_inputs:
        editor.add_control(predecessor, other)
    editor.move_fanouts(node, other)
    editor.delete(node)
    editor.rename(other, name)


def _replace_scalar(editor: Editor, node: Node, index: int) -> None:
    old = node.inputs[index]
    assert old and old.facts.value is not None
    name = editor.graph.unique_name(f"{node.name}_number")
    new = editor.add_constant(old.facts.value * 2 + 1, old.dtype, name=name)
    for predecessor in old.node.control_inputs:
        editor.add_control(predecessor, new.node)
    editor.set_input(node, index, new)
    editor.graph.prune([old.node])
