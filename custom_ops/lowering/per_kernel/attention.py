"""Attention. The tile of keys orders the float sums, so it follows from the operator alone."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from onnxopt.custom_ops.ir.attention_ops import Attention as AttentionProducer
from onnxopt.custom_ops.ir.expressions import Apply, Expr, Load, Result, Scalar, substituted
from onnxopt.custom_ops.ir.ops import FusedOp
from onnxopt.custom_ops.ir.sizes import Dim, Hint, is_multiple, power_of_two
from onnxopt.custom_ops.ir.tensor import BYTES, FLOAT16, FLOAT32, FLOATS, Tensor
from onnxopt.custom_ops.lowering.context import Context, at_least_one
from onnxopt.custom_ops.lowering.draft import Draft, Function, Member
from onnxopt.custom_ops.lowering.operands import Operands, stack_operations, stack_tiling
from onnxopt.custom_ops.lowering.per_kernel.product import StackRecord
from onnxopt.custom_ops.lowering.schedules import Schedule

_MOST_KEPT = 256  # keys whose scores stay in registers, 128 for each thread


def _fitted(size: Dim, least: int, most: int) -> int:
    """Return the tile that holds `size`, within these limits."""
    return min(max(power_of_two(size), least), most) if isinstance(size, int) else most


def _resolved(ops: Sequence[FusedOp]) -> Expr:
    """Return the last stage as one expression."""
    values: dict[Tensor, Expr] = {}

    def value_of(expr: Expr) -> Expr:
        return values.get(expr.tensor, expr) if isinstance(expr, Load) else expr

    for stage in (stage for op in ops for stage in op.stages):
        values[stage.output] = substituted(stage.expression, value_of)
    return values[ops[-1].output]


def _zeroes_nan(weights: Expr) -> bool:
    match weights:
        case Apply(
            "where", (Apply("not", (Apply("equal", (Result(), Result())),)), Scalar(0.0), Result())
        ):
            return True
    return False


class Attention(StackRecord):
    name = "attention"

    def __init__(self, context: Context, op: FusedOp) -> None:
        super().__init__(context, op)
        assert isinstance(op.producer, AttentionProducer)
        self._attention = op.producer
        self._scoring = op.producer.scores[0]
        weights = _resolved(op.producer.weights)
        self._is_guarded = _zeroes_nan(weights)
        is_plain = self._is_guarded or isinstance(weights, Result)
        self._streams = is_plain and op.inputs[1].dtype in FLOATS
        self._key_count = self._scoring.output.shape[-1]

    @classmethod
    def takes(cls, op: FusedOp) -> bool:
        return isinstance(op.producer, AttentionProducer) and not op.splits

    @classmethod
    def operations(cls, op: FusedOp) -> Dim:
        assert isinstance(op.producer, AttentionProducer)
        return stack_operations(op.producer.scores[0]) + stack_operations(op)

    def _tile(self) -> tuple[int, int, int]:
        """Return how many keys a block takes at a time, and how much of a key and of a value."""
        queries, values = self._scoring.inputs[0], self.op.inputs[1]
        if not self.context.tensor_cores:
            return 32, 16, _fitted(values.shape[-1], 16, 64)
        step = _fitted(queries.shape[-1], 32, 64 if queries.dtype == FLOAT32 else 128)
        width = _fitted(values.shape[-1], 32, 128)
        operands = (*self._scoring.inputs[:2], values)
        loaded = {x.dtype for op in self._attention.operands for x in op.reads}
        if FLOAT32 in {x.dtype for x in operands} | loaded:
            return _fitted(self._key_count, 32, 64 if max(step, width) <= 64 else 32), step, width
        is_short = isinstance(self._key_count, int) and self._key_count <= _MOST_KEPT
        keeps = is_short and not self._streams and all(x.dtype in BYTES for x in operands)
        return _fitted(self._key_count, 32, _MOST_KEPT if keeps else 64), step, width

    def _schedules(self, hint: Hint) -> list[Schedule]:
        keys, step, width = self._tile()
        rows = at_least_one(self.op.output.shape[-2], hint)
        if not self.context.tensor_cores:
            return [Schedule(self.name, 32, width, step, 4, 1, (keys,))]
        heights = [64, 128] if rows > 64 else [64]
        return [Schedule(self.name, n, width, step, n // 16, 2, (keys,)) for n in heights]

    def default(self, hint: Hint) -> Schedule:
        return self._schedules(hint)[0]

    def candidates(self, hint: Hint) -> Iterable[Schedule]:
        return self._schedules(hint)

    def _softmax(self) -> dict[str, Member]:
        softmax = self._attention.softmax
        table = softmax.exponentials
        return {
            "exponentials": None if table is None else self.context.constant(np.pad(table, (0, 1))),
            "scale": softmax.scale,
            "gain": softmax.gain,
            "EXACT_QUOTIENT": int(softmax.exact_quotient),
        }

    def draft(self, schedule: Schedule) -> Draft:
        op, attention, (keys,) = self.op, self._attention, schedule.window
        context, makers, count = self.context, attention.operands, self._key_count
        scoring = Operands(context, self._scoring, schedule.rows, keys, schedule.depth, makers)
        mixing = Operands(context, op, schedule.rows, schedule.columns, keys, makers)

        def function(ops: Sequence[FusedOp]) -> Function:
            *before, last = (Function(each, stack_tiling(each.output, keys)) for each in ops)
            return Function(last.op, last.tiling, before=tuple(before))

        tiles = {"KEYS": keys, "STEP": schedule.depth, "WHOLE_KEYS": int(is_multiple(count, keys))}
        return Draft(
            {
                "scoring": {**scoring.arguments(), **tiles},
                "mixing": mixing.arguments(),
                "softmax": self._softmax(),
                "GUARDED": int(self._is_guarded),
                "HALF_VALUES": int(op.inputs[1].dtype == FLOAT16),
                "ONE_TILE": int(isinstance(count, int) and count <= keys),
                "BLOCK_ROWS": schedule.rows,
                "BLOCK_COLUMNS": schedule.columns,
            },
            {
                "QUERY": scoring.loader(0),
                "KEY": scoring.loader(1),
                "SCORES": function(attention.scores),
                **({} if self._streams else {"WEIGHTS": function(attention.weights)}),
                "VALUE": mixing.loader(1),
                "EPILOGUE": Function(op, stack_tiling(op.output, schedule.columns)),
            },
            self.blocks(schedule),
            op.output.shape[-2],
            schedule.warps,
            schedule.pipelining,
        )
