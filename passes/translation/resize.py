"""Resize and Upsample, nearest, linear and cubic, with each branch that ORT's kernel takes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from onnxopt.custom_ops.ir.expressions import (
    Coordinate,
    Expr,
    apply,
    as_expr,
    clip,
    int8_to_float,
    where,
)
from onnxopt.custom_ops.ir.sizes import Dim, product, unrounded
from onnxopt.custom_ops.ir.tensor import FLOATS, INT8_TYPES, Tensor
from onnxopt.passes.refusal import Code, Refusal
from onnxopt.passes.translation.cubic import bicubic
from onnxopt.passes.translation.elementwise import rounded
from onnxopt.passes.translation.float_sizes import as_float
from onnxopt.passes.translation.run_time import choose, is_equal
from onnxopt.passes.translation.sampling import require_content, sample
from onnxopt.passes.translation.site import Role, Site, Translator, checked_axis

_TIE = 1e-6  # ORT takes a place this near to a half for a tie
_FIXED_ONE = 1024

# From an output index, the scale, and the sizes of input and output, to a place in the input.
_COORDINATES: dict[str, Callable[[Expr, Expr, Expr, Expr], Expr]] = {
    "asymmetric": lambda i, scale, n, m: i / scale,
    "half_pixel": lambda i, scale, n, m: (i + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda i, scale, n, m: where(m > 1.0, (i + 0.5) / scale - 0.5, 0.0),
    "tf_half_pixel_for_nn": lambda i, scale, n, m: (i + 0.5) / scale,
    "align_corners": lambda i, scale, n, m: where(m > 1.0, i * (n - 1.0) / (m - 1.0), 0.0),
}


def _round(place: Expr, goes_up: Callable[[Expr], Expr]) -> Expr:
    """Round to the nearest. `goes_up` is given how far the place lies above the half."""
    low = apply("floor", place)
    return where(goes_up(place - low - 0.5), low + 1.0, low)


_ROUNDINGS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "round_prefer_floor": lambda place, scale: _round(place, lambda above: above > _TIE),
    "round_prefer_ceil": lambda place, scale: _round(place, lambda above: above >= -_TIE),
    "floor": lambda place, scale: apply("floor", place),
    "ceil": lambda place, scale: apply("ceil", place),
    "opset 10": lambda place, scale: where(
        scale < 1.0, apply("ceil", place), apply("floor", place)
    ),
}


@dataclass(frozen=True)
class _Change:
    """What becomes of one axis."""

    size: Dim
    scale: Expr
    is_unscaled: Dim  # 1 in the runs where its scale is exactly 1, and else 0


def _to_float(size: Dim | Expr) -> Expr:
    return apply("to_float", size)


def _changes(site: Site, x: Tensor) -> dict[int, _Change]:
    """Return the axes whose scale may differ from 1."""
    axes = [checked_axis(axis, x.rank) for axis in site.attribute("axes", range(x.rank))]
    if sizes := site.sizes(3, "sizes"):
        if site.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
            raise Refusal("it keeps the aspect ratio")
        site.require_equal(len(sizes), len(axes), "it does not have a size for each axis")
        for size in sizes:
            site.require(size, "one of its sizes is negative")
        return {
            axis: _Change(size, _to_float(size) / _to_float(extent), is_equal(size, extent))
            for axis, size in zip(axes, sizes, strict=True)
            if size != (extent := x.shape[axis])
        }
    scales = site.constant(1 if site.opset < 11 else 2, "scale")
    scales = np.asarray(site.attribute("scales", ()) if scales is None else scales, np.float32)
    if scales.shape != (len(axes),) or not (np.isfinite(scales) & (scales > 0)).all():
        raise Refusal("it does not have a positive scale for each axis", Code.MALFORMED)
    return {
        axis: _Change(_scaled(site, x.shape[axis], scale), as_expr(scale), 0)
        for axis, scale in zip(axes, scales, strict=True)
        if scale != 1
    }


def _scaled(site: Site, extent: Dim, scale: np.float32) -> Dim:
    """Return the float32 product, truncated."""
    ratio = Fraction(float(scale))
    divisor = min(ratio.denominator, 2**62)  # a plan's sizes are int64
    return as_float(site, as_float(site, extent) * ratio.numerator) // divisor


def _modes(site: Site) -> tuple[str, str, str]:
    is_old = site.opset < 11
    mode = site.attribute("mode", "nearest")
    transform = site.attribute(
        "coordinate_transformation_mode", "asymmetric" if is_old else "half_pixel"
    )
    rounding = site.attribute("nearest_mode", "opset 10" if is_old else "round_prefer_floor")
    for choice, known in (
        (mode, ("nearest", "linear", "cubic")),
        (transform, _COORDINATES),
        (rounding, _ROUNDINGS),
    ):
        if choice not in known:
            raise Refusal(f"its mode {choice!r} has no kernel")
    if site.attribute("antialias", 0):
        raise Refusal("it antialiases")
    return mode, transform, rounding


def _keeps_every_size(x: Tensor, changes: dict[int, _Change]) -> Dim:
    """Return 1 in the runs where ORT copies the input, whatever the scales, and else 0."""
    if any(unrounded(to.size - 2 * x.shape[axis]) == 0 != to.size for axis, to in changes.items()):
        return 0  # the usual case, in which only an empty tensor keeps its size
    return product(is_equal(change.size, x.shape[axis]) for axis, change in changes.items())


def _resize(site: Site) -> Tensor:
    x = site.input(0, INT8_TYPES if site.group else INT8_TYPES + FLOATS)
    dtype = site.group.inputs[0].float_type if site.group else x.dtype
    mode, transform, rounding = _modes(site)
    changes = _changes(site, x)
    shape = [changes[axis].size if axis in changes else n for axis, n in enumerate(x.shape)]
    require_content(site, x, shape)
    if (is_copy := _keeps_every_size(x, changes)) == 1:
        role: Role = "other" if site.group else "copy"
        return site.emit(_number(site, as_expr(x)), dtype, shape, role=role)

    places = {}
    for axis, change in changes.items():
        index = _to_float(Coordinate(axis))
        sizes = _to_float(x.shape[axis]), _to_float(change.size)
        place = _COORDINATES[transform](index, change.scale, *sizes)
        stays = is_copy if change.is_unscaled == 0 else change.is_unscaled
        places[axis] = choose(stays, index, place)
    if mode == "nearest":
        nearest = {
            axis: apply("to_int", _ROUNDINGS[rounding](place, changes[axis].scale))
            for axis, place in places.items()
        }
        return site.emit(_number(site, sample(x, nearest)), dtype, shape)
    if mode == "cubic":
        site.require_that(dtype in FLOATS, "it interpolates integers cubically")
        blend = bicubic(site, x, places, functools.partial(_number, site))
    elif dtype in INT8_TYPES:
        return site.emit(_blend_integers(site, x, changes, places), dtype, shape)
    else:
        corners = _corners(x, _image_axes(range(x.rank), places), places, _float_weights)
        blend = _total(weight * _number(site, value) for weight, value in corners)
    if not site.group:  # a weight of zero does not hide a neighbour that is infinite
        blend = choose(is_copy, sample(x, {axis: Coordinate(axis) for axis in changes}), blend)
    return site.emit(blend, dtype, shape)


def _number(site: Site, element: Expr) -> Expr:
    """Dequantize an element, if the node has taken in its Dequantize."""
    if not site.group:
        return element
    source = site.group.inputs[0]
    return rounded(int8_to_float(element, source.zero_point) * source.scale, source.float_type)


def _total(terms: Iterator[Expr]) -> Expr:
    return functools.reduce(Expr.__add__, terms)


def _image_axes(order: Sequence[int], places: dict[int, Expr]) -> Sequence[int]:
    """ORT blends along a whole image, also where one of its axes keeps its size."""
    images = [order[-2:], order[1:3]] if len(order) == 4 else [order[-3:]]
    for axes in images:
        if set(places).issubset(axes):
            return axes
    raise Refusal("it interpolates along axes that are not those of an image")


def _float_weights(place: Expr, low: Expr, high: Expr) -> list[Expr]:
    weights = _to_float(high) - place, place - _to_float(low)
    return [where(low < high, weight, 0.5) for weight in weights]


def _fixed_point_weights(place: Expr, low: Expr, high: Expr) -> list[Expr]:
    fraction = apply("to_int", (place - _to_float(low)) * float(_FIXED_ONE))
    return [_FIXED_ONE - fraction, fraction]


def _corners(
    x: Tensor,
    axes: Sequence[int],
    places: dict[int, Expr],
    weigh: Callable[[Expr, Expr, Expr], list[Expr]],
) -> Iterator[tuple[Expr, Expr]]:
    """Yield the weight and the value of each neighbour along `axes`, in ORT's order."""
    neighbours: list[list[tuple[Expr, dict[int, Expr]]]] = []
    for axis in axes:
        last = x.shape[axis] - 1
        place = clip(places.get(axis, _to_float(Coordinate(axis))), 0.0, _to_float(last))
        low = clip(apply("to_int", place), None, last)
        high = clip(low + 1, None, last)
        indices = [{axis: low}, {axis: high}]
        if axis not in places and x.dtype in INT8_TYPES:
            indices = [{}, {}]  # the second has no weight, unless it is the first again
        neighbours.append(list(zip(weigh(place, low, high), indices, strict=True)))
    others: dict[int, Expr] = {axis: Coordinate(axis) for axis in places if axis not in axes}
    for corner in itertools.product(*neighbours):
        weight = functools.reduce(Expr.__mul__, [weight for weight, _ in reversed(corner)])
        at = {axis: index for _, each in corner for axis, index in each.items()}
        yield weight, sample(x, {**others, **at})


def _blend_integers(
    site: Site, x: Tensor, changes: dict[int, _Change], places: dict[int, Expr]
) -> Expr:
    """ORT truncates the result. Where the second of four axes is scaled, it uses fixed point."""
    layout = site.ort_layout(4) if x.rank == 4 else None
    order = layout.order if layout else tuple(range(x.rank))
    axes = _image_axes(order, places)

    def in_float(image: Sequence[int]) -> Expr:
        corners = _corners(x, image, places, _float_weights)
        return apply("to_int", _total(weight * int8_to_float(value) for weight, value in corners))

    if axes[-1] == order[-1]:
        return in_float(axes)
    corners = _corners(x, axes, places, _fixed_point_weights)
    total = _total(weight * value for weight, value in corners)
    magnitude = apply("quotient", apply("abs", total), _FIXED_ONE**2)
    in_fixed_point = where(total < 0, 0 - magnitude, magnitude)
    return choose(changes[order[1]].is_unscaled, in_float(order[2:]), in_fixed_point)


TRANSLATORS: dict[str, Translator] = {"Resize": _resize, "Upsample": _resize}
