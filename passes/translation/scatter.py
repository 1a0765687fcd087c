"""Scatters, as gathers: each element finds the update for its place, or keeps its value.

So they fuse like any expression. Of several updates for one place the last wins, and a reduction
takes them in order, as one thread of ORT does.
"""

from __future__ import annotations

import math

import numpy as np

from onnxopt.custom_ops.ir.expressions import (
    Coordinate,
    Expr,
    Load,
    Result,
    apply,
    as_expr,
    clip,
    where,
)
from onnxopt.custom_ops.ir.scatter_ops import ScatterIndex, ScatterReduce
from onnxopt.custom_ops.ir.sizes import Shape, evaluate, maximum, product
from onnxopt.custom_ops.ir.tensor import DTYPES, FLOAT32, INDICES, INT32, Array, Tensor
from onnxopt.passes.refusal import Refusal
from onnxopt.passes.translation.sampling import OUT_OF_RANGE, checked_index
from onnxopt.passes.translation.site import Site, Translator, checked_axis

_MOST_COMPARED = 4  # updates whose indices each element checks itself, as in a decoding step
_LARGEST_TABLE = 2**20  # places, unless the constant indices that it replaces are as large


def _reduces(site: Site) -> bool:
    return bool(site.attribute("reduction", "none") != "none")


def _scatter_index(site: Site, indices: Tensor, extents: Shape) -> Tensor:
    count, links = product(indices.shape[:-1]), _reduces(site)
    anchor = ScatterIndex(extents, f"{site.label}: {OUT_OF_RANGE}", links)
    rows = site.reshape(indices, (count, len(extents)))
    return site.emit(Result(), INT32, [product(extents) + links * count], anchor, [rows])


def _constant_table(site: Site, indices: Array, extents: list[int]) -> Tensor:
    rows, limits = indices.reshape(-1, len(extents)), np.array(extents)
    site.require_that(bool(((rows >= -limits) & (rows < limits)).all()), OUT_OF_RANGE)
    table = np.zeros(extents, INT32)
    np.maximum.at(table, tuple(rows.T), np.arange(1, len(rows) + 1, dtype=INT32))
    return Tensor.of(table)


def _last_update(site: Site, indices: Tensor, extents: Shape) -> Expr:
    """Return the number of the last update for this element's place, from 1, or else 0."""
    outer, axes = indices.shape[:-1], tuple(range(len(extents)))
    known = [extent for extent in extents if isinstance(extent, int)]
    data = indices.data if len(known) == len(extents) else None
    if data is not None and math.prod(known) <= max(_LARGEST_TABLE, 2 * data.size):
        return Load(_constant_table(site, data, known), axes)
    if isinstance(count := product(outer), int) and count <= _MOST_COMPARED:
        last = as_expr(0)
        rows = np.ndindex(*(evaluate(extent, {}) for extent in outer))
        for number, row in enumerate(rows, 1):
            is_here = as_expr(np.True_)
            for axis, extent in enumerate(extents):
                given = Load(indices, tuple(map(as_expr, (*row, axis))))
                is_here &= apply("equal", checked_index(site, given, extent), Coordinate(axis))
            last = where(is_here, number, last)
        return last
    return Load(site.reshape(_scatter_index(site, indices, extents), extents), axes)


def _unravelled(index: Expr, shape: Shape) -> list[Expr]:
    """Return the coordinates of the element at a row-major index, limited to their axes."""
    coordinates = []
    for axis, extent in enumerate(shape):
        digit = index
        if (inner := product(shape[axis + 1 :])) != 1:
            digit = apply("quotient", digit, maximum(inner, 1))
        if product(shape[:axis]) != 1:
            digit = apply("remainder", digit, maximum(extent, 1))
        coordinates.append(as_expr(0) if extent == 1 else clip(digit, 0, extent - 1))
    return coordinates


def _replaced(site: Site, x: Tensor, updates: Tensor, axes: int, last: Expr) -> Tensor:
    """Gather the updates numbered `last`. The first `axes` of `x` count its places."""
    outer = updates.shape[: updates.rank - (x.rank - axes)]
    update = Load(updates, (*_unravelled(last - 1, outer), *range(axes, x.rank)))
    return site.emit(where(last > 0, update, x), x.dtype, x.shape)


def _reduced(site: Site, x: Tensor, updates: Tensor, axes: int, chains: Tensor) -> Tensor:
    if (reduction := site.attribute("reduction")) not in ("add", "mul", "min", "max"):
        raise Refusal("its reduction is not add, mul, min or max")
    if x.dtype not in (FLOAT32, *INDICES):
        raise Refusal("it reduces a type other than float32, int32 and int64")
    places, width = product(x.shape[:axes]), product(x.shape[axes:])
    count = chains.shape[0] - places
    inputs = site.reshape(x, (places, width)), site.reshape(updates, (count, width)), chains
    return site.emit(Result(), x.dtype, x.shape, ScatterReduce(reduction, axes), inputs)


def _operands(site: Site) -> tuple[Tensor, Tensor, Tensor]:
    x, indices = site.input(0, DTYPES), site.input(1, INDICES)
    updates = site.input(2, [x.dtype])
    site.depend_on(indices, updates)  # which are not read where there is no update
    return x, indices, updates


def _require_shape(site: Site, updates: Tensor, shape: Shape) -> None:
    for size, wanted in zip(updates.shape, shape, strict=True):
        site.require_equal(size, wanted, "its updates do not have the shape that it indexes")


def _scatter_nd(site: Site) -> Tensor:
    x, indices, updates = _operands(site)
    axes = x.rank + indices.rank - 1 - updates.rank
    site.require_that(indices.rank > 0 and 0 <= axes <= x.rank, "its inputs' ranks do not fit")
    site.require_equal(indices.shape[-1], axes, "its indices do not match its updates")
    _require_shape(site, updates, (*indices.shape[:-1], *x.shape[axes:]))
    if not axes:
        raise Refusal("it indexes no axis")
    if 0 in updates.shape:
        return site.emit(as_expr(x), x.dtype, x.shape, role="copy", exact=True)
    if _reduces(site):
        return _reduced(site, x, updates, axes, _scatter_index(site, indices, x.shape[:axes]))
    return _replaced(site, x, updates, axes, _last_update(site, indices, x.shape[:axes]))


def _scatter_elements(site: Site) -> Tensor:
    x, indices, updates = _operands(site)
    site.require_that(x.rank == indices.rank == updates.rank, "its inputs differ in rank")
    axis = checked_axis(site.attribute("axis", 0), x.rank)
    others = [other for other in range(x.rank) if other != axis]
    _require_shape(site, updates, indices.shape)
    for other in others:
        site.require(x.shape[other] - indices.shape[other], "its indices exceed its input")
    if 0 in (*updates.shape, *indices.shape):
        return site.emit(as_expr(x), x.dtype, x.shape, role="copy", exact=True)

    count, covers = indices.shape[axis], all(indices.shape[i] == x.shape[i] for i in others)
    if isinstance(count, int) and count <= _MOST_COMPARED and covers and not _reduces(site):
        value = as_expr(x)
        for number in range(count):
            at = tuple(as_expr(number) if i == axis else i for i in range(x.rank))
            index = checked_index(site, Load(indices, at), x.shape[axis])
            value = where(apply("equal", index, Coordinate(axis)), Load(updates, at), value)
        return site.emit(value, x.dtype, x.shape)

    place = as_expr(0)  # among all the elements
    for i, extent in enumerate(x.shape):
        index = checked_index(site, as_expr(indices), extent) if i == axis else Coordinate(i)
        place = place * extent + apply("to_int", index)
    places = site.reshape(site.emit(place, INT32, indices.shape), (*indices.shape, 1))
    table = _scatter_index(site, places, (product(x.shape),))
    if _reduces(site):
        return _reduced(site, x, updates, x.rank, table)
    last = Load(site.reshape(table, x.shape), tuple(range(x.rank)))
    return _replaced(site, x, updates, x.rank, last)


TRANSLATORS: dict[str, Translator] = {
    "ScatterND": _scatter_nd,
    "ScatterElements": _scatter_elements,
}
