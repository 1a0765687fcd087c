"""ScatterND, as a gather: each element finds the update for its place, or keeps its value.

So it fuses like any expression. Of several updates for one place the last wins, and a reduction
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
from onnxopt.custom_ops.ir.sizes import Dim, Shape, evaluate, maximum, product
from onnxopt.custom_ops.ir.tensor import DTYPES, FLOAT32, INDICES, INT32, Array, Tensor
from onnxopt.passes.refusal import Refusal
from onnxopt.passes.translation.sampling import OUT_OF_RANGE, checked_index
from onnxopt.passes.translation.site import Site, Translator

_MOST_COMPARED = 4  # updates whose indices each element checks itself, as in a decoding step
_LARGEST_TABLE = 2**20  # places, unless the constant indices that it replaces are as large


def _scatter_index(site: Site, indices: Tensor, extents: Shape, *, links: bool) -> Tensor:
    count = product(indices.shape[:-1])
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
    return Load(site.reshape(_scatter_index(site, indices, extents, links=False), extents), axes)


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


def _reduced(site: Site, x: Tensor, indices: Tensor, updates: Tensor, axes: int) -> Tensor:
    reduction, width = site.attribute("reduction"), product(x.shape[axes:])
    if reduction not in ("add", "mul", "min", "max"):
        raise Refusal("its reduction is not add, mul, min or max")
    if x.dtype not in (FLOAT32, *INDICES):
        raise Refusal("it reduces a type other than float32, int32 and int64")
    rows: list[Dim] = [product(x.shape[:axes]), product(indices.shape[:-1])]
    matrices = [site.reshape(y, (n, width)) for y, n in zip((x, updates), rows, strict=True)]
    chains = _scatter_index(site, indices, x.shape[:axes], links=True)
    anchor = ScatterReduce(reduction, axes)
    return site.emit(Result(), x.dtype, x.shape, anchor, [*matrices, chains])


def _scatter_nd(site: Site) -> Tensor:
    x, indices = site.input(0, DTYPES), site.input(1, INDICES)
    updates, outer = site.input(2, [x.dtype]), indices.shape[:-1]
    axes = x.rank + len(outer) - updates.rank
    site.require_that(indices.rank > 0 and 0 <= axes <= x.rank, "the ranks of its inputs differ")
    site.require_equal(indices.shape[-1], axes, "its indices do not match its updates")
    for size, wanted in zip(updates.shape, (*outer, *x.shape[axes:]), strict=True):
        site.require_equal(size, wanted, "its updates do not have the shape that it indexes")
    if not axes:
        raise Refusal("it indexes no axis")
    if 0 in updates.shape:
        site.depend_on(indices, updates)
        return site.emit(as_expr(x), x.dtype, x.shape, role="copy", exact=True)
    if site.attribute("reduction", "none") != "none":
        return _reduced(site, x, indices, updates, axes)
    site.depend_on(indices)
    last = _last_update(site, indices, x.shape[:axes])
    update = Load(updates, (*_unravelled(last - 1, outer), *range(axes, x.rank)))
    return site.emit(where(last > 0, update, x), x.dtype, x.shape)


TRANSLATORS: dict[str, Translator] = {"ScatterND": _scatter_nd}
