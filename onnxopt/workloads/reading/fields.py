"""Typed access to JSON values that know where they stand, so that errors can say so."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from onnxopt import cases
from onnxopt.errors import InvalidInputError
from onnxopt.workloads.messages import located, probably_meant, unknown
from onnxopt.workloads.reading import expressions, limits

SHIPPED = Path(cases.__file__).parent
# The JSON Schema of each object in a spec. Editors and this reader share the one list of its keys.
SCHEMAS: dict[str, Any] = json.loads((SHIPPED / "schema.json").read_bytes())["$defs"]

_NON_FINITE = {"nan": math.nan, "inf": math.inf, "-inf": -math.inf}
_NON_FINITE |= {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
# Keys with which specs steer another runtime.
FOREIGN_KEYS = ("skipGpu", "requires", "tunables", "args")
_TYPO = 0.75  # the similarity from which a key is taken for one of ours
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass
class Document:
    """What all the fields of a file share."""

    root: Any = None  # for references
    is_published: bool = False  # it was written for another runtime, and may hold more of its keys
    ignored: dict[str, None] = field(default_factory=dict)
    values: int = limits.VALUES  # bounds the work of reading, which a grid multiplies

    def spend(self, count: int) -> None:
        self.values -= count
        if self.values < 0:
            raise InvalidInputError(f"the spec expands to more than {limits.VALUES:,} values")

    def referred_to(self, pointer: str) -> Any:
        """Return the value at a JSON pointer such as "#/fixtureArrays/ramp"."""
        if not pointer.startswith("#/"):
            raise InvalidInputError(f"$ref: expected a place in this file, got {pointer!r:.80}")
        value = self.root
        for escaped in pointer.split("/")[1:]:
            key = escaped.replace("~1", "/").replace("~0", "~")
            keys = value if isinstance(value, dict) else {}
            if key not in keys:
                raise InvalidInputError(f"$ref: {unknown('key', key, keys)}")
            value = keys[key]
        return value

    def tolerates_errors(self) -> bool:
        """Tell whether reading goes on after an error in one case. It never does past a limit."""
        return self.is_published and self.values >= 0

    def excuses(self, key: str, known: Collection[str]) -> bool:
        """Tell whether a key that is none of the `known` is another runtime's, and note it."""
        if key in FOREIGN_KEYS or (self.is_published and not probably_meant(key, known, _TYPO)):
            self.ignored[key] = None
            return True
        return False


@dataclass(frozen=True)
class Field:
    """A JSON value. Given `variables`, strings within it that mention `args.` are expressions."""

    value: Any
    where: str
    document: Document
    variables: dict[str, Any] | None = None

    def error(self, message: str) -> InvalidInputError:
        return InvalidInputError(f"{self.where}: {message}" if self.where else message)

    def expected(self, what: str) -> InvalidInputError:
        if isinstance(self.value, dict | list):
            kind = "an object" if isinstance(self.value, dict) else "a list"
            return self.error(f"expected {what}, got {kind} of length {len(self.value)}")
        return self.error(f"expected {what}, got {json.dumps(self.value):.60}")

    def resolved(self, variables: dict[str, Any] | None) -> Field:
        """Return this field with `variables` in force."""
        return replace(self, variables=variables)._child(self.value, self.where)

    def _child(self, value: Any, where: str) -> Field:
        if isinstance(value, dict) and value.keys() == {"$ref"}:
            with located(where):
                value = self.document.referred_to(str(value["$ref"]))
        if self.variables is not None and isinstance(value, str) and "args." in value:
            self.document.spend(len(value) // 8)
            with located(where):
                value = expressions.evaluate(value, {"args": self.variables})
            return Field(value, where, self.document)  # a variable's value is only data
        return Field(value, where, self.document, self.variables)

    def entries(self) -> dict[str, Field]:
        """Return the members of an object. One that is null counts as absent."""
        if not isinstance(self.value, dict):
            raise self.expected("an object")
        self.document.spend(len(self.value))
        prefix = f"{self.where}." if self.where else ""
        members = {key: self._child(item, f"{prefix}{key:.60}") for key, item in self.value.items()}
        return {key: member for key, member in members.items() if member.value is not None}

    def record(self, schema: Mapping[str, Any]) -> dict[str, Field]:
        """Return the members of an object that has the keys of a JSON Schema, and no others."""
        members, keys = self.entries(), schema["properties"]
        for key in self.value:
            if key not in keys and not self.document.excuses(key, keys):
                raise self.error(unknown("key", key, keys))
        for key in schema.get("required", ()):
            if key not in members:
                raise self.error(f"the key {key!r} is missing")
        return {key: member for key, member in members.items() if key in keys}

    def items(self, most: int = limits.VALUES, *, least: int = 0) -> list[Field]:
        if not isinstance(self.value, list) or not least <= len(self.value) <= most:
            raise self.expected(f"a list of {least} to {most:,} items")
        self.document.spend(len(self.value))
        return [self._child(item, f"{self.where}[{i}]") for i, item in enumerate(self.value)]

    def integer(self, low: int, high: int) -> int:
        whole = type(self.value) is int or (type(self.value) is float and self.value.is_integer())
        if not whole or not low <= self.value <= high:
            raise self.expected(f"an integer from {low} to {high}")
        return int(self.value)

    def number(self) -> float:
        """Return a number. JSON has none for "nan", "inf" and "-inf", so those are strings."""
        value = _NON_FINITE.get(self.value) if isinstance(self.value, str) else self.value
        if type(value) is float or (type(value) is int and abs(value) <= 2**64):
            return value
        if type(value) is int and abs(value) < 1e38:
            return float(value)
        raise self.expected("a number")

    def amount(self) -> float:
        if not 0 <= self.number() < math.inf:
            raise self.expected("a finite number that is not negative")
        return self.number()

    def boolean(self) -> bool:
        if not isinstance(self.value, bool):
            raise self.expected("true or false")
        return self.value

    def text(self) -> str:
        fits = isinstance(self.value, str) and 0 < len(self.value) <= limits.TEXT_CHARACTERS
        if not fits or _SURROGATE.search(self.value):
            raise self.expected(f"text of 1 to {limits.TEXT_CHARACTERS} characters")
        return str(self.value)

    def choice(self, options: Collection[str]) -> str:
        if self.text() not in options:
            raise self.error(unknown("value", self.value, options))
        return self.text()


Keys = Mapping[str, Field]  # the members of an object
