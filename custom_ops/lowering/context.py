"""What the lowering of each producer works with."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from onnxopt.custom_ops.ir import plan
from onnxopt.custom_ops.ir.ops import Requirement, Stage
from onnxopt.custom_ops.ir.sizes import (
    Dim,
    Formula,
    Hint,
    Shape,
    ceil_div,
    evaluate,
    is_positive,
    product,
)
from onnxopt.custom_ops.ir.tensor import Array, Tensor
from onnxopt.custom_ops.lowering.emitter import Emitter, Tiling
from onnxopt.custom_ops.lowering.plan_builder import Integer, KernelArgument, PlanBuilder, Pointer
from onnxopt.custom_ops.lowering.schedules import Chooser, Schedule, Task, Usage, handover
from onnxopt.custom_ops.lowering.views import View

_MOST_ROWS = 2**31 - 2**20  # row numbers are int32, and the last tile runs past the end


@dataclass(frozen=True)
class Draft:
    """A launch before its epilogue is lowered.

    `arguments` are in the order of the kernel's parameters. Those that are known sizes become
    constants of the kernel, and those that are None are left out.
    """

    producer: str
    arguments: Mapping[str, KernelArgument | Formula | Shape | None]
    constants: Mapping[str, int | tuple[int, ...]]
    rows: Dim
    column_tiles: Dim
    tiling: Tiling
    warps: int = 4
    pipelining: int = 1

    @property
    def blocks(self) -> Dim:
        block_rows = self.constants["BLOCK_ROWS"]
        assert isinstance(block_rows, int)
        return ceil_div(self.rows, block_rows) * self.column_tiles


class Context:
    """The views of a region's tensors so far, and the launches of the step being lowered."""

    def __init__(self, builder: PlanBuilder, hints: Sequence[Hint], choose: Chooser) -> None:
        self.builder, self.hints = builder, hints
        self.views: dict[Tensor, View] = {}
        self.copies: dict[tuple[View, int], View] = {}
        self.launches: list[plan.Launch] = []
        self.requirements: list[Requirement] = []
        self._choose = choose

    def view(self, tensor: Tensor) -> View:
        """Return where a tensor lies."""
        if tensor not in self.views and tensor.data is not None:
            self.views[tensor] = self.builder.constant(tensor.data)
        return self.views[tensor]

    def constant(self, data: Array, element: str = "") -> Pointer:
        """Return a pointer to a copy of `data` on the device."""
        return Pointer.to(self.builder.constant(data), element)

    def typical(self, size: Dim) -> int:
        """Return the value of `size` at the first hinted shape."""
        return max(1, evaluate(size, self.hints[0]))

    def launch(
        self, draft: Draft, stages: Sequence[Stage], output: View, when: Dim = 1, variant: int = 0
    ) -> None:
        """Add a launch that computes `stages` into `output`, in runs where `when` is 1."""
        constants = dict(draft.constants)
        variables: list[tuple[str, KernelArgument]] = []
        for name, value in draft.arguments.items():
            items = enumerate(value) if isinstance(value, tuple) else [(None, value)]
            for position, item in items:
                key = name if position is None else f"{name}.{position}"
                if isinstance(item, int):
                    constants[key] = item
                elif item is not None:
                    variables.append((key, Integer(item) if isinstance(item, Formula) else item))
        emitter = Emitter(self.builder, self.view, output, draft.tiling)
        emitter.emit(stages)
        variables += [("", value) for value in emitter.arguments]
        parameters, arguments = zip(
            *itertools.starmap(self.builder.argument, variables), strict=True
        )
        kernel = plan.Kernel(
            draft.producer,
            parameters,
            tuple(constants.items()),
            emitter.program.finish(),
            draft.warps,
            draft.pipelining,
        )
        index = self.builder.kernels.setdefault(kernel, len(self.builder.kernels))
        blocks, rows = self.builder.size(draft.blocks * when), self.builder.size(draft.rows)
        self.launches.append(
            plan.Launch(index, blocks, rows, arguments, variant, self.builder.size(draft.blocks))
        )
        for count in (draft.rows, product(output.shape[axis] for axis in draft.tiling.row_axes)):
            message = "the input is too large: split the batch"
            self.requirements.append(Requirement(_MOST_ROWS - count, message))

    def launch_variants(
        self,
        work: Dim,
        task_at: Callable[[Hint], Task],
        draft_for: Callable[[Schedule], Draft],
        stages: Sequence[Stage],
        output: View,
    ) -> None:
        """Add a launch for each hinted shape's schedule. `work` picks one of them at run time."""
        hints = {evaluate(work, hint): hint for hint in self.hints}
        variants: list[tuple[int, list[Draft]]] = []  # each with the least work that it takes
        before: Usage | None = None
        for amount, hint in sorted(hints.items()):
            choice = self._choose(task_at(hint))
            is_new = not before or choice[0] != before.schedule
            drafts = [draft_for(schedule) for schedule in choice] if is_new else variants[-1][1]
            usage = Usage(choice[0], amount, max(1, evaluate(drafts[0].blocks, hint)))
            if is_new:
                variants.append((handover(before, usage) if before else 0, drafts))
            before = usage
        reached = [1, *(is_positive(work - least + 1) for least, _ in variants[1:]), 0]
        for index, (_, drafts) in enumerate(variants):
            for draft in drafts:
                self.launch(
                    draft,
                    stages,
                    output,
                    reached[index] - reached[index + 1],
                    (index + 1) * (len(variants) > 1),
                )
