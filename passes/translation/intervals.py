"""Interval arithmetic on sizes."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

from onnxopt.custom_ops.ir.sizes import Atom, Dim, evaluate, nearest_float, terms


class Interval(NamedTuple):
    """The integers from `low` to `high`, which may be infinite."""

    low: float
    high: float


ZERO, POSITIVE = Interval(0, 0), Interval(1, math.inf)


class Intervals:
    """The bounds of sizes, given those of some atoms by key."""

    def __init__(self, given: Mapping[str, Interval]) -> None:
        self._known = dict(given)

    def of(self, size: Dim) -> Interval:
        """Return bounds that `size` is sure to lie within."""
        parts = [
            functools.reduce(_multiply, map(self._of_atom, atoms), Interval(factor, factor))
            for atoms, factor in terms(size)
        ]
        return Interval(sum(part.low for part in parts), sum(part.high for part in parts))

    def _of_atom(self, atom: Atom) -> Interval:
        if atom.key not in self._known:
            self._known[atom.key] = self._computed(atom)
        return self._known[atom.key]

    def _computed(self, atom: Atom) -> Interval:
        if atom.rounds is not None:
            return Interval(*map(_nearest_float, self.of(atom.rounds)))
        if atom.operands:
            a, b = map(self.of, atom.operands)
            if atom.operator != "floordiv":
                pick = min if atom.operator == "min" else max
                return Interval(pick(a.low, b.low), pick(a.high, b.high))
            if ZERO in (a, b):  # a division by zero gives zero
                return ZERO
            if b.low == b.high > 0:
                return Interval(*(n if math.isinf(n) else n // b.low for n in a))
        return Interval(0 if atom.nonnegative else -math.inf, math.inf)


def _nearest_float(end: float) -> float:
    return end if math.isinf(end) else evaluate(nearest_float(int(end)), {})


def _multiply(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0 for x in a for y in b]  # 0 times infinity is 0 here
    return Interval(min(corners), max(corners))
