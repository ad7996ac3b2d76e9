"""One GraphDef with its function library."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import count

from scopefuse.backend.builder import identifier
from scopefuse.errors import ModelError
from scopefuse.formats.op_mapping import OpTable
from scopefuse.formats.tensorflow import gradients, protos
from scopefuse.formats.tensorflow.library import Library
from scopefuse.formats.tensorflow.reader import TensorFlowDialect
from scopefuse.formats.tensorflow.writer import Writer
from scopefuse.formats.wire import LazyTensorStore
from scopefuse.graph.core import Graph, Node
from scopefuse.graph.frames import Frames
from scopefuse.graph.structure import compute_graph_key
from scopefuse.scopes.tree import is_virtual


class Program:
    """`exported` names the functions that can be called from outside."""

    has_python_gradients = False

    def __init__(
        self, graph_def: protos.GraphDef, payloads: LazyTensorStore, table: OpTable, exported: Iterable[str] = ()
    ) -> None:
        self.graph_def = graph_def
        self.payloads = payloads
        self.dialect = TensorFlowDialect(graph_def, payloads, table)
        self.main = self.dialect.read_graph(graph_def)
        self.library = Library(self.dialect)
        self.entries = [self.main, *self.library.open(self.main, exported)]
        self.replacements: dict[Graph, dict[str, Node]] = defaultdict(dict)
        """For each edited graph, a map from each removed node's name to its replacement."""
        self._functions_by_key: dict[Hashable, protos.FunctionDef] = {}
        self._defined_bodies: list[Graph] = []
        self._name_counters: dict[str, Iterable[int]] = defaultdict(count)

    @property
    def changed(self) -> bool:
        return bool(self.replacements)

    @property
    def graphs(self) -> list[Graph]:
        """The main graph, the functions that were read, and those that were defined since."""
        return [self.main, *self.library.graphs.values(), *self._defined_bodies]

    def find(self, name: str) -> Node | None:
        return self.main.nodes.get(name.removeprefix("^").partition(":")[0])

    def list_unconsumed_nodes(self) -> list[str]:
        frames = Frames(self.main)
        return [node.name for node in self.main if not node.consumers and not _is_enclosed(node, frames)]

    def protect(self, names: Iterable[str]) -> None:
        """Make these nodes or tensors outputs of the main graph, so that they keep their names."""
        graph = self.main
        for name in names:
            if (node := self.find(name)) is None:
                raise ModelError(f"there is no node named {name!r}")
            for port in [self.dialect.port(graph, name, graph.sink)] if ":" in name else node.outputs:
                graph.append_input(graph.sink, port)
            if not node.outputs:
                graph.add_control(node, graph.sink)

    def define(
        self, op: str, body: Graph, input_dtypes: Sequence[str], output_dtypes: Sequence[str]
    ) -> protos.FunctionDef:
        """Return the FunctionDef for `body`, adding it unless a structurally equal one exists."""
        key = (op, compute_graph_key(body), *input_dtypes)
        if key not in self._functions_by_key:
            body.native = function = self._functions_by_key[key] = self.graph_def.library.function.add()
            stem, functions = f"scopefuse_{identifier(op)}", self.dialect.signatures.functions
            name = next(name for name in (f"{stem}_{n}" for n in self._name_counters[stem]) if name not in functions)
            function.signature.name, functions[name] = name, function
            for node, dtype in zip(body.inputs, input_dtypes, strict=True):
                function.signature.input_arg.add(name=node.name, type=protos.DTYPE_CODES[dtype])
            for index, dtype in enumerate(output_dtypes):
                function.signature.output_arg.add(name=f"output_{index}", type=protos.DTYPE_CODES[dtype])
            if self.has_python_gradients:
                gradients.describe_arguments(function, body)
            self._add_control_results(body)
            self._defined_bodies.append(body)
            Writer(body, self.dialect, {}).write_back()
        return self._functions_by_key[key]

    def _add_control_results(self, body: Graph) -> None:
        """Make each unconsumed side effect a control result: a function runs only what its results depend on."""
        function, frames = body.native, Frames(body)
        for node in body:
            if not is_virtual(node):
                node.native.attr.pop("_class", None)
                signature = self.dialect.signatures.get(node.type)
                if signature is None or signature.stateful:
                    function.signature.is_stateful = True
                if (not node.pure or node.op == "no_op") and not node.consumers and not _is_enclosed(node, frames):
                    function.signature.control_output.append(key := f"effect_{len(function.control_ret)}")
                    function.control_ret[key] = node.name

    def write_back(self) -> None:
        for graph in dict.fromkeys([self.main, *self.replacements]):
            Writer(graph, self.dialect, self.replacements.get(graph, {})).write_back()


def _is_enclosed(node: Node, frames: Frames) -> bool:
    """Return whether `node` is in a v1 loop or branch, whose tensors cannot be fetched."""
    return bool(frames.get_context(*node.outputs) if node.outputs else frames.get_context(node))
