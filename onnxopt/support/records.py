"""Convert frozen dataclasses to JSON values and, checking every type, back."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import types
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from onnxopt.errors import InvalidInputError

Record = TypeVar("Record")


def stored_as(key: str) -> dict[str, str]:
    """Return the metadata of a field whose key in a released format is not its name."""
    return {"key": key}


@functools.cache
def _names(record: type) -> dict[str, str]:
    """Return the name of the field for each key."""
    return {
        field.metadata.get("key", field.name): field.name for field in dataclasses.fields(record)
    }


def to_json(value: Any) -> Any:
    """Return `value` as the dicts, lists and scalars that `json` writes."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, tuple | list):
        return [to_json(item) for item in value]
    if isinstance(value, dict):
        return {key: to_json(item) for key, item in value.items()}
    return {key: to_json(getattr(value, name)) for key, name in _names(value.__class__).items()}


def from_json(record: type[Record], data: Any, where: str) -> Record:
    """Build a `record` from `data`. Errors name the field, starting from `where`."""
    return cast(Record, _read(record, data, where))


_field_types = functools.cache(get_type_hints)


def _read(kind: Any, data: Any, where: str) -> Any:
    if type(data) is kind:
        return data
    origin, options = get_origin(kind), get_args(kind)
    if kind is float and type(data) is int:
        return float(data)
    if origin is Literal and data in options:
        return data
    if origin in (Union, types.UnionType):
        if type(data) in options:
            return data
        for option in options:
            try:
                return _read(option, data, where)
            except InvalidInputError:
                continue
    if origin is tuple and isinstance(data, list):
        kinds = options[:1] * len(data) if options[-1] is ... else options
        if len(kinds) == len(data):
            return tuple(_read(k, data[i], f"{where}[{i}]") for i, k in enumerate(kinds))
    if origin is dict and isinstance(data, dict):
        return {key: _read(options[1], item, f"{where}.{key}") for key, item in data.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(data, dict):
        hints, names = _field_types(cast(Any, kind)), _names(cast(Any, kind))
        fields = {
            name: _read(hints[name], data[key], f"{where}.{key}")
            for key, name in names.items()
            if key in data
        }
        try:
            return kind(**fields)
        except TypeError as error:
            parameters = inspect.signature(kind).parameters.values()
            required = {each.name for each in parameters if each.default is each.empty}
            missing = ", ".join(key for key in names if key not in data and names[key] in required)
            raise InvalidInputError(f"{where} lacks {missing}") from error
    expected = kind.__name__ if isinstance(kind, type) else kind
    if origin is Literal:
        expected = f"one of {', '.join(map(repr, options))}"
    raise InvalidInputError(f"{where} is {data!r:.60}, expected {expected}")
