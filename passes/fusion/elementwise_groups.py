"""Horizontal fusion of elementwise operators, for a decoding step, whose launches are its time.

Each waits until another kernel needs its result. Those that are then due, and independent of each
other, share a launch: the copies of a KV cache, the new keys and values, and the rotary embedding.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from onnxopt.custom_ops.ir import anchors
from onnxopt.custom_ops.ir.expressions import Load
from onnxopt.custom_ops.ir.ops import FusedOp, Region, Stage, movable_tensors
from onnxopt.custom_ops.ir.tensor import Tensor

_MAX_GROUP = 8  # keeps a kernel's arguments, and the time to compile it, in bounds


def group_elementwise(region: Region) -> Region:
    """Return the region with such groups, if it extends a cache."""
    if not region.extends_a_cache:
        return region
    operators: list[FusedOp] = []
    waiting: list[FusedOp] = []
    unwritten: set[Tensor] = set()

    def make(wanted: Iterable[Tensor]) -> None:
        levels = _levels(waiting, wanted)
        operators.extend(_grouped(levels))
        waiting[:] = [op for op in waiting if op not in levels]
        unwritten.difference_update(y for op in levels for y in op.writes)

    for op in _with_copies(region):
        moves = isinstance(op.anchor, anchors.Movement)
        if not (op.anchor or op.preamble) or (moves and not unwritten.isdisjoint(op.reads)):
            waiting.append(op)
            unwritten.update(op.writes)
        else:
            make(op.reads)
            operators.append(op)
    make(unwritten)
    return replace(region, ops=tuple(operators))


def _with_copies(region: Region) -> Iterator[FusedOp]:
    """Yield the operators, with one for each copy that the lowering of a Concat might launch."""
    movable, roots = movable_tensors(region.ops), dict[Tensor, Tensor]()
    for op in region.ops:
        if op.is_view:
            roots[op.output] = roots.get(op.inputs[0], op.inputs[0])
    placed = {roots.get(y, y) for y in region.outputs}

    def is_written_in_place(x: Tensor) -> bool:
        root = roots.get(x, x)
        if x not in movable or root in placed:
            return False
        placed.add(root)
        # The columns of a MatMul, say, cannot lie in heads that are a whole cache apart.
        return root is x or isinstance(region.producers[root].anchor, anchors.Concat | None)

    for op in region.ops:
        if isinstance(op.anchor, anchors.Concat):
            parts = [x if is_written_in_place(x) else Tensor(x.dtype, x.shape) for x in op.inputs]
            for part, x in zip(parts, op.inputs, strict=True):
                if part is not x:
                    yield FusedOp(None, (), (Stage(part, Load(x), exact=True),), nodes=op.nodes)
            op = replace(op, inputs=tuple(parts))
        yield op


def _levels(waiting: list[FusedOp], wanted: Iterable[Tensor]) -> dict[FusedOp, int]:
    """Return the operators that `wanted` needs, in order, each with the launches after it."""
    launches_after, levels = dict.fromkeys(wanted, 0), {}
    for op in reversed(waiting):
        if needed := [launches_after[y] for y in op.writes if y in launches_after]:
            levels[op] = max(needed)
            for x in op.reads:
                launches_after[x] = max(launches_after.get(x, 0), levels[op] + (not op.anchor))
    return dict(reversed(levels.items()))


def _grouped(levels: dict[FusedOp, int]) -> Iterator[FusedOp]:
    by_level = defaultdict(list)
    for op, level in levels.items():
        by_level[level].append(op)
    for level in sorted(by_level, reverse=True):
        kernels = [op for op in by_level[level] if not op.anchor]
        for start in range(0, len(kernels), _MAX_GROUP):
            *siblings, last = kernels[start : start + _MAX_GROUP]
            yield replace(last, siblings=tuple(siblings))
        yield from (op for op in by_level[level] if op.anchor)
