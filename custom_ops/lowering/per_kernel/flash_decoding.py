"""Attention for one query or a few, as in a decoding step.

Its sums have another order than those of `attention`. Neither the choice between the two nor the
sharing out of the keys depends on the batch size, so that changes no result.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from onnxopt.custom_ops.ir.expressions import Apply, Expr, Result, Scalar
from onnxopt.custom_ops.ir.ops import FusedOp
from onnxopt.custom_ops.ir.sizes import (
    Dim,
    Hint,
    ceil_div,
    evaluate,
    is_positive,
    maximum,
    minimum,
    product,
)
from onnxopt.custom_ops.ir.tensor import FLOAT32, FLOATS, INT8_TYPES, INT32
from onnxopt.custom_ops.lowering.context import Context
from onnxopt.custom_ops.lowering.emission.draft import Members
from onnxopt.custom_ops.lowering.emission.plan_builder import Integer, Pointer
from onnxopt.custom_ops.lowering.memory.views import Storage
from onnxopt.custom_ops.lowering.per_kernel.attention import Attention
from onnxopt.custom_ops.lowering.tiling.gemm_tiles import FEW_ROWS
from onnxopt.custom_ops.lowering.tiling.schedules import Schedule

_MAX_QUERIES = 8  # a step of speculative decoding has up to about so many
# The rest are estimated.
_TILE_BYTES = 16 << 10  # of keys, or of values
_FEWEST_KEYS, _MOST_KEYS = 32, 128  # in a tile
_WARPS = 4
_UNSPLIT_TILES = 2  # so many take less time than a ticket and a merge
_MAX_SPLITS = 16  # the last block merges them all
_MAX_SPLITS_OF_LAST_PASS = 4  # with more, the passes that each block repeats are the time
_MERGED_ELEMENTS = 256  # of a row, that the last block has in flight


def _selects(weights: Expr) -> bool:
    """Tell whether they are the softmax or else zero, whatever its value, as under a mask."""
    match weights:
        case Apply("where", (is_blocked, Scalar(0.0), Result())):
            return not any(isinstance(term, Result) for term in is_blocked.walk())
    return False


class FlashDecoding(Attention):
    name = "flash_decoding"
    orders_its_own_sums = True

    def __init__(self, context: Context, op: FusedOp) -> None:
        super().__init__(context, op)
        self._selects = _selects(self._weights) and op.inputs[1].dtype in FLOATS
        if self._selects:
            self._streams, self._keeps_scores, self._weights_role = True, False, "SELECTION"

    @property
    def domain(self) -> Dim:
        queries = self.op.output.shape[-2]
        return is_positive(queries) * is_positive(_MAX_QUERIES - queries + 1)

    def schedules(self, hint: Hint) -> list[Schedule]:
        """There is none for a short sequence that attends to itself, or whose scores are kept."""
        queries, keys = (evaluate(n, hint) for n in (self.op.output.shape[-2], self._key_count))
        if not evaluate(self.domain, hint) or keys <= queries or self._keeps_scores:
            return []
        _, step, width = self._tile()
        itemsize = max(x.dtype.itemsize for x in (*self._scoring.inputs[:2], self.op.inputs[1]))
        tile = min(max(_TILE_BYTES // (max(step, width) * itemsize), _FEWEST_KEYS), _MOST_KEYS)
        return [Schedule(self.name, FEW_ROWS, width, step, _WARPS, 1, (tile,))]

    def _group(self, schedule: Schedule) -> int:
        return math.gcd(*(operands.group for operands in self._operands(schedule)))

    def _tiles(self, schedule: Schedule) -> Dim:
        (*leading, queries, columns), group = self.op.output.shape, self._group(schedule)
        row_tiles = product(leading) // group * ceil_div(group * queries, schedule.rows)
        return row_tiles * ceil_div(columns, schedule.columns)

    def _splits(self, schedule: Schedule) -> Dim:
        steps = ceil_div(self._key_count, schedule.window[0])
        most = _MAX_SPLITS if self._streams else _MAX_SPLITS_OF_LAST_PASS
        return maximum(minimum(steps, most) * is_positive(steps - _UNSPLIT_TILES), 1)

    def blocks(self, schedule: Schedule) -> Dim:
        return self._tiles(schedule) * self._splits(schedule)

    def _own_arguments(self, schedule: Schedule) -> Members:
        group, queries = self._group(schedule), self.op.output.shape[-2]
        rows = minimum(group * queries, schedule.rows)  # that are real, in a tile
        words = self.domain * self.blocks(schedule) * rows * FLOAT32.itemsize
        results = Storage("scratch", words * schedule.columns)
        tickets = self.domain * self._tiles(schedule) * INT32.itemsize
        count = 3 if self._selects else 2  # a row's maximum, its sum and its kept weights
        statistics = Pointer(Storage("scratch", count * words), "fp32")
        split: Members = {
            "count": Integer(self._splits(schedule), hints_alignment=False),
            "rows": rows,
            "results": Pointer(results, "i32" if self.op.inputs[1].dtype in INT8_TYPES else "fp32"),
            "statistics": statistics if self._streams else None,
            "STATISTICS": count,
            "tickets": Pointer(Storage("scratch", tickets, zeroed=True), "i32"),
            "AT_ONCE": _MERGED_ELEMENTS // max(schedule.columns, 64),
        }
        return {"split": split, "GROUP": group}

    @classmethod
    def for_interpreter(
        cls, known: Mapping[str, Any], rows: int, blocks: int
    ) -> tuple[dict[str, Any], int]:
        return {}, blocks
