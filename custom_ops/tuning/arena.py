"""Race the candidates for a region's layers on a GPU, with a real run's layouts and data."""

from __future__ import annotations

import statistics
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from onnxopt.custom_ops.codegen.compiler import Compiled, Compiler
from onnxopt.custom_ops.devices.cuda_device import CudaDevice
from onnxopt.custom_ops.devices.device import Call
from onnxopt.custom_ops.devices.execution import PlanRun
from onnxopt.custom_ops.ir.ops import Region
from onnxopt.custom_ops.ir.plan import Span
from onnxopt.custom_ops.ir.sizes import Hint, evaluate
from onnxopt.custom_ops.ir.tensor import BYTES, FLOATS, Array, Tensor
from onnxopt.custom_ops.lowering.region import lower
from onnxopt.custom_ops.lowering.schedules import SHARED_BYTES, Schedule, Task

_FINALISTS = 3


@dataclass(frozen=True)
class Race:
    """A task and its entrants. The first is the default, whose output the others must match."""

    task: Task
    step: int
    entrants: tuple[Schedule, ...]


class Arena:
    """A region at one shape, lowered with a launch for every entrant of every race."""

    def __init__(
        self,
        region: Region,
        hint: Hint,
        challengers: Callable[[Task], Sequence[Schedule]],
        device: CudaDevice,
        compiler: Compiler,
    ) -> None:
        self._device, self._compiler = device, compiler
        self.races: list[Race] = []
        steps = {op: index for index, op in enumerate(region.ops)}

        def enter(task: Task) -> tuple[Schedule, ...]:
            entrants = tuple(dict.fromkeys([task.default, *challengers(task)]))
            if len(entrants) > 1 or len(task.candidates) > 1:
                self.races.append(Race(task, steps[task.op], entrants))
            return entrants

        lowered = lower(region, [hint], enter)
        spans = tuple(Span(i, 0, data.size) for i, data in enumerate(lowered.constants))
        rng = np.random.default_rng(0)
        self._run = PlanRun(
            replace(lowered.plan, constants=spans),
            dict(enumerate(lowered.constants)),
            device,
            [_sample(rng, x, hint) for x in region.inputs],
        )
        self._challengers = {race.step: len(race.entrants) - 1 for race in self.races}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._run.__exit__()

    def time_defaults(self) -> list[float]:
        """Return the microseconds of each race's default."""
        calls = self._compiled([self._calls(race)[0] for race in self.races])
        self._run_up_to(len(self._run.plan.steps))
        return [self._time(call, 5) for call in calls]

    def prepare(self, race: Race) -> list[Future[Compiled]]:
        """Start compiling a race's entrants."""
        return [self._compiler.submit(c.kernel, self._device.gpu.arch) for c in self._calls(race)]

    def run(self, race: Race, winners: int = 1) -> dict[Schedule, float]:
        """Return the microseconds of the default, and of the fastest challengers that match it."""
        calls = {}
        for schedule, call, job in zip(
            race.entrants, self._calls(race), self.prepare(race), strict=True
        ):
            # A tile that the compiler refuses, or that some GPUs have no room for, drops out.
            if not job.exception() and job.result().shared_bytes <= SHARED_BYTES:
                calls[schedule] = self._compiled([call])[0]
        self._run_up_to(race.step + 1)
        placement = self._run.plan.steps[race.step].placement
        expected = self._run.read(placement)
        spoiled = (~expected.view(f"u{expected.itemsize}")).view(expected.dtype)

        times = {race.task.default: self._time(calls.pop(race.task.default), 25)}
        ranking = sorted(calls, key=lambda schedule: self._time(calls[schedule], 3))
        finals = {s: self._time(calls[s], 25) for s in ranking[: max(_FINALISTS, winners)]}
        for schedule in sorted(finals, key=finals.__getitem__):
            self._run.write(placement, spoiled)
            self._device.launch(calls[schedule])
            if self._run.read(placement).tobytes() != expected.tobytes():
                message = f"{schedule} gives wrong results for {race.task.key}, and is not used"
                warnings.warn(message, stacklevel=1)
                continue
            times[schedule] = finals[schedule]
            if len(times) > winners:
                break
        return times

    def _calls(self, race: Race) -> list[Call]:
        return self._run.calls(self._run.plan.steps[race.step])[-len(race.entrants) :]

    def _run_up_to(self, end: int) -> None:
        """Run the first steps with their defaults. Buffers are reused, so each race needs it."""
        calls = []
        for index, step in enumerate(self._run.plan.steps[:end]):
            calls += self._run.calls(step)[: -self._challengers.get(index, 0) or None]
        for call in self._compiled(calls):
            self._device.launch(call)

    def _compiled(self, calls: Sequence[Call]) -> list[Call]:
        jobs = [self._compiler.submit(call.kernel, self._device.gpu.arch) for call in calls]
        return [
            replace(call, compiled=(job.result().binary(Span(0, 0, 0)), job.result().cubin))
            for call, job in zip(calls, jobs, strict=True)
        ]

    def _time(self, call: Call, samples: int) -> float:
        return statistics.median(self._device.time([call], samples=samples))


def _sample(rng: np.random.Generator, x: Tensor, hint: Hint) -> Array:
    shape = [evaluate(size, hint) for size in x.shape]
    if x.dtype in FLOATS:
        return np.asarray(rng.standard_normal(shape, np.float32), x.dtype)
    if x.dtype in BYTES:
        return rng.integers(0, 256, shape, np.uint8).view(x.dtype)
    return np.zeros(shape, x.dtype)  # a valid index into anything
