"""Lower an epilogue to instructions: its loads, its arithmetic and its store."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from onnxopt.custom_ops.ir import expressions
from onnxopt.custom_ops.ir.ops import Stage
from onnxopt.custom_ops.ir.sizes import Dim, is_nonnegative, product, round_up, terms
from onnxopt.custom_ops.ir.tensor import (
    BOOL,
    BYTES,
    FLOAT16,
    INDICES,
    INT8,
    INT32,
    UINT8,
    Array,
    Tensor,
)
from onnxopt.custom_ops.lowering.plan_builder import Integer, KernelArgument, PlanBuilder, Pointer
from onnxopt.custom_ops.lowering.program import Name, Program
from onnxopt.custom_ops.lowering.views import VECTOR_BYTES, View, merge_axes

_SIGN_SHIFTS = (0, 128, -128)  # literals, so that they cancel; other numbers are arguments


@dataclass(frozen=True)
class Tiling:
    """How a kernel's rows and columns walk the output. Each merges some axes, outermost first."""

    row_axes: tuple[int, ...]
    column_axes: tuple[int, ...]
    column_reach: Dim | None  # the kernel's columns stay below this, where that is known


def column_count(output: View, column_axes: Sequence[int]) -> Dim:
    """Return how many columns to store: the real ones, and spare ones up to a whole vector."""
    extent = product(output.shape[axis] for axis in column_axes)
    if isinstance(extent, int) and list(column_axes) == [output.lane]:
        return min(extent + output.writable, round_up(extent, VECTOR_BYTES))
    return extent


class Emitter:
    """Writes the program of one launch, and collects the arguments that the program reads."""

    def __init__(
        self, builder: PlanBuilder, view_of: Callable[[Tensor], View], output: View, tiling: Tiling
    ) -> None:
        self.program = Program()
        self._emit = self.program.emit
        self.arguments: list[KernelArgument] = []
        self._builder, self._view_of = builder, view_of
        self._output, self._tiling = output, tiling
        self._names: dict[object, Name] = {}

    def emit(self, stages: Sequence[Stage]) -> None:
        """Compute the stages, and store the last."""
        for stage in stages:
            value = self._names[stage.output] = self._expression(stage.expression)
        output, columns = self._output, self._tiling.column_axes
        value = self.program.shift(value, -128 * output.flipped)
        pointers, _ = self._address(output, dict(enumerate(output.strides)), whole_tile=True)
        mask = self._mask(True, column_count(output, columns))
        self._emit("store", pointers, value, mask or "live")

    def _expression(self, expr: expressions.Expr) -> Name:
        if expr not in self._names:
            self._names[expr] = self._new_expression(expr)
        return self._names[expr]

    def _new_expression(self, expr: expressions.Expr) -> Name:
        match expr:
            case expressions.Apply("add" | "sub" as name, (x, expressions.Scalar(int() as amount))):
                if amount in _SIGN_SHIFTS:
                    signed = amount if name == "add" else -amount
                    return self.program.shift(self._expression(x), signed)
        operands = [self._expression(operand) for operand in expr.operands]
        match expr:
            case expressions.Apply(instruction):
                return self._emit(instruction, *operands)
            case expressions.Scalar(float() as value):
                return self._argument(value)
            case expressions.Scalar(value):
                assert not isinstance(value, float)
                fits = not isinstance(value, int) or -(2**31) <= value < 2**31
                return self._argument(Integer(value, "i32" if fits else "i64"))
            case expressions.Coordinate(axis):
                return self._coordinate(axis)
            case expressions.Load(tensor, None) if tensor in self._names:
                return self._names[tensor]
            case expressions.Load():
                return self._load(expr)
            case expressions.Lookup(table):
                return self._lookup(table, operands[0])
            case expressions.Guard(message=message):
                broken = self._emit("and", self._emit("not", operands[1]), "live")
                inside = self._emit("less", "columns", self._size(self._column_extent))
                fault = self._argument(self._builder.fault(message))
                self._emit("flag", fault, self._emit("and", broken, inside))
                return operands[0]
        assert isinstance(expr, expressions.Result)
        return "result"

    def _lookup(self, table: Array, index: Name) -> Name:
        """Tables hold int8, as activations do, so an entry can be stored as it is."""
        shift = 128 * (table.dtype == UINT8)
        stored = self._builder.constant((table.astype(INT32) - shift).astype(INT8))
        entry = self._emit("lookup", self._argument(Pointer.to(stored)), index)
        return self.program.shift(entry, shift)

    def _load(self, load: expressions.Load) -> Name:
        view = self._view_of(load.tensor)
        indices = load.indices
        if indices is None:
            view = view.expanded(self._output.shape)
            indices = tuple(range(len(view.shape)))
        axes = list(zip(indices, view.strides, strict=True))
        strides = {index: stride for index, stride in axes if isinstance(index, int)}
        pointers, (by_rows, by_columns) = self._address(view, strides, whole_tile=False)
        for index, stride in axes:
            if not isinstance(index, int):
                pointers = self._offset(pointers, view, self._expression(index), stride)
        limit = self._column_extent
        if view.lane is not None and (indices[view.lane],) == self._tiling.column_axes:
            stored = column_count(self._output, self._tiling.column_axes)
            # Stray indices would be reported as faults, so integers are read to their end only.
            if isinstance(spare := stored - limit, int) and view.dtype not in INDICES:
                limit = stored if spare <= view.readable else limit
        mask = self._mask(by_rows, limit if by_columns else None)
        value = self._emit("masked_load", pointers, mask) if mask else self._emit("load", pointers)
        if view.dtype in BYTES:
            return self.program.shift(self._emit("to_int", value), 128 * view.flipped)
        widen = {BOOL: "to_bool", FLOAT16: "to_float"}.get(view.dtype)
        return self._emit(widen, value) if widen else value

    def _address(
        self, view: View, strides: Mapping[int, Dim], *, whole_tile: bool
    ) -> tuple[Name, tuple[bool, bool]]:
        """Return the pointers for `strides` along the output's axes, and what they vary with."""
        pointers = self._once(replace(Pointer.to(view), offset=0))
        if view.offset != 0:
            pointers = self._emit("add", pointers, self._size(view.offset, long=True))
        varies = []
        for index, axes in (("rows", self._tiling.row_axes), ("columns", self._tiling.column_axes)):
            runs = merge_axes(
                [self._output.shape[axis] for axis in axes], [strides.get(a, 0) for a in axes]
            )
            if not runs and (whole_tile or (index == "columns" and axes == (view.lane,))):
                # Only index 0 is live, so any stride will do that keeps the vectors aligned.
                runs = [(1, 1 if index == "columns" else VECTOR_BYTES)]
            extents = [extent for extent, _ in runs]
            for position, (_, stride) in enumerate(runs):
                if stride != 0 or whole_tile:
                    digit = self._digit(index, extents, position)
                    pointers = self._offset(pointers, view, digit, stride)
            varies.append(any(stride != 0 for _, stride in runs))
        return pointers, (varies[0], varies[1])

    def _offset(self, pointers: Name, view: View, index: Name, stride: Dim) -> Name:
        if stride != 1:
            length = view.storage.length
            if not isinstance(length, int) or length >= 2**30:
                index = self._emit("to_long", index)
            index = self._emit("mul", index, self._size(stride, long=True))
        return self._emit("add", pointers, index)

    def _digit(self, index: Name, extents: Sequence[Dim], position: int) -> Name:
        """Return the coordinate along one of the axes, of these extents, that `index` merges."""
        if (inner := product(extents[position + 1 :])) != 1:
            index = self._emit("quotient", index, self._size(inner))
        if product(extents[:position]) != 1:
            index = self._emit("remainder", index, self._size(extents[position]))
        return index

    def _coordinate(self, axis: int) -> Name:
        for index, axes in (("rows", self._tiling.row_axes), ("columns", self._tiling.column_axes)):
            if axis in axes:
                extents = [self._output.shape[other] for other in axes]
                return self._emit("to_int", self._digit(index, extents, axes.index(axis)))
        return self._emit("mul", "rows", 0)

    def _mask(self, by_rows: bool, column_limit: Dim | None) -> Name | None:
        reach = self._tiling.column_reach
        if column_limit is None or (reach is not None and is_nonnegative(column_limit - reach)):
            return "live" if by_rows else None
        inside = self._emit("less", "columns", self._size(column_limit, long=True))
        return self._emit("and", "live", inside) if by_rows else inside

    @property
    def _column_extent(self) -> Dim:
        return product(self._output.shape[axis] for axis in self._tiling.column_axes)

    def _size(self, size: Dim, *, long: bool = False) -> Name:
        """Known sizes and factors are literals, from which the compiler learns the alignment."""
        if isinstance(size, int):
            return size
        factor = math.gcd(VECTOR_BYTES, *(coefficient for _, coefficient in terms(size)))
        value = self._once(Integer(size // factor, "i64" if long else "i32"))
        return value if factor == 1 else self._emit("mul", value, factor)

    def _once(self, value: Pointer | Integer) -> Name:
        if value not in self._names:
            self._names[value] = self._argument(value)
        return self._names[value]

    def _argument(self, value: KernelArgument) -> Name:
        self.arguments.append(value)
        return self._emit("argument", len(self.arguments) - 1)
