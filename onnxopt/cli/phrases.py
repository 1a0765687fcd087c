"""Counts, names and shapes as the commands print them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

_NAMES_SHOWN = 3
_SHAPES_SHOWN = 5
_NAME_END = 22


def count(number: int, noun: str, plural: str = "") -> str:
    """Return a number with its noun."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def some(names: Sequence[str]) -> str:
    """Return the first few names, and how many more there are."""
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(shortened, names[:_NAMES_SHOWN])) + more


def shortened(name: str) -> str:
    """Converters write names of hundreds of characters. `--json` keeps them whole."""
    return name if len(name) <= 2 * _NAME_END + 3 else f"{name[:_NAME_END]}...{name[-_NAME_END:]}"


def shapes_text(shapes: Mapping[str, Sequence[int]]) -> str:
    """Return shapes as `--shape` takes them. Only the first few: a KV cache has dozens."""
    texts = [f"{name}={'x'.join(map(str, shape))}" for name, shape in shapes.items()]
    rest = texts[_SHAPES_SHOWN:]
    return ", ".join(texts[:_SHAPES_SHOWN]) + (f" and {len(rest)} more" if rest else "")
