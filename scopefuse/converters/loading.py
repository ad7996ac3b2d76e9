"""Loading files, messages, Keras models and functions as a graph, its signature and readers of its variables."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any
from zipfile import is_zipfile

from scopefuse.converters.frozen_graph import FrozenGraph, Table
from scopefuse.errors import ModelError, ScopefuseError, truncate_message
from scopefuse.formats.detection import ModelSource, read
from scopefuse.formats.output import SAVED_MODEL_FILES
from scopefuse.formats.tensorflow.model import GraphDefModel
from scopefuse.formats.wire import ByteSource, LazyTensorStore
from scopefuse.graph.tensor_info import Array
from scopefuse.runtime.sessions import import_runtime

if TYPE_CHECKING:
    from tensorflow import Tensor, TensorSpec

    from scopefuse.formats.tensorflow.protos import MetaGraphDef, NodeDef

tf = import_runtime("tensorflow", "convert")

VARIABLE_OPS = ("VarHandleOp", "VariableV2", "Variable")
_KERAS_SUFFIXES = (".keras", ".h5", ".hdf5")

type InputSignature = TensorSpec | Sequence[object] | None


@dataclass
class LoadedModel:
    network: FrozenGraph
    """Its inputs and outputs are those of the signature, if there is one."""
    read_value: Callable[[NodeDef], Array | None]
    """Returns None unless the node is a variable or a captured tensor."""
    read_table: Callable[[NodeDef], Table] | None = None


@contextmanager
def load(
    model: ModelSource | Callable[..., object], signature: str | None, tags: Sequence[str], specs: InputSignature
) -> Iterator[LoadedModel]:
    path = Path(model) if isinstance(model, str | PathLike) else None
    if path and path.suffix in _KERAS_SUFFIXES and path.is_file():
        model = _load_keras_file(path)
    if callable(model):
        if signature or tags:
            raise ScopefuseError("only a SavedModel or a MetaGraph has signatures and tags")
        yield _load_function(*_trace_function(model, specs))
        return
    if specs is not None:
        raise ScopefuseError("`input_signature` is for a Keras model or a function; pass `input_shapes` instead")
    source = read(model, {})
    if not isinstance(source, GraphDefModel):
        raise ModelError("this is an ONNX model already; `scopefuse fuse` fuses its layers")
    meta_graph = _select_meta_graph(source, tags)
    inputs, outputs = _select_signature(meta_graph, signature)
    network = FrozenGraph(meta_graph.graph_def if meta_graph else source.message, source.payloads, inputs, outputs)
    checkpoint = _Checkpoint(path, source.kind, meta_graph)
    try:
        yield LoadedModel(network, checkpoint.read_value, checkpoint.read_table if meta_graph else None)
    finally:
        checkpoint.close()


def _load_keras_file(path: Path) -> Callable[..., object]:
    """In safe mode Keras refuses the Python code that a file can contain, such as that of a Lambda layer."""
    if path.suffix == ".keras" and not is_zipfile(path):
        raise ModelError(f"{path}: a .keras file is a zip archive, and this one is truncated or malformed")
    try:
        model: Callable[..., object] = tf.keras.models.load_model(path.absolute(), compile=False, safe_mode=True)
    except Exception as error:
        hint = "if it has custom or Lambda layers, load it in Python and pass the model to `scopefuse.convert`"
        reason = truncate_message(error).partition(". ")[0].rstrip(".")
        raise ModelError(f"{path}: Keras cannot load it as a model in safe mode ({reason}); {hint}") from error
    return model


def _select_meta_graph(source: GraphDefModel, tags: Sequence[str]) -> MetaGraphDef | None:
    if source.kind != "SavedModel":
        if tags:
            raise ScopefuseError("only a SavedModel has tags")
        return source.message if source.kind == "MetaGraphDef" else None
    by_tags: dict[frozenset[str], MetaGraphDef] = {
        frozenset(meta_graph.meta_info_def.tags): meta_graph for meta_graph in source.message.meta_graphs
    }
    key = next(iter(by_tags)) if len(by_tags) == 1 and not tags else frozenset(tags or ["serve"])
    if key not in by_tags:
        available = "; ".join(",".join(sorted(tag_set)) for tag_set in by_tags)
        raise ModelError(f"no graph has the tags {','.join(sorted(key))}; give --tag one of: {available}")
    return by_tags[key]


def _select_signature(meta_graph: MetaGraphDef | None, name: str | None) -> list[dict[str, str]]:
    """Return the signature's input tensors and its output tensors, by key."""
    signatures = meta_graph.signature_def if meta_graph else {}
    available = sorted(key for key in signatures if not key.startswith("__"))
    if name is None and not available:
        return [{}, {}]
    if (name := name or (available[0] if len(available) == 1 else "serving_default")) not in available:
        hint = f"give --signature one of: {', '.join(available)}" if available else "the model has none"
        raise ModelError(f"there is no signature named {name!r}; {hint}")
    tensor_maps = signatures[name].inputs, signatures[name].outputs
    if composite := [key for tensors in tensor_maps for key, info in tensors.items() if not info.name]:
        raise ModelError(f"{composite[0]} is a sparse or composite tensor, which ONNX has no type for")
    return [{key: tensors[key].name for key in sorted(tensors)} for tensors in tensor_maps]


class _Checkpoint:
    """A session with the model's variables and tables restored, created on the first read."""

    def __init__(self, path: Path | None, kind: str, meta_graph: MetaGraphDef | None) -> None:
        self._path, self._kind, self._meta_graph = path, kind, meta_graph

    @cached_property
    def _session(self) -> Any:
        assert self._path and self._meta_graph
        v1, is_saved_model = tf.compat.v1, self._kind == "SavedModel"
        directory = self._path.parent if self._path.name in SAVED_MODEL_FILES else self._path
        prefix = directory / "variables" / "variables" if is_saved_model else self._path.with_suffix("")
        with tf.Graph().as_default():
            session = v1.Session(config=v1.ConfigProto(allow_soft_placement=True))
            try:
                if is_saved_model:
                    v1.saved_model.load(
                        session, self._meta_graph.meta_info_def.tags, str(directory), clear_devices=True
                    )
                    return session
                if saver := v1.train.import_meta_graph(str(self._path), clear_devices=True):
                    saver.restore(session, str(prefix))
            except tf.errors.OpError, ValueError:
                session.close()
                _validate_checkpoint(prefix)
                raise
            session.run(v1.tables_initializer())
        return session

    def _evaluate(self, node: NodeDef, build_read: Callable[[Tensor], object]) -> Any:
        if self._meta_graph is None or self._path is None:
            hint = "pass the model's path" if self._meta_graph else "convert the MetaGraph or the SavedModel instead"
            raise ModelError(f"{node.name} is a variable or a table, and this {self._kind} has no value for it: {hint}")
        with self._session.graph.as_default() as graph:
            return self._session.run(build_read(graph.get_tensor_by_name(f"{node.name}:0")))

    def read_value(self, node: NodeDef) -> Array | None:
        def build_read(variable: Tensor) -> object:
            is_handle = node.op == "VarHandleOp"
            return (
                tf.raw_ops.ReadVariableOp(resource=variable, dtype=node.attr["dtype"].type) if is_handle else variable
            )

        return self._evaluate(node, build_read) if node.op in VARIABLE_OPS else None

    def read_table(self, node: NodeDef) -> Table:
        dtypes = {"Tkeys": node.attr["key_dtype"].type, "Tvalues": node.attr["value_dtype"].type}
        return tuple(self._evaluate(node, lambda table: tf.raw_ops.LookupTableExportV2(table_handle=table, **dtypes)))

    def close(self) -> None:
        if "_session" in vars(self):
            self._session.close()


def _validate_checkpoint(prefix: Path) -> None:
    """Raise if the checkpoint cannot be read. A failed restore reports that only inside a long traceback."""
    if not Path(f"{prefix}.index").exists():
        raise ModelError(f"the checkpoint {prefix}.index, with the values of the variables, is missing")
    try:
        reader = tf.train.load_checkpoint(str(prefix))
        for name in reader.get_variable_to_shape_map():
            reader.get_tensor(name)
    except (tf.errors.OpError, IndexError, RuntimeError) as error:
        reason = truncate_message(getattr(error, "message", error))
        raise ModelError(f"the checkpoint {prefix} is incomplete or malformed: {reason}") from error


def _trace_function(model: Any, specs: InputSignature) -> tuple[Any, Sequence[str]]:
    """Return a concrete function and the model's output names."""
    if hasattr(model, "structured_outputs"):
        return model, ()
    arguments = specs if specs is None or isinstance(specs, Sequence) else [specs]
    if hasattr(model, "layers"):
        call = tf.function(lambda *args: model(list(args) if args[1:] else args[0], training=False), autograph=False)
        arguments = [_get_keras_specs(model)] if arguments is None else arguments
        return call.get_concrete_function(*arguments), getattr(model, "output_names", None) or ()
    function = model if hasattr(model, "get_concrete_function") else tf.function(model)
    if arguments is None and function.input_signature is None:
        raise ScopefuseError("give `input_signature`: a tf.TensorSpec for each argument of the function")
    return function.get_concrete_function(*arguments or ()), ()


def _get_keras_specs(model: object) -> object:
    if not (inputs := getattr(model, "inputs", None)):
        raise ScopefuseError("the model declares no inputs, so give `input_signature`: a tf.TensorSpec for each")
    # Keras 3 keeps the nested structure of the inputs only in a private attribute.
    inputs = getattr(model, "_inputs_struct", getattr(model, "input", inputs if inputs[1:] else inputs[0]))
    return tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype, x.name.partition(":")[0]), inputs)


def _load_function(function: Any, output_names: Sequence[str]) -> LoadedModel:
    captures = {placeholder.op.name: value for value, placeholder in function.graph.captures}
    inputs = [tensor.name for tensor in function.inputs if tensor.op.name not in captures]
    specs = tf.nest.flatten(function.structured_input_signature, expand_composites=True)
    input_names = [spec.name for spec in specs if isinstance(spec, tf.TensorSpec)]
    if isinstance(results := function.structured_outputs, Mapping):
        output_names = [str(key) for key in sorted(results)]
    payloads, graph_def = LazyTensorStore(), function.graph.as_graph_def(add_shapes=True)
    graph_def = payloads.parse(ByteSource(graph_def.SerializeToString()), type(graph_def))
    variables = {id(variable.handle): variable for variable in function.graph.variables}

    def read_value(node: NodeDef) -> Array | None:
        if (captured := captures.get(node.name)) is None:
            return None
        if captured.dtype == tf.resource and id(captured) not in variables:
            raise ModelError(f"{node.name} is a table or another resource: save the model, and convert the SavedModel")
        value: Array = variables.get(id(captured), captured).numpy()
        return value

    outputs = _name_tensors([tensor.name for tensor in function.outputs], output_names)
    return LoadedModel(FrozenGraph(graph_def, payloads, _name_tensors(inputs, input_names), outputs), read_value)


def _name_tensors(tensors: Sequence[str], names: Sequence[str | None]) -> dict[str, str]:
    """Use `names` if there is a unique one for each tensor, and otherwise the tensors' own names."""
    by_name = {name or tensor: tensor for name, tensor in zip(names, tensors, strict=False)}
    return by_name if len(by_name) == len(names) == len(tensors) else {tensor: tensor for tensor in tensors}
