"""Compile kernels ahead of time, in parallel. Triton's own cache keeps the results."""

from __future__ import annotations

import functools
import hashlib
import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from onnxopt.custom_ops.plan import Kernel
from onnxopt.custom_ops.worker import Worker
from onnxopt.progress import Progress, silent

PORTABLE = "compute_80"
ARCHS = ("sm_80", "sm_86", "sm_87", "sm_89", "sm_90", "sm_100", "sm_103", "sm_120", "sm_121")
# Line tables would put this machine's paths into the model.
_ENVIRONMENT = {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}


@dataclass(frozen=True)
class Compiled:
    """One kernel, compiled for one architecture."""

    ptx: str
    cubin: bytes
    entry: str
    threads: int
    shared_bytes: int
    null_pointers: int

    def code(self, arch: str) -> bytes:
        """Return what a target called `arch` holds."""
        return self.ptx.encode() if arch.startswith("compute_") else self.cubin


def capability(arch: str) -> int:
    """Return the compute capability that `arch` names: 90 for "sm_90"."""
    return int(arch.partition("_")[2])


@functools.cache
def source_digest() -> str:
    """Return a hash of every kernel's source, and of how it is compiled."""
    folder = Path(__file__).parent
    files = [*sorted(folder.glob("kernels/*.py")), folder / "instructions.py"]
    files.append(folder / "compiler_worker.py")
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:24]


def compile_kernels(
    jobs: Sequence[tuple[Kernel, str]], progress: Progress = silent
) -> list[Compiled]:
    """Compile each kernel for its architecture."""
    # The PTX that a cubin was assembled from serves as it is.
    assembled = {capability(arch): arch for _, arch in jobs if arch.startswith("sm_")}
    keys = [(kernel, assembled.get(capability(arch), arch)) for kernel, arch in jobs]
    unique = list(dict.fromkeys(keys))
    workers: dict[int, Worker] = {}

    def compile_one(key: tuple[Kernel, str]) -> Compiled:
        thread = threading.get_ident()
        if thread not in workers:
            workers[thread] = Worker("onnxopt.custom_ops.compiler_worker", _ENVIRONMENT)
        compiled: Compiled = workers[thread].call("compile", *key)
        return compiled

    results = {}
    pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16, 1 + len(unique) // 3))
    try:
        for key, compiled in zip(unique, pool.map(compile_one, unique), strict=True):
            results[key] = compiled
            progress("Compiling kernels", len(results), len(unique))
    finally:
        pool.shutdown(cancel_futures=True)
        for worker in workers.values():
            worker.close()
    return [results[key] for key in keys]
