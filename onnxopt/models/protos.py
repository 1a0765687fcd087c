"""Copy part of a protobuf message, and encode one whose data lies elsewhere."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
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
            encoded += _header(field.number, len(value)) + value
        else:
            fields[field.name] = value
    copy = type(message)(**fields)
    copy.MergeFromString(encoded)
    return copy


@dataclass(frozen=True)
class Encoding:
    """Bytes of a known length, in pieces that may be read only once."""

    length: int
    pieces: Iterable[bytes | memoryview]

    @staticmethod
    def of(message: Message) -> "Encoding":
        data = message.SerializeToString(deterministic=True)
        return Encoding(len(data), [data])


def encode_with(message: Message, name: str, values: Sequence[Encoding]) -> Encoding:
    """Return the bytes that `message` would have with these values in its empty field `name`."""
    number = message.DESCRIPTOR.fields_by_name[name].number
    later = (field.name for field in message.DESCRIPTOR.fields if field.number >= number)
    place = copy_without(message, *later).ByteSize()  # fields are written in the order of numbers
    rest = message.SerializeToString(deterministic=True)
    parts = [Encoding(place, [rest[:place]])]
    for value in values:
        header = _header(number, value.length)
        parts += [Encoding(len(header), [header]), value]
    parts.append(Encoding(len(rest) - place, [rest[place:]]))
    pieces = itertools.chain.from_iterable(part.pieces for part in parts)
    return Encoding(sum(part.length for part in parts), pieces)


def _header(number: int, length: int) -> bytes:
    return _varint(number << 3 | _LENGTH_DELIMITED) + _varint(length)


def _varint(number: int) -> bytes:
    return UInt64Value(value=number).SerializeToString()[1:]
