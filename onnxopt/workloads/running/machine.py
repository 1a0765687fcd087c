"""What the cases run on."""

from __future__ import annotations

from dataclasses import dataclass

from onnxopt.benchmark.roofline import Ceilings
from onnxopt.custom_ops.devices.cuda_device import CudaDevice, gpus
from onnxopt.custom_ops.devices.interpreter import Interpreter


@dataclass(frozen=True)
class Machine:
    """The first GPU, or the interpreter, which has no `ceilings` or `device_bytes`."""

    executor: str
    ceilings: Ceilings | None = None
    device_bytes: int | None = None

    @property
    def on_gpu(self) -> bool:
        return self.ceilings is not None


def measure_machine() -> Machine:
    """Find the executor, and measure its ceilings if it is a GPU."""
    if not gpus():
        return Machine(Interpreter.name)
    with CudaDevice() as device:
        return Machine(device.name, Ceilings.of(device), device.free_memory())
