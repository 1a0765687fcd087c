"""Lower the operators that only move data. Most become views, and launch nothing."""

from __future__ import annotations

from dataclasses import replace

from onnxopt.custom_ops.ir import ops
from onnxopt.custom_ops.lowering.context import Context
from onnxopt.custom_ops.lowering.elementwise import copy
from onnxopt.custom_ops.lowering.placement import input_places
from onnxopt.custom_ops.lowering.views import View


def lower_movement(context: Context, op: ops.FusedOp, place: View | None) -> View:
    """Return where the output lies: at `place` if one is given, with the copies that takes."""
    if place and (wanted := input_places(op, place)):
        for tensor, target in zip(op.inputs, wanted, strict=True):
            if context.view(tensor) != target:
                copy(context, context.view(tensor), target)
        return place
    view = _rearranged(context, op)
    return copy(context, view, place) if place else view


def _rearranged(context: Context, op: ops.FusedOp) -> View:
    x, shape = context.view(op.inputs[0]), op.output.shape
    match op.producer:
        case ops.Transpose(permutation):
            return x.transposed(permutation)
        case ops.Slice(starts, steps):
            return x.sliced(starts, steps, shape)
        case ops.Expand():
            return x.expanded(shape)
    if reshaped := x.reshaped(shape):
        return reshaped
    dense = View.allocate(x.dtype, shape, None)
    copy(context, x, replace(View.dense(dense.storage, x.dtype, x.shape), flipped=dense.flipped))
    return dense
