"""A convolution with a short reduction, and the depthwise layer or max pool that reads it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from onnxopt.custom_ops.ir import ops
from onnxopt.custom_ops.ir.sizes import Dim, Hint, ceil_div, power_of_two, product, round_up
from onnxopt.custom_ops.ir.tensor import BYTES
from onnxopt.custom_ops.lowering.context import Context, at_least_one
from onnxopt.custom_ops.lowering.draft import Draft, Function, Member, Tiling
from onnxopt.custom_ops.lowering.layers import (
    Layer,
    LayerRecord,
    has_one_zero,
    is_depthwise,
)
from onnxopt.custom_ops.lowering.per_kernel.conv import loading, prologue_pays, takes_prologues
from onnxopt.custom_ops.lowering.plan_builder import Integer, Pointer
from onnxopt.custom_ops.lowering.schedules import MULTIPROCESSORS, Schedule
from onnxopt.custom_ops.lowering.views import padded_extent
from onnxopt.custom_ops.lowering.weights import fits_int8
from onnxopt.custom_ops.lowering.windows import Sliding

_DEEPEST = 256  # a block holds its patches whole
_MOST_PATCH_BYTES = 64 * 1024
_INTERPRETED_SIDE = 112


def _second_window(op: ops.FusedOp) -> ops.Window | None:
    """Return the window of a composite's second producer, if strips can slide it."""
    match op.last_producer:
        case ops.Convolution() as conv if is_depthwise(conv) and has_one_zero(conv):
            return conv.window
        case ops.Pool("max", window) if math.prod(window.kernel) <= 25:
            return window
    return None


@dataclass(frozen=True)
class _Frame:
    """The pixels that the windows of one tile see."""

    window: ops.Window
    tile: tuple[int, int]
    image: tuple[Dim, ...]

    @property
    def size(self) -> list[int]:
        """Its height and width, with the padding."""
        axes = zip(self.tile, self.window.strides, self.window.spans, strict=True)
        return [(count - 1) * stride + span for count, stride, span in axes]

    @property
    def seen(self) -> list[int]:
        """The most lines and columns of the image that fall in it."""
        pairs = zip(self.size, self.image, strict=True)
        return [min(n, extent) if isinstance(extent, int) else n for n, extent in pairs]

    @property
    def constants(self) -> dict[str, int]:
        (height, width), stride = self.size, self.window.strides[1]
        return {
            "HEIGHT": height,
            "WIDTH": width,
            "PHASE_WIDTH": -(-width // stride),
            "SEEN_WIDTH": self.seen[1],
        }

    @property
    def cells(self) -> int:
        return self.size[0] * round_up(self.size[1], self.window.strides[1])


class ConvWindow(LayerRecord):
    """A schedule's `window` is the tile's height and width, the strip and the chunks of a block."""

    name = "conv_window"
    enough_blocks = MULTIPROCESSORS
    needs_tensor_cores = True

    def __init__(self, context: Context, op: ops.FusedOp) -> None:
        super().__init__(context, op)
        window = _second_window(op)
        assert isinstance(op.producer, ops.Composite) and window
        self._first_op, self._window = op.producer.first, window
        self._first = Layer.of(context, self._first_op, as_image=True)
        self._depth = round_up(self._first.depth, 32)
        self._step = 64 if self._depth % 64 == 0 and self._first.weights.taps == 1 else 32
        self._is_pool = isinstance(op.last_producer, ops.Pool)

    @classmethod
    def takes(cls, op: ops.FusedOp) -> bool:
        if not isinstance(op.producer, ops.Composite) or not op.feeds_its_producer:
            return False
        first, window = op.producer.first, _second_window(op)
        if not window or not isinstance(conv := first.producer, ops.Convolution):
            return False
        pads = zip(window.pads_before + window.pads_after, window.spans * 2, strict=True)
        is_over_images = all(side.producer == ops.Sum((2, 3)) for side in op.sums)
        return (
            op.output.rank == 4
            and first.output.dtype in BYTES
            and not op.producer.keeps_first
            and first.writes == [first.output]
            and takes_prologues(first)
            and conv.groups == 1
            and has_one_zero(conv)
            and fits_int8(conv)
            and padded_extent(conv.input_zero.size) * math.prod(conv.window.kernel) <= _DEEPEST
            # Every window then meets the image.
            and all(not isinstance(pad, int) or pad < span for pad, span in pads)
            and max(window.strides) <= 2
            and max(window.spans) <= 9
            and is_over_images
            and len(op.sums) <= 1
        )

    def _frame(self, height: int, width: int) -> _Frame:
        return _Frame(self._window, (height, width), self._first_op.output.shape[2:])

    def _schedules(self, hint: Hint) -> Iterator[Schedule]:
        """Yield the tiles that fit, each as wide as its threads and its rows allow."""
        _, channels, height, width = (at_least_one(n, hint) for n in self.op.output.shape)
        longest_strip = 8 if math.prod(self._window.kernel) > 9 else 14
        shapes = itertools.product(
            (4, 8), (16, 32, 64), (64, 128, 256), range(1, longest_strip + 1)
        )
        for warps, columns, rows, strip in shapes:
            if rows < 16 * warps or rows * columns > 2048 * warps:
                continue
            if rows * self._depth > _MOST_PATCH_BYTES or strip > height:
                continue
            places = 32 * warps // (columns // 4)
            for strips in range(1, min(places, -(-height // strip)) + 1):
                widths = range(min(width, places // strips), 0, -1)
                fitting = (
                    n for n in widths if math.prod(self._frame(strip * strips, n).seen) <= rows
                )
                if widest := next(fitting, 0):
                    even = -(-width // -(-width // widest))
                    for chunks in _shares(-(-channels // columns)):
                        window = strip * strips, even, strip, chunks
                        yield Schedule(self.name, rows, columns, self._step, warps, 2, window)

    def _blocks(self, schedule: Schedule) -> Dim:
        (height, width, _, chunks), shape = schedule.window, self.op.output.shape
        shares = ceil_div(self._first.grouping.columns, chunks * schedule.columns)
        return product([shape[0], ceil_div(shape[2], height), ceil_div(shape[3], width), shares])

    def _cycles(self, schedule: Schedule, blocks: int) -> float:
        """Return roughly how long a multiprocessor issues instructions for its share of blocks."""
        window, (_, _, strip, chunks) = self._window, schedule.window
        threads = 32 * schedule.warps
        rows = schedule.rows * 4 / threads  # of the product, for each thread
        vector = min(self._first.grouping.channels, 16)
        loads = schedule.rows * self._depth / vector / threads
        per_load = 12 * vector if self._first_op.prologues else 8
        once = 110 + 14 * rows + per_load * loads
        lines = (strip - 1) * window.strides[0] + window.spans[0]
        products = 4 * window.kernel[0] * -(-window.kernel[1] // 4)
        sliding = 3.5 * window.kernel[1] * lines + strip * (products + 24) + products / 2
        each = 45 + 6.5 * schedule.rows * schedule.columns / threads + schedule.columns / 4
        instructions = once + chunks * (each + sliding + 50 * len(self.op.sums))
        # A multiprocessor with one block has nothing to do while that waits for memory.
        rounds = -(-blocks // MULTIPROCESSORS)
        waiting = 400 * chunks * max(1, rounds / 4) / min(rounds, 4)
        return rounds * schedule.warps * instructions / 3.5 + waiting

    def _ranked(self, hint: Hint) -> list[Schedule]:
        def cycles(schedule: Schedule) -> float:
            return self._cycles(schedule, at_least_one(self._blocks(schedule), hint))

        return sorted(set(self._schedules(hint)), key=lambda schedule: (cycles(schedule), schedule))

    def default(self, hint: Hint) -> Schedule | None:
        for best in self._ranked(hint)[:1]:
            if prologue_pays(
                self.context, self._first_op, hint, best, at_least_one(self._blocks(best), hint)
            ):
                return best
        return None

    def candidates(self, hint: Hint) -> Iterable[Schedule]:
        """The best of each shape of product."""
        best: dict[tuple[int, ...], Schedule] = {}
        for schedule in self._ranked(hint):
            best.setdefault((schedule.rows, schedule.columns, schedule.warps), schedule)
        yield from itertools.islice(best.values(), 8)

    def draft(self, schedule: Schedule) -> Draft:
        context, first, (height, width, strip, chunks) = self.context, self._first, schedule.window
        between, frame = context.view(self._first_op.output), self._frame(height, width)
        reach = round_up(first.grouping.columns, chunks * schedule.columns)
        tiling = Tiling((2, 3), (1,), reach, image_axes=(0,))
        border = -128 if self._is_pool else int(self.layer.weights.input_zero[0])
        sliding = Sliding(between, self.op.output.shape[2:], self._window, (1, 1))
        layer = first.for_tensor_cores(reach, schedule.depth)
        return Draft(
            {
                "layer": loading(context, self._first_op, {**layer, "loop_end": None}),
                "window": {**sliding.arguments(1), "strides": None},
                "filters": None if self._is_pool else self.layer.for_strips(),
                "border": Integer(int.from_bytes(bytes([border % 256]) * 4, signed=True)),
                "sums": self._sums(),
                "frame": {**frame.constants, "SHIFT": 128 * between.flipped},
                "OWN_SHARED_BYTES": frame.cells * schedule.columns,
                "TILE": (height, width),
                "STRIP": strip,
                "CHUNKS": chunks,
                "THREADS": 32 * schedule.warps,
                **schedule.tile,
            },
            {
                **first.prologue(schedule.depth),
                "MIDDLE": Function(self._first_op, tiling),
                "EPILOGUE": Function(self.op, tiling),
            },
            self._blocks(schedule),
            self._blocks(schedule),
            schedule.warps,
            schedule.pipelining,
        )

    def _sums(self) -> dict[str, Member] | None:
        for op in self.op.sums:
            totals, output = self.context.view(op.output), self.context.view(self.op.output)
            is_stored_unsigned = output.dtype.kind == "u" and not output.flipped
            return {
                "totals": Pointer.to(totals),
                "pitch": totals.strides[0],
                "CHANNELS": op.output.shape[1],
                "SHIFT": 128 if output.dtype.kind == "u" else 0,
                "SIGN_BITS": -0x7F7F7F80 if is_stored_unsigned else 0,  # 0x80 in each byte
            }
        return None

    @classmethod
    def for_interpreter(
        cls, known: Mapping[str, Any], rows: int, blocks: int
    ) -> tuple[dict[str, Any], int]:
        def pair(name: str) -> tuple[int, int]:
            whole = known.get(name) or [known[f"{name}.{axis}"] for axis in range(3)]
            return whole[1], whole[2]

        size, old = pair("window.output_size"), known["TILE"]
        tile = min(size[0], _INTERPRETED_SIDE), min(size[1], _INTERPRETED_SIDE)
        kernel, strides, gaps = (pair(f"window.{n}") for n in ("KERNEL", "STRIDES", "DILATIONS"))
        frame = _Frame(ops.Window(kernel, strides, gaps, (), ()), tile, pair("window.input_size"))
        before, after = (product(map(ceil_div, size, each)) for each in (old, tile))
        constants = {
            **{f"frame.{name}": value for name, value in frame.constants.items()},
            "OWN_SHARED_BYTES": frame.cells * known["BLOCK_COLUMNS"],
            "TILE": tile,
            "STRIP": 1,
            "THREADS": power_of_two(math.prod(tile) * known["BLOCK_COLUMNS"] // 4),
            "BLOCK_ROWS": power_of_two(math.prod(frame.seen)),
        }
        assert isinstance(before, int) and isinstance(after, int)
        return constants, blocks // before * after


def _shares(chunks: int) -> list[int]:
    """Return the numbers of chunks that a block may take, so that every block has as many."""
    return [count for count in range(1, chunks + 1) if chunks % count == 0]
