"""Pad, Gather, Resize and others that compute with coordinates, and fuse like any expression."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from fractions import Fraction

import numpy as np

from onnxopt.custom_ops.ir.expressions import (
    Coordinate,
    Expr,
    Guard,
    Load,
    apply,
    as_expr,
    byte_to_float,
    clip,
    where,
)
from onnxopt.custom_ops.ir.sizes import Dim, ceil_div, is_nonnegative, maximum, minimum, product
from onnxopt.custom_ops.ir.tensor import BYTES, DTYPES, FLOATS, INDICES, Tensor
from onnxopt.passes.refusal import Refusal
from onnxopt.passes.translation.elementwise import rounded
from onnxopt.passes.translation.movement import part_of
from onnxopt.passes.translation.site import Site, Translator, checked_axis
from onnxopt.passes.translation.values import Padding


def _sample(x: Tensor, indices: dict[int, Expr]) -> Expr:
    """Load `x` at these indices, limited to their axes, and at the output's along the others."""
    limited = {axis: clip(index, 0, x.shape[axis] - 1) for axis, index in indices.items()}
    return Load(x, tuple(limited.get(axis, axis) for axis in range(x.rank)))


def _require_content(site: Site, x: Tensor, shape: list[Dim]) -> None:
    """An index limited to an empty axis would still be out of range."""
    if not isinstance(size := product(x.shape), int) or not size:
        site.require(size - minimum(product(shape), 1), "it reads from an empty tensor")


def _pad(site: Site) -> Tensor:
    x, mode = site.input(0, BYTES + FLOATS + INDICES), site.attribute("mode", "constant")
    pads = site.sizes(1, "pads") or []
    axes = [checked_axis(axis, x.rank) for axis in site.integers(3, "axes") or range(x.rank)]
    site.require_equal(len(pads), 2 * len(axes), "it does not have two pads for each axis")
    before, after = (
        tuple(dict(zip(axes, half, strict=True)).get(axis, 0) for axis in range(x.rank))
        for half in (pads[: len(axes)], pads[len(axes) :])
    )
    grows = all(map(is_nonnegative, before + after))
    if mode not in ("constant", "edge", "reflect", "wrap") or not (grows or mode == "constant"):
        raise Refusal(f"it crops in the mode {mode!r}")
    shape = [sum(sizes) for sizes in zip(x.shape, before, after, strict=True)]
    _require_content(site, x, shape)
    indices, inside = {}, as_expr(np.True_)
    for axis, extent in enumerate(x.shape):
        if before[axis] == after[axis] == 0:
            continue
        site.require(shape[axis], "it crops more than there is")
        index = Coordinate(axis) - before[axis]
        inside = inside & (index >= 0) & (index < extent)
        if mode == "reflect":
            for amount in (before[axis], after[axis]):
                site.require(extent - 1 - amount, "it reflects more than there is")
            index = as_expr(extent - 1) - apply("abs", apply("abs", index) - (extent - 1))
        elif mode == "wrap":
            index = apply("remainder", index + before[axis] * extent, extent)
        indices[axis] = index
    if mode != "constant":
        return site.emit(_sample(x, indices), x.dtype, shape)
    given = site.constant(2, "value")
    if given is None or not given.size or "fill" in site.node.meta:
        given = np.asarray(site.node.meta.get("fill", site.attribute("value", 0)))
    fill = given.astype(x.dtype).flat[0]
    y = site.emit(where(inside, _sample(x, indices), fill), x.dtype, shape)
    if grows:
        sources = tuple(site.shape_sources)
        site.values.paddings[y] = Padding(x, before, after, float(fill), sources, site.source_nodes)
    return y


def _gather(site: Site) -> Tensor:
    x, indices = site.input(0, DTYPES), site.input(1, INDICES)
    axis = checked_axis(site.attribute("axis", 0), x.rank)
    extent, shape = x.shape[axis], [*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]]
    message = "an index is out of range"
    if indices.data is not None and indices.data.size == 1:
        index = indices.data.item()
        site.require(extent - max(index + 1, -index), message)
        return site.reshape(part_of(site, x, axis, index + extent * (index < 0), 1), shape)
    _require_content(site, x, shape)
    given: Expr = Load(indices, tuple(range(axis, axis + indices.rank)))
    given = where(given < 0, given + extent, given)
    given = Guard(given, (given >= 0) & (given < extent), f"{site.label}: {message}")
    later = range(axis + indices.rank, len(shape))
    return site.emit(Load(x, (*range(axis), clip(given, 0, extent - 1), *later)), x.dtype, shape)


def _tile(site: Site) -> Tensor:
    x, repeats = site.input(0, DTYPES), site.sizes(1, "repeats") or []
    site.require_equal(len(repeats), x.rank, "it does not have a count for each axis")
    for count in repeats:
        site.require(count, "one of its counts is negative")
    indices = {
        axis: apply("remainder", Coordinate(axis), maximum(x.shape[axis], 1))
        for axis, count in enumerate(repeats)
        if count != 1
    }
    shape = [extent * count for extent, count in zip(x.shape, repeats, strict=True)]
    return site.emit(_sample(x, indices), x.dtype, shape)


def _range(site: Site) -> Tensor:
    (start,), (limit,) = (site.sizes(position, "bound") or [] for position in (0, 1))
    (step,) = site.integers(2, "delta") or []
    site.require(abs(step) - 1, "its step is zero")
    count = maximum(ceil_div((limit - start) * (1 if step > 0 else -1), abs(step)), 0)
    value, dtype = Coordinate(0) * step + start, site.input(2, INDICES + FLOATS).dtype
    return site.emit(apply("to_float", value) if dtype in FLOATS else value, dtype, [count])


def _to_float(size: Dim) -> Expr:
    return apply("to_float", size)


# From an output index, the scale, and the sizes of input and output, to a place in the input.
_COORDINATES: dict[str, Callable[[Expr, Expr, Expr, Expr], Expr]] = {
    "asymmetric": lambda i, scale, n, m: i / scale,
    "half_pixel": lambda i, scale, n, m: (i + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda i, scale, n, m: where(m > 1.0, (i + 0.5) / scale - 0.5, 0.0),
    "tf_half_pixel_for_nn": lambda i, scale, n, m: (i + 0.5) / scale,
    "align_corners": lambda i, scale, n, m: where(m > 1.0, i * (n - 1.0) / (m - 1.0), 0.0),
}
_ROUNDINGS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "round_prefer_floor": lambda place, scale: apply("ceil", place - 0.5),
    "round_prefer_ceil": lambda place, scale: apply("floor", place + 0.5),
    "floor": lambda place, scale: apply("floor", place),
    "ceil": lambda place, scale: apply("ceil", place),
    "opset 10": lambda place, scale: where(
        scale < 1.0, apply("ceil", place), apply("floor", place)
    ),
}


def _resized_axes(site: Site, x: Tensor) -> dict[int, tuple[Dim, Expr]]:
    """Return the output size and the scale of each axis that changes."""
    axes = [checked_axis(axis, x.rank) for axis in site.attribute("axes", range(x.rank))]
    if sizes := site.sizes(3, "sizes"):
        if site.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
            raise Refusal("it keeps the aspect ratio")
        site.require_equal(len(sizes), len(axes), "it does not have a size for each axis")
        changed = [(a, size) for a, size in zip(axes, sizes, strict=True) if size != x.shape[a]]
        return {a: (size, _to_float(size) / _to_float(x.shape[a])) for a, size in changed}
    scales = site.constant(1 if site.opset < 11 else 2, "scale")
    scales = np.asarray(site.attribute("scales", ()) if scales is None else scales, np.float32)
    if scales.shape != (len(axes),) or not (np.isfinite(scales) & (scales > 0)).all():
        raise Refusal("it does not have a positive scale for each axis", malformed=True)
    resized: dict[int, tuple[Dim, Expr]] = {}
    for axis, scale in zip(axes, scales, strict=True):
        extent, ratio = x.shape[axis], Fraction(float(scale))
        if isinstance(extent, int):
            resized[axis] = int(scale * np.float32(extent)), as_expr(scale)
        elif ratio.denominator <= 64:
            resized[axis] = extent * ratio.numerator // ratio.denominator, as_expr(scale)
        else:
            raise Refusal(f"its scale {scale} rounds a size that is not fixed")
    return {axis: resized[axis] for axis, scale in zip(axes, scales, strict=True) if scale != 1}


def _modes(site: Site) -> tuple[str, str, str]:
    is_old = site.opset < 11
    mode = site.attribute("mode", "nearest")
    transform = site.attribute(
        "coordinate_transformation_mode", "asymmetric" if is_old else "half_pixel"
    )
    rounding = site.attribute("nearest_mode", "opset 10" if is_old else "round_prefer_floor")
    for choice, known in (
        (mode, ("nearest", "linear")),
        (transform, _COORDINATES),
        (rounding, _ROUNDINGS),
    ):
        if choice not in known:
            raise Refusal(f"its mode {choice!r} has no kernel")
    if site.attribute("antialias", 0):
        raise Refusal("it antialiases")
    return mode, transform, rounding


def _resize(site: Site) -> Tensor:
    x = site.input(0, BYTES if site.group else BYTES + FLOATS)
    dtype = site.group.inputs[0].float_type if site.group else x.dtype
    (mode, transform, rounding), resized = _modes(site), _resized_axes(site, x)
    shape = [resized[axis][0] if axis in resized else n for axis, n in enumerate(x.shape)]
    _require_content(site, x, shape)
    if tuple(shape) == x.shape:
        return site.emit(
            _number(site, as_expr(x)), dtype, shape, role="other" if site.group else "copy"
        )
    places = {
        axis: _COORDINATES[transform](
            apply("to_float", Coordinate(axis)), scale, _to_float(x.shape[axis]), _to_float(size)
        )
        for axis, (size, scale) in resized.items()
    }
    if mode == "nearest":
        nearest = {
            axis: apply("to_int", _ROUNDINGS[rounding](place, resized[axis][1]))
            for axis, place in places.items()
        }
        return site.emit(_number(site, _sample(x, nearest)), dtype, shape)
    axes = _blended_axes(x.rank, set(resized))
    places = {axis: places.get(axis, apply("to_float", Coordinate(axis))) for axis in axes}
    if dtype in BYTES:
        return site.emit(_blend_bytes(x, places), dtype, shape)
    terms = [weight * _number(site, value) for weight, value in _corners(x, places, _float_weights)]
    return site.emit(functools.reduce(Expr.__add__, terms), dtype, shape)


def _number(site: Site, element: Expr) -> Expr:
    """Dequantize an element, if the node has taken in its Dequantize."""
    if not site.group:
        return element
    source = site.group.inputs[0]
    return rounded(byte_to_float(element, source.zero_point) * source.scale, source.float_type)


def _blended_axes(rank: int, resized: set[int]) -> range:
    """ORT blends along a whole image, also where one of its axes keeps its size."""
    images = [range(max(rank - 2, 0), rank), range(1, 3) if rank == 4 else range(rank - 3, rank)]
    for axes in images:
        if resized.issubset(axes):
            return axes
    raise Refusal("it interpolates along axes that are not those of an image")


def _float_weights(place: Expr, low: Expr, high: Expr) -> list[Expr]:
    return [where(low < high, weight, 0.5) for weight in (high - place, place - low)]


def _fixed_point_weights(place: Expr, low: Expr, high: Expr) -> list[Expr]:
    fraction = apply("to_int", (place - low) * 1024.0)
    return [1024 - fraction, fraction]


def _corners(
    x: Tensor, places: dict[int, Expr], weigh: Callable[[Expr, Expr, Expr], list[Expr]]
) -> Iterator[tuple[Expr, Expr]]:
    """Yield the weight and the value of each neighbour, in ORT's order."""
    neighbours = []
    for axis, place in places.items():
        last = _to_float(x.shape[axis] - 1)
        place = clip(place, 0.0, last)
        low = apply("floor", place)
        high = clip(low + 1.0, None, last)
        indices = (apply("to_int", index) for index in (low, high))
        neighbours.append(list(zip(indices, weigh(place, low, high), strict=True)))
    for corner in itertools.product(*neighbours):
        weight = functools.reduce(Expr.__mul__, [weight for _, weight in reversed(corner)])
        yield weight, _sample(x, {axis: i for axis, (i, _) in zip(places, corner, strict=True)})


def _blend_bytes(x: Tensor, places: dict[int, Expr]) -> Expr:
    """ORT truncates the result, and for a channels-last image computes in fixed point."""
    if x.rank - 1 in places:
        terms = [w * byte_to_float(value) for w, value in _corners(x, places, _float_weights)]
        return apply("to_int", functools.reduce(Expr.__add__, terms))
    terms = [w * value for w, value in _corners(x, places, _fixed_point_weights)]
    total = functools.reduce(Expr.__add__, terms)
    magnitude = apply("quotient", apply("abs", total), 2**20)
    return where(total < 0, 0 - magnitude, magnitude)


GROUP_TRANSLATORS: dict[str, Translator] = {"Resize": _resize, "Upsample": _resize}
TRANSLATORS = {**GROUP_TRANSLATORS, "Pad": _pad, "Gather": _gather, "Tile": _tile, "Range": _range}
