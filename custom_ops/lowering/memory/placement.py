"""Decide where each tensor is written, so that its readers need no copy.

The decision runs backwards. An output of the region, a part of a concatenation and the input of
a convolution each have a place where they are wanted, and that place passes up through reshapes
and transposes to the kernel that writes the tensor.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from onnxopt.custom_ops.ir import anchors
from onnxopt.custom_ops.ir.attention_ops import Attention, BatchedMatMul
from onnxopt.custom_ops.ir.expressions import axes_followed
from onnxopt.custom_ops.ir.ops import FusedOp, Region, movable_tensors
from onnxopt.custom_ops.ir.scatter_ops import ScatterIndex
from onnxopt.custom_ops.ir.sizes import Dim
from onnxopt.custom_ops.ir.tensor import Tensor
from onnxopt.custom_ops.lowering import registry
from onnxopt.custom_ops.lowering.layers import padding_of, padding_place
from onnxopt.custom_ops.lowering.memory.views import View


def place(region: Region, outputs: Mapping[Tensor, View]) -> dict[Tensor, View]:
    """Return the place of every tensor that a kernel writes, and of those that must be copied.

    A tensor that a fused kernel keeps on the chip gets one too, for the forms that are not fused.
    """
    parts = [part for op in region.ops for alone in op.unfused() for part in alone.parts()]
    accumulated = {side.output for op in region.ops for side in op.sums}
    accumulated |= {op.output for op in parts if isinstance(op.anchor, ScatterIndex)}
    numbers = {number.output for op in parts for number in op.preamble}
    paddings = numbers.intersection(map(padding_of, parts))
    natural, movable = _inherited_inner_axes(parts), movable_tensors(parts)
    places = dict(outputs)
    wanted_axes = _key_axes(region.ops)
    merged_heads = _merged_heads(region.ops)
    for op in reversed(parts):
        y = op.output
        if y in merged_heads:
            wanted_axes.setdefault(y, y.rank - 1)
        if isinstance(op.anchor, anchors.Range):
            places[y] = View.of_range()
        elif y not in places and y in paddings:
            places[y] = padding_place(y.dtype)
        elif y not in places and not op.is_view:
            places[y] = View.allocate(y.dtype, y.shape, wanted_axes.get(y, natural[y]))
        elif y not in places and y in wanted_axes and y in movable:
            places[y] = View.allocate(y.dtype, y.shape, wanted_axes[y])
            if not input_places(op, places[y]):
                del places[y]
        if y in accumulated:
            places[y] = replace(places[y], storage=replace(places[y].storage, zeroed=True))

        is_slice = isinstance(op.anchor, anchors.Slice)
        inner_axis = wanted_axes.get(y) if is_slice else registry.inner_axis(op)
        if inner_axis is not None:
            wanted_axes.setdefault(op.inputs[0], inner_axis)
        elif y in places and (wanted_places := input_places(op, places[y])):
            for x, wanted in zip(op.inputs, wanted_places, strict=True):
                if x in movable:
                    places.setdefault(x, wanted)
    return places


def input_places(op: FusedOp, place: View) -> list[View] | None:
    """Return where a movement's inputs lie if its output lies at `place`, where that follows."""
    match op.anchor:
        case anchors.Transpose(permutation):
            return [place.transposed([permutation.index(i) for i in range(len(permutation))])]
        case anchors.Reshape():
            before = place.reshaped(op.inputs[0].shape)
            return [before] if before else None
        case anchors.Concat(axis):
            parts = []
            start: Dim = 0
            for tensor in op.inputs:
                starts = tuple(start if i == axis else 0 for i in range(tensor.rank))
                shape = (*place.shape[:axis], tensor.shape[axis], *place.shape[axis + 1 :])
                parts.append(place.sliced(starts, [1] * tensor.rank, shape))
                start = start + tensor.shape[axis]
            return parts
    return None


def _key_axes(operators: Sequence[FusedOp]) -> dict[Tensor, int]:
    """Return the axis of each attention bias that follows the keys, along which it is loaded."""
    axes = {}
    for op in operators:
        for scores in op.anchor.scores if isinstance(op.anchor, Attention) else ():
            keys = scores.output.rank - 1
            for load in scores.loads:
                for axis, index in enumerate(load.indices or ()):
                    if keys in axes_followed([index]):
                        axes[load.tensor] = axis
    return {x: axis for x, axis in axes.items() if axis != x.rank - 1}


def _merged_heads(operators: Sequence[FusedOp]) -> set[Tensor]:
    """Return the reshapes of batched MatMuls, whose kernels can write them with no copy."""
    stacks: set[Tensor] = set()
    for op in operators:
        is_view = (
            isinstance(op.anchor, anchors.Reshape | anchors.Transpose) and op.inputs[0] in stacks
        )
        if is_view or isinstance(op.anchor, BatchedMatMul):
            stacks.add(op.output)
    reshapes = (op.output for op in operators if isinstance(op.anchor, anchors.Reshape))
    return {y for y in reshapes if y in stacks and y.rank}


def _inherited_inner_axes(parts: Sequence[FusedOp]) -> dict[Tensor, int | None]:
    """Return the innermost axis of each tensor that no reader wants elsewhere: its source's."""
    inner_axes: dict[Tensor, int | None] = {}
    for op in parts:
        alike = [inner_axes.get(tensor) for tensor in op.reads if tensor.rank == op.output.rank]
        inner_axis = next(
            (
                inner_axis
                for inner_axis in (registry.inner_axis(op), *alike)
                if inner_axis is not None
            ),
            None,
        )
        if isinstance(op.anchor, anchors.Transpose) and inner_axis is not None:
            inner_axis = op.anchor.permutation.index(inner_axis)
        elif isinstance(op.anchor, anchors.Reshape) and op.inputs[0].shape != op.output.shape:
            inner_axis = None
        inner_axes.update((stage.output, inner_axis) for stage in op.stages)
    return inner_axes
