"""Let the first MatMul that reads a dynamically quantized tensor quantize it, as a prologue.

That pays for a row or a few, as in a decoding step. At other sizes the lowering splits it again.
The prologue stores its result, its scale and its zero point, so later MatMuls may read them too.
"""

from __future__ import annotations

from dataclasses import replace

from onnxopt.custom_ops.ir import anchors
from onnxopt.custom_ops.ir.ops import FusedOp, Region, Stage
from onnxopt.passes.fusion.rewriting import (
    HasKernel,
    Rewriter,
    fits_one_kernel,
    movement,
    replacing,
    with_loads_from,
)


def quantize_in_matmuls(region: Region, has_kernel: HasKernel) -> Region:
    """Return the region with such prologues."""
    rewriter, positions = Rewriter(region), {op: n for n, op in enumerate(region.ops)}

    def may_move(chain: list[FusedOp], matmul: FusedOp) -> bool:
        uses = [use for op in chain for x in op.writes for use in region.uses.get(x, ())]
        earlier = (use.op for use in uses if use.op and positions[use.op] < positions[matmul])
        # Any other reader might want it in a layout from which the MatMul would need a copy.
        readers = (use.op if use.by_anchor else None for use in region.uses[chain[-1].output])
        are_matmuls = all(op and isinstance(op.anchor, anchors.MatMul) for op in readers)
        return are_matmuls and all(op in chain for op in earlier)

    for op in region.ops:
        chain = _quantization(op, rewriter) if isinstance(op.anchor, anchors.MatMul) else []
        if chain and may_move(chain, op):
            *views, prologue = _in_the_last_shape(chain)
            both = replace(op, prologues=(prologue,))
            if fits_one_kernel(both) and has_kernel(both):
                rewriter.remove(*chain)
                rewriter.add(*views)
                op = both
        rewriter.add(op)
    return rewriter.finish()


def _quantization(matmul: FusedOp, rewriter: Rewriter) -> list[FusedOp]:
    """Return the quantization of its input, and any reshape that only fixes the last size."""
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
    whole = anchors.Slice((0,) * y.rank, (1,) * y.rank)  # unlike a reshape, never a copy
    views = {x: movement(whole, y.shape, x) for x in op.side_inputs if x.rank}
    value = with_loads_from(op.stages[0].expression, {x: v.output for x, v in views.items()})
    return [*views.values(), replacing(chain, replace(op, stages=(Stage(y, value, exact=True),)))]
