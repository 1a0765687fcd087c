"""Merge a region's operators, so that each kernel has one producer and a long epilogue.

An operator joins its readers' kernel when they are all in one kernel, its tensor is not needed in
memory, and that kernel's output has its shape. A dequantization is cheaper than its float tensor,
so it joins every kernel that reads it.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace

from onnxopt.custom_ops import ops
from onnxopt.custom_ops.epilogue import Result
from onnxopt.custom_ops.ops import FusedOp, Region, Stage
from onnxopt.custom_ops.tensor import Tensor

MOST_STAGES = 48  # keeps a kernel's arguments, and the time to compile it, in bounds


@dataclass(eq=False)
class _Kernel:
    members: list[FusedOp] = field(default_factory=list)  # the last to run comes first

    def takes(self, op: FusedOp) -> bool:
        if len(self.members) >= MOST_STAGES or op.output.shape != self.members[0].output.shape:
            return False
        has_producer = any(member.producer for member in self.members)
        return not op.producer or not (has_producer or isinstance(op.producer, ops.Movement))

    def fused(self) -> FusedOp:
        members = self.members[::-1]
        head = next((op for op in members if op.producer), members[0])
        sources = tuple(dict.fromkeys(x for op in members for x in op.shape_sources))
        stages = tuple(stage for op in members for stage in op.stages)
        if all(op.role == "copy" for op in members) and head.reads:
            stage = Stage(members[-1].output, Result())
            return FusedOp(ops.Reshape(), tuple(head.reads), (stage,), (), sources)
        return FusedOp(head.producer, head.inputs, stages, (), sources)


def fuse(region: Region) -> Region:
    """Return the region with its operators merged. Those that nothing needs are dropped."""
    in_memory = set(region.outputs)
    readers: dict[Tensor, dict[_Kernel, None]] = defaultdict(dict)
    kernels: list[_Kernel] = []
    for op in reversed(region.ops):
        homes = list(readers[op.output])
        is_stored = op.output in in_memory
        can_join = not is_stored and len(homes) == 1 and homes[0].takes(op)
        if homes and not can_join and op.role != "dequantize":
            homes, is_stored = [], True
        if is_stored:
            kernels.append(_Kernel())
            homes.append(kernels[-1])
        for kernel in homes:
            kernel.members.append(op)
            in_memory.update(op.inputs)
            for load in (load for stage in op.stages for load in stage.loads):
                if load.indices is None:
                    readers[load.tensor][kernel] = None
                else:
                    in_memory.add(load.tensor)
    return replace(region, ops=tuple(kernel.fused() for kernel in reversed(kernels)))
