"""Write a generated function: the loads, the arithmetic and the stores of an operator's stages."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from onnxopt.custom_ops.ir import expressions
from onnxopt.custom_ops.ir.ops import Stage
from onnxopt.custom_ops.ir.plan import Instruction
from onnxopt.custom_ops.ir.sizes import Formula, Shape
from onnxopt.custom_ops.ir.tensor import (
    BOOL,
    FLOAT16,
    INDICES,
    INT8,
    INT8_TYPES,
    INT32,
    UINT8,
    Array,
    Tensor,
)
from onnxopt.custom_ops.lowering.context import Context
from onnxopt.custom_ops.lowering.emission.addressing import Addressing
from onnxopt.custom_ops.lowering.emission.draft import Function
from onnxopt.custom_ops.lowering.emission.plan_builder import Integer, KernelArgument, Pointer
from onnxopt.custom_ops.lowering.emission.program import Name, Program
from onnxopt.custom_ops.lowering.memory.views import RANGE_PITCH, RANGE_SLOTS

_SIGN_SHIFTS = (0, 128, -128)  # literals, so that they cancel; other numbers are arguments


class Emitter:
    """Writes one function. What that reads joins `arguments`, which a kernel's functions share.

    With `as_broadcast`, a tensor of the output's shape is loaded as if its batch might be 1.
    """

    def __init__(
        self,
        context: Context,
        arguments: list[KernelArgument],
        function: Function,
        *,
        as_broadcast: bool = False,
    ) -> None:
        self._context, self._function, self._as_broadcast = context, function, as_broadcast
        self._program = Program(arguments)
        self._emit, self._argument = self._program.emit, self._program.argument
        self._names: dict[object, Name] = {}
        self._result: Name = "result"
        self._walk(function)

    def _walk(self, function: Function) -> None:
        self._output = self._context.view(function.op.output)
        self._at = Addressing(self._program, function.tiling, self._output.shape)

    def write(self, role: str) -> tuple[Instruction, ...]:
        """Return the instructions of an EPILOGUE, or of a function that gives its result."""
        op, earlier = self._function.op, self._function.earlier
        for function in self._function.before:
            self._walk(function)
            self._compute(function.op.stages, "result")
        self._walk(self._function)
        for number in op.preamble:
            self._fill(number.output, self._compute(number.stages, 0))
        if earlier:
            self._compute(earlier.stages, "earlier")
        value = self._compute(op.stages, "result")
        if not role.endswith("EPILOGUE"):
            if self._function.also_stores:
                self._emit("side_store", *self._store_operands(value))
            if role == "PROLOGUE" and op.is_stored_as_prologue:
                pointers, stored, mask = self._store_operands(value)
                self._emit("side_store", pointers, stored, self._emit("and", mask, "stores"))
            self._give(value)
            return self._program.finish()
        main, whole = self._store_operands(value), self._at
        ranges = self._ranges(op.output, whole, (0,) * op.output.rank)
        # The kernel widens one range itself, once for all the calls of its epilogue.
        deferred = ranges.pop() if ranges and not self._function.only_reads else None
        self._widen(ranges)
        for side in op.side_outputs:
            if not side.op.anchor:
                self._output = self._context.view(side.op.output)
                self._at = whole.part(side.starts, self._output.shape)
                self._emit("side_store", *self._store_operands(self._compute(side.op.stages, 0)))
                self._widen(self._ranges(side.op.output, whole, side.starts))
        if deferred:
            self._emit("store_with_range", *main, *deferred)
        elif not self._function.only_reads:
            self._emit("store", *main)
        return self._program.finish()

    def _give(self, value: Name) -> None:
        if self._output.dtype in INT8_TYPES:
            self._emit("give", self._program.stored(value, -128 * self._output.flipped))
        elif self._output.dtype == FLOAT16:
            self._emit("give_float", self._emit("to_half", value))
        else:
            self._emit("give_float", value)

    def _fill(self, number: Tensor, value: Name) -> None:
        view = self._context.view(number)
        stored = self._program.shift(value, -128 * view.flipped)
        self._emit("fill", self._argument(Pointer.to(view)), stored, view.repeats)

    def _widen(self, ranges: Sequence[tuple[Name, Name]]) -> None:
        for slot, values in ranges:
            self._emit("widen_range", slot, values)

    def _ranges(self, y: Tensor, whole: Addressing, starts: Shape) -> list[tuple[Name, Name]]:
        """Return this block's slot in each range that `y` is part of, and the values that count.

        `y` lies from `starts` on in `whole`. Spare rows and columns never enter a range.
        """
        ranges = []
        for piece, ends in self._context.ranges.get(y, ()):
            at = whole.part(tuple(map(operator.add, starts, piece.starts)), piece.shape)
            real = at.mask(by_rows=True, columns=at.column_extent, always=True)
            assert real
            pointer = self._argument(Pointer.to(self._context.view(ends), "i32"))
            slot = self._emit("own_slot", pointer, RANGE_SLOTS, RANGE_PITCH)
            ranges.append((slot, self._emit("where", real, self._names[y], 0)))
        return ranges

    def _compute(self, stages: Sequence[Stage], result: Name) -> Name:
        # Only stages carry over: another operator may share an expression, at another place.
        self._names = {x: name for x, name in self._names.items() if isinstance(x, Tensor)}
        self._result = result
        for stage in stages:
            value = self._names[stage.output] = self._expression(stage.expression)
        return value

    def _store_operands(self, value: Name) -> tuple[Name, Name, Name]:
        output, at = self._output, self._at
        pointers, _ = at.address(output, dict(enumerate(output.strides)), whole_tile=True)
        mask = at.mask(by_rows=True, columns=output.writable_extent(at.column_axes))
        assert mask
        return pointers, self._program.stored(value, -128 * output.flipped), mask

    def _expression(self, expr: expressions.Expr) -> Name:
        if expr not in self._names:
            self._names[expr] = self._new_expression(expr)
        return self._names[expr]

    def _new_expression(self, expr: expressions.Expr) -> Name:
        match expr:
            case expressions.Apply("add" | "sub" as name, (x, expressions.Scalar(int() as amount))):
                if amount in _SIGN_SHIFTS:
                    signed = amount if name == "add" else -amount
                    return self._program.shift(self._expression(x), signed)
            # A size or a coordinate that is about to be widened must not pass through int32.
            case expressions.Apply("to_long", (expressions.Coordinate(axis),)):
                return self._at.coordinate(axis, long=True)
            case expressions.Apply("to_long" | "to_float" as name, (expressions.Scalar(size),)):
                if isinstance(size, Formula):
                    return self._emit(name, self._argument(Integer(size, "i64")))
        operands = [self._expression(operand) for operand in expr.operands]
        match expr:
            case expressions.Apply("small_to_float", (_, expressions.Scalar(float() as zero))):
                return self._program.int8_to_float(operands[0], zero, operands[1])
            case expressions.Apply(instruction):
                return self._emit(instruction, *operands)
            case expressions.Scalar(float() as value):
                return self._argument(value)
            case expressions.Scalar(value):
                assert not isinstance(value, float)
                fits = not isinstance(value, int) or -(2**31) <= value < 2**31
                return self._argument(Integer(value, "i32" if fits else "i64"))
            case expressions.Coordinate(axis):
                return self._at.coordinate(axis)
            case expressions.Load(tensor, None) if tensor in self._names:
                return self._names[tensor]
            case expressions.Load():
                return self._load(expr)
            case expressions.Lookup(table):
                return self._lookup(table, operands[0])
            case expressions.Guard(message=message):
                real = self._at.mask(by_rows=True, columns=self._at.column_extent, always=True)
                assert real
                fault = self._argument(self._context.builder.fault(message))
                self._emit("flag", fault, self._emit("and", self._emit("not", operands[1]), real))
                return operands[0]
        assert isinstance(expr, expressions.Result)
        return self._result

    def _lookup(self, table: Array, index: Name) -> Name:
        """Lookup tables hold int8, as activations do, so an entry can be stored as it is."""
        shift = 128 * (table.dtype == UINT8)
        stored = self._context.builder.constant((table.astype(INT32) - shift).astype(INT8))
        entry = self._emit("lookup", self._argument(Pointer.to(stored)), index)
        return self._program.shift(entry, shift)

    def _load(self, load: expressions.Load) -> Name:
        view, at = self._context.view(load.tensor), self._at
        indices, period = load.indices, None
        if indices is None:
            if self._as_broadcast or view.shape != self._output.shape:
                period = at.row_period(view)
            if period is None:
                view = view.expanded(self._output.shape)
            indices = tuple(range(len(view.shape)))
        axes = [
            (index, stride)
            for index, stride, extent in zip(indices, view.strides, view.shape, strict=True)
            if extent != 1 or not isinstance(index, expressions.Scalar)
        ]
        strides = {index: stride for index, stride in axes if isinstance(index, int)}
        pointers, (by_rows, by_columns) = at.address(view, strides, whole_tile=False, period=period)
        for index, stride in axes:
            if not isinstance(index, int):
                pointers = at.offset(pointers, view, self._expression(index), stride)
        if view.is_range:
            return self._emit("largest_slot", pointers, RANGE_SLOTS, RANGE_PITCH)
        limit = at.column_extent
        if view.inner_axis is not None and (indices[view.inner_axis],) == at.column_axes:
            stored = self._output.writable_extent(at.column_axes)
            # Stray indices would be reported as faults, so integers are read to their end only.
            is_index = view.dtype in INDICES and not view.storage.zeroed
            if isinstance(spare := stored - limit, int) and not is_index:
                limit = stored if spare <= view.readable else limit
        mask = at.mask(by_rows=by_rows, columns=limit if by_columns else None)
        for index, extent in zip(indices, view.shape, strict=True):
            if not isinstance(index, int) and not isinstance(extent, int):
                present = self._emit("less_equal", 0, self._expression(index))
                mask = self._emit("and", mask, present) if mask else present
        value = self._emit("masked_load", pointers, mask) if mask else self._emit("load", pointers)
        if view.dtype in INT8_TYPES:
            widen = "from_int8" if view.flipped or view.dtype == INT8 else "to_int"
            return self._program.shift(self._emit(widen, value), 128 * view.flipped)
        convert = {BOOL: "to_bool", FLOAT16: "to_float"}.get(view.dtype)
        return self._emit(convert, value) if convert else value
