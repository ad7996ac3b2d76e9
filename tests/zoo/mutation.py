"""Seeded mutations of a model's bytes and of the fields of its messages."""

from google.protobuf.descriptor import FieldDescriptor

INTEGERS = (0, 1, -1, 2, 3, 7, -5, 64, 1000, 2**20, 2**31 - 1, -(2**31), 2**40, 2**63 - 1, -(2**63))
FLOATS = (0.0, 1.0, -1.0, 0.5, 1e-45, 3e38, float("inf"), float("-inf"), float("nan"))
STRINGS = (
    "",
    "^",
    ":",
    "/",
    "a:b:c",
    "x:99999999999",
    "x:²",
    "^^x",
    "(input)",
    "\0",
    "a/" * 400,
    "ai.onnx",
    "scopefuse",
)


def mutate_bytes(content, rng):
    content = bytearray(content)
    for _ in range(rng.choice((1, 1, 2, 8))):
        index, length = rng.randrange(len(content) + 1), rng.choice((1, 1, 1, 4, 60))
        source_offset = rng.randrange(len(content) + 1)
        patches = (
            rng.randbytes(length),
            rng.randbytes(length),
            b"",
            b"\xff" * length,
            content[source_offset:][:length],
        )
        content[index : index + length] = rng.choice(patches)
    return bytes(content)


def _walk_messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            entries = [value[key] for key in sorted(value)] if _is_map(field) else value
            for child in entries if field.is_repeated else [value]:
                if hasattr(child, "ListFields"):
                    yield from _walk_messages(child)


def _is_map(field):
    return bool(field.message_type and field.message_type.GetOptions().map_entry)


def mutate_fields(model, rng, ops=()):
    """Return a copy of `model` with one to four fields mutated. A node's op may become any of `ops`."""
    model = type(model).FromString(model.SerializeToString())
    messages = list(_walk_messages(model))
    for _ in range(rng.choice((1, 1, 2, 4))):
        message = rng.choice(messages)
        present = [field for field, _ in message.ListFields()]
        field = rng.choice(present if present and rng.random() < 0.9 else list(message.DESCRIPTOR.fields))
        sibling_values = [getattr(other, field.name) for other in messages if other.DESCRIPTOR is message.DESCRIPTOR]
        try:
            if field.name in ("op", "op_type") and ops and field.type == field.TYPE_STRING and not field.is_repeated:
                setattr(message, field.name, rng.choice(ops))
            else:
                _mutate_field(message, field, rng.choice(sibling_values), rng)
        except ValueError:
            continue  # Protobuf itself rejects the value.
    return model


def _mutate_field(message, field, sibling_value, rng):
    """Mutate `field` of `message`. `sibling_value` is that field's value in another message of the same type."""
    value = getattr(message, field.name)
    if rng.random() < 0.15:
        message.ClearField(field.name)
    elif _is_map(field):
        if value:
            del value[rng.choice(sorted(value))]
    elif field.is_repeated:
        index, choice = rng.randrange(len(value) + 1), rng.random()
        if choice < 0.7:
            del value[index : index + 1]
        if choice > 0.2 and (sibling_value or not field.message_type):
            template = sibling_value[rng.randrange(len(sibling_value))] if sibling_value else None
            value.insert(index, template if field.message_type else _choose_scalar(field, template, rng))
    elif field.message_type:
        value.MergeFromString(sibling_value.SerializeToString())
    else:
        setattr(message, field.name, _choose_scalar(field, sibling_value, rng, value))


def _choose_scalar(field, sibling_value, rng, old=b""):
    if sibling_value is not None and rng.random() < 0.5:
        return sibling_value
    if field.type == FieldDescriptor.TYPE_BYTES:
        numbers = b"".join(rng.choice(INTEGERS).to_bytes(8, "little", signed=True) for _ in range(len(old) // 8 + 1))
        return rng.choice((numbers[: len(old)], rng.randbytes(len(old)), old[:-1]))
    if field.type == FieldDescriptor.TYPE_STRING:
        return rng.choice(STRINGS)
    if field.type in (FieldDescriptor.TYPE_FLOAT, FieldDescriptor.TYPE_DOUBLE):
        return rng.choice(FLOATS)
    if field.type == FieldDescriptor.TYPE_BOOL:
        return rng.random() < 0.5
    return rng.choice(list(field.enum_type.values_by_number) if field.enum_type else INTEGERS)
