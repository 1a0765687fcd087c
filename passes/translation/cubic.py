"""Bicubic interpolation, in the order of ORT's arithmetic: along each line, then across four."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from onnxopt.custom_ops.ir.expressions import Coordinate, Expr, apply, as_expr, where
from onnxopt.custom_ops.ir.tensor import Tensor
from onnxopt.passes.refusal import Refusal
from onnxopt.passes.translation.sampling import sample
from onnxopt.passes.translation.site import Site


def keys_weights(fraction: Expr, a: np.float32) -> list[Expr]:
    """Return the weights of the four pixels around a place, by Keys's kernel."""

    def near(distance: Expr) -> Expr:
        return (distance * (a + 2) - (a + 3)) * distance * distance + 1.0

    def far(distance: Expr) -> Expr:
        return ((distance * a - a * 5) * distance + a * 8) * distance - a * 4

    return [far(fraction + 1.0), near(fraction), near(1.0 - fraction), far(2.0 - fraction)]


def _taps(site: Site, x: Tensor, axis: int, place: Expr) -> tuple[list[Expr], list[Expr]]:
    """Return the indices and the weights of the four pixels along an axis."""
    low = apply("floor", place)
    indices = [apply("to_int", low) + step for step in range(-1, 3)]
    weights = keys_weights(place - low, np.float32(site.attribute("cubic_coeff_a", -0.75)))
    if site.attribute("exclude_outside", 0):
        inside = [(index >= 0) & (index < x.shape[axis]) for index in indices]
        weights = [where(*pair, 0.0) for pair in zip(inside, weights, strict=True)]
        total = sum(weights[1:], weights[0])
        weights = [weight / total for weight in weights]
    return indices, weights


def bicubic(site: Site, x: Tensor, places: dict[int, Expr], number: Callable[[Expr], Expr]) -> Expr:
    """Blend `x` at these places along its last two axes. `number` makes a float of an element."""
    down, across = x.rank - 2, x.rank - 1
    if x.rank not in (2, 4) or not set(places).issubset((down, across)):
        raise Refusal("it interpolates cubically along axes other than the last two of an image")
    (lines, line_weights), (columns, column_weights) = (
        _taps(site, x, axis, places.get(axis, apply("to_float", Coordinate(axis))))
        for axis in (down, across)
    )
    result = as_expr(0.0)
    for line, line_weight in zip(lines, line_weights, strict=True):
        along = as_expr(0.0)
        for column, weight in zip(columns, column_weights, strict=True):
            along = along + weight * number(sample(x, {down: line, across: column}))
        result = result + along * line_weight
    return result
