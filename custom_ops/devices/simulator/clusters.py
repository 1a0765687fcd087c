"""Thread block clusters: stores into another block's shared memory, and their races."""

from __future__ import annotations

import numpy as np

from onnxopt.custom_ops.devices.simulator.opcodes import Handler, OpcodeTable, nothing
from onnxopt.custom_ops.devices.simulator.parser import Address
from onnxopt.custom_ops.devices.simulator.threads import Access, Observer, Threads
from onnxopt.custom_ops.devices.simulator.values import (
    BOOL,
    S32,
    U32,
    SimulationError,
    Values,
    select,
)

OPCODES = OpcodeTable()
ARRIVE, WAIT = "barrier.cluster.arrive.aligned", "barrier.cluster.wait.aligned"
_WINDOW = 1 << 24  # addresses of each block's shared memory, after those of the block's own
_WORD = 4


def _wait(threads: Threads) -> None:
    """The scheduler has already gathered the cluster."""
    for observer in threads.observers:
        observer.on_barrier(threads)
        observer.on_cluster_barrier(threads)


def _map_address(threads: Threads, target: str, address: str, rank: str) -> None:
    threads.set(target, threads.get(address, S32) + (threads.get(rank, S32) + 1) * _WINDOW)


def _store(threads: Threads, address: Address, source: str) -> None:
    addresses = np.broadcast_to(threads.shared_address(address), threads.shape)
    first = threads.blocks - threads.blocks % threads.cluster
    addresses, first, words = select(threads.active, addresses, first, threads.get(source, U32))
    ranks, offsets = addresses // _WINDOW - 1, addresses % _WINDOW
    is_outside = (ranks < 0) | (ranks >= threads.cluster) | (offsets >= threads.grid.shared_bytes)
    if (is_outside | (offsets % _WORD != 0)).any():
        raise SimulationError(
            "an access that is misaligned, or outside the cluster's shared memory"
        )
    # A sample of a launch may lack some of a cluster's blocks.
    is_target = (first + ranks)[:, None] == threads.blocks[:, 0]
    senders, rows = np.nonzero(is_target)
    for observer in threads.observers:
        observer.on_cluster_store(threads, rows, offsets[senders])
    threads.shared.view(U32)[rows, offsets[senders] // _WORD] = words[senders]


_HANDLERS: dict[str, Handler] = {
    ARRIVE: nothing,
    WAIT: _wait,
    "mapa.shared::cluster.u32": _map_address,
    "st.shared::cluster.b32": _store,
}
for _opcode in _HANDLERS:
    OPCODES.add(f"({_opcode})")(_HANDLERS.__getitem__)


class ClusterRaces(Observer):
    """Between two cluster barriers, a word is for its own block or for the cluster's stores.

    A block is sure to be running only from the first barrier to the last.
    """

    def on_start(self, threads: Threads) -> None:
        shape = len(threads.blocks), threads.shared.shape[1] // _WORD
        self._own, self._stored = np.ones(shape, BOOL), np.zeros(shape, BOOL)

    def on_cluster_barrier(self, threads: Threads) -> None:
        passed = np.broadcast_to(True if threads.active is None else threads.active, threads.shape)
        self._own[passed[:, 0]] = self._stored[passed[:, 0]] = False

    def on_shared(self, threads: Threads, access: Access) -> None:
        rows = np.arange(len(threads.blocks))[:, None]
        addresses, rows = select(access.active, access.addresses, rows)
        words = addresses[:, None] // _WORD + np.arange(-(-access.width // _WORD))
        self._claim(self._own, self._stored, rows[:, None], words)

    def on_cluster_store(self, threads: Threads, rows: Values, addresses: Values) -> None:
        self._claim(self._stored, self._own, rows, addresses // _WORD)

    def on_end(self, threads: Threads) -> None:
        if self._stored.any():
            raise SimulationError(
                "a block may have ended while another stores to its shared memory"
            )

    @staticmethod
    def _claim(claimed: Values, other: Values, rows: Values, words: Values) -> None:
        if other[rows, words].any():
            raise SimulationError(
                "a race: no cluster barrier orders a store into a block's shared memory and "
                "that block's own start or access"
            )
        claimed[rows, words] = True
