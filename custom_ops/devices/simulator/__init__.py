"""A device that executes compiled PTX in NumPy, for machines with no GPU.

Triton's interpreter runs a kernel's source. This runs what the compiler made of it, so it sees a
contracted multiply-add, a misaligned vector, a wrong order of parameters and the inline assembly.

`parser` reads the PTX, and `scheduler` takes a batch of `threads` through it in lockstep. The
instructions are in `integers`, `floats`, `memory_ops`, `collectives`, `clusters` and
`tensor_cores`. `races`, `async_mma` and `dependent_launch` stop a launch whose result a GPU would
leave to chance.
"""

from onnxopt.custom_ops.devices.simulator.machine import Simulator
from onnxopt.custom_ops.devices.simulator.values import SimulationError

__all__ = ["SimulationError", "Simulator"]
