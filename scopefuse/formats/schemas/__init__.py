"""ONNX's and TensorFlow's message classes, in private pools: no slow import, and no clash with the real packages."""

from functools import cache
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

SCHEMA_DIRECTORY = Path(__file__).parent


@cache
def _pool(package: str) -> descriptor_pool.DescriptorPool:
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString((SCHEMA_DIRECTORY / f"{package}.binpb").read_bytes()).file:
        pool.AddSerializedFile(file.SerializeToString())
    return pool


@cache
def message_class(name: str) -> Any:
    """The class of a message such as `onnx.ModelProto` or `tensorflow.GraphDef`."""
    return message_factory.GetMessageClass(_pool(name.partition(".")[0]).FindMessageTypeByName(name))
