"""Model format detection."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from google.protobuf.message import Message

from scopefuse.errors import GraphError, ModelError
from scopefuse.formats.op_mapping import OpTable
from scopefuse.formats.output import SAVED_MODEL_FILES
from scopefuse.formats.wire import ByteSource
from scopefuse.fusion.model import Model

type ModelSource = str | os.PathLike[str] | bytes | bytearray | memoryview | Message

_MESSAGES = {
    "onnx.ModelProto": "onnx",
    "tensorflow.GraphDef": "GraphDef",
    "tensorflow.MetaGraphDef": "MetaGraphDef",
    "tensorflow.SavedModel": "SavedModel",
}
_FIRST_FIELDS = {
    "GraphDef": "node|library|versions?|debug_info",
    "MetaGraphDef": "meta_info_def|graph_def|saver_def|collection_def|signature_def",
    "SavedModel": "saved_model_schema_version|meta_graphs",
}
_TEXT = r"(?:\xef\xbb\xbf)?(?:\s|#[^\n]*\n)*+(?:{})\s*:?\s*[{{<\[0-9]"
_LENGTH = rb"[\x80-\xff]{0,4}[\x00-\x7f]"
# A MetaGraph starts with its op list, its tags or its TensorFlow version. A GraphDef starts with a node's name.
_META_GRAPH = rb"\x0a(?:\x00|%b(?:\x12%b\x0a|[\x22\x2a]|\x0a[^\x12]{1,128}\x12%b\x0a))" % (_LENGTH, _LENGTH, _LENGTH)


def read(model: ModelSource, tables: Mapping[str, OpTable], outputs: Sequence[str] = ()) -> Model:
    """Open a path, bytes or a protobuf message. `tables` has the op mappings that plugins add, by format."""
    path = model if isinstance(model, str | os.PathLike) else None
    try:
        source, kind, text = _open_source(model)
        if kind == "onnx":
            from scopefuse.formats.onnx.model import OnnxModel

            return OnnxModel(source, tables.get("onnx", {}), outputs)
        from scopefuse.formats.tensorflow.model import MODELS

        return MODELS[kind](source, tables.get("tensorflow", {}), outputs, text=text)
    except OSError as error:
        raise ModelError(f"cannot read {error.filename or path}: {error.strerror}") from error
    except (ModelError, GraphError) as error:
        raise ModelError(f"{path}: {error}" if path is not None else str(error)) from error


def _open_source(model: ModelSource) -> tuple[ByteSource, str, bool]:
    """Return the content of `model`, its kind, and whether it is in text format."""
    if isinstance(model, str | os.PathLike):
        source = ByteSource(_find_model_file(Path(model)))
    elif isinstance(model, bytes | bytearray | memoryview):
        source = ByteSource(bytes(model))
    elif isinstance(model, Message) and (kind := _MESSAGES.get(model.DESCRIPTOR.full_name)):
        return ByteSource(model.SerializeToString()), kind, False
    else:
        kinds = "a path, bytes, a GraphDef, a MetaGraphDef, a SavedModel or a ModelProto"
        raise ModelError(f"a model is {kinds}, not {type(model).__name__}")
    return source, *_detect_kind(source)


def _find_model_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    for name in SAVED_MODEL_FILES:
        if (path / name).exists():
            return path / name
    raise ModelError("the directory is not a SavedModel: it has no saved_model.pb")


def _detect_kind(source: ByteSource) -> tuple[str, bool]:
    head, suffix = source.read(0, 1 << 16), source.path.suffix.lower() if source.path else ""
    if not head:
        raise ModelError("the file is empty")
    if head.startswith(b"version https://git-lfs"):
        raise ModelError("this is a Git LFS pointer, not the model; fetch it with `git lfs pull`")
    if suffix == ".onnx":
        return "onnx", False
    for kind, fields in _FIRST_FIELDS.items():
        if re.match(_TEXT.format(fields).encode(), head):
            return kind, True
    if suffix == ".pbtxt":
        return "GraphDef", True
    # A SavedModel starts with its version, 1, and ONNX with its own, a higher one. The others start with a message.
    if head[0] == 0x08:
        return "SavedModel" if head.startswith(b"\x08\x01\x12") else "onnx", False
    return "MetaGraphDef" if suffix == ".meta" or re.match(_META_GRAPH, head) else "GraphDef", False
