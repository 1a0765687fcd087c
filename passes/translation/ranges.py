"""Range, with bounds that follow from shapes."""

from __future__ import annotations

from onnxopt.custom_ops.ir.expressions import Coordinate, Expr, apply, clip, where
from onnxopt.custom_ops.ir.sizes import (
    Dim,
    ceil_div,
    distance,
    is_multiple,
    is_positive,
    maximum,
    nearest_float,
    power_of_two,
    unrounded,
)
from onnxopt.custom_ops.ir.tensor import FLOAT32, INDICES, INT64, Tensor
from onnxopt.passes.refusal import Refusal
from onnxopt.passes.translation.site import Site, Translator


def _scalars(site: Site) -> tuple[Dim, Dim, int]:
    starts, limits = (site.sizes(position, "bound") or [] for position in (0, 1))
    steps = site.integers(2, "delta") or []
    site.require_that(len(starts) == len(limits) == len(steps) == 1, "its inputs are not scalars")
    return starts[0], limits[0], steps[0]


def _range(site: Site) -> Tensor:
    start, limit, step = _scalars(site)
    site.require_that(step != 0, "its step is zero")
    dtype = site.input(2, (*INDICES, FLOAT32)).dtype
    value = Coordinate(0) * step + start
    if dtype == FLOAT32:
        if power_of_two(abs(step)) != abs(step) or not is_multiple(unrounded(start), abs(step)):
            raise Refusal(
                "its sum may drift, as its float step is not a power of two that divides its start"
            )
        value = _running_sum(start, step)
    elif dtype == INT64 and (start, step) != (0, 1):  # a coordinate alone fits 32 bits
        value = apply("to_long", Coordinate(0)) * step + apply("to_long", start)
    count = maximum(ceil_div((limit - start) * (1 if step > 0 else -1), abs(step)), 0)
    return site.emit(value, dtype, [count])


def _running_sum(start: Dim, step: int) -> Expr:
    """Add up steps in float32, as ORT does. `step` is a power of two that divides `start`.

    The sum is exact within 2**24 steps of zero, and stops there. Further out it stops after one
    step, which a tie may still move.
    """
    second, edge = nearest_float(start + step), 2**24 * abs(step)
    furthest = maximum(distance(second, 0), edge)
    stride = step * (1 - is_positive(furthest - edge))
    low, high, base = (apply("to_long", n) for n in (-furthest, furthest, second - stride))
    later = clip(apply("to_long", Coordinate(0)) * stride + base, low, high)
    return apply("to_float", where(Coordinate(0) > 0, later, apply("to_long", start)))


TRANSLATORS: dict[str, Translator] = {"Range": _range}
