"""Two small products in a row, on one pixel for each image."""

from __future__ import annotations

from onnxopt.custom_ops.ir.ops import Composite, FusedOp
from onnxopt.custom_ops.ir.sizes import Hint, ceil_div, power_of_two, round_up
from onnxopt.custom_ops.lowering.context import Context
from onnxopt.custom_ops.lowering.draft import Draft, Function
from onnxopt.custom_ops.lowering.layers import Layer, LayerRecord, convolution_of, is_pointwise
from onnxopt.custom_ops.lowering.per_kernel.conv import takes_prologues
from onnxopt.custom_ops.lowering.schedules import Schedule
from onnxopt.custom_ops.lowering.weights import fits_int8

_MOST_HIDDEN = 256


class ConvChain(LayerRecord):
    name = "conv_chain"
    enough_blocks = 8
    needs_tensor_cores = True

    def __init__(self, context: Context, op: FusedOp) -> None:
        super().__init__(context, op)
        assert isinstance(op.producer, Composite)
        self._first_op, self._first = op.producer.first, Layer.of(context, op.producer.first)
        self._hidden = max(32, power_of_two(self._first.weights.columns))

    @classmethod
    def takes(cls, op: FusedOp) -> bool:
        if not isinstance(op.producer, Composite) or op.sums or op.prologues:
            return False
        first = op.producer.first
        a, b = convolution_of(first), convolution_of(op)
        others = [extent for axis, extent in enumerate(op.output.shape) if axis != cls.lane(op)]
        return (
            a is not None
            and b is not None
            and op.feeds_its_producer
            and not isinstance(first.producer, Composite)
            and not first.side_outputs
            and takes_prologues(first)
            and cls.lane(first) == cls.lane(op)
            and all(is_pointwise(conv) and conv.groups == 1 for conv in (a, b))
            and set(others[1:]) <= {1}
            and len(a.weights) <= _MOST_HIDDEN
            and fits_int8(b)
        )

    def _schedule(self, hint: Hint) -> Schedule:
        depth = min(256, max(32, power_of_two(self._first.depth)), 16384 // self._hidden)
        rows = min(4, power_of_two(self._first.pixels(hint)))
        return Schedule(self.name, rows, 64, depth, 4, 3)

    def default(self, hint: Hint) -> Schedule | None:
        return self._schedule(hint)

    def candidates(self, hint: Hint) -> list[Schedule]:
        return [self._schedule(hint)]

    def draft(self, schedule: Schedule) -> Draft:
        first, second, hidden = self._first, self.layer, self._hidden
        reach, rows = round_up(second.grouping.columns, schedule.columns), first.sliding.pixels
        members = second.for_tensor_cores(reach, hidden)
        return Draft(
            {
                "layer": first.for_tensor_cores(hidden, schedule.depth),
                "second": {n: members[n] for n in ("weights", "bias", "COLUMNS", "WEIGHT_PITCH")},
                "row_count": rows,
                "HIDDEN": hidden,
                **schedule.tile,
            },
            {
                **first.prologue(schedule.depth),
                "MIDDLE": Function(self._first_op, first.tiling(hidden)),
                "EPILOGUE": Function(self.op, second.tiling(reach)),
            },
            ceil_div(rows, schedule.rows) * (reach // schedule.columns),
            rows,
            schedule.warps,
            schedule.pipelining,
        )
