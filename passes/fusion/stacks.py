"""Let batched MatMuls ignore how their batch axes are grouped.

Exporters merge the batch with the heads for a MatMul, and split them again. Where the heads are a
strided view, each such reshape would be a copy. A kernel just counts through the matrices, so it
reads its operands from before those reshapes, and writes its output in the shape after them.
So grouped heads, whose keys and values are repeated by an Expand and a Reshape, are views too.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import replace

from onnxopt.custom_ops.ir import anchors
from onnxopt.custom_ops.ir.attention_ops import BatchedMatMul, is_whole_stack
from onnxopt.custom_ops.ir.expressions import Load
from onnxopt.custom_ops.ir.ops import FusedOp, Region, Stage
from onnxopt.custom_ops.ir.sizes import Shape
from onnxopt.custom_ops.ir.tensor import Tensor
from onnxopt.passes.fusion.rewriting import (
    Rewriter,
    depends_on_position,
    is_pointwise,
    movement,
    replacing,
    stages_on,
    whole,
)


def regroup_stacks(region: Region) -> Region:
    """Return the region without such reshapes."""
    rewriter = Rewriter(region)
    # For each tensor of a run of views that has changed the batch axes, those that it began with.
    began: dict[Tensor, Shape] = {}

    def ungrouped(op: FusedOp) -> FusedOp:
        if not isinstance(op.anchor, BatchedMatMul):
            return op
        return _from_before_reshapes(op.with_nested(ungrouped), began, rewriter)

    for op in map(ungrouped, _with_rows_kept(region)):
        matmul = rewriter.exclusive_producer(op.inputs[0]) if regroups(op) else None
        if matmul and _may_regroup(matmul):
            rewriter.remove(matmul)
            renamed = Stage(op.output, Load(matmul.output), exact=True)
            op = replacing([matmul, op], replace(matmul, stages=(*matmul.stages, renamed)))
        elif regroups(op) or _swaps(op):
            (x,) = op.inputs
            batch = began.get(x, x.shape[:-2])
            if batch != op.output.shape[:-2]:
                began[op.output] = batch
            elif x in began:  # the run ends with the axes that it began with
                op = replace(_shortcut(op, rewriter), stages=op.stages)
        rewriter.add(op)
    return rewriter.finish()


def _with_rows_kept(region: Region) -> Iterator[FusedOp]:
    """Yield the operators. Where a reshape of an Expand must keep the rows, let it say so.

    Their two formulas may differ, and yet be equal in every run that has elements and succeeds.
    """
    for op in region.ops:
        source = region.producers.get(op.inputs[0]) if _keeps_rows(op) else None
        if source and isinstance(source.anchor, anchors.Expand) and not regroups(op):
            view = whole(source.output, (*source.output.shape[:-2], *op.output.shape[-2:]))
            yield view
            op = replace(op, inputs=(view.output,))
        yield op


def _keeps_rows(op: FusedOp) -> bool:
    if not isinstance(op.anchor, anchors.Reshape):
        return False
    (x,), y = op.inputs, op.output
    return min(x.rank, y.rank) > 2 and is_whole_stack(x, y) and x.shape[-1] == y.shape[-1]


def regroups(op: FusedOp) -> bool:
    """Tell whether an operator is a reshape that keeps the last two axes."""
    if not isinstance(op.anchor, anchors.Reshape):
        return False
    return op.output.rank >= 2 and op.inputs[0].shape[-2:] == op.output.shape[-2:]


def _swap_order(rank: int) -> tuple[int, ...]:
    return (*range(rank - 2), rank - 1, rank - 2)


def _swaps(op: FusedOp) -> bool:
    """Tell whether an operator transposes the last two axes alone."""
    order = op.anchor.permutation if isinstance(op.anchor, anchors.Transpose) else None
    return order == _swap_order(op.output.rank)


def _shortcut(op: FusedOp | None, rewriter: Rewriter) -> FusedOp:
    """Return one view for a run of such reshapes and transposes that ends with `op`.

    Its leading axes are those from before the run.
    """
    views: list[FusedOp] = []
    while op and (regroups(op) or _swaps(op)):
        views.insert(0, op)
        op = rewriter.producer(op.inputs[0])
    (x,) = views[0].inputs
    order = _swap_order(x.rank) if sum(map(_swaps, views)) % 2 else tuple(range(x.rank))
    shape = tuple(x.shape[axis] for axis in order)
    return replacing(views, movement(anchors.Transpose(order), shape, x))


def _from_before_reshapes(
    matmul: FusedOp, regrouped: Container[Tensor], rewriter: Rewriter
) -> FusedOp:
    """Return the MatMul of what its operands are views of, and add the new views."""
    inputs = list(matmul.inputs)
    for position, x in enumerate(matmul.inputs[:2]):
        scaling = _scaling(x, rewriter)
        source = scaling.reads[0] if scaling else x
        if source not in regrouped:
            continue
        view = _shortcut(rewriter.producer(source), rewriter)
        if (stack := _whole_stack(view.output, source, matmul.output)) is None:
            continue
        new = [view]
        if stack != view.output.shape:
            new.append(movement(anchors.Expand(), stack, view.output))
        if scaling:
            stages = stages_on(scaling, {source: new[-1].output}, stack)
            new.append(replace(scaling, stages=stages))
        rewriter.add(*new)
        inputs[position] = new[-1].output
    return replace(matmul, inputs=tuple(inputs))


def _scaling(x: Tensor, rewriter: Rewriter) -> FusedOp | None:
    """Return the producer of `x`, if it computes that from one such tensor and from numbers."""
    op = rewriter.exclusive_producer(x)
    is_plain = op and is_pointwise(op) and [y.shape for y in op.side_inputs] == [x.shape]
    return op if op and is_plain and op.reads else None


def _whole_stack(before: Tensor, after: Tensor, output: Tensor) -> Shape | None:
    """Return the shape in which `before` has a matrix for each of the output's, as `after` does.

    A first axis that the regrouping keeps may still be broadcast, as a dynamic batch may be.
    """
    if is_whole_stack(after, output):
        return before.shape
    keeps_batch = before.rank > 2 and before.shape[0] == after.shape[0]
    is_alike = after.rank == output.rank and after.shape[1:-2] == output.shape[1:-2]
    return (output.shape[0], *before.shape[1:]) if keeps_batch and is_alike else None


def _may_regroup(op: FusedOp) -> bool:
    """Tell whether it is a batched MatMul in which nothing depends on the batch axes."""
    if not isinstance(op.anchor, BatchedMatMul):
        return False
    is_alike = all(x.rank <= 2 for x in op.side_inputs)
    is_whole = all(is_whole_stack(x, op.output) for x in op.inputs[:2])
    return is_alike and is_whole and not depends_on_position(op)
