"""Compile kernels ahead of time, in parallel, unless the cache has them."""

from __future__ import annotations

import base64
import json
import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import Self

from onnxopt.custom_ops.codegen import compiler_cache
from onnxopt.custom_ops.codegen.targets import capability, is_portable
from onnxopt.custom_ops.ir.plan import Binary, Kernel, Span
from onnxopt.support.progress import Progress, silent
from onnxopt.support.worker import ONE_THREAD, Worker

_MOST_PROCESSES = 16
# Line tables would put this machine's paths into the model.
_ENVIRONMENT = {**ONE_THREAD, "TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}


@dataclass(frozen=True)
class Compiled:
    """One kernel, compiled for one architecture."""

    ptx: str
    cubin: bytes  # empty for a portable target
    entry: str
    threads: int
    shared_bytes: int
    null_pointers: int

    def code(self, arch: str) -> bytes:
        """Return what a target called `arch` holds."""
        return self.ptx.encode() if is_portable(arch) else self.cubin

    def binary(self, code: Span) -> Binary:
        """Return the plan's record of this kernel, given where its code is stored."""
        waits = "griddepcontrol.wait" in self.ptx
        return Binary(code, self.entry, self.threads, self.shared_bytes, self.null_pointers, waits)

    def to_text(self) -> str:
        """Return it as the cache keeps it."""
        return json.dumps({**asdict(self), "cubin": base64.b64encode(self.cubin).decode()})

    @staticmethod
    def from_text(text: str) -> Compiled | None:
        """Read what the cache kept. An empty or damaged entry gives None."""
        try:
            fields = json.loads(text)
            return Compiled(**{**fields, "cubin": base64.b64decode(fields["cubin"])})
        except (ValueError, KeyError, TypeError):
            return None


class Compiler:
    """A pool of compiling processes, which start as they are needed."""

    def __init__(self, processes: int = _MOST_PROCESSES) -> None:
        self._pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), processes))
        self._workers: dict[int, Worker] = {}
        self._jobs: dict[tuple[Kernel, str], Future[Compiled]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool.shutdown(cancel_futures=True)
        for worker in self._workers.values():
            worker.close()

    def submit(self, kernel: Kernel, arch: str) -> Future[Compiled]:
        """Compile a kernel, unless that was asked before."""
        if (kernel, arch) not in self._jobs:
            self._jobs[kernel, arch] = self._pool.submit(self._compile, kernel, arch)
        return self._jobs[kernel, arch]

    def _compile(self, kernel: Kernel, arch: str) -> Compiled:
        if kept := Compiled.from_text(compiler_cache.read(compiler_cache.entry(kernel, arch))):
            return kept
        thread = threading.get_ident()
        if thread not in self._workers:
            self._workers[thread] = Worker(
                "onnxopt.custom_ops.codegen.compiler_worker", _ENVIRONMENT
            )
        compiled: Compiled = self._workers[thread].call("compile", kernel, arch)
        return compiled


def compile_kernels(
    jobs: Sequence[tuple[Kernel, str]], progress: Progress = silent
) -> list[Compiled]:
    """Compile each kernel for its architecture."""
    # The PTX that a cubin was assembled from serves as it is.
    assembled = {capability(arch): arch for _, arch in jobs if not is_portable(arch)}
    with Compiler(min(_MOST_PROCESSES, 1 + len(jobs) // 4)) as compiler:
        futures = [compiler.submit(k, assembled.get(capability(arch), arch)) for k, arch in jobs]
        for done, future in enumerate(unique := dict.fromkeys(futures)):
            progress("Compiling kernels", done, len(unique))
            future.result()
        if unique:
            progress("Compiling kernels", len(unique), len(unique))
    return [future.result() for future in futures]
