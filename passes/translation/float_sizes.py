"""Sizes that ORT computes in float32, which skips integers beyond 2**24.

We follow the rounding exactly. Its formula hides which sizes are equal, though, and that costs
fusions and copies: an upsampled branch no longer has the shape of the one that it joins. But such a
model needs the rounding to change nothing, in ORT too. So `translate` looks for those joins, and
starts again with the plain sizes and a check in each run.
"""

from __future__ import annotations

from collections.abc import Iterable

from onnxopt.custom_ops.ir.sizes import (
    Dim,
    ceil_div,
    nearest_float,
    power_of_two,
    roundings,
    unrounded,
)
from onnxopt.passes.translation.site import Site


def as_float(site: Site, size: Dim) -> Dim:
    """Return the whole number that float32 makes of a size."""
    rounded = nearest_float(size)
    if not roundings(rounded) or not roundings(rounded) <= site.values.exact_in_float:
        return rounded
    message = "float32 rounds one of its sizes, which a later node needs exactly: split the input"
    site.require_equal(rounded, size, message)
    return size


def float_floor(site: Site, size: Dim, divisor: int) -> Dim:
    """Return `floor(float(size) / divisor)`, for a divisor below 2**20."""
    numerator, denominator = _float_quotient(site, size, divisor)
    return numerator // denominator


def float_ceil(site: Site, size: Dim, divisor: int) -> Dim:
    """Return `ceil(float(size) / divisor)`, for a divisor below 2**20."""
    return ceil_div(*_float_quotient(site, size, divisor))


def _float_quotient(site: Site, size: Dim, divisor: int) -> tuple[Dim, int]:
    dividend = as_float(site, size)
    if power_of_two(divisor) == divisor:
        return dividend, divisor
    # In fixed point, rounded to odd so that float32's rounding is the only one that counts.
    one = 4 * power_of_two(divisor)
    return as_float(site, dividend * one // divisor + ceil_div(dividend * one, divisor)), 2 * one


def needed_exactly(conditions: Iterable[Dim]) -> frozenset[Dim]:
    """Return the sizes whose rounding is all that may break one of a model's equalities."""
    return roundings(*(slack for slack in conditions if roundings(slack) and unrounded(slack) == 0))
