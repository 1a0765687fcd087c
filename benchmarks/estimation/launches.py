"""Estimate each launch of one run of a plan."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from benchmarks.estimation import costs
from benchmarks.estimation.machine_code import disassemble
from benchmarks.estimation.portable_code import PortableCode
from benchmarks.estimation.recurrence import TimeLoop, with_time_loop
from benchmarks.estimation.sampling import Sample, sample
from onnxopt.custom_ops.devices.device import Bytes, Call
from onnxopt.custom_ops.devices.execution import PlanRun
from onnxopt.custom_ops.devices.simulator import Simulator, scheduler
from onnxopt.custom_ops.devices.simulator.threads import Grid, Observer
from onnxopt.custom_ops.ir.plan import Kernel, Plan, Span
from onnxopt.custom_ops.lowering.per_kernel.recurrent import Recurrent
from onnxopt.errors import InvalidInputError

ARCH = "sm_90"


@dataclass(frozen=True)
class LaunchEstimate:
    """One launch. `plain.microseconds` is its estimate, and `cautious.microseconds` the other."""

    step: int  # an index into the plan's steps
    kernel: Kernel
    blocks: int
    shape: tuple[int, ...]  # of its step's output
    bytes_moved: int
    plain: costs.Terms
    cautious: costs.Terms
    instructions: int  # executed by all warps
    registers: int
    spills: int
    resident_warps: int


class _Sampler(Simulator):
    """Its memory starts as zeros, which cost nothing until a sampled block touches them."""

    def allocate(self, length: int) -> int:
        return self.memory.place(np.zeros(length, np.uint8))


def estimate_plan(
    plan: Plan, blobs: Mapping[int, Bytes], shapes: Sequence[Sequence[int]]
) -> list[LaunchEstimate]:
    """Return a row for each launch of a run on inputs of these shapes, in the order of the run."""
    target = next((target for target in plan.targets if target.arch == ARCH), None)
    if target is None:
        raise InvalidInputError(f"an estimate needs a model that was optimized with --arch {ARCH}")

    def stored(span: Span) -> bytes:
        return blobs[span.position][span.offset : span.offset + span.length].tobytes()

    inputs = [
        np.zeros(shape, onnx.helper.tensor_dtype_to_np_dtype(port.dtype))
        for port, shape in zip(plan.inputs, shapes, strict=True)
    ]
    device, rows = _Sampler(), []
    weight_bytes = sum(span.length for span in plan.constants)
    samples: dict[tuple[int, ...], list[Sample]] = {}
    with PlanRun(plan, blobs, device, inputs) as run:
        sizes = run.sizes
        running = [[n for n in step.launches if sizes[n.blocks]] for step in plan.steps]
        used = {launch.kernel for launches in running for launch in launches}
        cubins = {kernel: stored(target.binaries[kernel].code) for kernel in used}
        machine_code = disassemble(cubins.values())
        for index, (step, launches) in enumerate(zip(plan.steps, running, strict=True)):
            for launch, call in zip(launches, run.calls(step), strict=True):
                moved = sizes[step.bytes_moved] // len(launches)
                if launch.bytes_moved is not None:
                    moved = sizes[launch.bytes_moved]
                binary, code = target.binaries[launch.kernel], machine_code[cubins[launch.kernel]]
                grid = Grid(call.blocks, binary.threads, binary.shared_bytes, call.arguments)
                # Repeated layers differ only in their buffers and their scales.
                integers = [sizes[a.value] for a in launch.arguments if a.type != "f32"]
                alike = launch.kernel, call.blocks, *integers
                if alike not in samples:
                    samples[alike] = _samples(run, device, call)
                stages = call.kernel.pipelining
                cost = costs.cost(
                    code, grid, samples[alike], moved, num_stages=stages, weight_bytes=weight_bytes
                )
                if call.kernel.name == Recurrent.name:
                    cost = with_time_loop(cost, grid, _time_loop(device, call))
                rows.append(
                    LaunchEstimate(
                        step=index,
                        kernel=call.kernel,
                        blocks=call.blocks,
                        shape=tuple(sizes[size] for size in step.placement.shape),
                        bytes_moved=moved,
                        registers=code.registers,
                        **cost._asdict(),
                    )
                )
    return rows


@functools.lru_cache(256)
def _portable_code(ptx: bytes) -> PortableCode:
    return PortableCode(scheduler.load(ptx))


def _code_and_grid(call: Call) -> tuple[PortableCode, Grid]:
    assert call.compiled
    binary, ptx = call.compiled
    code, arguments = _portable_code(ptx), [*call.arguments, *[0] * binary.null_pointers]
    return code, Grid(call.blocks, binary.threads, binary.shared_bytes, arguments)


def _time_loop(device: Simulator, call: Call) -> TimeLoop:
    (code, grid), block = _code_and_grid(call), TimeLoop()
    device.run_blocks(code.program, grid, [0], [block])
    return block


def _samples(run: PlanRun, device: Simulator, call: Call) -> list[Sample]:
    code, grid = _code_and_grid(call)

    def run_blocks(blocks: Sequence[int], observer: Observer) -> None:
        run.restart()
        device.run_blocks(code.program, grid, blocks, [observer])

    return sample(code, call.blocks, run_blocks)
