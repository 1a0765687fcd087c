"""A device that executes compiled PTX in NumPy, all threads of a launch in lockstep.

Triton's interpreter runs a kernel's source. This runs what the compiler made of it, so it sees a
contracted multiply-add, a misaligned vector, a wrong parameter order and the inline assembly. It
cannot see races, or what ptxas does afterwards.
"""

import functools
import re
import struct
from dataclasses import dataclass

import numpy as np

from onnxopt.custom_ops.devices.simulator import arithmetic, collectives, transfers

_BASE = (0x7F01 << 32) - 4096  # so that addresses carry into their upper half
_NO_EFFECT = (
    "cp.async.commit_group", "cp.async.wait", "fence", "wgmma.fence", "wgmma.commit", "wgmma.wait",
)  # fmt: skip
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+")


@dataclass(frozen=True)
class Instruction:
    guard: str
    name: str
    modifiers: tuple
    operands: tuple


class Memory:
    """Bytes, which refuse an access that is misaligned or outside what was allocated."""

    def __init__(self, length, base=0):
        self.data, self.valid, self.base = np.zeros(length, np.uint8), np.zeros(length, bool), base

    def claim(self, start, length):
        self.data[start : start + length], self.valid[start : start + length] = 0xA5, True

    def places(self, addresses, width):
        assert not (addresses % width).any(), f"a misaligned access of {width} bytes"
        places = (addresses - self.base).astype(np.int64)[..., None] + np.arange(width)
        inside = not places.size or (places.min() >= 0 and places.max() < self.valid.size)
        assert inside and self.valid[places].all(), "an access outside every buffer"
        return places


class Simulator:
    name = "the PTX simulator"

    def __init__(self, arch=None, *, progress=None):
        self.arch = arch
        self.memory, self._end = Memory(1 << 30, _BASE), 0

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def choose_target(self, archs):
        return self.arch or max(arch for arch in archs if arch.startswith("compute_"))

    def allocate(self, length):
        start = (self._end + 511) // 256 * 256
        self.memory.claim(start, length)
        self._end = start + length
        return _BASE + start

    def free(self, address):
        """Nothing is reused."""

    def close(self):
        """Nothing is held."""

    def write(self, address, data):
        self.memory.data[address - _BASE :][: data.size] = data

    def read(self, address, length):
        return self.memory.data[address - _BASE :][:length].copy()

    def launch(self, call):
        with np.errstate(all="ignore"):
            Threads(call, self.memory).run(*_parse(call.compiled[1].decode()))


class Threads:
    """The threads of one launch. A register is a uint64 for each of them."""

    def __init__(self, call, memory):
        binary = call.compiled[0]
        self.count = call.blocks * binary.threads
        self.arguments = [*call.arguments, *[0] * binary.null_pointers]
        block, thread = np.divmod(np.arange(self.count, dtype=np.uint64), binary.threads)
        self.registers = {"%ctaid.x": block, "%tid.x": thread, "%laneid": thread % 32}
        self.active = self.everyone = np.ones(self.count, bool)
        pitch = (binary.shared_bytes // 1024 + 2) * 1024
        self.spaces = {"global": memory, "shared": Memory(call.blocks * pitch)}
        self.spaces["shared"].data[:] = 0xA5
        self.spaces["shared"].valid.reshape(-1, pitch)[:, : binary.shared_bytes] = True
        self.shared_start = block * pitch

    def get(self, operand, dtype=np.uint64):
        dtype = np.dtype(dtype)
        if operand.startswith("!"):
            return ~self.get(operand[1:], bool)
        bits = self.registers.get(operand)
        if bits is None:
            bits = np.full(self.count, _literal(operand), np.uint64)
        return bits != 0 if dtype.kind == "b" else bits.astype(f"u{dtype.itemsize}").view(dtype)

    def set(self, operand, values):
        values = values.view(f"u{values.itemsize}") if values.dtype.kind == "f" else values
        bits = values.astype(np.uint64)
        if self.active is not self.everyone:
            bits = np.where(self.active, bits, self.get(operand))
        self.registers[operand] = bits

    def address(self, operand, space):
        register, *offset = operand.strip("[]").replace(" ", "").split("+")
        addresses = self.get(register) + np.uint64(int(*offset) % 2**64)
        return addresses if space == "global" else addresses % 2**32 + self.shared_start

    def run(self, program, labels):
        waiting = {0: self.everyone}  # the threads at each place
        while waiting:
            # The earliest go first, so that branches meet again. A barrier waits for the others.
            place = min(waiting, key=lambda i: (program[i].name in collectives.TOGETHER, i))
            here, instruction = waiting.pop(place), program[place]
            self.active = here
            if instruction.guard:
                self.active = here & self.get(instruction.guard, bool)
            moves = {place + 1: here}
            if instruction.name in ("bra", "ret"):
                moves = {place + 1: here & ~self.active}
                moves.update((labels[label], self.active) for label in instruction.operands)
            elif self.active is self.everyone or self.active.any():
                _handler(instruction.name)(self, instruction)
            for target, threads in moves.items():
                if target in waiting:
                    threads = threads | waiting[target]
                if threads is self.everyone or threads.any():
                    waiting[target] = self.everyone if threads.all() else threads


def _handler(name):
    return transfers.HANDLERS.get(name) or collectives.TOGETHER.get(name) or arithmetic.execute


@functools.cache
def _literal(text):
    if text == "global_smem":
        return 0
    if text[:2] in ("0f", "0d"):
        return int(text[2:], 16)
    if re.fullmatch(r"-?\d+\.\d*", text):
        return struct.unpack("I", struct.pack("f", float(text)))[0]
    if re.fullmatch(r"-?(0[xX][0-9a-fA-F]+|\d+)U?", text):
        return int(text.removesuffix("U"), 0) % 2**64
    return 0xA5A5A5A5A5A5A5A5  # a register that nothing has written


@functools.cache
def _parse(ptx):
    body = ptx[ptx.index(".reqntid") :].partition("{")[2].partition("$L__func_end")[0]
    body = re.sub(r"//.*|\.loc\s.*", "", body)
    program, labels = [], {}
    for statement in re.sub(r"(\$L\w+):", r"\1:;", body).split(";"):
        statement = statement.lstrip("{} \t\n").rstrip()
        if statement.endswith(":"):
            labels[statement[:-1]] = len(program)
        elif statement and not statement.startswith((".", *_NO_EFFECT)):
            guard, opcode, rest = re.match(r"(?:@(\S+)\s+)?(\S+)(.*)", statement, re.S).groups()
            name, *modifiers = opcode.split(".")
            operands = [
                tuple(re.findall(r"[^{},\s]+", text)) if text[0] == "{" else text
                for text in _OPERAND.findall(rest)
            ]
            program.append(Instruction(guard or "", name, tuple(modifiers), tuple(operands)))
    return [*program, Instruction("", "ret", (), ())], labels
