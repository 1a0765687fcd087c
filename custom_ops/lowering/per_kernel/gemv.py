"""int8 MatMuls of one row or a few, as in a decoding step or a classifier at a small batch."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from onnxopt.custom_ops.ir.anchors import MatMul
from onnxopt.custom_ops.ir.ops import FusedOp
from onnxopt.custom_ops.ir.sizes import Dim, Hint, ceil_div, evaluate, is_positive, power_of_two
from onnxopt.custom_ops.lowering.emission.draft import Draft, Function, Members, Tiling
from onnxopt.custom_ops.lowering.emission.plan_builder import Pointer
from onnxopt.custom_ops.lowering.emission.sibling_epilogues import sibling_starts
from onnxopt.custom_ops.lowering.horizontal_fusion import Siblings, can_run_siblings
from onnxopt.custom_ops.lowering.kernel_record import INTERPRETED_ELEMENTS
from onnxopt.custom_ops.lowering.layers import Layer, LayerRecord
from onnxopt.custom_ops.lowering.memory.views import VECTOR_BYTES
from onnxopt.custom_ops.lowering.prologues import saves_time
from onnxopt.custom_ops.lowering.tiling.schedules import Schedule

# All estimated.
_MAX_ROWS = 4  # each reads the weights again, from the L2 cache; tensor cores take 16 at once
_MAX_REREAD_BYTES = 16 << 20  # more take longer than the launch that a prologue saves
_MIN_DEPTH = 64  # a shorter row leaves most of a warp idle
_SHORTEST_TILE = 128  # the narrowest then has a vector for each thread of a warp
_THREAD_BYTES = 256  # of weights: 64 registers
_MAX_WARPS = 8
_WIDTHS = (64, 32, 16, 8, 4)  # four outputs are a word of int8, and a vector of floats
_BLOCK_BYTES = _MAX_WARPS * 32 * _THREAD_BYTES
_QUANTIZING_US = 1.2e-4  # of one SM, for an element of a prologue


class Gemv(LayerRecord):
    name = "gemv"
    min_blocks = 96  # three of every four SMs

    @classmethod
    def takes(cls, op: FusedOp) -> bool:
        if not isinstance(op.anchor, MatMul) or op.sums or not can_run_siblings(op):
            return False
        conv = op.anchor.convolution
        fits = _MIN_DEPTH <= conv.weights.shape[1] <= _BLOCK_BYTES // min(_WIDTHS)
        return fits and conv.groups == 1

    @functools.cached_property
    def _siblings(self) -> Siblings:
        return Siblings(self.op)

    @functools.cached_property
    def layer(self) -> Layer:
        return Layer.of(self.context, replace(self._siblings.merged, prologues=self.op.prologues))

    @property
    def domain(self) -> Dim:
        rows, weight_bytes = self.layer.sliding.pixels, self.layer.depth * self._columns
        most = min(_MAX_ROWS, 1 + _MAX_REREAD_BYTES // weight_bytes)
        return is_positive(rows) * is_positive(most - rows + 1)

    @property
    def _columns(self) -> int:
        return int(self.layer.weights.columns)

    def _schedules(self) -> list[Schedule]:
        """Return the tiles that fit the registers, the widest first."""
        depth, tiles = max(power_of_two(self.layer.depth), _SHORTEST_TILE), []
        for width in _WIDTHS:
            if width <= self._siblings.widest and width * self.layer.depth <= _BLOCK_BYTES:
                warps = min(width * depth // (32 * VECTOR_BYTES), _MAX_WARPS)
                tiles.append(Schedule(self.name, 1, width, depth, warps))
        return tiles

    def default(self, hint: Hint) -> Schedule | None:
        """The widest tile that fills the GPU with one row, or else the narrowest."""
        if not evaluate(self.domain, hint):
            return None
        tiles = self._schedules()
        tile = next(
            (s for s in tiles if self._columns >= self.enough_blocks * s.columns), tiles[-1]
        )
        waves = self.context.gpu.waves(-(-self._columns // tile.columns))
        prologue_us = waves * self.layer.depth * _QUANTIZING_US
        return tile if not self.op.prologues or saves_time(prologue_us) else None

    def candidates(self, hint: Hint) -> Iterable[Schedule]:
        return self._schedules() if evaluate(self.domain, hint) else ()

    def draft(self, schedule: Schedule) -> Draft:
        op, layer, constant = self.op, self.layer, self.context.constant
        packed, weight_zero = layer.weights.for_tensor_cores
        x, rows = layer.sliding.x, layer.sliding.pixels
        members: Members = {
            "x": None if op.prologues else Pointer.to(x, "i32"),
            "row_stride": None if op.prologues else x.strides[0] // VECTOR_BYTES,
            "weights": constant(packed, "i32"),  # [COLUMNS, VECTORS, 4], which `conv` shares
            "weight_zero": None if weight_zero is None else constant(weight_zero),
            "bias": constant(layer.weights.bias(self._columns)),
            "COLUMNS": self._columns,
            "VECTORS": packed.shape[1] // VECTOR_BYTES,
        }
        tiling = Tiling(layer.row_axes, (layer.inner_axis,), None)
        # Only the first block stores a prologue's scale and zero point, so each computes its own.
        numbers = (number for prologue in op.prologues for number in prologue.preamble)
        before = tuple(Function(number, Tiling((), (), None)) for number in numbers)
        epilogues = self._siblings.epilogues(tiling).items()
        return Draft(
            {
                "layer": members,
                "row_count": rows,
                "OWN_SHARED_BYTES": schedule.depth if op.prologues else 0,
                "THREADS": 32 * schedule.warps,
                "BLOCK_COLUMNS": schedule.columns,
                "BLOCK_DEPTH": schedule.depth,
            },
            {
                **({"PROLOGUE": Function(op.prologues[0], tiling)} if op.prologues else {}),
                **{role: replace(function, before=before) for role, function in epilogues},
            },
            rows * ceil_div(self._columns, schedule.columns),
            rows,
        )

    @classmethod
    def for_interpreter(
        cls, known: Mapping[str, Any], rows: int, blocks: int
    ) -> tuple[dict[str, Any], int]:
        columns, starts = known["layer.COLUMNS"], sibling_starts(known)
        width = min(INTERPRETED_ELEMENTS // known["BLOCK_DEPTH"], power_of_two(columns))
        if starts:  # no tile may reach over the end of a sibling
            width = math.gcd(width, columns, *starts)
        threads = width * known["BLOCK_DEPTH"] // VECTOR_BYTES
        return {"BLOCK_COLUMNS": width, "THREADS": threads}, rows * -(-columns // width)
