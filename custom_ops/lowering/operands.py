"""The operands of a MatMul of two activations, as `kernels.operands` takes them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnxopt.custom_ops.ir.attention_ops import is_whole_stack
from onnxopt.custom_ops.ir.expressions import Load
from onnxopt.custom_ops.ir.ops import FusedOp, Requirement, Stage
from onnxopt.custom_ops.ir.sizes import Dim, Shape, is_multiple, product
from onnxopt.custom_ops.ir.tensor import INT8_TYPES, UINT8, Tensor
from onnxopt.custom_ops.lowering.context import Context
from onnxopt.custom_ops.lowering.emission.draft import Function, Member, Tiling, column_reach
from onnxopt.custom_ops.lowering.emission.plan_builder import Integer, Pointer
from onnxopt.custom_ops.lowering.memory.views import View

Tile = tuple[int, int]


def stack_tiling(x: Tensor, width: int) -> Tiling:
    """Return how tiles of this width walk a stack of matrices."""
    *leading, rows, columns = range(x.rank)
    return Tiling((rows,), (columns,), column_reach(x.shape[columns], width), tuple(leading))


def stack_operations(op: FusedOp) -> Dim:
    """Return the arithmetic of one such MatMul."""
    return 2 * product(op.output.shape) * op.inputs[0].shape[-1]


@dataclass(frozen=True)
class Operands:
    """Those of `op`, in tiles of `rows` by `depth` and of `depth` by `columns`."""

    context: Context
    op: FusedOp
    rows: int
    columns: int
    depth: int
    producers: Sequence[FusedOp] = ()  # of the operands that are computed in the kernel

    def loader(self, position: int) -> Function:
        """Return the function that gives a tile of the left operand, or of the right."""
        x = self.op.inputs[position]
        tile = Tensor(x.dtype, self._shape(position))
        # It is never stored. As scratch, it tells the function to give uint8 as int8.
        self.context.views[tile] = View.allocate(x.dtype, tile.shape, None)
        producer = self._producer(x)
        stages = (*(producer.stages if producer else ()), Stage(tile, Load(x), exact=True))
        return Function(FusedOp(None, (), stages), stack_tiling(tile, self._tiles[position][1]))

    def arguments(self) -> dict[str, Member]:
        """Return the kernel's `product`."""
        left, _, *zero_points = self.op.inputs
        depth = left.shape[-1]
        message = "a matrix has over 2**30 rows or columns"
        sizes = (depth, *self.op.output.shape[-2:])
        self.context.requirements += [Requirement(2**30 - size, message) for size in sizes]
        known = zero_points[0].data if zero_points else None
        is_above_lowest = known is not None and _as_int8(left, known.item()) > -128
        is_short = isinstance(depth, int) and depth <= 2 * self.depth
        return {
            "left": self._operand(0),
            "right": self._operand(1),
            # The compiler would unroll the whole loop if it knew where that ends.
            "loop_end": depth if is_short else Integer(depth),
            "INTEGERS": int(left.dtype in INT8_TYPES),
            "ZERO_PARTS": 1 if is_above_lowest else 2,
            # Triton 3.6 forgets what inner tuples hold, unless a constant comes after them by name.
            "trailer": 0,
        }

    @property
    def group(self) -> int:
        """How many matrices in a row have the same right operand, as grouped heads do."""
        x, shape = self.op.inputs[1], self._shape(1)
        if len(shape) < 3 or not isinstance(count := shape[-3], int):
            return 1
        producer = self._producer(x)
        sources = map(self.context.view, producer.side_inputs if producer else [x])
        is_shared = all(view.expanded(shape).strides[-3] == 0 for view in sources)
        return max(count, 1) if is_shared else 1

    @property
    def _tiles(self) -> tuple[Tile, Tile]:
        return (self.rows, self.depth), (self.depth, self.columns)

    def _shape(self, position: int) -> Shape:
        """Return the shape to which an operand is broadcast."""
        *leading, rows, columns = self.op.output.shape
        x = self.op.inputs[position]
        stack = x.shape[:-2] if is_whole_stack(x, self.op.output) else leading
        return (*stack, x.shape[-2], columns) if position else (*stack, rows, x.shape[-1])

    def _producer(self, x: Tensor) -> FusedOp | None:
        return next((op for op in self.producers if op.output is x), None)

    def _operand(self, position: int) -> dict[str, Member]:
        x, zero = self.op.inputs[position], None
        if x.dtype in INT8_TYPES:
            given = self.op.inputs[2 + position]
            if given.data is None or _as_int8(x, given.data.item()):
                zero = self.context.view(given)
        *_, rows, columns = shape = self._shape(position)
        is_plain = not self._producer(x) and _loads_as_it_is(self.context.view(x).expanded(shape))
        return {
            "rows": rows,
            "columns": columns,
            "zero": Pointer.to(zero) if zero else None,  # None where it is 0 as an int8
            "ZERO_SHIFT": 128 * bool(zero and _needs_a_shift(zero)),
            "WHOLE_ROWS": int(is_multiple(rows, self._tiles[position][0])),
            "PLAIN": int(is_plain),
        }


def _as_int8(x: Tensor, byte: int) -> int:
    return byte - 128 * (x.dtype == UINT8)


def _needs_a_shift(x: View) -> bool:
    return x.dtype == UINT8 and not x.flipped


def _loads_as_it_is(x: View) -> bool:
    """Tell whether one load gives a tile, with a mask along both of its axes."""
    return not _needs_a_shift(x) and 1 not in x.shape[-2:] and 0 not in x.strides[-2:]
