"""The PTX instructions with which one thread loads and stores."""

import numpy as np

from onnxopt.custom_ops.devices.simulator.arithmetic import dtype_of


def _locate(threads, instruction, address, registers):
    """Return the memory, each active thread's bytes in it, the element type and the registers."""
    space = "global" if "global" in instruction.modifiers else "shared"
    registers = registers if isinstance(registers, tuple) else (registers,)
    memory, dtype = threads.spaces[space], dtype_of(instruction.modifiers[-1])
    addresses = threads.address(address, space)[threads.active]
    return memory, memory.places(addresses, len(registers) * dtype.itemsize), dtype, registers


def _load(threads, instruction):
    registers, address = instruction.operands
    if "param" in instruction.modifiers:
        value = threads.arguments[int(address.strip("[]").rpartition("_")[2])]
        value = np.full(threads.count, value % 2**64, np.uint64)
        dtype = dtype_of(instruction.modifiers[-1])
        threads.set(registers, value.astype(f"u{dtype.itemsize}").view(dtype))
        return
    memory, places, dtype, registers = _locate(threads, instruction, address, registers)
    values = np.zeros((threads.count, len(registers)), dtype)
    values[threads.active] = memory.data[places].view(dtype)
    for register, column in zip(registers, values.T, strict=True):
        threads.set(register, np.ascontiguousarray(column))


def _store(threads, instruction):
    memory, places, dtype, registers = _locate(threads, instruction, *instruction.operands)
    values = np.stack([threads.get(register, dtype) for register in registers], axis=1)
    memory.data[places] = values[threads.active].view(np.uint8)


def _copy_async(threads, instruction):
    """Copy at once, which is one of the orders that a GPU may choose."""
    target, source, width, *given = instruction.operands
    width, source_memory, shared = int(width, 0), threads.spaces["global"], threads.spaces["shared"]
    sizes = threads.get(given[0] if given else str(width), np.uint32)
    assert np.isin(sizes, (0, width)).all()
    reads = threads.active & (sizes > 0)
    data = np.zeros((threads.count, width), np.uint8)
    places = source_memory.places(threads.address(source, "global")[reads], width)
    data[reads] = source_memory.data[places]
    places = shared.places(threads.address(target, "shared")[threads.active], width)
    shared.data[places] = data[threads.active]


HANDLERS = {"ld": _load, "st": _store, "cp": _copy_async}
