"""Operators with no anchor, and ranges. The kernel walks a tensor in the order of its memory."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from onnxopt.custom_ops.ir.anchors import Range
from onnxopt.custom_ops.ir.expressions import Coordinate, Load
from onnxopt.custom_ops.ir.ops import FusedOp
from onnxopt.custom_ops.ir.sizes import (
    Hint,
    ceil_div,
    evaluate,
    maximum,
    power_of_two,
    product,
    round_up,
)
from onnxopt.custom_ops.lowering.context import Context
from onnxopt.custom_ops.lowering.emission.draft import Draft, Function, Tiling, column_reach
from onnxopt.custom_ops.lowering.emission.plan_builder import Integer
from onnxopt.custom_ops.lowering.kernel_record import INTERPRETED_ELEMENTS, KernelRecord
from onnxopt.custom_ops.lowering.memory.views import merge_axes
from onnxopt.custom_ops.lowering.ranges import reading_pass
from onnxopt.custom_ops.lowering.tiling.schedules import Schedule

TILE = 2048  # elements: 16 for each thread of four warps, a whole vector even of int8
_TRANSPOSING_WIDTH = 64  # leaves 32 rows, so that a transposing kernel loads whole sectors


def tile_width(columns: int, widest: int) -> int:
    """Return the widest tile that wastes no more than a quarter of its columns, or else 32."""
    width = min(power_of_two(columns), widest)
    while width > 32 and round_up(columns, width) * 3 > columns * 4:
        width //= 2
    return width


class Elementwise(KernelRecord):
    name = "elementwise"

    def __init__(self, context: Context, op: FusedOp) -> None:
        super().__init__(context, op)
        self._only_reads = isinstance(op.anchor, Range)
        self._walk = op = reading_pass(context, op) if self._only_reads else op
        self._output = output = context.view(op.output)
        alike = [op, *(s.op for s in op.side_outputs if s.op.output.shape == output.shape)]
        exprs = [expr for part in alike for expr in part.terms]
        made = {stage.output for part in alike for stage in part.stages}
        loads = [expr for expr in exprs if isinstance(expr, Load) and expr.tensor not in made]
        plain = [load.tensor for load in loads if not load.indices]
        self._loaded = [context.view(tensor).expanded(output.shape) for tensor in plain]
        self._stored = [context.view(part.output) for part in alike]
        self._needs_coordinates = (
            any(isinstance(expr, Coordinate) for expr in exprs)
            or len(plain) < len(loads)
            or len(alike) <= len(op.side_outputs)
        )

        # As many axes as possible go into the columns.
        axes = [a for a, extent in enumerate(output.shape) if extent != 1 or a == output.inner_axis]
        axes.sort(key=lambda a: (a == output.inner_axis, -abs(context.typical(output.strides[a]))))
        split = max(0, len(axes) - 1)
        while split and self._is_one_run(axes[split - 1 :]):
            split -= 1
        self._row_axes, self._column_axes = tuple(axes[:split]), tuple(axes[split:])
        self._rows = product(output.shape[axis] for axis in self._row_axes)
        self._columns = output.writable_extent(self._column_axes)

    def _is_one_run(self, axes: Sequence[int]) -> bool:
        if self._needs_coordinates or self._output.writable:
            return False
        shape = [self._output.shape[axis] for axis in axes]
        views = (*self._stored, *self._loaded)
        return all(len(merge_axes(shape, [v.strides[a] for a in axes])) <= 1 for v in views)

    @classmethod
    def takes(cls, op: FusedOp) -> bool:
        return isinstance(op.anchor, Range | None) and not op.splits

    def default(self, hint: Hint) -> Schedule:
        """One tile serves every size."""
        rows = self._rows
        steps = [v.strides[self._column_axes[-1]] for v in self._loaded] if self._row_axes else []
        widest = _TRANSPOSING_WIDTH if any(step not in (0, 1) for step in steps) else TILE
        if isinstance(rows, int):
            widest = max(widest, TILE // power_of_two(rows))
        most_columns = max(evaluate(self._columns, each) for each in self.context.hints)
        width = tile_width(most_columns, widest)
        height = min(TILE // width, power_of_two(rows)) if isinstance(rows, int) else TILE // width
        return Schedule(self.name, height, width, 1)

    def draft(self, schedule: Schedule) -> Draft:
        rows, columns = self._rows, self._columns
        if self.op.preamble:  # a block must store it, even for an empty tensor
            rows, columns = maximum(rows, 1), maximum(columns, 1)
        is_long = not isinstance(columns, int) or columns >= 2**30
        tiling = Tiling(self._row_axes, self._column_axes, column_reach(columns, schedule.columns))
        return Draft(
            {
                "row_count": self._rows,
                "column_count": Integer(columns, "i64") if is_long else columns,
                "ONLY_READS": int(self._only_reads),
                "LONG_COLUMNS": int(is_long),
                "BLOCK_ROWS": schedule.rows,
                "BLOCK_COLUMNS": schedule.columns,
            },
            {"EPILOGUE": Function(self._walk, tiling, only_reads=self._only_reads)},
            ceil_div(rows, schedule.rows) * ceil_div(columns, schedule.columns),
            rows,
        )


class ElementwiseGroup(KernelRecord):
    name = "elementwise_group"

    @classmethod
    def takes(cls, op: FusedOp) -> bool:
        return op.anchor is None and bool(op.siblings)

    def default(self, hint: Hint) -> Schedule:
        """Each part has the tile that it would have alone."""
        return Schedule(self.name, 1, TILE, 1)

    def draft(self, schedule: Schedule) -> Draft:
        records = [Elementwise(self.context, op) for op in self.op.unfused()]
        drafts = [record.draft(record.default(self.context.hints[0])) for record in records]
        roles = ["EPILOGUE", *(f"LATER.{index}.EPILOGUE" for index in range(len(drafts) - 1))]
        # If it knew each part's blocks, the compiler might pick one by a jump table in memory.
        parts = [{**draft.arguments, "row_count": Integer(draft.rows)} for draft in drafts]
        return Draft(
            {"parts": {str(index): part for index, part in enumerate(parts)}},
            {role: draft.functions["EPILOGUE"] for role, draft in zip(roles, drafts, strict=True)},
            sum(draft.blocks for draft in drafts),
            functools.reduce(maximum, (draft.rows for draft in drafts)),
        )

    @classmethod
    def for_interpreter(
        cls, known: Mapping[str, Any], rows: int, blocks: int
    ) -> tuple[dict[str, Any], int]:
        changes, blocks = {}, 0
        for part in (name.removesuffix("row_count") for name in known if "row_count" in name):
            rows, width = known[f"{part}row_count"], known[f"{part}BLOCK_COLUMNS"]
            height = min(power_of_two(rows), INTERPRETED_ELEMENTS // width)
            changes[f"{part}BLOCK_ROWS"] = height
            blocks += -(-rows // height) * -(-known[f"{part}column_count"] // width)
        return changes, blocks
