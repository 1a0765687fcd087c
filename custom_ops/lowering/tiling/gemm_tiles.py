"""The tiles of a GEMM on int8 tensor cores: the default, and the candidates for autotuning.

A constant that is marked "timed" comes from prototype kernels on an H100. One that is marked
"estimated" was chosen by the cautious figure of `benchmarks/estimate.py`, and has not been timed.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from onnxopt.custom_ops.ir.sizes import power_of_two, round_up
from onnxopt.custom_ops.lowering.tiling.gpu_spec import H100, GpuSpec
from onnxopt.custom_ops.lowering.tiling.schedules import Schedule

MIN_BLOCKS = 96  # timed: a smaller tile wins once a quarter of an H100's SMs would be idle
FEW_ROWS = 16  # of the lowest tile, and of one `mma.sync`

_SHORT_DEPTH = 64  # timed: a GEMM with K up to this is bound by its stores
_LONG_DEPTH = 1024  # timed: from this K on, the loop is the time and longer steps pay
_TALL_TILE_DEPTH = 256  # estimated: from this K on, 256 rows can beat 128
_LONE_BLOCK_DEPTH = 4096  # estimated: from this K on, a 256x128 tile may have an SM to itself
_SHORT_PAIR_DEPTH = 512  # estimated: up to this K, a pair's epilogue must overlap another block
_TALL_TILE_GAIN = 0.95  # estimated: they must take at most this share of the time
_RELOAD_COLUMNS = 24  # estimated: loading the input again costs as much as this many columns
_LOAD_COST = 72  # estimated: loading an operand costs as much as this many multiplications
_PROLOGUE_COST = 4  # estimated: a row with a prologue costs as much as this many columns
_MAX_PADDED_DEPTH = 1.2  # whole steps may add a fifth to K

_MMA_DEPTH = 32  # of one int8 tensor-core instruction
_ACCUMULATORS_PER_WARP = 4096  # 128 registers a thread; with more, ptxas spills
_GATHERED_PER_WARP = 1024  # elements that a prologue loads one by one, 32 to a thread
_MANY_BLOCKS = 2048  # with more, narrow tiles are not worth measuring

# Estimated. Split-K pays three trips to memory, so it must cut a long loop to a quarter or less.
_SPLIT_DEPTH, _MIN_SPLITS = 4096, 4
_MAX_SPLITS = 8  # the last block adds them all up
_SPLIT_SHARE = 512  # the least K of one block

# For a long reduction with few blocks, where each block's share of the loads is the time.
_SMALL_TILES = ((16, 32), (32, 32), (16, 16))
# Few blocks wait for memory in every iteration, so the smaller the tile, the longer its step.
# Timed for the tiles of 64 rows, estimated for the others.
_STEP_OF_FEW_BLOCKS = {
    (16, 16): 256, (16, 32): 256, (16, 64): 256,
    (32, 32): 256, (32, 64): 256,
    (64, 16): 256, (64, 32): 128, (64, 64): 64,
}  # fmt: skip


@dataclass(frozen=True)
class Gemm:
    """A launch as the tensor cores see it: M is `rows`, N is `columns` and K is `depth`."""

    rows: int
    columns: int  # of one group
    reductions: tuple[tuple[int, int], ...]  # the channels of a group, and the taps, of each
    groups: int
    tiles: int  # that a block holds in registers: accumulators, and a residual
    staged_bytes: int = 1  # that pass through shared memory for an element of the input
    has_prologue: bool = False
    is_plain: bool = True  # one reduction, and an epilogue that stores int8 and nothing else
    widest: int = 128  # of the tiles that it can take
    is_paired: bool = False  # two reductions feed its epilogue
    gpu: GpuSpec = H100

    @property
    def depth(self) -> int:
        return sum(channels * taps for channels, taps in self.reductions)

    def blocks(self, rows: int, columns: int) -> int:
        """Return how many tiles of this shape it takes."""
        return -(-self.rows // rows) * -(-self.columns // columns) * self.groups

    def fills_gpu(self, rows: int, columns: int) -> bool:
        """Tell whether there are enough tiles of this shape to keep the SMs busy."""
        return self.blocks(rows, columns) >= self.gpu.scaled(MIN_BLOCKS)

    def default(self) -> Schedule:
        """Large tiles where there are enough to fill the GPU, and else narrow ones."""
        columns = min(self._widths(), key=self._cost_of_width)
        rows = 128
        if self.depth <= _SHORT_DEPTH:  # many small blocks hide the epilogue best
            if columns == 128 and self.columns % 64 == 0:
                columns = 64
            if columns >= 64:
                rows = 64
        if self.rows <= FEW_ROWS or not self.fills_gpu(rows, columns):
            split = self._split(16) if self.depth >= _SPLIT_DEPTH else None
            if split and split.split_k >= _MIN_SPLITS:
                return split
            return self._for_few_blocks(columns)
        if self.is_paired and columns == 128 and self.depth <= _SHORT_PAIR_DEPTH:
            rows = 64
        if self._prefers_tall_tile(columns):
            return self._schedule(256, columns, 64, 4)
        if columns < 128:
            return self._schedule(rows, columns, 64, 4)
        # Estimated: a tall pair has an SM to itself, so no other block hides the waits of its loop.
        has_long_steps = self.depth >= _LONG_DEPTH or (self.is_paired and rows == 128)
        return self._schedule(rows, columns, 128 if has_long_steps else 64, 3)

    def for_gathering(self) -> Schedule:
        """A prologue's single loads are not pipelined, so the reduction takes no loop."""
        depth = max(_MMA_DEPTH, power_of_two(self.depth))
        tiles = itertools.product((16, 32, 64, 128), self._widths())
        fitting = (t for t in tiles if t[0] * depth <= 8 * _GATHERED_PER_WARP and t != (32, 16))
        rows, columns = min(fitting, key=lambda tile: self._time_with_prologue(*tile))
        warps = 8 if rows * depth > 4 * _GATHERED_PER_WARP else 4
        return Schedule("conv", rows, columns, depth, warps, 2)

    def candidates(self) -> Iterable[Schedule]:
        """Yield the tiles that are worth measuring."""
        if self.depth >= _LONG_DEPTH and not self.fills_gpu(64, 32):
            small = (tile for tile in _SMALL_TILES if tile[1] in self._widths())
            yield from (self._schedule(*tile, _STEP_OF_FEW_BLOCKS[tile], 4) for tile in small)
        tiles = itertools.product((64, 128, 256), self._widths(), (64, 128, 256), (3, 6))
        for rows, columns, depth, num_stages in tiles:
            schedule = self._schedule(rows, columns, depth, num_stages)
            blocks = self.blocks(rows, columns)
            too_few = blocks < self.gpu.scaled(MIN_BLOCKS // 2) and (rows, columns) > (64, 32)
            too_narrow = blocks > self.gpu.scaled(_MANY_BLOCKS) and columns < min(64, self.columns)
            if columns < 2 * self.columns and not too_few and not too_narrow:
                yield schedule

    def alternatives(self) -> Iterable[Schedule]:
        """Yield the default with split-K, or the tile that fills an SM, on or off."""
        default = self.default()
        if default.split_k > 1:
            yield self._for_few_blocks(min(self._widths(), key=self._cost_of_width))
        elif self.depth >= _LONG_DEPTH:
            yield from filter(None, (self._split(columns) for columns in (16, 32)))
        if self.is_paired and (default.rows, default.columns) == (64, 128):
            yield self._schedule(128, 128, 64, 3)
        if (default.rows, default.columns) == (128, 128) and self._tall_tile_loads_less(128):
            yield self._schedule(256, 128, 64, 4)

    def _split(self, columns: int) -> Schedule | None:
        """Return the split-K form that fills one wave, if there are few enough tiles for that."""
        if self.has_prologue or self.is_paired or columns not in self._widths():
            return None
        rows = FEW_ROWS if self.rows <= FEW_ROWS else 64
        per_tile = self.gpu.sm_count // self.blocks(rows, columns)
        splits = min(per_tile, self.depth // _SPLIT_SHARE, _MAX_SPLITS)
        schedule = self._schedule(rows, columns, _STEP_OF_FEW_BLOCKS[rows, columns], 4)
        return replace(schedule, split_k=splits) if splits > 1 else None

    def _cost_of_width(self, columns: int) -> float:
        """A narrow tile wastes fewer columns, but the input is loaded again for each."""
        return round_up(self.columns, columns) * (1 + _RELOAD_COLUMNS / columns)

    def _prefers_tall_tile(self, columns: int) -> bool:
        """A 256x128 tile takes all of an SM's registers, so nothing overlaps with its epilogue."""
        hides_epilogue = columns < 128 or self.depth >= _LONE_BLOCK_DEPTH
        return hides_epilogue and self._tall_tile_loads_less(columns)

    def _tall_tile_loads_less(self, columns: int) -> bool:
        """Twice the rows load the weights half as often, but may leave the last wave emptier."""
        if not self.is_plain or self.depth < _TALL_TILE_DEPTH or columns < 64:
            return False
        is_faster = self._time(256, columns) < _TALL_TILE_GAIN * self._time(128, columns)
        return is_faster and self.fills_gpu(256, columns)

    def _for_few_blocks(self, widest: int) -> Schedule:
        widths = [n for n in self._widths() if n <= min(widest, 64)]
        columns = next((n for n in widths if self.fills_gpu(64, n)), 16)
        rows = FEW_ROWS if self.rows <= FEW_ROWS else 64
        if self.has_prologue:
            tiles = [tile for tile in itertools.product((16, 32, 64), widths) if tile != (32, 16)]
            rows, columns = min(tiles, key=lambda tile: self._time_with_prologue(*tile))
        elif self.depth >= _LONG_DEPTH:
            tiles = [(rows, columns), *(tile for tile in _SMALL_TILES if tile[1] in widths)]
            rows, columns = min(tiles, key=lambda tile: self._waves(*tile) * sum(tile))
        return self._schedule(rows, columns, _STEP_OF_FEW_BLOCKS[rows, columns], 4)

    def _waves(self, rows: int, columns: int) -> int:
        return self.gpu.waves(self.blocks(rows, columns))

    def _time(self, rows: int, columns: int) -> float:
        """Return a relative time, in which loads and multiplications partly overlap."""
        loading = _LOAD_COST * (rows + columns)
        return self._waves(rows, columns) * math.hypot(loading, rows * columns)

    def _time_with_prologue(self, rows: int, columns: int) -> int:
        """Every block runs the prologue on all of its rows."""
        return self._waves(rows, columns) * (_PROLOGUE_COST * rows + columns)

    def _widths(self) -> list[int]:
        widths = (n for n in (128, 64, 32, 16) if n <= self.widest)
        return [n for n in widths if self.groups == 1 or self.columns % n == 0]

    def _shared_bytes(self, rows: int, columns: int, depth: int, num_stages: int) -> int:
        """Each pipeline stage holds both operands. A prologue's result takes one more tile."""
        converted = rows if self.staged_bytes > 1 else 0
        return ((rows * self.staged_bytes + columns) * num_stages + converted) * depth

    def _schedule(self, rows: int, columns: int, depth: int, num_stages: int) -> Schedule:
        """Return a tile with the longest step and the most stages, up to these, that suit it."""
        while depth > _MMA_DEPTH and not all(_suits(depth, *each) for each in self.reductions):
            depth //= 2
        while self._shared_bytes(rows, columns, depth, num_stages) > self.gpu.tile_bytes:
            if num_stages > 2:
                num_stages -= 1
            elif depth > _MMA_DEPTH:
                depth //= 2
            else:
                break
        iterations = max(-(-channels * taps // depth) for channels, taps in self.reductions)
        num_stages = max(2, min(num_stages, iterations))
        warps = self._warps(rows, columns)
        schedule = Schedule("conv", rows, columns, depth, warps, num_stages)
        # One accumulator of 64 registers leaves room for its epilogue. Two would spill.
        fits_twice = rows * columns <= 128 * 128 and not (self.is_paired or self.has_prologue)
        return schedule.two_per_sm() if fits_twice and self._waves(rows, columns) > 1 else schedule

    def _warps(self, rows: int, columns: int) -> int:
        if (rows, columns) == (16, 16) and self.rows > 16 and not self.has_prologue:
            return 2  # each has one 16x8 instruction's share
        return 8 if rows * columns * self.tiles > 4 * _ACCUMULATORS_PER_WARP else 4


def _suits(step: int, channels: int, taps: int) -> bool:
    """Tell whether steps of this length waste little, and stay within a tap where some could."""
    straddles = taps > 1 and channels % _MMA_DEPTH == 0 and channels % step != 0
    depth = channels * taps
    wastes = round_up(depth, step) > _MAX_PADDED_DEPTH * round_up(depth, _MMA_DEPTH)
    return not wastes and not straddles
