"""Copy part of a protobuf message."""

from typing import TypeVar

from google.protobuf.message import Message

Proto = TypeVar("Proto", bound=Message)


def copy_without(message: Proto, *left_out: str) -> Proto:
    """Copy `message` without ever touching the fields that are left out."""
    fields = {
        field.name: getattr(message, field.name)
        for field in message.DESCRIPTOR.fields
        if field.name not in left_out and (not field.has_presence or message.HasField(field.name))
    }
    return type(message)(**fields)
