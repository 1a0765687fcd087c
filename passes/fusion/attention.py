"""Make one operator of a product, a softmax along its rows, and the product that reads that.

Only the structure counts. Any elementwise steps may stand between the three, and reshapes that keep
the last two axes, so long as nothing else reads what they make. Whatever differs stays as it is,
and runs in kernels of its own.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from onnxopt.custom_ops.ir import ops
from onnxopt.custom_ops.ir.attention_ops import ActivationProduct, Attention
from onnxopt.custom_ops.ir.expressions import Load
from onnxopt.custom_ops.ir.ops import FusedOp, Region, Stage
from onnxopt.custom_ops.ir.sizes import Shape
from onnxopt.custom_ops.ir.tensor import FLOAT16, FLOAT32, Tensor
from onnxopt.passes.fusion.fuse import MOST_STAGES, is_pointwise

_Makers = Mapping[Tensor, FusedOp]


def gather_attention(region: Region) -> Region:
    """Return the region with such operators."""
    uses = Counter([*region.outputs, *(x for op in region.ops for x in _uses(op))])
    operators: dict[Tensor, FusedOp] = {}  # in the order of running
    unshared: dict[Tensor, FusedOp] = {}
    for op in region.ops:
        if type(op.producer) is ActivationProduct and (found := _attention(op, unshared)):
            op, taken = found
            for part in taken:
                del operators[part.output]
        operators[op.output] = op
        if uses[op.output] == 1:
            unshared[op.output] = op
    return replace(region, ops=tuple(operators.values()))


def _uses(op: FusedOp) -> list[Tensor]:
    """Return what `op` reads: once for each input of its producer, and once for its stages."""
    loaded = {load.tensor for stage in op.stages for load in stage.loads}
    return [*op.inputs, *loaded.intersection(op.reads)]


def _attention(last: FusedOp, makers: _Makers) -> tuple[FusedOp, list[FusedOp]] | None:
    """Return the attention that ends with a product, and the other operators that it replaces."""
    weights = _chain(last.inputs[0], ops.Softmax, makers)
    scores = _chain(weights[0].inputs[0], ActivationProduct, makers) if weights else []
    if not scores:
        return None
    softmax, before = weights[0], scores[-1].output
    assert isinstance(softmax.producer, ops.Softmax)
    key_count = last.inputs[0].shape[-1]
    if softmax.producer.axis != before.rank - 1 or before.shape[-1] != key_count:
        return None
    shaped = _in_running_shapes([*scores, *weights], (*last.output.shape[:-1], key_count))
    if not shaped:
        return None
    sources = (*scores[0].inputs[:2], last.inputs[1])
    operands = [makers[x] for x in sources if x in makers and is_pointwise(makers[x])]
    *first, final = shaped[: len(scores)]
    if before.dtype == FLOAT16:  # as elsewhere in a kernel, it is not rounded on the way
        final = _ending_in(final, Tensor(FLOAT32, final.output.shape))
    attention = Attention((*first, final), tuple(shaped[len(scores) :]), tuple(operands))
    return replace(last, producer=attention), [*scores, *weights, *operands]


def _chain(x: Tensor, head: type[ops.Producer], makers: _Makers) -> list[FusedOp]:
    """Return the operators from a producer of the type `head` to `x`, if there are such."""
    pending = [[makers[x]]] if x in makers else []
    while pending:
        op, *_ = chain = pending.pop()
        if type(op.producer) is head:
            return chain
        if sum(len(each.stages) for each in chain) < MOST_STAGES:
            pending += ([makers[x], *chain] for x in _read_in_place(op) if x in makers)
    return []


def _read_in_place(op: FusedOp) -> list[Tensor]:
    """Return the tensors of which `op` takes, for each element, the one in that row and column."""
    if isinstance(op.producer, ops.Reshape):
        return [x for x in op.inputs if x.rank >= 2 and x.shape[-2:] == op.output.shape[-2:]]
    loads = [load for stage in op.stages for load in stage.loads]
    gathered = {load.tensor for load in loads if load.indices is not None}
    return [] if op.producer else [x for x in op.reads if x not in gathered]


def _in_running_shapes(chain: Sequence[FusedOp], shape: Shape) -> list[FusedOp]:
    """Restate a chain whose end is broadcast to `shape`, with an element for each of those.

    Return nothing if an operator that is broadcast depends on where its elements lie.
    """
    shaped: list[FusedOp] = []
    for op in reversed(chain):
        is_broadcast, earlier = op.output.shape != shape, shape
        if isinstance(op.producer, ops.Reshape):
            (x,) = op.inputs
            if x.shape != op.output.shape:
                if is_broadcast:
                    return []
                earlier = x.shape
            op = replace(
                op, producer=None, inputs=(), stages=(Stage(op.output, Load(x), exact=True),)
            )
        if is_broadcast and _depends_on_position(op):
            return []
        shaped.append(_ending_in(op, Tensor(op.output.dtype, shape)) if is_broadcast else op)
        shape = earlier
    return shaped[::-1]


def _depends_on_position(op: FusedOp) -> bool:
    return not is_pointwise(replace(op, producer=None))


def _ending_in(op: FusedOp, y: Tensor) -> FusedOp:
    return replace(op, stages=(*op.stages, Stage(y, Load(op.output), exact=True)))
