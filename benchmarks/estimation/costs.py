"""Turn counts into microseconds on an H100.

The plain estimate's constants were fitted to 21 timed kernels, with a median error of 8%. Targets
are stated in it, so it must never be changed to favour a kernel. The cautious one adds what the
first cannot see, with constants that were fitted to nothing.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.estimation.machine_code import MachineCode
from benchmarks.estimation.matching import frequencies
from benchmarks.estimation.sampling import Sample
from onnxopt.custom_ops.devices.simulator.threads import Grid
from onnxopt.custom_ops.devices.simulator.values import WARP

SM_COUNT, CYCLES_PER_US = 132, 1755
SCHEDULERS = 4  # of an SM; each issues one instruction in a cycle
LAUNCH_US = 2.0  # the launch, and one trip to memory and back
MEMORY_BYTES_PER_US, CACHED_BYTES, CACHE_GAIN = 3.0e6, 30e6, 1.5
PORT_BYTES_PER_US = 84e3  # from the L2 cache into one SM
OPERATIONS_PER_US = 1600e6 / SM_COUNT
OVERLAP = 1.75  # the terms combine as this norm: 1 would add them, infinity take the largest
# Cycles that one SM spends on a warp's instruction, in each pipe.
PIPES = {
    "integer": (0.5, "IADD3 LOP3 PRMT SHF ISETP SEL LEA VIADD VIMNMX VIMNMX3 IMNMX FMNMX FSETP "
                     "FSEL I2FP F2IP I2IP IABS SGXT PLOP3 VIADDMNMX BMSK"),
    "multiply": (0.5, "IMAD IDP"),
    "special": (2.0, "MUFU F2I I2F F2F FRND"),
    "memory": (1.0, "LDG STG LDS STS LDGSTS LDL STL SHFL LDSM STSM"),
}  # fmt: skip

# The cautious estimate's constants. They are judgement, from published latencies.
STALL_US = 0.4  # a warp's wait for a load from the L2 cache
COLD_STALL_US = 0.7  # from device memory, in one wave of a model whose weights outgrow the cache
FENCE_CYCLES = 40  # a memory barrier and a proxy fence, which precede a wgmma in each iteration
DRAIN_CYCLES = 60  # Triton waits for each int8 wgmma at once, which empties the tensor cores
ATOMIC_US = 0.002  # each request to one cache line
TICKET_STALLS = 3  # split-K stores, draws a ticket and loads, one after the other
WARPS_TO_FILL = 8  # with fewer, an SM's schedulers wait for their own results
_MAX_BLOCKS, _MAX_WARPS, _REGISTERS, _SHARED_BYTES = 32, 64, 1 << 16, 228 << 10
_RESERVED_SHARED_BYTES = 1 << 10  # of each block


def _overlapped(*times: float) -> float:
    return math.pow(sum(time**OVERLAP for time in times), 1 / OVERLAP)


@dataclass(frozen=True)
class Terms:
    """Microseconds that each resource alone would take."""

    memory: float
    port: float
    issue: float
    tensor: float
    stalls: float = 0  # in the plain estimate, only of a recurrence
    # Only in the cautious estimate:
    atomics: float = 0
    exposed: float = 0  # what nothing overlaps with

    @property
    def microseconds(self) -> float:
        """The launch's time."""
        overlapping = self.memory, self.port, self.issue, self.tensor, self.stalls, self.atomics
        return LAUNCH_US + _overlapped(*overlapping) + self.exposed

    @property
    def bound(self) -> str:
        """The name of the largest term."""
        terms = {"launch": LAUNCH_US, **vars(self)}
        return max(terms, key=terms.__getitem__)


class Cost(NamedTuple):
    """What a launch is estimated to take, and what was counted."""

    plain: Terms
    cautious: Terms
    instructions: int  # executed by all warps
    spills: int  # stores of a register to memory, by one warp
    resident_warps: int  # on an SM at once


class _Instructions(collections.defaultdict[str, float]):
    """How often a warp runs each instruction, by name."""

    def __init__(self, names: Sequence[str], runs: Sequence[float]) -> None:
        super().__init__(float)
        for name, count in zip(names, runs, strict=True):
            self[name] += count
        self.pop("NOP", None)

    def cycles(self, extra_memory_cycles: float = 0) -> float:
        """Return the cycles that one warp costs its SM."""
        pipes = {
            pipe: cost * sum(self[name] for name in names.split())
            for pipe, (cost, names) in PIPES.items()
        }
        pipes["memory"] += extra_memory_cycles
        return max(sum(self.values()) / SCHEDULERS, *pipes.values())


class _Block(NamedTuple):
    sample: Sample
    counts: _Instructions
    epilogue: _Instructions  # those after its last tensor-core instruction
    waits: float  # for a whole load latency


def _block(code: MachineCode, sample: Sample, num_stages: int) -> _Block:
    runs = frequencies(len(code.names), code.loops, code.skips, sample.iterations, sample.shares)
    waits = 0.0
    for loop in code.loops:
        inner = [range(other.start, other.stop) for other in code.loops if loop.holds(other)]
        own = [n for n in range(loop.start, loop.stop) if not any(n in other for other in inner)]
        synchronous, pipelined = (
            max((runs[n] for n in own if code.names[n] == load), default=0)
            for load in ("LDG", "LDGSTS")
        )
        waits += synchronous or pipelined / max(1, num_stages - 1)
    ends = [loop.stop for loop in code.loops if loop.work.operations]
    ends += [place for place, work in enumerate(code.work) if work.operations]
    end = max(ends, default=len(runs))
    epilogue = _Instructions(code.names[end:], runs[end:])
    return _Block(sample, _Instructions(code.names, runs), epilogue, waits)


def _resident_blocks(grid: Grid, registers: int) -> int:
    allotted = math.ceil(registers / 8) * 8 * grid.threads
    return min(
        _MAX_BLOCKS,
        _MAX_WARPS * WARP // grid.threads,
        _REGISTERS // allotted,
        _SHARED_BYTES // (grid.shared_bytes + _RESERVED_SHARED_BYTES),
    )


class _Launch:
    """The sampled blocks of a launch, and how it is spread over the SMs."""

    def __init__(self, code: MachineCode, grid: Grid, blocks: Sequence[_Block]) -> None:
        self.grid, self._blocks = grid, blocks
        self.warps, self.waves = grid.threads // WARP, math.ceil(grid.blocks / SM_COUNT)
        self.resident = min(self.waves, _resident_blocks(grid, code.registers))
        self.issuing = max(self.warps, SCHEDULERS if self.waves == 1 else 0)

    def mean(self, count: Callable[[_Block], float]) -> float:
        return sum(block.sample.share * count(block) for block in self._blocks)

    def busiest(self, count: Callable[[_Block], float]) -> float:
        """Return the total of the SM that gets the heaviest block."""
        return (self.waves - 1) * self.mean(count) + max(map(count, self._blocks))

    def in_turn(self, count: Callable[[_Block], float]) -> float:
        """Like `busiest`, for waiting, which blocks that are resident together do together."""
        rounds = math.ceil(self.waves / self.resident)
        return (rounds - 1) * self.mean(count) + max(map(count, self._blocks))


def _plain(launch: _Launch, moved: int) -> Terms:
    return Terms(
        memory=moved / MEMORY_BYTES_PER_US / (1 if moved > CACHED_BYTES else CACHE_GAIN),
        port=launch.busiest(lambda block: block.sample.traffic.loaded) / PORT_BYTES_PER_US,
        issue=launch.issuing * launch.busiest(lambda block: block.counts.cycles()) / CYCLES_PER_US,
        tensor=launch.busiest(lambda block: block.sample.operations) / OPERATIONS_PER_US,
    )


def _cautious(launch: _Launch, plain: Terms, cold_bytes: int) -> Terms:
    def all_bytes(block: _Block) -> float:
        spilled = (block.counts["STL"] + block.counts["LDL"]) * 4 * launch.grid.threads
        return max(block.sample.traffic.sector_bytes, block.sample.traffic.loaded) + spilled

    def all_cycles(block: _Block) -> float:
        return block.counts.cycles(block.sample.traffic.extra_cycles / launch.warps)

    def idle_tensor_cycles(block: _Block) -> float:
        drains = block.counts["WARPGROUP"] / 2 if block.counts["IGMMA"] else 0  # arrive and wait
        return block.counts["FENCE"] * FENCE_CYCLES + drains * DRAIN_CYCLES

    us_per_cycle = max(launch.issuing, WARPS_TO_FILL / launch.resident) / CYCLES_PER_US
    issue = launch.busiest(all_cycles) * us_per_cycle
    port = launch.busiest(all_bytes) / PORT_BYTES_PER_US
    exposed = launch.in_turn(lambda block: block.sample.takes_ticket) * TICKET_STALLS * STALL_US
    if launch.resident == 1 and plain.tensor:  # no other block's loop runs beside an epilogue
        epilogue = min(issue, launch.busiest(lambda block: block.epilogue.cycles()) * us_per_cycle)
        exposed += _overlapped(epilogue, port - plain.port)
        issue, port = issue - epilogue, plain.port
    waits = launch.in_turn(lambda block: max(block.waits, 1)) - 1  # the first is in LAUNCH_US
    atomics = launch.grid.blocks * launch.mean(lambda block: block.sample.atomics_per_line)
    return Terms(
        memory=max(plain.memory, cold_bytes / MEMORY_BYTES_PER_US),
        port=port,
        issue=issue,
        tensor=plain.tensor + launch.in_turn(idle_tensor_cycles) / launch.resident / CYCLES_PER_US,
        stalls=waits * (COLD_STALL_US if cold_bytes and launch.waves == 1 else STALL_US),
        atomics=atomics * ATOMIC_US,
        exposed=exposed,
    )


def cost(
    code: MachineCode,
    grid: Grid,
    samples: Sequence[Sample],
    moved: int,
    *,
    num_stages: int = 1,
    weight_bytes: int = 0,
) -> Cost:
    """Return the cost of a launch that moves `moved` bytes, in a model with these weights."""
    blocks = [_block(code, sample, num_stages) for sample in samples]
    launch = _Launch(code, grid, blocks)
    plain = _plain(launch, moved)
    per_warp = launch.mean(lambda block: sum(block.counts.values()))
    return Cost(
        plain,
        _cautious(launch, plain, cold_bytes=moved if weight_bytes > CACHED_BYTES else 0),
        instructions=round(grid.blocks * launch.warps * per_warp),
        spills=round(max(block.counts["STL"] for block in blocks)),
        resident_warps=launch.resident * launch.warps,
    )
