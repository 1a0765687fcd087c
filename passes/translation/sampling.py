"""Pad, Gather and others that compute with coordinates, and fuse like any expression."""

from __future__ import annotations

import numpy as np

from onnxopt.custom_ops.ir.expressions import (
    Coordinate,
    Expr,
    Guard,
    Load,
    apply,
    as_expr,
    clip,
    where,
)
from onnxopt.custom_ops.ir.sizes import (
    Dim,
    is_nonnegative,
    maximum,
    minimum,
    product,
)
from onnxopt.custom_ops.ir.tensor import (
    DTYPES,
    FLOAT32,
    FLOATS,
    INDICES,
    INT8_TYPES,
    Array,
    Tensor,
)
from onnxopt.passes.normalizing.normal_form import QuantizedConstant, dequantized
from onnxopt.passes.refusal import Code, Refusal
from onnxopt.passes.translation.elementwise import rounded
from onnxopt.passes.translation.movement import part_of
from onnxopt.passes.translation.site import Site, Translator, checked_axis
from onnxopt.passes.translation.values import Padding

OUT_OF_RANGE = "an index is out of range"


def sample(x: Tensor, indices: dict[int, Expr]) -> Expr:
    """Load `x` at these indices, limited to their axes, and at the output's along the others."""
    limited = {axis: clip(index, 0, x.shape[axis] - 1) for axis, index in indices.items()}
    return Load(x, tuple(limited.get(axis, axis) for axis in range(x.rank)))


def require_content(site: Site, x: Tensor, shape: list[Dim]) -> None:
    """Hold that an output with elements has an input with some."""
    if not isinstance(size := product(x.shape), int) or not size:
        site.require(size - minimum(product(shape), 1), "it reads from an empty tensor")


def _on_every_axis(x: Tensor, axes: list[int], amounts: list[Dim]) -> tuple[Dim, ...]:
    given = dict(zip(axes, amounts, strict=True))
    return tuple(given.get(axis, 0) for axis in range(x.rank))


def _pad(site: Site) -> Tensor:
    x, mode = site.input(0, INT8_TYPES + FLOATS + INDICES), site.attribute("mode", "constant")
    pads = site.sizes(1, "pads") or []
    axes = [checked_axis(axis, x.rank) for axis in site.integers(3, "axes") or range(x.rank)]
    site.require_equal(len(pads), 2 * len(axes), "it does not have two pads for each axis")
    before = _on_every_axis(x, axes, pads[: len(axes)])
    after = _on_every_axis(x, axes, pads[len(axes) :])
    grows = all(map(is_nonnegative, before + after))
    if mode not in ("constant", "edge", "reflect", "wrap") or not (grows or mode == "constant"):
        raise Refusal(f"it crops in the mode {mode!r}")
    shape = [sum(sizes) for sizes in zip(x.shape, before, after, strict=True)]
    if mode != "constant" or 0 in x.shape:
        require_content(site, x, shape)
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
        return site.emit(sample(x, indices), x.dtype, shape)
    given = site.constant(2, "value")
    if given is None or not given.size or "fill" in site.node.meta:
        given = np.asarray(site.node.meta.get("fill", site.attribute("value", 0)))
    site.require_that(given.dtype.kind in "iuf", "its value is not a number")
    fill = given.astype(x.dtype).flat[0]
    y = site.emit(where(inside, sample(x, indices), fill), x.dtype, shape)
    if grows:
        sources = tuple(site.shape_sources)
        site.values.paddings[y] = Padding(x, before, after, float(fill), sources, site.source_nodes)
    return y


def checked_index(site: Site, given: Expr, extent: Dim) -> Expr:
    """Count a negative index from the end. One that is out of range fails the run."""
    given = where(given < 0, given + extent, given)
    given = Guard(given, (given >= 0) & (given < extent), f"{site.label}: {OUT_OF_RANGE}")
    return clip(given, 0, extent - 1)


def _quantized_table(site: Site) -> QuantizedConstant | None:
    """Return the integers of a constant first input, a quarter of its floats' size."""
    graph, value = site.values.graph, site.node.inputs[0]
    source = dequantized(value)
    if not (value and source and graph.is_constant(value)):
        return None
    values = graph.constants.value(graph.name(source[0]), "table")
    return QuantizedConstant(values, source[1]) if values.dtype in INT8_TYPES else None


def _dequantized_at(table: QuantizedConstant, places: tuple[int | Expr, ...]) -> Expr:
    quantization = table.quantization
    axis = 0 if quantization.is_per_tensor else checked_axis(quantization.axis, len(places))

    def parameter(data: Array) -> Expr:
        if (data == data.flat[0]).all():
            return as_expr(np.float32(data.flat[0]))
        if data.size != table.values.shape[axis]:
            raise Refusal("its scales do not match their axis", Code.MALFORMED)
        return Load(Tensor.of(data.astype(FLOAT32)), (places[axis],))

    stored = Load(Tensor.of(table.values), places)
    steps = apply("small_to_float", stored, parameter(quantization.zero_point))
    return rounded(steps * parameter(quantization.scale), quantization.float_type)


def _gather(site: Site) -> Tensor:
    table, indices = _quantized_table(site), site.input(1, INDICES)
    is_one_part = indices.data is not None and indices.data.size == 1
    if table and not is_one_part:
        x = Tensor(table.quantization.float_type, table.values.shape)
    else:
        x = site.input(0, DTYPES)
    axis = checked_axis(site.attribute("axis", 0), x.rank)
    extent, shape = x.shape[axis], [*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]]
    if indices.data is not None and is_one_part:
        index = indices.data.item()
        site.require(extent - max(index + 1, -index), OUT_OF_RANGE)
        return site.reshape(
            part_of(site, x, axis, index + extent if index < 0 else index, 1), shape
        )
    require_content(site, x, shape)
    given = Load(indices, tuple(range(axis, axis + indices.rank)))
    later = range(axis + indices.rank, len(shape))
    places = (*range(axis), checked_index(site, given, extent), *later)
    return site.emit(_dequantized_at(table, places) if table else Load(x, places), x.dtype, shape)


def _gather_elements(site: Site) -> Tensor:
    x, indices = site.input(0, DTYPES), site.input(1, INDICES)
    axis = checked_axis(site.attribute("axis", 0), x.rank)
    site.require_equal(indices.rank, x.rank, "its inputs differ in rank")
    require_content(site, x, list(indices.shape))
    places: list[int | Expr] = list(range(x.rank))
    places[axis] = checked_index(site, as_expr(indices), x.shape[axis])
    for other in range(x.rank):
        if other != axis:
            site.require(x.shape[other] - indices.shape[other], "its indices exceed its input")
    return site.emit(Load(x, tuple(places)), x.dtype, indices.shape)


def _gather_nd(site: Site) -> Tensor:
    x, indices = site.input(0, DTYPES), site.input(1, INDICES)
    shared, outer = site.attribute("batch_dims", 0), indices.rank - 1
    site.require_that(0 <= shared <= outer, "its indices have too few axes")
    if not isinstance(count := indices.shape[-1], int):
        raise Refusal("the rank of its output depends on the input's shape")
    site.require_that(shared + count <= x.rank, "it indexes more axes than there are")
    if any(x.shape[axis] != indices.shape[axis] for axis in range(shared)):
        raise Refusal("the batch axes of its inputs may differ")
    shape = [*indices.shape[:-1], *x.shape[shared + count :]]
    require_content(site, x, shape)
    given = [
        checked_index(site, Load(indices, (*range(outer), as_expr(i))), x.shape[shared + i])
        for i in range(count)
    ]
    return site.emit(Load(x, (*range(shared), *given, *range(outer, len(shape)))), x.dtype, shape)


def _triangle(site: Site) -> Tensor:
    x = site.input(0, DTYPES)
    site.require_that(x.rank >= 2, "its input is not a matrix")
    offset = as_expr(0)
    if site.has_input(1):
        given = site.input(1, INDICES)
        site.require_equal(product(given.shape), 1, "its diagonal is not one number")
        offset = as_expr(given)
    diagonal = Coordinate(x.rank - 1) - Coordinate(x.rank - 2)
    is_kept = diagonal >= offset if site.attribute("upper", 1) else diagonal <= offset
    return site.emit(where(is_kept, x, x.dtype.type(0)), x.dtype, x.shape)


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
    return site.emit(sample(x, indices), x.dtype, shape)


TRANSLATORS: dict[str, Translator] = {
    "Pad": _pad,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Trilu": _triangle,
    "Tile": _tile,
}
