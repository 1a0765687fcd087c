"""Triton's interpreter as a device, for machines with no GPU."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import os
from collections.abc import Collection
from typing import Any, Self, cast

from onnxopt.custom_ops.devices.device import Bytes, Call
from onnxopt.custom_ops.lowering.registry import KERNELS
from onnxopt.errors import OnnxOptError
from onnxopt.support.worker import ONE_THREAD, Worker

_idle: dict[int, Worker] = {}  # by process, since a fork must not share one; starting takes 1 s


class Interpreter:
    """Runs kernels in a worker process, which checks the bounds of every load and store.

    With `large_tiles` a kernel takes as much at once as it can. Results are the same, and
    whole networks run many times faster.
    """

    name = "Triton's interpreter"
    runs_ptx = False

    def __init__(self, *, large_tiles: bool = False) -> None:
        self._large_tiles = large_tiles
        self._closed = False
        idle = _idle.pop(os.getpid(), None)
        self._worker = idle or Worker(f"{__name__}_worker", {**ONE_THREAD, "TRITON_INTERPRET": "1"})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def choose_target(self, archs: Collection[str]) -> str | None:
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
    kernel = call.kernel
    record = next((each for each in KERNELS if each.name == kernel.name), None)
    if not record:
        return call  # the worker names the fault
    constants: dict[str, Any] = dict(kernel.constants)
    arguments = zip((p.name for p in kernel.parameters), call.arguments, strict=True)
    known = {**constants, **dict(arguments), **kernel.programs}
    changes, blocks = record.for_interpreter(known, call.rows, call.blocks)
    larger = dataclasses.replace(kernel, constants=tuple((constants | changes).items()))
    return Call(larger, blocks, call.arguments)
