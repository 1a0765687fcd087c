"""Lower convolutions and matrix products to the tensor-core, depthwise or direct kernel."""

from __future__ import annotations

from dataclasses import replace
from itertools import chain

import numpy as np

from onnxopt.custom_ops.ir.ops import POINT, Convolution, FusedOp, MatrixProduct
from onnxopt.custom_ops.ir.sizes import Hint, ceil_div, evaluate, product, round_up
from onnxopt.custom_ops.lowering import schedules
from onnxopt.custom_ops.lowering.context import Context, Draft
from onnxopt.custom_ops.lowering.elementwise import relayout
from onnxopt.custom_ops.lowering.emitter import Tiling
from onnxopt.custom_ops.lowering.plan_builder import Integer, Pointer
from onnxopt.custom_ops.lowering.schedules import Schedule, Task
from onnxopt.custom_ops.lowering.views import VECTOR_BYTES, View, merge_axes, padded_extent
from onnxopt.custom_ops.lowering.weights import Weights
from onnxopt.custom_ops.lowering.wide_pixels import widen_pixels
from onnxopt.custom_ops.lowering.windows import Sliding, widened

_PADDING_SHAPE = (64, 256)  # a row for each of 64 pixels, as long as the deepest tile


def lower_convolution(context: Context, op: FusedOp, output: View) -> None:
    """Add the launches of a convolution or a matrix product."""
    layer = _Layer(context, op, output)
    context.requirements.append(layer.sliding.requirement)
    drafts = {"conv": layer.tensor_cores, "depthwise": layer.depthwise, "direct": layer.direct}
    context.launch_variants(
        layer.sliding.pixels, layer.task, lambda s: drafts[s.producer](s), op.stages, output
    )


class _Layer:
    def __init__(self, context: Context, op: FusedOp, output: View) -> None:
        conv = op.producer
        lane = 1
        if isinstance(conv, MatrixProduct):
            conv, lane = conv.convolution, op.output.rank - 1
        assert isinstance(conv, Convolution)
        self.context, self.op, self.lane = context, op, lane
        self.row_axes = tuple(axis for axis in range(op.output.rank) if axis != lane)
        conv, self.sliding = self._slide(conv, output)
        self.weights = Weights(conv, self.sliding.x.flipped)

    def _slide(self, conv: Convolution, output: View) -> tuple[Convolution, Sliding]:
        channels = conv.input_zero.size
        x = self.context.view(self.op.inputs[0])
        is_product = isinstance(self.op.producer, MatrixProduct)
        if not x.has_vectors(self.lane, padded_extent(channels)) or (
            is_product and not self._as_points(x)
        ):
            x = relayout(self.context, x, self.lane)
        window = conv.window
        is_pointwise = {*window.kernel, *window.strides, *conv.input_dilations} == {1}
        is_pointwise &= {*window.pads_before, *window.pads_after} == {0}
        if is_pointwise and (points := self._as_points(x)):
            return conv, Sliding(points, (1,), POINT, (1,))
        conv, x = widen_pixels(conv, x)
        return conv, Sliding(x, output.shape[2:], conv.window, conv.input_dilations)

    def _as_points(self, x: View) -> View | None:
        """Return `x` as a batch of one-pixel images, which spares the kernel its divisions."""
        runs = merge_axes(
            [x.shape[a] for a in self.row_axes], [x.strides[a] for a in self.row_axes]
        )
        if len(runs) > 1:
            return None
        count, stride = runs[0] if runs else (1, 0)
        return replace(x, shape=(count, x.shape[self.lane], 1), strides=(stride, 1, 0), lane=1)

    def task(self, hint: Hint) -> Task:
        weights, window = self.weights, self.sliding.window
        pixels = max(1, evaluate(self.sliding.pixels, hint))
        grouping = weights.grouping()
        has_residual = any(x.shape == self.op.output.shape for x in self.op.reads[1:])
        gemm = schedules.Gemm(
            pixels, grouping.columns, grouping.channels, weights.taps, grouping.groups, has_residual
        )
        useful = weights.group_channels * weights.columns / (grouping.channels * grouping.columns)
        useful /= grouping.groups
        direct = list(schedules.direct_candidates(weights.columns))
        has_one_zero = len(set(weights.input_zero.tolist())) == 1 or not self._has_border
        # Tensor cores multiply the zeros between merged groups too, and pad with one value.
        dense = (
            [gemm.default()] if has_one_zero and (useful >= 1 / 64 or weights.groups == 1) else []
        )
        if self._is_depthwise:
            height = max(1, evaluate(widened(self.sliding.output_size, 1, 2)[0], hint))
            threads, stride = pixels * -(-weights.columns // 4), widened(window.strides, 1, 2)[0]
            default = schedules.depthwise_default(threads, height, weights.taps, stride)
            others = chain(schedules.depthwise_candidates(height), dense)
        elif dense:
            default, others = dense[0], chain(gemm.candidates(), direct * (useful <= 1 / 4))
        else:
            default, others = direct[0], chain(direct)
        details = self.sliding.constants(), weights.groups, has_one_zero
        return Task(self.op, hint, details, default, others)

    @property
    def _has_border(self) -> bool:
        return any(self.sliding.padded) or max(self.sliding.gaps) > 1

    @property
    def _is_depthwise(self) -> bool:
        """The depthwise kernel unrolls its window, so it takes those of modest size."""
        weights, window = self.weights, self.sliding.window
        spans = [(k - 1) * d for k, d in zip(window.kernel, window.dilations, strict=True)]
        return (
            weights.groups == weights.columns > 1
            and weights.group_channels == max(self.sliding.gaps) == 1
            and len(spans) <= 2
            and max(spans) <= 12
            and max(window.strides) <= 4
            and weights.taps <= 49
        )

    def _tiling(self, columns: int, width: int) -> Tiling:
        return Tiling(self.row_axes, (self.lane,), round_up(columns, width))

    def tensor_cores(self, schedule: Schedule) -> Draft:
        constant, sliding, grouping = self.context.constant, self.sliding, self.weights.grouping()
        packed, weight_zero = self.weights.for_tensor_cores
        columns, pitch = packed.shape
        zero = self.weights.input_zero[0] if self._has_border else 0
        vector = min(grouping.channels, VECTOR_BYTES)
        return Draft(
            "conv",
            {
                "x": Pointer.to(sliding.x),
                "weights": constant(packed),
                "weight_zero": None if weight_zero is None else constant(weight_zero),
                "bias": constant(self.weights.bias(round_up(columns, schedule.columns))),
                "padding": constant(np.full(_PADDING_SHAPE, zero, np.int8)) if zero else None,
                "row_count": sliding.pixels,
                "loop_end": Integer(pitch) if pitch > 2 * schedule.depth else pitch,
                **sliding.arguments(vector),
            },
            {
                "VECTOR": vector,
                "CHANNELS": grouping.channels,
                "COLUMNS": columns,
                "GROUPS": grouping.groups,
                "WEIGHT_PITCH": pitch,
                "PADDING_SHAPE": _PADDING_SHAPE,
                **sliding.constants(),
                "ROW_WARPS": min(schedule.warps, schedule.rows // 16),
                **schedule.tile,
            },
            sliding.pixels,
            ceil_div(columns, schedule.columns),
            self._tiling(columns, schedule.columns),
            schedule.warps,
            schedule.pipelining,
        )

    def depthwise(self, schedule: Schedule) -> Draft:
        constant, sliding, window = self.context.constant, self.sliding, self.sliding.window
        packed = self.weights.for_depthwise()
        columns, strip = packed.shape[3], schedule.columns
        height, width = widened(sliding.output_size, 1, 2)
        threads = product([sliding.x.shape[0], ceil_div(height, strip), width, columns // 4])
        return Draft(
            "depthwise",
            {
                "x": Pointer.to(sliding.x, "i32"),
                "weights": constant(packed, "i32"),
                "bias": constant(self.weights.bias(columns)),
                "input_zero": constant(self.weights.input_zero_words(), "i32"),
                "row_count": threads,
                **sliding.arguments(4, rank=2),
            },
            {
                "WORDS": columns // 4,
                "PLANES": len(packed),
                "KERNEL": widened(window.kernel, 1, 2),
                "STRIDES": widened(window.strides, 1, 2),
                "DILATIONS": widened(window.dilations, 1, 2),
                "STRIP": strip,
                "BLOCK_ROWS": schedule.rows,
            },
            threads,
            1,
            self._tiling(columns, 4),
            schedule.warps,
        )

    def direct(self, schedule: Schedule) -> Draft:
        constant, sliding, columns = self.context.constant, self.sliding, self.weights.columns
        packed, first_word = self.weights.for_direct()
        return Draft(
            "direct",
            {
                "x": Pointer.to(sliding.x, "i32"),
                "weights": constant(packed, "i32"),
                "first_word": constant(first_word) if first_word.any() else None,
                "bias": constant(self.weights.bias(columns)),
                "input_zero": constant(self.weights.input_zero_words(), "i32"),
                "row_count": sliding.pixels,
                **sliding.arguments(4),
            },
            {
                "WORDS": packed.shape[2],
                "COLUMNS": columns,
                "PLANES": len(packed),
                **sliding.constants(),
                **schedule.tile,
            },
            sliding.pixels,
            ceil_div(columns, schedule.columns),
            self._tiling(columns, schedule.columns),
            schedule.warps,
        )
