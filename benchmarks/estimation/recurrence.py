"""What counting misses in a time loop: each step waits for the one before, and reads R again.

One block runs on the simulator, and each register gets the cycle at which it could be ready if
only dependences and barriers held it up. The latencies are judgement, from published
microbenchmarks of Hopper, and were fitted to nothing.
"""

from __future__ import annotations

import collections
import math
from dataclasses import replace

import numpy as np

from benchmarks.estimation import costs
from onnxopt.custom_ops.devices.simulator.memory import Allocation
from onnxopt.custom_ops.devices.simulator.parser import Instruction
from onnxopt.custom_ops.devices.simulator.threads import Access, Grid, Observer, Threads
from onnxopt.custom_ops.devices.simulator.values import WARP, select

# Cycles, by the start of an opcode. The first that matches counts.
_LATENCIES = {
    "mov": 0, "ld.param": 0, "ld.global": 270, "ld.shared": 30, "st.shared::cluster": 200,
    "st.shared": 20, "shfl": 25, "div": 60, "rcp": 20, "cvt": 12, "": 4,
}  # fmt: skip
_BARRIER_CYCLES = 30
_CLUSTER_BARRIER_CYCLES = 700  # it holds a memory barrier, which waits for the L2 cache
_L1_BYTES = 200 << 10  # that loads can count on, beside a little shared memory
_L1_HIT_CYCLES = 35


class TimeLoop(Observer):
    """Follows one block."""

    def on_start(self, threads: Threads) -> None:
        self._ready = collections.defaultdict[str, int](int)
        self._barrier = self._last_store = 0
        self._in_cluster = threads.cluster > 1
        self._destinations: list[str] = []
        self._seen: set[int] = set()  # the lowest address of each load
        self._reread: dict[int, int] = {}  # the bytes of those that came again
        self._reread_bytes = 0

    @property
    def cycles(self) -> int:
        """The longest chain of dependences."""
        return self._last_store

    @property
    def streamed_bytes(self) -> int:
        """What it loads from the L2 cache once more. A cluster's barrier empties the L1 cache."""
        return self._reread_bytes if self._misses_l1 else 0

    @property
    def _misses_l1(self) -> bool:
        return self._in_cluster or sum(self._reread.values()) > _L1_BYTES

    def on_instruction(self, threads: Threads, instruction: Instruction) -> None:
        opcode, names = instruction.opcode, instruction.names()
        is_store = opcode.startswith("st.")
        first = instruction.operands[0] if instruction.operands and not is_store else []
        self._destinations = first if isinstance(first, list) else [first]
        sources = names[len(self._destinations) :]
        latency = next(cycles for start, cycles in _LATENCIES.items() if opcode.startswith(start))
        done = max([self._barrier, *(self._ready[name] for name in sources)]) + latency
        self._ready.update(dict.fromkeys(self._destinations, done))
        if is_store:
            self._last_store = max(self._last_store, done)

    def on_global(self, threads: Threads, access: Access, allocation: Allocation) -> None:
        addresses = np.unique(select(access.active, access.addresses)[0])
        if access.kind != "load" or not addresses.size:
            return
        key, count = int(addresses[0]), addresses.size * access.width
        if key in self._seen:
            self._reread[key] = count
            self._reread_bytes += count
            for name in () if self._misses_l1 else self._destinations:
                self._ready[name] -= _LATENCIES["ld.global"] - _L1_HIT_CYCLES
        self._seen.add(key)

    def on_barrier(self, threads: Threads) -> None:
        self._barrier = self._last_store = self._last_store + _BARRIER_CYCLES

    def on_cluster_barrier(self, threads: Threads) -> None:
        self._barrier = self._last_store = self._last_store + _CLUSTER_BARRIER_CYCLES


def with_time_loop(cost: costs.Cost, grid: Grid, block: TimeLoop) -> costs.Cost:
    """Add both to a launch's cost. The cautious estimate overlaps the chain with nothing."""
    waves = math.ceil(grid.blocks / costs.SM_COUNT)
    rounds = math.ceil(waves / max(cost.resident_warps * WARP // grid.threads, 1))
    chain = rounds * block.cycles / costs.CYCLES_PER_US
    streamed = waves * block.streamed_bytes / costs.PORT_BYTES_PER_US
    plain, cautious = cost.plain, cost.cautious
    return cost._replace(
        plain=replace(plain, port=plain.port + streamed, stalls=chain),
        # The chain has the waits for loads.
        cautious=replace(
            cautious, port=cautious.port + streamed, stalls=0, exposed=cautious.exposed + chain
        ),
    )
