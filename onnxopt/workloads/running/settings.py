"""The options of a run."""

from dataclasses import dataclass

from onnxopt.custom_ops.devices.executors import Executor


@dataclass(frozen=True)
class Settings:
    """How to run each case."""

    full_size: bool = False  # with no GPU too
    tune: bool = False
    seconds: float = 0.2  # spent on each timed figure
    timeout: float = 600
    executor: Executor | None = None  # by default a GPU, or else the simulator
