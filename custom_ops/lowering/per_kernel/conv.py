"""Convolutions and matrix products on tensor cores: alone, behind a prologue, or two at once."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from onnxopt.custom_ops.ir.ops import Composite, FusedOp
from onnxopt.custom_ops.ir.sizes import Hint, ceil_div, power_of_two, round_up
from onnxopt.custom_ops.ir.tensor import BYTES
from onnxopt.custom_ops.lowering.context import Context, at_least_one
from onnxopt.custom_ops.lowering.draft import Draft, Function, Member
from onnxopt.custom_ops.lowering.kernel_record import taller_tiles
from onnxopt.custom_ops.lowering.layers import (
    PADDING_SHAPE,
    Layer,
    LayerRecord,
    convolution_of,
    has_one_zero,
    is_pointwise,
)
from onnxopt.custom_ops.lowering.schedules import (
    BYTES_PER_US,
    LAUNCH_US,
    MULTIPROCESSORS,
    SHARED_BYTES,
    Schedule,
    Usage,
)

_ENOUGH_BLOCKS = 96
_WIDEST_INTERPRETED = 1024
_DEEPEST_PAIR = 1536
_SMALL_TILES = ((16, 32), (32, 32), (16, 16))
# Microseconds of one multiprocessor for an element of a prologue.
_IN_VECTORS, _GATHERED = 5e-5, 7e-5
_LONGEST_GATHER = 256  # one step


def takes_prologues(op: FusedOp) -> bool:
    """Tell whether `gemm.patches` can run the prologue of a convolution, if it has one."""
    conv = convolution_of(op)
    if not conv or not op.prologues:
        return conv is not None
    # One that stores its result must meet each element once.
    is_storable = is_pointwise(conv) or op.prologues[0].is_exact
    return conv.groups == 1 and has_one_zero(conv) and is_storable


def gathers(context: Context, op: FusedOp) -> bool:
    """Tell whether a convolution's prologue loads single elements, and not vectors."""
    layer = Layer.of(context, op)
    sources = [context.view(x).expanded(p.output.shape) for p in op.prologues for x in p.reads]
    return any(layer.weights.taps > 1 or x.lane != layer.lane for x in sources)


def loading(context: Context, op: FusedOp, layer: dict[str, Member]) -> dict[str, Member]:
    """Return a kernel's `layer`, with the order in which its prologue is to load."""
    return {**layer, "BY_PIXEL": int(gathers(context, op))}


def prologue_pays(context: Context, op: FusedOp, hint: Hint, tile: Schedule, blocks: int) -> bool:
    """A prologue saves a launch and a tensor, but runs for each tap and each column tile."""
    if not op.prologues:
        return True
    (prologue,), layer = op.prologues, Layer.of(context, op)
    cost = _GATHERED if gathers(context, op) else _IN_VECTORS
    elements = -(-blocks // MULTIPROCESSORS) * tile.rows * round_up(layer.depth, tile.depth)
    saved = 0.8 * LAUNCH_US + 3 * at_least_one(prologue.output.length, hint) / BYTES_PER_US
    return elements * cost < saved


def staged_bytes(op: FusedOp) -> int:
    """Return the bytes that are loaded for an element of a convolution's input."""
    return sum(x.dtype.itemsize for prologue in op.prologues for x in prologue.reads) or 1


def first_of(op: FusedOp) -> FusedOp | None:
    """Return the first operator of a composite."""
    return op.producer.first if isinstance(op.producer, Composite) else None


class Conv(LayerRecord):
    name = "conv"
    enough_blocks = _ENOUGH_BLOCKS
    needs_tensor_cores = True

    @classmethod
    def takes(cls, op: FusedOp) -> bool:
        if op.sums or not takes_prologues(op):
            return False
        if not isinstance(op.producer, Composite):
            return True
        first, conv = op.producer.first, convolution_of(op)
        other = convolution_of(first)
        return (
            conv is not None
            and other is not None
            and first.output not in op.inputs
            and not (first.splits or first.side_outputs or op.prologues or op.producer.keeps_first)
            and (first.output.shape, cls.lane(first)) == (op.output.shape, cls.lane(op))
            and len(conv.weights) == len(other.weights)
            and all(c.groups == 1 and has_one_zero(c) for c in (conv, other))
        )

    @property
    def _other(self) -> FusedOp | None:
        return first_of(self.op)

    def _gemm(self, hint: Hint) -> Gemm:
        layer, grouping = self.layer, self.layer.grouping
        layers = [layer, *([Layer.of(self.context, self._other)] if self._other else [])]
        reductions = tuple((each.grouping.channels, each.weights.taps) for each in layers)
        loaded = (load.tensor for stage in self.op.stages for load in stage.loads)
        has_residual = any(x in self.op.reads and x.shape == self.op.output.shape for x in loaded)
        tiles = len(layers) + (has_residual or bool(self.op.side_outputs))
        sizes = layer.pixels(hint), grouping.columns, reductions, grouping.groups
        op = self.op
        is_plain = op.output.dtype in BYTES and not (op.splits or op.side_outputs)
        return Gemm(*sizes, tiles, staged_bytes(op), bool(op.prologues), is_plain)

    def default(self, hint: Hint) -> Schedule | None:
        # A prologue that stores keeps its loop from being pipelined.
        if not self.layer.suits_tensor_cores or not all(op.is_exact for op in self.op.prologues):
            return None
        gemm = self._gemm(hint)
        is_gathered = gathers(self.context, self.op)
        if is_gathered and gemm.depth > _LONGEST_GATHER:
            return None
        if self._other and gemm.depth > _DEEPEST_PAIR and gemm.blocks(128, 128) >= _ENOUGH_BLOCKS:
            return None  # the products then outweigh the tensor that is saved
        schedule = gemm.for_gathering() if is_gathered else gemm.default()
        blocks = gemm.blocks(schedule.rows, schedule.columns)
        return schedule if prologue_pays(self.context, self.op, hint, schedule, blocks) else None

    def candidates(self, hint: Hint) -> Iterable[Schedule]:
        if self.layer.suits_tensor_cores:
            gemm = self._gemm(hint)
            yield gemm.default()
            if self.layer.weights.group_channels > 1 or self.layer.weights.groups == 1:
                yield from gemm.candidates()

    def draft(self, schedule: Schedule) -> Draft:
        layer, other = self.layer, self._other
        columns = layer.grouping.columns * layer.grouping.groups
        reach, pixels = round_up(columns, schedule.columns), layer.sliding.pixels
        second = Layer.of(self.context, other) if other else None
        is_small = schedule.rows <= 64 and schedule.columns <= 64 and layer.depth > 64
        return Draft(
            {
                "layer": loading(
                    self.context, self.op, layer.for_tensor_cores(reach, schedule.depth)
                ),
                "other": second.for_tensor_cores(reach, schedule.depth) if second else None,
                "row_count": pixels,
                "PAIRED": int(other is not None),
                "PREFETCH": int(is_small),
                "ROW_WARPS": min(schedule.warps, schedule.rows // 16),
                **schedule.tile,
            },
            {
                **layer.prologue(schedule.depth),
                "EPILOGUE": Function(self.op, layer.tiling(reach), other),
            },
            ceil_div(pixels, schedule.rows) * (reach // schedule.columns),
            pixels,
            schedule.warps,
            schedule.pipelining,
        )

    @classmethod
    def handover(cls, small: Usage, large: Usage) -> int:
        work, a, b = super().handover(small, large), small.schedule, large.schedule
        if a.producer != b.producer:
            return work
        # A block's time follows what it loads. Several rounds of small blocks lose to one round
        # of large ones, though these leave much of the GPU idle.
        blocks = MULTIPROCESSORS * (b.rows + b.columns) // (a.rows + a.columns)
        return min(work, small.work * blocks // small.blocks)

    @classmethod
    def for_interpreter(
        cls, known: Mapping[str, Any], rows: int, blocks: int
    ) -> tuple[dict[str, Any], int]:
        depth = known["BLOCK_DEPTH"]
        if "PROLOGUE" not in known:  # whose masks rely on where the steps end
            is_padded = known["layer.padding"] or known.get("other.padding")
            longest = PADDING_SHAPE[1] if is_padded else _WIDEST_INTERPRETED
            depth = max(32, min(power_of_two(known["layer.WEIGHT_PITCH"]), longest))
        # Tiles merge only where they end as before, since masks and groups rely on that.
        column_tiles = blocks // -(-rows // known["BLOCK_ROWS"]) // known["layer.GROUPS"]
        merged = math.gcd(column_tiles, _WIDEST_INTERPRETED // known["BLOCK_COLUMNS"])
        columns = known["BLOCK_COLUMNS"] * merged
        tile, blocks = taller_tiles(
            known["BLOCK_ROWS"], max(columns, depth), rows, blocks // merged
        )
        return {**tile, "BLOCK_COLUMNS": columns, "BLOCK_DEPTH": depth}, blocks


@dataclass(frozen=True)
class Gemm:
    """A launch as the tensor cores see it. `columns` are one group's."""

    rows: int
    columns: int
    reductions: tuple[tuple[int, int], ...]  # the channels of a group, and the taps, of each
    groups: int
    tiles: int  # that a block holds in registers: of sums, and of a residual
    staged_bytes: int = 1  # that pass through shared memory for an element of the input
    has_prologue: bool = False
    is_plain: bool = True  # one product, and an epilogue that stores bytes and nothing else

    @property
    def depth(self) -> int:
        return sum(channels * taps for channels, taps in self.reductions)

    def default(self) -> Schedule:
        """Large tiles where there are enough to fill the GPU, and else narrow ones."""
        # A narrow tile wastes fewer columns, but the input is read again for each.
        widest = min(self._widths(), key=lambda n: round_up(self.columns, n) * (1 + 24 / n))
        if self.depth <= 64:  # bound by stores, so many small blocks hide the epilogue best
            widest = 64 if widest == 128 and self.columns % 64 == 0 else widest
        rows = 64 if self.depth <= 64 and widest >= 64 else 128
        if self.blocks(rows, widest) < _ENOUGH_BLOCKS:
            return self._for_few_blocks(widest)
        # Twice the rows load the weights half as often, unless the last round is then too empty.
        has_room = self.is_plain and self.depth >= 256 and widest >= 64
        fills = self.blocks(256, widest) >= _ENOUGH_BLOCKS
        if has_room and fills and self._time(256, widest) < 0.95 * self._time(128, widest):
            return self._schedule(256, widest, 64, 4)
        deep = widest == 128 and self.depth >= 1024
        return self._schedule(rows, widest, 128 if deep else 64, 3 if widest == 128 else 4)

    def for_gathering(self) -> Schedule:
        """A prologue's single loads are not pipelined, so the reduction takes no loop."""
        depth = max(32, power_of_two(self.depth))
        tiles = itertools.product((16, 32, 64, 128), self._widths())
        fitting = (tile for tile in tiles if tile[0] * depth <= 8192 and tile != (32, 16))
        rows, columns = min(fitting, key=lambda tile: self._time_with_prologue(*tile))
        return Schedule("conv", rows, columns, depth, 8 if rows * depth > 4096 else 4, 2)

    def _time_with_prologue(self, rows: int, columns: int) -> int:
        """Every block runs the prologue on all of its rows."""
        return self._rounds(rows, columns) * (4 * rows + columns)

    def _for_few_blocks(self, widest: int) -> Schedule:
        """Few blocks wait on memory at every turn of the loop, so they take long strides."""
        narrower = [n for n in self._widths() if n <= min(widest, 64)]
        columns = next((n for n in narrower if self.blocks(64, n) >= _ENOUGH_BLOCKS), 16)
        rows = 16 if self.rows <= 16 else 64
        if self.depth >= 1024:  # each block's share of the loads is then the time
            tiles = [(rows, columns), *((m, n) for m, n in _SMALL_TILES if n in narrower)]
            rows, columns = min(tiles, key=lambda tile: self._rounds(*tile) * sum(tile))
        if self.has_prologue:
            tiles = [(m, n) for m in (16, 32, 64) for n in narrower if (m, n) != (32, 16)]
            rows, columns = min(tiles, key=lambda tile: self._time_with_prologue(*tile))
        depth = 256 if min(rows, columns) == 16 or rows == 32 else 128 if columns == 32 else 64
        return self._schedule(rows, columns, depth, 4)

    def _shared(self, rows: int, columns: int, depth: int, pipelining: int) -> int:
        """Return the shared memory of a tile with a prologue, whose result takes some too."""
        return ((rows * self.staged_bytes + columns) * pipelining + rows) * depth

    def _rounds(self, rows: int, columns: int) -> int:
        return -(-self.blocks(rows, columns) // MULTIPROCESSORS)

    def _time(self, rows: int, columns: int) -> float:
        """Return a measure of the time: loading a row or a column costs what 72 products do."""
        return self._rounds(rows, columns) * math.hypot(72 * (rows + columns), rows * columns)

    def candidates(self) -> Iterable[Schedule]:
        """Tiles worth measuring."""
        if self.depth >= 1024 and self.blocks(64, 32) < _ENOUGH_BLOCKS:
            small = (tile for tile in _SMALL_TILES if tile[1] in self._widths())
            yield from (self._schedule(*tile, 256, 4) for tile in small)
        tiles = itertools.product((64, 128, 256), self._widths(), (64, 128, 256), (3, 6))
        for rows, columns, depth, pipelining in tiles:
            schedule = self._schedule(rows, columns, depth, pipelining)
            blocks = self.blocks(rows, columns)
            fits = (rows + columns) * schedule.depth * schedule.pipelining <= SHARED_BYTES
            too_few = blocks < _ENOUGH_BLOCKS // 2 and (rows, columns) > (64, 32)
            too_narrow = blocks > 2048 and columns < min(64, self.columns)
            if fits and columns < 2 * self.columns and not too_few and not too_narrow:
                yield schedule

    def blocks(self, rows: int, columns: int) -> int:
        """Return how many tiles of this shape it takes."""
        return -(-self.rows // rows) * -(-self.columns // columns) * self.groups

    def _widths(self) -> list[int]:
        return [n for n in (128, 64, 32, 16) if self.groups == 1 or self.columns % n == 0]

    def _schedule(self, rows: int, columns: int, depth: int, pipelining: int) -> Schedule:
        while depth > 32 and not all(_suits(depth, *each) for each in self.reductions):
            depth //= 2
        while (
            self.staged_bytes > 1 and self._shared(rows, columns, depth, pipelining) > SHARED_BYTES
        ):
            if pipelining > 2:
                pipelining -= 1
            elif depth > 32:
                depth //= 2
            else:
                break
        turns = max(-(-channels * taps // depth) for channels, taps in self.reductions)
        # With more than this for four warps, the compiler runs out of registers.
        warps = 8 if rows * columns * self.tiles > 16384 else 4
        warps = (
            2 if (rows, columns) == (16, 16) and not self.has_prologue and self.rows > 16 else warps
        )
        return Schedule("conv", rows, columns, depth, warps, max(2, min(pipelining, turns)))


def _suits(step: int, channels: int, taps: int) -> bool:
    """Tell whether steps of this length waste little, and stay within a tap where some could."""
    straddles = taps > 1 and channels % 32 == 0 and channels % step != 0
    depth = channels * taps
    return round_up(depth, step) <= 1.2 * round_up(depth, 32) and not straddles
