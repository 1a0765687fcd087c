"""Attention. The tile of keys orders the float sums, so it follows from the operator alone."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from onnxopt.custom_ops.ir.attention_ops import Attention as AttentionAnchor
from onnxopt.custom_ops.ir.expressions import Apply, Expr, Load, Result, Scalar, substituted
from onnxopt.custom_ops.ir.ops import FusedOp
from onnxopt.custom_ops.ir.sizes import Dim, Hint, ceil_div, is_multiple, power_of_two, round_up
from onnxopt.custom_ops.ir.tensor import FLOAT32, FLOATS, Tensor
from onnxopt.custom_ops.lowering.context import Context, at_least_one
from onnxopt.custom_ops.lowering.emission.draft import Draft, Function, Member, Members
from onnxopt.custom_ops.lowering.operands import Operands, stack_operations, stack_tiling
from onnxopt.custom_ops.lowering.per_kernel.product import StackRecord
from onnxopt.custom_ops.lowering.tiling.schedules import Schedule

# The sizes below are the largest that compile without spills, within 99 KiB of shared memory.
_MAX_ACCUMULATORS = 320  # of one row, in registers: its kept scores and its results
_FLOAT32_KEYS = 32  # in a tile; the TF32 split doubles each operand
_KEYS = 64
_MANY_KEYS = 128  # where scores are computed again, so that a short sequence needs one pass
_NARROW_HEAD, _WIDE_HEAD = 64, 128  # elements of a head that a block takes at a time
_MAX_PADDED_ROWS = 1.1  # tiles of 128 queries may add a tenth to those of 64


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
    min_blocks = 256  # two for each SM, so that one's softmax overlaps the other's MatMuls

    def __init__(self, context: Context, op: FusedOp) -> None:
        super().__init__(context, op)
        assert isinstance(op.anchor, AttentionAnchor)
        self._attention = op.anchor
        self._scoring = op.anchor.scores[0]
        self._weights = weights = _resolved(op.anchor.weights)
        self._is_guarded = _zeroes_nan(weights)
        is_plain = self._is_guarded or isinstance(weights, Result)
        self._streams = is_plain and op.inputs[1].dtype in FLOATS
        self._weights_role = None if self._streams else "WEIGHTS"
        self._key_count = count = self._scoring.output.shape[-1]
        room = _MAX_ACCUMULATORS - _fitted(op.output.shape[-1], _NARROW_HEAD, _WIDE_HEAD)
        is_short = isinstance(count, int) and 0 < count <= room
        self._keeps_scores = is_short and not self._streams

    @classmethod
    def takes(cls, op: FusedOp) -> bool:
        return isinstance(op.anchor, AttentionAnchor) and not op.splits

    @classmethod
    def operations(cls, op: FusedOp) -> Dim:
        assert isinstance(op.anchor, AttentionAnchor)
        return stack_operations(op.anchor.scores[0]) + stack_operations(op)

    def _tile(self) -> tuple[int, int, int]:
        """Return how many keys a block takes at a time, and how much of a key and of a value."""
        (queries, keys, *_), values = self._scoring.inputs, self.op.inputs[1]
        scores_in_float32 = FLOAT32 in (queries.dtype, keys.dtype)
        step = _fitted(queries.shape[-1], 32, _NARROW_HEAD if scores_in_float32 else _WIDE_HEAD)
        width = _fitted(values.shape[-1], 32, _WIDE_HEAD)
        if scores_in_float32 or values.dtype == FLOAT32:
            most = _FLOAT32_KEYS
        elif self._streams or self._keeps_scores or width > _NARROW_HEAD:
            most = _KEYS
        else:
            most = _MANY_KEYS
        return _fitted(self.context.typical(self._key_count), 32, most), step, width

    def schedules(self, hint: Hint) -> list[Schedule]:
        """A tall tile prepares each key less often."""
        keys, step, width = self._tile()
        rows = at_least_one(self.op.output.shape[-2], hint)
        is_narrow = self._takes_one_step(step) and max(step, width) <= _NARROW_HEAD
        is_narrow &= not self._stages_more_tiles
        is_tall = is_narrow and round_up(rows, 128) <= _MAX_PADDED_ROWS * round_up(rows, 64)
        num_stages = 2 if self._streams and is_narrow else 1
        heights = (128, 64) if is_tall else (64,)
        tiles = [Schedule(self.name, n, width, step, n // 16, num_stages, (keys,)) for n in heights]
        if self._streams and is_tall:  # the others hold too many scores, and would spill
            tiles.insert(0, tiles[0].two_per_sm())
        return tiles

    @property
    def _stages_more_tiles(self) -> bool:
        """Whether a bias, or a second source of an operand, may pass through shared memory too."""
        attention = self._attention
        parts = (*attention.scores, *attention.weights)
        loaded = {x for op in parts for x in op.side_inputs}
        made = {stage.output for op in parts for stage in op.stages}
        has_bias = any(x.rank >= 2 and 1 not in x.shape[-2:] for x in loaded - made)
        return has_bias or any(len(op.reads) > 1 for op in attention.operands)

    def _takes_one_step(self, step: int) -> bool:
        depth = self._scoring.inputs[0].shape[-1]
        return isinstance(depth, int) and depth <= step

    def _softmax(self) -> dict[str, Member]:
        softmax = self._attention.softmax
        table = softmax.exponentials
        return {
            "exponentials": None
            if table is None
            else self.context.constant(np.pad(table, (0, 256))),
            "rate": min((softmax.scale or 1.0) * math.log2(math.e), float(np.finfo(FLOAT32).max)),
            "gain": softmax.gain,
            "EXACT_QUOTIENT": int(softmax.exact_quotient),
        }

    def _operands(self, schedule: Schedule) -> tuple[Operands, Operands]:
        """Return those of the queries' MatMul, and of the weights'."""
        context, producers, (keys,) = self.context, self._attention.operands, schedule.window
        return (
            Operands(context, self._scoring, schedule.rows, keys, schedule.depth, producers),
            Operands(context, self.op, schedule.rows, schedule.columns, keys, producers),
        )

    def _own_arguments(self, schedule: Schedule) -> Members:
        kept = ceil_div(self._key_count, schedule.window[0]) if self._keeps_scores else 0
        return {"KEPT_TILES": kept}

    def draft(self, schedule: Schedule) -> Draft:
        op, attention, (keys,) = self.op, self._attention, schedule.window
        scoring, mixing = self._operands(schedule)

        def function(ops: Sequence[FusedOp]) -> Function:
            *before, last = (Function(each, stack_tiling(each.output, keys)) for each in ops)
            return Function(last.op, last.tiling, before=tuple(before))

        tiles = {
            "KEYS": keys,
            "STEP": schedule.depth,
            "ONE_STEP": int(self._takes_one_step(schedule.depth)),
            "WHOLE_KEYS": int(is_multiple(self._key_count, keys)),
            "BY_TABLE": int(attention.softmax.exponentials is not None),
        }
        return Draft(
            {
                "scoring": {**scoring.arguments(), **tiles},
                "mixing": mixing.arguments(),
                "softmax": self._softmax(),
                "GUARDED": int(self._is_guarded),
                **self._own_arguments(schedule),
                "BLOCK_ROWS": schedule.rows,
                "BLOCK_COLUMNS": schedule.columns,
            },
            {
                "QUERY": scoring.loader(0),
                "KEY": scoring.loader(1),
                "SCORES": function(attention.scores),
                **({role: function(attention.weights)} if (role := self._weights_role) else {}),
                "VALUE": mixing.loader(1),
                "EPILOGUE": Function(op, stack_tiling(op.output, schedule.columns)),
            },
            self.blocks(schedule),
            op.output.shape[-2],
        )
