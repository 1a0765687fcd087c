"""The simulator as a device."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Self

import numpy as np

from onnxopt.custom_ops.codegen.targets import newest_first
from onnxopt.custom_ops.devices.device import MARKER, Bytes, Call
from onnxopt.custom_ops.devices.simulator import scheduler
from onnxopt.custom_ops.devices.simulator.async_mma import AsyncMmas
from onnxopt.custom_ops.devices.simulator.clusters import ClusterRaces
from onnxopt.custom_ops.devices.simulator.dependent_launch import DependentLaunch
from onnxopt.custom_ops.devices.simulator.memory import Memory
from onnxopt.custom_ops.devices.simulator.races import GlobalRaces, SharedRaces
from onnxopt.custom_ops.devices.simulator.threads import Grid, Observer, Threads
from onnxopt.custom_ops.devices.simulator.values import WARP, SimulationError
from onnxopt.errors import InvalidInputError
from onnxopt.support.progress import Progress, silent

# A batch is large enough to hide Python's overhead, and small enough for the processor's cache.
_BATCH_THREADS = 1 << 14
_BATCH_SHARED_BYTES = 8 << 20
_MAX_THREADS, _MAX_SHARED_BYTES = 1024, 227 << 10  # of a block, on any GPU
_MAX_CLUSTER = 8  # blocks, on every GPU that has clusters
_SPARE_ITERATIONS = 10_000  # beyond one for each byte that a kernel is given


class Simulator:
    """Runs a plan's PTX: that of the target `arch`, or else of the newest target."""

    name = "the PTX simulator"
    runs_ptx = True

    def __init__(self, arch: str | None = None, *, progress: Progress = silent) -> None:
        self.arch, self._progress = arch, progress
        self.memory = Memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def choose_target(self, archs: Collection[str]) -> str:
        usable = [arch for arch in archs if self.arch in (None, arch)]
        if not usable:
            raise InvalidInputError(
                f"the simulator needs the PTX of {self.arch or 'a target'}, and the model holds "
                f"PTX for {', '.join(archs) or 'none'}; optimize it again, or use the interpreter"
            )
        return newest_first(usable)[0]

    def allocate(self, length: int) -> int:
        return self.memory.place(np.full(length, MARKER, np.uint8))

    def attach(self, address: int, data: Bytes) -> None:
        """Use the caller's bytes, in place, as the memory at `address`, until that is freed."""
        self.memory.attach(address, data)

    def free(self, address: int) -> None:
        self.memory.free(address)

    def write(self, address: int, data: Bytes) -> None:
        if data.size:
            self.memory.view(address, data.size)[:] = data

    def read(self, address: int, length: int) -> Bytes:
        return self.memory.view(address, length).copy() if length else np.empty(0, np.uint8)

    def close(self) -> None:
        self.memory = Memory()

    def launch(self, call: Call) -> None:
        if call.compiled is None:
            raise InvalidInputError("the simulator runs compiled code, and the plan holds none")
        binary, code = call.compiled
        self.run(
            code,
            binary.entry,
            call.blocks,
            binary.threads,
            binary.shared_bytes,
            [*call.arguments, *[0] * binary.null_pointers],
            faults=call.faults,
            constants=call.constants if binary.waits else None,
        )

    def parameter_sizes(self, code: bytes) -> list[int]:
        """Return the bytes of each of a kernel's parameters."""
        return list(scheduler.load(code).module.parameters.values())

    def run(
        self,
        code: bytes,
        entry: str,
        blocks: int,
        threads: int,
        shared_bytes: int,
        arguments: Sequence[int],
        *,
        faults: Collection[int] = (),
        constants: Collection[int] | None = None,
    ) -> None:
        """Launch a kernel as a driver would.

        `faults` are the addresses of flags that any block may set. With `constants`, addresses in
        the buffers that no launch writes, the kernel must be safe for dependent launch.
        """
        program, grid = scheduler.load(code), Grid(blocks, threads, shared_bytes, arguments)
        _check_launch(program, entry, grid)
        observers: list[Observer] = [GlobalRaces(faults), SharedRaces()]
        if b"wgmma" in code:
            observers.append(AsyncMmas())
        if constants is not None:
            observers.append(DependentLaunch({self.memory.find(address) for address in constants}))
        batch = min(_BATCH_THREADS // threads, _BATCH_SHARED_BYTES // max(shared_bytes, 1))
        if (cluster := program.module.cluster) > 1:
            observers.append(ClusterRaces())
            batch = max(batch // cluster, 1) * cluster
        for first in range(0, blocks, batch):
            self._progress(f"Simulating {entry}", first, blocks)
            self.run_blocks(program, grid, range(first, min(first + batch, blocks)), observers)
        self._progress(f"Simulating {entry}", blocks, blocks)

    def run_blocks(
        self,
        program: scheduler.Program,
        grid: Grid,
        blocks: Sequence[int],
        observers: Sequence[Observer],
    ) -> None:
        """Run some blocks of a launch as one batch, with no checks of races but the caller's."""
        given = {self.memory.find(argument) for argument in grid.arguments}
        max_iterations = _SPARE_ITERATIONS + sum(
            allocation.data.size for allocation in given if allocation
        )
        threads = Threads(program.module, grid, blocks, self.memory, observers)
        try:
            scheduler.run(program, threads, max_iterations)
        except SimulationError as error:
            raise SimulationError(f"{program.module.entry}: {error}") from error.__cause__


def _check_launch(program: scheduler.Program, entry: str, grid: Grid) -> None:
    module = program.module
    if entry != module.entry:
        raise SimulationError(f"the launch names {entry}, and the code holds {module.entry}")
    if len(grid.arguments) != len(module.parameters):
        raise SimulationError(
            f"{entry} takes {len(module.parameters)} arguments, and is given {len(grid.arguments)}"
        )
    if not 0 < module.cluster <= _MAX_CLUSTER or grid.blocks % module.cluster:
        raise SimulationError(f"no GPU runs {grid.blocks} blocks in clusters of {module.cluster}")
    whole_warps = range(WARP, _MAX_THREADS + 1, WARP)
    if grid.threads not in whole_warps or module.threads not in (None, grid.threads):
        raise SimulationError(f"{entry} cannot run in blocks of {grid.threads} threads")
    if not 0 <= grid.shared_bytes <= _MAX_SHARED_BYTES or not 0 < grid.blocks < 2**31:
        raise SimulationError(
            f"no GPU runs {grid.blocks} blocks with {grid.shared_bytes} bytes of shared memory"
        )
