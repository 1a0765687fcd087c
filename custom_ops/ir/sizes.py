"""Integers that depend on input dimensions, in a form where equal sizes compare equal.

A `Dim` is a plain `int` or a `Formula`: a polynomial whose variables are input dimensions, or
quotients, minima and maxima that do not simplify.
"""

from __future__ import annotations

import functools
import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from onnxopt.custom_ops.ir.plan import apply_size_operator


@dataclass(frozen=True, order=True)
class Atom:
    """A variable of a polynomial. It is known by `key`, so deep formulas compare quickly."""

    key: str
    operator: str = field(default="symbol", compare=False)
    operands: tuple[Dim, ...] = field(default=(), compare=False, repr=False)
    nonnegative: bool = field(default=True, compare=False, repr=False)
    symbols: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    broadcasts: frozenset[Dim] = field(default=frozenset(), compare=False, repr=False)
    rounds: Dim | None = field(default=None, compare=False, repr=False)  # see `nearest_float`
    roundings: frozenset[Dim] = field(default=frozenset(), compare=False, repr=False)


Monomial = tuple[Atom, ...]


@dataclass(frozen=True)
class Formula:
    """A size that is not known until the model runs."""

    terms: tuple[tuple[Monomial, int], ...]

    def __add__(self, other: Dim) -> Dim:
        return self if other == 0 else _sum([*self.terms, *terms(other)])

    def __mul__(self, other: Dim) -> Dim:
        if isinstance(other, int):  # which keeps the terms and their order
            return Formula(tuple((a, m * other) for a, m in self.terms)) if other else 0
        return _sum((tuple(sorted(a + b)), m * n) for a, m in self.terms for b, n in terms(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other


Dim: TypeAlias = int | Formula
Shape: TypeAlias = tuple[Dim, ...]
Hint: TypeAlias = Mapping[str, int]
"""A likely value for each input dimension."""


def symbol(name: str) -> Formula:
    """Return the input dimension called `name`."""
    return Formula((((Atom(name, symbols=frozenset([name])),), 1),))


def symbol_name(size: Dim) -> str | None:
    """Return the name of `size` if it is an input dimension and nothing more."""
    atom = _as_atom(size)
    return atom.key if atom and atom.operator == "symbol" else None


def symbols(*sizes: Dim) -> frozenset[str]:
    """Return the input dimensions on which `sizes` depend."""
    atoms = (atom for size in sizes for monomial, _ in terms(size) for atom in monomial)
    return frozenset().union(*(atom.symbols for atom in atoms))


def terms(size: Dim) -> tuple[tuple[Monomial, int], ...]:
    """Return each monomial of `size` with its coefficient."""
    return size.terms if isinstance(size, Formula) else (((), int(size)),)


def product(sizes: Iterable[Dim]) -> Dim:
    """Multiply sizes."""
    result: Dim = 1
    for size in sizes:
        result = result * size
    return result


def ceil_div(size: Dim, divisor: Dim) -> Dim:
    """Divide, rounding up."""
    return (size + divisor - 1) // divisor


def round_up(size: int, multiple: int) -> int:
    """Return the first multiple of `multiple` from `size` on."""
    return -(-size // multiple) * multiple


def power_of_two(least: int) -> int:
    """Return the first power of two from `least` on."""
    return 1 << max(0, least - 1).bit_length()


def is_multiple(size: Dim, factor: int) -> bool:
    """Tell whether `factor` divides `size` whatever the input shapes."""
    return all(coefficient % factor == 0 for _, coefficient in terms(size))


def is_nonnegative(size: Dim) -> bool:
    """Tell whether `size` is sure to be zero or more."""
    return all(n >= 0 and all(atom.nonnegative for atom in atoms) for atoms, n in terms(size))


def minimum(a: Dim, b: Dim) -> Dim:
    """Return the smaller size."""
    if is_nonnegative(a - b):
        return b
    if is_nonnegative(b - a):
        return a
    a, b = sorted((a, b), key=repr)
    return _opaque("min", a, b, is_nonnegative(a) and is_nonnegative(b))


def maximum(a: Dim, b: Dim) -> Dim:
    """Return the larger size."""
    if is_nonnegative(a - b):
        return a
    if is_nonnegative(b - a):
        return b
    a, b = sorted((a, b), key=repr)
    return _opaque("max", a, b, is_nonnegative(a) or is_nonnegative(b) or a == -b)


def broadcast(a: Dim, b: Dim) -> Dim:
    """Return the size to which two broadcast, given that they do.

    It has one formula in whatever order, and however often, the same sizes meet.
    """
    parts = {part for size in (a, b) for part in _broadcast_parts(size)} - {1}
    if known := [size for size in parts if isinstance(size, int)]:
        return known[0]
    needed = [size for size in parts if not any(_gives_way(size, other) for other in parts)]
    if len(needed) < 2:
        return needed[0] if needed else 1
    result = functools.reduce(lambda a, b: minimum(maximum(a, b), a * b), sorted(needed, key=repr))
    atom = _as_atom(result)
    return Formula((((replace(atom, broadcasts=frozenset(needed)),), 1),)) if atom else result


def _broadcast_parts(size: Dim) -> frozenset[Dim]:
    atom = _as_atom(size)
    return atom.broadcasts if atom and atom.broadcasts else frozenset([size])


def _gives_way(size: Dim, other: Dim) -> bool:
    """Tell whether `size` is 1 wherever the dimension `other` is, as `min(other, 512)` is."""
    name = symbol_name(other)
    if name is None or size == other or symbols(size) != {name}:
        return False
    return evaluate(size, {name: 1}) == 1


def vanishes_with(size: Dim, other: Dim) -> bool:
    """Tell whether `size` is sure to be zero wherever `other` is."""
    if size == other or is_nonnegative(other - 1):
        return True
    if len(terms(size)) > 1 or len(terms(other)) > 1:
        return size == 0
    # A product is zero only with one of its factors, and so is a broadcast with one of its parts.
    ours, theirs = (
        {part for atom in terms(n)[0][0] for part in _broadcast_parts(Formula((((atom,), 1),)))}
        for n in (size, other)
    )
    return size == 0 or (other != 0 and theirs <= ours)


def is_positive(size: Dim) -> Dim:
    """Return the size that is 1 where `size` is above zero, and else 0."""
    return minimum(maximum(size, 0), 1)


def distance(a: Dim, b: Dim) -> Dim:
    """Return the size that is zero only where `a` equals `b`, and else positive."""
    return maximum(a - b, b - a)


@functools.lru_cache(maxsize=1024)
def nearest_float(size: Dim) -> Dim:
    """Return the size as float32 holds it: rounded to 24 bits, with ties to even."""
    if size != 0 and is_multiple(size, 2):
        return nearest_float(size // 2) * 2
    if (atom := _as_atom(size)) and atom.rounds is not None:
        return size
    excess = maximum(size, -size) // 2**23
    ulp: Dim = 1
    for bits in (32, 16, 8, 4, 2, 1):  # find the largest power of two within `excess`
        ulp = maximum(ulp, ulp * is_positive(excess // ulp // 2**bits) * 2**bits)
    is_odd = size // ulp % 2
    rounded = (size + (ulp - 1 + is_odd) // 2) // ulp * ulp
    if isinstance(rounded, int):
        return rounded
    ((atom,), _), *_ = terms(_opaque("max", rounded, rounded, is_nonnegative(size)))  # one atom
    atom = replace(atom, rounds=size, roundings=roundings(size) | {unrounded(size)})
    return Formula((((atom,), 1),))


def roundings(*sizes: Dim) -> frozenset[Dim]:
    """Return each `unrounded(n)` on whose `nearest_float(n)` these sizes depend."""
    atoms = (atom for size in sizes for monomial, _ in terms(size) for atom in monomial)
    return frozenset().union(*(atom.roundings for atom in atoms))


def unrounded(size: Dim) -> Dim:
    """Return the size with `n` in the place of each `nearest_float(n)`."""
    return sum(n * product(map(_unrounded_atom, atoms)) for atoms, n in terms(size))


@functools.lru_cache(maxsize=4096)
def _unrounded_atom(atom: Atom) -> Dim:
    if not atom.roundings:
        return Formula((((atom,), 1),))
    if atom.rounds is not None:
        return unrounded(atom.rounds)
    if atom.broadcasts:
        return functools.reduce(broadcast, map(unrounded, atom.broadcasts))
    operation = {"min": minimum, "max": maximum, "floordiv": _divide}[atom.operator]
    return operation(*map(unrounded, atom.operands))


def evaluate(size: Dim, values: Mapping[str, int]) -> int:
    """Return the value of `size` for the given input dimensions."""
    known = dict(values)

    def value_of(formula: Dim) -> int:
        return sum(n * math.prod(map(value_of_atom, atoms)) for atoms, n in terms(formula))

    def value_of_atom(atom: Atom) -> int:
        if atom.key not in known:
            known[atom.key] = apply_size_operator(atom.operator, *map(value_of, atom.operands))
        return known[atom.key]

    return value_of(size)


def _sum(parts: Iterable[tuple[Monomial, int]]) -> Dim:
    totals: dict[Monomial, int] = {}
    for monomial, coefficient in parts:
        totals[monomial] = totals.get(monomial, 0) + coefficient
    kept = tuple(sorted(item for item in totals.items() if item[1]))
    return Formula(kept) if any(monomial for monomial, _ in kept) else totals.get((), 0)


def _as_atom(size: Dim) -> Atom | None:
    (monomial, coefficient), *others = terms(size)
    return monomial[0] if not others and coefficient == len(monomial) == 1 else None


def _opaque(operator: str, a: Dim, b: Dim, nonnegative: bool) -> Formula:
    key = hashlib.sha256(repr((operator, a, b)).encode()).hexdigest()[:24]
    atom = Atom(key, operator, (a, b), nonnegative, symbols(a, b), roundings=roundings(a, b))
    return Formula((((atom,), 1),))


def _divide(size: Dim, divisor: Dim) -> Dim:
    if not isinstance(divisor, Formula) and divisor > 0:
        return _divide_by_constant(size, divisor)
    exact = _divide_exactly(size, divisor) if divisor else 0
    if exact is not None:
        return exact
    return _opaque("floordiv", size, divisor, is_nonnegative(size) and is_nonnegative(divisor))


def _divide_by_constant(size: Dim, divisor: int) -> Dim:
    def divides(monomial: Monomial, coefficient: int) -> bool:
        return not monomial or coefficient % divisor == 0

    whole = _sum((m, n // divisor) for m, n in terms(size) if divides(m, n))
    rest = size - whole * divisor
    if isinstance(rest, int):
        return whole
    # (a // b + k) // c is (a + k*b) // (b*c), so chains of strided layers stay flat.
    constant = dict(rest.terms).get((), 0)
    inner = _as_atom(rest - constant)
    by = inner.operands[1] if inner and inner.operator == "floordiv" else None
    if inner and isinstance(by, int) and by > 0:
        return whole + (inner.operands[0] + constant * by) // (by * divisor)
    return whole + _opaque("floordiv", rest, divisor, is_nonnegative(rest))


def _divide_exactly(size: Dim, divisor: Dim) -> Dim | None:
    """Polynomial long division. None if it leaves a remainder."""

    def leading(polynomial: Dim) -> tuple[Monomial, int]:
        return max(terms(polynomial), key=lambda term: (len(term[0]), term[0][::-1]))

    atoms, factor = leading(divisor)
    quotient: Dim = 0
    while size != 0:
        monomial, coefficient = leading(size)
        if coefficient % factor or Counter(atoms) - Counter(monomial):
            return None
        left = tuple(sorted((Counter(monomial) - Counter(atoms)).elements()))
        part = _sum([(left, coefficient // factor)])
        quotient, size = quotient + part, size - part * divisor
    return quotient
