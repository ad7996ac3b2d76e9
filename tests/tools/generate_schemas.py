"""Regenerate scopefuse/formats/schemas from the installed onnx and tensorflow packages."""

import json
from collections import defaultdict
from pathlib import Path

import onnx
from google.protobuf import descriptor_pb2
from tensorflow.core.framework import op_def_pb2
from tensorflow.core.protobuf import control_flow_pb2, queue_runner_pb2, saved_model_pb2
from tensorflow.python.client import pywrap_tf_session

OUTPUT_DIRECTORY = Path(__file__).parents[2] / "scopefuse/formats/schemas"
FREE_TEXT_FIELDS = ("doc_string", "producer_name", "producer_version", "value")


def enable_utf8_validation(file):
    """Restate a proto2 file as the edition that is the same but for rejecting names that are not UTF-8.

    Otherwise such a name is read as bytes. Free text stays unchecked: real models have it in other encodings.
    """
    features = descriptor_pb2.FeatureSet
    file.syntax, file.edition = "editions", descriptor_pb2.EDITION_2023
    file.options.features.MergeFrom(features(enum_type="CLOSED", repeated_field_encoding="EXPANDED"))
    messages = list(file.message_type)
    for message in messages:
        messages += message.nested_type
        for field in message.field:
            if field.options.packed:
                field.options.ClearField("packed")
                field.options.features.repeated_field_encoding = features.PACKED
            if field.type == field.TYPE_STRING and field.name in FREE_TEXT_FIELDS:
                field.options.features.utf8_validation = features.NONE


def serialize_descriptors(*roots, edit=lambda file: None):
    files = {}

    def add(file):
        for dependency in file.dependencies:
            add(dependency)
        files.setdefault(file.name, descriptor_pb2.FileDescriptorProto.FromString(file.serialized_pb))

    for root in roots:
        add(root)
    for file in files.values():
        edit(file)
    return descriptor_pb2.FileDescriptorSet(file=files.values()).SerializeToString(deterministic=True)


def tensorflow_signatures():
    ops = op_def_pb2.OpList.FromString(pywrap_tf_session.TF_GetBuffer(pywrap_tf_session.TF_GetAllOpList()))
    for op in ops.op:
        op.ClearField("summary")
        op.ClearField("description")
        for attr in op.attr:
            attr.ClearField("allowed_values")
        for part in (*op.attr, *op.input_arg, *op.output_arg):
            part.ClearField("description")
    return ops.SerializeToString(deterministic=True)


def onnx_signature(schema):
    """The fields of formats.onnx.signatures.Signature."""
    options = [each.option.name for each in schema.inputs]
    required = options.index("Optional") if "Optional" in options else -1
    ports = [schema.min_input, schema.max_input], [schema.min_output, schema.max_output]
    attributes = {name: int(attribute.type) for name, attribute in sorted(schema.attributes.items())}
    return [
        schema.since_version,
        required,
        *ports,
        attributes,
        [encode_input_type(schema, each) for each in schema.inputs],
    ]


def encode_input_type(schema, formal):
    """Return the index of the type variable (-1 for heterogeneous variadic inputs) and a mask of dtype codes."""
    variables = list(dict.fromkeys(each.type_str for each in schema.inputs))
    codes = (code for name, code in onnx.TensorProto.DataType.items() if f"tensor({name.lower()})" in formal.types)
    is_heterogeneous = formal.option.name == "Variadic" and not formal.is_homogeneous
    return [-1 if is_heterogeneous else variables.index(formal.type_str), sum(1 << code for code in codes)]


def onnx_signatures():
    versions = defaultdict(list)
    for schema in onnx.defs.get_all_schemas_with_history():
        if not schema.domain:
            versions[schema.name].append(onnx_signature(schema))
    rows = (f"{json.dumps(name)}: {json.dumps(sorted(signatures))}" for name, signatures in sorted(versions.items()))
    return "{\n" + ",\n".join(rows) + "\n}\n"


if __name__ == "__main__":
    tensorflow_files = (saved_model_pb2.DESCRIPTOR, control_flow_pb2.DESCRIPTOR, queue_runner_pb2.DESCRIPTOR)
    (OUTPUT_DIRECTORY / "onnx.binpb").write_bytes(
        serialize_descriptors(onnx.ModelProto.DESCRIPTOR.file, edit=enable_utf8_validation)
    )
    (OUTPUT_DIRECTORY / "onnx_signatures.json").write_text(onnx_signatures())
    (OUTPUT_DIRECTORY / "tensorflow.binpb").write_bytes(serialize_descriptors(*tensorflow_files))
    (OUTPUT_DIRECTORY / "tensorflow_ops.binpb").write_bytes(tensorflow_signatures())
