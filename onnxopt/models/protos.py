"""Copy part of a protobuf message."""

from typing import TypeVar

from google.protobuf.message import Message
from google.protobuf.wrappers_pb2 import UInt64Value

Proto = TypeVar("Proto", bound=Message)

_LENGTH_DELIMITED = 2


def copy_without(message: Proto, *left_out: str) -> Proto:
    """Copy `message` without ever touching the fields that are left out."""
    fields, encoded = {}, b""
    for field in message.DESCRIPTOR.fields:
        if field.name in left_out or (field.has_presence and not message.HasField(field.name)):
            continue
        value = getattr(message, field.name)
        if field.type == field.TYPE_STRING and isinstance(value, bytes):
            # Text in another encoding than UTF-8 can be parsed, but not assigned.
            encoded += _varint(field.number << 3 | _LENGTH_DELIMITED) + _varint(len(value)) + value
        else:
            fields[field.name] = value
    copy = type(message)(**fields)
    copy.MergeFromString(encoded)
    return copy


def _varint(number: int) -> bytes:
    return UInt64Value(value=number).SerializeToString()[1:]
