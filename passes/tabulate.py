"""Replace each chain from one byte to one byte by the table that the stock runtime gives for it.

That makes any activation exact and equally cheap, whatever its spelling and its constants.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnxopt.custom_ops.epilogue import Coordinate, Expr, Load, Lookup, Result, Scalar, clip
from onnxopt.custom_ops.ops import FusedOp, Region, Stage
from onnxopt.custom_ops.sizes import Formula
from onnxopt.custom_ops.tensor import BYTES, Tensor
from onnxopt.graph_index import GraphIndex
from onnxopt.passes import stock
from onnxopt.passes.refusal import Refusal


def tabulate(region: Region, index: GraphIndex) -> Region:
    """Return the region with tables in its epilogues."""
    return replace(region, ops=tuple(_tabulate(op, index) for op in region.ops))


def _tabulate(op: FusedOp, index: GraphIndex) -> FusedOp:
    sources = _sole_sources(op.stages)
    needed, stages = {op.output}, []
    for stage in reversed(op.stages):
        if stage.output not in needed:
            continue
        if _is_checkable_byte(stage.output) and sources[stage.output]:
            stage = _as_table(stage, sources[stage.output][0], index)
        needed.update(load.tensor for load in stage.loads)
        stages.append(stage)
    return replace(op, stages=tuple(reversed(stages)))


def _is_checkable_byte(tensor: Tensor) -> bool:
    return tensor.dtype in BYTES and bool(tensor.name)


def _sole_sources(stages: Sequence[Stage]) -> dict[Tensor, list[Tensor]]:
    """For each stage, the byte tensors of which it is a function alone, the earliest first."""
    sources: dict[Tensor, list[Tensor]] = {}
    for stage in stages:
        choices = [
            [*sources.get(load.tensor, ()), *[load.tensor] * _is_checkable_byte(load.tensor)]
            for load in stage.loads
        ]
        if not choices or any(map(_depends_on_position, stage.expression.walk())):
            choices = [[]]
        sources[stage.output] = [x for x in choices[0] if all(x in other for other in choices)]
    return sources


def _depends_on_position(expr: Expr) -> bool:
    return (
        isinstance(expr, Result | Coordinate)
        or (isinstance(expr, Load) and expr.indices is not None)
        or (isinstance(expr, Scalar) and isinstance(expr.value, Formula))
    )


def _as_table(stage: Stage, source: Tensor, index: GraphIndex) -> Stage:
    lowest = np.iinfo(source.dtype).min
    every = np.arange(lowest, lowest + 256).astype(source.dtype)
    try:
        table = stock.evaluate(index, {source.name: every}, stage.output.name, fused=True)
    except Refusal:  # a part that the stock runtime cannot run alone keeps its arithmetic
        return stage
    table = table.reshape(-1)
    low, high = int(table[0]), int(table[-1])
    if table.dtype == source.dtype and np.array_equal(table, every.clip(low, high)):
        return Stage(stage.output, clip(source, low, high))
    return Stage(stage.output, Lookup(table, Load(source) - lowest))
