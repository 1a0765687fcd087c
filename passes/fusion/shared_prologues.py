"""Prologues that store their result, so that the first of several readers can take them.

- A MatMul takes a dynamic quantization. That pays for a row or a few, as in a decoding step, and
  at other sizes the lowering splits it again.
- A norm takes a residual add that no epilogue could, since it may broadcast a dynamic batch.
"""

from __future__ import annotations

from dataclasses import replace

from onnxopt.custom_ops.ir import anchors
from onnxopt.custom_ops.ir.float_ops import Normalization
from onnxopt.custom_ops.ir.ops import FusedOp, Region, Stage
from onnxopt.custom_ops.ir.tensor import FLOAT32
from onnxopt.passes.fusion.rewriting import (
    HasKernel,
    Rewriter,
    fits_one_kernel,
    is_pointwise,
    replacing,
    whole,
    with_loads_from,
)


def add_shared_prologues(region: Region, has_kernel: HasKernel) -> Region:
    """Return the region with such prologues."""
    rewriter, positions = Rewriter(region), {op: n for n, op in enumerate(region.ops)}

    def is_first_reader(op: FusedOp, chain: list[FusedOp]) -> bool:
        written = (x for each in chain for x in each.writes)
        readers = (use.op for x in written for use in region.uses.get(x, ()) if use.op)
        return all(other in chain or positions[other] >= positions[op] for other in readers)

    for op in region.ops:
        chain = _quantization(op, region, rewriter) or _before_a_norm(op, rewriter)
        if chain and not op.prologues and is_first_reader(op, chain):
            *views, prologue = _in_the_last_shape(chain)
            both = replace(op, prologues=(prologue,))
            if fits_one_kernel(both) and has_kernel(both):
                rewriter.remove(*chain)
                rewriter.add(*views)
                op = both
        rewriter.add(op)
    return rewriter.finish()


def _before_a_norm(norm: FusedOp, rewriter: Rewriter) -> list[FusedOp]:
    op = rewriter.producer(norm.inputs[0]) if isinstance(norm.anchor, Normalization) else None
    # A float16 is rounded only as it is stored.
    is_plain = op and is_pointwise(op) and op.output.dtype == FLOAT32
    if not op or not is_plain or not op.is_stored_as_prologue:
        return []
    # The epilogue would load what another thread may not have stored yet.
    return [] if any(op.output in part.side_inputs for part in norm.parts()) else [op]


def _quantization(matmul: FusedOp, region: Region, rewriter: Rewriter) -> list[FusedOp]:
    """Return the quantization of its input, and any reshape that only fixes the last size."""
    if not isinstance(matmul.anchor, anchors.MatMul):
        return []
    # Any other reader might want it in a layout from which the MatMul would need a copy.
    readers = (use.op if use.by_anchor else None for use in region.uses.get(matmul.inputs[0], ()))
    if not all(op and isinstance(op.anchor, anchors.MatMul) for op in readers):
        return []
    op = rewriter.producer(matmul.inputs[0])
    views: list[FusedOp] = []
    if op and isinstance(op.anchor, anchors.Reshape):
        if op.inputs[0].shape[:-1] != op.output.shape[:-1] or not op.inputs[0].rank:
            return []
        views.append(op)
        op = rewriter.exclusive_producer(op.inputs[0])
    if not op or op.anchor or not op.preamble or op.side_outputs:
        return []
    is_plain = len(op.stages) == 1 and all(load.indices is None for load in op.loads)
    return [op, *views] if is_plain else []


def _in_the_last_shape(chain: list[FusedOp]) -> list[FusedOp]:
    """Return views of what the quantization reads, and then the quantization of those."""
    op, y = chain[0], chain[-1].output
    if y is op.output:
        return [op]
    views = {x: whole(x, y.shape) for x in op.side_inputs if x.rank}
    value = with_loads_from(op.stages[0].expression, {x: v.output for x, v in views.items()})
    return [*views.values(), replacing(chain, replace(op, stages=(Stage(y, value, exact=True),)))]
