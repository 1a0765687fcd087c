"""Let an epilogue reach the kernel that lies beyond transposes and reshapes.

A channels-last model transposes a convolution's result before it adds a bias or applies an
activation. That work is done in the convolution's own shape instead, on side inputs that are seen
through the opposite views, and the views then apply to its result.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from onnxopt.custom_ops.ir import ops
from onnxopt.custom_ops.ir.expressions import Apply, Expr, Load, Lookup, Result
from onnxopt.custom_ops.ir.ops import FusedOp, Region, Stage
from onnxopt.custom_ops.ir.sizes import Shape
from onnxopt.custom_ops.ir.tensor import FLOAT16, Tensor
from onnxopt.passes.fusion.fuse import MOST_STAGES, is_pointwise, source_nodes


def hoist(region: Region) -> Region:
    """Return the region with such epilogues merged into their kernels."""
    readers = Counter([*region.outputs, *(x for op in region.ops for x in op.reads)])
    makers: dict[Tensor, FusedOp] = {}  # in the order of running
    for op in region.ops:
        chains = (_chain(x, makers, readers) for x in op.reads if is_pointwise(op))
        chain = next((chain for chain in chains if _can_merge(chain, op)), [])
        for old in chain:
            del makers[old.output]
        for new in _merged(chain, op) if chain else [op]:
            makers[new.output] = new
            readers.setdefault(new.output, 1)
    return replace(region, ops=tuple(makers.values()))


def _chain(x: Tensor, makers: dict[Tensor, FusedOp], readers: Counter[Tensor]) -> list[FusedOp]:
    """Return a kernel and the views from it to `x`, if nothing else reads any of them."""
    chain: list[FusedOp] = []
    while x in makers and readers[x] == 1:
        chain.append(op := makers[x])
        if not isinstance(op.producer, ops.Transpose | ops.Reshape):
            return [] if isinstance(op.producer, ops.Movement) else chain[::-1]
        x = op.inputs[0]
    return []


def _side_inputs(op: FusedOp, main: Tensor) -> list[Tensor]:
    made = {main, *(stage.output for stage in op.stages)}
    loaded = dict.fromkeys(load.tensor for stage in op.stages for load in stage.loads)
    return [x for x in loaded if x not in made]


def _can_merge(chain: Sequence[FusedOp], op: FusedOp) -> bool:
    if len(chain) < 2 or chain[-1].output.shape != op.output.shape:
        return False
    if chain[0].output.dtype == FLOAT16:  # it would no longer be rounded
        return False
    # Any other reshape of a side input may take a copy.
    keeps_axes = all(
        isinstance(view.producer, ops.Transpose) or _axes(view.inputs[0]) == _axes(view.output)
        for view in chain[1:]
    )
    fits = len(chain[0].stages) + len(op.stages) <= MOST_STAGES
    return fits and (keeps_axes or not _side_inputs(op, chain[-1].output))


def _axes(tensor: Tensor) -> Shape:
    return tuple(extent for extent in tensor.shape if extent != 1)


def _merged(chain: Sequence[FusedOp], op: FusedOp) -> list[FusedOp]:
    kernel, *views = chain
    twins = {views[-1].output: kernel.output}
    result: list[FusedOp] = []
    for side in _side_inputs(op, views[-1].output):
        result.append(_view(ops.Expand(), side, op.output.shape))
        for view in reversed(views):
            result.append(_view(_opposite(view), result[-1].output, view.inputs[0].shape))
        twins[side] = result[-1].output

    stages = list(kernel.stages)
    for stage in op.stages:
        twins[stage.output] = Tensor(stage.output.dtype, kernel.output.shape)
        stages.append(Stage(twins[stage.output], _loading(stage.expression, twins, {})))
    sources = tuple(dict.fromkeys(x for part in (*chain, op) for x in part.shape_sources))
    result.append(
        replace(
            kernel, stages=tuple(stages), shape_sources=sources, nodes=source_nodes([*chain, op])
        )
    )
    for view in views:
        assert view.producer
        result.append(_view(view.producer, result[-1].output, view.output.shape))
    result[-1] = replace(result[-1], stages=(Stage(op.output, Result()),))
    return result


def _view(movement: ops.Producer, x: Tensor, shape: Shape) -> FusedOp:
    return FusedOp(movement, (x,), (Stage(Tensor(x.dtype, shape), Result()),))


def _opposite(view: FusedOp) -> ops.Movement:
    if not isinstance(view.producer, ops.Transpose):
        return ops.Reshape()
    order = view.producer.permutation
    return ops.Transpose(tuple(map(order.index, range(len(order)))))


def _loading(expr: Expr, twins: dict[Tensor, Tensor], done: dict[Expr, Expr]) -> Expr:
    """Return the expression with each tensor's twin in its place."""
    if expr not in done:
        operands = tuple(_loading(operand, twins, done) for operand in expr.operands)
        match expr:
            case Load(tensor):
                done[expr] = Load(twins[tensor])
            case Apply(instruction):
                done[expr] = Apply(instruction, operands)
            case Lookup(table):
                done[expr] = Lookup(table, *operands)
            case _:
                done[expr] = expr
    return done[expr]
