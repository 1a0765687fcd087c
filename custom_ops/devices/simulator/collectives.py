"""The PTX instructions that the threads of a warp, or of four, carry out together."""

import re

import numpy as np

from onnxopt.custom_ops.devices.simulator.arithmetic import dtype_of

_LANE = np.arange(32)


def _shuffle(threads, instruction):
    target, source, lane, clamp, _ = instruction.operands
    assert clamp == "31"
    index, lane = np.arange(threads.count), threads.get(lane, np.int32) % 32
    partner = {"bfly": index ^ lane, "idx": index // 32 * 32 + lane}[instruction.modifiers[1]]
    threads.set(target, threads.get(source)[partner])


def _reduce(threads, instruction):
    target, source, _ = instruction.operands
    function = {"add": np.add, "max": np.maximum, "min": np.minimum}[instruction.modifiers[1]]
    values = threads.get(source, dtype_of(instruction.modifiers[-1])).reshape(-1, 32)
    threads.set(target, function.reduce(values, axis=1).repeat(32))


def _matrix_places(threads, instruction, address, count):
    """Return where the four bytes lie that each thread holds of each 8x8 matrix of halves."""
    assert {"m8n8", "b16"} <= set(instruction.modifiers)
    rows = threads.address(address, "shared").reshape(-1, 4, 8)[:, :count]
    places = threads.spaces["shared"].places(rows, 16).reshape(-1, count, 8, 8, 2)
    if "trans" in instruction.modifiers:
        places = places.swapaxes(2, 3)
    return places.reshape(-1, count, 32, 4).swapaxes(0, 1).reshape(count, -1, 4)


def _load_matrix(threads, instruction):
    registers, address = instruction.operands
    places = _matrix_places(threads, instruction, address, len(registers))
    for register, where in zip(registers, places, strict=True):
        threads.set(register, threads.spaces["shared"].data[where].view(np.uint32)[:, 0])


def _store_matrix(threads, instruction):
    address, registers = instruction.operands
    places = _matrix_places(threads, instruction, address, len(registers))
    for register, where in zip(registers, places, strict=True):
        data = threads.get(register, np.uint32).view(np.uint8).reshape(-1, 4)
        threads.spaces["shared"].data[where[threads.active]] = data[threads.active]


def _blocks(threads, registers):
    """Return the block of 8 by 16 int8 that each register holds across each warp."""
    return [threads.get(r, np.uint32).view(np.int8).reshape(-1, 8, 16) for r in registers]


def _left_operand(threads, registers):
    a, b, c, d = _blocks(threads, registers)
    return np.block([[a, c], [b, d]])


def _accumulate(threads, targets, sources, left, right, keep=True):
    """Add each warp's 16 rows of `left` times the rows of `right` to its accumulators."""
    product = (left.astype(np.float32) @ right.astype(np.float32).swapaxes(1, 2)).astype(np.int32)
    before = [threads.get(source, np.int32) * keep for source in sources]
    for index, target in enumerate(targets):
        rows = _LANE // 4 + index // 2 % 2 * 8
        columns = index // 4 * 8 + _LANE % 4 * 2 + index % 2
        threads.set(target, before[index] + product[:, rows, columns].reshape(-1))


def _warp_product(threads, instruction):
    assert "m16n8k32" in instruction.modifiers
    assert instruction.modifiers[-4:] == ("s32", "s8", "s8", "s32")
    targets, a, b, sources = instruction.operands
    right = np.concatenate(_blocks(threads, b), axis=2)
    _accumulate(threads, targets, sources, _left_operand(threads, a), right)


def _described(threads, register, rows):
    """Return, for each group of four warps, the [rows, 32] matrix that a descriptor names."""
    descriptor = threads.get(register)[::128, None, None].astype(np.int64)
    start, leading, stride = ((descriptor >> shift & 0x3FFF) * 16 for shift in (0, 16, 32))
    pitch = np.array([16, 128, 64, 32])[descriptor >> 62 & 3]
    row, half = np.arange(rows)[:, None], np.arange(2)
    address = start + row // 8 * stride + row % 8 * pitch + half * np.where(pitch > 16, 16, leading)
    address ^= (address >> 7) % (pitch // 16) << 4  # the swizzle
    shared = threads.spaces["shared"]
    places = shared.places(address.astype(np.uint64) + threads.shared_start[::128, None, None], 16)
    return shared.data[places].view(np.int8).reshape(-1, rows, 32)


def _group_product(threads, instruction):
    shape = re.fullmatch(r".*\.m64n(\d+)k32\.s32\.s8\.s8", ".".join(instruction.modifiers))
    targets, a, b, keep = instruction.operands
    if isinstance(a, tuple):
        left = _left_operand(threads, a)
    else:
        left = _described(threads, a, 64).reshape(-1, 16, 32)
    right = _described(threads, b, int(shape[1])).repeat(4, axis=0)
    _accumulate(threads, targets, targets, left, right, threads.get(keep, bool))


def _wait(threads, instruction):
    """Threads in lockstep have nothing to wait for."""


TOGETHER = {
    "bar": _wait,
    "barrier": _wait,
    "shfl": _shuffle,
    "redux": _reduce,
    "ldmatrix": _load_matrix,
    "stmatrix": _store_matrix,
    "mma": _warp_product,
    "wgmma": _group_product,
}
