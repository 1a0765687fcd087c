"""Float convolutions and MatMuls, on tensor cores or direct.

The two kernels sum in different orders, so a layer gets the same one at every size, and no tile
changes that order.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from onnxopt.custom_ops.ir.float_ops import FloatConvolution, FloatMatMul
from onnxopt.custom_ops.ir.ops import FusedOp
from onnxopt.custom_ops.ir.sizes import Dim, Hint, ceil_div, power_of_two, product, round_up
from onnxopt.custom_ops.ir.tensor import Array
from onnxopt.custom_ops.lowering.context import Context, at_least_one
from onnxopt.custom_ops.lowering.emission.draft import Draft, Member, Members, Tiling
from onnxopt.custom_ops.lowering.emission.plan_builder import Integer, Pointer
from onnxopt.custom_ops.lowering.horizontal_fusion import Siblings, can_run_siblings
from onnxopt.custom_ops.lowering.kernel_record import KernelRecord
from onnxopt.custom_ops.lowering.memory.views import View
from onnxopt.custom_ops.lowering.tiling.gemm_tiles import FEW_ROWS, MIN_BLOCKS
from onnxopt.custom_ops.lowering.tiling.schedules import Schedule
from onnxopt.custom_ops.lowering.windows import Sliding

_STEP = 32  # of the reduction on tensor cores
_FEW_ROWS_STAGES = 6  # estimated: they keep enough weights in flight, as the step must stay short
_NARROWEST = 16  # of their tiles
# Elements of the direct kernel's tile: 32 accumulators a thread, or 8 where each has its own load.
_DENSE_TILE, _GROUPED_TILE = 4096, 1024


def _convolution(op: FusedOp) -> FloatConvolution:
    assert isinstance(op.anchor, FloatConvolution)
    return op.anchor


class FloatLayerRecord(KernelRecord):
    """What the two records have in common."""

    def __init__(self, context: Context, op: FusedOp) -> None:
        super().__init__(context, op)
        self._siblings = Siblings(op)
        self._conv = conv = _convolution(self._siblings.merged)
        self._columns, self._channels = conv.weights.shape[:2]
        self._taps = math.prod(conv.window.kernel)
        x, size = context.view(op.inputs[0]), op.output.shape[2:]
        self._channel_stride = (
            x.strides[self.inner_axis(op)] if x.shape[self.inner_axis(op)] != 1 else 1
        )
        if isinstance(conv, FloatMatMul):
            runs = x.runs([range(op.output.rank - 1)])
            assert runs
            (count,), (stride,) = runs  # it is a batch of one-pixel images
            x, size = replace(x, shape=(count, x.shape[-1], 1), strides=(stride, 1, 0)), (1,)
        self._sliding = Sliding(x, size, conv.window, conv.input_dilations)
        context.requirements.append(self._sliding.requirement)

    @classmethod
    def takes(cls, op: FusedOp) -> bool:
        return isinstance(op.anchor, FloatConvolution) and not op.splits

    @classmethod
    def inner_axis(cls, op: FusedOp) -> int:
        return op.output.rank - 1 if isinstance(op.anchor, FloatMatMul) else 1

    @classmethod
    def staging(cls, op: FusedOp, x: View) -> View | None:
        inner_axis = cls.inner_axis(op)
        if not isinstance(op.anchor, FloatMatMul):
            return None
        is_readable = x.runs([range(inner_axis)]) and (
            x.strides[inner_axis] == 1 or x.shape[inner_axis] == 1
        )
        return None if is_readable else View.allocate(x.dtype, x.shape, inner_axis)

    @classmethod
    def operations(cls, op: FusedOp) -> Dim:
        conv = _convolution(op)
        products = product(op.output.shape) * math.prod(conv.weights.shape[1:])
        return 2 * products // math.prod(conv.input_dilations)

    @classmethod
    def weight_bytes(cls, op: FusedOp) -> int:
        return _convolution(op).weights.nbytes

    @property
    def details(self) -> object:
        return str(self._conv)

    @property
    def _suits_tensor_cores(self) -> bool:
        groups, depth = self._conv.groups, self._taps * self._channels
        has_whole_tiles = groups == 1 or self._columns // groups % _NARROWEST == 0
        return bool(has_whole_tiles and depth >= _STEP // 2)

    @property
    def _filters(self) -> Array:
        """The [columns, taps * channels] weights."""
        return np.moveaxis(self._conv.weights, 1, -1).reshape(self._columns, -1)

    def _blocks(self, schedule: Schedule) -> Dim:
        row_tiles = ceil_div(self._sliding.pixels, schedule.rows)
        return row_tiles * ceil_div(self._columns, schedule.columns)

    def layer(self, packed: Array) -> dict[str, Member]:
        """Return the kernels' `layer`, for weights that are packed as one of them wants."""
        return {
            "x": Pointer.to(self._sliding.x),
            "weights": self.context.constant(packed),
            "window": self._sliding.arguments(1),
            "channel_stride": self._channel_stride,
            "CHANNELS": self._channels,  # of one group
            "COLUMNS": self._columns,
            "GROUPS": self._conv.groups,
            "TAPS": self._taps,
            "WEIGHT_PITCH": packed.shape[1],
        }

    def _draft(self, schedule: Schedule, arguments: Members) -> Draft:
        inner_axis = self.inner_axis(self.op)
        row_axes = tuple(axis for axis in range(self.op.output.rank) if axis != inner_axis)
        tiling = Tiling(row_axes, (inner_axis,), round_up(self._columns, schedule.columns))
        return Draft(
            arguments,
            self._siblings.epilogues(tiling),
            self._blocks(schedule),
            self._sliding.pixels,
        )


class FloatConv(FloatLayerRecord):
    name = "float_conv"
    min_blocks = MIN_BLOCKS

    @classmethod
    def takes(cls, op: FusedOp) -> bool:
        return super().takes(replace(op, siblings=())) and can_run_siblings(op)

    def _schedules(self, hint: Hint) -> list[Schedule]:
        """Return the tiles that fit the layer, the largest first."""
        groups = self._conv.groups
        widths = [
            n
            for n in (64, 32, _NARROWEST)
            if n <= self._siblings.widest
            if (n < 2 * self._columns if groups == 1 else self._columns // groups % n == 0)
        ]
        num_stages = 3 if self._taps * self._channels > 2 * _STEP else 2
        widths, rows = widths or [_NARROWEST], at_least_one(self._sliding.pixels, hint)
        if isinstance(self._conv, FloatMatMul) and rows <= FEW_ROWS:  # a warp for 8 columns or more
            stages = min(max(-(-self._channels // _STEP), 2), _FEW_ROWS_STAGES)
            return [Schedule(self.name, FEW_ROWS, n, _STEP, min(n // 8, 4), stages) for n in widths]
        tiles = itertools.product(widths, (128, 64))
        # A warp with more than 16 rows has no registers left for the split operands.
        return [Schedule(self.name, rows, n, _STEP, rows // 16, num_stages) for n, rows in tiles]

    def default(self, hint: Hint) -> Schedule | None:
        """The largest tile that fills the GPU, or else the smallest."""
        if not self._suits_tensor_cores:
            return None
        tiles = self._schedules(hint)
        filling = (s for s in tiles if at_least_one(self._blocks(s), hint) >= self.enough_blocks)
        return next(filling, tiles[-1])

    def candidates(self, hint: Hint) -> Iterable[Schedule]:
        return self._schedules(hint) if self._suits_tensor_cores else ()

    @functools.cached_property
    def _layer(self) -> dict[str, Member]:
        spare = -self._taps * self._channels % _STEP
        return self.layer(np.pad(self._filters, ((0, 0), (0, spare))))

    def draft(self, schedule: Schedule) -> Draft:
        depth = round_up(self._taps * self._channels, _STEP)
        arguments = {
            "layer": self._layer,
            # The compiler would unroll the whole loop if it knew where that ends.
            "loop_end": Integer(depth) if depth > 2 * _STEP else depth,
            "row_count": self._sliding.pixels,
            **schedule.tile,
        }
        return self._draft(schedule, arguments)


class FloatDirect(FloatLayerRecord):
    name = "float_direct"

    def default(self, hint: Hint) -> Schedule:
        # In a dense layer, a square tile uses each number that it loads most often.
        columns = min(power_of_two(self._columns), 64)
        elements = _DENSE_TILE if self._conv.groups == 1 else _GROUPED_TILE
        return Schedule(self.name, min(elements // columns, 128), columns, 1)

    def draft(self, schedule: Schedule) -> Draft:
        packed = np.pad(self._filters.T, ((0, 0), (0, -self._columns % schedule.columns)))
        arguments = {
            "layer": self.layer(packed),
            "row_count": self._sliding.pixels,
            "BLOCK_ROWS": schedule.rows,
            "BLOCK_COLUMNS": schedule.columns,
        }
        return self._draft(schedule, arguments)
