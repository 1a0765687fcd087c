"""What the cases run on."""

from __future__ import annotations

from dataclasses import dataclass

from onnxopt.custom_ops.cuda_device import CudaDevice, gpus
from onnxopt.custom_ops.interpreter import Interpreter
from onnxopt.workloads.results import Ceilings

# Dense int8 operations per second and multiprocessor, by the data sheet of each family's largest
# card: the A100, the RTX 3090, the RTX 4090 and the H100.
_PEAK_PER_MULTIPROCESSOR = {
    "sm_80": 624e12 / 108,
    "sm_86": 284e12 / 82,
    "sm_89": 660e12 / 128,
    "sm_90": 1979e12 / 132,
}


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
        gpu = device.gpu
        peak = _PEAK_PER_MULTIPROCESSOR.get(gpu.arch)
        ceilings = Ceilings(device.copy_bandwidth(), peak and peak * gpu.multiprocessors)
        return Machine(gpu.name, ceilings, device.free_memory())
