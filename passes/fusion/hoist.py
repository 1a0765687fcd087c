"""Let an epilogue reach the kernels that lie beyond transposes, reshapes and concatenations.

A channels-last model transposes a convolution's result before it adds a bias or applies an
activation. That work is done in the convolution's own shape instead, on side inputs that are seen
through the opposite views, and the views then apply to its result. After a Concat it is done on
each part.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from onnxopt.custom_ops.ir import anchors
from onnxopt.custom_ops.ir.expressions import Load
from onnxopt.custom_ops.ir.ops import FusedOp, Region, Stage
from onnxopt.custom_ops.ir.sizes import Dim, Shape, product
from onnxopt.custom_ops.ir.tensor import Tensor
from onnxopt.passes.fusion.rewriting import (
    MAX_STAGES,
    Rewriter,
    is_pointwise,
    movement,
    replacing,
    stages_on,
    with_changed_stages,
    with_loads_from,
)

_MAX_PARTS = 16  # of a Concat; each takes its own copy of the work


def hoist(region: Region) -> Region:
    """Return the region with such epilogues merged into their kernels."""
    rewriter, pending = Rewriter(region), list(reversed(region.ops))
    while pending:
        op = pending.pop()
        chains = [_chain(x, rewriter) for x in op.reads if is_pointwise(op)]
        # Only a decoder's elementwise operators share launches, so only there are parts free.
        narrower = (c for c in chains if region.extends_a_cache and _can_widen(c, op, rewriter))
        if chain := next((chain for chain in chains if _can_merge(chain, op)), None):
            rewriter.remove(*chain)
            if isinstance(chain[0].anchor, anchors.Concat):  # each part may go on to its own kernel
                pending += reversed(_merged(chain, op))
            else:
                rewriter.add(*_merged(chain, op))
        elif chain := next(narrower, None):
            rewriter.remove(*chain)
            *before, wide = _widened(chain[0], op.output.shape)
            replacements = {chain[0].output: wide.output}
            reader = with_changed_stages(op, partial(_loading_from, replacements=replacements))
            pending += [reader, replacing(chain, wide), *reversed(before)]
        else:
            rewriter.add(op)
    return rewriter.finish()


def interleave(region: Region) -> Region:
    """Where a reshape gives each part of a Concat an index of its own, join along that axis.

    That is how a channel shuffle starts. Each part can then be written to its shuffled place.
    """
    rewriter = Rewriter(region)
    concats: dict[Tensor, FusedOp] = {}  # by their outputs, and by the sole reshapes of those
    for op in region.ops:
        is_sole = isinstance(op.anchor, anchors.Reshape) and rewriter.has_one_use(op.inputs[0])
        concat = concats.get(op.inputs[0]) if is_sole else None
        if concat and _is_stacked(concat, op.output.shape):
            chain = _chain(op.inputs[0], rewriter)
            assert isinstance(concat.anchor, anchors.Concat)
            axis, shape = concat.anchor.axis, concat.inputs[0].shape
            stacked = (*shape[:axis], 1, *shape[axis:])
            parts = [movement(anchors.Reshape(), stacked, x) for x in concat.inputs]
            rewriter.remove(*chain)
            rewriter.add(*parts)
            inputs = tuple(part.output for part in parts)
            op = replacing([*chain, op], replace(concat, inputs=inputs, stages=op.stages))
        if head := op if isinstance(op.anchor, anchors.Concat) else concat:
            concats[op.output] = head
        rewriter.add(op)
    return rewriter.finish()


def sink_past_views(chain: Sequence[FusedOp]) -> list[FusedOp]:
    """Move a pointwise operator past the views that follow it. They then apply to what it reads."""
    op, *views = chain
    if not views:
        return [op]
    result, replacements, y = [], {}, chain[-1].output
    for x in op.side_inputs:
        result.append(movement(anchors.Expand(), op.output.shape, x))
        for view in views:
            assert view.anchor
            result.append(movement(view.anchor, view.output.shape, result[-1].output))
        replacements[x] = result[-1].output
    *earlier, last = stages_on(op, replacements, y.shape)
    return [*result, replacing(chain, FusedOp(None, (), (*earlier, replace(last, output=y))))]


def _is_stacked(concat: FusedOp, shape: Shape) -> bool:
    assert isinstance(concat.anchor, anchors.Concat)
    axis, part = concat.anchor.axis, concat.inputs[0].shape
    stacked = (*part[:axis], len(concat.inputs), *part[axis:])
    return shape == stacked and all(x.shape == part for x in concat.inputs)


def _chain(x: Tensor, rewriter: Rewriter) -> list[FusedOp]:
    """Return a kernel or a Concat and the views from it to `x`, if nothing else uses any."""
    chain: list[FusedOp] = []
    while op := rewriter.exclusive_producer(x):
        chain.insert(0, op)
        if not isinstance(op.anchor, anchors.Transpose | anchors.Reshape):
            return [] if op.is_view else chain
        x = op.inputs[0]
    return []


def _side_inputs(op: FusedOp, main: Tensor) -> list[Tensor]:
    return [x for x in op.side_inputs if x is not main]


def _can_merge(chain: Sequence[FusedOp], op: FusedOp) -> bool:
    if not chain or chain[-1].output.shape != op.output.shape:
        return False
    head = chain[0]
    # Any other reshape of a side input may take a copy.
    keeps_axes = all(
        isinstance(view.anchor, anchors.Transpose) or _axes(view.inputs[0]) == _axes(view.output)
        for view in chain[1:]
    )
    # The rows of a MatMul and of its residual are one run, which any reshape can merge.
    keeps_axes |= isinstance(head.anchor, anchors.MatMul) and all(
        isinstance(view.anchor, anchors.Reshape)
        and view.output.shape[-1:] == head.output.shape[-1:]
        for view in chain[1:]
    )
    # A constant for each channel can be split into heads, say.
    sides = _side_inputs(op, chain[-1].output)
    keeps_axes |= all(x.data is not None for x in sides) and all(map(_merges_axes, chain[1:]))
    fits = len(head.stages) + len(op.stages) <= MAX_STAGES and len(head.inputs) <= _MAX_PARTS
    return fits and (keeps_axes or not sides)


def _can_widen(chain: Sequence[FusedOp], op: FusedOp, rewriter: Rewriter) -> bool:
    """Tell whether `op` broadcasts a Concat of views, or a part of one, along dynamic axes alone.

    A rotary embedding does, since ORT accepts a 1 for either size of its positions.
    """
    if len(chain) != 1 or chain[0].output.rank != op.output.rank:
        return False
    (head,), sizes = chain, enumerate(zip(chain[0].output.shape, op.output.shape, strict=True))
    axes = {axis: pair for axis, pair in sizes if pair[0] != pair[1]}
    if not axes or any(isinstance(size, int) for pair in axes.values() for size in pair):
        return False
    if not isinstance(head.anchor, anchors.Concat):
        return is_pointwise(head)
    producers = filter(None, map(rewriter.producer, head.inputs))
    return head.anchor.axis not in axes and all(p.is_view or not p.anchor for p in producers)


def _widened(op: FusedOp, shape: Shape) -> list[FusedOp]:
    """Return operators whose last gives the output of `op`, broadcast to `shape`."""
    if not isinstance(op.anchor, anchors.Concat):
        return [FusedOp(None, (), stages_on(op, {}, shape))]
    axis, copies = op.anchor.axis, []
    for x in op.inputs:
        part = Tensor(x.dtype, (*shape[:axis], x.shape[axis], *shape[axis + 1 :]))
        copies.append(FusedOp(None, (), (Stage(part, Load(x), exact=True),)))
    return [*copies, movement(op.anchor, shape, *(copy.output for copy in copies))]


def _loading_from(stage: Stage, replacements: dict[Tensor, Tensor]) -> Stage:
    expression = with_loads_from(stage.expression, replacements)
    return Stage(stage.output, expression, exact=stage.exact)


def _merges_axes(view: FusedOp) -> bool:
    """Tell whether a view splits no axis, so that its opposite is a view of any layout."""

    def boundaries(x: Tensor) -> set[Dim]:
        return {product(x.shape[axis:]) for axis in range(x.rank + 1)}

    is_transpose = isinstance(view.anchor, anchors.Transpose)
    return is_transpose or boundaries(view.output) <= boundaries(view.inputs[0])


def _axes(tensor: Tensor) -> Shape:
    return tuple(extent for extent in tensor.shape if extent != 1)


def _merged(chain: Sequence[FusedOp], op: FusedOp) -> list[FusedOp]:
    head, *views = chain
    main, result = chain[-1].output, []
    sides = {}  # each side input, in the head's shape
    for side in _side_inputs(op, main):
        result.append(movement(anchors.Expand(), op.output.shape, side))
        for view in reversed(views):
            result.append(movement(_opposite(view), view.inputs[0].shape, result[-1].output))
        sides[side] = result[-1].output

    if isinstance(head.anchor, anchors.Concat):
        result += _on_each_part(head, op, main, sides)
    else:
        stages = stages_on(op, {main: head.output, **sides}, head.output.shape)
        result.append(replace(head, stages=(*head.stages, *stages)))
    result[-1] = replacing([*chain, op], result[-1])
    for view in views:
        assert view.anchor
        result.append(movement(view.anchor, view.output.shape, result[-1].output))
    *earlier, last = result[-1].stages
    result[-1] = replace(result[-1], stages=(*earlier, replace(last, output=op.output)))
    return result


def _on_each_part(
    concat: FusedOp, op: FusedOp, main: Tensor, sides: dict[Tensor, Tensor]
) -> list[FusedOp]:
    """Return `op` for each input of a Concat, and last the Concat of their outputs."""
    assert isinstance(concat.anchor, anchors.Concat)
    result, parts = [], []
    start: Dim = 0
    for x in concat.inputs:
        starts = tuple(start if axis == concat.anchor.axis else 0 for axis in range(x.rank))
        replacements = {main: x}
        for side, whole in sides.items():
            result.append(movement(anchors.Slice(starts, (1,) * x.rank), x.shape, whole))
            replacements[side] = result[-1].output
        result.append(FusedOp(None, (), stages_on(op, replacements, x.shape)))
        parts.append(result[-1].output)
        start += x.shape[concat.anchor.axis]
    return [*result, movement(concat.anchor, concat.output.shape, *parts)]


def _opposite(view: FusedOp) -> anchors.Movement:
    if not isinstance(view.anchor, anchors.Transpose):
        return anchors.Reshape()
    order = view.anchor.permutation
    return anchors.Transpose(tuple(map(order.index, range(len(order)))))
