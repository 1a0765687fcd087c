"""What the cases run on."""

from __future__ import annotations

from dataclasses import dataclass

from onnxopt.benchmark.roofline import Ceilings
from onnxopt.custom_ops.devices.cuda_device import CudaDevice
from onnxopt.custom_ops.devices.executors import Executor, open_device, resolve_executor


@dataclass(frozen=True)
class Machine:
    """An executor and its name. Only a GPU has `ceilings` and `device_bytes`."""

    executor: Executor
    name: str
    ceilings: Ceilings | None = None
    device_bytes: int | None = None

    @property
    def on_gpu(self) -> bool:
        return self.executor == "gpu"

    @property
    def archs(self) -> tuple[str, ...] | None:
        """What to compile for. None means the GPUs that are present."""
        return {"gpu": None, "simulator": ("sm_80",), "interpreter": ()}[self.executor]


def measure_machine(wanted: Executor | None = None) -> Machine:
    """Find the executor, and measure its ceilings if it is a GPU."""
    executor = resolve_executor(wanted)
    with open_device(executor) as device:
        if isinstance(device, CudaDevice):
            return Machine(executor, device.name, Ceilings.of(device), device.free_memory())
        return Machine(executor, device.name)
