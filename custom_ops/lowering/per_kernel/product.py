"""MatMuls of two activations. The step along K is fixed, since it orders a float sum."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Mapping
from typing import Any

from onnxopt.custom_ops.ir.attention_ops import BatchedMatMul
from onnxopt.custom_ops.ir.ops import FusedOp
from onnxopt.custom_ops.ir.sizes import Dim, Hint, ceil_div, power_of_two, product
from onnxopt.custom_ops.ir.tensor import INT8_TYPES
from onnxopt.custom_ops.lowering.context import at_least_one
from onnxopt.custom_ops.lowering.emission.draft import Draft, Function
from onnxopt.custom_ops.lowering.kernel_record import KernelRecord
from onnxopt.custom_ops.lowering.operands import Operands, stack_operations, stack_tiling
from onnxopt.custom_ops.lowering.tiling.gemm_tiles import MIN_BLOCKS
from onnxopt.custom_ops.lowering.tiling.schedules import Schedule

_INT8_STEP, _FLOAT_STEP = 64, 32  # along K
_WIDEST = 64  # both operands pass through registers, which leaves no room for a wider accumulator
_TALLEST_INTERPRETED = 2048


class StackRecord(KernelRecord):
    """The base of the kernels in which a block takes one tile of one matrix of a batch."""

    min_blocks = MIN_BLOCKS

    @abc.abstractmethod
    def schedules(self, hint: Hint) -> list[Schedule]:
        """Return the tiles that suit the matrices, the largest first."""

    def default(self, hint: Hint) -> Schedule | None:
        """The largest tile that fills the GPU, or else the smallest."""
        tiles = self.schedules(hint)
        filling = (s for s in tiles if at_least_one(self.blocks(s), hint) >= self.enough_blocks)
        return next(filling, tiles[-1] if tiles else None)

    def candidates(self, hint: Hint) -> Iterable[Schedule]:
        return self.schedules(hint)

    def blocks(self, schedule: Schedule) -> Dim:
        """Return the size of a launch."""
        *leading, rows, columns = self.op.output.shape
        tiles = ceil_div(rows, schedule.rows) * ceil_div(columns, schedule.columns)
        return product(leading) * tiles

    @classmethod
    def for_interpreter(
        cls, known: Mapping[str, Any], rows: int, blocks: int
    ) -> tuple[dict[str, Any], int]:
        height = known["BLOCK_ROWS"]
        taller = max(height, min(power_of_two(rows), _TALLEST_INTERPRETED))
        # Only the first operand has the output's rows, and its last tile may now run past them.
        whole_rows = next(name for name in known if name.endswith(".left.WHOLE_ROWS"))
        changes = {"BLOCK_ROWS": taller, whole_rows: 0}
        return changes, blocks // -(-rows // height) * -(-rows // taller)


class Product(StackRecord):
    name = "product"

    @classmethod
    def takes(cls, op: FusedOp) -> bool:
        return type(op.anchor) is BatchedMatMul and not op.splits

    @classmethod
    def operations(cls, op: FusedOp) -> Dim:
        return stack_operations(op)

    def schedules(self, hint: Hint) -> list[Schedule]:
        rows, columns = (at_least_one(size, hint) for size in self.op.output.shape[-2:])
        width = min(max(power_of_two(columns), 16), _WIDEST)
        step = _INT8_STEP if self.op.inputs[0].dtype in INT8_TYPES else _FLOAT_STEP
        heights = [128, 64] if rows > 64 else [64 if rows > 16 else 16]
        return [Schedule(self.name, n, width, step, max(4, n // 16), 2) for n in heights]

    def draft(self, schedule: Schedule) -> Draft:
        op = self.op
        operands = Operands(self.context, op, schedule.rows, schedule.columns, schedule.depth)
        return Draft(
            {"operands": operands.arguments(), **schedule.tile},
            {
                "LEFT": operands.loader(0),
                "RIGHT": operands.loader(1),
                "EPILOGUE": Function(op, stack_tiling(op.output, schedule.columns)),
            },
            self.blocks(schedule),
            op.output.shape[-2],
        )
