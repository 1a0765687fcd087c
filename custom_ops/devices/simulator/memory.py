"""Global memory: separate allocations, which refuse an access that lies outside them all."""

from __future__ import annotations

import bisect
from collections.abc import Iterator

import numpy as np

from onnxopt.custom_ops.devices.device import Bytes
from onnxopt.custom_ops.devices.simulator.values import (
    CHUNKS,
    Mask,
    SimulationError,
    Values,
    both,
    select,
)

_SPACING = 1 << 36  # far enough that no stray 32-bit offset reaches another allocation
_BEFORE_CARRY = 4096  # each starts this far below a multiple of 2**32, so its addresses carry


class Allocation:
    """Bytes at an address that is a multiple of 16."""

    def __init__(self, start: int, data: Bytes) -> None:
        self.start, self.end, self.data = start, start + data.size, data

    def chunks(self, width: int) -> Values:
        """Return a view whose elements have `width` bytes."""
        return self.data[: self.data.size // width * width].view(CHUNKS[width])

    def indices(self, addresses: Values, width: int) -> Values:
        """Return where addresses lie in `chunks(width)`."""
        offsets: Values = addresses - self.start
        return offsets >> (width.bit_length() - 1)


class Memory:
    """The allocations of a device. An address is never given out twice."""

    def __init__(self) -> None:
        self._allocations: dict[int, Allocation] = {}
        self._starts: list[int] = []
        self._next = _SPACING

    def place(self, data: Bytes) -> int:
        """Give `data` an address."""
        start = self._next - _BEFORE_CARRY
        self._next += (data.size // _SPACING + 2) * _SPACING
        self.attach(start, data)
        return start

    def attach(self, start: int, data: Bytes) -> None:
        """Make `data` the memory at an address of the caller's choice."""
        if start % 16 or start in self._allocations:
            raise SimulationError(f"the address {start:#x} is misaligned or taken")
        self._allocations[start] = Allocation(start, data)
        bisect.insort(self._starts, start)

    def free(self, start: int) -> None:
        """Forget the allocation that starts at an address."""
        if not self._allocations.pop(start, None):
            raise SimulationError(f"no buffer starts at {start:#x}")
        self._starts.remove(start)

    def find(self, address: int, length: int = 0) -> Allocation | None:
        """Return the allocation that holds all these bytes."""
        if before := bisect.bisect_right(self._starts, address):
            allocation = self._allocations[self._starts[before - 1]]
            if address + length <= allocation.end:
                return allocation
        return None

    def require(self, address: int, length: int) -> Allocation:
        """Like `find`, for bytes that must exist."""
        if allocation := self.find(address, length):
            return allocation
        raise SimulationError(f"an access of {length} bytes at {address:#x}, outside every buffer")

    def view(self, address: int, length: int) -> Bytes:
        """Return bytes in place."""
        allocation = self.require(address, length)
        return allocation.data[address - allocation.start :][:length]

    def locate(
        self, addresses: Values, width: int, active: Mask
    ) -> Iterator[tuple[Allocation, Mask]]:
        """Yield each allocation that the active threads address, with those that address it."""
        while True:
            chosen = addresses if active is None else select(active, addresses)[0]
            if not chosen.size:
                return
            require_aligned(chosen, width)
            allocation = self.require(int(chosen.min()), width)
            if int(chosen.max()) + width <= allocation.end:
                yield allocation, active
                return
            inside = addresses <= allocation.end - width
            yield allocation, both(active, inside)
            active = both(active, ~inside)


def require_aligned(addresses: Values, width: int) -> None:
    """Refuse addresses that are not all multiples of `width`."""
    if width > 1 and int(np.bitwise_or.reduce(addresses, axis=None)) % width:
        raise SimulationError(f"a misaligned access of {width} bytes")
