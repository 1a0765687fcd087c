"""A device that executes compiled PTX in NumPy, for machines with no GPU."""

from onnxopt.custom_ops.devices.simulator.machine import Simulator

__all__ = ["Simulator"]
