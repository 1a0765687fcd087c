"""Sine, cosine and arctangent within 2**-21 for any input, with no branch and no local memory.

An angle is a 24-bit integer times a power of two. A table holds each power as a fraction of a turn,
in 64-bit fixed point, so whole turns drop out of the product as it wraps around.
"""

from __future__ import annotations

import math

import numpy as np

from onnxopt.custom_ops.ir.expressions import Expr, Load, apply, as_expr, where
from onnxopt.custom_ops.ir.tensor import INT64, Tensor

_TURNS_IN_A_RADIAN = 0x28BE60DB9391054A_7F09D5F47D4D3770_36D8A5664F10E410  # times 2**192
_BIAS = 150  # a float is its integer times 2**(exponent - _BIAS)
_QUARTER_TURN, _HALF_TURN = 2**62, -(2**63)
_TURNS_IN_A_POWER = np.array(
    [(_TURNS_IN_A_RADIAN << exponent >> (128 + _BIAS)) % 2**64 for exponent in range(256)],
    np.uint64,
).view(INT64)


def _turns(x: Expr) -> Expr:
    bits = apply("to_bits", apply("abs", x))
    integer = apply("to_long", (bits & (2**23 - 1)) + 2**23)
    turns = integer * Load(Tensor.of(_TURNS_IN_A_POWER), (apply("shift_right", bits, 23) & 255,))
    return where(x < 0.0, 0 - turns, turns)


def _nearest_to_zero(turns: Expr) -> Expr:
    """Return the angle within a quarter turn of zero that has the same sine."""
    is_near = (turns >= -_QUARTER_TURN) & (turns <= _QUARTER_TURN)
    return apply("to_float", where(is_near, turns, _HALF_TURN - turns)) * (math.tau / 2**64)


def _series(angle: Expr, x: Expr) -> Expr:
    """Taylor's series of the sine. It is NaN where `x` is not finite."""
    square, total = angle * angle, as_expr(1 / math.factorial(13))
    for n in range(5, 0, -1):
        total = apply("fma", total, square, (-1) ** n / math.factorial(2 * n + 1))
    return angle * apply("fma", total, square, x - x + 1.0)


def sine(x: Expr) -> Expr:
    return _series(where(apply("abs", x) < 1.0, x, _nearest_to_zero(_turns(x))), x)


def cosine(x: Expr) -> Expr:
    return _series(_nearest_to_zero(_turns(x) + _QUARTER_TURN), x)


def arctangent(x: Expr) -> Expr:
    """A polynomial serves from -1 to 1, and beyond that the reciprocal gives the complement."""
    is_steep = apply("abs", x) > 1.0
    slope = where(is_steep, 1.0 / x, x)
    fit = np.polynomial.Chebyshev.interpolate(
        lambda square: (np.arctan(square**0.5) / square**0.5 - 1) / square, 8, [0, 1]
    )
    square, total = slope * slope, as_expr(0.0)
    for coefficient in [*fit.convert(kind=np.polynomial.Polynomial).coef[::-1], 1.0]:
        total = apply("fma", total, square, coefficient)
    angle = slope * total
    return where(is_steep, where(x < 0.0, -math.pi / 2, math.pi / 2) - angle, angle)
