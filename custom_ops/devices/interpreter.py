"""Triton's interpreter as a device, for machines with no GPU."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import math
import os
from typing import Any, Self, cast

from onnxopt.custom_ops.devices.device import Bytes, Call
from onnxopt.custom_ops.ir.sizes import power_of_two
from onnxopt.errors import OnnxOptError
from onnxopt.support.worker import ONE_THREAD, Worker

_LARGEST_TILE = 1 << 20
_WIDEST = 1024
_idle: dict[int, Worker] = {}  # by process, since a fork must not share one; starting takes 1 s


class Interpreter:
    """Runs kernels in a worker process, which checks the bounds of every load and store.

    With `large_tiles` a kernel takes as much at once as it can. Results are the same, and
    whole networks run many times faster.
    """

    name = "Triton's interpreter"

    def __init__(self, *, large_tiles: bool = False) -> None:
        self._large_tiles = large_tiles
        self._closed = False
        idle = _idle.pop(os.getpid(), None)
        self._worker = idle or Worker(f"{__name__}_worker", {**ONE_THREAD, "TRITON_INTERPRET": "1"})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def choose_target(self, archs: list[str]) -> str | None:
        return None

    def allocate(self, length: int) -> int:
        return cast(int, self._worker.call("allocate", length))

    def free(self, address: int) -> None:
        with contextlib.suppress(OnnxOptError):  # it would hide the error that ended the worker
            self._worker.call("free", address)

    def write(self, address: int, data: Bytes) -> None:
        self._worker.call("write", address, data)

    def read(self, address: int, length: int) -> Bytes:
        return cast(Bytes, self._worker.call("read", address, length))

    def launch(self, call: Call) -> None:
        if self._large_tiles and call.rows:
            call = _with_large_tiles(call)
        self._worker.call("launch", call.kernel, call.blocks, call.arguments)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        with contextlib.suppress(OnnxOptError):
            self._worker.call("free_all")
            if _idle.setdefault(os.getpid(), self._worker) is self._worker:
                return
        self._worker.close()


@atexit.register
def _end_idle_worker() -> None:
    if worker := _idle.pop(os.getpid(), None):
        worker.close()


def _with_large_tiles(call: Call) -> Call:
    """The interpreter's time goes by the operation, far more than by the element."""
    constants: dict[str, Any] = dict(call.kernel.constants)
    rows = constants["BLOCK_ROWS"]
    column_tiles = call.blocks // -(-call.rows // rows)
    if call.kernel.producer == "conv":
        depth = constants["WEIGHT_PITCH"]
        if any(parameter.name == "padding" for parameter in call.kernel.parameters):
            depth = min(depth, constants["PADDING_SHAPE"][1])
        constants["BLOCK_DEPTH"] = max(32, min(power_of_two(depth), _WIDEST))
        # Tiles merge only where they end as before, since masks and groups rely on that.
        most = _WIDEST // constants["BLOCK_COLUMNS"]
        merged = math.gcd(column_tiles // constants["GROUPS"], most)
        constants["BLOCK_COLUMNS"] *= merged
        column_tiles //= merged
    columns, depth = (constants.get(f"BLOCK_{name}", 4) for name in ("COLUMNS", "DEPTH"))
    width = columns * depth if call.kernel.producer == "reduce" else max(columns, depth)
    rows = constants["BLOCK_ROWS"] = max(rows, min(power_of_two(call.rows), _LARGEST_TILE // width))
    kernel = dataclasses.replace(call.kernel, constants=tuple(constants.items()))
    return Call(kernel, column_tiles * -(-call.rows // rows), call.arguments)
