"""What the compiler knows of a kernel. Each kernel has one subclass, listed in `registry`."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from onnxopt.custom_ops.ir.ops import FusedOp
from onnxopt.custom_ops.ir.sizes import Dim, Hint, power_of_two, product
from onnxopt.custom_ops.lowering.context import Context
from onnxopt.custom_ops.lowering.emission.draft import Draft
from onnxopt.custom_ops.lowering.memory.views import View
from onnxopt.custom_ops.lowering.tiling.schedules import Schedule, Usage

INTERPRETED_ELEMENTS = 1 << 20  # of the largest tile on the interpreter


class KernelRecord(abc.ABC):
    """The class describes a kernel, and an instance lowers one operator to it."""

    name: ClassVar[str]  # of its module in `kernels/`, and of the function there
    min_blocks: ClassVar[int] = 512  # that fill an H100: about four small ones for each SM
    orders_its_own_sums: ClassVar[bool] = False  # so autotuning may not put another in its place

    def __init__(self, context: Context, op: FusedOp) -> None:
        self.context, self.op = context, op

    @classmethod
    @abc.abstractmethod
    def takes(cls, op: FusedOp) -> bool:
        """Tell whether the kernel can run all of `op` in one launch."""

    @classmethod
    def inner_axis(cls, op: FusedOp) -> int | None:
        """Return the axis that the kernel wants innermost, in its input and its output."""
        return None

    @classmethod
    def staging(cls, op: FusedOp, x: View) -> View | None:
        """Return a new place for the anchor's input, if the kernel cannot read it at `x`."""
        return None

    @classmethod
    def operations(cls, op: FusedOp) -> Dim:
        """Return the arithmetic of an operator that cannot be split."""
        return product((op.inputs[0] if op.inputs else op.output).shape)

    @classmethod
    def weight_bytes(cls, op: FusedOp) -> int:
        """Return what such an operator reads besides its tensors."""
        return 0

    @property
    def domain(self) -> Dim:
        """A size that is 1 at the shapes for which the kernel is made, and 0 at all others.

        A form that has a smaller domain runs throughout that, and never beyond it.
        """
        return 1

    @abc.abstractmethod
    def default(self, hint: Hint) -> Schedule | None:
        """Return the tile for this size, or None where another kernel or form is better."""

    def candidates(self, hint: Hint) -> Iterable[Schedule]:
        """Return the tiles that are worth measuring. None of them may change a result."""
        return ()

    def alternatives(self, hint: Hint) -> Iterator[Schedule]:
        """Yield the default with each choice reversed that rests on the cautious estimate."""
        default = self.default(hint)
        if default and default.max_registers:
            yield replace(default, max_registers=0)

    @property
    def details(self) -> object:
        """What decides the best tile, beside the operator's shapes and stages."""
        return ()

    @abc.abstractmethod
    def draft(self, schedule: Schedule) -> Draft:
        """Return the launch."""

    def drafted(self, schedule: Schedule) -> Draft:
        """Like `draft`, but each is made once."""
        return self.context.once((self, schedule), lambda: self.draft(schedule))

    @property
    def enough_blocks(self) -> int:
        """A launch with fewer leaves much of this GPU idle."""
        return self.context.gpu.scaled(self.min_blocks)

    def switch_point(self, small: Usage, large: Usage) -> int:
        """Return the amount of work from which `large`, a use of this kernel, replaces `small`."""
        return large.work * self.enough_blocks // large.blocks

    @classmethod
    def for_interpreter(
        cls, known: Mapping[str, Any], rows: int, blocks: int
    ) -> tuple[dict[str, Any], int]:
        """Return other constants and a count of blocks that give the same result in larger tiles.

        `known` holds a launch's constants and arguments. The interpreter's time depends on the
        number of operations far more than on their size.
        """
        width = known.get("BLOCK_COLUMNS", 4) * known.get("BLOCK_DEPTH", 1)
        return taller_tiles(known["BLOCK_ROWS"], width, rows, blocks)


def taller_tiles(height: int, width: int, rows: int, blocks: int) -> tuple[dict[str, Any], int]:
    """Return BLOCK_ROWS for the interpreter, and the blocks that it then takes."""
    column_tiles = blocks // -(-rows // height)
    taller = max(height, min(power_of_two(rows), INTERPRETED_ELEMENTS // width))
    return {"BLOCK_ROWS": taller}, column_tiles * -(-rows // taller)
