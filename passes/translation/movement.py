"""Operators that rearrange a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnxopt.custom_ops.ir import anchors
from onnxopt.custom_ops.ir.sizes import (
    Dim,
    Formula,
    Shape,
    ceil_div,
    distance,
    is_nonnegative,
    is_positive,
    maximum,
    minimum,
    product,
    symbols,
    vanishes_with,
)
from onnxopt.custom_ops.ir.tensor import Tensor
from onnxopt.passes.refusal import Code, Refusal
from onnxopt.passes.translation.intervals import Intervals
from onnxopt.passes.translation.run_time import is_equal
from onnxopt.passes.translation.site import Site, Translator, checked_axis
from onnxopt.passes.translation.zero_copies import ZeroCopy
from onnxopt.passes.working_graph import permutation

_ENDLESS = 2**31 - 1  # exporters write "to the end" as this or more
_LARGEST_INTEGERS = (2**31 - 1, 2**63 - 1)


def reshaped(site: Site, shape: Shape) -> list[Dim]:
    """Return the output shape of a Reshape, Flatten, Squeeze or Unsqueeze."""
    rank = len(shape)
    if site.node.op_type == "Flatten":
        axis = site.attribute("axis", 1)
        axis = axis if axis == rank else checked_axis(axis, rank)
        return [product(shape[:axis]), product(shape[axis:])]
    if site.node.op_type == "Reshape":
        return _reshape_target(site, shape)
    axes = site.integers(1, "axes")
    if site.node.op_type == "Unsqueeze":
        rank += len(axes or ())
        added, rest = {checked_axis(axis, rank) for axis in axes or ()}, iter(shape)
        site.require_equal(len(added), len(axes or ()), "it repeats an axis")
        return [1 if axis in added else next(rest) for axis in range(rank)]
    if not axes and not all(isinstance(extent, int) for extent in shape):
        raise Refusal("the rank of its output depends on the input's shape")
    ones = [axis for axis, extent in enumerate(shape) if extent == 1]
    dropped = {checked_axis(axis, rank) for axis in axes or ones}
    for axis in dropped:
        site.require_equal(shape[axis], 1, "an axis that it drops is not of size 1")
    return [extent for axis, extent in enumerate(shape) if axis not in dropped]


def _copying_a_zero(site: Site, extent: Dim, shape: Shape, axis: int) -> Dim:
    """Return a size of a Reshape's output, given that a computed 0 means the input's size."""
    if axis >= len(shape):
        site.ort_conditions.append(extent - 1)
        return extent
    if vanishes_with(shape[axis], extent):
        return extent
    copy = ZeroCopy(extent, shape[axis], symbols(extent, *shape), (site.node, axis))
    if copy in site.values.ruled_out:
        message = "a size is 0 in this run, which means the input's, and the model cannot take that"
        site.require(extent - is_positive(shape[axis]), message)
        return extent
    site.zero_copies.append(copy)
    return maximum(extent, shape[axis] * is_equal(extent, 0))


def _inferred_size(site: Site, shape: Shape, others: Sequence[Dim]) -> Dim:
    """Return the size that a Reshape's -1 stands for."""
    count, divisor = product(shape), product(others)
    if not site.attribute("allowzero", 0):
        site.ort_conditions += [extent - 1 for extent in others]
    elif count // divisor * divisor != count and isinstance(divisor, Formula):
        # Beside a size of 0, ORT divides the products of the sizes that are not 0.
        count += is_positive(1 - divisor) * product(maximum(extent, 1) for extent in shape)
        divisor = product(maximum(extent, 1) for extent in others)
        site.ort_conditions.append(count // divisor * divisor - count)
    return count // divisor


def _keep_leading_axes(site: Site, shape: Shape, target: list[Dim]) -> None:
    """Hold that a decoder's Reshape keeps the batch and the tokens where it says so by name.

    PyTorch's exporter reads them off any input, and the number of heads would stay a formula.
    """
    for axis, (size, wanted) in enumerate(zip(shape, target, strict=False)):
        if size != wanted:
            if not site.values.are_declared_equal(size, wanted):
                return
            site.require_equal(size, wanted, "inputs differ in the size of an axis of one name")
            target[axis] = size


def _reshape_target(site: Site, shape: Shape) -> list[Dim]:
    target = site.sizes(1, "shape") or []
    if site.values.kv_cache:
        _keep_leading_axes(site, shape, target)
    zero_copies = not site.attribute("allowzero", 0)
    message = "its input does not have as many elements as its shape asks for"
    for axis, extent in enumerate(target):
        if extent == 0 and zero_copies:
            target[axis] = shape[checked_axis(axis, len(shape))]
        elif extent != -1:
            site.require(extent, "its shape has a negative size")
            if zero_copies:
                target[axis] = _copying_a_zero(site, extent, shape, axis)
    site.require_that(target.count(-1) <= 1, "its shape has more than one -1")
    if -1 in target:
        others = [extent for extent in target if extent != -1]
        site.require_that(0 not in others, message)
        target[target.index(-1)] = _inferred_size(site, shape, others)
    site.require_equal(product(target), product(shape), message)
    return target


def _reshape(site: Site) -> Tensor:
    x = site.input(0)
    return site.reshape(x, reshaped(site, x.shape))


def _transpose(site: Site) -> Tensor:
    given = site.attribute("perm")
    x = site.input(0, None, None if given is None else len(given))
    order = permutation(site.node, x.rank)
    y = site.transpose(x, order)
    if padding := site.values.paddings.get(x):
        before, after = (tuple(pads[i] for i in order) for pads in (padding.before, padding.after))
        source = site.transpose(padding.source, order)
        site.values.paddings[y] = replace(padding, source=source, before=before, after=after)
    return y


def _slice_bound(bound: Dim, extent: Dim, low: int, high: Dim) -> Dim:
    """Count a negative bound from the end, and limit it. On an empty axis `high` wins."""
    if isinstance(bound, int) and abs(bound) >= _ENDLESS:
        return high if bound > 0 else minimum(low, high)
    if isinstance(high, int) and Intervals({}).of(bound).low >= max(high, 0):
        return high  # as for a short constant that is cut to the length of a signal
    if is_nonnegative(bound):
        return minimum(bound, high)
    place = bound + extent * is_positive(-bound)
    if is_nonnegative(place - high):
        return high
    is_below = is_nonnegative(high - place) and is_nonnegative(high - low)
    return maximum(place, low) if is_below else minimum(maximum(place, low), high)


def _slice_axis(extent: Dim, start: Dim, end: Dim, step: int) -> tuple[Dim, Dim]:
    """Return the first index that a Slice takes from an axis, and how many it takes."""
    if step > 0:
        first = _slice_bound(start, extent, 0, extent)
        length = _slice_bound(end, extent, 0, extent) - first
    else:
        first = _slice_bound(start, extent, 0, extent - 1)
        # To ORT the largest integers mean "to the end" in either direction.
        last = -1 if end in _LARGEST_INTEGERS else _slice_bound(end, extent, -1, extent - 1)
        length = first - last
    return maximum(first, 0), ceil_div(maximum(length, 0), abs(step))


def sliced(site: Site, shape: Shape) -> tuple[anchors.Slice, list[Dim]]:
    """Return what a Slice node takes from a tensor, and the shape of that."""
    starts, ends = site.sizes(1, "starts") or [], site.sizes(2, "ends") or []
    axes = site.integers(3, "axes") or range(len(starts))
    steps = site.integers(4, "steps") or [1] * len(starts)
    if len({len(starts), len(ends), len(axes), len(steps)}) > 1 or 0 in steps:
        raise Refusal("its starts, ends, axes and steps do not agree", Code.MALFORMED)
    axes = [checked_axis(axis, len(shape)) for axis in axes]
    site.require_that(len(set(axes)) == len(axes), "it repeats an axis")
    firsts: list[Dim] = [0] * len(shape)
    strides, counts = [1] * len(shape), list(shape)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        step = max(-_ENDLESS, min(step, _ENDLESS))
        first, counts[axis] = _slice_axis(shape[axis], start, end, step)
        # An empty slice may start past the end, and one element needs no step.
        firsts[axis] = 0 if counts[axis] == 0 else first
        strides[axis] = 1 if counts[axis] in (0, 1) else step
    return anchors.Slice(tuple(firsts), tuple(strides)), counts


def _slice(site: Site) -> Tensor:
    x = site.input(0)
    movement, shape = sliced(site, x.shape)
    return site.move(movement, [x], shape)


def part_of(site: Site, x: Tensor, axis: int, start: Dim, count: Dim) -> Tensor:
    """Add a slice along one axis."""
    movement = anchors.Slice(tuple(start if i == axis else 0 for i in range(x.rank)), (1,) * x.rank)
    return site.move(movement, [x], (*x.shape[:axis], count, *x.shape[axis + 1 :]))


def _split(site: Site) -> Sequence[Tensor]:
    x, parts = site.input(0), len(site.node.outputs)
    axis = checked_axis(site.attribute("axis", 0), x.rank)
    extent, counts = x.shape[axis], site.sizes(1, "split")
    if not counts:
        each = ceil_div(extent, parts) if site.attribute("num_outputs") else extent // parts
        counts = [each] * parts
        if site.attribute("num_outputs"):
            counts[-1] = extent - each * (parts - 1)
    site.require_equal(len(counts), parts, "it does not give a size for each output")
    site.require_equal(sum(counts), extent, "its sizes do not add up to its axis")
    for count in counts:
        site.require(count, "one of its sizes is negative")
    return [part_of(site, x, axis, sum(counts[:i]), count) for i, count in enumerate(counts)]


def _concat_extent(inputs: Sequence[Tensor], sure: Sequence[Tensor], other: int) -> Dim:
    """Return the size of the `other` axis: that of the first input with elements, if any has."""
    extents = [x.shape[other] for x in sure or inputs]
    if sure or len(set(extents)) == 1:
        return next((n for n in extents if isinstance(n, int)), extents[0])
    result = extents[0]
    for x in reversed(inputs):
        result += is_positive(product(x.shape)) * (x.shape[other] - result)
    return maximum(result, 0)


def _concat(site: Site) -> Tensor:
    """ORT skips an empty input, whatever its other sizes.

    It still adds that input's size to the axis, and leaves any such elements unwritten. We refuse
    that run.
    """
    inputs = site.inputs([site.input(0).dtype])
    axis = checked_axis(site.attribute("axis"), inputs[0].rank)
    site.require_that(len({x.rank for x in inputs}) == 1, "its inputs differ in rank")
    # An input that adds to the axis must fit, so its sizes are the output's.
    sure = [x for x in inputs if is_nonnegative(x.shape[axis] - 1)]
    cache, name = site.values.kv_cache, site.values.graph.name(site.node.outputs[0])
    if not sure and cache and name in cache.presents:
        sure = inputs[-1:]  # a step has new tokens, and only its cache may be empty
    shape = [
        sum(x.shape[axis] for x in inputs) if i == axis else _concat_extent(inputs, sure, i)
        for i in range(inputs[0].rank)
    ]
    for x in inputs:
        for i, (extent, size) in enumerate(zip(x.shape, shape, strict=True)):
            if i != axis and extent != size:
                room = product((*shape[:axis], x.shape[axis], *shape[axis + 1 :]))
                misfit = minimum(distance(extent, size), room + product(x.shape))
                site.require(-minimum(misfit, x.shape[axis]), "its inputs differ in shape")
                if is_nonnegative(x.shape[axis] - 1):
                    site.equal_sizes.append((size, extent))
    if sure:  # ORT takes the first input's sizes instead if every input is empty
        for i, (extent, size) in enumerate(zip(inputs[0].shape, shape, strict=True)):
            if i != axis and extent != size:
                misfit = minimum(distance(extent, size), 1 - is_positive(product(shape)))
                site.require(-misfit, "its inputs differ in shape")
    parts = []
    for x in inputs:  # sizes that are equal in every run must also have one formula
        wanted = (*shape[:axis], x.shape[axis], *shape[axis + 1 :])
        parts.append(x if x.shape == wanted else site.whole(x, wanted))
    if len(filled := [x for x in parts if x.shape[axis] != 0]) == 1:
        site.depend_on(*inputs)
        return site.reshape(filled[0], shape)  # as transformers starts a cache: no copy
    return site.move(anchors.Concat(axis), parts, shape)


def _expand(site: Site) -> Tensor:
    x, wanted = site.input(0), tuple(site.sizes(1, "shape") or ())
    for extent in wanted:
        site.require(extent, "its shape has a negative size")
    return site.move(anchors.Expand(), [x], site.broadcast(x.shape, wanted))


def _constant_of_shape(site: Site) -> Tensor:
    fill, shape = site.attribute("value"), site.sizes(0, "shape") or []
    for extent in shape:
        site.require(extent, "its shape has a negative size")
    site.require_that(fill is None or fill.size == 1, "its value is not one number")
    data = np.zeros((), np.float32) if fill is None else fill.numpy().reshape(())
    return site.move(anchors.Expand(), [Tensor.of(data)], shape)


def _shuffle_blocks(site: Site) -> Tensor:
    x, block = site.input(0, None, 4), site.attribute("blocksize", 0)
    site.require_that(block > 0 and x.rank == 4, "it needs four axes and a block size")
    n, c, h, w = x.shape
    by_channel = site.attribute("mode", "DCR") == "CRD"
    if site.node.op_type == "SpaceToDepth":
        split = [n, c, h // block, block, w // block, block]
        order = [0, 1, 3, 5, 2, 4] if by_channel else [0, 3, 5, 1, 2, 4]
        shape = [n, c * block**2, h // block, w // block]
    else:
        depth = c // block**2
        split = [n, depth, block, block, h, w] if by_channel else [n, block, block, depth, h, w]
        order = [0, 1, 4, 2, 5, 3] if by_channel else [0, 3, 4, 1, 5, 2]
        shape = [n, depth, h * block, w * block]
    site.require_equal(product(shape), product(x.shape), "its block size does not divide its input")
    return site.reshape(site.transpose(site.reshape(x, split), order), shape)


TRANSLATORS: dict[str, Translator] = {
    **dict.fromkeys(["Reshape", "Flatten", "Squeeze", "Unsqueeze"], _reshape),
    **dict.fromkeys(["DepthToSpace", "SpaceToDepth"], _shuffle_blocks),
    "Transpose": _transpose,
    "Slice": _slice,
    "Split": _split,
    "Concat": _concat,
    "Expand": _expand,
    "ConstantOfShape": _constant_of_shape,
}
