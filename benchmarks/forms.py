"""Check the rules that choose between fused and split forms, against the estimate.

    python benchmarks/forms.py model.onnx --dim 1 --dim 128

A fused form may be the default only where it wins by 10% on the plain estimate, and does not lose
on the cautious one. This prints each choice beside its splits, and exits 1 if one breaks that.
It needs no GPU, and nothing that it prints is a measurement.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.estimation import estimate_plan
from onnxopt.custom_ops.codegen.compiler import compile_kernels
from onnxopt.custom_ops.ir.ops import Region
from onnxopt.custom_ops.ir.plan import Step
from onnxopt.custom_ops.ir.sizes import Hint, evaluate
from onnxopt.custom_ops.lowering.region import Lowered, lower
from onnxopt.custom_ops.lowering.tiling.schedules import Schedule, Task
from onnxopt.models.model_files import load
from onnxopt.pipeline.analysis import analyze
from onnxopt.pipeline.packaging import assemble

_LEAST_GAIN = 0.9
_DEFAULT = 1  # the variant that a run takes


@dataclass(frozen=True)
class Time:
    """Estimated microseconds."""

    plain: float
    cautious: float

    def __str__(self) -> str:
        return f"{self.plain:.1f} us (cautious {self.cautious:.1f})"


def with_splits(task: Task) -> tuple[Schedule, ...]:
    """Enter each way to split a fused default as a candidate beside it."""
    is_fused = task.default.kernel not in task.op.splits
    return (task.default, *(Schedule.split(way) for way in task.op.splits if is_fused))


def forced(step: Step, variant: int) -> Step:
    """Return a step that launches just one of its variants."""
    launches = (launch for launch in step.launches if launch.variant == variant)
    return replace(step, launches=tuple(replace(x, blocks=x.full_blocks or 0) for x in launches))


def estimates(lowered: Lowered, steps: Sequence[Step], shapes: list[list[int]]) -> list[list[Time]]:
    """Return the time of each launch of each step."""
    plan = lowered.plan
    used = sorted({launch.kernel for step in steps for launch in step.launches})
    compiled = compile_kernels([(plan.kernels[index], "sm_90") for index in used])
    by_index = dict(zip(used, compiled, strict=True))
    code = [by_index.get(index, compiled[0]) for index in range(len(plan.kernels))]
    alone = replace(lowered, plan=replace(plan, steps=tuple(steps)))
    times: list[list[Time]] = [[] for _ in steps]
    for row in estimate_plan(*assemble(alone, {"sm_90": code}), shapes):
        times[row.step].append(Time(row.plain.microseconds, row.cautious.microseconds))
    return times


def comparisons(region: Region, hint: Hint) -> Iterator[tuple[str, Time, Time]]:
    """Yield each fused default and each split of it, less the launches that they share."""
    lowered = lower(region, [hint], with_splits)
    if not lowered.candidates:
        return
    steps = [
        forced(lowered.plan.steps[candidate.step], variant)
        for candidate in lowered.candidates
        for variant in (_DEFAULT, candidate.variant)
    ]
    shapes = [[evaluate(size, hint) for size in x.shape] for x in region.inputs]
    times = estimates(lowered, steps, shapes)
    for candidate, fused, split in zip(lowered.candidates, times[::2], times[1::2], strict=True):
        totals = []
        for own, other in ((fused, split), (split, fused)):
            alone = [time for time in own if time not in other]
            totals.append(Time(sum(t.plain for t in alone), sum(t.cautious for t in alone)))
        shape = "x".join(str(evaluate(size, hint)) for size in candidate.task.op.output.shape)
        title = f"step {candidate.step}, {candidate.task.default.kernel} to {shape}"
        yield f"{title}, against {candidate.schedule.kernel}", totals[0], totals[1]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path, help="an original model")
    parser.add_argument("--dim", type=int, action="append", help="the batch; 1 and 128 by default")
    options = parser.parse_args()
    analysis, broken, count = analyze(load(options.model)), 0, 0
    for dim in options.dim or (1, 128):
        for region in analysis.regions:
            for title, fused, split in comparisons(
                region, dict.fromkeys(analysis.values.origins, dim)
            ):
                holds = (
                    fused.plain <= _LEAST_GAIN * split.plain and fused.cautious <= split.cautious
                )
                print(f"{'ok    ' if holds else 'BROKEN'} {title}: {fused} for {split}")
                broken, count = broken + (not holds), count + 1
    print(f"{broken} of {count} comparisons break the rule")
    sys.exit(1 if broken else 0)


if __name__ == "__main__":
    main()
