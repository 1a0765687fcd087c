"""The state of a batch of blocks: registers, shared memory, and the way to global memory."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from onnxopt.custom_ops.devices.device import MARKER
from onnxopt.custom_ops.devices.simulator.memory import Allocation, Memory, require_aligned
from onnxopt.custom_ops.devices.simulator.parser import (
    SPECIAL_REGISTERS,
    Address,
    Instruction,
    Module,
)
from onnxopt.custom_ops.devices.simulator.values import (
    BOOL,
    CHUNKS,
    S32,
    S64,
    U32,
    U64,
    UNSIGNED,
    WARP,
    Mask,
    SimulationError,
    Type,
    Values,
    reinterpret,
    select,
)

AccessKind = Literal["load", "store", "atomic"]


@dataclass(frozen=True)
class Grid:
    """What a launch is given beside its code."""

    blocks: int
    threads: int  # of each block
    shared_bytes: int
    arguments: Sequence[int]


class Access(NamedTuple):
    """One instruction's memory access. The last axis is divided evenly among the warps."""

    kind: AccessKind
    addresses: Values
    width: int
    active: Mask


class Observer:
    """Is told what the threads of a launch do, batch after batch. It may raise an error."""

    def on_start(self, threads: Threads) -> None:
        """A batch begins."""

    def on_basic_block(self, threads: Threads) -> None:
        """The active threads enter the basic block that starts at `threads.pc`."""

    def on_instruction(self, threads: Threads, instruction: Instruction) -> None:
        """The active threads are about to execute an instruction."""

    def on_global(self, threads: Threads, access: Access, allocation: Allocation) -> None:
        """Global memory is about to be touched."""

    def on_shared(self, threads: Threads, access: Access) -> None:
        """Shared memory is about to be touched."""

    def on_barrier(self, threads: Threads) -> None:
        """The active blocks pass a barrier."""

    def on_cluster_barrier(self, threads: Threads) -> None:
        """That barrier was one of their whole clusters."""

    def on_cluster_store(self, threads: Threads, rows: Values, addresses: Values) -> None:
        """Words are about to be stored, from within the cluster, in these blocks of the batch."""

    def on_signal(
        self, threads: Threads, addresses: Values, releases: bool, acquires: bool
    ) -> None:
        """The active threads have done an atomic operation that orders other accesses."""

    def on_grid_wait(self, threads: Threads) -> None:
        """The active threads wait for the previous launch (`griddepcontrol.wait`)."""

    def on_end(self, threads: Threads) -> None:
        """Every thread of the batch has returned."""


class Copy(NamedTuple):
    """An asynchronous copy into shared memory that has not arrived."""

    access: Access
    data: Values
    group: Values  # how many groups its thread had committed before


class Threads:
    """The threads of some blocks of one launch. Instructions act on those that are `active`."""

    def __init__(
        self,
        module: Module,
        grid: Grid,
        blocks: Sequence[int],
        memory: Memory,
        observers: Sequence[Observer],
    ) -> None:
        self.grid, self.memory, self.observers = grid, memory, observers
        self.blocks = np.array(blocks, S64)[:, None]
        self.cluster = module.cluster
        self.shape = len(blocks), grid.threads
        self.pc = 0  # the index of the current instruction
        self.active: Mask = None
        self.copies: list[Copy] = []
        self.committed: Values = np.zeros((1, 1), S32)  # groups of copies
        self.fenced = False  # whether a memory fence has been passed
        self.operands: dict[tuple[int, ...], tuple[list[Values], Values]] = {}  # see `tensor_cores`
        self.shared = np.full((len(blocks), -(-grid.shared_bytes // 16) * 16), MARKER, np.uint8)

        thread = np.arange(grid.threads)[None, :]
        special = (
            thread,
            grid.threads,
            self.blocks,
            grid.blocks,
            thread % WARP,
            thread // WARP,
            grid.shared_bytes,
        )
        self.registers: dict[str, Values] = {
            name: np.array(value, U32, ndmin=2)
            for name, value in zip(SPECIAL_REGISTERS, special, strict=True)
        }
        # A parameter's name stands for its address, which here is its position.
        self.arguments = np.array([argument % 2**64 for argument in grid.arguments], U64)
        for position, name in enumerate(module.parameters):
            self.registers[name] = np.full((1, 1), position, U64)
        for name in module.shared_symbols:
            self.registers[name] = np.zeros((1, 1), U32)

    def get(self, operand: str, dtype: Type) -> Values:
        """Return a register or a literal as `dtype`. The caller must not change it."""
        values = self.registers.get(operand)
        if values is None:
            return ~self.get(operand[1:], BOOL) if operand[0] == "!" else _literal(operand, dtype)
        return values if values.dtype is dtype else reinterpret(values, dtype)

    def set(self, register: str, values: Values) -> None:
        """Give the active threads' register these values."""
        if self.active is not None:
            before = self.registers.get(register)
            if before is None:
                before = _literal(register, values.dtype)
            widest = max(values.itemsize, before.itemsize)
            dtype = values.dtype if values.itemsize == widest else UNSIGNED[widest]
            values = np.where(self.active, reinterpret(values, dtype), reinterpret(before, dtype))
        self.registers[register] = values

    def by_warp(self, operand: str, dtype: Type) -> Values:
        """Return an operand as [blocks, warps, lanes], where whole warps must take part."""
        if self.active is not None and self.active.shape[1] > 1:
            lanes = self.active.reshape(-1, WARP)
            if (lanes != lanes[:, :1]).any():
                raise SimulationError("only part of a warp takes part")
        values = self.get(operand, dtype)
        if values.shape[1] == 1:
            values = values.repeat(self.grid.threads, axis=1)
        return values.reshape(len(values), -1, WARP)

    def global_address(self, operand: Address) -> Values:
        """Return the value of an operand in brackets."""
        base = self.get(operand.base, S64)
        return base + operand.offset if operand.offset else base

    def shared_address(self, operand: Address) -> Values:
        """Likewise, in the 32 bits that shared memory has."""
        base = self.get(operand.base, S32)
        return base + operand.offset if operand.offset else base

    def access_global(self, access: Access) -> Iterator[tuple[Values, Values, Mask]]:
        """For each allocation, yield its chunks, indices into them, and whose indices count."""
        kind, addresses, width, everyone = access
        for allocation, active in self.memory.locate(addresses, width, everyone):
            for observer in self.observers:
                observer.on_global(self, Access(kind, addresses, width, active), allocation)
            yield allocation.chunks(width), allocation.indices(addresses, width), active

    def load_global(self, access: Access) -> Values:
        """Return a chunk for each thread: zeros for one that is not active."""
        loaded = np.zeros((1, 1), CHUNKS[access.width])
        for chunks, indices, active in self.access_global(access):
            found = chunks.take(indices, mode="clip")
            loaded = found if active is None else np.where(active, found, loaded)
        return loaded

    def store_global(self, access: Access, data: Values) -> None:
        """Store a chunk for each active thread."""
        for chunks, indices, active in self.access_global(access):
            where, what = select(active, indices, data)
            chunks.put(where, what)

    def access_shared(self, access: Access) -> tuple[Values, Values]:
        """Return shared memory as [blocks, chunks], and indices along its second axis."""
        _, addresses, width, active = access
        chosen = addresses if active is None else select(active, addresses)[0]
        require_aligned(chosen, width)
        if chosen.size and int(chosen.view(U32).max()) + width > self.grid.shared_bytes:
            raise SimulationError(
                f"an access outside the block's {self.grid.shared_bytes} bytes of shared memory"
            )
        for observer in self.observers:
            observer.on_shared(self, access)
        return self.shared.view(CHUNKS[width]), addresses >> (width.bit_length() - 1)

    def load_shared(self, access: Access) -> Values:
        """Return a chunk for each address."""
        chunks, indices = self.access_shared(access)
        if len(indices) == 1:
            return chunks.take(indices.reshape(-1), axis=1, mode="clip")
        return chunks.take(_flat(chunks, indices), mode="clip")

    def store_shared(self, access: Access, data: Values) -> None:
        """Store a chunk at each active address."""
        chunks, indices = self.access_shared(access)
        if access.active is None and len(indices) == 1 and indices.shape[1] >= data.shape[1]:
            chunks[:, indices[0]] = data
        else:
            where, what = select(access.active, _flat(chunks, indices), data)
            chunks.put(where, what)


def _flat(chunks: Values, indices: Values) -> Values:
    """Turn indices within each block's chunks into indices among them all."""
    flat: Values = np.arange(len(chunks))[:, None] * chunks.shape[1] + indices
    return flat


@functools.lru_cache(1 << 14)
def _literal(text: str, dtype: Type) -> Values:
    """Return a number's bits. Anything else is a register that nothing has written."""
    if text[:2] in ("0f", "0d"):
        bits = int(text[2:], 16)
    elif text[0] not in "-0123456789":
        bits = int.from_bytes([MARKER] * 8)
    elif "." in text:
        return np.full((1, 1), float(text), f"f{dtype.itemsize}").view(dtype)
    else:
        bits = int(text.removesuffix("U"), 0) % 2**64
    values = np.full((1, 1), bits, U64)
    return values != 0 if dtype == BOOL else reinterpret(values, dtype)
