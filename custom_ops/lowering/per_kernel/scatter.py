"""A scatter's two kernels: the inversion of its indices, and its reductions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from onnxopt.custom_ops.ir import ops, scatter_ops
from onnxopt.custom_ops.ir.sizes import Dim, Hint, ceil_div, is_positive, product
from onnxopt.custom_ops.lowering.emission.draft import Draft, Function, Tiling, column_reach
from onnxopt.custom_ops.lowering.emission.plan_builder import Pointer
from onnxopt.custom_ops.lowering.kernel_record import KernelRecord
from onnxopt.custom_ops.lowering.per_kernel.elementwise import tile_width
from onnxopt.custom_ops.lowering.tiling.schedules import Schedule

# Estimates. Both kernels wait on memory, so each thread has one element and blocks are many.
_TILE = 128
_LINKED_TILE = 64  # compared with itself, which leaves each thread 32 pairs in registers
_REDUCTIONS = ("add", "mul", "min", "max")  # in the order of the kernel's codes


class ScatterIndex(KernelRecord):
    name = "scatter_index"

    @classmethod
    def takes(cls, op: ops.FusedOp) -> bool:
        is_alone = op.is_simple and len(op.stages) == 1
        return isinstance(op.anchor, scatter_ops.ScatterIndex) and is_alone

    def default(self, hint: Hint) -> Schedule:
        assert isinstance(self.op.anchor, scatter_ops.ScatterIndex)
        return Schedule(self.name, _LINKED_TILE if self.op.anchor.links else _TILE, 1, 1)

    def draft(self, schedule: Schedule) -> Draft:
        anchor, indices = self.op.anchor, self.context.view(self.op.inputs[0])
        assert isinstance(anchor, scatter_ops.ScatterIndex)
        count = indices.shape[0]
        return Draft(
            {
                "indices": Pointer.to(indices),
                "fault": self.context.builder.fault(anchor.message),
                "row_count": count,
                "place_count": product(anchor.extents),
                "strides": indices.strides,
                "extents": anchor.extents,
                "LINKS": int(anchor.links),
                "BLOCK_ROWS": schedule.rows,
            },
            {"EPILOGUE": Function(self.op, Tiling((0,), (), 1))},
            is_positive(count) if anchor.links else ceil_div(count, schedule.rows),
            count,
        )

    @classmethod
    def for_interpreter(
        cls, known: Mapping[str, Any], rows: int, blocks: int
    ) -> tuple[dict[str, Any], int]:
        return ({}, blocks) if known["LINKS"] else super().for_interpreter(known, rows, blocks)


class ScatterReduce(KernelRecord):
    name = "scatter_reduce"

    @classmethod
    def takes(cls, op: ops.FusedOp) -> bool:
        return isinstance(op.anchor, scatter_ops.ScatterReduce) and not op.splits

    @classmethod
    def operations(cls, op: ops.FusedOp) -> Dim:
        return product(op.inputs[1].shape)

    def default(self, hint: Hint) -> Schedule:
        width = tile_width(self.context.typical(self.op.inputs[0].shape[1]), _TILE)
        return Schedule(self.name, _TILE // width, width, 1)

    def draft(self, schedule: Schedule) -> Draft:
        anchor, (x, updates, chains) = self.op.anchor, map(self.context.view, self.op.inputs)
        assert isinstance(anchor, scatter_ops.ScatterReduce)
        (rows, columns), axes = x.shape, tuple(range(self.op.output.rank))
        reach = column_reach(columns, schedule.columns)
        tiling = Tiling(axes[: anchor.axes], axes[anchor.axes :], reach)
        return Draft(
            {
                "x": Pointer.to(x),
                "updates": Pointer.to(updates),
                "chains": Pointer.to(chains),
                "row_count": rows,
                "column_count": columns,
                "update_count": updates.shape[0],
                "strides": x.strides,
                "update_strides": updates.strides,
                "REDUCTION": _REDUCTIONS.index(anchor.reduction),
                "BLOCK_ROWS": schedule.rows,
                "BLOCK_COLUMNS": schedule.columns,
            },
            {"EPILOGUE": Function(self.op, tiling)},
            ceil_div(rows, schedule.rows) * ceil_div(columns, schedule.columns),
            rows,
        )
