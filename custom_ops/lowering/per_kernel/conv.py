"""Convolutions and MatMuls on tensor cores: alone, after a prologue, or together."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from onnxopt.custom_ops.ir.ops import Composite, FusedOp
from onnxopt.custom_ops.ir.sizes import (
    Dim,
    Hint,
    ceil_div,
    is_positive,
    power_of_two,
    product,
    round_up,
)
from onnxopt.custom_ops.ir.tensor import INT8_TYPES, INT32
from onnxopt.custom_ops.lowering.context import MAX_SPLIT_TILES, at_least_one
from onnxopt.custom_ops.lowering.emission.draft import Draft, Members
from onnxopt.custom_ops.lowering.emission.plan_builder import Integer, Pointer
from onnxopt.custom_ops.lowering.emission.sibling_epilogues import sibling_starts
from onnxopt.custom_ops.lowering.horizontal_fusion import Siblings, can_run_siblings
from onnxopt.custom_ops.lowering.kernel_record import taller_tiles
from onnxopt.custom_ops.lowering.layers import (
    PADDING_SHAPE,
    Layer,
    LayerRecord,
    convolution_of,
    has_one_zero,
)
from onnxopt.custom_ops.lowering.memory.views import Storage
from onnxopt.custom_ops.lowering.prologues import (
    gathers,
    loading,
    prologue_pays,
    staged_bytes,
    takes_prologues,
)
from onnxopt.custom_ops.lowering.tiling.gemm_tiles import MIN_BLOCKS, Gemm
from onnxopt.custom_ops.lowering.tiling.schedules import Schedule, Usage

_WIDEST_INTERPRETED = 1024
_DEEPEST_PAIR = 1536  # estimated: beyond this K, two large GEMMs outweigh the tensor that they save
_LONGEST_GATHER = 256  # the longest step, since a gathering prologue takes no loop
_PREFETCHING_TILE = 64  # larger tiles come with enough blocks to hide the first loads


def first_of(op: FusedOp) -> FusedOp | None:
    """Return the first operator of a composite."""
    return op.anchor.first if isinstance(op.anchor, Composite) else None


class Conv(LayerRecord):
    name = "conv"
    min_blocks = MIN_BLOCKS

    @classmethod
    def takes(cls, op: FusedOp) -> bool:
        if op.sums or not takes_prologues(op) or not can_run_siblings(op):
            return False
        if not isinstance(op.anchor, Composite):
            return True
        first, conv = op.anchor.first, convolution_of(op)
        other = convolution_of(first)
        return (
            conv is not None
            and other is not None
            and first.output not in op.inputs
            and first.is_simple
            and not (op.prologues or op.anchor.keeps_first)
            and (first.output.shape, cls.inner_axis(first)) == (op.output.shape, cls.inner_axis(op))
            and len(conv.weights) == len(other.weights)
            and all(c.groups == 1 and has_one_zero(c) for c in (conv, other))
        )

    @functools.cached_property
    def _siblings(self) -> Siblings:
        return Siblings(self.op)

    @functools.cached_property
    def layer(self) -> Layer:
        return Layer.of(self.context, self._siblings.merged)

    @property
    def _other(self) -> FusedOp | None:
        return first_of(self.op)

    def _gemm(self, hint: Hint) -> Gemm:
        layer, grouping = self.layer, self.layer.grouping
        layers = [layer, *([Layer.of(self.context, self._other)] if self._other else [])]
        reductions = tuple((each.grouping.channels, each.weights.taps) for each in layers)
        loaded = (x for x in self.op.side_inputs if x in self.op.reads)
        elements = at_least_one(product(self.op.output.shape), hint)
        has_residual = any(at_least_one(product(x.shape), hint) == elements for x in loaded)
        op = self.op
        has_more_work = self._other or op.prologues or op.side_outputs
        return Gemm(
            rows=layer.pixels(hint),
            columns=grouping.columns,
            reductions=reductions,
            groups=grouping.groups,
            tiles=len(layers) + (has_residual or bool(op.side_outputs)),
            staged_bytes=staged_bytes(op),
            has_prologue=bool(op.prologues),
            is_plain=op.output.dtype in INT8_TYPES and not has_more_work,
            widest=self._siblings.widest,
            is_paired=self._other is not None,
            gpu=self.context.gpu,
        )

    def default(self, hint: Hint) -> Schedule | None:
        # A prologue that stores keeps its loop from being pipelined.
        if not self.layer.suits_tensor_cores or not all(op.is_exact for op in self.op.prologues):
            return None
        gemm = self._gemm(hint)
        is_gathered = gathers(self.context, self.op)
        if is_gathered and gemm.depth > _LONGEST_GATHER:
            return None
        if self._other and gemm.depth > _DEEPEST_PAIR and gemm.fills_gpu(128, 128):
            return None
        schedule = gemm.for_gathering() if is_gathered else gemm.default()
        blocks = gemm.blocks(schedule.rows, schedule.columns)
        return schedule if prologue_pays(self.context, self.op, hint, schedule, blocks) else None

    def candidates(self, hint: Hint) -> Iterable[Schedule]:
        if self.layer.suits_tensor_cores:
            gemm = self._gemm(hint)
            yield gemm.default()
            if self.layer.weights.group_channels > 1 or self.layer.weights.groups == 1:
                yield from gemm.candidates()

    def alternatives(self, hint: Hint) -> Iterator[Schedule]:
        yield from super().alternatives(hint)
        if self.default(hint) and not self.op.prologues:
            yield from self._gemm(hint).alternatives()

    def draft(self, schedule: Schedule) -> Draft:
        layer, other = self.layer, self._other
        columns = layer.grouping.columns * layer.grouping.groups
        reach, pixels = round_up(columns, schedule.columns), layer.sliding.pixels
        second = Layer.of(self.context, other) if other else None
        is_small = max(schedule.rows, schedule.columns) <= _PREFETCHING_TILE and layer.depth > 64
        tiles = ceil_div(pixels, schedule.rows) * (reach // schedule.columns)
        split, blocks = self._split(schedule, tiles) if schedule.split_k > 1 else (None, tiles)
        return Draft(
            {
                "layer": loading(
                    self.context, self.op, layer.for_tensor_cores(reach, schedule.depth)
                ),
                "other": second.for_tensor_cores(reach, schedule.depth) if second else None,
                "row_count": pixels,
                "split": split,
                "PAIRED": int(other is not None),
                "PREFETCH": int(is_small),
                "SPLITS": schedule.split_k,
                "ROW_WARPS": min(schedule.warps, schedule.rows // 16),
                **schedule.tile,
            },
            {
                **layer.prologue(schedule.depth),
                **self._siblings.epilogues(layer.tiling(reach), other),
            },
            blocks,
            pixels,
        )

    def _split(self, schedule: Schedule, tiles: Dim) -> tuple[Members, Dim]:
        """Return the kernel's `split`, and its blocks.

        Any variant must be right at any size. With many tiles it does not split, and so needs no
        memory for partial accumulators.
        """
        is_on = is_positive(MAX_SPLIT_TILES - tiles + 1)
        tile_bytes = schedule.rows * schedule.columns * INT32.itemsize
        partials = Storage("scratch", is_on * tiles * schedule.split_k * tile_bytes)
        split: Members = {
            "is_on": Integer(is_on),
            "partials": Pointer(partials, "i32"),
            "tickets": Pointer(self.context.tickets, "i32"),
        }
        return split, tiles * (1 + is_on * (schedule.split_k - 1))

    def switch_point(self, small: Usage, large: Usage) -> int:
        work, a, b = super().switch_point(small, large), small.schedule, large.schedule
        if a.kernel != b.kernel:
            return work
        # A block's time follows what it loads. Several waves of small blocks lose to one wave
        # of large ones, though these leave much of the GPU idle.
        blocks = self.context.gpu.sm_count * (b.rows + b.columns) // (a.rows + a.columns)
        return min(work, small.work * blocks // small.blocks)

    @classmethod
    def for_interpreter(
        cls, known: Mapping[str, Any], rows: int, blocks: int
    ) -> tuple[dict[str, Any], int]:
        if known["SPLITS"] > 1 and known["split.is_on"]:
            blocks //= known["SPLITS"]
        depth = known["BLOCK_DEPTH"]
        if "PROLOGUE" not in known:  # whose masks rely on where the steps end
            is_padded = known["layer.padding"] or known.get("other.padding")
            longest = PADDING_SHAPE[1] if is_padded else _WIDEST_INTERPRETED
            depth = max(32, min(power_of_two(known["layer.WEIGHT_PITCH"]), longest))
        # Tiles merge only where they end as before, since masks and groups rely on that.
        column_tiles = blocks // -(-rows // known["BLOCK_ROWS"]) // known["layer.GROUPS"]
        starts = sibling_starts(known)
        in_tiles = (n // known["BLOCK_COLUMNS"] for n in (_WIDEST_INTERPRETED, *starts))
        merged = math.gcd(column_tiles, *in_tiles)
        columns = known["BLOCK_COLUMNS"] * merged
        tile, blocks = taller_tiles(
            known["BLOCK_ROWS"], max(columns, depth), rows, blocks // merged
        )
        return {**tile, "BLOCK_COLUMNS": columns, "BLOCK_DEPTH": depth, "SPLITS": 1}, blocks
