"""Get at the text, or the JSON, in a file however it was saved."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import charset_normalizer

from onnxopt.errors import InvalidInputError
from onnxopt.workloads.reading import limits

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "latin_1"]
# What web pages and editors leave in a text without showing it.
_INVISIBLE = str.maketrans({"\xa0": " ", "\u202f": " ", "\ufeff": "", "\u200b": "", "\x1a": ""})
_LINE_NUMBER = re.compile(r"[ \t]*([0-9]{1,7})(?:[ \t]*[:|]|[ \t]|$)")
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]{0,20}m")
_OBJECT_START = re.compile(r'\{\s*"')


def read_text(path: Path) -> str:
    """Return the text of a file, which may be a pipe."""
    try:
        with path.open("rb") as file:
            return decode(file.read(limits.FILE_BYTES + 1))
    except OSError as error:
        raise InvalidInputError(f"cannot be read: {error.strerror}") from error


def decode(data: bytes) -> str:
    """Return `data` as text with Unix line ends and no line numbers."""
    if len(data) > limits.FILE_BYTES:
        raise InvalidInputError(f"is larger than the limit of {limits.FILE_BYTES >> 20} MiB")
    # JSON is mostly punctuation, which the default threshold would take for a wrong decoding.
    match = charset_normalizer.from_bytes(
        data, threshold=100, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if match is None or "\0" in (text := str(match)):
        raise InvalidInputError("is not text: expected a JSON spec or a PyTorch operator log")
    text = text.translate(_INVISIBLE).replace("\r\r\n", "\n").replace("\r\n", "\n")
    text = _COLOUR_CODE.sub("", text.replace("\r", "\n"))
    return _without_line_numbers(text) if text.count("\n") <= limits.LOG_LINES else text


def _without_line_numbers(text: str) -> str:
    """Blank the numbers of a listing that counts its lines from 1, before or above each."""
    lines = text.split("\n")
    counted = 0
    for index, line in enumerate(lines):
        match = _LINE_NUMBER.match(line)
        if match and int(match[1]) == counted + 1:
            counted += 1
            lines[index] = " " * match.end() + line[match.end() :]
        elif not counted and _OBJECT_START.search("".join(lines[index : index + 2])):
            break  # numbers that start within the JSON are its data
    return "\n".join(lines) if counted else text


def has_json(text: str) -> bool:
    """Tell whether a JSON object with at least one key starts somewhere in `text`."""
    return _OBJECT_START.search(text) is not None


def parse_json(text: str) -> Any:
    """Return the JSON object in `text`, which may stand between a page's header and footer."""
    opening = re.compile(r'[\[{]\s*(?:["{/]|$)').search(text)
    decoder = json.JSONDecoder(object_pairs_hook=_object, parse_int=_integer)
    try:
        value, end = decoder.raw_decode(text, opening.start() if opening else 0)
    except json.JSONDecodeError as error:
        raise InvalidInputError(
            f"line {error.lineno}, column {error.colno}: not valid JSON: {_explain(error)}"
        ) from error
    except RecursionError as error:
        raise InvalidInputError("is nested too deeply") from error
    # A brace that closes too early must not pass the remaining cases off as a footer.
    rest = text[end:].lstrip()
    if rest.startswith(tuple(',:]}{"')) or has_json(rest):
        line = text.count("\n", 0, end) + 1
        raise InvalidInputError(f"line {line}: the JSON ends here, but more of it follows")
    return value


def _explain(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :].lstrip()
    if not after:
        return "the file ends too early"
    if after.startswith(("//", "/*", "#")):
        return "JSON has no comments; use a description"
    if before.endswith(",") and after.startswith(("]", "}")):
        return f"remove the comma before {after[0]}"
    return f"{error.msg[0].lower()}{error.msg[1:].removesuffix(' at')} at {after[:20]!r}"


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise InvalidInputError(f"the key {key!r:.60} appears twice in one object")
        fields[key] = value
    return fields


def _integer(digits: str) -> int:
    if len(digits) > 30:
        raise InvalidInputError(f"the number {digits[:30]}... is too long")
    return int(digits)
