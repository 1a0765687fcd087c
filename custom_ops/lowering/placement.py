"""Decide where each tensor is written, so that its readers need no copy.

The decision runs backwards. An output of the region, a part of a concatenation and the input of
a convolution each have a place where they are wanted, and that wish passes up through reshapes
and transposes to the kernel that writes the tensor.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from onnxopt.custom_ops.ir import ops
from onnxopt.custom_ops.ir.ops import FusedOp, Region
from onnxopt.custom_ops.ir.sizes import Dim
from onnxopt.custom_ops.ir.tensor import Tensor
from onnxopt.custom_ops.lowering.views import View


def place(region: Region, outputs: Mapping[Tensor, View]) -> dict[Tensor, View]:
    """Return the place of every tensor that a kernel writes, and of those that must be copied."""
    lanes = _natural_lanes(region)
    movable: set[Tensor] = set()  # a kernel writes it, or what it is a rearrangement of
    for op in region.ops:
        rearranges = isinstance(op.producer, ops.Reshape | ops.Transpose)
        if not is_view(op) or (rearranges and op.inputs[0] in movable):
            movable.add(op.output)

    places = dict(outputs)
    for op in reversed(region.ops):
        output = op.output
        if output not in places and not is_view(op):
            places[output] = View.allocate(output.dtype, output.shape, lanes[output])
        for tensor, wish in _wishes(op, places.get(output)):
            if tensor in movable:
                places.setdefault(tensor, wish)
    return places


def is_view(op: FusedOp) -> bool:
    """Tell whether `op` only looks at its input in another way."""
    return isinstance(op.producer, ops.Movement) and not isinstance(op.producer, ops.Concat)


def input_places(op: FusedOp, place: View) -> list[View] | None:
    """Return where a movement's inputs lie if its output lies at `place`, where that follows."""
    match op.producer:
        case ops.Transpose(permutation):
            return [place.transposed([permutation.index(i) for i in range(len(permutation))])]
        case ops.Reshape():
            before = place.reshaped(op.inputs[0].shape)
            return [before] if before else None
        case ops.Concat(axis):
            parts = []
            start: Dim = 0
            for tensor in op.inputs:
                starts = tuple(start if i == axis else 0 for i in range(tensor.rank))
                shape = (*place.shape[:axis], tensor.shape[axis], *place.shape[axis + 1 :])
                parts.append(place.sliced(starts, [1] * tensor.rank, shape))
                start = start + tensor.shape[axis]
            return parts
    return None


def _wishes(op: FusedOp, place: View | None) -> Iterator[tuple[Tensor, View]]:
    lane = _own_lane(op)
    if lane is not None:
        x = op.inputs[0]
        yield x, View.allocate(x.dtype, x.shape, lane)
    elif place and (places := input_places(op, place)):
        yield from zip(op.inputs, places, strict=True)


def _own_lane(op: FusedOp) -> int | None:
    """Return the axis that the kernel of `op` wants innermost, in its input and its output."""
    if isinstance(op.producer, ops.Convolution | ops.Pool):
        return 1
    return op.output.rank - 1 if isinstance(op.producer, ops.MatrixProduct) else None


def _natural_lanes(region: Region) -> dict[Tensor, int | None]:
    """Return the innermost axis of each tensor that nothing wishes elsewhere: its source's."""
    lanes: dict[Tensor, int | None] = {}
    for op in region.ops:
        alike = [lanes.get(tensor) for tensor in op.reads if tensor.rank == op.output.rank]
        lane = next((lane for lane in (_own_lane(op), *alike) if lane is not None), None)
        if isinstance(op.producer, ops.Transpose) and lane is not None:
            lane = op.producer.permutation.index(lane)
        elif isinstance(op.producer, ops.Reshape) and op.inputs[0].shape != op.output.shape:
            lane = None
        lanes[op.output] = lane
    return lanes
