"""What the fusion passes share: a rewriter that follows use-def edges, and small helpers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from onnxopt.custom_ops.ir import anchors, ops
from onnxopt.custom_ops.ir.expressions import Coordinate, Expr, Load, Result, substituted
from onnxopt.custom_ops.ir.ops import FusedOp, Region, Stage
from onnxopt.custom_ops.ir.sizes import Shape
from onnxopt.custom_ops.ir.tensor import Tensor

MAX_STAGES = 48  # keeps a kernel's arguments, and the time to compile it, in bounds

HasKernel = Callable[[FusedOp], bool]
"""Tells whether one launch can run all of an operator."""


class Rewriter:
    """Rebuilds a region. A pass visits its operators in order, and adds each or a replacement."""

    def __init__(self, region: Region) -> None:
        self._region = region
        self._ops: dict[Tensor, FusedOp] = {}  # by output, in the order of running

    def producer(self, x: Tensor) -> FusedOp | None:
        """Return the operator, of those added so far, whose output is `x`."""
        return self._ops.get(x)

    def has_one_use(self, x: Tensor) -> bool:
        """A tensor that the pass itself made counts as used once."""
        return len(self._region.uses.get(x, ())) <= 1

    def exclusive_producer(self, x: Tensor) -> FusedOp | None:
        """Return the producer of `x` if nothing else uses `x`, so that its user may absorb it."""
        return self.producer(x) if self.has_one_use(x) else None

    def add(self, *new: FusedOp) -> None:
        """Append operators. One with the output of an earlier one takes that one's place."""
        self._ops.update((op.output, op) for op in new)

    def remove(self, *old: FusedOp) -> None:
        """Take out operators that were added."""
        for op in old:
            del self._ops[op.output]

    def finish(self) -> Region:
        """Return the new region."""
        return with_ops(self._region, list(self._ops.values()))


def with_ops(region: Region, operators: Sequence[FusedOp]) -> Region:
    """Return the region with these operators, less those that no output needs."""
    needed, kept = set(region.outputs), []
    for op in reversed(operators):
        if not needed.isdisjoint(op.writes):
            needed.update(op.reads)
            kept.append(op)
    return replace(region, ops=tuple(reversed(kept)))


def is_pointwise(op: FusedOp) -> bool:
    """Tell whether it is only stages, in which each element follows from the same one of each."""
    return op.anchor is None and op.is_simple and not depends_on_position(op)


def depends_on_position(op: FusedOp) -> bool:
    """Tell whether its stages use an element's coordinates, or gather."""
    gathers = any(load.indices is not None for load in op.loads)
    return gathers or any(isinstance(term, Coordinate) for term in op.terms)


def changes_nothing(op: FusedOp) -> bool:
    """Tell whether it is a view of all of its input, in the same shape and order."""
    keeps_order = isinstance(op.anchor, anchors.Reshape) or (
        isinstance(op.anchor, anchors.Slice) and set(op.anchor.steps) <= {1}
    )
    return keeps_order and op.inputs[0].shape == op.output.shape


def fits_one_kernel(*parts: FusedOp) -> bool:
    """Tell whether these operators together have few enough stages."""
    return sum(len(op.computes) for op in parts) <= MAX_STAGES


def source_nodes(parts: Iterable[FusedOp]) -> tuple[ops.SourceNode, ...]:
    """Return the nodes whose work these operators do."""
    return tuple(dict.fromkeys(node for op in parts for node in op.nodes))


def replacing(parts: Sequence[FusedOp], op: FusedOp) -> FusedOp:
    """Return `op`, with the source nodes of all the operators that it replaces."""
    sources = tuple(dict.fromkeys(x for part in parts for x in part.shape_sources))
    return replace(op, shape_sources=sources, nodes=source_nodes(parts))


def movement(anchor: anchors.Anchor, shape: Shape, *inputs: Tensor) -> FusedOp:
    """Return a view or a Concat, whose output is a new tensor."""
    return FusedOp(anchor, inputs, (Stage(Tensor(inputs[0].dtype, shape), Result()),))


def whole(x: Tensor, shape: Shape) -> FusedOp:
    """Return all of `x` with other formulas for its sizes. A reshape might be a copy."""
    return movement(anchors.Slice((0,) * x.rank, (1,) * x.rank), shape, x)


def with_changed_stages(op: FusedOp, change: Callable[[Stage], Stage]) -> FusedOp:
    """Change each stage that the output needs, the last one first, and drop the others."""
    needed, stages = {op.output}, []
    for stage in reversed(op.stages):
        if stage.output in needed:
            stages.append(change(stage))
            needed.update(load.tensor for load in stages[-1].loads)
    return replace(op, stages=tuple(reversed(stages)))


def with_changed_terms(op: FusedOp, change: Callable[[Expr], Expr]) -> FusedOp:
    """Apply `change` to each term of each stage, from the leaves up."""
    stages = (replace(s, expression=substituted(s.expression, change)) for s in op.stages)
    return replace(op, stages=tuple(stages))


def with_loads_from(expression: Expr, replacements: Mapping[Tensor, Tensor]) -> Expr:
    """Return the expression, loading from each tensor's replacement where it has one."""

    def redirected(term: Expr) -> Expr:
        if isinstance(term, Load) and term.tensor in replacements:
            return replace(term, tensor=replacements[term.tensor])
        return term

    return substituted(expression, redirected)


def stages_on(op: FusedOp, replacements: dict[Tensor, Tensor], shape: Shape) -> tuple[Stage, ...]:
    """Return the stages of `op` in another shape, with each tensor replaced."""
    stages = []
    for stage in op.stages:
        replacements[stage.output] = Tensor(stage.output.dtype, shape)
        expression = with_loads_from(stage.expression, replacements)
        stages.append(Stage(replacements[stage.output], expression, exact=stage.exact))
    return tuple(stages)
