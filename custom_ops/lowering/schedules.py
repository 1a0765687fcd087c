"""Which kernel runs a layer, and with which tiles: the rules, and what a tuner may try."""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from onnxopt.custom_ops.ir.ops import FusedOp
from onnxopt.custom_ops.ir.sizes import Hint, evaluate, power_of_two, round_up
from onnxopt.support import records

# What sm_86 and sm_89 allow a block. They run the sm_80 code, and every target shares its kernels.
SHARED_BYTES = 99 * 1024
# A launch with fewer blocks leaves much of a large GPU idle.
_ENOUGH_BLOCKS = {"conv": 96, "depthwise": 512, "direct": 512, "reduce": 128}
_ENOUGH_THREADS = 1 << 16
_MULTIPROCESSORS = 132


@dataclass(frozen=True, order=True)
class Schedule:
    """A kernel and its tile.

    The tile is pixels, output channels and input channels. For "depthwise" it is threads, the
    output pixels of each, and 1. For "reduce" it is the rows, columns and terms of a sum.
    """

    producer: str
    rows: int
    columns: int
    depth: int
    warps: int = 4
    pipelining: int = field(default=1, metadata=records.stored_as("stages"))

    @property
    def tile(self) -> dict[str, int]:
        """The tile, as a kernel's constants."""
        return {"BLOCK_ROWS": self.rows, "BLOCK_COLUMNS": self.columns, "BLOCK_DEPTH": self.depth}


@dataclass(frozen=True, eq=False)
class Task:
    """One layer at one size. `details` are what its shapes and its epilogue do not tell."""

    op: FusedOp
    hint: Hint
    details: object
    default: Schedule
    others: Iterable[Schedule]  # read once, and only when tuning

    @functools.cached_property
    def candidates(self) -> tuple[Schedule, ...]:
        """The default, and what else is worth measuring."""
        others = self.others if all(self._shapes[-1]) else ()
        return tuple(dict.fromkeys([self.default, *others]))

    @functools.cached_property
    def key(self) -> str:
        """Layers with equal keys do the same work."""
        exprs = (expr for stage in self.op.stages for expr in stage.expression.walk())
        epilogue = [getattr(expr, "instruction", type(expr).__name__) for expr in exprs]
        shapes = self._shapes
        digest = hashlib.sha256(repr((shapes, self.details, epilogue)).encode()).hexdigest()[:12]
        return f"{self.op.kind} {shapes[0]} to {shapes[-1]} {digest}"

    @property
    def _shapes(self) -> list[list[int]]:
        tensors = (*self.op.reads, self.op.output)
        return [[evaluate(size, self.hint) for size in x.shape] for x in tensors]


Chooser = Callable[[Task], tuple[Schedule, ...]]
"""Returns the schedule to launch. The tuner returns several, which then run one after another."""


def by_rule(task: Task) -> tuple[Schedule, ...]:
    """Choose without measuring."""
    return (task.default,)


@dataclass(frozen=True)
class Usage:
    """A schedule, the amount of work for which it was chosen, and the blocks that this takes."""

    schedule: Schedule
    work: int
    blocks: int


def handover(small: Usage, large: Usage) -> int:
    """Return the amount of work, between the two, from which the larger's schedule runs."""
    a, b = small.schedule, large.schedule
    work = large.work * _ENOUGH_BLOCKS[b.producer] // large.blocks
    if a.producer == b.producer == "conv":
        # A block's time follows what it loads. Several rounds of small blocks lose to one round
        # of large ones, though these leave much of the GPU idle.
        blocks = _MULTIPROCESSORS * (b.rows + b.columns) // (a.rows + a.columns)
        work = min(work, small.work * blocks // small.blocks)
    return min(max(work, small.work + 1), large.work)


@dataclass(frozen=True)
class Gemm:
    """A convolution as the tensor cores see it. `channels` and `columns` are one group's."""

    rows: int
    columns: int
    channels: int
    taps: int
    groups: int
    has_residual: bool  # the epilogue loads a whole tile of its own

    @property
    def depth(self) -> int:
        return self.channels * self.taps

    def default(self) -> Schedule:
        """Large tiles where there are enough to fill the GPU, and else narrow ones."""
        # A narrow tile wastes fewer columns, but the input is read again for each.
        widest = min(self._widths(), key=lambda n: round_up(self.columns, n) * (1 + 24 / n))
        if self.depth <= 64:  # bound by stores, so many small blocks hide the epilogue best
            widest = 64 if widest == 128 and self.columns % 64 == 0 else widest
        rows = 64 if self.depth <= 64 and widest >= 64 else 128
        if self._blocks(rows, widest) >= _ENOUGH_BLOCKS["conv"]:
            deep = widest == 128 and self.depth >= 1024
            return self._schedule(rows, widest, 128 if deep else 64, 3 if widest == 128 else 4)
        narrower = [n for n in self._widths() if n <= min(widest, 64)]
        columns = next((n for n in narrower if self._blocks(64, n) >= _ENOUGH_BLOCKS["conv"]), 16)
        # Few blocks wait on memory at every turn of the loop, so they take long strides.
        depth = 256 if columns == 16 else 128 if columns == 32 else 64
        return self._schedule(16 if self.rows <= 16 else 64, columns, depth, 4)

    def candidates(self) -> Iterable[Schedule]:
        """Tiles worth measuring."""
        tiles = itertools.product((64, 128, 256), self._widths(), (64, 128, 256), (3, 6))
        for rows, columns, depth, pipelining in tiles:
            schedule = self._schedule(rows, columns, depth, pipelining)
            blocks = self._blocks(rows, columns)
            fits = (rows + columns) * schedule.depth * schedule.pipelining <= SHARED_BYTES
            too_few = blocks < _ENOUGH_BLOCKS["conv"] // 2 and (rows, columns) > (64, 32)
            too_narrow = blocks > 2048 and columns < min(64, self.columns)
            if fits and columns < 2 * self.columns and not too_few and not too_narrow:
                yield schedule

    def _widths(self) -> list[int]:
        return [n for n in (128, 64, 32, 16) if self.groups == 1 or self.columns % n == 0]

    def _blocks(self, rows: int, columns: int) -> int:
        return -(-self.rows // rows) * -(-self.columns // columns) * self.groups

    def _schedule(self, rows: int, columns: int, depth: int, pipelining: int) -> Schedule:
        def suits(step: int) -> bool:
            straddles = self.taps > 1 and self.channels % 32 == 0 and self.channels % step != 0
            return round_up(self.depth, step) <= 1.2 * round_up(self.depth, 32) and not straddles

        while depth > 32 and not suits(depth):
            depth //= 2
        pipelining = max(2, min(pipelining, -(-self.depth // depth)))
        # With more than this for four warps, the compiler runs out of registers.
        warps = 8 if rows * columns * (1 + self.has_residual) > 16384 else 4
        return Schedule("conv", rows, columns, depth, warps, pipelining)


def depthwise_default(threads: int, height: int, taps: int, stride: int) -> Schedule:
    """Long strips reuse the most input rows, where `threads` (one for each word) are plenty."""
    strip = 7 if height % 7 == 0 and taps <= 9 and stride == 1 else 4
    if threads < strip * 128 * _ENOUGH_BLOCKS["depthwise"] or height < 3:
        strip = 1
    return Schedule("depthwise", 128, strip, 1)


def depthwise_candidates(height: int) -> Iterable[Schedule]:
    """Strips and block sizes worth measuring."""
    for strip, warps in itertools.product((1, 2, 4, 7, 8), (4, 8)):
        if round_up(height, strip) <= 1.3 * height:
            yield Schedule("depthwise", 32 * warps, strip, 1, warps)


def direct(pixels: int, columns: int, depth: int) -> Schedule:
    """Return the direct kernel's schedule for a tile, with four sums to a thread or more."""
    return Schedule("direct", pixels, columns, depth, max(1, min(4, pixels * columns // 128)))


def direct_candidates(columns: int) -> Iterable[Schedule]:
    """Tiles worth measuring; the first is the default."""
    width = min(16, max(4, power_of_two(columns)))
    return [direct(pixels, width, 16) for pixels in (64, 32, 128)]


def sum_schedules(rows: int, columns: int, length: int, vector: int) -> list[Schedule]:
    """Tiles for a sum whose columns are adjacent in memory; the first is the default.

    A thread loads `vector` columns at once. Threads that share a sum pay to combine their parts,
    so there are only as many as it takes to fill the GPU.
    """
    vectors = -(-columns // vector)

    def schedule(sharing: int) -> Schedule:
        sharing = max(1, min(sharing, power_of_two(-(-length // 4)), 512))
        across = min(power_of_two(vectors), max(32 // sharing, 1 + (sharing < 512)))
        height = min(power_of_two(rows), max(1, 32 // (sharing * across)))
        return Schedule("reduce", height, across * vector, sharing, max(1, sharing * across // 32))

    wanted = power_of_two(_ENOUGH_THREADS // (rows * vectors))
    return [schedule(n) for n in (wanted, wanted // 2, wanted * 2, wanted * 4)]
