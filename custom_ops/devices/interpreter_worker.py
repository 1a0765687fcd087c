"""The process behind `Interpreter`: its memory, and its launches."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from onnxopt.custom_ops.codegen import triton_kernel
from onnxopt.custom_ops.devices import interpreter_patches
from onnxopt.custom_ops.devices.device import MARKER, Bytes
from onnxopt.custom_ops.ir.plan import Kernel, Parameter
from onnxopt.custom_ops.ir.tensor import Array
from onnxopt.errors import OnnxOptError
from onnxopt.support import worker

_SCALARS = {"i32": np.int32, "i64": np.int64}


class Machine:
    """Memory, and the kernels that run on it."""

    def __init__(self) -> None:
        self._blocks: dict[int, Bytes] = {}
        self._starts: list[int] = []
        self._reachable: list[tuple[int, int]] = []
        interpreter_patches.install(self._check_access)

    def allocate(self, length: int) -> int:
        raw = np.full(length + 256, MARKER, np.uint8)
        skipped = -raw.ctypes.data % 256
        address: int = raw.ctypes.data + skipped
        self._blocks[address] = raw[skipped : skipped + length]
        bisect.insort(self._starts, address)
        return address

    def free(self, address: int) -> None:
        del self._blocks[address]
        self._starts.remove(address)

    def free_all(self) -> None:
        self._blocks.clear()
        self._starts.clear()

    def write(self, address: int, data: Bytes) -> None:
        self.read(address, data.size)[:] = data

    def read(self, address: int, length: int) -> Bytes:
        start, end = self._extent(address)
        if address + length > end:
            raise OnnxOptError(f"a copy of {length} bytes runs past the end of its buffer")
        return self._blocks[start][address - start :][:length]

    def launch(self, kernel: Kernel, blocks: int, arguments: Sequence[int]) -> None:
        pairs = list(zip(kernel.parameters, arguments, strict=True))
        for parameter, value in pairs:
            if parameter.aligned and value % 16:
                raise OnnxOptError(f"{kernel.name}: {parameter} got an unaligned argument")
        self._reachable = sorted({self._extent(v) for p, v in pairs if p.type.startswith("*")})
        values = triton_kernel.bind(
            kernel, lambda index, parameter: _scalar(parameter, arguments[index]), lambda x: x
        )
        try:
            with np.errstate(all="ignore"):
                interpreter_patches.run(triton_kernel.producer_function(kernel), blocks, values)
        except interpreter_patches.StrayAccessError as error:
            raise OnnxOptError(f"{kernel.name}: {error}") from None

    def _extent(self, address: int) -> tuple[int, int]:
        index = bisect.bisect_right(self._starts, address) - 1
        start = self._starts[index] if index >= 0 else 0
        if index < 0 or address > start + self._blocks[start].size:
            raise OnnxOptError(f"address {address:#x} is in no buffer")
        return start, start + self._blocks[start].size

    def _check_access(self, addresses: Array, width: int) -> bool:
        """Tell whether every address lies in a buffer that the kernel was given."""
        low, high = int(addresses.min()), int(addresses.max()) + width
        if any(start <= low and high <= end for start, end in self._reachable):
            return True
        inside = np.zeros(addresses.shape, bool)
        for start, end in self._reachable:
            if start < high and low < end:
                inside |= (addresses >= start) & (addresses <= end - width)
        return bool(inside.all())


def _scalar(parameter: Parameter, value: int) -> Any:
    dtype = tl.str_to_ty(parameter.type, None)
    data: Array = np.array([value], _SCALARS.get(parameter.type, np.uint64))
    if parameter.type == "fp32":
        data = data.astype(np.uint32).view(np.float32)
    return tl.tensor(interpreter.TensorHandle(data, dtype), dtype)


if __name__ == "__main__":
    worker.serve(Machine())
